"""Standardization of an MLP's inputs and targets, and the running statistics behind it."""

from typing import Any, NamedTuple

import numpy as np

from .. import nn
from ..autograd import Tensor
from ..creation import from_numpy

WINDOW_ROW_COUNT = 1000  # all previous rows together count as at most this many
# A column is rescaled when its scale changes by this factor, or its mean by this many standard
# deviations. Sampling noise stays below both, so a stationary stream keeps its scaling.
SCALE_TOLERANCE, MEAN_TOLERANCE = 1.5, 0.5
# Values beyond this z-score are outliers, not drift, if they are at most this fraction of a batch.
OUTLIER_Z_SCORE, MAX_OUTLIER_FRACTION = 100, 0.05
Z_SCORE_LIMIT = 4.0  # standardized inputs are clipped to this magnitude
TAIL_FRACTION = 0.02  # of the rows at each end of a column, which cannot inflate its scale
MAX_QUANTILE_ROW_COUNT = 20_000  # quantiles are estimated from a subsample of about this size


class ColumnStatistics(NamedTuple):
    """The weighted mean and variance of each column. All fields broadcast to (n_columns,)."""

    mean: np.ndarray
    variance: np.ndarray
    total_weight: Any
    row_count: Any
    last_row: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray, weight: np.ndarray | None) -> ColumnStatistics:
        weight = np.ones(len(rows)) if weight is None else weight
        total_weight, last_row = weight.sum(), rows[-1].astype(float)
        centered = rows - last_row  # so that a constant column's mean is exact
        offset = np.einsum("i,ij->j", weight, centered) / total_weight
        centered -= offset
        variance = np.einsum("i,ij,ij->j", weight, centered, centered) / total_weight
        return cls(last_row + offset, variance, total_weight, len(rows), last_row)

    @classmethod
    def from_scaling(cls, rescale: Rescale, is_log: bool, row_weight: float) -> ColumnStatistics:
        """Recover a full window of statistics from `rescale`, whose mean may be a logarithm."""
        mean, scale = rescale.mean.numpy().astype(float), rescale.scale.numpy().astype(float)
        mean = np.exp(mean) if is_log else mean
        return cls(mean, scale**2, WINDOW_ROW_COUNT * row_weight, WINDOW_ROW_COUNT, mean)

    def discount_outliers(self, rows: np.ndarray, weight: np.ndarray | None) -> ColumnStatistics:
        """Recompute the columns of `rows` that exceed `Z_SCORE_LIMIT`, with their tails clipped.

        The new scale keeps all values but the tails within the limit. A column that is constant
        except for its tails, such as a rare indicator, is scaled to a maximum magnitude of 2.
        """
        mean, variance = self.mean.copy(), self.variance.copy()
        is_outlier = np.abs(rows - mean) > Z_SCORE_LIMIT * self.scale
        if not is_outlier.any():
            return self
        columns, step = is_outlier.any(0), 1 + len(rows) // MAX_QUANTILE_ROW_COUNT
        rows, sample_weight = rows[:, columns], None if weight is None else weight[::step]
        low, high = np.quantile(
            rows[::step], [TAIL_FRACTION, 1 - TAIL_FRACTION], 0,
            method="inverted_cdf", weights=sample_weight,
        )  # fmt: skip
        core = self.from_rows(rows.clip(low, high), weight)
        radius = np.max([Z_SCORE_LIMIT * core.scale, high - core.mean, core.mean - low], 0)
        radius[low == high] = np.inf
        rows = rows.clip(core.mean - radius, core.mean + radius)
        clipped = self.from_rows(rows, weight)
        min_scale = np.abs(rows - clipped.mean).max(0) / np.where(low == high, 2, Z_SCORE_LIMIT)
        mean[columns], variance[columns] = clipped.mean, np.maximum(clipped.variance, min_scale**2)
        return self._replace(mean=mean, variance=variance)

    def add_rows(self, rows: np.ndarray, weight: np.ndarray | None) -> ColumnStatistics:
        """Return the statistics after `rows`, with exponential decay of the previous rows.

        A column that repeats its last value does not decay. Otherwise the scale of a rare
        indicator would approach zero between its occurrences.
        """
        is_outlier = np.abs(rows - self.mean) > OUTLIER_Z_SCORE * self.scale
        if is_outlier.any():
            is_outlier &= is_outlier.mean(0) <= MAX_OUTLIER_FRACTION
            rows = np.where(is_outlier & ~self.is_constant, self.mean, rows)
        batch = self.from_rows(rows, weight)
        has_changed = (batch.variance > 0) | (batch.last_row != self.last_row)
        decay = np.where(has_changed, np.minimum(1, WINDOW_ROW_COUNT / self.row_count), 1)
        total_weight = decay * self.total_weight + batch.total_weight
        fraction, shift = batch.total_weight / total_weight, batch.mean - self.mean
        variance = (1 - fraction) * (self.variance + fraction * shift**2)
        return ColumnStatistics(
            self.mean + fraction * shift,
            variance + fraction * batch.variance,
            total_weight,
            decay * self.row_count + batch.row_count,
            batch.last_row,
        )

    @property
    def is_constant(self) -> np.ndarray:
        """Whether each column varies by no more than rounding error."""
        return np.sqrt(self.variance) <= 1e-14 * np.abs(self.mean)

    @property
    def scale(self) -> np.ndarray:
        """The standard deviation, or 1 for a constant column."""
        return np.where(self.is_constant, 1, np.sqrt(self.variance))


