"""The compiler's entry point, and the order of its passes."""

from collections.abc import Callable

from .emitter import emit_program
from .ir import Graph, ParameterPacking
from .lowering import lower_trace
from .passes.batch_axis import find_batch_axis
from .passes.elementwise_fusion import fuse_elementwise
from .passes.hoisting import hoist_loop_invariants
from .passes.horizontal_fusion import (
    deduplicate_scalar_state,
    fuse_parameter_updates,
    is_packing_consistent,
)
from .passes.in_place_stores import store_in_place
from .passes.layout import assign_layouts
from .passes.matmul_fusion import fuse_into_matmul, fuse_into_sums
from .passes.tiling import schedule_tiled_loops
from .program import ProgramGroup
from .strides import get_contiguous_strides, map_to_base_dims
from .structure import Structure

# Each pass changes the graph in place, and leaves it valid by `verifier.verify_graph`.
PASSES: tuple[Callable[[Graph], None], ...] = (
    deduplicate_scalar_state,
    fuse_into_matmul,
    hoist_loop_invariants,
    find_batch_axis,
    assign_layouts,
    fuse_into_sums,
    fuse_parameter_updates,
    fuse_elementwise,
    schedule_tiled_loops,
    store_in_place,
)


def compile_structure(structure: Structure) -> ProgramGroup:
    """Compile each trace of `structure` to a relocatable program. This is a pure function."""
    packing, graphs = ParameterPacking(list(structure.slots)), []
    for trace in structure.traces:
        graph = lower_trace(trace, packing.slots, structure.target)
        graph.packing = packing if trace.packs_parameters else None
        for run_pass in PASSES:
            run_pass(graph)
        graphs.append(graph)
    if not is_packing_consistent(packing, graphs):
        traces = tuple(trace._replace(packs_parameters=False) for trace in structure.traces)
        return compile_structure(structure._replace(traces=traces))
    programs = tuple(
        emit_program(graph, [output.dtype for output in trace.outputs])
        for graph, trace in zip(graphs, structure.traces)
    )
    get_contiguous_strides.cache_clear()  # these hit only within one compilation
    map_to_base_dims.cache_clear()
    packed_buffers = tuple(packing.slots[len(structure.slots) :])
    return ProgramGroup(programs, packed_buffers, packing.locations)
