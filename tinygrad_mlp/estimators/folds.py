"""Cross-validation folds for a `cv` argument."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np
from sklearn import model_selection
from sklearn.utils.multiclass import check_classification_targets

Split = tuple[np.ndarray, np.ndarray]


def validate_count(name: str, value: Any, minimum: int) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer, {minimum} or more, not {value!r}.")
    return int(value)


def make_splits(
    cv: Any, X: Any, y: Any, groups: Any, is_classification: bool, seed: int
) -> list[Split]:
    """Return the splits of `cv`. An integer gives shuffled, stratified, group-aware folds."""
    if not isinstance(cv, int | np.integer):
        return list(
            model_selection.check_cv(cv, y, classifier=is_classification).split(X, y, groups)
        )
    rows, labels = np.arange(len(y)), np.asarray(y)
    train_only_rows, should_stratify = rows[:0], is_classification and labels.size == len(labels)
    if should_stratify:
        check_classification_targets(labels)
        classes, labels, counts = np.unique(labels.ravel(), return_inverse=True, return_counts=True)
        if (counts < cv).any():
            warnings.warn(
                f"The classes {classes[counts < cv].tolist()[:20]} have fewer rows than the {cv} "
                "folds, so their scores are unreliable. A class of one row is never tested.",
                stacklevel=4,
            )
        is_train_only = counts[labels] == 1
        if groups is not None:
            # A class that lies within one group cannot be in both training and test sets.
            pairs = np.unique([labels, np.unique(groups, return_inverse=True)[1]], axis=1)
            is_train_only = np.isin(groups, np.asarray(groups)[np.bincount(pairs[0])[labels] == 1])
        train_only_rows, rows = rows[is_train_only], rows[~is_train_only]
    # Groups are sorted by class and size and assigned round-robin, without a Python loop.
    _, first_rows, group_indices = np.unique(
        rows if groups is None else np.asarray(groups)[rows], return_index=True, return_inverse=True
    )
    if len(first_rows) < validate_count("cv", cv, 2):
        raise ValueError(
            f"{cv} folds need at least {cv} samples or groups to test on, not {len(first_rows)}."
        )
    keys = [np.random.default_rng(seed).permutation(len(first_rows)), -np.bincount(group_indices)]
    order = np.lexsort([*keys, labels[rows[first_rows]]] if should_stratify else keys)
    fold_indices = (np.argsort(order) % cv)[group_indices]
    return [
        (np.union1d(rows[fold_indices != fold], train_only_rows), rows[fold_indices == fold])
        for fold in range(cv)
    ]
