"""Permutation importance and partial dependence of a model's input columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.inspection import partial_dependence, permutation_importance

from .leakage import get_feature_slices
from .model import TableModel
from .scores import compute_log_loss, split_by_target

MAX_ROW_COUNT, MAX_CELL_COUNT, MAX_COLUMN_COUNT, REPEAT_COUNT = 2000, 500_000, 64, 5
MAX_DEPENDENCE_ROWS, GRID_SIZE, MAX_CATEGORY_COUNT = 300, 15, 12


@dataclass
class Importance:
    """The mean and standard deviation of the loss increase when `column` is permuted."""

    column: str
    mean: float
    deviation: float


class ColumnInspector(RegressorMixin, BaseEstimator):
    """Applies scikit-learn's inspection tools to the columns of `inputs`, on a bounded sample.

    The tools get a matrix of row indices with one column per table column, from which `predict`
    gathers prepared features. So a category's indicators move together, and rows are prepared once.
    """

    def __init__(self, model: TableModel, inputs: pd.DataFrame, actual: np.ndarray) -> None:
        slices = get_feature_slices(model.preparer)
        feature_count = max(features.stop for features in slices.values())
        size = min(len(actual), MAX_ROW_COUNT, max(100, MAX_CELL_COUNT // feature_count))
        rows = np.random.default_rng(0).choice(len(actual), size, replace=False)
        self.model, self.inputs, self.actual = model, inputs.iloc[rows], actual[rows]
        self.x_, self.predictor_ = model.preparer.transform(self.inputs), model.make_predictor(True)
        # In a wide table, only the columns with the largest first-layer weights are inspected.
        norms = _compute_weight_norms(model, self.x_)
        names = sorted(slices, key=lambda name: -norms[slices[name]].sum())[:MAX_COLUMN_COUNT]
        self.slices_ = {name: slices[name] for name in names}
        # The last column holds the row's own index, and is the source of all other features.
        self.indices_ = np.repeat(np.arange(size, dtype=float)[:, None], len(names) + 1, 1)

    def fit(self, X: Any, y: Any) -> Any:
        """Return self: the model is already fitted, but scikit-learn requires this method."""
        return self

    def predict(self, indices: np.ndarray) -> np.ndarray:
        """Return the outputs for rows whose columns come from the rows in `indices`."""
        indices = indices.astype(int)
        x, slices = self.x_[indices[:, -1]], list(self.slices_.values())
        for column in np.flatnonzero((indices[:, :-1] != indices[:, -1:]).any(0)):
            x[:, slices[column]] = self.x_[indices[:, column], slices[column]]
        return self.predictor_(x)

    def compute_importances(self) -> list[Importance]:
        """Return each column's increase in log loss or decrease in R2, largest first."""
        variance = split_by_target(self.actual).var(1)

        def score(_: Any, indices: np.ndarray, actual: np.ndarray) -> float:
            outputs = self.predict(indices)
            if self.model.classes:  # a label that the model never saw has probability 0
                return -compute_log_loss(actual, np.pad(outputs, [(0, 0), (0, 1)]))
            return -float(np.mean((actual - outputs) ** 2 / np.where(variance > 0, variance, 1)))

        result = permutation_importance(
            self, self.indices_, self.actual, scoring=score, n_repeats=REPEAT_COUNT, random_state=0
        )
        items = map(Importance, self.slices_, result.importances_mean, result.importances_std)
        return sorted(items, key=lambda item: -item.mean)

    def compute_dependence(self, name: str) -> tuple[pd.Series, np.ndarray]:
        """Return values of the column `name`, and the mean outputs, of shape (outputs, values)."""
        values = self.inputs[name].reset_index(drop=True).dropna()
        if values.dtype == "category":
            grid = values[values.isin(values.value_counts().index[:MAX_CATEGORY_COUNT])]
        else:
            ranks = np.linspace(0.02, 0.98, GRID_SIZE) * len(values)
            grid = values.sort_values().iloc[ranks.astype(int)]
        grid, column = grid.drop_duplicates().sort_values(), list(self.slices_).index(name)
        result = partial_dependence(
            self,
            self.indices_[:MAX_DEPENDENCE_ROWS],
            [column],
            custom_values={column: grid.index.to_numpy(float)},
            method="brute",
        )
        return grid, result.average


def _compute_weight_norms(model: TableModel, x: np.ndarray) -> np.ndarray:
    """Return the squared norm of the first-layer weights of each feature of `x`, once scaled."""
    if model.kind == "mlp":
        return np.square(model.estimator.coefs_[0]).sum(1) * x.var(0)
    network, norms = model.estimator.module_, np.zeros(x.shape[1])
    for member in network.members:
        weight = (member.layers[0].weight * member.scale).detach().numpy()
        features = np.take(network.architecture.columns, member.source_columns)
        np.add.at(norms, features, np.square(weight).sum(0))
    return norms
