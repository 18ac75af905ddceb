"""The tasks of the epoch loop, as functions of tensors that are called eagerly or traced."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..autograd import Tensor, enable_grad
from ..core import thread_state, wrap_array
from ..methods import clear_grads, collect_leaves
from ..nn import Module
from ..nn.utils import clip_grad_norm_
from ..optim import Optimizer
from ..sampling import randperm
from .checkpoint import Checkpoint
from .data import ArrayData, Batch, BatchSource, compute_loss
from .epoch_loop import (
    CHECKPOINT_INTERVAL_STEPS,
    LOAD_BATCH,
    NOT_SAVED,
    PARTIAL_STEP,
    PARTIAL_VALIDATE,
    SAVE_CHECKPOINT,
    SAVED,
    SHUFFLE,
    STEP,
    VALIDATE,
    WEIGHTS_DIVERGED,
    LoopState,
    get_target_slot,
)
from .loaders import LoaderData, iterate_batches
from .padding import PaddedRows, can_copy, find_maskable_loss, is_short_run
from .validation import ValidationPlan, plan_validation, sum_label_losses

MAX_EPOCHS_PER_CALL = 4096  # the capacity of `epoch_losses`


class TrainingTasks:
    """The tasks of one run, and the state and arrays that they share with the epoch loop."""

    def __init__(
        self,
        model: Callable[..., Any],
        loss_fn: Callable[..., Any],
        optimizer: Optimizer,
        train_data: ArrayData | LoaderData,
        validation_data: ArrayData | LoaderData | None,
        *,
        epoch_count: int,
        batch_size: int,
        shuffle: bool,
        patience: int,
        max_grad_norm: float | None,
    ) -> None:
        self.model, self.loss_fn, self.optimizer = model, loss_fn, optimizer
        self.train_loader, self.train_data = _split_source(train_data)
        self.validation_loader, self.validation_data = _split_source(validation_data)
        self.epoch_count, self.max_grad_norm = epoch_count, max_grad_norm
        self.padding: PaddedRows | None = None  # only while the tasks are compiled
        has_loader = self.train_loader or self.validation_loader
        self.allows_padding = not has_loader and can_copy(self.train_data, self.validation_data)
        self._drops_last = False
        self.has_schedule_table = False  # whether the loop changes the hyperparameters
        row_count = train_data.row_count
        is_full_batch = batch_size >= row_count and self.train_loader is None
        self.state = state = LoopState(
            row_count=row_count,
            batch_size=min(batch_size, row_count),
            is_shuffled=bool(shuffle) and not is_full_batch,
            is_streamed=self.train_data is None,
            has_validation=validation_data is not None,
            has_validation_loader=self.validation_loader is not None,
            patience=patience,
            saves_before_last_step=validation_data is None and (patience > 0 or is_full_batch),
        )
        self.reset_progress()
        has_order = state.is_shuffled or self.train_loader is not None
        self.row_order = np.zeros(row_count if has_order else 0, np.int64)
        # Without indices, a task reads every row.
        self.batch_indices = np.zeros(0 if is_full_batch else state.batch_size, np.int64)
        loader_row_count = self.validation_loader.row_count if self.validation_loader else 0
        self.validation_order = np.zeros(loader_row_count, np.int64)
        self.validation_indices = np.zeros(0, np.int64)
        self._sums_label_losses = False
        self._batches: Iterator[tuple[Batch, int]] = iter(())  # of a streamed epoch
        self._batch: Batch = [], []
        self._batch_count = 0
        self.loss, self.epoch_losses = np.zeros(1), np.empty(2 * MAX_EPOCHS_PER_CALL)

        for param in self._list_params():  # a step that added these keys could not be traced
            optimizer.state.setdefault(param, {})
        # The modules that validation puts in eval mode. See `set_networks` for a plain function.
        self.networks: list[Module] = [model] if isinstance(model, Module) else []
        self._loss_modules = [loss_fn] if isinstance(loss_fn, Module) else []
        slot_count = 2 if state.saves_before_last_step else 1
        self.checkpoint = Checkpoint(optimizer, self.networks + self._loss_modules, slot_count)
        self.leaves: list[Tensor] = []  # the tensors whose gradients each step clears
        self._has_collected_leaves = False

    def reset_progress(self) -> None:
        """Set the progress fields of `state` for the start of a run."""
        state = self.state
        state.row_offset = state.step_count = state.loss_sum = 0
        state.save_result = NOT_SAVED
        state.best_epoch = state.checkpoint_epoch = -1
        state.best_monitored_loss = state.best_train_loss = math.inf
        state.next_checkpoint_step = CHECKPOINT_INTERVAL_STEPS

    @property
    def loop_arrays(self) -> tuple[np.ndarray, ...]:
        """The array arguments of `run_epochs`."""
        validation_arrays = self.validation_order, self.validation_indices
        return self.row_order, self.batch_indices, *validation_arrays, self.loss, self.epoch_losses

    @property
    def partial_batch_size(self) -> int:
        """The row count of an incomplete last batch, or 0 if there is none."""
        return 0 if self.state.is_streamed else self.state.row_count % self.state.batch_size

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch, or 0 if it is unknown."""
        if self.train_loader:
            return self.train_loader.batch_count
        return math.ceil(self.state.row_count / self.state.batch_size)

    def drop_partial_batch(self) -> None:
        """Skip the incomplete last batch of every epoch from now on."""
        self.state.row_count -= self.partial_batch_size
        self._drops_last = len(self.batch_indices) > 0

    def update_padding(self) -> None:
        """Pad the rows of the tasks, if that suits the current model."""
        self.padding = None
        if not self.allows_padding:
            return
        weight_count = sum(weight.array.size for weight in self.checkpoint.weights)
        is_short = is_short_run(self.state, self.epoch_count, weight_count)
        loss = find_maskable_loss(self.model, self.state, sources := self._get_sources(), is_short)
        if loss is not None or self._drops_last:
            self.padding = PaddedRows(sources, loss, self.state, is_short)

    def _get_sources(self) -> dict[int, BatchSource]:
        if self.padding:
            return self.padding.sources
        state, loss_fn = self.state, self.loss_fn
        sources = {STEP: BatchSource(self.train_data, self.batch_indices, loss_fn)}
        if size := self.partial_batch_size:
            sources[PARTIAL_STEP] = BatchSource(self.train_data, self.batch_indices[:size], loss_fn)
        if data := self.validation_data:
            if self._sums_label_losses:
                loss_fn = functools.partial(sum_label_losses, loss_fn)
            sources[VALIDATE] = BatchSource(data, self.validation_indices, loss_fn)
            if size := state.validation_row_count % (state.validation_batch_size or 1):
                sources[PARTIAL_VALIDATE] = BatchSource(
                    data, self.validation_indices[:size], loss_fn
                )
        return sources

    def get_functions(self) -> dict[int, Callable[[], None]]:
        """Return the function of each task that this run needs, and that can be traced."""
        return {
            task: functools.partial(self._run_step if task < VALIDATE else self._validate, source)
            for task, source in self._get_sources().items()
        }

    def get_eager_functions(self) -> dict[int, Callable[[], None]]:
        """Return the function of every task."""
        functions = {LOAD_BATCH: self._load_streamed_batch, SAVE_CHECKPOINT: self._save_checkpoint}
        return self.get_functions() | functions | {SHUFFLE: self._shuffle_rows}

    def list_trace_inputs(self) -> list[Any]:
        """Return everything that the tasks read apart from the model, loss and optimizer."""
        settings = self.max_grad_norm, self.has_schedule_table
        return [self._get_sources(), self.loss, settings, self.leaves, self.networks]

    def update_validation_plan(self) -> bool:
        """Choose the validation batches for the current model. Return whether the tasks changed."""
        state, data, loader = self.state, self.validation_data, self.validation_loader
        if data is None:
            return False
        if loader:
            plan = ValidationPlan(loader.batch_size, loader.row_count, is_averaged=True)
        else:
            plan = plan_validation(self.model, self.loss_fn, data, state.batch_size)
        previous = state.validation_batch_size, self._sums_label_losses
        state.validation_row_count, state.validation_batch_size = data.row_count, plan.batch_size
        state.validation_divisor, state.is_validation_averaged = plan.divisor, plan.is_averaged
        self._sums_label_losses = plan.sums_label_losses
        if previous == (plan.batch_size, plan.sums_label_losses):
            return False
        has_indices = loader is not None or plan.batch_size < data.row_count
        self.validation_indices = np.zeros(plan.batch_size if has_indices else 0, np.int64)
        return True

    def read_validation_loader(self) -> None:
        """Draw the loader's row order or, if it is streamed, compute its losses. Never traced."""
        state, loader = self.state, self.validation_loader
        assert loader is not None
        if self.validation_data:
            loader.draw_row_order(self.validation_order)
            return
        state.validation_divisor = 0
        with self._use_eval_mode():
            for batch, row_count in iterate_batches(loader.loader):
                loss = compute_loss(self.model, self.loss_fn, batch)
                state.validation_loss_sum += loss.item() * row_count
                state.validation_divisor += row_count

    def set_networks(self, modules: list[Module]) -> None:
        """Register the `modules` that a plain function uses as its model."""
        children = {child for module in modules for child in module.children()}
        self.networks = [module for module in modules if module not in children]
        self.checkpoint.modules = self.networks + self._loss_modules

    def get_training_modes(self) -> dict[Module, bool]:
        """Return the `training` flag of every module in the model."""
        return {
            module: module.training for network in self.networks for module in network.modules()
        }

    def track_tensors(self) -> None:
        """Update the checkpoint and `leaves` with the current parameters, buffers and state."""
        self.checkpoint.track_tensors()
        # Frozen parameters are included, or an optimizer could keep applying their last gradient.
        self.leaves = list(dict.fromkeys(self._list_params() + self.leaves))
        self.add_leaves(self.checkpoint.weights)

    def add_leaves(self, tensors: Iterable[Tensor]) -> bool:
        """Add the leaves among `tensors` that require gradients. Return whether any was new."""
        previous_count = len(self.leaves)
        leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        self.leaves = list(dict.fromkeys(self.leaves + leaves))
        return len(self.leaves) > previous_count

    def _save_checkpoint(self) -> None:
        is_saved = self.checkpoint.save(get_target_slot(self.state))
        self.state.save_result = SAVED if is_saved else WEIGHTS_DIVERGED

    def _list_params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def _shuffle_rows(self) -> None:
        wrap_array(self.row_order).copy_(randperm(len(self.row_order)))

    def _load_streamed_batch(self) -> None:
        """Fetch a batch, and set `state.row_count` to an estimate that is exact at the last one."""
        state, loader = self.state, self.train_loader
        assert loader is not None
        if state.row_offset == 0:
            self._batches, self._batch_count = iterate_batches(loader.loader), loader.batch_count
        self._batch, state.batch_size = next(self._batches, (([], []), 0))
        state.row_count = state.row_offset + state.batch_size * max(self._batch_count, 1)
        self._batch_count -= 1

    def _run_step(self, source: BatchSource) -> None:
        losses = []

        def closure() -> Tensor:
            clear_grads(self.leaves, set_to_none=True)
            batch = source.load_batch() if source.data else self._batch
            loss = compute_loss(self.model, source.loss_fn, batch)
            losses.append(loss)
            if not (self._has_collected_leaves or thread_state.interpreter.is_tracing):
                self._has_collected_leaves = True
                self.add_leaves(collect_leaves(loss))
                clear_grads(self.leaves, set_to_none=True)
            loss.backward()
            if self.max_grad_norm is not None:
                clip_grad_norm_(self._list_params(), self.max_grad_norm)
            return loss

        with enable_grad():
            self.optimizer.step(closure)
        if not losses:
            raise TypeError(
                f"{type(self.optimizer).__name__}.step never called its closure, which computes "
                "the gradients. Begin it with `loss = closure()`, under enable_grad."
            )
        self._store_loss(losses[0])  # LBFGS calls the closure again after it moves the weights

    def _validate(self, source: BatchSource) -> None:
        with self._use_eval_mode():
            self._store_loss(compute_loss(self.model, source.loss_fn, source.load_batch()))

    @contextlib.contextmanager
    def _use_eval_mode(self) -> Iterator[None]:
        training_modes = self.get_training_modes()
        try:
            for network in self.networks:
                network.eval()
            with enable_grad():  # the loss may itself compute a derivative
                yield
        finally:
            set_training_modes(training_modes)

    def _store_loss(self, loss: Tensor) -> None:
        if thread_state.interpreter.is_tracing:
            wrap_array(self.loss).copy_(loss.detach().reshape(1))
        else:  # the ops above would add a fifth to a deferred step
            self.loss[0] = loss.item()


def _split_source(
    source: ArrayData | LoaderData | None,
) -> tuple[LoaderData | None, ArrayData | None]:
    return (source, source.arrays) if isinstance(source, LoaderData) else (None, source)


def set_training_modes(training_modes: dict[Module, bool]) -> None:
    """Restore each module's mode, parents first. A module may override `train`, so it is called."""
    for module, training in training_modes.items():
        if module.training != training:
            module.train(training)
    for module, training in training_modes.items():  # a later parent may reset a shared child
        module.training = training
