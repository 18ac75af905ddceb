"""The distribution of an invertible function of a sample."""

from collections.abc import Sequence
from typing import Any

from ..autograd import Tensor, no_grad
from .distribution import Distribution, sum_last_dims
from .independent import Independent
from .transforms import Transform


class TransformedDistribution(Distribution):
    """The result of applying `transforms`, in order, to a sample of `base_distribution`."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
        shape: tuple[int, ...] = base_distribution._extended_shape()
        for transform in self.transforms:
            shape = transform.forward_shape(shape)
        base_ndim = len(base_distribution.event_shape)
        event_ndim = max([base_ndim, *(transform.event_dim for transform in self.transforms)])
        base = base_distribution
        if (base_shape := shape[: len(shape) - base_ndim]) != base.batch_shape:
            base = base.expand(base_shape)
        self.base_dist = (
            Independent(base, event_ndim - base_ndim) if event_ndim > base_ndim else base
        )
        self.has_rsample = base.has_rsample
        super().__init__(self.base_dist.batch_shape, self.base_dist.event_shape, validate_args)

    @no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._apply_transforms(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._apply_transforms(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        log_determinant: Any = 0
        for transform in reversed(self.transforms):
            y, value = value, transform.inv(value)
            terms = transform.log_abs_det_jacobian(value, y)
            log_determinant = log_determinant + sum_last_dims(
                terms, len(self.event_shape) - transform.event_dim
            )
        self._validate(lambda: value == value, "a value must be in the range of the transforms")
        return self.base_dist.log_prob(value) - log_determinant

    def _apply_transforms(self, x: Tensor) -> Tensor:
        for transform in self.transforms:
            x = transform(x)
        return x
