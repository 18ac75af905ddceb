"""The compiler's input: traces whose arrays have been replaced by numbered buffer slots.

A `Structure` is hashable and refers to no user data, so it is also the program cache's key.
"""

from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from ..core import Op
from .strides import Shape


class ElementType(StrEnum):
    """A dtype that kernels read and write. Bools are stored as UINT8."""

    UINT8 = "uint8"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT32 = "float32"
    FLOAT64 = "float64"


ELEMENT_TYPES = {np.dtype(name): name for name in ElementType} | {np.dtype(bool): ElementType.UINT8}
ITEM_SIZES = {name: np.dtype(name).itemsize for name in ElementType}


class Literal(str):
    """A Python value that compares by its repr, so that 0, 0.0 and -0.0 differ and NaNs match."""

    value: Any


def make_literal(value: Any) -> Literal:
    literal = Literal(repr(value))
    literal.value = value
    return literal


class BufferSlot(NamedTuple):
    """A flat buffer that the runtime binds. Arrays that overlap in memory share one slot."""

    dtype: np.dtype
    size: int
    is_invariant: bool = False  # changes only before the prologue runs
    is_local: bool = False  # created anew by each run, so writes to it are unobservable
    equal_slot: int | None = None  # for scalar state, the first slot that holds the same value


class Operand(NamedTuple):
    """A strided view, in elements. `buffer` is a slot, or `~n` for the result of instruction n."""

    buffer: int
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype


class Operation(NamedTuple):
    """One trace instruction. A write has no output, and its inputs are the target and source."""

    op: Op | None  # None for an opaque op, which only the host can run
    name: str
    inputs: tuple[Operand | Literal, ...]
    output: Operand | None
    options: Literal | None  # a dict, without dtypes and generators
    generator_slot: int | None

    def get_operands(self) -> list[Operand]:
        return [operand for operand in self.inputs if isinstance(operand, Operand)]

    def get_option(self, name: str) -> Any:
        assert self.options is not None
        return self.options.value[name]


class TraceStructure(NamedTuple):
    operations: tuple[Operation, ...]
    outputs: tuple[Operand, ...]
    packs_parameters: bool


class Target(NamedTuple):
    vector_bytes: int
    thread_count: int


class Structure(NamedTuple):
    """Traces that share their buffer slots, and the machine to compile them for."""

    traces: tuple[TraceStructure, ...]
    slots: tuple[BufferSlot, ...]
    target: Target
