"""Each run of `fit_many` has the result of a single `fit`, whatever happens to the others."""

import functools
import threading

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.training.reference_loop import X, Y, flatten_weights, make_dropout_network
from tinygrad_mlp import nn, optim
from tinygrad_mlp.execution.capture import FunctionTracer
from tinygrad_mlp.runtime import program_cache
from tinygrad_mlp.training import driver, fit_many
from tinygrad_mlp.utils.data import DataLoader, TensorDataset

SHARED_ARGUMENTS = {"loss_fn": nn.MSELoss(), "x": X, "y": Y, "batch_size": 5, "epochs": 40}


@pytest.fixture(autouse=True)
def use_worker_threads(monkeypatch):
    monkeypatch.setattr(driver, "MIN_YIELDED_SECONDS", -1)
    thread_count = tg.get_num_threads()
    tg.set_num_threads(2)
    yield
    tg.set_num_threads(thread_count)


def make_run(seed, lr=0.01, **options):
    tg.manual_seed(seed)
    model = make_dropout_network()
    return {"model": model, "optimizer": optim.SGD(model.parameters(), lr, momentum=0.9), **options}


def make_varied_runs():
    loader = DataLoader(TensorDataset(tg.tensor(X), tg.tensor(Y)), 5, shuffle=True)
    scheduled = make_run(5)
    scheduled["scheduler"] = optim.lr_scheduler.StepLR(scheduled["optimizer"], 3)
    return [
        make_run(0),
        make_run(1, lr=0.05, patience=2),
        make_run(2, x=X[:15], y=Y[:15], validation=(X[15:], Y[15:]), patience=3),
        make_run(3, callback=lambda history: len(history.train_loss) == 7),
        make_run(4, x=loader, y=None, batch_size=None, validation=loader),
        scheduled,
        make_run(6, compile=False, epochs=2),
    ]


def assert_matches_single_fit(run, history, reference_run, seed):
    tg.manual_seed(seed)
    assert history == tg.fit(**SHARED_ARGUMENTS | reference_run)
    np.testing.assert_array_equal(*(flatten_weights(r["model"]) for r in (run, reference_run)))


@pytest.mark.parametrize("thread_count", [1, 2, 8])
def test_runs_have_bits_of_single_fit(thread_count):
    tg.set_num_threads(thread_count)
    runs = make_varied_runs()
    histories = fit_many([run | {"seed": i} for i, run in enumerate(runs)], **SHARED_ARGUMENTS)
    for seed, reference_run in enumerate(make_varied_runs()):
        assert_matches_single_fit(runs[seed], histories[seed], reference_run, seed)
    assert {history.stop_reason for history in histories} == {"epochs", "patience", "callback"}


def test_tiled_model_has_bits_of_multithreaded_fit():
    def make_wide_run():
        tg.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 3))
        arrays = {"x": tg.rand(2048, 4), "y": tg.rand(2048, 3), "batch_size": 1024, "epochs": 3}
        return {"model": model, "optimizer": optim.Adam(model.parameters()), **arrays}

    runs = [make_wide_run(), make_wide_run()]
    for run, history in zip(runs, fit_many(runs, seed=1, **SHARED_ARGUMENTS)):
        assert_matches_single_fit(run, history, make_wide_run(), 1)


def test_default_seeds_are_the_only_draw_from_default_generator():
    runs = [make_run(0), make_run(0)]
    tg.manual_seed(9)
    seeds, expected_state = tg.randint(2**31, (2,)).tolist(), tg.get_rng_state().tolist()
    tg.manual_seed(9)
    histories = fit_many(runs, **SHARED_ARGUMENTS)
    assert tg.get_rng_state().tolist() == expected_state
    for run, history, seed in zip(runs, histories, seeds):
        assert_matches_single_fit(run, history, make_run(0), seed)


