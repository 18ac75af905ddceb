"""A product of independent distributions."""

from collections.abc import Sequence
from typing import Any, Self

from ..autograd import Tensor
from .distribution import Distribution, sum_last_dims
from .kl import kl_divergence


class Independent(Distribution):
    """Treats the last `reinterpreted_batch_ndims` batch dims of `base_distribution` as event dims.

    `log_prob` and `entropy` are summed over those dims.
    """

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        self.base_dist = base_distribution
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.has_rsample, shape = base_distribution.has_rsample, base_distribution._extended_shape()
        if (batch_ndim := len(base_distribution.batch_shape) - reinterpreted_batch_ndims) < 0:
            raise ValueError(
                f"Independent cannot take {reinterpreted_batch_ndims} dims from a batch of shape "
                f"{tuple(base_distribution.batch_shape)}."
            )
        super().__init__(shape[:batch_ndim], shape[batch_ndim:], validate_args)

    def __getattr__(self, name: str) -> Any:
        if name in ("mean", "mode", "stddev", "variance"):
            return getattr(self.base_dist, name)
        raise AttributeError(f"Independent has no attribute {name!r}")

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._sum_event_dims(self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        return self._sum_event_dims(self.base_dist.entropy())

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        return self._sum_event_dims(kl_divergence(self.base_dist, other.base_dist))

    def _sum_event_dims(self, values: Tensor) -> Tensor:
        return sum_last_dims(values, self.reinterpreted_batch_ndims)

    def __repr__(self) -> str:
        return f"Independent({self.base_dist}, {self.reinterpreted_batch_ndims})"
