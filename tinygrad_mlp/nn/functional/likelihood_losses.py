"""Negative log-likelihoods for regression. `full` adds the terms that only `target` affects."""

import math

from ... import ops
from ...autograd import Tensor, apply
from ...methods import composite
from .elementwise_losses import _check_shapes
from .loss_utils import LegacyFlag, reduce_losses, resolve_reduction


@composite
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """The mean of `(log(var) + (input - target)**2 / var) / 2`, with `var` at least `eps`.

    `var` has the shape of `input`, with size 1 in some dims or without the last dim.
    """
    _check_shapes("gaussian_nll_loss", input, target, may_broadcast=True)
    variance = var if isinstance(var, Tensor) else input.new_full(input.shape, var)
    if variance.shape == input.shape[:-1] != input.shape:
        variance = variance.unsqueeze(-1)
    if variance.ndim != input.ndim or any(
        a not in (1, b) for a, b in zip(variance.shape, input.shape)
    ):
        raise ValueError(
            f"gaussian_nll_loss: var has shape {tuple(variance.shape)}, which does not match the "
            f"input's {tuple(input.shape)}."
        )
    message = "gaussian_nll_loss: var is {value}. Make it positive, with exp or softplus."
    variance = apply(ops.check_range, variance, low=0, high=math.inf, ignore=None, message=message)
    variance = variance + (eps - variance.detach()).relu()  # the gradient ignores the clamp
    losses = (variance.log() + (input - target) ** 2 / variance) / 2
    losses = losses + math.log(2 * math.pi) / 2 if full else losses
    return reduce_losses(losses, resolve_reduction(None, None, reduction))


@composite
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: LegacyFlag = None,
    eps: float = 1e-8,
    reduce: LegacyFlag = None,
    reduction: str = "mean",
) -> Tensor:
    """The mean of `rate - target * log(rate + eps)`. With `log_input`, `input` is `log(rate)`."""
    _check_shapes("poisson_nll_loss", input, target, may_broadcast=True)
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:  # Stirling's approximation of log(target!)
        stirling = target * target.log() - target + (2 * math.pi * target).log() / 2
        losses = losses + stirling.masked_fill(target <= 1, 0)
    return reduce_losses(losses, resolve_reduction(size_average, reduce, reduction))
