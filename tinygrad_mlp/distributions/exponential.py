"""The exponential distribution."""

from collections.abc import Sequence
from typing import Self

from ..autograd import Tensor
from .distribution import Distribution, broadcast_parameters


class Exponential(Distribution):
    """The exponential distribution with mean `1 / rate`."""

    has_rsample = True
    _repr_attributes = ("rate",)

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_parameters(rate)
        super().__init__(self.rate.shape, (), validate_args)
        self._validate(lambda: self.rate > 0, "rate must be above 0")

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def variance(self) -> Tensor:
        return self.rate**-2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.rate.new_empty(self._extended_shape(sample_shape)).exponential_() / self.rate

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate(lambda: value >= 0, "a value must be 0 or more")
        return self.rate.log() - self.rate * value

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * value).expm1()

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        ratio = other.rate / self.rate
        return ratio - ratio.log() - 1
