"""Cells that do not mean what they appear to: sentinels, grouped integers and numeric dates."""

import pandas as pd
import pytest

from tinygrad_mlp.tables import TableError, read_table


@pytest.fixture
def read_cells(tmp_path):
    def read_cells(cells, name="x", **options):
        lines = [f"{cell};{'ab'[row % 2]}\n" for row, cell in enumerate(cells)]
        (path := tmp_path / "t.csv").write_text(f"{name};y\n" + "".join(lines))
        return read_table(path, **options)

    return read_cells


def get_values(table):
    return [None if pd.isna(value) else value for value in table.frame.iloc[:, 0]]


@pytest.mark.parametrize("code", ["-9999", "-999.0", "-99", "-99,9", "999", "9999.9"])
def test_sentinel_is_missing_and_noted(read_cells, code):
    table = read_cells([18, code, -3, 25, code])
    assert get_values(table) == [18, None, -3, 25, None]
    assert len(table.notes) == 1 and f"line 3 has {code!r}" in table.notes[0]


@pytest.mark.parametrize(
    "values",
    [[5, 999, 400, 999], [-99, -80, 40, -99], [0, 999, 0, 999], [1, 99, 2, 99], [1, 2, 999]],
)
def test_plausible_nines_are_numbers(read_cells, values):
    assert get_values(read_cells(values)) == values


def test_missing_option_replaces_detection(read_cells):
    assert get_values(read_cells([1, -200, 2, -9999], missing=[-200])) == [1, None, 2, -9999]
    assert get_values(read_cells([1, 2, -9999], missing=[])) == [1, 2, -9999]


def test_new_rows_use_training_sentinels_and_detect_distant_ones(read_cells):
    like = [*read_cells([1, -200, 2], missing=[-200]).columns.values()]
    assert get_values(read_cells([-200, -9999, 3], like=like)) == [None, None, 3]
    like[0].sentinels = None  # as in a version 1 model
    assert get_values(read_cells([-200, -9999, 3], like=like)) == [-200, -9999, 3]


@pytest.mark.parametrize(("last_cell", "last_value"), [("2.300", 2300), ("2.3", 2300), ("7", 7)])
def test_dots_among_integers_need_the_decimal_option(read_cells, last_cell, last_value):
    cells = ["980", "412", *["1.251"] * 5, last_cell]
    with pytest.raises(TableError, match=r"line 4 has '1\.251'.*--decimal"):
        read_cells(cells)
    assert get_values(read_cells(cells, decimal=",")) == [980, 412, *[1251] * 5, last_value]
    assert get_values(read_cells(cells, decimal=".")) == list(map(float, cells))


@pytest.mark.parametrize(
    "cells", [["1.251", "980", "1500"], ["1.251", "980", "0.125"], [*["1.251"] * 20, "2.5", "100"]]
)
def test_decimals_among_integers_are_not_ambiguous(read_cells, cells):
    assert get_values(read_cells(cells)) == list(map(float, cells))


@pytest.mark.parametrize(
    "cell", ["20240131T183000", "20240131T1830", "20240131T183000-0300", "45322,7708333"]
)
def test_numeric_timestamps(read_cells, cell):
    assert get_values(read_cells([cell] * 3, "date")) == [pd.Timestamp("2024-01-31 18:30")] * 3


@pytest.mark.parametrize(
    ("name", "cells"), [("order", [20240101, 20240102]), ("sales to date", [45322, 45323])]
)
def test_numbers_that_resemble_dates_stay_numbers(read_cells, name, cells):
    assert get_values(read_cells(cells, name)) == cells


def test_unnamed_fraction_column_raises_unless_header_is_given(tmp_path):
    (path := tmp_path / "t.csv").write_text("hour,delay,\n" + "1,4,5\n2,6,\n3,8,25\n" * 3)
    with pytest.raises(TableError, match=r"'4,5'.*decimal comma.*--header 1"):
        read_table(path)
    assert read_table(path, header=1).frame.shape == (9, 3)


def test_skipped_column_is_parsed_on_demand(read_cells):
    table = read_cells(["31/01/2024", "01/02/2024"], skip="x")
    assert table.parse_column("x").tolist() == [*map(pd.Timestamp, ["2024-01-31", "2024-02-01"])]
