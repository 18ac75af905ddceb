"""The ONNX nodes for each op. Each function returns the name of its result."""

import math
from typing import Any

import numpy as np

from .. import ops
from ..core import OpKind
from ..learn.expressions import Expression
from ..learn.symbolic import concretize
from .graph import GraphBuilder

# Ops that are one ONNX operator with the same inputs.
_OPERATORS = {
    op: operator
    for operator in (
        "Abs", "Acos", "Acosh", "Add", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Div", "Erf", "Exp",
        "Floor", "Log", "MatMul", "Mul", "Neg", "Pow", "Relu", "Round", "Sigmoid", "Sign", "Sin",
        "Sqrt", "Sub", "Tanh", "Where",
    )
    for op in ops.PRIMITIVES
    if op.name == operator.lower()
} | {
    ops.maximum: "Max", ops.minimum: "Min", ops.eq: "Equal", ops.lt: "Less", ops.le: "LessOrEqual",
    ops.copy: "Identity", ops.check_range: "Identity", ops.select: "Gather",
}  # fmt: skip
_COMPARISONS = (ops.eq, ops.ne, ops.lt, ops.le)
_INT64_MAX = 2**63 - 1


class UnsupportedOpError(Exception):
    """ONNX has no equivalent of the expression in `args[0]`."""


def lower_expression(graph: GraphBuilder, value: Expression, names: dict[Expression, str]) -> str:
    """Add the nodes for `value` to `graph`. `names` has its operands."""
    op, operands, dtype = value.op, value.inputs, value.dtype
    assert op is not None
    if op in _COMPARISONS:
        dtype = np.result_type(*(getattr(x, "dtype", concretize(x)) for x in operands))
    is_arithmetic = op.kind is OpKind.ELEMENTWISE or op in (ops.sum, ops.amax, ops.prod)
    if is_arithmetic and dtype in (bool, np.uint8) and op not in (ops.copy, ops.bitwise):
        dtype = np.dtype(np.int32)  # runtimes have few kernels for smaller types
    inputs = []
    for index, operand in enumerate(operands):
        target = np.dtype(bool) if op is ops.where and index == 0 else dtype
        if not isinstance(operand, Expression):
            inputs.append(graph.add_constant(operand, target))
        elif is_arithmetic and operand.dtype != target:
            inputs.append(graph.add_cast(names[operand], target))
        else:
            inputs.append(names[operand])
    if op in _OPERATORS:
        result = graph.add_node(_OPERATORS[op], *inputs)
    elif op.kind is OpKind.ELEMENTWISE:
        result = _lower_elementwise(graph, value, inputs, dtype)
    else:
        result = _lower_structural(graph, value, inputs)
    is_cast_needed = dtype != value.dtype and op not in _COMPARISONS
    return graph.add_cast(result, value.dtype) if is_cast_needed else result


def _lower_elementwise(
    graph: GraphBuilder, value: Expression, inputs: list[str], dtype: Any
) -> str:
    def add(op_type: str, *operands: str | float, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else graph.add_constant(x, dtype) for x in operands]
        return graph.add_node(op_type, *names, **attributes)

    x, y = inputs[0], inputs[-1]
    match value.op:
        case ops.ne:
            return add("Not", add("Equal", x, y))
        case ops.expm1:  # unlike exp(x) - 1, this is accurate near 0
            return add("Mul", add("Tanh", add("Div", x, 2)), add("Add", add("Exp", x), 1))
        case ops.log1p:
            return add("Log", add("Add", x, 1))
        case ops.log2 | ops.log10:
            return add("Div", add("Log", x), math.log(2 if value.op is ops.log2 else 10))
        case ops.fmod:
            return add("Mod", x, y, fmod=1)
        case ops.remainder | ops.floor_divide:
            rest = add("Mod", x, y, fmod=int(dtype.kind == "f"))
            if dtype.kind == "f":  # the remainder takes the sign of the divisor
                rest = add("Where", add("Less", add("Mul", rest, y), 0), add("Add", rest, y), rest)
            if value.op is ops.remainder:
                return rest
            quotient = add("Div", add("Sub", x, rest), y)
            return add("Round", quotient) if dtype.kind == "f" else quotient
        case ops.atan2:  # x is the ordinate
            angle = add("Where", add("Equal", x, 0), 0, add("Atan", add("Div", x, y)))
            half_turn = add("Where", add("Less", x, 0), -math.pi, math.pi)
            return add("Where", add("Less", y, 0), add("Add", angle, half_turn), angle)
        case ops.bitwise if (name := value.options["name"]) in ("and", "or", "xor"):
            return add("Bitwise" * (dtype.kind != "b") + name.title(), x, y)
    raise UnsupportedOpError(value)


