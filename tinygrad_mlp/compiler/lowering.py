"""Lowering from a trace, which mutates buffers, to a graph, where each write makes a new value.

Bools, and integers that are known to be small, are stored as floats, so that masks and labels use
the vector kernels. A lowering rule returns None if no kernel is exact for its dtypes, and the
operation then becomes a HOST_CALL.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from .. import ops
from ..buffers import get_address
from ..core import Op, OpKind, copy_ignore_fp_context
from ..kernels import registry
from ..random import draws
from .builder import GraphBuilder, get_constant, make_contiguous_view
from .ir import (
    BufferAttributes,
    CallAttributes,
    CheckAttributes,
    Graph,
    Opcode,
    ScatterAttributes,
    TakeAttributes,
    Value,
    View,
)
from .strides import (
    Shape,
    are_strides_contiguous,
    coalesce_dims,
    get_contiguous_strides,
    squeeze_shape,
)
from .structure import (
    ELEMENT_TYPES,
    ITEM_SIZES,
    BufferSlot,
    ElementType,
    Operand,
    Operation,
    Target,
    TraceStructure,
    make_literal,
)

_EXACT_INTEGER_LIMIT = 2**24  # float32 represents every integer of smaller magnitude
_MAX_INDEX_VECTOR_COUNT = 2  # the operands that the take and scatter_add kernels have for indices
_INT64 = ElementType.INT64


def lower_trace(trace: TraceStructure, slots: Sequence[BufferSlot], target: Target) -> Graph:
    """Build the unoptimized graph of `trace`."""
    dtype = _select_compute_dtype(trace)
    graph = Graph(dtype, target.vector_bytes // ITEM_SIZES[dtype], target.thread_count, slots)
    lowering = _Lowering(graph)
    for index, operation in enumerate(trace.operations):
        lowering.lower_operation(index, operation)
    for slot, buffer in lowering.buffers.items():
        if not slots[slot].is_local and (view := lowering.contents[slot]) != buffer.full_view:
            graph.stores[buffer] = lowering.materialize_result(view, buffer.dtype)
    graph.outputs = [
        lowering.materialize_result(lowering.read_operand(output), ELEMENT_TYPES[output.dtype])
        for output in trace.outputs
    ]
    graph.eliminate_dead_code()
    return graph


def _select_compute_dtype(trace: TraceStructure) -> ElementType:
    """Return the float dtype that most of the arithmetic uses."""
    element_counts = Counter({ElementType.FLOAT32: 0})
    for operation in trace.operations:
        if operation.output and operation.op not in (ops.copy, ops.take):
            for operand in (operation.output, *operation.get_operands()):
                if operand.dtype.kind == "f":
                    size = math.prod(operand.shape)  # scalars weigh little: step counts are float64
                    element_counts[ELEMENT_TYPES[operand.dtype]] += size * 1000 if size > 1 else 1
    return max(element_counts, key=element_counts.__getitem__)


class _Lowering(GraphBuilder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.buffers: dict[int, Value] = {}  # the BUFFER of each slot that has been used
        self.contents: dict[int, View] = {}  # the current contents of each `Operand.buffer`
        self._last_draw: list[Value] = []
        self._index = 0

    def lower_operation(self, index: int, operation: Operation) -> None:
        self._index, operands, output = index, operation.get_operands(), operation.output
        if 0 in (output or operands[0]).shape:
            return
        if output is None:
            self._write_operand(operands[0], self.read_operand(operands[1]))
            return
        rule = _LOWERING_RULES.get(operation.op)
        has_empty_input = any(0 in operand.shape for operand in operands)
        view = rule(self, operation, output) if rule and not has_empty_input else None
        if view is None:
            inputs = [self._read_as(operand, ELEMENT_TYPES[operand.dtype]) for operand in operands]
            view = self._build_call(Opcode.HOST_CALL, operation, output, inputs)
        self.contents[output.buffer] = view

    def _get_contents(self, buffer: int) -> View:
        if buffer not in self.contents:
            slot = self.graph.slots[buffer]
            shape, dtype = squeeze_shape([slot.size]), ELEMENT_TYPES[slot.dtype]
            value = self.build_value(Opcode.BUFFER, shape, dtype, (), BufferAttributes(buffer))
            self.buffers[buffer], self.contents[buffer] = value, value.full_view
        return self.contents[buffer]

    def read_operand(self, operand: Operand) -> View:
        buffer, offset, shape, strides, dtype = operand
        if 0 in shape:
            return self.build_constant(0, ELEMENT_TYPES[dtype], shape)
        return self.build_view(self._get_contents(buffer), offset, shape, strides)

    def _read_as(self, operand: Operand, dtype: ElementType) -> View:
        return self.build_convert(self.read_operand(operand), dtype)

    def _write_operand(self, target: Operand, source: View) -> None:
        buffer, offset, shape, strides, dtype = target
        old = self._get_contents(buffer)
        if math.prod(shape) != math.prod(old.shape) or not are_strides_contiguous(shape, strides):
            source = self._build_update(old, offset, strides, source, dtype)
        self.contents[buffer] = source

    def _build_update(
        self, old: View, offset: int, strides: Shape, new: View, dtype: np.dtype
    ) -> View:
        parts = [(0, get_contiguous_strides(old.shape), old), (offset, strides, new)]
        return self.build_assemble(old.shape, self._get_storage_dtype(dtype), parts)

    def _get_storage_dtype(self, dtype: np.dtype) -> ElementType:
        if dtype.itemsize == 1:
            return self.compute_dtype
        return _INT64 if dtype.kind == "i" else ELEMENT_TYPES[dtype]

    def materialize_result(self, view: View, dtype: ElementType) -> View:
        """Return `view` as a contiguous view of `dtype` that no store can overwrite."""
        view = self.build_convert(view, dtype)
        is_ready = view.is_contiguous and view.value.opcode is not Opcode.BUFFER
        return view if is_ready or 0 in view.shape else self.build_copy(view)

    def _build_call(
        self, opcode: Opcode, operation: Operation, output: Operand, inputs: Sequence[View] = ()
    ) -> View:
        shape, dtype = squeeze_shape(output.shape), ELEMENT_TYPES[output.dtype]
        attributes = CallAttributes(self._index, operation)
        value = self.graph.add_value(Value(opcode, shape, dtype, (), attributes, inputs))
        if operation.generator_slot is not None:  # draws advance a stream, so they keep their order
            value.control_dependencies, self._last_draw = self._last_draw, [value]
        return make_contiguous_view(value, output.shape)

    def _is_small_integer(self, view: View) -> bool:
        """Whether the compute dtype represents every integer that `view` can hold."""
        if view.value.opcode is Opcode.CONSTANT:
            return bool(abs(get_constant(view)) < _EXACT_INTEGER_LIMIT)
        return view.value.dtype in (self.compute_dtype, ElementType.UINT8)

    def _is_computable(self, operand: Operand) -> bool:
        return ELEMENT_TYPES[operand.dtype] == self.compute_dtype

    # The lowering rules

    def lower_elementwise(self, operation: Operation, output: Operand) -> View | None:
        function, inputs = operation.op, operation.inputs
        assert function is not None
        is_comparison = function.name in registry.COMPARISON_OPS
        operands = operation.get_operands()
        if not operands or (function is ops.where and operands[0].dtype.kind != "b"):
            return None
        dtype = operands[0].dtype if is_comparison else output.dtype
        kernel_dtype = ELEMENT_TYPES[dtype] if dtype.kind == "f" else _INT64
        literal_dtype = np.dtype(kernel_dtype) if is_comparison else dtype
        views = []
        for item in inputs:
            if isinstance(item, Operand):
                views.append(self.read_operand(item).broadcast_to(output.shape))
            elif _is_literal_representable(item.value, literal_dtype):
                number = float(item.value) if dtype.kind == "f" else item.value
                views.append(self.build_constant(number, kernel_dtype, output.shape))
            else:
                return None

        if dtype.kind != "f":
            # Rounding is monotonic, so a comparison in floats is exact if either side is small.
            is_selection = function in (ops.where, ops.maximum, ops.minimum)
            if (is_comparison and any(map(self._is_small_integer, views))) or (
                is_selection and (dtype.kind == "b" or all(map(self._is_small_integer, views[-2:])))
            ):
                kernel_dtype = self.compute_dtype
            elif dtype != np.int64 and not is_comparison:
                return None  # narrower integers wrap around at their own width
        if kernel_dtype != self.compute_dtype and function.name not in registry.SCALAR_OPS.get(
            kernel_dtype, ()
        ):
            return None
        if function is ops.pow and not isinstance(inputs[1], Operand):
            base = self.build_convert(views[0], kernel_dtype)
            if power := self.build_power(kernel_dtype, base, inputs[1].value):
                return power
        return self.build_elementwise(function, kernel_dtype, *views)

    def lower_copy(self, operation: Operation, output: Operand) -> View | None:
        (source,) = operation.get_operands()
        view = self.read_operand(source)
        if source.dtype == output.dtype:
            return self.fold_transpose(view)
        if output.dtype.kind == "b":
            is_nonzero = operation._replace(op=ops.ne, inputs=(source, make_literal(0)))
            return self.lower_elementwise(is_nonzero, output)
        if output.dtype.kind == "f" or (output.dtype == np.int64 and source.dtype.kind == "f"):
            return self.build_convert(view, ELEMENT_TYPES[output.dtype])
        return view if output.dtype == np.int64 else None

    def lower_full(self, operation: Operation, output: Operand) -> View:
        number = copy_ignore_fp_context().run(
            np.full, (), operation.get_option("value"), output.dtype
        )
        return self.build_constant(number, self._get_storage_dtype(output.dtype), output.shape)

    def lower_reshape(self, operation: Operation, output: Operand) -> View:
        return self.build_reshape(self.read_operand(*operation.get_operands()), output.shape)

    def lower_reduction(self, operation: Operation, output: Operand) -> View | None:
        view = self.read_operand(*operation.get_operands())
        opcode = Opcode.SUM if operation.op is ops.sum else Opcode.AMAX
        function = view.value.function
        is_exact_count = (  # a SUM of bools is a logical or, not a count
            function is not None
            and function.name in registry.COMPARISON_OPS
            and math.prod(view.shape) < _EXACT_INTEGER_LIMIT
            and output.dtype.kind in ("i" if opcode is Opcode.SUM else "ib")
        )
        if not (self._is_computable(output) or is_exact_count):
            return None
        view = self.build_convert(view, self.compute_dtype)
        reduced = self.build_reduction(opcode, view, operation.get_option("dims"))
        return self.build_reshape(reduced, output.shape)

    def lower_argmax(self, operation: Operation, output: Operand) -> View | None:
        view, dim = self.read_operand(*operation.get_operands()), operation.get_option("dim")
        if view.value.dtype != self.compute_dtype:
            return None
        if dim is None:
            view, dim = self.build_reshape(view, (math.prod(view.shape),)), 0
        kept = [d for d in range(len(view.shape)) if d != dim]
        inputs = [view.select_dims([*kept, dim])]
        indices = self.build_unbroadcast_value(Opcode.ARGMAX, _INT64, inputs, len(kept))
        return self.build_reshape(indices, output.shape)

    def lower_matmul(self, operation: Operation, output: Operand) -> View | None:
        if not self._is_computable(output):
            return None
        dtype = self.compute_dtype
        a, b, *bias = (self._read_as(operand, dtype) for operand in operation.get_operands())
        if not bias:
            return self.build_matmul(a, b)
        product = self.build_matmul(a, b.select_dims([1, 0]))
        return self.build_elementwise(ops.add, dtype, product, bias[0].broadcast_to(output.shape))

    def lower_cat(self, operation: Operation, output: Operand) -> View:
        parts, start, dim = [], 0, operation.get_option("dim")
        strides = get_contiguous_strides(output.shape)
        for operand in operation.get_operands():
            parts.append((start * strides[dim], strides, self.read_operand(operand)))
            start += operand.shape[dim]
        return self.build_assemble(output.shape, self._get_storage_dtype(output.dtype), parts)

    def lower_with_slice(self, operation: Operation, output: Operand) -> View | None:
        old, new = operation.get_operands()
        # NumPy resolves the key on an array of bytes, whose strides therefore count elements.
        template = np.empty(output.shape, np.uint8)
        region = template[operation.get_option("key")]
        if not region.size or len(new.shape) > region.ndim or new.dtype != output.dtype:
            return None
        offset = get_address(region) - get_address(template)
        source = self.read_operand(new).broadcast_to(region.shape)
        return self._build_update(
            self.read_operand(old), offset, region.strides, source, output.dtype
        )

    def _read_indices(self, operands: Sequence[Operand]) -> tuple[Shape, list[View]]:
        """Return the shape that the index operands broadcast to, and each as a flat vector."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        views = (self._read_as(operand, _INT64).broadcast_to(shape) for operand in operands)
        return shape, [self.build_reshape(view, (math.prod(shape),)) for view in views]

    def lower_take(self, operation: Operation, output: Operand) -> View | None:
        table_operand, *index_operands = operation.get_operands()
        if (rank := len(index_operands)) > _MAX_INDEX_VECTOR_COUNT:
            return None
        table = self.read_operand(table_operand)
        index_shape, indices = self._read_indices(index_operands)
        row_shape, (row_strides,) = coalesce_dims(table.shape[rank:], [table.strides[rank:]])
        if len(row_shape) > 1:
            table, row_strides = self.build_copy(table), ()
        shape = math.prod(index_shape), math.prod(row_shape)
        table = table._replace(
            shape=(*table.shape[:rank], shape[1]),
            strides=(*table.strides[:rank], *(row_strides or (1,))),
        )
        inputs = [
            index._replace(shape=shape, strides=(index.strides[0], 0)).squeeze_dims()
            for index in indices
        ]
        dtype = self._get_storage_dtype(np.dtype(table.value.dtype))
        dtype = self.compute_dtype if dtype is ElementType.FLOAT32 else dtype
        attributes = TakeAttributes(has_index_dim=shape[0] > 1)
        value = self.build_value(Opcode.TAKE, inputs[0].shape, dtype, inputs, attributes, [table])
        return make_contiguous_view(value, output.shape)

    def lower_scatter_add(self, operation: Operation, output: Operand) -> View | None:
        source, *index_operands = operation.get_operands()
        if (rank := len(index_operands)) > _MAX_INDEX_VECTOR_COUNT or not self._is_computable(
            output
        ):
            return None
        index_shape, indices = self._read_indices(index_operands)
        dtype, row_shape = self.compute_dtype, output.shape[rank:]
        rows = self._read_as(source, dtype).broadcast_to((*index_shape, *row_shape))
        rows = self.build_reshape(rows, (math.prod(index_shape), math.prod(row_shape)))
        shape, attributes = squeeze_shape(output.shape), ScatterAttributes(output.shape[:rank])
        value = self.build_value(Opcode.SCATTER_ADD, shape, dtype, (), attributes, [rows, *indices])
        return make_contiguous_view(value, output.shape)

    def lower_check_range(self, operation: Operation, output: Operand) -> View | None:
        low, high, ignored, message = map(
            operation.get_option, ("low", "high", "ignore", "message")
        )
        ignored = low if ignored is None else ignored
        is_exact = output.dtype == np.int64 and max(-low, high, abs(ignored)) < _EXACT_INTEGER_LIMIT
        if not (self._is_computable(output) or is_exact):
            return None
        view = self._read_as(operation.get_operands()[0], ELEMENT_TYPES[output.dtype])
        attributes = CheckAttributes(low, high, ignored, message)
        return self.build_unbroadcast_value(
            Opcode.CHECK, self.compute_dtype, [view], len(view.shape), attributes
        )

    def lower_draw(self, operation: Operation, output: Operand) -> View | None:
        if operation.op is draws.permutation or self._is_computable(output):
            return self._build_call(Opcode.DRAW, operation, output)
        return None

    def lower_normal(self, operation: Operation, output: Operand) -> View | None:
        """Build `draws.draw_normal` from uniform draws and elementwise ops."""
        count, dtype = math.prod(output.shape), self.compute_dtype
        if count < 16 or not self._is_computable(output):
            return None
        draw, parts = operation._replace(op=draws.uniform, name="uniform"), []
        # A second draw replaces the last 16 values, if the first ends with a partial block.
        for start, size in [(0, count), (count - 16, 16)][: 2 if count % 16 else 1]:
            uniforms = self._build_call(Opcode.DRAW, draw, output._replace(shape=(size,))).value
            first, second = (
                self.build_copy(View(uniforms, offset, (size // 16, 8), (16, 1)))
                for offset in (0, 8)
            )
            apply = partial(self.build_arithmetic, dtype, first.shape)
            logarithm = apply(ops.log, apply(ops.sub, 1, first))
            radius = apply(ops.sqrt, apply(ops.mul, logarithm, -2))
            angle = apply(ops.mul, second, 2 * math.pi)
            for offset, function in ((0, ops.cos), (8, ops.sin)):
                half = apply(ops.mul, radius, apply(function, angle))
                parts.append((start + offset, (16, 1), half))
        return self.build_reshape(self.build_assemble((count,), dtype, parts), output.shape)


def _is_literal_representable(number: object, dtype: np.dtype) -> bool:
    """Whether NumPy converts the scalar `number` to `dtype` without promoting or wrapping."""
    if type(number) is int and dtype.kind != "f":
        return dtype.kind != "b" and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    return type(number) is bool or (dtype.kind == "f" and isinstance(number, int | float))


_LOWERING_RULES: dict[Op | None, Callable[[_Lowering, Operation, Operand], View | None]] = {
    **{
        op: _Lowering.lower_elementwise
        for op in ops.PRIMITIVES
        if op.kind is OpKind.ELEMENTWISE and op.name in registry.ARITY
    },
    ops.copy: _Lowering.lower_copy,
    ops.full: _Lowering.lower_full,
    ops.reshape: _Lowering.lower_reshape,
    ops.sum: _Lowering.lower_reduction,
    ops.amax: _Lowering.lower_reduction,
    ops.argmax: _Lowering.lower_argmax,
    ops.matmul: _Lowering.lower_matmul,
    ops.linear: _Lowering.lower_matmul,
    ops.cat: _Lowering.lower_cat,
    ops.with_slice: _Lowering.lower_with_slice,
    ops.take: _Lowering.lower_take,
    ops.scatter_add: _Lowering.lower_scatter_add,
    ops.check_range: _Lowering.lower_check_range,
    draws.uniform: _Lowering.lower_draw,
    draws.normal: _Lowering.lower_normal,
    draws.bernoulli: _Lowering.lower_draw,
    draws.permutation: _Lowering.lower_draw,
}
