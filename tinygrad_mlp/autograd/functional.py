"""Jacobians, Hessians and their products with vectors, as in `torch.autograd.functional`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core import wrap_array
from ..errors import make_missing_name_handler
from ..methods import Tensor
from ..methods.grad_mode import enable_grad, set_grad_enabled
from ..methods.views import stack
from .gradients import grad
from .linearization import Linearization


def _convert_to_tuple(values: Any) -> tuple[Tensor, ...]:
    return values if isinstance(values, tuple) else (values,)


def _match_structure(template: Any, values: list[Any]) -> Any:
    """A tuple if `template` is one, and otherwise the only value."""
    return tuple(values) if isinstance(template, tuple) else values[0]


class _TupleLinearization(Linearization):
    """For a `func` whose `inputs` and result are each a tensor or a tuple of tensors."""

    def __init__(self, func: Callable[..., Any], inputs: Any, create_graph: bool) -> None:
        def call_flat(*variables: Tensor) -> tuple[Tensor, ...]:
            self._result = func(*variables)
            return _convert_to_tuple(self._result)

        super().__init__(call_flat, _convert_to_tuple(inputs), create_graph)

    def match_outputs(self, values: list[Any]) -> Any:
        return _match_structure(self._result, values)


def _compute_jacobian_blocks(
    out: Tensor, variables: list[Tensor], create_graph: bool, strict: bool
) -> list[Tensor]:
    """The Jacobian of `out` with respect to each variable."""
    blocks = [tensor.new_zeros(out.shape + tensor.shape) for tensor in variables]
    if not out.numel() or not (out.requires_grad or strict):
        return blocks
    count, dtype = out.numel(), out.dtype.numpy
    seeds = (
        wrap_array(np.eye(1, count, index, dtype).reshape(out.shape)) for index in range(count)
    )
    rows = [
        grad(out, variables, seed, True, create_graph, allow_unused=not strict) for seed in seeds
    ]
    return [
        zeros if column[0] is None else stack(column).reshape(zeros.shape)
        for zeros, column in zip(blocks, zip(*rows))
    ]


@enable_grad()
def jacobian(
    func: Callable[..., Any],
    inputs: Tensor | tuple[Tensor, ...],
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The derivative of each element of `func(*inputs)` with respect to each input element.

    Several outputs or inputs give tuples, outputs outermost. With `strict`, an output that ignores
    an input is an error. `vectorize` replaces one backward pass for each output element by a single
    batched pass, in the `strategy` "reverse-mode" or "forward-mode".

    >>> import tinygrad_mlp as tg
    >>> jacobian(lambda x: x**2, tg.tensor([1.0, 3.0]))
    tensor([[2., 0.],
            [0., 6.]])
    """
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(f"strategy is 'reverse-mode' or 'forward-mode', not {strategy!r}.")
    if vectorize and not strict:
        with set_grad_enabled(create_graph):
            linearization = _TupleLinearization(func, inputs, create_graph)
            rows = linearization.compute_jacobians(strategy == "forward-mode")
        return linearization.match_outputs([_match_structure(inputs, row) for row in rows])
    variables = [
        tensor.clone()
        if create_graph and tensor.requires_grad
        else tensor.detach().requires_grad_()
        for tensor in _convert_to_tuple(inputs)
    ]
    outputs = func(*variables)
    blocks = [
        _compute_jacobian_blocks(out, variables, create_graph, strict)
        for out in _convert_to_tuple(outputs)
    ]
    return _match_structure(outputs, [_match_structure(inputs, row) for row in blocks])


def hessian(
    func: Callable[..., Tensor],
    inputs: Tensor | tuple[Tensor, ...],
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The second derivatives of the scalar function `func` at `inputs`. Options: see `jacobian`."""

    def compute_gradient(*variables: Tensor) -> Any:
        arguments = _match_structure(inputs, list(variables))
        return jacobian(lambda *x: _check_scalar(func(*x)).reshape(()), arguments, True, strict)

    options = create_graph, strict, vectorize, outer_jacobian_strategy
    return jacobian(compute_gradient, inputs, *options)


def _check_scalar(out: Any) -> Tensor:
    if not isinstance(out, Tensor) or out.numel() != 1:
        raise RuntimeError("A Hessian needs a function that returns a tensor of one element.")
    return out


def _get_vectors(v: Any, templates: list[Tensor]) -> tuple[Tensor, ...]:
    if v is None and [template.numel() for template in templates] != [1]:
        raise RuntimeError("v may be omitted only where it would have one element. Pass v.")
    return (templates[0].new_ones(templates[0].shape),) if v is None else _convert_to_tuple(v)


def vjp(
    func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False
) -> tuple[Any, Any]:
    """`func(*inputs)`, and the product of `v`, which is shaped as it, and its Jacobian."""
    with set_grad_enabled(create_graph):
        linearization = _TupleLinearization(func, inputs, create_graph)
        product = linearization.compute_vjp(*_get_vectors(v, linearization.outputs))
    return linearization.match_outputs(linearization.outputs), _match_structure(inputs, product)


def jvp(
    func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False
) -> tuple[Any, Any]:
    """`func(*inputs)`, and the product of its Jacobian and `v`, which is shaped as `inputs`."""
    with set_grad_enabled(create_graph):
        linearization = _TupleLinearization(func, inputs, create_graph)
        product = linearization.make_jvp()(*_get_vectors(v, linearization.variables))
    return linearization.match_outputs(linearization.outputs), linearization.match_outputs(product)


def vhp(
    func: Callable[..., Tensor], inputs: Any, v: Any = None, create_graph: bool = False
) -> tuple[Tensor, Any]:
    """The scalar `func(*inputs)`, and the product of `v` and its Hessian."""
    outputs = []

    def compute_gradient(*variables: Tensor) -> Any:
        out, gradient = vjp(lambda *x: _check_scalar(func(*x)), variables, create_graph=True)
        outputs.append(out if create_graph else out.detach())
        return gradient

    product = vjp(compute_gradient, inputs, v, create_graph)[1]
    return outputs[0], product


hvp = vhp  # a Hessian is symmetric


__getattr__ = make_missing_name_handler(__name__)