def test_one_program_serves_all_seeds_and_rates(monkeypatch):
    structures, compile_structure = [], program_cache.compile_structure
    monkeypatch.setattr(
        program_cache, "compile_structure", lambda s: structures.append(s) or compile_structure(s)
    )
    program_cache.clear_program_cache()
    fit_many([make_run(seed, lr=0.01 / seed) for seed in range(1, 6)], **SHARED_ARGUMENTS)
    assert len(structures) == 1


def test_failed_runs_do_not_lose_other_results():
    def make_runs():
        labels = {"y": np.full(23, 7), "loss_fn": nn.CrossEntropyLoss()}
        return [make_run(0, lr=1e6), make_run(1), make_run(2, **labels), make_run(3, epochs=-1)]

    with pytest.raises(ExceptionGroup, match="3 of 4 runs failed") as raised:
        fit_many(runs := make_runs(), seed=0, **SHARED_ARGUMENTS)
    diverged, history, invalid_label, invalid_epochs = raised.value.results
    assert isinstance(diverged, tg.DivergenceError) and isinstance(invalid_epochs, ValueError)
    assert "Label 7" in str(invalid_label) and "runs[2]" in invalid_label.__notes__[0]
    assert np.isfinite(flatten_weights(runs[0]["model"])).all()
    assert_matches_single_fit(runs[1], history, make_run(1), 0)
    results = fit_many(make_runs(), seed=0, return_exceptions=True, **SHARED_ARGUMENTS)
    assert results[1] == history and isinstance(results[0], tg.DivergenceError)


def test_keyboard_interrupt_stops_all_runs_and_stores_their_weights():
    def interrupt(history):
        assert threading.current_thread() is threading.main_thread()
        if len(history.train_loss) == 3:
            raise KeyboardInterrupt

    runs = [make_run(0), make_run(1), make_run(2, callback=interrupt)]
    initial_weights = [flatten_weights(run["model"].eval()) for run in runs]
    thread_count = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        fit_many(runs, **SHARED_ARGUMENTS | {"epochs": 10**9})
    assert threading.active_count() == thread_count
    for run, weights in zip(runs, initial_weights):
        assert not run["model"].training
        assert (flatten_weights(run["model"]) != weights).any()


def test_invalid_runs_are_rejected_before_training():
    run, loader = make_run(0), DataLoader(TensorDataset(tg.tensor(X)), generator=tg.Generator())
    initial_weights = flatten_weights(run["model"])
    for runs, error, message in [
        ([run, run], ValueError, "share an optimizer"),
        ([run, make_run(1, model=run["model"])], ValueError, "share a parameter"),
        ([run | {"x": loader}, make_run(1, x=loader)], ValueError, "DataLoader's generator"),
        ([run, make_run(1, epoch=3)], TypeError, r"runs\[1\].*'epoch'"),
        ([run, make_run(1) | {"seed": 0.5}], TypeError, "must be an integer"),
        ([run, run["model"]], TypeError, "is a Sequential"),
    ]:
        with pytest.raises(error, match=message):
            fit_many(runs, **SHARED_ARGUMENTS)
    np.testing.assert_array_equal(flatten_weights(run["model"]), initial_weights)
    assert fit_many([]) == []


def test_iterator_is_read_lazily_and_results_are_reported_as_runs_end():
    events = []

    def generate_runs():
        for index in range(3):
            events.append(("read", index))
            yield make_run(index, epochs=index or -1)

    options = {"thread_count": 1, "on_result": lambda *result: events.append(result)}
    results = fit_many(generate_runs(), return_exceptions=True, **options, **SHARED_ARGUMENTS)
    assert events == [event for pair in enumerate(results) for event in (("read", pair[0]), pair)]
    assert isinstance(results[0], ValueError) and len(results[2].train_loss) == 2


