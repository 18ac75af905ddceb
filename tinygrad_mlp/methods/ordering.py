"""Sorting and counting. A method whose result has a data-dependent shape cannot be compiled."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .. import dtypes, ops
from ..core import apply, wrap_array
from ..core.annotations import Tensor
from .arguments import Histogram, Median, Sort, Topk, accept_numpy_keywords
from .grad_mode import composite
from .indexing import gather_selection
from .views import normalize_dim

_MAX_FULL_SORT_SIZE = 4096  # for more elements, partitioning is faster than sorting


class OrderingMethods:
    @accept_numpy_keywords
    def argsort(
        self: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True
    ) -> Tensor:
        """The indices that sort this tensor along `dim`. The sort is always stable."""
        axis = normalize_dim(dim, self.ndim)
        if not self.ndim:
            return self.new_zeros((), dtype=dtypes.int64)
        return apply(ops.argsort, self, dim=axis, descending=bool(descending))

    @accept_numpy_keywords
    @composite
    def sort(self: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Sort:
        return Sort(gather_selection(self, self.argsort(dim, descending), dim))

    @accept_numpy_keywords
    @composite
    def topk(
        self: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Topk:
        """The `k` largest (or smallest) elements along `dim`. The result is always sorted.

        >>> import tinygrad_mlp as tg
        >>> tg.tensor([1, 5, 3]).topk(2)
        torch.return_types.topk(
        values=tensor([5, 3]),
        indices=tensor([1, 2]))
        """
        if not 0 <= k <= (size := self.size(dim) if self.ndim else 1):
            raise RuntimeError(f"topk: k is {k}, but dim {dim} has only {size} entries.")
        if (k == 1 and largest) or not self.ndim:
            indices = self.argmax(dim, keepdim=True)
        elif 0 < 4 * k < size and self.numel() > _MAX_FULL_SORT_SIZE:
            start = size - k if largest else 0
            candidates = _partition_indices(self, dim, start if largest else k).narrow(
                dim, start, k
            )
            values, _ = gather_selection(self.detach(), candidates, dim)
            indices, _ = gather_selection(candidates, values.argsort(dim, largest), dim)
        else:
            indices = self.argsort(dim, largest).narrow(dim, 0, k).clone()
        return Topk(gather_selection(self, indices, dim))

    @accept_numpy_keywords
    @composite
    def median(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        """The median, or the lower of two medians; with `dim`, `(values, indices)`."""
        if dim is None:
            median_value = self.detach().flatten().median(0).values
            if not self.requires_grad:
                return median_value
            return self.masked_fill(self > median_value, -np.inf).amax()  # ties share the gradient
        if not self.ndim:
            return Median(gather_selection(self, self.argsort(dim), dim, keepdim))
        rank, is_nan = (self.size(dim) - 1) // 2, self.isnan()
        order = (
            _partition_indices(self, dim, rank)
            if self.numel() > _MAX_FULL_SORT_SIZE
            else self.argsort(dim)
        )
        middle = order.narrow(dim, rank, 1) if keepdim else order.select(dim, rank)
        indices = is_nan.argmax(dim, keepdim).where(is_nan.any(dim, keepdim), middle)
        return Median(gather_selection(self, indices, dim, keepdim))

    @accept_numpy_keywords
    def unique(
        self: Tensor,
        sorted: bool = True,
        return_inverse: bool = False,
        return_counts: bool = False,
        dim: int | None = None,
    ) -> Any:
        """The sorted unique values, optionally with the inverse indices and the counts."""
        array = self.read_array("unique, whose result has no fixed shape")
        result: Any = np.unique(  # type: ignore[call-overload]
            array, False, return_inverse, return_counts, dim, equal_nan=False
        )
        return (
            tuple(map(_copy_to_tensor, result))
            if isinstance(result, tuple)
            else _copy_to_tensor(result)
        )

    def bincount(self: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
        """The count, or the sum of `weights`, of each integer, in at least `minlength` bins."""
        array = self.read_array("bincount, whose result has no fixed shape")
        if array.ndim != 1 or array.dtype.kind not in "iu" or array.min(initial=0) < 0:
            raise RuntimeError("bincount takes a 1-d tensor of integers that are not negative.")
        if weights is None or not array.size:
            return _copy_to_tensor(np.bincount(array, minlength=minlength))
        totals = _copy_to_tensor(np.bincount(array, weights.read_array("bincount"), minlength))
        return totals.float() if weights.dtype is dtypes.float32 else totals

    def histogram(
        self: Tensor,
        bins: int | Tensor = 100,
        *,
        range: Sequence[float] | None = None,
        weight: Tensor | None = None,
        density: bool = False,
    ) -> Histogram:
        """`(hist, bin_edges)`, where `bins` is a number of equal-width bins or their edges."""
        array = self.read_array("histogram")
        edges: Any = bins if isinstance(bins, int) else bins.read_array("histogram")
        weights = None if weight is None else weight.read_array("histogram")
        limits = None if range is None else (range[0], range[1])
        with np.errstate(all="ignore"):
            result = np.histogram(  # type: ignore[call-overload]
                array, edges, limits, density, weights
            )
        return Histogram([_copy_to_tensor(part).to(self.dtype) for part in result])

    def nonzero(self: Tensor, *, as_tuple: bool = False) -> Any:
        """The indices of nonzero elements: one row each, or with `as_tuple` a tensor per dim."""
        # NumPy searches a bool array faster than one of any other dtype.
        array = self.read_array("nonzero, whose result has no fixed shape") != 0
        if as_tuple:
            return tuple(map(_copy_to_tensor, np.nonzero(np.atleast_1d(array))))
        return _copy_to_tensor(np.argwhere(array))

    def argwhere(self: Tensor) -> Tensor:
        return self.nonzero()

    @accept_numpy_keywords
    def count_nonzero(self: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
        return (self != 0).sum(dim)


def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Literal["left", "right"] | None = None,
) -> Tensor:
    """The insertion index of each value of `input` in its row of `sorted_sequence`.

    The index precedes equal elements, or follows them if `right` is True.

    >>> import tinygrad_mlp as tg
    >>> searchsorted(tg.tensor([1, 3, 5]), tg.tensor([3, 6]))
    tensor([1, 3])
    """
    rows = sorted_sequence.read_array("searchsorted")
    values = (
        np.asarray(input) if isinstance(input, int | float) else input.read_array("searchsorted")
    )
    if isinstance(input, float) and rows.dtype.kind == "f":
        values = values.astype(rows.dtype)
    if not rows.ndim or (rows.ndim > 1 and rows.shape[:-1] != values.shape[:-1]):
        raise RuntimeError(
            f"searchsorted: the sorted rows have shape {rows.shape} and the values {values.shape}. "
            "sorted_sequence must be 1-d, or match input in every dim but the last."
        )
    indices = np.empty(values.shape, np.int32 if out_int32 else np.int64)
    for row_index in np.ndindex(rows.shape[:-1]):
        indices[row_index] = rows[row_index].searchsorted(
            values[row_index], side or ("right" if right else "left")
        )
    return wrap_array(indices)


def bucketize(input: Tensor | float, boundaries: Tensor, **options: Any) -> Tensor:
    """The bucket index of each value of `input`, for the sorted bucket edges `boundaries`."""
    return searchsorted(boundaries, input, **options)


def _partition_indices(tensor: Tensor, dim: int, rank: int) -> Tensor:
    return apply(ops.argpartition, tensor, dim=normalize_dim(dim, tensor.ndim), rank=rank)


def _copy_to_tensor(array: np.ndarray) -> Tensor:
    return wrap_array(np.array(array, dtypes.get_array_dtype(array).numpy, order="C"))
