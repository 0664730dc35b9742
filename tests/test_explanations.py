"`explain`, `novelty_score`, the default grids and the content of both reports."

import numpy as np
import pandas as pd
from bs4 import BeautifulSoup
from conftest import ROOT, fit_table, generate_query_table, generate_sensor_table, is_one_line

from reptile_nb import TableTasks, load, verdict
from reptile_nb.cli import main
from reptile_nb.learner.table_prediction import TaskGrids

QUERY_TABLE, _ = generate_query_table()


def test_effect_is_the_mean_curve_also_after_loading(table_learner, tmp_path):
    table_learner.save(path := tmp_path / "m.reptile")
    explanation = load(path).explain()
    mean_curve = generate_sensor_table().groupby("hour")["drift"].mean()
    assert explanation.effects["value"].tolist() == list(range(10))
    np.testing.assert_allclose(explanation.effects["prediction"], mean_curve, atol=0.3)
    [(name, importance, direction)] = explanation.importance.to_numpy()
    assert (name, direction) == ("hour", "increasing") and np.isclose(importance, mean_curve.std(ddof=0), rtol=0.05)
    shares = explanation.modes.groupby("mode")["share"].first()
    assert len(shares) == 2 and shares.sum() > 0.99  # an amplitude and a rate
    assert explanation._repr_html_().count("<img") == 3


def test_novelty_is_about_uniform_for_ordinary_tasks(table_learner):
    scores = table_learner.predict(generate_query_table(200)[0]).groupby("sensor")["novelty_score"].first()
    assert scores.between(0, 1).all() and 0.35 < scores.mean() < 0.65 and 0.02 < (scores > 0.9).mean() < 0.25


def test_novelty_ranks_extreme_tasks_without_ties(table_learner):
    task = QUERY_TABLE[:10]
    table = pd.concat(
        task.assign(sensor=str(factor), drift=factor * task["drift"]) for factor in (1, 3, 10, 100, np.nan)
    )
    *scores, blank_score = table_learner.predict(table).groupby("sensor", sort=False)["novelty_score"].first()
    assert scores[0] < 0.98 < scores[1] < scores[2] < scores[3] < 1 and np.isnan(blank_score)


def test_learner_of_an_older_format_has_no_novelty_but_an_explanation():
    learner = load(ROOT / "tests/fixtures/format3_forecaster.reptile")
    assert np.isfinite(learner.explain().effects["prediction"]).all()
    calibration = learner.learned.prior.targets[0].calibration
    assert np.isnan(calibration.score_novelty(np.ones(1), shots=1)).all()


def test_default_grid_is_the_training_range(table_learner):
    for method, arguments in [(table_learner.crossing, {"value": 12}), (table_learner.suggest, {})]:
        pd.testing.assert_frame_equal(method(QUERY_TABLE, **arguments), method(QUERY_TABLE, at="0:9:1", **arguments))
    fit = table_learner.adapt(QUERY_TABLE[:10])
    assert fit.crossing(12) == fit.crossing(12, "0:9:1") == fit.crossing(12, range(10))
    assert fit.suggest() == fit.suggest("0:9:1") == fit.suggest(range(10))


def test_default_grid_on_a_calendar_starts_with_the_task():
    table = generate_sensor_table(12)
    start = pd.Timestamp("2024-01-01", tz="Asia/Tokyo")
    learner = fit_table(table.assign(hour=start + pd.to_timedelta(table["hour"], unit="D")))
    rows = QUERY_TABLE[:10].dropna()
    for offset_days, first_day, last_day in [(0, 1, 9), (100, 101, 120)]:
        dated_rows = rows.assign(hour=start + pd.to_timedelta(rows["hour"] + offset_days, unit="D"))
        expected_range = [start + pd.Timedelta(days=day) for day in (first_day, last_day)]
        grid_table = TaskGrids.read_table(learner.learned, dated_rows, None, None).table
        dates = grid_table.formatter.to_frame()["hour"][len(rows) :]
        assert [dates.min(), dates.max()] == expected_range
        assert learner.adapt(dated_rows).suggest() == learner.suggest(dated_rows)["hour"][0]

    dated_rows = rows.assign(hour=start + pd.to_timedelta(rows["hour"], unit="D"))
    threshold = rows["drift"].median()
    expected = learner.crossing(dated_rows, threshold).loc[0, ["crossing", "lower", "upper"]]
    locations = learner.adapt(dated_rows).crossing(threshold)[:3]
    assert list(map(str, locations)) == list(map(str, expected)) and str(locations[0]).endswith("+09:00")


