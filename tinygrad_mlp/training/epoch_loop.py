"""The epoch loop with early stopping. Eager training calls it, and numba compiles the same source.

The loop knows nothing about tensors: it runs numbered tasks, such as "take a step". All of its
state is in a `LoopState`, so it can return after any batch and resume on the next call.
"""

import ctypes
import math
from typing import Any

from ..kernels.calling_convention import run_program
from .checkpoint import save_blocks

# Tasks. Steps read their rows from `batch_indices`, and validation tasks from `validation_indices`.
# Both write `loss[0]`. The last two tasks exist only in an eager run.
SHUFFLE, STEP, PARTIAL_STEP, VALIDATE, PARTIAL_VALIDATE, SAVE_CHECKPOINT, LOAD_BATCH = range(7)

# Values of `LoopState.status`. After AWAITING_VALIDATION, the caller reads the validation loader.
RUNNING, EARLY_STOPPED, CONVERGED, DIVERGED, AWAITING_VALIDATION = range(5)

# Values of `LoopState.save_result`.
NOT_SAVED, SAVED, WEIGHTS_DIVERGED = range(3)

# Without early stopping, the checkpoint is used only after divergence, so it is saved rarely.
CHECKPOINT_INTERVAL_STEPS = 64


class LoopState(ctypes.Structure):
    """The settings and progress of a run, in a layout that Python and native code both access."""

    _fields_ = (
        # Settings.
        ("row_count", ctypes.c_int64),  # rows per epoch, without those of a dropped last batch
        ("batch_size", ctypes.c_int64),
        ("is_shuffled", ctypes.c_int64),
        ("is_streamed", ctypes.c_int64),  # LOAD_BATCH sets `batch_size` and `row_count`
        ("has_validation", ctypes.c_int64),
        ("has_validation_loader", ctypes.c_int64),
        ("validation_row_count", ctypes.c_int64),  # 0 if the caller computes the batches' losses
        ("validation_batch_size", ctypes.c_int64),
        ("is_validation_averaged", ctypes.c_int64),  # a batch's loss is multiplied by its row count
        ("validation_divisor", ctypes.c_double),  # of the sum of the batches' losses
        ("patience", ctypes.c_int64),  # 0 disables early stopping
        ("tol_patience", ctypes.c_int64),  # 0 disables `tol`
        ("tol", ctypes.c_double),
        ("saves_before_last_step", ctypes.c_int64),  # see `run_epochs`
        ("schedules_per_step", ctypes.c_int64),  # the schedule advances each step, not each epoch
        # Limits of one call.
        ("start_epoch", ctypes.c_int64),
        ("stop_epoch", ctypes.c_int64),
        ("max_step_count", ctypes.c_int64),
        ("schedule_length", ctypes.c_int64),  # the rows of `schedule` that are filled
        # Progress.
        ("schedule_index", ctypes.c_int64),  # the scheduler steps that fell due in this call
        ("status", ctypes.c_int64),
        ("epoch", ctypes.c_int64),
        ("row_offset", ctypes.c_int64),  # rows already processed in this epoch
        ("step_count", ctypes.c_int64),
        ("loss_sum", ctypes.c_double),
        ("validation_loss_sum", ctypes.c_double),
        ("best_epoch", ctypes.c_int64),
        ("best_monitored_loss", ctypes.c_double),
        ("best_train_loss", ctypes.c_double),
        ("stalled_epoch_count", ctypes.c_int64),
        ("checkpoint_epoch", ctypes.c_int64),  # -1 while the checkpoint holds the initial state
        ("checkpoint_slot", ctypes.c_int64),
        ("next_checkpoint_step", ctypes.c_int64),
        ("save_result", ctypes.c_int64),  # of the current epoch
    )


def save_checkpoint_if_due(programs: Any, copy_table: Any, state: Any) -> None:
    """Write the target slot of the checkpoint, and set `state.save_result`."""
    if state.patience or state.step_count >= state.next_checkpoint_step:
        state.next_checkpoint_step = state.step_count + CHECKPOINT_INTERVAL_STEPS
        if copy_table is None:  # an eager run
            run_program(programs, SAVE_CHECKPOINT)
        else:
            is_saved = save_blocks(copy_table, get_target_slot(state))
            state.save_result = SAVED if is_saved else WEIGHTS_DIVERGED


def get_target_slot(state: Any) -> int:
    """Return the checkpoint slot that the next save writes."""
    return 1 - state.checkpoint_slot if state.saves_before_last_step else state.checkpoint_slot


def select_rows(row_order: Any, start: int, end: int, indices: Any) -> None:
    """Write `row_order[start:end]` to `indices`. An empty `row_order` is the identity."""
    if len(indices):
        for index in range(start, end):
            indices[index - start] = row_order[index] if len(row_order) else index


