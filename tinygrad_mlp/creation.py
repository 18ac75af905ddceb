"""Factory functions, which create tensors."""

import math
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from . import dtypes, ops
from .autograd import Size, Tensor, apply
from .core import thread_state
from .devices import Device, check_device
from .methods import from_array, make_initial_array, stack, unwrap_nested
from .methods.promotion import has_only_numbers

DType = dtypes.dtype | None


class FactoryOptions(TypedDict, total=False):
    """The keyword arguments that every factory function accepts."""

    dtype: DType
    device: Device
    requires_grad: bool
    pin_memory: bool
    layout: Any  # this and the next change no value, and are ignored
    memory_format: Any
    out: Tensor | None


def get_requested_dtype(options: FactoryOptions, default: DType = None) -> dtypes.dtype:
    """The dtype in `options`, or else that of `out`, or else `default` or the default dtype."""
    if not options:
        return default or dtypes.get_default_dtype()
    out = options.get("out")
    fallback = default or dtypes.get_default_dtype() if out is None else out.dtype
    return dtypes.resolve_dtype(options.get("dtype") or fallback)


def apply_factory_options(result: Tensor, options: FactoryOptions) -> Tensor:
    """Apply all `options` except the dtype to the new tensor `result`."""
    if not options:
        return result
    if not FactoryOptions.__optional_keys__.issuperset(options):
        unknown = options.keys() - FactoryOptions.__optional_keys__
        raise TypeError(
            f"The argument {min(unknown)}= is not supported by factory functions. "
            f"The supported arguments are: {', '.join(sorted(FactoryOptions.__optional_keys__))}."
        )
    check_device(options.get("device"))
    if (out := options.get("out")) is not None:
        result = write_to_out(result, out)
    return result.requires_grad_() if options.get("requires_grad") else result


