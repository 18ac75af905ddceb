"""The eager interpreter's kernels, for the large ops at which NumPy is slow.

A kernel returns None where it does not apply. One that rounds differently from NumPy is selected by
shapes and dtypes alone, so a program gives the same bits on every run.
"""

import array
import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .. import ops
from ..buffers import get_address
from ..core import Interpreter, Op, copy_ignore_fp_context, run_forward
from ..kernels import instruction
from ..kernels.registry import COMMUTATIVE_OPS, MASK, SCALAR, VECTOR
from ..random import Generator, draws
from . import numpy_fast_paths
lazy from ..kernels import native

LOAD_THRESHOLD = 2**15  # elements from which an op repays loading the kernels
CALL_THRESHOLD = 2**11  # and from which it repays a call, once they are loaded
_FLOAT_NAMES = {np.dtype(name): name for name in ("float32", "float64")}
_PADDING = array.array("q", [instruction.END] * 2 * instruction.INSTRUCTION_WORD_COUNT)


class KernelInterpreter(Interpreter):
    """Computes an op by its kernel where one applies."""

    def compute(self, op: Op, arrays: list[Any], options: dict[str, Any]) -> np.ndarray:
        min_size, kernel = _KERNELS.get(op) or (op.kernel_from, op.kernel)
        if kernel and (not min_size or getattr(arrays[0], "size", 0) >= min_size):
            try:
                result = copy_ignore_fp_context().run(kernel, *arrays, **options)
            except ValueError:  # the forward raises it again, with the shapes named
                result = None
            if result is not None:
                return result
        return run_forward(op, arrays, options)


run_eagerly = KernelInterpreter().compute


@functools.cache
def _load_library(dtype: str) -> tuple[Any, Any]:
    # Freeing one large block makes glibc reuse the memory of large arrays, and not map it anew.
    np.empty(30 * 2**20, np.uint8)
    lane_count = instruction.get_vector_bytes() // np.dtype(dtype).itemsize
    load_kernel = functools.cache(partial(native.load_kernel, dtype=dtype, lanes=lane_count))
    return native.load_interpreter(), load_kernel


def _is_loaded() -> bool:
    return _load_library.cache_info().currsize > 0


def _exceeds_kernel_threshold(size: int) -> bool:
    """Only for a kernel that gives the same bits as NumPy, since it depends on earlier calls."""
    return size >= (CALL_THRESHOLD if _is_loaded() else LOAD_THRESHOLD)


