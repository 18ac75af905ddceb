"""Decode a text file or workbook into a grid of text cells with their line numbers."""

import csv
import datetime
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import chardet
import clevercsv
import numpy as np
import python_calamine

from ..estimators.labels import normalize_name
from .limits import (
    MAX_BYTES,
    TableError,
    check_file_size,
    check_table_size,
    quote_items,
    suggest_name,
)

TEXT_DTYPE = np.dtypes.StringDType()  # 16 bytes a cell, where a Python string takes over 50
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
SEPARATORS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar", " ": "space"}
ZIP_MAGIC, XLS_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
NOT_A_TABLE = re.compile(r"%PDF|<[!?]|<html|<table|\[?\s*{\s*\"")
BLOCK_ROWS = 512
SAMPLE_LINES, SAMPLE_CHARACTERS = 50, 30_000  # limits of the separator detection sample
# Remove characters from the sample that clevercsv would misread as quotes or separators.
SAMPLE_SUBSTITUTIONS = [
    (r"(?m)R?\$ *|^ +| +$| +(?=.*;)|(?<= ) +", ""),  # currency and stray spaces
    (r'[^\w\s,;|".:/-]', "0"),  # symbols
    (r"(?m)([;\t]-?[\d.]+),(?=\d+(?:[;\t]|$))", r"\1"),  # decimal commas
    (r"(?m)^(-?[\d.]+),(?=\d+[;\t])", r"\1"),
]
MULTI_LETTER_CELL = re.compile(rb'<c r="([A-Z]{2,3})\d+"[^>/]*>')
LAST_CELL = re.compile(rb'(?s).*<c r="[A-Z]+(\d+)"[^>/]*>')

Row = tuple[int, list[str]]


@dataclass
class Grid:
    """The non-empty rows of a file, with cells stripped and rows padded to equal length."""

    cells: np.ndarray
    lines: np.ndarray  # each row's line in the file, from 1
    lengths: np.ndarray  # each row's number of cells before padding
    separator: str | None = None  # None for a workbook
    notes: list[str] = field(default_factory=list)
    empty_rows: dict[int, int] = field(default_factory=dict)  # line: number of empty cells


def read_grid(
    path: Path,
    separator: str | None,
    encoding: str | None,
    sheet: str | None,
    expected_names: set[str],
    is_single_cell: Callable[[str], bool],
) -> Grid:
    """Read `path` into a grid.

    `expected_names` are normalized column names, used to select a sheet. `is_single_cell` tests
    whether the first line is one cell, even if it contains separators.
    """
    try:
        check_file_size(path.stat().st_size)
        data = path.read_bytes()
    except FileNotFoundError:
        sibling_names = [other.name for other in itertools.islice(path.parent.glob("*"), 2000)]
        raise TableError(
            f"There is no file {path}.{suggest_name(path.name, sibling_names)}"
        ) from None
    except OSError as error:
        raise TableError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith((ZIP_MAGIC, XLS_MAGIC)):
        return _read_workbook(data, sheet, expected_names)
    encoding = encoding or _detect_encoding(data)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding)
        lines = (line.replace("\0", "").replace("\ufeff", "") for line in text)
        head = list(itertools.islice(lines, 500))
        if NOT_A_TABLE.match(start := "".join(head).lstrip()):
            raise TableError("The file does not hold a table of rows. Save it as CSV or xlsx.")
        if separator in (None, ";", "semicolon") and _has_comma_padding(head):
            head, lines = [*map(_strip_commas, head)], (_strip_commas(line) for line in lines)
        if not separator and is_single_cell(start.partition("\n")[0].strip()):
            separator = "\t"  # one column, whose cells may hold spaces and commas
        separator = _parse_separator(separator) if separator else _detect_separator(head)
        grid = _build_grid(_split_rows(itertools.chain(head, lines), separator), data.count(b"\n"))
    except (LookupError, UnicodeError) as error:
        raise TableError(
            f"Cannot read the file as {encoding}: {error}. Check --encoding."
        ) from None
    grid.separator = separator
    return _remove_alignment_tabs(grid) if separator == "\t" else grid


def _detect_encoding(data: bytes) -> str:
    detection = chardet.detect(
        data, include_encodings=ENCODINGS, max_bytes=MAX_BYTES, no_match_encoding=None
    )
    if not detection["encoding"]:
        raise TableError(
            "The file is not a workbook, nor text in UTF-8, UTF-16 or Windows-1252. "
            "Save it as CSV or xlsx, or name its encoding with --encoding."
        )
    return detection["encoding"]


def _has_comma_padding(head: list[str]) -> bool:
    """Detect a semicolon file that a spreadsheet split at its decimal commas and saved again."""
    lines = [line for line in head if _strip_commas(line).strip()]
    return (
        bool(lines)
        and lines[0].rstrip().endswith(",")
        and lines[0].count(";") > _strip_commas(lines[0]).count(",")
        and all(";" in line for line in lines)
    )


def _strip_commas(line: str) -> str:
    return line.rstrip().rstrip(",") + "\n"


def _parse_separator(option: str) -> str:
    by_name = {name: mark for mark, name in SEPARATORS.items()} | {r"\t": "\t"}
    if len(mark := by_name.get(option, option)) != 1 or mark in '"\r\n':
        raise TableError(f"--separator takes one character, or {quote_items(SEPARATORS.values())}.")
    return mark


