"Reading needs memory only for the data that is used, and writing to a full disk leaves no partial file."

import subprocess
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from reptile_nb.tables import files

resource = pytest.importorskip("resource")
ROW_COUNT = 20_000

READER_SCRIPT = """
import resource, sys, warnings
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
from reptile_nb import ReptileError, TableTasks
from reptile_nb.tables.columns import ColumnSpec

def read_for_training(path):
    return TableTasks(path, "t", "x", "y").frame

def read_for_prediction(path):
    return ColumnSpec("t", ["x"], ["y"]).read_table(path).cells

warnings.simplefilter("ignore")
for path in sys.argv[1:]:
    for read_rows in (read_for_training, read_for_prediction):
        try:
            print(len(read_rows(path)), "rows")
        except ReptileError as error:
            print(error)
"""


def write_wide_csv(path, row_count, column_count, note_length=0):
    "Write a wide table with `row_count` tasks, `column_count` inputs and a text column of `note_length` characters."
    header = ",".join(["t", "note", *map(str, range(column_count))])
    rows = [f"s{index}," + "a" * note_length + ",1.5" * column_count for index in range(row_count)]
    path.write_text("\n".join([header, *rows]))


def write_long_csv(path, extra_headers):
    "Write `ROW_COUNT` rows of three cells, with the text `extra_headers` appended to the header line."
    path.write_text(f"t,x,y{extra_headers}\n" + "a,1,2\n" * ROW_COUNT)


def write_xlsx(path, stray_cell="E1", note="", sheet_count=1):
    "Write two rows, or `ROW_COUNT` that repeat `note`, and a space at `stray_cell` of each of `sheet_count` sheets."
    with xlsxwriter.Workbook(path) as workbook:
        worksheets = [workbook.add_worksheet() for _ in range(sheet_count)]
        worksheets[0].write_row(0, 0, ["t", "x", "y", "note"])
        row_count = ROW_COUNT if note else 2
        for row in range(1, row_count + 1):
            worksheets[0].write_row(row, 0, ["a", row, 2, note])
        for worksheet in worksheets:
            worksheet.write(stray_cell, " ")


def write_parquet(path, is_nested=False):
    "Write `ROW_COUNT` rows that share one long dictionary-encoded string, in a list if `is_nested`."
    notes = pa.DictionaryArray.from_arrays([0] * ROW_COUNT, ["a" * 500_000])
    if is_nested:
        notes = pa.ListArray.from_arrays(range(ROW_COUNT + 1), notes)
    table = pa.table({"t": ["a"] * ROW_COUNT, "x": [1] * ROW_COUNT, "y": [2] * ROW_COUNT, "note": notes})
    pq.write_table(table, path, store_schema=False, compression="zstd")


def write_ods(path, cell_attributes):
    "Write a table of two rows, followed by a million rows of 90 cells with the XML `cell_attributes`."
    cells = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>' * 3
    rows = "".join(f"<table:table-row>{cells.format(*row)}</table:table-row>" for row in ("txy", "a12", "a23"))
    rows += '<table:table-row table:number-rows-repeated="1000000">'
    rows += f'<table:table-cell table:number-columns-repeated="90" {cell_attributes}/></table:table-row>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="a">{rows}</table:table>')


class ExpansionCase(NamedTuple):
    "A function that writes a file, and substrings of what `READER_SCRIPT` should print for that file."

    write_file: Callable
    training_output: str
    prediction_output: str


EXPANSION_CASES = {
    "wide.csv": ExpansionCase(partial(write_wide_csv, row_count=400, column_count=1000), "400000 rows", "400000 rows"),
    "too many cells.csv": ExpansionCase(
        partial(write_wide_csv, row_count=2000, column_count=2000), "rows in long form", "rows in long form"
    ),
    "too many columns.csv": ExpansionCase(
        partial(write_wide_csv, row_count=6, column_count=100_000), "20,000 columns", "20,000 columns"
    ),
    "repeated values.ods": ExpansionCase(
        partial(write_ods, cell_attributes='office:value-type="float" office:value="1"'), "0 cells", "0 cells"
    ),
    "repeated blanks.ods": ExpansionCase(partial(write_ods, cell_attributes=""), "2 rows", "2 rows"),
    "wide with long text.csv": ExpansionCase(
        partial(write_wide_csv, row_count=40, column_count=1000, note_length=100_000),
        "40000 rows",
        "bytes in long form",
    ),
    "trailing commas.csv": ExpansionCase(
        partial(write_long_csv, extra_headers="," * 16_000), "20000 rows", "20000 rows"
    ),
    "empty headers.csv": ExpansionCase(
        partial(write_long_csv, extra_headers="," * 16_000 + "z"), "20000 rows", "20000 rows"
    ),
    "many headers.csv": ExpansionCase(partial(write_long_csv, extra_headers=",z" * 16_000), "20000 rows", "short rows"),
    "last row.xlsx": ExpansionCase(partial(write_xlsx, stray_cell="CL1048576"), "column CL and row 1048576", "cells"),
    "many sheets.xlsx": ExpansionCase(
        partial(write_xlsx, stray_cell="P1048576", sheet_count=8), "20,000,000 cells", "cells"
    ),
    "last column.xlsx": ExpansionCase(partial(write_xlsx, stray_cell="XFD300"), "2 rows", "2 rows"),
    "long text.xlsx": ExpansionCase(partial(write_xlsx, note="a" * 32_000), "decompressed bytes", "decompressed bytes"),
    "long text.parquet": ExpansionCase(write_parquet, "20000 rows", "decompressed bytes at column note"),
    "nested text.parquet": ExpansionCase(
        partial(write_parquet, is_nested=True), "20000 rows", "decompressed bytes at column note"
    ),
}


@pytest.mark.slow
def test_expanding_file_is_read_or_rejected_within_two_gigabytes(tmp_path):
    expected_outputs = []
    for name, case in EXPANSION_CASES.items():
        case.write_file(tmp_path / name)
        expected_outputs += [(name, case.training_output), (name, case.prediction_output)]
    command = [sys.executable, "-c", READER_SCRIPT, *EXPANSION_CASES]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    for (name, expected), line in zip(expected_outputs, result.stdout.splitlines(), strict=True):
        assert expected in line, name


WRITER_SCRIPT = """
import resource, sys
import numpy as np, pandas as pd
from reptile_nb import ReptileError
from reptile_nb.tables import files

resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
for path in sys.argv[1:]:
    try:
        files.write(pd.DataFrame({"y": np.random.default_rng(0).random(5000)}), path)
    except ReptileError as error:
        print(error)
"""


def test_full_disk_gives_one_error_and_no_partial_file(tmp_path):
    names = [f"out{suffix}" for suffix in files.OUTPUT_SUFFIXES]
    result = subprocess.run([sys.executable, "-c", WRITER_SCRIPT, *names], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines() == [f"cannot write {name}: File too large" for name in names]
    assert result.stderr == ""
    assert not list(tmp_path.iterdir())
