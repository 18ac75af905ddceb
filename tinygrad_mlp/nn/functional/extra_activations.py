"""Less common activations. `x` is an element of `input`, and `inplace` overwrites `input`."""

from ...autograd import Tensor
from ...creation import DType
from ...methods import composite
from .activations import apply_formula, softmax


@composite
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` if `x > 0`, else `alpha * (exp(x / alpha) - 1)`."""
    if not alpha:
        raise RuntimeError("celu: alpha must not be 0.")
    return apply_formula(
        lambda x: x.where(x > 0, (x.masked_fill(x > 0, 0) / alpha).expm1() * alpha), input, inplace
    )


@composite
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`x` clamped to `[min_val, max_val]`."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val ({min_val}) must not exceed max_val ({max_val}).")
    return apply_formula(lambda x: x.clamp(min_val, max_val).to(x.dtype), input, inplace)


@composite
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`x` clamped to `[0, 6]`."""
    return hardtanh(input, 0, 6, inplace)


@composite
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return apply_formula(lambda x: (x + 3).clamp(0, 6) / 6, input, inplace)


@composite
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * relu6(x + 3) / 6`."""
    return apply_formula(lambda x: x * (x + 3).clamp(0, 6) / 6, input, inplace)


@composite
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """`a * sigmoid(b)`, where a and b are the halves of `input` along `dim`."""
    if (size := input.size(dim)) % 2:
        raise RuntimeError(f"glu halves dim {dim}, so its size must be even, not {size}.")
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


@composite
def softmin(input: Tensor, dim: int | None = None, *, dtype: DType = None) -> Tensor:
    """`softmax(-input, dim, dtype=dtype)`."""
    return softmax(-input, dim, dtype=dtype)


def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """A differentiable sample of the categories along `dim`, at temperature `tau`.

    With `hard`, the sample is one-hot and has the gradient of the soft one. `eps` has no effect.
    """
    soft = ((logits - logits.new_empty(logits.shape).exponential_().log()) / tau).softmax(dim)
    if not hard:
        return soft
    return soft.new_zeros(soft.shape).scatter(dim, soft.argmax(dim, True), 1) - soft.detach() + soft
