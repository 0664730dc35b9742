"Every cell is parsed correctly or rejected with its line number. In the tables here, ` / ` separates lines."

import io
import re
from datetime import date
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from reptile_nb import ImageTasks, ReptileError, TableTasks
from reptile_nb.tables import files
from reptile_nb.tables.delimited import decode_text, detect_encoding

pytestmark = pytest.mark.filterwarnings("ignore:.*detected the encoding")

FORMATS = ["frame", *files.OUTPUT_SUFFIXES]
LARGE_IDS = [2**60 + 1, 2**60 + 2]  # equal as floats
WESTERN_NAMES = (
    "Köln Genève Århus Cañón Žižek Tromsø São Größe Conceição Växjö España m³/h £ é µg/m³ °C 5€ it’s".split()
)


@pytest.fixture
def read_text(tmp_path):
    "Return a function that reads a string as a text file."

    def read_tasks(text, x="x", file_encoding="utf-8", **options):
        "Write `text` in `file_encoding` and return it as `TableTasks`."
        path = tmp_path / "t.csv"
        path.write_bytes(text.replace(" / ", "\n").encode(file_encoding))
        return TableTasks(path, "t", x, "y", **options)

    return read_tasks


@pytest.fixture(params=FORMATS)
def read_rows(request, tmp_path):
    "Return a function that reads rows from a DataFrame or a file, once for each of `FORMATS`."

    def read_tasks(header, *rows, x="x", **options):
        "Store `header` and `rows` in the current format and return them as `TableTasks`."
        frame = pd.DataFrame(rows, columns=header)
        if request.param == "frame":
            return TableTasks(frame, "t", x, "y", **options)
        if request.param == ".parquet" and len(set(header)) < len(header):
            pytest.skip("Parquet does not allow duplicate headers")
        path = tmp_path / f"t{request.param}"
        files.write(frame, path)
        return TableTasks(path, "t", x, "y", **options)

    return read_tasks


def make_rows(*cells):
    "Return a header and the rows of one task whose inputs are `cells`."
    return ["t", "x", "y"], *(["a", cell, index] for index, cell in enumerate(cells))


@pytest.mark.parametrize("name", ["№1", "é", "µ", "Ø1", "北京", "Київ", "ΔT", "ı", "5 €", "👩"])
@pytest.mark.parametrize("file_encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_encodings_are_decoded(read_text, name, file_encoding):
    text = f"t,x,y / {name},0,21.0 / {name},1,18.1"
    for encoding in (None, file_encoding, file_encoding.removesuffix("-sig")):
        assert read_text(text, file_encoding=file_encoding, encoding=encoding).names == [name]


@pytest.mark.parametrize("name", WESTERN_NAMES)
@pytest.mark.parametrize("file_encoding", ["cp1252", "utf-8"])
def test_small_western_file_is_decoded(read_text, name, file_encoding):
    assert read_text(f"t,x,y / {name},0,1", file_encoding=file_encoding).names == [name]
    assert read_text(f"x,y,t / 0,1,{name}", file_encoding=file_encoding).names == [name]


@pytest.mark.parametrize("file_encoding", ["cp1252", "utf-8"])
def test_encoding_is_detected_from_last_byte_of_large_file(file_encoding):
    text = "x,y,t\n" + "1,2.5,Ulm\n" * 200_000 + "1,2.5,Cefalù"
    assert detect_encoding(text.encode(file_encoding), "t.csv") == file_encoding


@pytest.mark.parametrize(
    "data",
    [bytes(range(256)), b"t,x,y\n" + b"a,1,2\n" * 100 + b"\0", "t,x,y".encode("utf-16")[:-1]],
    ids=["binary", "one NUL byte", "truncated UTF-16"],
)
def test_undecodable_bytes_are_rejected(data):
    with pytest.raises(ReptileError, match="t.csv is not text in .* name"):
        decode_text(data, detect_encoding(data, "t.csv"), "t.csv")


@pytest.mark.parametrize("file_encoding, name", [("utf-16-be", "Köln"), ("utf-16-le", "Köln")])
def test_undetected_encoding_requires_encoding_option(read_text, file_encoding, name, capfd):
    text = f"t,x,y / {name},0,1"
    for encoding in (None, "utf-8", "no-such-encoding"):
        with pytest.raises(ReptileError, match="not text in .* name"):
            read_text(text, file_encoding=file_encoding, encoding=encoding)
    assert read_text(text, file_encoding=file_encoding, encoding=file_encoding).names == [name]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "text, expected",
    [
        ("t;x;y / 1.1;0,5;1,234 / 1.1;2;2,345", [1.234, 2.345]),
        ("t;x;y / a;0,5;1.234 / a;2;2.345", [1234, 2345]),
        ('t,x,y / "1,1",1,1.234 / "1,2",2,2.345', [1.234, 2.345]),
        ('t,x,y / a,0.5,"1,234" / a,2,999', [1234, 999]),
        ("t;x;y / a;1;1,5 / a;2;1.234,5 / a;3;2.000", [1.5, 1234.5, 2000]),
        ("t;x;y / a;1;1 234 567,5 / a;2;1'000", [1234567.5, 1000]),
        ("t  x    y  z / a  1  2.5  7 / a  2  3.5", [2.5, 3.5]),
        ("t;x;y / a;0,5;1.234E-03", [0.001234]),
        ("t;x;y / a;0.5;1,234E-03", [0.001234]),
        ("t,x,y / a,１,１.５ / a,2,－２", [1.5, -2]),
        ("t x y / abc 1  2.5 / a   2  3.5", [2.5, 3.5]),
        ("t x y z / a 1 2.5 7 / a 2 3.5", [2.5, 3.5]),
        ('t,x,y,note / a,1,2,"12 High St,\nLeeds, LS1" / a,2,3,5" pipe', [2, 3]),
        ('t,note,x,y / a,"1, 2, 3\n4, 5, 6",1,2', [2]),
    ],
)
def test_unambiguous_cells_are_parsed(read_text, text, expected):
    assert read_text(text).frame["y"].tolist() == expected