def _lower_structural(graph: GraphBuilder, value: Expression, inputs: list[str]) -> str:
    add, options, operands = graph.add_node, value.options, value.inputs
    match value.op:
        case ops.linear:
            return add("Gemm", *inputs, transB=1)
        case ops.full:
            return graph.add_expand(graph.add_constant(options["value"], value.dtype), value.shape)
        case ops.reshape:
            return graph.add_reshape(inputs[0], value.shape)
        case ops.expand:
            return graph.add_expand(inputs[0], value.shape)
        case ops.permute:
            return add("Transpose", *inputs, perm=options["dims"]) if value.shape else inputs[0]
        case ops.cat:
            return add("Concat", *inputs, axis=options["dim"])
        case ops.sum | ops.amax:
            op_type = "ReduceSum" if value.op is ops.sum else "ReduceMax"
            axes, keepdims = graph.add_sizes(options["dims"]), int(options["keepdim"])
            return add(op_type, *inputs, axes, keepdims=keepdims, noop_with_empty_axes=1)
        case ops.prod:
            return add("ReduceProd", *inputs, graph.add_sizes([-1]), keepdims=0)
        case ops.argmax:
            x = graph.add_reshape(inputs[0], [-1]) if options["dim"] is None else inputs[0]
            return graph.add_reshape(add("ArgMax", x, axis=options["dim"] or 0), value.shape)
        case ops.cumsum:
            return add("CumSum", *inputs, graph.add_constant(options["dim"], np.int64))
        case ops.argsort | ops.argpartition:
            dim, largest = options["dim"], int(options.get("descending", False))
            count = graph.add_sizes([value.shape[dim]])
            return add("TopK", *inputs, count, axis=dim, largest=largest, output_count=2)
        case ops.slice | ops.take | ops.diagonal:
            return _select_elements(graph, value, inputs[0], inputs[1:], operands[1:])
        case ops.with_slice | ops.put | ops.scatter_add:
            if value.op is ops.scatter_add:
                inputs = [
                    graph.add_expand(graph.add_constant(0, value.dtype), value.shape),
                    *inputs,
                ]
                operands = [None, *operands]
            # Applying the same index to each element's flat index gives the elements to write.
            shape, count = add("Shape", inputs[0]), add("Size", inputs[0])
            flat_indices = add("Reshape", graph.add_range(count), shape, allowzero=1)
            indices = _select_elements(graph, value, flat_indices, inputs[2:], operands[2:])
            updates = add("Expand", graph.add_cast(inputs[1], value.dtype), add("Shape", indices))
            vectors = [graph.add_reshape(x, [-1]) for x in (inputs[0], indices, updates)]
            reduction = "add" if value.op is ops.scatter_add else "none"
            result = add("ScatterElements", *vectors, reduction=reduction)
            return add("Reshape", result, shape, allowzero=1)
    raise UnsupportedOpError(value)


def _select_elements(
    graph: GraphBuilder, value: Expression, x: str, indices: list[str], operands: list[Expression]
) -> str:
    """Index `x` as `value` does: by its options, or by `indices`, the names of `operands`."""
    add, options = graph.add_node, value.options
    if "key" in options:
        return _slice_elements(graph, x, options["key"], value.inputs[0].shape)
    shape = ops.broadcast_shapes(*(operand.shape for operand in operands), ())
    if value.op is ops.diagonal:
        dims, shape = options["dims"], value.shape[-1:]
        x = add(
            "Transpose", x, perm=[*dims, *(d for d in range(len(value.shape) + 1) if d not in dims)]
        )
        steps, offset = graph.add_range(graph.add_constant(shape[0], np.int64)), options["offset"]
        indices = [add("Add", steps, graph.add_sizes([max(k, 0)])) for k in (-offset, offset)]
    if len(indices) == 1:
        return add("Gather", x, graph.add_cast(indices[0], np.int64))
    columns = [graph.add_expand(graph.add_cast(index, np.int64), shape) for index in indices]
    columns = [graph.add_reshape(column, (*shape, 1)) for column in columns]
    result = add("GatherND", x, add("Concat", *columns, axis=-1))
    if value.op is ops.diagonal:
        return add("Transpose", result, perm=[*range(1, len(value.shape)), 0])
    return result


def _slice_elements(graph: GraphBuilder, x: str, key: tuple[Any, ...], shape: Any) -> str:
    """Return `x[key]`, for a `key` of integers, slices, None and one Ellipsis."""
    skipped_count = len(shape) - sum(part is not None and part is not ... for part in key)
    axis = 0
    for part in key:
        if part is None:
            x = graph.add_node("Unsqueeze", x, graph.add_sizes([axis]))
        elif isinstance(part, slice) and part != slice(None):
            step = part.step or 1
            first, end = (0, _INT64_MAX) if step > 0 else (-1, -_INT64_MAX)
            start = first if part.start is None else part.start
            bounds = start, end if part.stop is None else part.stop, axis, step
            x = graph.add_node("Slice", x, *(graph.add_sizes([bound]) for bound in bounds))
        elif not (part is ... or isinstance(part, slice)):
            x = graph.add_node("Gather", x, graph.add_constant(part, np.int64), axis=axis)
            continue
        axis += skipped_count if part is ... else 1
    return x
