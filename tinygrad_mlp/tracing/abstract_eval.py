"""Abstract evaluation: a trace needs only the shape and dtype of a large result.

Tracing a large step is then about as fast as tracing a small one, and takes no memory, since
zeros that are never touched are not allocated.
"""

from typing import Any

import numpy as np

from ..core import Op, OpKind, run_forward
from ..ops import infer_shape
from .ir import BUILTIN_OPS

MIN_ABSTRACT_SIZE = 4096  # elements; smaller ops are faster to compute than to infer
_ABSTRACT_KINDS = (OpKind.ELEMENTWISE, OpKind.REDUCTION, OpKind.CONTRACTION)


def infer_result(op: Op, arrays: list[Any], options: dict[str, Any]) -> np.ndarray | None:
    """Zeros in place of the result of `op`, or None if it must be computed."""
    sizes = [operand.size for operand in arrays if type(operand) is np.ndarray]
    if sum(sizes) < MIN_ABSTRACT_SIZE or 0 in sizes:
        return None
    if op.kind not in _ABSTRACT_KINDS or op not in BUILTIN_OPS:
        return None
    is_matrix_product = op.kind is OpKind.CONTRACTION and arrays[0].ndim == 2 == arrays[1].ndim
    if not (is_matrix_product or all(map(_is_row_major, arrays))):
        return None  # NumPy would give the result the memory order of its inputs
    shape = infer_shape(op, [np.shape(operand) for operand in arrays], options)
    samples = [np.ones((1,) * x.ndim, x.dtype) if type(x) is np.ndarray else x for x in arrays]
    return np.zeros(shape or (), run_forward(op, samples, options).dtype)


def _is_row_major(operand: Any) -> bool:
    if type(operand) is not np.ndarray or operand.flags.c_contiguous:
        return True
    strides = [abs(step) for step, size in zip(operand.strides, operand.shape) if step and size > 1]
    return strides == sorted(strides, reverse=True)
