"""The report's figures, each as an SVG document."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import metrics
lazy from matplotlib import dates, rc_context, ticker
lazy from matplotlib.figure import Figure  # pyplot would start a GUI backend
lazy from sklearn.calibration import calibration_curve

from ..training import History
lazy from ..learn import plot_learning_curves

MAX_POINTS, MIN_LOG_SKEWNESS = 2000, 2.0
POINT_STYLE: dict[str, Any] = {"markersize": 4, "alpha": 0.5, "markeredgewidth": 0}
GUIDE_STYLE: dict[str, Any] = {"color": "0.55", "linewidth": 1, "linestyle": "--"}
SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, so the browser supplies the glyphs
    "svg.hashsalt": "",
    "text.parse_math": False,  # a label may contain dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "axes.titley": 1.02,  # a fixed position skips a layout pass
    "legend.fontsize": 9,
}


@contextlib.contextmanager
def use_plot_settings() -> Iterator[None]:
    """Apply the matplotlib settings that the functions of this module need."""
    with rc_context(SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


def plot_predictions(name: str, actual: np.ndarray, predicted: np.ndarray) -> list[bytes]:
    """Plot `predicted` against `actual`, and the residuals, of the target `name`."""
    threshold = _get_log_threshold(actual)
    sample = slice(None, None, -(-len(actual) // MAX_POINTS))
    actual, predicted = actual[sample], predicted[sample]
    suffix = " (log scale)" if threshold else ""
    scatter = _make_axes(name, f"actual{suffix}", f"predicted{suffix}")
    ylabel = "actual / predicted (log scale)" if threshold else "actual - predicted"
    residuals = _make_axes(f"residuals of {name}", f"predicted{suffix}", ylabel)
    errors = actual - predicted
    if threshold:  # symlog is linear below the threshold, so it also shows zeros
        for set_scale in scatter.set_xscale, scatter.set_yscale, residuals.set_xscale:
            set_scale("symlog", linthresh=threshold, linscale=0.4)
        residuals.set_yscale("log")
        errors = actual.clip(threshold) / predicted.clip(threshold)
    limits = [min(actual.min(), predicted.min()), max(actual.max(), predicted.max())]
    scatter.plot(limits, limits, **GUIDE_STYLE)
    scatter.plot(actual, predicted, "o", **POINT_STYLE)
    residuals.axhline(1 if threshold else 0, **GUIDE_STYLE)
    residuals.plot(predicted, errors, "o", **POINT_STYLE)
    _format_ticks(scatter.xaxis, scatter.yaxis, residuals.xaxis, residuals.yaxis)
    return [_to_svg(scatter), _to_svg(residuals)]


def _get_log_threshold(values: np.ndarray) -> float | None:
    """Return the power of 10 where a log scale starts, if `values` are skewed and non-negative."""
    if values.min() < 0 or not np.ptp(values) or not stats.skew(values) >= MIN_LOG_SKEWNESS:
        return None
    low, high = np.quantile(values[values > 0], [0.05, 1])
    return float(10 ** np.floor(np.log10(low))) if high > 10 * low else None


def plot_class_curves(
    actual: np.ndarray, probabilities: np.ndarray, labels: dict[int, str]
) -> list[bytes]:
    """Plot the ROC, precision-recall and calibration curves of each class index in `labels`."""
    axes = roc, precision_recall, calibration = [
        _make_axes("ROC", "false positive rate", "true positive rate"),
        _make_axes("Precision-recall", "recall", "precision"),
        _make_axes("Calibration", "predicted probability", "observed frequency"),
    ]
    legends: list[list[str]] = [[], [], []]
    for index, label in labels.items():
        is_positive, scores = actual == index, probabilities[:, index].clip(0, 1)
        false_rate, true_rate, _ = metrics.roc_curve(is_positive, scores)
        roc.plot(false_rate, true_rate)
        precision, recall, _ = metrics.precision_recall_curve(is_positive, scores)
        precision_recall.plot(recall, precision, drawstyle="steps-post")
        observed, expected = calibration_curve(
            is_positive, scores, n_bins=int(np.clip(len(scores) // 15, 4, 10)), strategy="quantile"
        )
        calibration.plot(expected, observed, "o-", markersize=4)
        label = _shorten(label, 20)
        legends[0].append(f"{label}: AUC {metrics.auc(false_rate, true_rate):.3f}")
        legends[1].append(f"{label}: AP {-np.diff(recall) @ precision[:-1]:.3f}")
        legends[2].append(label)
    for ax, legend, location in zip(axes, legends, ["lower right", "best", "upper left"]):
        ax.legend(list(ax.lines), legend, loc=location)
        ax.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    for ax in roc, calibration:
        ax.plot([0, 1], [0, 1], **GUIDE_STYLE)
    if len(labels) == 1:
        precision_recall.axhline(is_positive.mean(), **GUIDE_STYLE)
    return [_to_svg(ax) for ax in axes]


def plot_dependence(
    grid: pd.Series, curves: np.ndarray, labels: Sequence[str], ylabel: str, limits: list[float]
) -> bytes:
    """Plot `curves`, named by `labels`, over a column's values `grid`, with the y axis `limits`."""
    ax = _make_axes(str(grid.name), "", ylabel)
    _format_ticks(ax.yaxis)
    if grid.dtype == "category":
        ax.plot(curves.T, "o", markersize=7)
        names = [_shorten(str(label), 14) for label in grid]
        rotation = (
            {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
            if max(map(len, names)) * len(names) > 36
            else {}
        )
        ax.set_xticks(range(len(grid)), names, **rotation)
        ax.set_xlim(-0.5, len(grid) - 0.5)
        ax.figure.subplots_adjust(bottom=0.27 if rotation else None)
    else:
        ax.plot(grid.to_numpy(), curves.T, "o-", markersize=3)
        if grid.dtype.kind == "M":
            locator = dates.AutoDateLocator(minticks=2, maxticks=6)
            ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        else:
            _format_ticks(ax.xaxis)
    margin = 0.05 * (limits[1] - limits[0])
    if margin:
        ax.set_ylim(limits[0] - margin, limits[1] + margin)
    if len(labels) > 1:  # above the axes, where its markers cannot be mistaken for data
        names = [_shorten(label, 12) for label in labels]
        ax.figure.legend(list(ax.lines), names, loc="upper center", ncols=3, frameon=False)
        ax.figure.subplots_adjust(top=0.82 if len(labels) <= 3 else 0.77)
    return _to_svg(ax)


def plot_losses(history: History) -> bytes:
    """Plot the training and validation loss in `history` by epoch."""
    ax = plot_learning_curves(history, ax=_make_axes("", "", "", width=7))
    _format_ticks(ax.yaxis)
    return _to_svg(ax)


def _make_axes(title: str, xlabel: str, ylabel: str, width: float = 4.4) -> Any:
    # Fixed margins fit the bounded tick labels, and take half the time of a layout engine.
    ax = Figure(figsize=(width, 3.6)).add_subplot()
    ax.figure.subplots_adjust(left=0.85 / width, right=1 - 0.25 / width, bottom=0.14, top=0.9)
    ax.set(title=_shorten(title, 40), xlabel=xlabel, ylabel=_shorten(ylabel, 40))
    return ax


def _format_ticks(*axes: Any) -> None:
    for axis in axes:
        axis.set_minor_locator(ticker.NullLocator())
        if axis.get_scale() == "linear":
            axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        else:
            axis.set_major_formatter(lambda value, _: f"{value:g}")
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1e3 * low else (1,)))
        elif axis.get_scale() == "symlog":
            axis.get_major_locator().set_params(numticks=9)


def _shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _to_svg(ax: Any) -> bytes:
    ax.figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()
