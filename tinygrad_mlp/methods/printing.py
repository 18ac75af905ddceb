"""Formatting a tensor as text, in PyTorch's layout."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from .. import dtypes
from ..core.annotations import Tensor

_PROFILES: dict[str, dict[str, float]] = {
    "default": {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80},
    "short": {"precision": 2, "threshold": 1000, "edgeitems": 2, "linewidth": 80},
    "full": {"precision": 4, "threshold": math.inf, "edgeitems": 3, "linewidth": 80},
}
_options = SimpleNamespace(**_PROFILES["default"], sci_mode=None)
_PREFIX = "tensor("


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print.

    Args:
        precision: digits after the point.
        threshold: a tensor with more elements than this is summarized.
        edgeitems: the number of entries shown at each end of a summarized dim.
        linewidth: the maximum number of characters in a line.
        profile: "default", "short" or "full": the defaults for the other arguments.
        sci_mode: whether to use scientific notation. With None, it depends on the values.
    """
    overrides = dict(zip(_PROFILES["default"], (precision, threshold, edgeitems, linewidth)))
    vars(_options).update(_PROFILES[profile] if profile else {}, sci_mode=sci_mode)
    vars(_options).update({name: value for name, value in overrides.items() if value is not None})


def format_tensor(tensor: Tensor) -> str:
    """The values of `tensor`, followed by the shape, dtype and `grad_fn` where not implied."""
    array, suffixes = tensor.read_array("printing"), []
    implicit_dtypes = [
        dtypes.get_default_dtype(),
        *([dtypes.int64, dtypes.bool] if array.size else []),
    ]
    if not array.size and array.ndim != 1:
        suffixes.append(f"size={array.shape}")
    if tensor.dtype not in implicit_dtypes:
        suffixes.append(f"dtype={tensor.dtype}")
    if tensor.requires_grad:
        grad_fn: Any = tensor.grad_fn
        suffixes.append(f"grad_fn=<{grad_fn.name()}>" if grad_fn else "requires_grad=True")

    text = _PREFIX + (_format_values(array) if array.size else "[]")
    line_length = len(text) - text.rfind("\n") + 1
    for suffix in suffixes:
        line_length += len(suffix) + 2
        if line_length > _options.linewidth:
            text, line_length = f"{text},\n{' ' * len(_PREFIX)}{suffix}", len(_PREFIX) + len(suffix)
        else:
            text = f"{text}, {suffix}"
    return text + ")"


def _format_values(array: np.ndarray) -> str:
    edge_count = _options.edgeitems
    is_summarized = [
        array.size > _options.threshold and size > 2 * edge_count for size in array.shape
    ]
    for dim in np.flatnonzero(is_summarized):
        array = array.take(np.r_[:edge_count, -edge_count:0], dim)
    format_number, width = _make_number_formatter(array)

    def format_nested(part: Any, dim: int) -> str:
        if dim == array.ndim:
            return format_number(part).rjust(width)
        items, indent = [format_nested(item, dim + 1) for item in part], len(_PREFIX) + dim
        inner_ndim = array.ndim - dim - 1
        if is_summarized[dim]:
            items.insert(edge_count, "..." if inner_ndim else " ...")
        if not inner_ndim:
            count = max(1, (_options.linewidth - indent) // (width + 2))
            items = [
                ", ".join(items[start : start + count]) for start in range(0, len(items), count)
            ]
        separator = "," + "\n" * max(inner_ndim, 1) + " " * (indent + 1)
        return f"[{separator.join(items)}]"

    return format_nested(array.tolist(), 0)


def _make_number_formatter(array: np.ndarray) -> tuple[Callable[[Any], str], int]:
    """Return a formatter for all elements of `array`, and the column width."""
    format_number: Callable[[Any], str] = str
    if array.dtype.kind == "f":
        # Zeros and non-finite values do not affect the format.
        array = array[np.isfinite(array) & (array != 0)].astype(float)
        is_scientific = _options.sci_mode if array.size else False
        if is_scientific is None:
            min_magnitude, max_magnitude = float(abs(array).min()), float(abs(array).max())
            is_scientific = (
                max_magnitude / min_magnitude > 1000 or max_magnitude > 1e8 or min_magnitude < 1e-4
            )
        is_integral = (array == array.round()).all()
        spec = f".{_options.precision}{'e' if is_scientific else 'f'}"
        format_number = ("{:#.0f}" if is_integral and not is_scientific else f"{{:{spec}}}").format
    return format_number, max(
        (len(format_number(value)) for value in array.ravel().tolist()), default=1
    )
