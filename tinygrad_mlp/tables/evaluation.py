"""`Evaluation`, a model's scores on labelled rows, and `evaluate_model` for a new table."""

import contextlib
import dataclasses
import functools
import os
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..estimators.labels import normalize_label
from .columns import Column
from .limits import TableError, pluralize, quote_items
from .model import TableModel
from .reading import Table
from .scores import TITLES, Scores, compute_intervals, flatten_scores, format_score, score_outputs
from .split_detection import MIN_GROUP_COUNT, choose_split
from .splitting import Splitter

BASELINE_TITLES = {
    "linear": "a linear model",
    "boosting": "gradient boosting",
    "trivial": "a trivial model",
}
_NUMBER = re.compile(r"[-+]?\d+\.\d+|[-+]?\d{1,15}")  # compared by value, since 0.50 is 0.5


@dataclass(repr=False)
class Evaluation:
    """A model's predictions and scores on labelled rows. `str(evaluation)` is a summary.

    Attributes:
        table, lines: the table, and the line numbers of its scored rows.
        actual: the targets. Classes are indices into `model.classes`; one more is an unseen label.
        outputs: the predicted values, or a probability for each class.
        units: an id per row. Rows that share one are dependent, and are resampled together.
        scored_on: "test", "training" or "new".
        baselines: the scores of other models on the same rows, by name.
    """

    table: Table
    model: TableModel
    lines: np.ndarray
    actual: np.ndarray
    outputs: np.ndarray
    units: np.ndarray
    scored_on: str
    notes: list[str]
    baselines: dict[str, Scores] = field(default_factory=dict)

    @property
    def model_title(self) -> str:
        return "network" if self.model.kind == "mlp" else "ensemble"

    @property
    def predicted(self) -> np.ndarray:
        return self.outputs.argmax(1) if self.model.classes else self.outputs

    @functools.cached_property
    def test(self) -> Scores:
        """The model's scores, by name."""
        return score_outputs(self.actual, self.outputs, self.model.targets)

    @functools.cached_property
    def intervals(self) -> dict[str, list[float]]:
        """The 95% confidence intervals of the main scores, by name."""
        if self.scored_on == "training":
            return {}
        return compute_intervals(self.actual, self.outputs, self.units)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return {
            "task": self.model.task,
            "model": self.model.kind,
            "targets": self.model.targets,
            "rows": len(self.table.frame),
            "test_rows": len(self.lines),
            "test": self.test,
            "intervals": self.intervals,
            "notes": self.notes,
        }

    def describe_score(self) -> str:
        """Return a sentence with the main score, its interval and the baselines' scores."""
        key, style = ("accuracy", ".1%") if self.model.classes else ("r2", "z.3f")
        score = format(self.test[key], style)
        result = f"labels {score} correctly" if self.model.classes else f"has an R2 of {score}"
        rows = pluralize(len(self.actual), f"{self.scored_on} row")
        text = f"On {rows}, the {self.model_title} {result}"
        if key in self.intervals:
            low, high = self.intervals[key]
            text += f" (95% interval: {low:{style}} to {high:{style}})"
        comparisons = ", ".join(
            f"{scores[key]:{style}} for {BASELINE_TITLES[name]}"
            for name, scores in self.baselines.items()
        )
        return f"{text}, against {comparisons}." if comparisons else f"{text}."

    def format_score_table(self) -> list[list[str]]:
        """Return the scores as rows of text: a header, then one row per metric."""
        flat = [flatten_scores(scores) for scores in (self.test, *self.baselines.values())]
        rows = [[title, *(format_score(scores[title]) for scores in flat)] for title in flat[0]]
        rows.insert(0, [f"{self.scored_on.capitalize()} set", self.model_title, *self.baselines])
        cells = {TITLES[key]: map(format_score, pair) for key, pair in self.intervals.items()}
        if cells:
            for row in rows:
                row.insert(2, " to ".join(cells.get(row[0], ())))
            rows[0][2] = "95% interval"
        return rows

    def __str__(self) -> str:
        parts = [
            "\n".join(f"Note: {note}" for note in self.notes),
            self.describe_score(),
            align_columns(self.format_score_table()),
        ]
        return "\n\n".join(filter(None, parts))


