"The Makefile's setup errors, and the consistency of the Python version across configuration files."

import os
import shutil
import subprocess
import tomllib

import pytest
from conftest import ROOT
from uv import find_uv_bin


@pytest.fixture
def checkout(tmp_path):
    "A directory with only the files that the Makefile's setup targets read."
    for name in ("Makefile", "pyproject.toml", "constraints.txt", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def run_failing_make(directory, *arguments):
    "Run `make` with `arguments` in `directory`, require it to fail, and return its recipes' lines of standard error."
    environment = os.environ | {"UV_PYTHON_DOWNLOADS": "never"}
    process = subprocess.run(["make", *arguments], cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode != 0
    return [line for line in process.stderr.splitlines() if not line.startswith("make")]


@pytest.mark.parametrize("target", ["demo", "test"])
def test_missing_python_gives_one_line_error(checkout, target):
    (checkout / ".uv/bin").mkdir(parents=True)
    (checkout / ".uv/bin/uv").symlink_to(find_uv_bin())
    (checkout / ".python-version").write_text("3.99\n")
    [line] = run_failing_make(checkout, target)
    assert line.startswith("Install Python 3.99")


def test_failed_uv_install_gives_one_line_error(checkout):
    [line] = run_failing_make(checkout, "demo", "PYTHON=false")
    assert "install Python 3 with its venv module" in line


def test_configuration_matches_python_version_file():
    version = (ROOT / ".python-version").read_text().strip()
    configuration = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    assert configuration["project"]["requires-python"] == f">={version}"
    assert f"Programming Language :: Python :: {version}" in configuration["project"]["classifiers"]
    assert configuration["tool"]["mypy"]["python_version"] == version
    assert configuration["tool"]["ruff"]["target-version"] == f"py{version.replace('.', '')}"
