"""Instruction selection: from a scheduled graph to a relocatable program."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..kernels import instruction
from ..kernels.instruction import CONSTANTS, INVALID_VALUE, SCRATCH
from . import cost_model
from .assembler import KernelOperand, loop_over_dims, merge_dims, sort_dims
from .elementwise_emitter import COPY_KERNEL, FILL_KERNEL, RANDOM_SCRATCH_BYTES, ElementwiseEmitter
from .ir import (
    STORAGE_OPCODES,
    BufferAttributes,
    CallAttributes,
    Graph,
    Opcode,
    ScatterAttributes,
    TakeAttributes,
    Value,
    View,
)
from .memory_planner import MemoryPlan
from .program import HOST_CALL_KERNEL, HostCall, Program
from .schedule import TiledLoop
from .strides import Shape, get_contiguous_strides
from .structure import ITEM_SIZES, ElementType, Literal


def emit_program(graph: Graph, output_dtypes: Sequence[np.dtype]) -> Program:
    """Plan the memory of a scheduled `graph`, and emit its prologue and body."""
    scratch_bytes = RANDOM_SCRATCH_BYTES
    if any(map(_may_be_blocked, graph.values)):
        scratch_bytes = instruction.SCRATCH_SIZE * ITEM_SIZES[graph.compute_dtype]
    return _emit_planned_program(graph, MemoryPlan(graph, scratch_bytes), output_dtypes, False)


def _emit_planned_program(
    graph: Graph, plan: MemoryPlan, output_dtypes: Sequence[np.dtype], is_fused: bool
) -> Program:
    emitter = _Emitter(graph, plan, is_fused)
    for is_prologue in (True, False):
        body_start = len(emitter.instructions)
        emitter.emit_items(
            item
            for item in graph.schedule
            if (isinstance(item, Value) and item.is_loop_invariant) == is_prologue
        )
        emitter.add_command(instruction.END)
    buffers = [value for value in graph.values if value.opcode is Opcode.BUFFER]
    return Program(
        compute_dtype=graph.compute_dtype,
        lane_count=graph.lane_count,
        thread_count=emitter.plan.thread_count,
        instructions=np.array(emitter.instructions, np.int64),
        body_start=body_start,
        operand_slots=np.array(emitter.operand_slots, np.intp),
        kernels=tuple(emitter.kernels),
        kernel_indices=np.array(emitter.kernel_indices, np.intp),
        source_values=tuple(emitter.source_values),
        arena_bytes=plan.arena_bytes,
        constant_indices=np.array(list(emitter.constant_words), np.intp),
        constant_words=np.array(list(emitter.constant_words.values()), np.int64),
        arguments=np.array(emitter.arguments, np.int64),
        kernel_references=emitter.kernel_references,
        invalid_value_offset=emitter.invalid_value.offset,
        host_calls=tuple(emitter.host_calls),
        outputs=tuple(map(emitter.get_array_location, graph.outputs, output_dtypes)),
        bound_slots=tuple(value.get_attributes(BufferAttributes).slot for value in buffers),
        written_slots=tuple(value.get_attributes(BufferAttributes).slot for value in graph.stores),
        cycle_count=cost_model.CALL_CYCLES * len(emitter.instructions)
        + sum(cost_model.estimate_cycles(value, graph.lane_count) for value in graph.values),
        get_fused=functools.cache(lambda: _emit_planned_program(graph, plan, output_dtypes, True)),
    )


def _may_be_blocked(value: Value) -> bool:
    """Whether `value` is a matmul that would be blocked if it were one kernel call."""
    if value.kernel != ("matmul_outer_product",):
        return False
    m, n = (
        math.prod(size for size, stride in zip(value.iteration_shape, view.strides) if not stride)
        for view in reversed(value.inputs[:2])
    )
    depth = math.prod(value.iteration_shape[len(value.shape) - value.is_partial :])
    return cost_model.is_worth_blocking(m, n, depth, value.dtype)


class _Emitter(ElementwiseEmitter):
    def __init__(self, graph: Graph, plan: MemoryPlan, is_fused: bool) -> None:
        super().__init__(graph, plan)
        self.is_fused = is_fused
        self.host_calls: list[HostCall] = []

    def emit_items(self, items: Iterable[Any]) -> None:
        """Emit values and tiled loops. If `is_fused`, the values of a group share their calls."""
        for group, members in itertools.groupby(items, self._get_group_key):
            if group is not None:
                self.emit_fusion_group(list(members))
                continue
            for item in members:
                (self.emit_value if isinstance(item, Value) else self.emit_loop)(item)

    def _get_group_key(self, item: Value | TiledLoop) -> object:
        if self.is_fused and isinstance(item, Value) and item.fusion_group is not None:
            return item.fusion_group, self.loop and self.loop.tiled_dims[item]
        return None

    def emit_value(self, value: Value) -> None:
        if value.opcode is Opcode.CONSTANT:
            number = value.get_attributes(Literal).value
            self.initialize_arena(self.plan.allocations[value].offset, [number], value.dtype)
        elif value.opcode not in STORAGE_OPCODES:
            _EMIT_METHODS[value.opcode](self, value)

    def emit_loop(self, loop: TiledLoop) -> None:
        """Emit the loop's command, and its bodies for a full tile and for a shorter last tile."""
        command = self.add_command(instruction.TILED_LOOP, loop.tile_count, 0, 0, loop.thread_count)
        self.loop = loop
        for length_field, self.tile_size in (
            (instruction.BODY_LENGTH, loop.tile_size),
            (instruction.TAIL_LENGTH, loop.length % loop.tile_size),
        ):
            start = len(self.instructions)
            self.emit_items(loop.tiled_dims if self.tile_size else ())
            command[length_field] = len(self.instructions) - start
        self.loop = None

    def _get_index_limits(self, shape: Shape, strides: Shape) -> dict[int, KernelOperand]:
        limits = [number for pair in zip(shape, strides) for number in pair]
        constants = self.add_constants(limits, ElementType.INT64)
        return {CONSTANTS: constants, INVALID_VALUE: self.invalid_value}

    def emit_matmul(self, value: Value) -> None:
        """Emit one kernel call, in loops over the dims that do not merge into its three."""
        shape, operands = self.get_tile_operands(value)
        if len(operands) == 3:
            operands.append(self.zero.with_strides((0,) * len(shape)))
        output, a, b, c = operands
        rank, dim = len(value.shape) - value.is_partial, value.contiguous_dim
        is_inner_product = value.kernel == ("matmul_inner_product",)
        if not is_inner_product:
            vectors = [operand for operand in operands if operand.strides[dim]]
            shape[dim] = self.pad_to_vector_width(value, shape[dim], vectors)
        reduced_dims = sorted(
            range(rank, len(shape)),
            key=lambda d: (a.strides[d] == b.strides[d] == 1, -abs(b.strides[d])),
        )
        depths, (_, deep_a, deep_b, _) = merge_dims(shape, reduced_dims, operands)
        sizes, operands = merge_dims(shape, sort_dims(output, rank, dim), operands)
        outer_dims = range(len(sizes) - 1)
        if value.kernel == ("matmul_lanewise",) and all(operands[2].strides[:-1]):
            operands[1:3], (deep_a, deep_b) = operands[2:0:-1], (deep_b, deep_a)
        row_dims = [d for d in outer_dims if not operands[2].strides[d]]
        row_dim = max(row_dims, key=sizes.__getitem__, default=None)
        output, a, b, c = (
            operand.select_dims(row_dim, -1)
            for operand in loop_over_dims(sizes, [d for d in outer_dims if d != row_dim], operands)
        )
        a = a.with_strides((a.strides[0], deep_a.strides[-1]))
        b = b.with_strides((b.strides[1], 1) if is_inner_product else (deep_b.strides[-1], 1))
        m, n, depth = 1 if row_dim is None else sizes[row_dim], sizes[-1], depths[-1]
        if len(depths) > 1:  # a call of depth 0 copies the addend, and a loop adds to the result
            self.add_kernel_call(value, value.kernel, [m, n, 0], [output, a, b, c])
            terms = [deep_a._replace(loops=a.loops), deep_b._replace(loops=b.loops)]
            terms.append(output.with_strides((0,) * len(depths)))
            terms = loop_over_dims(depths, range(len(depths) - 1), terms)
            a, b, output = (op._replace(loops=t.loops) for op, t in zip((a, b, output), terms))
            c = output
        kernel, fixed_operands = value.kernel, {}
        if _may_be_blocked(value) and cost_model.is_worth_blocking(m, n, depth, value.dtype):
            numbers = [output.item_size, instruction.TILE_VECTORS * self.graph.lane_count]
            constants = self.add_constants(numbers, ElementType.INT64, [kernel, COPY_KERNEL])
            kernel = ("matmul_blocked",)
            fixed_operands = {SCRATCH: self.scratch, CONSTANTS: constants}
        self.add_kernel_call(value, kernel, [m, n, depth], [output, a, b, c], fixed_operands)

    def emit_take(self, value: Value) -> None:
        shape, (output, *indices) = self.get_tile_operands(value)
        (table,) = value.untiled_inputs
        source, width = self.get_operand(table), table.shape[-1]
        index_dim = 0 if value.get_attributes(TakeAttributes).has_index_dim else None
        operands = [output.with_strides((width, 1)), source.select_dims(None, -1)]
        operands += [indices[0].select_dims(index_dim), indices[-1].select_dims(index_dim)]
        sizes = [1 if index_dim is None else shape[index_dim], width, len(indices)]
        kernel = ("take", table.value.dtype.value, value.dtype.value)
        limits = self._get_index_limits(table.shape[:-1], source.strides)
        self.add_kernel_call(value, kernel, sizes, operands, limits)

    def emit_scatter_add(self, value: Value) -> None:
        output, (row_count, width) = (
            self.get_operand(value.full_view),
            value.untiled_inputs[0].shape,
        )
        self.add_kernel_call(value, FILL_KERNEL, [1, value.size], [output, self.zero])
        shape = value.get_attributes(ScatterAttributes).indexed_shape
        limits = self._get_index_limits(shape, get_contiguous_strides((*shape, width)))
        operands = [output, *map(self.get_operand, value.untiled_inputs)]
        self.add_kernel_call(
            value, ("scatter_add",), [row_count, width, len(shape)], operands, limits
        )

    def emit_host_call(self, value: Value) -> None:
        trace_index, operation = value.get_attributes(CallAttributes)
        assert operation.output is not None
        dtypes = [operand.dtype for operand in operation.get_operands()]
        inputs = tuple(map(self.get_array_location, value.untiled_inputs, dtypes))
        shape, dtype = operation.output.shape, operation.output.dtype
        output = self.get_array_location(
            View(value, 0, shape, get_contiguous_strides(shape)), dtype
        )
        self.add_kernel_call(value, HOST_CALL_KERNEL, [len(self.host_calls)], [])
        self.host_calls.append(HostCall(trace_index, inputs, output))


_EMIT_METHODS: dict[Opcode, Callable[[_Emitter, Value], None]] = {
    Opcode.ELEMENTWISE: _Emitter.emit_elementwise,
    Opcode.CONVERT: _Emitter.emit_convert,
    Opcode.ASSEMBLE: _Emitter.emit_assemble,
    Opcode.CHECK: _Emitter.emit_check,
    Opcode.SUM: _Emitter.emit_reduction,
    Opcode.AMAX: _Emitter.emit_reduction,
    Opcode.ARGMAX: _Emitter.emit_reduction,
    Opcode.DOT: _Emitter.emit_matmul,
    Opcode.TAKE: _Emitter.emit_take,
    Opcode.SCATTER_ADD: _Emitter.emit_scatter_add,
    Opcode.DRAW: _Emitter.emit_draw,
    Opcode.HOST_CALL: _Emitter.emit_host_call,
}
