"""The operands of a value's kernel calls: their addresses, and their strides within a tile."""

import numpy as np

from .assembler import Assembler, KernelOperand
from .ir import Graph, Value, View
from .memory_planner import MemoryPlan
from .program import ARENA_SLOT, ArrayLocation
from .schedule import TiledLoop
from .strides import round_up
from .structure import ITEM_SIZES, ElementType


class OperandEmitter(Assembler):
    """The base of the emitters. `loop` is the tiled loop that is being emitted, if any."""

    def __init__(self, graph: Graph, plan: MemoryPlan) -> None:
        super().__init__()
        self.graph, self.plan = graph, plan
        self.scratch = KernelOperand(
            ARENA_SLOT, plan.scratch_offset, thread_stride=plan.thread_bytes
        )
        self.zero = self.add_constants([0], ElementType.FLOAT64)
        self.invalid_value = self.add_constants([0], ElementType.FLOAT64)
        self.loop: TiledLoop[Value] | None = None
        self.tile_size = 0

    def get_array_location(self, view: View, dtype: np.dtype) -> ArrayLocation:
        slot, offset, strides, *_ = self.get_operand(view)
        byte_strides = tuple(stride * dtype.itemsize for stride in strides)
        return ArrayLocation(slot, offset, view.shape, byte_strides, dtype)

    def get_operand(self, view: View, tiled_dim: int | None = None) -> KernelOperand:
        slot, base_offset, value_strides, is_per_thread = self.plan.allocations[view.value]
        item_size = ITEM_SIZES[view.value.dtype]
        offset, strides = view.get_physical_layout(value_strides)
        tile_stride = 0
        if self.loop and tiled_dim is not None and not is_per_thread:
            tile_stride = self.loop.tile_size * strides[tiled_dim] * item_size
        thread_stride = self.plan.thread_bytes if is_per_thread else 0
        offset = base_offset + offset * item_size
        return KernelOperand(slot, offset, strides, item_size, tile_stride, thread_stride)

    def get_tile_operands(self, value: Value) -> tuple[list[int], list[KernelOperand]]:
        """Return the iteration shape of one tile of `value`, and its output and inputs."""
        shape, tiled_dim = list(value.iteration_shape), None
        if self.loop:
            tiled_dim = self.loop.tiled_dims[value]
            shape[tiled_dim] = self.tile_size
        output = self.get_operand(value.full_view, None if value.is_partial else tiled_dim)
        strides = output.strides[value.is_partial :]
        output = output.with_strides(strides + (0,) * (len(shape) - len(strides)))
        if value.is_partial:
            output = output._replace(tile_stride=value.strides[0] * output.item_size)
        return shape, [output, *(self.get_operand(view, tiled_dim) for view in value.inputs)]

    def pad_to_vector_width(
        self, value: Value, count: int, vectors: list[KernelOperand], is_single_row: bool = False
    ) -> int:
        """Round `count` up if padding follows each row of `vectors`, whose first is the output."""
        lane_count = self.graph.lane_count
        is_tiled = self.loop and self.loop.tiled_dims[value] == value.contiguous_dim
        if self.loop and is_tiled and self.loop.tile_size % lane_count:
            return count  # the padding would overlap another tile
        has_padded_rows = not value.is_partial and all(
            stride % lane_count == 0
            for dim, stride in enumerate(vectors[0].strides[: len(value.shape)])
            if dim != value.contiguous_dim
        )
        if (is_single_row or has_padded_rows) and all(vector.is_padded for vector in vectors):
            return round_up(count, lane_count)
        return count
