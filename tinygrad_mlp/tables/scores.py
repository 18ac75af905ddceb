"""Test metrics with their confidence intervals, and the scorers that select a network."""

import math
from typing import Any

import numpy as np
from scipy import stats
from sklearn import metrics

Scores = dict[str, Any]
TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "log_loss": "log loss",
    "roc_auc": "ROC AUC",
    "r2": "R2",
    "rmse": "RMSE",
    "mae": "MAE",
}
MIN_PROBABILITY = 1e-7  # float32 cannot resolve probabilities closer to 1
MAX_AUC_CLASSES = 25
MAX_BOOTSTRAP_UNITS, RESAMPLE_COUNT = 500, 1000


def compute_row_log_losses(actual: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return -log p(actual) per row. One-dimensional `probabilities` are those of class 1."""
    if probabilities.ndim == 1:
        probabilities = np.column_stack([1 - probabilities, probabilities])
    selected = probabilities[np.arange(len(actual)), actual].astype(float)
    return -np.log(selected.clip(MIN_PROBABILITY))


def compute_log_loss(actual: np.ndarray, probabilities: np.ndarray) -> float:
    return float(compute_row_log_losses(actual, probabilities).mean())


def compute_scaled_mse(actual: np.ndarray, predicted: np.ndarray, scale: np.ndarray) -> float:
    return float(np.mean(((actual - predicted) / scale) ** 2))


def compute_target_scale(y: np.ndarray) -> np.ndarray:
    return np.where(y.std(0) > 0, y.std(0), 1)


def make_proper_scorer(y: np.ndarray) -> Any:
    """Return a scorer: negated log loss for class indices `y`, else negated MSE / var(`y`)."""
    if y.dtype.kind != "f":
        return metrics.make_scorer(
            compute_log_loss, greater_is_better=False, response_method="predict_proba"
        )
    scale = compute_target_scale(y)
    return metrics.make_scorer(compute_scaled_mse, greater_is_better=False, scale=scale)


def score_outputs(actual: np.ndarray, outputs: np.ndarray, names: list[str]) -> Scores:
    """Score `outputs`: probabilities if `actual` holds class indices, else values of `names`."""
    if actual.dtype.kind == "f":
        return score_regression(actual, outputs, names)
    predicted, labels = outputs.argmax(1), np.unique(actual)
    _, recall, f1, _ = metrics.precision_recall_fscore_support(
        actual, predicted, labels=labels, average="macro", zero_division=0
    )
    scores = {
        "accuracy": float(np.mean(actual == predicted)),
        "balanced_accuracy": float(recall),
        "macro_f1": float(f1),
        "log_loss": compute_log_loss(actual, outputs),
    }
    if 2 <= len(labels) <= MAX_AUC_CLASSES:
        areas = [metrics.roc_auc_score(actual == label, outputs[:, label]) for label in labels]
        scores["roc_auc"] = float(np.mean(areas))
    return scores


def compute_intervals(
    actual: np.ndarray, outputs: np.ndarray, units: np.ndarray
) -> dict[str, list[float]]:
    """Return 95% bootstrap intervals of accuracy and log loss, or of R2 and one target's RMSE.

    Rows with the same id in `units` are resampled together. The scores are functions of sums over
    rows, so pooling units at random bounds the cost without discarding a row.
    """
    rng, units = np.random.default_rng(0), np.unique(units, return_inverse=True)[1]
    if not units.any():
        return {}
    units = rng.permutation(units.max() + 1)[units] % MAX_BOOTSTRAP_UNITS
    if is_regression := actual.dtype.kind == "f":
        targets = split_by_target(actual)
        centered = targets - targets.mean(1, keepdims=True)
        terms = [*(targets - split_by_target(outputs)) ** 2, *centered, *centered**2]
    else:
        terms = [outputs.argmax(1) == actual, compute_row_log_losses(actual, outputs)]
    sums, counts = np.array([np.bincount(units, term) for term in terms]), np.bincount(units)

    def compute_scores(indices: np.ndarray) -> np.ndarray:
        means = sums[:, indices].sum(1) / counts[indices].sum()
        if not is_regression:
            return means
        mse, mean, mean_square = means.reshape(3, -1)
        return np.array([np.mean(1 - mse / (mean_square - mean**2)), math.sqrt(mse[0])])

    with np.errstate(all="ignore"):  # R2 is undefined for a resample with a constant target
        bounds = stats.bootstrap(
            [np.arange(len(counts))],
            compute_scores,
            n_resamples=RESAMPLE_COUNT,
            vectorized=False,
            method="percentile",
            rng=rng,
        ).confidence_interval
    keys = ["r2", "rmse"][: 1 + (actual.ndim == 1)] if is_regression else ["accuracy", "log_loss"]
    intervals = dict(zip(keys, np.transpose(bounds).tolist()))
    if (
        not is_regression
    ):  # with few errors the bootstrap is too narrow, and with none it is a point
        wilson = stats.binomtest(int(terms[0].sum()), len(actual)).proportion_ci(method="wilson")
        candidates = [*intervals["accuracy"], *map(float, wilson)]
        intervals["accuracy"] = [min(candidates), max(candidates)]
    return {key: interval for key, interval in intervals.items() if np.isfinite(interval).all()}


def score_regression(actual: np.ndarray, predicted: np.ndarray, names: list[str]) -> Scores:
    """Return R2, RMSE and MAE; for several targets, the mean R2 and a "targets" dict."""
    target_scores = {
        name: {
            "r2": metrics.r2_score(y_true, y_pred),
            "rmse": metrics.root_mean_squared_error(y_true, y_pred),
            "mae": metrics.mean_absolute_error(y_true, y_pred),
        }
        for name, y_true, y_pred in zip(names, split_by_target(actual), split_by_target(predicted))
    }
    if len(names) == 1:
        return target_scores[names[0]]
    return {
        "r2": math.fsum(scores["r2"] for scores in target_scores.values()) / len(names),
        "targets": target_scores,
    }


def split_by_target(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).T.astype(float)


def flatten_scores(scores: Scores) -> dict[str, float]:
    """Return `scores` as a flat dict keyed by display title."""
    flat = {TITLES[key]: value for key, value in scores.items() if key in TITLES}
    for name, target_scores in scores.get("targets", {}).items():
        flat |= {
            f"{title} of {name}": value for title, value in flatten_scores(target_scores).items()
        }
    return flat


def format_score(value: float) -> str:
    """Format `value` for display.

    >>> [format_score(value) for value in (0.98765, 1, -0.00001, 0.00002, 123456.7, 7e25)]
    ['0.988', '1.000', '-1e-05', '2e-05', '123,457', '7e+25']
    """
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.001 <= abs(value) < 1000 or not value else f"{value:.3g}"
