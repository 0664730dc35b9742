"""Copy each tutorial's notebook next to its page in the built site, and add a download link under the page's title."""

import shutil
from pathlib import Path

TITLE_START_TAG = '<header id="title-block-header"'
DOWNLOAD_LINK = """
<p><a href="{file_name}" download>Download this notebook</a>. It runs in any directory once
<a href="../guide/notebooks.html">the package is installed</a>.</p>"""


def add_download_link(notebook_path: Path) -> None:
    "Copy the tutorial at `notebook_path` into the site, and link to the copy from the tutorial's page."
    _, page_name = notebook_path.stem.split("_", 1)  # nbdev drops the numeric prefix
    page_path = Path("_docs/tutorials", f"{page_name}.html")
    shutil.copy(notebook_path, page_path.with_name(notebook_path.name))

    before_title, start_tag, after_start_tag = page_path.read_text("utf-8").partition(TITLE_START_TAG)
    link = DOWNLOAD_LINK.format(file_name=notebook_path.name)
    after_start_tag = after_start_tag.replace("</header>", f"</header>{link}", count=1)
    page_path.write_text(before_title + start_tag + after_start_tag, "utf-8")


if __name__ == "__main__":
    for path in Path("nbs/tutorials").glob("*.ipynb"):
        add_download_link(path)
