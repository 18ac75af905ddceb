"""Parse localized dates: 2024-01-31, 20240131T1830, 1/31/24 6:30 PM, 31 Jan 2024, fev/24."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

ENGLISH = "january february march april may june july august september october november december"
PORTUGUESE = (
    "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro dezembro"
)
MONTHS = {
    name: number
    for names in (ENGLISH, PORTUGUESE)
    for number, month in enumerate(names.split(), start=1)
    for name in (month, month[:3])
}
_MONTH_NAME = rf"(?:{'|'.join(MONTHS)})\.?"
_SEPARATOR = r"(?:[-/.]|,? (?:de )?)"
DATE = re.compile(
    rf"(?P<first>\d{{4}}|\d\d?|{_MONTH_NAME})(?:{_SEPARATOR}(?P<middle>\d\d?|{_MONTH_NAME}))?"
    rf"{_SEPARATOR}(?P<last>\d{{4}}|\d\d?)"
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<meridiem>[ap]m)? ?(?:Z|UTC|[-+]\d\d:?(?:\d\d)?)?)?",
    re.IGNORECASE,
)
_BASIC_DAY = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
BASIC_DAY = re.compile(_BASIC_DAY, re.ASCII)
ISO = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?"
    rf"|{_BASIC_DAY}(?:[T ]\d\d(?::?\d\d(?::?\d\d(?:\.\d{{1,6}})?)?)?)?",
    re.ASCII,
)
BASIC_TIME_ZONE = re.compile(r"(?<=\d)(?:Z|[-+]\d\d:?(?:\d\d)?)$")
DATE_NAME = re.compile(r"(?i:(?:^|[\W_])(?:date|data|day|dia|dt)(?:$|[\W_]))|[a-z]Date|date$")
DATE_ORDERS = {"dmy": "day first", "mdy": "month first"}
NOT_A_DATE = (0, 0, 0, 0.0, False)


def _parse_fields(cell: str) -> tuple[int, int, int, float, bool]:
    """Return (year, month, day, seconds, is_swappable), assuming that the day comes first."""
    if not (match := DATE.fullmatch(cell)):
        return NOT_A_DATE
    first, middle, last, hour, minute, second, meridiem = match.groups()
    if middle is None:  # a month (2024-01, 01/2024, jan/24), but not 10-19 or 2024.1
        if first.isdigit() and (4 not in (len(first), len(last)) or "." in cell or " " in cell):
            return NOT_A_DATE
        year, month, day = (
            (first, last, "1") if first.isdigit() and len(first) == 4 else (last, first, "1")
        )
    elif not first.isdigit():
        month, day, year = first, middle, last
    else:
        year, month, day = (first, middle, last) if len(first) == 4 else (last, middle, first)
    if len(year) == 1 or not day.isdigit():
        return NOT_A_DATE
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    hours = int(hour or 0) if not meridiem else int(hour) % 12 + 12 * (meridiem.lower() == "pm")
    return (
        century + int(year),
        int(month) if month.isdigit() else MONTHS.get(month.lower().rstrip("."), 0),
        int(day),
        hours * 3600 + int(minute or 0) * 60 + float(second or 0),
        middle is not None and month.isdigit() and len(first) < 4,
    )


def _remove_basic_time_zone(cell: str) -> str:
    return BASIC_TIME_ZONE.sub("", cell) if cell[8:9] == "T" else cell


def is_date_column(name: str, sample: Sequence[str]) -> bool:
    """Return whether the column `name` holds dates, given a `sample` of its non-missing cells."""
    if sample and all(map(BASIC_DAY.fullmatch, sample)):  # 20240131 may be a serial number
        return DATE_NAME.search(name) is not None or len({cell[4:] for cell in sample}) > 31
    return 2 * sum(map(is_date, sample)) > len(sample)


def is_date(cell: str) -> bool:
    if cell[8:9] in ("T", " ") and ISO.fullmatch(_remove_basic_time_zone(cell)):
        return True
    year, month, day, _, is_swappable = _parse_fields(cell)
    return (
        year > 0
        and 0 < (min(month, day) if is_swappable else month) <= 12
        and max(month, day) <= 31
    )


def parse_dates(cells: np.ndarray) -> dict[str, np.ndarray]:
    """Parse `cells` day first ("dmy") and month first ("mdy"). Invalid dates are NaT.

    Time zone suffixes are ignored.
    """
    codes, distinct = pd.factorize(cells.astype(object))
    distinct = np.array([*map(_remove_basic_time_zone, distinct)], dtype=object)
    is_iso = np.fromiter(map(bool, map(ISO.fullmatch, distinct)), dtype=bool)
    iso_values = pd.to_datetime(distinct[is_iso], format="ISO8601", errors="coerce")
    year, month, day, seconds, is_swappable = (
        np.array([*map(_parse_fields, distinct[~is_iso])]).reshape(-1, 5).T
    )
    swapped = np.where(is_swappable, day, month), np.where(is_swappable, month, day)
    times = pd.to_timedelta(seconds, unit="s").round("us")
    result = {}
    for order, (months, days) in {"dmy": (month, day), "mdy": swapped}.items():
        values = np.empty(len(distinct), dtype="datetime64[us]")
        values[is_iso] = iso_values
        if not is_iso.all():
            parts = pd.DataFrame({"year": year, "month": months, "day": days})
            values[~is_iso] = pd.to_datetime(parts, errors="coerce") + times
        result[order] = values[codes]
    return result


def find_order_evidence(parsed: dict[str, np.ndarray]) -> dict[str, int]:
    """Map each order to the first row of `parsed` that is valid in that order only, if any."""
    valid = {order: ~np.isnat(values) for order, values in parsed.items()}
    exclusive = {order: mask & (valid["dmy"] != valid["mdy"]) for order, mask in valid.items()}
    return {order: int(mask.argmax()) for order, mask in exclusive.items() if mask.any()}


def find_ambiguous_rows(parsed: dict[str, np.ndarray]) -> np.ndarray:
    """Return the rows of `parsed`, a result of `parse_dates`, whose date depends on the order."""
    return np.flatnonzero(parsed["dmy"].view(np.int64) != parsed["mdy"].view(np.int64))


def get_conventional_order(cell: str) -> str | None:
    """Return "dmy" for a dotted date such as 01.02.2024, which no locale writes month first."""
    return "dmy" if cell.count(".") >= 2 else None
