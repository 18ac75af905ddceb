"""MLPEnsembleClassifier and MLPEnsembleRegressor."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import metrics
from sklearn.base import BaseEstimator, RegressorMixin, clone, is_classifier
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from ..autograd import Tensor
from ..creation import from_numpy
from ..random import Generator, use_generator
from . import validation
from .constraints import POSITIVE, Constraints, StrOptions
from .ensemble_network import Architecture, EnsembleNetwork, plan_architecture
from .ensemble_training import make_recipe, predict_out_of_fold, train_members
from .folds import Split, make_splits
from .network import predict_in_blocks
from .preparer import TablePreparer
from .scaling import ColumnStatistics
from .solvers import Samples
from .state import serialize_parameters
from .targets import ClassLabelsMixin

# These replace the parameters of `preparer`: the network scales numbers, and embeds categories.
PREPARER_PARAMETERS = frozendict(scaling=None, n_components=None, max_indicators=8, dtype="float64")
MAX_MERGED_ROW_COUNT = 64
MIN_COMPILED_BLOCK_COUNT = 2  # the embeddings make eager prediction slow


class BaseMLPEnsemble(BaseEstimator):
    """Training and prediction. A subclass defines the target encoding."""

    _parameter_constraints: ClassVar[Constraints] = {
        "effort": [POSITIVE],
        "cv": ["cv_object"],
        "preparer": [TablePreparer, None],
        "random_state": ["random_state"],
        "progress": ["boolean", None],
    }
    module_: EnsembleNetwork
    out_activation_: str

    def __init__(
        self,
        effort: float = 1.0,
        *,
        cv: Any = 5,
        preparer: TablePreparer | None = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.effort, self.cv, self.preparer = effort, cv, preparer
        self.random_state, self.progress = random_state, progress

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @validation.restore_on_error
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train one member for each split of `cv`.

        Args:
            X: an array or a DataFrame. It may have text, dates and missing values.
            y: targets, of shape (n_samples,) or (n_samples, n_outputs).
            sample_weight: non-negative weights, of shape (n_samples,).
            groups: a label for each row. Rows with the same label stay in the same fold.
        """
        self._validate_params()
        y = validate_data(self, y=y, multi_output=True)
        X = X if hasattr(X, "shape") or isinstance(X, list | dict) else np.asarray(X)
        samples = self._encode_samples(X, y, sample_weight)
        seed = validation.make_seed(self.random_state)
        splits = self._make_splits(samples, y, groups, seed)
        training_samples, training_splits = _remove_redundant_rows(samples, splits)
        x, targets, weight = training_samples

        recipe = make_recipe(len(x), is_classifier(self), self.effort)
        widths = [*recipe.hidden_widths, self.n_outputs_]
        architecture = plan_architecture(x, self.preparer_.columns_, widths)
        with use_generator(generator := Generator().manual_seed(seed)):
            self.module_ = network = EnsembleNetwork(architecture, len(splits), recipe.sigma)
        network.fit_input_scaling(x)
        inputs = predict_in_blocks(network.scale_inputs, x, float).astype(np.float32)
        training_samples = Samples(inputs, self._scale_targets(targets, weight), weight)
        self.validation_loss_curve_ = train_members(
            network,
            training_samples,
            training_splits,
            self.out_activation_,
            recipe,
            generator,
            self.progress,
        )

        inputs = predict_in_blocks(network.scale_inputs, samples.x, float)
        outputs = from_numpy(predict_out_of_fold(network, inputs, splits))
        self.oof_predictions_ = self._postprocess(network.scale_outputs(outputs)).numpy()
        is_scored = ~np.isnan(outputs.numpy()[:, 0])
        scored_samples = samples._replace(x=self.oof_predictions_).select_rows(is_scored)
        self.oof_score_ = float(self._score_predictions(*scored_samples))
        return self

    def _encode_samples(self, X: Any, y: np.ndarray, sample_weight: Any) -> Samples:
        """Fit the encodings of `X` and `y`, and return the encoded rows."""
        preparer = TablePreparer() if self.preparer is None else clone(self.preparer)
        # Each step updates every category's vector, so their number is bounded.
        max_categories = int(np.clip(len(y) // 20, 10_000, 100_000))
        preparer.set_params(max_categories=max_categories, **PREPARER_PARAMETERS)
        has_names = hasattr(X, "columns") or isinstance(X, dict)
        with warnings.catch_warnings():
            if self.preparer is None and not has_names:
                # In an array, a column of consecutive integers is not known to be an identifier.
                preparer.keep = list(range(np.shape(X)[1])) if np.ndim(X) == 2 else []
                warnings.filterwarnings("ignore", "Column ")
            self.preparer_ = preparer.fit(X)
        x = preparer.transform(X)
        check_consistent_length(x, y)
        self._set_input_features(has_names)
        self._fit_target_encoding(y, None)
        return self._encode_targets(x, y, validation.validate_sample_weight(sample_weight, len(x)))

    def _set_input_features(self, has_names: bool) -> None:
        self.n_features_in_ = self.preparer_.n_features_in_
        self.feature_names_in_ = self.preparer_.feature_names_in_
        if not has_names:
            del self.feature_names_in_

    def _make_splits(self, samples: Samples, y: np.ndarray, groups: Any, seed: int) -> list[Split]:
        """Return a split for each member. An integer `cv` distributes only rows with weight."""
        check_consistent_length(y, groups)
        rows, cv = np.arange(len(y)), 5 if self.cv is None else self.cv
        if isinstance(cv, int | np.integer) and samples.weight is not None:
            rows = np.flatnonzero(samples.weight)
        groups = None if groups is None else np.asarray(groups)[rows]
        arguments = cv, samples.x[rows], y[rows], groups, is_classifier(self)
        return [
            (rows[train], rows[validation])
            for repetition in range(max(1, round(self.effort**0.75)))
            for train, validation in make_splits(*arguments, seed + repetition)
        ]

    def _predict_outputs(self, X: Any, postprocess: Callable[[Tensor], Tensor]) -> np.ndarray:
        check_is_fitted(self, "module_")
        network, x = self.module_, self.preparer_.transform(X)
        return predict_in_blocks(
            lambda rows: postprocess(network(rows)), x, network.dtype, MIN_COMPILED_BLOCK_COUNT
        )

    def to_state(self) -> dict[str, Any]:
        """Return the fitted model as built-in types and arrays, for `from_state`.

        It omits `oof_predictions_`, and a `cv` that is not an integer.
        """
        check_is_fitted(self, "module_")
        parameters = serialize_parameters(self) | {"preparer": None}
        tensors = self.module_.state_dict()
        return {
            "kind": type(self).__name__,
            "parameters": parameters
            | {"cv": cv if isinstance(cv := parameters["cv"], int) else None},
            "preparer": self.preparer_.to_state(),
            "has_names": hasattr(self, "feature_names_in_"),
            "architecture": self.module_.architecture._asdict(),
            "member_count": len(self.module_.members),
            "arrays": {name: value.detach().numpy().copy() for name, value in tensors.items()},
            "out_activation": self.out_activation_,
            "validation_loss_curve": list(self.validation_loss_curve_),
            "oof_score": self.oof_score_,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild a fitted model from the `state` that `to_state` returned."""
        if state["kind"] != cls.__name__:
            raise ValueError(f"This is the state of a {state['kind']}, not of a {cls.__name__}.")
        self, architecture = cls(**state["parameters"]), Architecture(**state["architecture"])
        self.preparer_ = TablePreparer.from_state(state["preparer"])
        self._set_input_features(state["has_names"])
        with use_generator(Generator()):
            self.module_ = EnsembleNetwork(architecture, state["member_count"])
        arrays = state["arrays"]
        self.module_.load_state_dict({name: from_numpy(np.array(arrays[name])) for name in arrays})
        self.n_outputs_, self.out_activation_ = architecture.widths[-1], state["out_activation"]
        self.validation_loss_curve_ = list(state["validation_loss_curve"])
        self.oof_score_ = state["oof_score"]
        return self


class MLPEnsembleClassifier(ClassLabelsMixin, BaseMLPEnsemble):
    """An ensemble of MLPs for binary, multiclass and multilabel classification of tables.

    It needs no preprocessing and no tuning. Each member trains on one split of `cv`, and their
    out-of-fold predictions decide when to stop and calibrate the probabilities.

    >>> import pandas as pd
    >>> X = pd.DataFrame({"pet": ["cat", "dog", None] * 20, "age": [1.5, None, 9, 4] * 15})
    >>> model = MLPEnsembleClassifier(random_state=0).fit(X, X["pet"] == "dog")
    >>> model.predict(pd.DataFrame({"pet": ["dog", "cat"], "age": 3})).tolist(), model.oof_score_
    ([True, False], 1.0)

    Args:
        effort: roughly a factor on the training time. Below 1, the members are narrower and train
            less. From 2, `cv` is repeated for more members, and they may train longer.
        cv: the number of folds, a splitter or a list of splits. Each split trains a member.
        preparer: a `TablePreparer` whose `categorical`, `ordered`, `drop`, `keep` and `clip` apply.
        class_weight: "balanced", or a weight for each label.
        random_state: the seed of the folds, the initial weights and the batches.
        progress: show a progress bar. By default a terminal or a notebook gets one after a second.

    Attributes:
        oof_predictions_: for each training row, `predict_proba` of the members that were validated
            on it, or NaN if none was.
        oof_score_: the `score` of those predictions, with the sample and class weights.
        validation_loss_curve_: the out-of-fold loss after each training cycle. The best is kept.
        preparer_: the fitted `TablePreparer`.
        module_: the `nn.Module` from the preparer's features to logits.
    """

    _parameter_constraints: ClassVar[Constraints] = {
        **BaseMLPEnsemble._parameter_constraints,
        "class_weight": [StrOptions({"balanced"}), dict, None],
    }

    def __init__(
        self,
        effort: float = 1.0,
        *,
        cv: Any = 5,
        preparer: TablePreparer | None = None,
        class_weight: str | dict[Any, float] | None = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__(
            effort, cv=cv, preparer=preparer, random_state=random_state, progress=progress
        )
        self.class_weight = class_weight

    def _scale_targets(self, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        return y if self.out_activation_ == "softmax" else y.reshape(len(y), -1).astype(np.float32)

    def _score_predictions(self, predictions: np.ndarray, y: np.ndarray, weight: Any) -> float:
        is_correct = ((predictions > 0.5) == y).all(1) if y.ndim > 1 else predictions.argmax(1) == y
        return np.average(is_correct, weights=weight)


class MLPEnsembleRegressor(RegressorMixin, BaseMLPEnsemble):
    """An ensemble of MLPs for one numeric target or several, which minimizes the squared error.

    It has the parameters and attributes of `MLPEnsembleClassifier`, except `class_weight`.
    Predictions stay within the range of the training targets.

    >>> import numpy as np
    >>> X = np.linspace(-3, 3, 100)[:, None]
    >>> MLPEnsembleRegressor(random_state=0).fit(X, 1e6 * X[:, 0] ** 2).oof_score_ > 0.99
    True
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit_target_encoding(self, y: np.ndarray, classes: Any) -> None:
        self.n_outputs_, self.out_activation_ = y.size // len(y), "identity"

    def _encode_targets(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> Samples:
        return Samples(x, check_array(y.reshape(len(y), -1), dtype=float, input_name="y"), weight)

    def _scale_targets(self, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        """Fit the network's output scaling to `y`, and return `y` standardized."""
        statistics, network = ColumnStatistics.from_rows(y, weight), self.module_
        network.outputs.set_buffers(statistics.mean, statistics.scale)
        y = network.outputs.standardize(y)
        network.output_limits.numpy()[:] = y.min(0), y.max(0)
        return y.astype(np.float32)

    def _postprocess(self, output: Tensor) -> Tensor:
        return output.squeeze(1) if self.n_outputs_ == 1 else output

    def _score_predictions(self, predictions: np.ndarray, y: np.ndarray, weight: Any) -> float:
        return metrics.r2_score(y, predictions, sample_weight=weight)

    def predict(self, X: Any) -> np.ndarray:
        """Return the predictions for `X`, of shape (n_samples,) or (n_samples, n_outputs)."""
        return self._predict_outputs(X, self._postprocess)


def _remove_redundant_rows(samples: Samples, splits: list[Split]) -> tuple[Samples, list[Split]]:
    """Remove the rows of weight 0 and, in a small table, sort the rows and merge equal ones.

    An integer weight then gives the same model as repeating the row within its fold.
    """
    x, y, weight = samples
    counts = np.array([np.bincount(rows, minlength=len(x)) for split in splits for rows in split])
    if weight is not None:
        samples, counts = samples.select_rows(weight > 0), counts[:, weight > 0]
        x, y, weight = samples
    if len(x) <= MAX_MERGED_ROW_COUNT:
        keys = np.column_stack([x, y, counts.T])
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True, axis=0)
        samples = Samples(x[first], y[first], np.bincount(inverse, weight).astype(float))
        counts = counts[:, first]
    if not (len(counts) and counts[::2].any(1).all() and counts[1::2].any()):
        raise ValueError(
            "Each split of cv needs training rows, and at least one needs validation rows, with a "
            "weight above zero. Use fewer splits."
        )
    rows = [np.repeat(np.arange(len(samples.x)), row_counts) for row_counts in counts]
    return samples, list(zip(rows[::2], rows[1::2]))
