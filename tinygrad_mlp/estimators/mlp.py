"""MLPClassifier and MLPRegressor: target encoding, losses and prediction."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.metaestimators import available_if

from ..autograd import Tensor
from . import losses
from .constraints import Constraints, StrOptions
from .mlp_base import BaseMLP
from .solvers import SOLVERS, Samples
from .targets import ClassLabelsMixin


@dataclass(repr=False, eq=False)
class _SharedParameters:
    """The constructor parameters of both estimators."""

    hidden_layer_sizes: Sequence[int] | int = (100,)
    activation: str | Sequence[str] = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float | str = "auto"
    batch_size: int | str | None = "auto"
    learning_rate: str | Callable[..., Any] = "auto"
    learning_rate_init: float | str = "auto"
    power_t: float = 0.5
    max_iter: int | str = "auto"
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool | str = "auto"
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float | str = "auto"
    max_fun: int = 15000
    dropout: float = 0.0
    tau: float = 100.0
    scale: bool = True


@dataclass(repr=False, eq=False, kw_only=True)
class MLPClassifier(ClassLabelsMixin, BaseMLP, _SharedParameters):
    """A multilayer perceptron for binary, multiclass and multilabel classification.

    It accepts scikit-learn's parameters, and standardizes its inputs. docs/estimators.md lists the
    additional parameters and the defaults that differ.

    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "differ", "differ", "same"]
    >>> MLPClassifier((8,), random_state=0).fit(X, y).predict([[1, 0], [1, 1]]).tolist()
    ['differ', 'same']

    Args:
        activation: a name, or one for each hidden layer.
        solver: "adam", "sgd", "rprop" or "lbfgs". The last two use the full batch.
        learning_rate: "constant", "invscaling", "adaptive", "inverse_time" (with `tau`), "cosine",
            or a function from the optimizer to a scheduler. "auto" is "cosine" for Adam's `fit`
            on 50 rows or more, if `max_iter`, `learning_rate_init`, `n_iter_no_change`,
            `early_stopping` and `warm_start` have their defaults. Otherwise it is "constant".
        max_iter: the maximum number of epochs. "auto" is 200, or with the automatic cosine schedule
            enough for 1,600 to 6,000 steps, and at least 20.
        early_stopping: "auto" enables it from 10,000 rows, or when `fit` gets `X_val`.
        n_iter_no_change: "auto" is 10 epochs or 50 steps, whichever is longer.
        dropout: the fraction of each hidden layer's outputs that is zeroed in training.
        scale: standardize the inputs, and clip their outliers if there is a hidden layer.
        loss: "log_loss", "squared_error", or a function of (logits, targets) for each row's loss.
        class_weight: "balanced", or a weight for each label.

    Attributes:
        module_: the trained `nn.Module`, from raw inputs to logits.
        history_: the `History` of all epochs, including those of earlier incremental calls.
        n_iter_: the number of epochs in the latest call of `fit` or `partial_fit`.
    """

    _parameter_constraints: ClassVar[Constraints] = {
        **BaseMLP._parameter_constraints,
        "loss": [StrOptions({name for name, _ in losses.CLASSIFICATION_LOSSES}), callable],
        "class_weight": [StrOptions({"balanced"}), dict, None],
    }

    loss: str | losses.Loss = "log_loss"
    class_weight: str | dict[Any, float] | None = None

    @available_if(BaseMLP._supports_partial_fit)
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one epoch on `X` and `y`, weighted by `sample_weight`.

        The first call must list all labels in `classes`. The scaling follows drift in `X`.
        """
        if not self.__sklearn_is_fitted__():
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes must stay {self.classes_.tolist()}, as in the first call.")
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all the rows at once. For partial_fit, pass a dict."
            )
        return self._partial_fit(X, y, sample_weight, classes)

    def _preprocess_targets(self, y: np.ndarray) -> np.ndarray:
        if self.out_activation_ == "logistic":
            return y.reshape(len(y), -1).astype(self.module_.dtype)
        if self.loss == "squared_error":
            return np.eye(self.n_outputs_, dtype=self.module_.dtype)[y]
        return y

    def _get_strata(self, samples: Samples) -> np.ndarray:
        if self._multilabel:
            return super()._get_strata(samples)
        singleton_classes = self.classes_[
            np.bincount(samples.y, minlength=len(self.classes_)) == 1
        ].tolist()
        if singleton_classes and len(singleton_classes) < len(samples.y):
            warnings.warn(
                f"The classes {singleton_classes} have one row each. Those rows are used for "
                "training, so early stopping cannot evaluate those classes.",
                stacklevel=5,
            )
        return samples.y

    def _get_loss(self) -> losses.Loss:
        return (
            self.loss
            if callable(self.loss)
            else losses.CLASSIFICATION_LOSSES[self.loss, self.out_activation_]
        )


