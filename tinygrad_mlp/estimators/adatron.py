"""The Adatron: a maximum-margin classifier."""

import math
import warnings
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..creation import from_numpy
from .constraints import (
    AUTO,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_INTEGER,
    Constraints,
    Interval,
    StrOptions,
)
from .margin_solver import MarginSolver
from .neurons import BaseNeuronClassifier

MAX_KERNEL_ROW_COUNT = 15_000  # the Gram matrix then takes 1.8 GB
BLOCK_ROW_COUNT = 4096  # rows per kernel evaluation in prediction
BLOCK_ELEMENT_COUNT = 2**15  # of an RBF Gram matrix, computed at a time in the CPU cache


class Adatron(BaseNeuronClassifier):
    """Maximizes the margin online: `alpha = max(0, alpha + rate * (1 - g))`.

    `g` is a sample's net input times its label, -1 or 1. The solution is that of an SVM.
    Inputs are not scaled, since that would change the margin.

    >>> model = Adatron().fit([[1000], [1001], [1005], [1009]], [0, 0, 1, 1])
    >>> model.support_.tolist(), round(model.margin_, 2)
    ([1, 2], 2.0)

    Args:
        kernel: "linear", "rbf", "poly", or a function from two sets of rows to their Gram matrix.
        gamma, degree, coef0: as in scikit-learn's SVC.
        C: the upper bound on alpha. "auto" uses a hard margin if the classes are separable: by a
            hyperplane for the linear kernel, and by the soft margin for the others.
        learning_rate: between 0 and 2, as a fraction of the step that would bring `g` to 1.
        max_iter: the maximum number of epochs.
        tol: stop when every KKT violation is below this.
        shuffle, random_state: shuffling and its seed, for the linear kernel. The other kernels
            always update the sample with the largest violation.

    Attributes:
        support_, support_vectors_: the rows whose alpha is above 0.
        dual_coef_: for each neuron, their alphas times their labels.
        coef_, intercept_: the weights, for the linear kernel, and the biases.
        margin_: the distance from the boundary to `g = 1`. An array for more than two classes.
        C_: each neuron's bound on alpha, which is infinite for a hard margin.
        history_: for each epoch, the total "errors" and the minimum "margin" over the samples.
    """

    _parameter_constraints: ClassVar[Constraints] = {
        **BaseNeuronClassifier._parameter_constraints,
        "kernel": [StrOptions({"linear", "rbf", "poly"}), callable],
        "C": [AUTO, Interval(Real, 0, np.inf, closed="right")],
        "gamma": [StrOptions({"scale"}), POSITIVE],
        "degree": [POSITIVE_INTEGER],
        "coef0": [NON_NEGATIVE],
        "learning_rate": [Interval(Real, 0, 2, closed="neither")],
        "tol": [POSITIVE],
    }

    def __init__(
        self,
        kernel: Any = "linear",
        *,
        C: float | str = "auto",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 1.0,
        learning_rate: float = 1.0,
        max_iter: int = 1000,
        tol: float = 1e-3,
        shuffle: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.kernel, self.C, self.gamma, self.degree, self.coef0 = kernel, C, gamma, degree, coef0
        self.learning_rate, self.max_iter, self.tol = learning_rate, max_iter, tol
        self.shuffle, self.random_state = shuffle, random_state

    def _train(self, X: np.ndarray, signs: np.ndarray, seed: np.ndarray) -> None:
        is_gram = self.kernel != "linear"
        if is_gram and len(X) > MAX_KERNEL_ROW_COUNT:
            raise ValueError(
                f"A kernel Adatron compares every pair of rows, and takes at most "
                f"{MAX_KERNEL_ROW_COUNT:,}, not {len(X):,}. Use a sample of them, or MLPClassifier."
            )
        # Linear and RBF margins are translation invariant, and centering reduces rounding error.
        self._origin = X.mean(0) * (self.kernel in ("linear", "rbf"))
        rows = X - self._origin
        self._gamma: Any = (
            1 / (rows.var() * X.shape[1] or 1) if self.gamma == "scale" else self.gamma
        )
        if is_gram:
            rows = np.array(self._compute_gram(X, X), float, order="C", copy=None)
        mean_square = float(rows.trace() if is_gram else np.vdot(rows, rows)) / len(X) or 1.0
        if self.kernel != "rbf":  # whose diagonal is 1
            rows = np.divide(rows, mean_square if is_gram else math.sqrt(mean_square), order="C")
        settings = self.learning_rate, self.max_iter, float(self.tol), seed

        def solve(column: np.ndarray, max_alpha: float) -> MarginSolver:
            neuron = MarginSolver(rows, is_gram, column.copy(), max_alpha)
            neuron.solve(*settings)
            return neuron

        # The soft margin of "auto" is SVC's C=1, for unit-variance inputs or a unit diagonal.
        neurons = []
        for column in signs.T:
            if self.C != "auto":
                neuron = solve(column, float(self.C) * mean_square)
            elif is_gram:  # a kernel can separate noise too, so the soft margin decides
                neuron = solve(column, 1.0)
                if not neuron.error_counts[-1]:
                    neuron.max_alpha, neuron.converged = math.inf, False
                    neuron.solve(*settings)
            elif (neuron := solve(column, math.inf)).error_counts[-1]:
                neuron = solve(column, float(rows.shape[1]))
            neurons.append(neuron)

        weights = np.array([neuron.alpha * neuron.signs for neuron in neurons]) / mean_square
        self.support_ = np.flatnonzero(weights.any(0))
        self.support_vectors_, self.dual_coef_ = X[self.support_], weights[:, self.support_]
        self.intercept_ = np.array([neuron.bias for neuron in neurons])
        self.__dict__.pop("coef_", None)
        if not is_gram:
            self.coef_ = np.array([neuron.weights for neuron in neurons]) / math.sqrt(mean_square)
            self.intercept_ -= self.coef_ @ self._origin
        margins = np.array([neuron.margin for neuron in neurons]) * math.sqrt(mean_square)
        self.margin_ = margins if len(margins) > 1 else float(margins[0])
        self.C_ = np.array([neuron.max_alpha for neuron in neurons]) / mean_square
        self.history_ = {
            "errors": _stack_histories([neuron.error_counts for neuron in neurons]).sum(0).tolist(),
            "margin": (
                _stack_histories([neuron.min_margins for neuron in neurons]).min(0)
                * mean_square**0.5
            ).tolist(),
        }
        self.converged_ = all(neuron.converged for neuron in neurons)
        if not self.converged_:
            warnings.warn(
                "The Adatron did not converge to the maximum margin. If the classes overlap, "
                "lower C. Otherwise scale the inputs, or raise max_iter.",
                ConvergenceWarning,
                stacklevel=4,
            )

    def _compute_gram(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        if callable(self.kernel):
            return self.kernel(left, right)
        if self.kernel == "poly":
            return (self._gamma * left @ right.T + self.coef0) ** self.degree
        # One matrix product gives the exponents, -gamma * |left - right|**2.
        left, right = ((rows - self._origin) * math.sqrt(self._gamma) for rows in (left, right))
        left = np.column_stack([2 * left, -np.square(left).sum(1), np.ones(len(left))])
        right = np.column_stack([right, np.ones(len(right)), -np.square(right).sum(1)])
        gram, block_size = np.empty((len(left), len(right))), 1 + BLOCK_ELEMENT_COUNT // len(right)
        for start in range(
            0, len(left), block_size
        ):  # a tensor's exp is vectorized, unlike NumPy's
            block = slice(start, start + block_size)
            gram[block] = from_numpy(left[block] @ right.T).exp().numpy()
        return gram

    def _compute_net_inputs(self, X: np.ndarray) -> np.ndarray:
        if hasattr(self, "coef_"):
            return super()._compute_net_inputs(X)
        blocks = (X[start : start + BLOCK_ROW_COUNT] for start in range(0, len(X), BLOCK_ROW_COUNT))
        net_inputs = [
            self._compute_gram(block, self.support_vectors_) @ self.dual_coef_.T for block in blocks
        ]
        return np.concatenate(net_inputs) + self.intercept_


def _stack_histories(histories: list[list[float]]) -> np.ndarray:
    """Stack `histories`, padding the shorter ones with their last value."""
    epochs = max(map(len, histories))
    return np.array([curve + curve[-1:] * (epochs - len(curve)) for curve in histories])
