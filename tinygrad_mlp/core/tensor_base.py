"""The fields of a tensor: an array, and its position in the graph."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ..dtypes import DTYPE_BY_NUMPY, get_array_dtype
from ..size import Size
from .annotations import Tensor
from .mutation_counter import increment_version
from .storage import Storage


class FlushOnAccess:
    """A field that a pending tensor lacks. Reading it runs the deferred work, which sets it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is None or tensor.pending is None:
            raise AttributeError(self._name)
        tensor.pending.flush()
        return getattr(tensor, self._name)


class TensorBase:
    """`methods.Tensor` derives from this class, and adds PyTorch's methods."""

    tensor_type: ClassVar[Any]  # that subclass: the type of every op's result
    array: np.ndarray = FlushOnAccess()  # type: ignore[assignment]
    array_storage: Storage = FlushOnAccess()  # type: ignore[assignment]
    _grad_fn: Any = FlushOnAccess()  # the Node that computed it, or None for a leaf
    pending: Any = None  # the deferred work that will compute it, if any
    raw_grad: Any = None  # the field behind `.grad`
    grad_hooks: dict[int, Callable[[Tensor], Tensor | None]] | None = None

    def __init_subclass__(cls, is_tensor_type: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        if is_tensor_type:
            TensorBase.tensor_type = cls

    def set_array(self, array: np.ndarray, storage: Storage | None = None) -> None:
        """Initialize this tensor as a leaf that holds `array`."""
        self.array, self.array_storage = array, storage or Storage()
        self.shape = Size(array.shape)
        self.dtype = DTYPE_BY_NUMPY.get(array.dtype) or get_array_dtype(array)
        self._requires_grad, self._grad_fn = False, None
        self.view_info: Any = None  # a ViewInfo, if it shares the memory of another tensor

    def resolve_pending(
        self, array: np.ndarray, storage: Any, grad_fn: Any, view_info: Any
    ) -> None:
        self.array, self.array_storage, self._grad_fn = array, storage or Storage(), grad_fn
        self.view_info, self.pending = view_info, None

    def set_history(self, grad_fn: Any, requires_grad: bool) -> None:
        """Move an existing tensor to another position in the graph."""
        self._grad_fn, self._requires_grad = grad_fn, requires_grad
        increment_version()


def wrap_array(array: np.ndarray, storage: Storage | None = None) -> Tensor:
    """A tensor that holds `array`, without a copy."""
    tensor = object.__new__(TensorBase.tensor_type)
    tensor.set_array(array, storage)
    return tensor


def make_pending_tensor(pending: Any, shape: Size, dtype: Any, requires_grad: bool) -> Tensor:
    tensor = object.__new__(TensorBase.tensor_type)
    tensor.shape, tensor.dtype, tensor._requires_grad = shape, dtype, requires_grad
    tensor.view_info, tensor.pending = None, pending
    return tensor
