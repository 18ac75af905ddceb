"""The description of a graph that `explain`, `draw` and the HTML page share."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..core import Edge, Node, thread_state
from ..tracing.ir import BUILTIN_OPS
from .backward_steps import (
    BackwardStep,
    ExpressionTracer,
    collect_nodes,
    collect_outputs,
    observe_backward,
    restore_freed_values,
    sum_input_grads,
)
from .folding import NodeGroup
from .formulas import Formula, FormulaWriter, GroupFormulas, format_values
from .names import NameTable, find_layer_scope, format_owner

type Grouping = Callable[
    [list[Node], NameTable, FormulaWriter], Iterator[tuple[NodeGroup, GroupFormulas]]
]


@dataclass
class GradientFlow:
    """The gradient that flows from a step to one of its inputs."""

    name: str  # of the input
    formula: Formula
    grad: np.ndarray
    path: int  # the index of this path, from 1
    paths: int  # the number of paths to that input
    total: np.ndarray  # the sum of the paths so far
    was_broadcast: bool

    @property
    def statement(self) -> str:
        return f"d_{self.name} {'+=' if self.path > 1 else '='} {self.formula}"

    @property
    def remark(self) -> str:
        remarks = ["summed, since it was broadcast"] if self.was_broadcast else []
        if self.paths > 1:
            total = f": paths add, total {format_values(self.total)}" if self.path > 1 else ""
            remarks.append(f"path {self.path} of {self.paths}{total}")
        return "; ".join(remarks)


@dataclass
class ExplanationStep:
    """One op, or one folded layer, of the backward pass."""

    op: str  # the name of the op, or the label of the folded layer
    op_count: int
    name: str  # of the result
    formula: Formula  # of its forward
    where: str  # the layer or function that it is part of
    inputs: list[str]
    value: np.ndarray
    grad: np.ndarray | None  # of the result; None if no gradient reaches it
    flows: list[GradientFlow]  # the gradients of the inputs
    definitions: dict[str, Formula]  # of the other symbols in the formulas
    note: str

    @property
    def location(self) -> str:
        if self.op_count > 1:
            return f"{self.op}, {self.op_count} ops"
        return f"{self.op}, in {self.where}" if self.where not in ("", self.op) else self.op


@dataclass(repr=False)
class GraphDescription:
    """A forward and a backward pass.

    Attributes:
        name, value: those of the loss.
        steps: each op or folded layer, from the loss backward.
        sources: the values of the leaves and the data, by name.
        gradients: what `backward` would add to each leaf's `.grad`, by name.
    """

    name: str
    value: float
    steps: list[ExplanationStep]
    sources: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]


def describe_graph(
    loss: Tensor, user_names: Mapping[str, Any] | None, group_nodes: Grouping
) -> GraphDescription:
    """Describe the graph of `loss`, with one step for each group that `group_nodes` yields."""
    thread_state.interpreter.on_host_read("a function of tinygrad_mlp.learn")
    root, nodes = collect_nodes(loss)
    with restore_freed_values(loss, nodes):
        has_user_code = any(
            node.op not in BUILTIN_OPS
            or any(e is not None and e.grad_hooks for e in (node, *node.parents))
            for node in nodes
        )
        with ExpressionTracer() if has_user_code else contextlib.nullcontext():
            visits, leaf_grads = observe_backward(loss)
        names = NameTable(root, nodes, user_names)
        groups = []
        for group, formulas in group_nodes(nodes, names, FormulaWriter(names, root)):
            names.get_name(group.nodes[-1])  # so that names are numbered in forward order
            groups.append((group, formulas))
        values = collect_outputs(nodes)
    outputs: dict[Any, Any] = {node: group.nodes[-1] for group, _ in groups for node in group.nodes}
    sources = {} if nodes else {names.get_name(root): loss.array.copy()}

    def register_input(operand: Any) -> str:
        if isinstance(operand, Node):
            return names.get_name(outputs[operand])
        array = operand.array if isinstance(operand, Tensor) else names.find_original(operand)
        if (name := names.get_name(operand)) not in sources:
            sources[name] = array.copy()
        return name

    terms = [_collect_terms(group, formulas, visits) for group, formulas in groups]
    path_counts = Counter(edge for group_terms in terms for edge, *_ in group_terms)
    path_indices: Counter[Edge] = Counter()
    totals: dict[Edge, np.ndarray] = {}
    steps = []
    for (group, formulas), group_terms in zip(reversed(groups), reversed(terms)):
        last, flows = group.nodes[-1], []
        for edge, formula, grad, was_broadcast in group_terms:
            path_indices[edge] += 1
            totals[edge] = np.asarray(totals[edge] + grad) if edge in totals else grad
            path = path_indices[edge], path_counts[edge], totals[edge]
            flows.append(GradientFlow(register_input(edge), formula, grad, *path, was_broadcast))
        scope = find_layer_scope(last.scope) or last.scope
        steps.append(
            ExplanationStep(
                op=group.label or last.op.name,
                op_count=len(group.nodes),
                name=names.get_name(last),
                formula=formulas.forward,
                where=format_owner(scope[0], names.module_paths) if scope else "",
                inputs=list(dict.fromkeys(map(register_input, formulas.operands))),
                value=values[last].copy(),
                grad=visits[last].grad if last in visits else None,
                flows=flows,
                definitions=formulas.definitions,
                note=formulas.note,
            )
        )
    gradients = {names.get_name(leaf): grad for leaf, grad in leaf_grads.items()}
    return GraphDescription(names.get_name(root), loss.item(), steps, sources, gradients)


def _collect_terms(
    group: NodeGroup, formulas: GroupFormulas, visits: dict[Node, BackwardStep]
) -> list[tuple[Edge, Formula, np.ndarray, bool]]:
    """Pair each rule of `group` with the gradient that the real backward pass sent that way."""
    if group.label:
        totals = sum_input_grads(group.nodes, visits)
        return [
            (edge, rule, totals[edge], False) for edge, rule in formulas.rules if edge in totals
        ]
    grads = visits[node].input_grads if (node := group.nodes[0]) in visits else []
    return [(g.edge, rule, g.value, g.was_broadcast) for g, (_, rule) in zip(grads, formulas.rules)]
