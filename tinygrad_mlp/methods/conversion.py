"""Changing a tensor's dtype, and converting its values to Python and NumPy."""

import builtins
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import dtypes, ops
from ..core import TensorBase, apply, thread_state, wrap_array
from ..core.annotations import Tensor
from ..devices import CPU, Device, check_device, device
from ..size import Size
from . import printing
from .promotion import from_array, make_initial_array


class ConversionMethods:
    def is_floating_point(self: Tensor) -> builtins.bool:
        return self.dtype.is_floating_point

    @property
    def device(self: Tensor) -> device:
        return CPU

    is_cuda = is_sparse = False
    is_cpu = True
    layout = "torch.strided"

    def is_complex(self: Tensor) -> builtins.bool:
        return False

    @property
    def nbytes(self: Tensor) -> builtins.int:
        return self.numel() * self.dtype.itemsize

    def element_size(self: Tensor) -> builtins.int:
        return self.dtype.itemsize

    itemsize = property(element_size)

    def to(
        self: Tensor,
        *targets: Any,
        dtype: dtypes.dtype | None = None,
        device: Device = None,
        non_blocking: builtins.bool = False,
        copy: builtins.bool = False,
        memory_format: Any = None,
    ) -> Tensor:
        """Convert to `dtype`, or to the dtype of a tensor. It copies only if needed or if `copy`.

        `device` must be the CPU.
        """
        if len(targets) == 1 and type(new := targets[0]) is dtypes.dtype and not (device or copy):
            return self if new is self.dtype else apply(ops.copy, self, dtype=new.numpy)
        flags = []  # non_blocking and copy, when they are given by position
        for target in targets:
            if isinstance(target, (dtypes.dtype, type)):
                dtype = target  # type: ignore[assignment]
            elif isinstance(target, TensorBase):
                dtype = target.dtype
            elif isinstance(target, builtins.bool):
                flags.append(target)
            else:
                check_device(target)
        if device is not None:
            check_device(device)
        numpy_dtype = self.dtype.numpy if dtype is None else dtypes.resolve_dtype(dtype).numpy
        if numpy_dtype is self.dtype.numpy and not (copy or True in flags[1:]):
            return self
        return apply(ops.copy, self, dtype=numpy_dtype)

    def cpu(self: Tensor) -> Tensor:
        return self

    pin_memory = cpu

    def cuda(self: Tensor, device: Device = None, non_blocking: builtins.bool = False) -> Tensor:
        return self.to("cuda")

    def type(self: Tensor, dtype: Any = None, non_blocking: builtins.bool = False) -> Any:
        """The type name, such as "torch.FloatTensor". With `dtype`, convert to that type."""
        if dtype is None:
            return dtypes.TYPE_NAMES[self.dtype]
        dtype_by_name = {name: member for member, name in dtypes.TYPE_NAMES.items()}
        if dtype is TensorBase.tensor_type:
            dtype = dtypes.get_default_dtype()
        return self.to(dtype=dtype_by_name.get(dtype) or getattr(dtype, "dtype", dtype))

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        return self.to(other.dtype)

    def byte(self: Tensor) -> Tensor:
        return self.to(dtypes.uint8)

    def float(self: Tensor) -> Tensor:
        return self.to(dtypes.float32)

    def double(self: Tensor) -> Tensor:
        return self.to(dtypes.float64)

    def long(self: Tensor) -> Tensor:
        return self.to(dtypes.int64)

    def int(self: Tensor) -> Tensor:
        return self.to(dtypes.int32)

    def bool(self: Tensor) -> Tensor:
        return self.to(dtypes.bool)

    def new_full(
        self: Tensor,
        size: Sequence[builtins.int],
        fill_value: builtins.float,
        dtype: dtypes.dtype | None = None,
        *,
        device: Device = None,
        requires_grad: builtins.bool = False,
    ) -> Tensor:
        """A new tensor of shape `size` and this dtype, filled with `fill_value`."""
        if device is not None:
            check_device(device)
        numpy_dtype = dtypes.resolve_dtype(dtype).numpy if dtype else self.dtype.numpy
        filled = apply(ops.full, shape=tuple(size), value=fill_value, dtype=numpy_dtype)
        if self.pending is None and type(array := self.array) is not np.ndarray:  # under vmap
            filled = wrap_array(array.repeat_for_batch(filled.array))  # type: ignore[attr-defined]
        return filled.requires_grad_() if requires_grad else filled

    def new_zeros(self: Tensor, *sizes: Any, size: Any = None, **options: Any) -> Tensor:
        return self.new_full(Size.of(sizes, size), 0, **options)

    def new_ones(self: Tensor, *sizes: Any, size: Any = None, **options: Any) -> Tensor:
        return self.new_full(Size.of(sizes, size), 1, **options)

    new_empty = new_zeros

    def new_tensor(
        self: Tensor,
        data: Any,
        dtype: dtypes.dtype | None = None,
        *,
        device: Device = None,
        requires_grad: builtins.bool = False,
    ) -> Tensor:
        """A copy of `data`, in this tensor's dtype."""
        values = (
            data.detach()
            if isinstance(data, TensorBase.tensor_type)
            else self.convert_operand(data)
        )
        return values.to(device, dtype or self.dtype, copy=True).requires_grad_(requires_grad)

    def new(self: Tensor, *data: Any) -> Tensor:
        """As `Tensor(*data)`, in this tensor's dtype."""
        return wrap_array(make_initial_array(data, self.dtype))

    def item(self: Tensor) -> Any:
        """The only element, as a Python number."""
        return _read_single_value(self, ".item()")

    def tolist(self: Tensor) -> Any:
        return self.read_array(".tolist()").tolist()

    def numpy(self: Tensor, *, force: builtins.bool = False) -> np.ndarray:
        """The same memory, as a NumPy array. With `requires_grad`, it needs `force`."""
        if self.requires_grad and thread_state.grad_enabled and not force:
            raise RuntimeError(
                "Can't call numpy() on a Tensor that requires grad, because NumPy would lose the "
                "graph. Use tensor.detach().numpy()."
            )
        thread_state.interpreter.on_host_read(".numpy()")
        return self.array.view()

    def __array__(self: Tensor, dtype: Any = None, copy: builtins.bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_wrap__(self: Tensor, array: np.ndarray, *context: Any) -> Tensor:
        return from_array(np.asarray(array))

    def __bool__(self: Tensor) -> builtins.bool:
        return builtins.bool(_read_single_value(self, "an `if` or another truth test"))

    def __float__(self: Tensor) -> builtins.float:
        return builtins.float(_read_single_value(self, "float()", ValueError))

    def __int__(self: Tensor) -> builtins.int:
        return builtins.int(_read_single_value(self, "int()", ValueError))

    def __index__(self: Tensor) -> builtins.int:
        if self.is_floating_point() or self.numel() != 1:
            raise TypeError("Only an integer tensor of one element can be used as an index.")
        return operator.index(_read_single_value(self, "its use as a Python integer"))

    def __format__(self: Tensor, spec: str) -> str:
        if self.ndim and spec:
            raise TypeError(
                f"The format {spec!r} needs a 0-d tensor, and this one has shape "
                f"{tuple(self.shape)}. Format tensor.item(), or reduce it first."
            )
        is_number = not self.ndim and (spec or type(self) is TensorBase.tensor_type)
        return format(self.item(), spec) if is_number else repr(self)

    def __repr__(self: Tensor) -> str:
        return printing.format_tensor(self)


def _read_single_value(tensor: Tensor, reason: str, error: type[Exception] = RuntimeError) -> Any:
    if tensor.numel() != 1:
        raise error(
            f"A tensor with {tensor.numel()} elements has no single value for {reason}. "
            "Reduce it first, with .mean(), .any() or .all(), or use .tolist()."
        )
    return tensor.read_array(reason).item()
