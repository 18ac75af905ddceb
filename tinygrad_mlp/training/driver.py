"""The Python side of a run: selects a runner, calls it, and runs user code between epochs."""

import math
import time
import warnings
from collections.abc import Callable, Generator
from typing import Any
lazy from concurrent.futures import Future

import numpy as np

from ..autograd import Tensor
from ..core import copy_ignore_fp_context
from ..errors import PACKAGE_DIRECTORY, DivergenceError, TraceError, WarmUpRequiredError
from ..nn import Module
from ..optim import lr_scheduler
from ..random import get_current_generator
from .epoch_loop import AWAITING_VALIDATION, CONVERGED, DIVERGED, EARLY_STOPPED
from .history import History
from .progress import ProgressBar
from .runners import CompiledRunner, EagerRunner
from .schedule import Schedule, SettingsSnapshot
from .tasks import MAX_EPOCHS_PER_CALL, TrainingTasks, set_training_modes
lazy from ..execution.session import find_reachable_objects
lazy from ..execution.trace_cache import TraceCache

TIME_SLICE_SECONDS = 0.05  # native code returns to Python this often, so that Ctrl-C is handled
MAX_TIME_SLICE_GROWTH = 60  # the factor by which one call's step count may exceed the previous one
MAX_WARM_UP_STEP_COUNT = 3  # consecutive eager steps for code that creates its state lazily
MIN_YIELDED_SECONDS = 0.0005  # a shorter call does not repay its transfer to another thread
_STOP_REASONS = {EARLY_STOPPED: "patience", CONVERGED: "tol"}
_BATCH_NORM_ERROR_PREFIX = "Expected more than 1 value per channel"  # as in PyTorch

# Yields native calls, and receives the finished Future of each.
type TrainingRun = Generator[Callable[[], float], Future[float]]


