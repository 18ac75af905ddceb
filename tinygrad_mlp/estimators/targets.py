"""The encoding of class labels, and predictions from logits, for the classifiers."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d, compute_sample_weight

from ..autograd import Tensor
from ..methods import cat
from . import validation
from .solvers import Samples


class ClassLabelsMixin(ClassifierMixin):
    """For a classifier with `class_weight`, whose `_predict_outputs` postprocesses logits."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _fit_target_encoding(self, y: np.ndarray, classes: Any) -> None:
        validation.check_labels(y)
        self._multilabel = y.ndim == 2 and y.shape[1] > 1
        if self._multilabel:
            self.classes_ = np.arange(y.shape[1])
        else:
            self.classes_ = validation.find_classes(y if classes is None else classes)
        is_binary = len(self.classes_) == 2 and not self._multilabel
        self.n_outputs_ = 1 if is_binary else len(self.classes_)
        self.out_activation_ = "logistic" if is_binary or self._multilabel else "softmax"

    def _encode_targets(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> Samples:
        if self._multilabel:
            if y.shape[1:] != (self.n_outputs_,) or not np.isin(y, (0, 1)).all():
                raise ValueError(
                    f"A multilabel y needs {self.n_outputs_} columns of 0 and 1. "
                    "For several targets with more classes, use MultiOutputClassifier."
                )
            if self.class_weight is not None:
                raise ValueError("class_weight needs one label for each row. Use sample_weight.")
            return Samples(x, y.astype(x.dtype), weight)
        labels = y if y.ndim == 1 else column_or_1d(y, warn=True)
        class_indices = validation.encode_labels(self.classes_, labels)
        if self.class_weight is not None:
            weight = np.ones(len(x)) if weight is None else weight
            weight = validation.validate_sample_weight(
                weight * self._compute_class_weights(class_indices, weight)[class_indices], len(x)
            )
        return Samples(x, class_indices, weight)

    def _compute_class_weights(self, class_indices: np.ndarray, weight: np.ndarray) -> np.ndarray:
        if self.class_weight == "balanced":
            totals = np.bincount(class_indices, weight, len(self.classes_))
            return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)
        return compute_sample_weight(self.class_weight, self.classes_)

    def _postprocess(self, output: Tensor) -> Tensor:
        if self.out_activation_ == "softmax":
            return output.softmax(1)
        return (output if self._multilabel else cat([-output, output], 1)).sigmoid()

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_` for each row of `X`."""
        return self._predict_outputs(X, self._postprocess)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba(X)`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class for each row of `X`, or 0/1 indicators if multilabel."""
        logits = self._predict_outputs(X, lambda output: output)
        if self.out_activation_ == "softmax":
            return self.classes_[logits.argmax(1)]
        indicators = (logits > 0).astype(int)
        return indicators if self._multilabel else self.classes_[indicators[:, 0]]

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {
            "classes": self.classes_.tolist(),
            "classes_dtype": self.classes_.dtype.str,
            "multilabel": self._multilabel,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        self = super().from_state(state)
        self.classes_ = np.array(state["classes"], state["classes_dtype"])
        self._multilabel = state["multilabel"]
        return self
