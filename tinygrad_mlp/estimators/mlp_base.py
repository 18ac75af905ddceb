"""The base class of MLPClassifier and MLPRegressor."""

import copy
import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ..autograd import Tensor, enable_grad, grad, no_grad
from ..random import Generator, use_generator
from ..training import History
from . import solvers, validation
from .constraints import (
    AUTO,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_INTEGER,
    Constraints,
    Interval,
    Options,
    StrOptions,
)
from .losses import BatchLoss, Loss
from .network import ACTIVATIONS, Network
from .scaling import Z_SCORE_LIMIT, ColumnStatistics
from .solvers import SCHEDULES, SOLVERS, Samples, Solver, TrainingSet
from .state import serialize_parameters

MIN_AUTO_SPLIT_ROW_COUNT = 10_000  # from this size, early_stopping="auto" holds out rows
MAX_AUTO_VALIDATION_ROW_COUNT = 10_000


class _LayerList(list[np.ndarray]):
    """A list that writes item assignments, such as `model.coefs_[0] = weights`, to the model."""

    def __init__(self, model: Any, name: str, arrays: list[np.ndarray]) -> None:
        super().__init__(arrays)
        self._model, self._name = model, name

    def __setitem__(self, layer: Any, array: Any) -> None:
        arrays = list(getattr(self._model, self._name))
        arrays[layer] = array
        setattr(self._model, self._name, arrays)
        super().__setitem__(layer, array)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # a copy is not bound to the model


