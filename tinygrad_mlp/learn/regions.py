"""Plots of a classifier's predictions over a plane of two inputs."""

import re
from typing import Any

import numpy as np
lazy from matplotlib import pyplot

from ..autograd import Tensor
from ..errors import require_module
from ..nn import Linear, Module, Sequential, Sigmoid
from .model_summary import collect_layer_outputs

GRID_RESOLUTION = 300  # points along each side of the grid
MAX_UNIT_LINE_COUNT = 32  # more hidden units than this would hide the regions
MARKERS = "os^Dv<>PXh"


def get_axes(ax: Any) -> Any:
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax is not None:
        return ax
    require_module("matplotlib", "learn")
    return pyplot.subplots(layout="constrained")[1]


def escape_label(label: Any) -> str:
    """Escape `label`: matplotlib parses `$5 to $9` as math, and omits `_x` from a legend."""
    return re.sub("^_", " _", str(label)).replace("$", r"\$")


def _to_array(values: Any) -> np.ndarray:
    return values.array if isinstance(values, Tensor) else np.asarray(values)


def _to_labels(y: Any) -> np.ndarray:
    """Return one label per row, from labels, a column of them, or one-hot rows."""
    array = _to_array(y)
    return array.argmax(axis=1) if array.ndim == 2 and array.shape[1] > 1 else array.ravel()


def _match_table_type(x: Any, points: np.ndarray) -> Any:
    """Return `points` as a DataFrame if `x` is one, since an estimator checks column names."""
    return type(x)(points, columns=x.columns) if hasattr(x, "iloc") else points


def predict_labels(
    model: Any, x: Any, y: Any, threshold: float | None, labeled_x: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictions for `x`, and `y` as labels. `y` labels `labeled_x`, or else `x`."""
    labels = _to_labels(y)
    if hasattr(model, "predict"):
        return _to_labels(model.predict(_to_array(x) if isinstance(x, Tensor) else x)), labels
    scores, classes = _compute_scores(model, x), np.unique(labels)
    if scores.shape[1] > 1:
        are_indices = np.isin(classes, np.arange(scores.shape[1])).all()
        if not are_indices and len(classes) != scores.shape[1]:
            raise ValueError(
                f"The model has {scores.shape[1]} outputs and y has the classes {classes}. Number "
                "the classes from 0, in the order of the outputs."
            )
        best = scores.argmax(axis=1)
        return best.astype(labels.dtype) if are_indices else classes[best], labels
    if len(classes) != 2:
        raise ValueError(f"A single output separates two classes, and y has {len(classes)}.")
    if threshold is None:
        labeled_scores = scores if labeled_x is None else _compute_scores(model, labeled_x)
        threshold = _infer_threshold(model, labeled_scores, labels)
    return classes[(scores[:, 0] > threshold).astype(int)], labels


def _compute_scores(model: Any, x: Any) -> np.ndarray:
    if not callable(model):
        raise TypeError(
            f"Expected a Module, an estimator or a function, not {type(model).__name__}."
        )
    scores = _to_array(
        collect_layer_outputs(model, x)[""] if isinstance(model, Module) else model(_to_array(x))
    )
    return scores.reshape(len(scores), -1).astype(float)


def _infer_threshold(model: Any, scores: np.ndarray, labels: np.ndarray) -> float:
    """Return 0 if `scores` are logits, and the midpoint of the two labels if they fit those."""
    classes = np.unique(labels)
    if isinstance(model, Sequential) and isinstance(model[-1], Sigmoid):
        return 0.5
    if classes.dtype.kind not in "biuf":
        return 0.5 if scores.min() >= 0 else 0.0
    low, high = classes.astype(float)
    # Outputs fitted to the labels lie between them, and logits of the lower class lie below.
    is_logit = np.median(scores[labels == classes[0]]) < low - (high - low) / 4
    return 0.0 if is_logit and low == 0 else (low + high) / 2


def _scatter_classes(x: Any, y: Any, ax: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
    """Scatter the classes. Return the axes, the grid's two coordinates, and its points."""
    points, labels = _to_array(x).astype(float), _to_labels(y)
    if points.ndim != 2 or points.shape[1] != 2 or len(points) != len(labels):
        raise ValueError(
            f"This plot needs x with two columns and a label for each row, and x has shape "
            f"{points.shape} for {len(labels)} labels. Fit the model on two columns."
        )
    spans = np.ptp(points, axis=0)
    padding = 0.12 * np.where(spans, spans, 1) * (2 if len(points) < 10 else 1)
    low, high = points.min(axis=0) - padding, points.max(axis=0) + padding
    ax, size = get_axes(ax), float(np.clip(9000 / len(points), 10, 60))
    for index, label in enumerate(np.unique(labels)):
        style = {"color": f"C{index}", "marker": MARKERS[index % 10], "edgecolors": "white"}
        name = f"class {label:g}" if labels.dtype.kind in "iuf" else escape_label(label)
        ax.scatter(*points[labels == label].T, size, label=name, linewidths=0.4, zorder=3, **style)
    names = list(map(escape_label, getattr(x, "columns", ("x1", "x2"))))
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), xlabel=names[0], ylabel=names[1])
    grid_x, grid_y = np.meshgrid(*np.linspace(low, high, GRID_RESOLUTION).T)
    return ax, grid_x, grid_y, np.column_stack([grid_x.ravel(), grid_y.ravel()])


