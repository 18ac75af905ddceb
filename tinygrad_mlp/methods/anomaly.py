"""Anomaly detection: locating the op that first produced a NaN."""

import contextlib
import linecache
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import sort_topologically
from ..core.annotations import Tensor

enabled = False  # for every thread, as in PyTorch


def is_anomaly_enabled() -> bool:
    return enabled


class set_detect_anomaly:
    """Make `backward` stop at the first NaN, and report the op and its source line.

    A call sets `mode` globally, and a `with` statement sets it for its block. While it is enabled,
    training is eager and slower.
    """

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        global enabled
        self._previous, enabled = enabled, bool(mode and check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        global enabled
        enabled = self._previous


def detect_anomaly(check_nan: bool = True) -> Any:
    """`set_detect_anomaly(True)`, for a `with` block or a decorated function."""

    @contextlib.contextmanager
    def enable_detection() -> Any:
        with set_detect_anomaly(True, check_nan):
            yield

    return enable_detection()


def check_input_grads(node: Any, grad: Tensor, input_grads: Sequence[Tensor | None]) -> None:
    """Raise if the rules of `node` gave a gradient that holds NaN."""
    for index, (parent, input_grad) in enumerate(zip(node.parents, input_grads)):
        if input_grad is None or parent is None:
            continue
        if not np.isnan(input_grad.read_array("anomaly detection")).any():
            continue
        nodes = sort_topologically([node])
        origin = next((n for n in nodes if not n.is_freed and np.isnan(n.values[0]).any()), None)
        cause = (
            f"The first NaN in the forward pass came from {_describe_node(origin)}"
            if origin
            else f"The forward pass had none, so this is the gradient of {_describe_node(node)}"
        )
        raise RuntimeError(
            f"Function '{node.name()}' returned nan values in its {index}th output. {cause}"
        )


def _describe_node(node: Any) -> str:
    if node.source_location is None:
        return f"{node.op.name}. To see its line, turn detection on before the forward pass."
    file, line = node.source_location
    return f"{node.op.name}, at {file}, line {line}:\n    {linecache.getline(file, line).strip()}"
