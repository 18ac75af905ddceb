"""Separation of traces into their structure, which is the cache key, and their buffers."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ..buffers import view_at
from ..compiler.structure import (
    BufferSlot,
    Literal,
    Operand,
    Operation,
    Structure,
    Target,
    TraceStructure,
    make_literal,
)
from ..errors import TraceError
from ..random import Generator
from ..tracing.aliasing import AliasGroup, find_alias_groups
from ..tracing.ir import BUILTIN_OPS, BufferView, Trace, TraceInstruction

_GENERATOR_STATE_BYTES = 625 * 4
_BYTE = np.dtype(np.uint8)
_ARRAY_TYPES = (BufferView, np.ndarray)
_new_tuple = tuple.__new__  # twice as fast as the constructor of a NamedTuple


def extract_structure(
    traces: Sequence[Trace],
    packs_parameters: Sequence[bool],
    is_invariant: Callable[[int, int], bool],
    local_array_ids: Collection[int],
    target: Target,
) -> tuple[Structure, list[np.ndarray]]:
    """Return the structure of `traces`, and a flat array to bind to each of its slots.

    `is_invariant(start, end)` tells whether the caller leaves a range of addresses unchanged
    between runs. Slots are numbered by first use, so the structure does not depend on addresses.
    """
    instructions = [instruction for trace in traces for instruction in trace.instructions]
    operands = [operand for instruction in instructions for operand in instruction.inputs]
    operands += [output for trace in traces for output in trace.outputs]
    arrays = {
        id(array): array for array in operands if isinstance(array, np.ndarray) and array.size
    }
    written_ids = {id(item.inputs[0]) for item in instructions if item.output is None}
    extractor = _Extractor()
    for group in find_alias_groups(list(arrays.values())):
        is_local = id(group.arrays[0]) in local_array_ids
        is_written = not is_local and not written_ids.isdisjoint(map(id, group.arrays))
        is_unchanged = not is_written and is_invariant(group.start, group.end)
        extractor.add_slot(group, is_unchanged, is_local, is_written and any(packs_parameters))
    trace_structures = tuple(
        TraceStructure(
            tuple([extractor.convert_instruction(item) for item in trace.instructions]),
            tuple([extractor.convert_operand(output) for output in trace.outputs]),
            is_packed,
        )
        for trace, is_packed in zip(traces, packs_parameters)
    )
    return Structure(trace_structures, tuple(extractor.slots), target), extractor.buffers


class _Extractor:
    def __init__(self) -> None:
        self.slots: list[BufferSlot] = []
        self.buffers: list[np.ndarray] = []
        self._operands: dict[int, Operand] = {}  # by the id of the array
        self._generator_slots: dict[Generator, int] = {}
        self._scalar_slots: dict[tuple[np.dtype, bytes], int] = {}

    def add_slot(
        self, group: AliasGroup, is_invariant: bool, is_local: bool, is_packable: bool
    ) -> None:
        first, slot = group.arrays[0], len(self.slots)
        dtype, item_size, byte_count = first.dtype, first.itemsize, group.end - group.start
        for array, offset in zip(group.arrays, group.offsets):
            strides = tuple([stride // item_size for stride in array.strides])
            is_misaligned = offset % item_size or sum([s % item_size for s in array.strides])
            if array.dtype != dtype or is_misaligned:
                raise TraceError(
                    f"A tensor of shape {array.shape} shares its memory with values of another "
                    "type, as the fields of a record array do. Copy it with .clone()."
                )
            self._operands[id(array)] = Operand(
                slot, offset // item_size, array.shape, strides, dtype
            )
        if first.nbytes == byte_count and first.flags.forc and first.flags.writeable:
            self.buffers.append(first.ravel("K"))
        else:
            self.buffers.append(view_at(group.start, byte_count, dtype, group.arrays))
        equal_slot = None
        # Only 0-d state, such as a step count: a one-element bias equals others only by accident.
        if is_packable and byte_count == item_size and not any(a.ndim for a in group.arrays):
            equal_slot = self._scalar_slots.setdefault((dtype, first.tobytes()), slot)
        self.slots.append(
            BufferSlot(dtype, byte_count // item_size, is_invariant, is_local, equal_slot)
        )

    def _get_generator_slot(self, generator: Generator) -> int:
        if generator not in self._generator_slots:
            self._generator_slots[generator] = len(self.slots)
            self.slots.append(BufferSlot(_BYTE, _GENERATOR_STATE_BYTES))
            self.buffers.append(
                view_at(generator.address, _GENERATOR_STATE_BYTES, _BYTE, [generator])
            )
        return self._generator_slots[generator]

    def convert_operand(self, operand: BufferView | np.ndarray) -> Operand:
        if isinstance(operand, BufferView):
            buffer, offset, shape, strides, dtype = operand
            return _new_tuple(Operand, (~buffer.number, offset, shape, strides, dtype))
        return self._operands.get(id(operand)) or Operand(0, 0, operand.shape, (), operand.dtype)

    def convert_instruction(self, instruction: TraceInstruction) -> Operation:
        """Only built-in ops keep their identity and options. Others may refer to user data."""
        op, generator_slot, literal_options = instruction.op, None, None
        is_opaque = op not in BUILTIN_OPS
        if instruction.options:
            options: dict[str, Any] = {}
            for name, option in instruction.options.items():
                if isinstance(option, Generator):
                    generator_slot = self._get_generator_slot(option)
                elif isinstance(option, np.ndarray):  # its repr is not exact
                    is_opaque = True
                elif not isinstance(option, np.dtype):  # the output has the dtype
                    options[name] = option
            literal_options = None if is_opaque else make_literal(options)
        inputs: list[Operand | Literal] = [
            self.convert_operand(item)
            if isinstance(item, _ARRAY_TYPES)
            else make_literal(None if is_opaque else item)
            for item in instruction.inputs
        ]
        output = None if instruction.output is None else self.convert_operand(instruction.output)
        fields = (
            None if is_opaque else op,
            op.name,
            tuple(inputs),
            output,
            literal_options,
            generator_slot,
        )
        return _new_tuple(Operation, fields)
