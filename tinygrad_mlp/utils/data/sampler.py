"""Samplers of dataset indices. They consume random numbers exactly as PyTorch's do."""

import itertools
from collections.abc import Iterator, Sequence, Sized
from typing import Any

from ... import dtypes
from ...creation import as_tensor, empty
from ...random import Generator
from ...sampling import randint, randperm


class Sampler[Index]:
    """An iterable of dataset indices. A subclass defines `__iter__` and optionally `__len__`."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class SequentialSampler(Sampler[int]):
    """The indices of `data_source`, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """`num_samples` random indices of `data_source`, by default one permutation per epoch.

    With `replacement`, the indices are drawn independently.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement = data_source, replacement
        self._num_samples, self.generator = num_samples, generator
        if not len(data_source):
            raise ValueError("The dataset is empty, so there is nothing to shuffle.")
        _check_positive_integer("num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        example_count = len(self.data_source)
        generator = self.generator or Generator().manual_seed(draw_seed())
        chunk_size = 32 if self.replacement else example_count
        chunk_count, remainder = divmod(self.num_samples, chunk_size)
        for size in itertools.chain(itertools.repeat(chunk_size, chunk_count), [remainder]):
            if self.replacement:
                yield from randint(example_count, (size,), generator=generator).tolist()
            elif (
                size or self.generator
            ):  # an unused permutation still advances the caller's generator
                yield from randperm(example_count, generator=generator)[:size].tolist()

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """A new permutation of `indices` in each epoch."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        for position in randperm(len(self), generator=self.generator).tolist():
            yield self.indices[position]

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, drawn with probabilities proportional to `weights`."""

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        _check_positive_integer("num_samples", num_samples)
        self.weights, self.num_samples = as_tensor(weights, dtype=dtypes.float64), num_samples
        self.replacement, self.generator = replacement, generator
        if self.weights.ndim != 1:
            raise ValueError(
                f"weights must have one element per example, but has shape "
                f"{tuple(self.weights.shape)}."
            )

    def __iter__(self) -> Iterator[int]:
        yield from self.weights.multinomial(
            self.num_samples, self.replacement, generator=self.generator
        ).tolist()

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list]):
    """Lists of `batch_size` indices from `sampler`. `drop_last` skips an incomplete last one."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        _check_positive_integer("batch_size", batch_size)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list]:
        for batch in itertools.batched(self.sampler, self.batch_size, strict=False):
            if len(batch) == self.batch_size or not self.drop_last:
                yield list(batch)

    def __len__(self) -> int:
        full_batch_count, remainder = divmod(len(self.sampler), self.batch_size)
        return full_batch_count + (remainder > 0 and not self.drop_last)


def draw_seed(generator: Generator | None = None) -> int:
    return int(empty((), dtype=dtypes.int64).random_(generator=generator))


def _check_positive_integer(name: str, value: Any) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
