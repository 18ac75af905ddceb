"""Select the rows that have a target, infer the task, and encode the targets."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .limits import MAX_CLASSES, MAX_NUMBER, MIN_ROWS, TableError, pluralize, quote_items
from .reading import Table

TASKS = ("classification", "regression")
MAX_INFERRED_CLASSES = 10  # an integer column with at most this many values is categorical
CLASS_NAME = re.compile(r"classe?|label|r[óo]tulo|categor(y|ia)", re.IGNORECASE)


@dataclass
class Targets:
    task: str
    reason: str
    present: np.ndarray  # boolean mask of the rows that have every target
    y: np.ndarray  # per selected row: the target values, or an index into `classes`
    classes: list[list[Any]]  # per class, one label per target column
    notes: list[str]


def find_targets(table: Table, names: list[str], task: str | None) -> Targets:
    """Encode the columns `names`. With several class columns, each combination is one class."""
    if task not in (None, *TASKS):
        raise TableError(f"--task takes {quote_items(TASKS)}, not {task!r}.")
    frame, notes = table.frame[names], []
    present = frame.notna().all(axis=1).to_numpy().copy()
    for name in names:
        column = table.columns[name]
        if column.kind not in ("number", "text"):
            content = "dates" if column.kind == "date" else "no values"
            raise TableError(
                f"The target {quote_items([name])} holds {content}. Choose another column."
            )
        if "NA" in column.labels and _is_na_missing(table, name):
            present &= (frame[name] != "NA").to_numpy()
            notes.append(
                f"Column {quote_items([name])}: 'NA' counts as no target, as it marks missing "
                "numbers in this file. --categorical makes it a class."
            )
    frame = frame[present]
    if missing_count := len(present) - len(frame):
        first_line = table.frame.index[np.argmin(present)]
        notes.append(
            f"Left out {pluralize(missing_count, 'row')} with no target, first on line "
            f"{first_line}."
        )
    if len(frame) < MIN_ROWS:
        raise TableError(
            f"The table has {pluralize(len(frame), 'row')} with a target, and at least {MIN_ROWS} "
            "are needed. If it is a whole truth table, such as XOR's, repeat its rows: "
            "the network then learns all of them, with no test set."
        )
    for name in names:
        if frame[name].nunique() == 1:
            raise TableError(
                f"The target {quote_items([name])} has only one class or value, "
                f"{quote_items([_simplify_label(frame[name].iloc[0])])}, so there is nothing to "
                "learn. Add rows with other values, or choose another column."
            )
    text_columns = [name for name in names if table.columns[name].kind == "text"]
    task, reason = (task, "as asked") if task else _infer_task(frame, text_columns)
    if task == "classification":
        y, classes = _encode_classes(frame, table.spellings)
        return Targets(task, reason, present, y, classes, notes)
    if text_columns:
        raise TableError(
            f"Regression needs numbers, but the target {quote_items(text_columns[:1])} holds text, "
            f"such as {quote_items(frame[text_columns[0]].unique()[:3])}. Correct it, or use "
            "--task classification."
        )
    for name in names:
        if (magnitude := frame[name].abs().max()) < 1 / MAX_NUMBER:
            raise TableError(
                f"The target {quote_items([name])} reaches only {magnitude:g} in magnitude, and "
                f"must reach {1 / MAX_NUMBER:g}. Use a smaller unit, or take its logarithm."
            )
    y = frame.to_numpy(float)
    return Targets(task, reason, present, y[:, 0] if len(names) == 1 else y, [], notes)


def _is_na_missing(table: Table, name: str) -> bool:
    """Return whether "NA" marks a missing target, instead of a code like "EU" or "AS"."""
    labels = table.columns[name].labels
    are_codes = all(label.isupper() and 2 <= len(label) <= 5 for label in labels)
    is_forced = name in table.options.get("categorical", ())
    return table.writes_na and len(labels) > 2 and not are_codes and not is_forced


def _infer_task(frame: pd.DataFrame, text_columns: list[str]) -> tuple[str, str]:
    unique_values = {name: frame[name].unique() for name in frame if name not in text_columns}

    def is_categorical(name: str) -> bool:
        max_count = MAX_CLASSES if CLASS_NAME.fullmatch(name) else MAX_INFERRED_CLASSES
        count, is_integer = len(unique_values[name]), not (unique_values[name] % 1).any()
        return count <= 2 or (is_integer and count <= min(max_count, len(frame) / 3))

    continuous_columns = [name for name in unique_values if not is_categorical(name)]
    if text_columns and continuous_columns:
        raise TableError(
            f"The target {quote_items(text_columns[:1])} holds classes, and "
            f"{quote_items(continuous_columns[:1])} holds values. Fit a model for each."
        )
    if text_columns:
        return "classification", "since the target holds text"
    if continuous_columns:
        count = len(unique_values[continuous_columns[0]])
        advice = ""
        if count <= 5 * MAX_INFERRED_CLASSES:
            advice = "; --task classification treats them as classes"
        return "regression", f"since the target holds {count:,} different numbers{advice}"
    max_count = max(map(len, unique_values.values()))
    return "classification", (
        f"since the target holds only {max_count} different numbers; "
        "--task regression treats them as amounts"
    )


def _encode_classes(
    frame: pd.DataFrame, spellings: dict[str, dict[float, str]]
) -> tuple[np.ndarray, list[list[Any]]]:
    y = frame.groupby(list(frame), observed=True).ngroup().to_numpy()
    count = y.max() + 1
    if count > min(MAX_CLASSES, len(y) / 2):
        raise TableError(
            f"The target {quote_items(frame)} has {count:,} classes in {len(y):,} rows. The limit "
            f"is {MAX_CLASSES:,} classes, with two rows per class on average. For amounts use "
            "--task regression; otherwise merge rare classes, or choose another column."
        )
    first_rows = frame.iloc[np.unique(y, return_index=True)[1]].astype(object)
    labels = [
        _restore_spelling(column.tolist(), spellings.get(name))
        for name, column in first_rows.items()
    ]
    return y, list(map(list, zip(*labels)))


def _restore_spelling(values: list[Any], spellings: dict[float, str] | None) -> list[Any]:
    """Return `values` as the file writes them: as numbers if those print the same, else as text."""
    simplified = list(map(_simplify_label, values))
    if not spellings:
        return simplified
    cells = [spellings[value] for value in values]
    return next((labels for labels in (simplified, values) if [*map(str, labels)] == cells), cells)


def _simplify_label(label: Any) -> Any:
    return int(label) if isinstance(label, float) and label.is_integer() else label
