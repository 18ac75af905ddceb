"""The two ways to run the epoch loop: eagerly, and on the compiled engine."""

import contextlib
from typing import Any

import numpy as np

from ..buffers import get_address
from ..core import copy_ignore_fp_context, next_sequence_number, wrap_array
from ..random import get_current_generator
from .epoch_loop import PARTIAL_STEP, PARTIAL_VALIDATE, SHUFFLE, STEP, run_epochs
from .schedule import MAX_LOOKAHEAD, Schedule
from .tasks import TrainingTasks
lazy from ..execution.dynamic_scalars import HyperparameterInputs
lazy from ..execution.guards import is_equal_value
lazy from ..execution.session import CaptureSession
lazy from ..execution.trace_cache import BoundPrograms, CacheLookup, TraceCache
lazy from ..kernels import native
lazy from ..runtime.loader import load_executable_group, pause_garbage_collector
lazy from ..runtime.shuffle import make_shuffle_program
lazy from ..runtime.thread_pool import ThreadCountTuner, pool


class EagerRunner:
    """Calls the task functions from Python. It also defines the interface of a runner."""

    is_compiled = False
    thread_tuner: ThreadCountTuner | None = None

    def __init__(self, tasks: TrainingTasks) -> None:
        self._tasks, tasks.padding = tasks, None
        self._functions = tasks.get_eager_functions()

    def run_epochs(self) -> None:
        """Run the epoch loop up to the limits in the tasks' state."""
        arguments = self._functions, None, None, None, self._tasks.state, *self._tasks.loop_arrays
        copy_ignore_fp_context().run(run_epochs, *arguments)

    def load_schedule(self, schedule: Schedule, count: int) -> list[float]:
        """Precompute up to `count` steps of `schedule` for the loop, and return their rates."""
        return []

    def sync_to_tensors(self) -> None:
        """Bring the tensors and their gradients up to date, before user code reads them."""

    def sync_from_tensors(self) -> bool:
        """Pick up what user code has changed. Return False if a new runner is needed."""
        self._tasks.track_tensors()
        return True

    def sync_hyperparameters(self) -> bool:
        """Like `sync_from_tensors`, if only the optimizer's parameter groups can have changed."""
        return True


