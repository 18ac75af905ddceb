"""Raw memory behind NumPy arrays: addresses, aligned allocation and views of an address."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

CACHE_LINE = 64  # in bytes
_view_first_byte = ctypes.c_char.from_buffer


def get_address(array: np.ndarray) -> int:
    """Return the address of the first element of `array`."""
    flags = array.flags
    if flags.c_contiguous and flags.writeable and array.size:  # the buffer protocol is faster
        return ctypes.addressof(_view_first_byte(array))
    return array.ctypes.data


def allocate_aligned(count: int, dtype: np.dtype) -> np.ndarray:
    """Return `count` zeros of `dtype`, aligned to a cache line.

    One cache line of padding follows them, so a vector access may extend past the last element.
    """
    memory = np.zeros(count * dtype.itemsize + 2 * CACHE_LINE, np.uint8)
    start = -get_address(memory) % CACHE_LINE
    return memory[start : start + count * dtype.itemsize].view(dtype)


def view_at(address: int, size: int, dtype: np.dtype, owners: list[Any]) -> np.ndarray:
    """Return a 1-D view of the `size` bytes at `address`, which keeps their `owners` alive."""
    interface = {"data": (address, False), "shape": (size // dtype.itemsize,), "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owners=owners))
