"Forecasts keep their coverage after level shifts, changes of trend or noise, outliers, and changes of scale."

from functools import cache

import numpy as np
import pandas as pd
import pytest

from reptile_nb import TableTasks
from reptile_nb.forecasting.model import fit_table_forecaster
from reptile_nb.tasks.arrays import infer_target_specs
from reptile_nb.tasks.base import Episode

HISTORY_LENGTH = 60
HORIZON = 12
SERIES_COUNT = 60
MIN_COVERAGE = 0.85  # of a 90% interval; allows for the sampling error of `SERIES_COUNT` series
KINDS = ["stable", "seasonal", "count"]
for_each_kind = pytest.mark.parametrize("kind", KINDS)


def generate_series(kind, effect=0, history_length=HISTORY_LENGTH, seed=1):
    """Return monthly series near 100, shape `(SERIES_COUNT, history_length + HORIZON)`.

    `effect` is added in standard deviations of the noise. For a count, that is on the square root scale.
    """
    rng = np.random.default_rng(seed)
    deviations = rng.normal(size=(SERIES_COUNT, history_length + HORIZON)) + effect
    if kind == "count":
        return np.round((10 + deviations / 2) ** 2)  # the variance of a Poisson count
    phases = np.arange(history_length + HORIZON) * np.pi / 6 + rng.uniform(0, 2 * np.pi, (SERIES_COUNT, 1))
    return 100 + deviations + (10 * np.sin(phases) if kind == "seasonal" else 0)


def get_ages(history_length=HISTORY_LENGTH):
    "Return the age of each step: 1 for the last step of the history, and 0 or less for the forecast steps."
    return history_length - np.arange(history_length + HORIZON)


def build_table(values, prices=None):
    "Return the long table of the monthly series `values`, with a column of `prices` if they are given."
    series_count, step_count = values.shape
    months = pd.date_range("2015", periods=step_count, freq="MS")
    table = pd.DataFrame({"series": np.repeat(range(series_count), step_count), "month": np.tile(months, series_count)})
    if prices is not None:
        table["price"] = prices.ravel()
    return table.assign(y=values.ravel())


def fit_forecaster(values, prices=None, repeat_count=1):
    "Return the schema and the forecaster that a learner would fit to the histories of the first 30 series in `values`."
    table = build_table(values, prices).query("series < 30 and month < '2020'")
    table = table.loc[table.index.repeat(repeat_count)]
    tasks, schema = TableTasks(table, "series", list(table.columns[1:-1]), "y", keep_outliers=True).prepared()
    return schema, fit_table_forecaster(tasks, schema, infer_target_specs(tasks, schema))


@cache
def get_forecaster(kind):
    "Return the result of `fit_forecaster` for series of `kind` that have no intervention."
    return fit_forecaster(generate_series(kind, seed=0))


def score_forecasts(fitted, values, prices=None, repeat_count=1):
    """Forecast the last `HORIZON` steps of `values` with `fitted`, a result of `fit_forecaster`, and return the metrics.

    `coverage` is that of the rows that would be `ok`; `width` and `error` are means over all rows.
    """
    schema, forecaster = fitted
    table = build_table(values, prices)
    x = schema.input_encoder.transform(table).reshape(*values.shape, -1)
    y = schema.target_encoder.transform(table).reshape(*values.shape, 1)
    history_steps = np.arange(values.shape[1] - HORIZON).repeat(repeat_count)
    episodes = [
        Episode(series_x[history_steps], series_y[history_steps], series_x[-HORIZON:])
        for series_x, series_y in zip(x, y, strict=True)
    ]
    *limits, beyond_horizon, follows_outlier = map(
        np.array, zip(*forecaster.forecast_episodes(episodes, 0.9), strict=True)
    )
    mean, lower, upper = (schema.inverse_transform_targets(limit)[..., 0] for limit in limits)
    is_ok = ~(beyond_horizon | follows_outlier)[..., 0]
    actual = values[:, -HORIZON:]
    is_covered = (lower <= actual) & (actual <= upper)
    return pd.Series(
        {
            "ok_fraction": is_ok.mean(),
            "coverage": is_covered[is_ok].mean() if is_ok.any() else np.nan,
            "width": np.mean(upper - lower),
            "error": np.mean(np.abs(mean - actual)),
        }
    )


def score_effect(kind, effect, history_length=HISTORY_LENGTH):
    "Return the metrics of series of `kind` with `effect`, for the forecaster of that kind."
    return score_forecasts(get_forecaster(kind), generate_series(kind, effect, history_length))


