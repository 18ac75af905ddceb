"""Kernels that gain nothing from explicit vectors. numba compiles them."""

from typing import Any

import numpy as np

from .instruction import (
    COLUMN_COUNT,
    COLUMN_STRIDE,
    CONSTANTS,
    DEPTH,
    INPUT_0,
    INPUT_1,
    INVALID_VALUE,
    OUTPUT,
    ROW_COUNT,
    ROW_STRIDE,
)
from .intrinsics import as_pointer, offset_pointer


def scatter_add(instruction: Any, addresses: Any, float_type: Any) -> int:
    """`out[index_0[i], ...] += source[i]`: the adjoint of `take`, with the same operands."""
    constants = as_pointer(addresses[CONSTANTS], np.int64)
    for i in range(instruction[ROW_COUNT]):
        out = as_pointer(addresses[OUTPUT], float_type)
        for dim in range(instruction[DEPTH]):
            indices = as_pointer(addresses[INPUT_1 + dim], np.int64)
            index = indices[i * instruction[ROW_STRIDE + INPUT_1 + dim]]
            size, stride = constants[2 * dim], constants[2 * dim + 1]
            if index >= size or index < -size:
                as_pointer(addresses[INVALID_VALUE], np.float64)[0] = index
                return 1
            out = offset_pointer(out, (index + size if index < 0 else index) * stride)
        source = as_pointer(addresses[INPUT_0], float_type)
        row = offset_pointer(source, i * instruction[ROW_STRIDE + INPUT_0])
        column_stride = instruction[COLUMN_STRIDE + INPUT_0]
        for j in range(instruction[COLUMN_COUNT]):
            out[j] += row[j * column_stride]
    return 0


def argmax(instruction: Any, addresses: Any, float_type: Any) -> int:
    """Write the index of each row's first maximum. As in NumPy, NaN counts as the maximum."""
    out = as_pointer(addresses[OUTPUT], np.int64)
    column_stride = instruction[COLUMN_STRIDE + INPUT_0]
    for i in range(instruction[ROW_COUNT]):
        source = as_pointer(addresses[INPUT_0], float_type)
        row = offset_pointer(source, i * instruction[ROW_STRIDE + INPUT_0])
        max_index, max_value = 0, row[0]
        for j in range(1, instruction[COLUMN_COUNT]):
            value = row[j * column_stride]
            if max_value == max_value and not value <= max_value:
                max_index, max_value = j, value
        out[i] = max_index
    return 0
