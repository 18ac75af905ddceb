"""Losses that compare each element of the prediction with the same element of the target.

`reduction` is "mean", "sum" or "none". `size_average` and `reduce` are its deprecated equivalents.
"""

import math
import warnings

import numpy as np

from ... import ops
from ...autograd import Tensor, apply
from ...errors import report_usage_error
from ...methods import composite
from .loss_utils import (
    LegacyFlag,
    find_producer_node,
    reduce_losses,
    require_tensors,
    resolve_reduction,
)

_INPUT_RANGE_MESSAGE = (
    "binary_cross_entropy: a prediction is {value}, but each must be between 0 and 1. "
    "End the model with Sigmoid, or use BCEWithLogitsLoss."
)
_TARGET_RANGE_MESSAGE = (
    "binary_cross_entropy: a target is {value}, but each must be between 0 and 1. "
    "Encode the two classes as 0 and 1."
)


@composite
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: LegacyFlag = None,
    reduce: LegacyFlag = None,
    reduction: str = "mean",
) -> Tensor:
    """The mean of `(input - target) ** 2`.

    >>> import tinygrad_mlp as tg
    >>> mse_loss(tg.tensor([1.0, 3.0]), tg.tensor([1.0, 1.0]))
    tensor(2.)
    """
    _check_shapes("mse_loss", input, target, may_broadcast=True)
    error = input - target
    return reduce_losses(error * error, resolve_reduction(size_average, reduce, reduction))


@composite
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: LegacyFlag = None,
    reduce: LegacyFlag = None,
    reduction: str = "mean",
) -> Tensor:
    """The mean of `|input - target|`."""
    _check_shapes("l1_loss", input, target, may_broadcast=True)
    return reduce_losses((input - target).abs(), resolve_reduction(size_average, reduce, reduction))


@composite
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: LegacyFlag = None,
    reduce: LegacyFlag = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The mean of `e**2 / (2 * beta)` if `|e| < beta`, else `|e| - beta / 2`.

    `e` is `input - target`.
    """
    _check_shapes("smooth_l1_loss", input, target, may_broadcast=True)
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss: beta must be zero or more, not {beta}.")
    losses = _compute_huber(input - target, beta) if beta else (input - target).abs()
    losses = losses if beta in (0, 1) else losses / beta
    return reduce_losses(losses, resolve_reduction(size_average, reduce, reduction))


@composite
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """The mean of `e**2 / 2` if `|e| < delta`, else `delta * (|e| - delta / 2)`.

    `e` is `input - target`.
    """
    _check_shapes("huber_loss", input, target, may_broadcast=True)
    if delta <= 0:
        raise RuntimeError(f"huber_loss: delta must be above zero, not {delta}.")
    return reduce_losses(
        _compute_huber(input - target, delta), resolve_reduction(None, None, reduction)
    )


def _compute_huber(error: Tensor, delta: float) -> Tensor:
    clamped = error.clamp(-delta, delta)
    return clamped * (error + clamped * -0.5)  # a sum has a cheaper gradient than a difference


@composite
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: LegacyFlag = None,
    reduce: LegacyFlag = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The mean of `target * (log(target) - input)`, where `input` holds log-probabilities.

    With `log_target`, `target` holds log-probabilities too. `reduction="batchmean"` divides the sum
    by the batch size, which gives the Kullback-Leibler divergence.
    """
    _check_shapes("kl_div", input, target, may_broadcast=True)
    if log_target:
        losses = target.exp() * (target - input)
    else:
        losses = target * (target.masked_fill(target == 0, 1).log() - input)
    if reduction == "batchmean" and size_average is None and reduce is None:
        return losses.sum() / (len(input) if input.ndim else 1)
    return reduce_losses(losses, resolve_reduction(size_average, reduce, reduction))


