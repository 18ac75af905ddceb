"""Functions that normalize a tensor by its own statistics."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...autograd import Tensor, no_grad
from ...core import thread_state
from ...methods import composite


@composite
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Tensor | float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`(input - mean) / sqrt(var + eps) * weight + bias`, for each feature along dim 1.

    If `training`, `mean` and `var` are the batch statistics, and `running_mean` and `running_var`
    are updated in place as `(1 - momentum) * running + momentum * batch`. Otherwise the running
    statistics are used.
    """
    shape = tuple(input.shape)
    for per_feature in (running_mean, running_var, weight, bias):
        if len(shape) < 2 or (per_feature is not None and per_feature.shape != shape[1:2]):
            raise RuntimeError(
                f"batch_norm: the input has shape {shape}, and must be (rows, "
                f"{'features' if per_feature is None else per_feature.numel()}, ...). "
                "Set num_features to the previous layer's output size."
            )
        _check_dtype("batch_norm", input, per_feature)

    if not training:
        if running_mean is None or running_var is None:
            raise RuntimeError(
                "batch_norm needs running_mean and running_var, unless training=True."
            )
        return _scale_features(
            input - _align_features(running_mean, input), running_var, weight, bias, eps
        )
    if (sample_count := input.numel() // max(shape[1], 1)) == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, but the batch has shape "
            f"{shape}. To predict, call model.eval() first. If this is a last batch of one "
            "row, choose another batch size or pass drop_last=True."
        )
    running = (
        []
        if running_mean is None or running_var is None or not sample_count
        else [running_mean, running_var]
    )
    arguments = input, weight, bias, eps, momentum, *running
    # Only the writes are left outside this call, so that a plain loop defers it as one.
    output, *new_values = thread_state.interpreter.call(_normalize_batch, None, arguments, {})
    with no_grad():
        for statistic, values in zip(running, new_values):
            statistic.copy_(values)
    return output


def _normalize_batch(
    input: Tensor, weight: Any, bias: Any, eps: float, momentum: Any, *running: Tensor
) -> tuple[Tensor, ...]:
    """Return the output of `batch_norm` in training, and the new values of `running`."""
    dims = (0, *range(2, input.ndim))
    mean = input.mean(dims)
    centered = input - _align_features(mean, input)
    var = (centered * centered).mean(dims)
    output = _scale_features(centered, var, weight, bias, eps)
    if not running:
        return (output,)
    with no_grad():
        sample_count, decay = input.numel() // max(input.shape[1], 1), 1 - momentum
        bessel_correction = sample_count / (sample_count - 1)
        new_var = running[1] * decay + var * (momentum * bessel_correction)
        return output, running[0] * decay + mean * momentum, new_var


def _scale_features(centered: Tensor, var: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    scale = (1 if weight is None else weight) / (var + eps).sqrt()
    output = centered * _align_features(scale, centered)
    return output if bias is None else output + _align_features(bias, centered)


def _align_features(values: Tensor, input: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (input.ndim - 2)) if input.ndim > 2 else values


@composite
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(input - mean) / sqrt(var + eps) * weight + bias`, over the trailing `normalized_shape`."""
    shape = tuple(normalized_shape)
    if input.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"layer_norm: the input has shape {tuple(input.shape)}, which must end in {shape}. "
            "Set normalized_shape to the previous layer's output size."
        )
    _check_dtype("layer_norm", input, weight)
    dims = tuple(range(-len(shape), 0))
    centered = input - input.mean(dims, keepdim=True)
    scaled = centered * ((centered * centered).mean(dims, keepdim=True) + eps).rsqrt()
    scaled = scaled if weight is None else scaled * weight
    return scaled if bias is None else scaled + bias


@composite
def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12
) -> Tensor:
    """`input / max(norm, eps)`, where `norm` is the `p`-norm of `input` along `dim`."""
    return input / input.norm(p, dim, keepdim=True).clamp(min=eps)


@composite
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between `x1` and `x2` along `dim`. Each norm is at least `eps`."""
    shape = np.broadcast_shapes(x1.shape, x2.shape)

    def scale_to_unit_norm(x: Tensor) -> Tensor:
        # Unlike in `normalize`, PyTorch differentiates the norm as if it had not been clamped.
        norm = x.norm(2, dim, keepdim=True)
        return x / (norm + (eps - norm.detach()).relu())

    return (scale_to_unit_norm(x1.expand(shape)) * scale_to_unit_norm(x2.expand(shape))).sum(dim)


def _check_dtype(function_name: str, input: Tensor, layer_tensor: Tensor | None) -> None:
    if layer_tensor is not None and layer_tensor.dtype is not input.dtype:
        raise RuntimeError(
            f"{function_name}: the input's dtype is {input.dtype.name} and the layer's is "
            f"{layer_tensor.dtype.name}. Convert the input with .to({layer_tensor.dtype.name})."
        )
