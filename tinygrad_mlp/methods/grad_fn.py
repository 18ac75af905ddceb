"""How a node appears as `tensor.grad_fn`: with PyTorch's names and `next_functions`."""

from typing import Any

from ..core import Node, Scope, TensorBase
from ..core.annotations import Tensor

# PyTorch's names for nodes, where they differ from the name of the op or composite function.
_NODE_NAMES = {
    "linear": "AddmmBackward0",
    "matmul": "MmBackward0",
    "reshape": "ViewBackward0",
    "take": "IndexBackward0",
    "put": "IndexPutBackward0",
    "with_slice": "CopySlices",
    "diag": "DiagonalBackward0_copy",
    "clamp": "ClampBackward1",
    "norm": "LinalgVectorNormBackward0",
    "cross_entropy": "NllLossBackward0",
    "l1_loss": "MeanBackward0",
    "batch_norm": "NativeBatchNormBackward0",
    "layer_norm": "NativeLayerNormBackward0",
    "dropout": "MulBackward0",
    "normalize": "DivBackward0",
    "selu": "EluBackward0",
    "prelu": "PreluKernelBackward0",
    "logsigmoid": "LogSigmoidBackward0",
    "softsign": "DivBackward0",
    "kl_div": "DivBackward0",
    "einsum": "ViewBackward0",
}


class GradFn(Node):
    source_location: tuple[str, int] | None = None  # set during anomaly detection

    def name(self) -> str:
        return get_node_name(self)

    @property
    def next_functions(self) -> tuple[tuple[Any, int], ...]:
        return get_next_functions(self)

    def __repr__(self) -> str:
        return f"<{self.name()} object at {id(self):#x}>"


def _find_composite_call(node: Node) -> Scope:
    """The outermost call of a composite function that the node is part of, if any."""
    call, scope = None, node.scope
    while scope and isinstance(scope[0], str):
        call, scope = scope, scope[1]
    return call


def get_node_name(node: Node) -> str:
    """PyTorch's name for `node`. All nodes of a composite function share that function's name."""
    call, options = _find_composite_call(node), node.options
    name = call[0] if call else node.op.name
    if name == node.op.name == "slice":
        parts = [part for part in options["key"] if part not in (Ellipsis, slice(None))]
        last = type(parts[-1]) if parts else slice
        name = {int: "select", slice: "slice"}.get(last, "unsqueeze")
    elif name in ("max", "min") and node.op.name in ("maximum", "minimum"):
        name = node.op.name
    elif name == "pow" and not isinstance(node.values[2], int | float):
        return "PowBackward2" if isinstance(node.values[1], int | float) else "PowBackward1"
    elif name == "div" and isinstance(node.values[1], int | float):
        name = "mul"  # of the reciprocal
    elif name == "copy" and node.parents[0] is not None:
        source: Any = node.parents[0]
        name = "clone" if source.dtype == node.dtype else "to_copy"
    elif (name in ("sum", "mean") and node.shape) or (
        name in ("max", "min") and node.op.name in ("amax", "neg")
    ):
        return f"{name.title()}Backward1"
    elif name == "linear" and node.op.name != "linear" and len(node.shape) != 2:
        name = "reshape"
    elif name == "sub" and isinstance(node.values[1], int | float):
        return "RsubBackward1"
    elif not name.islower():  # a user's Function
        return f"{name}Backward"
    return _NODE_NAMES.get(name, f"{name.title().replace('_', '')}Backward0")


class AccumulateGrad:
    """How a leaf appears among a node's `next_functions`."""

    next_functions = ()

    def __init__(self, variable: Tensor) -> None:
        self.variable = variable

    def __repr__(self) -> str:
        return f"<AccumulateGrad object at {id(self.variable):#x}>"


def get_next_functions(node: Node) -> tuple[tuple[Any, int], ...]:
    """The parents of `node`, in PyTorch's form. A composite function counts as one node."""
    call, parents = _find_composite_call(node), []
    pending: list[Any] = node.parents[::-1]
    seen = set()
    while pending:
        parent = pending.pop()
        if (
            not call
            or not isinstance(parent, type(node))
            or _find_composite_call(parent) is not call
        ):
            parents.append(parent)
        elif parent not in seen:
            seen.add(parent)
            pending += parent.parents[::-1]
    if call:  # it may use an input several times
        parents = [parent for parent in dict.fromkeys(parents) if parent is not None]
    return tuple(
        (AccumulateGrad(p) if isinstance(p, TensorBase.tensor_type) else p, 0) for p in parents
    )
