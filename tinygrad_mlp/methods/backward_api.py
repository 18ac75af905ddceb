"""The options and checks of PyTorch's `backward` and `grad`, around `core.run_backward`."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from ..core import Edge, Node, TensorBase, refresh_view, sort_topologically, thread_state
from ..core.annotations import Tensor
from ..core.engine import accumulate_grads, run_backward
from . import anomaly
from .grad_mode import set_grad_enabled

type Tensors = Tensor | Sequence[Tensor]
type Seeds = Tensor | Sequence[Tensor | None] | None

# For the node of a recorded gradient, the ids of the edges that it was taken with respect to.
_gradient_inputs: WeakKeyDictionary[Node, set[int]] = WeakKeyDictionary()


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """Add the gradient of `tensors` to the `.grad` of each leaf that they depend on.

    Args:
        grad_tensors: the gradient of each of `tensors`. It may be omitted for a scalar.
        retain_graph: keep the saved values for another backward pass. Defaults to `create_graph`.
        create_graph: record the backward pass, so that it can be differentiated.
        inputs: the only tensors whose `.grad` is to change.
    """
    retain_graph = create_graph if retain_graph is None else retain_graph
    if isinstance(grad_tensors, TensorBase) and _is_pending_output(tensors, grad_tensors):
        with set_grad_enabled(True):  # an equivalent scalar, whose backward pass can be deferred
            tensors, grad_tensors = (grad_tensors * tensors).sum(), None  # type: ignore[operator, arg-type]
    has_options = retain_graph or create_graph or grad_tensors is not None or inputs is not None
    was_enabled, thread_state.grad_enabled = thread_state.grad_enabled, create_graph
    try:
        if not (has_options or anomaly.enabled) and isinstance(tensors, TensorBase):
            if not (tensors.pending and tensors.requires_grad):
                _get_edge(tensors, "The tensor to differentiate")
            _check_is_scalar(tensors)
            thread_state.interpreter.backward(tensors)
        elif inputs is None:
            accumulate_grads(_run(make_seeds(tensors, grad_tensors), None, retain_graph))
        else:
            seeds = make_seeds(tensors, grad_tensors)
            targets = {_get_edge(x, "One of the inputs"): x for x in convert_to_list(inputs)}
            if not targets:
                raise RuntimeError("backward was given no inputs. Omit inputs to mean all leaves.")
            grads = _run(seeds, set(targets), retain_graph)
            # The hook of a tensor that retains its gradient has accumulated it already.
            accumulate_grads(
                {x: grads[e] for e, x in targets.items() if e in grads and not x.retains_grad}
            )
    finally:
        thread_state.grad_enabled = was_enabled


def compute_grads(
    outputs: list[Tensor],
    inputs: list[Tensor],
    grad_outputs: Seeds,
    retain_graph: bool,
    create_graph: bool,
    allow_unused: bool | None,
    materialize_grads: bool,
) -> tuple[Any, ...]:
    edges = [_get_edge(tensor, f"Input {index}") for index, tensor in enumerate(inputs)]
    with set_grad_enabled(create_graph):
        seeds = make_seeds(outputs, grad_outputs)
        grads = _run(seeds, set(edges), retain_graph)
        for index, (tensor, edge) in enumerate(zip(inputs, edges)):
            if edge in grads:
                if create_graph and (node := grads[edge].grad_fn):
                    _gradient_inputs.setdefault(node, set()).add(id(edge))
            elif _depends_on_gradient([output for output, _ in seeds], edge):
                zeros = tensor.new_zeros(tensor.shape)
                grads[edge] = zeros.where(zeros == 0, outputs[0].sum()).to(zeros.dtype)
            elif materialize_grads:
                grads[edge] = tensor.new_zeros(tensor.shape)
            elif not allow_unused:
                raise RuntimeError(
                    f"Input {index} was not used to compute the outputs, so it has no gradient. "
                    "Pass the tensor that was used, or set allow_unused=True to get None."
                )
        results = [grads.get(edge) for edge in edges]
        return tuple(g if g is None or (create_graph and g.grad_fn) else g.clone() for g in results)


def make_seeds(outputs: Tensors, gradients: Seeds) -> list[tuple[Edge, Tensor]]:
    """The edge of each output and its initial gradient, which defaults to 1 for a scalar."""
    outputs = convert_to_list(outputs)
    gradients = [None] * len(outputs) if gradients is None else convert_to_list(gradients)
    if len(gradients) != len(outputs):
        raise RuntimeError(
            f"There are {len(outputs)} outputs but {len(gradients)} gradients for them."
        )
    seeds = []
    for output, gradient in zip(outputs, gradients):
        edge = _get_edge(output, "The tensor to differentiate")
        if gradient is None:
            _check_is_scalar(output)
            gradient = output.new_ones(output.shape)
        elif gradient.shape != output.shape:
            raise RuntimeError(
                f"The gradient has shape {tuple(gradient.shape)} and its output has shape "
                f"{tuple(output.shape)}. They must be equal."
            )
        seeds.append((edge, gradient))
    return seeds


def collect_leaves(tensor: Tensor) -> list[Tensor]:
    """The leaves that `tensor` was computed from, once for each use."""
    nodes = sort_topologically([tensor.grad_fn] if tensor.grad_fn else [])
    parents = [parent for node in nodes for parent in node.parents]
    return [parent for parent in parents if isinstance(parent, TensorBase.tensor_type)]


def clear_grads(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    """Set each `.grad` to None, or fill it with zeros and detach it from any graph."""
    is_tracing = thread_state.interpreter.is_tracing
    for tensor in tensors:
        if set_to_none and not is_tracing:
            tensor.raw_grad = None
        elif set_to_none or tensor.grad is None:
            tensor.grad = None
        else:
            tensor.grad = (
                tensor.grad.detach() if tensor.grad.requires_grad else tensor.grad
            ).zero_()


def _run(seeds: Any, targets: set[Edge] | None, retain_graph: bool) -> dict[Any, Tensor]:
    on_node = anomaly.check_input_grads if anomaly.enabled else None
    return run_backward(seeds, targets, retain_graph, on_node)


def _depends_on_gradient(outputs: list[Edge], edge: Edge) -> bool:
    """Whether `outputs` depend on a gradient with respect to `edge`.

    ReLU's derivative is not linked to its input. The second derivative is then zero, not an error.
    """
    return any(id(edge) in _gradient_inputs.get(node, ()) for node in sort_topologically(outputs))


def convert_to_list(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, TensorBase) else list(tensors)


def _get_edge(tensor: Any, description: str) -> Edge:
    refresh_view(tensor)
    if not tensor.requires_grad:
        raise RuntimeError(
            f"{description} does not require grad and has no grad_fn. It was made under no_grad, "
            "detached, or computed only from tensors without requires_grad=True."
        )
    return tensor.grad_fn or tensor


def _is_pending_output(output: Any, gradient: Any) -> bool:
    if not isinstance(output, TensorBase) or output.pending is None or gradient.requires_grad:
        return False
    return (output.shape, output.dtype) == (gradient.shape, gradient.dtype)


def _check_is_scalar(tensor: Any) -> None:
    if tensor.shape and tensor.numel() != 1:
        raise RuntimeError(
            f"A gradient can be implied only for a scalar, and this tensor has shape "
            f"{tuple(tensor.shape)}. Reduce it with .sum() or .mean(), or pass a gradient."
        )
