"""Holdout splits and cross-validation folds that respect duplicates, groups and time order."""

import contextlib
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from ..estimators.folds import make_splits
from .limits import TableError

SplitKind = Literal["random", "group", "time"]
Indices = tuple[np.ndarray, np.ndarray]  # of the training rows and the held-out rows
SMALL_GROUP_COUNT = 50  # a table with fewer distinct rows counts as small
TIME_FOLD_COUNT, TIME_FOLD_FRACTION = 3, 0.15  # of the distinct times, per validation block
TIME_BLOCK_COUNT = 15  # consecutive rows are dependent, so their errors are estimated in blocks


def get_holdout_fraction(row_count: int) -> float:
    """Return the fraction to hold out: 20% of a small table, decreasing to 1% of a million rows.

    >>> [get_holdout_fraction(row_count) for row_count in (300, 10_000, 1_000_000)]
    [0.2, 0.1, 0.01]
    """
    return min(0.2, 10 / math.sqrt(row_count))


def group_duplicates(
    rows: pd.DataFrame, inputs: list[str], y: np.ndarray, is_classification: bool
) -> tuple[np.ndarray, int]:
    """Return a group id per row, shared by duplicates, and the number of repeated rows.

    Rows are duplicates if their `inputs` and `y` are equal. Identifier columns are ignored.
    """
    input_ids = _factorize_rows(rows[inputs])
    row_ids = _factorize_rows(pd.DataFrame(y).assign(inputs=input_ids))
    # Rows that differ only in class share a group too. If split, the training row would
    # contradict the test row and bias the test score downward.
    groups = input_ids if is_classification else row_ids
    # With few input combinations, distinct samples collide, so compare identifiers too.
    is_low_cardinality = (
        input_ids.max() < SMALL_GROUP_COUNT
        and math.prod(rows[inputs].nunique().tolist()) <= SMALL_GROUP_COUNT
    )
    if is_low_cardinality and (full_row_ids := _factorize_rows(rows)).max() > row_ids.max():
        groups = row_ids = full_row_ids
    return groups, len(y) - int(row_ids.max()) - 1


def _factorize_rows(frame: pd.DataFrame) -> np.ndarray:
    # Adding zero turns -0.0 into 0.0, which is equal to it but hashes differently.
    columns = {
        name: column + 0.0 if column.dtype == float else column for name, column in frame.items()
    }
    hashes = pd.util.hash_pandas_object(pd.DataFrame(columns, copy=False), index=False)
    return pd.factorize(hashes)[0]


@dataclass
class Splitter:
    """Divides rows in the same way for the test set, the search's folds and early stopping.

    Attributes:
        kind: "time" holds out the highest group ids; the others hold out random groups.
        groups: a group id per row. A group is never divided.
        strata: a class index per row, or zeros. Each stratum keeps a training row.
    """

    kind: SplitKind
    groups: np.ndarray
    strata: np.ndarray

    def select_rows(self, indices: np.ndarray) -> Splitter:
        return Splitter(self.kind, self.groups[indices], self.strata[indices])

    def assign_units(self) -> np.ndarray:
        """Return an id per row, shared by dependent rows: a group, or a block of times."""
        ranks = np.unique(self.groups, return_inverse=True)[1]
        return ranks * TIME_BLOCK_COUNT // (ranks.max() + 1) if self.kind == "time" else ranks

    def split_holdout(self, rng: np.random.Generator) -> Indices:
        """Return the indices of a training set and a holdout set."""
        group_ids = np.unique(self.groups)
        # The precision of a score depends on the number of independent units, not of rows.
        fraction = get_holdout_fraction(len(self.groups if self.kind == "random" else group_ids))
        if self.kind == "time":
            # The last distinct times may be sparse, so also hold out a minimum share of the rows.
            row_start = np.sort(self.groups)[-max(2, round(fraction * len(self.groups) / 2))]
            start = min(group_ids[-max(1, round(fraction * len(group_ids)))], row_start)
            is_late = self.groups >= max(start, group_ids[(len(group_ids) + 1) // 2 - 1] + 1)
            train, test = self._add_missing_strata(*map(np.flatnonzero, (~is_late, is_late)))
        else:
            train, test = self._split_groups(fraction, rng)
        if not len(test):
            raise TableError(
                f"A {self.kind} split leaves no row to hold out, since training needs every "
                "class. Add rows, merge rare classes, or pass --split random."
            )
        return train, test

    def sample_rows(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return the indices of a stratified sample of about `size` rows."""
        row_count = len(self.groups)
        groups = self.groups if self.kind == "random" else np.arange(row_count)
        return Splitter("random", groups, self.strata)._split_groups(1 - size / row_count, rng)[0]

    def make_folds(self, max_count: int, seed: int) -> list[Indices]:
        """Return up to `max_count` folds. In a time split, each trains on the rows before it."""
        group_ids = np.unique(self.groups)
        folds: list[Indices] = []
        if self.kind == "time":
            size = max(1, round(TIME_FOLD_FRACTION * len(group_ids)))
            ranks = np.searchsorted(group_ids, self.groups)
            folds = [
                (np.flatnonzero(ranks < start), np.flatnonzero((ranks - start) // size == 0))
                for start in range(len(group_ids) - TIME_FOLD_COUNT * size, len(group_ids), size)
                if start > 0
            ]
        else:
            count = int(np.clip(len(group_ids) // 2, 2, max_count))
            is_stratified = bool(self.strata.any())
            with contextlib.suppress(ValueError):  # too few groups: reported below
                folds = make_splits(count, None, self.strata, self.groups, is_stratified, seed)
        folds = [self._add_missing_strata(*fold) for fold in folds]
        if not (folds := [(train, test) for train, test in folds if len(test)]):
            raise TableError(
                f"A {self.kind} split leaves no row to validate on, since training needs "
                "every class. Add rows, merge rare classes, or pass --hidden."
            )
        return folds

    def _add_missing_strata(self, train: np.ndarray, test: np.ndarray) -> Indices:
        """Move the earliest row of each stratum that `train` lacks into it, and out of `test`."""
        rows = np.flatnonzero(~np.isin(self.strata, self.strata[train]))
        rows = rows[np.argsort(self.groups[rows], kind="stable")]
        moved = rows[np.unique(self.strata[rows], return_index=True)[1]]
        return (
            (np.union1d(train, moved), np.setdiff1d(test, moved)) if len(moved) else (train, test)
        )

    def _split_groups(self, fraction: float, rng: np.random.Generator) -> Indices:
        """Hold out `fraction` of the groups, stratified by the stratum of their first row."""
        groups, strata = self.groups, self.strata
        shuffled = rng.permutation(len(groups))
        if self.kind == "group":  # visit whole groups, so that few of them cover all the strata
            shuffled = np.argsort(rng.permutation(groups.max() + 1)[groups], kind="stable")
        reserved_groups = groups[shuffled[np.unique(strata[shuffled], return_index=True)[1]]]
        group_ids, first_rows = np.unique(groups, return_index=True)
        order = np.lexsort([rng.permutation(len(group_ids)), strata[first_rows]])
        candidates = group_ids[order][~np.isin(group_ids[order], reserved_groups)]
        count = min(len(candidates), max(2, round(fraction * len(group_ids))))
        holdout_groups = candidates[
            ((np.arange(count) + 0.5) * len(candidates) / max(count, 1)).astype(int)
        ]
        is_held_out = np.isin(groups, holdout_groups)
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
