"""Type inference and numeric encoding for one column of a table.

A column's plan is a dict of built-in types, with at least "name", "kind", "action" and "features".
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from . import dates
from .labels import (
    MISSING_MARKERS,
    NUMERIC_MISSING_MARKERS,
    normalize_label,
    normalize_text,
    to_categories,
)

Plan = dict[str, Any]
MIN_IDENTIFIER_VALUE_COUNT = 20  # needed to classify a column as an identifier or free text
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|index|key|uuid|c[oó]digo|cpf)($|[\W_]))|[a-z]I[dD]$|^Unnamed: 0$"
)
_TIME_NAME = re.compile(
    r"(^|[\W_])(year|month|week|day|hour|time|age|ano|m[eê]s|dia|tempo|t)s?($|[\W_])", re.I
)
_YEAR_NAME = re.compile(r"(^|[\W_])(year|yr|ano)($|[\W_])", re.I)
MAX_MERGED_LABELS = 10_000  # a column with more distinct labels is not searched for variants
CYCLE_DAYS = {"year": 365.2425, "week": 7.0, "day": 1.0}  # in days


def infer_plan(
    name: str,
    column: pd.Series,
    order: Sequence[Any] | None,
    is_category: bool,
    max_categories: int,
) -> Plan:
    """Return the encoding plan for `column`, inferred from the training rows only."""
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    if order is None and is_categorical and column.cat.ordered:
        order = column.cat.categories
    if pd.isna(column.values).all():
        return make_drop_plan(name, "empty", "it has no values")
    if order is not None:
        return _make_ordinal_plan(name, column, [_format_label(category) for category in order])
    if not (is_category or is_categorical):
        if _contains_dates(name, column):
            return _make_numeric_plan(name, "date", column, order=_infer_date_order(name, column))
        if _contains_numbers(name, column):
            return _make_numeric_plan(name, "number", column)
    return _make_nominal_plan(name, column, max_categories)


def make_drop_plan(name: str, kind: str, reason: str) -> Plan:
    return {"name": name, "kind": kind, "action": f"dropped: {reason}", "features": []}


def has_identifier_name(name: str) -> bool:
    return _ID_NAME.search(name) is not None


def detect_uninformative(plan: Plan, column: pd.Series) -> Plan | None:
    """Return a plan that drops `column` if it is an identifier or free text, otherwise None."""
    name = plan["name"]
    if plan["kind"] == "category":
        if plan["distinct"] > max(MIN_IDENTIFIER_VALUE_COUNT, column.count() / 2):
            if sum(" " in label for label in plan["categories"]) * 2 > len(plan["categories"]):
                return make_drop_plan(name, "text", "it is free text, different in most rows")
            return make_drop_plan(name, "identifier", "it is an identifier, different in most rows")
    elif plan["kind"] == "number":
        values = _parse_numbers(name, column)
        values = values[~np.isnan(values)]
        if (values[:100] % 1).any() or (values % 1).any():
            return None
        is_named = has_identifier_name(name)
        # Unique integers that fill their range are a row index rather than a measurement.
        fills_range = 0.99 <= (np.ptp(values) + 1) / len(values) <= 2
        may_be_row_index = (
            len(values) >= MIN_IDENTIFIER_VALUE_COUNT and fills_range and values.min() >= 0
        )
        if is_named or (may_be_row_index and not _TIME_NAME.search(name)):
            unique_fraction = len(pd.unique(values)) / len(values)
            if unique_fraction == 1 or (is_named and unique_fraction > 0.9):
                return make_drop_plan(
                    name, "identifier", "it is an identifier, a new number in each row"
                )
    return None


def encode_column(plan: Plan, column: pd.Series) -> list[np.ndarray]:
    """Return an unscaled array for each of the features in `plan`."""
    if plan["kind"] == "category":
        codes = _encode_categories(column, plan["categories"])
        if plan.get("is_indexed"):
            return [codes]
        if len(plan["features"]) == 1:  # binary: an unknown value is encoded as 0.5
            return [np.where(codes < 0, 0.5, codes)]
        return [codes == code for code in range(len(plan["categories"]))]
    values = _extract_values(plan, column)
    missing = np.isnan(values)
    values = np.where(missing, plan["fill"], values)
    clipped = values.clip(*plan["limits"]) if "limits" in plan else values
    features = [clipped] if plan["varies"] else []
    for cycle in plan.get("cycles", ()):
        angle = values % CYCLE_DAYS[cycle] * (2 * np.pi / CYCLE_DAYS[cycle])
        features += [np.sin(angle), np.cos(angle)]
    return features + [missing] * plan["marks_missing"]


# Numbers, ranks and dates


def _contains_dates(name: str, column: pd.Series) -> bool:
    kind = types.infer_dtype(column)
    if kind not in ("string", "integer"):
        return kind in ("datetime64", "datetime", "date", "period")
    present = column.dropna()
    sample = map(_format_label, present.iloc[:: max(1, len(present) // 499)].tolist())
    return dates.is_date_column(name, [cell for cell in sample if not _is_missing_marker(cell)])


def _is_missing_marker(cell: str) -> bool:
    return cell.casefold() in NUMERIC_MISSING_MARKERS


def _format_cells(column: pd.Series) -> np.ndarray:
    indices, labels = _factorize_labels(column)
    return np.array(labels, object)[indices]


def _infer_date_order(name: str, column: pd.Series) -> str | None:
    """Return "dmy" or "mdy" for a column of text dates, or None if no cell depends on the order."""
    if types.infer_dtype(column) != "string":
        return None
    parsed = dates.parse_dates(cells := _format_cells(column))
    if not len(rows := dates.find_ambiguous_rows(parsed)):
        return None
    # If both orders occur, `_parse_days` raises for the first cell of the other order.
    order = next(iter(dates.find_order_evidence(parsed)), None)
    return order or dates.get_conventional_order(cells[rows[0]])


def _contains_numbers(name: str, column: pd.Series) -> bool:
    if types.is_numeric_dtype(column) or types.is_timedelta64_dtype(column):
        return True
    labels = pd.Series([label for label in _factorize_labels(column)[1] if label], dtype=object)
    is_number = pd.to_numeric(labels, errors="coerce").notna()
    if is_number.sum() > 10 and 0.9 <= is_number.mean() < 1:
        raise ValueError(
            f"Column {name!r} holds numbers, but also {labels[~is_number].iloc[0]!r}. Correct or "
            "empty such cells, or list the column in `categorical`."
        )
    return len(labels) > 0 and is_number.all() and not labels.str.match(r"0\d").any()


def _parse_numbers(name: str, column: pd.Series) -> np.ndarray:
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    elif not types.is_numeric_dtype(column.dtype):
        column = _check_parsed(
            name, column, pd.to_numeric(column.astype(object), errors="coerce"), "numbers"
        )
    is_numpy_dtype = isinstance(column.dtype, np.dtype)  # then a missing value is NaN already
    values = (
        np.asarray(column.values, float)
        if is_numpy_dtype
        else column.to_numpy(float, na_value=np.nan)
    )
    if np.isinf(values).any():
        row = column.index[np.isinf(values)][0]
        raise ValueError(f"Column {name!r} is infinite in row {row}. Correct or empty that cell.")
    return values


def _parse_days(plan: Plan, column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if not types.is_datetime64_any_dtype(column):
        if "order" in plan:
            values = _parse_text_dates(plan, column)
        else:  # a version 1 state accepts ISO 8601 only, and converts it to UTC
            text = column.astype("string")
            values = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        description = ", ".join(
            filter(None, ["dates", dates.DATE_ORDERS.get(plan.get("order", ""))])
        )
        column = _check_parsed(plan["name"], column, values, description)
    timestamps = column.dt.tz_localize(None).to_numpy("datetime64[s]")  # in local time
    return (timestamps - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def _parse_text_dates(plan: Plan, column: pd.Series) -> pd.Series:
    parsed = dates.parse_dates(cells := _format_cells(column))
    order = plan["order"] or _infer_date_order(plan["name"], column)
    if not order and len(rows := dates.find_ambiguous_rows(parsed)):
        raise ValueError(
            f"Column {plan['name']!r} is ambiguous: {cells[rows[0]]!r} may be day first or month "
            "first. Convert it with pd.to_datetime(column, dayfirst=...), or list it in "
            "`categorical`."
        )
    return pd.Series(parsed[order or "dmy"])


def _check_parsed(name: str, cells: pd.Series, values: pd.Series, description: str) -> pd.Series:
    for row, cell in cells[values.isna().to_numpy() & cells.notna().to_numpy()].items():
        if not _is_missing_marker(_format_label(cell)):
            raise ValueError(
                f"Column {name!r} holds {description}, but row {row} has {cell!r}. Correct or "
                "empty it."
            )
    return values


def _extract_values(plan: Plan, column: pd.Series) -> np.ndarray:
    if plan["kind"] == "ordered":
        codes = _encode_categories(column, plan["categories"])
        return np.where(codes < 0, np.nan, codes)
    if plan["kind"] == "date":
        return _parse_days(plan, column)
    return _parse_numbers(plan["name"], column)


def _make_numeric_plan(name: str, kind: str, column: pd.Series, **extra_fields: Any) -> Plan:
    plan: Plan = {"name": name, "kind": kind, **extra_fields}
    values = _extract_values(plan, column)
    present = values[~np.isnan(values)]
    if not len(present):
        return make_drop_plan(name, "empty", "it has no values")
    missing, span = len(values) - len(present), float(np.ptp(present))
    varies = bool(span > 1e-15 * np.abs(present).max())  # more than rounding
    if not (varies or missing):
        return make_drop_plan(name, "constant", "it is the same in every row")
    features, action = [name] * varies, "a number"
    if kind == "ordered":
        action = "ranks: " + " < ".join(plan["categories"])
    elif kind == "date":
        # A cycle is encoded if the dates span it and sample it above the Nyquist rate.
        step = np.median(np.diff(np.unique(present))) if varies else np.inf
        plan["cycles"] = [
            cycle for cycle, days in CYCLE_DAYS.items() if step < days / 2 and span > 0.9 * days
        ]
        features += [
            f"{name} {function}({cycle})" for cycle in plan["cycles"] for function in ("sin", "cos")
        ]
        action = ", ".join(
            ["a date: its time", *(f"its phase in the {cycle}" for cycle in plan["cycles"])]
        )
    if missing:
        features.append(f"{name} missing")
        action += f"; {missing} missing, filled with the median and marked"
    plan |= {"fill": float(np.median(present)), "varies": varies, "marks_missing": missing > 0}
    # A trend fitted along time does not hold beyond it, so dates and years get no margin.
    is_year = _YEAR_NAME.search(name) and 1800 <= present.min() <= present.max() <= 2200
    margin = 0.0 if kind == "date" or is_year else span
    plan["limits"] = [float(present.min() - margin), float(present.max() + margin)]
    return plan | {"features": features, "action": action}


def _make_ordinal_plan(name: str, column: pd.Series, order: list[str]) -> Plan:
    labels = _factorize_labels(column)[1]
    unmatched = {label for label, code in zip(labels, _match_labels(labels, order)) if code < 0}
    if unknown_labels := unmatched - MISSING_MARKERS:
        raise ValueError(
            f"Column {name!r} has {min(unknown_labels)!r}, which is not in its order {order}."
        )
    return _make_numeric_plan(name, "ordered", column, categories=order)


# Categories


def _format_label(value: Any) -> str:
    """Return `value` as text, such that 1, 1.0 and " 1" are equal."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return str(value).strip()


