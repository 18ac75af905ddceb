"""Every primitive's gradient, against finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.ops.cases import CASES, as_tensors
from tinygrad_mlp import ops
from tinygrad_mlp.autograd import GradcheckError, gradcheck, gradgradcheck

parametrize_ops = pytest.mark.parametrize("op", ops.PRIMITIVES, ids=lambda op: op.name)
TOLERANCES = {"atol": 1e-6, "rtol": 1e-5}


def test_every_op_has_a_case():
    assert set(CASES) == set(ops.PRIMITIVES)


@parametrize_ops
@given(data=st.data())
def test_first_and_second_derivatives_match_finite_differences(op, data):
    inputs, options = data.draw(CASES[op])
    tensors = as_tensors(inputs, requires_grad=True)

    def run(*values):
        return tg.apply(op, *values, **options)

    out = run(*tensors)
    has_variables = any(getattr(operand, "requires_grad", False) for operand in tensors)
    assert out.requires_grad == (has_variables and out.is_floating_point())
    if out.requires_grad and out.dtype is tg.float64:
        assert gradcheck(run, tensors, **TOLERANCES)
        assert gradgradcheck(run, tensors, **TOLERANCES)


@parametrize_ops
@given(data=st.data())
def test_inputs_are_unchanged_and_only_views_alias_them(op, data):
    inputs, options = data.draw(CASES[op])
    before = [np.copy(operand) for operand in inputs]
    out = tg.apply(op, *as_tensors(inputs), **options).numpy()
    for operand, original in zip(inputs, before):
        np.testing.assert_array_equal(operand, original)
        assert op.view or not np.shares_memory(out, operand)


@parametrize_ops
@given(data=st.data())
def test_shape_rule_matches_forward(op, data):
    inputs, options = data.draw(CASES[op])
    expected = np.shape(op.forward(*inputs, **options))
    assert ops.infer_shape(op, [np.shape(operand) for operand in inputs], options) == expected


def make_input():
    return tg.tensor([0.3, -1.2], dtype=tg.float64, requires_grad=True)


def test_gradcheck_detects_a_slightly_wrong_rule():
    wrong = tg.Op("wrong", np.sin, lambda grad, out, x: grad * x.cos() * 1.005)
    with pytest.raises(GradcheckError, match=r"0\.96011.* by autograd and 0\.95533.* by finite"):
        gradcheck(lambda x: tg.apply(wrong, x), make_input())
    assert not gradcheck(lambda x: tg.apply(wrong, x), make_input(), raise_exception=False)


def test_gradcheck_detects_a_rule_that_is_right_only_to_first_order():
    first_order_only = tg.Op("shallow", np.sin, lambda grad, out, x: grad * x.detach().cos())
    assert gradcheck(lambda x: tg.apply(first_order_only, x), make_input())
    with pytest.raises(GradcheckError):
        gradgradcheck(lambda x: tg.apply(first_order_only, x), make_input())


def test_gradcheck_rejects_float32():
    with pytest.raises(ValueError, match="float64"):
        gradcheck(tg.sin, tg.ones(2, requires_grad=True))


def test_check_range_includes_its_bounds_and_passes_nan():
    def check_values(*values):
        options = {"low": 0, "high": 1, "ignore": -7, "message": "found {value}"}
        return tg.apply(ops.check_range, tg.tensor(values), **options).numpy()

    np.testing.assert_array_equal(check_values(0.0, 1.0, np.nan, -7.0), [0, 1, np.nan, -7])
    with pytest.raises(RuntimeError, match=r"found 1\.5"):
        check_values(0.0, 1.5, 2.0)
    with pytest.raises(IndexError, match="found -1"):
        check_values(-7, -1)
