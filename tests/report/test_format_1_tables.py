"""Format-1 results give the numbers that the release that wrote them printed, which are in fixtures/."""

import io
import re
from pathlib import Path

import pandas as pd
import pytest

from tta_bench.api.table import table

FIXTURES = Path(__file__).parent / "fixtures"
RESULTS = Path(__file__).parents[1] / "fixtures" / "format-1" / "results"


def extract_numbers(text):
    return re.findall(r"[+-]?\d+\.\d\d\b|\b\d+/\d+\b", text.replace("$-$", "-"))


def test_csv_keeps_every_released_column_and_value():
    expected = pd.read_csv(FIXTURES / "format-1-table.csv")
    actual = pd.read_csv(io.StringIO(table(RESULTS, format="csv")))
    pd.testing.assert_frame_equal(actual.iloc[:, : expected.shape[1]], expected, rtol=1e-8)


@pytest.mark.parametrize("output_format", ["markdown", "latex"])
def test_tables_keep_every_number(output_format):
    expected = extract_numbers((FIXTURES / "format-1-table.md").read_text("utf-8"))
    assert expected and extract_numbers(table(RESULTS, format=output_format)) == expected
