"""Choose a time, group or random split from the table's columns and the user's options."""

import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..estimators.columns import has_identifier_name
from ..estimators.dates import MONTHS
from .limits import TableError, quote_items
from .reading import Table
from .splitting import SplitKind

MIN_GROUP_COUNT = 5  # distinct times or groups: enough for a test set and two folds
MIN_IDENTIFIER_COUNT = 20  # with fewer values, a column that names no entity is a category
MAX_SPAN_FRACTION = 0.1  # a group that spans less of the period can be held out whole, by time
MAX_WITHIN_VARIANCE = 0.1  # a value with a smaller within-group variance ratio is per group
MAX_COMPARED_COLUMNS = 20

CALENDAR_NAMES = "year|yr|ano", "month|mnth|m[eê]s", "day|dia", "hour|hr|hora"
TIMESTAMP_NAME = re.compile(r"date|timestamp|date ?time|unix ?time")
ATTRIBUTE_DATE_NAME = re.compile(
    r"birth|\b(dob|born|bday|nasc\w*|built|founded|expir\w*|vencimento|validade)\b"
)
ENTITY_NAME = re.compile(
    r"((id|cod|c[oó]digo|nome)( d[aeo])? )?"
    r"(patient|subject|participant|person|customer|client|user|speaker|student|employee|"
    r"household|paciente|cliente|usu[aá]rio|aluno)( ?(id|no|nbr|num|number|name|code))?"
)
CATEGORY_NAME = re.compile(
    r"\b(type|tipo|categor\w+|class|status|source|region|state|estado|country|city|cidade|zip|"
    r"postal|brand|colou?r|department|channel|level|weather)\b"
)


@dataclass
class Split:
    """How rows are divided into training, validation and test sets.

    Attributes:
        kind: "time", "group" or "random".
        description: which rows were held out, and why.
        time_columns, group_column: the columns that define the split, if any.
    """

    kind: SplitKind
    description: str
    time_columns: list[str]
    group_column: str | None = None

    @property
    def columns(self) -> list[str]:
        return [*self.time_columns, *filter(None, [self.group_column])]


def choose_split(
    table: Table,
    row_mask: np.ndarray,
    target_names: list[str],
    duplicate_groups: np.ndarray,
    time_columns: list[str],
    group_column: str | None,
    force_random: bool,
) -> tuple[Split, np.ndarray]:
    """Return the split for the rows in `row_mask`, and a group id per row.

    A group is never divided. In a time split, group ids increase with time. `time_columns`,
    `group_column` and `force_random` are the user's options, and each disables detection.
    """
    is_requested = bool(time_columns or group_column)
    if force_random:
        if is_requested:
            raise TableError("--split random cannot be combined with --time or --group.")
        return Split("random", "Rows were split at random, as asked.", []), duplicate_groups
    if {*time_columns, group_column} & set(target_names):
        raise TableError("--time and --group cannot name a target. Choose another column.")
    columns = {}
    for name in [*time_columns, *filter(None, [group_column])] or table.columns:
        # An ambiguous column that the user dropped must not stop the run.
        with contextlib.suppress(*() if is_requested else (TableError,)):
            column = table.parse_column(name)
            columns[name] = column if row_mask.all() else column[row_mask]
    if not is_requested:
        targets = [columns.pop(name) for name in target_names]
        time_columns = _detect_time_columns(columns)
        excluded = {*time_columns, *table.options.get("categorical", ())}
        group_column = _detect_group_column(columns, excluded, targets)

    times = _rank_times([columns[name] for name in time_columns]) if time_columns else None
    groups = _number_groups(columns[group_column]) if group_column else None
    caveat = ""
    if times is not None and groups is not None:
        grouped_times = pd.Series(times).groupby(groups)
        starts = grouped_times.transform("min").to_numpy()
        span = np.quantile(grouped_times.transform("max") - starts, 0.9) / max(times.max(), 1)
        if is_requested or span < MAX_SPAN_FRACTION:
            times = np.unique(starts, return_inverse=True)[1]
        elif all(_is_constant_per_group(target, groups) for target in targets):
            times, time_columns = None, []
        else:  # panel data: forecast the later rows of known entities
            caveat = (
                f" Values of {quote_items([group_column])} occur on both sides, so the score "
                "applies to known ones; --group tests on new ones."
            )
            groups = group_column = None

    time_names, group_name = quote_items(time_columns), quote_items([group_column])
    if times is not None:
        split, ids = Split("time", "", time_columns, group_column), times
        held_out = f"whole groups of {group_name} that start latest" if group_column else "latest"
        action = f"The test rows are the {held_out} by {time_names}"
        reason = "since the rows are in time order"
    elif groups is not None:
        split, ids = Split("group", "", [], group_column), _merge_groups(groups, duplicate_groups)
        action = f"Rows with the same {group_name} stay on one side of each split"
        reason = "since it is a repeated identifier"
    else:
        text = "Rows were split at random, since no time order or repeated identifier was found."
        if dates := _list_event_dates(columns):
            text += f" To test a forecast, pass --time {quote_items(dates[:1])}."
        return Split("random", text, []), duplicate_groups
    if (count := ids.max() + 1) < MIN_GROUP_COUNT:
        raise TableError(
            f"A {split.kind} split needs {MIN_GROUP_COUNT} different times or groups, but "
            f"{quote_items(split.columns)} gives {count}. Choose another column, or pass "
            "--split random."
        )
    reason = "as asked." if is_requested else f"{reason}; --split random overrides this."
    split.description = f"{action}, {reason}{caveat}"
    return split, ids


