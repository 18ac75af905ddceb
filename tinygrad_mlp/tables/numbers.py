"""Classify and parse localized numbers: 1234.5, 1.234,5, 1,234.5, R$ 12,50, 7%."""

import functools
import itertools
import re
from enum import IntEnum

import numpy as np

from ..estimators.labels import NUMERIC_MISSING_MARKERS

UNIT = r"R\$|US\$|[$€£¥%]"
SPACE = r"[ '\xa0\u202f]"
SIGN = r"[-+(\N{MINUS SIGN}]"
NUMBER = re.compile(
    rf"(?:{SIGN} ?(?:(?:{UNIT}){SPACE}*)?|(?:{UNIT}){SPACE}*{SIGN}?)?"
    rf"(?P<digits>\d{{1,3}}(?:{SPACE}\d{{3}})+(?:[.,]\d+)?|[\d.,]*\d[.,]?)"
    rf"(?:[eE][-+]?\d+)?(?:{SPACE}*(?:{UNIT}))?\)?"
)
ACCOUNTING_ZERO = re.compile(rf"(?:{UNIT}){SPACE}*-(?![^\0])")  # Excel shows 0 as R$ -
# Spreadsheet error values and infinities. They never make a numeric column text.
ERROR_VALUE = re.compile(r"[-+]?inf(inity)?|#[\w/]+[!?]|#+", re.IGNORECASE)
DECORATION = re.compile(rf"{UNIT}|{SPACE}|\)")
NORMALIZE_DIGITS = str.maketrans("23456789", "11111111")  # maps many cells to few cache keys
DELETE_NUMERIC_CHARACTERS = str.maketrans("", "", "0123456789.,-+eE\0")
SENTINEL = re.compile(r"-99+(\.9+)?|999+(\.9+)?")
FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


class Notation(IntEnum):
    """How a cell writes its number, which may determine its decimal mark."""

    TEXT = 0
    MISSING = 1
    INTEGER = 2  # 12
    POINT = 3  # 1.5
    COMMA = 4  # 1,5
    GROUPED_POINT = 5  # 1,234.5 and 1,234,567
    GROUPED_COMMA = 6  # 1.234,5 and 1.234.567
    AMBIGUOUS_DOT = 7  # 1.234: the dot is a decimal mark or a thousands separator
    AMBIGUOUS_COMMA = 8  # 1,234


DIGIT_PATTERNS = [
    (Notation.INTEGER, r"\d+"),
    (Notation.AMBIGUOUS_DOT, r"(?!0)\d{1,3}\.\d{3}"),
    (Notation.AMBIGUOUS_COMMA, r"(?!0)\d{1,3},\d{3}"),
    (Notation.POINT, r"\d*\.\d*"),
    (Notation.COMMA, r"\d*,\d*"),
    (Notation.GROUPED_POINT, r"\d{1,3}(,\d{3})+(\.\d*)?"),
    (Notation.GROUPED_COMMA, r"\d{1,3}(\.\d{3})+(,\d*)?"),
]


def classify_cell(cell: str) -> Notation:
    """Return the notation of `cell`.

    >>> [classify_cell(cell).name for cell in ["R$ 1.234,50", "0,125", "1,125", "NA", "1.2.3"]]
    ['GROUPED_COMMA', 'COMMA', 'AMBIGUOUS_COMMA', 'MISSING', 'TEXT']
    """
    return _classify_pattern(cell.translate(NORMALIZE_DIGITS))


@functools.lru_cache(maxsize=4096)
def _classify_pattern(cell: str) -> Notation:
    cell = ACCOUNTING_ZERO.sub("0", cell.translate(FULL_WIDTH))
    if cell.casefold() in NUMERIC_MISSING_MARKERS:
        return Notation.MISSING
    match = NUMBER.fullmatch(cell) if len(cell) < 60 else None
    if not match or ("(" in cell) != (")" in cell):
        return Notation.TEXT
    digits = DECORATION.sub("", match["digits"])
    notation = next(
        (notation for notation, pattern in DIGIT_PATTERNS if re.fullmatch(pattern, digits)),
        Notation.TEXT,
    )
    if "e" in cell.lower():  # scientific notation has no thousands separator
        return {
            Notation.AMBIGUOUS_DOT: Notation.POINT,
            Notation.AMBIGUOUS_COMMA: Notation.COMMA,
        }.get(notation, notation)
    return notation


def join_cells(cells: np.ndarray) -> str:
    """Join `cells` with NUL, since one replacement on a string is faster than one per cell."""
    return "\0".join(cells.tolist())


def classify_cells(column: str) -> np.ndarray:
    """Return the `Notation` of each cell of `column`, a result of `join_cells`."""
    patterns = column.translate(NORMALIZE_DIGITS).split("\0")
    notation_by_pattern = {pattern: _classify_pattern(pattern) for pattern in set(patterns)}
    return np.fromiter(
        map(notation_by_pattern.__getitem__, patterns), dtype=np.int8, count=len(patterns)
    )


def parse_floats(column: str, notations: np.ndarray, decimal: str) -> np.ndarray:
    """Parse each cell by its notation, or by `decimal` if ambiguous. Non-numbers are NaN."""
    with_comma = np.isin(notations, [Notation.COMMA, Notation.GROUPED_COMMA])
    if decimal == ",":
        with_comma |= (notations >= Notation.AMBIGUOUS_DOT) | (notations == Notation.INTEGER)
    if column.translate(DELETE_NUMERIC_CHARACTERS):
        column = DECORATION.sub("", ACCOUNTING_ZERO.sub("0", column.translate(FULL_WIDTH)))
        column = column.replace("(", "-").replace("\N{MINUS SIGN}", "-")
    values = np.full(len(notations), np.nan)
    for rows, group_mark, decimal_mark in [
        (with_comma, ".", ","),
        (~with_comma & (notations > Notation.MISSING), ",", "."),
    ]:
        if rows.any():
            cells = column.replace(group_mark, "").replace(decimal_mark, ".").split("\0")
            values[rows] = np.fromiter(map(float, itertools.compress(cells, rows.tolist())), float)
    values[np.isinf(values)] = np.nan
    return values


def find_sentinels(values: np.ndarray, known_magnitude: float | None = None) -> list[float]:
    """Return the extremes of `values` that are missing-value codes, such as -9999 or 999.9.

    A code is all nines and lies far from the other values or, if `known_magnitude` is passed, over
    10 times beyond it. A positive code needs more evidence, since 999 is also a common price.

    >>> find_sentinels(np.array([18.5, -9999, 21, 20])), find_sentinels(np.array([5, 999, 400, 70]))
    ([-9999.0], [])
    """

    def is_code(value: float) -> bool:
        return SENTINEL.fullmatch(f"{value:.15g}") is not None

    extremes = {float(np.fmin.reduce(values)), float(np.fmax.reduce(values))}
    codes = sorted(filter(is_code, extremes))
    if known_magnitude is not None or not codes:
        return [code for code in codes if abs(code) > 10 * (known_magnitude or 0)]
    others = values[~np.isin(values, codes) & ~np.isnan(values)]
    if not len(others) or (low := others.min()) == (high := others.max()):
        return []

    def is_isolated(code: float) -> bool:
        if code < 0:
            return code < low and (low >= 0 or low - code > high - low)
        return code > 4 * max(high, high - low) and int((values == code).sum()) > 1

    return list(filter(is_isolated, codes))
