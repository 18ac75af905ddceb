"""The fast paths of eager execution give the same results as the general ones."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import ops
from tinygrad_mlp.core import sort_topologically


def test_a_gradient_is_copied_if_anything_else_can_reach_it():
    a, b, c, d, e = leaves = [tg.zeros(2, requires_grad=True) for _ in range(5)]
    hook_results, seed = [], tg.ones(2)
    c.register_hook(hook_results.append)
    d.register_hook(lambda grad: hook_results.append(grad.numpy()))
    ((a + b) * 2 + c * 3 + d * 4 + e).backward(seed)
    for leaf in leaves:
        leaf.grad += 10
    assert [leaf.grad[0].item() for leaf in leaves] == [12, 12, 13, 14, 11]
    assert sorted(item[0].item() for item in [seed, *hook_results]) == [1, 3, 4]


@pytest.mark.parametrize("split_rows", [list, tg.unbind, lambda x: x.split(1)])
def test_the_backward_pass_of_many_views_is_not_quadratic(split_rows):
    x = tg.zeros(1000, 2, requires_grad=True)
    loss = tg.cat([row.flatten() * i for i, row in enumerate(split_rows(x))]).sum()
    views = [node for node in sort_topologically([loss.grad_fn]) if node.op is ops.slice]
    assert sum(node.values[1].size for node in views) < 40 * x.numel()
    loss.backward()
    assert x.grad.tolist() == [[i, i] for i in range(1000)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [3, 8, 37, 70])
def test_kernels_for_large_tensors_agree_with_numpy(width, dtype):
    a = np.random.default_rng(0).normal(size=(12_001, width)).astype(dtype)
    x, row, column = map(tg.from_numpy, (a, a[0], a[:, :1]))
    pairs = [
        (x.T.tanh(), np.tanh(a.T)),
        (x.sigmoid(), 1 / (1 + np.exp(-a))),
        (x - row, a - a[0]),
        (x / column, a / a[:, :1]),
        (x.sum(0) / 100, a.sum(0, "f8") / 100),
        (x.relu() + x.sign() + x.T.exp().T, np.maximum(a, 0) + np.sign(a) + np.exp(a)),
        (x * column.expand(x.shape), a * a[:, :1]),
        (column @ row[None], a[:, :1] * a[0]),
        (x.amax(1, True), a.max(1, keepdims=True)),
        (x.amax((0, 1), True), a.max(keepdims=True)),
        (x.mean(), a.mean(dtype="f8")),
        (x.maximum(-1).minimum(0.5).expm1(), np.expm1(a.clip(-1, 0.5))),
        (x.where(x > 0, x[0, 0].expand(x.shape)), np.where(a > 0, a, a[0, 0])),
        (x.new_ones(()).where(x > 0, 0.1), np.where(a > 0, 1, 0.1)),
        (x.where(x > 1, -x), np.where(a > 1, a, -a)),
        (x.T.masked_fill(x.T < 0, 2), np.where(a.T < 0, 2, a.T)),
        (tg.nn.functional.linear(x, x[:width], row), a @ a[:width].T + a[0]),
    ]
    for actual, expected in pairs:
        assert actual.dtype.name == dtype
        np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod"])
@pytest.mark.parametrize("special_value", [1.0, 0.0, 1e-20, np.inf, np.nan])
def test_large_float32_divisions_are_exact(name, special_value):
    rng = np.random.default_rng(0)
    y = rng.uniform(0.1, 3, 4000).astype("f4") * rng.choice([-1, 1], 4000).astype("f4")
    x = y * rng.integers(-9999, 9999, 4000).astype("f4")  # within rounding of a multiple
    y[0] = special_value
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x, y)
    actual = getattr(tg, name)(tg.tensor(x), tg.tensor(y))
    np.testing.assert_array_equal(actual.numpy(), expected)


@pytest.mark.parametrize("low", [0, -30], ids=["from the start", "from the end"])
@pytest.mark.parametrize(("row_shape", "count"), [((), 1), ((), 2), ((3,), 2), ((2, 300), 1)])
def test_many_indices_read_write_and_add_up_as_in_numpy(row_shape, count, low):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(30,) * count + row_shape).repeat(20, 0)
    indices = tuple(rng.integers(low, 30, shape) for shape in [(40, 20), (20,)][:count])
    x, weights = tg.tensor(a, requires_grad=True), rng.normal(size=a[indices].shape)
    taken = x[tuple(map(tg.tensor, indices))]
    taken.backward(tg.tensor(weights))
    np.add.at(expected := np.zeros_like(a), indices, weights)
    np.testing.assert_array_equal(taken.detach(), a[indices])
    np.testing.assert_array_equal(x.grad, expected)
    written = x.clone()
    written[tuple(map(tg.tensor, indices))] = taken * 2
    a[indices] *= 2
    np.testing.assert_array_equal(written.detach(), a)
    with pytest.raises(IndexError):
        x[tuple(tg.tensor(item) + 600 for item in indices)]


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2])
def test_a_stack_is_a_tensor_of_its_own(dim):
    a = np.arange(24.0).reshape(2, 3, 4)
    with tg.no_grad():
        stacked = tg.stack([tg.tensor(item).T for item in a], dim)
    np.testing.assert_array_equal(stacked, np.stack([item.T for item in a], dim))
    stacked *= (scale := tg.tensor(2.0, dtype=tg.float64, requires_grad=True))
    stacked.sum().backward()
    assert scale.grad == a.sum()