def test_generator_seed_is_advanced_in_place():
    generator, run = tg.Generator().manual_seed(4), make_run(0)
    [history] = fit_many([run], seed=generator, **SHARED_ARGUMENTS)
    assert_matches_single_fit(run, history, make_run(0), 4)
    assert tg.rand(3, generator=generator).tolist() == tg.rand(3).tolist()
    with pytest.raises(ValueError, match="share a Generator"):
        fit_many([make_run(0), make_run(1)], seed=generator, **SHARED_ARGUMENTS)


SETTINGS = {}


class NoisyNetwork(nn.Module):
    def __init__(self, scale, get_factor):
        super().__init__()
        self.layer, self.scale, self.get_factor = nn.Linear(4, 3), scale, get_factor

    def forward(self, x):
        return (self.layer(x) * self.scale + tg.randn(3)).cumsum(1) * self.get_factor(self)


def make_user_run(seed, scale=1.0, get_factor=lambda model: 1.0):
    tg.manual_seed(seed)
    model = NoisyNetwork(scale, get_factor)
    return {"model": model, "optimizer": optim.SGD(model.parameters(), 0.01 / (seed + 1))}


def test_user_modules_of_one_structure_are_traced_once(monkeypatch):
    calls, capture = [], FunctionTracer.capture
    monkeypatch.setattr(FunctionTracer, "capture", lambda *args: calls.append(0) or capture(*args))
    runs = [make_user_run(seed) for seed in range(4)]
    histories = fit_many(runs, seed=0, **SHARED_ARGUMENTS)
    shared_count = len(calls)
    for seed, (run, history) in enumerate(zip(runs, histories)):
        assert_matches_single_fit(run, history, make_user_run(seed), 0)
    assert len(calls) - shared_count == 4 * shared_count


def close_over(factor):
    return lambda model: factor


@functools.lru_cache(maxsize=4)
def get_cached_factor(model):
    return tg.tensor(model.layer.bias.tolist())


USER_VARIATIONS = {
    "attribute": lambda index: {"scale": index + 1.0},
    "array": lambda index: {"scale": np.full(3, index + 1, np.float32)},
    "closure": lambda index: {"get_factor": close_over(index + 1.0)},
    "tensor in a closure": lambda index: {"get_factor": close_over(tg.full((3,), index + 1.0))},
    "global": lambda _: {"get_factor": lambda model: SETTINGS["factor"]},
    "identity": lambda _: {"get_factor": lambda model: 1.0 + (model is SETTINGS["first"])},
    "cached function": lambda _: {"get_factor": get_cached_factor},
    "global tensor": lambda _: {"get_factor": lambda model: SETTINGS["bias"].exp()},
}


@pytest.mark.parametrize("name", USER_VARIATIONS)
def test_user_modules_that_differ_are_not_confused(name):
    def generate_runs(runs):
        for index in range(2):
            runs.append(make_user_run(index, **USER_VARIATIONS[name](index)))
            get_cached_factor(runs[-1]["model"])
            first = runs[0]["model"]
            bias = first.layer.bias.detach()
            if name == "global":
                SETTINGS["factor"] = index + 1.0
            elif not index:
                SETTINGS.update(first=first, bias=bias)
            yield runs[-1] | {"epochs": 2}

    histories = fit_many(generate_runs([]), seed=0, thread_count=1, **SHARED_ARGUMENTS)
    for history, run in zip(histories, generate_runs([])):
        tg.manual_seed(0)
        assert history == tg.fit(**SHARED_ARGUMENTS | run)


def test_user_attribute_named_defaults_distinguishes_models():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.defaults["scale"]

    runs = []
    for scale in (1.0, 3.0):
        model = Scaled(1, 1, bias=False)
        model.defaults = {"scale": scale}
        nn.init.ones_(model.weight)
        runs.append({"model": model, "optimizer": optim.SGD(model.parameters(), lr=0.01)})
    data = {"x": tg.ones(4, 1), "y": tg.zeros(4, 1)}
    histories = fit_many(runs, loss_fn=nn.MSELoss(), epochs=1, **data)
    assert [history.train_loss[0] for history in histories] == [1, 9]
