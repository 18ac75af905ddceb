"""The memory that a thread's plans share: copies of inputs, and gradients."""

import math
import threading
from typing import Any

import numpy as np

from ...dtypes import dtype
from ...methods import LazyGradient
from .call_trie import SlotInfo, Snapshot


class GradientBuffer(LazyGradient):
    """Where programs write one gradient and read it. `.grad` copies it out on first access."""

    def __init__(self, shape: tuple[int, ...], dtype: dtype) -> None:
        super().__init__(np.zeros(shape, dtype.numpy))
        self.thread_id = threading.get_ident()  # only this thread's programs write to it
        self.get_owner: Any = type(None)  # a weak reference to the tensor that may refer to it

    def release(self) -> None:
        """Give the tensor that refers to this buffer its own copy, before it is overwritten."""
        owner = self.get_owner()
        if owner is not None and owner.raw_grad is self:
            owner.grad  # noqa: B018


def allocate_like(info: SlotInfo) -> tuple[np.ndarray, bytearray]:
    """An array in the layout of `info`, with any gaps between elements made minimal.

    The layout decides whether `contiguous` and `reshape` copy, and so what a later write changes.
    """
    shape, byte_count = tuple(info.shape), info.dtype.itemsize
    if info.strides is None:
        memory = bytearray(byte_count * math.prod(shape))
        return np.ndarray(shape, info.dtype.numpy, memory), memory
    strides, offset, adjacent_stride = [0] * len(shape), 0, byte_count
    for dim in sorted(range(len(shape)), key=lambda dim: abs(info.strides[dim])):  # type: ignore[index]
        if shape[dim] > 1 and (original := info.strides[dim]):
            stride = byte_count + info.dtype.itemsize * (abs(original) != adjacent_stride)
            strides[dim] = stride if original > 0 else -stride
            offset += stride * (shape[dim] - 1) * (original < 0)
            byte_count, adjacent_stride = stride * shape[dim], abs(original) * shape[dim]
    memory = bytearray(byte_count)
    return np.ndarray(shape, info.dtype.numpy, memory, offset, strides), memory


class BufferPool:
    """Paths that differ, as in a shorter last batch, share the buffers of their parameters."""

    def __init__(self) -> None:
        self.byte_count = 0
        self._snapshots: dict[Any, Snapshot] = {}
        self._gradients: dict[Any, GradientBuffer] = {}

    def get_snapshot(self, slot: int, info: SlotInfo) -> Snapshot:
        if (key := (slot, info.shape, info.dtype, info.strides)) not in self._snapshots:
            array, memory = allocate_like(info)
            self._snapshots[key] = Snapshot(array, memory)
            self.byte_count += len(memory)
        return self._snapshots[key]

    def get_gradient_buffer(self, slot: int, info: SlotInfo) -> GradientBuffer:
        if (key := (slot, info.shape, info.dtype)) not in self._gradients:
            self._gradients[key] = GradientBuffer(info.shape, info.dtype)
            self.byte_count += self._gradients[key].array.nbytes
        return self._gradients[key]
