"""A view of a trace as expressions without writes, for algebraic simplification and printing."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .. import ops
from ..core import Op, Scope
from ..tracing.ir import BufferView, Trace, TraceInstruction

# The contents of memory after a write that no pure op describes. It is never evaluated.
OVERWRITTEN = Op("overwritten", lambda *inputs: NotImplemented)


@dataclass(eq=False)
class Expression:
    """An instruction linked to its operands. If `op` is None, it is an input or a constant."""

    op: Op | None
    inputs: list[Any]  # expressions and numbers
    options: dict[str, Any]
    shape: tuple[int, ...]
    dtype: np.dtype
    scope: Scope = None
    array: Any = field(default=None, repr=False)
    is_backward: bool = False
    is_one_hot: bool = False  # whether each row is known to have exactly one true element


def sort_dependencies(results: Iterable[Any], leaves: Container[Any] = ()) -> list[Expression]:
    """Return `results` and their dependencies, inputs first. The search stops at `leaves`."""
    ordered: dict[Expression, None] = {}
    stack = [(result, False) for result in results][::-1]
    while stack:
        value, are_inputs_done = stack.pop()
        if not isinstance(value, Expression) or value in ordered:
            continue
        if are_inputs_done or value in leaves:
            ordered[value] = None
        else:
            stack += [(value, True), *((operand, False) for operand in reversed(value.inputs))]
    return list(ordered)


@dataclass(eq=False)
class _Variable:
    """The current value of one array. A view has a `base`, and a `definition` to recompute it."""

    definition: Expression
    value: Expression
    base: _Variable | None = None
    write_count: int = 0  # in a view: the count of its root when `value` was computed

    def get_root(self) -> _Variable:
        root = self
        while root.base:
            root = root.base
        return root


class ExpressionGraph:
    """Functionalizes a trace with recorded views: each write defines new values for its aliases.

    Args:
        trace: it may still be growing. `read_instructions` converts the new instructions.
        get_shape: returns the shape of an array, in which sizes may be symbolic.
    """

    def __init__(self, trace: Trace, get_shape: Callable[[np.ndarray], tuple[int, ...]]) -> None:
        self.expressions: list[Expression] = []  # in execution order
        self._trace, self._get_shape, self._read_count = trace, get_shape, 0
        self._variables: dict[Any, _Variable] = {}  # by Buffer, or by the id of an external array
        self._external_writes: dict[int, np.ndarray] = {}

    def read_instructions(self) -> None:
        for instruction in self._trace.instructions[self._read_count :]:
            self._convert_instruction(instruction)
        self._read_count = len(self._trace.instructions)

    def get_value(self, operand: Any) -> Any:
        """Return the expression for the current contents of `operand`, or the number itself."""
        if not isinstance(operand, BufferView | np.ndarray):
            return operand
        variable = self._get_variable(operand)
        value, root = self._refresh(variable), variable.get_root().definition.array
        for array in self._external_writes.values():
            if array is not root and np.shares_memory(array, root):
                return self._append(replace(value, op=OVERWRITTEN, inputs=[value], options={}))
        return value

    def _get_variable(self, operand: BufferView | np.ndarray) -> _Variable:
        if isinstance(operand, BufferView):
            return self._variables[operand.buffer]
        if id(operand) not in self._variables:
            leaf = Expression(None, [], {}, self._get_shape(operand), operand.dtype, None, operand)
            self._variables[id(operand)] = _Variable(leaf, self._append(leaf))
        return self._variables[id(operand)]

    def _append(self, expression: Expression) -> Expression:
        self.expressions.append(expression)
        return expression

    def _convert_instruction(self, instruction: TraceInstruction) -> None:
        op, operands, options, output, _, scope = instruction
        inputs = [self.get_value(operand) for operand in operands]
        if output is None:
            self._write(self._get_variable(operands[0]), inputs[1], scope)
            return
        array: Any = output.buffer.array
        value = Expression(op, inputs, options, self._get_shape(array), output.dtype, scope, array)
        variable = self._variables[output.buffer] = _Variable(value, self._append(value))
        if operands and isinstance(operands[0], BufferView | np.ndarray):
            base = self._get_variable(operands[0])
            if np.may_share_memory(array, base.definition.array):
                variable.base, variable.write_count = base, base.write_count

    def _refresh(self, variable: _Variable) -> Expression:
        """Return the value of `variable`. A view is recomputed if its memory has been written."""
        if variable.base and variable.write_count != variable.get_root().write_count:
            inputs = [self._refresh(variable.base), *variable.definition.inputs[1:]]
            variable.value = self._append(replace(variable.definition, inputs=inputs))
            variable.write_count = variable.base.write_count
        return variable.value

    def _write(self, target: _Variable, value: Expression, scope: Scope) -> None:
        """Assign `value` to `target`, which has been refreshed, and update its bases."""
        target.value, target.write_count = value, target.write_count + 1
        if base := target.base:
            op, inputs, options = _invert_view(target.definition, base.value, value)
            value = replace(base.definition, op=op, inputs=inputs, options=options, scope=scope)
            self._write(base, self._append(value), scope)
        elif target.definition.op is None:
            self._external_writes[id(target.definition.array)] = target.definition.array


def _invert_view(view: Expression, base: Expression, value: Expression) -> tuple[Op, Any, Any]:
    """Return the op, inputs and options that give `base` after `value` is written to `view`."""
    if view.op is ops.slice:
        return ops.with_slice, [base, value], view.options
    if view.op is ops.select:
        return ops.put, [base, value, *view.inputs[1:]], {}
    if view.op is ops.permute:
        return ops.permute, [value], {"dims": tuple(np.argsort(view.options["dims"]).tolist())}
    if view.op is ops.reshape or view.op is ops.expand:  # a writable expansion repeats nothing
        return ops.reshape, [value], {"shape": tuple(base.shape)}
    return OVERWRITTEN, [base, value], {}
