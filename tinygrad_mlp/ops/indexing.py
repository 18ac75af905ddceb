"""Ops that read or replace elements by index."""

import builtins
from typing import Any

import numpy as np

from ..core import Op, apply
from .shape_rules import Shape, broadcast_shapes, get_first_shape

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


def _infer_slice_shape(x: Shape, key: tuple[Any, ...]) -> Shape:
    sizes, shape = list(x), []
    skipped_count = len(x) - sum(part is not None and part is not ... for part in key)
    for part in key:
        if part is None:
            shape.append(1)
        elif part is ...:
            shape, sizes = shape + sizes[:skipped_count], sizes[skipped_count:]
        elif isinstance(part, builtins.slice):
            size = sizes.pop(0)
            length = len(range(*part.indices(size)))
            # An open end keeps the length in terms of `size`, which may be symbolic.
            is_relative = part.step in (None, 1) and (part.start or 0) >= 0 > (part.stop or -1)
            shape.append(size - (int(size) - length) if is_relative and length else length)
        else:
            sizes.pop(0)
    return (*shape, *sizes)


def _replace_elements(x: np.ndarray, values: np.ndarray, key: Any) -> np.ndarray:
    out = x.copy()
    out[key] = values
    return out


def _scatter_add_values(values: np.ndarray, *indices: np.ndarray, shape: Shape) -> np.ndarray:
    out = np.zeros(shape, values.dtype)
    np.add.at(out, indices, values)
    return out


def _compute_take_grad(grad: Any, out: Any, x: Any, *indices: Any) -> Any:
    return apply(scatter_add, grad, *indices, shape=tuple(x.shape))


def _infer_take_shape(x: Shape, *indices: Shape) -> Shape:
    return (*broadcast_shapes(*indices), *x[len(indices) :])


def is_in_range(x: np.ndarray, low: float, high: float) -> bool:
    """False for NaN or an empty array. `argmin` has less overhead than `min`."""
    if low == 0 and x.dtype is _INT64 and x.size:  # as unsigned, a negative value is the largest
        return bool(0 <= x.item(x.view(_UINT64).argmax()) <= high)
    return bool(x.size and low <= x.item(x.argmin()) and x.item(x.argmax()) <= high)


def _check_value_range(
    x: np.ndarray, low: float, high: float, ignore: float | None, message: str
) -> np.ndarray:
    if not is_in_range(x, low, high):
        invalid_values = x[((x < low) | (x > high)) & (x != ignore)]
        if invalid_values.size:
            error = RuntimeError if x.dtype.kind == "f" else IndexError
            raise error(message.format(value=invalid_values[0].item()))
    return x.copy()


# `key` holds integers, slices, None and one Ellipsis, which keeps the result an array.
slice = Op(
    "slice",
    lambda x, key: x[key],
    lambda grad, out, x, key: apply(with_slice, grad.new_zeros(x.shape), grad, key=key),
    view=True,
    shape=_infer_slice_shape,
)
with_slice: Op = Op(
    "with_slice",
    _replace_elements,
    (
        lambda grad, out, x, values, key: apply(with_slice, grad, grad.new_zeros(()), key=key),
        lambda grad, out, x, values, key: grad[key],
    ),
    shape=get_first_shape,
)
# The view `x[index]` for a 0-d tensor `index`, whose value is not known while tracing.
select = Op(
    "select",
    lambda x, index: x[int(index), ...],
    (_compute_take_grad,),
    view=True,
    shape=_infer_take_shape,
)

# `indices` are integer arrays for the leading dims.
take = Op("take", lambda x, *indices: x[indices], (_compute_take_grad,), shape=_infer_take_shape)
scatter_add: Op = Op(
    "scatter_add",
    _scatter_add_values,
    (lambda grad, out, values, *indices, shape: apply(take, grad, *indices),),
    shape=lambda *inputs, shape: shape,
)
put: Op = Op(
    "put",
    lambda x, values, *indices: _replace_elements(x, values, indices),
    (
        lambda grad, out, x, values, *indices: apply(put, grad, grad.new_zeros(()), *indices),
        lambda grad, out, x, values, *indices: apply(take, grad, *indices),
    ),
    shape=get_first_shape,
)

# A copy of x, if each element lies in [low, high] or equals `ignore`. NaN passes, so that
# divergence is reported as divergence. `message` is a template with a {value} field.
check_range = Op(
    "check_range", _check_value_range, lambda grad, out, x, **options: grad, shape=get_first_shape
)
