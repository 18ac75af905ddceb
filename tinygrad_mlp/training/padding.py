"""Makes the row counts of small data inputs of the programs, so that fewer are compiled.

The data is copied to arrays of a rounded size, so that folds of different sizes share a program.
If the model and the loss keep rows apart, a batch is padded too: padding rows repeat real ones, and
have a weight of zero in the loss. In a short run, the step's program also serves the last batch.
"""

import copy
import math
from typing import Any

import numpy as np

from .. import nn
from ..autograd import Tensor
from ..core import wrap_array
from .data import ArrayData, BatchSource, DataArray
from .epoch_loop import PARTIAL_STEP, STEP, VALIDATE, LoopState
from .validation import VALIDATION_BATCH_SIZE, find_row_wise_loss

ROW_MULTIPLE = 16  # the engine pads a batch to whole vectors anyway
MAX_COPIED_BYTES = 2**21
# In multiply-adds: about the time of compiling a step, and that of a mask for a step and for a row.
MAX_EXTRA_COST, MASK_STEP_COST, MASK_ROW_COST = 200_000_000, 3000, 16


class MaskedLoss:
    """`loss_fn` on the rows of a batch that starts at `row_offset[0]`, of `row_count[0]` in all."""

    def __init__(
        self, loss_fn: Any, capacity: int, row_count: np.ndarray, row_offset: np.ndarray | None
    ) -> None:
        self.loss_fn, self._row_count, self._row_offset = loss_fn, row_count, row_offset
        self._row_indices = np.arange(capacity, dtype=np.float32)
        self._reduction = getattr(loss_fn, "reduction", "batchmean")
        if isinstance(loss_fn, nn.Module):
            self.loss_fn = copy.copy(loss_fn)
            self.loss_fn.reduction = "none"

    def __call__(self, output: Tensor, *targets: Tensor) -> Tensor:
        losses = getattr(self.loss_fn, "compute_unreduced", self.loss_fn)(output, *targets)
        count = wrap_array(self._row_count).to(losses.dtype)
        if self._row_offset is not None:
            count = (count - wrap_array(self._row_offset).to(losses.dtype)).clamp(max=len(losses))
        weights = (wrap_array(self._row_indices).to(losses.dtype) < count).to(losses.dtype)
        if self._reduction != "sum":
            weights /= count * math.prod(losses.shape[1:]) if self._reduction == "mean" else count
        return (losses * weights.reshape(-1, *[1] * (losses.ndim - 1))).sum()


class PaddedRows:
    """Replaces the `sources` of the tasks with padded ones.

    Args:
        row_loss: the loss to mask. With None, there is no mask, and only training data is copied.
        is_short: the result of `is_short_run`.

    Attributes:
        sources: the new sources. Without PARTIAL_STEP, STEP also serves a last batch.
        row_offset: a view of that field of `state`, which changes between steps.
    """

    def __init__(
        self, sources: dict[int, Any], row_loss: Any, state: LoopState, is_short: bool
    ) -> None:
        self.row_offset, row_count, validation_row_count = (
            np.frombuffer(state, np.int64, 1, getattr(LoopState, name).offset)
            for name in ("row_offset", "row_count", "validation_row_count")
        )
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []
        data, indices, loss_fn = sources[STEP]
        data = self._copy_data(data, 1 << data.row_count.bit_length() if len(indices) else 0)
        self.sources = sources = sources | {STEP: BatchSource(data, indices, loss_fn)}
        if row_loss is None:
            return
        partial_step, task = sources.pop(PARTIAL_STEP, None), STEP
        if partial_step and not is_short:
            indices, task = indices[: _round_up(len(partial_step.row_indices))], PARTIAL_STEP
        row_offset = self.row_offset if len(indices) else None
        loss = MaskedLoss(row_loss, len(indices) or data.row_count, row_count, row_offset)
        sources[task] = BatchSource(data, indices, loss)
        if validation := sources.pop(VALIDATE, None):
            data = self._copy_data(validation.data, 0)
            loss = MaskedLoss(row_loss, data.row_count, validation_row_count, None)
            sources[VALIDATE] = BatchSource(data, validation.row_indices, loss)

    def _copy_data(self, data: ArrayData, min_capacity: int) -> ArrayData:
        capacity = _round_up(max(data.row_count, min_capacity))

        def copy_array(source: DataArray) -> DataArray:
            padded = np.empty((capacity, *source.array.shape[1:]), source.dtype.numpy)
            padded[: data.row_count], padded[data.row_count :] = source.array, source.array[0]
            self._copies.append((source.array, padded[: data.row_count]))
            return DataArray(padded, source.dtype)

        return ArrayData(
            [*map(copy_array, data.inputs)], [*map(copy_array, data.targets)], capacity
        )

    def is_current(self) -> bool:
        """Return whether the copies still equal the user's data."""
        return all(
            (rows == source.astype(rows.dtype, copy=False)).all() for source, rows in self._copies
        )


def _round_up(row_count: int) -> int:
    return row_count + -row_count % ROW_MULTIPLE


def can_copy(*datasets: ArrayData | None) -> bool:
    """Return whether `datasets` are small enough for `PaddedRows`."""
    arrays = (x.array for data in datasets if data for x in (*data.inputs, *data.targets))
    return sum(array.nbytes for array in arrays) <= MAX_COPIED_BYTES


def is_short_run(state: LoopState, epoch_count: int, weight_count: int) -> bool:
    """Return whether padding and masking every step costs less than compiling another program."""
    epoch_cost = 3 * weight_count * (-state.row_count % state.batch_size)
    epoch_cost += state.row_count * (MASK_ROW_COST + MASK_STEP_COST // state.batch_size)
    return epoch_count * epoch_cost <= MAX_EXTRA_COST


def find_maskable_loss(
    model: Any, state: LoopState, sources: dict[int, Any], is_short: bool
) -> Any:
    """Return the loss for `PaddedRows`, or None if a mask is not exact or has no use.

    The caller must check that `model` and the loss involve no user code.
    """
    # Without a last batch, only a fold of another size gains from a mask.
    min_batch_size = 4 * ROW_MULTIPLE if len(sources[STEP].row_indices) else ROW_MULTIPLE
    if (
        not (PARTIAL_STEP in sources or (is_short and state.batch_size > min_batch_size))
        or max(state.batch_size, state.validation_row_count) > VALIDATION_BATCH_SIZE
    ):
        return None
    for data, _, loss_fn in (sources[task] for task in sources.keys() & {STEP, VALIDATE}):
        loss = find_row_wise_loss(model, loss_fn, data, is_training=True)
        if loss is None or getattr(loss, "reduction", None) == "none":
            return None
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):  # its mean may not be over the rows
            if loss.weight is not None or (data.targets[0].array == loss.ignore_index).any():
                return None
    return loss
