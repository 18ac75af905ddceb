"""Invertible functions, for `TransformedDistribution`."""

import math
from typing import Any

from .. import dtypes
from ..autograd import Tensor
from ..nn import functional as F
from ..ops import broadcast_shapes
from .distribution import broadcast_parameters, sum_last_dims


class Transform:
    """A subclass defines `_call(x)`, `_inverse(y)` and `log_abs_det_jacobian(x, y)`.

    With `cache_size=1`, inverting the latest result returns its input, even if rounding lost it.
    """

    event_dim = 0  # the number of trailing dims that `log_abs_det_jacobian` sums over
    _call: Any
    _inverse: Any
    log_abs_det_jacobian: Any

    def __init__(self, cache_size: int = 0) -> None:
        self._cache_size = cache_size
        self._cached_pair: tuple[Any, Any] = None, None

    def __call__(self, x: Tensor) -> Tensor:
        if not self._cache_size:
            return self._call(x)
        if x is not self._cached_pair[0]:
            self._cached_pair = x, self._call(x)
        return self._cached_pair[1]

    @property
    def inv(self) -> Transform:
        """The inverse transform, which shares this transform's cache."""
        return _InverseTransform(self)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the result for an input of `shape`."""
        return shape


class _InverseTransform(Transform):
    def __init__(self, transform: Transform) -> None:
        self._transform, self.event_dim = transform, transform.event_dim

    def __call__(self, y: Tensor) -> Tensor:
        cached_x, cached_y = self._transform._cached_pair
        return cached_x if y is cached_y else self._transform._inverse(y)

    @property
    def inv(self) -> Transform:
        return self._transform

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._transform.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._transform.forward_shape(shape)


class ExpTransform(Transform):
    """`y = exp(x)`."""

    _call, _inverse = staticmethod(Tensor.exp), staticmethod(Tensor.log)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(Transform):
    """`y = sigmoid(x)`, strictly between 0 and 1."""

    def _call(self, x: Tensor) -> Tensor:
        return _clamp_to_open_interval(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return _clamp_to_open_interval(y).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -F.softplus(-x) - F.softplus(x)


class TanhTransform(Transform):
    """`y = tanh(x)`. Pass `cache_size=1`, since the inverse is infinite where y rounds to 1."""

    _call, _inverse = staticmethod(Tensor.tanh), staticmethod(Tensor.atanh)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * (math.log(2) - x - F.softplus(-2 * x))


class AffineTransform(Transform):
    """`y = loc + scale * x`, with the last `event_dim` dims as one event."""

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, event_dim: int = 0, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.loc, self.scale, self.event_dim = loc, scale, event_dim

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return sum_last_dims(broadcast_parameters(x, self.scale)[1].abs().log(), self.event_dim)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return broadcast_shapes(shape, *(getattr(p, "shape", ()) for p in (self.loc, self.scale)))


def _clamp_to_open_interval(probs: Tensor) -> Tensor:
    limits = dtypes.finfo(probs.dtype)
    return probs.clamp(limits.tiny, 1 - limits.eps)
