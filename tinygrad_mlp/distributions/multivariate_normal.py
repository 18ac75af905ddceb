"""The multivariate normal distribution."""

import math
from collections.abc import Sequence
from typing import Self

from ..autograd import Tensor
from ..linalg import cholesky
from ..ops import broadcast_shapes
from ..sampling import randn
from .distribution import Distribution


class MultivariateNormal(Distribution):
    """The normal distribution of vectors with mean `loc`.

    Pass one of `covariance_matrix`, its inverse `precision_matrix`, and its lower triangular
    Cholesky factor `scale_tril`.
    """

    has_rsample = True
    _repr_attributes = ("loc",)

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        matrices = [m for m in (covariance_matrix, precision_matrix, scale_tril) if m is not None]
        if len(matrices) != 1 or not loc.ndim or matrices[0].ndim < 2:
            raise ValueError(
                "MultivariateNormal takes a vector loc, and exactly one matrix: covariance_matrix, "
                "precision_matrix or scale_tril."
            )
        (matrix,) = matrices
        shape = broadcast_shapes(loc.shape, matrix.shape[:-1])
        super().__init__(shape[:-1], shape[-1:], validate_args)
        self.loc = loc.expand(shape)
        self._validate(lambda: loc == loc, "loc must hold numbers")
        if scale_tril is not None:
            self._validate(
                lambda: (matrix == matrix.tril()).all(-1) & (matrix.diagonal(0, -2, -1) > 0),
                "scale_tril must be lower triangular, with a positive diagonal",
            )
        else:
            self._validate(
                lambda: matrix.isclose(matrix.mT, atol=1e-6), "the matrix must be symmetric"
            )
            matrix = cholesky(matrix if precision_matrix is None else matrix.inverse())
        self._factor = matrix  # not broadcast, so that a shared matrix is inverted only once

    @property
    def scale_tril(self) -> Tensor:
        return self._factor.expand(self.loc.shape + self.event_shape)

    @property
    def covariance_matrix(self) -> Tensor:
        return self.scale_tril @ self.scale_tril.mT

    @property
    def precision_matrix(self) -> Tensor:
        return self.covariance_matrix.inverse()

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return (self.scale_tril**2).sum(-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        normal = randn(self._extended_shape(sample_shape), dtype=self.loc.dtype)
        return self.loc + (normal.unsqueeze(-2) @ self._factor.mT).squeeze(-2)

    def log_prob(self, value: Tensor) -> Tensor:
        squares = self._sum_whitened_squares((value - self.loc).unsqueeze(-2))
        return (self.event_shape[0] - squares) / 2 - self.entropy()

    def entropy(self) -> Tensor:
        log_scales = self.scale_tril.diagonal(0, -2, -1).log()
        return log_scales.sum(-1) + self.event_shape[0] * (1 + math.log(2 * math.pi)) / 2

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        squares = other._sum_whitened_squares((self.loc - other.loc).unsqueeze(-2))
        trace = other._sum_whitened_squares(self._factor.mT)
        return other.entropy() - self.entropy() + (squares + trace - self.event_shape[0]) / 2

    def _sum_whitened_squares(self, rows: Tensor) -> Tensor:
        """The sum of the squared Mahalanobis norms of the `rows` of each matrix."""
        return ((rows @ self._factor.tril().inverse().mT) ** 2).sum((-2, -1))
