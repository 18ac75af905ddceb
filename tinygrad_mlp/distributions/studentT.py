"""Student's t distribution."""

import math
from collections.abc import Sequence

from ..autograd import Tensor
from ..sampling import randn
from .distribution import Distribution, broadcast_parameters
from .gamma import sample_standard_gamma


class StudentT(Distribution):
    """Student's t distribution with `df` degrees of freedom, times `scale`, plus `loc`."""

    has_rsample = True
    _repr_attributes = ("df", "loc", "scale")

    def __init__(
        self,
        df: Tensor | float,
        loc: Tensor | float = 0.0,
        scale: Tensor | float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self.df, self.loc, self.scale = broadcast_parameters(df, loc, scale)
        super().__init__(self.df.shape, (), validate_args)
        self._validate(
            lambda: (self.df.minimum(self.scale) > 0) & (self.loc == self.loc),
            "df and scale must be above 0",
        )

    @property
    def mean(self) -> Tensor:
        return self.loc.masked_fill(self.df <= 1, math.nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale**2 * self.df / (self.df - 2).masked_fill(self.df <= 2, 1)
        return finite.masked_fill(self.df <= 2, math.inf).masked_fill(self.df <= 1, math.nan)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        normal = randn(self._extended_shape(sample_shape), dtype=self.df.dtype)
        chi_squared = 2 * sample_standard_gamma(self.df.expand(normal.shape) / 2)
        return self.loc + self.scale * normal * (chi_squared / self.df).rsqrt()

    def log_prob(self, value: Tensor) -> Tensor:
        squares = ((value - self.loc) / self.scale) ** 2
        return -(self.df + 1) / 2 * (squares / self.df).log1p() - self._compute_log_normalizer()

    def entropy(self) -> Tensor:
        power = (self.df + 1) / 2
        return power * (power.digamma() - (self.df / 2).digamma()) + self._compute_log_normalizer()

    def _compute_log_normalizer(self) -> Tensor:
        log_ratio = (self.df / 2).lgamma() - ((self.df + 1) / 2).lgamma()
        return self.scale.log() + (math.pi * self.df).log() / 2 + log_ratio