class Rescale(nn.Module):
    """Computes `(x - mean) / scale` clipped to `limit`, or `x * scale + mean` if `inverse`."""

    mean: Tensor
    scale: Tensor
    limit: Tensor

    def __init__(self, width: int, dtype: Any, inverse: bool = False) -> None:
        super().__init__()
        self.inverse = inverse
        self.register_buffer("mean", from_numpy(np.zeros(width, dtype)))
        self.register_buffer("scale", from_numpy(np.ones(width, dtype)))
        if not inverse:
            self.register_buffer("limit", from_numpy(np.full(width, np.inf, dtype)))

    def forward(self, input: Tensor) -> Tensor:
        if self.inverse:
            return input * self.scale + self.mean
        limit = self.limit
        return ((input - self.mean) / self.scale).minimum(limit).maximum(-limit)

    def set_buffers(self, mean: np.ndarray, scale: np.ndarray) -> None:
        self.mean.numpy()[:], self.scale.numpy()[:] = mean, scale

    def follow_drift(self, mean: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, ...] | None:
        """Adopt `mean` and `scale` in the columns where they exceed the drift tolerances.

        Returns:
            `(new_scale / old_scale, (new_mean - old_mean) / new_scale)`, or None without drift.
        """
        old_mean, old_scale = self.mean.numpy().astype(float), self.scale.numpy().astype(float)
        has_drifted = np.maximum(scale / old_scale, old_scale / scale) > SCALE_TOLERANCE
        has_drifted |= np.abs(mean - old_mean) > MEAN_TOLERANCE * scale
        if not has_drifted.any():
            return None
        self.set_buffers(*np.where(has_drifted, (mean, scale), (old_mean, old_scale)))
        mean, scale = self.mean.numpy(), self.scale.numpy()  # rounded to the network's dtype
        return scale / old_scale, (mean - old_mean) / scale

    def standardize(self, array: np.ndarray) -> np.ndarray:
        """Return `(array - mean) / scale` as a C-contiguous array of the buffers' dtype."""
        mean = self.mean.numpy()
        centered = np.subtract(array, mean, order="C")
        centered /= self.scale.numpy()
        return centered.astype(mean.dtype, copy=False)

    def clip_outliers(self, z_scores: np.ndarray, targets: np.ndarray | None = None) -> np.ndarray:
        """Clip `z_scores` to `limit`, in place.

        First raise the limit of each column whose outliers explain part of the variance of the
        regression `targets`, as when a target is proportional to a heavy-tailed input.
        """
        limit = self.limit.numpy()
        is_outlier = np.abs(z_scores) > limit
        if not is_outlier.any():
            return z_scores
        if targets is not None:
            columns = np.flatnonzero(is_outlier.any(0))
            original = z_scores[:, columns].astype(float)
            clipped = original.clip(-limit[columns], limit[columns])
            gain = _compute_r2(original, targets) - _compute_r2(clipped, targets)
            is_informative = gain.max(1) > 0.02 + 10 / len(targets)  # chance gives about 1 / n
            limit[columns[is_informative]] = 4 * np.abs(original[:, is_informative]).max(0)
        return z_scores.clip(-limit, limit, out=z_scores)


def _compute_r2(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the squared correlation of each column of `x` with each column of `y`."""
    x, y = x - x.mean(0), y - y.mean(0)
    return np.square(x.T @ y) / (np.outer(np.square(x).sum(0), np.square(y).sum(0)) + 1e-300)
