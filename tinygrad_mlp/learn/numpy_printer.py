"""Rendering an expression as NumPy source.

Ops that have an operator or a common idiom are listed here. Any other op, including a user's, is
rendered by running its forward on Symbols, which return the source of each NumPy call.
"""

import ast
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..tracing.ir import BUILTIN_OPS
from .expressions import OVERWRITTEN, Expression

_OPERAND = re.compile(r"(?<=\()[^\W\d]\w*(?=\))|\w*_v_\w*")  # a name in parentheses
_OPERATOR_SYMBOLS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**", "matmul": "@",
    "equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">",
    "greater_equal": ">=", "bitwise_and": "&", "bitwise_or": "|",
}  # fmt: skip


class Code(str):
    """Source text that is used in place of a value."""

    def __repr__(self) -> str:
        return str(self)


class RenderError(ValueError):
    """A value or an op has no NumPy source."""


def render_literal(value: Any) -> str:
    """Return source for `value`, which is a Symbol or a constant."""
    if isinstance(value, Symbol):
        return f"({value.text})"
    if isinstance(value, np.ndarray):
        return f"np.array({render_literal(value.tolist())}, np.{value.dtype.name})"
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple | list):
        items = "".join(f"{render_literal(item)}, " for item in value)
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return f"np.{np.dtype(value).name}"
    if isinstance(value, float) and not math.isfinite(value):
        return "(" + repr(value).replace("inf", "np.inf").replace("nan", "np.nan") + ")"
    if isinstance(value, int | float | str | None) or value is Ellipsis:
        return f"({value!r})"
    if value in (float, int, bool):
        return value.__name__
    raise RenderError(f"a {type(value).__name__} cannot be written as source")


def _render_subscript(key: Any) -> str:
    def render_item(item: Any) -> str:
        if not isinstance(item, slice):
            return "..." if item is Ellipsis else render_literal(item)
        bounds = (item.start, item.stop) + (() if item.step is None else (item.step,))
        return ":".join("" if bound is None else render_literal(bound) for bound in bounds)

    parts = list(key) if isinstance(key, tuple) else [key]
    if len(parts) > 1 and parts[-1] is Ellipsis:
        parts.pop()
    return ", ".join(map(render_item, parts))


