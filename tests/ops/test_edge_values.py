"""Bounds, non-finite and extreme values, unusual dtypes, and invalid arguments."""

import contextlib
import itertools
import math
from math import inf, nan

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import dtypes, ops


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (lambda x: x.clamp(2, 4), [1, 2, 3, 4, nan], [0, 0, 1, 0, 0]),
        (lambda x: x.clamp(max=2), [1, 2, 3], [1, 0, 0]),
        (lambda x: x.clamp(min=tg.full((3,), 2.0)), [1, 2, 3], [0, 0.5, 1]),
        (lambda x: x.logit(0.25), [0.125, 0.25, 0.5], [0, 16 / 3, 4]),
        (lambda x: x.max(), [1, nan, 2], [0, 1, 0]),
        (lambda x: x.min(), [nan, nan, 2], [0.5, 0.5, 0]),
        (lambda x: x.median(), [inf, 1, inf], [0.5, 0, 0.5]),
        (lambda x: x[0].logaddexp(x[1]), [inf, 0], [1, 0]),
        (lambda x: x[0].logaddexp(x[1]), [3, 3], [0.5, 0.5]),
        (lambda x: x[0].atan2(x[1]), [0, 0], [0, 0]),
        (lambda x: x.cumprod(0), [2, 0, inf], [1, inf, 0]),
    ],
)
def test_gradient_at_edge_values(function, values, expected, is_compiled):
    def compute_gradient(x):
        return tg.autograd.grad(function(x).sum(), x)[0]

    x = tg.tensor(values, dtype=tg.float32, requires_grad=True)
    actual = (tg.compile(compute_gradient) if is_compiled else compute_gradient)(x)
    assert actual.tolist() == pytest.approx(expected)


def test_clamp_gradients_match_pytorch_for_all_orderings_of_tensor_bounds(torch):
    columns = np.array(list(itertools.product([0.0, 1.0, 2.0], repeat=3))).T
    gradients = []
    for lib in (tg, torch):
        inputs = [lib.tensor(column, requires_grad=True) for column in columns]
        gradients.append([g.tolist() for g in lib.autograd.grad(lib.clamp(*inputs).sum(), inputs)])
    assert gradients[0] == gradients[1]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("tensor([nan, 5.0], requires_grad=True).clamp(0, 1)", [nan, 1]),
        ("tensor([0.0], requires_grad=True).clamp(min=tensor([nan]))", [nan]),
        ("tensor([nan, 1.0, 0.0]).norm(0)", 2),
        ("tensor([0.0, 1.0]).logit(0.6)", [math.log(1.5), -math.log(1.5)]),
        ("tensor([2]).byte().logit()", [nan]),
        ("tensor([0.0, inf, -inf]).logaddexp(tensor([-50, inf, -inf]))", [1.92875e-22, inf, -inf]),
        ("tensor([1e20]).lerp(tensor([1.0]), 1.0)", [1]),
        ("tensor([1e20]).lerp(tensor([1.0]), tensor([1.0]))", [1]),
        ("tensor([1, 5, -1, -1, 2]) ** tensor([-1, -1, -3, -2, 3])", [1, 0, -1, 1, 8]),
        ("zeros(2).scatter(0, tensor([1, 1]), 3.0, reduce='add')", [0, 6]),
        ("arange(0, 3.5, dtype=int64)", [0, 1, 2, 3]),
        ("arange(0, 1, 0.5, dtype=int64)", [0, 0]),
    ],
)
def test_result_at_edge_values(expression, expected):
    np.testing.assert_allclose(eval(expression, dict(vars(tg))).tolist(), expected, rtol=1e-5)


@pytest.mark.parametrize("value", [1e20, 1e-25, 3.0, 0.0])
def test_std_does_not_overflow_or_underflow(value):
    for compute_std in (tg.std, tg.compile(lambda x: x.std())):
        actual = compute_std(tg.tensor([0.0, value]))
        assert actual.dtype is tg.float32
        assert math.isclose(actual.item(), value / math.sqrt(2), rel_tol=1e-6)


METHOD_NAMES = """neg abs sign floor ceil trunc round relu square exp erf sigmoid sum prod amin add
sub mul div pow maximum floor_divide remainder fmod atan2 __rpow__ __lshift__ __rshift__ __xor__"""


@pytest.mark.parametrize("name", METHOD_NAMES.split())
def test_no_method_produces_an_unsupported_dtype(name):
    tensors = [tg.ones(shape, dtype=dtype) for dtype in dtypes.TYPE_NAMES for shape in ((), (2,))]
    for x, arguments in itertools.product(tensors, [(), *zip([*tensors, True, 2, 0.5])]):
        with contextlib.suppress(TypeError, RuntimeError, IndexError):  # but not KeyError
            getattr(x, name)(*arguments)


def test_integer_power_op_keeps_the_bool_dtype():
    x, y = tg.tensor([False, False, True]), tg.tensor([False, True, True])
    assert tg.apply(ops.pow, x, y).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("linspace(0, 1, -2)", "steps"),
        ("linspace(0, 1, 4, dtype=bool)", "bool"),
        ("arange(0, inf)", "arange"),
        ("randperm(-1)", "negative"),
        ("ones(3).flip((0, -1))", "duplicate"),
        ("ones(3).roll((1, 1), 0)", "same length"),
        ("ones(3).view(int32)", "view"),
        ("ones(3).scatter(0, tensor([1]), 3.0, reduce='multiply')", "reduce="),
        ("ones(3).chunk(0)", "chunks"),
        ("ones(3).split(0)", "split_size"),
        ("ones(3).diff(-1)", "negative"),
        ("ones(3).exponential_(-1)", "lambd"),
        ("ones(2, 2, 2).flatten(2, 0)", "start_dim"),
        ("ones(2, 2, 2).trace()", "matrix"),
        ("cdist(ones(2, 2), ones(2, 2), -1)", "negative"),
    ],
)
def test_invalid_argument_raises(expression, message):
    with pytest.raises(RuntimeError, match=message):
        eval(expression, dict(vars(tg)))


@pytest.mark.parametrize("length", [1, 2, 7, 12])
def test_cumprod_has_two_correct_derivatives_at_a_zero_for_any_length(length):
    x = tg.linspace(0.5, 1.5, 2 * length, dtype=tg.float64).reshape(length, 2)
    x[length // 2, 0] = 0
    x.requires_grad_()

    def compute_gradient(x):
        return tg.autograd.grad(x.cumprod(0).sin().sum(), x, create_graph=True)[0]

    assert tg.autograd.gradcheck(lambda x: x.cumprod(0), (x,))
    assert tg.autograd.gradcheck(compute_gradient, (x,))
