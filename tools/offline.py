"""Remove RequireJS and jQuery from the built site. Quarto loads them from a CDN for any HTML output; no page uses them."""

import re
from pathlib import Path

UNUSED_SCRIPT_PATTERN = re.compile(
    r'<script src="https://[^"]*/(require|jquery)\.min\.js".*?</script>'
    r"|<script[^>]*>define\('jquery'.*?</script>"
)

if __name__ == "__main__":
    for page_path in Path("_docs").rglob("*.html"):
        html = page_path.read_text("utf-8")
        page_path.write_text(UNUSED_SCRIPT_PATTERN.sub("", html), "utf-8")
