"""Every primitive can be deferred, and sequences that differ in one detail are told apart."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.ops.cases import CASES, as_tensors
from tinygrad_mlp import ops
from tinygrad_mlp.runtime.eager_kernels import KernelInterpreter

pytestmark = pytest.mark.usefixtures("low_thresholds")


@pytest.mark.parametrize("op", [op for op in ops.PRIMITIVES if op.grad], ids=lambda op: op.name)
@settings(max_examples=8)
@given(data=st.data())
def test_deferred_gradient_matches_eager_on_new_values(op, data):
    arrays, options = data.draw(CASES[op])

    def compute_gradients(scale):
        scaled = [np.asarray(a * scale) if getattr(a, "dtype", 0) == "f8" else a for a in arrays]
        inputs = as_tensors(scaled, requires_grad=True)
        loss = (tg.apply(op, *inputs, **options).double() ** 2).sum()
        if loss.requires_grad:
            loss.backward()
        return [loss, *(x.grad for x in inputs if getattr(x, "grad", None) is not None)]

    for scale in (1, 0.9, 0.95):
        with KernelInterpreter():
            expected = compute_gradients(scale)
        for pair in zip(compute_gradients(scale), expected, strict=True):
            np.testing.assert_allclose(*(x.detach().numpy() for x in pair), rtol=1e-6, atol=1e-9)


def test_sequences_that_differ_in_a_number_an_option_or_an_operand_are_distinguished():
    def compute_gradient(function):
        a, b = (tg.tensor([[1.0, 2.0], [3.0, 5.0]], requires_grad=True) for _ in range(2))
        (function(a, b) + (a + b).sum() * 0).backward()
        return a.grad.tolist()

    for _ in range(3):
        assert compute_gradient(lambda a, b: (a * 2).sum()) == [[2, 2], [2, 2]]
        assert compute_gradient(lambda a, b: (a * 3).sum()) == [[3, 3], [3, 3]]
        assert compute_gradient(lambda a, b: a.amax(0).sum()) == [[0, 0], [1, 1]]
        assert compute_gradient(lambda a, b: a.amax(1).sum()) == [[0, 1], [0, 1]]
        assert compute_gradient(lambda a, b: (a * a).sum()) == [[2, 4], [6, 10]]
        assert compute_gradient(lambda a, b: (a * b).sum()) == [[1, 2], [3, 5]]
        assert compute_gradient(lambda a, b: (a * a.detach()).sum()) == [[1, 2], [3, 5]]
    assert "backward passes" in tg.explain_deferred_execution()


def test_recorded_sequence_still_runs_hooks_and_detects_a_write():
    x = tg.ones(2, requires_grad=True)
    for _ in range(2):
        x.exp().sum().backward()
    y = x.exp()
    loss = y.sum()
    y.detach().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    x.grad = None
    x.register_hook(lambda grad: grad * 0)
    x.exp().sum().backward()
    assert x.grad.tolist() == [0, 0]
