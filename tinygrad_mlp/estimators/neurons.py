"""Perceptron and Adaline: single-layer networks trained online, one sample at a time."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from ..errors import DivergenceError
from . import validation
from .constraints import AUTO, NON_NEGATIVE, POSITIVE, POSITIVE_INTEGER, Constraints, StrOptions
from .scaling import ColumnStatistics
lazy from . import neuron_kernels

CONVERGED_EPOCH_COUNT = 3  # consecutive epochs with a loss change below tol that stop Adaline


class BaseNeuronClassifier(ClassifierMixin, BaseEstimator):
    """Base class: one neuron for two classes, otherwise one per class (one-vs-rest)."""

    _parameter_constraints: ClassVar[Constraints] = {
        "max_iter": [POSITIVE_INTEGER],
        "shuffle": ["boolean"],
        "random_state": ["random_state"],
    }
    history_: dict[str, list[float]]

    @validation.restore_on_error
    def fit(self, X: Any, y: Any) -> Self:
        """Train from scratch on `X`, of shape (n_samples, n_features), and the labels `y`."""
        self._validate_params()
        X, y = validation.validate_training_data(self, X, y, reset=True)
        validation.check_labels(y)
        self.classes_ = validation.find_classes(y)
        positive_classes = self.classes_[1:] if len(self.classes_) == 2 else self.classes_
        signs = np.where(y[:, None] == positive_classes, 1.0, -1.0)
        seed = np.full(int(self.shuffle), validation.make_seed(self.random_state), np.int64)
        self._train(X.astype(float, copy=False), signs, seed)
        self.n_iter_ = len(self.history_["errors"])
        return self

    def _train(self, X: np.ndarray, signs: np.ndarray, seed: np.ndarray) -> None:
        """Train on `signs`, a column for each neuron. `seed` is empty without `shuffle`."""
        raise NotImplementedError

    def _compute_net_inputs(self, X: np.ndarray) -> np.ndarray:
        return X @ self.coef_.T + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def decision_function(self, X: Any) -> np.ndarray:
        """Return each neuron's net input for `X`. If binary, a positive value is `classes_[1]`."""
        net_inputs = self._compute_net_inputs(validation.validate_prediction_data(self, X))
        return net_inputs[:, 0] if len(self.classes_) == 2 else net_inputs

    def predict(self, X: Any) -> np.ndarray:
        """Return the class with the largest net input for each row of `X`."""
        net_inputs = self.decision_function(X)
        return self.classes_[
            (net_inputs > 0).astype(int) if net_inputs.ndim == 1 else net_inputs.argmax(1)
        ]


