"""The uniform distribution."""

from collections.abc import Sequence

from ..autograd import Tensor
from ..sampling import rand
from .distribution import Distribution, broadcast_parameters


class Uniform(Distribution):
    """The uniform distribution on `[low, high)`."""

    has_rsample = True
    _repr_attributes = ("low", "high")

    def __init__(
        self, low: Tensor | float, high: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.low, self.high = broadcast_parameters(low, high)
        super().__init__(self.low.shape, (), validate_args)
        self._validate(lambda: self.low < self.high, "low must be below high")

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low) ** 2 / 12

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        unit_samples = rand(self._extended_shape(sample_shape), dtype=self.low.dtype)
        return unit_samples * (self.high - self.low) + self.low

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate(
            lambda: (self.low <= value) & (value <= self.high), "a value must be in range"
        )
        is_in_support = (self.low <= value) & (value < self.high)
        return is_in_support.to(self.low.dtype).log() - self.entropy()

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()
