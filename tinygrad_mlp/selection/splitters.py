"""Cross-validation splitters that scikit-learn lacks. Each is valid as a `cv` argument."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import model_selection
from sklearn.cluster import KMeans
from sklearn.utils import check_random_state, indexable
from sklearn.utils.multiclass import type_of_target

from ..estimators import TablePreparer
from ..estimators.folds import Split, validate_count


class ClusterStratifiedKFold(model_selection.BaseCrossValidator):
    """K folds, stratified by class and by k-means cluster of the encoded, standardized inputs.

    >>> X = [[0], [1], [100], [101]]
    >>> folds = ClusterStratifiedKFold(2, n_clusters=2, random_state=0).split(X)
    >>> [[X[row][0] >= 100 for row in test] for _, test in folds]
    [[False, True], [False, True]]

    Args:
        n_splits, n_clusters: the numbers of folds and of clusters.
        random_state: the seed of the clustering and the shuffling.
    """

    def __init__(self, n_splits: int = 5, *, n_clusters: int = 8, random_state: Any = None) -> None:
        self.n_splits = validate_count("n_splits", n_splits, 2)
        self.n_clusters, self.random_state = (
            validate_count("n_clusters", n_clusters, 1),
            random_state,
        )

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[Split]:
        X, y, groups = indexable(X, y, groups)
        if groups is not None:
            raise ValueError(
                "ClusterStratifiedKFold does not keep groups together. Use StratifiedGroupKFold."
            )
        points = TablePreparer().fit_transform(X.toarray() if hasattr(X, "toarray") else X)
        if len(points) < self.n_splits:
            raise ValueError(f"{len(points)} rows cannot fill {self.n_splits} folds.")
        rng = check_random_state(self.random_state)
        cluster_count = min(self.n_clusters, len({row.tobytes() for row in points}))
        keys = [
            rng.permutation(len(points)),
            KMeans(cluster_count, random_state=rng).fit_predict(points),
        ]
        if y is not None and type_of_target(y) in ("binary", "multiclass"):
            classes, class_indices = np.unique(np.ravel(y), return_inverse=True)
            if len(classes) * self.n_splits <= len(points):  # otherwise y is a regression target
                keys.append(class_indices)
        order = np.lexsort(keys)  # assigned round-robin, so each stratum is spread evenly
        for fold in range(self.n_splits):
            test = np.sort(order[fold :: self.n_splits])
            yield np.delete(np.arange(len(points)), test), test


class Bootstrap(model_selection.BaseCrossValidator):
    """Train on n rows drawn with replacement, and test on the rest: about 37%, "out of bag".

    With `groups`, whole groups are drawn.

    >>> train, test = next(Bootstrap(random_state=0).split(range(10)))
    >>> len(train), set(train) & set(test)
    (10, set())

    Args:
        n_splits, random_state: the number of bootstrap samples, and their seed.
    """

    def __init__(self, n_splits: int = 20, *, random_state: Any = None) -> None:
        self.n_splits, self.random_state = validate_count("n_splits", n_splits, 1), random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[Split]:
        X, y, groups = indexable(X, y, groups)
        rows = np.arange(X.shape[0] if hasattr(X, "shape") else len(X))
        unique_groups, group_indices = np.unique(
            rows if groups is None else groups, return_inverse=True
        )
        if len(unique_groups) < 2:
            raise ValueError("Bootstrap needs at least 2 rows or groups, to leave one out of bag.")
        rng = check_random_state(self.random_state)
        for _ in range(self.n_splits):
            draw_counts = np.ones(1, int)
            while draw_counts.all():  # redraw if no row is out of bag
                draw_counts = np.bincount(
                    rng.randint(len(unique_groups), size=len(unique_groups)),
                    minlength=len(unique_groups),
                )
            yield np.repeat(rows, draw_counts[group_indices]), rows[draw_counts[group_indices] == 0]