def _render_call(function: str, /, *args: Any, **kwargs: Any) -> Symbol:
    keywords = [f"{name}={render_literal(value)}" for name, value in kwargs.items()]
    return Symbol(f"{function}({', '.join([*map(render_literal, args), *keywords])})")


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """A proxy for an array. Each operation on it returns the source of that operation."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Symbol:
        name = ufunc.__name__
        if getattr(np, name, None) is not ufunc:
            raise RenderError(f"{name} is not part of NumPy")
        kwargs.pop("out", None)  # as in `result += bias`, which continues with the returned Symbol
        if method == "__call__" and name in _OPERATOR_SYMBOLS and not kwargs:
            return Symbol(f" {_OPERATOR_SYMBOLS[name]} ".join(map(render_literal, args)))
        if name == "negative":
            return Symbol(f"-{render_literal(args[0])}")
        path = "abs" if name == "absolute" else name if method == "__call__" else f"{name}.{method}"
        return _render_call(f"np.{path}", *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Symbol:
        module = function.__module__.replace("numpy", "np", 1)
        return _render_call(f"{module}.{function.__name__}", *args, **kwargs)

    def __getattr__(self, name: str) -> Symbol:
        if name.startswith("_"):
            raise AttributeError(name)
        return Symbol(f"({self.text}).{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Symbol:
        return _render_call(self.text, *args, **kwargs)

    def __getitem__(self, key: Any) -> Symbol:
        return Symbol(f"({self.text})[{_render_subscript(key)}]")

    def _reject_read(self, *args: Any, **kwargs: Any) -> Any:
        raise RenderError("it reads the values of its input")

    __bool__ = __iter__ = __array__ = _reject_read


def _make_reduction_renderer(method: str) -> Callable[..., Symbol]:
    def render_reduction(
        expr: Expression, x: Symbol, dims: tuple[int, ...], keepdim: bool
    ) -> Symbol:
        reduces_all_dims = len(dims) == len(expr.inputs[0].shape)
        axis = {} if reduces_all_dims else {"axis": dims[0] if len(dims) == 1 else dims}
        return getattr(x, method)(**axis, **({"keepdims": True} if keepdim else {}))

    return render_reduction


def _render_full(expr: Expression, shape: tuple[int, ...], value: Any, dtype: Any) -> Symbol:
    if not shape:
        return Symbol(render_literal(value))
    if value in (0, 1):
        return _render_call("np.ones" if value else "np.zeros", shape, dtype)
    return _render_call("np.full", shape, value, dtype)


def _render_key(key: Any) -> Code:
    return Code(f"np.s_[{_render_subscript(key)}]")


_IDIOMS: dict[str, Callable[..., Symbol]] = {
    "pow": lambda _, x, y: Symbol(f"{render_literal(x)} ** {render_literal(y)}"),
    "matmul": lambda _, x, y: x @ y,
    "linear": lambda _, x, weight, bias: x @ weight.T + bias,
    "sign": lambda _, x: np.sign(x),
    "erf": lambda _, x: _render_call("erf", x),
    "sum": _make_reduction_renderer("sum"),
    "amax": _make_reduction_renderer("max"),
    "full": _render_full,
    "copy": lambda _, x, dtype: x.astype(dtype),
    "reshape": lambda _, x, shape: x.reshape(*shape) if shape else x.reshape(()),
    "permute": lambda _, x, dims: x.T if dims == (1, 0) else x.transpose(*dims),
    "expand": lambda _, x, shape: _render_call("np.broadcast_to", x, shape),
    "cat": lambda _, *parts, dim: _render_call("np.concatenate", list(parts), axis=dim),
    "with_slice": lambda _, x, new, key: _render_call("replaced", x, _render_key(key), new),
    "select": lambda _, x, index: x[index],
    "put": lambda _, x, new, *key: _render_call("replaced", x, _render_key(key), new),
    "scatter_add": lambda _, x, *key, shape: _render_call("scattered", x, _render_key(key), shape),
    "uniform": lambda _, generator, shape, dtype: _render_call("np.random.random", shape),
    "normal": lambda _, generator, shape, dtype: _render_call("np.random.standard_normal", shape),
    "bernoulli": lambda _, generator, shape, probability, dtype: (
        _render_call("np.random.random", shape) < probability
    ).astype(dtype),
}
_ARRAY_METHOD_OPS = ("sum", "amax", "copy", "reshape", "permute")

# The functions that the idioms call and NumPy does not provide.
HELPER_SOURCES = {
    "erf": "def erf(x):\n    return np.vectorize(math.erf, [x.dtype])(x)",
    "replaced": "def replaced(x, indices, values):\n    x = np.array(x)\n"
    "    x[indices] = values\n    return x",
    "scattered": "def scattered(values, indices, shape):\n"
    "    total = np.zeros(shape, np.result_type(values))\n"
    "    np.add.at(total, indices, values)\n    return total",
}


def render_expression(
    expr: Expression, inputs: list[Any], options: dict[str, Any] | None = None
) -> Symbol:
    """Render the op of `expr` applied to `inputs`, which are Symbols and numbers."""
    op, options = expr.op, expr.options if options is None else options
    assert op is not None
    if op is OVERWRITTEN:
        raise RenderError("it reads memory that was written through a diagonal or an untraced view")
    if op in BUILTIN_OPS and op.name in _IDIOMS:
        if op.name in _ARRAY_METHOD_OPS and not expr.inputs[0].shape:
            inputs = [_render_call("np.asarray", inputs[0])]  # it may be a Python number
        return _IDIOMS[op.name](expr, *inputs, **options)
    symbols = [v if isinstance(v, Symbol) else Symbol(render_literal(v)) for v in inputs]
    try:
        result = op.forward(*symbols, **options)
    except Exception as error:  # a user's forward may raise any exception on a Symbol
        raise RenderError(f"the forward of {op.name} is more than NumPy calls: {error}") from None
    if not isinstance(result, Symbol):
        raise RenderError(f"the forward of {op.name} is more than NumPy calls")
    return result


def render_for_display(expr: Expression, inputs: list[Any]) -> Symbol:
    """Like `render_expression`, but `sigmoid(x)` and users' ops are not expanded."""
    assert expr.op is not None
    if expr.op in BUILTIN_OPS and expr.op.name not in ("sigmoid", "relu", "bernoulli"):
        try:
            return render_expression(expr, inputs)
        except RenderError:
            pass
    return _render_call(expr.op.name if expr.op.name.isidentifier() else "op", *inputs)


def format_source(value: Any) -> str:
    """Return the source of `value`, without redundant parentheses."""
    text = render_literal(value)
    names = iter(_OPERAND.findall(text))
    return re.sub("_v_", lambda _: next(names), _format_pattern(_OPERAND.sub("_v_", text)))


@functools.lru_cache(maxsize=1024)
def _format_pattern(text: str) -> str:
    """Parsing is slow, so expressions that differ only in their operands share the result."""
    return ast.unparse(_NegationDistributor().visit(ast.parse(text)))


class _NegationDistributor(ast.NodeTransformer):
    """Rewrites `-(a * b)` as `-a * b`."""

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        inner = self.visit(node.operand)
        is_product = isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.Mult | ast.Div)
        if is_product and isinstance(node.op, ast.USub):
            return ast.BinOp(self.visit(ast.UnaryOp(node.op, inner.left)), inner.op, inner.right)
        return ast.UnaryOp(node.op, inner)
