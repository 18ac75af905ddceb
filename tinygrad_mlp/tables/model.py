"""`TableModel`, a fitted preprocessing and network pipeline, and its file format."""

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from .. import estimators
from ..autograd import Tensor
from ..estimators import TablePreparer
from ..estimators.columns import has_identifier_name
from ..estimators.dates import parse_dates
from ..estimators.labels import to_categories
from ..estimators.network import BLOCK_ROW_COUNT, predict_in_blocks
from ..execution import compile
from ..methods import cat
from ..serialization import safetensors_format
from .columns import Column
from .limits import TableError, pluralize, quote_items, suggest_name
from .reading import Table, match_name, read_table

FORMAT, VERSION = "tinygrad_mlp.tables", 2
PREDICTION_BATCH_SIZE = 100_000
TARGET_MARGIN = 0.5  # how far a prediction may leave the target's range, as a fraction of it
ESTIMATOR_CLASSES: frozendict[tuple[str, str], Any] = frozendict(
    {
        ("mlp", "classification"): estimators.MLPClassifier,
        ("mlp", "regression"): estimators.MLPRegressor,
        ("ensemble", "classification"): estimators.MLPEnsembleClassifier,
        ("ensemble", "regression"): estimators.MLPEnsembleRegressor,
    }
)


@dataclass
class TableModel:
    """A fitted preprocessor and network, with the metadata needed to read new tables.

    Attributes:
        columns: the columns of the training table. Non-input columns have the kind "skipped".
        targets: the names of the target columns.
        classes: for each class, one label per target. Empty for regression.
        preparer: the fitted `TablePreparer`.
        estimator: the fitted MLP, which takes the features of `preparer`, or the fitted ensemble,
            which takes the input columns. The `module_` of either takes the features.
        identifiers: the columns that identify a row, which the `predict` command copies.
        target_range: for regression, the minimum and the maximum of each target in training.
        calibration_scores: the sorted nonconformity scores of held-out rows. See `calibrate`.
        time_columns, group_column: the columns by which the training table was split, if any.
    """

    columns: list[Column] = field(repr=False)
    targets: list[str]
    classes: list[list[Any]]
    preparer: TablePreparer = field(repr=False)
    estimator: Any
    identifiers: list[str] = field(default_factory=list)
    target_range: list[list[float]] = field(default_factory=list)
    calibration_scores: np.ndarray | None = field(default=None, repr=False, compare=False)
    time_columns: list[str] = field(default_factory=list)
    group_column: str | None = None

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"

    @property
    def kind(self) -> str:
        """The kind of `estimator`: "mlp" or "ensemble"."""
        is_ensemble = isinstance(self.estimator, ESTIMATOR_CLASSES["ensemble", self.task])
        return "ensemble" if is_ensemble else "mlp"

    @property
    def inputs(self) -> list[str]:
        return [plan["name"] for plan in self.preparer.columns_ if plan["features"]]

    def read(
        self, path: str | os.PathLike[str], *, allow_empty: bool = False, **options: Any
    ) -> Table:
        """Read `path` with the training table's formats. `options` are passed to `read_table`.

        An input column with no values raises TableError, unless `allow_empty` is true.
        """
        table = read_table(path, like=self.columns, **options)
        self._check_names(table.columns, table.names, " If there is no header, pass --header 0.")
        empty_names = [name for name in self.inputs if table.frame[name].isna().all()]
        if empty_names and not allow_empty:
            raise TableError(
                f"The table has no values in {quote_items(empty_names)}, which the model needs. "
                "Fill in the cells, or pass --allow-empty to treat them all as missing."
            )
        table.notes += self._describe_clipped_inputs(table.frame)
        for column in self.columns:
            if column.labels:
                cells = table.frame[column.name].dropna()
                if len(unseen := cells[~cells.isin(column.labels)]):
                    table.notes.append(
                        f"Column {quote_items([column.name])}: the model never saw "
                        f"{quote_items(unseen.unique(), 3)}, so it uses only the other columns in "
                        f"{pluralize(len(unseen), 'row')}, first on line {unseen.index[0]}."
                    )
        return table

    def _describe_clipped_inputs(self, frame: pd.DataFrame) -> list[str]:
        notes = []
        for plan in self.preparer.columns_:
            if "limits" in plan and plan["varies"]:
                limits, column = plan["limits"], frame[plan["name"]]
                if is_date := plan["kind"] == "date":
                    limits, column = (
                        pd.to_datetime(limits, unit="D").round("s"),
                        column.dt.floor("s"),
                    )
                if len(lines := frame.index[(column < limits[0]) | (column > limits[1])]):
                    low, high = (f"{limit:{'%Y-%m-%d' if is_date else 'g'}}" for limit in limits)
                    notes.append(
                        f"Column {quote_items([plan['name']])}: the model does not extrapolate "
                        f"outside {low} to {high}, so it uses the nearest limit in "
                        f"{pluralize(len(lines), 'row')}, first on line {lines[0]}."
                    )
        return notes

    def get_identifiers(self, table: Table) -> pd.DataFrame:
        """Return the unparsed text of the identifier columns of `table`, a result of `read`."""
        excluded = {*self.inputs, *self.targets}
        cells = {
            name: text.astype(object)
            for name, text in table.cells.items()
            if name in self.identifiers or (has_identifier_name(name) and name not in excluded)
        }
        return _insert_empty_rows(pd.DataFrame(cells, table.frame.index), table.empty_lines)

    def _check_names(self, matched: Collection[str], names: list[str], advice: str = "") -> None:
        for name in self.inputs:
            if name not in matched:
                others = [other for other in names if other not in matched]
                raise TableError(
                    f"The table has no column {quote_items([name])}.{suggest_name(name, others)} "
                    f"The model needs {quote_items(self.inputs)}.{advice}"
                )

    def _normalize_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Restore the training names and labels: pandas parses TRUE as True, and 01 as 1."""
        frame = frame.rename(columns=str)
        names = frame.columns.tolist()
        matched = {
            name: frame[frame_name]
            for name in self.inputs
            if (frame_name := match_name(name, names))
        }
        self._check_names(matched, names)
        for column in self.columns:
            if column.kind == "skipped":
                continue
            values = matched[column.name]
            if column.kind == "text":
                cells = values.astype("string").to_numpy(object, na_value="")
                matched[column.name] = to_categories(cells, column.labels)[0]
            elif column.sentinels:
                matched[column.name] = values.mask(values.isin(column.sentinels))
            elif column.style in ("dmy", "mdy") and pd.api.types.infer_dtype(values) == "string":
                parsed = parse_dates(values.to_numpy(object, na_value=""))
                # Only locale-dependent cells are replaced. The preparer parses or rejects the rest.
                is_ambiguous = (parsed["dmy"] != parsed["mdy"]) & ~np.isnat(parsed[column.style])
                matched[column.name] = values.mask(is_ambiguous, parsed[column.style].astype(str))
        return pd.DataFrame(matched, index=frame.index)

    def predict_prepared(self, x: np.ndarray) -> np.ndarray:
        """Return class probabilities, or values near the targets' range, for the features `x`."""
        return self.make_predictor(self.kind == "ensemble" and len(x) > BLOCK_ROW_COUNT)(x)

    def make_predictor(self, should_compile: bool) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function like `predict_prepared`, which runs natively if `should_compile`."""
        module, activation = self.estimator.module_, self.estimator.out_activation_

        def forward(rows: Tensor) -> Tensor:
            return apply_activation(module(rows), activation).squeeze(1)

        function = compile(forward) if should_compile else forward
        return lambda x: self.clip_to_target_range(
            predict_in_blocks(function, x, module.dtype), TARGET_MARGIN
        )

    def predict_frame(self, frame: pd.DataFrame) -> np.ndarray:
        """Like `predict_prepared`, for the parsed columns in `frame`."""
        starts = range(0, len(frame) or 1, PREDICTION_BATCH_SIZE)
        batches = (frame.iloc[start : start + PREDICTION_BATCH_SIZE] for start in starts)
        return np.concatenate([self.predict_prepared(self.preparer.transform(b)) for b in batches])

    def clip_to_target_range(self, values: np.ndarray, margin: float) -> np.ndarray:
        """Clip `values` to `margin` widths beyond the range, and at 0 if the range has one sign."""
        if not self.target_range:
            return values
        low, high = np.array(self.target_range)
        extension = margin * np.maximum(high - low, np.finfo(float).tiny)
        lower = np.maximum(low - extension, np.where(low >= 0, 0, -np.inf))
        upper = np.minimum(high + extension, np.where(high <= 0, 0, np.inf))
        return values.clip(lower, upper).astype(values.dtype, copy=False)

    def calibrate(self, x: np.ndarray, y: np.ndarray) -> None:
        """Store the split conformal scores of the prepared rows `x`, which training did not use.

        `y` holds target values, or indices into `classes`. The score is the absolute residual, or
        one minus the probability of the true class.
        """
        outputs = self.predict_prepared(x).astype(float)
        scores = 1 - outputs[np.arange(len(y)), y] if self.classes else abs(outputs - y)
        self.calibration_scores = np.sort(scores.reshape(len(y), -1), axis=0)

    def _get_conformal_threshold(self, coverage: float) -> np.ndarray:
        """Return the score of rank ceil((n + 1) * `coverage`) among the n calibration scores."""
        if not 0 < coverage < 1:
            raise TableError(
                f"--interval takes a number between 0 and 1, such as 0.9, not {coverage:g}."
            )
        if (scores := self.calibration_scores) is None:
            raise TableError(
                "--interval needs calibration scores, and this model has none: its table had no "
                "test rows, or an earlier release saved it. Fit it again, with enough rows."
            )
        if (rank := math.ceil(round((len(scores) + 1) * coverage, 9))) > len(scores):
            raise TableError(
                f"The model was calibrated on {pluralize(len(scores), 'test row')}, too few for "
                f"--interval {coverage:g}. Pass at most "
                f"{math.floor(1e4 * len(scores) / (len(scores) + 1)) / 1e4:g}, or fit on more rows."
            )
        return scores[max(rank, 1) - 1]

    def predict(
        self, rows: Table | pd.DataFrame | str | os.PathLike[str], *, interval: float | None = None
    ) -> pd.DataFrame:
        """Predict for `rows`: a column per target, then class probabilities named `p(label)`.

        An empty row of a file gets an empty prediction. `interval` is a coverage such as 0.9. It
        adds `lower(target)` and `upper(target)`, or for classes `set(target)`: the labels of the
        prediction set, joined by " | ".
        """
        threshold = None if interval is None else self._get_conformal_threshold(interval)
        rows = rows if isinstance(rows, Table | pd.DataFrame) else self.read(rows)
        frame = rows.frame if isinstance(rows, Table) else self._normalize_frame(rows)
        outputs = self.predict_frame(frame).reshape(len(frame), -1)
        make_columns = self._make_class_columns if self.classes else self._make_value_columns
        parts = [pd.DataFrame(part, index=frame.index) for part in make_columns(outputs, threshold)]
        empty_lines = rows.empty_lines if isinstance(rows, Table) else []
        return _insert_empty_rows(pd.concat(parts, axis=1), empty_lines)

    def _make_value_columns(
        self, values: np.ndarray, threshold: np.ndarray | None
    ) -> list[dict[str, Any]]:
        bounds: dict[str, Any] = {}
        if threshold is not None:
            lower, upper = (
                self.clip_to_target_range(values + sign * threshold, np.inf).astype(values.dtype)
                for sign in (-1, 1)
            )
            for index, target in enumerate(self.targets):
                bounds |= {f"lower({target})": lower[:, index], f"upper({target})": upper[:, index]}
        return [dict(zip(self.targets, values.T)), bounds]

    def _make_class_columns(
        self, outputs: np.ndarray, threshold: np.ndarray | None
    ) -> list[dict[str, Any]]:
        labels, probabilities, sets = {}, {}, {}
        best = outputs.argmax(axis=1)
        for index, target in enumerate(self.targets):
            codes, distinct = pd.factorize(
                pd.Series([class_labels[index] for class_labels in self.classes], dtype=object),
                sort=True,
            )
            labels[target] = distinct.infer_objects()[codes[best]]
            prefix = f"{target}=" if len(self.targets) > 1 else ""
            for code, label in enumerate(distinct):
                probabilities[f"p({prefix}{label})"] = outputs[:, codes == code].sum(axis=1)
            if threshold is not None:
                is_member = 1 - outputs.astype(float) <= threshold
                is_member[np.arange(len(best)), best] = True  # a set is never empty
                masks, inverse = np.unique(is_member, axis=0, return_inverse=True)
                texts = [" | ".join(map(str, distinct[np.unique(codes[mask])])) for mask in masks]
                sets[f"set({target})"] = np.array(texts, object)[inverse]
        return [labels, probabilities, sets]


def apply_activation(output: Tensor, activation: str) -> Tensor:
    """Convert a network's `output` to a probability for each class, or a value for each target."""
    if activation == "logistic":
        return cat([-output, output], 1).sigmoid()
    if activation == "softmax":
        return output.softmax(1)
    return output.exp() if activation == "exp" else output


