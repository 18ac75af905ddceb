"""One program serves a range of row counts, or the function is specialized on each of them.

Results are compared with eager code. `conftest` poisons the arenas, tensors are next to guard
pages, and the padding rows hold NaN and invalid indices. GRAPHS sets the number of seeds.
"""

import contextlib
import functools
import operator
import os
import random

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.compiler.differential import add_guard_page, assert_close
from tests.compiler.test_random_graphs import rng  # noqa: F401
from tinygrad_mlp import nn, optim
from tinygrad_mlp.distributions import Categorical
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.tracing.row_padding import get_row_range
from tinygrad_mlp.utils.data import SequentialSampler, TensorDataset

SEEDS = range(int(os.environ.get("GRAPHS", 40)))


def make_batch(row_count, width, dtype=tg.float64):
    x, labels = tg.randn(row_count, width, dtype=dtype), tg.randint(width, (row_count,))
    return add_guard_page(x, True), add_guard_page(labels, True)


def poison_padding(compiled, capacity, width, dtype=tg.float64):
    with contextlib.suppress(IndexError):
        compiled(tg.full((capacity, width), tg.nan, dtype=dtype), tg.full((capacity,), 10**6))


def test_row_ranges_partition_the_row_counts():
    for row_count in range(2, 3000):
        row_range = get_row_range(row_count)
        assert row_count in row_range
        assert get_row_range(row_range[0]) == get_row_range(row_range[-1]) == row_range
        assert row_range[-1] <= max(16, 2 * row_count)


def list_operations(width, make_leaf):
    """Return operations that keep the shape of `x`: those that allow padding, then the rest."""
    weight, bias, table = make_leaf(width, width), make_leaf(width), make_leaf(width, width)
    supported = [
        lambda x, y: x.tanh() * bias,
        lambda x, y: (x * x + 1).log(),
        lambda x, y: F.linear(x, weight, bias).tanh(),
        lambda x, y: (weight @ x.T).T / width,
        lambda x, y: x - x.mean(0),
        lambda x, y: x * x.mean() + x.sum(1, keepdim=True).tanh(),
        lambda x, y: x / (x.var(0) + 1).sqrt(),
        lambda x, y: x - x.amax(0) + x.amin(),
        lambda x, y: x + x.round().argmax(0).to(x.dtype) / 100,  # ties are exact
        lambda x, y: x * (x > 1).any(0) + (x > -1).all(0),
        lambda x, y: x.softmax(0) + x.log_softmax(1),
        lambda x, y: x @ (x.T @ x).tanh() / width,
        lambda x, y: (x @ x.T).softmax(1) @ x,
        lambda x, y: x + table[y],
        lambda x, y: x - x.gather(1, y[:, None]) / 2,
        lambda x, y: x * F.cross_entropy(x, y),
        lambda x, y: x + F.one_hot(y, width),
        lambda x, y: x + table.index_add(0, y, x).tanh().mean(0),
        lambda x, y: x.scatter(1, y[:, None], 0.5),
        lambda x, y: tg.cat([x[:, 1:], x[:, :1]], 1),
        lambda x, y: tg.stack([x, x.sin()], 1).mean(1),
        lambda x, y: x.cumsum(1).tanh() + x.flip(1),
        lambda x, y: x.clone().mul_(tg.ones_like(x).sum(0).sqrt().reciprocal()),
        lambda x, y: x.reshape(-1, 1, width).flatten(1),
    ]
    unsupported = [
        lambda x, y: x.flip(0),
        lambda x, y: x + x[-1],
        lambda x, y: x + x[1:].sum(0).tanh() if x.shape[0] > 1 else x,
        lambda x, y: x.cumsum(0).tanh(),
        lambda x, y: x + x.reshape(width, -1).mean(1),
        lambda x, y: x + x.round().T.argmax().to(x.dtype) / 100,
        lambda x, y: x + x[(y > 0).long() * -1],
        lambda x, y: x.sort(0).values,
        lambda x, y: x + tg.cat([x, x]).mean(0),
    ]
    return supported, unsupported


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_over_row_counts(rng):  # noqa: F811
    width, leaves = rng.choice([2, 3, 8, 9, 16, 17, 33]), []

    def make_leaf(*shape):
        leaf = tg.randn(shape, dtype=tg.float64, requires_grad=True)
        leaves.append(add_guard_page(leaf, rng.random() < 0.8))
        return leaf

    scale = make_leaf(width)
    supported, unsupported = list_operations(width, make_leaf)
    operations = rng.choices(supported, k=rng.randint(2, 6))
    if is_static := rng.random() < 0.25:
        operations.insert(rng.randrange(len(operations)), rng.choice(unsupported))

    def run_program(x, labels):
        x = x * scale
        for operation in operations:
            x = operation(x, labels)
        loss = (x**2).mean()
        grads = tg.autograd.grad(loss, leaves, allow_unused=True)
        return [loss.detach(), x.detach().T, *[grad for grad in grads if grad is not None]]

    compiled = tg.compile(run_program, dynamic=True)
    row_range = get_row_range(rng.choice([2, 2, 17, 33, 100, 300]))
    row_counts = [row_range[0], row_range[-1], *rng.sample(row_range, 12)]
    for row_count in [*rng.sample(row_counts, len(row_counts)), 1]:
        batch = make_batch(row_count, width)
        for actual, expected in zip(compiled(*batch), run_program(*batch), strict=True):
            assert actual.shape == expected.shape
            np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-7, atol=1e-9)
        if not is_static:
            poison_padding(compiled, row_range[-1], width)
    assert bool(compiled.static_reason) == is_static, compiled.static_reason
    if not is_static:
        assert compiled.traces + compiled.untraced_calls == 2  # the range, and one row


