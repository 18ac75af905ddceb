"""Less common ops, which would be inexact or slow if they were composed of the others.

They have no native kernel: the engine calls their NumPy forward.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from ..core import Op, apply
from .elementwise import binary_op, elementwise_op, float_op, mul
from .indexing import scatter_add, with_slice
from .shape_rules import get_first_shape


def _divide_checked(ufunc: np.ufunc, x: Any, y: Any) -> Any:
    kind = np.result_type(x, y).kind
    if kind == "b":
        raise TypeError(f"{ufunc.__name__} does not take two bools. Convert one with .long().")
    if kind != "f" and not np.all(y):
        raise ZeroDivisionError("An integer tensor was divided by zero.")
    return ufunc(x, y)


def _sort_indices(x: np.ndarray, dim: int, descending: bool) -> np.ndarray:
    """A stable sort, in which NaN counts as the largest value."""
    if not descending:
        return np.argsort(x, dim, stable=True)
    return x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim, stable=True), dim)


def _accumulate_along(ufunc: np.ufunc, x: np.ndarray, dim: int) -> np.ndarray:
    accumulator_dtype = np.float64 if x.dtype.kind == "f" else x.dtype  # limits rounding error
    return ufunc.accumulate(x, dim, accumulator_dtype).astype(x.dtype, copy=False)


def _shift_right(rows: Any, fill: float) -> Any:
    """Each row moved right by one element, with `fill` entering on the left."""
    key = (..., slice(1, None))
    return apply(with_slice, rows.new_full(rows.shape, fill), rows[..., :-1], key=key)


def multiply_other_elements(x: np.ndarray, product: np.ndarray) -> np.ndarray:
    """For each element, the product of the others in its row."""
    is_zero = x == 0
    if not is_zero.any():
        return product[..., None] / x
    nonzero = np.where(is_zero, 1, x)
    zero_count = is_zero.sum(-1, keepdims=True)
    return np.where(zero_count == is_zero, nonzero.prod(-1, keepdims=True) / nonzero, 0)


def _multiply_absorbing(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`x * y`, but 0 times infinity is 0."""
    product = x * y
    is_nan = np.isnan(product)
    return np.where(is_nan & ((x == 0) | (y == 0)), 0, product) if is_nan.any() else product


def _divide_by_squared_norm(numerator: Any, x: Any, y: Any) -> Any:
    """`numerator / (x * x + y * y)`, but 0 at the origin."""
    squared_norm = x * x + y * y
    return numerator / squared_norm.masked_fill(squared_norm == 0, math.inf)


# These two rules are correct at zeros too, to any order.
def _compute_prod_grad(grad: Any, out: Any, x: Any) -> Any:
    if not x.requires_grad:  # no further derivative is needed, so a faster form suffices
        return grad.unsqueeze(-1) * apply(product_of_others, x, out)
    before, after = (_shift_right(rows, 1).cumprod(-1) for rows in (x, x.flip(-1)))
    return grad.unsqueeze(-1) * before * after.flip(-1)


