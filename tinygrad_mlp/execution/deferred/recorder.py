"""Adding a call that has just run eagerly to the trie."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...buffers import get_address
from ...core import thread_state
from ...errors import get_user_source_location
from ...methods import Tensor
from ...methods.backward_api import compute_grads
from .call_trie import Call, CallObserver, Slot, SlotInfo, map_arguments
from .segment import Segment


def describe_tensor(tensor: Tensor, is_input: bool, memory_slot: int) -> SlotInfo:
    strides = None if tensor.array.flags.c_contiguous else tensor.array.strides
    return SlotInfo(
        tensor.shape,
        tensor.dtype,
        tensor.requires_grad,
        strides,
        is_input,
        memory_slot,
        tensor.is_leaf,
    )


def make_call(
    segment: Segment,
    key: tuple[Any, ...],
    signature: tuple[Any, str | None, Sequence[Any], dict[str, Any]],
    new_inputs: list[Tensor],
    observer: CallObserver,
    result: Any,
) -> Call | None:
    """The trie node that follows `segment.call`, or None if the call cannot be deferred as one.

    `signature` is the op or function, its scope name, and its positional and keyword arguments.
    """
    parent, (function, scope_name, args, kwargs) = segment.call, signature
    infos = list(parent.slot_infos)
    operands: dict[int, Tensor] = {}
    new_slots = {id(tensor): slot for slot, tensor in enumerate(new_inputs, len(infos))}
    infos += [describe_tensor(tensor, True, new_slots[id(tensor)]) for tensor in new_inputs]

    def replace_tensor(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        slot = new_slots[id(value)] if id(value) in new_slots else segment.slots[id(value)]
        operands[slot] = value
        return Slot(slot)

    call = Call(parent, function, scope_name, map_arguments(replace_tensor, list(args)), key=key)
    call.kwargs = dict(zip(kwargs, map_arguments(replace_tensor, list(kwargs.values()))))
    for slot, tensor in operands.items():  # eager code may have changed one since it was recorded
        if describe_tensor(tensor, *infos[slot][4:6]) != infos[slot]:
            return None
    if function is compute_grads and any(x.is_input and not x.is_leaf for x in infos):
        return None  # the gradient may flow through earlier nodes
    results = list(result) if isinstance(result, tuple) else [result]
    if args and result is args[0]:
        call.returned_slot, results = call.args[0].index, []
    if not (observer.is_pure and _are_new_tensors(results, operands)):
        return None
    if observer.written_arrays and not _is_local_write(call, infos, observer, args[0]):
        return None
    for tensor in results:
        bases = (s for s, base in operands.items() if np.may_share_memory(tensor.array, base.array))
        base_slot = next(bases, None)
        memory_slot = len(infos) if base_slot is None else infos[base_slot].memory_slot
        if base_slot is None and len(results) > 1 and tensor.view_info is not None:
            return None  # it may share memory with another result
        infos.append(describe_tensor(tensor, False, memory_slot))
    call.result_type = type(result) if isinstance(result, tuple) else None
    call.slot_infos, call.results = tuple(infos), tuple(infos[len(infos) - len(results) :])
    call.operand_slots = tuple(operands)
    viewed = {infos[slot].memory_slot for slot in operands if not infos[slot].is_input}
    # A gradient reads every input that the graph saved.
    indirect_slots = range(len(parent.slot_infos)) if function is compute_grads else viewed
    call.indirect_inputs = tuple(slot for slot in indirect_slots if infos[slot].is_input)
    call.length, call.op_count = parent.length + 1, parent.op_count + observer.op_count
    call.grad_enabled, call.source_location = thread_state.grad_enabled, get_user_source_location()
    call.is_fallible = parent.is_fallible or observer.is_fallible
    input_slots = {_get_extent(x.array): s for s, x in operands.items() if infos[s].is_input}
    for array, low, high, ignored in observer.range_checks:
        if _get_extent(array) in input_slots:
            call.range_checks += ((input_slots[_get_extent(array)], low, high, ignored),)
        else:
            call.is_fallible = True
    return call


def _get_extent(array: np.ndarray) -> Any:
    """A value that is equal for an array and its contiguous reshaped views."""
    return (get_address(array), array.size, array.dtype) if array.flags.c_contiguous else id(array)


def _are_new_tensors(results: list[Any], operands: dict[int, Tensor]) -> bool:
    identities = {id(tensor) for tensor in (*results, *operands.values())}
    are_distinct = len(identities) == len(results) + len(operands)
    return are_distinct and all(type(tensor) is Tensor for tensor in results)


def _is_local_write(call: Call, infos: list[SlotInfo], observer: CallObserver, target: Any) -> bool:
    """Whether the call writes only to its first argument, an earlier result that has no views."""
    slot = call.returned_slot
    if slot is None or infos[slot].is_input or infos[slot].memory_slot != slot:
        return False
    has_views = sum(info.memory_slot == slot for info in infos) > 1
    return not has_views and all(array is target.array for array in observer.written_arrays)


def register_results(segment: Segment, call: Call, result: Any) -> None:
    for tensor in () if not call.results else result if call.result_type else (result,):
        segment.slots[id(tensor)] = len(segment.references)
        segment.references.append(weakref.ref(tensor))
