"`predict` parses a new table like the training table, and adds grid rows that are exact and survive a round trip."

import numpy as np
import pandas as pd
import pytest
from conftest import fit_table, generate_query_table, generate_sensor_table

from reptile_nb import ReptileError, TableTasks, load
from reptile_nb.learner import table_prediction
from reptile_nb.learner.table_prediction import plot_tasks, predict_table
from reptile_nb.tables import files
from reptile_nb.tables.tasks import read_tasks_with_schema, select_unseen_tasks

QUERY_TABLE, _ = generate_query_table(1)
LARGE_INTEGER = 2**60 + 1  # float64 cannot represent it


def add_hour_labels(table, label="Day"):
    "Return `table` with its `hour` as text such as `Day 3`."
    return table.assign(hour=f"{label} " + table["hour"].astype(int).astype(str))


def convert_hours_to_dates(table, date_format="%Y-%m-%d"):
    "Return `table` with its `hour` as consecutive dates in `date_format`."
    dates = pd.Timestamp("2024-01-25") + pd.to_timedelta(table["hour"], "D")
    return table.assign(hour=dates.dt.strftime(date_format))


def predict_grid_values(learner, table, at, **options):
    "Return the first input of the rows that `at` adds to `table`."
    return learner.predict(table, at=at, **options)["hour"][len(table) :].tolist()


@pytest.fixture(scope="module")
def date_learner():
    "A learner whose first input is a date."
    return fit_table(convert_hours_to_dates(generate_sensor_table()))


@pytest.mark.parametrize(
    "at, expected",
    [
        ("0:1e-12:2.5e-13", [0, 2.5e-13, 5e-13, 7.5e-13, 1e-12]),
        ("0.1:0.3:0.1", [0.1, 0.2, 0.3]),
        ("1e9:1000000000.2:0.1", [1e9, 1000000000.1, 1000000000.2]),
        ("-0.2:0.1:0.1", [-0.2, -0.1, 0, 0.1]),
        ("0,5:1:0,25", [0.5, 0.75, 1]),
        ("1, 2.5", [1, 2.5]),
        (np.array([1e-20, 3]), [1e-20, 3]),
        (4, [4]),
        ([], []),
    ],
)
def test_grid_numbers_are_exact(table_learner, at, expected):
    assert predict_grid_values(table_learner, QUERY_TABLE, at) == expected


def test_grid_accepts_table_decimal_mark_and_decimal_point(table_learner):
    table = QUERY_TABLE.assign(drift="6,5")
    assert predict_grid_values(table_learner, table, "1,125;2") == [1.125, 2]
    assert predict_grid_values(table_learner, table, "1.125,2") == [1.125, 2]
    with pytest.raises(ReptileError, match="one number or two"):
        predict_grid_values(table_learner, table, "4,5")


@pytest.mark.parametrize("suffix", files.OUTPUT_SUFFIXES)
def test_integer_columns_stay_exact(table_learner, tmp_path, suffix):
    table = QUERY_TABLE.assign(sensor=LARGE_INTEGER, hour=np.arange(10), lot=LARGE_INTEGER + 1, checked=True)
    result = table_learner.predict(table, at=[LARGE_INTEGER])
    assert result["sensor"].dtype == result["hour"].dtype == np.int64
    assert result["checked"].dtype == "boolean"

    path = tmp_path / f"output{suffix}"
    files.write(result, path)
    cells = files.read_table(path, ["sensor"]).cells
    assert int(cells["sensor"][10]) == int(cells["hour"][10]) == LARGE_INTEGER
    assert int(cells["lot"][0]) == LARGE_INTEGER + 1


@pytest.mark.parametrize(
    "at, options, expected",
    [
        ("01/02/2024", {"dayfirst": True}, ["2024-02-01"]),
        ("01/02/2024:03/02/2024:2", {"dayfirst": True}, ["2024-02-01", "2024-02-03"]),
        ("2024-01-01 12:00,2024-01-02 12:00", {}, ["2024-01-01 12:00", "2024-01-02 12:00"]),
        ("2024-01-01 12:00:30", {}, ["2024-01-01 12:00:30"]),
        ("1 Jan 2024 12:00:30", {}, ["2024-01-01 12:00:30"]),
        ("2024-01-01T12:00+02:00", {}, ["2024-01-01 10:00"]),
        ("2024-01-01 12:00:2024-01-02 00:00:0.5", {}, ["2024-01-01 12:00", "2024-01-02"]),
        ("10 Jan 2024 12:00:11 Jan 2024 12:00:1", {}, ["2024-01-10 12:00", "2024-01-11 12:00"]),
        (f"2024-01-01:2024-01-01 02:00:{1 / 24}", {}, ["2024-01-01", "2024-01-01 01:00", "2024-01-01 02:00"]),
        ("Jan 5, 2024, 2024Q2", {}, ["2024-01-05", "2024-04-01"]),
    ],
)
def test_grid_dates_are_parsed_like_cells(date_learner, at, options, expected):
    dates = predict_grid_values(date_learner, convert_hours_to_dates(QUERY_TABLE), at, **options)
    assert dates == list(map(pd.Timestamp, expected))


