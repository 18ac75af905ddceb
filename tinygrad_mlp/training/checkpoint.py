"""In-memory copies of the weights and the optimizer's state, for early stopping and rollback."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..buffers import get_address
from ..core import next_sequence_number
from ..kernels.calling_convention import view_memory
from ..nn import Module
from ..optim import Optimizer

# A weight counts as diverged once its square overflows.
MAX_FLOAT32_WEIGHT, MAX_FLOAT64_WEIGHT = 2.0**64, 2.0**512

# The columns of a copy table, which has one row for each contiguous block of memory.
# WEIGHT_ITEM_SIZE is 0 unless the block belongs to a trainable parameter.
SOURCE_ADDRESS, BYTE_COUNT, WEIGHT_ITEM_SIZE, TARGET_ADDRESS = range(4)
COLUMN_COUNT = TARGET_ADDRESS + 2  # one target address for each slot


class Checkpoint:
    """Copies of every tensor that training changes, in one or two slots.

    Each slot starts with the values that a tensor had when `track_tensors` first found it.

    Args:
        optimizer: supplies the parameters and their state.
        modules: supply further parameters and the buffers. The caller may change this list.
        slot_count: 1, or 2 to save a candidate without overwriting the current checkpoint.
    """

    def __init__(self, optimizer: Optimizer, modules: list[Module], slot_count: int) -> None:
        self._optimizer, self.modules = optimizer, modules
        self.weights: dict[Tensor, None] = {}  # the parameters and buffers, as an ordered set
        self._trainable: set[Tensor] = set()
        self._copies: dict[Tensor, list[np.ndarray]] = {}
        self._state_entries = [self._copy_state_entries()] * slot_count

    @property
    def tensors(self) -> Iterable[Tensor]:
        """The tracked tensors: the weights and the optimizer's state."""
        return self._copies.keys()

    def _copy_state_entries(self) -> dict[Tensor, dict[str, Any]]:
        return {param: dict(state) for param, state in self._optimizer.state.items()}

    def track_tensors(self) -> None:
        """Find the tensors that training changes, and copy those that are new or were resized."""
        params = [param for group in self._optimizer.param_groups for param in group["params"]]
        self._trainable = {param for param in params if param.requires_grad}
        self.weights = dict.fromkeys(params)
        for module in self.modules:
            self.weights |= dict.fromkeys((*module.parameters(), *module.buffers()))
        tensors = self.weights | {
            value: None
            for entries in (self._optimizer.state, *self._state_entries)
            for state in entries.values()
            for value in state.values()
            if isinstance(value, Tensor)
        }
        previous_copies, self._copies = self._copies, {}
        for tensor in tensors:
            array, copies = tensor.array, previous_copies.get(tensor)
            if copies is None or (copies[0].shape, copies[0].dtype) != (array.shape, array.dtype):
                copies = [array.copy("K") for _ in self._state_entries]
            self._copies[tensor] = copies

    def has_diverged(self) -> bool:
        """Return whether a trainable parameter holds NaN or a value whose square overflows."""
        return not all(
            np.abs(param.array).max(initial=0)
            < (MAX_FLOAT32_WEIGHT if param.array.itemsize == 4 else MAX_FLOAT64_WEIGHT)
            for param in self._trainable
        )

    def save(self, slot: int) -> bool:
        """Copy every tensor to `slot`. If the weights have diverged, return False instead."""
        try:
            self.track_tensors()
            if self.has_diverged():
                return False
            self.save_state_entries(slot)
            for tensor, copies in self._copies.items():
                np.copyto(copies[slot], tensor.array)
        except KeyboardInterrupt:  # finish first, or the slot would mix two epochs
            self.save(slot)
            raise
        return True

    def save_state_entries(self, slot: int) -> None:
        """Record in `slot` which objects the optimizer's state holds, as a step may rebind them."""
        self._state_entries[slot] = self._copy_state_entries()

    def restore(self, slot: int, *, include_optimizer: bool) -> None:
        """Copy `slot` back to the weights and, with `include_optimizer`, the optimizer's state."""
        if include_optimizer:
            for param, state in self._optimizer.state.items():
                state.clear()
                state.update(self._state_entries[slot].get(param, {}))
        for tensor, copies in self._copies.items():
            is_included = include_optimizer or tensor in self.weights
            if is_included and tensor.array.flags.writeable and tensor.shape == copies[slot].shape:
                tensor.array_storage.last_write = next_sequence_number()
                np.copyto(tensor.array, copies[slot])

    def build_copy_table(self, get_live_array: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Describe `save` as block copies for native code, valid until `track_tensors` is called.

        `get_live_array` returns the array that holds an array's values while the programs run.
        """
        rows = []
        for tensor, copies in self._copies.items():
            item_size = tensor.array.itemsize if tensor in self._trainable else 0
            live_array = get_live_array(tensor.array)
            for source, *targets in _split_into_blocks(live_array, *copies):
                addresses = [*map(get_address, targets)]
                rows.append(
                    (get_address(source), source.nbytes, item_size, addresses[0], addresses[-1])
                )
        return np.array(rows, np.int64).reshape(-1, COLUMN_COUNT)


def save_blocks(copy_table: Any, slot: int) -> bool:
    """The native form of `Checkpoint.save`, which numba compiles with the epoch loop."""
    for block in copy_table:
        address, item_size = block[SOURCE_ADDRESS], block[WEIGHT_ITEM_SIZE]
        if item_size == 4:
            singles = view_memory(address, block[BYTE_COUNT] // 4, np.float32)
            if not _is_bounded(singles, np.float32(MAX_FLOAT32_WEIGHT)):
                return False
        elif item_size == 8:
            doubles = view_memory(address, block[BYTE_COUNT] // 8, np.float64)
            if not _is_bounded(doubles, MAX_FLOAT64_WEIGHT):
                return False
    for block in copy_table:
        source = view_memory(block[SOURCE_ADDRESS], block[BYTE_COUNT], np.uint8)
        target = view_memory(block[TARGET_ADDRESS + slot], block[BYTE_COUNT], np.uint8)
        for index in range(len(source)):  # a slice assignment would allocate in numba
            target[index] = source[index]
    return True


def _is_bounded(values: Any, limit: Any) -> bool:
    is_bounded = True
    for index in range(len(values)):  # no early exit, so that the loop is vectorized
        is_bounded &= abs(values[index]) < limit
    return is_bounded


def _split_into_blocks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Split a source array and its copies into parts that are contiguous in the same order."""
    source, target = arrays[0].flags, arrays[1].flags
    if (source.c_contiguous and target.c_contiguous) or (
        source.f_contiguous and target.f_contiguous
    ):
        yield arrays
    else:
        for index in range(len(arrays[0])):
            yield from _split_into_blocks(*(array[index, ...] for array in arrays))