def _split_words(name: str) -> str:
    """Return `name` as lowercase words.

    >>> _split_words("PatientID"), _split_words("subject#"), _split_words("Date_of.Birth")
    ('patient id', 'subject', 'date of birth')
    """
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()


def _list_event_dates(columns: dict[str, pd.Series]) -> list[str]:
    return [
        name
        for name, column in columns.items()
        if column.dtype.kind == "M" and not ATTRIBUTE_DATE_NAME.search(_split_words(name))
    ]


def _detect_time_columns(columns: dict[str, pd.Series]) -> list[str]:
    """Return the columns that order the rows by time: the finest, if several do."""
    numeric = {
        _split_words(name): name
        for name, column in columns.items()
        if column.dtype.kind == "f" or _parse_month_names(column) is not None
    }
    calendar: list[str] = []
    for pattern in CALENDAR_NAMES:
        if not (matches := [numeric[words] for words in numeric if re.fullmatch(pattern, words)]):
            break
        calendar.append(matches[0])
    timestamps = [numeric[words] for words in numeric if TIMESTAMP_NAME.fullmatch(words)]
    candidates = [[name] for name in _list_event_dates(columns) + timestamps]
    # A prefix is tried too, since "day" may be the day of the week.
    candidates += [calendar[: count + 1] for count in range(len(calendar))]
    best_names, best_count = [], MIN_GROUP_COUNT - 1
    for names in candidates:
        times = _rank_times([columns[name] for name in names])
        is_dated = columns[names[0]].notna().to_numpy()
        if times.max() >= best_count and is_dated.mean() > 0.5 and _is_sorted(times[is_dated]):
            best_names, best_count = names, times.max() + 1
    return best_names


def _is_sorted(times: np.ndarray) -> bool:
    """Whether `times` run in one direction, apart from restarts such as one per station."""
    steps = np.diff(times)
    step_count = np.count_nonzero(steps)
    majority = max((steps > 0).sum(), (steps < 0).sum())
    return bool(0 < (0.7 if step_count >= 100 else 0.9) * step_count <= majority)


