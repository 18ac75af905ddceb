"""Builds an ONNX graph, one node at a time."""

import ast
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
lazy import onnx

OPSET_VERSION = 20
IR_VERSION = 9  # the first for this opset. Runtimes reject one that is newer than they are
BATCH_DIM = "batch"
_FORMULA_OPERATORS = {
    ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.FloorDiv: "Div",
    ast.Pow: "Pow",
}  # fmt: skip


class GraphBuilder:
    """An ONNX graph. Its values are referred to by name.

    Attributes:
        batch_input: the value whose first dimension is `n`, in the formula of a symbolic number.
    """

    def __init__(self) -> None:
        self.batch_input = ""
        self._graph, self._names = onnx.GraphProto(name="model"), dict[Any, str]()
        self._counter = itertools.count()

    def add_input(self, name: str, dtype: Any, shape: Sequence[int | str | None]) -> str:
        self._graph.input.append(onnx.helper.make_tensor_value_info(name, _get_type(dtype), shape))
        return name

    def add_output(
        self, name: str, value: str, dtype: Any, shape: Sequence[int | str | None]
    ) -> None:
        self._graph.node.append(onnx.helper.make_node("Identity", [value], [name]))
        self._graph.output.append(onnx.helper.make_tensor_value_info(name, _get_type(dtype), shape))

    def add_node(self, op_type: str, *inputs: str, output_count: int = 1, **attributes: Any) -> str:
        """Add a node unless an equal one exists, and return its last output."""
        if (key := (op_type, inputs, repr(attributes))) not in self._names:
            outputs = [f"/{op_type}_{next(self._counter)}" for _ in range(output_count)]
            self._graph.node.append(onnx.helper.make_node(op_type, inputs, outputs, **attributes))
            self._names[key] = outputs[-1]
        return self._names[key]

    def add_cast(self, value: str, dtype: Any) -> str:
        return self.add_node("Cast", value, to=_get_type(dtype))

    def add_constant(self, value: Any, dtype: Any = None) -> str:
        """Add an array or a number, which may be symbolic, as `dtype`."""
        if hasattr(value, "formula"):
            number = self._add_formula(ast.parse(value.formula, mode="eval").body)
            return self.add_cast(number, dtype)
        array = np.asarray(value, dtype)
        key = (array.dtype, repr(array.tolist()), array.shape) if array.size <= 8 else object()
        if key not in self._names:
            self._names[key] = f"/constant_{next(self._counter)}"
            self._graph.initializer.append(onnx.numpy_helper.from_array(array, self._names[key]))
        return self._names[key]

    def add_sizes(self, sizes: Iterable[int]) -> str:
        """Add a vector of int64 `sizes`, which may be symbolic."""
        sizes = list(sizes)
        if not any(hasattr(size, "formula") for size in sizes):
            return self.add_constant(sizes, np.int64)
        parts = [self.add_reshape(self.add_constant(size, np.int64), [1]) for size in sizes]
        return self.add_node("Concat", *parts, axis=0)

    def add_reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.add_node("Reshape", value, self.add_sizes(shape), allowzero=1)

    def add_expand(self, value: str, shape: Sequence[int]) -> str:
        return self.add_node("Expand", value, self.add_sizes(shape))

    def add_range(self, count: str) -> str:
        """Add a vector of the integers below the scalar `count`."""
        start, step = (self.add_constant(number, np.int64) for number in (0, 1))
        return self.add_node("Range", start, count, step)

    def _add_formula(self, node: ast.expr) -> str:
        """Evaluate a formula in float64, which is exact for sizes."""
        match node:
            case ast.Name():
                sizes = self.add_node("Shape", self.batch_input, end=1)
                return self.add_cast(self.add_reshape(sizes, []), np.float64)
            case ast.UnaryOp(operand=operand):
                return self.add_node("Neg", self._add_formula(operand))
            case ast.BinOp(left, ast.Mod(), right):
                multiple = ast.BinOp(ast.BinOp(left, ast.FloorDiv(), right), ast.Mult(), right)
                return self._add_formula(ast.BinOp(left, ast.Sub(), multiple))
            case ast.BinOp(left, operator, right):
                operands = self._add_formula(left), self._add_formula(right)
                result = self.add_node(_FORMULA_OPERATORS[type(operator)], *operands)
                return self.add_node("Floor", result) if type(operator) is ast.FloorDiv else result
        return self.add_constant(float(ast.unparse(node)), np.float64)

    def build_model(self) -> Any:
        """Return the graph as a checked `onnx.ModelProto`."""
        model = onnx.helper.make_model(
            self._graph,
            ir_version=IR_VERSION,
            opset_imports=[onnx.helper.make_opsetid("", OPSET_VERSION)],
            producer_name=__name__.partition(".")[0],
        )
        if any(node.domain for node in self._graph.node):
            model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 2))
        onnx.checker.check_model(model, full_check=True)
        return model


def _get_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
