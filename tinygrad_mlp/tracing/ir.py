"""The op-level IR: a list of instructions on buffers, and its two generic simplifications."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..core import Op, OpKind, Scope
from ..random import draws

BUILTIN_OPS = frozenset((*ops.PRIMITIVES, *draws.RANDOM_OPS))
WRITE = ops.write  # every change in place is recorded as `write(target, values)`


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of one instruction's result. It is C-contiguous, unless views are recorded."""

    number: int  # the index of that instruction, when it was recorded
    shape: tuple[int, ...]
    array: np.ndarray | None = None  # the traced values, if views are recorded


class BufferView(NamedTuple):
    """A strided view of a Buffer. `offset` and `strides` count elements."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype


class TraceInstruction(NamedTuple):
    """One op. An input is a BufferView, a number, or an array that the trace did not compute."""

    op: Op
    inputs: list[Any]
    options: dict[str, Any]
    output: BufferView | None  # None for a write
    source_location: tuple[str, int]
    scope: Scope = None


@dataclass
class Trace:
    """The instructions of one run, and the operands that are its results."""

    instructions: list[TraceInstruction] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)


def get_buffers(operands: Iterable[Any]) -> list[Buffer]:
    return [operand.buffer for operand in operands if isinstance(operand, BufferView)]


def eliminate_dead_code(trace: Trace) -> Trace:
    """Keep the writes, the random draws, and what they or the outputs depend on."""
    live_buffers, instructions = set(get_buffers(trace.outputs)), []
    for instruction in reversed(trace.instructions):
        output = instruction.output
        if output is None or output.buffer in live_buffers or instruction.op.kind is OpKind.RANDOM:
            live_buffers.update(get_buffers(instruction.inputs))
            instructions.append(instruction)
    return Trace(instructions[::-1], trace.outputs)