def test_grid_dates_use_table_day_order_and_time_zone(date_learner):
    for date_format, expected in [("%d/%m/%Y", "2024-02-01"), ("%m/%d/%Y", "2024-01-02")]:
        table = convert_hours_to_dates(QUERY_TABLE, date_format)
        assert predict_grid_values(date_learner, table, "01/02/2024") == [pd.Timestamp(expected)]

    iso_table = convert_hours_to_dates(QUERY_TABLE)
    with pytest.raises(ReptileError, match="at, value 1: .* set dayfirst"):
        predict_grid_values(date_learner, iso_table, "01/02/2024")

    localized_table = QUERY_TABLE.assign(hour=pd.to_datetime(iso_table["hour"]).dt.tz_localize("Asia/Tokyo"))
    result = date_learner.predict(localized_table, at="2024-02-01T00:00+09:00")
    assert result["hour"].dtype == localized_table["hour"].dtype
    assert result["hour"][10] == result["hour"][7]


@pytest.mark.parametrize("suffix", ["", "Z", "+05:30", "-08:00"])
def test_results_keep_utc_offset_of_table(date_learner, suffix, tmp_path):
    table = convert_hours_to_dates(QUERY_TABLE, f"%Y-%m-%dT00:00{suffix}")
    expected = pd.to_datetime(table["hour"])
    assert date_learner.predict(table)["hour"].astype(str).tolist() == expected.astype(str).tolist()

    options = {"at": table["hour"].tolist()}
    predictions = date_learner.predict(table, **options)
    crossings = date_learner.crossing(table, predictions["prediction"].median(), **options)
    assert expected.min() <= crossings["crossing"][0] <= expected.max()
    for dates in (predictions["hour"], crossings["crossing"], date_learner.suggest(table, **options)["hour"]):
        assert dates.iloc[-1].utcoffset() == expected.iloc[0].utcoffset()
    for file_suffix in files.OUTPUT_SUFFIXES:
        files.write(crossings, tmp_path / f"crossings{file_suffix}")


@pytest.mark.parametrize(
    "text, hours",
    [
        ("sensor;hour;drift\na;0,5;6,5\na;2;", [0.5, 2]),
        ("sensor;hour;drift\na;1;6,5\na;1.000;", [1, 1000]),
        ("sensor;0,5;2\na;6,5;", [0.5, 2]),
        ("sensor,hour,drift\na,Jan,6.5\na,Feb,", [1, 2]),
    ],
)
@pytest.mark.parametrize("suffix", files.OUTPUT_SUFFIXES)
def test_output_with_grid_rows_survives_round_trip(table_learner, tmp_path, text, hours, suffix):
    input_path = tmp_path / "input.csv"
    output_path = tmp_path / f"output{suffix}"
    input_path.write_text(text)
    result = predict_table(table_learner.learned, input_path, 0.9, "4.5", "auto")
    files.write(result.text_frame if suffix in (".csv", ".tsv") else result.frame, output_path)

    repeated = table_learner.predict(output_path)
    assert repeated["hour"].tolist() == [*hours, 4.5]
    assert repeated["drift"][0] == 6.5
    np.testing.assert_allclose(repeated["prediction"], result.predictions["prediction"])


@pytest.mark.parametrize(
    "lines, options, expected_lines",
    [
        ("a;1;2.125|a;02;2.750|a;3;NA", {"decimal": ","}, "a,1,2125|a,02,2750|a,3,NA"),
        ("a;1.000;2,125|a;2;", {"decimal": ","}, "a,1000,2.125|a,2,"),
        ("a;0,5;2.125|a;2;950", {}, "a,0.5,2125|a,2,950"),
        ("a;1.50;2,125|a;2;2,5", {}, 'a,1.50,"2,125"|a,2,"2,5"'),
        ("a;1.50;2.125|a;2;", {"decimal": "."}, "a,1.50,2.125|a,2,"),
        ("a;02/01/2024;1.50|a;2024-01-03;", {"dayfirst": True}, "a,2024-01-02,1.50|a,2024-01-03,"),
        ("a;13/01/2024;1|a;01/02/2024;", {}, "a,13/01/2024,1|a,01/02/2024,"),
    ],
)
def test_only_ambiguous_cells_are_rewritten(table_learner, date_learner, tmp_path, lines, options, expected_lines):
    learner = date_learner if "/" in lines else table_learner
    input_path = tmp_path / "input.csv"
    output_path = tmp_path / "output.csv"
    input_path.write_text("sensor;hour;drift\n" + lines.replace("|", "\n"))
    result = predict_table(learner.learned, input_path, 0.9, None, "auto", **options)
    files.write(result.text_frame, output_path)
    assert files.to_csv(result.text_frame.iloc[:, :3]).split()[1:] == expected_lines.split("|")

    repeated = predict_table(learner.learned, output_path, 0.9, None, "auto")
    pd.testing.assert_frame_equal(repeated.table.rows, result.table.rows)


