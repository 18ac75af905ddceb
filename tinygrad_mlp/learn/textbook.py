"""Writing a layer's gradient in a textbook's terms, such as `softmax(x)` and `one_hot(y)`.

The tables hold terms, but no signs or coefficients. Those come from a least-squares fit to what the
real rules compute, and a formula is used only if it reproduces that. So it does not depend on how
a layer is composed of ops, and it follows options such as `reduction` and `label_smoothing`.
"""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..core import Edge, Node, wrap_array
from .backward_steps import run_local_rules
from .folding import NodeGroup

# `x` is the first input, `y` and `z` are others, `out` is the output, and `d` is its gradient.
# `[a; b]` stands for a linear combination of `a` and `b`.
_NORM_RULES = (
    *(f"[{g}; mean({g}); x_hat * mean({g} * x_hat)] / sigma" for g in "gd"),
    "[sum_rows(d * x_hat)]",
)
_RULES = {
    "cross_entropy": (
        "d * [softmax(x); one_hot(y)]",
        "d * [softmax(x); y]",
        "d * [softmax(x); one_hot(y); 1]",
        "d[:, None] * [softmax(x); one_hot(y)]",
        "d * sum(z * one_hot(y)) * [softmax(x); one_hot(y)]",
        "d * (y >= 0)[:, None] * [softmax(x); one_hot(y)]",
    ),
    "nll_loss": ("d * [one_hot(y)]",),
    "binary_cross_entropy": ("d * [x; y] / (x * (1 - x))",),
    "binary_cross_entropy_with_logits": ("d * [sigmoid(x); y]",),
    "softmax": ("out * [d; sum(d * out)]",),
    "log_softmax": ("[d; softmax(x) * sum(d)]",),
    "embedding": ("[scatter_add(d, y)]",),
    "relu": ("d * [(x > 0)]",),
    "leaky_relu": ("d * [(x > 0); (x <= 0)]",),
    "elu": ("d * [(x > 0); (x <= 0) * exp(x)]",),
    "selu": ("d * [(x > 0); (x <= 0) * exp(x)]",),
    "gelu": ("d * [Phi(x); x * phi(x)]", "d * [(1 + u); x * (1 - u**2); x**3 * (1 - u**2)]"),
    "softsign": ("[d / (1 + abs(x)) ** 2]",),
    "silu": ("d * [sigmoid(x); out * (1 - sigmoid(x))]",),
    "mish": ("d * [tanh(softplus(x)); x * sigmoid(x) * (1 - tanh(softplus(x)) ** 2)]",),
    "softplus": ("d * [sigmoid(x)]",),
    "logsigmoid": ("d * [sigmoid(-x)]",),
    "layer_norm": _NORM_RULES,
    "batch_norm": _NORM_RULES,
    "rms_norm": (
        *(f"[{g}; x * mean({g} * x) / rms**2] / rms" for g in "gd"),
        "[sum_rows(d * x / rms)]",
    ),
}
# Each is tried if the rules use the symbol before it.
_FORWARDS = (
    ("g", "x_hat * y + z"), ("g", "x_hat * y"), ("x_hat", "x_hat"), ("g", "x / rms * y"),
    ("Phi", "x * Phi(x)"), ("u", "x * (1 + u) / 2"), ("sigmoid", "x * sigmoid(x)"),
)  # fmt: skip
_DEFINITIONS = {
    "sigma": "sqrt(var(x) + eps)",
    "x_hat": "(x - mean(x)) / sigma",
    "rms": "sqrt(mean(x**2) + eps)",
    "g": "d * y",
    "u": "tanh(0.797885 * (x + 0.044715 * x**3))",
}
_NOTES = {
    "mean": "mean is over axis {axis}",
    "sum": "sum is over axis {axis}",
    "sum_rows": "sum_rows sums over the other axes",
    "Phi": "Phi is the standard normal distribution function, and phi is its density",
    "scatter_add": "scatter_add adds each row of the gradient to the row at its index",
}
TOLERANCE = 1e-4  # relative


