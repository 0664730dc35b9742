"The package, installed outside the checkout with no constraints file, as users install it. Run by `make test-package`."

import ast
import io
import os
import re
import shutil
import subprocess
import sys
from functools import partial

import pandas as pd
import pytest
from conftest import ROOT
from notebook_runner import apply_edits, read_cells
from small_sizes import SMALL_CELLS, write_small_settings

pytestmark = pytest.mark.package
UV = [sys.executable, "-m", "uv"]
GIT_URL = f"git+{ROOT.as_uri()}"


def run_command(directory, *command):
    "Run `command` in `directory`, and require exit status 0. Modules are compiled at their first import, and cached."
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture
def run(tmp_path):
    "`run_command` bound to `tmp_path`, which is deleted after the test."
    yield partial(run_command, tmp_path)
    shutil.rmtree(tmp_path)  # an environment takes gigabytes


def install_and_run_readme_commands(run, directory, package):
    "Install `package` in `directory / 'env'`, and run the README's commands there. They write `elnino.reptile`."
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--no-compile", package)
    [site_packages] = directory.glob("env/lib/*/site-packages")
    assert (site_packages / "reptile_nb/py.typed").exists()
    assert [name for name in ("nbdev", "fastcore", "jupyterlab") if (site_packages / name).exists()] == []

    shutil.copytree(ROOT / "nbs/data", directory / "data")
    for arguments in [
        "sine --out figures",
        "fit data/elnino.csv --task year --x month --y temp_c --out elnino.reptile",
        "predict elnino.reptile data/elnino_new.csv --out forecast.xlsx --plot forecast.png",
    ]:
        assert run("env/bin/reptile-nb", *arguments.split()).stderr == ""
    assert len(list(directory.glob("figures/*.png"))) == 4
    predictions = pd.read_excel(directory / "forecast.xlsx", engine="openpyxl")["prediction"]
    assert predictions.between(15, 32).sum() == 36  # three years of monthly sea temperatures, in degrees Celsius


def collect_tutorial_imports():
    "Yield every import statement of the tutorials."
    for path in ROOT.glob("nbs/tutorials/*.ipynb"):
        for cell in read_cells(path):
            if cell["cell_type"] != "code":
                continue
            source_without_magics = "".join(line for line in cell["source"] if not line.startswith("%"))
            for node in ast.walk(ast.parse(source_without_magics)):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    yield ast.unparse(node)


def test_wheel_runs_readme_commands_and_tutorials(run, tmp_path):
    run(*UV, "build", "--out-dir", "dist", ROOT)  # builds the sdist, and the wheel from the sdist
    [wheel] = tmp_path.glob("dist/*.whl")
    install_and_run_readme_commands(run, tmp_path, wheel)

    [examples_directory] = tmp_path.glob("env/lib/*/site-packages/reptile_nb/examples")
    assert {path.name for path in examples_directory.iterdir()} == {"settings.ini", *os.listdir(ROOT / "nbs/data")}

    run("env/bin/pip", "install", "--no-compile", "ipykernel", "nbclient")
    run("env/bin/python", "-c", "\n".join(collect_tutorial_imports()))
    directory = tmp_path / "empty"
    directory.mkdir()
    tutorial = (ROOT / "nbs/tutorials/03_table.ipynb").read_text("utf-8")
    (directory / "table.ipynb").write_text(apply_edits(tutorial, SMALL_CELLS["tutorials/03_table"]), "utf-8")
    run("env/bin/jupyter-execute", directory / "table.ipynb")
    assert (directory / "runs/table/report.html").exists()


def test_git_url_runs_readme_commands_and_small_install_predicts_on_python_315(run, tmp_path):
    write_small_settings(tmp_path)  # the wheel's test runs `sine` at its default size
    install_and_run_readme_commands(run, tmp_path, GIT_URL)

    guide = (ROOT / "nbs/guide/light.ipynb").read_text("utf-8")
    requirements = " ".join(re.findall(r"pip install ([a-z][\w\- ]+)", guide)).split()
    run(*UV, "venv", "--seed", "--python", "3.15", "small")
    run("small/bin/pip", "install", "--no-compile", *requirements)
    run("small/bin/pip", "install", "--no-deps", GIT_URL)
    assert not (tmp_path / "small/lib/python3.15/site-packages/keras").exists()

    output = run("small/bin/reptile-nb", "predict", "elnino.reptile", "data/elnino_new.csv").stdout
    columns = ["prediction", "lower", "upper"]
    expected = pd.read_excel(tmp_path / "forecast.xlsx", engine="openpyxl")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(output))[columns], expected[columns], rtol=1e-5)
