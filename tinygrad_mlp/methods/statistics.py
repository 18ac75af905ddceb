"""Quantiles, cumulative maxima, and reductions over groups of elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import dtypes, ops
from ..core import apply, wrap_array
from ..core.annotations import Tensor
from ..ops.special import reduce_segments
from .arguments import Cummax, Cummin, Selection, accept_numpy_keywords
from .composite_math import promote_to_float
from .grad_mode import composite
from .indexing import gather_selection
from .views import cat, normalize_dim

_ROUNDING_METHODS = {"lower": "floor", "higher": "ceil", "nearest": "round"}
_REDUCTIONS = {"sum": 0, "mean": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}  # identities


class Mode(Selection): ...


class StatisticsMethods:
    @accept_numpy_keywords
    def quantile(
        self: Tensor,
        q: Tensor | float,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> Tensor:
        """The quantiles `q`, from 0 to 1, along `dim`. A 1-d `q` gives the result's first dim.

        `interpolation` is "linear", "lower", "higher", "nearest" or "midpoint".
        """
        if interpolation not in ("linear", "midpoint", *_ROUNDING_METHODS):
            raise RuntimeError(f"quantile has no interpolation {interpolation!r}.")
        if not (self.is_floating_point() and self.numel()):
            raise RuntimeError("quantile needs a float tensor with at least one element.")
        fractions = q if isinstance(q, StatisticsMethods) else self.new_tensor(np.array(q))
        message = "quantile: q must be between 0 and 1, not {value}."
        fractions = apply(ops.check_range, fractions, low=0, high=1, ignore=None, message=message)
        source = self.flatten() if dim is None or not self.ndim else self
        axis = normalize_dim(dim or 0, source.ndim)
        rows = source.unsqueeze(-1).transpose(axis, -1).sort().values
        last = rows.shape[-1] - 1
        ranks = (fractions.reshape(-1).double() * last).masked_fill(rows[..., -1:].isnan(), last)
        if interpolation in _ROUNDING_METHODS:
            values = rows.gather(-1, getattr(ranks, _ROUNDING_METHODS[interpolation])().long())
        else:
            weight = 0.5 if interpolation == "midpoint" else (ranks - ranks.floor()).to(self.dtype)
            values = rows.gather(-1, ranks.long()).lerp(
                rows.gather(-1, ranks.ceil().long()), weight
            )
        shape = (values.shape[:-1] if source is self else [1] * self.ndim) if keepdim else None
        values = values.permute(-1, *range(source.ndim)).squeeze(axis + 1)
        return values.reshape(*fractions.shape, *(values.shape[1:] if shape is None else shape))

    @accept_numpy_keywords
    @composite
    def cummax(self: Tensor, dim: int) -> Cummax:
        """The cumulative maximum along `dim`, as `(values, indices)`. Ties give the last index."""
        return Cummax(_select_cumulatively(self, dim, ops.maximum))

    @accept_numpy_keywords
    @composite
    def cummin(self: Tensor, dim: int) -> Cummin:
        """The cumulative minimum along `dim`, as `(values, indices)`. Ties give the last index."""
        return Cummin(_select_cumulatively(self, dim, ops.minimum))

    @accept_numpy_keywords
    @composite
    def logcumsumexp(self: Tensor, dim: int) -> Tensor:
        """`log(cumsum(exp(x)))` along `dim`, without overflow."""
        return _scan(promote_to_float(self), dim, lambda x, y: x.logaddexp(y))

    def histc(self: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
        """The counts in `bins` equal bins from `min` to `max` (if equal, the data's range)."""
        array = self.read_array("histc")
        low, high = (array.min(), array.max()) if min == max and array.size else (min, max)
        low, high = (low - 1, high + 1) if low == high else (low, high)
        if bins < 1 or not -np.inf < low < high < np.inf:
            raise RuntimeError(
                f"histc needs bins > 0 and a finite range: {bins=}, [{low}, {high}]."
            )
        positions = (array[(array >= low) & (array <= high)] - low) * bins / (high - low)
        counts = np.bincount(positions.astype(np.int64).clip(max=bins - 1), minlength=bins)
        return wrap_array(counts).to(self.dtype)

    def cov(self: Tensor, *, correction: int = 1) -> Tensor:
        """The covariance matrix of the rows, with the divisor `column count - correction`."""
        centered = promote_to_float(self)
        centered = centered - centered.mean(-1, True)
        return (centered @ centered.t() / max(self.size(-1) - correction, 0)).squeeze()

    def corrcoef(self: Tensor) -> Tensor:
        """The matrix of Pearson correlation coefficients between the rows."""
        covariance = self.cov()
        deviations = (covariance.diagonal() if covariance.ndim else covariance).sqrt()
        return (covariance / deviations / deviations[..., None]).clamp(-1, 1).squeeze()

    @accept_numpy_keywords
    def mode(self: Tensor, dim: int = -1, keepdim: bool = False) -> Mode:
        """The most frequent value along `dim` (the smallest, on a tie), and its last index."""
        rows, order = (self if self.ndim else self.reshape(1)).detach().transpose(dim, -1).sort()
        positions = wrap_array(np.arange(rows.shape[-1]))
        run_starts = positions.where(rows != rows.roll(1, -1), 0).cummax(-1).values
        indices = order.gather(-1, (positions - run_starts).argmax(-1, True)).transpose(dim, -1)
        indices = indices if keepdim and self.ndim else indices.squeeze(dim)
        return Mode(gather_selection(self, indices, dim, keepdim))

    def scatter_reduce(
        self: Tensor,
        dim: int,
        index: Tensor,
        src: Tensor,
        reduce: str,
        *,
        include_self: bool = True,
    ) -> Tensor:
        """As `scatter`, but `reduce` ("sum", "prod", "mean", "amax" or "amin") combines values.

        Without `include_self`, an element's old value is ignored if `index` refers to it.
        """
        if reduce not in _REDUCTIONS:
            raise RuntimeError(
                f"scatter_reduce: reduce is one of {[*_REDUCTIONS]}, not {reduce!r}."
            )
        own_ids = wrap_array(np.arange(self.numel()))
        ids = own_ids.reshape(self.shape).gather(dim, index).flatten()
        counts = ids.new_ones(ids.shape)._scatter_add([ids], own_ids.shape)
        initial, identity = self.flatten(), _REDUCTIONS[reduce]
        if not include_self:
            if math.isinf(identity) and not self.is_floating_point():
                limits = dtypes.iinfo(dtypes.uint8 if self.dtype is dtypes.bool else self.dtype)
                identity = limits.max if identity > 0 else limits.min
            initial = initial.masked_fill(counts > 0, identity)
        values = cat([initial, src[tuple(map(slice, index.shape[: src.ndim]))].flatten()])
        if reduce in ("sum", "mean"):
            result = values._scatter_add([cat([own_ids, ids])], own_ids.shape)
        else:
            options = {"size": self.numel(), "reduce": reduce}
            result = apply(reduce_segments, values, cat([own_ids, ids]), **options)
        if reduce == "mean":
            divisor = (counts + include_self).clamp(min=1).to(self.dtype)
            result = result / divisor if self.is_floating_point() else result // divisor
        return result.reshape(self.shape)


def _scan(values: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Accumulate the associative function `combine` along `dim`, doubling the distance."""
    size, distance = values.size(dim) if values.ndim else 1, 1
    while distance < size:
        earlier, later = (values.narrow(dim, start, size - distance) for start in (0, distance))
        values = cat([values.narrow(dim, 0, distance), combine(earlier, later)], dim)
        distance *= 2
    return values.clone()


def _select_cumulatively(tensor: Tensor, dim: int, op: ops.Op) -> tuple[Tensor, Tensor]:
    rows: Any = (tensor if tensor.ndim else tensor.reshape(1)).detach().transpose(dim, -1)
    is_selected = (rows == _scan(rows, -1, lambda x, y: apply(op, x, y))) | rows.isnan()
    candidates = wrap_array(np.arange(rows.shape[-1])).where(is_selected, 0)
    indices = _scan(candidates, -1, lambda x, y: x.maximum(y)).transpose(dim, -1)
    indices = indices.reshape(tensor.shape).clone()
    return tensor.gather(dim, indices), indices