@pytest.mark.parametrize(
    "text, message",
    [
        ("t;x;y / 1.1;1;1,234 / 1.1;2;2,345", "line 2: .* set decimal"),
        ("t\tx\ty / 1.1\t1\t1,234", "line 2: .* set decimal"),
        ("t;x;y / 1,1;1;1.234", "line 2: .* set decimal"),
        ("t;x;y / a;0.5;1,234", "line 2: .* set decimal"),
        ("t\tx\ty / a\t31.01.2024\t1,234", "line 2: .* set decimal"),
        ("t\t0.5\t1.5 / a\t1,234\t2,345", "line 2: .* set decimal"),
        ("t;x;y / a;1;1,5 / a;2;2,25 / a;3;3.125 / a;4;4.250", 'line 4: y is "3.125"'),
        ("t\tx\ty / a\t1\t1.5 / a\t2\t2.25 / a\t3\t3,125", 'line 4: y is "3,125"'),
        ("t;x;y / a;0,5;4250 / a;2;3.125", 'line 3: y is "3.125"'),
        ("t;1;2 / a;1,5;2,25 / b;3.125;4.250", 'line 3: y is "3.125"'),
        ("t;x;y / a;1;1,5 / a;2;2,5 / a;3;2.5", "line 4: .* one decimal mark"),
        ("t;x;y / a;1;12 3456", "line 2: .* not a number"),
        ("t,x,y / a,1,250 / a,2,May", "line 3: .* not a"),
        ("t  x    y  z / a  1  2.5  7 / a  2       8", "line 3: a cell is missing"),
        ("t  x    y  z / a  1  2.5  7 / a  2       8  ", "line 3: a cell is missing"),
        ("t   x   y / a   1   2 /     2   3", "line 3: a cell is missing"),
        ("t   Jan  Feb  Mar / a     1         3", "line 2: a cell is missing"),
        ("t   x   y    note / a   1   2.5  ok / a   2        8 drops", "line 3: a cell is missing"),
        ("t        x   y / a        1   2.5 / Site 7   2", "line 3: a cell is missing"),
        ("t;x;y / a;1;1,5 / a;2;2,5 / a;3;1.250E-03", "line 4: .* one decimal mark"),
        ("t,1,2,4 / a,1,2,3 /  / t,1,2,8 / c,1,2,3", "line 4: .* second header"),
        ("Title /  / t,Jan,Febuary,Mar / a,1,2,3", "line 3: .* not a month"),
        ("t,D-1,D1,D2 / a,1,2,3", "several groups"),
        ("t,x,y / a,1,1 / #a,2,999 / b,3,3", "line 3: a row of data starts with #"),
        ("t,x,y / a,1,1 / # c,2,999", "line 3: a row of data starts with #"),
        ("x,t,y / 1,a,1 / #2,a,999 / 3,a,3", "line 3: a row of data starts with #"),
        ("t,x,y / a,1,1 / #A1,2,2,5", "line 3: 4 cells under 3"),
        ("t x y z / a 1  7", "line 2: a cell is missing"),
        ("t\t\tx\ty / a\t\t1\t2 / a long name\t1\t2", "line 3: a cell is missing"),
        ('t\tx\ty\tnote / a\t1\t2\t" / a\t2\t3\t" / a\t3\t4\tok', "line 2: stray quotation mark"),
        ('t\tx\ty / a\t1\t2 / "\t2\t3 / "\t3\t4', "line 3: stray quotation mark"),
        ('t,note,x,y / a,",1,2 / a,ok,2,3 / a,",3,4', "line 2: stray quotation mark"),
        ('t;x;y;note / a;1;2;"new / a;2;3;pipe of 5"', "line 2: stray quotation mark"),
        ('t, x, y, note / a, 1, 2, " / a, 2, 3, "', "line 2: stray quotation mark"),
        ('t,u,v,x,y / a,",",1,2', "line 2: a cell is missing"),
    ],
)
def test_ambiguous_cells_are_rejected_with_line_number(read_text, text, message):
    with pytest.raises(ReptileError, match=message):
        read_text(text)


def test_decimal_mark_detection_ignores_categories(read_text):
    with pytest.raises(ReptileError, match="set decimal"):
        read_text("t\tx\tlot\ty / a\t1\t1.1\t1,234", x=["x", "lot"], categories="lot")


