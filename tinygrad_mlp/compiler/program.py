"""The compiler's output. It has no address and no user array, so it can be bound many times."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..kernels.registry import KernelKey
from .ir import Value
from .strides import Shape
from .structure import BufferSlot, ElementType

# Three slots beyond the structure's: kernel arguments, the program's memory, and the null address.
ARGUMENT_SLOT, ARENA_SLOT, NULL_SLOT = -3, -2, -1


class ArrayLocation(NamedTuple):
    """A strided array in a slot. `offset` and `strides` count bytes."""

    slot: int
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype


class HostCall(NamedTuple):
    """A call of the NumPy forward of the trace instruction at `trace_index`."""

    trace_index: int
    inputs: tuple[ArrayLocation, ...]
    output: ArrayLocation


@dataclass(frozen=True, eq=False)
class Program:
    """The prologue's instructions, followed from `body_start` by those of each run.

    Attributes:
        instructions: one row for each instruction. Its address fields hold byte offsets.
        operand_slots: for each address field, the slot whose address the runtime adds to it.
        kernels: the names of the kernels. `HOST_CALL_KERNEL` runs one of `host_calls`.
        kernel_indices: for each instruction, its index in `kernels`, or -1 for a command.
        source_values: for each instruction, the value that it computes, or None for a command.
        constant_indices: the 64-bit words of the arena that are initialized with `constant_words`.
        arguments: the initial 64-bit words of ARGUMENT_SLOT.
        kernel_references: the words of `arguments` that hold the address of one of `kernels`.
        invalid_value_offset: the byte offset in `arguments` where a failing kernel puts a float64.
        cycle_count: an estimate of the processor cycles of one run.
        get_fused: returns a program that has one instruction for each fusion group. It uses the
            arena in the same way and gives the same bits, so it can take over between two runs.
    """

    compute_dtype: ElementType
    lane_count: int
    thread_count: int
    instructions: np.ndarray
    body_start: int
    operand_slots: np.ndarray
    kernels: tuple[KernelKey, ...]
    kernel_indices: np.ndarray
    source_values: tuple[Value | None, ...]
    arena_bytes: int
    constant_indices: np.ndarray
    constant_words: np.ndarray
    arguments: np.ndarray
    kernel_references: dict[int, int]
    invalid_value_offset: int
    host_calls: tuple[HostCall, ...]
    outputs: tuple[ArrayLocation, ...]
    bound_slots: tuple[int, ...]
    written_slots: tuple[int, ...]
    cycle_count: float
    get_fused: Callable[[], Program]


HOST_CALL_KERNEL: KernelKey = ("host_call",)
LOOP_NEST_KERNEL: KernelKey = ("loop_nest",)  # calls the kernel that its LOOPS operand refers to


class ProgramGroup(NamedTuple):
    """One program for each trace of a structure.

    The runtime allocates `packed_buffers`, whose slots follow those of the structure. It binds each
    slot in `packed_locations` to an element offset in one of them, instead of to the user's array.
    """

    programs: tuple[Program, ...]
    packed_buffers: tuple[BufferSlot, ...]
    packed_locations: dict[int, tuple[int, int]]
