"""Differential testing: run a function eagerly and compiled, and compare the results."""

import ctypes
import mmap
import os
from unittest import mock

import numpy as np

import tinygrad_mlp as tg
from tinygrad_mlp.runtime import hot_code


def assert_close(actual, expected, scale=1):
    if expected is None:
        assert actual is None
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.detach().numpy(), expected.detach().numpy()
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = scale * (2e-5 if expected.dtype == np.float32 else 1e-11)
    magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * magnitude)


def assert_engine_agrees(function, *args, scale=1):
    """`function` returns a list of tensors. The second call detects state left by the first."""
    compiled = tg.compile(lambda *args: [t if t is None else t.detach() for t in function(*args)])
    for seed in (1, 2):
        tg.manual_seed(seed)
        expected, expected_draw = function(*args), tg.rand(1)
        tg.manual_seed(seed)
        actual, actual_draw = compiled(*args), tg.rand(1)
        assert len(actual) == len(expected)
        for actual_tensor, expected_tensor in zip(actual, expected):
            assert_close(actual_tensor, expected_tensor, scale)
        assert actual_draw == expected_draw
    assert compiled.traces == 1
    return compiled


def assert_fusion_preserves_bits(function, states=()):
    """Run `function` unfused and then fused, from the same seed and values of `states`."""
    compiled = tg.compile(lambda: [t.detach() for t in function() if t is not None])
    initial_values, runs = [state.clone() for state in states], []
    with mock.patch.multiple(hot_code, HOT_CYCLES_PER_INSTRUCTION=0, MIN_HOT_RUN_COUNT=2):
        for run_index in range(2):
            tg.manual_seed(1)
            for state, initial_value in zip(states, initial_values):
                state.copy_(initial_value)
            arrays = [tensor.numpy() for tensor in (*compiled(), *states)]
            runs.append([np.where(a == a, a, np.nan).tobytes() for a in arrays])  # one NaN payload
            assert run_index or "fused" not in str(compiled)
    assert runs[0] == runs[1]
    return compiled


def add_guard_page(tensor, at_end):
    """On POSIX, put an inaccessible page after `tensor` if `at_end`, and otherwise before it."""
    if os.name == "posix":
        array, page_size = tensor.detach().numpy(), mmap.PAGESIZE
        size = -(-array.nbytes // page_size) * page_size
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * page_size), np.uint8)
        for offset in (0, page_size + size):
            assert not ctypes.CDLL(None).mprotect(
                ctypes.c_void_p(memory.ctypes.data + offset), page_size, 0
            )
        start = page_size + (size - array.nbytes) * at_end
        relocated = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        relocated[...] = array
        tensor.data = tg.from_numpy(relocated)
    return tensor
