"""Benchmark utilities: timing, subprocesses, local workers, and tables of results."""

import html
import io
import json
import os
import platform
import re
import socket
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from reptile_nb.utils.concurrency import get_cpu_count

if TYPE_CHECKING:
    from reptile_nb import Report, Reptile, Tasks

# The tests set this, and lay tests/small.ini over settings.ini, to run every benchmark at a small size.
IS_SMALL_RUN = os.environ.get("REPTILE_SMALL") == "1"

# A child's peak memory begins at its parent's, so a small process starts the command and reports its peak in kB.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    "Return the shortest wall time of `repeats` calls of `function`, in seconds."
    times = []
    for _ in range(1 if IS_SMALL_RUN else repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_process(*command: Any, core_count: int | None = None) -> tuple[float, float, str]:
    "Return the seconds, the peak memory in GB and the output of `command`, on `core_count` cores if given. Linux only."
    affinity_prefix = (
        ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:core_count]))] if core_count else []
    )
    start = time.perf_counter()
    process = subprocess.run(
        [*affinity_prefix, sys.executable, "-Sc", LAUNCHER_SCRIPT, *map(str, command)],
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    output, _, peak_kilobytes = process.stdout.strip().rpartition("\n")
    return time.perf_counter() - start, int(peak_kilobytes) / 1e6, output


@contextmanager
def start_local_workers(code: str, *arguments: Any, count: int = 2) -> Iterator[list[subprocess.Popen[bytes]]]:
    "Yield `count` Python processes that each run `code` with a `TF_CONFIG` on loopback; they are killed afterwards."
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    with ExitStack() as stack:
        workers = []
        for index in range(count):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = [sys.executable, "-c", code, *map(str, arguments)]
            workers.append(stack.enter_context(subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config})))
            stack.callback(workers[-1].kill)
        yield workers


def format_value(value: Any) -> Any:
    "Return a float as text, with three significant digits or as an integer; any other `value` unchanged."
    if not isinstance(value, float):
        return value
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def describe_processor() -> str:
    "Return the processor's name and its widest vector instruction set. Without /proc/cpuinfo, return its architecture."
    cpu_info_path = Path("/proc/cpuinfo")
    cpu_info = cpu_info_path.read_text() if cpu_info_path.exists() else ""
    name_match = re.search(r"model name\s*: (.*)", cpu_info)
    name = name_match[1] if name_match else platform.machine()
    for flag, instruction_set in {"avx512f": "AVX-512", "avx2": "AVX2"}.items():
        if flag in cpu_info.split():
            return f"{name} with {instruction_set}"
    return name


class ResultTable(NamedTuple):
    "A table of results under a plain-text title and the hardware. The benchmarks' front page collects them."

    title: str
    table: pd.DataFrame

    @property
    def caption(self) -> str:
        "The title, with the processor and the TensorFlow version."
        environment = f"{describe_processor()}, {get_cpu_count()} cores, TensorFlow {version('tensorflow')}"
        if IS_SMALL_RUN:
            environment += "; small size, not for quoting"
        return f"{self.title} ({environment})"

    def __repr__(self) -> str:
        return f"{self.caption}\n{self.table.map(format_value).to_string()}"

    def _repr_html_(self) -> str:
        table = self.table.map(format_value).to_html(border=0)
        return f'<div class="figures"><p>{html.escape(self.caption)}</p>{table}</div>'


def tabulate_accuracies(report: Report) -> pd.DataFrame:
    "Return the accuracies of `report` in per cent, with half the 95% confidence interval."
    frame = report.frame.set_index(["method", "shots"])
    return pd.DataFrame(
        {"accuracy": 100 * frame["mean"], "±": 100 * (frame["high"] - frame["mean"]), "episodes": frame["tasks"]}
    )


def set_up_mock_omniglot(data_directory: Path) -> None:
    "Write archives with Omniglot's layout and one random image to `data_directory`, and set `REPTILE_DATA` to it."
    character_count = 225
    drawing_count = 11
    image_file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8), dtype="uint8")).save(image_file, "png")
    (data_directory / "omniglot").mkdir()
    for subset in ("background", "evaluation"):
        with zipfile.ZipFile(data_directory / f"omniglot/images_{subset}.zip", "w") as archive:
            for index in range(character_count * drawing_count):
                archive.writestr(f"{index // drawing_count}/{index}.png", image_file.getvalue())
    os.environ["REPTILE_DATA"] = str(data_directory)


def run_ablation(learner: Reptile, train: Tasks, test: Tasks, shots: int) -> pd.Series:
    "Return the mean squared error, on the same episodes, of the prior and of gradient steps, each with a component removed."
    from reptile_nb.prior.model import sample_training_tasks, start_prior_fit

    state = learner.learned
    priors = {}
    variants = {
        "prior without local weights": {"use_local_weights": False},
        "prior without either": {"learn_features": False, "use_local_weights": False},
        "prior without learned features": {"learn_features": False},
    }
    for name, options in list(variants.items())[-1 if IS_SMALL_RUN else 0 :]:
        rng = np.random.default_rng([state.settings.seed, 3])  # as in `fit`, so that the tasks are the same
        prior_tasks = sample_training_tasks(train.prepared(state.transformer)[0], rng)
        with start_prior_fit(prior_tasks, state.targets, rng, **options) as wait_for_prior:
            priors[name] = wait_for_prior()[0].predict
    frame = learner.evaluate(test, shots, episodes=20 if IS_SMALL_RUN else 1000, baselines=priors).frame
    errors = frame[frame["metric"] == "mse"].set_index("method")["mean"]
    names = {"gradient": "gradient steps", "from_scratch": "gradient steps without meta-learning"}
    return errors[["prior", *sorted(priors, reverse=True), *names]].rename(names)
