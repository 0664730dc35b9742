"Threshold crossings, suggested inputs and the verdict's report."

import base64
import io
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from conftest import fit_table

from reptile_nb import Reptile, ReptileError, SineTasks, TableTasks, mlp, verdict
from reptile_nb.cli import main
from reptile_nb.evaluation.backtest import Backtest

MARKUP_COLUMN = "<script>a</script> $x^^$ 重さ"  # HTML, invalid TeX and non-Latin text in one column name


def generate_wear_table(task_count, seed):
    "Return sensors with a linear drift whose slope grows with `heat`. `life` is the hour at which it reaches 100."
    rng = np.random.default_rng(seed)
    hours = np.arange(0.0, 101, 10)
    tables = []
    for index in range(task_count):
        heat = rng.uniform(20, 40)
        wear_rate = rng.uniform(0.3, 1)
        drift = rng.normal(70 + wear_rate * heat / 30 * hours, 0.5)
        columns = {"hour": hours, "heat": heat, "drift": drift, MARKUP_COLUMN: -drift, "life": 900 / wear_rate / heat}
        tables.append(pd.DataFrame({"sensor": f"{seed}-{index}"} | columns))
    return pd.concat(tables, ignore_index=True)


def build_drift_table(hours, drift):
    "Return a long table from `drift`, which has a row per sensor and a column for each of `hours`."
    task_count, hour_count = drift.shape
    sensors = np.repeat(range(task_count), hour_count)
    return pd.DataFrame({"sensor": sensors, "hour": np.tile(hours, task_count), "drift": drift.ravel()})


def generate_sigmoid_table(task_count):
    "Return logistic curves from 0 to 1, with midpoints between hours 8 and 14."
    hours = np.arange(25.0)
    midpoints = np.random.default_rng(task_count).uniform(8, 14, (task_count, 1))
    return build_drift_table(hours, 1 / (1 + np.exp(midpoints - hours)))


def generate_two_peak_table(task_count, seed):
    "Return a common line plus two random Gaussian peaks: a small one at hour 4 and a large one at hour 16."
    rng = np.random.default_rng(seed)
    hours = np.arange(21.0)
    early_height, late_height = rng.normal(0, 0.5, (2, task_count, 1))
    early_peak = early_height * np.exp(-((hours - 4) ** 2) / 4)
    late_peak = 6 * late_height * np.exp(-((hours - 16) ** 2) / 4)
    return build_drift_table(hours, rng.normal(hours + early_peak + late_peak, 0.02))


@pytest.fixture(scope="module")
def learner():
    "A learner fitted to both targets of the wear table."
    return fit_table(generate_wear_table(40, 0), "hour,heat", ["drift", MARKUP_COLUMN])


def test_crossing_intervals_cover_true_crossing_times(learner):
    support = generate_wear_table(100, 1).query("hour < 35")
    life = support.groupby("sensor", sort=False)["life"].first().to_numpy()
    rising = learner.crossing(support, 100, "0:100:2")
    assert (rising["outcome"][life < 85] == "reaches").all()
    assert (rising["outcome"][life > 120] == "not_on_grid").all()
    is_covered = (rising["lower"] < life) & (life < rising["upper"])
    assert is_covered[life < 85].mean() > 0.85

    falling = learner.crossing(support[:40], -100, "0:100:2", target=MARKUP_COLUMN)
    np.testing.assert_allclose(falling["probability"], rising["probability"][:10], atol=0.25)
    [single_crossing] = learner.crossing(support[:4], 100, "0:100:2")["crossing"]
    assert learner.adapt(support[:4]).crossing(100, np.arange(0, 101, 2)).median == single_crossing
    assert rising["crossing"][0] == pytest.approx(single_crossing, rel=1e-9)  # a batch changes only the rounding


@pytest.mark.parametrize(
    "threshold, grid, expected_outcome",
    [(75, "50:100:5", "already"), (60, "0:100:5", "already"), (300, "0:100:5", "not_on_grid")],
)
def test_crossing_reports_threshold_outside_grid(learner, threshold, grid, expected_outcome):
    support = generate_wear_table(3, 1).query("hour < 35")
    expected_probability = 1 if expected_outcome == "already" else 0
    for sign, target in [(1, "drift"), (-1, MARKUP_COLUMN)]:
        crossings = learner.crossing(support, sign * threshold, grid, target=target)
        assert (crossings["outcome"] == expected_outcome).all()
        assert (crossings["probability"] == expected_probability).all()