def write_to_out(result: Tensor, out: Tensor) -> Tensor:
    """Copy `result` into `out`, which is resized if necessary, and return `out`."""
    if result.requires_grad:
        raise RuntimeError("out= cannot be differentiated. Use the result, or work under no_grad.")
    if out.shape != result.shape:
        if out.numel():
            sizes = f"{tuple(out.shape)} to {tuple(result.shape)}"
            warnings.warn(f"The tensor given as out= was resized from {sizes}.", stacklevel=3)
        out.resize_(result.shape)
    return out.overwrite(lambda old: result)


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor that shares the memory and dtype of `array`."""
    return from_array(array)


def tensor(data: Any, **options: Unpack[FactoryOptions]) -> Tensor:
    """A copy of `data`. Python floats become float32; an array keeps its dtype.

    >>> tensor([[1, 2], [3, 4]]).dtype, tensor(0.5).dtype
    (torch.int64, torch.float32)
    """
    dtype = get_requested_dtype(options) if options.get("dtype") else None
    if not isinstance(data, Tensor):
        array = np.asarray(unwrap_nested(data), dtype.numpy if dtype else None)
        if dtype is None and array.dtype.kind == "f":
            dtype = dtypes.float64 if _contains_float64(data) else dtypes.float32
        elif array.dtype.char in "bhH":  # 8 or 16 bits, such as pandas' category codes
            array = array.astype(np.int32)
    source = data.detach() if isinstance(data, Tensor) else from_array(array)
    copy = apply(ops.copy, source, dtype=(dtype or source.dtype).numpy)
    return apply_factory_options(copy, options)


def _contains_float64(data: Any) -> bool:
    """Whether any part of `data` is float64. A Python float has the default dtype."""
    is_sequence = isinstance(data, (list, tuple, deque))
    if type(data) is float or (is_sequence and has_only_numbers(data)):
        return dtypes.get_default_dtype() is dtypes.float64
    if isinstance(data, Tensor):
        return data.dtype is dtypes.float64
    return any(map(_contains_float64, data)) if is_sequence else np.asarray(data).dtype.char == "d"


def as_tensor(data: Any, dtype: DType = None, device: Device = None) -> Tensor:
    """`data` as a tensor, copied only if necessary."""
    if isinstance(data, np.ndarray) and data.dtype in dtypes.DTYPE_BY_NUMPY:
        data = from_array(data)
    if isinstance(data, Tensor):
        return data.to(dtype=dtype, device=device)
    return tensor(data, dtype=dtype, device=device)


def full(
    size: Sequence[int], fill_value: float | Tensor, **options: Unpack[FactoryOptions]
) -> Tensor:
    """A tensor of shape `size`, filled with `fill_value`."""
    value = fill_value.item() if isinstance(fill_value, Tensor) else fill_value
    return _create_filled(Size.of((size,)), value, dtypes.get_number_dtype(value), options)


def _create_filled(shape: Any, value: float, default: DType, options: FactoryOptions) -> Tensor:
    dtype = get_requested_dtype(options, default).numpy
    return apply_factory_options(apply(ops.full, shape=shape, value=value, dtype=dtype), options)


def zeros(
    *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    return _create_filled(Size.of(sizes, size), 0.0, None, options)


def ones(
    *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    return _create_filled(Size.of(sizes, size), 1.0, None, options)


def inherit_dtype(input: Tensor, options: FactoryOptions) -> FactoryOptions:
    """A copy of `options` in which the dtype defaults to that of `input`."""
    merged = options.copy()
    merged["dtype"] = options.get("dtype") or input.dtype
    return merged


def full_like(input: Tensor, fill_value: float, **options: Unpack[FactoryOptions]) -> Tensor:
    value = fill_value.item() if isinstance(fill_value, Tensor) else fill_value
    filled = input.new_full(input.shape, value, get_requested_dtype(options, input.dtype))
    return apply_factory_options(filled, options)


def zeros_like(input: Tensor, **options: Unpack[FactoryOptions]) -> Tensor:
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[FactoryOptions]) -> Tensor:
    return full_like(input, 1, **options)


empty, empty_like = zeros, zeros_like


def _create_from_array(values: np.ndarray, default: DType, options: FactoryOptions) -> Tensor:
    return apply_factory_options(
        from_array(values).to(get_requested_dtype(options, default), copy=True), options
    )


def eye(n: int, m: int | None = None, **options: Unpack[FactoryOptions]) -> Tensor:
    """An `n` by `m` matrix with ones on the diagonal and zeros elsewhere."""
    return _create_from_array(np.eye(n, m, dtype=bool), None, options)


def _convert_to_numbers(*values: Any) -> list[Any]:
    return [value.item() if isinstance(value, (Tensor, np.generic)) else value for value in values]


def arange(
    start: float = 0, end: float | None = None, step: float = 1, **options: Unpack[FactoryOptions]
) -> Tensor:
    """From `start` up to but not including `end`. With one argument, from 0 up to it."""
    start, end, step = _convert_to_numbers(*((0, start) if end is None else (start, end)), step)
    if step == 0 or not 0 <= (end - start) / step < math.inf:
        raise RuntimeError(f"arange: a step of {step} does not lead from {start} to {end}.")
    values = np.arange(math.ceil((end - start) / step))
    if (start, step) != (0, 1):
        is_integral = not get_requested_dtype(options).is_floating_point
        values = int(start) + int(step) * values if is_integral else start + step * values
    return _create_from_array(values, dtypes.result_type(start, end, step), options)


def linspace(start: float, end: float, steps: int, **options: Unpack[FactoryOptions]) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, inclusive."""
    dtype = get_requested_dtype(options)
    if steps < 0:
        raise RuntimeError(f"linspace: steps must not be negative, and it is {steps}.")
    if dtype is dtypes.bool and steps > 1:
        raise NotImplementedError("linspace does not support dtype=bool. Use a numeric dtype.")
    round_to_dtype = (
        dtype.numpy.type if dtype.is_floating_point else lambda value: float(int(value))
    )
    first, last = map(round_to_dtype, _convert_to_numbers(start, end))
    # As in PyTorch, the step is rounded to the dtype, and each half is measured from its own end.
    step, counts = float((last - first) / max(steps - 1, 1)), np.arange(steps)
    if dtype is dtypes.float64:
        counts = counts.astype(np.longdouble)  # PyTorch multiplies and adds with one rounding
    half = max(steps // 2, 1)
    halves = float(first) + step * counts[:half], float(last) - step * counts[::-1][half:]
    return _create_from_array(np.concatenate(halves).astype(float), dtype, options)


def logspace(
    start: float, end: float, steps: int, base: float = 10.0, **options: Unpack[FactoryOptions]
) -> Tensor:
    """`base` to the power of `steps` evenly spaced exponents."""
    if not get_requested_dtype(options).is_floating_point:
        start, end = int(start), int(end)
    powers = base ** linspace(start, end, steps, dtype=dtypes.float64)
    return apply_factory_options(powers.to(get_requested_dtype(options)), options)


def meshgrid(*tensors: Any, indexing: str | None = "ij") -> tuple[Tensor, ...]:
    """Coordinate grids from the 1-d `tensors`. `indexing="xy"` swaps the first two dims."""
    axes = tensors[0] if isinstance(tensors[0], (list, tuple)) else tensors
    if indexing not in ("ij", "xy", None) or any(axis.ndim > 1 for axis in axes):
        raise RuntimeError('meshgrid takes vectors, and indexing="ij" or indexing="xy".')
    shape = [axis.numel() for axis in axes]
    grids = [
        axis.reshape(-1, *[1] * (len(axes) - 1 - dim)).expand(shape)
        for dim, axis in enumerate(axes)
    ]
    is_xy = indexing == "xy" and len(axes) > 1
    return tuple(grid.transpose(0, 1) if is_xy else grid for grid in grids)


def cartesian_prod(*tensors: Tensor) -> Tensor:
    """The Cartesian product of the 1-d `tensors`, with one combination in each row."""
    columns = [grid.flatten() for grid in meshgrid(tensors)]
    return stack(columns, 1) if len(columns) > 1 else columns[0]


class TensorType(type):
    """The metaclass of legacy types such as `FloatTensor`, which also work in `isinstance`."""

    dtype: dtypes.dtype

    def __call__(cls, *data: Any, device: Device = None) -> Tensor:
        check_device(device)
        if len(data) == 1 and isinstance(data[0], cls):
            return data[0][...]
        return from_array(make_initial_array(data, cls.dtype))

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype


BoolTensor, ByteTensor, IntTensor, LongTensor, FloatTensor, DoubleTensor = (
    TensorType(name.removeprefix("torch."), (), {"dtype": dtype, "__module__": "torch"})
    for dtype, name in dtypes.TYPE_NAMES.items()
)


def set_default_dtype(d: dtypes.dtype) -> None:
    """Make `d`, float32 or float64, the dtype of new parameters and of Python floats."""
    thread_state.interpreter.reset_recording()  # pending results use the earlier default
    dtypes.set_default_dtype(d)


def set_default_tensor_type(t: TensorType | str) -> None:
    """The legacy form of `set_default_dtype`."""
    set_default_dtype(Tensor().type(t).dtype)
