"""Ops that write to their first input. `methods.in_place` records such writes in the graph."""

from typing import Any

import numpy as np

from ..core import Op, OpKind


def _write_values(target: np.ndarray, values: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    target[indices or ...] = values
    return target


def _update_values(target: np.ndarray, other: Any, function: Op) -> np.ndarray:
    return function.forward(target, other, target)


# `target[indices] = values`. Without indices, all elements are written.
write = Op("write", _write_values, kind=OpKind.EFFECT)
# `target = function(target, other)` without a temporary, for an op whose forward is a ufunc.
update = Op("update", _update_values, kind=OpKind.EFFECT)
