"""Ops that create or rearrange elements, without arithmetic."""

import itertools
import math
from typing import Any

import numpy as np

from ..core import Op, apply, wrap_array
from . import indexing

type Shape = tuple[int, ...]


def _create_full(shape: Shape, value: float, dtype: np.dtype) -> np.ndarray:
    if value == 0 and math.copysign(1, value) > 0:
        return np.zeros(shape, dtype)
    if shape or dtype.kind != "f":
        return np.full(shape, value, dtype)
    return np.array(value, dtype)  # the seed of every backward pass, for which `full` is slow


def _reshape_array(x: np.ndarray, shape: Shape) -> np.ndarray:
    try:
        return x.reshape(shape, copy=False)
    except ValueError:  # a copy must own its memory, which tells `apply` that it is no view
        result = x.flatten()
        result.resize(result.reshape(shape).shape, refcheck=False)
        return result


def _infer_reshape_shape(x: Shape, shape: Shape) -> Shape:
    known = [size for size in shape if size != -1]
    return tuple(math.prod(x) // math.prod(known) if size == -1 else size for size in shape)


def _expand_array(x: np.ndarray, shape: Shape) -> np.ndarray:
    # The gradient of every sum is expanded, and `broadcast_to` is slow.
    if x.ndim == 0:
        return np.ndarray(shape, x.dtype, x, 0, (0,) * len(shape))
    if x.ndim == 2 == len(shape) and x.shape == (shape[0], 1) and x.flags.c_contiguous and x.size:
        return np.ndarray(shape, x.dtype, x, 0, (x.itemsize, 0))
    return np.broadcast_to(x, shape)


def _compute_cat_grads(grad: Any, out: Any, *parts: Any, dim: int) -> list[Any]:
    offsets = itertools.accumulate((tuple(part.shape)[dim] for part in parts), initial=0)
    keys = ((*[slice(None)] * dim, slice(*bounds), ...) for bounds in itertools.pairwise(offsets))
    return [apply(indexing.slice, grad, key=key) for key in keys]


def _infer_cat_shape(*parts: Shape, dim: int) -> Shape:
    return (*parts[0][:dim], sum(part[dim] for part in parts), *parts[0][dim + 1 :])


def _view_diagonal(x: np.ndarray, offset: int, dims: tuple[int, int]) -> np.ndarray:
    view = x.diagonal(offset, *dims)
    view.flags.writeable = x.flags.writeable  # NumPy makes it read-only
    return view


def _infer_diagonal_shape(x: Shape, offset: int, dims: tuple[int, int]) -> Shape:
    length = max(0, min(x[dims[0]] + min(offset, 0), x[dims[1]] - max(offset, 0)))
    return (*(size for dim, size in enumerate(x) if dim not in dims), length)


def embed_diagonal(values: Any, shape: Shape, offset: int, dims: tuple[int, int]) -> Any:
    """The inverse of `diagonal`: zeros of `shape`, with `values` on that diagonal."""
    order = [*dims, *(dim for dim in range(len(shape)) if dim not in dims)]
    steps = np.arange(values.shape[-1])
    indices = [wrap_array(steps + max(start, 0)) for start in (-offset, offset)]
    values = values.permute(-1, *range(values.ndim - 1))
    result = apply(indexing.scatter_add, values, *indices, shape=tuple(shape[d] for d in order))
    return result if order == sorted(order) else result.permute(np.argsort(order).tolist()).clone()


full = Op("full", _create_full, shape=lambda shape, value, dtype: shape)
reshape = Op(
    "reshape",
    _reshape_array,
    lambda grad, out, x, shape: grad.reshape(x.shape),
    view=True,
    shape=_infer_reshape_shape,
)
permute = Op(
    "permute",
    lambda x, dims: x.transpose(dims),
    lambda grad, out, x, dims: grad.permute([dims.index(dim) for dim in range(len(dims))]),
    view=True,
    shape=lambda x, dims: tuple(x[dim] for dim in dims),
)
expand = Op(
    "expand",
    _expand_array,
    lambda grad, out, x, shape: grad,
    view=True,
    shape=lambda x, shape: shape,
)
cat = Op(
    "cat",
    lambda *parts, dim: np.concatenate(parts, dim),
    _compute_cat_grads,
    promote="common",
    shape=_infer_cat_shape,
)
diagonal = Op(
    "diagonal",
    _view_diagonal,
    lambda grad, out, x, offset, dims: embed_diagonal(grad, x.shape, offset, dims),
    view=True,
    shape=_infer_diagonal_shape,
)