class TextbookForm(NamedTuple):
    """Formulas in the symbols of `operands`. `rules` may lack some inputs."""

    forward: str
    rules: dict[Edge, str]
    definitions: dict[str, str]
    note: str
    operands: dict[str, Any]  # an edge or an array, by symbol
    namespace: Namespace


class Namespace(dict[str, Any]):
    """The symbols of a formula, for one guess at what the layer's arguments were."""

    def __init__(self, axis: Any, **values: Any) -> None:
        x = values["x"]

        def compute_softmax(x: np.ndarray) -> np.ndarray:
            return (e := np.exp(x - x.max(axis, keepdims=True))) / e.sum(axis, keepdims=True)

        def make_one_hot(y: np.ndarray) -> np.ndarray:
            classes = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
            return 1.0 * (y.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]) == classes)

        def scatter_add(d: np.ndarray, y: np.ndarray) -> np.ndarray:
            return ops.scatter_add.forward(d.reshape(y.size, -1), y.ravel(), shape=x.shape)

        super().__init__(
            values,
            axis=axis,
            np=np,
            exp=np.exp,
            tanh=np.tanh,
            sqrt=np.sqrt,
            sigmoid=ops.sigmoid.forward,
            softplus=lambda x: np.logaddexp(x, 0),
            softmax=compute_softmax,
            one_hot=make_one_hot,
            scatter_add=scatter_add,
            Phi=lambda x: (1 + wrap_array(np.asarray(x / 2**0.5)).erf().array) / 2,
            phi=lambda x: np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
            sum_rows=lambda v: wrap_array(v).sum_to_size(self["y"].shape).array,
            **{
                name: functools.partial(getattr(np, name), axis=axis, keepdims=True)
                for name in ("sum", "mean", "var")
            },
        )

    def __missing__(self, symbol: str) -> Any:
        return self.setdefault(symbol, self.evaluate(_DEFINITIONS[symbol]))

    def evaluate(self, formula: str) -> np.ndarray:
        """Return the value of the library's own `formula`, or NaN if it does not apply."""
        try:
            with np.errstate(all="ignore"):
                return np.asarray(eval(_compile_formula(formula), {}, self))
        except ValueError, TypeError, IndexError, NameError, RuntimeError:
            return np.array(np.nan)


@functools.cache
def _compile_formula(formula: str) -> Any:
    return compile(formula, "<textbook>", "eval")


def fit_textbook_form(group: NodeGroup, inputs: dict[Any, Any]) -> TextbookForm | None:
    """Return the formulas of the layer `group`, if the tables have terms that fit it.

    `inputs` is from `list_inputs`.
    """
    name, nodes, out = group.function_name, group.nodes, group.nodes[-1].values[0]
    if name not in _RULES:
        return None
    # The backward pass is linear in `d`, so a random one tests more than the real one would.
    d = np.asarray(np.random.default_rng(0).uniform(1, 2, out.shape), out.dtype)
    (first_edge, _), *_ = edges = [item for item in inputs.values() if item[0] is not None]
    grads = {edge: grad.array for edge, grad in run_local_rules(nodes, wrap_array(d))}
    for namespace, operands in _guess_arguments(name, nodes, inputs, d):
        if not (first_rule := _fit_rules(name, grads.get(first_edge), namespace)):
            continue
        others = ((e, _fit_rules(name, grads.get(e), namespace)) for e, _ in edges[1:])
        rules = {first_edge: first_rule} | {edge: rule for edge, rule in others if rule}
        symbols = set(re.findall(r"\w+", " ".join(rules.values())))
        symbols |= {"y"} if "g" in symbols else set()
        forward = "x[y]" if name == "embedding" else f"{name}(x{', y' * ('y' in symbols)})"
        formulas = (formula for symbol, formula in _FORWARDS if symbol in symbols)
        matches = (f for f in formulas if _is_close(namespace.evaluate(f), out))
        forward = next(matches, forward)
        definitions = {symbol: text for symbol, text in _DEFINITIONS.items() if symbol in symbols}
        note = "; ".join(text for symbol, text in _NOTES.items() if symbol in symbols)
        note = note.format_map(namespace)
        return TextbookForm(forward, rules, definitions, note, operands, namespace)
    return None


