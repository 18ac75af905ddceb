"""Symbolic sizes: numbers that carry their formula in the row count `n`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import ops
from ..autograd import Tensor
from ..core import Interpreter, Op, OpKind
from ..methods import Size
from ..methods.grad_fn import GradFn
from .backward_steps import ExpressionTracer
from .expressions import Expression
from .numpy_printer import Code


def _define_operator(function: Callable[[Any, Any], Any], symbol: str) -> tuple[Any, Any]:
    """Return the method and the reflected method for the binary operator `symbol`."""

    def apply_operator(left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            return NotImplemented
        value = function(concretize(left), concretize(right))
        if isinstance(value, int) and (affine := _combine_affine(symbol, left, right)):
            return make_affine_size(value, *affine)
        return _attach_formula(value, f"({to_code(left)}) {symbol} ({to_code(right)})")

    return apply_operator, lambda right, left: apply_operator(left, right)


class SymbolicNumber:
    """The arithmetic of `SymbolicInt` and `SymbolicFloat`. Comparisons use the concrete value."""

    formula: str
    affine: tuple[int, int] | None = None  # (slope, offset), if it is `slope * n + offset`

    __add__, __radd__ = _define_operator(operator.add, "+")
    __sub__, __rsub__ = _define_operator(operator.sub, "-")
    __mul__, __rmul__ = _define_operator(operator.mul, "*")
    __truediv__, __rtruediv__ = _define_operator(operator.truediv, "/")
    __floordiv__, __rfloordiv__ = _define_operator(operator.floordiv, "//")
    __mod__, __rmod__ = _define_operator(operator.mod, "%")
    __pow__, __rpow__ = _define_operator(operator.pow, "**")

    def __neg__(self) -> Any:
        return _attach_formula(-concretize(self), f"-({self.formula})")


class SymbolicInt(SymbolicNumber, int): ...


class SymbolicFloat(SymbolicNumber, float): ...


def _attach_formula(value: float, formula: str) -> Any:
    number = SymbolicInt(value) if isinstance(value, int) else SymbolicFloat(value)
    number.formula = formula
    return number


def make_affine_size(value: int, slope: int = 1, offset: int = 0) -> Any:
    """Return `value` with the formula `slope * n + offset`."""
    if not slope:
        return value
    formula = "n" if slope == 1 else f"{slope} * n"
    formula += f" {'+' if offset > 0 else '-'} {abs(offset)}" if offset else ""
    size = _attach_formula(value, formula)
    size.affine = slope, offset
    return size


def _combine_affine(symbol: str, left: Any, right: Any) -> tuple[int, int] | None:
    """Return the slope and offset of `left symbol right`, or None if it is not affine in `n`."""
    forms = [getattr(number, "affine", (0, number)) for number in (left, right)]
    if None in forms:
        return None
    (a, b), (c, d) = forms  # a * n + b and c * n + d
    if symbol in ("+", "-"):
        return (a + c, b + d) if symbol == "+" else (a - c, b - d)
    if symbol == "*" and not a * c:
        return a * d + b * c, b * d
    if symbol == "//" and not c and a % d == 0:
        return a // d, b // d
    return (0, a // c) if symbol == "//" and c and a * d == b * c else None


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf of an op's inputs or options."""
    if isinstance(value, dict):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_map_leaves(function, (value.start, value.stop, value.step)))
    if type(value) in (tuple, list, Size):
        items = [_map_leaves(function, item) for item in value]
        return items if type(value) is list else tuple(items)
    return function(value)


def concretize(value: Any) -> Any:
    if not isinstance(value, SymbolicNumber):
        return value
    return int(value) if isinstance(value, int) else float(value)  # type: ignore[arg-type]


def to_code(value: Any) -> Any:
    return Code(value.formula) if isinstance(value, SymbolicNumber) else value


class Concretizer(Interpreter):
    """Removes formulas before an op runs, since NumPy promotes a subclass of `int` to 64 bits."""

    def compute(self, op: Op, arrays: list[Any], options: dict[str, Any]) -> np.ndarray:
        options = options and _map_leaves(concretize, options)
        return self.outer.compute(op, [*map(concretize, arrays)], options)


class _SymbolicNode(GradFn):
    """A node that passes the symbolic shapes of its saved tensors to its gradient rules."""

    def __init__(self, op: Op, inputs: Sequence[Any], out: Tensor, options: Any) -> None:
        super().__init__(op, inputs, out, options)
        self._shapes = [getattr(value, "shape", None) for value in (out, *inputs)]

    def restore_tensors(self) -> list[Any]:
        tensors = super().restore_tensors()
        for tensor, shape in zip(tensors, self._shapes):
            if isinstance(tensor, Tensor) and shape is not None:
                tensor.shape = shape
        return tensors


