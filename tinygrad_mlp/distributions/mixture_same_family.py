"""A mixture of distributions of one type."""

from collections.abc import Sequence

from ..autograd import Tensor
from ..ops import broadcast_shapes
from .categorical import Categorical
from .distribution import Distribution


class MixtureSameFamily(Distribution):
    """`mixture_distribution` selects an index of the last batch dim of `component_distribution`."""

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        shape = component_distribution.batch_shape
        if (
            not isinstance(mixture_distribution, Categorical)
            or shape[-1:] != mixture_distribution.logits.shape[-1:]
        ):
            raise ValueError(
                "mixture_distribution must be a Categorical, with a category for each index of the "
                f"last dim of the components' batch shape {tuple(shape)}."
            )
        batch_shape = broadcast_shapes(shape[:-1], mixture_distribution.batch_shape)
        self.mixture_distribution = mixture_distribution.expand(batch_shape)
        self.component_distribution = component_distribution.expand((*batch_shape, shape[-1]))
        self._component_dim = -1 - len(component_distribution.event_shape)
        super().__init__(batch_shape, component_distribution.event_shape, validate_args)

    @property
    def mean(self) -> Tensor:
        return self._average(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        offsets = self.component_distribution.mean - self.mean.unsqueeze(self._component_dim)
        return self._average(self.component_distribution.variance + offsets**2)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        indices, dim = self.mixture_distribution.sample(sample_shape), self._component_dim
        samples = self.component_distribution.sample(sample_shape)
        return samples.take_along_dim(indices.reshape(*indices.shape, *[1] * -dim), dim).squeeze(
            dim
        )

    def log_prob(self, value: Tensor) -> Tensor:
        log_probs = self.component_distribution.log_prob(value.unsqueeze(self._component_dim))
        return (log_probs + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def _average(self, values: Tensor) -> Tensor:
        probs = self.mixture_distribution.probs
        return (probs.reshape(*probs.shape, *[1] * len(self.event_shape)) * values).sum(
            self._component_dim
        )
