"""A DataLoader as the data of `fit`: read in place if possible, and otherwise iterated."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..random import get_current_generator
from ..utils import data
from .data import ArrayData, Batch, DataArray

# Nothing that a step does can change the indices that these yield in the rest of the epoch.
_INDEPENDENT_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_EMPTY_LOADER_MESSAGE = (
    "The DataLoader yields no rows. Check that its dataset is not empty or exhausted, and that "
    "drop_last=True does not drop its only batch."
)


class LoaderData:
    """Describes the batches of `loader`.

    Attributes:
        streaming_reason: why `loader` must be iterated in Python, or None.
        arrays: the dataset's tensors, in their own dtypes. None if `loader` is streamed.
        row_count, batch_size: the rows in an epoch and in a full batch. 0 if `loader` is streamed.
    """

    def __init__(self, loader: data.DataLoader) -> None:
        self.loader, self.row_count, self.batch_size = loader, 0, 0
        self.arrays: ArrayData | None = None
        dataset, self._subsets = loader.dataset, []
        while type(dataset) is data.Subset:
            self._subsets.append(np.asarray(dataset.indices))
            dataset = dataset.dataset
        self.streaming_reason = _find_streaming_reason(loader, dataset)
        if self.streaming_reason:
            return
        batches = loader.batch_sampler
        self._sample_count = count = len(batches.sampler)
        self.row_count = count - count % batches.batch_size if batches.drop_last else count
        self.batch_size = min(batches.batch_size, self.row_count)
        if not self.row_count:
            raise ValueError(_EMPTY_LOADER_MESSAGE)
        arrays = [DataArray(tensor.array, tensor.dtype) for tensor in dataset.tensors]
        self.arrays = ArrayData(arrays[:1], arrays[1:], self.row_count)

    @property
    def batch_count(self) -> int:
        """The number of batches in an epoch, or 0 if only iteration can tell."""
        try:
            return 0 if isinstance(self.loader.dataset, data.IterableDataset) else len(self.loader)
        except TypeError:  # a sampler need not have a length
            return 0

    def draw_row_order(self, row_order: np.ndarray) -> None:
        """Write an epoch's row indices to `row_order`, with the random draws of an iteration."""
        iter(self.loader)  # draws the base seed
        indices = np.fromiter(self.loader.batch_sampler.sampler, np.int64)
        if len(indices) != self._sample_count:
            raise RuntimeError(
                f"The DataLoader's sampler changed from {self._sample_count} to {len(indices)} "
                "indices during fit. Call fit once for each size."
            )
        for subset_indices in self._subsets:
            indices = subset_indices[indices]
        row_order[:] = indices[: self.row_count]


def _find_streaming_reason(loader: Any, dataset: Any) -> str | None:
    if type(loader) is not data.DataLoader:
        return "it is a subclass of DataLoader"
    if type(dataset) is not data.TensorDataset:
        return "its dataset is not a TensorDataset or a Subset of one"
    if any(tensor.requires_grad for tensor in dataset.tensors):
        return "a tensor of its dataset requires gradients"
    batches = loader.batch_sampler
    if type(batches) is not data.BatchSampler or type(batches.sampler) not in _INDEPENDENT_SAMPLERS:
        return "it has a custom sampler, or batch_size=None"
    if loader.collate_fn is not data.default_collate:
        return "it has a collate_fn"
    if getattr(batches.sampler, "generator", None) is get_current_generator():
        return "its sampler draws from the default generator between steps"
    return None


def iterate_batches(loader: data.DataLoader) -> Iterator[tuple[Batch, int]]:
    """Yield each batch of an epoch, and its row count: that of its first target or input."""
    row_count = 0
    for items in loader:
        x, *targets = items if isinstance(items, list | tuple) else [items]
        lengths = (len(item) for item in (*targets, x) if isinstance(item, Tensor) and item.ndim)
        if not (row_count := next(lengths, 0)):
            raise TypeError(
                "Each batch of the DataLoader must be (x, *y), with at least one tensor that has a "
                f"row for each example, but one is a {type(items).__name__} with no such tensor. "
                "Return a tuple from the dataset or from collate_fn."
            )
        yield ([x], targets), row_count
    if not row_count:
        raise ValueError(_EMPTY_LOADER_MESSAGE)