def _factorize_labels(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each row's index in a label list, and that list. Its last label, "", is missing."""
    indices, values = pd.factorize(column)
    return indices, [*map(_format_label, values.tolist()), ""]


def _encode_categories(column: pd.Series, categories: list[str]) -> np.ndarray:
    """Return each row's index in `categories`, or -1."""
    indices, labels = _factorize_labels(column)
    return np.array(_match_labels(labels, categories))[indices]


def _match_labels(labels: list[str], categories: list[str]) -> list[int]:
    """Return the index in `categories` of each label or, failing that, of its variant, or -1."""

    def make_key(label: str) -> str:
        text = normalize_text(label)
        return "" if text in MISSING_MARKERS else normalize_label(text)

    exact = {label: code for code, label in enumerate(categories)}
    variants = {make_key(label): code for label, code in exact.items()}
    return [
        exact[label] if label in exact else variants.get(make_key(label), -1) for label in labels
    ]


def _make_nominal_plan(name: str, column: pd.Series, max_categories: int) -> Plan:
    indices, labels = _factorize_labels(column)
    if len(labels) <= MAX_MERGED_LABELS:
        merged = to_categories(np.array(labels, object)[indices])[0]
        indices, labels = merged.codes.astype(int), [*merged.categories, ""]
    counts: dict[str, int] = {}
    for label, count in zip(labels, np.bincount(indices % len(labels)).tolist()):
        counts[label] = counts.get(label, 0) + count
    if len(counts) == 1:
        return make_drop_plan(name, "constant", "it is the same in every row")
    categories = sorted(sorted(counts, key=lambda label: (-counts[label], label))[:max_categories])
    display_labels = [label or "missing" for label in categories]
    features = [f"{name}={label}" for label in display_labels]
    if len(counts) == 2:
        features, action = (
            features[1:],
            f"two categories: {display_labels[0]} is 0 and {display_labels[1]} is 1",
        )
    elif len(counts) > max_categories:
        action = f"one-hot: the most frequent {max_categories} of {len(counts)} categories"
    else:
        action = f"one-hot: {len(counts)} categories" + ", missing among them" * ("" in counts)
    plan = {"name": name, "kind": "category", "action": action, "features": features}
    return plan | {"categories": categories, "distinct": len(counts)}
