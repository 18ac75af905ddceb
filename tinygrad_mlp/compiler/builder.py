"""Graph construction, with algebraic simplification.

The builder eliminates common subexpressions, folds constants, and computes on a broadcast input
before broadcasting. Its rewrites keep results the same, to rounding, over the whole float range.
"""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .. import ops
from ..core import Op, copy_ignore_fp_context
from ..kernels import registry
from .ir import SQUARE, AssembleAttributes, Attributes, Graph, Opcode, Value, View
from .strides import Shape, get_contiguous_strides, squeeze_shape
from .structure import ElementType, Literal, make_literal


def get_constant(view: View) -> Any:
    """Return the number in `view` if it is a constant, and otherwise None."""
    attributes = view.value.attributes
    return attributes.value if isinstance(attributes, Literal) else None


def make_contiguous_view(value: Value, shape: Shape) -> View:
    return View(value, 0, shape, get_contiguous_strides(shape))


def _get_negated_view(view: View) -> View | None:
    """Return `x` if `view` is `-x`."""
    if view.value.function is not ops.neg:
        return None
    return view.value.inputs[0].compose_view(view.offset, view.shape, view.strides)


class GraphBuilder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.compute_dtype = graph, graph.compute_dtype
        self._values: dict[Hashable, Value] = {}

    def build_value(
        self,
        opcode: Opcode,
        shape: Shape,
        dtype: ElementType,
        inputs: Sequence[View] = (),
        attributes: Attributes = None,
        untiled_inputs: Sequence[View] = (),
        function: Op | None = None,
    ) -> Value:
        """Add a value to the graph, or return an equal one that it already has."""
        key = (opcode, shape, dtype, tuple(inputs), attributes, tuple(untiled_inputs), function)
        if (value := self._values.get(key)) is None:
            value = self._values[key] = self.graph.add_value(Value(*key))
        return value

    def build_constant(self, number: Any, dtype: ElementType, shape: Shape = ()) -> View:
        rounded = copy_ignore_fp_context().run(np.asarray(number).astype, dtype).item()
        value = self.build_value(Opcode.CONSTANT, (), dtype, attributes=make_literal(rounded))
        return View(value, 0, shape, (0,) * len(shape))

    def build_unbroadcast_value(
        self,
        opcode: Opcode,
        dtype: ElementType,
        inputs: Sequence[View],
        rank: int,
        attributes: Attributes = None,
        function: Op | None = None,
    ) -> View:
        """Build a result over the first `rank` dims, skipping those that all inputs broadcast."""
        shape = inputs[0].shape
        if 1 not in shape and 0 not in inputs[0].strides:  # the usual case: nothing is broadcast
            value = self.build_value(opcode, shape[:rank], dtype, inputs, attributes, (), function)
            return value.full_view
        dims = [d for d in range(rank) if shape[d] > 1 and any(view.strides[d] for view in inputs)]
        value_shape = tuple([shape[dim] for dim in dims])
        if len(dims) < rank:
            inputs = [view.select_dims([*dims, *range(rank, len(shape))]) for view in inputs]
        value = self.build_value(opcode, value_shape, dtype, inputs, attributes, (), function)
        strides = dict(zip(dims, get_contiguous_strides(value_shape)))
        return View(value, 0, shape[:rank], tuple([strides.get(dim, 0) for dim in range(rank)]))

    def build_copy(self, view: View) -> View:
        source = view.squeeze_dims()
        value = self.build_value(Opcode.CONVERT, source.shape, view.value.dtype, [source])
        return make_contiguous_view(value, view.shape)

    def build_view(self, base: View, offset: int, shape: Shape, strides: Shape) -> View:
        view = base.compose_view(offset, shape, strides)
        return view or View(self.build_copy(base).value, offset, shape, strides)

    def build_reshape(self, view: View, shape: Shape) -> View:
        return self.build_view(view, 0, shape, get_contiguous_strides(shape))

    def build_convert(self, view: View, dtype: ElementType) -> View:
        source = view.value
        if source.dtype == dtype:
            return view
        if source.opcode is Opcode.CONSTANT:
            return self.build_constant(
                np.array(get_constant(view), source.dtype), dtype, view.shape
            )
        if (
            source.opcode is Opcode.TAKE
            and source.dtype == source.untiled_inputs[0].value.dtype
            and dtype == self.compute_dtype
        ):  # the take kernel converts as it loads
            arguments = source.inputs, source.attributes, source.untiled_inputs
            return view._replace(
                value=self.build_value(Opcode.TAKE, source.shape, dtype, *arguments)
            )
        is_narrow_integer = dtype in (ElementType.UINT8, ElementType.INT32)
        if is_narrow_integer and source.dtype != self.compute_dtype:
            view = self.build_convert(view, ElementType.INT64)
        return self.build_unbroadcast_value(Opcode.CONVERT, dtype, [view], len(view.shape))

    def build_elementwise(self, function: Op, dtype: ElementType, *inputs: View) -> View:
        """Apply `function` to `inputs`, which have one shape and are converted to `dtype`."""
        views = [self.build_convert(view, dtype) for view in inputs]
        numbers, shape = [get_constant(view) for view in views], views[0].shape
        if None not in numbers:
            arrays = [np.array(number, dtype) for number in numbers]
            result = copy_ignore_fp_context().run(function.forward, *arrays)
            return self.build_constant(result, dtype, shape)
        if function.name in registry.COMMUTATIVE_OPS and numbers[0] is not None:
            views, numbers = views[::-1], numbers[::-1]

        x, last = views[0], numbers[-1]
        if function in (ops.mul, ops.div, ops.pow) and last == 1:
            return x
        if function is ops.sub and last == 0 and math.copysign(1, last) > 0:  # -0.0 - -0.0 is 0.0
            return x
        if function is ops.where and numbers[0] is not None:
            return views[1] if numbers[0] else views[2]
        if function is ops.neg and (negated := _get_negated_view(x)):
            return negated
        if function is ops.mul and x == views[1]:
            function, views = SQUARE, [x]
        elif function is ops.add and x == views[1]:
            function, views = ops.mul, [x, self.build_constant(2, dtype, shape)]
        return self.build_unbroadcast_value(
            Opcode.ELEMENTWISE, dtype, views, len(shape), function=function
        )

    def build_arithmetic(
        self, dtype: ElementType, shape: Shape, function: Op, *inputs: View | float
    ) -> View:
        """Like `build_elementwise`, but `inputs` may include numbers."""
        views = (x if isinstance(x, View) else self.build_constant(x, dtype, shape) for x in inputs)
        return self.build_elementwise(function, dtype, *views)

    def build_power(self, dtype: ElementType, x: View, exponent: float) -> View | None:
        """Expand a small power into products and square roots. Return None for other exponents."""
        apply = partial(self.build_arithmetic, dtype, x.shape)
        if exponent == 0:
            return self.build_constant(1, dtype, x.shape)
        if exponent == 0.5:  # NumPy also calls sqrt, whose results at -0.0 and -inf are not pow's
            return apply(ops.sqrt, x)
        if exponent in (-1, -2, -3):  # the reciprocal comes first, so that no factor overflows
            return self.build_power(dtype, apply(ops.div, 1, x), -exponent)
        if exponent in (1, 2, 3, 4):
            result = x
            for _ in range(int(exponent) - 1):
                result = apply(ops.mul, result, x)
            return result
        if exponent in (1.5, -0.5, -1.5):  # pow ignores the sign of -inf and of -0.0
            x = apply(ops.where, apply(ops.le, x, -math.inf), math.inf, x)
            if exponent == 1.5:
                return apply(ops.mul, apply(ops.sqrt, x), x)
            reciprocal = apply(ops.div, 1, apply(ops.sqrt, x))
            return apply(ops.abs, reciprocal) if exponent == -0.5 else apply(ops.div, reciprocal, x)
        return None

    def build_reduction(self, opcode: Opcode, view: View, dims: Sequence[int]) -> View:
        """Build a SUM or AMAX, one dim at a time. The result does not have the reduced `dims`."""
        dtype = self.compute_dtype
        if opcode is Opcode.SUM and (negated := _get_negated_view(view)):
            total = self.build_reduction(opcode, negated, dims)
            return self.build_arithmetic(dtype, total.shape, ops.sub, 0, total)  # never -0.0
        for dim in sorted(dims, reverse=True):
            kept = [d for d in range(len(view.shape)) if d != dim]
            size, is_broadcast = view.shape[dim], not view.strides[dim]
            if size == 1 or (opcode is Opcode.AMAX and is_broadcast):
                view = view.select_dims(kept)
            elif is_broadcast:
                view = view.select_dims(kept)
                count = self.build_constant(size, dtype, view.shape)
                view = self.build_elementwise(ops.mul, dtype, view, count)
            else:
                inputs = [view.select_dims([*kept, dim])]
                view = self.build_unbroadcast_value(opcode, dtype, inputs, len(kept))
        return view

    def build_matmul(self, a: View, b: View) -> View:
        """Broadcast both factors to (batch..., rows, columns, depth), and reduce the last dim."""
        (row_count, depth), column_count = a.shape[-2:], b.shape[-1]
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape, rank = (*batch, row_count, column_count, depth), len(batch) + 2
        a = a.broadcast_to((*batch, row_count, depth))
        b = b.broadcast_to((*batch, depth, column_count))
        a = View(a.value, a.offset, shape, (*a.strides[:-1], 0, a.strides[-1]))
        b = View(b.value, b.offset, shape, (*b.strides[:-2], 0, b.strides[-1], b.strides[-2]))
        has_matrix = a.strides[-3] or b.strides[-2]
        if depth == 1 or (math.prod(batch) > 1 and not has_matrix):
            terms = self.build_elementwise(ops.mul, self.compute_dtype, a, b)
            return self.build_reduction(Opcode.SUM, terms, [rank])
        return self.build_unbroadcast_value(Opcode.DOT, self.compute_dtype, [a, b], rank)

    def fold_transpose(self, view: View) -> View:
        """If `view` is the transpose of a DOT, return a DOT that computes it directly."""
        value = view.value
        is_matmul = value.opcode is Opcode.DOT and len(value.shape) == 2
        if not is_matmul or view != value.full_view.select_dims([1, 0]):
            return view
        factors = [factor.select_dims([1, 0, 2]) for factor in value.inputs]
        return self.build_unbroadcast_value(Opcode.DOT, self.compute_dtype, factors, 2)

    def build_assemble(
        self, shape: Shape, dtype: ElementType, parts: Sequence[tuple[int, Shape, View]]
    ) -> View:
        """Build a contiguous value by copying each `(offset, strides, source)` into it in order."""
        regions, sources = [], []
        for offset, strides, source in parts:
            regions.append(
                (offset, tuple(s for s, size in zip(strides, source.shape) if size != 1))
            )
            sources.append(self.build_convert(source, dtype).squeeze_dims())
        attributes = AssembleAttributes(tuple(regions))
        value = self.build_value(
            Opcode.ASSEMBLE, squeeze_shape(shape), dtype, (), attributes, sources
        )
        return make_contiguous_view(value, shape)
