"""Deriving short formulas for an op or a layer from its real rules, and formatting arrays."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..core import Edge, Node, wrap_array
from ..tracing.ir import BUILTIN_OPS
from .backward_steps import ExpressionTracer, run_local_rules
from .expressions import Expression, sort_dependencies
from .folding import NodeGroup
from .names import NameTable
from .numpy_printer import Symbol, format_source, render_for_display
from .simplify import simplify_expressions
from .textbook import fit_textbook_form

MAX_FORMULA_LENGTH = 800  # characters; shared subexpressions could make it grow exponentially
MAX_LAYER_FORMULA_LENGTH, MAX_LAYER_NODE_COUNT = 160, 40  # beyond these a layer is not written out
PLACEHOLDER = re.compile(r"\b(d?)_(\d+)_\b")  # `_1_` is a value, and `d_1_` is its gradient
OPAQUE_RULE = "backward(d_0_)"  # stands for a rule that is too long
_SCOPE = "layer", None  # the simplifier combines expressions of the same layer


class Formula(str):
    """The text of a formula.

    Attributes:
        template: a Python expression with placeholders, since names like `0.weight` do not parse.
        names: the name for each placeholder's number.
    """

    template: str
    names: dict[int, str]

    def __new__(cls, template: str, names: dict[int, str] | None = None) -> Formula:
        names = names or {}
        text = PLACEHOLDER.sub(lambda m: "d_" * len(m[1]) + names[int(m[2])], template)
        formula = super().__new__(cls, text)
        formula.template, formula.names = template, names
        return formula

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.template, self.names


class GroupFormulas(NamedTuple):
    forward: Formula
    rules: list[tuple[Edge, Formula]]
    definitions: dict[str, Formula]
    note: str
    operands: list[Any]  # the edges and the arrays of data that the group reads
    is_complete: bool  # False if a rule was too long to write out


def format_values(array: np.ndarray, max_count: int = 6, digits: int = 4) -> str:
    """List the elements of `array`, or give their range if there are more than `max_count`."""

    def format_nested(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(format_nested, value))}]"
        return str(value) if type(value) is int else f"{float(value) + 0.0:.{digits}g}"

    if array.size <= max_count:
        return format_nested(array.tolist())
    low, high = format_nested(array.min().item()), format_nested(array.max().item())
    return "holds NaN" if low == "nan" else f"all {low}" if low == high else f"from {low} to {high}"


def list_inputs(nodes: list[Node]) -> dict[Any, tuple[Edge | None, np.ndarray]]:
    """Return the edge and the array of each tensor that `nodes` read, in order of first use."""
    members, inputs = set(nodes), dict[Any, Any]()
    for node in nodes:
        for edge, value in zip(node.parents, node.values[1:]):
            if isinstance(value, np.ndarray) and edge not in members:
                inputs.setdefault(id(value) if edge is None else edge, (edge, value))
    return inputs


class FormulaWriter:
    """Writes the formulas of one graph. Groups of the same structure share one derivation."""

    def __init__(self, names: NameTable, root: Edge) -> None:
        self._names, self._root = names, root
        self._templates: dict[Any, tuple[str, list[tuple[int, str]]]] = {}

    def write_formulas(self, group: NodeGroup) -> GroupFormulas:
        nodes, inputs = group.nodes, list_inputs(group.nodes)
        operands: list[Any] = [nodes[-1], *(v if e is None else e for e, v in inputs.values())]
        is_loss = bool(group.label) and nodes[-1] is self._root
        is_layer = group.scope is not None and not group.is_container
        is_small = len(nodes) <= MAX_LAYER_NODE_COUNT and not group.is_container
        form = fit_textbook_form(group, inputs) if is_layer and is_small else None
        edges = [i for i, (edge, _) in enumerate(inputs.values(), 1) if edge is not None]
        forward, rules = "", [(index, "") for index in edges]
        if is_small and not (form and len(form.rules) == len(edges)):
            forward, rules = self._derive_templates(nodes, inputs, is_loss)
        if group.label:  # a formula that is too long becomes a call
            shown = [i for i, v in enumerate(operands[1:], 1) if self._is_argument(v)]
            function = group.function_name
            function = function if is_layer and function.isidentifier() else "op"
            if not 0 < len(forward) <= MAX_LAYER_FORMULA_LENGTH:
                forward = f"{function}({', '.join(f'_{i}_' for i in shown)})"
            rules = [(i, rule * (len(rule) <= MAX_LAYER_FORMULA_LENGTH)) for i, rule in rules]
        definitions = {}
        if form:
            symbols = {"out": "_0_", "d": "d_0_"}
            symbols |= {k: f"_{i}_" for i, k in enumerate(form.operands, len(operands))}

            def convert(text: str) -> str:
                text = re.sub(r"^d \* ", "", text) if is_loss else text
                text = re.sub(r"\w+", lambda match: symbols.get(match[0], match[0]), text)
                return text and format_source(Symbol(text))

            operands += form.operands.values()
            forward = convert(form.forward)
            fitted = {i: form.rules.get(operands[i]) for i, _ in rules}
            rules = [(i, convert(fitted[i] or "") or rule) for i, rule in rules]
            definitions = {symbol: convert(text) for symbol, text in form.definitions.items()}

        def make_formula(template: str) -> Formula:
            indices = sorted({int(match[2]) for match in PLACEHOLDER.finditer(template)})
            return Formula(template, {i: self._names.get_name(operands[i]) for i in indices})

        used = [0, *(int(match[2]) for match in PLACEHOLDER.finditer(forward))]
        return GroupFormulas(
            make_formula(forward),
            [(operands[i], make_formula(rule or OPAQUE_RULE)) for i, rule in rules],
            {symbol: make_formula(text) for symbol, text in definitions.items()},
            form.note if form else "",
            [operands[i] for i in dict.fromkeys(edges + used) if i],
            all(rule for _, rule in rules),
        )

    def _is_argument(self, operand: Any) -> bool:
        """Whether `operand` was passed to its layer, and is not an internal mask or constant."""
        if not isinstance(operand, np.ndarray):
            return True
        return self._names.has_user_name(self._names.find_original(operand))

    def _derive_templates(self, nodes: list[Node], inputs: dict[Any, Any], is_loss: bool) -> Any:
        numbers = {key: index for index, key in enumerate([*nodes, *inputs])}
        # A layer's own scalar, such as the divisor of a mean, is written as a number.
        constants = {
            key: value.item()
            for key, (edge, value) in inputs.items()
            if len(nodes) > 1 and not value.ndim and edge is None and not self._is_argument(value)
        }
        signature: list[Any] = [is_loss, *constants.values()]
        for node in nodes:
            signature += node.op if node.op in BUILTIN_OPS else node, repr(node.options)
            for edge, value in zip(node.parents, node.values[1:]):
                if isinstance(value, np.ndarray):
                    number = numbers[id(value) if edge is None else edge]
                    value = number, edge is None, value.shape, value.dtype
                signature.append(repr(value))
        if (key := tuple(signature)) not in self._templates:
            self._templates[key] = _trace_templates(nodes, inputs, constants, is_loss)
        return self._templates[key]


def _trace_templates(
    nodes: list[Node], inputs: dict[Any, Any], constants: dict[Any, Any], is_loss: bool
) -> tuple[str, list[tuple[int, str]]]:
    """Return the forward of `nodes`, and the number and the gradient of each of their `inputs`."""
    numbers = {key: index for index, key in enumerate(inputs, 1)}
    values = {k: Expression(None, [], {}, v.shape, v.dtype) for k, (_, v) in inputs.items()}
    symbols = {values[key]: f"_{number}_" for key, number in numbers.items()}
    for key, number in constants.items():
        values[key] = _make_constant(values[key], number if number % 1 else int(number))
    tracer, last = ExpressionTracer(), nodes[-1]
    aliases = {}  # from the tracer's expression for a saved array to ours
    for node in nodes:
        operands, seen = [], {id(node.values[0])}
        for edge, value in zip(node.parents, node.values[1:]):
            if not isinstance(value, np.ndarray):
                operands.append(value)
            # A Function's node lists its saved tensors after its inputs.
            elif edge is not None or id(value) not in seen or node.op in BUILTIN_OPS:
                operands.append(values[id(value) if edge is None else edge])
                aliases[tracer.get_expression(value)] = operands[-1]
                seen.add(id(value))
        values[node] = Expression(node.op, operands, node.options, node.shape, node.dtype.numpy)
        aliases[tracer.get_expression(node.values[0])] = values[node]
    # A single op is shown as it was called.
    forward = _render_template(values[last], symbols, simplifies=len(nodes) > 1)
    grad = np.ones(last.shape, last.dtype.numpy)
    seed = tracer.get_expression(grad)
    symbols |= {values[last]: "_0_", seed: "d_0_"}
    if is_loss:
        aliases[seed] = _make_constant(seed, 1)
    with tracer:
        grads = run_local_rules(nodes, wrap_array(grad))
        results = [(numbers[edge], tracer.get_expression(value.array)) for edge, value in grads]
    if len(nodes) > 1:
        results.sort(key=lambda result: result[0])
    for expression in tracer.graph.expressions:
        expression.inputs = [aliases.get(operand, operand) for operand in expression.inputs]
        expression.scope, expression.is_backward = _SCOPE, True
    return forward, [(i, _render_template(aliases.get(e, e), symbols)) for i, e in results]


def _make_constant(like: Expression, value: float) -> Expression:
    options = {"shape": like.shape, "value": value, "dtype": like.dtype}
    return replace(like, op=ops.full, options=options)


def _render_template(result: Expression, leaves: dict[Any, str], simplifies: bool = True) -> str:
    if simplifies:
        simplified = simplify_expressions(sort_dependencies([result], leaves), leaves)
        leaves = {simplified[leaf]: text for leaf, text in leaves.items() if leaf in simplified}
        result = simplified[result]
    symbols = {leaf: Symbol(text) for leaf, text in leaves.items()}
    for expr in sort_dependencies([result], leaves):
        if expr.op is None and expr not in symbols:  # an array that a rule made or captured
            symbols[expr] = Symbol(format_values(expr.array) if expr.array.size <= 6 else "data")
        elif expr not in symbols:
            symbol = render_for_display(expr, [symbols.get(v, v) for v in expr.inputs])
            symbols[expr] = symbol if len(symbol.text) < MAX_FORMULA_LENGTH else Symbol("...")
    text = re.sub(r"\bnp\.", "", format_source(symbols[result]).replace("np.s_[", "index["))
    return re.sub(r"\d+\.\d{7,}(e-?\d+)?", lambda match: f"{float(match[0]):.6g}", text)
