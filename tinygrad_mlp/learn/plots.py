"""Plots of training. Each draws on the axes `ax`, or on new ones, and returns them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
lazy from sklearn.metrics import ConfusionMatrixDisplay

from ..autograd import Tensor, enable_grad, no_grad
from ..creation import tensor
from ..dtypes import float64
from ..errors import require_module
from ..nn import Module
from ..optim import Optimizer
from ..training import History
from .model_trace import Objective, ReferencePass
from .regions import add_legend_below, escape_label, get_axes, predict_labels, unwrap_estimator


def plot_learning_curves(history: Any, ax: Any = None) -> Any:
    """Plot the training and validation loss by epoch, with the best epoch marked.

    `history` is what `fit` returns, a fitted MLP estimator, or a dict of them to compare, in which
    the validation losses are dashed.
    """
    runs = history if isinstance(history, Mapping) else {"": history}
    histories = {
        escape_label(k): getattr(unwrap_estimator(run)[0], "history_", run)
        for k, run in runs.items()
    }
    if not all(isinstance(run, History) and run.train_loss for run in histories.values()):
        raise TypeError(
            "plot_learning_curves takes the History that fit returns, a fitted MLP estimator, or a "
            "dict of them, each with at least one epoch."
        )
    ax, values = get_axes(ax), []
    for index, (label, run) in enumerate(histories.items()):
        epochs, color = np.arange(1, len(run.train_loss) + 1), f"C{index}"
        ax.plot(epochs, run.train_loss, color=color, label=label or "training")
        if run.val_loss:
            color, name = color if label else "C1", f"{label} validation".strip()
            ax.plot(epochs, run.val_loss, "--" if label else "-", color=color, label=name)
        if run.best_epoch is not None and (run.val_loss or not label):
            best = run.best_epoch + 1, (run.val_loss or run.train_loss)[run.best_epoch]
            name = "" if label else f"best epoch, {best[0]}"
            ax.plot(*best, "o", color=color, markeredgecolor="black", label=name)
            ax.axvline(best[0], color="0.6", linestyle=":")
        values += [*run.train_loss, *run.val_loss]
    has_wide_range = 0 < 20 * min(values) < max(values)
    ax.set(xlabel="epoch", ylabel="loss", yscale="log" if has_wide_range else "linear")
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def plot_optimizer_paths(
    function: Callable[[Tensor], Tensor],
    optimizers: Mapping[str, Callable[[list[Tensor]], Any]],
    start: Sequence[float],
    steps: int = 50,
    ax: Any = None,
) -> Any:
    """Plot the paths that optimizers take over the contours of a loss of two weights.

    Args:
        function: the loss, from a tensor `w` of two numbers.
        optimizers: for each label, a function from the list of parameters to an optimizer, or to a
            scheduler on one.
        start: the initial value of `w`.
        steps: the number of updates by each optimizer.
        ax: if its limits are set, they are kept, so that several plots can be compared.
    """
    if len(start) != 2:
        raise ValueError(f"start must hold two numbers, one for each axis, not {len(start)}.")
    paths = {
        escape_label(k): _compute_path(function, make_optimizer, start, steps)
        for k, make_optimizer in optimizers.items()
    }
    stable_paths = [path for path, diverged in paths.values() if not diverged]
    points = np.concatenate(stable_paths or [path[:3] for path, _ in paths.values()])
    padding = 0.15 * np.ptp(points, axis=0).clip(min=0.2 * np.ptp(points, axis=0).max() or 1)
    low, high = points.min(axis=0) - padding, points.max(axis=0) + padding
    ax = get_axes(ax)
    if not ax.get_autoscale_on():
        low, high = np.transpose([ax.get_xlim(), ax.get_ylim()])
    grid_x, grid_y = np.linspace(low, high, 50).T
    with no_grad():
        losses = np.array(
            [[function(tensor([a, b], dtype=float64)).item() for a in grid_x] for b in grid_y]
        )
    levels = np.unique(np.quantile(losses[np.isfinite(losses)], np.linspace(0.06, 1, 14) ** 2))
    ax.contour(grid_x, grid_y, losses, levels, colors="0.78", linewidths=0.8, linestyles="solid")
    for label, (path, diverged) in paths.items():
        ax.plot(*path.T, ".-", linewidth=1.3, label=f"{label} (diverges)" if diverged else label)
    ax.plot(*start, "k*", markersize=13, label="start")
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), xlabel="w[0]", ylabel="w[1]")
    return add_legend_below(ax)


def _compute_path(
    function: Any, make_optimizer: Any, start: Sequence[float], steps: int
) -> tuple[np.ndarray, bool]:
    if not callable(make_optimizer):
        raise TypeError(
            "Each optimizer is given as a function of the parameters, such as "
            "lambda params: optim.SGD(params, lr=0.1)."
        )
    w = tensor(start, dtype=float64, requires_grad=True)
    stepper = make_optimizer([w])
    optimizer = stepper if isinstance(stepper, Optimizer) else stepper.optimizer

    @enable_grad()
    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = function(w)
        loss.backward()
        return loss

    path, losses = [w.tolist()], []
    for _ in range(steps):
        losses.append(optimizer.step(closure).item())
        if stepper is not optimizer:
            stepper.step()
        if not (np.abs(w.array) < 1e12).all():
            return np.array(path), True
        path.append(w.tolist())
    return np.array(path), bool(losses and losses[-1] - losses[0] > 10 * abs(losses[0]))


def plot_gradient_sizes(
    model: Module | Mapping[str, Module],
    loss_fn: Callable[..., Any],
    x: Any,
    y: Any,
    ax: Any = None,
) -> Any:
    """Plot the root mean square of each layer's weight gradient.

    `model` is a Module or a dict of them. `loss_fn`, `x` and `y` are as for `backprop_source`.
    """
    models = model if isinstance(model, Mapping) else {"": model}
    ax = get_axes(ax)
    for label, network in models.items():
        trace = ReferencePass(Objective(network, loss_fn, x, y))
        grads = [v for name, v in trace.gradients.items() if name not in trace.unused_names]
        weights = ([grad for grad in grads if grad.ndim > 1] or grads)[::-1]
        sizes = [np.sqrt(np.mean(np.square(grad, dtype=float))) for grad in weights]
        ax.plot(range(1, len(sizes) + 1), sizes, "o-", label=escape_label(label))
    ax.set(xlabel="layer, from the input", ylabel="size of the weight gradient (RMS)", yscale="log")
    ax.locator_params(axis="x", integer=True, nbins=12)
    if isinstance(model, Mapping):
        ax.legend()
    return ax


def plot_search(search: Any, ax: Any = None) -> Any:
    """Plot the scores of `search`, a fitted `TopologySearch`, against each network's size."""
    results = getattr(search, "cv_results_", {})
    if "n_weights" not in results:
        raise TypeError("plot_search takes a TopologySearch, after its fit.")
    sizes, scores, errors = (results[k] for k in ("n_weights", "mean_test_score", "sem_test_score"))
    ax, best, chosen = get_axes(ax), np.nanargmax(scores), search.best_index_
    band = scores[best] - errors[best], scores[best]
    ax.axhspan(*band, color="C1", alpha=0.15, label="best, less 1 s.e.")
    ax.plot(sizes, results["mean_train_score"], "x", color="C0", label="training")
    ax.errorbar(sizes, scores, errors, fmt="o", color="C1", capsize=2, label="validation")
    widths = "-".join(map(str, search.best_topology_))
    name = f"{widths} units" if widths else "no hidden layer"
    marker_style = {"markersize": 14, "fillstyle": "none", "label": f"chosen: {name}"}
    ax.plot(sizes[chosen], scores[chosen], "ko", **marker_style)
    ax.set(xscale="log", xlabel="weights in the network", ylabel="score")
    ax.xaxis.set_major_formatter("{x:,g}")
    return add_legend_below(ax, columns=2)


def plot_confusion_matrix(
    model: Any, x: Any, y: Any, ax: Any = None, *, threshold: float | None = None, **options: Any
) -> Any:
    """Plot the confusion matrix of `model` on the rows `x` and the labels `y`.

    `model` and `threshold` are as for `plot_decision_regions`. `options` are passed to
    scikit-learn's `ConfusionMatrixDisplay.from_predictions`.
    """
    require_module("sklearn", "learn")
    predictions, labels = predict_labels(model, x, y, threshold)
    classes = options.get("labels", np.union1d(labels, predictions))
    display_labels = [
        f"{label:g}" if isinstance(label, np.floating) else escape_label(label) for label in classes
    ]
    options = {
        "cmap": "Blues",
        "colorbar": False,
        "display_labels": display_labels,
        "im_kw": {"vmin": 0},
    } | options
    display = ConfusionMatrixDisplay.from_predictions(
        labels, predictions, ax=get_axes(ax), **options
    )
    if display.text_ is not None:  # scikit-learn's text colors ignore `vmin`
        for text, count in zip(display.text_.flat, display.confusion_matrix.flat):
            text.set_color(display.im_.cmap(float(display.im_.norm(count) < 0.5)))
    return display.ax_
