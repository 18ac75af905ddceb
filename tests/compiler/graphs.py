"""Helpers that trace a function, and lower or run the trace without `compile`'s guards."""

from tinygrad_mlp.compiler import pipeline
from tinygrad_mlp.compiler.ir import ParameterPacking
from tinygrad_mlp.compiler.lowering import lower_trace
from tinygrad_mlp.compiler.structure import Target
from tinygrad_mlp.runtime.cache_key import extract_structure
from tinygrad_mlp.runtime.loader import load_executable
from tinygrad_mlp.tracing.aliasing import AddressRanges
from tinygrad_mlp.tracing.tracer import Tracer

TARGET = Target(vector_bytes=32, thread_count=2)


def record_trace(function, *args):
    """Trace `function`, which returns a list of tensors or None."""
    with (tracer := Tracer()):
        outputs = function(*args) or ()
        tracer.trace.outputs = [tracer.get_operand(tensor.array) for tensor in outputs]
    return tracer.trace


def run_natively(function, *args):
    executable = load_executable(record_trace(function, *args))
    executable.run_prologue()
    executable.run()
    return executable.outputs


def get_structure(function, *args, invariants=(), is_packed=False):
    is_invariant = AddressRanges(tensor.array for tensor in invariants).overlaps_range
    return extract_structure(
        [record_trace(function, *args)], [is_packed], is_invariant, (), TARGET
    )[0]


def build_graph(function, *args, last_pass=None, **options):
    """Lower `function`, and run the pipeline up to and including `last_pass`."""
    structure = get_structure(function, *args, **options)
    packing = ParameterPacking(list(structure.slots))
    graph = lower_trace(structure.traces[0], packing.slots, TARGET)
    graph.packing = packing if structure.traces[0].packs_parameters else None
    for run_pass in pipeline.PASSES[: pipeline.PASSES.index(last_pass) + 1] if last_pass else ():
        run_pass(graph)
    return graph
