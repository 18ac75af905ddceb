"""The calls since the last flush, their inputs, and their eager replay.

Each input is copied when a call uses it, and no write to an existing tensor is ever deferred. So
nothing that happens after a call, in this library or in NumPy, can change that call's result.
"""

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...core import Scope, next_sequence_number, thread_state, wrap_array
from ...methods import Tensor
from ...runtime.eager_kernels import KernelInterpreter
from .call_trie import Call, Snapshot

EAGER_INTERPRETER = KernelInterpreter()
# The tensor, and at the time of the call its array, its last write, and the copy of its values.
type Input = tuple[Tensor, np.ndarray, int, Snapshot | None]


class Segment:
    """One pass along a path of the trie.

    Attributes:
        call: the latest call.
        slots: the slot of each tensor, by its id. An entry is valid if `references` agrees.
        references: for each slot, a weak reference to its tensor.
        inputs: for each input slot, its Input.
        edges: for each input that is not a leaf, its node at the time of the call.
        scopes: for each deferred call, `thread_state.scope` at the time.
        values: for some pending slots, the values that a plan has computed already.
        is_deferring: False once it has been replayed. Later calls run eagerly, and are recorded.
        error: what the replay raised. The tensors that are still pending raise it again.
    """

    error: Exception | None = None
    is_deferring, read_count = True, 0
    first_call: Call

    def __init__(self, owner: Any, root: Call) -> None:
        self.owner, self.call = owner, root
        self.slots: dict[int, int] = {}
        self.references: list[Any] = []
        self.inputs: dict[int, Input] = {}
        self.edges: dict[int, Any] = {}
        self.scopes: list[Scope] = []
        self.values: dict[int, np.ndarray] = {}

    # What a pending tensor asks of its source

    def flush(self) -> None:
        self.owner.flush_segment(self)

    def read_values(self, tensor: Tensor) -> np.ndarray:
        return self.owner.read_pending_values(self, tensor)

    def is_contiguous(self, tensor: Tensor) -> bool:
        return self.call.slot_infos[self.slots[id(tensor)]].strides is None

    def get_dead_flags(self) -> tuple[bool, ...]:
        """For each slot, whether the program no longer refers to its tensor. Inputs are alive."""
        return tuple(map(operator.is_none, map(operator.call, self.references)))

    def are_inputs_unchanged(self, slots: Iterable[int]) -> bool:
        inputs, infos = self.inputs, self.call.slot_infos
        for slot in slots:
            tensor, array, last_write, snapshot = inputs[slot]
            if tensor.array is not array or tensor.array_storage.last_write != last_write:
                return False
            if tensor.requires_grad is not infos[slot].requires_grad or tensor.grad_hooks:
                return False
            if snapshot is not None and not _has_same_bytes(array, snapshot):
                return False
        return True

    def discard_unfinished_call(self) -> None:
        slot_count = len(self.call.slot_infos)
        del self.references[slot_count:]
        self.slots = {key: slot for key, slot in self.slots.items() if slot < slot_count}
        self.inputs = {slot: entry for slot, entry in self.inputs.items() if slot < slot_count}

    def append_backward(self, loss_slot: int) -> None:
        """Move past a backward pass that has run natively."""
        parent, key = self.call, ("backward", loss_slot)
        if (call := parent.children.get(key)) is None:
            call = parent.children[key] = Call(parent, key=key, operand_slots=(loss_slot,))
            call.length, call.op_count, call.slot_infos = (
                parent.length + 1,
                parent.op_count,
                parent.slot_infos,
            )
        self.scopes.append(None)
        self.call = call

    def replay(self) -> None:
        """Run the deferred calls eagerly, which gives each pending tensor its array and node."""
        if not self.is_deferring:
            return
        tensors = [reference() for reference in self.references]
        path = self.call.get_path()
        last_uses = {s: call for call in path for s in (*call.operand_slots, *call.indirect_inputs)}
        written_slots = {
            slot
            for slot, (tensor, _, last_write, _) in self.inputs.items()
            if tensor.array_storage.last_write != last_write
        }
        changed_slots = {slot for slot in self.inputs if not self.are_inputs_unchanged([slot])}
        with run_eagerly():
            for call, thread_state.scope in zip(path, self.scopes):
                slots = changed_slots.intersection((*call.operand_slots, *call.indirect_inputs))
                try:
                    with contextlib.ExitStack() as stack:
                        for slot in slots:
                            self._rewind_input(slot, stack)
                        outputs = call.run(tensors)
                except Exception as error:
                    file, line = call.source_location
                    error.add_note(f"The deferred call was first made at {file}, line {line}.")
                    self.error = error
                    break
                for slot, output in zip(call.result_slots, outputs):
                    if tensors[slot] is None:
                        tensors[slot] = output
                    else:
                        tensors[slot].resolve_pending(
                            output.array, output.array_storage, output.grad_fn, output.view_info
                        )
                for slot in written_slots.intersection(slots):
                    if last_uses[slot] is call:  # the write must invalidate the new nodes
                        self.inputs[slot][0].array_storage.last_write = next_sequence_number()
        self.is_deferring = False
        if self.error:
            raise self.error

    def _rewind_input(self, slot: int, stack: contextlib.ExitStack) -> None:
        """Give an input the state that it had at its call, until `stack` is closed."""
        tensor, array, _, snapshot = self.inputs[slot]
        assert snapshot is not None
        requires_grad, edge = self.call.slot_infos[slot].requires_grad, self.edges.get(slot)
        if tensor.requires_grad is not requires_grad or tensor.grad_fn is not edge:
            stack.callback(tensor.set_history, tensor.grad_fn, tensor.requires_grad)
            tensor.set_history(edge, requires_grad)
        if not _has_same_bytes(array, snapshot):
            if array.flags.writeable:  # in place, since nodes and views must refer to this memory
                stack.callback(np.copyto, array, array.copy())
                np.copyto(array, snapshot.array)
            else:
                array = snapshot.array.copy()
        if tensor.array is not array:
            stack.callback(setattr, tensor, "data", tensor.data)
            tensor.data = wrap_array(array)


def _has_same_bytes(array: np.ndarray, snapshot: Snapshot) -> bool:
    if array.flags.c_contiguous:
        return snapshot.memory == array
    return snapshot.array.tobytes() == array.tobytes()


class run_eagerly:
    """Run calls apart from whatever this thread is doing, and then restore its state."""

    def __enter__(self) -> None:
        self._state = thread_state.interpreter, thread_state.grad_enabled, thread_state.scope
        thread_state.interpreter = EAGER_INTERPRETER

    def __exit__(self, *exception: object) -> None:
        thread_state.interpreter, thread_state.grad_enabled, thread_state.scope = self._state
