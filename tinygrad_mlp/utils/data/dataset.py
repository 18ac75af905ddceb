"""Datasets."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...autograd import Tensor
from ...random import Generator
from ...sampling import randperm


class Dataset[Example]:
    """An indexable collection of examples. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> Example:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def __add__(self, other: Dataset) -> ConcatDataset:
        return ConcatDataset([self, other])


class IterableDataset[Example](Dataset[Example]):
    """A stream of examples. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[Example]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class TensorDataset(Dataset):
    """Example `i` is the tuple of row `i` of each of `tensors`."""

    def __init__(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"TensorDataset takes tensors, not a {type(tensor).__name__}. Use tensor()."
                )
        if len(set(lengths := [len(tensor) for tensor in tensors])) > 1:
            raise ValueError(
                f"Size mismatch between tensors: they have {lengths} rows, and each needs one "
                "row for every example."
            )
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset):
    """The examples of `dataset` at `indices`."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list):
            return self.dataset[[self.indices[position] for position in index]]
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset):
    """The concatenation of `datasets`."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        dataset_index = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[dataset_index][
            index - (self.cumulative_sizes[dataset_index - 1] if dataset_index else 0)
        ]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset]:
    """Split `dataset` into disjoint random subsets, using `generator`.

    `lengths` holds their sizes, or fractions that sum to 1.

    >>> [len(part) for part in random_split(range(10), [0.75, 0.25])]
    [8, 2]
    """
    example_count, counts = len(dataset), list(lengths)
    if math.isclose(sum(lengths), 1) and sum(lengths) <= 1:
        counts = [math.floor(example_count * fraction) for fraction in lengths]
        for remainder_index in range(example_count - int(sum(counts))):
            counts[remainder_index % len(counts)] += 1
    if sum(counts) != example_count or any(count < 0 or count % 1 for count in counts):
        raise ValueError(
            f"random_split: the lengths {list(lengths)} must be counts that add up to the "
            f"dataset's {example_count}, or fractions that add up to 1."
        )
    order = randperm(example_count, generator=generator).tolist()
    offsets = itertools.accumulate(map(int, counts), initial=0)
    return [Subset(dataset, order[start:end]) for start, end in itertools.pairwise(offsets)]
