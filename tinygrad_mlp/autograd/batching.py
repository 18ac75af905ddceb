"""The interpreter behind `vmap`. It works below autograd, on arrays.

Tensors and nodes inside `vmap` have the shapes of one example, so views, in-place writes and
gradients need no rules of their own. On exit, the nodes are lifted to nodes of the whole batch.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .. import ops
from ..core import (
    Edge,
    Interpreter,
    Node,
    Op,
    OpKind,
    next_sequence_number,
    refresh_view,
    thread_state,
    wrap_array,
)
from ..core.engine import unbroadcast_gradient
from ..methods import Size, Tensor
from ..methods.tensor import InvalidSavedTensor
from .batching_rules import Batch, BatchedArray, batch_by_loop, get_batching_rule, run_op


class DelegatingInterpreter(Interpreter):
    """Records the graph eagerly, and leaves computation and notifications to `outer`."""

    def compute(self, op: Op, arrays: list[Any], options: dict[str, Any]) -> Any:
        current, thread_state.interpreter = thread_state.interpreter, self.outer
        try:
            return self.compute_outside(op, arrays, options)
        finally:
            thread_state.interpreter = current

    def compute_outside(self, op: Op, arrays: list[Any], options: dict[str, Any]) -> Any:
        """Compute `op`, while `outer` is the current interpreter."""
        return self.outer.compute(op, arrays, options)

    def on_host_read(self, reason: str) -> None:
        self.outer.on_host_read(reason)

    def on_host_array(self, array: np.ndarray) -> None:
        self.outer.on_host_array(array)

    def on_grad_access(self, tensor: Tensor, is_read: bool) -> None:
        self.outer.on_grad_access(tensor, is_read)


class BatchInterpreter(DelegatingInterpreter):
    """Computes each op for `batch_size` examples. `randomness` is as in `func.vmap`."""

    is_tracing = True  # library code must not branch on values

    def __init__(self, batch_size: int, randomness: str) -> None:
        self.batch_size, self.randomness = batch_size, randomness
        self._first_sequence_number = next_sequence_number()
        self._lifted_edges: dict[Edge, Edge | None] = {}  # from one example's to the batch's

    def _is_batched(self, array: Any) -> bool:
        return type(array) is BatchedArray and array.owner is self

    def compute_outside(self, op: Op, arrays: list[Any], options: dict[str, Any]) -> Any:
        is_batched = any(map(self._is_batched, arrays))
        if op.kind is OpKind.RANDOM and self.randomness != "different":
            if self.randomness == "error" or is_batched:
                raise RuntimeError(
                    f"vmap: the function draws random numbers ({op.name}), and randomness is "
                    f"{self.randomness!r}. Pass randomness='different' for a draw for each "
                    "example, or 'same' for one draw from a distribution that all of them share."
                )
        elif op.kind is OpKind.RANDOM and "shape" in options and not arrays:
            options = options | {"shape": (self.batch_size, *options["shape"])}
            return BatchedArray(run_op(op, **options), self)
        elif is_batched or op.kind is OpKind.RANDOM:
            rule = batch_by_loop if op.kind is OpKind.RANDOM else get_batching_rule(op)
            operands = [Batch(x.examples) if self._is_batched(x) else x for x in arrays]
            return BatchedArray(rule(op, self.batch_size, *operands, **options), self)
        return self.outer.compute(op, arrays, options)

    def backward(self, loss: Tensor) -> None:
        raise RuntimeError("backward() inside vmap has no single .grad to fill. Use func.grad.")

    def wrap_input(self, batch: Tensor) -> Tensor:
        """One example of `batch`, whose dim 0 is the batch dim."""
        if type(batch) is InvalidSavedTensor:
            example = object.__new__(InvalidSavedTensor)
            vars(example).update(vars(batch), shape=Size(batch.shape[1:]))
            return example
        refresh_view(batch)
        array: Any = BatchedArray(batch.array, self)
        example = wrap_array(array, batch.array_storage)  # type: ignore[assignment]
        if batch.requires_grad:
            example.set_history(None, True)
            self._lifted_edges[example] = batch.grad_fn or batch
        return example

    def unwrap_outputs(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The batch of each of `outputs`, linked to the graph outside `vmap`."""
        for output in outputs:
            refresh_view(output)
        edges = [get_edge(output) for output in outputs]
        for node in collect_recent_nodes(edges, self._first_sequence_number):
            self._lift_node(node)
        batches = []
        for output, edge in zip(outputs, edges):
            if not (self._is_batched(output.array) or edge in self._lifted_edges):
                batches.append(output.expand(self.batch_size, *output.shape))
                continue
            batch = wrap_array(self._get_examples(output.array), output.array_storage)
            if isinstance(edge := self._lifted_edges.get(edge), Node):  # type: ignore[arg-type]
                batch.set_history(edge, True)
            batches.append(edge if isinstance(edge, Tensor) else batch)
        return batches

    def _get_examples(self, array: Any) -> Any:
        if self._is_batched(array):
            return array.examples
        return run_op(ops.expand, array, shape=(self.batch_size, *array.shape))

    def _lift_node(self, node: Node) -> None:
        """If `node` differs between examples, make the node that stands for all of them."""
        lifted_edges, parents = self._lifted_edges, node.parents
        for parent in parents:  # a leaf that was created inside has no counterpart outside
            if isinstance(parent, Tensor) and self._is_batched(parent.array):
                lifted_edges.setdefault(parent, None)
        pairs = zip(node.values[1:], parents)
        is_batched = [self._is_batched(value) or edge in lifted_edges for value, edge in pairs]
        if not (any(is_batched) or self._is_batched(node.values[0])):
            return
        lifted = copy.copy(node)  # it keeps the sequence number, and so the version checks
        lifted.parents = [lifted_edges.get(parent, parent) for parent in parents]
        lifted.shape = Size((self.batch_size, *node.shape))
        is_batched = [True, *is_batched]

        def lift_value(x: Any) -> Any:
            return (self.batch_size, *x) if type(x) is tuple else self._get_examples(x)  # if freed

        lifted.values = [lift_value(x) if flag else x for x, flag in zip(node.values, is_batched)]
        rules: Any = node.op.grad
        lift_rule = functools.partial(_lift_grad_rule, node.op, [True, *is_batched], list(parents))
        if isinstance(rules, tuple):
            rules = tuple(rule and lift_rule(rule, index) for index, rule in enumerate(rules))
        else:
            rules = lift_rule(rules, None)
        lifted.op = Op(node.op.name, node.op.forward, rules)
        lifted.grad_hooks = {
            key: lambda grad, hook=hook: map_examples(lambda x: [hook(x)], [grad], [True])[0]
            for key, hook in (node.grad_hooks or {}).items()
        }
        lifted_edges[node] = lifted if any(edge is not None for edge in lifted.parents) else None


