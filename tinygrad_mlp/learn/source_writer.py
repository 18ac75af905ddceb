"""Writing the trace of a model as the source of `backprop`, with a textbook's variable names."""

import builtins
import itertools
import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import ops
from .expressions import Expression, sort_dependencies
from .model_trace import ModelTrace, Objective
from .names import find_layer_scope, format_owner, get_module_paths, list_scopes
from .numpy_printer import HELPER_SOURCES, Code, Symbol, format_source, render_expression
from .simplify import ARITHMETIC_OPS, simplify_expressions

MAX_EXPRESSION_WIDTH = 66  # characters; a longer expression is split into several statements
_NOUNS = {
    "sum": "total", "add": "sum", "sub": "difference", "mul": "product", "div": "ratio",
    "reshape": "reshaped", "permute": "transposed", "expand": "repeated", "where": "masked",
    "neg": "negated", "pow": "power", "copy": "float", "amax": "max", "bernoulli": "mask",
}  # fmt: skip
_RESERVED_NAMES = {"np", "math", "params", "x", "y", "n", "grads", "backprop"}


class SourceWriter:
    """`is_general` says whether `trace` is valid for any row count."""

    def __init__(self, objective: Objective, trace: ModelTrace, is_general: bool) -> None:
        self.objective, self.trace, self.is_general = objective, trace, is_general
        self.module_paths = get_module_paths([objective.model])
        self.simplified = simplify_expressions(trace.expressions)
        self.loss = self.simplified[trace.loss]
        self.gradients = {k: self.simplified[v] for k, v in trace.gradient_expressions.items()}
        live = set(sort_dependencies([self.loss, *self.gradients.values()]))
        execution_order = (v for expr in self.simplified.values() for v in (*expr.inputs, expr))
        self.expressions = sort_dependencies(expr for expr in execution_order if expr in live)
        self.names: dict[Expression, str] = {}  # of the expressions that get their own statement
        self.primals: dict[Expression, Expression] = {}  # from a value's gradient to the value
        self.layers: dict[int, tuple[str, str]] = {}  # the result's name and number, by scope id
        self.arguments = list(zip("xy", (trace.inputs, trace.targets), objective.is_tuple))
        self.used_names = {*_RESERVED_NAMES, *HELPER_SOURCES, *vars(builtins)}
        self._name_arguments()
        self._name_layers()
        self._name_gradients()

    def _make_unique_name(self, *candidates: str) -> str:
        """Return the first of `candidates` that is unused, or else the last with a number."""
        numbered = (f"{candidates[-1]}_{count}" for count in itertools.count(2))
        for candidate in itertools.chain(candidates, numbered):
            unaccented = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", candidate))
            name = re.sub(r"\W", "_", unaccented, flags=re.ASCII)
            name = name if name[:1].isalpha() else f"p_{name}"
            if name not in self.used_names and not keyword.iskeyword(name):
                break
        self.used_names.add(name)
        return name

    def _assign_name(self, expr: Expression | None, *candidates: str) -> None:
        if expr is not None and expr not in self.names:
            self.names[expr] = self._make_unique_name(*candidates)

    def _get_gradient_name(self, expr: Any) -> str | None:
        primal_name = self.names.get(self.primals.get(expr))  # type: ignore[arg-type]
        return self.names.get(expr) or (primal_name and f"d_{primal_name}")

    def _list_names(self, expr: Expression, consumer: Expression | None) -> Iterator[str]:
        """Yield names for an intermediate result, the most informative first."""
        if name := self._get_gradient_name(expr):
            yield name
        if consumer and consumer.op in (ops.add, ops.sub):
            yield from [f"{name}_term"] if (name := self._get_gradient_name(consumer)) else []
        core: Any = expr  # what remains without constant factors and offsets
        while (operand := _get_only_operand(core)) and operand.op and operand not in self.names:
            core = operand
        layer_name, number = self.layers.get(id(find_layer_scope(expr.scope)), ("hidden", ""))
        noun = "mask" if expr.dtype.kind == "b" else _NOUNS.get(core.op.name, core.op.name)
        noun = "std" if noun == "sqrt" and "norm" in layer_name else noun
        noun = "rows" if expr.op is ops.reshape and len(expr.shape) == 2 else noun
        if not expr.is_backward and noun in ("exp", "total", "mask", "std", "erf"):
            yield from [noun] * (noun != "std" or not number) + [f"{noun}{number}"]
        names = [self.names[v] for v in sort_dependencies([expr], self.names) if v in self.names]
        names = [name for name in names if name.startswith("d_")] or names
        yield from (f"{name}_{noun}" for name in names if "_" not in name.removeprefix("d_"))
        yield f"{'d_' * expr.is_backward}{layer_name}_{noun}"

    def _name_arguments(self) -> None:
        for letter, expressions, is_tuple in self.arguments:
            for i, expr in enumerate(expressions, 1):
                self.names[expr] = self._make_unique_name(f"{letter}{i}") if is_tuple else letter
        self._assign_name(self.loss, "loss")

    def _name_layers(self) -> None:
        """Layer k has the weights Wk and bk, the weighted sum zk, and the activation ak."""
        by_layer: dict[int, list[Expression]] = {}
        for expr in self.trace.expressions:
            if expr.op and not expr.is_backward and (scope := find_layer_scope(expr.scope)):
                by_layer.setdefault(id(scope), []).append(expr)
        parameters = {expr: name for name, expr in self.trace.parameters.items()}
        layer = 0
        for expressions in by_layer.values():
            owner = (scope := find_layer_scope(expressions[0].scope))[0]
            result = self.simplified[expressions[-1]]
            inputs = [v for expr in expressions for v in expr.inputs if isinstance(v, Expression)]
            if all(any(s[0] == "linear" for s in list_scopes(expr.scope)) for expr in expressions):
                for operand in inputs:
                    if layer and operand.op and operand not in expressions:
                        self._assign_name(self.simplified[operand], f"a{layer}")
                layer += 1
                self._assign_name(result, f"z{layer}")
                for operand in filter(parameters.__contains__, inputs):
                    self._assign_name(operand, f"{'W' if len(operand.shape) == 2 else 'b'}{layer}")
            elif id(owner) in self.module_paths and result.op:
                is_activation = not list(owner.parameters()) and f"a{layer}" not in self.used_names
                kind = "a" if is_activation else type(owner).__name__.lower().removesuffix("1d")
                self._assign_name(result, f"{kind}{layer or ''}")
                for operand in filter(parameters.__contains__, inputs if "norm" in kind else ()):
                    letter = "beta" if parameters[operand].endswith("bias") else "gamma"
                    self._assign_name(operand, f"{letter}{layer or ''}")
            self.layers[id(scope)] = self.names.get(result, "hidden"), str(layer or "")
        for expr, name in parameters.items():
            path, _, attribute = name.rpartition(".")
            if path.isdigit():
                kind = type(self.objective.model.get_submodule(path)).__name__.lower()
                self._assign_name(expr, f"{kind}_{attribute}", f"{kind}{path}_{attribute}")
            self._assign_name(expr, name)
        self.layer_values = set(self.names)
        variables: dict[tuple[int, str], Expression] = {}  # a layer's variable names one value
        for expr, name in self.trace.variable_names.items():
            if expr.op and expr in self.simplified and self.simplified[expr].op:
                variables.setdefault((id(find_layer_scope(expr.scope) or expr), name), expr)
        for (scope_id, name), expr in variables.items():
            layer_name, number = self.layers.get(scope_id, ("hidden", ""))
            self._assign_name(self.simplified[expr], name, name + number, f"{layer_name}_{name}")

    def _name_gradients(self) -> None:
        for name, expr in self.gradients.items():
            self._assign_name(expr, f"d_{self.names[self.trace.parameters[name]]}")
        for pair in reversed(self.trace.primals):
            grad, value = map(self.simplified.get, pair)
            if value is None or grad is None or not grad.is_backward or _is_trivial(grad):
                continue
            if value in self.layer_values:
                self._assign_name(grad, f"d_{self.names[value]}")
            self.primals.setdefault(grad, value)

    def write_module(self, assumptions: list[str]) -> str:
        constants, body = self._write_statements()
        notes = [f"# This assumes that {assumption}." for assumption in assumptions]
        body = [*notes, *self._write_unpacking("\n".join(body)), *body, *self._write_return()]
        text = "\n".join(f"    {line}".rstrip() for line in body)
        helpers = [code for name, code in HELPER_SOURCES.items() if re.search(rf"\b{name}\(", text)]
        header = "import math\n\n" * any("math." in code for code in helpers) + "import numpy as np"
        header += "\n\n" + "\n".join(constants) if constants else ""
        return "\n\n\n".join([header, *helpers, f"def backprop(params, x, y):\n{text}\n"])

    def _write_unpacking(self, body: str) -> list[str]:
        names = {key: self.names[expr] for key, expr in self.trace.parameters.items()}
        lines = [
            f"{', '.join(layer.values())} = " + ", ".join(f"params[{key!r}]" for key in layer)
            for layer in _split_by_layer(names)
        ]
        for letter, expressions, is_tuple in self.arguments:
            if is_tuple:
                lines.append(f"[{', '.join(self.names[expr] for expr in expressions)}] = {letter}")
        row_count_source = f"len({self.names[self.trace.inputs[0]]})"
        if not self.is_general:
            condition = f"{row_count_source} == {self.objective.row_count}"
            lines.append(f"assert {condition}, 'the model is tied to this size'")
        elif re.search(r"\bn\b", body):
            lines.append(f"n = {row_count_source}")
        return lines

    def _write_statements(self) -> tuple[list[str], list[str]]:
        uses = Counter(operand for expr in self.expressions for operand in expr.inputs)
        symbols: dict[Expression, Symbol] = {}
        constants, lines, section = [], ["", "# Forward"], ("", False)
        first_name, first_parameter = next(iter(self.objective.trainable.items()))
        float_dtype = Code(f"{self.names[self.trace.parameters[first_name]]}.dtype")

        def render_with_dtype(expr: Expression) -> Symbol:
            dtype = float_dtype if expr.dtype == first_parameter.dtype.numpy else expr.dtype
            options = expr.options | ({"dtype": dtype} if "dtype" in expr.options else {})
            symbol = render_expression(expr, [symbols.get(v, v) for v in expr.inputs], options)
            values = expr.inputs[1:] if expr.op is ops.where else expr.inputs
            if expr.op in (ops.where, ops.expand) and all(map(_is_number, values)):
                return symbol.astype(dtype)  # NumPy would choose float64
            return symbol

        def write_statement(expr: Expression, consumer: Expression | None = None) -> None:
            nonlocal section
            if expr not in self.names:
                self._assign_name(expr, *self._list_names(expr, consumer))
            scope = find_layer_scope(expr.scope) or expr.scope
            owner = format_owner(scope[0], self.module_paths) if scope else "the model"
            if expr.is_backward and not section[1]:
                lines.extend(["", "# Backward: d_v is the gradient of the loss by v"])
            comment = f"  # {' '.join(owner.split())}" * ((owner, expr.is_backward) != section)
            lines.append(f"{self.names[expr]} = {format_source(symbols[expr])}{comment}")
            section = owner, expr.is_backward or section[1]
            symbols[expr] = Symbol(self.names[expr])

        for expr in self.expressions:
            if expr.op is None:
                text = self.names.get(expr) or _render_constant(expr.array)
                if expr not in self.names and len(text) > MAX_EXPRESSION_WIDTH / 2:
                    self._assign_name(expr, self.trace.buffer_names.get(expr, "constant"))
                    constants.append(f"{self.names[expr]} = {text}")
                symbols[expr] = Symbol(self.names.get(expr, text))
                continue
            parts = [v for v in expr.inputs if v in symbols and v.op and v not in self.names]
            symbols[expr] = render_with_dtype(expr)
            for part in sorted(dict.fromkeys(parts), key=lambda v: -len(symbols[v].text)):
                if len(format_source(symbols[expr])) > MAX_EXPRESSION_WIDTH:
                    write_statement(part, expr)
                    symbols[expr] = render_with_dtype(expr)
            operand = expr.inputs[0] if expr.op is ops.permute else _get_only_operand(expr)
            is_short = operand in self.names or _is_trivial(expr)  # as `a.T` and `2 * a` are
            if expr in self.names or (uses[expr] > 1 and not is_short):
                write_statement(expr)
        return constants, lines

    def _write_return(self) -> list[str]:
        items = [
            f"{key!r}: {self.names[self.gradients[key]]}"
            if key in self.gradients
            else f"{key!r}: np.zeros_like({self.names[self.trace.parameters[key]]})"
            for key in self.objective.trainable
        ]
        if len(line := f"return loss, {{{', '.join(items)}}}") <= 92:
            return [line]
        layers = _split_by_layer(dict(zip(self.objective.trainable, items)))
        return ["return loss, {", *(f"    {', '.join(layer.values())}," for layer in layers), "}"]