def test_task_name_with_leading_hash_is_predicted(table_learner, tmp_path):
    path = tmp_path / "input.csv"
    path.write_text("sensor,hour,drift\n#A1,0,6\n#A1,2,\nctrl,0,6\n")
    with pytest.warns(match="kept 2 rows"):
        assert table_learner.predict(path)["sensor"].tolist() == ["#A1", "#A1", "ctrl"]
    path.write_text("sensor,0,2\n#7,,\nctrl,6,\n")
    assert table_learner.predict(path)["sensor"].tolist() == ["#7", "#7", "ctrl", "ctrl"]


@pytest.mark.parametrize("suffix", files.OUTPUT_SUFFIXES)
def test_unused_list_column_is_written(table_learner, tmp_path, suffix):
    input_path = tmp_path / "input.parquet"
    output_path = tmp_path / f"output{suffix}"
    QUERY_TABLE.assign(wells=[[1, 2]] * len(QUERY_TABLE), raw=b"\xff").to_parquet(input_path)
    files.write(table_learner.predict(input_path, at=[1]), output_path)
    expected = [1, 2] if suffix == ".parquet" else "[1, 2]"
    assert files.read_table(output_path, ["sensor"]).cells["wells"][0] == expected


def test_input_label_is_saved_and_validated(table_learner, tmp_path):
    fit_table(add_hour_labels(generate_sensor_table())).save(tmp_path / "model.reptile")
    learner = load(tmp_path / "model.reptile")
    expected = table_learner.predict(QUERY_TABLE, at=[3])["prediction"]
    day_table = add_hour_labels(QUERY_TABLE)
    wide_table = day_table.pivot(index="sensor", columns="hour", values="drift")
    for table, at in [(day_table, "Day 3"), (QUERY_TABLE, "day 3:day 3:1"), (wide_table, "3")]:
        np.testing.assert_allclose(learner.predict(table, at=at)["prediction"], expected, rtol=1e-5)
    np.testing.assert_allclose(learner.adapt(day_table).predict(["Day 3"]), expected[10], rtol=1e-5)

    week_table = add_hour_labels(generate_sensor_table(4, 1), "Week")
    for invalid_call in (
        lambda: learner.predict(week_table),
        lambda: learner.predict(week_table.pivot(index="sensor", columns="hour", values="drift")),
        lambda: learner.predict(QUERY_TABLE, at="Week 3"),
        lambda: learner.adapt(QUERY_TABLE).predict(["Week 3"]),
        lambda: learner.evaluate(TableTasks(week_table, "sensor", "hour", "drift")),
    ):
        with pytest.raises(ReptileError, match="(?i)week|other columns"):
            invalid_call()


def test_labelled_input_fitted_as_category_stays_categorical():
    learner = fit_table(add_hour_labels(generate_sensor_table()), categories="hour")
    assert (learner.predict(add_hour_labels(QUERY_TABLE), at="Day 3")["status"] == "ok").all()

    schema = learner.learned.transformer
    table = add_hour_labels(pd.concat([generate_sensor_table(prefix="renamed")[:20], generate_sensor_table(4, 1, "n")]))
    categorical_tasks = select_unseen_tasks(read_tasks_with_schema(table, schema), schema)
    numeric_tasks = TableTasks(table[20:], "sensor", "hour", "drift")
    assert categorical_tasks.count == 4
    assert learner.evaluate(numeric_tasks, 2).frame.equals(learner.evaluate(categorical_tasks, 2).frame)


@pytest.mark.parametrize("name, file_count", [("grid.svg", 1), ("directory", 2)])
def test_plot_truncates_tasks_with_warning(table_learner, tmp_path, monkeypatch, name, file_count):
    monkeypatch.setattr(table_prediction, "MAX_FIGURE_TASKS", 2)
    monkeypatch.setattr(table_prediction, "MAX_DIRECTORY_TASKS", 2)
    table, _ = generate_query_table(3)
    result = predict_table(table_learner.learned, table, 0.9, None, "auto")
    with pytest.warns(match="only the first 2 of 3 tasks"):
        paths = plot_tasks(result, tmp_path / name)
    assert len(paths) == file_count
    assert all(path.exists() for path in paths)
    if name == "grid.svg":
        svg_text = paths[0].read_text()
        assert "the first 2 of 3 tasks" in svg_text
        assert "<!-- n1 -->" in svg_text
        assert "<!-- n2 -->" not in svg_text
