"""Every primitive, and its gradient, gives the same result compiled as eagerly."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.compiler.differential import assert_engine_agrees
from tests.ops.cases import CASES, as_tensors
from tinygrad_mlp import ops
from tinygrad_mlp.random import draws

OPS_WITHOUT_KERNEL = {
    *(ops.put, ops.log2, ops.log10, ops.atan2, ops.floor_divide, ops.remainder, ops.fmod),
    *(ops.argpartition, ops.argsort, ops.cumprod, ops.cumsum, ops.prod),
    *(ops.asin, ops.acos, ops.atan, ops.atanh, ops.asinh, ops.acosh, ops.lgamma, ops.polygamma),
}


def convert_to_float32(array):
    """Return a float32 copy of a float64 `array` with the same strides in elements."""
    if not isinstance(array, np.ndarray) or array.dtype != np.float64:
        return array
    memory = array if array.base is None else array.base
    offset = (array.ctypes.data - memory.ctypes.data) // 2
    strides = [stride // 2 for stride in array.strides]
    return np.ndarray(array.shape, "f4", memory.ravel("K").astype("f4"), offset, strides)


@pytest.mark.parametrize("is_float32", [False, True], ids=["float64", "float32"])
@pytest.mark.parametrize("op", ops.PRIMITIVES, ids=lambda op: op.name)
@settings(max_examples=15)
@given(data=st.data())
def test_op_and_its_gradient_agree_with_eager(op, is_float32, data):
    arrays, options = data.draw(CASES[op])
    inputs = as_tensors(
        list(map(convert_to_float32, arrays)) if is_float32 else arrays, requires_grad=True
    )
    leaves = [item for item in inputs if getattr(item, "requires_grad", False)]

    def run_forward_and_backward():
        out = tg.apply(op, *inputs, **options)
        if not out.requires_grad:
            return [out]
        weights = tg.linspace(-1, 2, out.numel(), dtype=out.dtype).reshape(out.shape)
        return [out, *tg.autograd.grad(out, leaves, weights)]

    program = str(assert_engine_agrees(run_forward_and_backward))
    has_only_floats = len(leaves) == sum(isinstance(item, tg.Tensor) for item in inputs)
    if has_only_floats and op not in {*OPS_WITHOUT_KERNEL, ops.copy}:
        assert "NumPy" not in program


@pytest.mark.parametrize("count", [1, 5, 16, 700, 3001])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", draws.RANDOM_OPS, ids=lambda op: op.name)
def test_draws_consume_the_same_stream(op, dtype, count):
    float_options = {"shape": (count,), "dtype": np.dtype(dtype)}
    options = {
        draws.uniform: float_options,
        draws.normal: float_options,
        draws.paired_normal: float_options,
        draws.bernoulli: float_options | {"probability": 0.3},
        draws.integers: {"shape": (count,), "span": 7, "wide": False},
        draws.permutation: {"count": count},
    }[op]

    def draw_twice():
        generator = tg.random.get_current_generator()
        return [tg.apply(op, generator=generator, **options) for _ in range(2)]

    assert_engine_agrees(draw_twice)


def test_user_defined_op_runs_between_kernels():
    sinh = tg.Op("sinh", np.sinh, grad=lambda grad, out, x: grad * (1 + out * out).sqrt())
    x = tg.randn(9, 3, requires_grad=True)

    def run_forward_and_backward():
        out = tg.apply(sinh, x * 2).tanh().sum()
        return [out, *tg.autograd.grad(out, x)]

    assert "NumPy's sinh" in str(assert_engine_agrees(run_forward_and_backward))


def test_error_in_user_defined_op_propagates():
    def reject_large(x):
        if x.max() > 1:
            raise KeyError("too large")
        return x

    compiled = tg.compile(lambda x: tg.apply(tg.Op("reject_large", reject_large), x))
    assert compiled(tg.ones(2)).tolist() == [1, 1]
    with pytest.raises(KeyError, match="too large"):
        compiled(tg.ones(2) * 2)
    assert compiled(tg.zeros(2)).tolist() == [0, 0]


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_index_out_of_range_raises(index):
    table = tg.randn(3, 2, requires_grad=True)
    compiled = tg.compile(lambda rows: tg.autograd.grad(table[rows].sum(), table)[0])
    assert compiled(tg.tensor([0, -1])).tolist() == [[1, 1], [0, 0], [1, 1]]
    with pytest.raises(IndexError, match=str(index)):
        compiled(tg.tensor([0, index]))


def test_large_integers_stay_exact():
    large = tg.tensor([2**53 + 1, 2**24 + 1, -(2**40)])
    assert_engine_agrees(lambda a: [a + 1, a == a + 1, a * 3, a.maximum(a - 1), a > 2**24], large)


def test_empty_tensors():
    assert_engine_agrees(
        lambda a, b: [a * 2, a.sum(), a.T @ a, tg.cat([a, b]), b[:0].sum(0)],
        tg.zeros(0, 3),
        tg.ones(2, 3),
    )
