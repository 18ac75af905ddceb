"""The data loader, and collation of examples into batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ... import dtypes
from ...autograd import Tensor
from ...core import wrap_array
from ...creation import as_tensor, tensor
from ...methods import stack
from ...random import Generator
from .dataset import IterableDataset, Subset, TensorDataset
from .sampler import BatchSampler, RandomSampler, SequentialSampler, draw_seed


class DataLoader[Example]:
    """Iterates over `dataset` in batches of `batch_size`, in PyTorch's order for the same seed.

    One of `shuffle`, `sampler` and `batch_sampler` sets the order, and `generator` is the source of
    randomness. `collate_fn` merges a list of examples into a batch. `drop_last` skips an incomplete
    last batch. Loading runs in the calling process, so the options for workers and pinned memory
    have no effect.

    >>> import tinygrad_mlp as tg
    >>> list(DataLoader(TensorDataset(tg.arange(3)), batch_size=2))
    [[tensor([0, 1])], [tensor([2])]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        is_iterable = isinstance(dataset, IterableDataset)
        order_options = {
            "an IterableDataset": is_iterable,
            "shuffle": shuffle,
            "sampler": sampler is not None,
            "batch_sampler": batch_sampler is not None,
        }
        if len(conflicting := [name for name, is_set in order_options.items() if is_set]) > 1:
            raise ValueError(
                f"{' and '.join(conflicting)} each set the order of examples. Pass only one."
            )
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ValueError("batch_sampler defines the batches. Omit batch_size and drop_last.")
        if sampler is None:
            sampler = (
                RandomSampler(dataset, generator=generator)
                if shuffle
                else SequentialSampler(dataset)
            )
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(dataset if is_iterable else sampler, batch_size, drop_last)
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.generator = batch_size, drop_last, generator
        self.collate_fn = collate_fn or (
            _convert_example if batch_sampler is None else default_collate
        )
        self.num_workers, self.pin_memory = num_workers, pin_memory
        self.persistent_workers, self._has_started = persistent_workers, False

    def __len__(self) -> int:
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        dataset, collate, batches = self.dataset, self.collate_fn, self.batch_sampler
        if isinstance(dataset, IterableDataset):
            epoch: Iterator[Any] = map(collate, dataset if batches is None else batches)
        elif batches is None:
            epoch = (collate(dataset[index]) for index in self.sampler)
        elif collate is default_collate and (get_batch := _make_batch_getter(dataset)):
            epoch = map(get_batch, _iterate_index_arrays(batches))
        else:
            epoch = (collate([dataset[index] for index in batch]) for batch in batches)
        if not (self.persistent_workers and self._has_started):
            draw_seed(self.generator)  # PyTorch draws a base seed even with no workers
        self._has_started = True
        return _EpochIterator(epoch, self)


class _EpochIterator:
    """An iterator with a length, for progress bars."""

    def __init__(self, batches: Iterator[Any], loader: DataLoader) -> None:
        self._batches, self._loader = batches, loader

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def _iterate_index_arrays(batches: Any) -> Iterator[np.ndarray]:
    """Yield the indices of each batch of the batch sampler `batches` as an array."""
    sampler = batches.sampler if type(batches) is BatchSampler else None
    if type(sampler) is SequentialSampler:
        order = np.arange(len(sampler))
    elif (
        type(sampler) is RandomSampler
        and sampler.generator is None  # its generator is private, so drawing early is not visible
        and len(sampler) <= len(sampler.data_source)
    ):
        order = np.fromiter(sampler, np.int64)
    else:
        yield from map(np.array, batches)
        return
    batch_size = batches.batch_size
    for start in range(0, len(batches) * batch_size, batch_size):
        yield order[start : start + batch_size]


def _gather_rows(source: Tensor, rows: np.ndarray) -> Tensor:
    if source.requires_grad:
        return source[rows]
    array = source.array  # `take` is faster, but would first copy all of a non-contiguous array
    return wrap_array(array.take(rows, 0) if array.flags.c_contiguous else array[rows])


def _make_batch_getter(dataset: Any) -> Callable[[np.ndarray], list[Tensor]] | None:
    """Return a function that fetches a batch with one gather per tensor, if `dataset` allows."""
    if hasattr(dataset, "make_batch_getter"):  # it returns None if it must be read by example
        return dataset.make_batch_getter()
    get_item = type(dataset).__getitem__
    if get_item is Subset.__getitem__ and (get_parent_batch := _make_batch_getter(dataset.dataset)):
        indices = np.asarray(dataset.indices)
        return lambda rows: get_parent_batch(indices[rows])
    if get_item is not TensorDataset.__getitem__:
        return None
    return lambda rows: [_gather_rows(source, rows) for source in dataset.tensors]


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack the numbers, arrays and tensors in `batch`, keeping the examples' nested structure.

    >>> default_collate([(1, "a"), (2, "b")])
    [tensor([1, 2]), ('a', 'b')]
    """
    first = batch[0]
    if isinstance(first, Tensor):
        for example in batch:
            if example.requires_grad or example.dtype is not first.dtype:
                return stack(list(batch))
        return wrap_array(_stack_arrays([example.array for example in batch]))
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.ndarray | np.generic):
        array = _stack_arrays(batch)
        return wrap_array(array) if array.dtype in dtypes.DTYPE_BY_NUMPY else as_tensor(array)
    if type(first) in (int, float) and len(set(map(type, batch))) == 1:
        return wrap_array(np.array(batch, type(first)))  # int64 or float64
    if isinstance(first, int | float):
        return tensor(batch, dtype=dtypes.float64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return _rebuild_mapping(
            first, {key: default_collate([example[key] for example in batch]) for key in first}
        )
    if isinstance(first, Sequence):
        if len(set(map(len, batch))) > 1:
            raise RuntimeError("The examples of a batch differ in length. Pass a collate_fn.")
        return _rebuild_sequence(first, map(default_collate, zip(*batch)))
    raise TypeError(
        f"A batch cannot be made of {type(first).__name__}. Have the dataset return tensors, "
        "arrays or numbers, or pass a collate_fn."
    )


def _stack_arrays(arrays: Sequence[Any]) -> np.ndarray:
    try:
        return np.array(arrays)
    except ValueError:
        raise RuntimeError(
            f"The examples of a batch must have one shape, not {set(map(np.shape, arrays))}. "
            "Pad them, or pass a collate_fn."
        ) from None


def _convert_example(example: Any) -> Any:
    """Return `example` with its NumPy arrays converted to tensors."""
    if isinstance(example, np.ndarray | np.generic) and example.dtype.kind in "biuf":
        return as_tensor(example)
    if isinstance(example, Mapping):
        return _rebuild_mapping(
            example, {key: _convert_example(value) for key, value in example.items()}
        )
    return (
        _rebuild_sequence(example, map(_convert_example, example))
        if isinstance(example, list | tuple)
        else example
    )


def _rebuild_mapping(example: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Return `items` as a frozendict if `example` is one, and otherwise as a dict."""
    return frozendict(items) if isinstance(example, frozendict) else items


def _rebuild_sequence(example: Any, items: Iterable[Any]) -> Any:
    """Return `items` as a named tuple if `example` is one, and otherwise as a list."""
    return type(example)(*items) if hasattr(example, "_fields") else list(items)
