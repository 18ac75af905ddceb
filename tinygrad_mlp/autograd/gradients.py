"""`autograd.grad`: gradients as results, for one seed or a batch of seeds."""

from typing import Any

from ..core import thread_state
from ..methods import Tensor
from ..methods.backward_api import Seeds, Tensors, compute_grads, convert_to_list
from .batching import map_examples


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` with respect to each of `inputs`. No `.grad` changes.

    With `create_graph`, the result is itself recorded, and can be differentiated again:

    >>> import tinygrad_mlp as tg
    >>> x = tg.tensor(2.0, requires_grad=True)
    >>> (slope,) = tg.autograd.grad(x**3, x, create_graph=True)
    >>> slope.item(), tg.autograd.grad(slope, x)[0].item()
    (12.0, 12.0)

    Args:
        grad_outputs: the gradient of each of `outputs`. It may be omitted for a scalar.
        retain_graph: keep the saved values for another backward pass. Defaults to `create_graph`.
        only_inputs: ignored, as in PyTorch.
        allow_unused: return None for an input that `outputs` do not depend on.
        is_grads_batched: dim 0 of `grad_outputs`, and of the results, is a batch of gradients.
        materialize_grads: return zeros for such an input.
    """
    retain_graph = create_graph if retain_graph is None else retain_graph
    tensors = [x if x is None else convert_to_list(x) for x in (outputs, inputs, grad_outputs)]
    options = retain_graph, create_graph, allow_unused, materialize_grads
    if is_grads_batched:
        if not (seeds := tensors.pop()) or any(seed is None for seed in seeds):
            raise RuntimeError("is_grads_batched=True needs grad_outputs for every output.")

        def compute_example_grads(*example_seeds: Tensor) -> tuple[Any, ...]:
            return compute_grads(*tensors, example_seeds, *options)  # type: ignore[arg-type, call-arg]

        return tuple(map_examples(compute_example_grads, seeds, [True] * len(seeds)))
    args = *tensors, *options
    if retain_graph:  # it frees nothing, so it is a pure function
        return thread_state.interpreter.call(compute_grads, None, args, {})
    return compute_grads(*args)  # type: ignore[arg-type]