def test_crossing_uses_explicit_direction(learner):
    fit = learner.adapt(generate_wear_table(1, 1)[:4])
    assert fit.crossing(60, [0, 50], direction="down").never == 1
    assert fit.crossing(300, [0, 50], direction="down").already == 1


@pytest.fixture(scope="module")
def sigmoid_learner():
    "A learner fitted to logistic curves."
    return fit_table(generate_sigmoid_table(30))


def test_crossing_on_coarse_grid_matches_fine_grid(sigmoid_learner):
    table = generate_sigmoid_table(3)
    coarse = sigmoid_learner.crossing(table, 0.2, "0:24:6")
    fine = sigmoid_learner.crossing(table, 0.2, "0:24:0.2")
    np.testing.assert_allclose(coarse["crossing"], fine["crossing"], atol=0.1)


def test_crossing_past_training_range_without_forecast_is_unknown(learner):
    support = generate_wear_table(3, 1).query("hour < 35")
    for sign, target in [(1, "drift"), (-1, MARKUP_COLUMN)]:
        crossings = learner.crossing(support, sign * 300, "0:1000:10", target=target)
        assert (crossings["outcome"] == "unknown").all() and (crossings["status"] == "unfamiliar").all()
        assert crossings[["probability", "crossing", "lower", "upper"]].isna().all(axis=None)

    fit = learner.adapt(support[:4])
    assert np.isnan(fit.crossing(300, np.arange(0, 1000, 10))[:4]).all()
    assert np.isnan(fit.crossing(80, [500, 600])[:5]).all()


def test_crossing_within_training_range_ignores_rest_of_grid(learner):
    fit = learner.adapt(generate_wear_table(1, 1)[:4])
    crossing = fit.crossing(85, np.arange(0, 1000, 2))
    assert crossing.never == 0
    assert crossing[:3] == pytest.approx(fit.crossing(85, np.arange(0, 101, 2))[:3], rel=0.01)


def test_crossing_resolves_steep_curve_between_grid_points():
    def generate_dose_response(half_doses):
        doses = np.logspace(-3, 1, 9)
        return build_drift_table(doses, 1 / (1 + doses / half_doses[:, None])).rename(columns={"hour": "dose"})

    learner = fit_table(generate_dose_response(np.geomspace(0.005, 2, 30)), "dose")
    for grid in ("0:10:0.1", "0:10:5"):
        crossings = learner.crossing(generate_dose_response(np.array([0.02, 0.3])), 0.5, grid)
        np.testing.assert_allclose(crossings["crossing"], [0.02, 0.3], rtol=0.1)


@pytest.mark.parametrize("inside_count, is_reported", [(73, True), (88, False)])
def test_backtest_reports_low_coverage(inside_count, is_reported):
    truth = np.where(np.arange(100) < inside_count, 0.5, 2.0)
    columns = {"forecast": 0.0, "lower": -1.0, "upper": 1.0, "last_value": 9.0, "usual_change": 1.0}
    frame = pd.DataFrame({"task": np.arange(100) % 10, "target": "y", "truth": truth} | columns)
    assert ("too narrow" in repr(Backtest(frame, "past one cutoff", 0.9, is_time=True))) == is_reported


def test_verdict_rejects_tasks_without_table(learner):
    with pytest.raises(ReptileError, match="verdict needs TableTasks, not SineTasks"):
        verdict(learner, SineTasks())


def test_crossing_summary_counts_tasks_named_by_several_columns(tmp_path, capsys):
    tasks = TableTasks(generate_sigmoid_table(8).assign(country="Canada"), ["country", "sensor"], "hour", "drift")
    Reptile(mlp(), iterations=20).fit(tasks).save(tmp_path / "a.reptile")
    generate_sigmoid_table(3).assign(country="US/Canada", drift=50.0).to_csv(tmp_path / "new.csv", index=False)
    main(["crossing", str(tmp_path / "a.reptile"), str(tmp_path / "new.csv"), "--value", "0.5", "--at", "0:24:1"])
    assert '3 rows in 3 tasks (first: "US//Canada / 0")' in capsys.readouterr().err


def test_saturated_curve_stays_constant_after_training_range(sigmoid_learner):
    table = generate_sigmoid_table(3)
    future_rows = sigmoid_learner.predict(table, ahead=12)[len(table) :]
    assert future_rows["prediction"].between(0.98, 1.02).all()
    assert (future_rows["status_reason"] == "dates").all()


