project:
  type: website
  output-dir: _docs
  render: ["**/*.ipynb", "reference/*.qmd"]

format:
  html:
    theme: [cosmo, theme.scss]
    toc: true
    toc-location: body # the margin's width goes to the code
    toc-depth: 2
    html-math-method: mathml # needs no script from outside
    grid: { body-width: 1000px, sidebar-width: 260px, margin-width: 0px }

website:
  title: reptile_nb
  page-navigation: true
  favicon: images/adaptation.png
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - text: Start
        href: index.ipynb
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Guide
        contents:
          - guide/notebooks.ipynb
          - guide/cli.ipynb
          - guide/tables.ipynb
          - guide/time.ipynb
          - guide/keras.ipynb
          - guide/settings.ipynb
          - guide/machines.ipynb
          - guide/light.ipynb
          - guide/format.ipynb
          - guide/contributing.ipynb
          - guide/credits.ipynb
      - section: Reference # written by tools/reference.py
        href: reference/index.qmd
        contents: reference/*.qmd
      - section: Benchmarks
        href: benchmarks/index.ipynb
        contents: benchmarks/*.ipynb
      # By the hundreds of the chapters' numbers. Without a * straight after the folder, Quarto adds a level named "Api".
      - section: Source
        contents:
          - section: From tasks to Reptile
            contents: api/*1??_*.ipynb
          - section: The learner
            contents: api/*2??_*.ipynb
          - section: The prior
            contents: api/*3??_*.ipynb
          - section: Tables
            contents: api/*4??_*.ipynb
          - section: Other families of tasks
            contents: api/*5??_*.ipynb
          - section: Scoring and plots
            contents: api/*6??_*.ipynb
          - section: Ways in
            contents: api/*7??_*.ipynb
          - section: "Appendix: running the loop"
            contents: api/*8??_*.ipynb
          - section: "Appendix: Keras and plumbing"
            contents: api/*9??_*.ipynb
