"""Layout assignment, and the selection of the matmul and reduction kernels that follows from it.

Activations of any rank are stored with the batch contiguous and padded to whole vectors. A layer of
any width then fills every lane, a softmax needs no shuffles, and no weight is ever transposed.
"""

import math

from .. import cost_model
from ..ir import Graph, Opcode, Value, View
from ..strides import Shape, divide_up, get_contiguous_strides, round_up
from .batch_axis import find_view_dim, get_regions

_DEFAULT_LAYOUT_OPCODES = frozenset(
    (Opcode.BUFFER, Opcode.TAKE, Opcode.SCATTER_ADD, Opcode.DRAW, Opcode.HOST_CALL, Opcode.ARGMAX)
)


def assign_layouts(graph: Graph) -> None:
    """Set the strides of each value, and insert a copy where a kernel needs other strides."""
    assigner, batch = _LayoutAssigner(graph), graph.batch_axis
    tables = {v.untiled_inputs[0].value for v in graph.values if v.opcode is Opcode.TAKE}
    views: dict[Value, list[View]] = {value: [] for value in graph.values}
    for value in graph.values:
        for view in value.inputs + value.untiled_inputs:
            views[view.value].append(view)
    for value in list(graph.values):
        rank = len(value.shape)
        is_free = value.opcode not in _DEFAULT_LAYOUT_OPCODES and value not in tables
        if rank > 1 and is_free and batch.dims.get(value, rank) < rank:
            # These views must be valid without a copy.
            required = get_regions(value) if value.opcode is Opcode.ASSEMBLE else []
            required += [] if batch.is_contiguous else views[value]
            assigner.set_layout(value, batch.sort_dims(value, rank), required)
        if value.iteration_shape or value.untiled_inputs:
            assigner.legalize_inputs(value)
    graph.outputs = [assigner.convert_to_default_layout(view) for view in graph.outputs]
    for buffer, view in graph.stores.items():
        graph.stores[buffer] = assigner.convert_to_default_layout(view)
    graph.eliminate_dead_code()


def _get_strides(shape: Shape, order: list[int], alignment: int) -> Shape:
    """Return the strides that store dims in `order`, with the last padded to `alignment`."""
    *outer_sizes, size = (shape[dim] for dim in order)
    strides = get_contiguous_strides((*outer_sizes, round_up(size, alignment)))
    return tuple([strides[order.index(dim)] for dim in range(len(shape))])


