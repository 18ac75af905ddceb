"""Trains the searched network and the ensemble, and compares them on the training rows."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.feature_selection import f_classif

from ..estimators import TablePreparer
from ..selection import Diagnosis, TopologySearch
from ..selection.diagnosis import diagnose_scores
from ..selection.trials import score_baseline
from ..training import History
from ..training.progress import should_show_progress
from . import scores
from .model import ESTIMATOR_CLASSES, TableModel
from .splitting import SMALL_GROUP_COUNT, Indices, Splitter

MAX_SEARCH_ROWS = 30_000  # a larger table is searched on a sample
EARLY_STOPPING_MIN_ROWS = 10_000  # from this size, one validation set replaces the folds
MAX_FIVE_FOLD_GROUP_COUNT = 2000  # the search uses three folds for more, to save time
MEMBER_COUNT = 5
# An embedding memorizes noise if a column has many categories with few rows in each.
MIN_SPARSE_CATEGORY_COUNT, MAX_SPARSE_CATEGORY_SIZE, MAX_P_VALUE = 20, 50, 0.001


@dataclass
class Candidate:
    """A trained model, and the evidence about it from the training rows.

    Attributes:
        history: the losses of a network by epoch. None for an ensemble.
        diagnosis: None if no rows could be held out.
        search: the search that selected a network's hidden layers, if any.
        losses: the loss of each validation row, by a model that did not train on it.
    """

    model: TableModel
    history: History | None
    diagnosis: Diagnosis | None
    search: TopologySearch | None = None
    losses: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))


@dataclass
class Choice:
    """Why `fit_table` kept the network or the ensemble.

    Attributes:
        reason: a sentence for the summary.
        losses: if both were trained, the validation loss of "mlp" and of "ensemble".
        standard_error: that of the difference between the two `losses`.
    """

    reason: str
    losses: dict[str, float] = dataclasses.field(default_factory=dict)
    standard_error: float | None = None


@dataclass
class Trainer:
    """Trains and validates candidates. It holds the training rows only, never the test rows.

    Attributes:
        template: the model's metadata, and the preparer that encoded `inputs` as `x`.
        y: the target values, or indices into `template.classes`.
        can_split: false for a truth table, all of whose rows are needed to train.
        notes: the list to which messages for the user are appended.
    """

    template: TableModel
    inputs: pd.DataFrame
    x: np.ndarray
    y: np.ndarray
    splitter: Splitter
    can_split: bool
    seed: int
    progress: bool | None
    rng: np.random.Generator
    notes: list[str]

    @property
    def is_large(self) -> bool:
        return self.can_split and len(self.y) >= EARLY_STOPPING_MIN_ROWS

    @functools.cached_property
    def holdout_split(self) -> Indices:
        return self.splitter.split_holdout(self.rng)

    @functools.cached_property
    def validation_splits(self) -> list[Indices]:
        """The splits on which the ensemble's members train, and both models are validated."""
        if not self.can_split:
            return [(np.arange(len(self.y)),) * 2]
        if self.is_large:
            return [self.holdout_split]
        # The search's own folds would favour the network that was selected on them.
        return self.splitter.make_folds(MEMBER_COUNT, self.seed + 1)

    @functools.cached_property
    def validation_rows(self) -> np.ndarray:
        return np.concatenate([validation for _, validation in self.validation_splits])

    def search_topology(self, strategy: str, max_time: float, max_units: int) -> TopologySearch:
        """Run `strategy` on layers of up to `max_units`, and start no fit after `max_time`."""
        rows = self._sample_rows(np.arange(len(self.y)))
        if len(rows) < len(self.y):
            self.notes.append(f"The search used a sample of {len(rows):,} training rows.")
        splitter, folds = self.splitter.select_rows(rows), [(rows, rows)] * 3
        if self.can_split:
            group_count = len(np.unique(splitter.groups))
            is_medium = SMALL_GROUP_COUNT <= group_count <= MAX_FIVE_FOLD_GROUP_COUNT
            folds = splitter.make_folds(5 if is_medium else 3, self.seed)
        search = TopologySearch(
            self._create_network(),
            strategy,
            cv=folds,
            # A truth table needs the smallest network that fits, not the most confident one.
            scoring=scores.make_proper_scorer(self.y[rows]) if self.can_split else None,
            max_units=max_units,
            max_time=max_time,
            refit=False,
            random_state=self.seed,
            progress=self.progress,
        ).fit(self.x[rows], self.y[rows])
        if search.stop_reason_ == "interrupted":
            raise KeyboardInterrupt
        if search.stop_reason_ == "max_time":
            self.notes.append(
                f"The search ran out of its {max_time:g} s, so a repeat may choose differently. "
                "--max-time gives it longer."
            )
        return search

    def validate_network(self, search: TopologySearch | None, hidden: Sequence[int]) -> Candidate:
        """Validate the network that `search` selected or, with no search, one of `hidden` layers.

        Unless the table is large, the result is the last fold's network: see `refit_network`.
        """
        parameters = search.best_params_ if search else {"hidden_layer_sizes": tuple(hidden)}
        network, x, y = self._create_network().set_params(**parameters), self.x, self.y
        if not self.can_split:
            model = dataclasses.replace(self.template, estimator=network)
            return Candidate(model, network.fit(x, y).history_, None, search)
        if self.is_large:
            network.set_params(early_stopping="auto", verbose=should_show_progress(self.progress))
        splits, fold_losses = self.validation_splits if search else [self.holdout_split], []
        for train, rows in splits:
            estimator = clone(network).fit(x[train], y[train], X_val=x[rows], y_val=y[rows])
            model = dataclasses.replace(
                self.template, estimator=estimator.set_params(verbose=False)
            )
            fold_losses.append(self._compute_losses(rows, model.predict_prepared(x[rows])))
        rows, losses = np.concatenate([rows for _, rows in splits]), np.concatenate(fold_losses)
        diagnosis = self._diagnose_model(model, train, rows, losses)
        return Candidate(model, estimator.history_, diagnosis, search, losses)

    def refit_network(self, candidate: Candidate) -> Candidate:
        """Train the network of `candidate` on all rows, unless it stopped early or saw them all."""
        if self.can_split and not self.is_large:
            candidate.model.estimator = clone(candidate.model.estimator).fit(self.x, self.y)
        return candidate

    def train_ensemble(self) -> Candidate:
        """Train an ensemble. Leave out unrelated category columns if that lowers its loss."""
        candidates = [self._train_members(self.inputs)]
        names = [name for name, column in self.inputs.items() if self._seems_unrelated(column)]
        if self.can_split and 0 < len(names) < self.inputs.shape[1]:
            candidates.append(self._train_members(self.inputs.drop(columns=names)))
        return min(candidates, key=lambda candidate: candidate.losses.sum())

    def _seems_unrelated(self, column: pd.Series) -> bool:
        """Whether `column` has sparse categories, among which ANOVA finds no different targets."""
        min_count = max(MIN_SPARSE_CATEGORY_COUNT, len(column) / MAX_SPARSE_CATEGORY_SIZE)
        if column.dtype != "category" or column.nunique() < min_count:
            return False
        rows = self._sample_rows(np.arange(len(self.y)))
        y = self.y[rows].reshape(len(rows), -1)
        targets = y == np.unique(y) if self.template.classes else y - y.mean(0)
        p_values = f_classif(targets.astype(float), column.cat.codes.iloc[rows])[1]
        return not (p_values < MAX_P_VALUE / len(p_values)).any()

    def _train_members(self, inputs: pd.DataFrame) -> Candidate:
        """Train a member on each of the `validation_splits`, or all members on the only one."""
        splits = self.validation_splits
        # Forward folds omit the latest rows, so their members only set the training's length and
        # the calibration. The members that are kept train on all rows.
        if is_forward := self.splitter.kind == "time" and not self.is_large:
            splits = splits + [(np.arange(len(self.y)), np.arange(0))] * MEMBER_COUNT
        elif len(splits) == 1:
            splits = splits * MEMBER_COUNT
        ensemble = ESTIMATOR_CLASSES["ensemble", self.template.task](
            cv=splits,
            preparer=TablePreparer(keep=list(inputs)),
            random_state=self.seed,
            progress=self.progress,
        ).fit(inputs, self.y)
        if is_forward:
            ensemble.module_.members = ensemble.module_.members[-MEMBER_COUNT:]
        model = dataclasses.replace(self.template, preparer=ensemble.preparer_, estimator=ensemble)
        if not self.can_split:
            return Candidate(model, None, None)
        rows = self.validation_rows
        losses = self._compute_losses(rows, ensemble.oof_predictions_[rows])
        diagnosis = self._diagnose_model(model, splits[-1][0], rows, losses)
        return Candidate(model, None, diagnosis, None, losses)

    def compare_candidates(self, network: Candidate, ensemble: Candidate) -> tuple[bool, Choice]:
        """Return whether the loss of `network` is within one standard error of `ensemble`'s."""
        units = self.splitter.select_rows(self.validation_rows).assign_units()
        error = compute_clustered_error(network.losses - ensemble.losses, units)
        losses = {item.model.kind: float(item.losses.mean()) for item in (network, ensemble)}
        is_within_error = losses["mlp"] - losses["ensemble"] <= error
        verdict = (
            "small network, since it is better than the ensemble or within"
            if is_within_error
            else "ensemble, since it beats the small network by more than"
        )
        metric = "log loss" if self.template.classes else "MSE over the target's variance"
        reason = (
            f"Kept the {verdict} one standard error ({error:.2g}). On {len(units):,} validation "
            f"rows, the {metric} is {losses['mlp']:.3g} for the network and "
            f"{losses['ensemble']:.3g} for the ensemble."
        )
        return is_within_error, Choice(reason, losses, error)

    def _create_network(self) -> Any:
        estimator_class = ESTIMATOR_CLASSES["mlp", self.template.task]
        return estimator_class(early_stopping=False, random_state=self.seed)

    def _sample_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return about MAX_SEARCH_ROWS of `rows`, or all of them if there are at most 20% more."""
        if len(rows) <= 1.2 * MAX_SEARCH_ROWS or not self.can_split:
            return rows
        return rows[self.splitter.select_rows(rows).sample_rows(MAX_SEARCH_ROWS, self.rng)]

    def _compute_losses(self, rows: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Return each row's log loss, or its squared error over the targets' variance."""
        if self.template.classes:
            return scores.compute_row_log_losses(self.y[rows], outputs)
        errors = (outputs - self.y[rows]) / scores.compute_target_scale(self.y)
        return np.square(errors).reshape(len(rows), -1).mean(1)

    def _diagnose_model(
        self, model: TableModel, train: np.ndarray, rows: np.ndarray, losses: np.ndarray
    ) -> Diagnosis:
        """Diagnose `model` from its loss on `train`, and the `losses` of the validation `rows`."""
        train = self._sample_rows(train)
        train_outputs = model.predict_frame(self.inputs.iloc[train])
        scorer = scores.make_proper_scorer(self.y)
        return diagnose_scores(
            model.estimator,
            scorer,
            -self._compute_losses(train, train_outputs).mean(),
            -losses.mean(),
            score_baseline(model.estimator, scorer, self.y[train], self.y[train]),
            score_baseline(model.estimator, scorer, self.y[train], self.y[rows]),
        )


def compute_clustered_error(values: np.ndarray, units: np.ndarray) -> float:
    """Return the standard error of the mean of `values`, which are dependent within `units`.

    >>> values = np.array([1.0, 1, 3, 3])
    >>> [round(compute_clustered_error(values, units), 3) for units in ([0, 1, 2, 3], [0, 0, 1, 1])]
    [0.577, 1.0]
    """
    sums = np.bincount(np.unique(units, return_inverse=True)[1], values - values.mean())
    return math.sqrt(np.square(sums).sum() * len(sums) / max(len(sums) - 1, 1)) / len(values)
