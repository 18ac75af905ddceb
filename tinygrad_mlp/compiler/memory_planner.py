"""Assignment of an arena offset to every value that is not stored in a buffer slot.

The arena holds the shared blocks, followed by one region for each thread.
- A block is reused after its last reader has run. An elementwise kernel may reuse its own input.
- A value that is used only inside its tiled loop needs one tile, in the thread's region.
- Constants, loop-invariant values and outputs keep their blocks.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..buffers import CACHE_LINE
from .ir import STORAGE_OPCODES, BufferAttributes, Graph, Opcode, Users, Value
from .passes.in_place_stores import reads_in_lockstep
from .program import ARENA_SLOT
from .schedule import TiledLoop
from .strides import Shape, round_up
from .structure import ITEM_SIZES, ElementType

_PAGE_BYTES = 4096


class Allocation(NamedTuple):
    slot: int
    offset: int  # in bytes
    strides: Shape
    is_per_thread: bool = False


class ArenaAllocator:
    """Reuses the most recently freed block first, since it is the most likely to be cached."""

    def __init__(self) -> None:
        self.size = 0
        self.offsets: dict[Value, int] = {}
        self._size_classes: dict[Value, tuple[ElementType, int]] = {}
        self._free_lists: dict[tuple[ElementType, int], list[int]] = defaultdict(list)

    def allocate_block(self, value: Value, shape: Shape, strides: Shape) -> None:
        element_count = max((size * stride for size, stride in zip(shape, strides)), default=1)
        byte_count = round_up(element_count * ITEM_SIZES[value.dtype], CACHE_LINE)
        self._size_classes[value] = size_class = value.dtype, byte_count
        if self._free_lists[size_class]:
            self.offsets[value] = self._free_lists[size_class].pop()
        else:
            self.offsets[value] = self.size
            self.size += byte_count

    def free_blocks(self, values: Iterable[Value]) -> None:
        for value in values:
            if value in self._size_classes:
                self._free_lists[self._size_classes.pop(value)].append(self.offsets[value])


class MemoryPlan:
    """The allocation of each value of a scheduled graph."""

    def __init__(self, graph: Graph, scratch_bytes: int) -> None:
        users = graph.get_users()
        self._strides = {value: value.strides for value in graph.values}
        self._pending_read_counts = {v: len(users[v]) - users[v].count(None) for v in users}
        self._persistent = {view.value for view in graph.outputs} | {
            value
            for value in graph.values
            if value.is_loop_invariant or value.opcode in STORAGE_OPCODES or value.storage_alias
        }
        self.shared, self.per_thread = ArenaAllocator(), ArenaAllocator()
        for value in graph.values:
            has_other_storage = value.opcode is Opcode.BUFFER or value.storage_alias
            if value in self._persistent and not has_other_storage:
                self.shared.allocate_block(value, value.shape, value.strides)
        self.thread_count = 1
        for item in graph.schedule:
            if isinstance(item, TiledLoop):
                self._plan_loop(item, users)
                self.thread_count = max(self.thread_count, item.thread_count)
            else:
                dead_values = self._record_reads(item)
                if item not in self._persistent:
                    self._allocate_result(self.shared, item, item.shape, dead_values)
                self.shared.free_blocks(dead_values)

        self.scratch_offset = self.shared.size + self.per_thread.size
        self.thread_bytes = self.per_thread.size + round_up(scratch_bytes, CACHE_LINE)
        if self.thread_count > 1:  # so that no thread's prefetcher loads another thread's lines
            self.thread_bytes += _PAGE_BYTES
        self.arena_bytes = self.shared.size + self.thread_count * self.thread_bytes
        self.allocations = {value: self._get_allocation(value) for value in graph.values}

    def _record_reads(self, value: Value) -> list[Value]:
        """Count the reads by `value`, and return its inputs that have no later reader."""
        dependencies = value.get_dependencies()
        for dependency in dependencies:
            self._pending_read_counts[dependency] -= 1
        return [
            dependency
            for dependency in dict.fromkeys(dependencies)
            if not self._pending_read_counts[dependency] and dependency not in self._persistent
        ]

    def _allocate_result(
        self, allocator: ArenaAllocator, value: Value, shape: Shape, dead_values: list[Value]
    ) -> None:
        """Allocate `value`, after freeing those of `dead_values` that its kernel can overwrite."""
        if value.kernel[:1] == ("map",):
            allocator.free_blocks(
                source
                for source in dead_values
                if self._strides[source] == self._strides[value]
                and all(reads_in_lockstep(value, v) for v in value.inputs if v.value is source)
            )
        allocator.allocate_block(value, shape, self._strides[value])

    def _plan_loop(self, loop: TiledLoop, users: Users) -> None:
        dead_after_loop = []  # later tiles still read the shared blocks
        for value, dim in loop.tiled_dims.items():
            dead_values = self._record_reads(value)
            if value in self._persistent:
                pass
            elif value.is_partial or any(user not in loop.tiled_dims for user in users[value]):
                self.shared.allocate_block(value, value.shape, value.strides)
            else:
                shape = (*value.shape[:dim], loop.tile_size, *value.shape[dim + 1 :])
                if outer_strides := [s for s in value.strides if s > value.strides[dim]]:
                    extent = min(outer_strides) // value.strides[dim]  # of `dim`, with its padding
                    self._strides[value] = tuple(
                        stride // extent * loop.tile_size if stride in outer_strides else stride
                        for stride in value.strides
                    )
                self._allocate_result(self.per_thread, value, shape, dead_values)
            self.per_thread.free_blocks(dead_values)
            dead_after_loop += dead_values
        self.shared.free_blocks(dead_after_loop)

    def _get_allocation(self, value: Value) -> Allocation:
        if value.opcode is Opcode.BUFFER:
            return Allocation(value.get_attributes(BufferAttributes).slot, 0, value.strides)
        if value.storage_alias:
            owner, element_offset = value.storage_alias
            slot, offset, *_ = self._get_allocation(owner)
            return Allocation(
                slot, offset + element_offset * ITEM_SIZES[value.dtype], value.strides
            )
        if value in self.per_thread.offsets:
            offset = self.shared.size + self.per_thread.offsets[value]
            return Allocation(ARENA_SLOT, offset, self._strides[value], is_per_thread=True)
        return Allocation(ARENA_SLOT, self.shared.offsets[value], value.strides)
