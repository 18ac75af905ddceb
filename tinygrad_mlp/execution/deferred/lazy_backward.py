"""A backward pass through eager nodes, and then through lazy graphs, each as one native program."""

from collections import defaultdict
from typing import Any

import numpy as np

from ...core import run_backward, sort_topologically, thread_state, wrap_array
from ...core.engine import accumulate_grads
from ...errors import TraceError
from ...methods import Tensor
from ...runtime.loader import load_executable
from ...tracing.tracer import Tracer
from . import policy
from .lazy_graph import GraphTemplate, LazyGraph, LazyNode, SavedValues, assign_bytes
from .segment import run_eagerly


def run_lazy_backward(roots: list[tuple[Any, Tensor]]) -> int | None:
    """Propagate the gradients in `roots` and return the number of programs, or do nothing."""
    boundary = _LazyNodes()
    sort_topologically([edge for edge, _ in roots], boundary)
    graphs = dict.fromkeys(node.graph for node in boundary.found)
    if not graphs or not all(map(LazyGraph.can_run_natively, graphs)):
        return None
    grads = run_backward(roots, boundary=boundary.found)
    seeds: dict[LazyGraph, dict[int, Tensor]] = defaultdict(dict)
    for node in boundary.found:
        if node in grads:
            seeds[node.graph][node.index] = grads.pop(node)
    totals: dict[Tensor, np.ndarray] = {}
    eager_seeds = []
    for graph, graph_seeds in seeds.items():
        if not _run_program(graph, graph_seeds, totals):
            eager_seeds += [(graph.get_edge(index), grad) for index, grad in graph_seeds.items()]
    native_grads = {leaf: wrap_array(total) for leaf, total in totals.items()}
    for leaf_grads in grads, native_grads, run_backward(eager_seeds):
        accumulate_grads(leaf_grads)
    return len(graphs)


class _LazyNodes:
    """The container of all lazy nodes. `found` collects those that were looked up."""

    def __init__(self) -> None:
        self.found: dict[Any, None] = {}

    def __contains__(self, node: object) -> bool:
        if type(node) is LazyNode:
            self.found[node] = None
        return type(node) is LazyNode


def _run_program(
    graph: LazyGraph, seeds: dict[int, Tensor], totals: dict[Tensor, np.ndarray]
) -> bool:
    """Add the gradients of the leaves of `graph` to `totals`, if there is a program for `seeds`."""
    programs, key, saved = graph.template.programs, tuple(sorted(seeds)), graph.get_saved_values()
    if not graph.can_run_natively():  # a hook or a Function has used it during the eager pass
        return False
    if key not in programs and len(programs) < policy.MAX_BACKWARD_PROGRAM_COUNT:
        try:
            programs[key] = _BackwardProgram(graph.template, key, saved)
        except Exception:  # the eager pass raises it again, if it concerns the user
            programs[key] = None
    if (program := programs.get(key)) is None:
        return False
    program.run(saved, seeds)
    for index, grad in program.leaf_grads:
        if (total := totals.get(leaf := graph.leaves[index])) is None:
            totals[leaf] = grad.copy()
        else:
            total += grad
    graph.free_nodes(program.node_indices)
    return True


class _BackwardProgram:
    """Repeats the forward pass of `template`, and propagates gradients from `seed_indices`."""

    def __init__(
        self, template: GraphTemplate, seed_indices: tuple[int, ...], saved: SavedValues
    ) -> None:
        self._inputs, self._loaded_inputs = template.allocate_inputs(), dict[int, bytes]()
        self._load_inputs(saved)
        tracer = Tracer(allows_abstract=True)
        with run_eagerly(), tracer:
            tensors = template.call.run_path(self._inputs)
            thread_state.grad_enabled, nodes = False, template.list_nodes(tensors)
            self._seeds = {i: np.zeros(nodes[i].shape, nodes[i].dtype.numpy) for i in seed_indices}
            grads = run_backward([(nodes[i], wrap_array(x)) for i, x in self._seeds.items()])
            leaves = enumerate(tensors[slot] for slot in template.leaf_slots)
            outputs = {index: grads[leaf].clone() for index, leaf in leaves if leaf in grads}
        reached = set(sort_topologically(nodes[index] for index in seed_indices))
        self.node_indices = frozenset(i for i, node in enumerate(nodes) if node in reached)
        if self.node_indices & template.freed_indices:
            raise TraceError("an earlier backward pass has freed part of the graph")
        tracer.trace.outputs = [tracer.get_operand(grad.array) for grad in outputs.values()]
        self._executable = load_executable(tracer.trace)
        self._executable.run_prologue()
        self.leaf_grads = list(zip(outputs, self._executable.outputs))

    def _load_inputs(self, saved: SavedValues) -> None:
        for slot, data in saved.inputs.items():
            if self._loaded_inputs.get(slot) is not data:
                assign_bytes(self._inputs[slot], data)
                self._loaded_inputs[slot] = data

    def run(self, saved: SavedValues, seeds: dict[int, Tensor]) -> None:
        self._load_inputs(saved)
        for index, grad in seeds.items():
            self._seeds[index][...] = grad.array
        self._executable.run()