@pytest.mark.parametrize(
    "cells, expected",
    [
        (["2024-01-05 10:00 GMT+2", "5 Jan 2024 10:00 UTC-03:30"], ["2024-01-05 08:00", "2024-01-05 13:30"]),
        (["31/01/2024 10:00 pm utc +1", "01/02/2024 10:00 GMT"], ["2024-01-31 21:00", "2024-02-01 10:00"]),
        (["Fri Jan 05 2024 10:00:00 GMT+0200 (EET)", "Jan 6, 2024"], ["2024-01-05 08:00", "2024-01-06"]),
        (["2024Q1", "2024-Q2", "Q3 2024", "2024 q4"], ["2024-01-01", "2024-04-01", "2024-07-01", "2024-10-01"]),
        (["2024M02", "2024-W02", "2024H2"], ["2024-02-01", "2024-01-08", "2024-07-01"]),
        (["2010-11", "2010-12", "01/2011", "Feb 2011"], ["2010-11-01", "2010-12-01", "2011-01-01", "2011-02-01"]),
        (["Mon 01/04/2024", "Sat, 13/04/2024", "May_2024"], ["2024-04-01", "2024-04-13", "2024-05-01"]),
        (["31/01/1965", "05JAN2024"], ["1965-01-31", "2024-01-05"]),
        (["Day 1", "day 2", "Day 10", "Day -3"], [1, 2, 10, -3]),
        (["D-1", "D0", "D1", "D+2"], [-1, 0, 1, 2]),
        (["2019 [YR2019]", "2020 [YR2020]"], [2019, 2020]),
        (["1Q2024", "2024-S2"], ["2024-01-01", "2024-07-01"]),
        (["20240101T1200", "2024. 01. 05.", "2024.2.1"], ["2024-01-01 12:00", "2024-01-05", "2024-02-01"]),
        (["wk_1", "wk_1.5", "wk_12"], [1, 1.5, 12]),
        (["Jan.", "February", "sept"], [1, 2, 9]),
    ],
)
def test_first_input_formats_are_parsed(read_rows, cells, expected):
    expected = [pd.Timestamp(value) if isinstance(value, str) else value for value in expected]
    assert read_rows(*make_rows(*cells)).frame["x"].tolist() == expected
    if len({cell[0] for cell in cells}) == 1 or isinstance(expected[0], pd.Timestamp):
        assert read_rows(["t", *cells], ["a", *range(len(cells))]).frame["x"].tolist() == expected


@pytest.mark.parametrize(
    "cells, invalid_index",
    [
        (["24-01-05", "24-01-06"], 0),
        (["24/1/5", "24/1/6"], 0),
        (["31/01/1965", "31/01/65"], 1),
        (["31-Jan-65", "1-Feb-65"], 0),
        (["Jan-24", "Feb-24"], 0),
        (["1Q24", "2Q24"], 0),
        (["2024K1", "2024K2"], 0),
        (["Q1-24", "Q2-24"], 0),
        (["1-5 Jan 2024"], 0),
        (["Mon 01/04/2024", "Tue 02/04/2024"], 0),
        (["31/01/65 10:00:00.1234+0100"], 0),
        (["10:00 GMT+2", "11:00 GMT+2"], 0),
        (["2024-01-05 10:00 EST"], 0),
        (["2024-01-05 10:00 CET+1"], 0),
        (["2009-10", "2010-11", "2011-12"], 0),
        (["2024Q1", "2024Q5"], 1),
        (["2024Q1", "2024Q2", "later"], 2),
        (["January", "Febuary", "March"], 1),
        (["Jan", "Febr"], 1),
        (["Jan", "Feb", "Mär", "Apr", "Mai"], 2),
        (["Day 1", "Day 2", "Dya 3"], 2),
        (["Day 1", "Day 2", "baseline"], 2),
        (["Day 1", "Day 2", "Week 1", "Week 2"], 2),
    ],
)
def test_ambiguous_first_input_is_rejected_unless_categorical(read_rows, cells, invalid_index):
    with pytest.raises(ReptileError) as error:
        read_rows(*make_rows(*cells))
    assert f': x is "{cells[invalid_index]}"' in str(error.value)
    assert read_rows(*make_rows(*cells), categories="x").frame["x"].tolist() == cells


def test_partially_converted_dates_are_rejected(tmp_path):
    files.write(pd.DataFrame({"t": "a", "x": [date(2024, 1, 2), "13/02/2024"], "y": 1}), tmp_path / "t.xlsx")
    with pytest.raises(ReptileError, match="row 3: .* swapped"):
        TableTasks(tmp_path / "t.xlsx", "t", "x", "y")
    files.write(pd.DataFrame({"t": ["a"], date(2024, 1, 2): 1, "13/02/2024": 2}), tmp_path / "t.xlsx")
    with pytest.raises(ReptileError, match="row 1: .* swapped"):
        TableTasks(tmp_path / "t.xlsx", "t", "x", "y")


def test_repr_lists_column_kinds(read_text):
    text = "t,x,diet,when,y / a,Day 1,diet 1,2024Q1,1 / a,Day 2,diet 2,2024Q2,2"
    assert "y (count) from x (number), diet (category), when (date)" in repr(read_text(text, ["x", "diet", "when"]))


