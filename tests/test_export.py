"`make export` preserves hand-written files, and notebooks that JupyterLab saved."

import json
import shutil
import subprocess
from pathlib import Path

import export
import nbformat
import pytest
from checksums import MANIFEST_PATH
from clean_outputs import clean_before_save
from conftest import ROOT, run_export

NOTEBOOK = Path("nbs/api/example.ipynb")
MODULE = Path("reptile_nb/example.py")
README = Path("README.md")


def write_notebook(path, *sources):
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = [nbformat.v4.new_code_cell(source, id=f"cell{index}") for index, source in enumerate(sources)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)


def replace_text(path, old_text, new_text):
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))


def read_all_files():
    return {path: path.read_bytes() for path in export.list_files(Path(), "**/*")}


def run_git(command_line, check=True):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *command_line.split()], check=check, capture_output=True)


def commit_all():
    run_git("add --all")
    run_git("commit --message=change")


@pytest.fixture
def sources(tmp_path, monkeypatch):
    "Change to a directory with a project of two notebooks that was never exported."
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tools", "tools", ignore=shutil.ignore_patterns("__pycache__", MANIFEST_PATH.name))
    for name in ("tests", "reptile_nb"):
        Path(name).mkdir()
    for name in ("pyproject.toml", ".gitattributes", ".gitignore"):
        shutil.copy(ROOT / name, name)
    Path("reptile_nb/__init__.py").write_text('__version__ = "0"\n')
    write_notebook(Path("nbs/index.ipynb"), "title = 0")
    write_notebook(NOTEBOOK, "#| default_exp example", "#| export\nfirst = 0", "#| export\nsecond = 0")


def generate_stub_files(staging_directory):
    "Write each notebook's cells to its output file. This replaces nbdev, which takes seconds to start."
    for name in ("tools", "reptile_nb"):
        (staging_directory / name).mkdir()
    for path in Path("nbs").rglob("*.ipynb"):
        output_path = README if path.stem == "index" else Path("reptile_nb", f"{path.stem}.py")
        cells = json.loads(path.read_text())["cells"]
        (staging_directory / output_path).write_text("".join("".join(cell["source"]) + "\n" for cell in cells))


@pytest.fixture
def project(sources, monkeypatch):
    "Export `sources` with the stub generator. The project has no git repository."
    monkeypatch.setattr(export, "generate_files", generate_stub_files)
    export.export_project()


@pytest.fixture
def repository(project):
    "Commit `project` to a new repository."
    run_git("init --initial-branch=main")
    commit_all()


def edit_and_export(old_text, new_text):
    replace_text(NOTEBOOK, old_text, new_text)
    export.export_project()
    assert new_text in MODULE.read_text()


def assert_export_stops(path):
    original_files = read_all_files()
    with pytest.raises(SystemExit, match=rf"(?s){path} would be .*OVERWRITE=1"):
        export.export_project()
    assert read_all_files() == original_files


def test_export_preserves_saved_notebook_and_hand_written_files(sources):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.metadata.kernelspec = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}
    notebook.metadata.language_info = {"name": "python"}
    notebook.cells[1].update(execution_count=1, metadata={"trusted": True, "scrolled": True})
    notebook.cells[1].outputs = [
        nbformat.v4.new_output("execute_result", {"text/plain": "<Fit at 0x7f>\nµ"}, execution_count=1),
        nbformat.v4.new_output("display_data", {"image/png": "AAAA\n"}, metadata={"needs_background": "light"}),
    ]
    model = {"type": "notebook", "content": json.loads(json.dumps(notebook))}
    clean_before_save(model)
    assert model["content"]["cells"][1]["metadata"] == {"trusted": True}
    nbformat.write(nbformat.from_dict(model["content"]), NOTEBOOK)
    modification_time = NOTEBOOK.stat().st_mtime_ns
    export.export_project()
    assert NOTEBOOK.stat().st_mtime_ns == modification_time

    replace_text(NOTEBOOK, "second = 0", "second = 1")
    replace_text(README, "title", "edited")
    Path("reptile_nb/mine.py").write_text("mine = 1\n")
    original_files = read_all_files()
    process = run_export(Path())
    assert process.returncode == 1 and read_all_files() == original_files
    assert process.stderr.splitlines()[1:3] == [
        "  README.md would be overwritten",
        "  reptile_nb/mine.py would be deleted",
    ]
    assert MODULE.name not in process.stderr


@pytest.mark.parametrize("state", ["no repository", "unstaged", "staged", "committed"])
@pytest.mark.parametrize("path", [MODULE, README, Path("reptile_nb/mine.py")], ids=str)
def test_manual_edit_stops_export_unless_overwrite(project, path, state):
    if state != "no repository":
        run_git("init")
        commit_all()
    with path.open("a") as file:
        file.write("mine = 1\n")
    if state == "staged":
        run_git("add --all")
    if state == "committed":
        edit_path = Path("nbs/api/other.ipynb")  # the same commit also has a generated change
        write_notebook(edit_path, "other = 0")
        with MANIFEST_PATH.open("a") as file:
            file.write(f"{'0' * 64}  reptile_nb/other.py\n")
        commit_all()
    assert_export_stops(path)
    export.export_project(overwrite=True)
    assert not path.exists() or "mine" not in path.read_text()


def test_notebook_is_edited_renamed_and_deleted_without_git(project):
    edit_and_export("first = 0", "first = 1")
    MODULE.write_bytes(MODULE.read_bytes().replace(b"\n", b"\r\n"))
    edit_and_export("first = 1", "first = 2")
    renamed_path = NOTEBOOK.rename("nbs/api/renamed.ipynb")
    export.export_project()
    assert not MODULE.exists() and Path("reptile_nb/renamed.py").exists()
    renamed_path.unlink()
    export.export_project()
    assert not Path("reptile_nb/renamed.py").exists()


def test_manual_edit_is_accepted_once_notebook_has_it(project):
    replace_text(MODULE, "first = 0", "first = 1")
    edit_and_export("first = 0", "first = 1")


def test_module_restored_by_git_is_replaced(repository):
    edit_and_export("first = 0", "first = 1")
    run_git(f"checkout -- {MODULE}")
    edit_and_export("first = 1", "first = 2")


@pytest.mark.parametrize("command_line", ["merge --no-edit other", "merge --no-commit other", "rebase other"])
def test_merged_module_is_replaced(repository, command_line):
    run_git("switch --create other")
    edit_and_export("first = 0", "first = 1")
    commit_all()
    run_git("switch main")
    edit_and_export("second = 0", "second = 1")
    commit_all()
    run_git(command_line)
    assert "first = 1" in MODULE.read_text() and "second = 1" in MODULE.read_text()
    edit_and_export("first = 1", "first = 2")


def test_module_with_conflict_markers_is_replaced_unless_edited(repository):
    run_git("switch --create other")
    edit_and_export("first = 0", "first = 1")
    commit_all()
    run_git("switch main")
    edit_and_export("first = 0", "first = 2")
    commit_all()
    run_git("merge other", check=False)
    run_git(f"checkout --theirs {NOTEBOOK}")
    replace_text(MODULE, "second = 0", "second = 9")
    assert_export_stops(MODULE)
    replace_text(MODULE, "second = 9", "second = 0")
    assert "<<<<<<<" in MODULE.read_text()
    edit_and_export("first = 1", "first = 3")
