"""The Dirichlet distribution."""

from collections.abc import Sequence
from typing import Self

from .. import dtypes
from ..autograd import Tensor
from .distribution import Distribution
from .gamma import avoid_zero, sample_standard_gamma


class Dirichlet(Distribution):
    """A distribution of probability vectors along the last dim of `concentration`."""

    has_rsample = True
    _repr_attributes = ("concentration",)

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if not concentration.ndim:
            raise ValueError("Dirichlet takes a concentration with one element per category.")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)
        self._validate(lambda: concentration > 0, "concentration must be above 0")

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, True)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self.concentration.sum(-1, True) + 1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        concentration = self.concentration.double().expand(self._extended_shape(sample_shape))
        logarithms = sample_standard_gamma(concentration).log()
        samples = avoid_zero(logarithms.softmax(-1).to(self.concentration.dtype))
        return samples - (samples.detach() - (1 - dtypes.finfo(samples.dtype).eps / 2)).relu()

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate(
            lambda: (value >= 0) & ((value.sum(-1, True) - 1).abs() < 1e-6),
            "a value must be between 0 and 1, with a sum of 1",
        )
        return (self.concentration - 1).xlogy(value).sum(-1) - self._compute_log_normalizer()

    def entropy(self) -> Tensor:
        weighted = (self.concentration - 1) * self._compute_mean_logarithm()
        return self._compute_log_normalizer() - weighted.sum(-1)

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        weighted = (self.concentration - other.concentration) * self._compute_mean_logarithm()
        return weighted.sum(-1) + other._compute_log_normalizer() - self._compute_log_normalizer()

    def _compute_log_normalizer(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()

    def _compute_mean_logarithm(self) -> Tensor:
        return self.concentration.digamma() - self.concentration.sum(-1, True).digamma()