@pytest.mark.parametrize(
    "name", ["Total", "TOTAL:", "Grand Total", "Mean", "All", "a Total", "Total (2)", "Summe", "Std Dev", "SD", "Count"]
)
def test_summary_rows_are_dropped_with_warning(read_rows, name):
    for row_count, table in (
        ("2 rows", [["t", "Jan", "Feb"], ["a", 1, 2], ["Total phosphorus", 3, 4], [name, 4, 6]]),  # in long form
        ("1 row", [["t", "x", "y"], ["a", "1", 2], ["Total phosphorus", "1", 3], [name, "all", 5]]),
    ):
        with pytest.warns(match=re.escape(f'dropped {row_count} of "{name}"')):
            assert read_rows(*table).names == ["a", "Total phosphorus"]


@pytest.mark.parametrize(
    "text",
    [
        "t,x,y / a,1,1 / #recalibrated / a,3,3",
        "t,x,y / a,1,1 / # checked, by Ann, today / a,3,3",
        "t,x,y / a,1,1 / # checked, twice, by Ann, on Monday / a,3,3",
        "t,x,y / a,1,1 / T,X,Y / a,3,3",
        't,1,3 / a,1,3 / \ufeff"t",1,3',
        "t,x,y / a,1,1 / t,x,y / a,3,3",
        "t,1,3 / a,1,3 / t,1,3",
        "t   x   y / a   1   1 / #     a / a   3   3",
    ],
)
def test_comments_and_repeated_headers_are_dropped_with_warning(read_text, text):
    with pytest.warns(match=r"dropped 1 row starting with # .*line 3"):
        assert read_text(text).frame.to_numpy().tolist() == [["a", 1, 1], ["a", 3, 3]]


def test_task_name_may_start_with_hash(read_text):
    assert read_text("t,x,y / #1,1,1 / #2,1,1 / control,1,1").names == ["#1", "#2", "control"]
    with pytest.warns(match=r"kept 2 rows starting with # \(first: line 2"):
        assert read_text("t,x,y / #A1,1,1 / #B1,1,1 / ctrl,1,1").names == ["#A1", "#B1", "ctrl"]
    with pytest.warns(match="kept 1 row "):
        assert read_text("colour,t,x,y / #ff0000,a,1,1 / blue,a,2,2").frame["y"].tolist() == [1, 2]


@pytest.mark.parametrize("name", ['"', "''", "”", "〃", "#REF!"])
def test_ditto_mark_is_rejected_as_task_name(read_rows, name):
    with pytest.raises(ReptileError, match="[23]: t is .* a ditto mark"):
        read_rows(["t", "x", "y"], ["a", 1, 2], [name, 2, 3])


def test_sd_among_state_codes_is_not_a_summary_row(read_text):
    assert read_text("t,x,y / ND,1,1 / SD,1,1").names == ["ND", "SD"]


@pytest.mark.parametrize("decimal", [None, ","])
def test_typed_numbers_ignore_decimal_mark(tmp_path, decimal):
    wide_frame = pd.DataFrame([["1,5", "2,5"]], pd.Index(["a"], name="t"), [1.125, 2.125])
    long_frame = pd.DataFrame({"t": "a", "x": [Decimal("1.125"), Decimal("2.125")], "y": ["1,5", "2,5"]})
    wide_frame.to_excel(tmp_path / "wide.xlsx")
    wide_frame.to_parquet(tmp_path / "wide.parquet")
    long_frame.to_parquet(tmp_path / "long.parquet")
    for table in (wide_frame, long_frame, *tmp_path.iterdir()):
        frame = TableTasks(table, "t", "x", "y", decimal=decimal).frame
        assert frame.to_numpy().tolist() == [["a", 1.125, 1.5], ["a", 2.125, 2.5]]


@pytest.mark.parametrize(
    "inputs, expected",
    [
        (pd.period_range("2024Q1", periods=2, freq="Q-MAR"), pd.to_datetime(["2023-04-01", "2023-07-01"])),
        (pd.period_range("2024-01", periods=2, freq="M"), pd.to_datetime(["2024-01-01", "2024-02-01"])),
        (pd.Categorical([1, 2]), [1, 2]),
        (pd.to_timedelta([1, 2], "h"), [1, 2]),
    ],
)
def test_pandas_extension_dtypes_are_parsed(tmp_path, inputs, expected):
    long_frame = pd.DataFrame({"t": "a", "x": inputs, "y": 1})
    wide_frame = long_frame.pivot(index="t", columns="x", values="y")
    long_frame.to_parquet(tmp_path / "long.parquet")
    wide_frame.to_parquet(tmp_path / "wide.parquet")
    for table in (long_frame, wide_frame, *tmp_path.iterdir()):
        assert TableTasks(table, "t", "x", "y").frame["x"].tolist() == list(expected)


@pytest.mark.parametrize("name", "txy")
def test_list_cell_in_required_column_is_rejected(tmp_path, name):
    table = pd.DataFrame({"t": "a", "x": 1, "y": 1, name: [None, [1, 2]]})
    table.to_parquet(tmp_path / "t.parquet")
    for source in (table, tmp_path / "t.parquet"):
        with pytest.raises(ReptileError, match=f"row 2: {name} is .* not a single value"):
            TableTasks(source, "t", "x", "y")


def test_workbook_error_value_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["t", "x", "y"], ["a", 1, "#N/A"], ["a", 2, "#DIV/0!"]]:
        workbook.active.append(row)
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(ReptileError, match='row 3: y is "#DIV/0!"'):
        TableTasks(tmp_path / "t.xlsx", "t", "x", "y")


