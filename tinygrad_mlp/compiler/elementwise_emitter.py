"""Instruction selection for elementwise ops, copies, checks, reductions and random draws."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..kernels import registry
from ..kernels.instruction import CONSTANTS, INVALID_VALUE, LOOPS, SCRATCH
from ..kernels.registry import KernelKey
from .assembler import KernelOperand, collapse_to_2d, loop_over_dims, merge_dims, sort_dims
from .ir import CallAttributes, CheckAttributes, Users, Value
from .operand_emitter import OperandEmitter
from .passes.batch_axis import find_view_dim, get_regions
from .program import ARENA_SLOT
from .structure import ElementType

RANDOM_SCRATCH_BYTES = 8192  # for one block of `kernels.rng`
FILL_KERNEL = ("map", ("copy", registry.SCALAR))
COPY_KERNEL = ("map", ("copy", registry.VECTOR))


def _get_expression(value: Value) -> registry.Expression:
    """Return the op and the leaves of a value in a fusion group."""
    if value.kernel[:1] == ("map",):
        return value.kernel[1]
    op = value.function.name if value.function else value.dtype.value
    return op, *[registry.UNIFORM] * len(value.inputs)


class ElementwiseEmitter(OperandEmitter):
    """Each `emit_*` method appends the instructions that compute one value."""

    def emit_elementwise(self, value: Value) -> None:
        shape, operands = self.get_tile_operands(value)
        if value.dtype == self.graph.compute_dtype:
            self._emit_map([value], value.kernel, value.kernel[1][1:], shape, operands)
            return
        sizes, operands = collapse_to_2d(shape, operands, value.contiguous_dim)
        self.add_kernel_call(value, value.kernel, sizes, operands)

    def _emit_map(
        self,
        outputs: list[Value],
        kernel: KernelKey,
        leaves: Sequence[str],
        shape: list[int],
        operands: list[KernelOperand],
    ) -> None:
        """Emit a call of `kernel`, whose `operands` are `outputs` followed by `leaves`."""
        inputs, dim = operands[len(outputs) :], outputs[0].contiguous_dim
        vectors = [operand for operand, leaf in zip(inputs, leaves) if leaf == registry.VECTOR]
        targets = list(zip(outputs, operands))

        def pad_count(count: int, is_single_row: bool) -> int:
            return min(
                self.pad_to_vector_width(value, count, [output, *vectors], is_single_row)
                for value, output in targets
            )

        if shape:
            shape[dim] = pad_count(shape[dim], False)
        sizes, operands = collapse_to_2d(shape, operands, dim)
        if sizes[0] == 1 and not operands[0].loops and not self.loop:
            sizes[1] = pad_count(sizes[1], True)
        self.add_kernel_call(outputs[-1], kernel, sizes, operands)

    @cached_property
    def _users(self) -> Users:
        return self.graph.get_users()

    def emit_fusion_group(self, values: list[Value]) -> None:
        """Emit adjacent `values` of one fusion group in as few calls as possible."""
        while values:
            count = len(values)
            while count > 1 and not self._try_fused_call(values[:count]):
                count -= 1
            if count == 1:
                (self.emit_elementwise if values[0].function else self.emit_convert)(values[0])
            values = values[count:]

    def _try_fused_call(self, values: list[Value]) -> bool:
        """Emit one call for `values`, unless it has too many operands or corrupts an input."""
        leaves: dict[KernelOperand, str] = {}
        outputs: dict[Value, KernelOperand] = {}
        input_blocks: list[tuple[tuple[int, int], KernelOperand]] = []
        calls: list[list[Any]] = []  # the op of each value, then its inputs
        for value in values:
            shape, (output, *inputs) = self.get_tile_operands(value)
            op, *kinds = _get_expression(value)
            calls.append([op])
            for view, operand, kind in zip(value.inputs, inputs, kinds):
                calls[-1].append(view.value if view.value in values else operand)
                if view.value not in values:
                    kind = kind if any(operand.strides) else registry.UNIFORM
                    leaves[operand] = kind if shape else view.value.dtype.value
                    input_blocks.append((self._get_block(view.value), operand))
            if any(user not in values for user in self._users[value]):
                outputs[value] = output
        # The plan reuses an input's block after its last reader, which is now the same call.
        if len(outputs) + len(leaves) > LOOPS or any(
            block == self._get_block(value) and operand != output
            for value, output in outputs.items()
            for block, operand in input_blocks
        ):
            return False
        indices = {item: index for index, item in enumerate([*leaves, *values])}
        steps = tuple((op, *map(indices.get, arguments)) for op, *arguments in calls)
        stored, operands = tuple(map(indices.get, outputs)), [*outputs.values(), *leaves]
        kernel = "fused" if shape else "fused_scalar", tuple(leaves.values()), steps, stored
        if shape:
            self._emit_map(list(outputs), kernel, kernel[1], shape, operands)
        else:
            self.add_kernel_call(values[-1], kernel, [1, 1], operands)
        return True

    def _get_block(self, value: Value) -> tuple[int, int]:
        """Return a pair that is equal for values whose memory may overlap."""
        slot, offset, *_ = self.plan.allocations[value]
        return slot, offset if slot == ARENA_SLOT else 0

    def emit_convert(self, value: Value) -> None:
        shape, operands = self.get_tile_operands(value)
        source_dtype, dim = value.inputs[0].value.dtype, value.contiguous_dim
        is_vectorizable = value.dtype == source_dtype == self.graph.compute_dtype
        if is_vectorizable and (not shape or operands[1].strides[dim] == 1):
            kernel = COPY_KERNEL if shape else FILL_KERNEL
            self._emit_map([value], kernel, kernel[1][1:], shape, operands)
        else:
            self._emit_strided_copy(value, source_dtype, *collapse_to_2d(shape, operands, dim))

    def _emit_strided_copy(
        self,
        value: Value,
        source_dtype: ElementType,
        sizes: list[int],
        operands: list[KernelOperand],
    ) -> None:
        """Emit copies between any strides. They write no padding."""
        kernel: KernelKey = ("convert", source_dtype.value, value.dtype.value)
        output, source = operands
        if value.dtype == source_dtype == self.graph.compute_dtype and output.strides[1] == 1:
            if source.strides[1] == 0:
                kernel = FILL_KERNEL
            elif source.strides[0] == 1 and source.strides[1] != 1:
                kernel = ("transpose",)
        self.add_kernel_call(value, kernel, sizes, operands)

    def emit_assemble(self, value: Value) -> None:
        for region, source in zip(get_regions(value), value.untiled_inputs):
            shape, tiled_dim = list(source.shape), None
            if self.loop:
                tiled_dim = find_view_dim(region, self.loop.tiled_dims[value])
                assert tiled_dim is not None
                shape[tiled_dim] = self.tile_size
            operands = [self.get_operand(view, tiled_dim) for view in (region, source)]
            dim = min(range(len(shape)), key=lambda d: abs(operands[0].strides[d]), default=0)
            self._emit_strided_copy(value, value.dtype, *collapse_to_2d(shape, operands, dim))

    def emit_check(self, value: Value) -> None:
        dtype = value.inputs[0].value.dtype
        limits = self.add_constants(value.get_attributes(CheckAttributes)[:3], dtype)
        fixed_operands = {CONSTANTS: limits, INVALID_VALUE: self.invalid_value}
        sizes, operands = collapse_to_2d(*self.get_tile_operands(value), value.contiguous_dim)
        self.add_kernel_call(value, ("check", dtype.value), sizes, operands, fixed_operands)

    def emit_reduction(self, value: Value) -> None:
        shape, operands = self.get_tile_operands(value)
        *shape, depth = shape
        depth_strides, dim = [source.strides[-1] for source in operands[1:]], value.contiguous_dim
        is_by_column = value.kernel[:1] == ("reduce_columns",)
        if is_by_column and shape:
            shape[dim] = self.pad_to_vector_width(value, shape[dim], operands)
        sizes, operands = merge_dims(shape, sort_dims(operands[0], len(shape), dim), operands)
        output, *sources = loop_over_dims(sizes, range(len(sizes) - 1), operands)
        if is_by_column:
            is_single_row = len(sizes) == 1 and not self.loop
            width = self.pad_to_vector_width(value, sizes[-1], operands, is_single_row)
            sizes, strides = (depth, width), [(stride, 1) for stride in depth_strides]
        else:
            sizes = sizes[-1], depth
            strides = [(x.strides[-1], stride) for x, stride in zip(sources, depth_strides)]
        operands = [output, *map(KernelOperand.with_strides, sources, strides)]
        self.add_kernel_call(value, value.kernel or ("argmax",), sizes, operands)

    def emit_draw(self, value: Value) -> None:
        operation = value.get_attributes(CallAttributes).operation
        assert operation.options is not None and operation.generator_slot is not None
        probability = min(max(operation.options.value.get("probability", 0), 0), 1)
        threshold = self.add_constants([math.ceil(probability * 2**53)], ElementType.INT64)
        operands = [self.get_operand(value.full_view), KernelOperand(operation.generator_slot, 0)]
        fixed_operands = {SCRATCH: self.scratch, CONSTANTS: threshold}
        self.add_kernel_call(value, (operation.name,), [1, value.size], operands, fixed_operands)
