"""The recording: a trie in which each path is a sequence of calls that has run before.

A call is an op, or a library function that is treated as one, such as `cross_entropy`. Each tensor
that a path uses has a slot. A call appends the slots of its new inputs, and then of its results.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ...core import Op, OpKind, sort_topologically, thread_state, wrap_array
from ...dtypes import dtype
from ...methods import Tensor
from ...runtime.eager_kernels import KernelInterpreter
from ...size import Size

SEQUENCE_TYPES = (tuple, list, Size)


class SlotInfo(NamedTuple):
    shape: Size
    dtype: dtype
    requires_grad: bool
    strides: tuple[int, ...] | None  # in bytes; None if it is C-contiguous
    is_input: bool
    memory_slot: int  # the slot that owns its memory: its own, unless it is a view
    is_leaf: bool


@dataclass(frozen=True, slots=True)
class Slot:
    """Represents a tensor among the arguments of a Call."""

    index: int


class Snapshot(NamedTuple):
    """The copy of an input that programs read. `memory` is its buffer, for comparison."""

    array: np.ndarray
    memory: bytearray


@dataclass(eq=False, slots=True)
class Call:
    """A node of the trie. The root, and a backward pass, have no `function`."""

    parent: Any = None
    function: Any = None  # an Op, or a function
    scope_name: str | None = None
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    key: tuple[Any, ...] = ()  # in `parent.children`
    grad_enabled: bool = False
    source_location: tuple[str, int] = ("", 0)
    length: int = 0  # of the path
    op_count: int = 0  # the primitive ops on the path
    slot_infos: tuple[SlotInfo, ...] = ()  # of the path
    operand_slots: tuple[int, ...] = ()
    results: tuple[SlotInfo, ...] = ()
    result_type: Any = None  # a tuple type, if there are several results
    returned_slot: int | None = None  # the first argument, if that is the result
    indirect_inputs: tuple[int, ...] = ()  # earlier inputs that it reads, as through a view
    range_checks: tuple[tuple[int, float, float, Any], ...] = ()  # input slot, low, high, ignored
    is_fallible: bool = False  # whether the path has a check that had to be left for the flush
    append: Any = None  # see `make_appender`; created on first use
    children: dict[Any, Call | None] = field(default_factory=dict)  # None: not treated as one call
    recent_children: dict[Any, tuple[Call, ...]] = field(default_factory=dict)  # by `key[0]`
    plans: dict[Any, Any] = field(default_factory=dict)
    flush_counts: Counter[Any] = field(default_factory=Counter)
    replay_count: int = 0  # for a first call; see `policy.MAX_REPLAY_COUNT`
    skipped_count: int = 0  # for a first call, the occurrences before it was recorded
    start_count: int = 0  # and those since

    @property
    def result_slots(self) -> range:
        return range(len(self.slot_infos) - len(self.results), len(self.slot_infos))

    def get_path(self) -> list[Call]:
        path, call = [], self
        while call.parent is not None:
            path.append(call)
            call = call.parent
        return path[::-1]

    def run_path(self, inputs: dict[int, np.ndarray], scopes: Sequence[Any] = ()) -> list[Any]:
        """Run the calls up to this one on new leaves that hold `inputs`. Return each slot's tensor.

        Without `scopes`, the nodes do not refer to modules, which a plan must not keep alive.
        """
        tensors: list[Any] = [None] * len(self.slot_infos)
        for slot, array in inputs.items():
            tensors[slot] = wrap_array(array)
            tensors[slot].requires_grad = self.slot_infos[slot].requires_grad
        for call, thread_state.scope in zip_longest(self.get_path(), scopes):
            for slot, result in zip(call.result_slots, call.run(tensors)):
                tensors[slot] = result
        return tensors

    def run(self, tensors: Sequence[Any]) -> Sequence[Tensor]:
        """Run this call on the tensor of each slot, and return its new results."""
        if self.function is None:  # the gradients were accumulated when the pass ran natively
            for node in sort_topologically([tensors[self.operand_slots[0]].grad_fn]):
                node.free()
            return ()

        def get_argument(value: Any) -> Any:
            return tensors[value.index] if type(value) is Slot else value

        args = map_arguments(get_argument, self.args)
        thread_state.grad_enabled, interpreter = self.grad_enabled, thread_state.interpreter
        if isinstance(self.function, Op):
            return (interpreter.apply(self.function, args, self.kwargs),)
        kwargs = dict(zip(self.kwargs, map_arguments(get_argument, list(self.kwargs.values()))))
        result = interpreter.call(self.function, self.scope_name, args, kwargs)
        return () if self.returned_slot is not None else result if self.result_type else (result,)


def map_arguments(function: Callable[[Any], Any], values: Any) -> Any:
    """`values`, with `function` applied to each item in its nested tuples and lists."""
    return type(values)(
        map_arguments(function, value) if type(value) in SEQUENCE_TYPES else function(value)
        for value in values
    )


# The ops that can raise because of the values in their inputs.
_FALLIBLE_OPS = (ops.check_range, ops.take, ops.put, ops.scatter_add, ops.select)
_DIVISION_OPS = (ops.floor_divide, ops.remainder, ops.fmod, ops.pow)


class CallObserver(KernelInterpreter):
    """Runs one call eagerly, and finds out whether it is a pure function of its arguments."""

    def __init__(self) -> None:
        self.op_count, self.is_pure, self.is_fallible = 0, True, False
        self.written_arrays: list[np.ndarray] = []
        self.range_checks: list[tuple[np.ndarray, float, float, Any]] = []

    def compute(self, op: Op, arrays: list[Any], options: dict[str, Any]) -> np.ndarray:
        self.op_count += 1
        if op.kind is OpKind.RANDOM:
            self.is_pure = False
        elif op.kind is OpKind.EFFECT:
            self.written_arrays.append(arrays[0])
            self.is_fallible |= len(arrays) > 2
        elif op is ops.check_range:
            self.range_checks.append(
                (arrays[0], options["low"], options["high"], options["ignore"])
            )
        elif op is ops.take:
            for index, size in zip(arrays[1:], arrays[0].shape):
                self.range_checks.append((index, -size, size - 1, None))
        elif op in _FALLIBLE_OPS or (op in _DIVISION_OPS and np.result_type(*arrays).kind != "f"):
            self.is_fallible = True
        return super().compute(op, arrays, options)

    def on_host_read(self, reason: str) -> None:
        self.is_pure = False

    def on_grad_access(self, tensor: Tensor, is_read: bool) -> None:
        self.is_pure = False