class SymbolicTracer(ExpressionTracer):
    """Propagates symbolic sizes through the shape rules. It must run inside a `Concretizer`.

    Args:
        guess_from: a prime, symbolic row count. `len(x)`, `0.5 * n` and NumPy return numbers with
            no formula, and one is then guessed for them. The caller must verify the result.
    """

    def __init__(self, guess_from: int | None = None) -> None:
        super().__init__()
        self._guess_from, self._tensors = guess_from, list[Tensor]()
        self._shapes: dict[int, Size] = {}  # by the id of an array, which the trace keeps alive

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        for tensor in self._tensors:  # the model may have kept some
            tensor.shape = Size(tensor.array.shape)

    def _guess_formulas(self, value: Any) -> Any:
        n = self._guess_from
        return _map_leaves(lambda leaf: guess_formula(leaf, n), value) if n else value

    def set_shape(self, tensor: Tensor, shape: Sequence[int]) -> None:
        tensor.shape = self._shapes[id(tensor.array)] = Size(self._guess_formulas(shape))
        self._tensors.append(tensor)

    def get_shape(self, array: np.ndarray) -> tuple[int, ...]:
        return tuple(self._shapes.get(id(array), array.shape))

    def apply(self, op: Op, inputs: Sequence[Any], options: dict[str, Any]) -> Tensor:
        inputs, options = self._guess_formulas((inputs, options))
        if op.promote:
            inputs = Tensor.promote_operands(inputs, op.promote)
        for operand in inputs:  # `detach` and `.data` take their shape from the array
            if isinstance(operand, Tensor):
                self.set_shape(operand, self._shapes.get(id(operand.array), operand.shape))
        shapes = [getattr(operand, "shape", ()) for operand in inputs]
        if op is ops.write and len(inputs) == 2 and shapes[0] != shapes[1]:
            inputs = inputs[0], inputs[1].expand(shapes[0])
        out = super().apply(op, inputs, options)
        if op.kind is OpKind.EFFECT:
            return out
        shape = ops.infer_shape(op, shapes, options)
        if shape != out.shape:  # there is no shape rule, so assume that equal sizes are related
            sizes = {size: size for input_shape in shapes for size in input_shape}
            shape = tuple(sizes.get(size, size) for size in out.shape)
        self.set_shape(out, shape)
        if out.grad_fn is not None:
            out.set_history(_SymbolicNode(op, inputs, out, options), True)
        return out


def substitute_formulas(expressions: list[Expression]) -> None:
    """Replace symbolic numbers, and index ranges of symbolic length, by their source."""
    for expression in expressions:
        expression.inputs = [*map(to_code, expression.inputs)]
        expression.options = expression.options and _map_leaves(to_code, expression.options)
        array, count = expression.array, expression.op or to_code(math.prod(expression.shape))
        if isinstance(count, Code) and np.array_equal(array.ravel(), np.arange(array.size)):
            dtype = "" if array.dtype == np.int64 else f", dtype=np.{array.dtype}"
            reshape = f".reshape({_map_leaves(to_code, expression.shape)})" * (array.ndim > 1)
            expression.array = Code(f"np.arange({count}{dtype}){reshape}")


def guess_formula(value: Any, n: Any) -> Any:
    """Return `value` as a common function of the prime `n`, or unchanged if it matches none."""

    def round_short(number: float) -> float | None:
        """Return `number` if it has at most 3 significant digits."""
        rounded = float(f"{number:.3g}")
        return rounded if math.isclose(rounded, number, rel_tol=1e-12) else None

    # An affine size is included, because `x[n:]` puts the value of `n` into its offset.
    if type(value) is int or (isinstance(value, SymbolicInt) and value.affine):
        slope = round(int(value) / int(n))
        offset = int(value) - slope * int(n)
        is_match = offset == 0 or (slope in (1, 2) and abs(offset) <= 3)
        return make_affine_size(int(value), slope, offset) if is_match else value
    if type(value) is not float or not 1e-12 < abs(value) < 1e12:
        return value
    for form in (n,) if round_short(value) else (n, 1 / n, 1 / (n - 1), n**0.5, n**-0.5):
        if factor := round_short(value / concretize(form)):
            return _attach_formula(value, f"{factor} * " * (factor != 1) + f"({form.formula})")
        if form is not n and (divisor := round_short(concretize(form) / value)):
            return _attach_formula(value, f"({form.formula}) / {divisor}")
    return value
