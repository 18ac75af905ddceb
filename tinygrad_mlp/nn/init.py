"""Weight initializers. Each fills `tensor` in place without recording, and returns it."""

import math

import numpy as np

from ..autograd import Tensor, no_grad
from ..creation import eye
from ..errors import make_missing_name_handler
from ..random import Generator
from ..sampling import randn

_GAINS = {"linear": 1, "sigmoid": 1, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the factor on initial weights that preserves variance through `nonlinearity`.

    `param` is the negative slope of "leaky_relu".
    """
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"No gain is known for {nonlinearity!r}: use {[*_GAINS, 'leaky_relu']}.")
    return _GAINS[nonlinearity]


@no_grad()
def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill `tensor` from the uniform distribution on `[a, b)`."""
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill `tensor` from the normal distribution with this `mean` and `std`."""
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Fill `tensor` from the normal distribution with `mean` and `std`, restricted to `[a, b]`."""
    low, high = ((bound - mean) / std for bound in (a, b))
    is_wide = math.erf(high / math.sqrt(2)) - math.erf(low / math.sqrt(2)) > 0.6
    is_rejected, samples = tensor.new_ones(tensor.shape).bool(), tensor.clone()
    while is_rejected.any():  # rejection sampling, from PyTorch's proposal distributions
        if is_wide:
            is_outside = (samples.normal_(mean, std, generator=generator) < a) | (samples > b)
        else:
            scores = (samples.uniform_(a, b, generator=generator) - mean) / std
            log_ratios = (max(low, min(0, high)) ** 2 - scores**2) / 2
            is_outside = scores.uniform_(generator=generator).log() > log_ratios
        tensor.copy_(samples.where(is_rejected, tensor))
        is_rejected = is_rejected & is_outside
    return tensor


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill `tensor` with `val`."""
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


@no_grad()
def eye_(tensor: Tensor) -> Tensor:
    """Fill the matrix `tensor` with ones on the diagonal and zeros elsewhere."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_ fills a matrix, not a tensor of shape {tuple(tensor.shape)}.")
    return tensor.copy_(eye(*tensor.shape))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill `tensor` uniformly, with `std = gain * sqrt(2 / (fan_in + fan_out))`."""
    return _fill_uniform_with_std(tensor, _compute_xavier_std(tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill `tensor` normally, with `std = gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(tensor, 0, _compute_xavier_std(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Fill `tensor` uniformly, with `std = calculate_gain(nonlinearity, a) / sqrt(fan)`.

    `mode` selects the fan: "fan_in" or "fan_out".
    """
    return _fill_uniform_with_std(
        tensor, _compute_kaiming_std(tensor, a, mode, nonlinearity), generator
    )


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Fill `tensor` normally, with `std = calculate_gain(nonlinearity, a) / sqrt(fan)`.

    `mode` selects the fan: "fan_in" or "fan_out".
    """
    return normal_(tensor, 0, _compute_kaiming_std(tensor, a, mode, nonlinearity), generator)


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Fill `tensor` with `gain` times random orthonormal rows, or columns if it is tall."""
    row_count, column_count = len(tensor), _compute_fans(tensor)["fan_in"]
    samples = randn(row_count, column_count, generator=generator, dtype=tensor.dtype).numpy()
    q, r = np.linalg.qr(samples.T if row_count < column_count else samples)
    q *= gain * np.sign(r.diagonal())  # removes the bias of QR's sign convention
    return tensor.copy_((q.T if row_count < column_count else q).reshape(tensor.shape))


def _compute_fans(tensor: Tensor) -> dict[str, int]:
    """Return the number of inputs per output (fan_in) and of outputs per input (fan_out)."""
    if tensor.ndim < 2:
        raise ValueError(
            f"This initializer needs a weight of at least 2 dims, not shape {tuple(tensor.shape)}. "
            "For a bias, use zeros_ or uniform_."
        )
    output_count, input_count, *kernel_shape = tensor.shape
    return {
        "fan_in": input_count * math.prod(kernel_shape),
        "fan_out": output_count * math.prod(kernel_shape),
    }


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, ...]:
    """Private in PyTorch too, but called by user layers that are modeled on its Linear."""
    return tuple(_compute_fans(tensor).values())


def _compute_xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_compute_fans(tensor).values()), 1))


def _compute_kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = _compute_fans(tensor)
    if mode not in fans:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}.")
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fans[mode], 1))


def _fill_uniform_with_std(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    bound = math.sqrt(3) * std
    return uniform_(tensor, -bound, bound, generator)


# Deprecated names that PyTorch still accepts.
uniform, normal, constant, orthogonal = uniform_, normal_, constant_, orthogonal_
xavier_uniform, xavier_normal = xavier_uniform_, xavier_normal_
kaiming_uniform, kaiming_normal = kaiming_uniform_, kaiming_normal_

__getattr__ = make_missing_name_handler(__name__)
