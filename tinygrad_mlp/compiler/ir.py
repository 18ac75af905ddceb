"""The IR that passes transform: immutable tensor values, and strided views of them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np

from ..core import Op
from ..kernels.registry import KernelKey
from .schedule import BatchAxis, TiledLoop
from .strides import (
    DimMap,
    Shape,
    are_strides_contiguous,
    coalesce_dims,
    find_traversed_dim,
    get_contiguous_strides,
    map_to_base_dims,
)
from .structure import BufferSlot, ElementType, Literal, Operation

SQUARE = Op("square", np.square)  # an elementwise function that only the compiler introduces


class Opcode(StrEnum):
    BUFFER = auto()  # the contents of a buffer slot when the program starts
    CONSTANT = auto()  # one number
    ELEMENTWISE = auto()  # `Value.function`, applied to the inputs
    CONVERT = auto()  # a copy in another dtype or layout
    SUM = auto()  # removes the last dim, as the next two do. Two inputs are multiplied
    AMAX = auto()
    ARGMAX = auto()
    DOT = auto()  # the sum of `a * b` over one or more last dims, plus an optional third input
    TAKE = auto()  # rows of the untiled input, selected by index vectors
    SCATTER_ADD = auto()
    CHECK = auto()  # a copy that fails on an element outside a range
    ASSEMBLE = auto()  # the untiled inputs, copied in order into regions of the result
    PACK = auto()  # the concatenation of the values that have it as their storage alias
    DRAW = auto()  # random numbers
    HOST_CALL = auto()  # an op without a kernel, run by its NumPy forward


STORAGE_OPCODES = frozenset((Opcode.BUFFER, Opcode.CONSTANT, Opcode.PACK))  # emit no instruction
EFFECT_OPCODES = frozenset((Opcode.CHECK, Opcode.DRAW, Opcode.HOST_CALL))  # never dead code


class BufferAttributes(NamedTuple):
    slot: int


class TakeAttributes(NamedTuple):
    has_index_dim: bool  # False if there is one index, so that no dim of the result counts indices


class ScatterAttributes(NamedTuple):
    indexed_shape: Shape


class CheckAttributes(NamedTuple):
    low: float
    high: float
    ignored: float
    message: str


class AssembleAttributes(NamedTuple):
    regions: tuple[tuple[int, Shape], ...]  # the offset and strides that each input is copied to


class CallAttributes(NamedTuple):
    """The operation that a DRAW or a HOST_CALL performs, and its index in the trace."""

    trace_index: int
    operation: Operation


ATTRIBUTE_TYPES: dict[Opcode, type] = {
    Opcode.BUFFER: BufferAttributes,
    Opcode.CONSTANT: Literal,
    Opcode.TAKE: TakeAttributes,
    Opcode.SCATTER_ADD: ScatterAttributes,
    Opcode.CHECK: CheckAttributes,
    Opcode.ASSEMBLE: AssembleAttributes,
    Opcode.DRAW: CallAttributes,
    Opcode.HOST_CALL: CallAttributes,
}

type Attributes = (
    BufferAttributes
    | Literal
    | TakeAttributes
    | ScatterAttributes
    | CheckAttributes
    | AssembleAttributes
    | CallAttributes
    | None
)


class Value:
    """The result of one operation. Its shape has no dims of size 1.

    Attributes:
        inputs: views whose shape is the iteration shape, so they can be tiled along any dim.
        untiled_inputs: views that the kernel needs in full.
        control_dependencies: values that must be computed first, but are not read.
        is_loop_invariant: whether the prologue computes it, once for many runs.
        strides: the physical layout, which may be transposed and padded.
        contiguous_dim: the dim of the iteration shape along which the result has stride 1.
        storage_alias: the value inside whose storage it is computed, and the offset there.
        fusion_group: a number shared by the values that one generated kernel may compute.
        is_partial: whether dim 0 counts tiles, each of which reduces its own part of the input.
    """

    def __init__(
        self,
        opcode: Opcode,
        shape: Shape,
        dtype: ElementType,
        inputs: Sequence[View] = (),
        attributes: Attributes = None,
        untiled_inputs: Sequence[View] = (),
        function: Op | None = None,
    ) -> None:
        self.opcode, self.function, self.attributes = opcode, function, attributes
        self.shape, self.size, self.dtype = shape, math.prod(shape), dtype
        self.inputs, self.untiled_inputs = list(inputs), list(untiled_inputs)
        self.control_dependencies: list[Value] = []
        self.is_loop_invariant = False
        self.strides = get_contiguous_strides(shape)
        self.contiguous_dim = len(shape) - 1
        self.kernel: KernelKey = ()
        self.storage_alias: tuple[Value, int] | None = None
        self.fusion_group: int | None = None
        self.is_partial = False

    @property
    def iteration_shape(self) -> Shape:
        """The dims of the result, followed by the reduced dim if there is one."""
        return self.inputs[0].shape if self.inputs else self.shape

    @property
    def full_view(self) -> View:
        return View(self, 0, self.shape, get_contiguous_strides(self.shape))

    @property
    def has_default_layout(self) -> bool:
        return self.strides == get_contiguous_strides(self.shape)

    def get_attributes[T](self, expected_type: type[T]) -> T:
        assert isinstance(self.attributes, expected_type)
        return self.attributes

    def get_dependencies(self) -> list[Value]:
        views = self.inputs + self.untiled_inputs
        return [view.value for view in views] + self.control_dependencies


class View(NamedTuple):
    """A strided view of a value. `offset` and `strides` assume that the value is contiguous."""

    value: Value
    offset: int
    shape: Shape
    strides: Shape

    @property
    def is_contiguous(self) -> bool:
        return are_strides_contiguous(self.shape, self.strides)

    @property
    def covers_value(self) -> bool:
        """Whether the view has every element of the value, once and in order."""
        return not self.offset and math.prod(self.shape) == self.value.size and self.is_contiguous

    def select_dims(self, dims: Iterable[int]) -> View:
        """Keep `dims`, in that order. Every other dim is fixed at index 0."""
        dims = list(dims)
        shape, strides = [self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims]
        return View(self.value, self.offset, tuple(shape), tuple(strides))

    def squeeze_dims(self) -> View:
        return self.select_dims(dim for dim, size in enumerate(self.shape) if size != 1)

    def broadcast_to(self, shape: Shape) -> View:
        if shape == self.shape and 1 not in shape:
            return self
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        leading = (0,) * (len(shape) - len(strides))
        return View(self.value, self.offset, shape, leading + tuple(strides))

    def compose_view(self, offset: int, shape: Shape, strides: Shape) -> View | None:
        """Return a view of this view, or None if no strides can express it."""
        if self.is_contiguous:
            return View(self.value, self.offset + offset, shape, strides)
        if not offset and shape == self.shape and strides == get_contiguous_strides(shape):
            return self
        base_shape, (base_strides,) = coalesce_dims(self.shape, [self.strides])
        if (dim_map := map_to_base_dims(base_shape, offset, shape, strides)) is None:
            return None
        offset, strides = _apply_dim_map(dim_map, base_strides)
        return View(self.value, self.offset + offset, shape, strides)

    def get_source_dim(self, dim: int) -> int | None:
        """Return the dim of the value that `dim` traverses in full and in order, if any."""
        if self.shape == self.value.shape and self.strides == get_contiguous_strides(self.shape):
            return dim
        return find_traversed_dim(self.value.shape, self.offset, self.shape, self.strides, dim)

    def find_physical_view(self, value_strides: Shape | None = None) -> View | None:
        """Return this view in memory, if the value has `value_strides` or its own.

        Return None if the view merges dims that are not adjacent in that layout.
        """
        base_shape, base_strides = self.value.shape, value_strides or self.value.strides
        if base_strides == get_contiguous_strides(base_shape):
            return self
        return View(self.value, 0, base_shape, base_strides).compose_view(*self[1:])

    def get_physical_layout(self, value_strides: Shape | None = None) -> tuple[int, Shape]:
        """Return the offset and strides of `find_physical_view`, which must exist."""
        view = self.find_physical_view(value_strides)
        assert view, "the layout of a value must suit each of its views"
        return view.offset, view.strides


def _apply_dim_map(dim_map: DimMap, base_strides: Shape) -> tuple[int, Shape]:
    strides = [step[1] * base_strides[step[0]] if step else 0 for step in dim_map.steps]
    return math.sumprod(dim_map.start, base_strides), tuple(strides)  # type: ignore[return-value]


@dataclass
class ParameterPacking:
    """The slots that move into packed buffers, for all the graphs of one structure."""

    slots: list[BufferSlot]  # the structure's slots, followed by those of the packed buffers
    locations: dict[int, tuple[int, int]] = field(default_factory=dict)  # packed slot and offset
    packed_slots: dict[tuple[int, ...], int] = field(default_factory=dict)  # by member slots
    deduplicated_slots: set[int] = field(default_factory=set)  # these share their location


type Users = dict[Value, list[Value | None]]


@dataclass
class Graph:
    """One program. `values` are in topological order between passes."""

    compute_dtype: ElementType  # the float dtype that has vector kernels
    lane_count: int
    thread_count: int
    slots: Sequence[BufferSlot]
    packing: ParameterPacking | None = None
    values: list[Value] = field(default_factory=list)
    stores: dict[Value, View] = field(default_factory=dict)  # each written BUFFER's final contents
    outputs: list[View] = field(default_factory=list)
    batch_axis: BatchAxis[Value] = field(default_factory=BatchAxis)
    schedule: list[Value | TiledLoop[Value]] = field(default_factory=list)

    def add_value(self, value: Value) -> Value:
        self.values.append(value)
        return value

    def get_results(self) -> list[View]:
        return [*self.stores.values(), *self.outputs]

    def get_users(self) -> Users:
        """Return the users of each value, once for each use. None is a store or an output."""
        users: Users = {value: [] for value in self.values}
        for value in self.values:
            for dependency in value.get_dependencies():
                users[dependency].append(value)
        for view in self.get_results():
            users[view.value].append(None)
        return users

    def eliminate_dead_code(self) -> None:
        """Remove the values that no result or effect needs, and sort the rest topologically."""
        pending = [view.value for view in self.get_results()] + list(self.stores)
        pending += [value for value in self.values if value.opcode in EFFECT_OPCODES]
        live: dict[Value, list[Value]] = {}
        while pending:
            if (value := pending.pop()) not in live:
                live[value] = value.get_dependencies()
                pending += live[value]
        ordered: dict[Value, None] = {}
        pending = [value for value in reversed(self.values) if value in live]
        while pending:
            if all(map(ordered.__contains__, live[pending[-1]])):
                ordered[pending.pop()] = None
            else:
                pending += [value for value in live[pending[-1]] if value not in ordered]
        self.values = list(ordered)
