"The guarantees of `adapt` and `evaluate`."

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import is_one_line
from hypothesis import given
from hypothesis import strategies as st

from reptile_nb import Reptile, ReptileError, SineTasks, mlp
from reptile_nb.backend import keras
from reptile_nb.learner.predictors import build_predictor

GRID = np.linspace(-4.9, 4.9, 100)


@pytest.fixture(scope="module")
def sine_learner():
    return Reptile(mlp()).fit(SineTasks(), 1000)


def test_report_has_baselines_and_caption(sine_learner):
    report = sine_learner.evaluate(SineTasks(), shots=3, episodes=30)
    assert list(report.frame) == ["method", "shots", "steps", "metric", "mean", "low", "high", "tasks"]
    assert set(report.frame["method"]) == {"gradient", "prior", "no_adaptation", "from_scratch", "joint_training"}
    for expected_text in ("mse", "3 shots", "95% confidence interval over 30 tasks", "Trained on up to 36 shots"):
        assert expected_text in repr(report)


@pytest.mark.parametrize("method", ["gradient", "prior"])
def test_predictions_are_independent_of_batching_and_threads(sine_learner, method):
    episodes = [SineTasks().episodes(1, k, np.random.default_rng(k))[0] for k in (3, 3, 5, 9, 200)]
    batched_predictions = build_predictor(sine_learner.learned, method)(episodes)
    with ThreadPoolExecutor(4) as pool:
        single_means = list(
            pool.map(
                lambda episode: sine_learner.adapt(episode.x[::-1, 0], episode.y[::-1], method).predict(
                    episode.x_new[:, 0]
                ),
                episodes,
            )
        )
    for single_mean, prediction in zip(single_means, batched_predictions, strict=True):
        assert single_mean.shape == (100,)
        np.testing.assert_allclose(single_mean, prediction.mean[:, 0], atol=2e-3)


def test_fit_is_isolated_from_later_changes():
    learner = Reptile(mlp(), prior=False).fit(SineTasks(), 20)
    x = np.array([0.0, 1])
    y = np.array([1.0, 2])
    fit = learner.adapt(x, y)
    before = fit.predict(GRID)
    x[:], y[:] = 9, 9
    learner.fit(SineTasks(), 30).adapt(x, y)
    assert (fit.predict(GRID) == before).all()
    with pytest.raises(ReptileError, match="prior=False"):
        fit.interval(GRID)


@given(
    st.floats(0.5, 4.8),
    st.floats(0.1, 3),
    st.lists(st.integers(0, 99), min_size=0, max_size=12),
    st.sampled_from(["prior", "gradient"]),
)
def test_intervals_are_nested_around_prediction(sine_learner, amplitude, phase, indices, method):
    fit = sine_learner.adapt(GRID[indices], amplitude * np.sin(GRID[indices] + phase), method)
    inner_lower, inner_upper = fit.interval(GRID, 0.5)
    outer_lower, outer_upper = fit.interval(GRID, 0.999)
    assert (np.diff([outer_lower, inner_lower, fit.predict(GRID), inner_upper, outer_upper], axis=0) > 0).all()


def test_suggestion_is_a_candidate(sine_learner):
    grid = np.linspace(0.5, 4, 36)
    assert sine_learner.adapt([-3], [1]).suggest(grid) in grid


@pytest.mark.parametrize("sign, expected_direction", [(1, "up"), (-1, "down")])
def test_crossing_direction_is_that_of_the_crossing_on_the_grid(sine_learner, sign, expected_direction):
    x = np.linspace(-4.5, 4.5, 10)
    crossing = sine_learner.adapt(x, sign * 2 * np.sin(x)).crossing(sign, np.linspace(0, 1.5, 20))
    assert crossing.direction == expected_direction and crossing.median == pytest.approx(np.arcsin(0.5), abs=0.1)


def test_multi_label_classifier_thresholds_each_output():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "sigmoid")])
    model.set_weights([np.eye(3), np.zeros(3)])
    x = np.random.default_rng(0).normal(size=(8, 3))
    fit = Reptile(model, loss="binary_crossentropy").fit([(x, x > 0)], 1).adapt(x, x > 0, steps=0)
    assert fit.classify([[2, 2, -2], [-2, -2, -2]]) == [[1, 1, 0], [0, 0, 0]]


def test_prior_uses_both_inputs():
    def sample_surface(k, rng):
        x = rng.uniform(-2, 2, (k, 2))
        a, b = rng.normal(size=2)
        return x, a * np.sin(x[:, 0]) + b * x[:, 1]

    learner = Reptile(mlp()).fit([sample_surface(30, np.random.default_rng(seed)) for seed in range(60)], 200)
    mean = learner.evaluate(sample_surface, 6, episodes=100, baselines=False).frame.set_index(["metric", "method"])[
        "mean"
    ]
    assert mean["mse", "prior"] < 0.03  # ignoring either input costs 0.59 or more


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda learner: learner.adapt([1, 2], [1, np.nan]), "y has NaN or infinity in row 1"),
        (lambda learner: learner.adapt([[1, 2]], [1]), r"x has shape \(1, 2\)"),
        (lambda learner: learner.adapt([1, 2], [[1, 2], [3, 4]]), r"y has shape \(2, 2\)"),
        (lambda learner: learner.adapt(["a"], [1]), "array of numbers"),
        (lambda learner: learner.adapt([1], [1], "best"), "method must be one of"),
        (lambda learner: learner.adapt([1], [1], "prior", steps=3), "steps=3 counts gradient steps"),
        (lambda learner: learner.adapt([1], [1]).predict([np.inf]), "NaN or infinity"),
        (lambda learner: learner.adapt([1], [1]).sample(np.zeros(5000)), "1 to 2,000 rows; got 5,000"),
        (lambda learner: learner.evaluate(SineTasks(), shots=[-1]), "shots must be"),
        (lambda learner: learner.evaluate([([[1, 2], [3, 4]], [1, 2])], shots=1), "shape"),
        (lambda learner: learner.predict("table.csv"), "not fitted to a table"),
    ],
)
def test_invalid_arguments_raise_one_line_error(sine_learner, call, message):
    with pytest.raises(ReptileError, match=message) as error:
        call(sine_learner)
    assert is_one_line(error.value)


def test_interval_is_continuous_at_training_range_boundary(table_learner):
    lower, upper = table_learner.adapt([1, 4, 8], [9.5, 17.0, 19.4]).interval([9, 9.001, 9.5])
    at_edge, just_past, beyond = upper - lower
    assert just_past == pytest.approx(at_edge, rel=0.03) and beyond > 1.1 * at_edge
