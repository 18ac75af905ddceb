"""Scheduling, with large work split into tiles that fit the cache and that threads can share.

One tile of the batch passes through the whole network, forward and backward, while it is in the
cache. A reduction over the batch gives one partial result for each tile. These are combined in a
fixed order, so the result does not depend on which thread ran which tile.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ... import ops
from ...kernels import registry
from .. import cost_model
from ..ir import Graph, Opcode, TakeAttributes, Value
from ..schedule import TiledLoop
from ..strides import divide_up, round_up
from .batch_axis import get_reads


class _Tiling(NamedTuple):
    dim: int  # of the iteration shape
    length: int
    tile_size: int


def schedule_tiled_loops(graph: Graph) -> None:
    """Fill in `graph.schedule` with the values in execution order, grouped into tiled loops."""
    thread_count = cost_model.select_thread_count(
        _estimate_cycles(graph, graph.values), graph.thread_count
    )
    graph.schedule = _ListScheduler(graph, _select_tilings(graph, thread_count)).build_schedule()
    for loop in graph.schedule:
        if isinstance(loop, TiledLoop):
            loop.thread_count = cost_model.select_loop_thread_count(
                _estimate_cycles(graph, loop.tiled_dims), min(thread_count, loop.tile_count)
            )


def _estimate_cycles(graph: Graph, values: Iterable[Value]) -> float:
    return sum(cost_model.estimate_cycles(value, graph.lane_count) for value in values)


def _can_tile(value: Value, dim: int) -> bool:
    if value.opcode not in cost_model.TILEABLE_OPCODES or value.is_loop_invariant:
        return False
    if value.opcode is Opcode.TAKE:  # its kernel can be tiled only along its indices
        return dim == 0 and value.get_attributes(TakeAttributes).has_index_dim
    return all(view_dim is not None for _, view_dim in get_reads(value, dim))


def _select_tilings(graph: Graph, max_thread_count: int) -> dict[Value, _Tiling]:
    """Tile values along the batch where possible, and other large values along their outer dim."""
    batch = graph.batch_axis
    tilings: dict[Value, _Tiling] = {}
    for value in list(graph.values):
        dim = batch.get_dim(value)
        if dim is None or batch.tile_size >= batch.size or not _can_tile(value, dim):
            continue
        tiling = _Tiling(dim, batch.size, batch.tile_size)
        tile_count = divide_up(batch.size, batch.tile_size)
        can_split = value.opcode is not Opcode.ARGMAX and value.has_default_layout
        if dim < len(value.shape):
            tilings[value] = tiling
        elif can_split and cost_model.is_partial_reduction_cheap(value, tile_count):
            tilings[_split_reduction(graph, value, tile_count)] = tiling
    graph.eliminate_dead_code()

    # By the length of the tiled dim, and whether its tiles are columns, which need an alignment.
    groups: dict[tuple[int, bool], dict[Value, int]] = defaultdict(dict)
    for value in graph.values:
        is_candidate = value.shape and value not in tilings
        if is_candidate and cost_model.is_worth_tiling(value, graph.lane_count, max_thread_count):
            dim = cost_model.select_outer_dim(value, max_thread_count)
            is_by_column = len(value.shape) > 1 and dim == value.contiguous_dim
            if _can_tile(value, dim):
                groups[value.shape[dim], is_by_column][value] = dim
    for (length, _), dims in groups.items():
        cycles = _estimate_cycles(graph, dims)
        thread_count = cost_model.select_loop_thread_count(cycles, max_thread_count)
        tile_size = cost_model.select_parameter_tile_size(dims, length, thread_count)
        if tile_size < length:
            tilings |= {value: _Tiling(dim, length, tile_size) for value, dim in dims.items()}
    return tilings


def _split_reduction(graph: Graph, value: Value, tile_count: int) -> Value:
    """Return a new value with one partial result for each tile, and make `value` combine them."""
    shape, rank = (tile_count, *value.shape), len(value.shape)
    partial = graph.add_value(Value(value.opcode, shape, value.dtype, value.inputs[:2]))
    partial.is_partial, partial.kernel = True, value.kernel
    partial.contiguous_dim = value.contiguous_dim
    partial.strides = (round_up(value.size, cost_model.TILE_ALIGNMENT), *value.strides)
    total, is_maximum = value, value.opcode is Opcode.AMAX
    if len(value.inputs) == 3:  # the addend of a DOT is added once, after the partial sums
        total = graph.add_value(Value(Opcode.SUM, value.shape, value.dtype))
        addend = value.inputs[2].select_dims(range(rank))
        is_vector = not rank or addend.strides[value.contiguous_dim]
        leaf = registry.VECTOR if is_vector else registry.SCALAR
        value.opcode, value.function = Opcode.ELEMENTWISE, ops.add
        value.inputs, value.kernel = (
            [total.full_view, addend],
            ("map", ("add", registry.VECTOR, leaf)),
        )
    total.opcode = Opcode.AMAX if is_maximum else Opcode.SUM
    total.inputs = [partial.full_view.select_dims([*range(1, rank + 1), 0])]
    total.kernel = ("reduce_columns", "maximum" if is_maximum else "add")
    return partial


class _ListScheduler:
    """Schedules backwards, so that each value is computed just before its first use."""

    def __init__(self, graph: Graph, tilings: dict[Value, _Tiling]) -> None:
        self.values, self.tilings, self.users = graph.values, tilings, graph.get_users()
        self.indices = indices = {value: index for index, value in enumerate(graph.values)}
        # A weight can be updated in place only after the matmuls that read it.
        self.anti_dependencies = {
            view.value: [
                user
                for user in self.users[buffer]
                if user and user.opcode is Opcode.DOT and indices[user] < indices[view.value]
            ]
            for buffer, view in graph.stores.items()
        }
        self.pending_user_counts = {
            value: len(users) - users.count(None) for value, users in self.users.items()
        }
        for matmuls in self.anti_dependencies.values():
            for matmul in matmuls:
                self.pending_user_counts[matmul] += 1
        # Max-heaps of the indices of the values whose users have all been scheduled.
        self.ready_untiled: list[int] = []
        self.ready_tiled: list[int] = []

    def build_schedule(self) -> list[Value | TiledLoop]:
        for value, count in self.pending_user_counts.items():
            if not count:
                self._mark_ready(value)
        schedule: list[Value | TiledLoop] = []
        while self.ready_untiled or self.ready_tiled:
            if self.ready_untiled:
                schedule.append(value := self.values[heapq.heappop_max(self.ready_untiled)])
                self._release_dependencies(value)
            else:
                schedule.append(self._build_loop())
        return schedule[::-1]

    def _mark_ready(self, value: Value) -> None:
        heap = self.ready_tiled if value in self.tilings else self.ready_untiled
        heapq.heappush_max(heap, self.indices[value])

    def _release_dependencies(self, value: Value) -> None:
        for dependency in value.get_dependencies() + self.anti_dependencies.get(value, []):
            self.pending_user_counts[dependency] -= 1
            if not self.pending_user_counts[dependency]:
                self._mark_ready(dependency)

    def _build_loop(self) -> TiledLoop:
        """Start a loop with the latest ready value, and add every value that can join it."""
        _, length, tile_size = self.tilings[self.values[self.ready_tiled[0]]]
        loop, rejected = TiledLoop[Value](length, tile_size), []
        while self.ready_tiled:
            value = self.values[heapq.heappop_max(self.ready_tiled)]
            if self._can_join_loop(value, loop):
                loop.tiled_dims[value] = self.tilings[value].dim
                self._release_dependencies(value)
            else:
                rejected.append(value)
        for value in rejected:
            self._mark_ready(value)
        loop.tiled_dims = dict(
            sorted(loop.tiled_dims.items(), key=lambda item: self.indices[item[0]])
        )
        return loop

    def _can_join_loop(self, value: Value, loop: TiledLoop) -> bool:
        dim, length, tile_size = self.tilings[value]
        if (length, tile_size) != (loop.length, loop.tile_size):
            return False
        if value.opcode is Opcode.DOT and any(
            value in self.anti_dependencies.get(member, ()) for member in loop.tiled_dims
        ):
            return False
        return all(
            is_tile_local(user, loop.tiled_dims[user], value, dim)
            for user in self.users[value]
            if user and user in loop.tiled_dims
        )


def is_tile_local(user: Value, user_dim: int, source: Value, source_dim: int) -> bool:
    """Whether each tile of `user` reads only the same tile of `source`."""
    if source.is_partial or source in user.control_dependencies:
        return False
    return all(
        dim is not None and view.get_source_dim(dim) == source_dim
        for view, dim in get_reads(user, user_dim)
        if view.value is source
    )
