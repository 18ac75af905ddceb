"""The key by which a call is looked up in the trie, and the checks that go with it."""

from collections.abc import Iterable
from typing import Any

from ... import dtypes, ops
from ...core import Node, Op, OpKind, wrap_array
from ...methods import Tensor
from ...ops.indexing import is_in_range
from ...size import Size
from . import policy
from .call_trie import SEQUENCE_TYPES, Call
from .segment import Segment

_CONSTANT_TYPES = frozenset(
    (str, type(None), type(...), slice, Op, dtypes.dtype, *map(type, dtypes.DTYPE_BY_NUMPY))
)

# Bits of what `describe_operands` returns.
REQUIRES_GRAD, IS_RESULT, IS_FIRST_LEAF, IS_UPDATED_FIRST_LEAF, UNSUPPORTED = 1, 2, 4, 8, 16


def describe_operands(operands: Any, segment: Any, key: list[Any], new_inputs: list[Any]) -> int:
    """Append each operand's part of the trie key to `key`, and new tensors to `new_inputs`."""
    flags = 0
    for operand in operands:
        if isinstance(operand, Tensor):
            if segment is not None:
                slot = segment.slots.get(id(operand))
                if slot is not None and segment.references[slot]() is operand:
                    if slot not in segment.inputs:
                        key.append(slot)
                        flags |= IS_RESULT
                        continue
                    info = segment.call.slot_infos[slot]
                    if segment.are_inputs_unchanged((slot,)):
                        key.append(slot)
                        if info.requires_grad:
                            is_first = slot < len(segment.first_call.slot_infos)
                            flags |= REQUIRES_GRAD | IS_FIRST_LEAF * is_first
                        continue
                    key.append((slot,))  # it has changed, and becomes another input
                    if info.requires_grad:
                        flags |= IS_UPDATED_FIRST_LEAF * (slot < len(segment.first_call.slot_infos))
            array = operand.array
            if requires_grad := operand.requires_grad:
                flags |= REQUIRES_GRAD
                if operand.grad_hooks or (operand.grad_fn is not None and segment is not None):
                    return UNSUPPORTED
                if operand.grad_fn is not None:  # a first call may continue a graph
                    key.append(Node)
            if operand.view_info is not None and operand.array_storage.last_recorded_write:
                return UNSUPPORTED  # its base may have joined a graph
            if not 0 < array.nbytes <= policy.MAX_INPUT_BYTES:
                return UNSUPPORTED
            for other in new_inputs:
                if other is operand:
                    key.append(~[*map(id, new_inputs)].index(id(operand)))
                    break
            else:
                new_inputs.append(operand)
                layout = array.flags.c_contiguous or array.strides
                key.append((operand.shape, operand.dtype, requires_grad, layout))
        elif (kind := type(operand)) in _CONSTANT_TYPES:
            key.append(operand)
        elif kind is int or kind is bool or kind is float:
            key.append((kind, operand or repr(operand)))  # tells 0.0 from -0.0
        elif kind in SEQUENCE_TYPES:
            key.append((kind, len(operand)))
            flags |= describe_operands(operand, segment, key, new_inputs)
        else:
            return UNSUPPORTED
    return flags


def are_inputs_valid(segment: Segment, call: Call) -> bool:
    """Whether `call` may be deferred, once its new inputs have been added to `segment`."""
    for slot, low, high, ignored in call.range_checks:
        array = segment.inputs[slot][1]
        if not is_in_range(array, low, high):
            if (((array < low) | (array > high)) & (array != ignored)).any():
                return False
    return segment.are_inputs_unchanged(call.indirect_inputs)


def starts_next_pass(segment: Segment, flags: int) -> bool:
    """Whether a call reuses the first layer after an update or a read, or with no graph alive."""
    if flags & IS_RESULT or not flags & (IS_FIRST_LEAF | IS_UPDATED_FIRST_LEAF):
        return False
    if flags & IS_UPDATED_FIRST_LEAF or segment.read_count:
        return True
    pairs = zip(segment.call.slot_infos, segment.get_dead_flags())
    return all(is_dead or info.is_input or not info.requires_grad for info, is_dead in pairs)


def is_layer(function: Any, scope_name: str | None) -> bool:
    if isinstance(function, Op):
        return function.kind is OpKind.CONTRACTION or function is ops.take
    return scope_name in ("linear", "embedding", "bilinear", "layer_norm")


def differs_in_float(first: Any, second: Any) -> bool:
    """Whether two keys are equal, except for the value of a float."""

    def is_float(part: Any) -> bool:
        return type(part) is tuple and part[0] is float

    pairs = zip(first, second)
    return len(first) == len(second) and all(
        a == b or (is_float(a) and is_float(b)) for a, b in pairs
    )


def find_row_count(operands: Iterable[Any]) -> int:
    """The first dim of the first of `operands`, tensors or SlotInfos, that is a batch of data."""
    return next((x.shape[0] for x in operands if x.shape and not x.requires_grad), 0)


def erase_row_count(key: tuple[Any, ...], row_count: int) -> tuple[Any, ...]:
    """A trie key without `row_count` as an integer, or as the first dim of contiguous data."""

    def erase_part(part: Any) -> Any:
        match part:
            case (Size() as shape, dtype, False, True) if shape[:1] == (row_count,):
                return shape[1:], dtype
            case (kind, int(value)) if kind is int and value == row_count:
                return int
        return part

    return tuple(map(erase_part, key))


def read_if_pending(operand: Any) -> Any:
    if isinstance(operand, Tensor) and operand.pending is not None:
        return wrap_array(operand.pending.read_values(operand))
    return operand