def _detect_separator(head: list[str]) -> str:
    lines = [line for line in head if line.strip() and line[0] not in "#@%"]
    count = min(SAMPLE_LINES, 2 + SAMPLE_CHARACTERS // max(map(len, lines), default=1))
    sample = "".join(lines[:count])
    for pattern, replacement in SAMPLE_SUBSTITUTIONS:
        sample = re.sub(pattern, replacement, sample)
    dialect = clevercsv.Detector().detect(sample, list(SEPARATORS), method="consistency")
    if dialect is None:
        raise TableError("Cannot tell what separates the columns. Name it with --separator.")
    return dialect.delimiter or "\t"  # a single column


def _split_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Yield (line number, cells) for each CSV record."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    record: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    line_number = 1
    try:
        for row in csv.reader(record_lines(), delimiter=separator, skipinitialspace=True):
            if len(record) > 1:  # a multiline cell or an unclosed quote: parse strictly
                next(csv.reader(record, delimiter=separator, skipinitialspace=True, strict=True))
            yield line_number, row
            line_number += len(record)
            record.clear()
    except csv.Error:
        raise TableError(
            f"Line {line_number} opens a quote that is not closed, or has a cell of over "
            f"{csv.field_size_limit():,} characters. Correct that line."
        ) from None


def _build_grid(rows: Iterator[Row], expected_row_count: int = 0) -> Grid:
    """Pack `rows` into an array in blocks, which bounds the number of live Python strings.

    With `expected_row_count`, an oversized table is rejected at the first block.
    """
    blocks: list[np.ndarray] = []
    lines: list[int] = []
    lengths: list[int] = []
    width = 1
    empty_rows: dict[int, int] = {}

    def filter_nonempty() -> Iterator[Row]:
        for row in rows:
            if "".join(row[1]).strip():
                yield row
            else:
                empty_rows[row[0]] = len(row[1])

    for block in itertools.batched(filter_nonempty(), BLOCK_ROWS, strict=False):
        lines += [line for line, _ in block]
        lengths += [len(row) for _, row in block]
        width = max(width, *lengths[-len(block) :])
        check_table_size(max(expected_row_count, len(lines)), width)
        padded = [row + [""] * (width - len(row)) if len(row) < width else row for _, row in block]
        blocks.append(np.strings.strip(np.array(padded, dtype=TEXT_DTYPE)))
    cells = np.zeros((len(lines), width), dtype=TEXT_DTYPE, order="F")
    while blocks:
        start, array = BLOCK_ROWS * (len(blocks) - 1), blocks.pop()
        cells[start : start + len(array), : array.shape[1]] = array
    return Grid(
        cells, np.array(lines, dtype=int), np.array(lengths, dtype=int), empty_rows=empty_rows
    )


def _remove_alignment_tabs(grid: Grid) -> Grid:
    """Drop empty cells if rows differ in length but have equally many non-empty cells."""
    nonempty = grid.cells != ""
    if len(np.unique(grid.lengths)) > 1 and len(counts := np.unique(nonempty.sum(axis=1))) == 1:
        grid.cells = grid.cells[nonempty].reshape(len(nonempty), -1)
        grid.lengths[:] = counts
    return grid


def _read_workbook(data: bytes, sheet_name: str | None, expected_names: set[str]) -> Grid:
    try:
        if data.startswith(ZIP_MAGIC):
            _check_archive(data)
        workbook = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        visible = python_calamine.SheetVisibleEnum.Visible
        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == visible]
        if sheet_name is not None:
            if sheet_name not in workbook.sheet_names:
                raise TableError(
                    f"No sheet is named {sheet_name!r}. There are {quote_items(names)}."
                )
            names = [sheet_name]
        is_excel = b"opendocument" not in data[:100]  # ODS files fail with load_merged_cells
        loaded = (workbook.get_sheet_by_name(name, load_merged_cells=is_excel) for name in names)
        sheets = [sheet for sheet in loaded if sheet.height]
    except (python_calamine.CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise TableError(
            f"The file is a damaged or protected workbook, or another kind of archive ({error}). "
            "Open it, and save the table as xlsx or CSV."
        ) from None
    if not sheets:
        return _build_grid(iter([]))

    def rank_sheet(sheet: Any) -> tuple[bool, int]:
        top = {normalize_name(str(cell)) for row in sheet.to_python(nrows=20) for cell in row}
        return expected_names <= top, sheet.height * sheet.width

    sheet = max(sheets, key=rank_sheet)
    rows, (top, left) = sheet.to_python(), sheet.start or (0, 0)
    merged = sheet.merged_cell_ranges if is_excel else None
    for (first, index), (last, _) in merged or ():  # copy a merged cell to each of its rows
        if first >= top and 0 <= index - left < sheet.width:
            for row in rows[first - top + 1 : last - top + 1]:
                row[index - left] = rows[first - top][index - left]
    grid = _build_grid(enumerate((list(map(_format_cell, row)) for row in rows), start=top + 1))
    if others := [other.name for other in sheets if other is not sheet]:
        grid.notes.append(
            f"Read the sheet {quote_items([sheet.name])}. --sheet chooses another: "
            f"{quote_items(others)}."
        )
    return grid


def _check_archive(data: bytes) -> None:
    """Check the size limits first: sheets load densely, so a small file can exhaust memory."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_file_size(sum(part.file_size for part in archive.infolist()))
        for name in archive.namelist():
            if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                sheet = archive.read(name)
                if (column_letters := set(MULTI_LETTER_CELL.findall(sheet))) and (
                    last := LAST_CELL.match(sheet)
                ):
                    letters = max(column_letters, key=lambda letters: (len(letters), letters))
                    width = sum((code - 64) * 26**index for index, code in enumerate(letters[::-1]))
                    check_table_size(int(last[1]), width)


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        # Append a zero so that 1.234 is not parsed as having a thousands separator.
        return text + "0" if text[-4:-3] == "." and "e" not in text else text
    return value.isoformat() if isinstance(value, datetime.date) else str(value)
