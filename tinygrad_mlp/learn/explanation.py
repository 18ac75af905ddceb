"""`explain`: the backward pass, step by step."""

from collections.abc import Iterable, Iterator, Mapping
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..core import Node
from ..nn import Module
from .display import Markup, TextRepr, format_html_table
from .folding import NodeGroup, group_by_layer, split_group
from .formulas import FormulaWriter, GroupFormulas, format_values
from .names import NameTable, format_owner, list_scopes
from .page import typeset_forward, typeset_rules, write_page
from .steps import GraphDescription, describe_graph


def _format_gradient(array: np.ndarray) -> str:
    return f"shape {array.shape}, " * (array.size > 6) + format_values(array)


class Explanation(TextRepr, GraphDescription):
    """The result of `explain`: text in a terminal, a typeset table in a notebook, or a page."""

    def _format_header(self) -> str:
        header = f"{self.name} = {self.value:.4g}. d_v is the gradient of {self.name} by v."
        layer = next((step.op for step in self.steps if step.op_count > 1), None)
        return f'{header}\nPass expand="{layer}" to see the ops of a layer.' if layer else header

    def _format_footer(self) -> str:
        lines = [f"  d_{name} = {_format_gradient(grad)}" for name, grad in self.gradients.items()]
        return "\n".join(["The leaves end with", *lines])

    def _list_steps(self) -> Iterator[tuple[int, Any]]:
        return enumerate((step for step in self.steps if step.grad is not None), 1)

    def __str__(self) -> str:
        lines = [self._format_header()]
        for number, step in self._list_steps():
            lines += ["", f"{number}. {step.name} = {step.formula}    [{step.location}]"]
            definitions = [f"{symbol} = {formula}" for symbol, formula in step.definitions.items()]
            lines += [f"   where {text}" for text in (*definitions, step.note) if text]
            lines.append(f"   in   d_{step.name}: {_format_gradient(step.grad)}")
            for flow in step.flows:
                remark = f"    ({flow.remark})" if flow.remark else ""
                lines.append(f"   out  {flow.statement}: {_format_gradient(flow.grad)}{remark}")
        return "\n".join([*lines, "", self._format_footer()])

    def _repr_html_(self) -> str:
        rows = []
        for number, step in self._list_steps():
            forward = f"<strong>{escape(step.location)}</strong>{typeset_forward(step, self.name)}"
            cells = [str(number), Markup(f"{forward}gradient in: {_format_gradient(step.grad)}")]
            for flow, rule in zip(step.flows, typeset_rules(step, self.name)):
                gradient = f"{_format_gradient(flow.grad)}\n{flow.remark}".strip()
                rows.append([*cells, Markup(f'<div style="margin:6px 0">{rule}</div>{gradient}')])
                cells = ["", ""]
        header = ("", "forward", "rule and gradient out")
        return format_html_table(header, rows, f"{self._format_header()}\n{self._format_footer()}")

    def save(self, path: str | PathLike[str]) -> None:
        """Write to `path` one self-contained HTML page that steps through both passes."""
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"An explanation is saved as a page. End {str(path)!r} with .html.")
        Path(path).write_text(write_page(self), encoding="utf-8")


def explain(
    loss: Tensor, names: Mapping[str, Any] | None = None, *, expand: Any = False
) -> Explanation:
    """Describe each step of `loss.backward()`. The graph and every `.grad` are unchanged.

    A layer or a loss is one step, with one rule for each of its inputs.

    >>> import tinygrad_mlp as tg
    >>> w = tg.tensor(3.0, requires_grad=True)
    >>> loss = w * w.sin()
    >>> explain(loss)
    loss = 0.4234. d_v is the gradient of loss by v.
    <BLANKLINE>
    1. loss = w * sin1    [mul]
       in   d_loss: 1
       out  d_w = d_loss * sin1: 0.1411    (path 1 of 2)
       out  d_sin1 = d_loss * w: 3
    <BLANKLINE>
    2. sin1 = sin(w)    [sin]
       in   d_sin1: 3
       out  d_w += d_sin1 * cos(w): -2.97    (path 2 of 2: paths add, total -2.829)
    <BLANKLINE>
    The leaves end with
      d_w = -2.829

    Args:
        loss: a scalar tensor.
        names: maps additional names to tensors. By default, parameters have their names in the
            model, and other tensors those of the caller's variables.
        expand: the layers to show op by op: True for all, or one or a list of modules, module
            paths, class names and function names.
    """
    is_list = isinstance(expand, Iterable) and not isinstance(expand, str | Module)
    selectors = list(expand) if is_list else [expand] if expand not in (False, None) else []

    def group_nodes(
        nodes: list[Node], names: NameTable, writer: FormulaWriter
    ) -> Iterator[tuple[NodeGroup, GroupFormulas]]:
        selected = _select_nodes(nodes, selectors, names)
        last_users = {parent: node for node in nodes for parent in node.parents}
        stack = group_by_layer(nodes, names.module_paths)[::-1]
        while stack:
            group = stack.pop()
            members = set(group.nodes)
            if group.scope and not selected.isdisjoint(members):
                stack += [NodeGroup("", [node]) for node in reversed(group.nodes)]
            elif any(last_users[node] not in members for node in group.nodes[:-1]):
                stack += split_group(group, names.module_paths)[::-1]  # it has several outputs
            elif (formulas := writer.write_formulas(group)).is_complete:
                yield group, formulas
            else:
                stack += split_group(group, names.module_paths)[::-1]

    return Explanation(**vars(describe_graph(loss, names, group_nodes)))


def _select_nodes(nodes: list[Node], selectors: list[Any], names: NameTable) -> set[Node]:
    """Return the nodes inside the layers that `selectors` name."""
    paths, selected = names.module_paths, set[Node]()

    def is_match(selector: Any, owner: Any) -> bool:
        labels = paths.get(id(owner)), format_owner(owner, {}), format_owner(owner, paths)
        return selector in (True, owner, type(owner), *labels)

    for selector in selectors:
        found = {n for n in nodes for s in list_scopes(n.scope) if is_match(selector, s[0])}
        if not found and selector is not True:
            layers = dict.fromkeys(
                g.label for g in group_by_layer(nodes, names.module_paths) if g.label
            )
            raise ValueError(
                f"expand={selector!r} is not a layer of this graph. Its folded layers are: "
                f"{', '.join(layers) or 'none'}. Pass expand=True for all."
            )
        selected |= found
    return selected
