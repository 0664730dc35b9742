"""Redirect the built site's links from a public name's source notebook to its reference page.

The reference exists only in the site. So a notebook links a name such as `Fit` to its source, which JupyterLab can open.
"""

import re
from pathlib import Path

from reference import PUBLIC_OBJECTS, get_page_name, get_source_notebook

SITE_DIRECTORY = Path("_docs")
LINK_PATTERN = re.compile(r'<a href="([^":#]+)"><code>(\w+)</code></a>')


def redirect_links(page_path: Path) -> None:
    "Rewrite each link in the page at `page_path` whose text is a public name and whose target is that name's source."

    def replace_link(match: re.Match[str]) -> str:
        "Return the link `match`, redirected if its target is the source of its text."
        url, name = match.groups()
        if name not in PUBLIC_OBJECTS:
            return match[0]
        source_page = (SITE_DIRECTORY / get_source_notebook(PUBLIC_OBJECTS[name])).with_suffix(".html")
        if (page_path.parent / url).resolve() != source_page.resolve():
            return match[0]
        reference_page = SITE_DIRECTORY / "reference" / f"{get_page_name(name)}.html"
        return match[0].replace(url, reference_page.relative_to(page_path.parent, walk_up=True).as_posix(), count=1)

    page_path.write_text(LINK_PATTERN.sub(replace_link, page_path.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    for path in SITE_DIRECTORY.rglob("*.html"):
        redirect_links(path)
