"""Captures one or more functions under one set of guards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..autograd import Tensor
from ..errors import WarmUpRequiredError
from ..random import Generator, get_current_generator
from .capture import Capture, FunctionTracer, make_dependencies
from .dependencies import Dependencies
from .dynamic_scalars import HyperparameterInputs
from .guards import Guard, GuardKind, GuardSet, make_guard
from .observer import CallChecks
from .reachability import find_reachable_objects

__all__ = ["CaptureSession", "find_reachable_objects"]


class CaptureSession:
    """The traces of `functions`, and the guards under which they are valid.

    Args:
        functions: callables with no arguments. All state is left as it was.
        roots: every user object that `functions` call or read, by its name in messages.
        call_checks: see `Observer`.
        after_run: called with the dependencies and the result's tensors after each traced run.

    Attributes:
        captures: one for each function.
        guard_set: the guards, except those on `hyperparameters`.
        tensors: the existing tensors that the traced code reached.
        guarded_arrays: the NumPy arrays that it reached, whose contents are guarded.
        hyperparameters: the optimizer settings that are inputs of the traces.
        invariant_arrays: their buffers, which change only in `hyperparameters.update_buffers`.
        local_array_ids: the ids of the arrays that each run creates anew.

    Raises:
        TraceError: if a replay could differ from a call.
        WarmUpRequiredError: if only the first call would differ.
    """

    def __init__(
        self,
        functions: Sequence[Callable[[], Any]],
        roots: Mapping[str, Any],
        call_checks: CallChecks = frozendict(),
        after_run: Callable[[Dependencies, list[Tensor]], None] | None = None,
    ) -> None:
        dependencies = make_dependencies(roots)
        if dependencies.has_user_code:  # placeholders must be in the groups before the code runs
            optimizers = find_reachable_objects(*roots.values()).optimizers
            roots = dict(roots) | {f"{type(x).__name__}#{n}": x for n, x in enumerate(optimizers)}
            dependencies = make_dependencies(roots) if optimizers else dependencies

        self.hyperparameters = HyperparameterInputs(dependencies.optimizers)

        def capture_functions() -> list[Capture]:
            options = roots, self.hyperparameters, call_checks, after_run
            return [FunctionTracer(f, *options).capture(dependencies) for f in functions]

        captures = None
        try:
            captures = capture_functions()
        except Exception as error:
            if not self.hyperparameters.slots or isinstance(error, WarmUpRequiredError):
                raise
        if captures is None:  # the code may need the values of the settings, so they are constants
            self.hyperparameters = HyperparameterInputs([])
            captures = capture_functions()
        self.captures = captures

        self.tensors = dependencies.tensors
        self.guarded_arrays = [array for array, _ in dependencies.arrays]
        self.used_names = dependencies.used_names
        self.called_names = dependencies.called_names
        self.has_opaque_code = dependencies.has_opaque_code
        self.uses_cached_functions = bool(dependencies.cached_code_ids)
        self.has_user_code = dependencies.has_user_code
        self.inspects_tensor_attributes = dependencies.inspects_tensor_attributes
        self.optimizers = dependencies.optimizers
        self.invariant_arrays = self.hyperparameters.get_buffers()
        self.local_array_ids = set().union(*(found.local_array_ids for found in self.captures))
        guards = _select_guards(dependencies, self.hyperparameters)
        instructions = (step for found in self.captures for step in found.trace.instructions)
        if any(isinstance(o, Generator) for step in instructions for o in step.options.values()):
            path = "the default generator"
            guards.append(make_guard(GuardKind.CALL, get_current_generator, None, path))
        self.guard_set = GuardSet(guards)


def _select_guards(
    dependencies: Dependencies, hyperparameters: HyperparameterInputs
) -> list[Guard]:
    """Return the guards of `dependencies`, except those on settings that are inputs."""
    inputs = {(GuardKind.ITEM, id(group), key) for group, key in hyperparameters.slots}
    return [guard for identity, guard in dependencies.guards.items() if identity not in inputs]
