"""Loop-invariant code motion."""

from .. import cost_model
from ..ir import BufferAttributes, Graph, Opcode


def hoist_loop_invariants(graph: Graph) -> None:
    """Move values that depend on no varying buffer, such as `1 - beta`, into the prologue."""
    for value in graph.values:
        if value.opcode is Opcode.BUFFER:
            slot = graph.slots[value.get_attributes(BufferAttributes).slot]
            value.is_loop_invariant = slot.is_invariant and value not in graph.stores
        elif value.opcode not in (Opcode.DRAW, Opcode.HOST_CALL):
            value.is_loop_invariant = value.size <= cost_model.MAX_HOISTED_SIZE and all(
                dependency.is_loop_invariant for dependency in value.get_dependencies()
            )