def test_blank_rows_do_not_extend_the_default_grid():
    table = generate_sensor_table(12)
    start = pd.Timestamp("2024-01-01")
    learner = fit_table(table.assign(hour=start + pd.to_timedelta(table["hour"], unit="D")))

    def get_last_grid_day(days, support_count):
        rows = pd.DataFrame({"sensor": "new", "hour": start + pd.to_timedelta(days, unit="D"), "drift": 10.0})
        rows.loc[support_count:, "drift"] = np.nan
        grid_table = TaskGrids.read_table(learner.learned, rows, None, None).table
        return (grid_table.formatter.to_frame()["hour"].max() - start).days

    assert get_last_grid_day(range(10), support_count=3) == get_last_grid_day(range(3), support_count=3) == 9
    assert get_last_grid_day(range(10), support_count=10) == 9 + 12
    assert get_last_grid_day([50, 51], support_count=0) == 51 + 12


def test_fit_report_names_the_file_and_the_worst_task(table_learner, tmp_path):
    table = generate_sensor_table()
    table.to_csv(tmp_path / "sensors.csv", index=False)
    result = verdict(table_learner, TableTasks(tmp_path / "sensors.csv", "sensor", "hour", "drift"))
    text = BeautifulSoup(result._repr_html_(), "html.parser").get_text(" ")
    assert "sensors.csv has 400 rows in 40 tasks. A task is one sensor." in text and str(tmp_path) not in text
    assert sorted(result.task_errors.index) == sorted(table["sensor"].unique())
    assert f" {result.task_errors['drift'].idxmax()} " in text.replace("\n", " ").split("hardest tasks")[1]


def test_task_errors_belong_to_their_tasks():
    table = generate_sensor_table(20)
    table["drift"] += (table["sensor"] == "s7") * np.random.default_rng(0).normal(0, 3, len(table))
    result = verdict(
        fit_table(table, keep_outliers=True), TableTasks(table, "sensor", "hour", "drift", keep_outliers=True)
    )
    assert result.task_errors["drift"].idxmax() == "s7"


def test_prediction_report_has_the_crossing_and_the_next_point(table_learner, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table_learner.save("m.reptile")
    table = QUERY_TABLE.replace({"sensor": {"n0": "<b>$n0$"}})
    table.to_csv("new.csv", index=False)
    assert main("predict m.reptile new.csv --out out.csv --report r.html --value 12".split()) == 0
    page = BeautifulSoup((tmp_path / "r.html").read_text(), "html.parser")
    assert len(page.select("img")) == 6 and not page.select("b")
    rows = {row.th.text: [cell.text for cell in row.select("td")] for row in page.select("tbody")[0].select("tr")}
    novelty = pd.read_csv("out.csv").groupby("sensor")["novelty_score"].first()
    assert list(rows) == list(novelty.sort_values(ascending=False).index)
    crossing = table_learner.crossing(table, 12).iloc[0]
    next_hour = table_learner.suggest(table, value=12)["hour"][0]
    assert rows["<b>$n0$"][0].startswith(f"at {crossing['crossing']:.4g} (") and rows["<b>$n0$"][2] == f"{next_hour:g}"

    for options, message in [("--value 12", "are for --report"), ("--report r.txt", "must end in .html")]:
        assert main(f"predict m.reptile new.csv {options}".split()) == 2
        stderr = capsys.readouterr().err
        assert message in stderr and is_one_line(stderr)
