"""The backward pass: visit the nodes from last to first, and apply the chain rule at each."""

import sys
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from .annotations import Tensor
from .node import Node
from .state import thread_state

type Edge = Node | Tensor  # the destination of a gradient: the node of a tensor, or a leaf


def run_backward(
    seeds: Sequence[tuple[Edge, Tensor]],
    targets: set[Edge] | None = None,
    retain_graph: bool = False,
    on_node: Callable[[Node, Tensor, Sequence[Tensor | None]], None] | None = None,
    boundary: Container[Node] = (),
) -> dict[Any, Tensor]:
    """Propagate the gradients in `seeds`, and return those of `targets`, or of all leaves.

    `on_node(node, grad, input_grads)` is called after the rules of each node have run. A node in
    `boundary` is treated as a leaf.
    """
    grads: dict[Any, Tensor] = {}

    def accumulate_grad(edge: Edge, grad: Tensor) -> None:
        grad = unbroadcast_gradient(grad, edge)
        grads[edge] = grads[edge] + grad if edge in grads else grad  # sum over paths

    for edge, grad in seeds:
        accumulate_grad(edge, grad)
    nodes = sort_topologically(grads, boundary)
    required = None if targets is None else find_required_edges(targets, nodes)
    for node in reversed(nodes):
        if node not in grads:
            continue
        grad, parents = grads.pop(node), node.parents
        if node.grad_hooks:
            grad = run_hooks(grad, node)
        if targets is not None and required is not None:
            if node in targets:
                grads[node] = grad
            if required.isdisjoint(parents):
                continue
            parents = [parent if parent in required else None for parent in parents]
        input_grads = compute_input_grads(node, grad, parents)
        if on_node:
            on_node(node, grad, input_grads)
        for parent, input_grad in zip(parents, input_grads):
            if parent is not None and input_grad is not None:
                accumulate_grad(parent, input_grad)
        if not retain_graph:
            node.free()
    return {e: grad if isinstance(e, Node) else run_hooks(grad, e) for e, grad in grads.items()}


def sort_topologically(edges: Iterable[Edge], boundary: Container[Node] = ()) -> list[Node]:
    """Every node that `edges` depend on, up to `boundary`, in the order of the forward pass."""
    nodes: dict[int, Node] = {}
    stack: list[Any] = list(edges)
    while stack:
        node = stack.pop()
        if isinstance(node, Node) and node.sequence_number not in nodes and node not in boundary:
            nodes[node.sequence_number] = node
            stack += node.parents
    return [nodes[number] for number in sorted(nodes)]


def find_required_edges(targets: set[Edge], nodes: list[Node]) -> set[Edge]:
    """The targets, and the nodes from which a gradient flows to one."""
    required = set(targets)
    for node in nodes:
        if not required.isdisjoint(node.parents):
            required.add(node)
    return required


def compute_input_grads(node: Node, grad: Tensor, parents: list[Any]) -> Sequence[Tensor | None]:
    """The chain rule: the gradient of each input that has a parent, by the op's rules."""
    rules: Any = node.op.grad
    tensors = node.restore_tensors()
    if isinstance(rules, tuple):
        return [
            rule(grad, *tensors, **node.options) if rule and parent is not None else None
            for rule, parent in zip(rules, parents)
        ]
    input_grads = rules(grad, *tensors, **node.options)
    return input_grads if isinstance(input_grads, (list, tuple)) else [input_grads]


def unbroadcast_gradient(grad: Tensor, edge: Edge) -> Tensor:
    """`grad` in the shape and dtype of `edge`. A dim that was broadcast is summed."""
    if grad.shape != edge.shape:
        grad = grad.sum_to_size(edge.shape)
    return grad if grad.dtype is edge.dtype else grad.to(edge.dtype)


def run_hooks(grad: Tensor, edge: Edge) -> Tensor:
    for hook in list(edge.grad_hooks.values()) if edge.grad_hooks else ():
        replacement = hook(grad)
        grad = grad if replacement is None else replacement
    return grad


def accumulate_grads(grads: dict[Tensor, Tensor]) -> None:
    """Move each gradient into its tensor's `.grad`, which shares memory with nothing else."""
    for tensor in list(grads):
        grad = grads.pop(tensor)
        if not tensor._requires_grad:  # it was frozen after the forward pass
            continue
        if tensor.grad is None:
            is_temporary = sys.getrefcount(grad) == 1 and grad._owns_memory()
            tensor.grad = grad if is_temporary else grad.clone()
        elif thread_state.grad_enabled:
            tensor.grad = tensor.grad + grad
        else:
            tensor.grad += grad
