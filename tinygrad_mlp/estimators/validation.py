"""Validation of the data and arguments passed to `fit` and `predict`."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

FLOAT_DTYPES = [np.float64, np.float32]  # any other dtype is converted to the first
MAX_SPARSE_ELEMENT_COUNT = 500_000_000  # 4 GB as a dense float64 array


def restore_on_error[Method: Callable[..., Any]](fit: Method) -> Method:
    """Decorate `fit` to restore the estimator's previous attributes if it raises an exception."""

    @functools.wraps(fit)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        previous_attributes = dict(vars(self))
        try:
            return fit(self, *args, **kwargs)
        except Exception:
            vars(self).clear()
            vars(self).update(previous_attributes)
            raise

    return cast(Method, wrapper)


def make_seed(random_state: Any) -> int:
    """Return a seed for `random_state`, which is an integer, a RandomState or None."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31))


def validate_training_data(
    estimator: Any, X: Any, y: Any, reset: bool, **check_options: Any
) -> tuple[Any, Any]:
    """Return `X` and `y` as validated dense arrays. With `reset`, record the features of `X`."""
    if _is_valid_small_matrix(X) and _is_valid_target(y, len(X)):
        if reset:
            estimator.n_features_in_ = X.shape[1]
            vars(estimator).pop("feature_names_in_", None)
        if _has_fitted_features(estimator, X):
            return X, y
    X, y = _validate_with_sklearn(estimator, X, y, reset=reset, **check_options)
    return _to_dense(X), _to_dense(y)


def validate_prediction_data(estimator: Any, X: Any) -> np.ndarray:
    """Return `X` as a dense float array, after checking its features against those of `fit`."""
    if _is_valid_small_matrix(X) and _has_fitted_features(estimator, X):
        return X
    check_is_fitted(estimator)
    return _to_dense(_validate_with_sklearn(estimator, X, reset=False))


def _validate_with_sklearn(estimator: Any, *arrays: Any, **check_options: Any) -> Any:
    try:
        return validate_data(
            estimator, *arrays, accept_sparse="csr", dtype=FLOAT_DTYPES, **check_options
        )
    except ValueError as error:
        message = str(error).partition("\n")[0].rstrip(".")
        if not message.startswith(("could not convert string", "Input X contains NaN")):
            raise
        raise ValueError(
            f"{message}. For a table with text or missing values, use "
            f"make_pipeline(TablePreparer(), {type(estimator).__name__}())."
        ) from None


def _to_dense(array: Any) -> np.ndarray:
    if not sparse.issparse(array):
        return array
    if math.prod(array.shape) > MAX_SPARSE_ELEMENT_COUNT:
        raise ValueError(
            f"Sparse input is converted to a dense array of at most {MAX_SPARSE_ELEMENT_COUNT:,} "
            f"elements, but has shape {array.shape}. Reduce it with TruncatedSVD, or pass fewer "
            "rows."
        )
    return array.toarray()


def _is_valid_small_matrix(X: Any) -> bool:
    """Whether scikit-learn's checks, which cost more than a small prediction, would all pass."""
    is_matrix = type(X) is np.ndarray and X.ndim == 2 and X.dtype in FLOAT_DTYPES
    return is_matrix and 0 < X.size <= 2**20 and bool(np.isfinite(X).all())


def _has_fitted_features(estimator: Any, X: np.ndarray) -> bool:
    attributes = vars(estimator)
    return X.shape[1] == attributes.get("n_features_in_") and "feature_names_in_" not in attributes


def _is_valid_target(y: Any, row_count: int) -> bool:
    is_vector = type(y) is np.ndarray and y.shape == (row_count,)
    return is_vector and y.dtype.kind in "iufb" and bool(np.isfinite(y).all())


def validate_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray | None:
    """Return `sample_weight` as a validated array of shape (row_count,), or None."""
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(row_count, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}; expected ({row_count},), one weight per row."
        )
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must not be negative, and needs a weight above zero.")
    return weights


def check_labels(y: np.ndarray) -> None:
    """Raise if `y` is a regression target. A few small integers skip scikit-learn's slow check."""
    if not (y.ndim == 1 and y.dtype.kind in "iub" and int(y.max()) - int(y.min()) < len(y) // 2):
        check_classification_targets(y)


def encode_labels(classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the index of each label in the sorted `classes`."""
    if not (is_known := np.isin(labels, classes)).all():
        raise ValueError(
            f"y has the label {labels[~is_known].tolist()[0]!r}, and the classes are "
            f"{classes.tolist()}. Refit, or pass all classes to the first partial_fit call."
        )
    return np.searchsorted(classes, labels)


def find_classes(labels: Any) -> np.ndarray:
    """Return the sorted unique `labels`, of which there must be at least two."""
    classes = np.unique(labels)
    if len(classes) < 2:
        raise ValueError(f"y has one class, {classes.tolist()}. A classifier needs two or more.")
    return classes
