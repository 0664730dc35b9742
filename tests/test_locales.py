"Property tests: a random table in a random locale and layout is parsed exactly, or rejected as ambiguous."

import csv
import io
import re
import warnings
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import openpyxl
import pandas as pd
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st

from reptile_nb import ReptileError, TableTasks

TASK_NAMES = [
    "1.1",
    "1.10",
    "2,5",
    "1,234",
    "007",
    "7",
    "NA",
    "Köln",
    "№1",
    "May",
    "New York",
    "01/02/2024",
    'a"b',
    "a;b",
]
UNAMBIGUOUS_DATE_FORMATS = ["%Y-%m-%d", "%d %b %Y", "%b %d, %Y", "%Y/%m/%d"]
DATE_FORMATS = [*UNAMBIGUOUS_DATE_FORMATS, "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%y-%m-%d", "%d/%m/%y"]
INPUT_STRATEGIES = {
    "numbers": st.integers(-4000, 40_000).map(lambda eighths: eighths / 8),
    "days": st.integers(0, 999),
    "months": st.integers(1, 12),
    "dates": st.dates(date(1950, 1, 1), date(2050, 1, 1)),
}
ALIGNED_COLUMN_WIDTH = 17  # wider than any generated cell


class NumberMarks(NamedTuple):
    "The decimal mark and the thousands separator of a locale."

    decimal: str
    thousands: str


NUMBER_MARKS = [
    NumberMarks(".", ""),
    NumberMarks(",", ""),
    NumberMarks(".", ","),
    NumberMarks(",", "."),
    NumberMarks(",", "\u00a0"),
    NumberMarks(".", "'"),
]


@dataclass
class TableFormat:
    "The locale and the layout in which a table is written."

    separator: str  # " " aligns the columns, and "xlsx" gives a workbook of text cells
    marks: NumberMarks
    precision: int  # decimal digits of the target
    date_format: str
    encoding: str
    line_terminator: str
    missing_value: str
    is_wide: bool
    has_title: bool

    def format_number(self, value, precision):
        "Return `value` with `precision` decimal digits and the marks of this locale."
        return f"{value:,.{precision}f}".translate({ord("."): self.marks.decimal, ord(","): self.marks.thousands})

    def format_input(self, input_kind, value):
        "Return the cell for the input `value`. `input_kind` is a key of `INPUT_STRATEGIES`."
        if input_kind == "numbers":
            return self.format_number(value, 4)
        if input_kind == "dates":
            return value.strftime(self.date_format)
        return f"Day {value}" if input_kind == "days" else date(2024, value, 1).strftime("%B")

    def format_target(self, value):
        "Return the cell for the target `value`, which is None if missing."
        return self.missing_value if value is None else self.format_number(value, self.precision)


def generate_formats(is_unambiguous):
    "Return a strategy for `TableFormat`. If `is_unambiguous`, it omits the formats that the reader may reject."
    return st.builds(
        TableFormat,
        separator=st.sampled_from([",", ";", "\t", "|", "xlsx", *([] if is_unambiguous else [" "])]),
        marks=st.sampled_from(NUMBER_MARKS),
        precision=st.sampled_from([1, 2, 4] if is_unambiguous else [0, 1, 2, 3, 3]),
        date_format=st.sampled_from(UNAMBIGUOUS_DATE_FORMATS if is_unambiguous else DATE_FORMATS),
        encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        line_terminator=st.sampled_from(["\n", "\r\n", "\r"]),
        missing_value=st.sampled_from(["", "", "NA", "***"]),
        is_wide=st.booleans(),
        has_title=st.booleans(),
    )


