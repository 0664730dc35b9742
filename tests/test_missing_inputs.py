"Blank inputs in training and in prediction."

import numpy as np
import pandas as pd
import pytest
from conftest import fit_table
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from reptile_nb import Reptile, ReptileError, TableTasks, load, mlp, verdict
from reptile_nb.tables.input_distribution import InputDistribution

INPUTS = ["hour", "load", "mode", "height"]


def generate_table(task_count, seed):
    "Return rows whose target has noise 0.3, and effects of 2 per unit of load, 1 for the mode and 1 per unit of height."
    rng = np.random.default_rng(seed)
    tasks = np.repeat(range(task_count), 10)
    table = pd.DataFrame({"sensor": [f"{seed}-{task}" for task in tasks], "hour": np.tile(range(10), task_count)})
    table["load"] = rng.normal(size=len(table))
    table["mode"] = rng.choice(["eco", "Turbo"], len(table))
    table["height"] = rng.normal(size=task_count)[tasks]
    effects = 2 * table["load"] + (table["mode"] == "Turbo") + table["height"] + np.sqrt(table["hour"])
    return table.assign(drift=effects + rng.normal(size=task_count)[tasks] + rng.normal(0, 0.3, len(table)))


def mask_loads(table):
    "Return `table` with 30% of its loads blank."
    return table.assign(load=table["load"].mask(np.random.default_rng(2).random(len(table)) < 0.3))


TRAINING_TABLE = mask_loads(generate_table(50, seed=0))
NEW_TABLE = generate_table(100, seed=1)
IS_SUPPORT = NEW_TABLE["hour"].isin([1, 4, 6, 8])
QUERY_TABLE = NEW_TABLE.assign(drift=NEW_TABLE["drift"].where(IS_SUPPORT))


@pytest.fixture(scope="module")
def learner():
    with pytest.warns(UserWarning, match=r"kept \d+ rows with a blank in load"):
        return fit_table(TRAINING_TABLE, INPUTS)


def test_coverage_holds_with_and_without_the_input(learner):
    result = learner.predict(mask_loads(QUERY_TABLE)).assign(drift=NEW_TABLE["drift"])[~IS_SUPPORT]
    is_blank = result["load"].isna()
    assert ((result["status"] == "missing_input") == is_blank).all()
    coverage = result["drift"].between(result["lower"], result["upper"]).groupby(is_blank).mean()
    assert coverage.between(0.83, 0.97).all()
    rmse = ((result["prediction"] - result["drift"]) ** 2).groupby(is_blank).mean() ** 0.5
    assert rmse[False] < 0.5 and rmse[True] < 2.4
    widths = (result["upper"] - result["lower"]).groupby(is_blank).mean()
    assert widths[True] > 3 * widths[False]


def test_prediction_depends_neither_on_row_order_nor_on_other_tasks_nor_on_saving(learner, tmp_path):
    table = mask_loads(QUERY_TABLE)[:50]
    learner.save(path := tmp_path / "m.reptile")
    reordered_table = table[10:].sample(frac=1, random_state=0)
    expected = learner.predict(table).loc[reordered_table.index, ["prediction", "upper"]]
    np.testing.assert_allclose(load(path).predict(reordered_table)[["prediction", "upper"]], expected, rtol=1e-6)


def test_task_constant_is_taken_from_the_other_rows(learner):
    table = QUERY_TABLE[:10]
    result = learner.predict(table.assign(height=table["height"].where(table["hour"] == 9)))
    np.testing.assert_allclose(
        result[["prediction", "upper"]], learner.predict(table)[["prediction", "upper"]], rtol=1e-6
    )


