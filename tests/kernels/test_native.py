"""Single kernels and compiled Python functions, called without the compiler."""

import ctypes
import itertools

import numpy as np
import pytest

from tinygrad_mlp.buffers import get_address, view_at
from tinygrad_mlp.kernels import instruction, native
from tinygrad_mlp.kernels.calling_convention import run_program, view_memory
from tinygrad_mlp.kernels.python_binding import make_entry_point
from tinygrad_mlp.random import Generator


def make_program(kernel_address, *arrays):
    """Return a program of one instruction on 1-D `arrays`, of which the first is the output."""
    program = np.zeros((2, instruction.INSTRUCTION_WORD_COUNT), np.int64)
    program[0, : instruction.DEPTH] = kernel_address, 1, len(arrays[0])
    for operand, array in enumerate(arrays):
        program[0, instruction.ADDRESS + operand] = array.ctypes.data
        program[0, instruction.COLUMN_STRIDE + operand] = array.strides[0] // array.itemsize
    return program


def run_kernel(kernel_address, *arrays):
    program = make_program(kernel_address, *arrays)
    assert native.load_interpreter()(program.ctypes.data, 0) == 0


def make_convertible_values(source_dtype, target_dtype):
    """Return values near every power of two, for which `astype(target_dtype)` is defined."""
    integers = [2**bit + offset for bit in range(64) for offset in (-1, 0, 1)] + [200]
    values = integers + [-value for value in integers]
    if source_dtype.kind != "f":
        limits = np.iinfo(source_dtype)
        return np.array([x for x in values if limits.min <= x <= limits.max], source_dtype)
    values += [-0.0, -0.9, 0.9, 127.5, 255.9, 1e-40, 1e300, np.inf, -np.inf, np.nan]
    floats = np.array(values, np.float64).astype(source_dtype)
    if target_dtype.kind == "f":
        return floats
    limits = np.iinfo(target_dtype)
    return floats[[limits.min - 1 < x < limits.max + 1 for x in floats.tolist()]]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("stride", [1, 2])
@np.errstate(over="ignore")
def test_conversions_match_numpy(dtype, stride):
    lanes = instruction.get_vector_bytes() // np.dtype(dtype).itemsize
    sources = "uint8", "int32", "int64", "float32", "float64"
    pairs = [*itertools.product(sources, sources[2:])]
    for pair in [*pairs, *itertools.product(("int64", dtype), sources[:2])]:
        key, (source_dtype, target_dtype) = ("convert", *pair), map(np.dtype, pair)
        source = make_convertible_values(source_dtype, target_dtype).repeat(stride)[::stride]
        actual = np.zeros(len(source), target_dtype)
        run_kernel(native.load_kernel(key, dtype, lanes), actual, source)
        np.testing.assert_array_equal(actual, source.astype(target_dtype), err_msg=str(key))


@pytest.mark.parametrize(
    ("source_dtype", "target_dtype"),
    list(itertools.product(["float32", "float64"], ["int32", "int64"])),
)
@np.errstate(invalid="ignore")
def test_out_of_range_conversions_match_numpy(source_dtype, target_dtype):
    source = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 2.0**31, 2.0**63], source_dtype)
    actual = np.zeros(len(source), target_dtype)
    key = "convert", source_dtype, target_dtype
    run_kernel(native.load_kernel(key, "float32", 4), actual, source)
    np.testing.assert_array_equal(actual, source.astype(target_dtype))


@pytest.mark.parametrize("name", ["expm1", "log1p", "sin", "tanh", "erf"])
def test_functions_preserve_the_sign_of_zero(name):
    x, actual = np.array([-0.0, 0.0], np.float32), np.ones(2, np.float32)
    run_kernel(native.load_kernel(("map", (name, "v")), "float32", 4), actual, x)
    assert actual.tobytes() == x.tobytes()


