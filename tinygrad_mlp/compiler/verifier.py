"""The invariants of a graph. The tests check them after lowering and after every pass."""

import math
from collections.abc import Iterator

from ..kernels import registry
from .ir import ATTRIBUTE_TYPES, Graph, Opcode, Value, View
from .passes.tiling import is_tile_local
from .printer import format_graph
from .schedule import TiledLoop

_REDUCTION_OPCODES = (Opcode.SUM, Opcode.AMAX, Opcode.ARGMAX, Opcode.DOT)


class VerificationError(Exception):
    """A graph violates an invariant, which is a bug in the last pass that ran."""


def verify_graph(graph: Graph) -> None:
    """Raise VerificationError for the first invariant that `graph` violates."""
    for violation in _find_violations(graph):
        raise VerificationError(f"{violation}, in this graph:\n{format_graph(graph)}")


def _find_violations(graph: Graph) -> Iterator[str]:
    defined: set[Value] = set()
    for index, value in enumerate(graph.values):
        if value in defined or not defined.issuperset(value.get_dependencies()):
            yield f"value {index} ({value.opcode}) is repeated or precedes one of its dependencies"
        defined.add(value)
        for violation in _find_value_violations(value, graph):
            yield f"value {index} ({value.opcode}) {violation}"
    for view in graph.get_results():
        if view.value not in defined or not _is_in_bounds(view):
            yield "a result is undefined or out of bounds"
    for buffer, view in graph.stores.items():
        expected = Opcode.BUFFER, view.value.dtype, math.prod(view.shape)
        if (buffer.opcode, buffer.dtype, buffer.size) != expected or not view.is_contiguous:
            yield "a store does not match the dtype, size or layout of its buffer"
    if graph.schedule:
        yield from _find_schedule_violations(graph)


def _is_in_bounds(view: View) -> bool:
    spans = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    low = view.offset + sum(span for span in spans if span < 0)
    high = view.offset + sum(span for span in spans if span > 0)
    return 0 in view.shape or (low >= 0 and high < view.value.size)


def _find_value_violations(value: Value, graph: Graph) -> Iterator[str]:
    views = value.inputs + value.untiled_inputs
    if not isinstance(value.attributes, ATTRIBUTE_TYPES.get(value.opcode, type(None))):
        yield f"has attributes of type {type(value.attributes).__name__}"
    if (value.function is not None) != (value.opcode is Opcode.ELEMENTWISE):
        yield "must have a function exactly if it is elementwise"
    if not all(map(_is_in_bounds, views)):
        yield "reads out of bounds"
    if not all(view.find_physical_view() for view in views):
        yield "merges dims of an input that are not adjacent in its layout"
    kept_shape = value.iteration_shape[: -1 if value.opcode in _REDUCTION_OPCODES else None]
    if value.opcode is Opcode.DOT:  # it may reduce several dims
        kept_shape = kept_shape[: len(value.shape) - value.is_partial]
    if kept_shape != value.shape[value.is_partial :] or len({v.shape for v in value.inputs}) > 1:
        yield "has an input that does not match its iteration shape"
    is_arithmetic = value.opcode in (Opcode.ELEMENTWISE, Opcode.SUM, Opcode.AMAX, Opcode.DOT)
    if is_arithmetic and any(view.value.dtype != value.dtype for view in value.inputs):
        yield "has an input of another dtype"
    if value.is_loop_invariant and not all(v.is_loop_invariant for v in value.get_dependencies()):
        yield "is loop-invariant, but depends on a value that is not"
    if value.function and len(value.inputs) != (arity := registry.ARITY[value.function.name]):
        yield f"has {len(value.inputs)} inputs instead of {arity}"


def _find_schedule_violations(graph: Graph) -> Iterator[str]:
    scheduled: set[Value] = set()
    for item in graph.schedule:
        dims = item.tiled_dims if isinstance(item, TiledLoop) else {}
        for value in dims if isinstance(item, TiledLoop) else [item]:
            dependencies = value.get_dependencies()
            if value in scheduled or not scheduled.issuperset(dependencies):
                yield f"a {value.opcode} is scheduled twice or before one of its dependencies"
            if not all(
                is_tile_local(value, dims[value], v, dims[v]) for v in dependencies if v in dims
            ):
                yield f"a {value.opcode} reads another tile of a value in its own loop"
            scheduled.add(value)
    if scheduled != set(graph.values):
        yield "the schedule does not contain exactly the graph's values"
