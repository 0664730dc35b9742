"The Python interface of a learner that is fitted to a table."

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from conftest import fit_table, generate_query_table, generate_sensor_table
from hypothesis import given
from hypothesis import strategies as st

from reptile_nb import ReptileError, TableTasks

QUERY_TABLE, TRUE_TARGETS = generate_query_table()
PREDICTION_COLUMNS = ["prediction", "lower", "upper"]


def compute_rmse(predictions, targets=TRUE_TARGETS):
    "Return the root mean squared error of `predictions`."
    return np.sqrt(np.mean((predictions - targets) ** 2))


@given(
    st.permutations(range(len(QUERY_TABLE))),
    st.lists(st.text("aN07=", min_size=1), min_size=6, max_size=6, unique=True),
)
def test_predictions_are_invariant_to_row_order_and_task_names(table_learner, order, names):
    shuffled_table = QUERY_TABLE.assign(sensor=np.repeat(names, 10)).iloc[order]
    result = table_learner.predict(shuffled_table)
    expected = table_learner.predict(QUERY_TABLE)
    pd.testing.assert_frame_equal(result[list(QUERY_TABLE)], shuffled_table)
    np.testing.assert_allclose(result.sort_index()[PREDICTION_COLUMNS], expected[PREDICTION_COLUMNS], rtol=1e-5)


@given(st.sets(st.sampled_from(sorted(set(QUERY_TABLE["sensor"]))), min_size=1), st.sampled_from(["prior", "gradient"]))
def test_predictions_are_independent_of_other_tasks(table_learner, names, method):
    is_selected = QUERY_TABLE["sensor"].isin(names)
    result = table_learner.predict(QUERY_TABLE[is_selected], method=method)
    expected = table_learner.predict(QUERY_TABLE, method=method)[is_selected]
    np.testing.assert_allclose(result[PREDICTION_COLUMNS], expected[PREDICTION_COLUMNS], rtol=1e-4)


def test_fit_is_invariant_to_row_order_and_task_names(table_learner):
    shuffled_table = generate_sensor_table(prefix="other").sample(frac=1, random_state=0)
    learner = fit_table(shuffled_table, iterations=200)
    assert learner.predict(QUERY_TABLE).equals(table_learner.predict(QUERY_TABLE))


def test_rmse_is_insensitive_to_units(table_learner):
    def convert_units(table):
        "Return `table` with `hour` as a Unix time, and `drift` a million times smaller."
        return table.assign(hour=1.7e9 + 3600 * table["hour"], drift=1e-6 * table["drift"])

    learner = fit_table(convert_units(generate_sensor_table()))
    rmse = compute_rmse(1e6 * learner.predict(convert_units(QUERY_TABLE))["prediction"])
    assert rmse == pytest.approx(compute_rmse(table_learner.predict(QUERY_TABLE)["prediction"]), rel=0.1)
    assert rmse < 0.2


def test_rmse_is_insensitive_to_irrelevant_inputs(table_learner):
    def add_irrelevant_inputs(table):
        "Return `table` with a random input, a constant one, and one that is random per task."
        noise = pd.Series(np.random.default_rng(len(table)).normal(size=len(table)))
        return table.assign(noise=noise, constant=1, batch=noise.groupby(table["sensor"]).transform("first"))

    learner = fit_table(add_irrelevant_inputs(generate_sensor_table()), x=["hour", "noise", "constant", "batch"])
    rmse = compute_rmse(learner.predict(add_irrelevant_inputs(QUERY_TABLE))["prediction"])
    assert rmse < 1.1 * compute_rmse(table_learner.predict(QUERY_TABLE)["prediction"])


def test_adapt_accepts_frame_and_matches_predict(table_learner):
    task_rows = QUERY_TABLE[QUERY_TABLE["sensor"] == "n0"]
    support_rows = task_rows.dropna()
    expected = table_learner.predict(task_rows)[PREDICTION_COLUMNS]
    for fit in (table_learner.adapt(task_rows), table_learner.adapt(support_rows["hour"], support_rows["drift"])):
        actual = np.column_stack([fit.predict(task_rows), *fit.interval(task_rows["hour"])])
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    with pytest.raises(ReptileError, match="one task, but the table has 6"):
        table_learner.adapt(QUERY_TABLE)