class CompiledRunner:
    """Runs the traced tasks natively. It has the methods of EagerRunner.

    Small parameters are packed into one buffer, so their tensors are stale until `sync_to_tensors`.

    Args:
        tasks: the tasks of the run.
        needs_guards: whether user code will run between calls, followed by `sync_from_tensors`.
        user_cache: see `CacheLookup`.
    """

    is_compiled = True

    def __init__(
        self, tasks: TrainingTasks, needs_guards: bool, user_cache: TraceCache | None
    ) -> None:
        self._tasks, self._generator, optimizer = tasks, get_current_generator(), tasks.optimizer
        roots = {"model": tasks.model, "loss_fn": tasks.loss_fn, "optimizer": optimizer}
        roots["optimizer.step"] = optimizer.step
        roots["model.eval"] = getattr(tasks.model, "eval", None)
        if hasattr(optimizer, "state_dtypes"):
            optimizer.sync_state_dtypes()
        tasks.update_padding()
        bound = None
        with pause_garbage_collector():
            if tasks.padding:
                with contextlib.suppress(Exception):  # it recurs below, with the shapes of the data
                    bound = self._load_programs(roots, needs_guards, None)
            if bound is None:  # only tracing finds the guards of user code
                tasks.padding, user_cache = None, None if needs_guards else user_cache
                bound = self._load_programs(roots, needs_guards, user_cache)
        assert bound is not None
        self._group, self._hyperparameters, self._grad_tensors = group, hyperparameters, _ = bound
        inputs = {(id(settings), key) for settings, key in hyperparameters.slots}
        self._constant_settings = [
            (settings, key, value)
            for settings in optimizer.param_groups
            for key, value in settings.items()
            if (id(settings), key) not in inputs
        ]
        self.thread_tuner = ThreadCountTuner(group.thread_count) if group.thread_count > 1 else None
        # A padded step also serves the last batch, if that has no program.
        program_addresses = np.full(PARTIAL_VALIDATE + 1, group.executables[STEP].address, np.int64)
        for task, executable in group.executables.items():
            program_addresses[task] = executable.address
        if tasks.state.is_shuffled:
            self._shuffle_program = make_shuffle_program(tasks.row_order, self._generator)
            program_addresses[SHUFFLE] = get_address(self._shuffle_program)
        row_count = MAX_LOOKAHEAD if tasks.has_schedule_table else 0
        self._schedule_table = np.empty((row_count, len(hyperparameters.array)))
        # The copy table holds the addresses of these arrays, which a callback could replace.
        self._checkpoint_sources = {tensor: tensor.array for tensor in tasks.checkpoint.tensors}
        self._loop = native.bind_loop(
            run_epochs,
            program_addresses,
            tasks.checkpoint.build_copy_table(group.get_live_array),
            self._schedule_table,
            hyperparameters.array,
            tasks.state,
            *tasks.loop_arrays,
        )
        self._are_tensors_stale = False
        group.run_prologue()

    def _load_programs(
        self, roots: dict[str, Any], needs_guards: bool, user_cache: TraceCache | None
    ) -> BoundPrograms | None:
        """Find the tasks in the cache, or compile them. Return None for padded user code."""
        tasks, functions = self._tasks, self._tasks.get_functions()
        inputs = [*roots.values(), *tasks.list_trace_inputs()]
        lookup = CacheLookup(inputs, HyperparameterInputs([tasks.optimizer]), user_cache)
        if tasks.padding and lookup.key is None:
            return None
        if bound := lookup.load():
            if needs_guards:
                self._guards = CaptureSession([], roots).guard_set
            return bound
        session = CaptureSession(list(functions.values()), roots)
        if has_new_leaves := tasks.add_leaves(session.tensors):  # the trace must clear their grads
            session = CaptureSession(list(functions.values()), roots)
        captures, self._guards = dict(zip(functions, session.captures)), session.guard_set
        tables = np.zeros((0, 0), np.int64), np.zeros((0, 0)), np.zeros(0)
        native.prefetch_loop(run_epochs, *tables, tasks.state, *tasks.loop_arrays)
        varying_arrays = [tasks.batch_indices, tasks.validation_indices]
        varying_arrays += [tasks.padding.row_offset] if tasks.padding else []
        varying_arrays += [session.hyperparameters.array] if tasks.has_schedule_table else []
        group = load_executable_group(
            {task: capture.trace for task, capture in captures.items()},
            varying_arrays=varying_arrays,
            packed_traces=functions.keys() & {STEP, PARTIAL_STEP},
            local_array_ids=session.local_array_ids,
        )
        grad_tensors = {task: capture.grad_tensors for task, capture in captures.items()}
        bound = BoundPrograms(group, session.hyperparameters, grad_tensors)
        if not has_new_leaves:
            lookup.store(bound, session)
        return bound

    def run_epochs(self) -> None:
        state, self._are_tensors_stale = self._tasks.state, True
        checkpoint_epoch = state.checkpoint_epoch
        thread_count = self.thread_tuner.thread_count if self.thread_tuner else 1
        # A schedule overwrites the buffers, and `update_buffers` expects its own last values.
        hyperparameters = self._hyperparameters.array.copy()
        failure = pool.run(self._loop.entry, self._loop.address, thread_count)
        self._hyperparameters.array[:] = hyperparameters
        if state.checkpoint_epoch != checkpoint_epoch:
            self._tasks.checkpoint.save_state_entries(state.checkpoint_slot)
        if failure:
            raise self._group.make_error(failure)

    def load_schedule(self, schedule: Schedule, count: int) -> list[float]:
        return schedule.run_ahead(count, self._hyperparameters, self._schedule_table)

    def sync_to_tensors(self) -> None:
        if not self._are_tensors_stale:
            return
        self._group.store_parameters()
        self._are_tensors_stale = False  # only now, so that a store interrupted by Ctrl-C is redone
        tasks, sequence_number = self._tasks, next_sequence_number()
        for leaf in tasks.leaves:
            leaf.raw_grad, leaf.array_storage.last_write = None, sequence_number
        is_epoch_boundary = tasks.state.row_offset % tasks.state.row_count == 0
        last_task = (
            PARTIAL_STEP if is_epoch_boundary and PARTIAL_STEP in self._grad_tensors else STEP
        )
        grads = self._group.executables[last_task].outputs
        for tensor, grad in zip(self._grad_tensors[last_task], grads):
            tensor.raw_grad = wrap_array(grad.copy())

    def sync_from_tensors(self) -> bool:
        if self._tasks.padding and not self._tasks.padding.is_current():
            self._tasks.allows_padding = False
            return False
        is_valid = (
            self._guards.check() is True
            and get_current_generator() is self._generator
            and self._hyperparameters.update_buffers()
            and all(tensor.array is array for tensor, array in self._checkpoint_sources.items())
            and self._group.load_parameters()
        )
        if is_valid:
            self._group.run_prologue()
        return is_valid

    def sync_hyperparameters(self) -> bool:
        is_valid = all(
            is_equal_value(group.get(key), value) for group, key, value in self._constant_settings
        )
        if is_valid := is_valid and self._hyperparameters.update_buffers():
            self._group.run_prologue()
        return is_valid