def compute_policy_loss(logits, actions):
    returns = logits.detach().sum(1).sin()
    advantages = (returns - returns.mean()) / (returns.std() + 1)
    return -(Categorical(logits=logits).log_prob(actions) * advantages).sum()


def make_training_step(loss_function, dtype):
    tg.manual_seed(0)
    layers = nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).to(dtype)
    optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.5)

    def step(x, labels):
        optimizer.zero_grad()
        loss = loss_function(logits := model(x), labels)
        loss.backward()
        optimizer.step()
        return loss, (logits.argmax(1) == labels).float().mean()

    return model, step


@pytest.mark.parametrize("dtype", [tg.float32, tg.float64])
@pytest.mark.parametrize("loss_function", [F.cross_entropy, compute_policy_loss])
def test_training_matches_eager_at_every_row_count(loss_function, dtype):
    eager_model, eager_step = make_training_step(loss_function, dtype)
    model, step = make_training_step(loss_function, dtype)
    compiled = tg.compile(step, dynamic=True)
    for row_count in random.Random(0).sample(range(4, 65), 61):
        batch = make_batch(row_count, 3, dtype)
        for actual, expected in zip(compiled(*batch), eager_step(*batch), strict=True):
            assert_close(actual, expected, scale=20)
    assert (compiled.traces, compiled.untraced_calls, compiled.static_reason) == (3, 0, None)
    for name, expected in eager_model.state_dict().items():
        assert_close(model.state_dict()[name], expected, scale=20)


def test_invalid_label_raises_and_does_not_affect_shorter_batches():
    compute_loss = tg.compile(F.cross_entropy, dynamic=True)
    x, labels = make_batch(9, 3)
    compute_loss(x, labels)
    labels[8] = 3
    with pytest.raises(IndexError, match="Label 3 is out of range"):
        compute_loss(x, labels)
    assert_close(compute_loss(x[:8], labels[:8]), F.cross_entropy(x[:8], labels[:8]))
    assert compute_loss.traces == 1


SEVEN_ROWS = tg.ones(7, 2, dtype=tg.float64)


def add_if_compatible(x):
    try:
        return x + SEVEN_ROWS
    except RuntimeError:
        return x


def match_shape(x):
    match x:
        case tg.Tensor(shape=(7, _)):
            return -x
    return x


SIZE_READERS = {
    "len": lambda x: len(x),
    "shape": lambda x: x.shape[0],
    "shape of a result": lambda x: (x * 2).detach().shape[0],
    "size": lambda x: x.size(0),
    "numel": lambda x: tg.numel(x) // 2,
    "stride": lambda x: x.T.contiguous().stride(0),
    "getattr": lambda x: getattr(x, "sha" + "pe")[0],
    "attrgetter": lambda x: operator.attrgetter("shape")(x)[0],
    "map": lambda x: sum(map(len, [x])),
    "numpy": lambda x: np.shape(x)[0],
    "iteration": lambda x: sum(1 for _ in x),
    "unbind": lambda x: len(x.unbind()),
    "split": lambda x: len(x.split(1)),
    "dataset": lambda x: len(TensorDataset(x)),
    "sampler": lambda x: sum(1 for _ in SequentialSampler(x)),
    "distribution": lambda x: Categorical(logits=x).batch_shape[0],
}
STATIC_FUNCTIONS = (
    {
        name: lambda x, read_size=read_size: x * (2 if read_size(x) == 7 else 1)
        for name, read_size in SIZE_READERS.items()
    }
    | {
        "exception": add_if_compatible,
        "match": match_shape,
        "returned size": len,
        "roll": lambda x: x.roll(144, 0),  # the identity for 2, 9 and 16 rows
        "partial": functools.partial(tg.roll, shifts=144, dims=0),
        "threshold": lambda x: x[:10].sum(0),
        "dropout": lambda x: F.dropout(x, 0.5),
        "pooled variance": lambda x: x.var(),
        "write to an argument": lambda x: x.mul_(2),
        "integer division": lambda x: 12 // (x.long().abs() + 1),
    }
)


@pytest.mark.parametrize("name", STATIC_FUNCTIONS)
def test_untracked_use_of_the_row_count_is_specialized(name):
    function = STATIC_FUNCTIONS[name]
    compiled = tg.compile(function, dynamic=True)
    for row_count in (5, 7, 12):
        x, results = make_batch(row_count, 2)[0], []
        for call in (compiled, function):
            tg.manual_seed(row_count)
            results.append(tg.as_tensor(call(x.clone())))
        assert_close(*results)
    assert compiled.static_reason


@pytest.mark.parametrize("dynamic", [None, False])
def test_row_counts_are_generalized_once_they_have_varied(dynamic):
    model, x = nn.Linear(3, 2), tg.randn(128, 3)
    compiled = tg.compile(model, dynamic=dynamic)
    with tg.no_grad():
        for call_index in range(640):
            rows = x[: 65 + call_index % 64]
            assert_close(compiled(rows), model(rows))
    function = compiled.compiled
    assert (function.traces, function.untraced_calls) == ((4, 300) if dynamic is None else (3, 610))


def test_arrays_floats_and_unpadded_tensors_are_inputs():
    @tg.compile(dynamic=True)
    def compute_mean(array, offset, scale):
        return (tg.from_numpy(array) + offset).mean(0) * scale

    for row_count in range(3, 17):
        array, offset = np.random.default_rng(row_count).random((row_count, 2)), tg.randn(2)
        expected = (array + offset.numpy()).mean(0) * (row_count / 2)
        np.testing.assert_allclose(compute_mean(array, offset, row_count / 2).numpy(), expected)
    assert (compute_mean.traces, compute_mean.static_reason) == (1, None)
