"""The gamma distribution."""

from collections.abc import Sequence
from typing import Self

from .. import dtypes
from ..autograd import Tensor, apply
from ..random import get_current_generator, rejection
from .distribution import Distribution, broadcast_parameters


class Gamma(Distribution):
    """The density is proportional to `x ** (concentration - 1) * exp(-rate * x)`."""

    has_rsample = True
    _repr_attributes = ("concentration", "rate")

    def __init__(
        self, concentration: Tensor | float, rate: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.concentration, self.rate = broadcast_parameters(concentration, rate)
        super().__init__(self.rate.shape, (), validate_args)
        self._validate(
            lambda: self.concentration.minimum(self.rate) > 0,
            "concentration and rate must be above 0",
        )

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate**2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        concentration = self.concentration.expand(self._extended_shape(sample_shape))
        return avoid_zero(sample_standard_gamma(concentration) / self.rate)

    def log_prob(self, value: Tensor) -> Tensor:
        alpha, rate, value = broadcast_parameters(self.concentration, self.rate, value)
        self._validate(lambda: value >= 0, "a value must be 0 or more")
        return alpha * rate.log() + (alpha - 1).xlogy(value) - rate * value - alpha.lgamma()

    def entropy(self) -> Tensor:
        alpha = self.concentration
        return alpha - self.rate.log() + alpha.lgamma() + (1 - alpha) * alpha.digamma()

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        p, q, ratio = self.concentration, other.concentration, other.rate / self.rate
        return q.lgamma() - p.lgamma() + (p - q) * p.digamma() - q * ratio.log() + p * (ratio - 1)


def avoid_zero(samples: Tensor) -> Tensor:
    """Raise `samples` that underflowed to the smallest normal number, with the same gradient."""
    return samples + (dtypes.finfo(samples.dtype).tiny - samples.detach()).relu()


def sample_standard_gamma(concentration: Tensor) -> Tensor:
    """Draw a differentiable gamma sample with rate 1 for each element of `concentration`."""
    return avoid_zero(apply(rejection.gamma, concentration, generator=get_current_generator()))
