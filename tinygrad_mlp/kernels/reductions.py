"""Kernels for sums and maxima, of each row or of each column.

The op "dot" sums the products of two inputs.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce

from . import instruction
from .vector_builder import KernelBuilder, KernelValue, Variable
from .vector_math import ELEMENTWISE_FUNCTIONS


class _Reduction:
    """The inputs of a reduction by `op`, and how their elements are combined."""

    def __init__(self, builder: KernelBuilder, op: str) -> None:
        self.combine = ELEMENTWISE_FUNCTIONS["add" if op == "dot" else op]
        self.identity, self._lanes = -math.inf if op == "maximum" else 0, builder.lanes
        operands = (instruction.INPUT_0, instruction.INPUT_1)[: 2 if op == "dot" else 1]
        self._sources = [builder.load_operand(operand) for operand in operands]

    def accumulate_vector(
        self, accumulator: Variable, i: KernelValue, j: KernelValue, mask: KernelValue | None
    ) -> None:
        """Combine the vector at row `i` and column `j` into `accumulator`."""
        vectors = [(x[i] + j).load(self._lanes, mask, self.identity) for x in self._sources]
        accumulator.value = self.combine(accumulator.value, reduce(operator.mul, vectors))


def reduce_lanes(
    vectors: list[KernelValue], combine: Callable[[KernelValue, KernelValue], KernelValue]
) -> KernelValue:
    """Return a vector whose lane n is the reduction of all lanes of `vectors[n]`.

    Vectors are reduced in pairs that share their shuffles, so four cost little more than one.
    """
    lanes, count, distance = vectors[0].lanes, len(vectors), 1
    while len(vectors) > 1:
        indices = [lanes + lane if lane & distance else lane for lane in range(lanes)]
        partner_indices = [index ^ distance for index in indices]
        pairs = zip(vectors[0::2], vectors[1::2])
        vectors = [combine(a.shuffle(indices, b), a.shuffle(partner_indices, b)) for a, b in pairs]
        distance *= 2
    (result,) = vectors
    while result.lanes > count:
        half = result.lanes // 2
        result = combine(result.shuffle(range(half)), result.shuffle(range(half, 2 * half)))
    return result


def emit_row_reduction(builder: KernelBuilder, op: str) -> None:
    """`out[i]` is row i reduced by `op`. Four rows at a time share one lane reduction."""
    out, reduction = builder.load_operand(instruction.OUTPUT), _Reduction(builder, op)
    for i, count in builder.emit_chunk_loops(builder.row_count, [min(builder.lanes, 4), 1]):
        accumulators = [Variable(builder.make_vector(reduction.identity)) for _ in range(count)]
        for j, _, mask in builder.emit_vector_loops(builder.column_count):
            for n, accumulator in enumerate(accumulators):
                reduction.accumulate_vector(accumulator, i + n, j, mask)
        vectors = [accumulator.value for accumulator in accumulators]
        (out.base + i).store(reduce_lanes(vectors, reduction.combine))


def emit_column_reduction(builder: KernelBuilder, op: str) -> None:
    """`out[j]` is column j reduced by `op`. Four vectors at a time hide the latency of `op`."""
    out, reduction = builder.load_operand(instruction.OUTPUT), _Reduction(builder, op)

    def emit_columns(j: KernelValue, count: int, mask: KernelValue | None) -> None:
        accumulators = [Variable(builder.make_vector(reduction.identity)) for _ in range(count)]
        for i in builder.emit_range(0, builder.row_count):
            for n, accumulator in enumerate(accumulators):
                reduction.accumulate_vector(accumulator, i, j + n * builder.lanes, mask)
        for n, accumulator in enumerate(accumulators):
            (out.base + j + n * builder.lanes).store(accumulator.value, mask)

    widths = [4 * builder.lanes, 2 * builder.lanes, builder.lanes]
    for j, width in builder.emit_chunk_loops(builder.column_count, widths):
        emit_columns(j, width // builder.lanes, None)
    tail_start = builder.column_count & -builder.lanes
    with builder.emit_if(tail_start != builder.column_count):
        emit_columns(tail_start, 1, builder.make_prefix_mask(builder.column_count - tail_start))
