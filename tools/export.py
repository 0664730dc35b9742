"""Format and clean the notebooks, and generate the package and the README from them.

The commands run in a staging directory. Changed files are copied back only if every command succeeds, and no
hand-written content would be lost.
"""

import argparse
import ast
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from checksums import MANIFEST_PATH, build_manifest, find_manual_edits, list_generated_paths
from clean_outputs import clean_notebook
from IPython.core.inputtransformer2 import TransformerManager

BIN_DIRECTORY = Path(sys.executable).parent
COMMANDS = [
    [BIN_DIRECTORY / "ruff", "format", "--quiet", "--no-cache"],
    [BIN_DIRECTORY / "nbdev-clean"],
    [BIN_DIRECTORY / "nbdev-export"],
    [sys.executable, "tools/readme.py"],
]
SOURCE_DIRECTORIES = ["nbs", "tools", "tests"]
SOURCE_FILES = [Path("pyproject.toml"), Path("reptile_nb/__init__.py")]
IGNORED_PATTERNS = shutil.ignore_patterns(".*", "__pycache__", "runs", "reference", "fixtures")
NBDEV_DIRECTIVES = ["default_exp", "export", "exports", "exporti", "hide", "hide_line"]
NBDEV_DIRECTIVE_PATTERN = re.compile(r"^#\| *(\w+)(?: [^:\n]*)?$", re.MULTILINE)  # Quarto's directives have a colon
DEFAULT_EXP_PATTERN = re.compile(r"^#\| *default_exp +(\S+)", re.MULTILINE)
EXPORT_PATTERN = re.compile(r"^#\| *export", re.MULTILINE)


def list_files(root: Path, pattern: str) -> list[Path]:
    "Return the files that match the glob `pattern`, sorted and relative to `root`, without hidden files and caches."
    paths = [path.relative_to(root) for path in sorted(root.glob(pattern)) if path.is_file()]
    return [path for path in paths if not any(name.startswith((".", "__pycache__")) for name in path.parts)]


def find_syntax_error(source: str, is_exported: bool) -> str | None:
    """Return the line number, message and text of the syntax error in a cell's `source`, or None.

    A cell that is not exported may use IPython's magics and top-level `await`.
    """
    flags = 0 if is_exported else ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        if not is_exported:
            source = TransformerManager().transform_cell(source)
        compile(source, "<cell>", "exec", flags, dont_inherit=True)
    except SyntaxError as error:
        lines_by_number = dict(enumerate(source.splitlines(), start=1))
        line = lines_by_number.get(error.lineno or 1, "").strip()
        return f"line {error.lineno}: {error.msg}: {line}"
    return None


def find_export_errors(path: Path, notebooks_by_module: dict[str, Path]) -> Iterator[str]:
    """Yield a message for each error that would prevent the export of the notebook at `path`.

    The notebook is added to `notebooks_by_module`, so that later calls detect a duplicate module name.
    """
    try:
        cells = json.loads(path.read_text("utf-8"))["cells"]
    except (ValueError, KeyError) as error:
        yield f"{path} is not a notebook: {error}"
        return
    sources = {number: "".join(cell["source"]) for number, cell in enumerate(cells, 1) if cell["cell_type"] == "code"}

    module_match = DEFAULT_EXP_PATTERN.search("\n".join(sources.values()))
    if module_match:
        module_name = module_match[1]
        first_path = notebooks_by_module.setdefault(module_name, path)
        if first_path != path:
            yield f"{path} and {first_path} both have `#| default_exp {module_name}`"

    for cell_number, source in sources.items():
        location = f"{path}, cell {cell_number}"
        for directive in set(NBDEV_DIRECTIVE_PATTERN.findall(source)) - set(NBDEV_DIRECTIVES):
            yield f"{location}: `#| {directive}` is not one of {', '.join(NBDEV_DIRECTIVES)}"
        is_exported = EXPORT_PATTERN.search(source) is not None
        if is_exported and not module_match:
            yield f"{location}: it is exported, but the notebook has no `#| default_exp`"
        syntax_error = find_syntax_error(source, is_exported)
        if syntax_error:
            yield f"{location}, {syntax_error}"


def generate_files(staging_directory: Path) -> None:
    "Copy the sources to `staging_directory`, clean the notebooks and run `COMMANDS` there. Exit if a command fails."
    for name in SOURCE_DIRECTORIES:
        shutil.copytree(name, staging_directory / name, ignore=IGNORED_PATTERNS)
    (staging_directory / "reptile_nb").mkdir()
    for path in SOURCE_FILES:
        shutil.copy(path, staging_directory / path)
    for path in staging_directory.glob("nbs/**/*.ipynb"):
        notebook = json.loads(path.read_text("utf-8"))
        clean_notebook(notebook)
        path.write_text(json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")
    for command in COMMANDS:
        if subprocess.run(command, cwd=staging_directory).returncode != 0:
            sys.exit(f"{Path(command[0]).name} failed, and nothing was changed.")


def validate_no_manual_edits(staging_directory: Path) -> None:
    "Exit with the files' names if the export in `staging_directory` would overwrite or delete hand-written content."
    edited_paths = find_manual_edits(staging_directory)
    if not edited_paths:
        return
    lines = ["These files have content that `make export` did not generate:"]
    for path in edited_paths:
        action = "overwritten" if (staging_directory / path).exists() else "deleted"
        lines.append(f"  {path} would be {action}")
    lines.append(
        "Nothing was changed. Move what you want to keep into a notebook: nbs/api for a module, nbs/index.ipynb"
    )
    lines.append("for the README. Then run `make export OVERWRITE=1`, which discards the content of these files.")
    sys.exit("\n".join(lines))


def copy_changed_files(staging_directory: Path, original_contents: dict[Path, bytes]) -> None:
    """Copy the files that differ from `staging_directory` to the working directory, and delete orphaned modules.

    A source file that no longer matches `original_contents` was saved during the export, and is not overwritten.
    """
    for path in list_files(staging_directory, "**/*"):
        generated_content = (staging_directory / path).read_bytes()
        current_content = path.read_bytes() if path.exists() else None
        was_modified = path in original_contents and original_contents[path] != current_content
        if generated_content != current_content and not was_modified:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(generated_content)
    for path in list_generated_paths(Path()):
        if not (staging_directory / path).exists():
            path.unlink()


def export_project(overwrite: bool = False) -> None:
    "Validate every notebook, then export the project in the working directory. `overwrite` discards manual edits."
    errors: list[str] = []
    notebooks_by_module: dict[str, Path] = {}
    for path in list_files(Path(), "nbs/**/*.ipynb"):
        errors.extend(find_export_errors(path, notebooks_by_module))
    if errors:
        sys.exit("\n".join([*errors, "Nothing was changed."]))

    source_paths = [path for directory in SOURCE_DIRECTORIES for path in list_files(Path(), f"{directory}/**/*")]
    original_contents = {path: path.read_bytes() for path in [*source_paths, *SOURCE_FILES]}
    with TemporaryDirectory() as directory_name:
        staging_directory = Path(directory_name)
        generate_files(staging_directory)
        if not overwrite:
            validate_no_manual_edits(staging_directory)
        (staging_directory / MANIFEST_PATH).write_bytes(build_manifest(staging_directory))
        copy_changed_files(staging_directory, original_contents)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--overwrite", action="store_true", help="discard manual edits of the generated files")
    export_project(parser.parse_args().overwrite)
