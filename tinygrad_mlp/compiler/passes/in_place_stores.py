"""Buffer assignment for stores."""

from collections import defaultdict

from ..ir import STORAGE_OPCODES, Graph, Opcode, ScatterAttributes, Value, View
from ..schedule import TiledLoop
from ..strides import Shape

_FALLIBLE_OPCODES = frozenset((Opcode.CHECK, Opcode.TAKE, Opcode.SCATTER_ADD, Opcode.HOST_CALL))


def _list_fallible_values(graph: Graph) -> list[Value]:
    """Leave out each SCATTER_ADD whose indices a TAKE also checks, as an embedding's are."""

    def describe_check(indices: list[View], shape: Shape) -> tuple[object, ...]:
        return shape, *((v.value, v.offset, v.shape[:1], v.strides[:1]) for v in indices)

    values = [value for value in graph.values if value.opcode in _FALLIBLE_OPCODES]
    takes = [value for value in values if value.opcode is Opcode.TAKE]
    checks = {describe_check(take.inputs, take.untiled_inputs[0].shape[:-1]) for take in takes}
    return [
        value
        for value in values
        if not isinstance(attributes := value.attributes, ScatterAttributes)
        or describe_check(value.untiled_inputs[1:], attributes.indexed_shape) not in checks
    ]


def store_in_place(graph: Graph) -> None:
    """Compute each stored value directly into its buffer, or else copy it there at the end.

    A store is in place if nothing later reads the buffer's old contents, and nothing later can
    fail. A run that fails therefore leaves every buffer unchanged.
    """
    positions: dict[Value, tuple[int, int]] = {}  # in the schedule, and within a loop
    for index, item in enumerate(graph.schedule):
        members = item.tiled_dims if isinstance(item, TiledLoop) else [item]
        positions.update((value, (index, inner)) for inner, value in enumerate(members))
    last_fallible_index = max((positions[v][0] for v in _list_fallible_values(graph)), default=-1)
    reads: dict[Value, list[tuple[Value, View]]] = defaultdict(list)
    for value in graph.values:
        for view in value.inputs + value.untiled_inputs:
            alias = view.value.storage_alias
            reads[alias[0] if alias else view.value].append((value, view))
    outputs = {view.value for view in graph.outputs}

    def is_read_before_write(reader: Value, view: View, writer: Value) -> bool:
        if positions[reader][0] != positions[writer][0]:
            return positions[reader] < positions[writer]
        loop = graph.schedule[positions[writer][0]]
        return (
            positions[reader] <= positions[writer]
            and (isinstance(loop, Value) or loop.tiled_dims[reader] == loop.tiled_dims[writer])
            and (reader.shape, reader.strides) == (writer.shape, writer.strides)
            and reads_in_lockstep(reader, view)
        )

    for buffer, view in graph.stores.items():
        new = view.value
        has_storage = new.opcode in STORAGE_OPCODES or new.storage_alias or new.is_loop_invariant
        if (
            has_storage
            or new in outputs
            or not view.covers_value
            or positions[new][0] <= last_fallible_index
            or not all(is_read_before_write(reader, read, new) for reader, read in reads[buffer])
        ):
            source = View(new, view.offset, buffer.shape, buffer.strides)
            new = graph.add_value(Value(Opcode.CONVERT, buffer.shape, buffer.dtype, [source]))
            graph.schedule.append(new)
        new.storage_alias = buffer, 0


def reads_in_lockstep(value: Value, view: View) -> bool:
    """Whether `value` is elementwise, and reads `view` at the offsets that it writes itself."""
    return (
        value.opcode is Opcode.ELEMENTWISE
        and view.value.size == value.size
        and view.get_physical_layout() == (0, value.strides)
    )
