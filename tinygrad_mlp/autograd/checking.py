"""Checking gradients against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import dtypes
from ..core import wrap_array
from ..methods import Tensor, from_array
from ..methods.grad_mode import enable_grad
from .gradients import grad


class GradcheckError(RuntimeError):
    """A gradient disagrees with finite differences."""


def _convert_to_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _select_variables(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


@enable_grad()
def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Compare every derivative of `func(*inputs)` with `(f(x + eps) - f(x - eps)) / (2 * eps)`.

    The inputs that require grad are checked, and must be float64.

    >>> import tinygrad_mlp as tg
    >>> x = tg.tensor([0.5, -1.0], dtype=tg.float64, requires_grad=True)
    >>> tg.autograd.gradcheck(lambda x: (x * x).tanh(), x)
    True
    """
    arguments = _convert_to_tuple(inputs)
    if not _select_variables(arguments):
        raise ValueError("gradcheck needs at least one input with requires_grad=True.")
    if any(value.dtype is not dtypes.float64 for value in _select_variables(arguments)):
        raise ValueError(
            "gradcheck needs float64 inputs, because float32 is too imprecise for finite "
            "differences. Create them with dtype=float64."
        )

    def compute_outputs() -> list[Tensor]:
        return [out for out in _convert_to_tuple(func(*arguments)) if out.is_floating_point()]

    for input_index, variable in enumerate(arguments):
        if not _select_variables([variable]):
            continue
        results = compute_outputs()
        numerical_jacobians = _compute_numerical_jacobians(compute_outputs, variable, results, eps)
        for output_index, (out, numerical) in enumerate(zip(results, numerical_jacobians)):
            analytical = _compute_analytical_jacobian(out, variable)
            mismatches = np.argwhere(~np.isclose(analytical, numerical, rtol, atol))
            if len(mismatches) and not raise_exception:
                return False
            if len(mismatches):
                index = tuple(mismatches[0].tolist())
                raise GradcheckError(
                    f"The derivative of output {output_index} at {index[: out.ndim]} with respect "
                    f"to input {input_index} at {index[out.ndim :]} is {analytical[index]:.8g} by "
                    f"autograd and {numerical[index]:.8g} by finite differences. Either the "
                    "gradient rule is wrong or the function is not differentiable at this input, "
                    f"{variable.array[index[out.ndim :]]}."
                )
    return True


@enable_grad()
def gradgradcheck(
    func: Callable[..., Any], inputs: Tensor | Sequence[Any], **tolerances: Any
) -> bool:
    """`gradcheck` for second derivatives: it checks the gradient of the gradient of `func`."""
    arguments = _convert_to_tuple(inputs)
    rng = np.random.default_rng(0)
    directions = [
        from_array(np.asarray(rng.normal(size=out.shape))).requires_grad_()
        for out in _select_variables(_convert_to_tuple(func(*arguments)))
    ]

    def compute_gradients(*values: Any) -> tuple[Tensor, ...]:
        primals, seeds = values[: len(arguments)], values[len(arguments) :]
        outs = _select_variables(_convert_to_tuple(func(*primals)))
        grads = grad(outs, _select_variables(primals), seeds, create_graph=True, allow_unused=True)
        return tuple(value for value in grads if value is not None)

    return gradcheck(compute_gradients, (*arguments, *directions), **tolerances)


def _compute_analytical_jacobian(out: Tensor, variable: Tensor) -> np.ndarray:
    jacobian = np.zeros(out.shape + variable.shape)
    for index in np.ndindex(out.shape) if out.requires_grad else ():
        seed = out.new_zeros(out.shape)
        seed.array[index] = 1
        (row,) = grad(out, variable, seed, retain_graph=True, allow_unused=True)
        jacobian[index] = 0 if row is None else row.array
    return jacobian


def _compute_numerical_jacobians(
    compute_outputs: Callable[[], list[Tensor]], variable: Tensor, results: list[Tensor], eps: float
) -> list[np.ndarray]:
    jacobians = [np.zeros(out.shape + variable.shape) for out in results]
    original = variable.array
    perturbed = original.copy()  # the original may be read-only or expanded
    variable.data = wrap_array(perturbed)
    try:
        for index in np.ndindex(original.shape):
            for direction in (1, -1):
                perturbed[index] = original[index] + direction * eps
                for jacobian, out in zip(jacobians, compute_outputs()):
                    jacobian[(..., *index)] += direction * out.array
            perturbed[index] = original[index]
    finally:
        variable.data = wrap_array(original)
    return [jacobian / (2 * eps) for jacobian in jacobians]