def add_legend_below(ax: Any, columns: int = 3) -> Any:
    """Put the legend below `ax`. The padding is in font units, so it clears the x label."""
    style = {"frameon": False, "columnspacing": 1, "handletextpad": 0.4, "borderaxespad": 3.4}
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns, **style)
    return ax


def plot_decision_regions(
    model: Any,
    x: Any,
    y: Any,
    ax: Any = None,
    *,
    lines: bool = True,
    threshold: float | None = None,
) -> Any:
    """Plot the class that `model` predicts at each point of the plane, and the data.

    Args:
        model: a Module, a fitted classifier, or a function from an array of rows to scores.
        x, y: rows with two columns, and their labels.
        ax: the matplotlib axes to draw on. The default is a new figure.
        lines: also draw where the weighted sum of each unit of the first hidden layer is zero.
        threshold: the decision threshold for a single output. The default is the midpoint of the
            two labels, or 0 if the outputs are evidently logits.
    """
    ax, grid_x, grid_y, grid = _scatter_classes(x, y, ax)
    grid = _match_table_type(x, grid)
    predictions, labels = predict_labels(model, grid, y, threshold, labeled_x=x)
    for index, label in enumerate(np.unique(labels)):
        region = (predictions == label).reshape(grid_x.shape).astype(float)
        ax.contourf(grid_x, grid_y, region, [0.5, 1.5], colors=[f"C{index}"], alpha=0.22)
    preactivations = _compute_preactivations(model, grid) if lines else np.empty((0, 0))
    if 0 < preactivations.shape[1] <= MAX_UNIT_LINE_COUNT:
        style = {"linestyles": "dashed", "linewidths": 1.1, "colors": "0.25"}
        for unit in preactivations.T:
            ax.contour(grid_x, grid_y, unit.reshape(grid_x.shape), [0], **style)
        ax.plot([], [], "--", color="0.25", linewidth=1.1, label="hidden unit")
    return add_legend_below(ax)


def unwrap_estimator(model: Any, x: Any = None) -> tuple[Any, Any]:
    """Return the estimator inside a search or a Pipeline, and `x` transformed into its input."""
    if hasattr(model, "best_estimator_"):
        return unwrap_estimator(model.best_estimator_, x)
    if hasattr(model, "named_steps"):
        x = x if x is None or len(model) == 1 else model[:-1].transform(x)
        return unwrap_estimator(model[-1], x)
    return model, x


def _compute_preactivations(model: Any, grid: Any) -> np.ndarray:
    """Return the pre-activations of the first hidden layer, or an empty array if it has none."""
    model, grid = unwrap_estimator(model, grid)
    network = getattr(model, "module_", model)
    if isinstance(network, Module):
        layers = {name for name, layer in network.named_modules() if isinstance(layer, Linear)}
        if len(layers) > 1:
            outputs = collect_layer_outputs(network, grid)
            return next(output.array for name, output in outputs.items() if name in layers)
    return np.empty((0, 0))


def plot_margin(model: Any, x: Any, y: Any, ax: Any = None) -> Any:
    """Plot the boundary of a two-class model, its margins at -1 and 1, and its support vectors.

    Args:
        model: a fitted model with a `decision_function`, such as `Adatron` or scikit-learn's `SVC`.
        x, y, ax: as for `plot_decision_regions`.
    """
    if not hasattr(model, "decision_function") or len(np.unique(_to_labels(y))) != 2:
        raise ValueError(
            "plot_margin needs two classes and a fitted model with a decision_function, such as "
            "Adatron. For any other, use plot_decision_regions."
        )
    ax, grid_x, grid_y, grid = _scatter_classes(x, y, ax)
    scores = np.reshape(model.decision_function(_match_table_type(x, grid)), grid_x.shape)
    ax.contourf(grid_x, grid_y, scores, [-1, 1], colors=["0.92"])
    ax.contour(grid_x, grid_y, scores, [-1, 0, 1], colors="0.2", linestyles=["--", "-", "--"])
    ax.plot([], [], "-", color="0.2", label="boundary")
    ax.plot([], [], "--", color="0.2", label="margin")
    estimator, transformed_x = unwrap_estimator(model, x)
    if hasattr(estimator, "support_vectors_"):
        vectors = np.asarray(estimator.support_vectors_)
        if transformed_x is not x:  # they are in the Pipeline's units, so look up the original rows
            vector_set = set(map(tuple, vectors))
            vectors = _to_array(x)[[tuple(row) in vector_set for row in _to_array(transformed_x)]]
        style = {"facecolors": "none", "edgecolors": "black", "zorder": 4}
        ax.scatter(*vectors.T, 170, label="support vector", **style)
    return add_legend_below(ax)
