"""Access to a tensor's memory: its address, its storage, and the DLPack protocol."""

from typing import Any

import numpy as np

from ..buffers import get_address
from ..core.annotations import Tensor
from .promotion import from_array


class Storage:
    """The elements in the memory of `array` and all its views, as a flat mutable sequence."""

    def __init__(self, array: np.ndarray) -> None:
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        self._elements = root.ravel("K").view(array.dtype)

    def __len__(self) -> int:
        return len(self._elements)

    def __getitem__(self, index: int | slice) -> Any:
        return self._elements[index].tolist()

    def __setitem__(self, index: int | slice, value: float) -> None:
        self._elements[index] = value

    def tolist(self) -> list[float]:
        return self[:]

    def data_ptr(self) -> int:
        return get_address(self._elements)

    size = __len__


class MemoryMethods:
    def storage(self: Tensor) -> Storage:
        return Storage(self.numpy(force=True))

    def storage_offset(self: Tensor) -> int:
        """The index of the first element in `storage()`."""
        return (self.data_ptr() - self.storage().data_ptr()) // self.dtype.itemsize

    def data_ptr(self: Tensor) -> int:
        """The address of the first element."""
        return get_address(self.numpy(force=True))

    def __dlpack__(self: Tensor, **options: Any) -> Any:
        if self.requires_grad:
            raise BufferError("A tensor that requires grad cannot be exported. Use .detach().")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self: Tensor) -> tuple[int, int]:
        return 1, 0  # the CPU


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares the memory of `ext_tensor`, a CPU array of any library."""
    return from_array(np.from_dlpack(ext_tensor))
