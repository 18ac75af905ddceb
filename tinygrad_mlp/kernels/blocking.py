"""Kernels that call other kernels: a loop nest, and a blocked matmul. numba compiles them."""

from typing import Any

import numpy as np

from .instruction import (
    ADDRESS,
    BLOCK_COLUMNS,
    BLOCK_DEPTH,
    BLOCK_ROWS,
    COLUMN_COUNT,
    COLUMN_STRIDE,
    CONSTANTS,
    DEPTH,
    INPUT_0,
    INPUT_1,
    INPUT_2,
    LOOPS,
    OUTPUT,
    ROW_COUNT,
    ROW_STRIDE,
    SCRATCH,
    USED_OPERAND_COUNT,
)
from .intrinsics import allocate_instruction, as_pointer, call_function, offset_pointer

A, B, C = INPUT_0, INPUT_1, INPUT_2


def run_loop_nest(instruction: Any, addresses: Any) -> int:
    """Call a kernel on `instruction` at each index of a loop nest, with advancing addresses.

    LOOPS holds the kernel's address, the number of loops, and one record for each, innermost first.
    A record is the iteration count, followed by the bytes that each operand advances when this
    loop's index is incremented and those of the inner loops return to 0.
    """
    nest = as_pointer(instruction[ADDRESS + LOOPS], np.int64)
    kernel, loop_count, operand_count = nest[0], nest[1], instruction[USED_OPERAND_COUNT]
    current_addresses, indices = allocate_instruction(), allocate_instruction()
    for operand in range(operand_count):
        current_addresses[operand] = addresses[operand]
    for level in range(loop_count):
        indices[level] = 0
    while not call_function(kernel, instruction, current_addresses):
        level, record = 0, offset_pointer(nest, 2)
        while indices[level] == record[0] - 1:
            indices[level] = 0
            level, record = level + 1, offset_pointer(record, operand_count + 1)
            if level == loop_count:
                return 0
        indices[level] += 1
        for operand in range(operand_count):
            current_addresses[operand] += record[operand + 1]
    return 1


def _get_submatrix(
    instruction: Any, addresses: Any, operand: int, i: int, j: int, itemsize: int
) -> tuple[int, int, int]:
    """Return the address and strides of the part of `operand` that starts at element (i, j)."""
    row_stride = instruction[ROW_STRIDE + operand]
    column_stride = instruction[COLUMN_STRIDE + operand]
    address = addresses[operand] + (i * row_stride + j * column_stride) * itemsize
    return address, row_stride, column_stride


def _set_operand(instruction: Any, operand: int, matrix: tuple[int, int, int]) -> None:
    """Set the address, row stride and column stride of `operand`."""
    instruction[ADDRESS + operand] = matrix[0]
    instruction[ROW_STRIDE + operand], instruction[COLUMN_STRIDE + operand] = matrix[1:]


def matmul_blocked(instruction: Any, addresses: Any) -> int:
    """`out = a @ b + c`, by one call of `matmul.emit_outer_product_matmul`'s kernel per block.

    A block of `b` is packed into SCRATCH so that each panel (one register tile wide) is contiguous.
    It stays in the level 2 cache while every row of `a` is multiplied by it. A transposed `a` is
    packed too if its column stride is a multiple of 256 bytes, since its columns would then map to
    the same few cache sets. CONSTANTS holds the addresses of the matmul and copy kernels, the size
    of an element in bytes, and the width of a panel.
    """
    constants = as_pointer(addresses[CONSTANTS], np.int64)
    matmul_kernel, copy_kernel = constants[0], constants[1]
    itemsize, panel_width = constants[2], constants[3]
    matmul, copy = allocate_instruction(), allocate_instruction()
    packed_b = addresses[SCRATCH]
    packed_a = packed_b + BLOCK_DEPTH * BLOCK_COLUMNS * itemsize
    # Blocks of about equal depth: a very shallow last block would be inefficient.
    block_count = -(-instruction[DEPTH] // BLOCK_DEPTH)
    block_depth = (-(-instruction[DEPTH] // block_count) + 7) & -8
    for j in range(0, instruction[COLUMN_COUNT], BLOCK_COLUMNS):
        column_count = min(BLOCK_COLUMNS, instruction[COLUMN_COUNT] - j)
        for block_index in range(-(-instruction[DEPTH] // block_depth)):
            k = block_index * block_depth
            depth = min(block_depth, instruction[DEPTH] - k)
            for panel_index in range(-(-column_count // panel_width)):
                start = panel_index * panel_width
                copy[ROW_COUNT], copy[COLUMN_COUNT] = depth, min(panel_width, column_count - start)
                _set_operand(copy, OUTPUT, (packed_b + start * depth * itemsize, panel_width, 1))
                panel = _get_submatrix(instruction, addresses, B, k, j + start, itemsize)
                _set_operand(copy, INPUT_0, panel)
                call_function(copy_kernel, copy, offset_pointer(copy, ADDRESS))
            _set_operand(matmul, B, (packed_b, panel_width, depth))
            for i in range(0, instruction[ROW_COUNT], BLOCK_ROWS):
                row_count = min(BLOCK_ROWS, instruction[ROW_COUNT] - i)
                out = _get_submatrix(instruction, addresses, OUTPUT, i, j, itemsize)
                a = _get_submatrix(instruction, addresses, A, i, k, itemsize)
                # Blocks after the first accumulate into the output.
                c = out if k else _get_submatrix(instruction, addresses, C, i, j, itemsize)
                a_address, row_stride, column_stride = a
                if row_stride == 1 and column_stride > 1 and column_stride * itemsize % 256 == 0:
                    copy[ROW_COUNT], copy[COLUMN_COUNT] = depth, row_count
                    _set_operand(copy, OUTPUT, (packed_a, BLOCK_ROWS, 1))
                    _set_operand(copy, INPUT_0, (a_address, column_stride, 1))
                    call_function(copy_kernel, copy, offset_pointer(copy, ADDRESS))
                    a = packed_a, row_stride, BLOCK_ROWS
                matmul[ROW_COUNT], matmul[COLUMN_COUNT] = row_count, column_count
                matmul[DEPTH] = depth
                _set_operand(matmul, OUTPUT, out)
                _set_operand(matmul, A, a)
                _set_operand(matmul, C, c)
                call_function(matmul_kernel, matmul, offset_pointer(matmul, ADDRESS))
    return 0
