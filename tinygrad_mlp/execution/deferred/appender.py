"""The function that appends one call of the trie to a segment. It runs for each deferred call.

Its source is generated, since unrolled code is faster than a loop over the operands.
Only indices and keyword names go into the source. Every other value is an argument of the factory.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import ref

from ...core import thread_state
from ...core.tensor_base import make_pending_tensor
from ...errors import TraceError
from ...methods import Tensor
from .buffers import BufferPool
from .call_trie import SEQUENCE_TYPES, Call, Slot
from .matching import are_inputs_valid

MISMATCH: Any = sentinel("MISMATCH")

_SOURCE = """
def make_appender({constants}):
    def append(segment, args, kwargs, is_matched):
        slots, inputs, references = segment.slots, segment.inputs, segment.references
        if not (is_matched or {guard}):
            return MISMATCH
        {body}
    return append
"""


def make_appender(call: Call, pool: BufferPool) -> Callable[..., Any]:
    """Return `append(segment, args, kwargs, is_matched)`, which returns the pending result.

    Unless `is_matched`, it first checks that the arguments have the key of `call`, which is faster
    than building their key, and returns MISMATCH if they may not.
    """
    writer = _SourceWriter(call, pool)
    source = _SOURCE.format(
        constants=", ".join(f"c{index}" for index in range(len(writer.constants))),
        guard=" and ".join(writer.guards),
        body="\n        ".join(writer.statements),
    )
    return _compile_factory(source)(*writer.constants)


@functools.lru_cache(maxsize=512)
def _compile_factory(source: str) -> Callable[..., Any]:
    names = Tensor, TraceError, are_inputs_valid, make_pending_tensor
    namespace: dict[str, Any] = {value.__name__: value for value in names}
    namespace |= {"MISMATCH": MISMATCH, "thread_state": thread_state, "ref": ref}
    exec(compile(source, __file__ + " (generated)", "exec"), namespace)
    return namespace["make_appender"]


class _SourceWriter:
    def __init__(self, call: Call, pool: BufferPool) -> None:
        self.constants: list[Any] = []
        self.statements: list[str] = []
        self.guards = [
            f"thread_state.grad_enabled is {self._add_constant(call.grad_enabled)}",
            f"len(args) == {len(call.args)}",
            f"[*kwargs] == {self._add_constant([*call.kwargs])}" if call.kwargs else "not kwargs",
        ]
        self._call, self._pool, self._new_inputs = call, pool, dict[int, str]()
        for index, value in enumerate(call.args):
            self._add_operand(value, f"args[{index}]")
        for name, value in call.kwargs.items():
            self._add_operand(value, f"kwargs[{name!r}]")
        self._add_results()

    def _add_constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def _add_operand(self, value: Any, source: str) -> None:
        if type(value) in SEQUENCE_TYPES:
            kind = self._add_constant(type(value))
            self.guards.append(f"type({source}) is {kind} and len({source}) == {len(value)}")
            for index, item in enumerate(value):
                self._add_operand(item, f"{source}[{index}]")
        elif type(value) is not Slot:
            name = self._add_constant(value)
            is_equal = f"type({source}) is type({name}) and {source} == {name}"
            is_zero = type(value) is float and not value  # 0.0 equals -0.0
            self.guards.append(f"({source} is {name}{'' if is_zero else f' or {is_equal}'})")
        elif value.index in self._new_inputs:
            self.guards.append(f"{source} is {self._new_inputs[value.index]}")
        elif value.index >= len(self._call.parent.slot_infos):
            self._add_input(value.index, source)
        elif self._call.slot_infos[value.index].is_input:
            slot = self._add_constant(value.index)
            self.guards.append(f"inputs[{slot}][0] is {source} and slots[id({source})] == {slot}")
            self.guards.append(f"segment.are_inputs_unchanged(({slot},))")
        else:
            slot = self._add_constant(value.index)
            self.guards.append(f"references[{slot}]() is {source} is not None")

    def _add_input(self, index: int, source: str) -> None:
        info, snapshot = self._call.slot_infos[index], self._pool.get_snapshot
        values = index, info.shape, info.dtype, info.strides, snapshot(index, info)
        slot, shape, dtype, strides, copy = map(self._add_constant, values)
        self.guards += (
            f"isinstance(x := {source}, Tensor) and x.pending is None and x.shape == {shape}",
            f"x.dtype is {dtype} and slots.get(id(x)) not in inputs",
            *(f"x is not {other}" for other in self._new_inputs.values()),
            f"x.array.strides == {strides}" if info.strides else "x.array.flags.c_contiguous",
            f"x.grad_fn is {'' if info.is_leaf else 'not'} None",
            "x.requires_grad and not x.grad_hooks" if info.requires_grad else "not x.requires_grad",
            "not (x.view_info and x.array_storage.last_recorded_write)",
        )
        self.statements += (
            f"{self._add_constant(values[-1].array)}[...] = array = (x := {source}).array",
            f"slots[id(x)] = {slot}",
            f"inputs[{slot}] = x, array, x.array_storage.last_write, {copy}",
            "references.append(ref(x))",
        )
        if not info.is_leaf:
            self.statements.append(f"segment.edges[{slot}] = x.grad_fn")
        self._new_inputs[index] = source

    def _add_results(self) -> None:
        call, name = self._call, self._add_constant(self._call)
        if call.range_checks or call.indirect_inputs:
            self.statements.append(f"if not are_inputs_valid(segment, {name}): raise TraceError")
        results = [f"y{index}" for index in range(len(call.results))]
        for result, slot, info in zip(results, call.result_slots, call.results):
            fields = ", ".join(map(self._add_constant, info[:3]))
            self.statements += (
                f"{result} = make_pending_tensor(segment, {fields})",
                f"slots[id({result})] = {self._add_constant(slot)}",
                f"references.append(ref({result}))",
            )
        self.statements += "segment.scopes.append(thread_state.scope)", f"segment.call = {name}"
        if call.result_type:
            kind = self._add_constant(call.result_type)
            self.statements.append(f"return {kind}([{', '.join(results)}])")
        elif results:
            self.statements.append("return y0")
        else:  # it may have written to its argument
            self.statements += "segment.values = {}", "return args[0]"