@pytest.mark.parametrize(
    "header, rows, message",
    [
        (["t", "Jan", "Feb", "Jan", "Feb"], [["a", 1, 2, 3, 4]], 'x is "Jan", as under an earlier header'),
        (["t", "Jan", "Feb", "January"], [["a", 1, 2, 3]], 'x is "January", as under an earlier header'),
        (["t", "1", "2", "1.0"], [["a", 1, 2, 3]], 'x is "1.0", as under an earlier header'),
        (["t", "Jan", "Feb"], [["a", 1, 2], ["b", 1, 2], [" a", 3, 4]], r'[34]: t is " ?a", as in \w+ [12]'),
        (["t", "Jan", "Febuary", "Mar"], [["a", 1, 2, 3]], 'x is "Febuary", not a month'),
    ],
)
def test_wide_table_rejects_duplicate_keys_and_misspelled_months(read_rows, header, rows, message):
    with pytest.raises(ReptileError, match=message):
        read_rows(header, *rows)


def test_second_input_distinguishes_wide_rows(read_text):
    assert read_text("t,year,Jan,Feb / a,2023,1,2 / a,2024,3,4", x=["x", "year"]).frame["y"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("cell", ["***", "****", "*", "..", "---", ":"])
def test_placeholder_cell_is_missing_value(read_rows, cell):
    with pytest.warns(match="dropped 1 row "):
        assert read_rows(["t", "Jan", "Feb"], ["a", "-.19", cell]).frame["y"].tolist() == [-0.19]


@pytest.mark.parametrize("arrow_type", [pa.int64(), pa.uint64(), pa.decimal128(19)])
def test_large_parquet_ids_remain_distinct(tmp_path, arrow_type):
    table = pa.table({"t": pa.array([*LARGE_IDS, None], arrow_type), "x": [1, 1, 1], "y": [1, 2, None]})
    path = tmp_path / "t.parquet"
    pq.write_table(table, path)
    with pytest.warns(match="dropped 1 row "):
        assert TableTasks(path, "t", "x", "y").names == list(map(str, LARGE_IDS))


@pytest.mark.parametrize("suffix", files.OUTPUT_SUFFIXES)
@pytest.mark.parametrize(
    "ids",
    [
        pd.Series(LARGE_IDS),
        pd.Series([*LARGE_IDS, None], dtype="Int64"),
        pd.Series([*LARGE_IDS, None], dtype=object),
        pd.Series(map(Decimal, LARGE_IDS)),
    ],
)
def test_large_ids_are_written_exactly(tmp_path, suffix, ids):
    path = tmp_path / f"t{suffix}"
    files.write(pd.DataFrame({"t": ids, "x": 1}), path)
    assert files.read_table(path, ["t"]).get_column("t")[:2].map(int).tolist() == LARGE_IDS


def test_inexact_float_ids_are_rejected(tmp_path):
    table = pd.DataFrame({"t": LARGE_IDS, "x": 1, "y": 1})
    table.to_excel(tmp_path / "t.xlsx", index=False)
    for source in (table.astype(float), table.assign(t=np.float32(2**24)), tmp_path / "t.xlsx"):
        with pytest.raises(ReptileError, match="store such names as text"):
            TableTasks(source, "t", "x", "y")


@pytest.mark.parametrize("suffix", files.OUTPUT_SUFFIXES)
@pytest.mark.parametrize(
    "cells",
    [
        pd.Series(pd.to_datetime(["2024-01-05 10:00", "2024-07-05 10:00"]).tz_localize("Europe/Oslo")),
        pd.Series([pd.Timestamp("2024-01-05 10:00+02:00"), pd.Timestamp("2024-01-05 10:00-05:00")]),
        pd.Series([date(1850, 3, 1), date(1900, 1, 1), date(2024, 1, 5)]),
    ],
)
def test_dates_round_trip_in_utc(tmp_path, suffix, cells):
    path = tmp_path / f"t{suffix}"
    files.write(pd.DataFrame({"t": "a", "x": cells, "y": 1}), path)
    expected = pd.to_datetime(cells, utc=True)
    assert pd.to_datetime(TableTasks(path, "t", "x", "y").frame["x"], utc=True).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "shape, cell", [((1_048_576, 1), 0), ((1, 16_385), 0), ((1, 1), "a" * 32_768)], ids=["rows", "columns", "text"]
)
def test_write_rejects_table_exceeding_xlsx_limits(tmp_path, shape, cell):
    with pytest.raises(ReptileError, match="write .csv"):
        files.write(pd.DataFrame(np.full(shape, cell)), tmp_path / "t.xlsx")
    assert not list(tmp_path.iterdir())


def test_formatted_empty_cell_does_not_count_toward_cell_limit(tmp_path):
    workbook = openpyxl.Workbook()
    for row in make_rows(1, 2):
        workbook.active.append(row)
    workbook.active["XFD1048576"].font = openpyxl.styles.Font(bold=True)
    workbook.save(tmp_path / "t.xlsx")
    assert TableTasks(tmp_path / "t.xlsx", "t", "x", "y").frame["x"].tolist() == [1, 2]


RAMP = np.linspace(0, 255, 16).reshape(4, 4)  # a grayscale image with the full 8-bit range


