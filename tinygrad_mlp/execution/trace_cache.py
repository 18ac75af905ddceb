"""Binds the programs that were compiled for some objects to others with the same structure.

Folds, restarts and repeated calls of `fit` run the same code on other arrays. If all of it is the
library's, an equal `TraceKey` proves that the traces are equal, in any later call. User code also
depends on globals, so its entries keep their guards, and last only as long as the caller's cache.
"""

import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..autograd import Tensor
from ..buffers import get_address, view_at
from ..compiler.program import ProgramGroup
from ..random import Generator, get_current_generator
from ..runtime import program_cache
from ..runtime.loader import ExecutableGroup
from ..tracing.aliasing import AddressRanges
from ..tracing.ir import BUILTIN_OPS, BufferView, TraceInstruction
from .dynamic_scalars import HyperparameterInputs
from .guards import GuardSet
from .reachability import find_reachable_objects
from .session import CaptureSession
from .snapshots import get_instance_dict
from .trace_key import TraceKey, UncacheableError

MAX_CONSTANT_BYTES = 4096  # of an array that the library's code creates, which an entry keeps
_IDENTITY_FUNCTIONS = ("id", "hash", "repr")  # they distinguish objects of equal structure

type TraceCache = dict[tuple[Any, ...], _Entry]
_library_cache: TraceCache = program_cache.entries_by_trace_key


def clear_trace_cache() -> None:
    _library_cache.clear()


class BoundPrograms(NamedTuple):
    """Executables, their hyperparameters, and the tensors whose gradients each one returns."""

    group: ExecutableGroup
    hyperparameters: HyperparameterInputs
    grad_tensors: dict[int, list[Tensor]]


class _Reference(NamedTuple):
    """Memory in a group of a key's `memory`, in the hyperparameters (-1), or a generator (< -1)."""

    source: int
    offset: int  # in bytes
    byte_count: int
    dtype: np.dtype


class _GlobalState:
    """What the user code of `session` reached other than through the objects of `key`."""

    def __init__(self, key: TraceKey, session: CaptureSession) -> None:
        guards = [g for g in session.guard_set.guards if g.holder is not get_current_generator]
        functions = [obj for obj in key.objects if type(obj) is types.FunctionType]
        inner_ids = {*key.indices, *map(id, map(get_instance_dict, key.objects))}
        inner_ids.update(id(cell) for function in functions for cell in function.__closure__ or ())
        outer = [(g.key, g.expected) for g in guards if id(g.holder) not in inner_ids]
        if (
            session.inspects_tensor_attributes
            or session.uses_cached_functions  # a cache may hold a result for each model
            or "defaults" in session.used_names
            or any(type(guard.key) is str and guard.key == "defaults" for guard in guards)
            or any(type(name) is str and name in _IDENTITY_FUNCTIONS for name, _ in outer)
            or any(id(array) in key.indices for array in session.guarded_arrays)
        ):
            raise UncacheableError
        reachable = find_reachable_objects(outer)
        self._objects = [*reachable.modules, *reachable.tensors, *(value for _, value in outer)]
        self._object_ids, self._key = set(map(id, self._objects)), key
        self._memory = AddressRanges(tensor.array for tensor in reachable.tensors)
        self._guards = GuardSet(guards)

    def is_valid_for(self, key: TraceKey) -> bool:
        """Return whether it is unchanged, and reaches only what `key` and the original share."""
        objects, memory = zip(key.objects, self._key.objects), zip(key.memory, self._key.memory)
        own_ids = (id(obj) for pair in objects if pair[0] is not pair[1] for obj in pair)
        own_groups = (group for pair in memory if pair[0].start != pair[1].start for group in pair)
        return (
            self._guards.check() is True
            and self._object_ids.isdisjoint(own_ids)
            and not any(self._memory.overlaps_range(group.start, group.end) for group in own_groups)
        )


class _Entry(NamedTuple):
    programs: ProgramGroup
    buffers: list[_Reference | np.ndarray]
    host_calls: dict[int, dict[int, TraceInstruction]]  # a generator is its index in the key
    grad_indices: dict[int, list[int]]
    allows_zero: list[bool]
    global_state: _GlobalState | None


