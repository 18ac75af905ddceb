"""Ops that compute each element independently. Inputs broadcast, and may be Python numbers."""

import math
from functools import partial
from typing import Any

import numpy as np

from ..core import Op, OpKind, apply

elementwise_op: partial[Op] = partial(Op, kind=OpKind.ELEMENTWISE)
float_op: partial[Op] = partial(elementwise_op, promote="float")
binary_op: partial[Op] = partial(elementwise_op, promote="common")


def _compute_sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))  # an overflow to infinity gives the correct result, 0


def _compute_integer_power(x: Any, y: np.ndarray) -> np.ndarray:
    """As in PyTorch, a negative exponent gives 0 unless the base is 1 or -1."""
    power = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, power).astype(y.dtype, copy=False)


def _compute_power(x: Any, y: Any) -> Any:
    if not isinstance(y, np.ndarray):
        if y == 3:
            return x * x * x  # as in PyTorch. NumPy has a fast path for squares, but none for cubes
        if type(y) is bool:
            return (x**y).astype(x.dtype)  # NumPy gives int8 for two bools
    elif y.dtype.kind != "f":
        return _compute_integer_power(x, y)
    elif not (y.ndim or np.ndim(x)):
        x, y = (value[()] if isinstance(value, np.ndarray) else value for value in (x, y))
    return x**y  # on scalars this is the C library's pow, as it is on the engine


def _compute_erf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _lower_exponent(x: Any, y: Any) -> Any:
    """`x ** (y - 1)`, but 1 if `y` is 0, so that the gradient of 0 ** 0 is not 0 * infinity."""
    return x if type(y) is int and y == 2 else x ** (y - 1 + (y == 0))


def _make_zero_grad(grad: Any, out: Any, x: Any) -> Any:
    return grad.new_zeros(grad.shape)


def _split_tie_gradient(grad: Any, is_unselected: Any, is_tie: Any) -> Any:
    """One input's gradient of a maximum: zero where it was not selected, and half at a tie."""
    return (grad / 2).where(is_tie, grad).masked_fill(is_unselected, 0)


add = binary_op("add", np.add, (lambda grad, out, x, y: grad, lambda grad, out, x, y: grad))
sub = binary_op("sub", np.subtract, (lambda grad, out, x, y: grad, lambda grad, out, x, y: -grad))
mul: Op = binary_op(
    "mul", np.multiply, (lambda grad, out, x, y: grad * y, lambda grad, out, x, y: grad * x)
)
div = float_op(
    "div",
    np.divide,
    (lambda grad, out, x, y: grad / y, lambda grad, out, x, y: -grad * (x / y / y)),
)
pow = binary_op(
    "pow",
    _compute_power,
    (  # the comparisons keep 0 ** y from giving 0 * infinity
        lambda grad, out, x, y: grad * (y * _lower_exponent(x, y)),
        lambda grad, out, x, y: grad * out * (x + ((x == 0) & (y >= 0)).to(grad.dtype)).log(),
    ),
)
maximum = binary_op(
    "maximum",
    np.maximum,
    (
        lambda grad, out, x, y: _split_tie_gradient(grad, x < y, x == y),
        lambda grad, out, x, y: _split_tie_gradient(grad, y < x, x == y),
    ),
)
minimum = binary_op(
    "minimum",
    np.minimum,
    (
        lambda grad, out, x, y: _split_tie_gradient(grad, x > y, x == y),
        lambda grad, out, x, y: _split_tie_gradient(grad, y > x, x == y),
    ),
)

neg = elementwise_op("neg", np.negative, lambda grad, out, x: -grad)
abs = elementwise_op("abs", np.abs, lambda grad, out, x: grad * x.sign())
sign = elementwise_op("sign", lambda x: (x > 0).astype(x.dtype) - (x < 0), _make_zero_grad)
floor = elementwise_op("floor", np.floor, _make_zero_grad)
round = elementwise_op("round", np.round, _make_zero_grad)
relu = elementwise_op(
    "relu", lambda x: np.maximum(x, 0), lambda grad, out, x: apply(where, out <= 0, 0.0, grad)
)

exp = float_op("exp", np.exp, lambda grad, out, x: grad * out)
expm1 = float_op("expm1", np.expm1, lambda grad, out, x: grad * (out + 1))
log = float_op("log", np.log, lambda grad, out, x: grad / x)
log1p = float_op("log1p", np.log1p, lambda grad, out, x: grad / (1 + x))
sqrt = float_op("sqrt", np.sqrt, lambda grad, out, x: grad / (2 * out))
sin = float_op("sin", np.sin, lambda grad, out, x: grad * x.cos())
cos = float_op("cos", np.cos, lambda grad, out, x: grad * -x.sin())
tanh = float_op("tanh", np.tanh, lambda grad, out, x: grad * (1 - out * out))
sigmoid = float_op("sigmoid", _compute_sigmoid, lambda grad, out, x: grad * (1 - out) * out)
erf = float_op(
    "erf", _compute_erf, lambda grad, out, x: grad * (2 / math.pi**0.5 * (-(x * x)).exp())
)

eq = binary_op("eq", np.equal)
ne = binary_op("ne", np.not_equal)
lt = binary_op("lt", np.less)
le = binary_op("le", np.less_equal)
where: Op = elementwise_op(
    "where",
    np.where,
    (
        None,
        lambda grad, out, condition, x, y: apply(where, condition, grad, 0),
        lambda grad, out, condition, x, y: apply(where, condition, 0.0, grad),
    ),
)

# A contiguous copy in any dtype. The backward pass converts the gradient to the input's dtype.
copy = elementwise_op(
    "copy", lambda x, dtype: x.astype(dtype, order="C"), lambda grad, out, x, dtype: grad
)
