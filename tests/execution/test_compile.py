"""The interface of `compile`: training steps, modules, diagnostics and eager fallbacks."""

import copy
import pickle
import threading

import pytest

import tinygrad_mlp as tg
from tests.compiler.differential import assert_close
from tinygrad_mlp import nn, optim
from tinygrad_mlp.nn import functional as F


def make_training_step(make_optimizer=optim.Adam):
    tg.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 5))
    optimizer = make_optimizer(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step, tg.randn(6, 3), tg.randint(5, (6,))


def test_tracing_takes_no_step_and_learning_rate_is_an_input():
    (model, optimizer, step, x, y), (eager_model, eager_optimizer, eager_step, *_) = (
        make_training_step(),
        make_training_step(),
    )
    compiled = tg.compile(step)
    for rate in (0.1, 0.05, 0.2):
        optimizer.param_groups[0]["lr"] = eager_optimizer.param_groups[0]["lr"] = rate
        assert_close(compiled(x, y), eager_step(x, y))
    assert compiled.traces == 1
    assert optimizer.state[model[0].bias]["step"].item() == 3
    assert_close(model[0].weight.grad, eager_model[0].weight.grad)


@pytest.mark.parametrize("label", [-4, 5])
def test_invalid_label_raises_before_any_update(label):
    model, optimizer, step, x, y = make_training_step()
    compiled = tg.compile(step)
    compiled(x, y)
    before = copy.deepcopy(model.state_dict())
    y[5] = label
    with pytest.raises(IndexError, match=f"Label {label} is out of range"):
        compiled(x, y)
    assert all((model.state_dict()[name] == value).all() for name, value in before.items())
    assert optimizer.state[model[0].bias]["step"].item() == 1


def test_model_pickled_between_compiled_steps_trains_identically():
    model, optimizer, step, x, y = make_training_step()
    compiled = tg.compile(step)
    compiled(x, y)
    eager_model, eager_optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    assert_close(eager_model[0].bias.grad, model[0].bias.grad)
    compiled(x, y)
    eager_optimizer.zero_grad()
    F.cross_entropy(eager_model(x), y).backward()
    eager_optimizer.step()
    assert_close(eager_model[0].weight, model[0].weight)


def test_trace_reasons_and_program_are_reported():
    model, _, step, x, y = make_training_step()
    compiled = tg.compile(step)
    compiled(x, y)
    model[0].bias.requires_grad = False
    compiled(x, y)
    compiled(x[:2], y[:2])
    assert compiled.reasons[0] == "it was the first call"
    assert compiled.reasons[1].endswith(".requires_grad changed")
    assert "float32[2, 3]" in compiled.reasons[2]
    assert "tanh(" in str(compiled)


def test_compiled_module_shares_state_and_compiles_only_without_grad():
    model = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.5))
    compiled_model, x = tg.compile(model).eval(), tg.randn(4, 3)
    assert not model.training and list(compiled_model.state_dict()) == list(model.state_dict())
    compiled_model(x).sum().backward()
    assert_close(model[0].bias.grad, tg.tensor([4.0, 4.0]))
    assert compiled_model.compiled.traces == 0
    with tg.no_grad():
        assert_close(compiled_model(x), model(x))
        assert_close(pickle.loads(pickle.dumps(compiled_model))(x), model(x))
    assert compiled_model.compiled.traces == 1


def test_swaps_and_partial_writes_match_eager():
    a, b, log = tg.arange(4.0), tg.ones(4), tg.zeros(3, 4)

    @tg.compile
    def swap_and_shift():
        old = a.clone()
        a.copy_(b[::-1])
        b.copy_(old)
        log[1:] = log[:-1].clone()
        log[0] = a

    swap_and_shift(), swap_and_shift()
    assert (a.tolist(), b.tolist()) == ([3, 2, 1, 0], [1] * 4)
    assert log.tolist() == [[3, 2, 1, 0], [1] * 4, [0] * 4]


def test_compiled_update_invalidates_saved_weights():
    model, _, step, x, y = make_training_step()
    compiled = tg.compile(step)
    compiled(x, y)
    loss = model(x).sum()
    compiled(x, y)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_optimizer_with_lazy_state_compiles_after_warm_up():
    class LazyStateOptimizer(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

        @tg.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                total = self.state[p].setdefault("total", tg.zeros_like(p))
                p.add_(total.add_(p.grad), alpha=-self.param_groups[0]["lr"])

    (*_, step, x, y), (*_, eager_step, _, _) = (
        make_training_step(LazyStateOptimizer),
        make_training_step(LazyStateOptimizer),
    )
    compiled = tg.compile(step)
    for _ in range(4):
        assert_close(compiled(x, y), eager_step(x, y))
    assert compiled.traces == 1


def test_compiled_method_ignores_attributes_that_it_does_not_use():
    class Scaler:
        def __init__(self):
            self.scale, self.log = 1.0, []

        @tg.compile
        def apply_scale(self, x):
            return x * self.scale

    scaler = Scaler()
    for n in range(3):
        scaler.log.append(n)
        assert scaler.apply_scale(tg.ones(())).item() == 1
    assert Scaler.apply_scale.traces == 1


def test_scheduler_inside_the_step_is_refused():
    _, optimizer, step, x, y = make_training_step()
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.raises(tg.TraceError, match="outside the step"):
        tg.compile(lambda: (step(x, y), scheduler.step()))()
    assert (optimizer.param_groups[0]["lr"], scheduler.last_epoch) == (1e-3, 0)


def test_differentiable_result_keeps_its_graph():
    w = tg.ones(2, requires_grad=True)
    square = tg.compile(lambda x: (w * x).square().sum())
    with pytest.warns(UserWarning, match="runs eagerly.*no_grad"):
        (square(tg.tensor([1.0, 2.0])) + w.sum()).backward()
    assert w.grad.tolist() == [3, 9]
    with tg.no_grad():
        assert square(tg.tensor([1.0, 2.0])).item() == 5
    assert "each call" in str(square)


def test_rebinding_data_is_refused_with_a_suggestion():
    w = tg.ones(1)
    with pytest.raises(tg.TraceError, match="copy_"):
        tg.compile(lambda: w.__setattr__("data", w * 2))()
    assert w.item() == 1


def test_anomaly_detection_covers_a_compiled_step():
    w = tg.zeros(1, requires_grad=True)
    step = tg.compile(lambda x: ((w + x).sqrt() * 0).sum().backward())
    for _ in range(5):
        step(tg.ones(1))
    with tg.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"(?i)sqrt"):
        step(tg.zeros(1))


def test_concurrent_write_during_a_trace_is_not_replayed():
    w = tg.ones(2, requires_grad=True)

    def write_from_thread(x):  # an op's forward is not traced
        if x.all():
            (thread := threading.Thread(target=w.detach().mul_, args=(1,))).start()
            thread.join()
        return x

    op = tg.Op("meanwhile", write_from_thread)
    predict = tg.compile(lambda x: tg.apply(op, x) * w.detach())
    predict(tg.ones(2))
    loss = (w * w).sum()
    predict(tg.zeros(2))
    loss.backward()
    assert w.grad.tolist() == [2, 2]


def test_printing_is_refused_in_a_pytorch_program(monkeypatch, capsys):
    monkeypatch.setattr(tg.errors, "tolerate_usage_errors", True)
    with pytest.raises(tg.TraceError, match="prints or logs"):
        tg.compile(lambda x: print("step") or x)(tg.ones(1))
    assert not capsys.readouterr().out