class TrainingDriver:
    """One call of `fit`. The arguments after `tasks` are those of `fit`.

    Attributes:
        history: the result, which grows during the run.
        yields_calls: whether `run_training` yields its long native calls, for other threads.
        uses_thread_pool: whether a native call may use several threads. It changes no result.
        user_cache: shares the programs of user code with other runs.
    """

    yields_calls = False
    uses_thread_pool = True
    user_cache: TraceCache | None = None

    def __init__(
        self,
        tasks: TrainingTasks,
        scheduler: Any,
        scheduler_interval: str | None,
        callback: Callable[[History], Any] | None,
        compile: bool | None,
        progress: bool | None,
    ) -> None:
        self._tasks, self._state = tasks, tasks.state
        self._epoch_count = epochs = tasks.epoch_count
        self._callback, self._compile = callback, compile
        self.history, self._progress_bar = History(), ProgressBar(progress, epochs)
        self._runner: EagerRunner | CompiledRunner = EagerRunner(tasks)
        self._needs_new_runner, self._warm_up_step_count = True, 0
        self._epoch_lr, self._steps_per_time_slice, self._seconds_per_step = 0.0, 1, 0.0
        self._initial_settings = SettingsSnapshot(tasks.optimizer, scheduler)
        self._initial_rng_state = (
            get_current_generator().get_state() if tasks.partial_batch_size == 1 else None
        )
        is_one_cycle = isinstance(scheduler, lr_scheduler.OneCycleLR)
        is_per_step = scheduler_interval == "step" if scheduler_interval else is_one_cycle
        self._schedule = None
        if scheduler is not None:
            self._schedule = Schedule(scheduler, tasks.optimizer, is_per_step)
            self._state.schedules_per_step = is_per_step
            tasks.has_schedule_table = self._schedule.can_run_ahead
        if is_one_cycle and is_per_step:
            step_count = epochs * tasks.steps_per_epoch
            if step_count > (remaining := scheduler.total_steps - scheduler.last_epoch):
                raise ValueError(
                    f"OneCycleLR is stepped after each batch, {step_count} times in this run, and "
                    f"has only {remaining} steps left. Give it total_steps={step_count}."
                )

    def run_training(self) -> TrainingRun:
        """Train, and leave the model in a consistent state however the run ends.

        A call that was yielded must not be running when the generator is resumed or closed.
        """
        tasks, state = self._tasks, self._state
        training_modes, should_roll_back = tasks.get_training_modes(), False
        if isinstance(tasks.model, Module) and not tasks.model.training:
            tasks.model.train()
        try:
            yield from self._run_until_stop()
        except Exception as error:
            # Invalid data raises within the first epoch, and must leave the model unchanged.
            should_roll_back = not self.history.train_loss
            if isinstance(error, MemoryError):
                raise MemoryError(
                    f"{error}. A step on {state.batch_size:,} rows does not fit in memory: "
                    "lower batch_size, or use fewer validation rows or narrower layers."
                ) from error
            raise
        finally:
            self._runner.sync_to_tensors()
            set_training_modes(training_modes)
            self._progress_bar.close()
            if should_roll_back:
                self._roll_back()
            elif state.patience and state.checkpoint_epoch >= 0:
                tasks.checkpoint.restore(state.checkpoint_slot, include_optimizer=False)

    def _run_until_stop(self) -> TrainingRun:
        state, history = self._state, self.history
        while state.epoch < self._epoch_count and history.stop_reason is None:
            start_epoch = state.epoch
            try:
                if self._needs_new_runner:
                    self._select_runner()
                yield from self._run_time_slice()
            except ValueError as error:
                is_batch_norm_error = str(error).startswith(_BATCH_NORM_ERROR_PREFIX)
                can_drop = self._tasks.partial_batch_size == 1 and not self._tasks.train_loader
                if not (is_batch_norm_error and can_drop):
                    raise
                self._drop_single_row_batch()
                continue
            if state.status == DIVERGED:
                raise self._handle_divergence()
            history.stop_reason = _STOP_REASONS.get(state.status)
            if self._schedule and state.schedule_index:
                self._step_scheduler(self._schedule)
            if self._callback is not None and state.epoch > start_epoch:
                self._run_callback(self._callback)
            self._progress_bar.update(state.epoch + state.row_offset / state.row_count, history)
        history.stop_reason = history.stop_reason or "epochs"
        self._runner.sync_to_tensors()
        # No loss has been computed from the weights that the last step produced.
        if history.train_loss and self._tasks.checkpoint.has_diverged():
            raise self._handle_divergence()

    def _drop_single_row_batch(self) -> None:
        """Continue as with drop_last=True, since batch normalization rejected a batch of one row.

        Only running the model shows whether it normalizes over the batch. Tracing raises before any
        step, but an eager run raises at the end of its first epoch, which is therefore restarted.
        """
        if self._state.epoch == 0:
            assert self._initial_rng_state is not None
            self._roll_back()
            self._tasks.reset_progress()
            get_current_generator().set_state(self._initial_rng_state)
        self._tasks.drop_partial_batch()
        self._needs_new_runner = True

    def _run_time_slice(self) -> TrainingRun:
        """Train for about TIME_SLICE_SECONDS, or until a scheduler or a callback is due."""
        tasks, state, runner = self._tasks, self._state, self._runner
        if state.row_offset == 0:
            self._epoch_lr = float(tasks.optimizer.param_groups[0].get("lr", math.nan))
            if tasks.train_loader and not state.is_streamed:
                tasks.train_loader.draw_row_order(tasks.row_order)
        schedule = self._schedule
        has_hook = self._callback is not None or tasks.train_loader or tasks.validation_loader
        max_epoch_count = MAX_EPOCHS_PER_CALL if runner.is_compiled and not has_hook else 1
        state.start_epoch = state.epoch
        state.stop_epoch = min(self._epoch_count, state.epoch + max_epoch_count)
        state.max_step_count = 1 if self._needs_new_runner else self._steps_per_time_slice
        state.schedule_index = state.schedule_length = 0
        start_step_count, steps_per_epoch = state.step_count, tasks.steps_per_epoch
        start_batch = state.row_offset and state.row_offset // state.batch_size
        remaining_step_count = (state.stop_epoch - state.epoch) * steps_per_epoch - start_batch
        max_step_count, rates = min(state.max_step_count, remaining_step_count), []
        try:
            if schedule:  # the last scheduler step of a call runs after it, in Python
                count = max_step_count
                if not schedule.is_per_step and steps_per_epoch:
                    count = math.ceil((start_batch + count) / steps_per_epoch)
                if schedule.can_run_ahead and count > 1:
                    rates = runner.load_schedule(schedule, count - 1)
                state.schedule_length = len(rates)
                if schedule.is_per_step:
                    state.max_step_count = max_step_count = len(rates) + 1
                else:
                    state.stop_epoch = state.epoch + len(rates) + 1
                    max_step_count = min(max_step_count, (len(rates) + 1) * steps_per_epoch)
            is_long = self._seconds_per_step * max_step_count > MIN_YIELDED_SECONDS
            if self.yields_calls and runner.is_compiled and is_long:
                seconds = (yield self._time_runner).result()
            else:
                seconds = self._time_runner()
        finally:
            if schedule:
                schedule.rewind(state.schedule_index)
        step_count = state.step_count - start_step_count
        if state.status == AWAITING_VALIDATION:
            self._finish_epoch_with_loader()
        if state.schedules_per_step and rates:
            rates = rates[steps_per_epoch - start_batch - 1 :: steps_per_epoch]
        self._update_history(rates)
        if not step_count:
            return
        self._seconds_per_step = seconds / step_count

        target_seconds = TIME_SLICE_SECONDS
        if tuner := runner.thread_tuner:
            tuner.record_timing(seconds, step_count)
            target_seconds = min(target_seconds, 1.2 * tuner.remaining_seconds)
        growth = min(target_seconds / (seconds + 1e-9), MAX_TIME_SLICE_GROWTH)
        self._steps_per_time_slice = int(step_count * growth) + 1

    def _time_runner(self) -> float:
        start_time = time.perf_counter()
        self._runner.run_epochs()
        return time.perf_counter() - start_time

    def _finish_epoch_with_loader(self) -> None:
        """Read the validation loader after the epoch's steps, so that random draws are in order."""
        is_streamed = self._tasks.validation_data is None
        if is_streamed:
            self._runner.sync_to_tensors()
        copy_ignore_fp_context().run(self._tasks.read_validation_loader)
        if is_streamed and not self._runner.sync_from_tensors():
            self._runner, self._needs_new_runner = EagerRunner(self._tasks), True
        self._state.stop_epoch = self._state.epoch + 1
        self._runner.run_epochs()

    def _select_runner(self) -> None:
        """Compile the tasks for the current state of the model, or fall back to eager execution."""
        tasks = self._tasks
        self._runner.sync_to_tensors()
        tasks.update_validation_plan()
        self._runner = EagerRunner(tasks)
        self._needs_new_runner, self._steps_per_time_slice = False, 1
        self.history.compiled = False
        if not isinstance(tasks.model, Module):
            tasks.set_networks(find_reachable_objects(tasks.model).modules)
        tasks.track_tensors()
        if self._compile is False:
            return
        runs_user_code = (
            self._callback is not None
            or bool(self._schedule and not self._schedule.is_builtin)
            or bool(tasks.validation_loader and not tasks.validation_data)
        )
        try:
            self._runner = CompiledRunner(tasks, runs_user_code, self.user_cache)
        except TraceError as error:
            self._warm_up_step_count += 1
            if (
                isinstance(error, WarmUpRequiredError)
                and self._warm_up_step_count <= MAX_WARM_UP_STEP_COUNT
            ):
                self._needs_new_runner = True  # after one eager step
            elif self._compile:
                raise
            else:
                self._compile = False
                message = f"fit is training eagerly, which is slower. {error}"
                warnings.warn(message, skip_file_prefixes=(PACKAGE_DIRECTORY,))
        else:
            self._warm_up_step_count, self.history.compiled = 0, True
            if not self.uses_thread_pool:
                self._runner.thread_tuner = None

    def _update_history(self, later_rates: list[float]) -> None:
        """Record the epochs that a call finished. `later_rates` are those of the second onward."""
        if not (new_epoch_count := self._state.epoch - self._state.start_epoch):
            return
        history, losses = self.history, self._tasks.epoch_losses[: 2 * new_epoch_count]
        history.train_loss += losses[0::2].tolist()
        if self._state.has_validation:
            history.val_loss += losses[1::2].tolist()
        rates = [self._epoch_lr, *later_rates[:new_epoch_count]]
        history.lr += rates[:new_epoch_count] if later_rates else rates * new_epoch_count
        self._epoch_lr = rates[-1]
        history.best_epoch = self._state.best_epoch if self._state.best_epoch >= 0 else None

    def _step_scheduler(self, schedule: Schedule) -> None:
        """Take the step that was not precomputed, if it is due, and pick up the new settings."""
        scheduler, runner, is_builtin = schedule.scheduler, self._runner, schedule.is_builtin
        if not is_builtin:
            runner.sync_to_tensors()
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step((self.history.val_loss or self.history.train_loss)[-1])
        elif self._state.schedule_index > self._state.schedule_length:
            scheduler.step()
        is_valid = runner.sync_hyperparameters() if is_builtin else self._sync_after_user_code()
        self._needs_new_runner |= not is_valid

    def _run_callback(self, callback: Callable[[History], Any]) -> None:
        self._runner.sync_to_tensors()
        training_modes = self._tasks.get_training_modes()
        training_networks = [network for network in self._tasks.networks if network.training]
        if _is_boolean_true(callback(self.history)):
            self.history.stop_reason = self.history.stop_reason or "callback"
        if not all(network.training for network in training_networks):
            set_training_modes(training_modes)  # the callback called eval() to score the model
        self._needs_new_runner |= not self._sync_after_user_code()

    def _sync_after_user_code(self) -> bool:
        """Pick up what user code has changed. Return False if a new runner is needed."""
        return not self._tasks.update_validation_plan() and self._runner.sync_from_tensors()

    def _roll_back(self) -> None:
        """Restore the model and the optimizer from the checkpoint."""
        self._runner.sync_to_tensors()
        self._tasks.checkpoint.restore(self._state.checkpoint_slot, include_optimizer=True)
        for leaf in self._tasks.leaves:
            leaf.grad = None
        if self._state.checkpoint_epoch < 0:
            self._initial_settings.restore()

    def _handle_divergence(self) -> DivergenceError:
        """Roll back, and return the error to raise."""
        self._roll_back()
        state = self._state
        if state.step_count == 1 and not math.isfinite(state.loss_sum):
            cause = (
                "The loss was not finite before the first step: look for a log, a division or "
                "very large inputs."
            )
        else:
            cause = (
                f"The learning rate, {self._epoch_lr:g}, is probably too high: lower it or set "
                "max_grad_norm, and scale the inputs and targets."
            )
        if state.checkpoint_epoch < 0:
            checkpoint_time = "before fit"
        elif state.saves_before_last_step:
            checkpoint_time = f"before the last step of epoch {state.checkpoint_epoch + 1}"
        else:
            checkpoint_time = f"after epoch {state.checkpoint_epoch + 1}"
        return DivergenceError(
            f"Training diverged in epoch {state.epoch + (state.row_offset > 0)} of "
            f"{self._epoch_count}: the loss or a weight is not finite. {cause} The model and the "
            f"optimizer were restored to their state {checkpoint_time}."
        )


def _is_boolean_true(result: Any) -> bool:
    """Ignore other truthy results: `lambda history: log.write(...)` returns a character count."""
    result = result.array if isinstance(result, Tensor) else result
    is_boolean = isinstance(result, bool) or getattr(result, "dtype", None) == np.bool_
    return is_boolean and bool(result)