@dataclass(repr=False, eq=False, kw_only=True)
class MLPRegressor(RegressorMixin, BaseMLP, _SharedParameters):
    """A multilayer perceptron for one numeric target or several.

    It has the parameters and attributes of `MLPClassifier`, and also standardizes its targets.

    >>> import numpy as np
    >>> X = np.linspace(-3, 3, 100)[:, None]
    >>> y = 1e6 * X[:, 0] ** 2
    >>> MLPRegressor((16,), random_state=0).fit(X, y).score(X, y) > 0.98
    True

    Args:
        solver: also "lm", Levenberg-Marquardt: full batch, for `loss="squared_error"` and up to a
            few thousand parameters.
        loss: "squared_error", "absolute_error", "huber", "poisson", or a function of (outputs,
            targets) for each row's loss. It is computed on the standardized targets.
    """

    _parameter_constraints: ClassVar[Constraints] = {
        **BaseMLP._parameter_constraints,
        "solver": [StrOptions(SOLVERS)],
        "loss": [StrOptions(set(losses.REGRESSION_LOSSES)), callable],
    }

    loss: str | losses.Loss = "squared_error"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @available_if(BaseMLP._supports_partial_fit)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on `X` and `y`, weighted by `sample_weight`.

        The scaling follows drift in `X` and `y`.
        """
        return self._partial_fit(X, y, sample_weight)

    def _fit_target_encoding(self, y: np.ndarray, classes: Any) -> None:
        self.n_outputs_ = y.size // len(y)
        self.out_activation_ = "exp" if self.loss == "poisson" else "identity"

    def _encode_targets(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> Samples:
        y = y.astype(float).reshape(len(y), -1)
        if y.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {y.shape[1]} columns, and the model has {self.n_outputs_}.")
        if not np.isfinite(y).all():
            raise ValueError("y has a missing or infinite value. Remove those rows.")
        if (self.loss == "poisson") != (self.out_activation_ == "exp"):
            raise ValueError("A change to or from loss='poisson' requires warm_start=False.")
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(f"loss='poisson' requires y >= 0, but y contains {y.min():g}.")
        if x.dtype == np.float32 and not _fits_float32(y):
            x = x.astype(float)
        return Samples(x, y, weight)

    def _update_target_scaling(self, samples: Samples, reset: bool) -> None:
        statistics, was_constant = self._update_statistics("outputs", samples, reset)
        mean, scale = statistics.mean, statistics.scale
        if self.out_activation_ == "exp":  # adding to the logarithm multiplies the rate
            mean, scale = np.log(np.where(mean > 0, mean, 1)), np.ones_like(scale)
        if reset:
            self.module_.outputs.set_buffers(mean, scale)
        else:
            self.module_.rescale_outputs(mean, scale, was_constant)

    def _preprocess_targets(self, y: np.ndarray) -> np.ndarray:
        outputs = self.module_.outputs
        if self.out_activation_ == "exp":
            return y / np.exp(outputs.mean.numpy())
        return outputs.standardize(y)

    def _get_loss(self) -> losses.Loss:
        return self.loss if callable(self.loss) else losses.REGRESSION_LOSSES[self.loss]

    def _postprocess(self, output: Tensor) -> Tensor:
        values = output.exp() if self.out_activation_ == "exp" else output
        return values.squeeze(1) if self.n_outputs_ == 1 else values

    def predict(self, X: Any) -> np.ndarray:
        """Return the predictions for `X`, of shape (n_samples,) or (n_samples, n_outputs)."""
        return self._predict_outputs(X, self._postprocess)


def _fits_float32(y: np.ndarray) -> bool:
    """Whether float32 can represent `y` without overflow or loss of its variation."""
    max_magnitude, deviation = np.abs(y).max(0), y.std(0)
    return bool(
        ((deviation == 0) | (max_magnitude < 1e4 * deviation)).all() and max_magnitude.max() < 1e30
    )