@pytest.mark.parametrize(
    "name, pixels",
    [
        ("a.pgm", (RAMP * 257).astype(np.uint16)),
        ("a.png", (RAMP * 257).astype(np.uint16)),
        ("a.png", RAMP.astype(np.uint16)),
        ("a.tif", (RAMP * 257).astype(">u2")),
        *(("a.tif", (RAMP * scale).astype(np.int32)) for scale in (1, 257, 2**23)),
        *(("a.tif", (RAMP * scale).astype(np.float32)) for scale in (1e-9, 1 / 255, 1, 257)),
        ("a.tif", (RAMP * 4095 / 255).astype(np.uint16)),
        ("a.tif", np.where(RAMP == 0, -3.4e38, RAMP).astype(np.float32)),
        ("a.png", np.dstack([np.full((4, 4), 255), RAMP]).astype(np.uint8)),
        ("a.png", np.dstack([np.zeros((4, 4)), 255 - RAMP]).astype(np.uint8)),
        ("a.tif", (RAMP - 100).astype(np.float32)),
    ],
)
def test_high_bit_depth_and_transparent_images_keep_contrast(tmp_path, name, pixels):
    for label in "ab":
        (tmp_path / label).mkdir()
        Image.fromarray(pixels).save(tmp_path / label / name)
    np.testing.assert_allclose(ImageTasks(tmp_path, ways=2, size=4).examples[0, ..., 0], RAMP, atol=1)


def test_class_without_supported_images_is_skipped_with_warning(tmp_path):
    for label in "abc":
        (tmp_path / label).mkdir()
        Image.new("L", (4, 4)).save(tmp_path / label / ("1.heic" if label == "c" else "1.png"), "png")
    (tmp_path / "README.txt").touch()
    with pytest.warns(match="skipped 1 directory .*1.heic"):
        assert len(ImageTasks(tmp_path, ways=2).classes) == 2


def test_class_is_not_replaced_by_its_subdirectory(tmp_path):
    for path in ("cover.png", "logo.png", "oak/1.png", "oak/2.png", "ash/1.png"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / path)
    with pytest.warns(match="skipped 2 images directly in"):
        assert len(ImageTasks(tmp_path, ways=2).classes) == 2
    (tmp_path / "oak/thumbnails").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "oak/thumbnails/1.png")
    with pytest.raises(ReptileError, match="oak has 2 images and also a subdirectory"), pytest.warns(match="skipped"):
        ImageTasks(tmp_path, ways=2)


def test_symlinked_class_directories_are_followed(tmp_path):
    image_buffer = io.BytesIO()
    Image.new("L", (4, 4)).save(image_buffer, "png")
    for directory in ("set/a", "elsewhere/b"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "1.png").write_bytes(image_buffer.getvalue())
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere/b")
    (tmp_path / "set/a/loop").symlink_to(tmp_path / "set")
    assert list(ImageTasks(tmp_path / "set", ways=2).classes) == [str(tmp_path / "set" / name) for name in "ab"]
    (tmp_path / "set/c").symlink_to(tmp_path / "gone")
    with pytest.raises(ReptileError, match="c is a broken symbolic link"):
        ImageTasks(tmp_path / "set", ways=2)


@pytest.mark.parametrize(
    "file_encoding, names",
    [
        ("cp1252", "Köln Genève"),
        ("cp1251", "Омск"),
        ("cp1251", "Київ Львів Одеса"),
        ("cp1250", "Łódź"),
        ("cp1250", "Gdańsk Kraków Łódź Poznań Warszawa"),
        ("cp1250", "Gdańsk Poznań Wrocław Kraków"),
        ("cp1252", "L´Aquila Col·legi l’eau Genève"),
        ("cp1250", "Brno Plzeň Třebíč"),
        ("gb18030", "北京"),
        ("gb18030", "北京 上海 平山"),  # the last is also valid UTF-8
        ("cp932", "東京 大阪"),
    ],
)
@pytest.mark.parametrize("row_count", [1, 300])
def test_code_page_is_detected_and_named(read_text, file_encoding, names, row_count):
    text = "t,x,y" + "".join(f" / {name},{x},{x / 7}" for name in names.split() for x in range(row_count))
    with pytest.warns(match=f'detected the encoding {file_encoding}, which gives "({names.replace(" ", "|")})"'):
        tasks = read_text(text, file_encoding=file_encoding)
    assert sorted(tasks.names) == sorted(names.split())
    assert repr(tasks).endswith(f"; encoding: {file_encoding}")


@pytest.mark.filterwarnings("error")
def test_encoding_note_quotes_ambiguous_cell(read_text):
    text = "t,x,y / Kraków,0,1 / Gdańsk,0,2"
    with pytest.warns(match='cp1252, which gives "Gdañsk"; if that is wrong, set encoding'):
        read_text(text, file_encoding="cp1250")
    assert sorted(read_text(text, file_encoding="cp1250", encoding="cp1250").names) == ["Gdańsk", "Kraków"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["Ulm", "Köln"])
def test_summary_omits_ascii_and_utf8(read_text, name):
    assert "encoding" not in repr(read_text(f"t,x,y / {name},0,1"))


