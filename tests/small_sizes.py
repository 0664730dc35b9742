"Shorten long training from outside the package, which has no switch for tests."

import configparser
from pathlib import Path

from reptile_nb.evaluation import cross_validation, diagnostics, verdict
from reptile_nb.prior import calibration, deep_kernel, model

TESTS = Path(__file__).parent

# `iterations` limits only the gradient training, so the tests shrink the prior and its cross-validation themselves.
SMALL_SIZES = {
    (deep_kernel, "ITERATIONS"): 100,
    (model, "SAMPLED_TASK_COUNT"): 60,
    (model, "MAX_CALIBRATION_EPISODES"): 1000,
    (model, "MAX_TUNING_EPISODES"): 250,
    (calibration, "MAX_EVALUATIONS"): 10,
    (cross_validation, "EPISODES_PER_FOLD"): {"random": 2, "first": 1},
    (verdict, "EPISODES_PER_FOLD"): 24,
    (diagnostics, "EPISODES_PER_FOLD"): 8,
}
DEFAULT_SIZES = {(module, name): getattr(module, name) for module, name in SMALL_SIZES}

# Regular expressions and their replacements, for the cells of notebooks that train or evaluate for long.
SMALL_CELLS = {
    "api/evaluation/verdict": [("EPISODES_PER_FOLD = 200", "EPISODES_PER_FOLD = 24")],
    "tutorials/01_textbook": [("shots=10", "shots=10, episodes=100")],
    "tutorials/02_prior": [("10_000", "1000"), ("episodes=200", "episodes=16")],
    "tutorials/03_table": [(r"\.fit\((tasks|training)\)", r".fit(\1, iterations=20)")],
    "tutorials/04_model": [
        ("iterations=4000", "iterations=400"),
        (r"fit\(sample_oscillation\)", "fit(sample_oscillation, 600)"),
        ("episodes=200", "episodes=32"),
    ],
    "tutorials/05_why": [("episodes=500", "episodes=100")],
    "tutorials/07_forecast": [(r"\.fit\(countries\)", ".fit(countries, iterations=20)")],
    "tutorials/08_classes": [
        (r"sample\(70", "sample(28"),
        (r"fit\(tasks\)", "fit(tasks, 2)"),
        ("episodes=100", "episodes=4"),
    ],
}


def set_sizes(constants):
    for (module, name), value in constants.items():
        setattr(module, name, value)


def write_small_settings(directory):
    "Write the project's `settings.ini` to `directory`, with the values of `small.ini` in place of its own."
    settings = configparser.ConfigParser(interpolation=None)
    settings.read([TESTS.parent / "settings.ini", TESTS / "small.ini"], "utf-8")
    with open(directory / "settings.ini", "w", encoding="utf-8") as file:
        settings.write(file)


if __name__ == "__main__":  # as a kernel's startup script
    set_sizes(SMALL_SIZES)
