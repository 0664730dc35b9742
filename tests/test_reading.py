"Common variants of a file are read like the canonical one, invalid files are rejected, and writing round-trips."

import re
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reptile_nb import ReptileError, TableTasks
from reptile_nb.tables import files
from reptile_nb.tables.parsers import INVALID_NAME_PATTERN
from reptile_nb.tables.raw_table import ROW_LIMIT

CANONICAL_CSV = "site,month,temp\nNA,1,-1.5\nNA,2,2.25\n007,1,3\n7,1,1200.5\nZürich,2,4\n"
EXPECTED_ROWS = [["NA", 1, -1.5], ["NA", 2, 2.25], ["007", 1, 3], ["7", 1, 1200.5], ["Zürich", 2, 4]]
VARIANTS = {
    "canonical": CANONICAL_CSV.encode(),
    "byte-order mark": CANONICAL_CSV.encode("utf-8-sig"),
    "windows": CANONICAL_CSV.replace("\n", "\r\n").encode("cp1252"),
    "carriage returns": CANONICAL_CSV.replace("\n", "\r").encode(),
    "excel unicode text": CANONICAL_CSV.replace(",", "\t").encode("utf-16"),
    "german": CANONICAL_CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200").encode(),
    "thousands": CANONICAL_CSV.replace("1200.5", '"1,200.5"').encode(),
    "title and blank rows": ("Readings, by site\n\n" + CANONICAL_CSV.replace("\n007", "\n,,\n\n007")).encode(),
    "header case and spacing": CANONICAL_CSV.replace("site,month,temp", " Site , MONTH,Temp ").encode(),
    "spaces and trailing separators": CANONICAL_CSV.replace(",", ", ").replace("\n", ",\n").encode(),
    "month names": CANONICAL_CSV.replace(",1,", ",Jan,").replace(",2,", ",february,").encode(),
}


def read_tasks(path, **options):
    "Return the table at `path` as `TableTasks` with the columns of `CANONICAL_CSV`."
    return TableTasks(path, "site", "month", "temp", **options)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.filterwarnings("ignore:.*detected the encoding")
def test_variant_matches_canonical_file(name, tmp_path):
    path = tmp_path / "t.csv"
    path.write_bytes(VARIANTS[name])
    assert read_tasks(path).frame.to_numpy().tolist() == EXPECTED_ROWS


def test_workbook_cover_sheet_and_title_are_skipped(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About these data"])
    worksheet = workbook.create_sheet()
    for row in [["Readings"], [], ["site", "month", "temp"], *EXPECTED_ROWS[:3], [7, 1, "1200.5"], EXPECTED_ROWS[4]]:
        worksheet.append(row)
    workbook.save(tmp_path / "t.xlsx")
    assert read_tasks(tmp_path / "t.xlsx").frame.to_numpy().tolist() == EXPECTED_ROWS


@pytest.mark.parametrize("headers", ["1,2", "Jan,Feb", "m1,m2"])
def test_wide_table_matches_long_table(headers, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(f"Readings\nsite,{headers}\nNA,-1.5,2.25\n007,3,\n7,1200.5,n/a\nZürich,-,4\n", "utf-8")
    with pytest.warns(match=r"dropped 3 rows .*first: line 4"):
        assert read_tasks(path).frame.to_numpy().tolist() == EXPECTED_ROWS


@pytest.mark.parametrize("header", ["1 000", "1\u00a0000", "1'000"])
def test_wide_header_with_thousands_separator_is_read(header, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(f"site,250,500,{header}\na,1,2,3\n", "utf-8")
    assert read_tasks(path).frame.to_numpy().tolist() == [["a", 250, 1], ["a", 500, 2], ["a", 1000, 3]]


@pytest.mark.parametrize(
    "text, message",
    [
        (CANONICAL_CSV.replace("temp", "temps"), 'no column "temp"; did you mean "temps"'),
        (CANONICAL_CSV.replace("2.25", "2..5"), 'line 3: temp is "2..5", not a number'),
        (CANONICAL_CSV.replace("2.25", "inf"), "line 3: temp"),
        (CANONICAL_CSV.replace("2.25", "2,25"), "line 3: 4 cells under 3 headers"),
        (CANONICAL_CSV.replace("007", '"007'), "line 4: stray quotation mark"),
        (CANONICAL_CSV.replace("007", ""), "line 4: site"),
        (CANONICAL_CSV.replace("temp", "temp,Temp,temp"), '2 columns called "temp"'),
        ("site;month;temp\na;1;1.234\n", "line 2: .* decimals or thousands"),
        ("site,month,temp\na,01/02/2024,1\n", "line 2: .* day or month first"),
        ("site,month,temp\n", "no rows"),
        ("", "empty"),
        ("\0\1\2" * 50, "not text"),
    ],
)
def test_invalid_file_error_names_cause(text, message, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(text, "utf-8")
    with pytest.raises(ReptileError, match=message):
        read_tasks(path)


def test_file_above_row_limit_is_rejected(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("site,month,temp\n" + "a,1,2\n" * (ROW_LIMIT + 200))
    with pytest.raises(ReptileError, match="limit of 3,000,000 rows"):
        read_tasks(path)


def test_reading_a_table_does_not_import_tensorflow():
    code = "import sys; from reptile_nb import TableTasks, SineTasks, ImageTasks, cli; assert 'tensorflow' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


TASK_NAMES = st.text("=+-@'\",;\n{}<$aN07é .", min_size=1, max_size=6).filter(
    lambda name: name == name.strip() and not re.fullmatch(INVALID_NAME_PATTERN, name)
)
NUMBERS = st.floats(-1e9, 1e9).map(lambda value: float(f"{value:.12g}"))


@given(
    st.lists(st.tuples(TASK_NAMES, NUMBERS, NUMBERS), min_size=1, max_size=6), st.sampled_from(files.OUTPUT_SUFFIXES)
)
def test_write_read_round_trip(tmp_path_factory, rows, suffix):
    table = pd.DataFrame(rows, columns=["site", "month", "temp"])
    path = tmp_path_factory.mktemp("t") / f"t{suffix}"
    files.write(table, path)
    pd.testing.assert_frame_equal(read_tasks(path, keep_outliers=True).frame, table, rtol=1e-14)


def test_xlsx_stores_formulas_and_urls_as_text(tmp_path):
    frame = pd.DataFrame({"=A1": ["=1+1", "{=1+1}", "http://a.example"], "n": [1.5, np.nan, 2]})
    files.write(frame, tmp_path / "t.xlsx")
    worksheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    assert [(cell.data_type, cell.hyperlink) for cell in worksheet["A"]] == [("s", None)] * 4
    assert worksheet["B2"].value == 1.5
