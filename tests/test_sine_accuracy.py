"Accuracy and prediction intervals on sine waves, with every setting at its default."

import os
import subprocess
import sys

import numpy as np
import pytest

from reptile_nb import SineTasks, load

pytestmark = pytest.mark.slow
GRID = np.linspace(-4.9, 4.9, 100)
OUT_OF_DISTRIBUTION_CURVES = {
    "square_wave": lambda x: 3 * np.sign(np.sin(x)),
    "large_amplitude": lambda x: 20 * np.sin(x + 1),
    "line": lambda x: x,
    "high_frequency": lambda x: 2 * np.sin(3 * x),
}


@pytest.fixture(scope="module")
def default_learner(tmp_path_factory):
    """Return a default learner, fitted in a new process with two intra-op threads on every machine.

    TensorFlow splits its sums among those threads. The rounding moves the coverage of noise-free waves by up to 0.01.
    """
    path = tmp_path_factory.mktemp("sine") / "sine.reptile"
    program = "import sys, reptile_nb as r; r.Reptile(r.mlp()).fit(r.SineTasks()).save(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, path], env=os.environ | {"TF_NUM_INTRAOP_THREADS": "2"}, check=True)
    return load(path)


def compute_coverage(fit, true_y):
    "Return the fraction of `true_y`, the targets on `GRID`, that lies within the prediction interval of `fit`."
    lower, upper = fit.interval(GRID)
    return np.mean((lower <= true_y) & (true_y <= upper))


def test_default_settings_meet_mse_and_coverage_targets(default_learner):
    report = default_learner.evaluate(SineTasks(), shots=[2, 5, 10], baselines=False)
    metrics = report.frame.set_index(["metric", "method", "shots"])["mean"]
    assert metrics["mse", "gradient", 5] <= 0.30
    assert metrics["mse", "gradient", 10] <= 0.05
    assert metrics["mse", "prior", 2] <= 0.01
    assert metrics["mse", "prior", 5] <= 1e-5
    assert 0.85 < metrics["coverage", "prior", 5] < 0.95


@pytest.mark.parametrize("curve", OUT_OF_DISTRIBUTION_CURVES.values(), ids=OUT_OF_DISTRIBUTION_CURVES)
def test_out_of_distribution_task_is_flagged_covered_and_fitted(default_learner, curve):
    rng = np.random.default_rng(0)
    true_y = curve(GRID)
    mae_by_shots = {}
    for shots in (6, 300):
        support_inputs = [rng.uniform(-5, 5, shots) for _ in range(5)]
        fits = [default_learner.adapt(x, curve(x)) for x in support_inputs]
        assert all(fit.unfamiliar for fit in fits)
        assert np.mean([compute_coverage(fit, true_y) for fit in fits]) > 0.75
        mae_by_shots[shots] = np.mean([np.abs(fit.predict(GRID) - true_y) for fit in fits])
    assert mae_by_shots[300] < min(mae_by_shots[6], 0.2)


def test_interval_covers_curve_outside_training_range(default_learner):
    support_x = GRID[::20]
    fit = default_learner.adapt(support_x, 3 * np.sin(support_x))
    assert not fit.unfamiliar

    out_of_range_x = np.array([-40, -8, 5.3, 6, 8, 12])
    true_y = 3 * np.sin(out_of_range_x)
    lower, upper = fit.interval(out_of_range_x)
    assert (lower < true_y).all()
    assert (true_y < upper).all()
    assert default_learner.adapt(out_of_range_x, true_y).unfamiliar


def test_sampled_curves_match_prediction_interval(default_learner):
    fit = default_learner.adapt([0.0], [1.0])
    lower, upper = fit.interval(GRID)
    curves = fit.sample(GRID, 2000)
    assert curves.shape == (2000, 100)
    assert 0.85 < np.mean((lower < curves) & (curves < upper)) < 0.97
