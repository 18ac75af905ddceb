"""Classification losses. The class dimension is 1, or 0 for an unbatched input."""

import functools

import numpy as np

from ... import ops
from ...autograd import Tensor, apply
from ...creation import from_numpy
from ...errors import report_usage_error
from ...methods import composite
from .loss_utils import (
    LegacyFlag,
    find_producer_node,
    reduce_losses,
    require_tensors,
    resolve_reduction,
)

# Up to this many classes, select by label with a mask, which vectorizes along the batch dimension.
_MAX_MASK_CLASS_COUNT = 256


@composite
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: LegacyFlag = None,
    ignore_index: int = -100,
    reduce: LegacyFlag = None,
    reduction: str = "mean",
) -> Tensor:
    """Negative log-likelihood: `-input[row, target[row]]`, where `input` holds log-probabilities.

    `weight` has one element per class, and makes the "mean" `reduction` a weighted mean. Rows whose
    `target` is `ignore_index` are excluded.
    """
    dim = _get_class_dim("nll_loss", input, target)
    reduction = resolve_reduction(size_average, reduce, reduction)
    return _compute_label_loss("nll_loss", input, target, dim, weight, ignore_index, reduction)


@composite
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: LegacyFlag = None,
    ignore_index: int = -100,
    reduce: LegacyFlag = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss(log_softmax(input), target)`, where `input` holds logits.

    `target` holds class indices, or probabilities with the shape of `input`. `label_smoothing` is
    the fraction of each target that is distributed uniformly over all classes. `weight`,
    `ignore_index` and `reduction` are as in `nll_loss`.

    >>> import tinygrad_mlp as tg
    >>> cross_entropy(tg.zeros(1, 2), tg.tensor([1]))
    tensor(0.6931)
    """
    dim = _get_class_dim("cross_entropy", input, target)
    reduction = resolve_reduction(size_average, reduce, reduction)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}.")
    if (
        (node := find_producer_node(input))
        and node.op is ops.mul
        and node.scope
        and node.scope[0] == "softmax"
    ):
        report_usage_error(
            "cross_entropy was given the output of a softmax, and would apply a second one. "
            "Remove the model's last Softmax, or use LogSoftmax with NLLLoss."
        )
    log_probs = input.log_softmax(dim)
    if target.shape != input.shape or not target.is_floating_point():
        return _compute_label_loss(
            "cross_entropy",
            log_probs,
            target,
            dim,
            weight,
            ignore_index,
            reduction,
            label_smoothing,
        )
    target_probs = target.to(log_probs.dtype)
    if label_smoothing:
        target_probs = target_probs * (1 - label_smoothing) + label_smoothing / input.shape[dim]
    if weight is not None:
        target_probs = target_probs * _align_class_weight(weight, log_probs, dim)
    return reduce_losses(-(log_probs * target_probs).sum(dim), reduction)


def _compute_label_loss(
    loss_name: str,
    log_probs: Tensor,
    target: Tensor,
    dim: int,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float = 0.0,
) -> Tensor:
    class_count = log_probs.shape[dim]
    labels = _validate_labels(loss_name, target, tuple(log_probs.shape), dim, ignore_index)
    labels = labels.unsqueeze(dim)
    is_included = labels != ignore_index
    uses_mask = class_count <= _MAX_MASK_CLASS_COUNT or label_smoothing
    if uses_mask:
        trailing_dim_count = log_probs.ndim - dim - 1
        label_mask = labels == _get_class_indices(class_count, ignore_index, trailing_dim_count)

    def select_by_label(values: Tensor) -> Tensor:
        """Return a tensor whose sum over the class dim is the element of `values` at each label."""
        if uses_mask:
            return values.where(label_mask, 0)
        return values.gather(dim, labels.where(is_included, 0)).where(is_included, 0)

    if weight is not None:
        weight = _align_class_weight(weight, log_probs, dim).expand(log_probs.shape)
        log_probs = log_probs * weight
    terms = select_by_label(log_probs)
    if label_smoothing:
        uniform_weight = label_smoothing / class_count
        terms = terms * (1 - label_smoothing) + log_probs.where(is_included, 0) * uniform_weight
    if reduction != "mean":
        return -terms.sum(dim if reduction == "none" else None)
    negated_total = -terms.sum()
    row_weights = is_included.to(terms.dtype) if weight is None else select_by_label(weight)
    return negated_total / row_weights.sum()


def _get_class_dim(loss_name: str, input: Tensor, target: Tensor) -> int:
    require_tensors(loss_name, input, target)
    if not input.ndim:
        raise ValueError(f"{loss_name}: the prediction is a scalar, but needs one score per class.")
    return int(input.ndim > 1)


def _validate_labels(
    loss_name: str, target: Tensor, shape: tuple[int, ...], dim: int, ignore_index: int
) -> Tensor:
    class_count, expected_shape = shape[dim], shape[:dim] + shape[dim + 1 :]
    if not expected_shape and target.shape == (1,):
        target = target.squeeze(0)
    if (target_shape := tuple(target.shape)) != expected_shape:
        suggestion = "Pass one label for each row."
        if target_shape == (*expected_shape, 1):
            suggestion = f"Use target.squeeze({len(expected_shape)})."
        elif target_shape == shape:
            suggestion = f"If the target is one-hot, use target.argmax({dim})."
        raise ValueError(
            f"{loss_name}: the prediction has shape {shape}, so the labels must have shape "
            f"{expected_shape}, not {target_shape}. {suggestion}"
        )
    if target.is_floating_point():
        raise RuntimeError(
            f"{loss_name}: labels must be integers, not {target.dtype.name}. Use target.long()."
        )
    message = (
        f"Label {{value}} is out of range: with {class_count} classes, labels run from 0 to "
        f"{class_count - 1}. Number the classes from 0, and give the model one output for each."
    )
    return apply(
        ops.check_range,
        target.long(),
        low=0,
        high=class_count - 1,
        ignore=ignore_index,
        message=message,
    )


@functools.lru_cache(maxsize=64)
def _get_class_indices(class_count: int, ignore_index: int, trailing_dim_count: int) -> Tensor:
    """Return `arange(class_count)`, with -1, which matches no valid label, at `ignore_index`."""
    indices = np.arange(class_count).reshape(class_count, *[1] * trailing_dim_count)
    return from_numpy(np.where(indices == ignore_index, -1, indices))


def _align_class_weight(weight: Tensor, log_probs: Tensor, dim: int) -> Tensor:
    class_count = log_probs.shape[dim]
    if weight.shape != (class_count,):
        raise RuntimeError(
            f"weight must have one element for each of the {class_count} classes, but has shape "
            f"{tuple(weight.shape)}."
        )
    return weight.to(log_probs.dtype).reshape(class_count, *[1] * (log_probs.ndim - dim - 1))