def advance_schedule(state: Any, schedule: Any, hyperparameters: Any) -> None:
    """Count a scheduler step. If `schedule` has a row for it, copy that to `hyperparameters`."""
    if state.schedule_index < state.schedule_length:
        for index in range(len(hyperparameters)):
            hyperparameters[index] = schedule[state.schedule_index, index]
    state.schedule_index += 1


def run_validation(programs: Any, state: Any, row_order: Any, indices: Any, loss: Any) -> int:
    """Add each batch's loss to `state.validation_loss_sum`. Return a failure code, or 0."""
    start = 0
    while start < state.validation_row_count:
        end = min(start + state.validation_batch_size, state.validation_row_count)
        select_rows(row_order, start, end, indices)
        is_partial = end - start < state.validation_batch_size
        failure = run_program(programs, PARTIAL_VALIDATE if is_partial else VALIDATE)
        if failure:
            return failure
        state.validation_loss_sum += loss[0] * (end - start if state.is_validation_averaged else 1)
        start = end
    return 0


def run_epochs(
    programs: Any,
    copy_table: Any,
    schedule: Any,
    hyperparameters: Any,
    state: Any,
    row_order: Any,
    batch_indices: Any,
    validation_order: Any,
    validation_indices: Any,
    loss: Any,
    epoch_losses: Any,
) -> int:
    """Train until a limit in `state` or a stop condition. Return a task's failure code, or 0.

    `programs` holds a function (eager) or a compiled program (native) for each task.
    `copy_table` is from `Checkpoint.build_copy_table`, or None in an eager run.
    `schedule` has a row for each coming scheduler step, with the values of `hyperparameters`.
    `epoch_losses` receives the training loss and the monitored loss of each finished epoch.

    The checkpoint must hold weights on which the best loss was measured. A validation loss is
    measured after the epoch, so the weights are saved then. A training loss is measured before each
    update, so with `saves_before_last_step` they are saved to a second slot before the epoch's last
    step, and that slot becomes the checkpoint if the epoch turns out to be the best so far.
    """
    stop_step = state.step_count + state.max_step_count
    while state.epoch < state.stop_epoch and state.status in (RUNNING, AWAITING_VALIDATION):
        while state.status == RUNNING and (state.is_streamed or state.row_offset < state.row_count):
            if state.step_count == stop_step:
                return 0
            if state.is_streamed:
                run_program(programs, LOAD_BATCH)
                if state.row_offset == state.row_count:
                    break
            start = state.row_offset
            end = min(start + state.batch_size, state.row_count)
            if start == 0 and state.is_shuffled:
                run_program(programs, SHUFFLE)
            select_rows(row_order, start, end, batch_indices)
            if state.saves_before_last_step and end == state.row_count:
                save_checkpoint_if_due(programs, copy_table, state)
            is_partial = end - start < state.batch_size
            failure = run_program(programs, PARTIAL_STEP if is_partial else STEP)
            if failure:
                return failure
            state.step_count += 1
            state.row_offset = end
            state.loss_sum += loss[0] * (end - start)
            if not math.isfinite(loss[0]):
                state.status = DIVERGED
                return 0
            if state.schedules_per_step:
                advance_schedule(state, schedule, hyperparameters)

        if state.has_validation_loader and state.status == RUNNING:
            state.status = AWAITING_VALIDATION
            return 0
        state.status = RUNNING

        train_loss = monitored_loss = state.loss_sum / state.row_count
        if state.has_validation:
            failure = run_validation(programs, state, validation_order, validation_indices, loss)
            if failure:
                return failure
            monitored_loss = state.validation_loss_sum / state.validation_divisor
            state.validation_loss_sum = 0.0

        epoch = state.epoch
        if monitored_loss < state.best_monitored_loss:
            if not state.saves_before_last_step:
                save_checkpoint_if_due(programs, copy_table, state)
            if state.save_result == WEIGHTS_DIVERGED:
                state.status = DIVERGED
                return 0
            if state.save_result == SAVED:
                state.checkpoint_slot, state.checkpoint_epoch = get_target_slot(state), epoch
            state.best_monitored_loss, state.best_epoch = monitored_loss, epoch

        has_improved = train_loss < state.best_train_loss - state.tol
        state.stalled_epoch_count = 0 if has_improved else state.stalled_epoch_count + 1
        state.best_train_loss = min(state.best_train_loss, train_loss)
        if state.patience and epoch - state.best_epoch >= state.patience:
            state.status = EARLY_STOPPED
        elif state.tol_patience and state.stalled_epoch_count >= state.tol_patience:
            state.status = CONVERGED

        index = 2 * (epoch - state.start_epoch)
        epoch_losses[index], epoch_losses[index + 1] = train_loss, monitored_loss
        state.epoch, state.row_offset, state.loss_sum = epoch + 1, 0, 0.0
        state.save_result = NOT_SAVED
        if not state.schedules_per_step:
            advance_schedule(state, schedule, hyperparameters)
    return 0
