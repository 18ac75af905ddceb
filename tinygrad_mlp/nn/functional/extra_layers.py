"""Padding, attention, the bilinear map and RMS normalization."""

import math
from collections.abc import Sequence

import numpy as np

from ... import dtypes
from ...autograd import Tensor
from ...methods import cat, composite
from .layers import dropout, linear

_NUMPY_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@composite
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Extend `input` by `pad`: a (before, after) pair for the last dim, then for earlier dims.

    A negative count crops. `mode` is "constant" (`value`, or 0), "reflect", "replicate" or
    "circular".
    """
    if len(pad) % 2 or len(pad) > 2 * input.ndim or mode not in ("constant", *_NUMPY_PAD_MODES):
        raise RuntimeError(
            f"pad takes two counts for each of at most {input.ndim} dims, and mode 'constant' or "
            f"one of {[*_NUMPY_PAD_MODES]}, not pad={pad} and mode={mode!r}."
        )
    for dim, before, after in zip(range(input.ndim - 1, -1, -1), pad[::2], pad[1::2]):
        size, counts = input.size(dim), (max(before, 0), max(after, 0))
        start, stop = counts[0] - before, size + after - counts[1]
        if mode == "constant":
            shapes = ((*input.shape[:dim], count, *input.shape[dim + 1 :]) for count in counts)
            first, last = (input.new_full(shape, value or 0) for shape in shapes)
            input = cat([first, input, last], dim).narrow(dim, start, size + before + after)
            continue
        if max(counts) > {"reflect": size - 1, "circular": size}.get(mode, math.inf):
            raise RuntimeError(f"pad: {max(counts)} is too much {mode} padding for size {size}.")
        if mode == "circular":  # it wraps around what remains after cropping
            indices = np.pad(np.arange(start, stop), counts, "wrap")
        else:
            indices = np.pad(np.arange(size), counts, _NUMPY_PAD_MODES[mode])  # type: ignore[call-overload]
            indices = indices[start : start + size + before + after]
        input = input[(slice(None),) * dim + (indices,)]
    return input.clone()


@composite
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`dropout(softmax(scale * query @ key.mT + attn_mask), dropout_p) @ value`.

    A bool `attn_mask` is True for the keys to attend to, and `is_causal` excludes later keys.
    `scale` defaults to `1 / sqrt(query.size(-1))`. With `enable_gqa`, groups of query heads share
    one head of `key` and `value`.
    """
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (1 / math.sqrt(query.size(-1) or 1) if scale is None else scale)
    if is_causal:
        scores = scores.where(scores.new_ones(scores.shape[-2:]).tril() != 0, -math.inf)
    if attn_mask is None:
        return dropout(scores.softmax(-1), dropout_p) @ value
    is_bool = attn_mask.dtype is dtypes.bool
    scores = scores.where(attn_mask, -math.inf) if is_bool else scores + attn_mask
    has_no_key = (scores == -math.inf).all(-1, True)
    weights = scores.masked_fill(has_no_key, 0).softmax(-1).masked_fill(has_no_key, 0)
    return dropout(weights, dropout_p) @ value


@composite
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Output k of each row is `input1 @ weight[k] @ input2 + bias[k]`."""
    if (input1.size(-1), input2.size(-1)) != weight.shape[1:]:
        raise RuntimeError(
            f"bilinear: the inputs have {input1.size(-1)} and {input2.size(-1)} features, but the "
            f"weight expects {tuple(weight.shape[1:])}."
        )
    products = input1.unsqueeze(-1) * input2.unsqueeze(-2)
    return linear(products.flatten(-2), weight.flatten(1), bias)


@composite
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`input / sqrt(mean(input**2) + eps) * weight`, over the trailing `normalized_shape`."""
    if input.shape[-len(normalized_shape) :] != tuple(normalized_shape):
        raise RuntimeError(
            f"rms_norm: the input's shape {tuple(input.shape)} must end in {normalized_shape}."
        )
    mean_square = (input * input).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    scaled = input * (mean_square + (dtypes.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return scaled if weight is None else scaled * weight
