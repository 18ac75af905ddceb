"""Activation functions. `x` is an element of `input`, and `inplace` overwrites `input`."""

import math
from collections.abc import Callable

from ... import ops
from ...autograd import Tensor
from ...creation import DType
from ...methods import composite

tanh = composite(Tensor.tanh)
sigmoid = composite(Tensor.sigmoid)


def apply_formula(formula: Callable[[Tensor], Tensor], input: Tensor, inplace: bool) -> Tensor:
    """Return `formula(input)`. With `inplace`, write it to `input` and return `input`."""
    if not inplace:
        return formula(input)
    target = input  # record the write on the base tensor of any `view` or `flatten`
    while target.view_info is not None and target.view_info.op is ops.reshape:
        target = target.view_info.inputs[0]
    target.overwrite(formula)
    return input


@composite
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`."""
    return apply_formula(Tensor.relu, input, True) if inplace else input.relu()


@composite
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` if `x > 0`, else `negative_slope * x`."""
    return apply_formula(lambda x: _compute_leaky_relu(x, negative_slope), input, inplace)


def _compute_leaky_relu(x: Tensor, negative_slope: float) -> Tensor:
    slope = x.new_ones(()).where(x > 0, negative_slope)
    return x * slope


@composite
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with the slopes in `weight`: one element, or one per feature along dim 1."""
    if weight.numel() != 1 and weight.shape != input.shape[1:2]:
        raise RuntimeError(
            f"prelu: there are {weight.numel()} slopes for an input of shape {tuple(input.shape)}. "
            "Set num_parameters to 1, or to the previous layer's output size."
        )
    slope = weight.reshape([-1, *[1] * (input.ndim - 2)] if input.ndim else ())
    return (input * slope).where(input <= 0, input)


@composite
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` if `x > 0`, else `alpha * (exp(x) - 1)`."""
    return apply_formula(lambda x: _compute_elu(x, alpha), input, inplace)


@composite
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu` with constants that preserve zero mean and unit variance across layers."""
    return apply_formula(
        lambda x: _compute_elu(x, 1.6732632423543772) * 1.0507009873554805, input, inplace
    )


def _compute_elu(x: Tensor, alpha: float) -> Tensor:
    is_linear = x > 0
    curve = x.masked_fill(is_linear, 0).expm1()  # mask first to avoid overflow
    return x.where(is_linear, curve if alpha == 1 else curve * alpha)


@composite
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the standard normal CDF at `x`. `approximate="tanh"` approximates the CDF."""
    if approximate == "none":
        return input * (0.5 + 0.5 * (math.sqrt(0.5) * input).erf())
    if approximate != "tanh":
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}.")
    return input * (0.5 + 0.5 * (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh())


@composite
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    return apply_formula(lambda x: x * x.sigmoid(), input, inplace)


@composite
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return apply_formula(_compute_mish, input, inplace)


def _compute_mish(x: Tensor) -> Tensor:
    """`tanh(log(1 + e))` is `n / (n + 2)` for `n = e * (e + 2)`, and rounds to 1 from x = 20."""
    exponential = x.masked_fill(x > 20, 20).exp()
    numerator = exponential * (exponential + 2)
    return x * (numerator / (numerator + 2))


@composite
def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""
    return input / (input.abs() + 1)


@composite
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x > threshold`."""
    scaled = input if beta == 1 else input * beta
    is_linear = scaled > threshold
    curve = scaled.masked_fill(is_linear, 0).exp().log1p()  # mask first to avoid overflow
    return input.where(is_linear, curve if beta == 1 else curve / beta)


@composite
def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, accurate where the sigmoid underflows."""
    # Both terms branch on the same mask, so their discontinuous derivatives cancel at 0.
    is_negative = input < 0
    return input.where(is_negative, 0) - input.where(is_negative, -input).exp().log1p()


@composite
def softmax(input: Tensor, dim: int | None = None, *, dtype: DType = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`, after converting `input` to `dtype` if that is set."""
    return (input.to(dtype) if dtype else input).softmax(_resolve_softmax_dim(input, dim))


@composite
def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DType = None) -> Tensor:
    """`log(softmax(input, dim, dtype=dtype))`, accurate where the softmax underflows."""
    return (input.to(dtype) if dtype else input).log_softmax(_resolve_softmax_dim(input, dim))


def _resolve_softmax_dim(input: Tensor, dim: int | None) -> int:
    """Return `dim`, or PyTorch's default: 0 if `input` has 0, 1 or 3 dims, and otherwise 1."""
    return int(input.ndim not in (0, 1, 3)) if dim is None else dim
