"""Running a backward pass without side effects, and recording one step for each node."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..autograd import Tensor, no_grad
from ..core import (
    Edge,
    Node,
    Storage,
    next_sequence_number,
    run_backward,
    run_forward,
    sort_topologically,
    thread_state,
)
from ..core.engine import compute_input_grads, unbroadcast_gradient
from ..errors import get_user_source_location
from ..methods.backward_api import make_seeds
from ..tracing.tracer import Tracer
from .expressions import ExpressionGraph


class ExpressionTracer(Tracer):
    """A tracer that allows host reads, and presents its trace as expressions.

    Attributes:
        host_read: a description of the first read of a tensor's values into Python, if any.
    """

    def __init__(self) -> None:
        super().__init__(records_views=True)
        self.graph = ExpressionGraph(self.trace, self.get_shape)
        self.host_read: str | None = None

    def __enter__(self) -> None:
        thread_state.interpreter.on_host_read("a function of tinygrad_mlp.learn")
        super().__enter__()

    def get_shape(self, array: np.ndarray) -> tuple[int, ...]:
        return array.shape

    def get_expression(self, array: Any) -> Any:
        """Return the expression for the current contents of `array`."""
        self.graph.read_instructions()
        return self.graph.get_value(self.get_operand(array))

    def on_host_read(self, reason: str) -> None:
        if self.host_read is None and reason != "printing":
            filename, line = get_user_source_location()
            self.host_read = f"{filename}, line {line} reads a tensor's values through {reason}"

    def on_host_array(self, array: np.ndarray) -> None:
        """Allow writes to a user's array, since the trace is never replayed."""


class InputGradient(NamedTuple):
    edge: Edge
    value: np.ndarray
    was_broadcast: bool  # whether the rule's result was summed to the shape of `edge`


class BackwardStep(NamedTuple):
    """The visit of the backward pass to a node."""

    grad: np.ndarray
    input_grads: list[InputGradient]


def collect_nodes(loss: Any) -> tuple[Edge, list[Node]]:
    """Return the edge of `loss` and its graph's nodes. Raises if `loss.backward()` is invalid."""
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"Expected the loss as a Tensor, not a {type(loss).__name__}. Pass what you would call "
            ".backward() on, without .item()."
        )
    root = make_seeds(loss, None)[0][0]
    return root, sort_topologically([root])


@contextlib.contextmanager
def restore_freed_values(loss: Tensor, nodes: list[Node]) -> Iterator[None]:
    """Recompute the values that `backward` freed from the leaves, and free them again on exit."""
    freed = {node: (node.values, node.storages) for node in nodes if node.is_freed}
    try:
        for node in freed:
            inputs = [_get_input_value(node, index) for index in range(len(node.parents))]
            if not _has_forward(node):
                raise _make_freed_error(f"{node.op.name} cannot be run again")
            node.values = [run_forward(node.op, inputs, node.options), *inputs]
            node.storages = [storage and Storage() for storage in node.storages]
            node.is_freed = False
        if freed and not np.allclose(nodes[-1].values[0], loss.array, 1e-4, equal_nan=True):
            raise _make_freed_error("its leaves no longer give this loss")
        yield
    finally:
        for node, (values, storages) in freed.items():
            node.values, node.storages, node.is_freed = values, storages, True


def collect_outputs(nodes: list[Node]) -> dict[Node, np.ndarray]:
    """Return the output of each node. One that a later op overwrote is recomputed."""
    outputs: dict[Any, np.ndarray] = {}
    for node in nodes:
        outputs[node] = node.values[0]
        if node.storages[0].last_write > node.sequence_number and _has_forward(node):
            inputs = [
                outputs.get(edge, value) for edge, value in zip(node.parents, node.values[1:])
            ]
            outputs[node] = run_forward(node.op, inputs, node.options)
    return outputs


def _has_forward(node: Node) -> bool:
    return not inspect.ismethod(node.op.forward)  # the op of a Function cannot run on arrays


def _get_input_value(node: Node, index: int) -> Any:
    parent, value, storage = node.parents[index], node.values[index + 1], node.storages[index + 1]
    if isinstance(parent, Node):
        return parent.values[0]
    if storage and storage.last_write > node.sequence_number:
        raise _make_freed_error("a leaf has changed since, as it does in optimizer.step()")
    if parent is None and type(value) is tuple:
        raise _make_freed_error(f"an input of shape {value} was not kept")
    return value if parent is None else parent.array


def _make_freed_error(reason: str) -> RuntimeError:
    return RuntimeError(
        f"backward has freed this graph's values, and they cannot be recomputed: {reason}. "
        "Call explain or draw before backward, or use backward(retain_graph=True) and call them "
        "before optimizer.step()."
    )


def observe_backward(loss: Tensor) -> tuple[dict[Node, BackwardStep], dict[Edge, np.ndarray]]:
    """Return the steps of `loss.backward()`, in order, and each leaf's gradient.

    The graph is not freed. An active tracer undoes the side effects of hooks and users' rules.
    """
    steps: dict[Node, BackwardStep] = {}
    step_start = next_sequence_number()

    def record_step(node: Node, grad: Tensor, raw_grads: Sequence[Tensor | None]) -> None:
        nonlocal step_start
        if grad.array_storage.last_write > step_start and not node.grad_hooks:
            raise RuntimeError(
                f"The gradient rule of {node.op.name} modifies its grad argument in place, and "
                "other nodes may share that tensor. Call grad.clone() first."
            )
        input_grads = [  # copies, since the tracer undoes writes when it exits
            InputGradient(e, unbroadcast_gradient(raw, e).array.copy(), raw.shape != e.shape)
            for e, raw in zip(node.parents, raw_grads)
            if e is not None and raw is not None
        ]
        steps[node] = BackwardStep(grad.array.copy(), input_grads)
        step_start = next_sequence_number()

    with no_grad():
        grads = run_backward(make_seeds(loss, None), retain_graph=True, on_node=record_step)
    return steps, {leaf: grad.array.copy() for leaf, grad in grads.items()}


def run_local_rules(nodes: list[Node], grad: Tensor) -> list[tuple[Edge, Tensor]]:
    """Propagate `grad` from the last of `nodes` to their inputs, without running hooks.

    A single node gives one gradient for each use of an input, and several give their sum.
    """
    grads: dict[Edge, Tensor] = {nodes[-1]: grad}
    uses = []
    with no_grad():
        for node in filter(grads.__contains__, reversed(nodes)):
            raw_grads = compute_input_grads(node, grads.pop(node), node.parents)
            for edge, raw in zip(node.parents, raw_grads):
                if edge is not None and raw is not None:
                    uses.append((edge, term := unbroadcast_gradient(raw, edge)))
                    grads[edge] = grads[edge] + term if edge in grads else term
    return uses if len(nodes) == 1 else list(grads.items())


def sum_input_grads(nodes: list[Node], steps: dict[Node, BackwardStep]) -> dict[Edge, np.ndarray]:
    """Return the total gradient that `nodes` sent to each of their inputs in `steps`."""
    totals: dict[Edge, np.ndarray] = {}
    for node in filter(steps.__contains__, reversed(nodes)):
        totals.pop(node, None)
        for edge, value, _ in steps[node].input_grads:
            totals[edge] = np.asarray(totals[edge] + value) if edge in totals else value
    return totals