class _DesignMatrix:
    """The design matrix `x`: optionally standardized and whitened, with a bias column."""

    def __init__(self, X: np.ndarray, scale: bool, decorrelate: bool = False) -> None:
        self.mean, self.scale, self.whitening = np.zeros(X.shape[1]), np.ones(X.shape[1]), None
        self.x = np.ones((len(X), X.shape[1] + 1))
        if scale:
            statistics = ColumnStatistics.from_rows(X, None)
            self.mean, self.scale = statistics.mean, statistics.scale
        X = np.subtract(X, self.mean, out=self.x[:, :-1])
        X *= ~statistics.is_constant / self.scale if scale else 1
        if scale and decorrelate:
            _, singular_values, axes = np.linalg.svd(X / np.sqrt(len(X)), full_matrices=False)
            is_kept = singular_values > 1e-6
            self.whitening = axes[is_kept] / singular_values[is_kept, None]
            self.x = np.column_stack([X @ self.whitening.T, np.ones(len(X))])

    def unscale_weights(self, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coef = (w[:, :-1] if self.whitening is None else w[:, :-1] @ self.whitening) / self.scale
        return coef, w[:, -1] - coef @ self.mean


class Perceptron(BaseNeuronClassifier):
    """Rosenblatt's rule, `w += rate * (target - output) * x`, with outputs of -1 and 1.

    It updates only on misclassified samples, and stops when there are none. On overlapping classes
    it stops once the error count stalls, and keeps the epoch with fewest errors.

    >>> X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> [Perceptron(random_state=0).fit(X, y).converged_ for y in ([0, 0, 0, 1], [0, 1, 1, 0])]
    [True, False]

    Args:
        learning_rate: the `rate` of the update rule.
        max_iter: the maximum number of epochs.
        n_iter_no_change: stop after this many epochs without fewer errors. "auto" is at least 5,
            more for fewer rows, and far more for classes that are nearly separated.
        shuffle, random_state: whether to shuffle the samples in each epoch, and the seed.
        scale: train on standardized inputs. `coef_` and `intercept_` apply to unscaled inputs.

    Attributes:
        history_: "errors", the number of misclassified rows after each epoch.
    """

    _parameter_constraints: ClassVar[Constraints] = {
        **BaseNeuronClassifier._parameter_constraints,
        "learning_rate": [POSITIVE],
        "n_iter_no_change": [AUTO, POSITIVE_INTEGER],
        "scale": ["boolean"],
    }

    def __init__(
        self,
        learning_rate: float = 0.5,
        *,
        max_iter: int = 1000,
        n_iter_no_change: int | str = "auto",
        shuffle: bool = True,
        scale: bool = True,
        random_state: Any = None,
    ) -> None:
        self.learning_rate, self.max_iter = learning_rate, max_iter
        self.n_iter_no_change = n_iter_no_change
        self.shuffle, self.scale, self.random_state = shuffle, scale, random_state

    def _train(self, X: np.ndarray, signs: np.ndarray, seed: np.ndarray) -> None:
        design, rate = _DesignMatrix(X, self.scale), float(self.learning_rate)
        best_weights = w = np.zeros((signs.shape[1], design.x.shape[1]))
        errors: list[float] = []
        order, mse = np.arange(len(X)), np.empty(1)
        min_error_count, stall_count = len(X), 0
        while len(errors) < self.max_iter:
            error_count = neuron_kernels.run_delta_epoch(
                design.x, signs, order, seed, w, rate, neuron_kernels.SIGN, mse
            )
            errors.append(error_count)
            stall_count = 0 if error_count < min_error_count else stall_count + 1
            if error_count <= min_error_count:
                best_weights, min_error_count = w.copy(), error_count
            if not error_count:
                # Undoing the scaling could round a row on the boundary to either side.
                distances = np.abs(design.x @ w.T)
                row, neuron = np.unravel_index(distances.argmin(), distances.shape)
                if not self.scale or distances[row, neuron] > 1e-9 * rate:
                    break
                w[neuron] += rate * signs[row, neuron] * design.x[row]
            elif stall_count >= self._get_stall_limit(len(X), min_error_count):
                break
        self.coef_, self.intercept_ = design.unscale_weights(best_weights)
        self.history_, self.converged_ = {"errors": errors}, not min_error_count

    def _get_stall_limit(self, row_count: int, error_count: int) -> int:
        if self.n_iter_no_change != "auto":
            return int(self.n_iter_no_change)
        if error_count <= 2:
            return self.max_iter
        # As in the perceptron's mistake bound, the updates needed grow as an inverse square.
        sample_count = min(max(4000, 100 * (row_count / error_count) ** 2), 2e6)
        return max(int(sample_count / row_count), 5)


class Adaline(BaseNeuronClassifier):
    """The delta rule, `w += rate * (target - f(net)) * f'(net) * x`.

    With the identity for f it is Widrow and Hoff's LMS, and reaches the least-squares weights for
    targets of -1 and 1. A logistic unit has targets of 0 and 1.

    >>> model = Adaline(random_state=0).fit([[0], [1], [2], [3]], ["low", "low", "high", "high"])
    >>> model.coef_.round(2).tolist(), model.intercept_.round(2).tolist()
    ([[-0.8]], [1.2])

    Args:
        learning_rate: a constant rate oscillates around the minimum. "auto" starts at the largest
            stable rate, and halves it after each epoch that does not lower the loss.
        activation: "identity", "logistic" or "tanh".
        max_iter: the maximum number of epochs.
        tol: stop when the loss has changed by less than this for three consecutive epochs.
        shuffle, random_state: whether to shuffle the samples in each epoch, and the seed.
        scale: train on whitened inputs, which converges faster. `coef_` and `intercept_` apply to
            unscaled inputs.

    Attributes:
        history_: "loss", the mean squared error after each epoch, and "errors".
    """

    _parameter_constraints: ClassVar[Constraints] = {
        **BaseNeuronClassifier._parameter_constraints,
        "learning_rate": [POSITIVE, AUTO],
        "activation": [StrOptions({"identity", "logistic", "tanh"})],
        "tol": [NON_NEGATIVE],
        "scale": ["boolean"],
    }

    def __init__(
        self,
        learning_rate: float | str = "auto",
        *,
        activation: str = "identity",
        max_iter: int = 1000,
        tol: float = 1e-8,
        shuffle: bool = True,
        scale: bool = True,
        random_state: Any = None,
    ) -> None:
        self.learning_rate, self.activation = learning_rate, activation
        self.max_iter, self.tol = max_iter, tol
        self.shuffle, self.scale, self.random_state = shuffle, scale, random_state

    def _train(self, X: np.ndarray, signs: np.ndarray, seed: np.ndarray) -> None:
        activation_code, max_slope = {
            "identity": (neuron_kernels.IDENTITY, 1),
            "logistic": (neuron_kernels.LOGISTIC, 0.25),
            "tanh": (neuron_kernels.TANH, 1),
        }[self.activation]
        targets = (signs + 1) / 2 if self.activation == "logistic" else signs
        design = _DesignMatrix(X, self.scale, decorrelate=True)
        order, mse, is_adaptive = np.arange(len(X)), np.empty(1), self.learning_rate == "auto"
        max_stable_rate = 1 / float(np.square(design.x).sum(1).max() * max_slope**2)
        rate = max_stable_rate if is_adaptive else float(self.learning_rate)
        w, previous_loss, stall_count = np.zeros((signs.shape[1], design.x.shape[1])), np.inf, 0
        self.history_ = {"loss": [], "errors": []}
        for epoch in range(self.max_iter):
            error_count = neuron_kernels.run_delta_epoch(
                design.x, targets, order, seed, w, rate, activation_code, mse
            )
            if not (loss := mse.item()) < 1e12:
                raise DivergenceError(
                    f"Adaline diverged in epoch {epoch + 1}: learning_rate={rate:g} is too high "
                    f"for these inputs. Use 'auto', or at most {max_stable_rate:.2g}."
                )
            self.history_["loss"].append(loss)
            self.history_["errors"].append(error_count)
            stall_count = stall_count + 1 if abs(loss - previous_loss) < self.tol else 0
            if stall_count == CONVERGED_EPOCH_COUNT:
                break
            if is_adaptive and loss >= previous_loss:
                rate /= 2
            previous_loss = loss
        self.coef_, self.intercept_ = design.unscale_weights(w)
        self.converged_ = stall_count == CONVERGED_EPOCH_COUNT