class _LayoutAssigner:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.batch = graph, graph.batch_axis
        self.copies: dict[View, Value] = {}
        self.reshapable_copies: dict[tuple[Value, Shape], Value] = {}

    def set_layout(self, value: Value, order: list[int], required_views: list[View]) -> None:
        """Store the dims of `value` in `order`, unless one of `required_views` prevents it."""
        # Padding between tokens would keep a matmul from summing over all of them in one call.
        has_tokens = order[-1] == self.batch.get_dim(value) and self.batch.token_dims.get(value)
        strides = _get_strides(value.shape, order, 1 if has_tokens else self.graph.lane_count)
        if all(view.find_physical_view(strides) for view in required_views):
            value.strides, value.contiguous_dim = strides, order[-1]

    def _add_copy(self, view: View, batch_dim: int | None = None) -> Value:
        copy = self.graph.add_value(Value(Opcode.CONVERT, view.shape, view.value.dtype, [view]))
        is_small = copy.size <= cost_model.MAX_HOISTED_SIZE
        copy.is_loop_invariant = view.value.is_loop_invariant and is_small
        if batch_dim is None:
            batch_dim = find_view_dim(view, self.batch.get_dim(view.value))
        if batch_dim is not None:
            self.batch.dims[copy] = batch_dim
        return copy

    def convert_to_default_layout(self, view: View) -> View:
        if view.value.has_default_layout:
            return view
        source = self._make_valid(view.squeeze_dims())
        return view._replace(value=self._add_copy(source), offset=0)

    def _make_valid(self, view: View) -> View:
        """Return `view`, or the same view of a copy in which the dims that it merges adjoin."""
        if view.find_physical_view():
            return view
        source, batch_dim = view.value, self.batch.dims[view.value]
        order = sorted(range(len(source.shape)), key=lambda dim: dim == batch_dim)
        strides = _get_strides(source.shape, order, self.graph.lane_count)
        if not view.find_physical_view(strides):
            order, strides = sorted(order), get_contiguous_strides(source.shape)
        if (source, strides) not in self.reshapable_copies:
            self.reshapable_copies[source, strides] = copy = self._add_copy(source.full_view)
            copy.strides, copy.contiguous_dim = strides, order[-1]
        return view._replace(value=self.reshapable_copies[source, strides])

    def _get_copied_dims(self, user: Value, view: View, contiguous_dim: int) -> list[int]:
        order = self.batch.sort_dims(user, len(view.shape))
        return [*(d for d in order if view.strides[d] and d != contiguous_dim), contiguous_dim]

    def _make_contiguous(
        self, user: Value, view: View, dim: int, allow_broadcast: bool = False
    ) -> View:
        """Return the input `view` of `user`, or a view of a copy, with stride 1 along `dim`."""
        stride = view.get_physical_layout()[1][dim]
        if stride == 1 or (stride == 0 and allow_broadcast):
            return view
        dims = self._get_copied_dims(user, view, dim)
        if (source := view.select_dims(dims)) not in self.copies:
            batch_dim, token_dims = self.batch.get_dim(user), self.batch.token_dims.get(user, ())
            copy = self._add_copy(source, dims.index(batch_dim) if batch_dim in dims else None)
            self.batch.token_dims[copy] = [dims.index(d) for d in token_dims if d in dims]
            if len(dims) > 1:
                self.set_layout(copy, list(range(len(dims))), [])
            self.copies[source] = copy
        strides_by_dim = dict(zip(dims, get_contiguous_strides(source.shape)))
        strides = tuple(strides_by_dim.get(d, 0) for d in range(len(view.shape)))
        return View(self.copies[source], 0, view.shape, strides)

    def _estimate_copy_cycles(self, user: Value, view: View, dim: int) -> float:
        source = view.select_dims(self._get_copied_dims(user, view, dim))
        if view.get_physical_layout()[1][dim] == 1 or source in self.copies:
            return 0
        return cost_model.estimate_copy_cycles(source.shape)

    def legalize_inputs(self, value: Value) -> None:
        """Give the inputs of `value` the strides that its kernel requires."""
        value.inputs = list(map(self._make_valid, value.inputs))
        value.untiled_inputs = list(map(self._make_valid, value.untiled_inputs))
        dim = value.contiguous_dim
        is_map = value.function or value.opcode is Opcode.CHECK
        if is_map and value.inputs[0].value.dtype == self.graph.compute_dtype and value.shape:
            value.inputs = [self._make_contiguous(value, view, dim, True) for view in value.inputs]
        elif value.opcode in (Opcode.SUM, Opcode.AMAX):
            (view,) = value.inputs
            function = "add" if value.opcode is Opcode.SUM else "maximum"
            if value.shape and view.get_physical_layout()[1][dim] == 1:
                value.kernel = ("reduce_columns", function)
            else:
                value.kernel = ("reduce_rows", function)
                value.inputs = [self._make_contiguous(value, view, len(value.shape))]
        elif value.opcode is Opcode.DOT:
            self._legalize_matmul(value)

    def _legalize_matmul(self, value: Value) -> None:
        rank, column_dim = len(value.shape), value.contiguous_dim
        order = self.batch.sort_dims(value, len(value.iteration_shape))
        depth_dim = next(dim for dim in reversed(order) if dim >= rank)
        a, b, *addend = value.inputs
        if rank:
            a, b = (b, a) if a.strides[column_dim] else (a, b)  # b must vary along the columns
            addend = [self._make_contiguous(value, view, column_dim, True) for view in addend]
        if rank and a.strides[column_dim]:
            value.kernel = ("matmul_lanewise",)
            a, b = (self._make_contiguous(value, view, column_dim) for view in (a, b))
        elif rank and self._is_outer_product_cheaper(value, a, b, depth_dim):
            value.kernel, b = ("matmul_outer_product",), self._make_contiguous(value, b, column_dim)
        else:
            value.kernel = ("matmul_inner_product",)
            a, b = (self._make_contiguous(value, view, depth_dim) for view in (a, b))
        value.inputs = [a, b, *addend]

    def _is_outer_product_cheaper(self, value: Value, a: View, b: View, depth_dim: int) -> bool:
        batch, lane_count, column_dim = self.batch, self.graph.lane_count, value.contiguous_dim
        m = math.prod(size for size, stride in zip(value.shape, b.strides) if not stride)
        n, depth = value.shape[column_dim], cost_model.get_depth(value)
        if column_dim == batch.get_dim(value):
            n *= cost_model.count_tokens(batch, value)
        is_tiled = batch.get_dim(value) == depth_dim
        tile_count = divide_up(batch.size, batch.tile_size) if is_tiled else 1
        outer = cost_model.estimate_outer_product_cycles(m, n, depth, lane_count)
        inner = cost_model.estimate_inner_product_cycles(m, n, depth, lane_count, tile_count)
        copy_cycles = self._estimate_copy_cycles(value, b, column_dim) - sum(
            self._estimate_copy_cycles(value, view, depth_dim) for view in (a, b)
        )
        return copy_cycles <= (inner - outer) * value.size / (m * n)
