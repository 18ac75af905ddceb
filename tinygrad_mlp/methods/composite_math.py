"""Elementwise functions that are less common, or are composed of those in `arithmetic`."""

import math
from typing import Any

from .. import dtypes, ops
from ..core import apply
from ..core.annotations import Tensor
from .arithmetic import ArithmeticMethods, Operand, apply_bitwise, convert_to_mask, have_bool_dtype
from .grad_mode import composite
from .promotion import promote_inputs


def promote_to_float(tensor: Tensor) -> Tensor:
    """Convert an integer or bool `tensor` to the default float dtype."""
    return tensor if tensor.is_floating_point() else tensor.to(dtypes.get_default_dtype())


class CompositeMathMethods:
    @composite
    def reciprocal(self: Tensor) -> Tensor:
        return 1 / self

    @composite
    def rsqrt(self: Tensor) -> Tensor:
        return 1 / self.sqrt()

    def log2(self: Tensor) -> Tensor:
        return apply(ops.log2, self)

    def log10(self: Tensor) -> Tensor:
        return apply(ops.log10, self)

    @composite
    def logit(self: Tensor, eps: float | None = None) -> Tensor:
        """The inverse of `sigmoid`. With `eps`, the input is first limited to [eps, 1 - eps]."""
        p = promote_to_float(self)
        if eps is not None:  # unlike in `clamp`, the gradient passes at the bounds
            p = p.masked_fill(p > 1 - eps, 1 - eps).masked_fill(p < eps, eps)
        return (p / (1 - p)).log()

    @composite
    def logaddexp(self: Tensor, other: Tensor) -> Tensor:
        """`log(exp(self) + exp(other))`, without overflow."""
        x, y = promote_inputs((self, other), to_float=True)
        is_greater = x > y
        larger, smaller = x.where(is_greater, y), y.where(is_greater, x)
        difference = (smaller - larger).masked_fill((x == y) & x.isinf(), 0)
        return larger + difference.exp().log1p()

    @composite
    def tan(self: Tensor) -> Tensor:
        return self.sin() / self.cos()

    @composite
    def sinh(self: Tensor) -> Tensor:
        return (self.expm1() - (-promote_to_float(self)).expm1()) / 2

    @composite
    def cosh(self: Tensor) -> Tensor:
        return (self.exp() + (-promote_to_float(self)).exp()) / 2

    def atanh(self: Tensor) -> Tensor:
        return apply(ops.atanh, self)

    def asinh(self: Tensor) -> Tensor:
        return apply(ops.asinh, self)

    def acosh(self: Tensor) -> Tensor:
        return apply(ops.acosh, self)

    def exp2(self: Tensor) -> Tensor:
        return 2.0**self

    def lgamma(self: Tensor) -> Tensor:
        """The logarithm of the absolute value of the gamma function."""
        return apply(ops.lgamma, self)

    def digamma(self: Tensor) -> Tensor:
        """The derivative of `lgamma`."""
        return apply(ops.polygamma, self, order=0)

    @composite
    def copysign(self: Tensor, other: Operand) -> Tensor:
        """The magnitude of this tensor with the sign of `other`, where -0.0 is negative."""
        x, y = promote_inputs((self, other), to_float=True)
        y = x.convert_operand(y)
        return (-x.abs()).where((y < 0) | (1 / y < 0), x.abs())

    @composite
    def xlogy(self: Tensor, other: Operand) -> Tensor:
        """`self * log(other)`, but 0 where this tensor is 0 and `other` is not NaN."""
        x, y = promote_inputs((self, other), to_float=True)
        y = x.new_full((), y) if isinstance(y, int | float) else y
        return x * y.masked_fill((x == 0) & ((y <= 0) | y.isinf()), 1).log()

    def atan2(self: Tensor, other: Operand) -> Tensor:
        """The angle of the point whose y is this tensor and whose x is `other`."""
        return apply(ops.atan2, self, other)

    def atan(self: Tensor) -> Tensor:
        return apply(ops.atan, self)

    def asin(self: Tensor) -> Tensor:
        return apply(ops.asin, self)

    def acos(self: Tensor) -> Tensor:
        return apply(ops.acos, self)

    @composite
    def ceil(self: Tensor) -> Tensor:
        return -(-self).floor()

    @composite
    def trunc(self: Tensor) -> Tensor:
        """Round towards zero."""
        return self.abs().floor() * self.detach().sign()

    def floor_divide(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.floor_divide, self, other)

    def remainder(self: Tensor, other: Operand) -> Tensor:
        """Python's `%`: the result has the sign of `other`."""
        return apply(ops.remainder, self, other)

    def fmod(self: Tensor, other: Operand) -> Tensor:
        """C's remainder: the result has the sign of this tensor."""
        return apply(ops.fmod, self, other)

    def __rfloordiv__(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.floor_divide, other, self)

    def __rmod__(self: Tensor, other: Operand) -> Tensor:
        return apply(ops.remainder, other, self)

    def __pos__(self: Tensor) -> Tensor:
        return self

    def addcmul(
        self: Tensor,
        tensor1: Any,
        tensor2: Tensor,
        last: Tensor | None = None,
        *,
        value: Operand = 1,
    ) -> Tensor:
        """`self + value * tensor1 * tensor2`. The deprecated form passes `value` first."""
        if last is not None:
            value, tensor1, tensor2 = tensor1, tensor2, last
        return self + value * tensor1 * tensor2

    def addcdiv(
        self: Tensor,
        tensor1: Any,
        tensor2: Tensor,
        last: Tensor | None = None,
        *,
        value: Operand = 1,
    ) -> Tensor:
        """`self + value * tensor1 / tensor2`. The deprecated form passes `value` first."""
        if last is not None:
            value, tensor1, tensor2 = tensor1, tensor2, last
        return self + value * tensor1 / tensor2

    def clamp_min(self: Tensor, min: Operand) -> Tensor:
        return self.clamp(min=min)

    def clamp_max(self: Tensor, max: Operand) -> Tensor:
        return self.clamp(max=max)

    def logical_xor(self: Tensor, other: Operand) -> Tensor:
        return self.bool() != convert_to_mask(other)

    def __xor__(self: Tensor, other: Operand) -> Tensor:
        return self != other if have_bool_dtype(self, other) else apply_bitwise("xor", self, other)

    def __lshift__(self: Tensor, other: Operand) -> Tensor:
        return apply_bitwise("left_shift", self, other)

    def __rshift__(self: Tensor, other: Operand) -> Tensor:
        return apply_bitwise("right_shift", self, other)

    def isinf(self: Tensor) -> Tensor:
        return self.detach().abs() == math.inf

    @composite
    def nan_to_num(
        self: Tensor,
        nan: float | None = 0.0,
        posinf: float | None = None,
        neginf: float | None = None,
    ) -> Tensor:
        """Replace non-finite values by `nan`, `posinf` and `neginf` (0 and the dtype's limits)."""
        if not self.is_floating_point():
            return self.clone()
        max_value = dtypes.finfo(self.dtype).max
        return (
            self.masked_fill(self.isnan(), nan or 0)
            .masked_fill(self == math.inf, max_value if posinf is None else posinf)
            .masked_fill(self == -math.inf, -max_value if neginf is None else neginf)
        )

    def isclose(
        self: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Tensor:
        """Where `|self - other| <= atol + rtol * |other|`."""
        x, y = promote_to_float(self.detach()), promote_to_float(other.detach())
        distance = (x - y).abs()
        is_close = (self == other) | (distance.isfinite() & (distance <= atol + rtol * y.abs()))
        return is_close | (x.isnan() & y.isnan()) if equal_nan else is_close

    def allclose(
        self: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> bool:
        return bool(self.isclose(other, rtol, atol, equal_nan).all())

    def equal(self: Tensor, other: Tensor) -> bool:
        """Whether the shapes and all the elements are equal."""
        return self.shape == other.shape and bool((self == other).read_array("equal()").all())

    __floordiv__ = floor_divide
    __mod__ = remainder
    __rxor__ = __xor__
    bitwise_and, bitwise_or = ArithmeticMethods.__and__, ArithmeticMethods.__or__
    bitwise_not, bitwise_xor = ArithmeticMethods.__invert__, __xor__
    bitwise_left_shift, bitwise_right_shift = __lshift__, __rshift__