def align_columns(rows: list[list[str]]) -> str:
    widths = [min(48, max(map(len, column))) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows)


def evaluate_model(model: TableModel, path: str | os.PathLike[str], **options: Any) -> Evaluation:
    """Score `model` on the labelled rows in `path`. `options` are passed to `model.read`."""
    columns = [_make_target_column(model, c) if c.target else c for c in model.columns]
    table = dataclasses.replace(model, columns=columns).read(path, **options)
    if missing := [name for name in model.targets if name not in table.columns]:
        raise TableError(
            f"The table has no target column {quote_items(missing)}, so there is nothing to score. "
            "Add it, or use `tinygrad-mlp predict`."
        )
    targets, notes = table.frame[model.targets], list(table.notes)
    has_target = targets.notna().all(axis=1)
    if model.classes and not any("NA" in labels for labels in model.classes):
        has_target &= (targets != "NA").all(axis=1)
    if (row_count := int(has_target.sum())) < 2:
        raise TableError(
            f"The table has {pluralize(row_count, 'row')} with a target, and a score needs 2. Fill "
            f"in {quote_items(model.targets)}, or use `tinygrad-mlp predict`."
        )
    if row_count < len(targets):
        notes.append(
            f"Left out {pluralize(len(targets) - row_count, 'row')} with no target, first on line "
            f"{has_target.idxmin()}."
        )
    frame = table.frame[has_target]
    outputs = model.predict_frame(frame)
    if model.classes:
        actual = _encode_classes(frame[model.targets], model.classes)
        if (is_unseen := actual == len(model.classes)).any():
            outputs = np.pad(outputs, [(0, 0), (0, 1)])
            notes.append(
                f"A label that the model never saw counts as an error in "
                f"{pluralize(int(is_unseen.sum()), 'row')}, first on line "
                f"{frame.index[is_unseen][0]}."
            )
    else:
        actual = frame[model.targets].to_numpy(float).reshape(outputs.shape)
    units = _assign_units(model, table, has_target.to_numpy(), notes)
    return Evaluation(table, model, frame.index.to_numpy(), actual, outputs, units, "new", notes)


def _assign_units(
    model: TableModel, table: Table, mask: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Return `Evaluation.units` for the rows in `mask`, by the columns of the training split."""
    rows, time, group = np.arange(mask.sum()), model.time_columns, model.group_column
    if names := [*time, *filter(None, [group])]:
        with contextlib.suppress(TableError):
            if set(names) <= set(table.columns):
                split, groups = choose_split(table, mask, [], rows, time, group, False)
                return Splitter(split.kind, groups, np.zeros_like(rows)).assign_units()
        notes.append(
            f"The table lacks {MIN_GROUP_COUNT} readable values of {quote_items(names)}, so the "
            "intervals treat its rows as independent, and may be too narrow."
        )
    return rows


def _make_target_column(model: TableModel, column: Column) -> Column:
    if model.classes:
        return Column(column.name, "text", target=True)
    return dataclasses.replace(column, kind="number")


def _encode_classes(targets: pd.DataFrame, classes: list[list[Any]]) -> np.ndarray:
    """Return each row's index in `classes`, or `len(classes)` for any other label."""

    def make_key(labels: Any) -> tuple[Any, ...]:
        keys = [normalize_label(str(label)) for label in labels]
        return tuple(float(key) if _NUMBER.fullmatch(key) else key for key in keys)

    indices = {make_key(labels): index for index, labels in enumerate(classes)}
    codes, distinct = pd.MultiIndex.from_frame(targets).factorize()
    return np.array([indices.get(make_key(labels), len(classes)) for labels in distinct])[codes]