def test_predict_is_thread_safe(table_learner):
    tables = [QUERY_TABLE[:row_count] for row_count in range(10, 61, 10)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(table_learner.predict, tables))
    expected = results[-1][PREDICTION_COLUMNS]
    for result in results:
        np.testing.assert_allclose(result[PREDICTION_COLUMNS], expected[: len(result)], rtol=1e-5)


def test_dates_categories_duplicate_rows_short_tasks_and_two_targets():
    def add_columns(table):
        "Return `table` with a date, a category, and a second target that depends on the category."
        material = np.where(table["sensor"].str[1:].astype(int) % 2, "brass", "steel")
        day = pd.Timestamp("2024-01-10") + pd.to_timedelta(table["hour"], "D")
        load = table["drift"] + 50 * (material == "brass")
        return table.assign(day=day.dt.strftime("%d/%m/%Y"), material=material, load=load)

    x_names = ["day", "material"]
    y_names = ["drift", "load"]
    duplicate_rows = generate_sensor_table()[:25]
    single_row_tasks = generate_sensor_table(3, prefix="t")[::10]
    training_table = add_columns(
        pd.concat([generate_sensor_table(), duplicate_rows, single_row_tasks], ignore_index=True)
    )
    training_table.loc[::7, "load"] = np.nan
    learner = fit_table(training_table, x=x_names, y=y_names)

    table = add_columns(QUERY_TABLE)
    table.loc[table["sensor"] == "n5", "material"] = "glass"
    result = learner.predict(table, at="2024-01-12:2024-01-14:2")
    true_loads = TRUE_TARGETS[:50] + 50 * (table["material"][:50] == "brass")
    assert compute_rmse(result["prediction_load"][:50], true_loads) < 0.5
    assert result["status"][:60].tolist() == ["ok"] * 50 + ["unfamiliar"] * 10
    assert len(result) == 72
    np.testing.assert_allclose(result["prediction_drift"][[60, 61]], result["prediction_drift"][[2, 4]], rtol=1e-5)

    task_rows = table[:10]
    fit = learner.adapt(task_rows)
    crossing = fit.crossing(TRUE_TARGETS[2], task_rows)
    assert abs(crossing.median - np.datetime64("2024-01-12")) < np.timedelta64(6, "h")
    assert fit.plot(target=1).get_ylabel() == "load"
    assert fit.sample(task_rows, 3).shape == (3, 10, 2)

    test_tasks = TableTasks(add_columns(generate_sensor_table(4, 2)), "sensor", x_names, y_names)
    assert set(learner.evaluate(test_tasks, 2).frame["target"]) == {"drift", "load"}


def test_log_y_and_bounds_predict_in_original_units():
    learner = fit_table(generate_sensor_table(), log_y=True, bounds=(0, 26))
    result = learner.predict(QUERY_TABLE, at=[500])
    assert compute_rmse(result["prediction"][:60]) < 0.25
    assert result["lower"].min() >= 0
    assert result["upper"].max() == 26


def test_constant_target_is_predicted():
    learner = fit_table(generate_sensor_table(8).assign(drift=3.5))
    result = learner.predict(QUERY_TABLE.assign(drift=np.where(QUERY_TABLE["drift"].notna(), 3.5, np.nan)))
    np.testing.assert_allclose(result[PREDICTION_COLUMNS], 3.5, atol=0.01)


def test_suggested_points_outperform_random_points(table_learner):
    rng = np.random.default_rng(0)
    rmses = {"suggested": [], "random": []}
    for _, rows in generate_sensor_table(20, seed=5).groupby("sensor"):
        suggested_hours = []
        for _ in range(2):
            fit = table_learner.adapt(rows[rows["hour"].isin(suggested_hours)])
            suggested_hours.append(fit.suggest(rows["hour"]))
        random_hours = rng.choice(rows["hour"], 2, replace=False)
        for strategy, hours in [("suggested", suggested_hours), ("random", random_hours)]:
            fit = table_learner.adapt(rows[rows["hour"].isin(hours)])
            rmses[strategy].append(compute_rmse(fit.predict(rows), rows["drift"]))
    assert np.mean(rmses["suggested"]) < np.mean(rmses["random"])


def test_html_repr_escapes_names():
    tasks = TableTasks(generate_sensor_table(prefix="<b>").rename(columns={"drift": "<i>"}), "sensor", "hour", "<i>")
    assert "<b>" not in tasks._repr_html_()
    assert "<i>" not in tasks._repr_html_()