@cache
def score_ordinary_series(kind, history_length=HISTORY_LENGTH):
    "Return the metrics of series of `kind` that have no intervention."
    return score_effect(kind, 0, history_length)


def assert_calibrated(metrics):
    "Assert that most rows are `ok`, and that those have `MIN_COVERAGE`."
    assert metrics["ok_fraction"] > 0.9
    assert metrics["coverage"] > MIN_COVERAGE


@for_each_kind
@pytest.mark.parametrize("history_length, max_width", [(60, 4.4), (26, 5)])
def test_ordinary_series_get_narrow_calibrated_intervals(kind, history_length, max_width):
    metrics = score_ordinary_series(kind, history_length)
    assert metrics["ok_fraction"] == 1
    assert 0.87 < metrics["coverage"] < 0.95
    noise_std = 10 if kind == "count" else 1
    assert metrics["width"] < max_width * noise_std  # 3.29 with a known mean and variance


@for_each_kind
@pytest.mark.parametrize("size, age", [(20, 1), (-12, 5)])
def test_short_history_is_covered(kind, size, age):
    metrics = score_effect(kind, size * (get_ages(16) <= age), history_length=16)
    assert metrics["coverage"] > 0.8


@for_each_kind
@pytest.mark.parametrize("size, age", [(20, 1), (20, 3), (-7, 1), (-7, 2), (3, 12)])
def test_recent_or_small_level_shift_is_covered(kind, size, age):
    assert_calibrated(score_effect(kind, size * (get_ages() <= age)))


@for_each_kind
@pytest.mark.parametrize("size, age, history_length", [(20, 12, 60), (-8, 6, 60), (20, 30, 60), (12, 8, 26)])
def test_established_level_shift_is_followed(kind, size, age, history_length):
    metrics = score_effect(kind, size * (get_ages(history_length) <= age), history_length)
    assert_calibrated(metrics)
    unshifted_metrics = score_effect(kind, size, history_length)
    assert metrics["error"] < 1.2 * unshifted_metrics["error"]
    assert metrics["width"] < 1.3 * unshifted_metrics["width"]


@pytest.mark.parametrize(
    "history_length, age", [(12, 1), (12, 2), (12, 3), (12, 6), (13, 6), (18, 6), (18, 9), (24, 19), (30, 25)]
)
@pytest.mark.parametrize("size", [20, -20])
def test_level_shift_in_the_first_seasonal_periods_is_covered(history_length, age, size):
    metrics = score_effect("seasonal", size * (get_ages(history_length) <= age), history_length)
    assert metrics["ok_fraction"] > 0.9
    assert metrics["coverage"] > 0.8
    if history_length > 12:
        assert metrics["error"] < 2.5


@pytest.mark.parametrize("history_length", [14, 18, 30])
def test_seasonal_jump_is_no_level_shift(history_length):
    is_high_season = np.arange(HISTORY_LENGTH + HORIZON) % 12 >= 7
    fitted = fit_forecaster(generate_series("stable", 20 * is_high_season, seed=0))
    values = generate_series("stable", 20 * is_high_season[: history_length + HORIZON], history_length)
    metrics = score_forecasts(fitted, values)
    assert_calibrated(metrics)
    assert metrics["error"] < 1.5


@pytest.mark.parametrize("kind", ["stable", "seasonal"])
@pytest.mark.parametrize("noise_std", [3, 10])
def test_noisy_series_get_proportionally_wider_intervals(kind, noise_std):
    noise = np.random.default_rng(2).normal(0, noise_std, (SERIES_COUNT, 48 + HORIZON))
    metrics = score_effect(kind, noise, history_length=48)
    assert_calibrated(metrics)
    assert metrics["width"] < 4.6 * noise_std


@for_each_kind
def test_level_shift_in_the_training_table_is_followed(kind):
    values = generate_series(kind, 20 * (get_ages() <= 3))
    assert_calibrated(score_forecasts(fit_forecaster(values), values))


@for_each_kind
@pytest.mark.parametrize("slope, age", [(1, 12), (-0.3, 20), (3, 6)])
def test_trend_change_is_covered(kind, slope, age):
    assert_calibrated(score_effect(kind, slope * np.maximum(age + 1 - get_ages(), 0)))


@for_each_kind
@pytest.mark.parametrize("noise_std, age", [(3, 12), (6, 20)])
def test_noise_rise_widens_intervals(kind, noise_std, age):
    noise = np.random.default_rng(2).normal(0, noise_std, (SERIES_COUNT, HISTORY_LENGTH + HORIZON))
    assert_calibrated(score_effect(kind, noise * (get_ages() <= age)))