@pytest.mark.parametrize(("name", "min_widening"), [("mode", 1.02), ("height", 1.1)])
def test_blank_category_or_task_constant_widens_the_interval(learner, name, min_widening):
    table = QUERY_TABLE[:10].assign(drift=np.nan)
    complete, blank = (learner.predict(rows) for rows in (table, table.assign(**{name: None})))
    assert (blank["upper"] - blank["lower"]).mean() > min_widening * (complete["upper"] - complete["lower"]).mean()
    assert set(blank["status"]) == {"missing_input"}


def test_row_without_its_time_has_no_prediction(learner):
    result = learner.predict(QUERY_TABLE[:2].assign(hour=[np.nan, 1]))
    assert result["status"].tolist() == ["missing_input", "ok"] and np.isnan(result["prediction"][0])


@pytest.mark.parametrize("method", ["prior", "gradient"])
def test_adapt_imputes_like_predict(learner, method):
    table = QUERY_TABLE[:10].assign(load=lambda rows: rows["load"].mask(rows["hour"].isin([1, 2, 4])), height=np.nan)
    expected = learner.predict(table, method=method)[["prediction", "lower", "upper"]]
    fit = learner.adapt(table, method=method)
    assert "4 support points" in repr(fit)
    query = table.drop(columns="height")
    np.testing.assert_allclose(np.c_[fit.predict(query), *fit.interval(query)], expected, rtol=1e-4)


def test_adapt_rejects_row_without_its_time(learner):
    with pytest.raises(ReptileError, match="hour is .* a value is needed"):
        learner.adapt(NEW_TABLE[:2].assign(hour=[1, np.nan]))


def test_crossing_and_suggest_use_support_rows_with_a_blank(learner):
    support = NEW_TABLE[:10].assign(load=0.0, mode="eco", drift=lambda rows: 2 + rows["height"] + rows["hour"] ** 0.5)
    threshold = support["drift"][4]
    blank_support = support.assign(height=support["height"].where(support["hour"] == 0))
    crossings = learner.crossing(blank_support, threshold)
    assert crossings["known_points"][0] == 10 and crossings["lower"][0] < 4 < crossings["upper"][0]
    columns = ["crossing", "lower", "upper"]
    np.testing.assert_allclose(crossings[columns], learner.crossing(support, threshold)[columns], rtol=0.02)
    pd.testing.assert_frame_equal(learner.suggest(blank_support), learner.suggest(support))


def test_blank_grid_input_widens_the_sampled_curves_like_the_interval(learner):
    table = QUERY_TABLE[:10]
    fit = learner.adapt(table)
    query = table.assign(load=np.nan)
    lower, upper = fit.interval(query)
    sampled_widths = np.ptp(np.quantile(fit.sample(query, 2000), [0.05, 0.95], axis=0), axis=0)
    np.testing.assert_allclose(sampled_widths, upper - lower, rtol=0.1)
    assert (fit.sample(table, 2000).std(0) < sampled_widths / 10).all()

    first_rows = table[:2]  # the grid has blank inputs after them
    [threshold] = learner.adapt(first_rows).predict(query[-1:].assign(mode=None))
    crossing = learner.crossing(first_rows, threshold, direction="up").iloc[0]
    assert crossing["status"] == "missing_input" and 0.2 < crossing["probability"] < 0.95
    assert learner.suggest(table)["hour"].notna().all()


def test_novelty_is_scored_when_every_support_row_has_a_blank(learner):
    table = QUERY_TABLE[:300].assign(load=np.nan)
    scores = learner.predict(table).groupby("sensor")["novelty_score"].first()
    assert scores.notna().all() and (scores < 0.95).all()
    shifted_table = table[:10].assign(drift=table["drift"] + 40)
    assert (learner.predict(shifted_table)["novelty_score"] > 0.95).all()


def test_categories_are_explained_as_written_and_matched_in_any_case(learner):
    explanation = learner.explain()
    assert explanation.effects.query("input == 'mode'")["value"].tolist() == ["eco", "Turbo"]
    assert "highest for Turbo" in repr(explanation)
    table = QUERY_TABLE[:10]
    result = learner.predict(table.assign(mode=table["mode"].str.swapcase()))
    assert result["prediction"].equals(learner.predict(table)["prediction"])


