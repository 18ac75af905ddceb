"""Inspecting autograd: explanations, drawings, generated source and plots.

The gradient rules run under the tracer. `expressions` converts the trace to expressions, `simplify`
applies algebra to them, and `numpy_printer` renders them as NumPy source.
"""

from .checking import check_backprop
from .drawing import draw
from .explanation import explain
from .model_summary import summary
from .plots import (
    plot_confusion_matrix,
    plot_gradient_sizes,
    plot_learning_curves,
    plot_optimizer_paths,
    plot_search,
)
from .regions import plot_decision_regions, plot_margin
from .source import backprop_source

__all__ = [
    "backprop_source",
    "check_backprop",
    "draw",
    "explain",
    "plot_confusion_matrix",
    "plot_decision_regions",
    "plot_gradient_sizes",
    "plot_learning_curves",
    "plot_margin",
    "plot_optimizer_paths",
    "plot_search",
    "summary",
]
