"Every notebook runs end to end, and the package and the README are what the notebooks give."

import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from checksums import MANIFEST_PATH, build_manifest
from conftest import ROOT, generate_sensor_table, run_export
from notebook_runner import read_cells, run_here
from small_sizes import SMALL_CELLS, write_small_settings

from reptile_nb import load

NBS = ROOT / "nbs"
NOTEBOOKS = sorted(path for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
BIN = Path(sys.executable).parent


@pytest.fixture(scope="session")
def small_nbs(tmp_path_factory):
    "A copy of the notebooks' directory. The `settings.ini` above it is the project's, with `small.ini` laid over it."
    root = tmp_path_factory.mktemp("small")
    write_small_settings(root)
    for name in ("pyproject.toml", "tests"):  # for nbdev-test, and for the chapters that open a fixture
        (root / name).symlink_to(ROOT / name)
    return shutil.copytree(NBS, root / "nbs", ignore=shutil.ignore_patterns(".*", "__pycache__"))


def needs_subprocess(name):
    "Return whether the notebook imports PyTorch or JAX, which must not stay loaded for the other tests."
    has_peers = find_spec("torch") or find_spec("jax")
    return has_peers and name in ("benchmarks/01_speed", "benchmarks/02_models")


def run_with_nbdev(path):
    process = subprocess.run([BIN / "nbdev-test", path], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0 and "Success" in process.stdout, process.stdout + process.stderr


def collect_runnable_notebooks():
    "Yield a test parameter for each notebook that has code."
    for path in NOTEBOOKS:
        if any(cell["cell_type"] == "code" for cell in read_cells(path)):
            name = path.relative_to(NBS).with_suffix("").as_posix()
            yield pytest.param(name, marks=[pytest.mark.slow] if name.startswith(("tutorials/", "benchmarks/")) else [])


def test_nbdev_test_runs_notebook(small_nbs):
    run_with_nbdev(small_nbs / "api/utils/concurrency.ipynb")


@pytest.mark.parametrize("name", list(collect_runnable_notebooks()))
def test_notebook_runs(name, small_nbs):
    path = small_nbs / f"{name}.ipynb"
    if needs_subprocess(name):
        run_with_nbdev(path)
    else:
        with chdir(path.parent), patch.dict(os.environ):
            scope = run_here(path, SMALL_CELLS.get(name, []))
        if name == "tutorials/01_textbook":  # it never stops at a student's edit, so its claims are checked here
            as_printed, fixed, longer = scope["scores"].loc["gradient"]
            assert scope["max_difference"] < 1e-4 and as_printed > 3 and longer < fixed < 1.5


def test_table_tutorial_works_as_template(small_nbs, tmp_path):
    table = generate_sensor_table(12).rename(columns={"sensor": "Well $1", "drift": "Level (m)"})
    table["Visit"] = pd.Timestamp("2025-01-06") + pd.to_timedelta(7 * table.pop("hour"), "D")
    table.assign(Depth=table.index // 10 % 4).to_excel(tmp_path / "wells.xlsx", index=False)
    names = '"Well $1", ["Visit", "Depth"], "Level (m)"'
    edits = [("(?m)^FILE = .*", 'FILE = "wells.xlsx"'), ("TASK, X, Y = .*", f"TASK, X, Y = {names}")]
    with chdir(tmp_path):
        run_here(small_nbs / "tutorials/03_table.ipynb", edits + SMALL_CELLS["tutorials/03_table"])
    output_directory = tmp_path / "runs/table"
    predictions = pd.read_csv(output_directory / "predictions.csv")
    assert predictions["Level (m)"].isna().any() and predictions["prediction"].between(3, 30).all()
    assert len(load(output_directory / "learner.reptile").predict(tmp_path / "wells.xlsx")) == len(table)
    assert "Level (m)" in (output_directory / "report.html").read_text("utf-8")


def read_generated_files(root):
    paths = [root / "README.md", *root.glob("reptile_nb/**/*.py"), *root.glob("nbs/images/*")]
    paths += [root / path.relative_to(ROOT) for path in NOTEBOOKS]
    return {path.relative_to(root): path.read_bytes() for path in paths}


def test_generated_files_match_notebooks(clone):
    (clone / "reptile_nb/of_a_deleted_notebook.py").touch()
    assert run_export(clone).returncode == 0
    regenerated, committed = read_generated_files(clone), read_generated_files(ROOT)
    stale = [str(path) for path in regenerated | committed if regenerated.get(path) != committed.get(path)]
    assert not stale, f"run `make export`: {stale}"
    recorded_entries = set((ROOT / MANIFEST_PATH).read_bytes().splitlines())  # a merge may leave extra entries
    assert recorded_entries >= set(build_manifest(ROOT).splitlines()), f"run `make export`: {MANIFEST_PATH} is stale"


@pytest.mark.parametrize(
    "old, new, expected_pattern",
    [
        (
            "return task.train(initial_weights) -",
            "return task.train(initial_weights -",
            r"meta_gradients.ipynb, cell \d+, line \d+: ",
        ),
        ("#| default_exp train.meta_gradients", "", r"meta_gradients.ipynb, cell 4: it is exported, but"),
        (
            "#| default_exp train.meta_gradients",
            "#| default_exp train.inner_loop",
            "meta_gradients.ipynb and .*inner_loop.ipynb both",
        ),
        ('"#| export\\n"', '"#| exprot\\n"', r"meta_gradients.ipynb, cell 4: `#\| exprot` is not one of"),
        ('"cells": [', "<<<<<<< HEAD", "meta_gradients.ipynb is not a notebook"),
    ],
)
def test_failed_export_names_cell_and_changes_nothing(clone, old, new, expected_pattern):
    path = clone / "nbs/api/train/meta_gradients.ipynb"
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    before = read_generated_files(clone)
    process = run_export(clone)
    assert process.returncode and re.search(expected_pattern, process.stderr) and read_generated_files(clone) == before


def test_stored_outputs_have_no_errors_or_local_paths():
    for path in NOTEBOOKS:
        for output in (output for cell in read_cells(path) for output in cell.get("outputs", [])):
            assert output["output_type"] != "error" and output.get("name") != "stderr", path
            assert "application/vnd.jupyter.widget-view+json" not in output.get("data", {}), f"make refresh NB={path}"
            text = str(output.get("text", "")) + str(output.get("data", {}).get("text/plain", ""))
            assert not re.search(r"/(home|Users|tmp)/|it/s|small size", text), path


def test_tutorial_links_resolve_without_built_site():
    for path in [NBS / "index.ipynb", *NBS.glob("tutorials/*.ipynb")]:
        text = "\n".join("".join(cell["source"]) for cell in read_cells(path) if cell["cell_type"] == "markdown")
        for target in re.findall(r"\]\(([^:#)]+)[#)]", text):
            assert target.endswith(".ipynb") and (path.parent / target).is_file(), (path, target)


def test_tutorials_assign_learner_before_fit():
    for path in [NBS / "index.ipynb", *NBS.glob("tutorials/*.ipynb")]:
        for cell in read_cells(path):
            if cell["cell_type"] == "code":
                assert not re.search(r"(?m)^\w+ = .*[)\]]\.fit\(", "".join(cell["source"])), path


MISTAKES = [  # each turns a solution into a likely wrong answer
    ("(adapted_weights.mean(axis=0) - initial_weights)", "(adapted_weights - initial_weights).sum(axis=0)"),
    ("adapted_weights.mean(axis=0)", "np.median(adapted_weights, axis=0)"),
    ("adapted_weights.mean(axis=0)", "adapted_weights[-1]"),
    ("initial_weights + outer_step", "initial_weights - outer_step"),
    ("2 * features.T @ (features @ weights - y) / len(x)", "features.T @ (features @ weights - y)"),
    ("learning_rate * 2 *", "learning_rate *"),
    (" / len(x)", ""),
    ("features.T @ (features @ weights - y)", "np.diag(features.T @ (features * weights - y[:, None]))"),
    ("range(steps)", "range(2)"),
    ("np.sin(x), np.cos(x)", "np.cos(x), np.sin(x)"),
    ("1 - (1 - learning_rate * curvatures) ** steps", "curvatures"),
    ("1 - (1 - learning_rate * curvatures) ** steps", "curvatures ** (1 / steps)"),
    (" * (y - mean[index])", ""),
    ("(y - mean[index])", "y"),
    (" / covariance[index, index]", ""),
    ("covariance[index] / covariance[index, index]", "covariance[0] / covariance[0, 0]"),
    ("np.quantile(np.abs(errors) / deviations, level)", "level * np.max(np.abs(errors) / deviations)"),
    ("np.abs(errors)", "errors"),
    (" / deviations, level)", ", level) / deviations.mean()"),
    ("deviations, level)\n", "deviations, 0.9)\n"),
]


def test_exercises_accept_solutions_and_reject_mistakes(capsys):
    none_message = "Not written yet, or the `return` is missing: the function returned None.\n"
    scope = {}
    solved_count = 0
    tested_mistakes = []

    def run_cell(code):
        exec(code, scope)
        return capsys.readouterr().out

    for cell in read_cells(NBS / "tutorials/06_exercises.ipynb"):
        source = "".join(cell["source"])
        if cell["cell_type"] == "code":
            assert run_cell(source) == (none_message if "return None" in source else "")
            check_line = source.splitlines()[-1]
        elif solution_match := re.search(r"<details>.*```python\n(.*)```", source, re.S):
            assert run_cell(solution_match[1] + check_line) == "Correct!\n"
            assert run_cell(solution_match[1].replace("return ", "") + check_line) == none_message
            solved_count += 1
            for correct_code, incorrect_code in filter(lambda mistake: mistake[0] in solution_match[1], MISTAKES):
                assert run_cell(solution_match[1].replace(correct_code, incorrect_code) + check_line).startswith(
                    "Not yet"
                ), incorrect_code
                tested_mistakes.append((correct_code, incorrect_code))
    assert solved_count == 5 and tested_mistakes == MISTAKES
