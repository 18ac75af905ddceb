"""Elementwise arithmetic, comparisons and matrix products."""

from typing import Any

import numpy as np

from .. import dtypes, ops
from ..core import apply
from ..core.annotations import Tensor
from . import promotion
from .grad_mode import composite

type Operand = Tensor | np.ndarray | float


class ArithmeticMethods:
    def add(self: Tensor, other: Operand, alpha: Operand | None = None) -> Tensor:
        """`self + alpha * other`. The deprecated form is `add(alpha, other)`."""
        return apply(ops.add, self, other if alpha is None else other * alpha)

    def sub(self: Tensor, other: Operand, alpha: Operand | None = None) -> Tensor:
        """`self - alpha * other`."""
        return apply(ops.sub, self, other if alpha is None else other * alpha)

    def mul(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.mul, self, other)

    def div(self: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
        """`self / other`. `rounding_mode` rounds it down ("floor") or towards zero ("trunc")."""
        if rounding_mode is None:
            return apply(ops.div, self, other)
        if rounding_mode not in ("floor", "trunc"):
            raise RuntimeError(f"rounding_mode is None, 'floor' or 'trunc', not {rounding_mode!r}.")
        if rounding_mode == "floor":
            return self // other
        x, y = promotion.promote_inputs((self, other))
        return (x / y).trunc() if x.is_floating_point() else (x - x.fmod(y)) // y

    def pow(self: Tensor, exponent: Operand) -> Tensor:
        return apply(ops.pow, self, exponent)

    def __rmul__(self: Tensor, other: Operand) -> Tensor:
        is_sequence = isinstance(other, list | tuple | str)  # as in [0] * count
        return NotImplemented if is_sequence else apply(ops.mul, self, other)

    def __rsub__(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.sub, other, self)

    def __rtruediv__(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.div, other, self)

    def __rpow__(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.pow, other, self)

    def maximum(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.maximum, self, other)

    def minimum(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.minimum, self, other)

    def neg(self: Tensor) -> Tensor:
        return apply(ops.neg, self)

    def abs(self: Tensor) -> Tensor:
        return apply(ops.abs, self)

    def sign(self: Tensor) -> Tensor:
        return self.clone() if self.dtype is dtypes.bool else apply(ops.sign, self)

    def floor(self: Tensor) -> Tensor:
        return apply(ops.floor, self)

    def round(self: Tensor, *, decimals: int = 0) -> Tensor:
        """Round to `decimals` decimal digits. Ties round to even."""
        if not decimals:
            return self.clone() if self.dtype is dtypes.bool else apply(ops.round, self)
        scale = 10.0 ** abs(decimals)
        return (self * scale).round() / scale if decimals > 0 else (self / scale).round() * scale

    def relu(self: Tensor) -> Tensor:
        return apply(ops.relu, self)

    def exp(self: Tensor) -> Tensor:
        return apply(ops.exp, self)

    def expm1(self: Tensor) -> Tensor:
        return apply(ops.expm1, self)

    def log(self: Tensor) -> Tensor:
        return apply(ops.log, self)

    def log1p(self: Tensor) -> Tensor:
        return apply(ops.log1p, self)

    def sqrt(self: Tensor) -> Tensor:
        return apply(ops.sqrt, self)

    def sin(self: Tensor) -> Tensor:
        return apply(ops.sin, self)

    def cos(self: Tensor) -> Tensor:
        return apply(ops.cos, self)

    def tanh(self: Tensor) -> Tensor:
        return apply(ops.tanh, self)

    def sigmoid(self: Tensor) -> Tensor:
        return apply(ops.sigmoid, self)

    def erf(self: Tensor) -> Tensor:
        return apply(ops.erf, self)

    def square(self: Tensor) -> Tensor:
        return self**2

    def eq(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.eq, self, other)

    def ne(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.ne, self, other)

    def lt(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.lt, self, other)

    def le(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.le, self, other)

    def gt(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.lt, other, self)

    def ge(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.le, other, self)

    def logical_not(self: Tensor) -> Tensor:
        return self.eq(False)  # unlike 0, False does not promote a bool tensor

    def logical_and(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.minimum, self.bool(), convert_to_mask(other))

    def logical_or(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.maximum, self.bool(), convert_to_mask(other))

    def __invert__(self: Tensor) -> Tensor:
        return (
            self.logical_not()
            if have_bool_dtype(self)
            else self ^ (255 if self.dtype is dtypes.uint8 else -1)
        )

    def __and__(self: Tensor, other: Operand) -> Tensor:
        if have_bool_dtype(self, other):
            return apply(ops.minimum, self, other)
        return apply_bitwise("and", self, other)

    def __or__(self: Tensor, other: Operand) -> Tensor:
        if have_bool_dtype(self, other):
            return apply(ops.maximum, self, other)
        return apply_bitwise("or", self, other)

    def isnan(self: Tensor) -> Tensor:
        return apply(ops.ne, self, self)

    def isfinite(self: Tensor) -> Tensor:
        return self.abs() < float("inf")

    def where(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
        """This tensor where `condition` is True, and `other` elsewhere."""
        return where(condition, self, other)

    @composite
    def masked_fill(self: Tensor, mask: Tensor, value: Operand) -> Tensor:
        """`value` where `mask` is True, and this tensor elsewhere."""
        if isinstance(value, ArithmeticMethods):
            return where(mask, value.to(self.dtype), self)
        is_plain = self.dtype.is_floating_point and not self.is_weak_scalar
        if is_plain and type(value) in (int, float) and getattr(mask, "dtype", 0) is dtypes.bool:
            return apply(ops.where, mask, float(value), self)
        return where(mask, self.dtype.numpy.type(value).item(), self)

    @composite
    def clamp(self: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Limit each element to `[min, max]`.

        As in PyTorch, the gradient is 0 at a scalar bound, and is shared with a tensor bound.
        """
        if min is None and max is None:
            raise RuntimeError("clamp needs min, max or both.")
        low: Any = min
        high: Any = max
        needs_mask = self._is_write_recorded(None) and _is_scalar(low) and _is_scalar(high)
        clamped = self.detach() if needs_mask else self
        clamped = clamped if low is None else clamped.maximum(low)
        clamped = clamped if high is None else clamped.minimum(high)
        if needs_mask:
            is_interior = self < high if low is None else self > low
            if low is not None and high is not None:
                is_interior = apply(ops.minimum, is_interior, self < high)
            return apply(ops.where, is_interior, self, clamped)
        if clamped.requires_grad and not (_is_scalar(low) or _is_scalar(high)):
            selected = where(self < low, low, where(self > high, high, self))
            return where(low == high, selected, clamped)  # equal bounds do not share the gradient
        return clamped

    def lerp(self: Tensor, end: Tensor, weight: Operand) -> Tensor:
        """`self + weight * (end - self)`."""
        difference = end - self  # as in PyTorch, the nearer endpoint is the origin, so 1 is exact
        is_near_start: Any = (weight < 0.5) & (weight > -0.5)
        if isinstance(is_near_start, bool):
            return self + difference * weight if is_near_start else end - difference * (1 - weight)
        return where(is_near_start, self + difference * weight, end - difference * (1 - weight))

    def matmul(self: Tensor, other: Tensor | np.ndarray) -> Tensor:
        """The matrix product. A 1-d `self` is a row vector, and a 1-d `other` a column vector."""
        right: Tensor = (
            other
            if isinstance(other, ArithmeticMethods)
            else promotion.convert_operand(other, [self])
        )
        a, b = tuple(self.shape), tuple(right.shape)
        if not a or not b or a[-1] != b[-2 if len(b) > 1 else -1]:
            raise RuntimeError(
                f"matmul: shapes {a} and {b} cannot be multiplied: the first must have "
                "as many columns as the second has rows. Check the sizes, or transpose one."
            )
        if self.dtype is not right.dtype:
            raise RuntimeError(
                f"matmul: the dtypes differ, {self.dtype.name} and {right.dtype.name}. NumPy "
                "defaults to float64 and layers to float32: convert one operand with .float() or "
                ".double()."
            )
        if len(b) == 1:
            return dot(self, right) if len(a) == 1 else mv(self, right)
        if len(a) == 1:
            return self.unsqueeze(0).matmul(right).squeeze(-2)
        if len(a) > 2 and len(b) == 2:  # one large product is faster than a batch of small ones
            return self.flatten(0, -2).matmul(right).reshape(*a[:-1], b[1])
        return apply(ops.matmul, self, right)

    def __rmatmul__(self: Tensor, other: np.ndarray) -> Tensor:
        return promotion.convert_operand(other, [self]).matmul(self)

    def __eq__(self: Tensor, other: Any) -> Tensor:  # type: ignore[override]
        return apply(ops.eq, self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    def __ne__(self: Tensor, other: Any) -> Tensor:  # type: ignore[override]
        return apply(ops.ne, self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    clip = clamp
    __add__ = __radd__ = add
    __mul__ = mul
    __sub__ = sub
    __truediv__ = div
    __pow__ = pow
    __matmul__ = matmul
    __neg__ = neg
    __abs__ = abs
    __lt__ = lt
    __le__ = le
    __gt__ = gt
    __ge__ = ge
    __rand__ = __and__
    __ror__ = __or__
    __array_priority__ = 1000  # NumPy defers to `__rmul__`, so `array * tensor` is recorded


_COMPARABLE: Any = (ArithmeticMethods, int, float, np.ndarray, np.generic)


@composite
def dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(dtype=x.dtype)


@composite
def mv(x: Tensor, y: Tensor) -> Tensor:
    return x.matmul(y.reshape(*y.shape, 1)).reshape(tuple(x.shape)[:-1])


def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """`input` where `condition` is True, and `other` elsewhere. Without them, `nonzero`."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    choices: tuple[Any, ...] = (input, other)
    is_weak = getattr(input, "is_weak_scalar", False) or getattr(other, "is_weak_scalar", False)
    if is_weak or not promotion.have_common_dtype(choices):
        choices = promotion.promote_inputs(choices)
        if not any(isinstance(choice, ArithmeticMethods) for choice in choices):
            choices = condition.new_full((), choices[0], dtypes.result_type(*choices)), choices[1]
    condition = promotion.convert_operand(condition, ())
    if not have_bool_dtype(condition):
        raise TypeError("where needs a bool tensor. Make one with a comparison, such as x != 0.")
    return apply(ops.where, condition, *choices)


def _is_scalar(value: Any) -> bool:
    return getattr(value, "is_weak_scalar", not isinstance(value, np.ndarray))


def convert_to_mask(value: Any) -> Any:
    """`value != 0`. A bool `value` is returned unchanged, which avoids its promotion."""
    return value if have_bool_dtype(value) else value != 0


def have_bool_dtype(*values: Any) -> bool:
    for value in values:
        if type(value) is not bool and getattr(value, "dtype", None) not in (dtypes.bool, np.bool_):
            return False
    return True


def apply_bitwise(name: str, x: Tensor, y: Operand) -> Tensor:
    operands = promotion.promote_inputs((x, y))
    if operands[0].is_floating_point():
        raise TypeError(
            "&, |, ^, ~ and shifts take bools or integers, not floats. They bind more tightly "
            "than comparisons, so write (x > 0) & (x < 1) with parentheses."
        )
    if operands[0].dtype is dtypes.bool and name.endswith("shift"):
        raise TypeError("<< and >> take integers, not bools. Convert with .long().")
    return apply(ops.bitwise, *operands, name=name)
