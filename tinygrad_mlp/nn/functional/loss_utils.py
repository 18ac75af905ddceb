"""Reduction and argument validation shared by the loss functions."""

from typing import Any

from ... import ops
from ...autograd import Tensor
from ...core import Node

LegacyFlag = bool | None


def resolve_reduction(size_average: LegacyFlag, reduce: LegacyFlag, reduction: str) -> str:
    """Return the reduction mode. The deprecated `size_average` and `reduce` take precedence."""
    if size_average is not None or reduce is not None:
        return "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    return reduction


def reduce_losses(losses: Tensor, reduction: str) -> Tensor:
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


def require_tensors(loss_name: str, input: Any, target: Any) -> None:
    for role, value in (("prediction", input), ("target", target)):
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{loss_name}: the {role} is a {type(value).__name__}, not a Tensor. "
                "Convert it with tensor()."
            )


def find_producer_node(tensor: Tensor) -> Node | None:
    """Return the graph node that computed the values of `tensor`, skipping reshapes."""
    node: Any = tensor.grad_fn
    while isinstance(node, Node) and node.op is ops.reshape:
        node = node.parents[0]
    return node if isinstance(node, Node) else None