class BaseMLP(BaseEstimator):
    """Training and prediction. A subclass defines the target encoding and the loss."""

    _parameter_constraints: ClassVar[Constraints] = {
        "hidden_layer_sizes": ["array-like", POSITIVE_INTEGER],
        "activation": [StrOptions(set(ACTIVATIONS)), list, tuple],
        "solver": [StrOptions(SOLVERS - {"lm"})],
        "alpha": [AUTO, NON_NEGATIVE],
        "batch_size": [AUTO, POSITIVE_INTEGER, None],
        "learning_rate": [StrOptions(SCHEDULES), callable],
        "learning_rate_init": [AUTO, POSITIVE],
        "power_t": [NON_NEGATIVE],
        "tau": [POSITIVE],
        "max_iter": [AUTO, POSITIVE_INTEGER],
        "max_fun": [POSITIVE_INTEGER],
        "random_state": ["random_state"],
        "tol": [NON_NEGATIVE],
        "verbose": ["verbose"],
        "momentum": [Interval(Real, 0, 1, closed="both")],
        "early_stopping": [AUTO, "boolean"],
        "epsilon": [POSITIVE],
        "n_iter_no_change": [AUTO, POSITIVE_INTEGER, Options(Real, {np.inf})],
        **{name: [FRACTION] for name in ("validation_fraction", "beta_1", "beta_2", "dropout")},
        **{name: ["boolean"] for name in ("shuffle", "warm_start", "nesterovs_momentum", "scale")},
    }
    module_: Network
    history_: History
    out_activation_: str

    @classmethod
    @functools.cache  # a search calls it several times per fit, and inspect.signature is slow
    def _get_param_names(cls) -> list[str]:
        return super()._get_param_names()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "module_" in vars(self)

    # Hooks for subclasses

    def _fit_target_encoding(self, y: np.ndarray, classes: Any) -> None:
        """Set the attributes that depend on `y`, such as `n_outputs_` and `out_activation_`."""
        raise NotImplementedError

    def _encode_targets(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> Samples:
        raise NotImplementedError

    def _get_loss(self) -> Loss:
        raise NotImplementedError

    def _postprocess(self, output: Tensor) -> Tensor:
        """Convert the module's `output` to probabilities or predicted values."""
        raise NotImplementedError

    def _get_strata(self, samples: Samples) -> np.ndarray:
        return np.zeros(len(samples.x), int)

    def _update_target_scaling(self, samples: Samples, reset: bool) -> None:
        """Like `_update_scaling`, for the targets. Class labels need none."""

    def _preprocess_targets(self, y: np.ndarray) -> np.ndarray:
        """Return the encoded targets `y` in the format and the units that the loss expects."""
        raise NotImplementedError

    # Training

    @validation.restore_on_error
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train from new random weights or, with `warm_start`, from the current ones.

        Args:
            X: inputs, of shape (n_samples, n_features).
            y: targets, of shape (n_samples,) or (n_samples, n_outputs).
            sample_weight: non-negative weights, of shape (n_samples,).
            X_val, y_val, sample_weight_val: a validation set, for `validation_loss_curve_` and,
                unless `early_stopping` is False, for early stopping.
        """
        if (X_val is None) != (y_val is None):
            raise ValueError("A validation set needs both X_val and y_val.")
        validation_set = None if X_val is None else (X_val, y_val, sample_weight_val)
        return self._train(self._prepare_fit(X, y, sample_weight, validation_set))

    def _prepare_fit(
        self, X: Any, y: Any, sample_weight: Any, validation_set: Any = None
    ) -> TrainingSet:
        """Do all of `fit` but the training. `validation_set` is a tuple of the same three."""
        self._validate_params()
        reset = not (self.warm_start and self.__sklearn_is_fitted__())
        samples = self._validate_samples(X, y, sample_weight, reset)
        held_out = validation_set and self._validate_samples(*validation_set)
        self._prepare_network(samples.x, reset)
        stops_early, row_count = bool(self.early_stopping), len(samples.x)
        epochs = solvers.get_epoch_count(self, row_count)
        if self.early_stopping == "auto":
            can_split = row_count >= MIN_AUTO_SPLIT_ROW_COUNT and self.validation_fraction > 0
            can_stop = solvers.get_stall_epoch_limit(self, row_count) < epochs
            stops_early = held_out is not None or (can_split and can_stop and not self.warm_start)
        if stops_early and held_out is None:
            samples, held_out = self._split_validation(samples)
        samples = self._fit_scaling(samples, reset)
        if reset:
            self._zero_constant_column_weights(samples.x)
        held_out = held_out and self._preprocess(held_out)
        return TrainingSet(
            samples, held_out, epochs, stops_early, solvers.should_anneal(self, row_count)
        )

    @validation.restore_on_error
    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        self._validate_params()
        if self.early_stopping != "auto" and self.early_stopping:
            raise ValueError("partial_fit trains one epoch, so it cannot use early_stopping=True.")
        reset = not self.__sklearn_is_fitted__()
        samples = self._validate_samples(X, y, sample_weight, reset, classes)
        self._prepare_network(samples.x, reset)
        return self._train(TrainingSet(self._fit_scaling(samples, reset)))

    def _supports_partial_fit(self) -> bool:
        return self.solver not in ("lbfgs", "lm")

    def _validate_samples(
        self, X: Any, y: Any, sample_weight: Any, reset: bool = False, classes: Any = None
    ) -> Samples:
        X, y = validation.validate_training_data(self, X, y, reset, multi_output=True)
        weight = validation.validate_sample_weight(sample_weight, len(X))
        if reset:
            self._fit_target_encoding(y, classes)
        samples = self._encode_targets(X, y, weight)
        if samples.weight is None or samples.weight.all():
            return samples
        return samples.select_rows(samples.weight > 0)

    def _prepare_network(self, x: np.ndarray, reset: bool, seed: int | None = None) -> None:
        """Build the network if `reset`; otherwise check that it still matches the parameters."""
        hidden_widths = np.atleast_1d(self.hidden_layer_sizes).tolist()
        if not all(isinstance(width, int) and width > 0 for width in hidden_widths):
            raise ValueError(
                f"hidden_layer_sizes must be positive integers, not {self.hidden_layer_sizes}. "
                "Pass () for no hidden layer."
            )
        activations = self.activation
        if isinstance(activations, str):
            activations = [activations] * len(hidden_widths)
        if len(activations) != len(hidden_widths) or not set(activations) <= set(ACTIVATIONS):
            raise ValueError(
                f"activation must be one name, or one for each of the {len(hidden_widths)} hidden "
                f"layers, out of {', '.join(ACTIVATIONS)}. It is {self.activation!r}."
            )
        if self.dropout and self.solver in ("lbfgs", "lm"):
            raise ValueError(
                f"solver={self.solver!r} requires dropout=0. Use solver='adam' for dropout."
            )
        widths = [x.shape[1], *hidden_widths, self.n_outputs_]
        architecture = widths, list(activations), float(self.dropout)
        if reset:
            self._solver = Solver(validation.make_seed(self.random_state) if seed is None else seed)
            with use_generator(self._solver.generator):
                self.module_ = Network(*architecture, x.dtype)
            self._statistics: dict[str, ColumnStatistics] = {}
            self.history_, self.t_ = History(), 0
        elif architecture != (self.module_.widths, self.module_.activations, self.module_.dropout):
            raise ValueError(
                "hidden_layer_sizes, activation or dropout has changed, so training cannot resume "
                "from the current weights. Call fit with warm_start=False."
            )

    def _fit_scaling(self, samples: Samples, reset: bool) -> Samples:
        """Fit the scaling to `samples` if `reset`, or else follow their drift, and apply it."""
        self._solver.count_samples(samples)
        if self.scale:
            statistics, was_constant = self._update_statistics("inputs", samples, reset)
            if reset:
                self.module_.inputs.set_buffers(statistics.mean, statistics.scale)
            else:
                self.module_.rescale_inputs(statistics.mean, statistics.scale, was_constant)
            self._update_target_scaling(samples, reset)
        return self._preprocess(samples, adjusts_limits=not hasattr(self, "classes_"))

    def _preprocess(self, samples: Samples, adjusts_limits: bool = False) -> Samples:
        inputs, y = self.module_.inputs, self._preprocess_targets(samples.y)
        x = inputs.clip_outliers(inputs.standardize(samples.x), y if adjusts_limits else None)
        return Samples(x, y, samples.weight)

    def _update_statistics(
        self, name: str, samples: Samples, reset: bool
    ) -> tuple[ColumnStatistics, np.ndarray]:
        """Add `samples` to the statistics of `name`, which is "inputs" or "outputs".

        Returns:
            The new statistics, and a mask of the columns that were constant before.
        """
        values = samples.x if name == "inputs" else samples.y
        if reset:
            statistics = previous = ColumnStatistics.from_rows(values, samples.weight)
            if name == "inputs" and self.module_.activations:  # a linear model stays linear
                statistics = statistics.discount_outliers(values, samples.weight)
                self.module_.inputs.limit.numpy()[:] = Z_SCORE_LIMIT
        else:
            previous = self._statistics.get(name) or ColumnStatistics.from_scaling(
                getattr(self.module_, name),  # to_state omits the statistics
                is_log=name == "outputs" and self.out_activation_ == "exp",
                row_weight=samples.total_weight / len(values),
            )
            statistics = previous.add_rows(values, samples.weight)
        self._statistics = self._statistics | {name: statistics}  # a copy, for restore_on_error
        return statistics, previous.is_constant

    def _zero_constant_column_weights(self, x: np.ndarray) -> None:
        """Constant columns get no gradient, so their random weights would affect new rows."""
        columns = np.flatnonzero((x[:100] == x[0]).all(0))
        columns = columns[(x[:, columns] == x[0, columns]).all(0)]
        self.module_.linears[0].weight.detach().numpy()[:, columns] = 0

    def _split_validation(self, samples: Samples) -> tuple[Samples, Samples]:
        """Split into training and validation samples. Each stratum keeps a training row."""
        row_count, strata = len(samples.x), self._get_strata(samples)
        fraction = self.validation_fraction
        if self.early_stopping == "auto":
            fraction = min(fraction, MAX_AUTO_VALIDATION_ROW_COUNT / row_count)
        order = np.random.default_rng(self._solver.seed).permutation(row_count)
        is_validation = np.zeros(row_count, bool)
        for stratum in np.unique(strata):
            indices = order[strata[order] == stratum]
            validation_count = min(math.ceil(fraction * len(indices)), len(indices) - 1)
            is_validation[indices[:validation_count]] = True
        if is_validation.sum() < 2:
            raise ValueError(
                f"Early stopping cannot split {row_count} samples: validation_fraction={fraction} "
                f"leaves {is_validation.sum()} for validation, and it needs 2. Pass "
                "early_stopping=False, a larger fraction, or X_val and y_val."
            )
        return samples.select_rows(~is_validation), samples.select_rows(is_validation)

    def _train(self, data: TrainingSet) -> Self:
        history = self._solver.train(self, self.module_, BatchLoss(self._get_loss()), data)
        return self._record_history(history, data)

    def _record_history(self, call_history: History, data: TrainingSet) -> Self:
        self.module_.zero_grad()
        history = self.history_
        if call_history.best_epoch is not None:
            history.best_epoch = len(history.train_loss) + call_history.best_epoch
        history.train_loss += call_history.train_loss
        history.val_loss += call_history.val_loss
        history.lr += call_history.lr
        history.stop_reason, history.compiled = call_history.stop_reason, call_history.compiled
        self.n_iter_ = len(call_history.train_loss)
        self.t_ += len(data.samples.x) * self.n_iter_
        return self

    # Prediction and fitted attributes

    def _predict_outputs(self, X: Any, postprocess: Callable[[Tensor], Tensor]) -> np.ndarray:
        X = validation.validate_prediction_data(self, X)
        return self.module_.predict(X, postprocess)

    def hidden_outputs(self, X: Any) -> list[np.ndarray]:
        """Return each hidden layer's activations for `X`, of shape (n_samples, n_units)."""
        X = validation.validate_prediction_data(self, X)
        return self.module_.compute_hidden_outputs(X)

    def input_gradients(self, X: Any) -> np.ndarray:
        """Return the Jacobian of the probabilities or predictions with respect to unscaled `X`.

        The shape is that of `predict_proba(X)` or `predict(X)`, with one more axis for the inputs.
        """
        X = validation.validate_prediction_data(self, X)
        module = copy.deepcopy(self.module_).requires_grad_(False)
        x, gradients = module.to_tensor(X).requires_grad_(), []
        with enable_grad():
            outputs = self._postprocess(module(x))
            for column in outputs.reshape(len(X), -1).t():
                (gradient,) = grad(column.sum(), x, retain_graph=True)  # rows are independent
                gradients.append(gradient.numpy())
        return np.stack(gradients, 1).reshape(*outputs.shape, -1)

    @property
    def coefs_(self) -> list[np.ndarray]:
        """Each layer's weights for unscaled data, of shape (fan_in, fan_out)."""
        return _LayerList(self, "coefs_", self.module_.get_unscaled_parameters()[0])

    @coefs_.setter
    def coefs_(self, weights: list[np.ndarray]) -> None:
        self.module_.set_unscaled_parameters(weights, self.intercepts_)

    @property
    def intercepts_(self) -> list[np.ndarray]:
        """Each layer's biases for unscaled data."""
        return _LayerList(self, "intercepts_", self.module_.get_unscaled_parameters()[1])

    @intercepts_.setter
    def intercepts_(self, biases: list[np.ndarray]) -> None:
        self.module_.set_unscaled_parameters(self.coefs_, biases)

    @property
    def loss_curve_(self) -> list[float]:
        return self.history_.train_loss

    @property
    def validation_loss_curve_(self) -> list[float]:
        return self.history_.val_loss

    @property
    def validation_scores_(self) -> list[float]:
        raise AttributeError("Early stopping monitors the loss. Use validation_loss_curve_.")

    best_validation_score_ = validation_scores_

    @property
    def loss_(self) -> float:
        return self.loss_curve_[-1] if self.loss_curve_ else math.nan

    @property
    def best_loss_(self) -> float | None:
        """The minimum of `loss_curve_`, or None with `early_stopping=True`, as in scikit-learn."""
        if self.early_stopping != "auto" and self.early_stopping:
            return None
        return min(self.loss_curve_, default=math.nan)

    @property
    def n_layers_(self) -> int:
        return len(self.module_.widths)

    # Saving without pickle

    def to_state(self) -> dict[str, Any]:
        """Return the fitted model as built-in types and float arrays, for `from_state`.

        The optimizer state and callable parameters are omitted.
        """
        check_is_fitted(self)
        module = self.module_
        tensors = {name: value.detach() for name, value in module.state_dict().items()}
        return {
            "kind": type(self).__name__,
            "parameters": serialize_parameters(self),
            "network": [list(module.widths), list(module.activations), module.dropout],
            "arrays": {name: value.numpy().copy() for name, value in tensors.items()},
            "history": copy.deepcopy(vars(self.history_)),
            "feature_names": [str(name) for name in getattr(self, "feature_names_in_", ())],
            "out_activation": self.out_activation_,
            "rows_seen": self.t_,
            "iteration_count": self.n_iter_,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild a fitted model from the `state` that `to_state` returned."""
        if state["kind"] != cls.__name__:
            raise ValueError(f"This is the state of a {state['kind']}, not of a {cls.__name__}.")
        self = cls(**state["parameters"])
        arrays = {name: np.asarray(array) for name, array in state["arrays"].items()}
        widths, activations, dropout = state["network"]
        with use_generator(Generator()), no_grad():
            self.module_ = module = Network(
                widths, activations, dropout, arrays["inputs.mean"].dtype
            )
            module.load_state_dict(
                {"inputs.limit": module.inputs.limit}  # which release 0.1.0 did not save
                | {name: module.to_tensor(array) for name, array in arrays.items()}
            )
        self.n_features_in_, self.n_outputs_ = widths[0], widths[-1]
        if state["feature_names"]:
            self.feature_names_in_ = np.array(state["feature_names"], object)
        self.history_ = History(**copy.deepcopy(state["history"]))
        self.out_activation_, self.t_ = state["out_activation"], state["rows_seen"]
        self.n_iter_ = state.get("iteration_count", len(self.loss_curve_))
        self._solver, self._statistics = Solver(self.t_), {}
        return self
