"""Linear, dropout, embedding and one-hot functions."""

import math
from typing import Any

import numpy as np

from ... import ops
from ...autograd import Tensor, apply
from ...core import wrap_array
from ...methods import composite
from ...methods.grad_mode import deferrable
from ...methods.in_place import sample_like
from ...random import draws
from .activations import apply_formula


@composite
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, where `weight` has shape (out_features, in_features)."""
    if not isinstance(input, Tensor):
        raise TypeError(
            f"linear: the input is a {type(input).__name__}, not a Tensor. "
            "Convert it with tensor(x, dtype=float32)."
        )
    shape, weight_shape = input.shape, weight.shape
    if not shape or shape[-1] != weight_shape[-1]:
        raise RuntimeError(
            f"linear: the input has shape {tuple(shape)}, but its last dim must be "
            f"{weight_shape[-1]} to match a weight of shape {tuple(weight_shape)}. Set in_features "
            "to the previous layer's output size, or reshape the input to (rows, features)."
        )
    if input.dtype is not weight.dtype:
        raise RuntimeError(
            f"linear: the input's dtype is {input.dtype.name} and the weight's is "
            f"{weight.dtype.name}. Convert the input with "
            f".{'float' if weight.dtype.itemsize == 4 else 'double'}()."
        )
    if bias is None:
        return input @ weight.T
    if len(weight_shape) != 2 or bias.shape != (weight_shape[0],) or bias.dtype is not weight.dtype:
        return input @ weight.T + bias
    if len(shape) == 2:
        return apply(ops.linear, input, weight, bias)
    rows = input.reshape(math.prod(shape[:-1]), shape[-1])
    return apply(ops.linear, rows, weight, bias).reshape(*shape[:-1], weight_shape[0])


@composite
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element of `input` with probability `p`, and divide the others by `1 - p`.

    Returns `input` unchanged unless `training` is set. `inplace` overwrites `input`.
    """
    check_dropout_probability(p)
    if not training or p == 0:
        return input
    if not input.is_floating_point():
        raise RuntimeError(f"dropout needs floats, not {input.dtype.name}. Call .float() first.")

    if p == 1:
        return apply_formula(lambda x: x * 0.0, input, inplace)

    def apply_mask(x: Tensor) -> Tensor:
        options: Any = {"probability": 1 - p, "dtype": input.dtype.numpy}
        mask = sample_like(input, draws.bernoulli, None, **options)
        return _scale_by_mask(x, mask if x is input else mask.reshape(x.shape), 1 / (1 - p))

    return apply_formula(apply_mask, input, inplace)


@deferrable
def _scale_by_mask(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return x * (mask * scale)


def check_dropout_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout probability must be between 0 and 1, not {p}.")


@composite
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """Look up the row of `weight` for each index in `input`. Row `padding_idx` has no gradient."""
    index = _validate_indices("embedding", input, len(weight), "num_embeddings")
    rows = weight[index if index.ndim == 1 else index.flatten()]
    rows = rows if index.ndim == 1 else rows.reshape(*index.shape, *weight.shape[1:])
    if padding_idx is None:
        return rows
    return rows.detach().where((index == padding_idx % len(weight)).unsqueeze(-1), rows)


@composite
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """One-hot encode the indices in `tensor` along a new last dim of size `num_classes`.

    `num_classes=-1` means the largest index plus 1.

    >>> import tinygrad_mlp as tg
    >>> one_hot(tg.tensor([2, 0])).tolist()
    [[0, 0, 1], [1, 0, 0]]
    """
    count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    indices = _validate_indices("one_hot", tensor, count, "num_classes")
    return (indices.reshape(*indices.shape, 1) == wrap_array(np.arange(count))).long()


def _validate_indices(function_name: str, input: Tensor, count: int, count_name: str) -> Tensor:
    """Return `input` as int64, after checking that its elements are integers in `[0, count)`."""
    if not isinstance(input, Tensor) or input.dtype.numpy.kind != "i":
        actual = input.dtype.name if isinstance(input, Tensor) else f"a {type(input).__name__}"
        raise RuntimeError(
            f"{function_name} takes a tensor of integers, not {actual}. Use tensor(x).long()."
        )
    message = (
        f"{function_name}: index {{value}} is out of range: with {count_name}={count} it runs "
        f"from 0 to {count - 1}. Use indices that start at 0, or increase {count_name}."
    )
    return apply(ops.check_range, input.long(), low=0, high=count - 1, ignore=None, message=message)
