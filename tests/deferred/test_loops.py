"""Training loops as people write them run natively, and give PyTorch's numbers."""

import gc
import inspect
import re
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn, optim
from tinygrad_mlp.execution.deferred import policy
from tinygrad_mlp.nn import functional as F

STEP_COUNT = 300


def make_network(lib, *widths, activation="Tanh"):
    layers = []
    for in_features, out_features in zip(widths, widths[1:]):  # noqa: RUF007
        layers += lib.nn.Linear(in_features, out_features), getattr(lib.nn, activation)()
    return lib.nn.Sequential(*layers[:-1]).double()


def make_data(lib, row_count=24):
    x = lib.randn(row_count, 4, dtype=lib.float64)
    return x, (x[:, 0] * x[:, 1] > 0).long()


def train_with_logging(lib):
    model, (x, y) = make_network(lib, 4, 8, 2), make_data(lib)
    optimizer = lib.optim.Adam(model.parameters(), lr=0.01)
    scheduler = lib.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
    for _ in range(STEP_COUNT):
        logits = model(x)
        loss = lib.nn.functional.cross_entropy(logits, y)
        yield loss.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        yield (logits.argmax(1) == y).sum().item()


def train_with_accumulation_and_clipping(lib):
    model, (x, y) = make_network(lib, 4, 8, 2), make_data(lib)
    optimizer = lib.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(STEP_COUNT):
        rows = slice(step % 3 * 8, step % 3 * 8 + 8)
        logits = model(x[rows])
        confidence, _ = lib.max(logits, 1)
        (lib.nn.functional.cross_entropy(logits, y[rows]) / 3).backward()
        yield confidence.mean().item()
        if step % 3 == 2:
            yield lib.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
            optimizer.step()
            optimizer.zero_grad()


def train_by_hand(lib):
    x, y = make_data(lib)
    weights = [lib.randn(*shape, dtype=lib.float64, requires_grad=True) for shape in [(4, 8), (8,)]]
    for step in range(STEP_COUNT):
        loss = ((x @ weights[0]).tanh() @ weights[1] - y).pow(2).mean()
        loss += step / 1e5 * weights[0].square().sum()
        loss.backward()
        with lib.no_grad():
            for weight in weights:
                weight -= 0.02 * weight.grad
                weight.grad.zero_()
        yield loss.item()


def train_adversarially(lib):
    generator, critic = make_network(lib, 3, 8, 4), make_network(lib, 4, 8, 1)
    optimizers = [lib.optim.Adam(model.parameters(), 1e-3) for model in (generator, critic)]
    real, softplus = make_data(lib)[0], lib.nn.functional.softplus
    for _ in range(STEP_COUNT):
        fake = generator(lib.randn(24, 3, dtype=lib.float64))
        optimizers[1].zero_grad()
        critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
        critic_loss.backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        generator_loss = softplus(-critic(fake)).mean()
        generator_loss.backward()
        optimizers[0].step()
        yield critic_loss.item() + generator_loss.item()


