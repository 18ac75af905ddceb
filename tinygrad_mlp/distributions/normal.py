"""The normal distribution."""

import math
from collections.abc import Sequence
from typing import Self

from ..autograd import Tensor
from ..methods.grad_mode import deferrable
from ..sampling import randn
from .distribution import SymmetricDistribution

_LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2


class Normal(SymmetricDistribution):
    """The normal distribution with mean `loc` and standard deviation `scale`.

    >>> import tinygrad_mlp as tg
    >>> Normal(0, 1).log_prob(tg.tensor(0.0))
    tensor(-0.9189)
    """

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale * self.scale

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return (
            randn(self._extended_shape(sample_shape), dtype=self.loc.dtype) * self.scale + self.loc
        )

    def log_prob(self, value: Tensor) -> Tensor:
        return _compute_log_density(self.loc, self.scale, value)

    def cdf(self, value: Tensor) -> Tensor:
        return (((value - self.loc) / (self.scale * math.sqrt(2))).erf() + 1) / 2

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + _LOG_SQRT_TWO_PI)

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        variance_ratio = (self.scale / other.scale) ** 2
        squared_distance = ((self.loc - other.loc) / other.scale) ** 2
        return (variance_ratio + squared_distance - 1 - variance_ratio.log()) / 2


@deferrable
def _compute_log_density(loc: Tensor, scale: Tensor, value: Tensor) -> Tensor:
    return (value - loc) ** 2 / (-2 * (scale * scale)) - scale.log() - _LOG_SQRT_TWO_PI
