"""The beta distribution."""

from collections.abc import Sequence
from typing import Self

from ..autograd import Tensor
from ..methods import stack
from .dirichlet import Dirichlet
from .distribution import Distribution, broadcast_parameters
from .kl import kl_divergence


class Beta(Distribution):
    """The first element of `Dirichlet([concentration1, concentration0])`, between 0 and 1."""

    has_rsample = True

    def __init__(
        self,
        concentration1: Tensor | float,
        concentration0: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration1, self.concentration0 = broadcast_parameters(
            concentration1, concentration0
        )
        self.base_dist = Dirichlet(
            stack([self.concentration1, self.concentration0], -1), validate_args
        )
        super().__init__(self.concentration1.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean[..., 0]

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance[..., 0]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base_dist.log_prob(stack([value, 1 - value], -1))

    def entropy(self) -> Tensor:
        return self.base_dist.entropy()

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        return kl_divergence(self.base_dist, other.base_dist)
