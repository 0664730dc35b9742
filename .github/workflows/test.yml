name: Test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15" # a user's default; make gets the version in .python-version
      - run: make test
      - run: make test-slow
      - run: make test-package

  installed:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: pip install . hypothesis openpyxl pytest statsmodels
      - run: reptile-nb sine --experiment textbook --out figures
      - run: reptile-nb fit nbs/data/elnino.csv --task year --x month --y temp_c --out m.reptile --report report.html
      - run: reptile-nb predict m.reptile nbs/data/elnino_new.csv --out forecast.xlsx --strict
      - run: pytest --quiet tests/test_tables.py tests/test_table_prediction.py tests/test_adapting.py