def _solve_recurrence(factors: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`out[i] = values[i] + factors[i] * out[i - 1]` along dim 0, by merging adjacent pairs."""
    out = values.copy()
    if len(out) > 1:
        odd_factors = factors[1::2]
        out[1::2] = _solve_recurrence(
            _multiply_absorbing(odd_factors, factors[:-1:2]),
            out[1::2] + _multiply_absorbing(odd_factors, out[:-1:2]),
        )
        out[2::2] += _multiply_absorbing(factors[2::2], out[1:-1:2])
    return out


def _accumulate_backward(grad: Any, factors: Any) -> Any:
    """`total[i] = grad[i] + factors[i + 1] * total[i + 1]` along the last dim."""
    return apply(recurrence, _shift_right(factors.flip(-1), 0), grad.flip(-1)).flip(-1)


def _compute_recurrence_grads(grad: Any, out: Any, factors: Any, values: Any) -> list[Any]:
    total = _accumulate_backward(grad, factors)
    return [apply(absorbing_mul, total, _shift_right(out, 0)), total]


def _compute_cumprod_grad(grad: Any, out: Any, x: Any, dim: int) -> Any:
    grad, out, x = (tensor.transpose(dim, -1) for tensor in (grad, out, x))
    prefix = _shift_right(out, 1)
    return apply(absorbing_mul, prefix, _accumulate_backward(grad, x)).transpose(dim, -1)


def _reduce_segments(values: np.ndarray, ids: np.ndarray, size: int, reduce: str) -> np.ndarray:
    out = values[:size].copy()
    ufunc = {"prod": np.multiply, "amax": np.maximum, "amin": np.minimum}[reduce]
    ufunc.at(out, ids[size:], values[size:])
    return out


def _compute_segments_grad(grad: Any, out: Any, values: Any, ids: Any, **options: Any) -> Any:
    is_product = options["reduce"] == "prod"
    mask = (values == (0 if is_product else out[ids])).to(grad.dtype)
    counts = apply(scatter_add, mask, ids, shape=tuple(out.shape))[ids]
    if not is_product:
        return grad[ids] * mask / counts  # ties get equal parts
    nonzero = values + mask
    others = apply(reduce_segments, nonzero, ids, **options)[ids] / nonzero
    return (grad[ids] * others).masked_fill(counts != mask, 0)


log2 = float_op("log2", np.log2, lambda grad, out, x: grad / (x * math.log(2)))
log10 = float_op("log10", np.log10, lambda grad, out, x: grad / (x * math.log(10)))
asin = float_op("asin", np.arcsin, lambda grad, out, x: grad / (1 - x * x).sqrt())
acos = float_op("acos", np.arccos, lambda grad, out, x: -grad / (1 - x * x).sqrt())
atan = float_op("atan", np.arctan, lambda grad, out, x: grad / (1 + x * x))
atanh = float_op("atanh", np.arctanh, lambda grad, out, x: grad / (1 - x * x))
asinh = float_op("asinh", np.arcsinh, lambda grad, out, x: grad / (x * x + 1).sqrt())
acosh = float_op("acosh", np.arccosh, lambda grad, out, x: grad / (x * x - 1).sqrt())
atan2 = float_op(
    "atan2",
    np.arctan2,
    (
        lambda grad, out, y, x: _divide_by_squared_norm(grad * x, x, y),
        lambda grad, out, y, x: _divide_by_squared_norm(-grad * y, x, y),
    ),
)

floor_divide = binary_op(
    "floor_divide",
    partial(_divide_checked, np.floor_divide),
    lambda grad, out, x, y: [grad.new_zeros(grad.shape)] * 2,
)
remainder = binary_op(
    "remainder",
    partial(_divide_checked, np.remainder),
    (lambda grad, out, x, y: grad, lambda grad, out, x, y: -grad * (x // y)),
)
fmod = binary_op(
    "fmod",
    partial(_divide_checked, np.fmod),
    (lambda grad, out, x, y: grad, lambda grad, out, x, y: grad * ((out - x) / y).round()),
)
# `name` is "and", "or", "xor", "left_shift" or "right_shift".
bitwise = elementwise_op("bitwise", lambda x, y, name: getattr(np, f"bitwise_{name}")(x, y))

argsort = Op("argsort", _sort_indices, shape=get_first_shape)
# Indices, with those of the `rank` smallest values first and the next smallest after them.
argpartition = Op(
    "argpartition", lambda x, dim, rank: np.argpartition(x, rank, dim), shape=get_first_shape
)
cumprod = Op(
    "cumprod", partial(_accumulate_along, np.multiply), _compute_cumprod_grad, shape=get_first_shape
)
cumsum = Op(
    "cumsum",
    partial(_accumulate_along, np.add),
    lambda grad, out, x, dim: grad.flip(dim).cumsum(dim).flip(dim),
    shape=get_first_shape,
)
absorbing_mul = binary_op("absorbing_mul", _multiply_absorbing, mul.grad)
recurrence: Op = Op(  # along the last dim
    "recurrence",
    lambda factors, values: _solve_recurrence(factors.T.copy(), values.T).T.copy(),
    _compute_recurrence_grads,
    shape=get_first_shape,
)
product_of_others = Op("product_of_others", multiply_other_elements, shape=get_first_shape)
prod = Op(  # along the last dim
    "prod", lambda x: np.multiply.reduce(x, -1, x.dtype), _compute_prod_grad, shape=lambda x: x[:-1]
)
# Element i of the result combines the `values` whose id is i. `ids` begins with 0 to `size - 1`.
reduce_segments: Op = Op(
    "reduce_segments",
    _reduce_segments,
    (_compute_segments_grad,),
    shape=lambda values, ids, size, reduce: (size,),
)
