"""Faster NumPy formulations of ops, for the inputs on which the op's own forward is slow.

Each function returns None where it does not apply.
"""

import functools
from typing import Any

import numpy as np

from ..ops.indexing import is_in_range

MIN_INDEX_COUNT = 512  # from which one flat index repays the check of its range
_WARM_UP_SIZE = 2**14  # elements, from which a few products repay `_warm_up_blas`
_MAX_DOT_SIZE = 4096  # elements; above it, the lower overhead of `dot` no longer matters


def multiply_matrices(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # `dot` has half the overhead of `matmul`, but treats one element as a scale, so that 0 * NaN
    # is 0. For a column times a row, as in a layer of one input or output, only `dot` uses BLAS.
    if x.ndim == 2 == y.ndim and x.size > 1 and y.size > 1:
        if (x.size <= _MAX_DOT_SIZE and y.size <= _MAX_DOT_SIZE) or len(y) == 1:
            return x.dot(y)
    if x.size > _WARM_UP_SIZE:
        _warm_up_blas()
    return x @ y


@functools.cache
def _warm_up_blas() -> None:
    """Until a larger product has run, OpenBLAS can take three times as long for 200 to 320 rows."""
    square = np.ones((400, 400), np.float32)
    square @ square


def flatten_indices(indices: tuple[np.ndarray, ...], shape: tuple[int, ...]) -> np.ndarray | None:
    """One index into the merged leading dims. None if an index is negative or out of range."""
    flat_index = None
    for index, size in zip(indices, shape):
        if not is_in_range(index, 0, size - 1):
            return None
        flat_index = index if flat_index is None else flat_index * size + index
    return None if flat_index is None else np.asarray(flat_index)


def take_flat(x: np.ndarray, *indices: np.ndarray) -> np.ndarray | None:
    if not x.flags.c_contiguous or max(index.size for index in indices) < MIN_INDEX_COUNT:
        return None
    index = indices[0] if len(indices) == 1 else flatten_indices(indices, x.shape)
    return None if index is None else x.reshape(-1, *x.shape[len(indices) :]).take(index, 0)


def put_flat(x: np.ndarray, values: np.ndarray, *indices: np.ndarray) -> np.ndarray | None:
    if values.size <= MIN_INDEX_COUNT or (index := flatten_indices(indices, x.shape)) is None:
        return None
    out = x.copy()
    out.reshape(-1, *x.shape[len(indices) :])[index] = values
    return out


def divide_in_float64(
    rounding: np.ufunc, returns_remainder: bool, x: np.ndarray, y: Any
) -> np.ndarray | None:
    """NumPy divides floats digit by digit. A float32 quotient below 2**28 is exact in float64."""
    if x.dtype != np.float32:
        return None
    y = np.asarray(y, x.dtype)
    result = np.divide(x, y, dtype=float)
    rounding(result, out=result)
    is_exact = -(2**28) < result.min(initial=0) <= result.max(initial=0) < 2**28
    if not (is_exact and np.isfinite(y).all()):
        return None
    if returns_remainder:
        np.subtract(x, np.multiply(result, y, result), result)
    return result.astype(x.dtype)