@pytest.mark.parametrize("utf8_line_count", [1, 500])
@pytest.mark.parametrize("appended", ["Köln,2,3", "Köln,2,3\nZürich,1,1\nGenève,1,1", "Größe,2,3", "Växjö,2,3"])
def test_mixed_encodings_are_rejected_with_line_number(tmp_path, utf8_line_count, appended):
    path = tmp_path / "t.csv"
    path.write_bytes(("t,x,y\n" + "Köln,0,1\n" * utf8_line_count).encode() + appended.encode("cp1252"))
    with pytest.raises(ReptileError, match=f"line {utf8_line_count + 2} is not in UTF-8, but line 2 is"):
        TableTasks(path, "t", "x", "y")


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", " \u200b"])
def test_invisible_differences_do_not_split_names(read_rows, space):
    assert read_rows(["t", "x", "y"], ["North Field", 1, 2], [f"North{space}Field", 2, 3]).names == ["North Field"]


@pytest.mark.parametrize(
    "cells, category_count",
    [("CO Co", 2), ("mPa MPa", 2), ("AA Aa aa", 3), ("clay Clay CLAY", 1), ("no No yes", 2), ("pH PH", 2)],
)
def test_letter_case_distinguishes_symbols_only(cells, category_count):
    rows = [(task, 1, cell, task + 0.5) for task in range(4) for cell in cells.split()]
    encoded, schema = TableTasks(pd.DataFrame(rows, columns=list("txcy")), "t", ["x", "c"], "y").prepared()
    assert len(np.unique(encoded.x, axis=0)) == category_count
    assert not schema.has_unseen_category(encoded.x).any()


@pytest.mark.filterwarnings("ignore:.*(lacking an input or a target|as having no target)")
@pytest.mark.parametrize(
    "flag_name, flags, expected",
    [("MDV", [1, 0, "."], [11, 7]), ("evid", [4, 0, 2], [11]), ("evid", [17, 18, 19], [0, 11, 7])],
)
def test_nonmem_event_rows_have_no_target(read_rows, flag_name, flags, expected):
    rows = [[1, x, y, flag] for x, y, flag in zip([0, 2, 4], [0, 11, 7], flags, strict=True)]
    assert read_rows(["t", "x", "y", flag_name], *rows).frame["y"].tolist() == expected


@pytest.mark.filterwarnings("ignore:.*lacking an input or a target")
def test_nonmem_event_note_names_flag(read_text):
    with pytest.warns(match=r"MDV marks 1 row as having no target \(first: line 2\)"):
        read_text("t,x,y,MDV / 1,0,0,1 / 1,1,5,0")


@pytest.mark.filterwarnings("ignore:.*marked C")
@pytest.mark.parametrize(
    "flags, expected",
    [
        ([".", "C", "."], [5, 7]),
        (["0", "0", "C hemolyzed"], [5, 6]),
        (list("ABC"), [5, 6, 7]),
        (list("CCC"), [5, 6, 7]),
    ],
)
def test_nonmem_comment_rows_are_dropped(read_rows, flags, expected):
    rows = [[flag, 1, x, 5 + x] for x, flag in enumerate(flags)]
    assert read_rows(["C", "t", "x", "y"], *rows).frame["y"].tolist() == expected


@pytest.mark.parametrize(
    "text",
    [
        "t x AMT KG SCORE y F1 F2 /       1    0.5   20.0    2.1      6      0      1 1",
        "t x AMT KG SCORE y F1 F2 /       1    0.5   20.0    2.1      6      0      1 a",
        "t  x  AMT y /      1 0.5  20 0",
    ],
)
def test_full_row_need_not_align_with_header(read_text, text):
    assert read_text(text).frame.to_numpy().tolist() == [["1", 0.5, 0]]


@pytest.mark.filterwarnings("ignore:.*(lacking an input or a target|columns not used)")
@pytest.mark.parametrize("task", ["geo", "unit,geo", ["unit", "geo"], r"unit,geo\TIME_PERIOD"])
def test_eurostat_file_is_read(tmp_path, task):
    path = tmp_path / "t.tsv"
    path.write_text("unit,geo\\TIME_PERIOD\t2020 \t2021 \r\nPC,AA\t: \t5.3 p\r\nPC,BB\t7.0 b\t: c\r\n")
    assert TableTasks(path, task, "year", "rate").frame[["year", "rate"]].to_numpy().tolist() == [
        [2021, 5.3],
        [2020, 7],
    ]


@pytest.mark.parametrize(
    "name, cells, expected",
    [
        ("date", [45296, 45297], ["2024-01-05", "2024-01-06"]),
        ("SampleDate", [45296.75, "2024-01-06"], ["2024-01-05 18:00", "2024-01-06"]),
        ("when", ["13/03/2004 18.00.00", "2004-03-14 19.30.00"], ["2004-03-13 18:00", "2004-03-14 19:30"]),
        ("updates", [45296, 45297], [45296, 45297]),
        ("date", [1990, 45297], [1990, 45297]),
    ],
)
def test_serial_dates_and_dotted_times_are_parsed(read_rows, name, cells, expected):
    expected = [pd.Timestamp(value) if isinstance(value, str) else value for value in expected]
    assert read_rows(["t", name, "y"], *(["a", cell, 1] for cell in cells), x=name).frame[name].tolist() == expected