@st.composite
def generate_tables(draw, is_unambiguous):
    "Draw a `TableFormat`, the cells of a table in that format, and the rows that parsing them should give."
    table_format = draw(generate_formats(is_unambiguous))
    input_kind = draw(st.sampled_from(sorted(INPUT_STRATEGIES)))
    encodable_names = [name for name in TASK_NAMES if table_format.encoding != "cp1252" or name != "№1"]
    names = draw(st.lists(st.sampled_from(encodable_names), min_size=1, max_size=3, unique=True))
    inputs = draw(st.lists(INPUT_STRATEGIES[input_kind], min_size=2, max_size=3, unique=True))
    scale = 10**table_format.precision
    target_strategy = st.integers(-10_000 * scale, 10_000 * scale).map(lambda numerator: numerator / scale)
    targets = {(name, x): draw(st.none() | target_strategy) for name in names for x in inputs}
    targets[names[0], inputs[0]] = draw(target_strategy)  # at least one is not missing

    input_cells = {x: table_format.format_input(input_kind, x) for x in inputs}
    target_cells = {key: table_format.format_target(y) for key, y in targets.items()}
    if table_format.is_wide:
        cells = [["t", *input_cells.values()]]
        cells += [[name, *(target_cells[name, x] for x in inputs)] for name in names]
    else:
        cells = [["t", "x", "y", "run"]]
        cells += [[name, input_cells[x], target_cells[name, x], "3"] for name, x in targets]
    expected_rows = [
        [name, pd.Timestamp(x) if input_kind == "dates" else x, y] for (name, x), y in targets.items() if y is not None
    ]
    return table_format, cells, expected_rows


def format_aligned_cell(cell):
    "Return `cell` right-aligned, and quoted if it contains a space."
    if " " in cell:
        cell = '"' + cell.replace('"', '""') + '"'
    return cell.rjust(ALIGNED_COLUMN_WIDTH)


def write_table(table_format, cells, directory):
    "Write `cells` in `table_format` to a file in `directory`, and return its path."
    title_rows = [["Readings, May 2024"], []] if table_format.has_title else []
    if table_format.separator == "xlsx":
        workbook = openpyxl.Workbook()
        for row in title_rows + cells:
            workbook.active.append(row)
        workbook.save(directory / "t.xlsx")
        return directory / "t.xlsx"
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=table_format.separator, lineterminator=table_format.line_terminator)
    writer.writerows(title_rows)
    if table_format.separator == " ":
        buffer.writelines("".join(map(format_aligned_cell, row)) + table_format.line_terminator for row in cells)
    else:
        writer.writerows(cells)
    (directory / "t.csv").write_bytes(buffer.getvalue().encode(table_format.encoding))
    return directory / "t.csv"


def read_rows(path, **options):
    "Return the rows that `TableTasks` parses from `path` with `options`, as lists."
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return TableTasks(path, "t", "x", "y", keep_outliers=True, **options).frame.to_numpy().tolist()


@settings(max_examples=100)
@given(generate_tables(is_unambiguous=True))
def test_unambiguous_table_is_parsed_exactly(tmp_path_factory, table):
    table_format, cells, expected_rows = table
    path = write_table(table_format, cells, tmp_path_factory.mktemp("t"))
    assert read_rows(path) == expected_rows


def list_ambiguities(table_format, cells, expected_rows):
    "Return a phrase of the error message for each ambiguity that the table has. Nothing else justifies an error."
    dates = [x for _, x, _ in expected_rows if isinstance(x, pd.Timestamp)]
    has_numeric_day_and_month = table_format.date_format.startswith(("%d/%m", "%m/%d", "%d.%m"))
    ambiguities = {
        "a cell is missing": table_format.separator == " " and any("" in row for row in cells),
        "no four-digit year": dates and "%y" in table_format.date_format,
        "set dayfirst": dates and has_numeric_day_and_month and all(x.day <= 12 for x in dates),
        "set decimal": any(re.fullmatch(r"-?\d{1,3}[.,]\d{3}", cell) for row in cells for cell in row[1:]),
    }
    return [phrase for phrase, applies in ambiguities.items() if applies]


@settings(max_examples=150)
@given(generate_tables(is_unambiguous=False))
def test_any_table_is_parsed_exactly_or_rejected_with_line_number(tmp_path_factory, table):
    table_format, cells, expected_rows = table
    # Outside a semicolon-separated file, integers such as 1.000 are the same text as numbers with three decimals.
    assume(table_format.separator == ";" or table_format.marks != NumberMarks(",", ".") or table_format.precision > 0)
    path = write_table(table_format, cells, tmp_path_factory.mktemp("t"))
    try:
        actual_rows = read_rows(path)
    except ReptileError as error:
        event("rejected")
        message = str(error)
        assert ", line " in message or ", row " in message
        assert any(phrase in message for phrase in list_ambiguities(table_format, cells, expected_rows))
        if "set decimal" not in message and "set dayfirst" not in message:
            return  # no option resolves the other ambiguities
        dayfirst = table_format.date_format.startswith("%d")
        actual_rows = read_rows(path, decimal=table_format.marks.decimal, dayfirst=dayfirst)
    assert actual_rows == expected_rows
