"""Traces a function, and verifies that a replay would have the same effects."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..errors import TraceError, WarmUpRequiredError, get_user_source_location, make_trace_error
from ..random import Generator
from ..tracing import pytree
from ..tracing.ir import BufferView, Trace, TraceInstruction
from ..tracing.tracer import Tracer
from .access_guards import UnguardableError, UnresolvedImport
from .dependencies import Dependencies
from .dynamic_scalars import HyperparameterInputs
from .guards import MISSING, Guard, GuardKind, fingerprint_array, is_equal_value
from .observer import CallChecks, Observer


@dataclass
class Capture:
    """A trace that is valid while its guards are satisfied.

    The outputs of `trace` are the `result_count` tensors of the result, followed by the new
    gradients of `grad_tensors`.
    """

    trace: Trace
    local_array_ids: set[int]  # of the arrays that each run creates anew
    result_spec: pytree.TreeSpec
    result_count: int
    grad_tensors: list[Tensor]
    assigned_grads: dict[Tensor, Tensor | None]  # `.grad` is set to None or to an existing tensor
    grad_inputs: dict[Tensor, np.ndarray | None]  # the buffer of each `.grad` that is read first


def make_dependencies(roots: Mapping[str, Any]) -> Dependencies:
    try:
        return Dependencies(roots.items())
    except UnguardableError as error:
        raise error.to_trace_error(get_user_source_location()) from None


class FunctionTracer:
    """Traces one function. Tensors, random streams and Python state are left as they were.

    Args:
        function: takes no arguments.
        roots: the objects that `function` uses, by their names in messages.
        hyperparameters: the optimizer settings that are inputs of the trace.
        call_checks: see `Observer`.
        after_run: called with the dependencies after each run, before the check for side effects.
    """

    def __init__(
        self,
        function: Callable[[], Any],
        roots: Mapping[str, Any],
        hyperparameters: HyperparameterInputs,
        call_checks: CallChecks,
        after_run: Callable[[Dependencies, Any], None] | None,
    ) -> None:
        self._function, self._roots, self._hyperparameters = function, roots, hyperparameters
        self._call_checks, self._after_run = call_checks, after_run
        self._grad_buffers: dict[Tensor, np.ndarray] = {}
        self._allows_abstract_values = True
        self._last_location: tuple[str, int] | None = None

    def capture(self, dependencies: Dependencies) -> Capture:
        """Trace user code twice and compare, to find the arrays and tensors that a run creates."""
        runs = []
        for _ in range(2 if dependencies.has_user_code else 1):
            runs.append(self._run(dependencies))
            if changes := dependencies.find_changes():
                raise self._make_side_effect_error(dependencies, changes)
        (first, first_spec), (tracer, result_spec) = runs[0], runs[-1]
        trace = tracer.trace
        local_array_ids = set() if tracer is first else _compare_traces(trace, first.trace)
        if not is_equal_value(result_spec, first_spec):
            raise make_trace_error(
                get_user_source_location(),
                "the step returns a different Python value each time.",
                "Return only tensors.",
            )

        result_count = len(trace.outputs)
        final_grads = {t: grad for t, grad in tracer.final_grads.items() if t in first.final_grads}
        new_grads, assigned_grads = {}, {}
        for tensor, grad in final_grads.items():
            if grad is tracer.initial_grads.get(tensor, MISSING):
                continue
            is_existing = tracer is not first and grad is first.final_grads[tensor]
            if grad is None or is_existing:
                assigned_grads[tensor] = grad
            else:
                new_grads[tensor] = grad
        if len({id(grad.array) for grad in new_grads.values()}) < len(new_grads):
            raise make_trace_error(
                get_user_source_location(),
                "the step assigns one new tensor to the .grad of several tensors.",
                "Give each a copy, with .clone().",
            )
        trace.outputs += [tracer.get_operand(grad.array) for grad in new_grads.values()]
        grad_inputs = {
            t: self._grad_buffers.get(t) for t in tracer.initial_grads if t in final_grads
        }
        return Capture(
            trace,
            local_array_ids,
            result_spec,
            result_count,
            list(new_grads),
            assigned_grads,
            grad_inputs,
        )

    def _run(
        self, dependencies: Dependencies, watched_guard: Guard | None = None
    ) -> tuple[Tracer, pytree.TreeSpec]:
        """Trace the function once. If that raises, Python state is restored."""
        while True:
            tracer = Tracer(
                allows_abstract=self._allows_abstract_values, grad_placeholders=self._grad_buffers
            )
            observer = Observer(dependencies, self._call_checks, watched_guard)
            try:
                with self._hyperparameters.use_placeholders(), tracer:
                    is_observed = dependencies.has_user_code
                    result = observer.run(self._function) if is_observed else self._function()
                    tensors: list[Tensor] = []
                    result_spec = pytree.flatten_result(result, tensors)
                    tracer.trace.outputs = [tracer.get_operand(tensor.array) for tensor in tensors]
                if errors := _find_shared_writes(tracer.trace, dependencies):
                    raise errors[0]
                if self._after_run:
                    self._after_run(dependencies, tensors)
                return tracer, result_spec
            except BaseException as error:
                _find_shared_writes(tracer.trace, dependencies)
                dependencies.restore_state()
                if isinstance(error, UnresolvedImport):
                    with contextlib.suppress(Exception):  # the traced code may handle the error
                        error.args[0]()
                elif tracer.has_abstract_values and isinstance(error, Exception):
                    self._allows_abstract_values = False  # their zeros may have caused the error
                else:
                    raise
            finally:
                self._last_location = observer.location

    def _make_side_effect_error(
        self, dependencies: Dependencies, changes: list[Guard]
    ) -> TraceError:
        """Undo `changes`, and return an error that names the line that made the first one."""
        try:
            is_warm_up = all(map(_is_initialization, changes)) and self._is_steady_state()
            dependencies.restore_state()
            self._run(dependencies, watched_guard=changes[0])
        finally:
            dependencies.restore_state()
        suggestion = (
            "Write .copy_(values) under no_grad instead of .data = values."
            if changes[0].key == "array"
            else "Keep what changes in a tensor and update it in place, draw random numbers with "
            "this library, and do the rest (schedulers, logging) outside the step."
        )
        error = make_trace_error(
            self._last_location or get_user_source_location(),
            f"the step changes {changes[0].path}, which is Python state, so a replay could not "
            "repeat that.",
            suggestion,
        )
        return WarmUpRequiredError(*error.args) if is_warm_up else error

    def _is_steady_state(self) -> bool:
        """Return whether another run, from the current state, changes nothing."""
        try:
            self._run(dependencies := make_dependencies(self._roots))
        except Exception:
            return False
        is_steady = not dependencies.find_changes()
        dependencies.restore_state()
        return is_steady


def _is_initialization(change: Guard) -> bool:
    """Return whether `change` adds an entry or replaces None, as lazy initialization does."""
    is_structural = change.kind in (GuardKind.LENGTH, GuardKind.ELEMENTS, GuardKind.CONTAINS)
    return is_structural or any(change.expected is value for value in (None, MISSING, True, False))


def _find_shared_writes(trace: Trace, dependencies: Dependencies) -> list[TraceError]:
    """Return an error for each tensor write to memory that the step also uses through NumPy."""
    errors = []
    for array, path in dependencies.arrays:
        for step in trace.instructions:
            target = step.inputs[0] if step.output is None else None
            if isinstance(target, np.ndarray) and np.may_share_memory(target, array):
                # The tracer has undone the write, and the backup may be from after it.
                dependencies.array_backups.pop(id(array), None)
                problem = (
                    f"the step writes to a tensor that shares its memory with the NumPy array "
                    f"{path}, and a replay cannot repeat what NumPy reads from it."
                )
                suggestion = "Use only the tensor inside the step."
                errors.append(make_trace_error(step.source_location, problem, suggestion))
    return errors


def _compare_traces(trace: Trace, other: Trace) -> set[int]:
    """Raise if two runs differ. Return the ids of equal arrays that each run created anew."""
    local_array_ids: set[int] = set()

    def is_equivalent(left: Any, right: Any) -> bool:
        if isinstance(left, BufferView) and isinstance(right, BufferView):
            return (left.buffer.number, *left[1:]) == (right.buffer.number, *right[1:])
        if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
            if left is right or left.__array_interface__ == right.__array_interface__:
                return True
            local_array_ids.add(id(left))
            return fingerprint_array(left) == fingerprint_array(right)
        if isinstance(left, tuple | list) and type(left) is type(right):
            return len(left) == len(right) and all(map(is_equivalent, left, right))
        if pytree.is_immutable(left) or isinstance(left, Generator):
            return is_equal_value(left, right)
        return left is right or repr(left) == repr(right)

    def is_same_instruction(left: TraceInstruction, right: TraceInstruction) -> bool:
        return left.op.name == right.op.name and is_equivalent(
            (left.inputs, list(left.options.items())), (right.inputs, list(right.options.items()))
        )

    pairs = zip(trace.instructions, other.instructions)
    mismatch = next((left for left, right in pairs if not is_same_instruction(left, right)), None)
    if (
        mismatch
        or len(trace.instructions) != len(other.instructions)
        or not is_equivalent(trace.outputs, other.outputs)
    ):
        raise make_trace_error(
            mismatch.source_location if mismatch else get_user_source_location(),
            "two runs from the same state executed different operations, so the step depends on "
            "something other than its tensors.",
            "Draw random numbers with this library, and pass changing values as arguments.",
        )
    return local_array_ids
