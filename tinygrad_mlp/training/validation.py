"""Decides whether the loss of a validation set can be computed in batches, and how they combine.

The decision fails closed: it knows the library's layers and losses, and rejects all other code.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes, nn
from ..autograd import Tensor
from ..errors import TraceError
from ..nn import functional as F
from .data import ArrayData
lazy from ..execution.capture import make_dependencies

VALIDATION_BATCH_SIZE = 4096  # rows; enough to occupy every thread, and to hide the cost of a call

_ELEMENTWISE_LAYERS = (
    *(nn.ELU, nn.GELU, nn.SELU, nn.LeakyReLU, nn.LogSigmoid, nn.Mish, nn.PReLU, nn.ReLU),
    *(nn.Sigmoid, nn.SiLU, nn.Softplus, nn.Softsign, nn.Tanh, nn.Dropout, nn.Identity),
)
_LOSS_CLASS_BY_FUNCTION: dict[Any, type[nn.Module]] = {
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.kl_div: nn.KLDivLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
}


class ValidationPlan(NamedTuple):
    """The validation loss is the sum of the batches' losses, divided by `divisor`."""

    batch_size: int
    divisor: float = 1.0
    is_averaged: bool = False  # each batch's loss is first multiplied by its row count
    sums_label_losses: bool = False  # `sum_label_losses` replaces the loss function


def plan_validation(
    model: Any, loss_fn: Any, data: ArrayData, train_batch_size: int
) -> ValidationPlan:
    """Return bounded batches if they give the loss of all of `data`, and otherwise one batch."""
    batch_size = max(VALIDATION_BATCH_SIZE, train_batch_size)
    single_batch = ValidationPlan(data.row_count)
    if data.row_count <= batch_size:
        return single_batch
    loss = find_row_wise_loss(model, loss_fn, data, is_training=False)
    if loss is None or _has_user_code(model, loss_fn):
        return single_batch
    target, reduction = data.targets[0], getattr(loss, "reduction", "batchmean")
    has_labels = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and target.dtype is dtypes.int64
    if reduction == "sum":
        return ValidationPlan(batch_size)
    if has_labels and reduction == "mean":  # the mean is over the labels' weights, not rows
        divisor = _sum_label_weights(loss, target.array) or math.nan
        return ValidationPlan(batch_size, divisor, sums_label_losses=True)
    return ValidationPlan(batch_size, data.row_count, is_averaged=True)


def find_row_wise_loss(model: Any, loss_fn: Any, data: ArrayData, *, is_training: bool) -> Any:
    """Return `loss_fn` if each row's loss depends only on that row, user code aside; or else None.

    A built-in function is returned as its module. The library's other losses qualify with a method
    `compute_unreduced`, whose sum divided by the row count is the loss.
    """
    loss = _get_loss_module(loss_fn)
    if len(data.inputs) != 1 or not (
        ndim := _infer_row_wise_ndim(model, data.inputs[0].array.ndim, is_training)
    ):
        return None
    if hasattr(loss, "compute_unreduced"):
        return loss
    if len(data.targets) != 1 or type(loss) not in _LOSS_CLASS_BY_FUNCTION.values():
        return None
    is_class_loss, target = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss), data.targets[0]
    may_mix_rows = (
        target.array.ndim != ndim - (is_class_loss and target.dtype is dtypes.int64)  # broadcasts
        or (is_class_loss and ndim == 1)
        or any(weight.ndim >= ndim for weight in loss.buffers())  # it may have a row dimension
    )
    return None if may_mix_rows else loss


def sum_label_losses(loss_fn: Any, prediction: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy or negative log-likelihood `loss_fn`, with reduction="sum"."""
    loss = _get_loss_module(loss_fn)
    options = {"weight": loss.weight, "ignore_index": loss.ignore_index, "reduction": "sum"}
    if isinstance(loss, nn.NLLLoss):
        return F.nll_loss(prediction, labels, **options)
    return F.cross_entropy(prediction, labels, label_smoothing=loss.label_smoothing, **options)


def _get_loss_module(loss_fn: Any) -> Any:
    """Return the module that is equivalent to a built-in loss function, or else `loss_fn`."""
    classes = (cls for function, cls in _LOSS_CLASS_BY_FUNCTION.items() if function is loss_fn)
    return next(classes, lambda: loss_fn)()


def _sum_label_weights(loss: Any, labels: np.ndarray) -> float:
    total = 0.0
    for start in range(0, len(labels), VALIDATION_BATCH_SIZE):
        block = labels[start : start + VALIDATION_BATCH_SIZE].astype(np.int64)
        block = block[block != loss.ignore_index]
        if loss.weight is None:
            total += len(block)
        else:  # the loss itself reports a label that is out of range
            total += loss.weight.array.take(block, mode="clip").sum(dtype=np.float64)
    return total


def _has_user_code(model: Any, loss_fn: Any) -> bool:
    """Return whether a hook or a patched method could change what the built-in modules compute."""
    try:
        return make_dependencies({"model": model, "loss_fn": loss_fn}).has_user_code
    except TraceError:
        return True


def _infer_row_wise_ndim(layer: Any, ndim: int, is_training: bool) -> int:
    """Return the output's ndim for an input's `ndim`, or 0 if the rows of `layer` may interact."""
    cls = type(layer)
    if is_training and (cls in (nn.BatchNorm1d, nn.Embedding) or (cls is nn.Dropout and layer.p)):
        return 0  # its statistics or its random draws depend on the row count
    if not ndim or cls in _ELEMENTWISE_LAYERS:
        return ndim
    if cls is nn.Sequential:
        for child in layer:
            ndim = _infer_row_wise_ndim(child, ndim, is_training)
        return ndim
    if cls is nn.Embedding:
        return ndim + 1
    if cls is nn.Flatten and layer.start_dim % ndim:
        return ndim - (layer.end_dim % ndim - layer.start_dim % ndim)
    if cls is nn.Unflatten and layer.dim % ndim:
        return ndim + len(layer.unflattened_size) - 1
    is_row_wise = (
        (cls in (nn.Linear, nn.LazyLinear) and ndim > 1)
        or (cls is nn.LayerNorm and ndim > len(layer.normalized_shape))
        or (cls is nn.BatchNorm1d and layer.running_mean is not None)
        or (cls in (nn.Softmax, nn.LogSoftmax) and layer.dim is not None and layer.dim % ndim)
    )
    return ndim if is_row_wise else 0
