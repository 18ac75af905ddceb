"""The Laplace distribution."""

from collections.abc import Sequence
from typing import Self

from .. import dtypes
from ..autograd import Tensor
from .distribution import SymmetricDistribution


class Laplace(SymmetricDistribution):
    """The distribution with density `exp(-|x - loc| / scale) / (2 * scale)`."""

    @property
    def variance(self) -> Tensor:
        return 2 * self.scale**2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        low = dtypes.finfo(self.loc.dtype).eps - 1
        uniform = self.loc.new_empty(self._extended_shape(sample_shape)).uniform_(low, 1)
        return self.loc - self.scale * uniform.sign() * (-uniform.abs()).log1p()

    def log_prob(self, value: Tensor) -> Tensor:
        return -(2 * self.scale).log() - (value - self.loc).abs() / self.scale

    def entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        ratio, distance = self.scale / other.scale, (self.loc - other.loc).abs()
        return distance / other.scale + ratio * (-distance / self.scale).exp() - ratio.log() - 1