def _lift_grad_rule(
    op: Op, is_batched: list[bool], parents: list[Any], rule: Any, input_index: int | None
) -> Callable[..., Any]:
    """`rule`, for a batch. The backward pass then sums a shared input's gradient over examples.

    `is_batched` has a flag for each of the rule's arguments: the gradient, output and inputs.
    """
    edges = parents if input_index is None else [parents[input_index]]

    def compute_example_grads(*args: Any, **options: Any) -> list[Any]:
        grads = rule(*args, **options)
        pairs = zip(grads if isinstance(grads, list | tuple) else [grads], edges)
        return [None if g is None or e is None else unbroadcast_gradient(g, e) for g, e in pairs]

    def compute_batch_grads(*args: Any, **options: Any) -> Any:
        if op in (ops.matmul, ops.linear) and not any(is_batched[3:]) and len(args[3].shape) == 2:
            # As rows of one product, the examples need no gradient of the shared matrix each.
            grad, out, x, *shared = args
            rows = x.flatten(0, -2) if input_index == 1 else None
            result = rule(grad.flatten(0, -2), out, rows, *shared)
            return result.reshape(x.shape) if input_index == 0 else result
        function = functools.partial(compute_example_grads, **options)
        grads = map_examples(function, args, is_batched)
        return grads if input_index is None else grads[0]

    return compute_batch_grads


def map_examples(
    function: Callable[..., Iterable[Any]],
    args: Sequence[Any],
    is_batched: Sequence[bool],
    randomness: str = "error",
) -> list[Any]:
    """Call `function` once for all examples along dim 0 of the `args` that `is_batched` marks.

    `function` returns a sequence of tensors and Nones. Each tensor gains a leading batch dim.
    """
    batch_size = next(len(arg) for arg, flag in zip(args, is_batched) if flag)
    interpreter = BatchInterpreter(batch_size, randomness)
    examples = [interpreter.wrap_input(x) if flag else x for x, flag in zip(args, is_batched)]
    with interpreter:
        outputs = list(function(*examples))
    batches = iter(interpreter.unwrap_outputs([x for x in outputs if x is not None]))
    return [None if output is None else next(batches) for output in outputs]


def get_edge(tensor: Tensor) -> Edge | None:
    """The destination of the gradient of `tensor`, if it has one."""
    return (tensor.grad_fn or tensor) if tensor.requires_grad else None


def collect_recent_nodes(edges: Iterable[Edge | None], first_sequence_number: int) -> list[Node]:
    """The nodes since `first_sequence_number` that `edges` depend on, in forward order."""
    nodes: dict[int, Node] = {}
    stack: list[Any] = list(edges)
    while stack:
        node = stack.pop()
        if isinstance(node, Node) and node.sequence_number > first_sequence_number:
            stack += () if node.sequence_number in nodes else node.parents
            nodes[node.sequence_number] = node
    return [nodes[number] for number in sorted(nodes)]
