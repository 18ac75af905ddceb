"""Random programs give the same results eagerly and compiled.

Sizes are drawn around the vector widths. Some runs lower the thresholds for tiles and threads, so
that small tensors take the code paths of large ones. Each tensor is next to a guard page, and
`conftest` poisons the arenas. The environment variable GRAPHS sets the number of seeds,
SPECIALIZED_GRAPHS the number that use sequence kernels, and VECTOR_BYTES another vector width.
"""

import copy
import itertools
import os
import random

import pytest

import tinygrad_mlp as tg
from tests.compiler.differential import (
    add_guard_page,
    assert_close,
    assert_engine_agrees,
    assert_fusion_preserves_bits,
)
from tinygrad_mlp import nn, optim
from tinygrad_mlp.compiler import cost_model
from tinygrad_mlp.kernels import instruction, native, registry
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.runtime import specialization

SEEDS = range(int(os.environ.get("GRAPHS", 150)))
FUSION_SEEDS = SEEDS[: len(SEEDS) // 18]  # each of these generates kernels
SPECIALIZED_GRAPHS = int(os.environ.get("SPECIALIZED_GRAPHS", 1))
VECTOR_BYTES = int(os.environ.get("VECTOR_BYTES", 0))
SIZES = [1, 1, 2, 3, 4, 7, 8, 9, 16, 17, 30, 33, 49, 64, 97, 130]


@pytest.fixture
def rng(seed, monkeypatch):
    rng = random.Random(seed)
    tg.manual_seed(seed)
    if rng.random() < 0.6:
        monkeypatch.setattr(cost_model, "MIN_CYCLES_PER_THREAD", rng.choice([1, 100]))
        monkeypatch.setattr(cost_model, "BATCH_TILE_BYTES", 1)
        monkeypatch.setattr(cost_model, "MAX_CACHED_WEIGHT_BYTES", 0 if seed % 3 == 0 else 2**18)
        monkeypatch.setattr(cost_model, "PARAMETER_TILE_SIZE", rng.choice([8, 100]))
    if VECTOR_BYTES:
        monkeypatch.setattr(instruction, "get_vector_bytes", lambda: VECTOR_BYTES)
    if seed < SPECIALIZED_GRAPHS:  # a hot program then compiles its sequence kernels at once
        monkeypatch.setattr(native, "are_kernels_cached", lambda *_: True)
        monkeypatch.setattr(specialization, "MAX_CYCLES_PER_INSTRUCTION", 10**9)
    thread_count = tg.get_num_threads()
    tg.set_num_threads(rng.choice([1, 2, 3]))
    yield rng
    tg.set_num_threads(thread_count)


def write_into_clone(x, y):
    out = x.clone()
    out[..., 0] = y[..., -1]
    out *= y
    return out


def list_operations(rng, x, make_leaf, values):
    """Return operations on `x`, as functions of `x` and of the list of earlier values."""
    shape, dim = x.shape, rng.randrange(x.ndim)
    size = shape[dim]
    peer = rng.choice([i for i, value in enumerate(values) if value.shape == shape])
    other = make_leaf(*[rng.choice([n, 1]) for n in shape[rng.randrange(x.ndim) :]])
    width = rng.choice(SIZES)
    weight, bias, left = (
        make_leaf(width, shape[-1]),
        make_leaf(width),
        make_leaf(width, shape[-min(x.ndim, 2)]),
    )
    rows, order = tg.randint(-size, size, (width,)), rng.sample(range(x.ndim), x.ndim)
    keepdim, prefix = rng.random() < 0.5 or x.ndim == 1, (slice(None),) * dim
    return [
        lambda x, _: x.tanh(),
        lambda x, _: x.sigmoid() - 0.5,
        lambda x, _: (x * x + 1).log() * 0.3 + 1,
        lambda x, _: (x * 0.7).erf() + x.sin(),
        lambda x, _: x + other,
        lambda x, _: other - x * other,
        lambda x, _: x / (other.abs() + 1),
        lambda x, _: x.where(other > 0, -x * 2),
        lambda x, values: x * values[peer].tanh() + values[peer],
        lambda x, values: write_into_clone(x, values[peer].tanh()),
        lambda x, values: tg.cat([x, values[peer]], dim) if size < 70 else x,
        lambda x, _: F.linear(x, weight, bias) / shape[-1] ** 0.5,
        lambda x, _: F.linear(x, weight, bias).tanh(),
        lambda x, _: x @ weight.T / shape[-1],
        lambda x, _: left @ x / left.shape[1],
        lambda x, values: x @ values[peer].mT / shape[-1] if x.ndim > 1 else x,
        lambda x, _: x.mean(dim, keepdim),
        lambda x, _: x - x.mean(dim, True),
        lambda x, _: x - x.detach().amax(),
        lambda x, _: x.log_softmax(dim),
        lambda x, _: x.permute(order),
        lambda x, _: x.reshape([shape[d] for d in order]),
        lambda x, _: x.flatten() if x.numel() < 300 else x,
        lambda x, _: x[(*prefix, slice(size // 3, None, 2 - keepdim))],
        lambda x, _: x[(*prefix, slice(None, None, -1))],
        lambda x, _: x[(*prefix, rows)],
        lambda x, _: x.unsqueeze(0).expand(3, *shape) if x.ndim < 3 and x.numel() < 2000 else x,
        lambda x, _: F.dropout(x, 0.3),
    ]


def make_random_program(rng, dtype):
    leaves = []

    def make_leaf(*shape):
        leaves.append(
            add_guard_page(tg.randn(shape, dtype=dtype, requires_grad=True), rng.random() < 0.8)
        )
        return leaves[-1]

    values, steps = [make_leaf(rng.choice(SIZES), rng.choice(SIZES))], []
    for _ in range(rng.randint(2, 9)):
        source = max(rng.randrange(len(values)) for _ in range(3))
        steps.append((source, rng.choice(list_operations(rng, values[source], make_leaf, values))))
        values.append(steps[-1][1](values[source], values))
    output_index = rng.randrange(len(values))

    def run_program():
        values = [leaves[0]]
        for source, operation in steps:
            values.append(operation(values[source], values))
        loss = (values[-1] ** 2).mean() + values[output_index].tanh().mean()
        return [loss, values[output_index], *tg.autograd.grad(loss, leaves, allow_unused=True)]

    return run_program


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_and_its_gradients(rng):
    assert_engine_agrees(make_random_program(rng, rng.choice([tg.float32, tg.float64])), scale=20)


@pytest.fixture
def fusion_dtype(seed, monkeypatch):
    """Cycle through 4, 8 and 16 lanes of float32 and 2 of float64, and return the dtype."""
    vector_bytes = VECTOR_BYTES or (16, 32, 64, 16)[seed % 4]
    monkeypatch.setattr(instruction, "get_vector_bytes", lambda: vector_bytes)
    return tg.float64 if seed % 4 == 3 else tg.float32


@pytest.mark.parametrize("seed", FUSION_SEEDS)
def test_fusion_preserves_the_bits_of_a_random_graph(rng, fusion_dtype):
    assert_fusion_preserves_bits(make_random_program(rng, fusion_dtype))


@pytest.mark.parametrize("seed", FUSION_SEEDS)
def test_fusion_preserves_the_bits_of_random_elementwise_updates(rng, fusion_dtype):
    """The graph has every kind of operand, shared values, several outputs and in-place stores."""
    rows, columns = rng.choice(SIZES), rng.choice(SIZES)
    shapes = [(rows, columns)] * 3 + [(columns,), (rows, 1), ()]
    leaves = [add_guard_page(tg.randn(s, dtype=fusion_dtype), rng.random() < 0.8) for s in shapes]
    leaves[1][0, -1] = rng.choice([0, 1e-40, 1e7, float("inf"), float("nan")])
    names = rng.choices([*registry.UNARY_OPS[1:], *registry.BINARY_OPS * 2], k=16)
    steps = [(name, -rng.randint(1, 2), rng.randrange(6 + n)) for n, name in enumerate(names)]

    def update_leaves():
        values = leaves[::-1]
        for name, first, second in steps:
            others = [values[second]] * (registry.ARITY[name] - 1)
            result = getattr(values[first], name)(*others)
            is_mask = result.dtype == tg.bool
            values.append(values[first].where(result, values[second]) if is_mask else result)
        leaves[0].copy_(leaves[0] * 0.5 + values[-1])
        leaves[2].sub_(values[-3])
        return values[8::4]

    assert "fused" in str(assert_fusion_preserves_bits(update_leaves, leaves))


def list_sequence_layers(rng, width, make_leaf):
    """Return shape-preserving layers on (batch, token, width), as functions of two such inputs."""
    head_count = rng.choice([count for count in (1, 2, 3) if width % count == 0])
    weight, bias, scale = make_leaf(width, width), make_leaf(width), make_leaf(20, width)
    stacked_weights, dim = make_leaf(20, width, width), rng.randrange(2)

    def attend(x, y):
        query, key = (z.unflatten(2, (head_count, -1)).transpose(1, 2) for z in (x, y))
        return ((query @ key.mT / width).softmax(-1) @ key).transpose(1, 2).flatten(2)

    def apply_per_token(x, y):
        return tg.einsum("bti,tio->bto", x, stacked_weights[: x.shape[1]]) / width

    return [
        attend,
        apply_per_token,
        lambda x, y: F.linear(x, weight, bias).tanh(),
        lambda x, y: x @ weight / width + y,
        lambda x, y: x * scale[: x.shape[1]],
        lambda x, y: F.layer_norm(x, (width,), bias, eps=1.0),
        lambda x, y: x.flatten(0, 1).log_softmax(dim).view_as(x),
        lambda x, y: x.flatten(1).softmax(1).view_as(x),
        lambda x, y: tg.cat([x[..., 1:], y[..., :1]], -1),
        lambda x, y: x + (x.mT @ y.mean(2, keepdim=True)).mT / x.shape[1],
        lambda x, y: F.dropout(x, 0.3),
    ]


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_random_sequence_model_and_its_gradients(rng):
    leaves = []

    def make_leaf(*shape):
        leaves.append(add_guard_page(tg.randn(shape, requires_grad=True), rng.random() < 0.8))
        return leaves[-1]

    width = rng.choice([2, 3, 6, 8, 17, 36, 132])
    x = make_leaf(rng.choice(SIZES[1:-2]), rng.choice([2, 3, 8, 11, 20]), width)
    layers = rng.choices(list_sequence_layers(rng, width, make_leaf), k=rng.randint(2, 5))

    def run_program():
        values = [x, x]
        for layer in layers:
            values.append(layer(values[-1], values[-2]))
        loss = (values[-1] ** 2).sum()
        return [loss, values[3], *tg.autograd.grad(loss, leaves, allow_unused=True)]

    assert_engine_agrees(run_program, scale=20)


DTYPES = [tg.bool, tg.uint8, tg.int32, tg.int64, tg.float32, tg.float64]


def make_state(rng, shape):
    """Return a tensor of a random dtype. Its values are whole, so float arithmetic is exact."""
    dtype = rng.choice(DTYPES)
    limits = {tg.bool: 2, tg.uint8: 256, tg.int32: 2**31, tg.int64: rng.choice([9, 2**25, 2**62])}
    high = limits.get(dtype, 100)
    values = tg.randint(0 if dtype in (tg.bool, tg.uint8) else -high, high, shape).to(dtype)
    return add_guard_page(values, rng.random() < 0.8)


def choose_view(rng):
    """Return a function of a square matrix and a 0-d index tensor that gives a view of it."""
    return rng.choice(
        [
            lambda x, index: x,
            lambda x, index: x.T,
            lambda x, index: x[index],
            lambda x, index: x[:, index],
            lambda x, index: x.T[index],
            lambda x, index: x[index][::2],
            lambda x, index: x[index, index],
            lambda x, index: x[1:],
            lambda x, index: x[::2, 1:],
            lambda x, index: x[-1],
            lambda x, index: x.diagonal(),
            lambda x, index: x.view(-1)[1:-1],
        ]
    )


def choose_expression(rng):
    """Return a function of two square matrices and an index vector that gives a matrix."""
    scalar, dtype = rng.choice([True, 0, 1, 3, 200]), rng.choice(DTYPES)
    return rng.choice(
        [
            lambda x, y, rows: x,
            lambda x, y, rows: x + y,
            lambda x, y, rows: x * scalar,
            lambda x, y, rows: x < y.T,
            lambda x, y, rows: x == scalar,
            lambda x, y, rows: x.maximum(y),
            lambda x, y, rows: x.where(y > scalar, y),
            lambda x, y, rows: x.masked_fill(x != y, scalar),
            lambda x, y, rows: x.to(dtype),
            lambda x, y, rows: x[rows],
            lambda x, y, rows: y[rows, rows].expand_as(x),
            lambda x, y, rows: tg.cat([x[1:], y[:1]]),
            lambda x, y, rows: (x >= y).sum(0).expand_as(x),
            lambda x, y, rows: x.amax(1, keepdim=True).expand_as(x),
            lambda x, y, rows: x.double().argmax(0).expand_as(x),
        ]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_random_writes_through_views_in_mixed_dtypes(rng):
    size = rng.choice([2, 3, 8, 9, 17, 33])
    states = [make_state(rng, (size, size)) for _ in range(3)]
    steps = [
        (rng.choices(range(4), k=3), choose_expression(rng), choose_view(rng), rng.randrange(3))
        for _ in range(rng.randint(1, 6))
    ]

    def run_program(tensors, index, rows):
        tensors, results = [*tensors, tensors[0].clone()], []
        for (target, first, second), compute, get_view, write_kind in steps:
            view = get_view(tensors[target], index)
            result = compute(tensors[first], tensors[second], rows).clone()
            source = get_view(result, index).to(view.dtype)
            if write_kind == 0:
                view.copy_(source)
            elif write_kind == 1:
                view += source
            else:
                tensors[target][index] = result[index].to(view.dtype)
            results += [result, view.clone()]
        return results

    eager_states = [state.clone() for state in states]
    compiled = tg.compile(lambda index, rows: run_program(states, index, rows))
    for _ in range(3):
        index, rows = tg.randint(-size, size, ()), tg.randint(-size, size, (size,))
        expected = [*run_program(eager_states, index, rows), *eager_states]
        for pair in zip([*compiled(index, rows), *states], expected, strict=True):
            assert_close(*pair, scale=0)
    assert compiled.traces == 1


class RandomNetwork(nn.Module):
    """Random layers, with skip connections, tied weights and batch_size statistics."""

    def __init__(self, rng, widths):
        super().__init__()
        pairs = itertools.pairwise(widths)
        self.layers = nn.ModuleList(nn.Linear(a, b, rng.random() < 0.8) for a, b in pairs)
        self.variants = [rng.randrange(8) for _ in widths[2:]]

    def forward(self, x):
        for layer, variant in zip(self.layers, self.variants, strict=False):
            h = layer(x)
            if variant == 0:
                h = (h - h.mean(0)) / (h.var(0, unbiased=False) + 1).sqrt()
            elif variant == 1:
                h = F.linear(x + (h.tanh() @ layer.weight), layer.weight)
            elif variant == 2:
                h = F.dropout(h, 0.2, self.training)
            elif variant == 3:
                h = h + x[:, :1]
            x = [h.tanh(), h * h.sigmoid(), F.softsign(h)][variant % 3]
        return self.layers[-1](x)


OPTIMIZERS = [
    lambda params: optim.SGD(params, lr=0.02),
    lambda params: optim.SGD(params, lr=0.02, momentum=0.9, nesterov=True, weight_decay=0.01),
    lambda params: optim.SGD(params, lr=0.02, momentum=0.5, dampening=0.1),
    lambda params: optim.Adam(params, eps=1e-3),
    lambda params: optim.AdamW(params, eps=1e-3, amsgrad=True),
    lambda params: optim.RMSprop(params, lr=1e-3, eps=1e-2, momentum=0.3),
    lambda params: optim.Adagrad(params, eps=1e-2),
]


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_random_network_trains_as_it_does_eagerly(rng):
    dtype = rng.choice([tg.float32, tg.float64])
    widths = [rng.choice([*SIZES, 300]) for _ in range(rng.randint(2, 4))]
    batch_size = rng.choice([*SIZES, 700])
    row_count = batch_size * rng.randint(1, 2) + rng.choice([0, batch_size // 2])
    x, y, loss = tg.randn(row_count, widths[0]), tg.rand(row_count, widths[-1]), nn.MSELoss()
    if rng.random() < 0.5 and widths[-1] > 1:
        y, loss = tg.randint(widths[-1], (row_count,)), nn.CrossEntropyLoss(label_smoothing=0.1)
    model = RandomNetwork(rng, widths).to(dtype)
    replicas = [(model, rng.choice(OPTIMIZERS)(model.parameters()))]
    replicas.append(copy.deepcopy(replicas[0]))
    state = [value for entries in replicas[0][1].state.values() for value in entries.values()]
    for tensor in (x, y, *model.parameters(), *state):
        add_guard_page(tensor, rng.random() < 0.8)

    histories, draws = [], []
    for (model, optimizer), compiled in zip(replicas, (True, False), strict=True):
        tg.manual_seed(1)
        settings = {"epochs": 2, "batch_size": batch_size, "validation": (x[:50], y[:50])}
        histories.append(tg.fit(model, loss, optimizer, x, y, **settings, compile=compiled))
        draws.append(tg.rand(1))
    assert histories[0].train_loss == pytest.approx(histories[1].train_loss, rel=1e-4, abs=1e-6)
    assert histories[0].val_loss == pytest.approx(histories[1].val_loss, rel=1e-4, abs=1e-6)
    assert draws[0] == draws[1]
    for actual, expected in zip(
        replicas[0][0].parameters(), replicas[1][0].parameters(), strict=True
    ):
        assert_close(actual, expected, 5)
        assert_close(actual.grad, expected.grad, 5)
        for name, value in replicas[1][1].state[expected].items():
            assert_close(replicas[0][1].state[actual][name], value, 5)
