"""Gradient clipping, and conversion between parameters and one flat vector."""

import functools
import math
from collections.abc import Iterable

from ...autograd import Tensor, no_grad
from ...core import thread_state
from ...creation import tensor
from ...errors import make_missing_name_handler
from ...methods import cat, stack
from . import parametrizations

Tensors = Tensor | Iterable[Tensor]


def _collect_grads(parameters: Tensors) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else dict.fromkeys(parameters)
    return [grad for param in tensors if (grad := param.grad) is not None]


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients of `parameters` in place so that their total norm is at most `max_norm`.

    Returns the total norm, of order `norm_type`, before clipping. With `error_if_nonfinite`, a norm
    that is NaN or infinite raises RuntimeError. `foreach` has no effect.

    >>> import tinygrad_mlp as tg
    >>> x = tg.zeros(2, requires_grad=True)
    >>> x.grad = tg.tensor([3.0, 4.0])
    >>> clip_grad_norm_(x, 1.0), x.grad
    (tensor(5.), tensor([0.6000, 0.8000]))
    """
    tensors = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
    options = max_norm, float(norm_type), error_if_nonfinite
    return thread_state.interpreter.call(clip_parameter_grads, None, (tensors, *options), {})


def clip_parameter_grads(
    parameters: list[Tensor], max_norm: float, order: float, error_if_nonfinite: bool
) -> Tensor:
    """The body of `clip_grad_norm_`, as one call that a plain loop can run natively."""
    if not (grads := _collect_grads(parameters)):
        return tensor(0.0)
    with no_grad():
        if order == 2:
            first, *others = ((grad * grad).sum() for grad in grads)
            total_norm = sum(others, first).sqrt()
        else:
            total_norm = stack([grad.norm(order) for grad in grads]).norm(order)
        if error_if_nonfinite and not math.isfinite(total_norm):
            raise RuntimeError(
                f"The gradients' norm is non-finite ({total_norm}), so it cannot be clipped."
            )
        factor = (max_norm / (total_norm + 1e-6)).minimum(1)
        for grad in grads:
            grad.mul_(factor)
    return total_norm


clip_grad_norm = clip_grad_norm_  # a deprecated name that PyTorch still accepts


@no_grad()
def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp the gradients of `parameters` in place to `[-clip_value, clip_value]`."""
    for grad in _collect_grads(parameters):
        grad.clamp_(-clip_value, clip_value)


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """Flatten `parameters` and concatenate them."""
    return cat([param.flatten() for param in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Replace the data of `parameters` with consecutive slices of `vec`."""
    parameters, start = list(parameters), 0
    if len(vec) < (element_count := sum(param.numel() for param in parameters)):
        raise RuntimeError(
            f"The vector has {len(vec)} elements, but the parameters have {element_count}."
        )
    for param in parameters:
        param.data = vec.detach()[start : start + param.numel()].reshape(param.shape)
        start += param.numel()


# PyTorch's older forms, which differ in the names of their parameters.
weight_norm = functools.partial(parametrizations.weight_norm, _is_legacy=True)
spectral_norm = functools.partial(parametrizations.spectral_norm, _is_legacy=True)

__getattr__ = make_missing_name_handler(__name__)