def test_crossing_infers_direction_when_tasks_rise_and_fall():
    hours = np.arange(9.0)
    slopes = np.random.default_rng(0).normal(0.3, 1, (30, 1))
    fit = fit_table(build_drift_table(hours, slopes * hours)).adapt([0, 1, 2], [0, 1, 2])
    assert fit.crossing(-5, hours).never == 1
    assert fit.crossing(2, hours[4:]).already == 1


def test_suggest_with_threshold_selects_input_near_crossing():
    learner = fit_table(generate_two_peak_table(60, 0))
    support = generate_two_peak_table(3, 1).query("hour == 10")
    assert learner.suggest(support, "0:20:1")["hour"].between(14, 18).all()
    assert learner.suggest(support, "0:20:1", value=4)["hour"].between(3, 5).all()


def test_predict_fills_constant_inputs_from_support_set(learner):
    table = generate_wear_table(1, 1)
    fit = learner.adapt(table[:3])
    expected = fit.predict(table)
    for query in (table["hour"], table[["hour"]], {"hour": table["hour"]}, table["hour"].tolist()):
        assert (fit.predict(query) == expected).all()
    assert (fit.predict(table.assign(heat=21)) != expected).any()
    with pytest.raises(ReptileError, match="heat"):
        learner.adapt(table[:3].assign(heat=[20, 25, 30])).predict({"hour": [5]})


def test_crossing_rejects_unknown_target(learner):
    fit = learner.adapt(generate_wear_table(1, 1)[:3])
    with pytest.raises(ReptileError, match="target must be"):
        fit.crossing(100, [1, 2], target="wear")


def test_crossing_and_suggest_commands_write_one_row_per_task(learner, tmp_path, capsys):
    model_path = str(tmp_path / "model.reptile")
    table_path = str(tmp_path / "table.csv")
    learner.save(model_path)
    support = generate_wear_table(3, 1).query("hour < 35")
    support.loc[support.index[-1], "heat"] = 30  # no longer constant, so the last task's grid rows have no `heat`
    support.to_csv(table_path, index=False)
    for command, result_column in [("crossing", "probability"), ("suggest", "hour")]:
        arguments = [command, model_path, table_path, "--value", "100"]
        assert main([*arguments, "--at", "0:100:5", "--strict"]) == 1
        output = pd.read_csv(io.StringIO(capsys.readouterr().out))
        assert output["status"].tolist() == ["ok", "ok", "missing_input"]
        assert output[result_column].notna().sum() == 3
        assert main(arguments) == 0  # the default grid
        assert pd.read_csv(io.StringIO(capsys.readouterr().out))[result_column].notna().sum() == 3


def test_html_report_is_self_contained_and_escapes_user_text(learner, tmp_path):
    tasks = TableTasks(generate_wear_table(40, 0), "sensor", ["hour", "heat"], ["drift", MARKUP_COLUMN])
    result = verdict(learner, tasks)
    result.save(tmp_path / "report.html")
    page = BeautifulSoup((tmp_path / "report.html").read_text("utf-8"), "html.parser")
    assert not page.select("script, link, a")
    for expected in (MARKUP_COLUMN, "meta-learning", "40 tasks of 11 rows", "90% prediction interval", "shuffled"):
        assert expected in page.text
    for sentence in (result.conclusion(MARKUP_COLUMN, "filling gaps"), *result.notes):
        assert sentence in page.text and sentence in repr(result)

    charts = [base64.b64decode(image["src"].split("base64,")[1]).decode() for image in page.select("img")]
    assert len(charts) == 10
    assert "重さ" in charts[-1] and "<script" not in "".join(charts)


def test_fold_forecaster_ignores_held_out_tasks(learner):
    state = learner.learned
    episodes = state.folds.sample_episodes(100, 1, "first", np.random.default_rng(0))
    held_out_indices = {episode.task for episode in episodes[0]}
    shifted_tasks = [
        (x + 1, 3 * y) if index in held_out_indices else (x, y) for index, (x, y) in enumerate(state.folds.tasks)
    ]
    shifted_folds = replace(state.folds, tasks=shifted_tasks)

    def get_forecaster_bytes(folds, fold):
        "Return the pickled forecaster of `fold`."
        return pickle.dumps(folds.build_fold_state(state, fold).forecaster)

    assert get_forecaster_bytes(shifted_folds, 0) == get_forecaster_bytes(state.folds, 0)
    assert get_forecaster_bytes(shifted_folds, 1) != get_forecaster_bytes(state.folds, 1)