def test_formula_without_cached_value_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    path = tmp_path / "t.xlsx"
    workbook.save(path)
    with pytest.raises(ReptileError, match="t.xlsx is empty"):
        TableTasks(path, "t", "x", "y")

    worksheet = workbook.create_sheet("data")
    for row in ([], [None, "t", "x", "y", "note"], [None, "a", 1, 2, "=1+1"], [None, "a", 2, 3]):
        worksheet.append(row)
    workbook.save(path)
    assert TableTasks(path, "t", "x", "y").frame["y"].tolist() == [2, 3]
    worksheet["D4"] = "=D3+1"
    workbook.save(path)
    with pytest.raises(ReptileError, match="cell D4: the formula has no cached value"):
        TableTasks(path, "t", "x", "y")


@pytest.mark.parametrize(
    "text, message",
    [
        *(
            (f"t,x,y / a,1,2 / a,2,{cell}", "line 3: .* censored .* missing")
            for cell in ("<0.1", "> 90", "<LOD", "BLQ")
        ),
        ("a,1,2.5 / a,2,3.5 / a,3,", "add a header row"),
        ("t,lat / a,50 / x,y / 1,3 / 2,4", "two levels of rows, with headers on lines 1 and 3"),
        ("t,lat / x,y,note / a,50 / 1,3,ok", "two levels of rows, with headers on lines 1 and 2"),
        ("t,x,y / a,18.00.00,1 / a,19.00.00,2", "line 2: .* a time with dots"),
        (" /  / ", "is empty"),
    ],
)
def test_error_names_its_cause(read_text, text, message):
    with pytest.raises(ReptileError, match=message):
        read_text(text)


def generate_sales(names):
    "Return 12 months of sales, rounded to one decimal, with a row for each of `names`."
    return pd.DataFrame(np.random.default_rng(0).uniform(10, 20, (len(names), 12)).round(1), names)


def read_sales(sales):
    "Return the names of the tasks in the wide table `sales`."
    return TableTasks(sales.rename_axis("t"), "t", "x", "y").names


@pytest.mark.filterwarnings("error")
def test_tasks_named_like_summaries_are_kept():
    names = ["Ann", "Bob", "Count", "Suma", "All hands", "Max", "Min", "SD", "Total"]
    assert read_sales(generate_sales(names)) == names
    assert read_sales(generate_sales(names) // 4) == names
    assert read_sales(generate_sales(names) * 0 + 1) == names


@pytest.mark.parametrize(
    "name, statistic", [("Total", "sum"), ("Suma", "sum"), ("All hands", "mean"), ("Min", "min"), ("SD", "std")]
)
def test_only_real_summary_is_dropped_and_named(name, statistic):
    names = ["Ann", "Max", "Bob", "Count", "Eve"]
    sales = generate_sales(names)
    sales.loc[name] = sales.agg(statistic).round(1)
    with pytest.warns(match=f'dropped 12 rows of "{name}", a summary'):
        assert read_sales(sales) == names


def test_subtotals_are_dropped():
    north, south = generate_sales(["a", "b"]), 2 * generate_sales(["c", "d", "e"])
    sales = pd.concat([north, north.agg(["sum"]), south, south.agg(["sum"]), north.agg(["sum"]) + south.sum()])
    with pytest.warns(match='"North Total", "South Total", "Grand Total"'):
        assert read_sales(sales.set_axis([*"ab", "North Total", *"cde", "South Total", "Grand Total"])) == [*"abcde"]


@pytest.mark.filterwarnings("error")
def test_input_limits_are_checked_when_table_is_read():
    inputs = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 101))).add_prefix("x")
    table = pd.concat(
        [inputs, pd.DataFrame({"t": "a", "y": 1.5, "id": [f"id {index}" for index in range(60)]})], axis=1
    )
    with pytest.raises(ReptileError, match="id has 60 categories"):
        TableTasks(table, "t", ["x0", "id"], "y")
    assert TableTasks(table, "t", list(inputs), "y", keep_outliers=True).count == 1


def test_table_tasks_are_selected_and_sampled_in_table_units():
    table = pd.DataFrame({"year": [1997, 1998] * 3, "day": np.repeat([3, 1, 2], 2), "soil": "clay"})
    tasks = TableTasks(table.assign(y=table["year"] + table["day"] / 10), "year", "day", "y")
    for names in ([1997], 1997, 1997.0, "1997", np.array([1997]), {1997}):
        assert tasks.only(names).names == ["1997"]
    assert repr(tasks.only([])) == "TableTasks: 0 tasks"
    assert "1 task of 1 row;" in repr(TableTasks(table[:1], "soil", "day", "year"))

    rng = np.random.default_rng(0)
    x, y, _ = tasks.draw(5, 2, rng)
    assert x.shape == (5, 2, 1)
    assert set((y - x / 10).round(6).ravel()) == {1997, 1998}
    assert [len(x) for x, _ in tasks.gather(9, 9, rng)] == [3, 3]
    table = table.assign(day=pd.to_datetime(table["day"], unit="D"), y=table["year"] + 0.5)
    dated_tasks = TableTasks(table, "year", ["day", "soil"], "y")
    for episode in dated_tasks.episodes(2, 1, rng, reveal="first"):
        assert episode.x.tolist() == [[pd.Timestamp("1970-01-02"), "clay"]]
        assert int(episode.y.item()) == int(dated_tasks.names[episode.task])
