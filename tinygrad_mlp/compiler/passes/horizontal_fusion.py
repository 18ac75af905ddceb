"""Packing of small parameters and their state, so that one chain of kernels updates them all.

These passes know no optimizer: they look for stores that are computed by the same elementwise
expression. They run only on a graph with a `packing`, because the user's arrays are then out of
date until the runtime copies the packed buffers back.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from .. import cost_model
from ..ir import BufferAttributes, Graph, Opcode, ParameterPacking, Value, View
from ..strides import round_up
from ..structure import BufferSlot


def _get_slot(buffer: Value) -> int:
    return buffer.get_attributes(BufferAttributes).slot


def _can_pack(packing: ParameterPacking, buffers: Sequence[Value]) -> bool:
    """Whether packing `buffers` together agrees with what has been packed so far."""
    slots = tuple(map(_get_slot, buffers))
    return slots in packing.packed_slots or (
        packing.locations.keys().isdisjoint(slots)
        and set(packing.packed_slots.values()).isdisjoint(slots)
    )


def _pack_buffers(
    packing: ParameterPacking, buffers: Sequence[Value], offsets: Sequence[int], size: int
) -> BufferAttributes:
    slots = tuple(map(_get_slot, buffers))
    if slots not in packing.packed_slots:
        packing.packed_slots[slots] = packed_slot = len(packing.slots)
        packing.slots.append(BufferSlot(packing.slots[slots[0]].dtype, size))
        packing.locations |= {slot: (packed_slot, offset) for slot, offset in zip(slots, offsets)}
    return BufferAttributes(packing.packed_slots[slots])


def is_packing_consistent(packing: ParameterPacking, graphs: Sequence[Graph]) -> bool:
    """Whether no graph stores on its own to a scalar that another graph has deduplicated."""
    stored_slots = (_get_slot(buffer) for graph in graphs for buffer in graph.stores)
    return packing.deduplicated_slots.isdisjoint(stored_slots)


def deduplicate_scalar_state(graph: Graph) -> None:
    """Keep one of the scalars that start equal and have the same update, as step counts do."""
    if (packing := graph.packing) is None:
        return
    groups: dict[Hashable, list[Value]] = defaultdict(list)
    for buffer, view in graph.stores.items():
        if (equal_slot := graph.slots[_get_slot(buffer)].equal_slot) is not None:
            new = view.value
            update: Hashable = view
            if new.function and new.size == 1 and buffer in new.get_dependencies():
                update = new.function, *(None if v.value is buffer else v for v in new.inputs)
            groups[update, equal_slot].append(buffer)

    replacements: dict[Value, Value] = {}
    for buffers in groups.values():
        buffers.sort(key=_get_slot)
        if len(buffers) > 1 and _can_pack(packing, buffers):
            packing.deduplicated_slots.update(map(_get_slot, buffers))
            buffers[0].attributes = _pack_buffers(packing, buffers, [0] * len(buffers), 1)
            for duplicate in buffers[1:]:
                replacements[duplicate] = buffers[0]
                del graph.stores[duplicate]
    if replacements:
        _replace_scalars(graph, replacements)


def _replace_scalars(graph: Graph, replacements: dict[Value, Value]) -> None:
    """Apply `replacements`, and eliminate the common scalar subexpressions that result."""

    def replace_values(views: Sequence[View]) -> list[View]:
        return [
            v._replace(value=replacements[v.value]) if v.value in replacements else v for v in views
        ]

    scalars: dict[Hashable, Value] = {}
    for value in graph.values:
        value.inputs = replace_values(value.inputs)
        value.untiled_inputs = replace_values(value.untiled_inputs)
        if not value.shape and value.opcode in (Opcode.ELEMENTWISE, Opcode.CONVERT):
            key = value.function, value.dtype, *value.inputs
            replacements[value] = scalars.setdefault(key, value)
    graph.stores = dict(zip(graph.stores, replace_values(list(graph.stores.values()))))
    graph.outputs = replace_values(graph.outputs)
    graph.eliminate_dead_code()


def fuse_parameter_updates(graph: Graph) -> None:
    """Replace the updates that have the same expression by one update of packed buffers."""
    if (packing := graph.packing) is None:
        return
    subgraphs = _find_update_subgraphs(graph)
    readers: dict[Value, set[int]] = defaultdict(set)
    for index, values in enumerate(subgraphs):
        for value in values:
            for view in value.inputs:
                readers[view.value].add(index)
    shared_inputs = {value for value, indices in readers.items() if len(indices) > 1}

    groups: dict[Hashable, list[_Update]] = defaultdict(list)
    for values in subgraphs:
        if (update := _Update(values, graph, shared_inputs)).is_packable:
            groups[update.expression, tuple(sorted(update.stores.items()))].append(update)
    for updates in groups.values():
        updates.sort(key=lambda update: update.first_slot)
        states = (
            [update.vectors[index].value for update in updates] for index in updates[0].stores
        )
        if len(updates) > 1 and all(_can_pack(packing, buffers) for buffers in states):
            _merge_updates(graph, updates, packing)
    graph.eliminate_dead_code()


def _find_update_subgraphs(graph: Graph) -> list[list[Value]]:
    """Return the connected groups of elementwise values that are used only to compute stores."""
    users, outputs = graph.get_users(), {view.value for view in graph.outputs}
    subgraph_of: dict[Value, list[Value]] = {}
    for value in reversed(graph.values):
        readers = [user for user in users[value] if user is not None]
        if (
            value.opcode is Opcode.ELEMENTWISE
            and value.dtype == graph.compute_dtype
            and value.has_default_layout
            and value.size <= cost_model.MAX_PACKED_SIZE
            and not (value.is_loop_invariant or value in outputs)
            and all(user in subgraph_of and user.shape == value.shape for user in readers)
        ):
            joined = {id(subgraph_of[user]): subgraph_of[user] for user in readers}
            subgraph = [value, *itertools.chain(*joined.values())]
            subgraph_of.update(dict.fromkeys(subgraph, subgraph))
    ordered: dict[int, list[Value]] = defaultdict(list)
    for value in graph.values:
        if value in subgraph_of:
            ordered[id(subgraph_of[value])].append(value)
    return list(ordered.values())


class _Update:
    """The update of one parameter.

    Attributes:
        vectors: the inputs that differ between parameters, and are therefore packed.
        expression: each value's function and inputs. An input is a scalar `View`, the index of an
            earlier value, or `~index` for one of `vectors`.
        stores: for the index of each vector that is written, the index of its new value.
    """

    def __init__(self, values: list[Value], graph: Graph, shared_inputs: set[Value]) -> None:
        self.size, self.is_packable = values[0].size, True
        self.vectors: list[View] = []
        indices = {value: index for index, value in enumerate(values)}

        def describe_input(view: View) -> View | int:
            if view.value in indices:
                self.is_packable &= view.covers_value
                return indices[view.value]
            is_shared = view.value in shared_inputs or view.value.opcode is Opcode.CONSTANT
            if not any(view.strides) and (self.size > 1 or is_shared):
                return view.select_dims([])
            self.is_packable &= view.value.opcode is not Opcode.BUFFER or view.covers_value
            if view not in self.vectors:
                self.vectors.append(view)
            return ~self.vectors.index(view)

        self.expression = tuple((v.function, tuple(map(describe_input, v.inputs))) for v in values)
        stores = {buffer: view for buffer, view in graph.stores.items() if view.value in indices}
        sources = [view.value for view in self.vectors]
        self.is_packable &= all(
            v.covers_value and buffer in sources for buffer, v in stores.items()
        )
        self.is_packable &= sum(source in graph.stores for source in sources) == len(stores)
        self.stores = {
            sources.index(b): indices[v.value] for b, v in stores.items() if b in sources
        }
        self.first_slot = min(map(_get_slot, stores), default=0)


def _merge_updates(graph: Graph, updates: list[_Update], packing: ParameterPacking) -> None:
    # Each parameter starts on a vector boundary, so that a kernel may fill its last vector.
    sizes = (round_up(update.size, graph.lane_count) for update in updates)
    *offsets, size = itertools.accumulate(sizes, initial=0)
    shape, dtype, template = (size,), graph.compute_dtype, updates[0]

    vectors = []
    for index in range(len(template.vectors)):
        views = [update.vectors[index] for update in updates]
        if index in template.stores:
            parts = [view.value for view in views]
            packed = Value(
                Opcode.BUFFER, shape, dtype, (), _pack_buffers(packing, parts, offsets, size)
            )
        else:
            packed = Value(Opcode.PACK, shape, dtype)
        for view, offset in zip(views, offsets):
            part = view.value
            if index in template.stores:
                del graph.stores[part]
            else:
                if not _can_compute_into_pack(view):
                    part = graph.add_value(Value(Opcode.CONVERT, view.shape, dtype, [view]))
                packed.control_dependencies.append(part)
            part.storage_alias = packed, offset
        vectors.append(graph.add_value(packed))

    merged: list[Value] = []

    def get_input(item: View | int) -> View:
        if isinstance(item, View):
            return item.broadcast_to(shape)
        return (merged[item] if item >= 0 else vectors[~item]).full_view

    for function, inputs in template.expression:
        views = [get_input(item) for item in inputs]
        merged.append(
            graph.add_value(Value(Opcode.ELEMENTWISE, shape, dtype, views, function=function))
        )
    for vector_index, value_index in template.stores.items():
        graph.stores[vectors[vector_index]] = merged[value_index].full_view


def _can_compute_into_pack(view: View) -> bool:
    value = view.value
    has_storage = value.opcode in (Opcode.BUFFER, Opcode.CONSTANT) or value.storage_alias
    is_movable = not has_storage and not value.is_loop_invariant
    return is_movable and view.covers_value and value.has_default_layout