def train_on_derivatives(lib):
    model = make_network(lib, 2, 8, 1)
    optimizer = lib.optim.Adam(model.parameters(), 0.01)
    for _ in range(STEP_COUNT):
        x = lib.rand(16, 1, dtype=lib.float64, requires_grad=True)
        u = model(lib.cat([x, lib.ones_like(x)], 1))
        (first,) = lib.autograd.grad(u, x, lib.ones_like(u), create_graph=True)
        (second,) = lib.autograd.grad(first.sum(), x, create_graph=True)
        loss = (second + u - x.sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item() + x.grad.sum().item()


def train_with_loader_and_evaluation(lib):
    layers = lib.nn.BatchNorm1d(8), lib.nn.ReLU(inplace=True), lib.nn.Dropout(0.2)
    model = lib.nn.Sequential(
        lib.nn.Linear(4, 8, bias=False), *layers, lib.nn.Linear(8, 2)
    ).double()
    x, y = make_data(lib, 21)
    loader = lib.utils.data.DataLoader(lib.utils.data.TensorDataset(x, y), 8, shuffle=True)
    optimizer = lib.optim.AdamW(model.parameters(), 0.01)
    for _ in range(STEP_COUNT // 3):
        model.train()
        for inputs, labels in loader:
            optimizer.zero_grad()
            lib.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        model.eval()
        with lib.no_grad():
            yield lib.nn.functional.cross_entropy(model(x), y).item()
            yield model(x[:1]).argmax().item()


def train_on_episodes(lib):
    """Each step of an episode samples from a network with two heads."""
    trunk, heads = make_network(lib, 4, 8, 8), [make_network(lib, 8, count) for count in (3, 1)]
    optimizer = lib.optim.Adam(lib.nn.ModuleList([trunk, *heads]).parameters(), 0.01)
    for episode in range(STEP_COUNT // 3):
        log_probabilities, values = [], []
        for _ in range(1 + episode * 5 % 9):
            features = trunk(lib.randn(4, dtype=lib.float64)).tanh()
            distribution = lib.distributions.Categorical(heads[0](features).softmax(-1))
            action = distribution.sample()
            log_probabilities.append(distribution.log_prob(action))
            values.append(heads[1](features) - action)
        errors = lib.cat(values)
        loss = (lib.stack(log_probabilities) * errors.detach()).sum() + errors.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def train_with_boolean_mask(lib):
    model, (x, y) = make_network(lib, 4, 8, 8, 8, 2), make_data(lib)
    optimizer = lib.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEP_COUNT):
        logits, mask = model(x), lib.rand(len(x)) < 0.7
        yield logits.detach().numpy().sum()
        optimizer.zero_grad()
        lib.nn.functional.cross_entropy(logits[mask], y[mask]).backward()
        optimizer.step()


def train_through_custom_function(lib):
    class Round(lib.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

        @staticmethod
        def backward(context, grad):
            return grad

    encoder, decoder, x = (
        make_network(lib, 4, 8, 8, 3),
        make_network(lib, 3, 8, 4),
        make_data(lib)[0],
    )
    optimizer = lib.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.05)
    for _ in range(STEP_COUNT):
        code = Round.apply(4 * encoder(x))
        loss = (decoder(code) - x).square().mean() + code.mean() * encoder[0].bias.sum() / 100
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def train_implicit_layer(lib):
    """Its backward differentiates the part of the graph that is still to be visited."""

    class Implicit(lib.autograd.Function):
        @staticmethod
        def forward(context, output, state):
            context.tensors = output, state
            return output.clone()

        @staticmethod
        def backward(context, grad):
            return grad + lib.autograd.grad(*context.tensors, grad, retain_graph=True)[0], None

    model = make_network(lib, 4, 8, 8, 8, 4)
    optimizer = lib.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(80):
        state = make_data(lib)[0].requires_grad_()
        optimizer.zero_grad()
        (loss := Implicit.apply(model(state), state).square().mean()).backward()
        optimizer.step()
        yield loss.item()


def train_on_varying_row_counts(lib):
    """No row count occurs often enough for a program of its own."""
    model = make_network(lib, 4, 8, 2)
    optimizer = lib.optim.Adam(model.parameters(), lr=0.01)
    for step in range(STEP_COUNT):
        x, y = make_data(lib, 17 + step * 7 % 31)
        logits = model(x.view(len(x), -1))
        penalty = logits.view(len(x), 2).square().sum() / len(x) + logits.std(0).sum()
        loss = lib.nn.functional.cross_entropy(logits, y) + 0.01 * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item() + logits[-1, 0].item() + logits.shape[0]


LOOPS = [
    train_on_episodes,
    train_with_boolean_mask,
    train_through_custom_function,
    train_on_varying_row_counts,
    train_with_logging,
    train_with_accumulation_and_clipping,
    train_by_hand,
    train_adversarially,
    train_on_derivatives,
    train_with_loader_and_evaluation,
]


def run_loop(lib, loop):
    lib.manual_seed(0)
    return list(loop(lib))


def get_native_count(kind):
    counts = re.findall(rf"([\d,]+) (?:parts of )?{kind}", tg.explain_deferred_execution())
    return sum(int(count.replace(",", "")) for count in counts)


@pytest.mark.parametrize("loop", LOOPS)
def test_loop_runs_natively_and_matches_pytorch(torch, loop):
    tg.explain_deferred_execution(reset=True)
    np.testing.assert_allclose(run_loop(tg, loop), run_loop(torch, loop), rtol=1e-7)
    assert get_native_count("backward passes") > STEP_COUNT / 2, tg.explain_deferred_execution()


@pytest.mark.parametrize("loop", LOOPS)
def test_same_seed_gives_same_bits_after_other_loops(loop):
    expected = run_loop(tg, loop)
    run_loop(tg, LOOPS[0])
    assert run_loop(tg, loop) == expected


def test_graph_of_a_padded_program_has_the_actual_shapes():
    weight = tg.ones(3, requires_grad=True)
    tg.manual_seed(0)
    tg.explain_deferred_execution(reset=True)
    for step in range(600):
        row_count = 33 + step % 31
        loss = (tg.ones(row_count, 3) + weight + 1).sum()
        loss.backward()
    weight.grad = None
    loss.backward()  # allowed, since these ops save no values
    assert weight.grad.tolist() == [row_count] * 3
    assert get_native_count("backward passes") > 100


def test_kept_losses_do_not_retain_copies_of_the_weights(low_thresholds):
    layer, x, losses = nn.Linear(200, 200), tg.randn(2, 200), []
    optimizer = optim.SGD(layer.parameters(), lr=0.01)
    for step in range(30):
        if step == 10:
            tracemalloc.start()
        output = layer(x).tanh()
        output.detach().numpy()
        losses.append(output.sum())
        losses[-1].backward()
        optimizer.step()
    byte_count = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert get_native_count("parts of backward passes") > 20
    assert byte_count < 5 * layer.weight.nbytes


def test_explanation_in_a_native_loop_has_the_gradients_of_its_own_step(low_thresholds):
    weight = tg.tensor([1.0, -2.0], requires_grad=True)
    for step in range(8):
        x = tg.tensor([step, 1.0])
        loss = (weight * x).square().sum()
        (grad,) = learn.explain(loss).gradients.values()
        assert grad.tolist() == [2 * step**2, -4]
    for _ in range(8):
        (loss := (weight * x).square().sum()).backward()
    with pytest.raises(RuntimeError, match="before backward"):
        learn.explain(loss)
    for _ in range(8):
        (loss := weight.square().sum()).backward()
    (grad,) = learn.explain(loss).gradients.values()
    assert grad.tolist() == [2, -4]
    assert get_native_count("backward passes") > 8


def test_nested_differentiation_of_an_interrupted_graph_matches_pytorch(torch):
    actual, expected = (run_loop(lib, train_implicit_layer) for lib in (tg, torch))
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_switch_turns_it_off():
    tg.explain_deferred_execution(reset=True)
    with tg.set_deferred_execution(False):
        eager = run_loop(tg, train_with_logging)
        assert "Ran natively: nothing" in tg.explain_deferred_execution()
    np.testing.assert_allclose(run_loop(tg, train_with_logging), eager, rtol=1e-9)
    assert get_native_count("optimizer steps") > STEP_COUNT / 2


def make_step(compute_loss):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer, x = optim.SGD(model.parameters(), lr=0.01), tg.randn(6, 4)

    def step(argument):
        optimizer.zero_grad()
        compute_loss(model(x), argument).backward()
        optimizer.step()

    return model, step


def test_invalid_label_raises_at_its_call(low_thresholds):
    def compute_loss(logits, labels):
        try:
            return F.cross_entropy(logits, labels)
        except IndexError as error:
            raise KeyError(str(error)) from None

    _, step = make_step(compute_loss)
    for _ in range(5):
        step(tg.zeros(6, dtype=tg.int64))
    with pytest.raises(KeyError, match="Label 2 is out of range"):
        step(tg.full((6,), 2))


def test_late_error_names_its_line_and_updates_nothing(low_thresholds):
    def compute_loss(logits, scale):
        return F.binary_cross_entropy(logits.sigmoid() * scale, tg.ones(6, 2))

    model, step = make_step(compute_loss)
    for _ in range(5):
        step(tg.tensor(1.0))
    weights = [param.tolist() for param in model.parameters()]
    line = inspect.getsourcelines(compute_loss)[1] + 1
    with pytest.raises(RuntimeError, match=rf"(?s)between 0 and 1.*test_loops\.py, line {line}\b"):
        step(tg.tensor(100.0))
    assert [param.tolist() for param in model.parameters()] == weights
    assert all(param.grad is None for param in model.parameters())
    step(tg.tensor(1.0))
    assert [param.tolist() for param in model.parameters()] != weights


def test_pending_results_keep_the_values_that_numpy_overwrites(low_thresholds):
    weights = np.zeros((1, 2), np.float32)
    weight = nn.Parameter(tg.from_numpy(weights))
    for _ in range(4):
        results = []
        for value in range(3):
            weights[:] = value
            with tg.no_grad():
                results.append(F.linear(tg.ones(1, 2), weight) + 1)
        assert [result.item() for result in results] == [1, 3, 5]
    assert get_native_count("reads")


def test_memory_does_not_grow_and_the_model_is_released():
    model, step = make_step(F.mse_loss)
    sizes = []
    tracemalloc.start()
    for _ in range(3):
        for _ in range(300):
            step(tg.randn(6, 2))
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] - sizes[1] < 2000
    reference = weakref.ref(model[0].weight)
    del model, step
    gc.collect()
    assert reference() is None


def test_recording_pauses_for_a_loop_that_never_repeats():
    tg.explain_deferred_execution(reset=True)
    weight = tg.ones(3, requires_grad=True)
    for row_count in range(1, 1500):
        (tg.ones(row_count, 3) * weight).sum().backward()
    assert weight.grad.tolist() == [1499 * 750] * 3
    assert "recording was paused" in tg.explain_deferred_execution()


def test_short_script_does_not_load_the_engine():
    source = """
import sys, tinygrad_mlp as tg
model = tg.nn.Linear(2, 1)
optimizer = tg.optim.Adam(model.parameters())
for _ in range(50):
    model(tg.ones(4, 2)).square().mean().backward()
    optimizer.step()
print("llvmlite" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "False\n"


def test_a_new_loop_displaces_the_programs_of_earlier_ones(low_thresholds, monkeypatch):
    monkeypatch.setattr(policy, "MAX_PLAN_COUNT", 2)
    monkeypatch.setattr(policy, "MAX_REFUSAL_COUNT", 5)
    weight = tg.ones(3, requires_grad=True)
    for row_count in (1, 2, 3):
        tg.explain_deferred_execution(reset=True)
        for _ in range(20):
            (tg.ones(row_count, 3) * weight).sum().backward()
        assert get_native_count("backward passes") > 10
    assert weight.grad.tolist() == [120] * 3


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer: optimizer.param_groups[0]["betas"].__setitem__(0, 0.1),
        lambda optimizer: setattr(optimizer, "rule", lambda param, *_: param.zero_()),
    ],
)
def test_native_update_follows_a_changed_optimizer(low_thresholds, change):
    results = []
    for is_enabled in (False, True):
        weight = tg.ones(2, requires_grad=True)
        optimizer = optim.Adam([weight], lr=0.1)
        optimizer.param_groups[0]["betas"] = [0.9, 0.999]
        with tg.set_deferred_execution(is_enabled):
            for step in range(10):
                optimizer.zero_grad()
                weight.square().sum().backward()
                if step == 6:
                    change(optimizer)
                optimizer.step()
        results.append(weight.tolist())
    assert results[1] == pytest.approx(results[0])
    assert get_native_count("optimizer steps")