def _parse_month_names(column: pd.Series) -> pd.Series | None:
    """Return the month numbers of a column of English or Portuguese month names, else None."""
    if column.dtype != "category" or len(column.cat.categories) > 12:
        return None
    mapping = {label: MONTHS.get(label.lower()) for label in column.cat.categories}
    return None if None in mapping.values() else column.map(mapping).astype(float)


def _rank_times(columns: list[pd.Series]) -> np.ndarray:
    """Return each row's dense rank by `columns`, most significant first. Missing ranks first."""
    ranks = np.zeros(len(columns[0]), int)
    for column in columns:
        values = _parse_month_names(column) if column.dtype == "category" else column
        if values is None:
            raise TableError(
                f"--time needs dates or numbers, but {quote_items([column.name])} holds text, "
                f"such as {quote_items(column.dropna()[:1])}. Choose another column."
            )
        codes = pd.factorize(values, sort=True)[0] + 1
        ranks = pd.factorize(ranks * (codes.max() + 1) + codes, sort=True)[0]
    return ranks


def _detect_group_column(
    columns: dict[str, pd.Series], excluded: Collection[str], targets: list[pd.Series]
) -> str | None:
    """Return a repeated identifier: by its name, or because it determines the other columns."""
    candidates = []
    measurements = [name for name, column in columns.items() if column.dtype.kind == "f"]
    for name, column in columns.items():
        words = _split_words(name)
        is_fractional = column.dtype.kind == "f" and (column.iloc[:1000] % 1 > 0).any()
        if name in excluded or is_fractional or column.dtype.kind == "M":
            continue
        is_entity, count = bool(ENTITY_NAME.fullmatch(words)), column.nunique()
        is_id_name = has_identifier_name(name) and not CATEGORY_NAME.search(words)
        min_count = MIN_GROUP_COUNT if is_entity else MIN_IDENTIFIER_COUNT
        if not min_count <= count < column.count():
            continue
        if not (is_entity or is_id_name):
            groups = _number_groups(column)
            others = [other for other in measurements if other != name][:MAX_COMPARED_COLUMNS]
            if len(others) < 2 or 2 * (groups.max() + 1) > len(groups):
                continue
            if not all(_is_constant_per_group(target, groups) for target in targets):
                continue
            constant_count = sum(_is_constant_per_group(columns[other], groups) for other in others)
            if 2 * constant_count <= len(others):
                continue
        candidates.append((not is_entity, not is_id_name, column.dtype.kind == "f", count, name))
    return min(candidates)[-1] if candidates else None


def _number_groups(column: pd.Series) -> np.ndarray:
    """Return a group id per row. Each row with a missing identifier is its own group."""
    groups = pd.factorize(column)[0]
    groups[groups < 0] = groups.max() + 1 + np.arange(np.count_nonzero(groups < 0))
    return groups


def _is_constant_per_group(column: pd.Series, groups: np.ndarray) -> bool:
    """Whether the variance of `column` within `groups` is a small part of its total variance."""
    values = (column.cat.codes if column.dtype == "category" else column).to_numpy(float)
    is_present = ~np.isnan(values)
    values, groups = values[is_present], groups[is_present]
    counts = np.bincount(groups)
    if (degrees_of_freedom := len(values) - np.count_nonzero(counts)) == 0:
        return False
    residuals = values - (np.bincount(groups, values) / counts.clip(1))[groups]
    return bool(residuals @ residuals / degrees_of_freedom < MAX_WITHIN_VARIANCE * values.var())


def _merge_groups(groups: np.ndarray, duplicate_groups: np.ndarray) -> np.ndarray:
    """Merge `groups` that share a duplicate row, unless that joins a fifth of the rows."""
    size = groups.max() + duplicate_groups.max() + 2
    edges = groups, groups.max() + 1 + duplicate_groups
    graph = sparse.coo_array((np.ones(len(groups), bool), edges), (size, size))
    merged = connected_components(graph, directed=False)[1][groups]
    return merged if 5 * np.bincount(merged).max() <= len(groups) else groups
