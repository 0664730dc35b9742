"Composite task names, tables with a column per task, missing-value codes, and headers with units."

import io
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from conftest import generate_sensor_table

from reptile_nb import Reptile, ReptileError, TableTasks, load, mlp
from reptile_nb.cli import main


def write_csv(directory, text):
    "Write `text` to a CSV file in `directory`, and return its path."
    path = directory / "table.csv"
    path.write_text(text)
    return path


def test_task_name_joins_several_columns(tmp_path):
    text = (
        "province,country,2020-01-01,2020-01-02\nQuebec,Canada,1,2\n,France,3,4\nReunion,France,5,6\nTotal,Canada,1,2\n"
    )
    with pytest.warns(UserWarning, match="Canada / Total"):
        tasks = TableTasks(write_csv(tmp_path, text), ["country", "province"], "date", "cases")
    assert tasks.names == ["Canada / Quebec", "France /", "France / Reunion"]

    table_with_slashes = pd.DataFrame({"a": ["x / y", "x"], "b": ["z", "y / z"], "day": 1, "rain": 2})
    assert TableTasks(table_with_slashes, "a,b", "day", "rain").count == 2


def test_cli_preserves_composite_names_and_missing_codes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    task_columns = ["farm", "sensor"]
    table = generate_sensor_table(12).assign(
        farm=np.repeat(list("ab"), 60), sensor=np.tile(np.repeat(range(6), 10), 2), depth=1
    )
    table.assign(drift=table["drift"].mask(table.index % 7 == 3, -9.9)).to_csv("table.csv", index=False)
    command = "fit table.csv --task farm --task sensor --x hour,depth --y drift --missing -9.9 --iterations 20"
    assert main([*command.split(), "--out", "model.reptile", "--report", "report.html"]) == 0
    assert "12 tasks" in (tmp_path / "report.html").read_text()
    capsys.readouterr()

    assert main("predict model.reptile table.csv --at 2.5".split()) == 0
    output = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(output)[:6] == [*table, "prediction"]
    assert output["known_points"].max() == 9
    assert output["drift"][3] == -9.9
    assert output[task_columns][120:].to_numpy().tolist() == table[task_columns][::10].to_numpy().tolist()
    np.testing.assert_allclose(output["prediction"][:120], table["drift"], atol=1)

    learner = load("model.reptile")
    assert list(learner.crossing(table, 12, "0:9:1"))[:3] == [*task_columns, "outcome"]
    with pytest.raises(ReptileError, match="adapt takes one task"):
        learner.adapt(table.query("sensor == 0"))


@pytest.mark.parametrize("table_format", ["csv", "frame", "xlsx"])
def test_column_per_task_with_durations(tmp_path, table_format):
    durations = [timedelta(hours=0.25), timedelta(hours=24.24)]
    wide_frame = pd.DataFrame({"Time": durations, "A1": [0.1, 0.3], "A2": [0.2, 0.4]})
    if table_format == "csv":
        table = write_csv(tmp_path, "Plate 1\n\nTime,A1,A2\n0:15:00,0.1,0.2\n24:14:24,0.3,0.4\n")
    elif table_format == "frame":
        table = wide_frame
    else:
        table = tmp_path / "table.xlsx"
        with pd.ExcelWriter(table, engine="openpyxl") as writer:
            worksheet = writer.book.create_sheet()
            for row in [list(wide_frame), *wide_frame.astype(object).to_numpy().tolist()]:
                worksheet.append(row)
    frame = TableTasks(table, task="well", x="Time", y="od").frame
    assert frame["well"].tolist() == ["A1", "A1", "A2", "A2"]
    np.testing.assert_allclose(frame[["Time", "od"]], [[0.25, 0.1], [24.24, 0.3], [0.25, 0.2], [24.24, 0.4]])


def test_long_table_with_misspelled_names_is_not_melted():
    with pytest.raises(ReptileError, match='did you mean "sensor"'):
        TableTasks(generate_sensor_table(), "censor", "hour", "drif")


def test_header_units_are_converted_or_rejected(tmp_path):
    path = write_csv(tmp_path, "Date,1 Mo,6 Mo,5 Yr\n2024-01-02,5.5,5.2,3.9\n")
    tasks = TableTasks(path, "Date", "maturity", "rate")
    assert tasks.frame["maturity"].tolist() == [1, 6, 60]

    raw_table = tasks.schema.columns.read_table(write_csv(tmp_path, "Date,2 Yr,10 Yr\na,1,2\n"))
    assert raw_table.get_column("maturity").tolist() == [24, 120]

    path = write_csv(tmp_path, "Date,1 mg,2 g\n2024-01-02,5.5,5.2\n")
    with pytest.raises(ReptileError, match='no column "dose".*Nor is it in wide form.*numbers with one unit'):
        TableTasks(path, "Date", "dose", "rate")


def test_frame_with_joined_task_names_is_valid_input():
    table = generate_sensor_table(8).assign(lab=lambda rows: np.where(rows.index < 40, "a / b", "c"))
    tasks = TableTasks(table, ["lab", "sensor"], "hour", "drift")
    learner = Reptile(mlp(), prior=False).fit(tasks, 5)
    columns = ["lab", "sensor", "prediction"]
    assert learner.predict(tasks.frame)[columns].to_dict("list") == learner.predict(table)[columns].to_dict("list")
    with pytest.raises(ReptileError, match="adapt takes one task, but the table has 8"):
        learner.adapt(tasks.frame)
