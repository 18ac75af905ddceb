"""Infer each column's type, and parse its cells as numbers, dates or categories."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..estimators import dates
from ..estimators.dates import DATE_ORDERS
from ..estimators.labels import to_categories
from .limits import MAX_NUMBER, TableError, pluralize, quote_items
from .numbers import (
    ERROR_VALUE,
    Notation,
    classify_cell,
    classify_cells,
    find_sentinels,
    join_cells,
    parse_floats,
)

MAX_STORED_LABELS = 1_000  # per column
SERIAL_DATE = re.compile(r"[2-5]\d{4}([.,]\d+)?")  # a spreadsheet's day count, from 1954 to 2064
SERIAL_DATE_NAME = re.compile(r"(?i)(^|[\W_])(?<!to[\W_])date($|[\W_])|^data($|[ _]d[aeo][ _])")


@dataclass
class Column:
    """The type and format of one column. A model stores it to parse new rows identically.

    Attributes:
        kind: "number", "date", "text", "empty" or "skipped".
        style: the decimal mark ("." or ",") or date order ("dmy" or "mdy"); None if unknown.
        missing: the number of missing values.
        labels: the categories of a text column.
        span: the minimum and maximum nonzero magnitude.
        percent, target: whether the cells have a percent sign; whether the column is a target.
        sentinels: the numbers that mark a missing value. None in a version 1 model, which has none.
    """

    name: str
    kind: str
    style: str | None = None
    missing: int = 0
    labels: list[str] = field(default_factory=list)
    span: list[float] = field(default_factory=list)
    percent: bool = False
    target: bool = False
    sentinels: list[float] | None = None

    def __str__(self) -> str:
        style = {",": "decimal comma", **DATE_ORDERS}.get(self.style or "")
        missing = f"{self.missing:,} missing" if self.missing else None
        return ", ".join(filter(None, [self.kind, style, missing]))


@dataclass
class FormatHints:
    """The `decimal`, `dates` and `missing` options, and the formats detected in a file."""

    decimal: str | None = None
    dates: str | None = None
    separator: str | None = None
    detected_styles: set[str | None] = field(default_factory=set)
    has_dot_grouping: bool = False  # whether some column is written like 1.234,5
    missing: Sequence[float] | None = None

    def infer_decimal(self) -> str | None:
        if "," in self.detected_styles:
            return ","
        if self.separator == ";":  # spreadsheets use ";" in decimal-comma locales
            return None if "." in self.detected_styles else ","
        return "." if "." in self.detected_styles else None


class ColumnReader:
    """Parses a column in two passes, since other columns may resolve its ambiguous cells.

    The constructor detects the format. `reference` is the column of the training table, if any.
    """

    def __init__(
        self, name: str, cells: np.ndarray, lines: np.ndarray, reference: Column | None = None
    ) -> None:
        self.cells, self.lines, self.reference = cells, lines, reference
        self.notes: list[str] = []
        self.spellings: dict[float, str] = {}
        self.sentinel_rows = np.empty(0, int)
        self.writes_na = self.has_dot_grouping = False
        kind = reference.kind if reference else self._infer_kind_from_sample(name)
        self.column = Column(name, kind)
        if self.column.kind == "number":
            self._scan_numbers()
        elif self.column.kind == "date":
            self._scan_dates()

    def parse_values(self, hints: FormatHints) -> Any:
        """Return the column's values, using `hints` for ambiguous cells."""
        column = self.column
        if column.kind == "text":
            known_labels = self.reference.labels if self.reference else ()
            values, replacements = to_categories(self.cells, known_labels)
            if len(values.categories) <= MAX_STORED_LABELS:
                column.labels = values.categories.tolist()
                if replacements:
                    self._add_note(
                        f"read {quote_items(replacements, 3)} as "
                        f"{quote_items(replacements.values(), 3)}."
                    )
            column.missing = int(values.isna().sum())
            return values
        if column.kind in ("empty", "skipped"):
            return np.full(len(self.cells), np.nan)
        array = self._parse_numbers(hints) if column.kind == "number" else self._parse_dates(hints)
        missing_rows = np.flatnonzero(np.isnan(array))
        column.missing = len(missing_rows)
        self.writes_na = bool((self.cells[missing_rows] == "NA").any())
        if not len(missing_rows):
            return array
        notations = classify_cells(join_cells(self.cells[missing_rows]))
        invalid_rows = missing_rows[notations != Notation.MISSING]
        if len(invalid_rows := np.setdiff1d(invalid_rows, self.sentinel_rows)):
            if self.reference and len(invalid_rows) > 1 and len(missing_rows) == len(array):
                raise TableError(
                    f"Column {quote_items([column.name])} held {column.kind}s when the model was "
                    f"trained, but {self._describe_cell(invalid_rows[0])}. Check that it is the "
                    "same column."
                )
            self._add_note(
                f"{pluralize(len(invalid_rows), 'cell')} with no {column.kind} counted as missing; "
                f"{self._describe_cell(invalid_rows[0])}."
                + ("" if self.reference else " --categorical reads the column as categories.")
            )
        return array

    def _infer_kind_from_sample(self, name: str) -> str:
        nonempty_rows = np.flatnonzero(self.cells)
        sample = self.cells[nonempty_rows[:: max(1, len(nonempty_rows) // 499)]].tolist()
        sample = [cell for cell in sample if classify_cell(cell) != Notation.MISSING]
        sample = [cell for cell in sample if not ERROR_VALUE.fullmatch(cell)]
        number_count = sum(classify_cell(cell) != Notation.TEXT for cell in sample)
        if dates.is_date_column(name, sample):
            return "date"
        if sample and SERIAL_DATE_NAME.search(name) and all(map(SERIAL_DATE.fullmatch, sample)):
            return "date"
        # `_scan_numbers` checks a borderline column against all of its cells.
        return "number" if 3 * number_count >= len(sample) else "text"

    def _scan_numbers(self) -> None:
        self.text = join_cells(self.cells)
        self.notations = classify_cells(self.text)
        self.counts = counts = np.bincount(self.notations, minlength=len(Notation))
        self.comma_count = counts[Notation.COMMA] + counts[Notation.GROUPED_COMMA]
        self.point_count = counts[Notation.POINT] + counts[Notation.GROUPED_POINT]
        if not self.reference:
            self.column.kind = self._infer_numeric_kind()
        if self.column.kind == "number" and (self.comma_count or self.point_count):
            self.column.style = "," if self.comma_count > self.point_count else "."
            self.has_dot_grouping = bool(counts[Notation.GROUPED_COMMA])

    def _infer_numeric_kind(self) -> str:
        number_count = int(self.counts[Notation.INTEGER :].sum())
        texts = self.cells[self.notations == Notation.TEXT].tolist()
        if not (number_count or texts):
            return "text" if len(set(self.cells.tolist())) > 2 else "empty"
        texts = [text for text in texts if not ERROR_VALUE.fullmatch(text)]
        if number_count >= len(texts) and (len(texts) <= 2 or 20 * len(texts) <= number_count):
            return "number"
        # The text cells are missing-value markers, typos, or category codes (2, 4, "5+").
        has_many_values = len(set(self.cells[self.notations > Notation.MISSING].tolist())) > 12
        if has_many_values and (len(set(texts)) <= 3 or 5 * len(texts) <= number_count):
            return "number"
        self._add_note(
            f"read as text, since it mixes {pluralize(number_count, 'number')} with {len(texts):,} "
            f"other cells; {self._describe_cell(np.argmax(self.notations == Notation.TEXT))}."
        )
        return "text"

    def _parse_numbers(self, hints: FormatHints) -> np.ndarray:
        is_trained = bool(self.reference and self.reference.span)
        may_be_grouped = not is_trained and self._has_dots_among_integers()
        if len(rows := np.flatnonzero(self.notations >= Notation.AMBIGUOUS_DOT)):
            if may_be_grouped and not hints.decimal:
                raise self._make_decimal_error(rows[0])
            self.column.style = (
                hints.decimal or self._detect_decimal() or self._resolve_decimal(rows, hints)
            )
        values = parse_floats(self.text, self.notations, self.column.style or ".")
        if may_be_grouped and self.column.style == "," and self.point_count:
            rows = np.flatnonzero(self.notations == Notation.POINT)
            values[rows] = (1000 * values[rows]).round()
            self._add_note(
                f"{self._describe_cell(rows[0])}, read as {values[rows[0]]:g}, since the file lost "
                "trailing zeros. A 1.000 that became 1 cannot be restored."
            )
        self._mask_sentinels(values, hints.missing)
        self._record_spellings(values)
        if len(overflow_rows := np.flatnonzero(abs(values) > MAX_NUMBER)):
            raise TableError(
                f"Column {quote_items([self.column.name])}: "
                f"{self._describe_cell(overflow_rows[0])}, and the limit is {MAX_NUMBER:g}. Empty "
                "the cell if it stands for no value, or --drop the column."
            )
        if len(magnitudes := abs(values[abs(values) > 0])):
            self.column.span = [float(magnitudes.min()), float(magnitudes.max())]
            self.column.percent = "%" in self.text
            if self.reference and self.reference.span:
                return self._convert_units(values, self.reference, hints.separator is None)
        return values

    def _mask_sentinels(self, values: np.ndarray, missing: Sequence[float] | None) -> None:
        """Set to NaN the `values` that are in `missing` or, by default, are detected sentinels."""
        trained = self.reference if self.reference and self.reference.span else None
        if missing is None and not trained:
            missing = find_sentinels(values)
        elif missing is None and trained and trained.sentinels is not None:
            missing = [*trained.sentinels, *find_sentinels(values, trained.span[1])]
        self.column.sentinels = sorted(map(float, {*(missing or ())}))
        self.sentinel_rows = rows = np.flatnonzero(np.isin(values, self.column.sentinels))
        if len(rows):
            values[rows] = np.nan
            self._add_note(
                f"{pluralize(len(rows), 'cell')} with a missing-value code counted as missing; "
                f"{self._describe_cell(rows[0])}. --missing none reads such codes as numbers."
            )

    def _record_spellings(self, values: np.ndarray) -> None:
        """Record the first cell of each value, if there are few enough values to be classes."""
        if self.reference or len(pd.unique(values[: 2 * MAX_STORED_LABELS])) > MAX_STORED_LABELS:
            return
        if len(distinct := pd.Series(values).drop_duplicates().dropna()) <= MAX_STORED_LABELS:
            self.spellings = dict(zip(distinct.tolist(), self.cells[distinct.index].tolist()))

    def _convert_units(self, values: np.ndarray, trained: Column, is_workbook: bool) -> np.ndarray:
        """Convert between 0.125 (workbook) and 12.5% (CSV), and add a note for outliers."""
        new_max, old_max, has_percent = self.column.span[1], trained.span[1], self.column.percent
        if has_percent and not trained.percent and old_max < 5:
            values = values / 100
            self._add_note("read percentages as fractions, as the training table held them.")
        elif trained.percent and not has_percent and is_workbook and 100 * new_max < 5 * old_max:
            values = values * 100
            self._add_note("read fractions as percentages, as the training table held them.")
        if len(outlier_rows := np.flatnonzero(abs(values) > 10 * old_max)):
            self._add_note(
                f"{self._describe_cell(outlier_rows[0])}, far beyond the training "
                f"table's maximum of {old_max:g}. Check the unit."
            )
        return values

    def _detect_decimal(self) -> str | None:
        """Return the decimal mark if the column's unambiguous cells determine it."""
        if self.point_count and self.comma_count:
            return None
        if not self.counts[Notation.AMBIGUOUS_DOT]:
            return self.column.style
        if self.has_dot_grouping and "," in self.text:
            return ","
        return "." if self.point_count and not self.counts[Notation.AMBIGUOUS_COMMA] else None

    def _resolve_decimal(self, rows: np.ndarray, hints: FormatHints) -> str:
        """Return the inferred decimal mark for `rows` and add a note, or raise TableError."""
        if not (decimal := self._infer_decimal(rows, hints)):
            raise self._make_decimal_error(rows[0])
        is_default = decimal == "." and self.notations[rows[0]] == Notation.AMBIGUOUS_DOT
        if not is_default or hints.infer_decimal() == ",":
            value = parse_floats(self.cells[rows[0]], self.notations[rows[:1]], decimal)[0]
            other = "," if decimal == "." else "."
            self._add_note(
                f"{self._describe_cell(rows[0])}, read as {value:g}. "
                f"If that is wrong, pass --decimal '{other}'."
            )
        return decimal

    def _make_decimal_error(self, row: int) -> TableError:
        return TableError(
            f"Column {quote_items([self.column.name])} is ambiguous: {self._describe_cell(row)}, "
            "which may be a decimal or thousands. Pass --decimal ',' if the decimal mark is a "
            "comma, or --decimal '.' if it is a point."
        )

    def _infer_decimal(self, rows: np.ndarray, hints: FormatHints) -> str | None:
        range_mark = self._infer_decimal_from_range(rows)
        training_style = self.reference.style if self.reference else None
        dot_count = self.counts[Notation.AMBIGUOUS_DOT]
        if self.column.style or (dot_count and self.counts[Notation.AMBIGUOUS_COMMA]):  # conflict
            return range_mark or training_style
        if training_style and hints.detected_styles.isdisjoint(".,") and not range_mark:
            return training_style
        if not dot_count:
            return range_mark or hints.infer_decimal() or training_style
        if training_style == ",":
            return range_mark or ("." if "." in hints.detected_styles else ",")
        # Without decimal commas here or in training, a dot is a decimal point or ambiguous.
        file_uses_grouping = hints.has_dot_grouping and "." not in hints.detected_styles
        if ("R$" in self.text or file_uses_grouping) and not (range_mark or training_style):
            return None
        return None if range_mark == "," else "."

    def _has_dots_among_integers(self) -> bool:
        """Return whether the column's dots may group thousands, as in 980, 1.250 and 2.300.

        The evidence is that the integers reach the hundreds and stop below 1,000. A few cells may
        have lost trailing zeros (2.3), as happens when a program reads them as decimals.
        """
        dot_count, point_count = self.counts[[Notation.AMBIGUOUS_DOT, Notation.POINT]]
        if dot_count <= 4 * point_count or len(self.cells) <= 2 or "," in self.text:
            return False
        magnitudes = abs(parse_floats(self.text, self.notations, "."))
        integers = magnitudes[self.notations == Notation.INTEGER]
        if point_count:  # among true decimals, integers are rarer than cells that lost one zero
            is_fraction = magnitudes[self.notations == Notation.POINT] < 1
            if is_fraction.any() or np.count_nonzero(integers) <= point_count:
                return False
        return integers.max(initial=0) >= 100 and np.nanmax(magnitudes) < 1000

    def _infer_decimal_from_range(self, rows: np.ndarray) -> str | None:
        """Return the decimal mark that puts `rows` over 10 times closer to the training range."""
        if not (self.reference and self.reference.span):
            return None
        (low, high), text, log_distance = self.reference.span, join_cells(self.cells[rows]), {}
        for mark in ".,":
            magnitudes = abs(parse_floats(text, self.notations[rows], mark))
            log_distance[mark] = np.median(abs(np.log10(magnitudes / magnitudes.clip(low, high))))
        margin = log_distance[","] - log_distance["."]
        return "." if margin > 1 else "," if margin < -1 else None

    def _scan_dates(self) -> None:
        self.parsed_dates = dates.parse_dates(self.cells)
        unparsed_rows = np.flatnonzero(np.isnat(self.parsed_dates["dmy"]))
        if rows := [row for row in unparsed_rows if SERIAL_DATE.fullmatch(self.cells[row])]:
            days = np.strings.replace(self.cells[rows], ",", ".").astype(float)
            timestamps = pd.to_datetime(days, unit="D", origin="1899-12-30").round("s")
            for values in self.parsed_dates.values():
                values[rows] = timestamps
            self._add_note(
                f"{self._describe_cell(rows[0])}, read as a spreadsheet's serial number for "
                f"{timestamps[0]:%Y-%m-%d}."
            )
        self.order_evidence = dates.find_order_evidence(self.parsed_dates)
        if len(self.order_evidence) == 1:
            (self.column.style,) = self.order_evidence

    def _parse_dates(self, hints: FormatHints) -> np.ndarray:
        order = self.column.style or hints.dates
        if not len(ambiguous_rows := dates.find_ambiguous_rows(self.parsed_dates)):
            return self.parsed_dates["dmy"]
        advice = "Pass --dates dmy if the day comes first, or --dates mdy if the month does."
        name, example = quote_items([self.column.name]), self._describe_cell(ambiguous_rows[0])
        if not order and self.order_evidence:
            both = " and ".join(map(self._describe_cell, self.order_evidence.values()))
            raise TableError(f"Column {name} mixes two orders of date: {both}. {advice}")
        if not order:
            dotted_order = dates.get_conventional_order(self.cells[ambiguous_rows[0]])
            training_style = self.reference.style if self.reference else None
            detected_orders = [order for order in DATE_ORDERS if order in hints.detected_styles]
            locale_order = "dmy" if "," in hints.detected_styles and not detected_orders else None
            order = detected_orders[0] if len(detected_orders) == 1 else None
            order = order or training_style or dotted_order or locale_order
            if not order:
                raise TableError(f"Column {name} is ambiguous: {example}. {advice}")
            self._add_note(f"{example}, read {DATE_ORDERS[order]}. --dates sets the order.")
        self.column.style = order
        return self.parsed_dates[order]

    def _describe_cell(self, row: Any) -> str:
        return f"line {self.lines[row]} has {quote_items([self.cells[row]])}"

    def _add_note(self, text: str) -> None:
        self.notes.append(f"Column {quote_items([self.column.name])}: {text}")
