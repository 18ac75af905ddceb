"""One trace of a compiled function, with the code that copies its inputs and results."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..core import next_sequence_number, sort_topologically, thread_state, wrap_array
from ..methods import LazyGradient
from ..runtime.loader import load_executable
from ..tracing import pytree
from ..tracing.aliasing import AddressRanges
from ..tracing.ir import BufferView
from ..tracing.tracer import get_root_array
from .arguments import ArgumentError, InputKind, InputSpec, Placeholders, get_input_array
from .dependencies import Dependencies
from .dynamic_scalars import check_conditions
from .guards import compile_guarded_function
from .session import CaptureSession

type FlagAssignment = tuple[Any, str, bool]  # an object, the name of its flag, and the new value

# Tensor methods whose results depend on strides, and on the storage, which an input does not share.
_STRIDE_NAMES = {"is_contiguous", "stride", "view", "view_as", "as_strided"}
_COPY_OR_VIEW_NAMES = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}
_STORAGE_NAMES = {"_base", "_version", "data_ptr", "is_set_to", "storage_offset"}


class CompiledVariant:
    """Inputs are copied into buffers that the program is bound to. Other memory is used in place.

    Args:
        function: the function to trace, in the current gradient mode.
        tree_spec, inputs: the result of `describe_arguments`.

    Attributes:
        is_differentiable: whether the caller could send a gradient into a result.
        last_call_index: the latest call that used it, for its cache.
    """

    def __init__(
        self, function: Callable[..., Any], tree_spec: pytree.TreeSpec, inputs: list[Any]
    ) -> None:
        self._grad_enabled, self._call_count = thread_state.grad_enabled, 0
        placeholders, start_time = Placeholders(function, tree_spec, inputs), next_sequence_number()
        self._buffers, self._conditions = placeholders.buffers, placeholders.conditions
        indices = {id(value): index for index, value in enumerate(placeholders.values)}
        self.is_differentiable, self.last_call_index = False, 0
        self._flag_assignments: list[FlagAssignment] = []

        def after_run(dependencies: Dependencies, results: list[Tensor]) -> None:
            self.is_differentiable = any(
                id(leaf) in indices or dependencies.is_tracked(leaf)
                for result in results
                for leaf in _find_live_leaves(result)
            )
            # Steps often begin with `model.train()` or freeze a model. A replay repeats that.
            self._flag_assignments = _revert_flags(dependencies.flags)

        self._session = session = CaptureSession(
            self._get_traced_functions(placeholders),
            placeholders.roots,
            placeholders.call_checks,
            after_run,
        )
        if session.used_names & _STORAGE_NAMES and any(isinstance(x, Tensor) for x in inputs):
            raise ArgumentError(InputKind.TENSOR)
        capture = session.captures[-1]
        self.executable = executable = load_executable(
            capture.trace,
            invariant_arrays=session.invariant_arrays,
            local_array_ids=session.local_array_ids,
        )
        executable.run_prologue()
        self._result_spec = capture.result_spec
        self._results = executable.outputs[: capture.result_count]

        # Below, a placeholder is replaced by the index of its input.
        def get_index(tensor: Any) -> Any:
            return indices.get(id(tensor), tensor)

        new_grads = map(LazyGradient, executable.outputs[capture.result_count :])
        grads = [*zip(capture.grad_tensors, new_grads), *capture.assigned_grads.items()]
        grads = [(get_index(tensor), get_index(grad)) for tensor, grad in grads]
        self._grads = [pair for pair in grads if int not in map(type, pair)]
        self._input_grads = [pair for pair in grads if int in map(type, pair)]
        self._grad_inputs = [(get_index(t), buffer) for t, buffer in capture.grad_inputs.items()]
        self._input_flags = [
            (index, placeholder.requires_grad)
            for index, (placeholder, value) in enumerate(zip(placeholders.values, inputs))
            if isinstance(value, Tensor) and placeholder.requires_grad != value.requires_grad
        ]
        if any(type(t) is int and not inputs[t].is_leaf for t, _ in self._input_grads):
            raise ArgumentError(InputKind.TENSOR)

        written, buffers = AddressRanges(executable.written_arrays), AddressRanges(self._buffers)
        self._written_indices = [i for i, x in enumerate(self._buffers) if written.overlaps(x)]
        self._bound_memory = AddressRanges(filter(buffers.is_disjoint, executable.bound_arrays))
        targets = (step.inputs[0] for step in capture.trace.instructions if step.output is None)
        roots = (get_root_array(target) for target in targets if isinstance(target, np.ndarray))
        self._written_roots = {id(root): root for root in roots}
        self._captured_ids = set(map(id, session.tensors))
        states = (state for optimizer in session.optimizers for state in optimizer.state.values())
        state_ids = {id(x) for state in states if isinstance(state, dict) for x in state.values()}
        # The time of a write is not enough, since another thread may have made it.
        self._written_storages = [
            tensor.array_storage
            for tensor in session.tensors
            if tensor.array_storage.last_write > start_time
            and id(tensor) not in state_ids
            and id(get_root_array(tensor.array)) in self._written_roots
        ]
        self._has_side_effects = bool(
            self._input_grads or self._grad_inputs or self._input_flags or self._written_indices
        )
        (_, _, positional), (_, keywords, _) = tree_spec[2]
        self._float_indices = [i for i, value in enumerate(inputs) if isinstance(value, float)]
        self._can_use_fast_path = (
            not (keywords or self._has_side_effects or session.inspects_tensor_attributes)
            and not self._conditions
            and len(positional) == len(inputs)
            and all(_is_plain_input(child_spec) for child_spec in positional)
        )

    def _get_traced_functions(self, placeholders: Placeholders) -> list[Callable[[], Any]]:
        """Return the functions to trace under one set of guards. The last is compiled."""
        return [placeholders.call_function]

    def get_fast_path(self) -> Callable[[tuple[Any, ...]], Any] | None:
        """Return all checks and `run` as one generated function of the positional arguments.

        It exists for repeated calls with only floats and tensors that do not require grad. It
        returns GUARD_FAILURE, with no effect, for a call that this variant does not match.
        """
        self._call_count += 1
        return self._fast_path if self._can_use_fast_path and self._call_count > 2 else None

    @functools.cached_property
    def _fast_path(self) -> Callable[[tuple[Any, ...]], Any]:
        session, executable = self._session, self.executable
        namespace: dict[str, Any] = {
            "Tensor": Tensor,
            "thread_state": thread_state,
            "get_root_array": get_root_array,
            "written_roots": self._written_roots,
            "captured_tensors": set(session.tensors),
            "settings": session.hyperparameters.values,
            "run": executable.run,
            "entry": executable.entry,
            "make_error": executable.make_error,
        }
        # Strides decide whether `contiguous` or `reshape` copies, which only a write can reveal.
        writes = (step for step in session.captures[0].trace.instructions if step.output is None)
        depends_on_strides = session.used_names & _STRIDE_NAMES or (
            session.used_names & _COPY_OR_VIEW_NAMES
            and any(type(step.inputs[0]) is BufferView for step in writes)
        )
        failures = [f"thread_state.grad_enabled is not {self._grad_enabled}"]
        for n, buffer in enumerate(self._buffers):
            namespace |= {f"buffer{n}": buffer, f"dtype{n}": buffer.dtype}
            if n in self._float_indices:
                failures.append(f"type(a{n} := t{n}) is not float")
                continue
            failures += [
                f"type(t{n}) is not Tensor or t{n}.requires_grad",
                f"(a{n} := t{n}.array).shape != {buffer.shape} or a{n}.dtype is not dtype{n}",
            ]
            if depends_on_strides or not buffer.flags.c_contiguous:
                failures.append(f"a{n}.strides != {buffer.strides}")
            if session.has_user_code:  # which may compare tensors by identity
                failures.append(f"t{n} in captured_tensors")
                failures += [
                    f"t{n} is t{m}" for m in range(n) if self._buffers[m].shape == buffer.shape
                ]
            if self._written_roots:
                root = f"a{n} if (b := a{n}.base) is None else get_root_array(b)"
                failures.append(f"id({root}) in written_roots")
        for n, (group, key) in enumerate(session.hyperparameters.slots):
            namespace |= {f"group{n}": group, f"setting{n}": key}
            failures.append(f"group{n}[setting{n}] is not settings[{n}]")
        arguments = "".join(f"t{n}, " for n in range(len(self._buffers)))
        checks = [f"[{arguments}] = args", *(f"if {x}: return GUARD_FAILURE" for x in failures)]
        checks += session.guard_set.emit_source(namespace)
        body = [f"buffer{n}[...] = a{n}" for n in range(len(self._buffers))]
        if executable.thread_count == 1:  # inlines `Executable.run`
            body.append(f"if failure := entry({executable.address}, 0): raise make_error(failure)")
        else:
            body.append("run()")
        body += self._emit_epilogue(namespace)
        return compile_guarded_function("args", checks, body, namespace)

    def prepare(self, inputs: Sequence[Any]) -> bool:
        """Return whether this variant is valid for `inputs`, and update its hyperparameters."""
        for owner, buffer in self._grad_inputs:
            if (_resolve_index(owner, inputs).raw_grad is None) != (buffer is None):
                return False
        if self._session.guard_set.check() is not True:
            return False
        if self._session.hyperparameters.has_changed():
            if not self._session.hyperparameters.update_buffers():
                return False
            self.executable.run_prologue()
        if self._conditions:
            for index in self._float_indices:
                self._buffers[index][()] = inputs[index]
            return check_conditions(self._conditions)
        return True

    def describe_failure(self) -> str:
        """Return why `prepare` returned False."""
        for guard in self._session.guard_set.guards:
            if not guard.is_satisfied():
                return f"{guard.path} changed"
        if self._session.hyperparameters.has_changed():
            return "an optimizer's setting became zero, or stopped being a float"
        if not check_conditions(self._conditions):
            return "a comparison of a float argument changed its result"
        return "a .grad that it reads was set or cleared"

    def has_aliased_inputs(self, inputs: Sequence[Any]) -> bool:
        """Return whether copying `inputs` would hide their identity, or memory that is written."""
        if not self._captured_ids.isdisjoint(map(id, inputs)):
            return True
        if not self._written_roots:
            return False
        arrays = {
            i: getattr(x, "array", x) for i, x in enumerate(inputs) if not isinstance(x, float)
        }
        if not self._written_roots.keys().isdisjoint(map(id, map(get_root_array, arrays.values()))):
            return True
        if not self._written_indices:
            return False
        return any(
            self._bound_memory.overlaps(arrays[index])
            or AddressRanges(x for i, x in arrays.items() if i != index).overlaps(arrays[index])
            for index in self._written_indices
        )

    def has_aliased_grads(self, inputs: Sequence[Any]) -> bool:
        """Return whether a `.grad` that is copied in shares memory with anything that is used."""
        if not self._grad_inputs:
            return False
        grads = [_resolve_index(owner, inputs).raw_grad for owner, _ in self._grad_inputs]
        arrays = [grad.array for grad in grads if isinstance(grad, Tensor)]
        if any(id(get_root_array(array)) in self._captured_root_ids for array in arrays):
            return True
        arrays += [get_input_array(x) for x in inputs if not isinstance(x, float)]
        if len({id(get_root_array(array)) for array in arrays}) == len(arrays):
            return False
        grad_count = sum(isinstance(grad, Tensor) for grad in grads)
        pairs = ((x, y) for n, x in enumerate(arrays[:grad_count]) for y in arrays[n + 1 :])
        return any(itertools.starmap(np.may_share_memory, pairs))

    @functools.cached_property
    def _captured_root_ids(self) -> set[int]:
        return {id(get_root_array(tensor.array)) for tensor in self._session.tensors}

    def _copy_inputs(self, inputs: Sequence[Any]) -> None:
        for buffer, value in zip(self._buffers, inputs):
            buffer[...] = getattr(value, "array", value)

    def run(self, inputs: Sequence[Any]) -> Any:
        self._copy_inputs(inputs)
        if self._has_side_effects:
            self._run_with_side_effects(inputs)
        else:
            self.executable.run()
        return self._run_epilogue()

    def _emit_epilogue(self, namespace: dict[str, Any]) -> list[str]:
        """Return statements that record the writes, set gradients and flags, and return copies."""
        namespace |= {
            "next_sequence_number": next_sequence_number,
            "wrap_array": wrap_array,
            "unflatten_result": pytree.unflatten_result,
            "result_spec": self._result_spec,
        }
        lines = ["time = next_sequence_number()"] if self._written_storages else []
        for n, storage in enumerate(self._written_storages):
            namespace[f"storage{n}"] = storage
            lines.append(f"storage{n}.last_write = time")
        for n, (tensor, grad) in enumerate(self._grads):
            namespace |= {f"tensor{n}": tensor, f"grad{n}": grad}
            lines.append(f"tensor{n}.raw_grad = grad{n}")
        for n, (owner, name, value) in enumerate(self._flag_assignments):
            namespace[f"owner{n}"] = owner
            lines.append(f"owner{n}.{name} = {bool(value)}")
        namespace["results"] = self._results
        copies = ", ".join(f"wrap_array(results[{n}].copy())" for n in range(len(self._results)))
        if self._result_spec == (pytree.LEAF, None, pytree.LEAF):
            return [*lines, f"return {copies}"]
        return [*lines, f"return unflatten_result(result_spec, iter([{copies}]))"]

    @functools.cached_property
    def _run_epilogue(self) -> Callable[[], Any]:
        namespace: dict[str, Any] = {}
        return compile_guarded_function("", ["pass"], self._emit_epilogue(namespace), namespace)

    def _run_with_side_effects(self, inputs: Sequence[Any]) -> None:
        """Run a program that reads existing gradients or changes its arguments."""
        grads = [
            (_resolve_index(owner, inputs).grad, buffer)
            for owner, buffer in self._grad_inputs
            if buffer is not None
        ]
        targets = [
            (x.get_writable_array() if isinstance(x := inputs[i], Tensor) else x, self._buffers[i])
            for i in self._written_indices
        ]
        for grad, buffer in grads:
            buffer[...] = grad.array
        self.executable.run()
        targets += [(g.array, buffer) for g, buffer in grads if id(buffer) in self._written_roots]
        for array, buffer in targets:
            array[...] = buffer
        for index, requires_grad in self._input_flags:
            inputs[index].requires_grad = requires_grad
        for owner, grad in self._input_grads:
            _resolve_index(owner, inputs).raw_grad = (
                wrap_array(grad.array.copy())
                if isinstance(grad, LazyGradient)
                else _resolve_index(grad, inputs)
            )


def detach_result(result: Any) -> Any:
    """Return the `result` of an untraced call as a replay would: as copies, outside the graph."""

    def detach_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or (leaf.requires_grad and _find_live_leaves(leaf)):
            return leaf
        return wrap_array(leaf.array.copy())

    if type(result) is Tensor:
        return detach_leaf(result)
    return pytree.unflatten_tree(pytree.flatten_tree(result, detach_leaf), lambda leaf: leaf)


def _resolve_index(value: Any, inputs: Sequence[Any]) -> Any:
    return inputs[value] if type(value) is int else value


def _is_plain_input(tree_spec: pytree.TreeSpec) -> bool:
    spec = tree_spec[2]
    return isinstance(spec, InputSpec) and spec.kind != InputKind.ARRAY and not spec.requires_grad


def _find_live_leaves(result: Tensor) -> list[Tensor]:
    """Return the leaves of `result`, unless backward freed its graph or an update outdated it."""
    nodes = sort_topologically([result.grad_fn]) if result.grad_fn else []
    edges = [(node, leaf) for node in nodes for leaf in node.parents if isinstance(leaf, Tensor)]
    is_freed = any(node.is_freed for node in nodes)
    if is_freed or any(
        leaf.array_storage.last_write > node.sequence_number for node, leaf in edges
    ):
        return []
    return [leaf for _, leaf in edges]


def _revert_flags(original_flags: list[FlagAssignment]) -> list[FlagAssignment]:
    """Restore `original_flags`, and return the assignments that had changed them."""
    assignments = []
    for owner, name, original in original_flags:
        if (value := getattr(owner, name)) != original and getattr(owner, "grad_fn", None) is None:
            assignments.append((owner, name, value))
            setattr(owner, name, original)
    return assignments
