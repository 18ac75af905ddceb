"""A run that reuses cached programs gives the same results as one that compiles them."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.compiler.graphs import run_natively
from tinygrad_mlp import nn, optim
from tinygrad_mlp.compiler.pipeline import compile_structure
from tinygrad_mlp.runtime import program_cache


@pytest.fixture(autouse=True)
def compiled_structures(monkeypatch):
    """Start with an empty cache, and record the structure of each cache miss."""
    structures = []

    def record_miss(structure):
        structures.append(structure)
        return compile_structure(structure)

    program_cache.clear_program_cache()
    monkeypatch.setattr(program_cache, "compile_structure", record_miss)
    return structures


class UserModule(nn.Module):
    def forward(self, x):
        return x.tanh()


def train_model(
    seed,
    p=0.25,
    tied=False,
    step_offset=0,
    has_separate_validation=True,
    make_activation=nn.Tanh,
    make_loss=nn.CrossEntropyLoss,
    make_optimizer=optim.Adam,
):
    with tg.random.use_generator(tg.Generator().manual_seed(seed)):
        layers = nn.Linear(100, 100), make_activation(), nn.Dropout(p), nn.Linear(100, 100)
        model = nn.Sequential(*layers)
        if tied:
            model[3].weight = model[0].weight
        optimizer = make_optimizer(model.parameters(), lr=0.01 * (seed + 1))
        optimizer.state[model[0].bias]["step"] += step_offset
        x, y = tg.randn(21, 100), tg.randint(100, (21,))
        validation = (tg.randn(21, 100), y.clone()) if has_separate_validation else (x, y)
        settings = {"epochs": 3, "batch_size": 8, "validation": validation, "patience": 5}
        history = tg.fit(model, make_loss(), optimizer, x, y, **settings)
    return model, (history.train_loss, history.val_loss, [p.tolist() for p in model.parameters()])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"p": 0.5},
        {"tied": True},
        {"step_offset": 7},
        {"has_separate_validation": False},
        {"make_activation": nn.Sigmoid},
        {"make_activation": UserModule},
        {"make_loss": lambda: nn.CrossEntropyLoss(reduction="sum")},
        {"make_loss": lambda: nn.CrossEntropyLoss(ignore_index=3)},
        {"make_loss": lambda: nn.CrossEntropyLoss(tg.rand(100))},
        {"make_optimizer": optim.AdamW},
        {"make_optimizer": partial(optim.Adam, maximize=True)},
        {"make_optimizer": partial(optim.Adam, betas=(0.0, 0.9))},
        {"make_optimizer": partial(optim.Adam, weight_decay=0.1)},
    ],
    ids=lambda changes: "".join(changes),
)
def test_reuse_matches_a_fresh_compile_and_preserves_the_earlier_model(changes):
    _, expected = train_model(1, **changes)
    program_cache.clear_program_cache()
    earlier_model, (*_, weights) = train_model(0)
    assert train_model(1, **changes)[1] == expected
    assert [p.tolist() for p in earlier_model.parameters()] == weights


@pytest.mark.parametrize("slope", [0.1, 0.3])
def test_layers_that_differ_in_one_setting_share_no_program(slope):
    _, expected = train_model(1, make_activation=lambda: nn.LeakyReLU(slope))
    program_cache.clear_program_cache()
    train_model(0, make_activation=lambda: nn.LeakyReLU(0.1))
    assert train_model(1, make_activation=lambda: nn.LeakyReLU(slope))[1] == expected


@pytest.mark.parametrize("make_activation", [nn.Tanh, UserModule])
def test_repeated_fit_compiles_once(make_activation, compiled_structures):
    for seed in range(3):
        train_model(seed, make_activation=make_activation)
    assert len(compiled_structures) == 1


def test_concurrent_fits_share_one_program(compiled_structures):
    expected = [train_model(seed)[1] for seed in range(4)]
    with ThreadPoolExecutor(4) as executor:
        assert [result for _, result in executor.map(train_model, range(4))] == expected
    assert len(compiled_structures) == 1


def test_compiled_functions_share_a_program_but_no_memory(compiled_structures):
    def make_accumulator():
        total = tg.zeros(3)
        return tg.compile(lambda x: total.add_(x))

    first, second = make_accumulator(), make_accumulator()
    results = [accumulate(tg.ones(3))[0].item() for accumulate in (first, first, second, first)]
    assert results == [1, 2, 1, 3]
    assert len(compiled_structures) == 1


def test_key_distinguishes_aliasing_offsets_and_strides():
    def add_then_read(target, source):
        return [target.add_(1) + source]

    x, y = tg.arange(6.0), tg.arange(6.0)
    sources = [y[:3], x[:3], x[1:4], x[::2]]
    results = []
    for source in sources:
        x.copy_(y)
        results.append(run_natively(add_then_read, x[:3], source)[0].tolist())
    assert results == [[1, 3, 5], [2, 4, 6], [3, 5, 6], [2, 5, 7]]


def test_key_distinguishes_signed_zeros_and_matches_nans(compiled_structures):
    for factor in (0.0, -0.0, float("nan"), float("nan")):
        (result,) = run_natively(lambda x, factor: [x * factor], tg.ones(2), factor)
        assert repr(result.tolist()) == repr([factor] * 2)
    assert len(compiled_structures) == 3


def test_host_calls_use_the_op_and_options_of_their_own_trace(compiled_structures):
    for index, forward in enumerate([lambda x, table: x + table, lambda x, table: x * table]):
        apply = partial(tg.apply, tg.Op("custom", forward), table=np.float32([5, 7]) + index)
        (result,) = run_natively(lambda x, apply: [apply(x)], tg.full((2,), 2.0), apply)
        assert result.tolist() == [[7, 9], [12, 16]][index]
    assert len(compiled_structures) == 1


def test_cache_evicts_the_least_recently_used_entry(compiled_structures, monkeypatch):
    monkeypatch.setattr(program_cache, "MAX_ENTRY_COUNT", 2)
    for size in (2, 3, 2, 4, 2, 3):
        run_natively(lambda x: [-x], tg.ones(size))
    assert [structure.slots[0].size for structure in compiled_structures] == [2, 3, 4, 3]


def test_cache_keeps_no_data_weights_or_user_ops_alive(compiled_structures):
    model, x, table = nn.Linear(200, 50), np.ones((10, 200), np.float32), np.ones(2, np.float32)
    tg.fit(model, nn.MSELoss(), optim.SGD(model.parameters(), 1e-4), x, x[:, :50], epochs=1)
    shift = tg.Op("shift", partial(np.add, table))
    run_natively(lambda op: [tg.apply(op, tg.ones(2))], shift)
    references = [weakref.ref(array) for array in (x, model.weight.array, table)]
    del model, x, table, shift
    gc.collect()
    assert len(compiled_structures) == 2
    assert [reference() for reference in references] == [None] * 3