def test_fused_kernel_stores_each_of_its_outputs():
    steps = ("abs", 0), ("neg", 2), ("sub", 1, 4), ("div", 3, 5)
    x, y, z, total, quotient = np.random.default_rng(0).normal(size=(5, 37)).astype(np.float32)
    kernel = native.load_kernel(("fused", "vvu", steps, (5, 6)), "float32", 4)
    run_kernel(kernel, total, quotient, x, y, z)
    np.testing.assert_array_equal(total, y + z[0])
    np.testing.assert_array_equal(quotient, abs(x) / (y + z[0]))


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("threshold_offset", [0, 1])
def test_bernoulli_compares_all_53_bits(vector_bytes, threshold_offset):
    generators = [Generator().manual_seed(3) for _ in range(2)]
    for generator in generators:
        generator.draw_words(5)  # so that pairs of words span two states of the generator
    samples = generators[0].draw_double_words(1203) % 2**53
    threshold, actual = np.array([samples[700] + threshold_offset]), np.empty(1203, np.float32)
    state, scratch = view_at(generators[1].address, 4, np.dtype(np.uint32), []), np.empty(1024)
    kernel = native.load_kernel(("bernoulli",), "float32", vector_bytes // 4)
    run_kernel(kernel, actual, state, *[scratch] * 3, threshold)
    np.testing.assert_array_equal(actual, samples < threshold)
    assert generators[0].draw_words(1) == generators[1].draw_words(1)


def scale_value(value, factor):
    return value * factor


@native.jit
def scale_row(matrix, row_index, factor):
    if row_index >= len(matrix):
        raise IndexError
    for j in range(matrix.shape[1]):
        matrix[row_index, j] = scale_value(matrix[row_index, j], factor)
    return matrix.size


def test_jit_specializes_on_argument_types():
    for dtype, factor in [("f8", 2), ("f8", -0.5), ("f4", -0.5), ("f8", np.float32(3))]:
        matrix = np.ones((2, 3), dtype)
        assert scale_row(matrix, np.int64(1), factor) == 6
        assert matrix.tolist() == [[1] * 3, [factor] * 3]


@pytest.mark.parametrize(
    ("matrix", "row_index", "error_type", "message"),
    [
        (np.ones((2, 3)), 2, RuntimeError, "scale_row raised an exception"),
        (np.ones((2, 3)).T, 0, ValueError, "C-contiguous"),
        (np.zeros(17, "u1")[1:].view("f8").reshape(1, 2), 0, TypeError, "unaligned"),
    ],
)
def test_jit_reports_invalid_arguments(matrix, row_index, error_type, message):
    with pytest.raises(error_type, match=message):
        scale_row(matrix, row_index, 2.0)


def test_jit_rejects_allocation():
    with pytest.raises(TypeError, match="allocates an array"):
        native.jit(lambda size: np.arange(size)[size // 2 :].sum())(3)


def test_entry_point_releases_the_gil():
    # The callee is CPython's own query, which ignores the two arguments.
    address = ctypes.cast(ctypes.pythonapi.PyThreadState_GetUnchecked, ctypes.c_void_p).value
    assert ctypes.PYFUNCTYPE(ctypes.c_int64)(address)() != 0
    assert make_entry_point(address)(0, 0) == 0


class LoopState(ctypes.Structure):
    _fields_ = (("step_count", ctypes.c_int64), ("total", ctypes.c_double))


def accumulate_outputs(programs, state, output_address, limit):
    while state.total < limit:
        failure = run_program(programs, 0)
        if failure:
            return failure
        state.total += view_memory(output_address, 1, np.float32)[0]
        state.step_count += 1
    return 0


@pytest.mark.parametrize("is_compiled", [False, True])
def test_loop_runs_programs_and_updates_its_state(is_compiled):
    x, state = np.array([2], np.float32), LoopState()
    arguments = state, x.ctypes.data, 100.0
    if is_compiled:
        program = make_program(native.load_kernel(("map", ("square", "v")), "float32", 4), x, x)
        loop = native.bind_loop(accumulate_outputs, np.array([program.ctypes.data]), *arguments)
        assert loop.entry(loop.address, 0) == 0
    else:
        assert accumulate_outputs([lambda: np.square(x, out=x)], *arguments) == 0
    assert (state.step_count, state.total) == (3, 4 + 16 + 256)


def test_get_address_matches_numpy():
    array = np.zeros((4, 6))
    views = array, array[1:], array[1:, ::-2], array.T[3], array[:0], np.array(1.0)
    for view in (*views, np.broadcast_to(array, (4, 6)), np.frombuffer(b"abc", np.uint8)):
        assert get_address(view) == view.ctypes.data
