"""In-place methods, and how writes are recorded in the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import dtypes, ops
from ..core import (
    TensorBase,
    apply,
    next_sequence_number,
    rebase_view,
    refresh_view,
    thread_state,
    wrap_array,
)
from ..core.annotations import Tensor
from ..ops import Op
from ..random import Generator, draws, get_current_generator
from . import promotion
from .arithmetic import Operand
from .grad_mode import deferrable


class InPlaceMethods:
    def _is_write_recorded(self: Tensor, other: Any) -> bool:
        """Whether writing `other` into this tensor would be part of the graph."""
        refresh_view(self)
        return thread_state.grad_enabled and (
            self.requires_grad or getattr(other, "requires_grad", False)
        )

    def get_writable_array(self: Tensor) -> np.ndarray:
        """The array, for code that writes to it without an op. Its version is incremented."""
        check_writable(self.array)
        self.array_storage.last_write = next_sequence_number()
        return self.array

    def overwrite(
        self: Tensor, compute: Callable[[Tensor], Tensor], operands: Sequence[Any] | None = None
    ) -> Tensor:
        """Replace the values by `compute(old values)`, and adopt the result's `grad_fn`.

        `operands` are the other values that `compute` uses, if they are known.
        """
        is_recording = thread_state.grad_enabled
        if is_recording and operands is not None:
            is_recording = any(map(_requires_grad, (self, *operands)))
        if is_recording and self.requires_grad and self.grad_fn is None:
            raise RuntimeError(
                "A leaf tensor that requires grad is being changed in place. "
                "To update a parameter, do it under `with no_grad():`."
            )
        # A gradient rule may need the old values, so it gets a copy that will not change.
        new = compute(self.clone() if is_recording else self)
        if dtypes.get_category(new.dtype) > dtypes.get_category(self.dtype):
            raise RuntimeError(
                f"The result is {new.dtype.name}, which cannot be stored in place in a tensor of "
                f"{self.dtype.name}. Write x = x + y in place of x += y, or convert x first."
            )
        new = new.to(self.dtype)
        if new.shape != self.shape:
            check_broadcastable(tuple(new.shape), tuple(self.shape))
            new = new.expand(self.shape)
        changes_history = is_recording and (new.requires_grad or self.requires_grad)
        if changes_history and self.view_info is not None:
            return self._overwrite_base(new)
        check_writable(self.array)
        apply(ops.write, self, new)
        if changes_history:
            self.set_history(new.grad_fn, new.requires_grad)
            self.array_storage.last_recorded_write = next_sequence_number()
            if self.requires_grad and self.retains_grad:  # .grad is that of the latest values
                vars(self).pop("_retain_grad_handle").remove()
                self.retain_grad()
        return self

    def _overwrite_base(self: Tensor, new: Tensor) -> Tensor:
        """Record a write of `new` to this view as a write to the corresponding part of its base."""
        op, options, (base, *indices) = (info := self.view_info).op, info.options, info.inputs
        if not info.is_recorded:
            raise RuntimeError(
                "This view was made under no_grad, so a change to it cannot be recorded. "
                "Make the view and change it both inside no_grad, or both outside."
            )
        check_writable(self.array)

        def compute_new_values(old: Tensor) -> Tensor:
            if op is ops.reshape:
                return new.reshape(old.shape)
            if op is ops.slice:
                return old._with_slice(options["key"], new)
            if op is ops.select:
                return old._put(indices, new)
            flat_indices = op.forward(np.arange(old.numel()).reshape(old.shape), **options)
            return old.flatten()._put([wrap_array(flat_indices)], new).reshape(old.shape)

        base.overwrite(compute_new_values)
        rebase_view(self)
        return self

    @deferrable
    def _update(self: Tensor, op: Op, other: Operand) -> Tensor:
        """`self = op(self, other)`. With nothing to record, NumPy writes the result directly."""
        is_direct = not self._is_write_recorded(other) and promotion.have_common_dtype(
            (self, other)
        )
        if is_direct and getattr(other, "shape", ()) in ((), self.shape):
            check_writable(self.array)
            return apply(ops.update, self, other, function=op)
        return self.overwrite(lambda old: apply(op, old, _resolve_alias(other, self, old)), [other])

    def convert_operand(self: Tensor, value: Any) -> Tensor:
        """`value` as a tensor of this dtype."""
        if isinstance(value, TensorBase.tensor_type):
            return value.to(self.dtype)
        if isinstance(value, (int, float)):
            return self.new_full((), value)
        return wrap_array(np.asarray(value).astype(self.dtype.numpy))

    def copy_(self: Tensor, src: Operand) -> Tensor:
        """Overwrite this tensor with `src`, which is broadcast and converted to this dtype."""
        values = self.convert_operand(src)
        if self._is_write_recorded(values):  # the old values get a gradient of zero
            return self.overwrite(lambda old: old._with_slice((...,), values))
        if values.shape in ((), self.shape):
            check_writable(self.array)
            return apply(ops.write, self, values)
        return self.overwrite(lambda old: values, [values])

    def fill_(self: Tensor, value: Operand) -> Tensor:
        return self.copy_(value)

    def zero_(self: Tensor) -> Tensor:
        return self.copy_(0)

    def add_(self: Tensor, other: Operand, alpha: Operand | None = None) -> Tensor:
        """Add `alpha * other`. The deprecated form is `add_(alpha, other)`."""
        return self._update(ops.add, other if alpha is None else other * alpha)

    def sub_(self: Tensor, other: Operand, alpha: Operand | None = None) -> Tensor:
        return self._update(ops.sub, other if alpha is None else other * alpha)

    def mul_(self: Tensor, other: Operand) -> Tensor:
        return self._update(ops.mul, other)

    def div_(self: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
        if rounding_mode is not None:
            return self.overwrite(lambda old: old.div(other, rounding_mode=rounding_mode))
        return self._update(ops.div, other)

    def pow_(self: Tensor, exponent: Operand) -> Tensor:
        return self.overwrite(lambda old: old ** _resolve_alias(exponent, self, old))

    def uniform_(
        self: Tensor, a: float = 0, to: float = 1, *, generator: Generator | None = None
    ) -> Tensor:
        """Fill with uniform values in [a, to)."""
        if a > to:
            raise RuntimeError(f"uniform_: the lower bound, {a}, is above the upper bound, {to}.")
        fractions = sample_floats_like(draws.uniform, self, generator).double()
        # PyTorch rounds the bounds and their difference to this dtype, and the result only once.
        low, high = self.dtype.numpy.type(a), self.dtype.numpy.type(to)
        return self.copy_(fractions * float(high - low) + float(low))

    def normal_(
        self: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None
    ) -> Tensor:
        """Fill with samples from the normal distribution with `mean` and `std`."""
        if std < 0:
            raise RuntimeError(f"normal_: std cannot be negative, and it is {std}.")
        return self.copy_(sample_floats_like(draws.normal, self, generator) * std + mean)

    __iadd__ = add_
    __isub__ = sub_
    __imul__ = mul_
    __itruediv__ = div_
    __ipow__ = pow_


def check_broadcastable(values_shape: tuple[int, ...], target_shape: tuple[int, ...]) -> None:
    """Raise RuntimeError unless `values_shape` broadcasts to `target_shape`."""
    size_pairs = zip(values_shape[::-1], target_shape[::-1])
    if len(values_shape) > len(target_shape) or any(a not in (1, b) for a, b in size_pairs):
        raise RuntimeError(
            f"Values of shape {values_shape} cannot be stored in place in a tensor of shape "
            f"{target_shape}."
        )


def check_sample_dtype(op: Op, dtype: dtypes.dtype) -> None:
    if not dtype.is_floating_point:
        raise RuntimeError(f"{op.name} sampling needs floats, not {dtype.name}. Use randint.")


def sample_floats_like(op: Op, template: Tensor, generator: Generator | None) -> Tensor:
    check_sample_dtype(op, template.dtype)
    if op is draws.normal and template.view_info is not None and not template.is_contiguous():
        op = draws.paired_normal
    return sample_like(template, op, generator, dtype=template.dtype.numpy)


def sample_like(template: Tensor, op: Op, generator: Generator | None, **options: Any) -> Tensor:
    """Run the random `op` in the shape of `template`. As in PyTorch, it follows memory order."""
    shape, options["generator"] = tuple(template.shape), generator or get_current_generator()
    if template.is_contiguous() or 0 in (strides := template.stride()) or not template.view_info:
        return apply(op, shape=shape, **options)
    order = sorted(range(len(shape)), key=lambda dim: -abs(strides[dim]))
    values = apply(op, shape=tuple(shape[dim] for dim in order), **options)
    return values.permute(np.argsort(order).tolist())


def check_writable(array: np.ndarray) -> None:
    if array.flags.writeable and 0 not in array.strides:
        return
    has_overlap = any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape))
    if not array.flags.writeable or (has_overlap and array.size):
        raise RuntimeError(
            "This tensor cannot be changed in place: it is expanded, or its memory is "
            "read-only. Call .clone() first."
        )


def _requires_grad(value: Any) -> bool:
    if not isinstance(value, TensorBase):
        return isinstance(value, (list, tuple)) and any(map(_requires_grad, value))
    refresh_view(value)
    return value._requires_grad


def _resolve_alias(other: Any, target: Tensor, old: Tensor) -> Any:
    """In `x *= x`, both operands mean the old values."""
    return old if other is target else other