def test_verdict_scores_the_incomplete_rows_too(learner):
    with pytest.warns(UserWarning):
        tasks = TableTasks(TRAINING_TABLE, "sensor", INPUTS, "drift")
    assert len(tasks.frame) == len(TRAINING_TABLE)
    result = verdict(learner, tasks)
    assert np.isfinite(result.errors("drift")).all(axis=None)
    assert 0.9 < result.errors("drift").loc["prior", ("filling gaps", 5)] < 1.5  # √(0.3 · 2² + 0.3²) is 1.14
    assert 0.83 < result.frame.query("metric == 'coverage' and method == 'prior'")["mean"].mean() < 0.97


def test_crossing_uses_the_inputs_of_planned_rows(learner):
    task = QUERY_TABLE[:10].assign(mode="eco", load=0.0, drift=np.nan)
    task.loc[:2, "drift"] = task["height"] + np.sqrt(task["hour"])
    threshold = task["height"].iloc[0] + 4.5  # reached only with a load
    planned = task.assign(load=np.where(task["hour"] >= 6, 2.0, 0.0))
    [crossing] = learner.crossing(planned, threshold, "0:9:1", direction="up").itertuples()
    assert crossing.outcome == "reaches" and 5 < crossing.crossing < 6
    assert learner.crossing(task, threshold, "0:9:1", direction="up")["outcome"].item() == "not_on_grid"


@pytest.mark.parametrize("grid", [None, "0:9:1"])
def test_fit_takes_a_grid_of_the_first_of_several_inputs(learner, grid):
    rows = NEW_TABLE[:10][IS_SUPPORT[:10]]
    threshold = rows["drift"].mean()
    [expected] = learner.crossing(rows, threshold, grid).itertuples()
    fit = learner.adapt(rows)
    assert fit.crossing(threshold, grid).median == pytest.approx(expected.crossing, abs=0.1)
    assert 0 <= fit.suggest(grid) <= 9


@given(is_blank=arrays(bool, array_shapes(min_dims=2, max_dims=2, min_side=2, max_side=6)), seed=st.integers(0, 1000))
def test_completions_have_the_conditional_moments_whatever_the_other_rows(is_blank, seed):
    rng = np.random.default_rng(seed)
    width = is_blank.shape[1]
    loadings = rng.normal(size=(width, rng.integers(1, width)))
    unbounded = np.full(width, np.inf)
    distribution = InputDistribution(loadings, 0.1, -unbounded, unbounded, is_descriptor=np.zeros(width, bool))
    covariance = loadings @ loadings.T + 0.1 * np.eye(width)
    x = np.where(is_blank, np.nan, rng.normal(size=is_blank.shape))
    for row, completions in zip(x, distribution.sample_completions(x).swapaxes(0, 1), strict=True):
        is_observed = ~np.isnan(row)
        coefficients = np.linalg.solve(covariance[is_observed][:, is_observed], covariance[is_observed])
        variances = np.diag(covariance - covariance[:, is_observed] @ coefficients)
        np.testing.assert_allclose(completions.mean(0), row[is_observed] @ coefficients, atol=1e-9)
        np.testing.assert_allclose(completions.var(0), variances, atol=1e-9)
        np.testing.assert_allclose(completions, distribution.sample_completions(row[None])[:, 0], atol=1e-9)


def test_verdict_counts_the_tasks_that_have_each_target():
    table = generate_table(30, seed=0)
    tasks = TableTasks(table.assign(load=table["load"].where(table.index < 120)), "sensor", "hour", ["drift", "load"])
    text = repr(verdict(Reptile(mlp(outputs=2), iterations=20), tasks))
    assert "RMSE of drift on 30 tasks" in text and "RMSE of load on 12 tasks" in text