def _guess_arguments(
    name: str, nodes: list[Node], inputs: dict[Any, Any], d: np.ndarray
) -> Iterator[tuple[Namespace, dict[str, Any]]]:
    """Yield each plausible choice of `y`, `axis` and `eps`, since a node records no arguments."""
    first = next(item for item in inputs.values() if item[0] is not None)
    x, others = first[1], [item for item in inputs.values() if item is not first]
    dims = tuple(range(x.ndim))
    axes: Any = {
        **dict.fromkeys(["layer_norm", "rms_norm"], (*dims[-1:], *(dims[i:] for i in dims[:-1]))),
        "batch_norm": [0 if x.ndim == 2 else (0, *dims[2:])],
    }.get(name, dims[::-1] if "softmax" in name else [int(x.ndim > 1)])
    numbers = [v for node in nodes for v in node.values if type(v) is float and 0 < v < 0.1]
    for index, (edge, y) in enumerate(others):
        if y.dtype.kind == "b" and y.shape == x.shape and y.ndim:  # a one-hot mask gives the labels
            others[index] = edge, np.where(y.any(axes[0]), y.argmax(axes[0]), -100)
    floats = [first, *(item for item in others if item[1].ndim and item[1].dtype.kind == "f")]
    for axis, second in itertools.product(axes, [*others, first]):
        items = {"x": first, "y": second, "z": floats[-1]}
        arrays = {k: v.astype(float) if v.dtype.kind == "f" else v for k, (_, v) in items.items()}
        eps, out = min(numbers, default=1e-5), nodes[-1].values[0]
        operands = {k: array if edge is None else edge for k, (edge, array) in items.items()}
        yield Namespace(axis, d=d, out=out, eps=eps, **arrays), operands


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    limit = TOLERANCE * np.abs(expected).max(initial=0)
    return actual.shape == expected.shape and bool((np.abs(actual - expected) <= limit).all())


def _fit_rules(name: str, grad: np.ndarray | None, namespace: Namespace) -> str:
    """Return the first rule of `name` that has coefficients which reproduce `grad`, or ""."""
    for rule in _RULES[name] if grad is not None and grad.any() else ():
        assert grad is not None
        prefix, _, rest = rule.rpartition("[")
        combination, _, suffix = rest.partition("]")
        terms = combination.split("; ")
        columns = [namespace.evaluate(f"{prefix}({term}){suffix}") for term in terms]
        if columns[0].shape == grad.shape:
            with contextlib.suppress(ValueError):  # a term such as `mean(g)` is broadcast
                columns = [np.broadcast_to(column, grad.shape) for column in columns]
        if any(c.shape != grad.shape or not np.isfinite(c).all() for c in (*columns, grad)):
            continue
        matrix = np.stack([column.ravel() for column in columns], 1).astype(float)
        # A confident model's terms cancel, and its rounding errors are relative to the terms.
        for scale in (np.ones(len(matrix)), np.abs(matrix).sum(1) + 1e-30):
            scaled, target = matrix / scale[:, None], grad.ravel() / scale
            weights, _, rank, _ = np.linalg.lstsq(scaled, target)
            if rank == len(terms) and _is_close(scaled @ weights, target):
                return _format_combination(prefix, dict(zip(terms, weights.tolist())), suffix)
    return ""


def _format_combination(prefix: str, weights: dict[str, float], suffix: str) -> str:
    """Write the sum of the weighted terms, with the first one's weight as a common factor."""
    largest = max(map(abs, weights.values()))
    weights = {term: weight for term, weight in weights.items() if abs(weight) > 1e-5 * largest}
    factor, text = abs(next(iter(weights.values()))), ""
    for term, weight in weights.items():
        product = f"{abs(weight) / factor:.3g} * {term}".removesuffix(" * 1").removeprefix("1 * ")
        text += f" {'-' if weight < 0 else '+'} {product}"
    text, count = f"{prefix}({text.removeprefix(' + ').strip()}){suffix}", round(1 / factor)
    if not math.isclose(count * factor, 1, rel_tol=2e-3):
        return f"{factor:.4g} * {text}"
    return text if count == 1 else f"{text} / {count}"