@composite
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: LegacyFlag = None,
    reduce: LegacyFlag = None,
    reduction: str = "mean",
) -> Tensor:
    """The mean of `-weight * (target * log(input) + (1 - target) * log(1 - input))`.

    `input` holds probabilities. Each logarithm is clamped to at least -100.

    >>> import tinygrad_mlp as tg
    >>> binary_cross_entropy(tg.tensor([0.5]), tg.tensor([1.0]))
    tensor(0.6931)
    """
    _check_shapes("binary_cross_entropy", input, target)
    x = apply(ops.check_range, input, low=0, high=1, ignore=None, message=_INPUT_RANGE_MESSAGE)
    y = apply(
        ops.check_range,
        target.to(x.dtype),
        low=0,
        high=1,
        ignore=None,
        message=_TARGET_RANGE_MESSAGE,
    )
    # The gradient is (p - y) / (p * (1 - p)), and PyTorch clamps that denominator to 1e-12 or more.
    # Where it is clamped, the logarithms are detached and a zero-valued term supplies the gradient.
    detached = x.detach()
    is_saturated = detached * (1 - detached) < 1e-12
    p = detached.where(is_saturated, x)
    log_p, log_q = (log.masked_fill(log < -100, -100) for log in (p.log(), (-p).log1p()))
    losses = (y - 1) * log_q - y * log_p
    losses = losses + (x - detached) * ((detached - y) * 1e12).where(is_saturated, 0)
    return reduce_losses(
        _apply_weight(losses, weight), resolve_reduction(size_average, reduce, reduction)
    )


@composite
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: LegacyFlag = None,
    reduce: LegacyFlag = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy(sigmoid(input), target, weight)`, stable for logits of any magnitude.

    `pos_weight` multiplies the loss term of the positive class.
    """
    _check_shapes("binary_cross_entropy_with_logits", input, target)
    if (node := find_producer_node(input)) and node.op is ops.sigmoid:
        report_usage_error(
            "binary_cross_entropy_with_logits was given the output of a sigmoid, and would apply a "
            "second one. Remove the model's last Sigmoid, or use BCELoss."
        )
    # log(1 + exp(x)) = max(x, 0) + log(1 + exp(-|x|)). Both terms branch on the same mask, so their
    # discontinuous derivatives cancel and the derivatives of every order are correct at 0.
    y, is_negative = target.to(input.dtype), input < 0
    positive_part = input.masked_fill(is_negative, 0)
    log_term = input.where(is_negative, -input).exp().log1p()
    losses = positive_part - input * y + log_term
    if pos_weight is not None:
        losses = losses + _apply_weight(y * (positive_part - input + log_term), pos_weight - 1)
    return reduce_losses(
        _apply_weight(losses, weight), resolve_reduction(size_average, reduce, reduction)
    )


def _apply_weight(losses: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return losses
    product = losses * weight.to(losses.dtype)
    if product.shape != losses.shape:
        raise RuntimeError(
            f"A weight of shape {tuple(weight.shape)} would expand a loss of shape "
            f"{tuple(losses.shape)} to {tuple(product.shape)}. Give it the target's shape."
        )
    return product


def _check_shapes(
    loss_name: str, input: Tensor, target: Tensor, may_broadcast: bool = False
) -> None:
    require_tensors(loss_name, input, target)
    if input.shape == target.shape:
        return
    input_shape, target_shape = tuple(input.shape), tuple(target.shape)
    description = (
        f"{loss_name}: the prediction has shape {input_shape} and the target {target_shape}"
    )
    suggestion = "Give the model one output for each column of the target."
    if input_shape == (*target_shape, 1):
        suggestion = f"Use target.unsqueeze({target.ndim}) or prediction.squeeze({target.ndim})."
    elif target_shape == (*input_shape, 1):
        suggestion = f"Use prediction.unsqueeze({input.ndim}) or target.squeeze({input.ndim})."
    if not may_broadcast:
        raise ValueError(f"{description}, and they must be equal. {suggestion}")
    if any(a != b and 1 not in (a, b) for a, b in zip(input_shape[::-1], target_shape[::-1])):
        raise RuntimeError(f"{description}, which do not broadcast. {suggestion}")
    broadcast_shape = np.broadcast_shapes(input_shape, target_shape)
    expanded_count = sum(
        math.prod(shape) < math.prod(broadcast_shape) for shape in (input_shape, target_shape)
    )
    if expanded_count == 2:
        report_usage_error(
            f"{description}, which would broadcast to {broadcast_shape} and compare every row "
            f"with every other. {suggestion}"
        )
    elif expanded_count:
        warnings.warn(
            f"{description}, so one is repeated to fit the other. {suggestion}", stacklevel=4
        )