def _run_kernel(dtype: np.dtype, name: Any, sizes: Sequence[int], operands: dict[int, Any]) -> None:
    """Run a program of one instruction. An operand is a matrix, or an address."""
    entry, load_kernel = _load_library(_FLOAT_NAMES[dtype])
    program = array.array("q", [load_kernel(name), *sizes]) + _PADDING
    for slot, operand in operands.items():
        if isinstance(operand, np.ndarray):
            row_stride, column_stride = (step // operand.itemsize for step in operand.strides)
            program[instruction.ROW_STRIDE + slot] = row_stride if len(operand) > 1 else 0
            program[instruction.COLUMN_STRIDE + slot] = column_stride
            operand = get_address(operand)
        program[instruction.ADDRESS + slot] = operand
    entry(program.buffer_info()[0], 0)


def _run_flat_kernel(expression: Any, out: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    """Evaluate `expression` on contiguous arrays, each taken as one row."""
    operands = dict(enumerate(map(get_address, (out, *inputs))))
    _run_kernel(out.dtype, ("map", expression), (1, out.size), operands)
    return out


def _map_function(name: str, x: np.ndarray, *scalars: Any) -> np.ndarray | None:
    if x.dtype not in _FLOAT_NAMES or any(getattr(scalar, "ndim", 0) for scalar in scalars):
        return None
    inputs = [np.asarray(operand, x.dtype, order="C") for operand in (x, *scalars)]
    expression = name, VECTOR, *[SCALAR] * len(scalars)
    return _run_flat_kernel(expression, np.empty(x.shape, x.dtype), *inputs)


def _is_tall_matrix(x: Any, max_width: int = 1024) -> bool:
    """Whether `x` has many short rows. NumPy has an overhead for each row."""
    if type(x) is not np.ndarray or x.ndim != 2 or x.size < LOAD_THRESHOLD:
        return False
    is_supported = x.dtype in _FLOAT_NAMES and x.flags.c_contiguous
    return is_supported and len(x) >= 128 and 1 < x.shape[1] <= max_width


def _map_broadcast(name: str, x: Any, y: Any, out: np.ndarray | None = None) -> np.ndarray | None:
    """Combine a tall matrix with one row or one column."""
    if not isinstance(y, np.ndarray):
        return None
    if not _is_tall_matrix(x):
        return (
            _map_broadcast(name, y, x) if name in COMMUTATIVE_OPS and _is_tall_matrix(y) else None
        )
    row_count, column_count = x.shape
    if y.shape == x.shape and not y.strides[1]:  # an expanded column
        y = y[:, :1]
    if y.shape not in ((column_count,), (1, column_count), (row_count, 1)) or y.dtype != x.dtype:
        return None
    out, y = np.empty_like(x) if out is None else out, np.array(y, order="C", ndmin=2)
    expression = name, VECTOR, SCALAR if y.shape[1] == 1 else VECTOR
    _run_kernel(x.dtype, ("map", expression), x.shape, dict(enumerate((out, x, y))))
    return out


def _compute_linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    out = numpy_fast_paths.multiply_matrices(x, weight.T)
    if len(out) < 1024 or _map_broadcast("add", out, bias, out) is None:
        out += bias
    return out


def _reduce_matrix(name: str, x: np.ndarray, dims: Any, keepdim: bool) -> np.ndarray | None:
    """Reduce one dim of a tall matrix, or both."""
    if not dims or not _is_tall_matrix(x, 1024 if dims[-1] else 64):
        return None
    out = np.empty(x.shape[1 - dims[-1]], x.dtype)
    operands = {instruction.OUTPUT: get_address(out), instruction.INPUT_0: x}
    _run_kernel(x.dtype, ("reduce_rows" if dims[-1] else "reduce_columns", name), x.shape, operands)
    if len(dims) == 2:
        out = np.asarray(getattr(np, name).reduce(out))
    return out.reshape([1 if d in dims else n for d, n in enumerate(x.shape)]) if keepdim else out


def _select_by_mask(condition: np.ndarray, x: Any, y: Any) -> np.ndarray | None:
    """NumPy branches on each element, and a ReLU's mask is unpredictable."""
    dtype = (x if isinstance(x, np.ndarray) else y).dtype
    if dtype not in _FLOAT_NAMES or not _exceeds_kernel_threshold(condition.size):
        return None
    leaves, choices = [], []
    for choice in (x, y):
        if isinstance(choice, np.ndarray):
            if choice.dtype != dtype or choice.shape not in ((), condition.shape):
                return None
            choice = choice if any(choice.strides) else choice.flat[0].item()  # an expanded number
        leaves.append(VECTOR if isinstance(choice, np.ndarray) else SCALAR)
        choices.append(np.asarray(choice, dtype, order="C"))
    out, mask = np.empty(condition.shape, dtype), np.ascontiguousarray(condition)
    return _run_flat_kernel(("where", MASK, *leaves), out, mask, *choices)


def _scatter_add_rows(values: np.ndarray, *indices: np.ndarray, shape: Any) -> np.ndarray | None:
    if (index := numpy_fast_paths.flatten_indices(indices, shape)) is None:
        return None
    out, row_shape = np.zeros(shape, values.dtype), shape[len(indices) :]
    width = math.prod(row_shape)
    if values.shape != index.shape + row_shape:
        values = np.broadcast_to(values, index.shape + row_shape)
    if out.dtype in _FLOAT_NAMES and width >= 4 and _exceeds_kernel_threshold(values.size):
        rows, source = out.reshape(-1, width), values.reshape(-1, width)
        operands = dict(
            enumerate((rows, source, index.astype(np.int64, copy=False).reshape(-1, 1)))
        )
        operands[instruction.CONSTANTS] = np.array([rows.shape], np.int64)
        _run_kernel(out.dtype, ("scatter_add",), (*source.shape, 1), operands)
    else:
        index = index[..., None] * width + np.arange(width) if width > 1 else index
        np.add.at(out.reshape(-1), index.ravel(), values.ravel())
    return out


def _run_random_kernel(
    name: str, generator: Generator, out: np.ndarray, dtype: np.dtype, probability: float = 0
) -> np.ndarray:
    scratch = np.empty(2048, np.uint32)
    threshold = np.array([math.ceil(min(max(probability, 0), 1) * 2.0**53)], np.int64)
    arrays = {instruction.OUTPUT: out, instruction.SCRATCH: scratch}
    arrays[instruction.CONSTANTS] = threshold
    operands = {slot: get_address(buffer) for slot, buffer in arrays.items()}
    _run_kernel(dtype, (name,), (1, out.size), operands | {instruction.INPUT_0: generator.address})
    return out


def _draw_floats(
    name: str, generator: Generator, shape: Any, dtype: np.dtype, probability: float = 0
) -> np.ndarray | None:
    min_size = (64 if name == "bernoulli" else 512) if _is_loaded() else 8 * LOAD_THRESHOLD
    if math.prod(shape) < min_size or dtype not in _FLOAT_NAMES:
        return None
    return _run_random_kernel(name, generator, np.empty(shape, dtype), dtype, probability)


def _draw_uniform(generator: Generator, shape: Any, dtype: np.dtype) -> np.ndarray:
    values = _draw_floats("uniform", generator, shape, dtype)
    return draws.draw_uniform(generator, shape, dtype) if values is None else values


def _draw_permutation(generator: Generator, count: int) -> np.ndarray | None:
    if count < (32 if _is_loaded() else 4096):
        return None
    out = np.empty(count, np.int64)
    return _run_random_kernel("permutation", generator, out, np.dtype("float32"))


def _specialize_kernel(kernel: Any, *family: Op) -> dict[Op, tuple[int, Any]]:
    return {op: (LOAD_THRESHOLD, partial(kernel, op.name)) for op in family}


# For each op: the number of elements in its first input from which the kernel is tried.
_KERNELS: dict[Op, tuple[int, Any]] = {
    **_specialize_kernel(_map_broadcast, ops.add, ops.sub, ops.mul, ops.div),
    **_specialize_kernel(_map_function, ops.maximum, ops.minimum, ops.sign, ops.relu),
    **_specialize_kernel(_map_function, ops.exp, ops.log, ops.tanh, ops.sigmoid),
    ops.expm1: (2**12, partial(_map_function, "expm1")),  # NumPy vectorizes neither with AVX2
    ops.log1p: (2**12, partial(_map_function, "log1p")),
    ops.erf: (512, partial(_map_function, "erf")),  # NumPy has no erf
    ops.where: (CALL_THRESHOLD, _select_by_mask),
    ops.sum: (LOAD_THRESHOLD, partial(_reduce_matrix, "add")),
    ops.amax: (LOAD_THRESHOLD, partial(_reduce_matrix, "maximum")),
    ops.matmul: (0, numpy_fast_paths.multiply_matrices),
    ops.linear: (0, _compute_linear),
    ops.take: (LOAD_THRESHOLD, numpy_fast_paths.take_flat),
    ops.put: (0, numpy_fast_paths.put_flat),
    ops.scatter_add: (numpy_fast_paths.MIN_INDEX_COUNT, _scatter_add_rows),
    ops.floor_divide: (2**10, partial(numpy_fast_paths.divide_in_float64, np.floor, False)),
    ops.remainder: (2**10, partial(numpy_fast_paths.divide_in_float64, np.floor, True)),
    ops.fmod: (2**10, partial(numpy_fast_paths.divide_in_float64, np.trunc, True)),
    draws.uniform: (0, partial(_draw_floats, "uniform")),
    draws.normal: (0, partial(draws.draw_normal, draw_uniform=_draw_uniform)),
    draws.bernoulli: (0, partial(_draw_floats, "bernoulli")),
    draws.permutation: (0, _draw_permutation),
}
