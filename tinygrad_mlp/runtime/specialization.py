"""Replaces the instructions of a hot program by kernels that each inline a sequence of them.

A child process compiles those kernels while the program goes on. They give the same bits as the
instructions, so no result depends on when they take over.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..buffers import get_address
from ..compiler.program import HOST_CALL_KERNEL, NULL_SLOT, Program
from ..kernels import instruction
from ..kernels.registry import KernelCall, KernelKey
lazy from ..kernels import native

MAX_SEQUENCE_LENGTH = 64  # LLVM's time grows faster than the size of a function
MAX_INSTRUCTION_COUNT = 512  # a longer program takes too long to compile
MAX_CYCLES_PER_INSTRUCTION = 600  # longer calls gain less than 5%

type SlotLocations = frozendict[int, tuple[int, int]]


class InstructionSequence(NamedTuple):
    """The instructions from `start` to `stop`, and their `kernel`, whose operands are `slots`."""

    start: int
    stop: int
    slots: tuple[int, ...]
    kernel: KernelKey


def find_overlapping_slots(
    buffers: Sequence[np.ndarray], addresses: Sequence[int]
) -> SlotLocations:
    """Return `{slot: (outer_slot, byte_offset)}` for buffers inside others, as packed ones are."""
    locations, outer_slot, outer_end = {}, 0, 0
    for slot in sorted(range(len(buffers)), key=lambda n: (addresses[n], -buffers[n].nbytes)):
        if addresses[slot] < outer_end:
            locations[slot] = outer_slot, addresses[slot] - addresses[outer_slot]
        else:
            outer_slot = slot
        outer_end = max(outer_end, addresses[slot] + buffers[slot].nbytes)
    return frozendict(locations)


def find_sequences(program: Program, locations: SlotLocations) -> list[InstructionSequence]:
    """Return the runs of vector kernel calls in the body of `program`, outside tiled loops.

    A program that would gain too little has none. `locations` is from `find_overlapping_slots`.
    """
    count = len(program.instructions)
    if count > MAX_INSTRUCTION_COUNT or program.cycle_count > MAX_CYCLES_PER_INSTRUCTION * count:
        return []
    sequences: list[InstructionSequence] = []
    calls: list[KernelCall] = []
    slots: dict[int, int] = {}  # the index of each among the operands of the sequence
    loop_end = 0
    for index in range(program.body_start, count):
        fields, kernel_index = program.instructions[index].tolist(), program.kernel_indices[index]
        if kernel_index < 0 and fields[instruction.KERNEL] == instruction.TILED_LOOP:
            loop_end = index + 1 + fields[instruction.BODY_LENGTH] + fields[instruction.TAIL_LENGTH]
        key = program.kernels[kernel_index] if kernel_index >= 0 and index >= loop_end else None
        is_inlined = key not in (None, HOST_CALL_KERNEL) and native.is_vector_kernel(key)
        operands = [
            (operand, *locations.get(slot, (slot, 0)))
            for operand, slot in enumerate(program.operand_slots[index].tolist())
            if slot != NULL_SLOT
        ]
        slot_count = len(slots.keys() | {slot for _, slot, _ in operands})
        if (
            not is_inlined
            or len(calls) == MAX_SEQUENCE_LENGTH
            or slot_count > instruction.OPERAND_COUNT
        ):
            if len(calls) > 1:
                kernel = "sequence", tuple(calls)
                sequences.append(InstructionSequence(index - len(calls), index, (*slots,), kernel))
            calls, slots = [], {}
        if key and is_inlined:
            addresses = tuple(
                (n, slots.setdefault(slot, len(slots)), offset + fields[instruction.ADDRESS + n])
                for n, slot, offset in operands
            )
            fields[instruction.ADDRESS : instruction.ROW_STRIDE] = [0] * instruction.OPERAND_COUNT
            calls.append(KernelCall(key, tuple(fields[: instruction.TILE_STRIDE]), addresses))
    return sequences


def install_sequence(
    bound: np.ndarray, sequence: InstructionSequence, address: int, slot_addresses: np.ndarray
) -> None:
    """Overwrite the start of `sequence` in the instructions `bound` by a call of `address`."""
    call, jump = patch = np.zeros_like(bound[:2])
    call[instruction.KERNEL] = address
    call[instruction.ADDRESS :][: len(sequence.slots)] = slot_addresses[list(sequence.slots)]
    if bound[sequence.stop, instruction.KERNEL] != instruction.END:
        jump[instruction.KERNEL] = instruction.JUMP
        jump[instruction.TARGET] = get_address(bound[sequence.stop])
    bound[sequence.start : sequence.start + 2] = patch  # in one step, in case of KeyboardInterrupt