def _split_by_layer(texts: dict[str, str]) -> list[dict[str, str]]:
    """Split `texts`, keyed by parameter name, into lines of up to two entries of one layer."""
    layers = itertools.groupby(texts.items(), lambda item: item[0].rpartition(".")[0])
    return [dict(pair) for _, items in layers for pair in itertools.batched(items, 2, strict=False)]


def _get_only_operand(expr: Expression) -> Expression | None:
    """Return `a` if `expr` is arithmetic on `a` and a number."""
    operands = [operand for operand in expr.inputs if not _is_number(operand)]
    return operands[0] if expr.op in ARITHMETIC_OPS and len(operands) == 1 else None


def _is_number(expr: Any) -> bool:
    """Whether its source evaluates to a Python number, as `1 / n` does."""
    if not isinstance(expr, Expression):
        return True
    is_arithmetic = expr.op in (ops.full, *ARITHMETIC_OPS)
    return is_arithmetic and not expr.shape and all(map(_is_number, expr.inputs))


def _is_trivial(expr: Expression) -> bool:
    """Whether it is inlined at every use, as `1 / n` and `W1.T` are."""
    return _is_number(expr) or (expr.op is ops.permute and expr.inputs[0].op is None)


def _render_constant(array: np.ndarray | Code) -> str:
    if isinstance(array, Code):
        return array
    if array.ndim == 1 and array.dtype.kind == "i" and (array == np.arange(len(array))).all():
        return f"np.arange({len(array)})"
    if array.dtype == np.float32:  # the shortest decimals that round-trip
        digits = array.astype(str).astype(np.float64).tolist()
        return f"np.array({format_source(digits)}, np.float32)"
    return format_source(array)
