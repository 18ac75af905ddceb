"""The common mistakes in a backward pass, and what each does to a gradient."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from .. import ops
from ..autograd import Tensor
from ..core import Edge, Node, OpKind, wrap_array
from ..core.engine import unbroadcast_gradient
from .backward_steps import BackwardStep, run_local_rules, sum_input_grads
from .folding import NodeGroup, group_by_layer, split_group
from .formulas import list_inputs
from .names import ModulePaths, find_layer_scope, format_owner
from .textbook import Namespace, fit_textbook_form

type Mistake = tuple[str, Edge, np.ndarray]  # its description, and the change in an edge's gradient

_INPUT_FOR_OUTPUT = "the derivative of {} was taken at the wrong value: its input z for its output."
_OUTPUT_FOR_INPUT = "the derivative of {} was taken at the wrong value: its output a for its input."
# A table maps a wrong gradient, in the symbols of `textbook`, to its description. `right` is the
# correct gradient, and `slope` is an activation's derivative.
_ACTIVATION_MISTAKES = {
    "d": "a missing activation derivative. The gradient went through {} unchanged.",
    "d * (1 - x**2)": _INPUT_FOR_OUTPUT,
    "d * x * (1 - x)": _INPUT_FOR_OUTPUT,
    "d * (1 - tanh(out) ** 2)": _OUTPUT_FOR_INPUT,
    "d * sigmoid(out) * (1 - sigmoid(out))": _OUTPUT_FOR_INPUT,
    "d * (slope.max() + slope.min() - slope)": "an inverted mask. {} passes the whole gradient "
    "where its input is positive.",
    "d * (d > 0)": "a mask from the gradient. The mask of {} comes from its input.",
    "d * out": "the activation in place of its derivative. Multiply by the slope of {}.",
    "d * x": "the input in place of the derivative. Multiply by the slope of {}.",
    "slope": "a missing chain rule. Multiply the slope of {} by the gradient that comes in.",
    "d + slope": "a sum in place of a product. Multiply by the slope of {}.",
    "d / slope": "a quotient in place of a product. Multiply by the slope of {}.",
    "d * out * (1 - out)": "the sigmoid's derivative, a * (1 - a), which is not that of {}.",
    "d * (1 - out**2)": "the derivative of tanh, 1 - a ** 2, which is not that of {}.",
    "d * (x > 0)": "the derivative of ReLU, a mask, which is not that of {}.",
    "d * (1 - out)": "a missing factor or square. The derivative of {} is not 1 - a.",
    "d * (1 - out) ** 2": "a misplaced square. The derivative of {} is not (1 - a) ** 2.",
    "d * (1 + out**2)": "a sign inside the derivative of {}, which is not 1 + a ** 2.",
    "d * out / x": "half of the product rule. Both factors of {} depend on its input.",
}
# For these losses the gradient is `s * (p - t)`, from the prediction, the target and a factor.
_FITTED_FACTOR = "np.vdot(right, p - t) / np.vdot(p - t, p - t)"
_LOSS_SYMBOLS = {  # the logits `z`, and then `p`, `t` and `s`
    "cross_entropy": ("x", "softmax(x)", "y if y.shape == x.shape else one_hot(y)", _FITTED_FACTOR),
    "log_softmax": ("x", "softmax(x)", "d / sum(d)", _FITTED_FACTOR),
    "binary_cross_entropy_with_logits": ("x", "sigmoid(x)", "y", _FITTED_FACTOR),
    "binary_cross_entropy": ("np.log(x / (1 - x))", "x", "y", "right / (p - t)"),
    "mse_loss": ("x", "x", "y", _FITTED_FACTOR),
}
_LOSS_MISTAKES = {
    "s * p": "a missing target. In {}, subtract the one-hot labels or the targets from the output.",
    "-s * t": "a missing output. The gradient of {} is the prediction minus the target.",
    "s * (p + t)": "a sign. In {}, the one-hot labels or the targets are subtracted, not added.",
    "s * (p - t.max(0))": "d[:, y] -= 1, which changes whole columns. Each row has its own label: "
    "write d[np.arange(n), y] -= 1.",
    "s * (p - np.isin(np.arange(len(x)), t.argmax(1))[:, None])": "d[y] -= 1, which changes whole "
    "rows. Write d[np.arange(n), y] -= 1.",
    "s * (p - t.argmax(1)[:, None])": "class numbers in place of one-hot labels. Subtract 1 at "
    "each row's label.",
    "s * p - t": "a 1/n too early. Subtract the one-hot labels or the targets, and then divide.",
    "s * (z - t)": "logits in place of probabilities. Apply the softmax or the sigmoid first.",
    "s * (p.round() - t)": "predicted classes in place of probabilities. Do not round them.",
    "s * (np.log(p) - t)": "log-probabilities in place of probabilities. Take their exp.",
    "s * (p / p.max(1, keepdims=True) - t)": "a softmax that is not divided by its row's sum.",
    "s * (exp(x) - t)": "a softmax that is not divided by its row's sum.",
    "s * (exp(x) / exp(x).sum(0) - t)": "a softmax over the wrong axis. Each row must sum to 1.",
    "s * (exp(x) / exp(x).sum() - t)": "a softmax over the whole batch. Each row must sum to 1.",
    "right * p * (1 - p)": "a derivative applied twice. p - target already includes the softmax "
    "or the sigmoid.",
    "s * (p - t) ** 2": "the squared error in place of its derivative, 2 * error.",
    "s * np.abs(p - t)": "an absolute value. The gradient keeps the sign of output - target.",
}
_NORM_MISTAKES = {
    "g / sigma": "constant statistics. The mean and the variance in {} depend on its input too.",
    "(g - mean(g)) / sigma": "a missing path through the variance of {}.",
    "(g - x_hat * mean(g * x_hat)) / sigma": "a missing path through the mean of {}.",
    "(g - sum(g) - x_hat * sum(g * x_hat)) / sigma": "sums in place of means in the rule of {}.",
    "(g - mean(g) + x_hat * mean(g * x_hat)) / sigma": "the sign of the variance's term in {}.",
    "right * sigma": "a missing division by the standard deviation in {}.",
    "right / sigma": "the variance in place of the standard deviation in {}.",
    "(d - mean(d) - x_hat * mean(d * x_hat)) / sigma": "a missing factor: the weight of {}.",
    "sum_rows(d * x)": "the input of {} in place of the normalized input.",
    "sum_rows(d * out)": "the output of {} in place of the normalized input.",
    "d": "a missing rule. The gradient went through {} unchanged.",
}
_LAYER_MISTAKES = {
    **dict.fromkeys(_LOSS_SYMBOLS, _LOSS_MISTAKES),
    "layer_norm": _NORM_MISTAKES,
    "batch_norm": _NORM_MISTAKES,
    "embedding": {
        "put(0 * x, d.reshape(y.size, -1), y.ravel())": "lost repeats in {}. d[tokens] += g keeps "
        "one row for each token: use np.add.at."
    },
    "mean": {"right * (x.size / out.size)": "a missing 1/n. A mean divides its gradient too."},
}


class MistakeSimulator:
    """Makes each mistake in the backward pass that `steps` describe."""

    def __init__(self, steps: dict[Node, BackwardStep], paths: ModulePaths) -> None:
        self._steps, self._paths = steps, paths
        self._layers = group_by_layer([*reversed(steps)], paths)[::-1]
        # A user's module may contain a whole network, so its parts are also tried separately.
        self._parts = [
            part
            for layer in self._layers
            for part in (split_group(layer, paths)[::-1] if layer.is_user_code else [layer])
        ]
        self._uses = [(p, *u) for p in self._parts for u in sum_input_grads(p.nodes, steps).items()]
        self._values: list[tuple[str, np.ndarray]] = []  # that a learner may use for another
        self._grads: list[tuple[str, np.ndarray]] = []
        for part in self._parts:
            label, last = self._get_label(part), part.nodes[-1]
            self._values.append((f"the output of {label}", last.values[0]))
            self._grads.append((f"the gradient of the output of {label}", steps[last].grad))
            data = (array for edge, array in list_inputs(part.nodes).values() if edge is None)
            self._values += [(f"the data that {label} reads", array) for array in data]

    def add_parameters(self, parameters: Mapping[str, Tensor], final: Mapping[str, Any]) -> None:
        for name, parameter in parameters.items():
            self._values.append((name, parameter.array))
            if name in final and not np.array_equal(final[name], parameter.array):
                self._values.append((f"the updated {name}", np.asarray(final[name])))

    def _get_label(self, group: NodeGroup) -> str:
        return format_owner(group.scope[0], self._paths) if group.scope else group.nodes[0].op.name

    def list_layers(self, edges: Container[Edge]) -> list[str]:
        """Return the labels of the layers that send a gradient to one of `edges`."""
        return list(dict.fromkeys(self._get_label(p) for p, edge, _ in self._uses if edge in edges))

    def simulate_mistakes(self, edges: Container[Edge]) -> Iterator[Mistake]:
        """Yield each mistake that changes the gradient of one of `edges`, likely ones first."""
        for group in [*self._parts, *(layer for layer in self._layers if layer.is_user_code)]:
            grads = sum_input_grads(group.nodes, self._steps)
            if grads := {edge: grad for edge, grad in grads.items() if edge in edges}:
                for text, edge, wrong in self._evaluate_formulas(group, grads):
                    yield text, edge, wrong - grads[edge]
        use_counts = Counter(edge for _, edge, _ in self._uses)
        for part, edge, grad in self._uses:
            if use_counts[edge] > 1 and edge in edges:
                text = f"a missing path. The gradients of a value's {use_counts[edge]} uses add, "
                yield f"{text}and the one from {self._get_label(part)} is left out.", edge, -grad
        for node in self._steps:
            if node.op.kind is OpKind.CONTRACTION:
                yield from self._substitute_operands(node, edges)

    def _evaluate_formulas(self, group: NodeGroup, grads: dict[Edge, Any]) -> Iterator[Mistake]:
        """Yield each wrong gradient that `group` might send to the edges in `grads`."""
        nodes, inputs, label = group.nodes, list_inputs(group.nodes), self._get_label(group)
        function, last = group.function_name, nodes[-1]
        d, out = self._steps[last].grad, last.values[0]
        (x, *others) = [v for _, v in sorted(inputs.values(), key=lambda item: item[0] is None)]
        form = fit_textbook_form(group, inputs)
        symbols = form.namespace if form else Namespace(-1, x=x, y=[*others, x][0], out=out)
        symbols.update(d=d, put=ops.put.forward)
        symbols["g"] = symbols.evaluate("d if y is x or y.shape == x.shape else d * y")
        table = _LAYER_MISTAKES.get(function, {})
        edge_count = sum(edge is not None for edge, _ in inputs.values())
        for edge, right in grads.items():
            symbols["right"] = right
            if function in _LOSS_SYMBOLS:
                for symbol, formula in zip("zpts", _LOSS_SYMBOLS[function]):
                    symbols[symbol] = symbols.evaluate(formula)
            elif edge_count == 1 and x.shape == d.shape and not table:
                table = _ACTIVATION_MISTAKES
                symbols["slope"] = run_local_rules(nodes, wrap_array(np.ones_like(d)))[0][1].array
            for formula, text in table.items():
                if (wrong := symbols.evaluate(formula)).shape == right.shape:
                    yield text.format(label), edge, wrong
            if form and table is _ACTIVATION_MISTAKES:
                wrong = Namespace(-1, x=out, out=out, d=d).evaluate(form.rules[edge])
                yield _OUTPUT_FOR_INPUT.format(label), edge, wrong

    def _substitute_operands(self, node: Node, edges: Container[Edge]) -> Iterator[Mistake]:
        """Run the rules of a matrix product with another array in place of each operand."""
        scope = find_layer_scope(node.scope)
        label = format_owner(scope[0], self._paths) if scope else node.op.name
        grad, input_grads = self._steps[node]
        operands = [grad, *node.values]
        row_numbers = np.arange(len(grad)).reshape(-1, *[1] * (grad.ndim - 1))
        text = f"only one row in {label}. Add the gradients of all rows."
        variants = [(text, 0, grad * (row_numbers == i)) for i in (0, len(grad) - 1)]
        for index, operand in enumerate(operands):
            if index == 3 and operand.T.shape == operand.shape:
                text = f"a transpose. Going back through {label}, multiply by W, not by W.T."
                variants.append((text, index, operand.T))
            role = {0: "the gradient of its output", 2: "its input", 3: "its weight"}.get(index)
            for name, other in (self._values if index else self._grads) if role else ():
                if (other.size, other.shape[-1:]) == (operand.size, operand.shape[-1:]):
                    text = f"the wrong variable. The rule of {label} needs {role}, not {name}."
                    variants.append((text, index, other.reshape(operand.shape)))
        rules: Any = node.op.grad
        for edge, right, _ in input_grads if isinstance(rules, tuple) else ():
            rule = next(rule for rule, parent in zip(rules, node.parents) if parent is edge)
            for text, index, other in variants if edge in edges else ():
                arrays = [*operands[:index], other.astype(grad.dtype), *operands[index + 1 :]]
                wrong = unbroadcast_gradient(rule(*map(wrap_array, arrays), **node.options), edge)
                if (change := wrong.array - right).any():
                    yield text, edge, change
