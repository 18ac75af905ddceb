"""Ops that combine many elements: sums, maxima and matrix products."""

from typing import Any

import numpy as np

from ..core import Op, OpKind, apply
from .movement import expand
from .shape_rules import Shape, infer_reduction_shape


def _expand_reduced(reduced: Any, x: Any, dims: tuple[int, ...]) -> Any:
    """Repeat `reduced` along the `dims` of `x` that were reduced."""
    if len(reduced.shape) not in (0, len(x.shape)):
        reduced = reduced.reshape(infer_reduction_shape(x.shape, dims, keepdim=True))
    return apply(expand, reduced, shape=tuple(x.shape))


def _compute_amax_grad(grad: Any, out: Any, x: Any, dims: tuple[int, ...], keepdim: bool) -> Any:
    is_max = x == _expand_reduced(out, x, dims)
    if not out.shape:  # as in PyTorch's `max()`, a NaN is the maximum
        is_max = is_max | (x != x)
    max_mask = is_max.to(grad.dtype)  # ties get equal parts
    return _expand_reduced(grad / max_mask.sum(dims, keepdim), x, dims) * max_mask


def _infer_argmax_shape(x: Shape, dim: int | None, keepdim: bool) -> Shape:
    return infer_reduction_shape(x, range(len(x)) if dim is None else [dim], keepdim)


sum = Op(
    "sum",
    lambda x, dims, keepdim: np.add.reduce(x, dims, x.dtype, keepdims=keepdim),
    lambda grad, out, x, dims, keepdim: _expand_reduced(grad, x, dims),
    kind=OpKind.REDUCTION,
)
amax = Op(
    "amax",
    lambda x, dims, keepdim: np.maximum.reduce(x, dims, keepdims=keepdim),
    _compute_amax_grad,
    kind=OpKind.REDUCTION,
)
argmax = Op(
    "argmax",
    lambda x, dim, keepdim: x.argmax(dim, keepdims=keepdim),
    kind=OpKind.REDUCTION,
    shape=_infer_argmax_shape,
)

# Both inputs have at least two dims. Any before the last two are batch dims, and broadcast.
matmul = Op(
    "matmul",
    np.matmul,
    (lambda grad, out, x, y: grad @ y.mT, lambda grad, out, x, y: x.mT @ grad),
    kind=OpKind.CONTRACTION,
)
# For a matrix x. It is one node in place of the three most common, which speeds up eager steps.
linear = Op(
    "linear",
    lambda x, weight, bias: x @ weight.T + bias,
    (
        lambda grad, out, x, weight, bias: grad @ weight,
        lambda grad, out, x, weight, bias: grad.mT @ x,
        lambda grad, out, x, weight, bias: grad,
    ),
    kind=OpKind.CONTRACTION,
    shape=lambda x, weight, bias: (x[0], weight[0]),
)