def get_target_range(y: np.ndarray) -> list[list[float]]:
    """Return `TableModel.target_range` for the regression targets `y` of the training rows."""
    columns = y.reshape(len(y), -1)
    return [columns.min(axis=0).tolist(), columns.max(axis=0).tolist()]


def _insert_empty_rows(frame: pd.DataFrame, lines: list[int]) -> pd.DataFrame:
    if not lines:
        return frame
    nullable = dict.fromkeys(frame.select_dtypes("integer"), "Int64")  # keeps 1 from becoming 1.0
    return frame.astype(nullable).reindex(frame.index.union(lines).rename(frame.index.name))


def save_model(model: TableModel, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path` with `tg.save`. An existing file is replaced atomically."""
    state = {
        "columns": [dataclasses.asdict(column) for column in model.columns],
        "preparer": model.preparer.to_state(),
        "estimator": model.estimator.to_state(),
    }
    names = [item.name for item in dataclasses.fields(model)]
    state |= {name: getattr(model, name) for name in names if name not in state}
    safetensors_format.save(
        {"format": FORMAT, "version": VERSION, "sha256": _compute_checksum(state), **state}, path
    )


def load_model(path: str | os.PathLike[str]) -> TableModel:
    """Load the model that `save_model` wrote to `path`. No code in the file is executed."""
    try:
        state = safetensors_format.load(path)
    except OSError as error:
        raise TableError(f"Cannot read the model {path}: {error.strerror}.") from None
    except RuntimeError as error:
        raise TableError(f"Cannot load the model: {error}") from None
    if not isinstance(state, dict) or state.pop("format", None) != FORMAT:
        raise TableError(f"{path} is not a model that `tinygrad-mlp fit` or save_model wrote.")
    try:
        if state.pop("version") > VERSION:
            raise TableError(f"{path} is from a newer release. Upgrade tinygrad-mlp to load it.")
        if state.pop("sha256") != _compute_checksum(state):
            raise ValueError("its checksum is wrong")
        classes = {cls.__name__: cls for cls in ESTIMATOR_CLASSES.values()}
        return TableModel(
            columns=[Column(**column) for column in state.pop("columns")],
            preparer=TablePreparer.from_state(state.pop("preparer")),
            estimator=classes[state["estimator"]["kind"]].from_state(state.pop("estimator")),
            **state,  # version 1 has none of the fields with a default
        )
    except TableError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise TableError(f"The model {path} is damaged ({error}). Copy or fit it again.") from None


def _compute_checksum(state: dict[str, Any]) -> str:
    """Return the SHA-256 of `state`. safetensors itself does not detect corrupted weights."""

    def hash_array(array: np.ndarray) -> Any:
        return array.shape, array.dtype.name, hashlib.sha256(array.tobytes()).hexdigest()

    return hashlib.sha256(json.dumps(state, default=hash_array).encode()).hexdigest()
