"""Batch axis analysis.

A trace does not mark the batch. It is taken to be the axis that the most matmuls share and that no
stored matrix has. A wrong choice costs only speed, since later passes check their own conditions.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator

from .. import cost_model
from ..ir import AssembleAttributes, Graph, Opcode, Value, View
from ..strides import Shape, get_contiguous_strides
from ..structure import ITEM_SIZES

type _Axis = tuple[Value, int]  # a class of dims, named by one of them
type _Axes = dict[Value, list[_Axis]]

_SPLITTABLE_OPCODES = frozenset(
    (Opcode.ELEMENTWISE, Opcode.CONVERT, Opcode.CHECK, Opcode.SUM, Opcode.AMAX, Opcode.DOT)
)


def get_regions(value: Value) -> list[View]:
    """Return the parts of an ASSEMBLE that its untiled inputs are copied to."""
    regions = zip(value.get_attributes(AssembleAttributes).regions, value.untiled_inputs)
    return [View(value, offset, source.shape, strides) for (offset, strides), source in regions]


def get_reads(value: Value, dim: int) -> list[tuple[View, int | None]]:
    """Return each input, with its dim that follows iteration dim `dim` of `value`, if any."""
    if value.opcode is Opcode.ASSEMBLE:
        dims = (find_view_dim(region, dim) for region in get_regions(value))
        return list(zip(value.untiled_inputs, dims))
    return [*((view, dim) for view in value.inputs), *((v, None) for v in value.untiled_inputs)]


def find_view_dim(view: View, source_dim: int | None) -> int | None:
    """Return the dim of `view` that traverses `source_dim` of its value, if any."""
    dims = range(len(view.shape) if source_dim is not None else 0)
    return next((dim for dim in dims if view.get_source_dim(dim) == source_dim), None)


def find_batch_axis(graph: Graph) -> None:
    """Fill in `graph.batch_axis`, after undoing any reshape that merged it with other dims."""
    _fold_sums_into_matmuls(graph)
    while True:
        axes = _find_axes(graph)
        parameter_axes = _find_parameter_axes(graph, axes)
        matmul_counts = _count_matmuls(axes, parameter_axes)
        for merged_axis, part_axis, inner_size in _list_merges(axes):
            is_batch = merged_axis in matmul_counts or part_axis in matmul_counts
            is_candidate = is_batch and merged_axis not in parameter_axes
            if is_candidate and _split_axis(graph, axes, merged_axis, inner_size):
                break
        else:
            break
    if not matmul_counts:
        return
    axis = max(matmul_counts, key=lambda a: (matmul_counts[a], _get_size(a) >= graph.lane_count))
    batch = graph.batch_axis
    batch.dims = {value: dims.index(axis) for value, dims in axes.items() if axis in dims}
    batch.size = _get_size(axis)
    layers = [v for v, dim in batch.dims.items() if v.opcode is Opcode.DOT and dim < len(v.shape)]
    token_axes = {axes[layer][dim] for layer in layers for dim in _find_shared_dims(graph, layer)}
    token_axes.discard(axis)
    for value in batch.dims if token_axes else ():
        batch.token_dims[value] = [d for d, other in enumerate(axes[value]) if other in token_axes]
    batch.is_contiguous = cost_model.is_batch_contiguous_better(batch, layers, graph.lane_count)
    batch.tile_size = _select_tile_size(graph, layers) if layers else batch.size


def _fold_sums_into_matmuls(graph: Graph) -> None:
    """Make the SUM of a DOT, such as the gradient of a shared weight, one more reduced dim."""
    users, is_changed = graph.get_users(), False
    for value in graph.values:
        if value.opcode is Opcode.SUM and (dot := value.inputs[0].value).opcode is Opcode.DOT:
            view, rank = value.inputs[0], len(dot.shape)
            dims = [d for d in map(view.get_source_dim, range(len(view.shape))) if d is not None]
            is_permutation = len(dims) == len(view.shape) == rank > 2
            if is_permutation and len(users[dot]) == 1 and len(dot.inputs) == 2:
                dims += range(rank, len(dot.iteration_shape))
                value.opcode, is_changed = Opcode.DOT, True
                value.inputs = [factor.select_dims(dims) for factor in dot.inputs]
    if is_changed:
        graph.eliminate_dead_code()


def _find_axes(graph: Graph) -> _Axes:
    """Return the axis of each iteration dim. A dim shares that of the input dims it traverses."""
    parents: dict[_Axis, _Axis] = {}

    def find_root(axis: _Axis) -> _Axis:
        while (parent := parents.get(axis, axis)) != axis:
            parents[axis] = parents.get(parent, parent)  # path splitting
            axis = parent
        return axis

    for value in graph.values:
        for dim in range(len(value.iteration_shape)):
            for view, view_dim in get_reads(value, dim):
                if view_dim is not None and view.value.opcode is not Opcode.BUFFER:
                    if (source_dim := view.get_source_dim(view_dim)) is not None:
                        parents[find_root((value, dim))] = find_root((view.value, source_dim))
    return {
        value: [find_root((value, dim)) for dim in range(len(value.iteration_shape))]
        for value in graph.values
    }


def _find_parameter_axes(graph: Graph, axes: _Axes) -> set[_Axis]:
    stored = [view.value for view in graph.stores.values() if len(view.value.shape) > 1]
    return {axis for value in stored for axis in axes[value][: len(value.shape)]}


def _get_size(axis: _Axis) -> int:
    return axis[0].iteration_shape[axis[1]]


def _count_matmuls(axes: _Axes, excluded_axes: set[_Axis]) -> Counter[_Axis]:
    return Counter(
        axis
        for value, dims in axes.items()
        if value.opcode is Opcode.DOT
        for axis in dims
        if dims.count(axis) == 1 and axis not in excluded_axes
    )


def _find_shared_dims(graph: Graph, layer: Value) -> list[int]:
    """Return the dims of the DOT `layer` along which its weights, if it has any, are constant."""
    batch_dim = graph.batch_axis.dims[layer]
    weights = [view for view in layer.inputs[:2] if not view.strides[batch_dim]]
    return [dim for view in weights for dim in range(len(layer.shape)) if not view.strides[dim]]


def _list_merges(axes: _Axes) -> Iterator[tuple[_Axis, _Axis, int]]:
    """Yield the whole axis, the outer axis and the inner size wherever a view reshapes two dims."""
    for value, value_axes in axes.items():
        for view in value.inputs:
            source = view.value
            if source.opcode is Opcode.BUFFER or not source.shape or source.shape == view.shape:
                continue
            source_strides = get_contiguous_strides(source.shape)
            view_dims = dict(zip(zip(view.shape, view.strides), value_axes))
            source_dims = dict(zip(zip(source.shape, source_strides), axes[source]))
            for merged, parts in ((view_dims, source_dims), (source_dims, view_dims)):
                for (length, stride), (size, part_stride) in itertools.product(merged, parts):
                    if part_stride == stride != 0 and 1 < size < length and not length % size:
                        if outer_axis := parts.get((length // size, size * stride)):
                            yield merged[length, stride], outer_axis, size


def _split_axis(graph: Graph, axes: _Axes, axis: _Axis, inner_size: int) -> bool:
    """Split the dims of `axis` in two, and return whether any was. Views of them remain valid."""
    sizes = _get_size(axis) // inner_size, inner_size
    values = [v for v in axes if v.opcode in _SPLITTABLE_OPCODES and axis in axes[v]]
    for value in values:
        dim = axes[value].index(axis)
        value.inputs = [
            view._replace(
                shape=_replace_dim(view.shape, dim, sizes),
                strides=_replace_dim(view.strides, dim, (stride * inner_size, stride)),
            )
            for view in value.inputs
            for stride in [view.strides[dim]]
        ]
        if dim < len(value.shape):
            value.shape = _replace_dim(value.shape, dim, sizes)
            value.strides = get_contiguous_strides(value.shape)
            value.contiguous_dim = len(value.shape) - 1
        elif value.opcode is not Opcode.DOT:  # only a DOT can reduce several dims
            inner = Value(value.opcode, value.iteration_shape[:-1], value.dtype, value.inputs)
            inner.is_loop_invariant = value.is_loop_invariant
            value.inputs = [graph.add_value(inner).full_view]
    graph.eliminate_dead_code()
    return bool(values)


def _replace_dim(numbers: Shape, dim: int, parts: Shape) -> Shape:
    return numbers[:dim] + parts + numbers[dim + 1 :]


def _select_tile_size(graph: Graph, layers: list[Value]) -> int:
    batch, item_size = graph.batch_axis, ITEM_SIZES[graph.compute_dtype]
    token_count = max(cost_model.count_tokens(batch, layer) for layer in layers)
    row_count = batch.size * token_count
    row_bytes = max(1, item_size * sum(value.size for value in layers) // row_count)
    weight_bytes = item_size * sum(math.prod(v.iteration_shape) for v in layers) // row_count
    cycles = sum(cost_model.estimate_cycles(value, graph.lane_count) for value in batch.dims)
    thread_count = cost_model.select_thread_count(cycles, graph.thread_count)
    return cost_model.select_batch_tile_size(
        batch, token_count, row_bytes, weight_bytes, thread_count, graph.lane_count
    )
