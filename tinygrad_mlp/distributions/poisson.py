"""The Poisson distribution."""

from collections.abc import Sequence
from typing import Self

from ..autograd import Tensor, apply
from ..random import get_current_generator, rejection
from .distribution import Distribution, broadcast_parameters


class Poisson(Distribution):
    """The count of independent events, with mean `rate`."""

    _repr_attributes = ("rate",)

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_parameters(rate)
        super().__init__(self.rate.shape, (), validate_args)
        self._validate(lambda: self.rate >= 0, "rate must be 0 or more")

    @property
    def mean(self) -> Tensor:
        return self.rate

    variance = mean

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rates = self.rate.detach().expand(self._extended_shape(sample_shape))
        return apply(rejection.poisson, rates, generator=get_current_generator())

    def log_prob(self, value: Tensor) -> Tensor:
        rate, value = broadcast_parameters(self.rate, value)
        self._validate(lambda: value == value.floor().abs(), "a value must be an integer from 0")
        return value.xlogy(rate) - rate - (value + 1).lgamma()

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        return self.rate * (self.rate.log() - other.rate.log()) - self.rate + other.rate
