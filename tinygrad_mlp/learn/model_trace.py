"""One forward and backward pass of a model, as values and as expressions."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import dtypes
from ..autograd import Tensor, enable_grad, no_grad
from ..core import Edge, Node, Op, OpKind, Scope, run_backward, thread_state, wrap_array
from ..errors import PACKAGE_DIRECTORY
from ..methods.backward_api import make_seeds
from ..nn import Module
from ..random import Generator, use_generator
from ..training.data import TrainingData
from .backward_steps import ExpressionTracer, observe_backward
from .expressions import Expression, sort_dependencies
from .loss_guards import remove_guards
from .names import LOSS_SCOPE_NAME, list_scopes
from .symbolic import Concretizer, SymbolicTracer, substitute_formulas

# Local variables in these paths, such as `out`, would be uninformative names in generated source.
_INTERNAL_PATHS = tuple(
    str(Path(PACKAGE_DIRECTORY, part))
    for part in ("autograd", "core", "methods", "ops", "tracing", "learn", "nn/module")
)


class Objective:
    """A model, a loss function and one batch, which is converted as `fit` would convert it."""

    def __init__(self, model: Module, loss_fn: Callable[..., Any], x: Any, y: Any) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"The model must be an nn.Module, not a {type(model).__name__}.")
        if isinstance(loss_fn, type):
            raise TypeError(f"loss_fn is a class. Pass an instance of it: {loss_fn.__name__}().")
        self.model, self.loss_fn = model, loss_fn
        self.parameters = dict(model.named_parameters())
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        if not self.trainable:
            raise ValueError("The model has no parameter that requires grad.")
        self.float_dtype: dtypes.dtype = next(iter(self.trainable.values())).dtype
        data = TrainingData(x, y, model, loss_fn, self.float_dtype)
        self.row_count = data.row_count
        self.inputs = [source.load_rows(None).array for source in data.inputs]
        self.targets = [source.load_rows(None).array for source in data.targets]
        self.is_tuple = isinstance(x, tuple), isinstance(y, tuple)

    def copy_arguments(self, row_count: int = 0) -> tuple[Any, ...]:
        """Return copies of `params, x, y`, for a `backprop` function."""
        params = {name: parameter.array.copy() for name, parameter in self.parameters.items()}
        arrays = tuple(tensor.array for tensor in self.make_batch(row_count))
        x, y = arrays[: len(self.inputs)], arrays[len(self.inputs) :]
        return params, x if self.is_tuple[0] else x[0], y if self.is_tuple[1] else y[0]

    def make_batch(self, row_count: int = 0) -> list[Tensor]:
        """Return the inputs and then the targets, repeated or truncated to `row_count` rows."""
        indices = np.arange(row_count or self.row_count) % self.row_count
        return [wrap_array(array[indices]) for array in (*self.inputs, *self.targets)]

    def compute_loss(self, batch: list[Tensor]) -> Tensor:
        output, outer = self.model(*batch[: len(self.inputs)]), thread_state.scope
        thread_state.scope = outer if isinstance(self.loss_fn, Module) else (LOSS_SCOPE_NAME, outer)
        try:
            loss = self.loss_fn(output, *batch[len(self.inputs) :])
        finally:
            thread_state.scope = outer
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError(
                "loss_fn must return a tensor holding one number. End it with .mean(), and leave "
                "out .item()."
            )
        return loss


class ReferencePass:
    """The values of one eager pass. The model and the random state do not change.

    Attributes:
        expressions: those of the forward pass.
        gradients: each trainable parameter's gradient, in the order in which they are completed.
        unused_names: those of the parameters that the loss does not depend on.
    """

    def __init__(self, objective: Objective, row_count: int | None = None) -> None:
        self.row_count, self._trainable = row_count or objective.row_count, objective.trainable
        self.batch, tracer = objective.make_batch(self.row_count), ExpressionTracer()
        with tracer, enable_grad(), use_generator(Generator()):
            loss = objective.compute_loss(self.batch)
            self.loss_value = loss.array.reshape(()).copy()
            self.expressions = sort_dependencies([tracer.get_expression(loss.array)])
            self.steps, grads = observe_backward(loss)
        self.host_read = tracer.host_read
        self.is_random = any(e.op and e.op.kind is OpKind.RANDOM for e in self.expressions)
        last_step = {g.edge: i for i, s in enumerate(self.steps.values()) for g in s.input_grads}
        order = sorted(objective.trainable.items(), key=lambda item: last_step.get(item[1], np.inf))
        self.gradients = {k: grads[p] if p in grads else np.zeros_like(p.array) for k, p in order}
        self.unused_names = {name for name, parameter in order if parameter not in grads}

    def estimate_scale(self, name: str = "") -> float:
        """Return the magnitude of the terms that were summed into the gradient `name`, or into all.

        Rounding error is proportional to this and not to the result, since terms may cancel.
        """
        leaf = self._trainable.get(name)
        scale, element_count = 0.0, 1 if leaf is None else leaf.numel()
        for grad, input_grads in self.steps.values():
            if leaf is None or any(input_grad.edge is leaf for input_grad in input_grads):
                unit_count = (1, *grad.shape)[-1]  # each unit has its own weights
                scale += _get_magnitudes(grad).sum() / max(min(unit_count, element_count), 1)
        return float(scale)


class _VariableNameTracer(SymbolicTracer):
    """Also records the local variable in which the forward pass stores each tensor."""

    def __init__(self, guess_from: int | None) -> None:
        super().__init__(guess_from)
        self.variable_names: dict[Expression, str] = {}
        self.is_forward = True

    def apply(self, op: Op, inputs: Any, options: dict[str, Any]) -> Tensor:
        frame: Any = sys._getframe(1) if self.is_forward else None
        functions = [name for name, _ in list_scopes(thread_state.scope) if isinstance(name, str)]
        while frame and frame.f_code is not Objective.compute_loss.__code__:
            code = frame.f_code
            if code.co_name in functions or not code.co_filename.startswith(_INTERNAL_PATHS):
                parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                for name, value in frame.f_locals.items():
                    if type(value) is Tensor and name not in parameters:
                        self.variable_names.setdefault(self.get_expression(value.array), name)
            frame = frame.f_back
        return super().apply(op, inputs, options)


class ModelTrace:
    """The expressions of one pass. The model and the random state do not change.

    Args:
        row_count: the batch size, which may be symbolic.
        guesses_formulas: see `SymbolicTracer`.
        removes_guards: see `loss_guards`.

    Attributes:
        gradient_expressions: by name, for each parameter that the loss depends on.
        primals: pairs of a value's gradient and the value, in the order of the backward pass.
        signature: if it is equal at two row counts, so is the source.
    """

    def __init__(
        self,
        objective: Objective,
        row_count: int,
        guesses_formulas: bool = False,
        removes_guards: bool = False,
    ) -> None:
        tracer = _VariableNameTracer(row_count if guesses_formulas else None)
        batch = objective.make_batch(row_count)
        for tensor in batch:
            tracer.set_shape(tensor, (row_count, *tensor.shape[1:]))
        get_expression, input_count = tracer.get_expression, len(objective.inputs)
        arguments = [get_expression(tensor.array) for tensor in batch]
        self.inputs, self.targets = arguments[:input_count], arguments[input_count:]
        self.parameters = {k: get_expression(p.array) for k, p in objective.parameters.items()}
        self.buffer_names = {get_expression(b.array): k for k, b in objective.model.named_buffers()}
        self.primals: list[tuple[Expression, Expression]] = []
        with Concretizer(), tracer, enable_grad(), use_generator(Generator()):
            loss = objective.compute_loss(batch)
            self.loss, tracer.is_forward = get_expression(loss.array), False
            grads = self._trace_backward(loss, tracer)
        self.variable_names = tracer.variable_names
        self.gradient_expressions = {
            k: grads[p] for k, p in objective.trainable.items() if p in grads
        }
        if removes_guards:
            remove_guards(tracer.graph.expressions)
        live = set(sort_dependencies([self.loss, *self.gradient_expressions.values()]))
        self.expressions = [value for value in tracer.graph.expressions if value in live]
        given = {*arguments, *self.parameters.values()}
        substitute_formulas([value for value in self.expressions if value not in given])
        numbers = {value: number for number, value in enumerate(self.expressions)}
        self.signature = [
            (
                e.op,
                repr(([numbers.get(v, [v]) for v in e.inputs], e.options)),
                [s == row_count for s in e.shape],
            )
            + (() if e.op or e in given else (np.asarray(e.array).tobytes(),))
            for e in self.expressions
        ]

    def _trace_backward(self, loss: Tensor, tracer: ExpressionTracer) -> dict[Edge, Expression]:
        """Return each leaf's gradient. A backward expression gets the scope of its node."""
        expressions, previous_scope = tracer.graph.expressions, None
        labeled_count = len(expressions)

        def label_expressions(results: list[Any], boundary: set[Any], scope: Scope) -> None:
            """New expressions outside `results` accumulate the gradients of the previous node."""
            nonlocal labeled_count, previous_scope
            required = set(results) - boundary
            for expression in reversed(expressions[labeled_count:]):
                is_required = expression in required
                expression.is_backward = True
                expression.scope = scope if is_required else previous_scope
                required.update(set(expression.inputs) - boundary if is_required else ())
            labeled_count, previous_scope = len(expressions), scope

        def record_step(node: Node, grad: Tensor, input_grads: Sequence[Tensor | None]) -> None:
            output_grad = tracer.get_expression(grad.array)
            results = [tracer.get_expression(g.array) for g in input_grads if g is not None]
            label_expressions(results, {output_grad}, node.scope)
            self.primals.append((output_grad, tracer.get_expression(node.values[0])))

        with no_grad():
            grads = run_backward(make_seeds(loss, None), retain_graph=True, on_node=record_step)
        results = {leaf: tracer.get_expression(grad.array) for leaf, grad in grads.items()}
        label_expressions([], set(), None)
        return results


def _get_magnitudes(array: np.ndarray) -> np.ndarray:
    return np.abs(array[np.isfinite(array)])


def is_close(actual: np.ndarray, expected: np.ndarray, scale: float) -> bool:
    """Whether two gradients differ only by rounding. `scale` is from `estimate_scale`."""
    if actual.shape != expected.shape:
        return False
    epsilon = float(np.finfo(expected.dtype).eps)
    tolerance = epsilon**0.5 * _get_magnitudes(expected).max(initial=0) + 30 * epsilon * scale
    return bool(np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True))