@for_each_kind
@pytest.mark.parametrize("value, age", [(400, 1), (400, 2), (9999, 30), (9999, 58)])
def test_spike_costs_under_ten_percent(kind, value, age):
    expected = score_ordinary_series(kind)
    actual = score_forecasts(get_forecaster(kind), np.where(get_ages() == age, value, generate_series(kind)))
    assert actual["error"] < 1.1 * expected["error"]
    if age > 1:  # a spike at the last step may be a level shift
        assert actual["width"] < 1.2 * expected["width"]


@pytest.mark.parametrize("name, max_width", [("rare_count", 1.5), ("list_price", 100), ("noise_free", 2)])
def test_series_without_continuous_noise_stay_calibrated(name, max_width):
    rng = np.random.default_rng(1)
    events = rng.poisson(0.05, (SERIES_COUNT, HISTORY_LENGTH + HORIZON))
    season = np.sin(get_ages() * np.pi / 6 + rng.uniform(0, 2 * np.pi, (SERIES_COUNT, 1)))
    values_by_name = {
        "rare_count": 2.0 * events,
        "list_price": 100.5 + 5 * events.cumsum(axis=1),
        "noise_free": 100 + season - 0.1 * get_ages(),
    }
    values = values_by_name[name]
    metrics = score_forecasts(fit_forecaster(values), values)
    assert metrics["coverage"] > 0.8
    assert metrics["width"] < max_width


def test_change_that_spans_most_of_a_short_history_is_covered():
    fitted = fit_forecaster(generate_series("stable", seed=3))
    ramp = np.maximum(13 - get_ages(14), 0)
    assert score_forecasts(fitted, generate_series("stable", ramp, history_length=14))["coverage"] > 0.8


def test_seasonal_spike_is_forecast():
    values = generate_series("stable", 60 * (get_ages() % 12 == 1))
    metrics = score_forecasts(fit_forecaster(values), values)
    assert_calibrated(metrics)
    assert metrics["error"] < 1.1
    assert metrics["width"] < 5


@for_each_kind
@pytest.mark.parametrize("factor", [0.01, 100])
def test_intervals_scale_with_the_series(kind, factor):
    actual = score_forecasts(get_forecaster(kind), factor * generate_series(kind))
    np.testing.assert_allclose(actual, score_ordinary_series(kind) * [1, 1, factor, factor], rtol=0.01)


@for_each_kind
def test_calm_series_get_narrow_intervals(kind):
    metrics = score_forecasts(get_forecaster(kind), 99 + generate_series(kind) / 100)
    assert_calibrated(metrics)
    assert metrics["width"] < 2 * score_ordinary_series(kind)["width"] / 100


@pytest.mark.filterwarnings("ignore:.*9999")
@pytest.mark.parametrize("kind", ["stable", "count"])
def test_covariate_effect_survives_typos_and_scales_with_the_series(kind):
    prices = np.random.default_rng(2).uniform(0, 1, (SERIES_COUNT, HISTORY_LENGTH + HORIZON))
    values = generate_series(kind, -10 * prices)
    fitted = fit_forecaster(values, prices)
    expected = score_forecasts(fitted, values, prices)
    assert_calibrated(expected)
    for factor in (0.01, 100):
        actual = score_forecasts(fitted, factor * values, prices)
        np.testing.assert_allclose(actual, expected * [1, 1, factor, factor], rtol=0.1)

    corrupted_values = np.where(get_ages() == 30, 9999, values)
    for forecaster in (fitted, fit_forecaster(corrupted_values, prices)):
        assert score_forecasts(forecaster, corrupted_values, prices)["error"] < 1.1 * expected["error"]


@for_each_kind
def test_degenerate_histories_get_finite_ordered_limits(kind):
    for history_length in (1, 5, 30):
        ages = get_ages(history_length)
        constant_then_noisy = 100 + (ages < 20) * np.sin(ages**2)
        values = np.array(
            [0 * ages, 0 * ages + 100, 100 * (ages <= 3), 7 * (ages == 4), 500 - 3 * ages, constant_then_noisy]
        )
        metrics = score_forecasts(get_forecaster(kind), values)
        assert np.isfinite(metrics["error"])
        assert 0 < metrics["width"] < 500


def test_repeated_rows_count_once():
    values = generate_series("seasonal")
    expected = score_ordinary_series("seasonal")
    np.testing.assert_allclose(score_forecasts(get_forecaster("seasonal"), values, repeat_count=10), expected)

    fitted = fit_forecaster(generate_series("seasonal", seed=0), repeat_count=10)
    np.testing.assert_allclose(score_forecasts(fitted, values), expected, rtol=0.05)
