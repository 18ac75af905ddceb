"""Locate the header and the data rows in a grid, skipping titles, totals and footnotes."""

import itertools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ..estimators.dates import is_date
from ..estimators.labels import normalize_name, normalize_text
from .grid import Grid
from .limits import TableError, pluralize, quote_items
from .numbers import Notation, classify_cell

TOTAL = re.compile(
    r"((sub|grand )?tota(l|ls|is)( geral)?|soma|sum|m[ée]dia(na)?|mean|median|average"
    r"|desvio[- ]padr[ãa]o|std|standard deviation|m[íi]nimo|m[áa]ximo|min|max):?",
    re.IGNORECASE,
)
FOOTNOTE = re.compile(r"(fonte|source|notas?|notes?|obs)\b.*:|[*#`]|\(\d+ rows\)", re.IGNORECASE)
SCAN_ROW_COUNT = 60  # rows examined at the top and at the bottom of the file


@dataclass
class TableBody:
    names: list[str]
    columns: list[np.ndarray]
    lines: np.ndarray
    header: int  # line number of the header, or 0 if there is none
    notes: list[str]
    empty_lines: list[int]  # rows of the body that hold no data: empty, or a repeated header


def find_body(
    grid: Grid, header: int | None, expected: Collection[str], labels: Collection[str]
) -> TableBody:
    """Extract the column names and data rows from `grid`.

    `header` is the header's line number, 0 for none, or None to detect it. `expected` are likely
    column names, and `labels` are known categories.
    """
    cells, lines = grid.cells, grid.lines
    if not len(cells):
        raise TableError("The table is empty: the file has no rows.")
    classifier = _RowClassifier(grid, {normalize_name(name) for name in expected}, set(labels))
    if header is None:
        header_row, start = classifier.find_header_and_start()
    elif header == 0:
        header_row, start = None, classifier.find_first_data_row()
    elif header in lines:
        header_row = int(np.searchsorted(lines, header))
        start = header_row + 1
    else:
        raise TableError(f"--header {header}: that line is empty, or past the end of the file.")
    stop = len(cells)
    for row in range(len(cells) - 1, max(start, len(cells) - SCAN_ROW_COUNT), -1):
        if classifier.is_footer(row):
            stop = row
        elif not classifier.is_comment(row):  # a footnote may span several lines
            break
    row_mask = np.zeros(len(cells), dtype=bool)
    row_mask[start:stop] = True
    if header_row is not None:  # concatenated files repeat their header
        first = int(np.argmax(cells[header_row] != ""))
        for row in np.flatnonzero(cells[:, first] == cells[header_row, first]).tolist():
            row_mask[row] &= not (cells[row] == cells[header_row]).all()
    if not row_mask.any():
        raise TableError("The table is empty: it has a header, and no rows of data.")

    notes = list(grid.notes)
    if skipped := [row for row in np.flatnonzero(~row_mask) if row != header_row]:
        texts = [" ".join(filter(None, cells[row])) for row in skipped]
        notes.append(
            f"Skipped {pluralize(len(skipped), 'line')} of titles, totals or notes, "
            f"from line {lines[skipped[0]]}: {quote_items(texts, 3)}."
        )
    if header_row is None and header is None:
        notes.append("Found no header, so the columns are numbered. --header LINE names one.")
    rows = slice(start, stop) if row_mask[start:stop].all() else row_mask
    columns = [cells[rows, index] for index in range(cells.shape[1])]
    headers = (
        [""] * len(columns)
        if header_row is None
        else [normalize_text(cell) for cell in cells[header_row]]
    )
    width = (
        int(np.median(grid.lengths[rows])) if header_row is None else int(grid.lengths[header_row])
    )
    if headers[0] == "#" and not columns[-1].any() and grid.separator == " ":  # np.savetxt header
        headers, width = [*headers[1:], ""], width - 1
    used_columns = [
        index for index, header_name in enumerate(headers) if header_name or columns[index].any()
    ]
    if (
        header_row is not None
        and used_columns[-1] == width
        and _has_row_names(columns, width, grid.separator)
    ):
        headers, width = ["", *headers[:-1]], width + 1
        notes.append("The header is one name short, so the first column holds the rows' names.")
    elif header_row:
        headers = _fill_group_names(headers, cells[header_row - 1].tolist())
    if header_row is None and header is None and grid.separator == ",":
        _check_commas(columns, lines[rows])
    if header_row is not None and header is None and grid.separator == ",":
        _check_unnamed_fractions(headers[:width], columns, lines[rows], int(lines[header_row]))
    notes += _check_lengths(grid, row_mask, width, used_columns[-1] + 1)
    column_slice = slice(used_columns[0], used_columns[-1] + 1)
    header = 0 if header_row is None else int(lines[header_row])
    names = _make_unique_names(headers[column_slice])
    empty_lines = (
        _find_empty_lines(grid, start, stop) + lines[start:stop][~row_mask[start:stop]].tolist()
    )
    return TableBody(names, columns[column_slice], lines[rows], header, notes, sorted(empty_lines))


