"""Encoding of instructions, and of the constants that they refer to."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..kernels import instruction
from ..kernels.registry import KernelKey
from .ir import Value
from .program import ARENA_SLOT, ARGUMENT_SLOT, LOOP_NEST_KERNEL, NULL_SLOT
from .strides import Shape, coalesce_dims
from .structure import ElementType

_WORD_BYTES = 8


class KernelOperand(NamedTuple):
    """A byte offset in a slot, and the strides in elements along each dim of the iteration."""

    slot: int
    offset: int
    strides: Shape = ()
    item_size: int = 0
    tile_stride: int = 0  # in bytes, as is `thread_stride`
    thread_stride: int = 0
    loops: tuple[tuple[int, int], ...] = ()  # the size and byte stride of each loop around the call

    @property
    def is_padded(self) -> bool:
        """Whether a kernel may access it up to the end of a vector."""
        return self.slot == ARENA_SLOT

    def with_strides(self, strides: Shape) -> KernelOperand:
        return KernelOperand(self.slot, self.offset, strides, *self[3:])

    def select_dims(self, *dims: int | None) -> KernelOperand:
        """Keep the strides of `dims`. None stands for a stride of 0."""
        return self.with_strides(tuple([0 if dim is None else self.strides[dim] for dim in dims]))


def loop_over_dims(
    shape: Sequence[int], dims: Sequence[int], operands: list[KernelOperand]
) -> list[KernelOperand]:
    """Return `operands` for a call that is repeated at each index of `dims`, outermost first."""
    if not dims:
        return operands
    return [
        op._replace(loops=op.loops + tuple((shape[d], op.strides[d] * op.item_size) for d in dims))
        for op in operands
    ]


def merge_dims(
    shape: Sequence[int], dims: Sequence[int], operands: list[KernelOperand]
) -> tuple[Shape, list[KernelOperand]]:
    """Select `dims` and merge those that are contiguous in every operand. The last stays last."""
    sizes, strides = coalesce_dims(
        tuple([shape[dim] for dim in dims]),
        [tuple([operand.strides[dim] for dim in dims]) for operand in operands],
    )
    if not dims or shape[dims[-1]] == 1:  # a last tile of one column must not become a row
        sizes = (*sizes, 1)
        strides = [(*s, op.strides[dims[-1]] if dims else 0) for op, s in zip(operands, strides)]
    return sizes, [operand.with_strides(s) for operand, s in zip(operands, strides)]


def sort_dims(output: KernelOperand, rank: int, contiguous_dim: int) -> list[int]:
    """Return the first `rank` dims in the memory order of `output`, outermost first."""
    return sorted(range(rank), key=lambda dim: (dim == contiguous_dim, -output.strides[dim]))


def collapse_to_2d(
    shape: Sequence[int], operands: list[KernelOperand], contiguous_dim: int
) -> tuple[list[int], list[KernelOperand]]:
    """Return the sizes and operands of a 2-d kernel call. Other dims are merged or looped over."""
    if len(shape) < 2:
        return [1, math.prod(shape)], [op.with_strides((0, sum(op.strides))) for op in operands]
    sizes, operands = merge_dims(
        shape, sort_dims(operands[0], len(shape), contiguous_dim), operands
    )
    if len(sizes) == 1:
        return [1, *sizes], [operand.with_strides((0, *operand.strides)) for operand in operands]
    if len(sizes) == 2:
        return list(sizes), operands
    dims, source_strides = range(len(sizes) - 1), operands[-1].strides
    is_transpose = source_strides[-1] not in (0, 1)
    row_dim = max(dims, key=lambda dim: (is_transpose and source_strides[dim] == 1, sizes[dim]))
    operands = loop_over_dims(sizes, [dim for dim in dims if dim != row_dim], operands)
    return [sizes[row_dim], sizes[-1]], [operand.select_dims(row_dim, -1) for operand in operands]


def _encode_words(numbers: Sequence[float], dtype: ElementType) -> memoryview:
    data = np.array(numbers, dtype).tobytes()
    return memoryview(data + bytes(-len(data) % _WORD_BYTES)).cast("q")


class Assembler:
    """Collects the fields of a `Program`."""

    def __init__(self) -> None:
        self.arguments: list[int] = []
        self.instructions: list[list[int]] = []
        self.operand_slots: list[list[int]] = []
        self.kernels: dict[KernelKey, int] = {}
        self.kernel_indices: list[int] = []
        self.source_values: list[Value | None] = []
        self.constant_words: dict[int, int] = {}
        self.kernel_references: dict[int, int] = {}

    def _get_kernel_index(self, kernel: KernelKey) -> int:
        return self.kernels.setdefault(kernel, len(self.kernels))

    def initialize_arena(self, offset: int, numbers: Sequence[float], dtype: ElementType) -> None:
        """Store `numbers` at byte `offset` of the arena."""
        self.constant_words.update(enumerate(_encode_words(numbers, dtype), offset // _WORD_BYTES))

    def add_constants(
        self, numbers: Sequence[float], dtype: ElementType, kernels: Sequence[KernelKey] = ()
    ) -> KernelOperand:
        """Append the addresses of `kernels`, and then `numbers`, to the arguments."""
        operand = KernelOperand(ARGUMENT_SLOT, len(self.arguments) * _WORD_BYTES)
        for kernel in kernels:
            self.kernel_references[len(self.arguments)] = self._get_kernel_index(kernel)
            self.arguments.append(0)
        self.arguments += _encode_words(numbers, dtype)
        return operand

    def add_command(self, *fields: int) -> list[int]:
        """Append an instruction for the interpreter itself, and return its words."""
        words = [*fields, *[0] * (instruction.INSTRUCTION_WORD_COUNT - len(fields))]
        self.instructions.append(words)
        self.operand_slots.append([NULL_SLOT] * instruction.OPERAND_COUNT)
        self.kernel_indices.append(-1)
        self.source_values.append(None)
        return words

    def _add_loop_nest(
        self, kernel: KernelKey, operands: dict[int, KernelOperand]
    ) -> KernelOperand:
        """Append the records that `blocking.run_loop_nest` reads."""
        numbers = [len(operands[0].loops)]
        offsets = [0] * (max(operands) + 1)  # of the inner loops' last iteration
        for level, (size, _) in reversed(list(enumerate(operands[0].loops))):
            numbers.append(size)
            for index, offset in enumerate(offsets):
                loops = operands[index].loops if index in operands else ()
                stride = loops[level][1] if loops else 0
                numbers.append(stride - offset)
                offsets[index] += (size - 1) * stride
        return self.add_constants(numbers, ElementType.INT64, [kernel])

    def add_kernel_call(
        self,
        value: Value,
        kernel: KernelKey,
        sizes: Sequence[int],
        operands: Sequence[KernelOperand],
        fixed_operands: dict[int, KernelOperand] | None = None,
    ) -> None:
        """Append a call that computes `value`. An operand's strides are for rows and columns."""
        indexed_operands = dict(enumerate(operands)) | (fixed_operands or {})
        words = self.add_command(0, *sizes)
        words[instruction.USED_OPERAND_COUNT] = max(indexed_operands, default=-1) + 1
        if operands and operands[0].loops:
            indexed_operands[instruction.LOOPS] = self._add_loop_nest(kernel, indexed_operands)
            kernel = LOOP_NEST_KERNEL
        self.kernel_indices[-1], self.source_values[-1] = self._get_kernel_index(kernel), value
        for index, operand in indexed_operands.items():
            row_stride, column_stride, *_ = *operand.strides, 0, 0
            self.operand_slots[-1][index] = operand.slot
            words[instruction.ADDRESS + index] = operand.offset
            words[instruction.ROW_STRIDE + index] = row_stride
            words[instruction.COLUMN_STRIDE + index] = column_stride
            words[instruction.TILE_STRIDE + index] = operand.tile_stride
            words[instruction.THREAD_STRIDE + index] = operand.thread_stride
