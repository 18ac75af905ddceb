"""A built-in `optimizer.step()` as one native program. It runs at once: no write is deferred."""

import threading
from operator import is_
from typing import Any

from ...core import mutation_counter, next_sequence_number
from ...errors import TraceError
from ...methods import Tensor, VersionedDict
from ...optim import Optimizer
from . import policy
from .buffers import GradientBuffer
from .segment import run_eagerly
lazy from ...runtime.loader import load_executable
lazy from ...tracing.tracer import Tracer, get_root_array
lazy from ..dynamic_scalars import HyperparameterInputs

_MAX_PROGRAM_COUNT = (
    4  # for one optimizer, whose parameters may not all have gradients at each step
)


class UpdateCache:
    """The programs of one optimizer. It holds no reference to the optimizer itself.

    Attributes:
        eager_reason: why a step for which `run` returns False is not native.
    """

    def __init__(self) -> None:
        self._programs: list[_UpdateProgram] = []
        self._eager_step_count, self._threshold = 0, policy.COMPILE_THRESHOLD
        self.eager_reason = "an optimizer step had not yet recurred often enough"

    def run(self, optimizer: Optimizer, may_compile: bool) -> bool:
        """Update the parameters and return True, or do nothing if no program is valid."""
        for program in self._programs:
            if program.run(optimizer):
                return True
        self._eager_step_count += 1
        if not may_compile or self._eager_step_count <= self._threshold:
            return False
        # Wait a while for the backward pass to be native too, so that the two share buffers.
        grads = [param.raw_grad for group in optimizer.param_groups for param in group["params"]]
        if (
            GradientBuffer not in map(type, grads)
            and self._eager_step_count <= 1.25 * self._threshold
        ):
            return False
        self._eager_step_count, self._threshold = 0, 2 * self._threshold  # it may become stale
        try:
            with run_eagerly():
                program = _UpdateProgram(optimizer)
        except (TraceError, RuntimeError) as error:  # as for a rule that needs the loss
            self.eager_reason = f"{type(optimizer).__name__}.step: {error}"
            return False
        self._programs = [program, *self._programs][:_MAX_PROGRAM_COUNT]
        return program.run(optimizer)


def _list_settings(optimizer: Optimizer) -> list[Any]:
    settings: list[Any] = [optimizer.state, getattr(optimizer.rule, "__func__", None)]
    for group in optimizer.param_groups:
        settings += group, *group.values(), *group["params"]
    return settings


def _list_arrays(optimizer: Optimizer) -> list[Any]:
    """What the trace depends on that cannot change while the mutation counter stays the same."""
    items: list[Any] = []
    for group in optimizer.param_groups:
        for param in group["params"]:
            items += param.array, param.requires_grad
            for name, value in optimizer.state.get(param, {}).items():
                items += name, value.array if isinstance(value, Tensor) else value
    return items


def _find_gradient_buffer(param: Tensor) -> GradientBuffer:
    grad = param.raw_grad
    is_shareable = type(grad) is GradientBuffer and grad.thread_id == threading.get_ident()
    return grad if is_shareable else GradientBuffer(param.shape, param.dtype)


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


class _UpdateProgram:
    def __init__(self, optimizer: Optimizer) -> None:
        package = Optimizer.__module__.rpartition(".")[0]
        methods = optimizer.rule, optimizer.apply_rule
        if not all(getattr(method, "__module__", "").startswith(package) for method in methods):
            raise TraceError("a user's rule may read or change anything")
        states: list[Any] = [optimizer.state, *optimizer.state.values()]
        if not all(isinstance(state, VersionedDict) for state in states):
            raise TraceError("its state was replaced by a plain dict")
        optimizer.sync_state_dtypes()
        for group in optimizer.param_groups:
            for param in group["params"]:
                if param.raw_grad is not None and not optimizer.state[param]:
                    if optimizer.init_state(param, group):
                        raise TraceError("its state had been cleared")
        self._hyperparameters = HyperparameterInputs([optimizer])
        self._settings, self._arrays = _list_settings(optimizer), _list_arrays(optimizer)
        self._lists = [(value, value[:]) for value in self._settings if type(value) is list]
        self._lists = [
            pair for pair in self._lists if not any(isinstance(x, Tensor) for x in pair[0])
        ]
        self._version = mutation_counter.global_version
        params = [param for group in optimizer.param_groups for param in group["params"]]
        self._params_without_grad = [param for param in params if param.raw_grad is None]
        # The program reads each gradient where the backward program last left it, without a copy.
        self._gradients = [(p, _find_gradient_buffer(p)) for p in params if p.raw_grad is not None]
        for _, buffer in self._gradients:
            buffer.release()
        placeholders = {param: buffer.array for param, buffer in self._gradients}
        tracer = Tracer(allows_abstract=True, grad_placeholders=placeholders)
        with self._hyperparameters.use_placeholders(), tracer:
            optimizer.apply_rule(None)
        updated = [param for param in placeholders if param.requires_grad]
        states = [value for param in updated for value in optimizer.state[param].values()]
        written = [tensor for tensor in updated + states if isinstance(tensor, Tensor)]
        self._storages = [tensor.array_storage for tensor in written]
        self._written_roots = {id(get_root_array(tensor.array)) for tensor in written}
        inputs = self._hyperparameters.get_buffers()
        self._executable = load_executable(tracer.trace, invariant_arrays=inputs)
        self._executable.run_prologue()

    def run(self, optimizer: Optimizer) -> bool:
        if self._version != (version := mutation_counter.global_version):
            if not _are_identical(_list_arrays(optimizer), self._arrays):
                return False
            self._version = version
        settings = _list_settings(optimizer)
        if not (_are_identical(settings, self._settings) or self._refresh_settings(settings)):
            return False
        for setting, values in self._lists:  # such as betas
            if setting != values:
                return False
        for param in self._params_without_grad:
            if param.raw_grad is not None:
                return False
        for param, buffer in self._gradients:
            if (grad := param.raw_grad) is not buffer:
                if grad is None or id(get_root_array(grad.array)) in self._written_roots:
                    return False
                buffer.release()
                buffer.array[...] = grad.array
        self._executable.run()
        sequence_number = next_sequence_number()
        for storage in self._storages:
            storage.last_write = sequence_number
        return True

    def _refresh_settings(self, settings: list[Any]) -> bool:
        """Accept `settings` if they differ only in hyperparameters that are inputs of the trace."""
        input_ids = set(map(id, self._hyperparameters.values))
        if len(settings) != len(self._settings):
            return False
        if not all(
            new is old or id(old) in input_ids for new, old in zip(settings, self._settings)
        ):
            return False
        if not self._hyperparameters.update_buffers():
            return False
        self._settings = settings
        self._executable.run_prologue()
        return True
