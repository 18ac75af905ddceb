"""`read_table`: parse a file into a DataFrame, and record how it was interpreted."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..estimators.dates import DATE_ORDERS
from ..estimators.labels import normalize_name
from .columns import Column, ColumnReader, FormatHints
from .grid import read_grid
from .layout import TableBody, find_body
from .limits import TableError, pluralize, quote_items, suggest_name
from .numbers import Notation, classify_cell

ColumnSelector = str | int | Iterable[str | int]


@dataclass
class Table:
    """A parsed table and its metadata.

    Attributes:
        frame: a float, datetime or categorical column per file column, indexed by line number.
        columns: the type and format of each column, by name.
        notes: messages about skipped lines, unparsed cells and inferred formats.
        names: all column names in the file, including those that were not read.
        writes_na: whether the file marks missing numbers with "NA".
        options: the arguments passed to `read_table`.
        empty_lines: the lines of the rows that hold no data, which `frame` omits.
        cells: the text of the skipped columns or, if read with `like`, of every column.
        spellings: for each numeric column with few values, how the file writes each value.
        hints: the formats that resolve ambiguous cells.
    """

    frame: pd.DataFrame = field(repr=False)
    columns: dict[str, Column]
    notes: list[str] = field(default_factory=list)
    path: Path | None = None
    names: list[str] = field(default_factory=list)
    writes_na: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    empty_lines: list[int] = field(default_factory=list, repr=False)
    cells: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    spellings: dict[str, dict[float, str]] = field(default_factory=dict, repr=False)
    hints: FormatHints = field(default_factory=FormatHints, repr=False)

    def parse_column(self, name: str) -> pd.Series:
        """Return the values of the column `name`, parsing it now if it was skipped."""
        if self.columns[name].kind != "skipped":
            return self.frame[name]
        reader = ColumnReader(name, self.cells[name], self.frame.index.to_numpy())
        return pd.Series(reader.parse_values(self.hints), self.frame.index, name=name)

    def find(self, names: ColumnSelector) -> list[str]:
        """Resolve `names`, which are column names or 1-based numbers, to exact column names."""
        return find_columns(names, list(self.columns))

    def check_output_path(self, output: str | os.PathLike[str]) -> None:
        """Raise TableError if `output` is the file that this table was read from."""
        if (
            self.path
            and self.path.exists()
            and Path(output).exists()
            and self.path.samefile(output)
        ):
            raise TableError(f"Writing {output} would overwrite the table. Choose another name.")


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    header: int | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    missing: Sequence[float] | None = None,
    categorical: ColumnSelector = (),
    skip: ColumnSelector = (),
    expect: Collection[str] = (),
    like: Sequence[Column] | None = None,
) -> Table:
    """Read a CSV, TSV, space-separated or Excel file. Omitted options are detected.

    Args:
        path: the file to read.
        sheet: the sheet's name; by default the largest that has the expected names.
        header: the 1-based line number of the column names, or 0 if there is no header.
        separator: one character, or "comma", "semicolon", "tab", "bar" or "space".
        encoding: the name of a Python codec.
        decimal: "." or ",", for ambiguous cells such as 1,234.
        dates: "dmy" or "mdy", for cells such as 01/02/2024.
        missing: the numbers that mark a missing value, in place of detected ones such as -9999.
        categorical: columns to read as categories, even if they hold numbers.
        skip: columns that are not parsed; their values are NaN.
        expect: likely column names, used to locate the header and the sheet.
        like: the columns of a reference table. Only these are read, in the same formats.

    Raises:
        TableError: the file is missing, empty, too large or ambiguous.
    """
    if decimal not in (None, ".", ","):
        raise TableError(f"--decimal takes '.' or ',', not {decimal!r}.")
    if dates not in (None, *DATE_ORDERS):
        raise TableError(f"--dates takes 'dmy' or 'mdy', not {dates!r}.")
    inputs = [column for column in like or () if column.kind != "skipped"]
    required_names = [*expect, *(column.name for column in inputs)]
    keys = {normalize_name(name) for name in required_names if not name.isdecimal()}

    def is_single_cell(line: str) -> bool:
        """Detect a one-column file, with or without a header, for a model with one input."""
        is_decimal = classify_cell(line) in (
            Notation.COMMA,
            Notation.AMBIGUOUS_COMMA,
            Notation.GROUPED_COMMA,
        )
        return len(inputs) == 1 and (
            inputs[0].style == "," if is_decimal else normalize_name(line) in keys
        )

    grid = read_grid(Path(path), separator, encoding, sheet, keys, is_single_cell)
    names = [*expect, *(column.name for column in like or ())]
    body = find_body(
        grid, header, names, [label for column in like or () for label in column.labels]
    )
    categorical, skip = find_columns(categorical, body.names), find_columns(skip, body.names)
    cells = dict(zip(body.names, body.columns))
    if like is None:
        overrides = {name: Column(name, "text") for name in categorical}
        overrides |= {name: Column(name, "skipped") for name in skip}
        readers = [
            ColumnReader(name, cells[name], body.lines, overrides.get(name)) for name in cells
        ]
        cells = {name: cells[name].copy() for name in skip}  # a view would keep the grid alive
    else:
        pairs = _match_columns(like, body)
        readers = [
            ColumnReader(column.name, cells[name], body.lines, column) for column, name in pairs
        ]
        training_names = {name: column.name for column, name in pairs}
        cells = {training_names.get(name, name): text for name, text in cells.items()}
    styles = {reader.column.style for reader in readers}
    has_dot_grouping = any(reader.has_dot_grouping for reader in readers)
    hints = FormatHints(decimal, dates, grid.separator, styles, has_dot_grouping, missing)
    values = {reader.column.name: reader.parse_values(hints) for reader in readers}
    options = {"sheet": sheet, "header": header, "separator": separator, "encoding": encoding}
    options |= {"decimal": decimal, "dates": dates}
    column_options = {"categorical": categorical, "skip": skip, "expect": list(expect)}
    return Table(
        pd.DataFrame(values, index=pd.Index(body.lines, name="line"), copy=False),
        {reader.column.name: reader.column for reader in readers},
        body.notes + [note for reader in readers for note in reader.notes],
        Path(path),
        body.names,
        any(reader.writes_na for reader in readers),
        {
            name: value
            for name, value in (options | column_options).items()
            if value not in (None, [])
        }
        | ({} if missing is None else {"missing": list(missing)}),
        body.empty_lines,
        cells,
        {reader.column.name: reader.spellings for reader in readers if reader.spellings},
        hints,
    )


def _match_columns(like: Sequence[Column], body: TableBody) -> list[tuple[Column, str]]:
    """Pair the columns of `like` with names in `body`: by name, or by position if headerless."""
    exact = {column.name for column in like}.intersection(body.names)
    others = [name for name in body.names if name not in exact]
    pairs = [
        (column, name)
        for column in like
        if (name := column.name if column.name in exact else match_name(column.name, others))
    ]
    had_header = any(column.name != f"column {index}" for index, column in enumerate(like, start=1))
    if body.header and (had_header or pairs):
        return pairs
    layouts = {
        "the training table's": list(like),
        "the training table's, without the target": [
            column for column in like if not column.target
        ],
        "the model's inputs": [column for column in like if column.kind != "skipped"],
    }
    for description, columns in layouts.items():
        if len(columns) == len(body.names):
            body.notes.append(f"Matched the columns by position to {description}.")
            return list(zip(columns, body.names))
    raise TableError(
        f"Without column names, the table's {pluralize(len(body.names), 'column')} cannot be "
        f"matched to the {len(like)} that the model was trained on: "
        f"{quote_items(column.name for column in like)}. Add a header, or give the same columns in "
        "the same order, with or without the target."
    )


def match_name(name: str, names: Sequence[str]) -> str | None:
    """Return `name` if it is in `names`, else its only match after normalization, else None."""
    if name in names:
        return name
    key = normalize_name(name)
    matches = [other for other in names if normalize_name(other) == key]
    return matches[0] if len(matches) == 1 else None


def find_columns(selector: ColumnSelector, names: Sequence[str]) -> list[str]:
    resolved = []
    for item in [selector] if isinstance(selector, str | int) else selector:
        name = match_name(item, names) if isinstance(item, str) else None
        if name is None and str(item).isdecimal() and 1 <= int(item) <= len(names):
            name = names[int(item) - 1]
        if name is None and len(names) == 1:
            raise TableError(
                f"There is no column {quote_items([item])}: the table has only one, "
                f"{quote_items(names)}. Set --separator or, if each row is all in one cell, use "
                "Excel's Text to Columns."
            )
        if name is None:
            raise TableError(
                f"There is no column {quote_items([item])}.{suggest_name(str(item), names)} "
                f"The columns, numbered from 1 to {len(names)}, are {quote_items(names)}."
            )
        resolved.append(name)
    return list(dict.fromkeys(resolved))