def _find_empty_lines(grid: Grid, start: int, stop: int) -> list[int]:
    """Return the lines of the empty records among the data rows, which span `start` to `stop`.

    A blank line is a record only between the rows of a one-column table.
    """
    is_single_column = grid.cells.shape[1] == 1
    first = grid.lines[start - 1] if start else 0
    last = grid.lines[stop - 1] if is_single_column or stop < len(grid.lines) else np.inf
    return [
        line
        for line, cell_count in grid.empty_rows.items()
        if first < line < last and (cell_count > 1 or is_single_column)
    ]


def _is_value(cell: str) -> bool:
    return classify_cell(cell) > Notation.MISSING or is_date(cell)


class _RowClassifier:
    """Classifies rows as title, header, units, data or footer, from a sample of the grid."""

    def __init__(self, grid: Grid, expected: set[str], labels: set[str]) -> None:
        self.grid, self.expected, self.labels = grid, expected, labels
        self.rows: list[list[str]] = grid.cells[:SCAN_ROW_COUNT].tolist()
        self.name_counts = [
            len(expected.intersection(normalize_name(cell) for cell in row if not _is_value(cell)))
            for row in self.rows
        ]
        keys = [normalize_name(cell) for cell in self.rows[0] if cell]
        if expected.issuperset(keys) and len(set(keys)) == len(keys) > 1:  # names may be numbers
            self.name_counts[0] = len(keys)
        # A row with several expected names is the header, and the rows above it are titles.
        self.title_count = int(np.argmax(self.name_counts)) if max(self.name_counts) > 1 else 0
        sampled_rows = grid.cells[self.title_count :: max(1, len(grid.cells) // SCAN_ROW_COUNT)]
        self.median_width = float(np.median((sampled_rows != "").sum(axis=1)))
        self.is_numeric = []
        for column in (sampled_rows[1:] if len(sampled_rows) > 1 else sampled_rows).T.tolist():
            values = [_is_value(cell) for cell in column if classify_cell(cell) != Notation.MISSING]
            second_half = values[len(values) // 2 :]  # a short file may be mostly title
            self.is_numeric.append(2 * sum(second_half) > len(second_half))

    def is_repeated(self, row: int, index: int) -> bool:
        """Return whether a cell is a known category, or recurs outside copies of its row."""
        if self.grid.cells[row, index] in self.labels:
            return True
        cells = self.grid.cells[:20_000]
        matches = np.flatnonzero(cells[:, index] == self.grid.cells[row, index])
        return len(matches) > 20 or bool((cells[matches] != self.grid.cells[row]).any())

    def is_data(self, row: int) -> bool:
        nonempty = [(index, cell) for index, cell in enumerate(self.rows[row]) if cell]
        if not any(self.is_numeric) and not self.is_sparse(row):
            # Column names rarely recur, but neither do rare values, so require only 25%.
            repeat_flags = [
                self.is_repeated(row, index)
                for index, cell in nonempty[:200]
                if self.has_repeated_values(index) or cell in self.labels
            ]
            return 4 * sum(repeat_flags) >= max(len(repeat_flags), 1)
        votes = 0
        for index, cell in nonempty[:200]:
            if self.is_numeric[index]:
                votes += (
                    1 if _is_value(cell) else 0 if classify_cell(cell) == Notation.MISSING else -1
                )
            elif self.is_repeated(row, index):
                votes += 1
        if self.is_sparse(row):  # a title, unless every cell matches its column
            return votes >= len(nonempty) and self.grid.lengths[row] >= self.median_width
        has_text = any(
            self.is_numeric[index] and classify_cell(cell) == Notation.TEXT
            for index, cell in nonempty
        )
        return votes > 0 or (
            votes == 0 and row > 0 and (self.follows_dense_row(row) or not has_text)
        )

    def is_sparse(self, row: int) -> bool:
        return 2 * sum(map(bool, self.rows[row])) <= self.median_width

    def follows_dense_row(self, row: int) -> bool:
        return not self.is_sparse(row - 1) and self.grid.lines[row - 1] == self.grid.lines[row] - 1

    def has_repeated_values(self, index: int) -> bool:
        """Return whether at most half of a column's cells are distinct."""
        column = self.grid.cells[:2000, index].tolist()
        return 2 * len(set(column)) <= len(column)

    def is_comment(self, row: int) -> bool:
        """Return whether `row` has only a first cell, with text that is unique in its column."""
        first, *rest = self.grid.cells[row].tolist()
        return not any(rest) and not _is_value(first) and not self.is_repeated(row, 0)

    def is_unit_row(self, row: int) -> bool:
        """Return whether `row`, directly below the header, holds units instead of data."""
        cells = [
            (index, cell)
            for index, cell in enumerate(self.rows[row])
            if classify_cell(cell) != Notation.MISSING
        ]
        if any(_is_value(cell) or self.is_repeated(row, index) for index, cell in cells):
            return False
        return "-" in self.rows[row] or any(self.is_numeric[index] for index, _ in cells)

    def find_first_data_row(self) -> int:
        return next(
            (row for row in range(self.title_count, len(self.rows)) if self.is_data(row)), 0
        )

    def find_header_and_start(self) -> tuple[int | None, int]:
        if max(self.name_counts) > 1:
            return self.title_count, self.skip_unit_rows(self.title_count)
        start, name_counts = self.find_first_data_row(), self.name_counts
        if not self.is_data(start):  # no data row detected: all text, or only a header
            header_row = max(range(len(self.rows)), key=lambda row: sum(map(bool, self.rows[row])))
            return header_row, header_row + 1
        first = int(np.argmax(name_counts))  # a title like "Sales, 2024" resembles data
        name_indices = [
            index
            for index, cell in enumerate(self.rows[first])
            if normalize_name(cell) in self.expected
        ]
        is_name = name_counts[first] and not any(
            self.is_repeated(first, index) for index in name_indices
        )
        if is_name and (first == start or (first > start and self.is_numeric[name_indices[0]])):
            return first, first + 1
        candidates = [row for row in range(start) if name_counts[row] or not self.is_sparse(row)]
        candidates = [
            row for row in candidates if not self.rows[row][0].startswith(("sep=", "@", "```"))
        ]
        if not any(len(set(self.rows[row]) - {""}) >= self.median_width - 1 for row in candidates):
            trained_without_header = normalize_name("column 2") in self.expected
            if self.is_increasing_sequence(start) and not (
                trained_without_header or self.is_increasing_sequence(start + 1)
            ):
                return start, start + 1
            if not candidates:
                return None, start

        def rank_header(row: int) -> tuple[int, int, bool, int]:
            names = {cell for cell in self.rows[row] if cell and not _is_value(cell)}
            is_adjacent = self.grid.lines[start] - self.grid.lines[row] == start - row
            return len(names) + name_counts[row], name_counts[row], is_adjacent, -row

        header_row = max(candidates, key=rank_header)
        return header_row, self.skip_unit_rows(header_row)

    def skip_unit_rows(self, header_row: int) -> int:
        """Return the index of the first row below `header_row` that is not a unit row."""
        below = range(header_row + 1, min(header_row + 3, len(self.rows) - 1))
        return header_row + 1 + len(list(itertools.takewhile(self.is_unit_row, below)))

    def is_increasing_sequence(self, row: int) -> bool:
        """Return whether `row` has evenly spaced integer names, such as 2019, 2020, 2021."""
        cells = self.rows[row] if row < len(self.rows) else []
        numbers = [cell for cell in cells if classify_cell(cell) > Notation.MISSING]
        if len(numbers) < 3 or not all(cell.isdecimal() for cell in numbers):
            return False
        steps = set(np.diff([float(cell) for cell in numbers]))
        if len(steps) > 1 or min(steps) <= 0:
            return False
        # A data row can increase by chance, but then its values recur in their columns.
        return not all(self.is_repeated(row, index) for index, cell in enumerate(cells) if cell)

    def is_footer(self, row: int) -> bool:
        nonempty = [
            (index, cell) for index, cell in enumerate(self.grid.cells[row].tolist()) if cell
        ]
        index, first = nonempty[0]
        if any(
            TOTAL.fullmatch(cell) and not self.is_repeated(row, index)
            for index, cell in nonempty[:2]
        ):
            return any(self.is_numeric)
        if _is_value(first) or classify_cell(first) == Notation.MISSING or self.median_width < 2:
            return False
        is_single_cell = len(nonempty) == 1
        if FOOTNOTE.match(first) and (
            is_single_cell or self.is_numeric[index] or self.grid.lengths[row] < self.median_width
        ):
            return True
        follows_blank_line = self.grid.lines[row] > self.grid.lines[row - 1] + 1
        return is_single_cell and (
            self.is_numeric[index] or (follows_blank_line and not self.is_repeated(row, index))
        )


def _has_row_names(columns: list[np.ndarray], width: int, separator: str | None) -> bool:
    """Detect R's format: each row starts with a name, and the header has no cell for it."""
    labels = columns[0].tolist()
    if not (columns[width] != "").all() or len(set(labels)) < len(labels):
        return False
    if separator != ",":
        return True
    # The extra cell could also come from a decimal comma with no quotes around it.
    return all(map(str.isdecimal, labels)) and labels == sorted(labels, key=int)


def _fill_group_names(headers: list[str], groups: list[str]) -> list[str]:
    """Fill empty `headers` from the row above, which holds vertically merged names."""
    if sum(map(bool, groups)) < 2:
        return headers
    return [header_name or normalize_text(group) for header_name, group in zip(headers, groups)]


def _check_commas(columns: list[np.ndarray], lines: np.ndarray) -> None:
    """Raise TableError if the commas may be decimal marks, as in the headerless row 0,5 1,5."""
    split_cells = [column[0] for column in columns if re.fullmatch(r"\d+ (.* )?-?\d+", column[0])]
    if split_cells and len(split_cells) >= len(columns) - 2:
        raise TableError(
            f"Split at commas, line {lines[0]} has the cell {quote_items(split_cells[:1])}. If its "
            "commas are decimal marks, pass --separator space. If not, pass --header 0."
        )


def _check_unnamed_fractions(
    headers: list[str], columns: list[np.ndarray], lines: np.ndarray, header_line: int
) -> None:
    """Raise TableError if an unnamed last column may be the fractions of unquoted decimals."""
    index = max((index for index, name in enumerate(headers) if name), default=len(headers)) + 1
    if index >= len(headers) or not len(rows := np.flatnonzero(columns[index])):
        return
    whole, fraction = columns[index - 1][rows], columns[index][rows]
    if (
        np.strings.isdecimal(fraction).all()
        and np.strings.isdecimal(np.strings.lstrip(whole, "-")).all()
    ):
        raise TableError(
            f"The column after {quote_items([headers[index - 1]])} has no name, and line "
            f"{lines[rows[0]]} has {quote_items([f'{whole[0]},{fraction[0]}'])} across the two. "
            "A decimal comma may have split a number: save the table with semicolons, or quotes "
            f"around such numbers. If the columns are distinct, pass --header {header_line}."
        )


def _check_lengths(grid: Grid, row_mask: np.ndarray, width: int, used_width: int) -> list[str]:
    """Raise TableError for rows that do not match the columns. Return a note on short rows."""
    too_long = row_mask & (grid.cells[:, width:] != "").any(axis=1)
    too_short = row_mask & (grid.lengths < min(width, used_width))
    invalid = too_long | too_short if grid.separator == " " else too_long
    if invalid.any():
        row = int(np.argmax(invalid))
        raise TableError(
            f"Line {grid.lines[row]} has {pluralize(grid.lengths[row], 'cell')}, but the table has "
            f"{pluralize(width, 'column')}. Put quotes around any cell that holds the separator "
            f"{grid.separator!r}{', such as a decimal comma' * (grid.separator == ',')}, or set "
            "--separator or --header."
        )
    if not too_short.any():
        return []
    return [
        f"{pluralize(int(too_short.sum()), 'row')} ended early, first on line "
        f"{grid.lines[np.argmax(too_short)]}. The last cells count as missing."
    ]


def _make_unique_names(headers: list[str]) -> list[str]:
    names: dict[str, None] = {}
    duplicate_counts: Counter[str] = Counter()
    for number, header_name in enumerate(headers, start=1):
        name = header_name = header_name or f"column {number}"
        while name in names:
            duplicate_counts[header_name] += 1
            name = f"{header_name} ({duplicate_counts[header_name] + 1})"
        names[name] = None
    return list(names)
