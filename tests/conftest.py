import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from small_sizes import DEFAULT_SIZES, SMALL_SIZES, set_sizes
from threadpoolctl import threadpool_limits

import reptile_nb
from reptile_nb import backend
from reptile_nb.serialization.archive import read_archive

os.environ |= {"MPLBACKEND": "agg", "REPTILE_SMALL": "1"}
# The tests fill every core, and then the threads within one product spend most of their time spinning for each other.
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
threadpool_limits(1, "blas")  # for NumPy's copy, which has read the environment already
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "nbs/benchmarks"))  # for `measuring`

backend.COMPILE_CACHE_SIZE = 1000  # tests in different files reuse each other's compiled functions

set_sizes(SMALL_SIZES)


@pytest.fixture
def default_sizes():
    "Undo `SMALL_SIZES` during one test."
    set_sizes(DEFAULT_SIZES)
    yield
    set_sizes(SMALL_SIZES)


def generate_sensor_table(task_count=40, seed=0, prefix="s"):
    "Return a table of noisy saturating curves, each with its own amplitude and rate."
    rng = np.random.default_rng(seed)
    hours = np.arange(0.0, 10)
    curves = rng.uniform(10, 20, (task_count, 1)) * (1 - np.exp(-rng.uniform(0.2, 0.6, (task_count, 1)) * hours)) + 5
    names = np.repeat([f"{prefix}{i}" for i in range(task_count)], len(hours))
    drift = (curves + rng.normal(0, 0.1, curves.shape)).round(2).ravel()
    return pd.DataFrame({"sensor": names, "hour": np.tile(hours, task_count), "drift": drift})


def generate_query_table(task_count=6):
    "Return a table of new sensors with three support rows each, and the true targets of all rows."
    table = generate_sensor_table(task_count, seed=1, prefix="n")
    return table.assign(drift=table["drift"].where(table["hour"].isin([1, 4, 8]))), table["drift"]


def fit_table(table, x="hour", y="drift", iterations=20, **options):
    "Return a learner fitted to `table`, whose tasks are in the column `sensor`."
    outputs = 1 if isinstance(y, str) else len(y)
    tasks = reptile_nb.TableTasks(table, "sensor", x, y, **options)
    return reptile_nb.Reptile(reptile_nb.mlp(outputs=outputs)).fit(tasks, iterations=iterations)


def build_small_learner(learner_class=reptile_nb.Reptile, model=None, **settings):
    "Return an unfitted learner with a tiny network, no prior and 40 iterations."
    return learner_class(model or reptile_nb.mlp(hidden=(8,)), **{"prior": False, "iterations": 40} | settings)


def read_checkpoint_iterations(path):
    "Return the number of iterations in the checkpoint at `path`, or 0 if there is no such file."
    if not path.exists():
        return 0
    with read_archive(path, "checkpoint") as contents:
        return len(contents["history"])


def mark_slow_except(names, *quick_names):
    "Return `names` as test parameters. `make test` runs the `quick_names`, and `make test-slow` the others."
    assert set(quick_names) <= set(names)
    return [pytest.param(name, marks=[] if name in quick_names else [pytest.mark.slow]) for name in names]


def get_flat_weights(learner):
    "Return the meta-learned initialization as one vector."
    return np.concatenate([array.ravel() for array in learner.model.get_weights()])


def rewrite_archive(path, transform_contents):
    "Replace the JSON contents of the archive at `path` by `transform_contents(contents)`."
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["reptile.json"] = json.dumps(transform_contents(json.loads(members["reptile.json"])))
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def is_one_line(error):
    "Return whether a message was written as one line. `ReptileError` escapes line breaks, so they are looked for escaped."
    return not re.search(r"\\[nr]|\x1b|Traceback", str(error)) and len(str(error)) < 400


@pytest.fixture(scope="session")
def table_learner():
    return fit_table(generate_sensor_table(), iterations=200)


@pytest.fixture
def clone(tmp_path):
    "A copy of the project that a test may edit."
    ignored = shutil.ignore_patterns(".*", "__pycache__", "runs")
    for name in ("nbs", "tools", "tests", "reptile_nb"):
        shutil.copytree(ROOT / name, tmp_path / "clone" / name, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "settings.ini"):
        shutil.copy(ROOT / name, tmp_path / "clone")
    return tmp_path / "clone"


def run_export(root):
    "Run the script of `make export` in the directory `root`."
    return subprocess.run([sys.executable, "tools/export.py"], cwd=root, capture_output=True, text=True)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # only these tests need it

    executable = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert executable, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    "A page that may reach only loopback; `page.faults` collects errors and blocked requests."
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.faults = []
    page.route(
        re.compile(r"^https?://(?!127\.0\.0\.1[:/])"),
        lambda route: (page.faults.append(route.request.url), route.abort()),
    )
    page.on("console", lambda message: message.type == "error" and page.faults.append(message.text))
    page.on("pageerror", lambda error: page.faults.append(str(error)))
    yield page
    page.close()


LONG_TEST_PATTERN = re.compile(
    r"test_(workers|sine_accuracy|predictions|time|training|browser)\.py|\[(index|tutorials/|benchmarks/)"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    "Tests of one file run in one process, which shares their compiled code; the rest go to any free worker."
    for item in items:
        if item.path.name not in ("test_notebooks.py", "test_keras.py", "test_package.py", "test_lab.py"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    # The long ones start first, so that the short ones are left to even out the end.
    items.sort(key=lambda item: not LONG_TEST_PATTERN.search(item.nodeid))
