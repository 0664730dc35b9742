"The benchmark utilities."

import sys

import pandas as pd
from measuring import ResultTable, measure_process


def test_peak_memory_excludes_parent_process():
    _, gigabytes, output = measure_process(sys.executable, "-c", "print(len(b'x' * 200_000_000))")
    assert output == "200000000" and 0.19 < gigabytes < 0.4


def test_result_table_rounds_values_and_marks_small_run():
    text = repr(ResultTable("Example", pd.DataFrame({"rate": [1234.6, 0.12345, None]})))
    assert text.split()[-5:] == ["0", "1,235", "1", "0.123", "2"]
    assert "small size" in text
