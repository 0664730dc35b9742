"""Generate README.md and its image from nbs/index.ipynb. Unlike nbdev-readme, this does not need Quarto."""

import json
import re
from base64 import b64decode
from pathlib import Path
from typing import Any

HEADER = "<!-- Generated from nbs/index.ipynb by `make export`. -->"
IMAGE_PATH = Path("nbs/images/adaptation.png")
DEFAULT_ALT_TEXT = "A sine wave fitted to five support points"


def convert_markdown_cell(source: str) -> str:
    "Return the Markdown `source` with its links made relative to the repository root."
    return re.sub(r"\]\((?=\w+/)", "](nbs/", source)


def convert_code_cell(source: str, outputs: list[dict[str, Any]]) -> list[str]:
    "Return the Markdown blocks for a code cell's `source` and `outputs`. Write an image output to `IMAGE_PATH`."
    directives = dict(re.findall(r"^#\| *([\w-]+):? *(.*)", source, re.MULTILINE))
    if "hide" in directives:
        return []
    blocks = []
    if directives.get("echo") != "false":
        code = re.sub(r"^#\|.*\n", "", source, flags=re.MULTILINE)
        blocks.append(f"```python\n{code}\n```")
    for output in outputs:
        encoded_image = output.get("data", {}).get("image/png")
        if encoded_image:
            IMAGE_PATH.parent.mkdir(exist_ok=True)
            IMAGE_PATH.write_bytes(b64decode(encoded_image))
            alt_text = directives.get("fig-alt", DEFAULT_ALT_TEXT).strip("\"'")
            blocks.append(f"![{alt_text}]({IMAGE_PATH.as_posix()})")
        elif "text" in output:
            blocks.append(f"```\n{''.join(output['text'])}```")
    return blocks


def main() -> None:
    "Write README.md in the working directory."
    blocks = [HEADER]
    for cell in json.loads(Path("nbs/index.ipynb").read_text("utf-8"))["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            blocks.append(convert_markdown_cell(source))
        else:
            blocks.extend(convert_code_cell(source, cell["outputs"]))
    markdown = "\n\n".join(blocks)
    markdown = markdown.replace("```\n\n```python\n", "\n")  # merge adjacent code blocks
    Path("README.md").write_text(markdown + "\n", "utf-8")


if __name__ == "__main__":
    main()