class CacheLookup:
    """The cache's entry for functions of `roots`, which may not exist yet.

    Args:
        roots: everything that the functions receive.
        hyperparameters: those of the optimizer among `roots`.
        user_cache: holds the entries of user code. With None, user code is not cached.

    Attributes:
        key: the description of `roots`, or None if they cannot be cached.
    """

    def __init__(
        self, roots: list[Any], hyperparameters: HyperparameterInputs, user_cache: TraceCache | None
    ) -> None:
        self._hyperparameters, self.key = hyperparameters, None
        for cache in [_library_cache] if user_cache is None else [_library_cache, user_cache]:
            try:
                self.key = TraceKey(roots, hyperparameters, cache is user_cache)
            except UncacheableError:
                continue
            self._cache = cache
            break

    def load(self) -> BoundPrograms | None:
        """Return the cached programs, bound to the objects of the key."""
        key, hyperparameters = self.key, self._hyperparameters
        if key is None or (entry := self._cache.pop(key.value, None)) is None:
            return None
        self._cache[key.value] = entry  # as the most recently used
        if entry.global_state and not (
            entry.global_state.is_valid_for(key)
            and all(map(any, zip(entry.allows_zero, hyperparameters.values)))
        ):
            return None

        def bind(reference: _Reference) -> np.ndarray:
            source, offset, byte_count, dtype = reference
            if source == -1:
                return hyperparameters.array[offset // 8 :][:1]
            if source < 0:
                generator = key.objects[-2 - source]
                return view_at(generator.address, byte_count, dtype, [generator])
            group = key.memory[source]
            array = group.arrays[0]
            if array.nbytes == byte_count and not offset and array.dtype == dtype:
                if array.flags.c_contiguous and len(group.arrays) == 1:
                    return array.ravel()
            return view_at(group.start + offset, byte_count, dtype, group.arrays)

        buffers = [bind(item) if type(item) is _Reference else item for item in entry.buffers]
        instructions = {
            task: {index: _bind_generator(step, key) for index, step in steps.items()}
            for task, steps in entry.host_calls.items()
        }
        hyperparameters.allows_zero = entry.allows_zero
        grads = {
            task: [key.objects[i] for i in items] for task, items in entry.grad_indices.items()
        }
        group = ExecutableGroup(entry.programs, instructions, buffers)  # type: ignore[arg-type]
        return BoundPrograms(group, hyperparameters, grads)

    def store(self, bound: BoundPrograms, session: CaptureSession) -> None:
        """Add the programs that `session` has traced, unless they depend on more than the key."""
        if (key := self.key) is None:
            return
        try:
            self._cache[key.value] = _make_entry(key, bound, session, self._hyperparameters)
        except UncacheableError:
            return
        for value in list(self._cache)[: -program_cache.MAX_ENTRY_COUNT]:
            self._cache.pop(value, None)


def _make_entry(
    key: TraceKey, bound: BoundPrograms, session: CaptureSession, expected: HyperparameterInputs
) -> _Entry:
    group, hyperparameters, grad_tensors = bound
    programs, traces = group.programs.programs, [capture.trace for capture in session.captures]
    if (
        len(session.optimizers) != 1
        or len(hyperparameters.slots) != len(expected.slots)
        or any(capture.grad_inputs for capture in session.captures)
        or sum(len(trace.instructions) for trace in traces) > program_cache.MAX_INSTRUCTION_COUNT
        or (not key.allows_user_code and (session.has_user_code or session.guarded_arrays))
    ):
        raise UncacheableError
    written_slots = {slot for program in programs for slot in program.written_slots}
    written_slots.update(group.programs.packed_locations)
    start = get_address(hyperparameters.array)
    ranges = {-1: (start, start + hyperparameters.array.nbytes)}
    ranges |= {index: (item.start, item.end) for index, item in enumerate(key.memory)}
    options = (o for trace in traces for step in trace.instructions for o in step.options.values())
    for generator in {option for option in options if isinstance(option, Generator)}:
        ranges[-2 - _get_indices(key, [generator])[0]] = generator.address, generator.address + 1

    def unbind(slot: int, buffer: np.ndarray) -> _Reference | np.ndarray:
        address = get_address(buffer)
        for source, (start, end) in ranges.items():
            if start <= address < end:
                return _Reference(source, address - start, buffer.nbytes, buffer.dtype)
        is_large = buffer.nbytes > MAX_CONSTANT_BYTES and not key.allows_user_code
        if is_large or slot in written_slots:
            raise UncacheableError
        return buffer

    host_calls = {
        task: {
            call.trace_index: _unbind_host_call(trace.instructions[call.trace_index], key)
            for call in program.host_calls
        }
        for task, trace, program in zip(group.executables, traces, programs)
    }
    return _Entry(
        group.programs,
        [unbind(slot, buffer) for slot, buffer in enumerate(group.buffers)],
        host_calls,
        {task: _get_indices(key, tensors) for task, tensors in grad_tensors.items()},
        hyperparameters.allows_zero,
        _GlobalState(key, session) if key.allows_user_code else None,
    )


def _get_indices(key: TraceKey, objects: Iterable[Any]) -> list[int]:
    try:
        return [key.indices[id(obj)] for obj in objects]
    except KeyError:
        raise UncacheableError from None


def _unbind_host_call(step: TraceInstruction, key: TraceKey) -> TraceInstruction:
    """Return `step` without its arrays, which the program locates, and without its generator."""
    options = dict(step.options)
    if step.op not in BUILTIN_OPS or any(isinstance(x, np.ndarray) for x in options.values()):
        raise UncacheableError
    if "generator" in options:
        [options["generator"]] = _get_indices(key, [options["generator"]])
    inputs = [np.empty(0) if isinstance(x, BufferView | np.ndarray) else x for x in step.inputs]
    return step._replace(inputs=inputs, options=options)


def _bind_generator(step: TraceInstruction, key: TraceKey) -> TraceInstruction:
    options: Mapping[str, Any] = step.options
    if "generator" not in options:
        return step
    return step._replace(options={**options, "generator": key.objects[options["generator"]]})
