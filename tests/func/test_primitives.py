"""Every primitive's batching rule against a loop, and its jvp against finite differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.ops.cases import CASES, as_tensors
from tinygrad_mlp import func, ops

parametrize_ops = pytest.mark.parametrize("op", ops.PRIMITIVES, ids=lambda op: op.name)


def make_examples(array, count):
    """`count` different arrays in the domain of the op: scaled floats, or shuffled indices."""
    rng = np.random.default_rng(count)
    if array.dtype.kind == "f":
        return np.stack([array * (1 - 1e-3 * index) for index in range(count)])
    return np.stack([rng.permutation(array.ravel()).reshape(array.shape) for _ in range(count)])


def map_by_loop(function, in_dims):
    def call_for_each_example(*args):
        count = next(x.shape[dim] for x, dim in zip(args, in_dims) if dim is not None)
        examples = (
            [x if dim is None else x.unbind(dim)[index] for x, dim in zip(args, in_dims)]
            for index in range(count)
        )
        return tg.stack([function(*example) for example in examples])

    return call_for_each_example


@parametrize_ops
@settings(max_examples=12)
@given(data=st.data())
def test_batching_rule_and_its_gradient_match_a_loop(op, data):
    inputs, options = data.draw(CASES[op])
    indices = [index for index, operand in enumerate(inputs) if isinstance(operand, np.ndarray)]
    if not indices:
        return
    inputs = list(inputs)
    vectorized = looped = lambda *args: tg.apply(op, *args, **options)
    for count in data.draw(st.sampled_from([[3], [1], [2, 3]])):  # two counts nest
        in_dims = [None] * len(inputs)
        for index in data.draw(st.sets(st.sampled_from(indices), min_size=1)):
            in_dims[index] = dim = data.draw(st.sampled_from([0, -1]))
            inputs[index] = np.moveaxis(make_examples(inputs[index], count), 0, dim)
        vectorized, looped = func.vmap(vectorized, tuple(in_dims)), map_by_loop(looped, in_dims)
    tensors = as_tensors(inputs, requires_grad=True)
    actual, expected = vectorized(*tensors), looped(*tensors)
    assert (actual.dtype, actual.requires_grad) == (expected.dtype, expected.requires_grad)
    pairs = [(actual, expected)]
    if expected.requires_grad:
        variables = [x for x in tensors if getattr(x, "requires_grad", False)]
        seed = tg.randn(expected.shape, dtype=expected.dtype)
        pairs += zip(*(tg.autograd.grad(out, variables, seed) for out in (actual, expected)))
    for actual, expected in pairs:
        np.testing.assert_allclose(actual.detach(), expected.detach(), 1e-6, 1e-9, strict=True)


@parametrize_ops
@settings(max_examples=8)
@given(data=st.data())
def test_jvp_matches_finite_differences(op, data):
    inputs, options = data.draw(CASES[op])
    tensors = as_tensors(inputs)
    primals = {i: x for i, x in enumerate(tensors) if getattr(x, "dtype", None) is tg.float64}

    def run_op(variables):
        return tg.apply(op, *(variables.get(i, x) for i, x in enumerate(tensors)), **options)

    if not primals or run_op(primals).dtype is not tg.float64:
        return
    tangents = {i: tg.randn(x.shape, dtype=tg.float64) for i, x in primals.items()}
    after, before = (
        run_op({i: x + step * tangents[i] for i, x in primals.items()}) for step in (1e-6, -1e-6)
    )
    actual = func.jvp(run_op, (primals,), (tangents,))[1]
    np.testing.assert_allclose(actual, (after - before) / 2e-6, 1e-5, 1e-6, strict=True)
