"""User-defined models, ops and optimizers: compiled if they can be traced, otherwise eager."""

import inspect
import random

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.training.reference_loop import (
    LABELS,
    X,
    Y,
    assert_matches_reference,
    flatten_weights,
    make_model_and_optimizer,
    make_network,
)
from tinygrad_mlp import nn, optim

sinh = tg.Op("sinh", np.sinh, grad=lambda grad, out, x: grad * (1 + out * out).sqrt())


class CustomModel(nn.Module):
    def __init__(self, hidden_function):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.hidden_function, self.call_count = hidden_function, 0
        self.register_buffer("average", tg.zeros(4))

    def forward(self, x):
        return self.last(self.hidden_function(self, self.first(x).tanh(), x))


def subtract_running_mean(self, h, x):
    if self.training:
        self.average.copy_(0.9 * self.average + 0.1 * h.detach().mean(0))
    return h - self.average


TRACEABLE = {
    "skip connections": lambda self, h, x: self.second(h + x).relu() + h,
    "a layer used twice": lambda self, h, x: self.second(self.second(h).tanh()),
    "tied weights": lambda self, h, x: h @ self.first.weight,
    "an activation": lambda self, h, x: h * (1 + h.exp()).log().tanh(),
    "an op": lambda self, h, x: tg.apply(sinh, h),
    "across rows": lambda self, h, x: (h - h.mean(0)) / (h.var(0) + 0.1).sqrt(),
    "noise": lambda self, h, x: h + 0.1 * tg.randn(h.shape),
    "a buffer": subtract_running_mean,
}


@pytest.mark.parametrize("name", TRACEABLE)
def test_custom_model_matches_reference(fit, name):
    assert_matches_reference(fit, lambda: CustomModel(TRACEABLE[name]), validation=(X[:6], Y[:6]))


def test_float64_model_trains_in_float64(fit):
    _, model = assert_matches_reference(
        fit, lambda: make_network().double(), x=X.astype(float), y=Y.astype(float)
    )
    assert flatten_weights(model).dtype == np.float64


class RuleOptimizer(optim.Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    def init_state(self, param, group):
        return {"average": tg.zeros_like(param)}

    def rule(self, param, grad, state, hyper):
        param -= hyper["lr"] * state["average"].mul_(0.8).add_(grad)


class StepOptimizer(optim.Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    @tg.no_grad()
    def step(self, closure=None):
        with tg.enable_grad():
            loss = closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.add_(self.compute_direction(param, self.state[param]), alpha=-group["lr"])
        return loss

    def compute_direction(self, param, state):
        if not state:
            state["average"] = tg.zeros_like(param)
        return state["average"].mul_(0.8).add_(param.grad)


class RebindingOptimizer(StepOptimizer):
    def compute_direction(self, param, state):
        state["average"] = state.get("average", 0) * 0.8 + param.grad
        return state["average"]


@pytest.mark.parametrize("optimizer_class", [RuleOptimizer, StepOptimizer])
def test_custom_optimizer_matches_momentum_sgd(fit, optimizer_class):
    def fit_with_user_optimizer(model, loss_fn, _, *data, **options):
        optimizer = optimizer_class(model.parameters())
        options["scheduler"] = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        return fit(model, loss_fn, optimizer, *data, **options)

    def make_options(model, optimizer):
        return {
            "scheduler": optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
            "callback": lambda history: model[0].requires_grad_(len(history.lr) != 2),
        }

    assert_matches_reference(
        fit_with_user_optimizer,
        make_network,
        lambda p: optim.SGD(p, lr=0.05, momentum=0.8),
        make_options=make_options,
    )


def test_rollback_removes_new_optimizer_state(fit):
    model, optimizer = make_model_and_optimizer(make_network, StepOptimizer)
    labels = np.append(LABELS[:-1], 9)
    with pytest.raises(IndexError):
        fit(model, nn.CrossEntropyLoss(), optimizer, X, labels, batch_size=5, shuffle=False)
    assert not any(optimizer.state.values())


@pytest.mark.filterwarnings("ignore:fit is training eagerly")
@pytest.mark.parametrize("optimizer_class", [StepOptimizer, RebindingOptimizer])
def test_divergence_leaves_custom_optimizer_state_finite(optimizer_class):
    model, optimizer = make_model_and_optimizer(make_network, optimizer_class)

    def increase_lr(history):
        optimizer.param_groups[0]["lr"] = 0.05 if len(history.lr) < 30 else 1e12

    with pytest.raises(tg.DivergenceError, match="after epoch"):
        tg.fit(model, nn.MSELoss(), optimizer, X, Y, batch_size=4, callback=increase_lr)
    assert all(state["average"].abs().max() < 10 for state in optimizer.state.values())


def branch_on_value(self, h, x):
    return h if h.sum() > 0 else -h  # untraceable


def read_item(self, h, x):
    return h / (1 + h.abs().max().item())  # untraceable


def scale_by_python_random(self, h, x):
    return h * random.random()  # untraceable


def branch_on_python_random(self, h, x):
    return -h if random.random() < 0.1 else h  # untraceable


def add_numpy_random(self, h, x):
    return h + tg.tensor(np.random.rand(4), dtype=tg.float32)  # untraceable


def scale_by_numpy_generator(self, h, x):
    return h * self.rng.uniform()  # untraceable


def count_calls(self, h, x):
    self.call_count += 1  # untraceable
    return h * min(1, self.call_count / 10)


def make_seeded_model(hidden_function):
    random.seed(0)
    np.random.seed(0)
    model = CustomModel(hidden_function)
    model.rng = np.random.default_rng(0)
    return model


def get_location_pattern(function):
    lines, first_line = inspect.getsourcelines(function)
    line = first_line + next(index for index, text in enumerate(lines) if "# untraceable" in text)
    return rf"test_user_code\.py\D+{line}\b"


@pytest.mark.parametrize(
    "hidden_function",
    [
        branch_on_value,
        read_item,
        scale_by_python_random,
        branch_on_python_random,
        add_numpy_random,
        scale_by_numpy_generator,
        count_calls,
    ],
)
class TestUntraceable:
    def test_default_falls_back_with_one_warning_that_names_line(self, hidden_function):
        with pytest.warns(UserWarning, match=get_location_pattern(hidden_function)) as captured:
            history, _ = assert_matches_reference(
                tg.fit, lambda: make_seeded_model(hidden_function), validation=(X, Y)
            )
        assert [warning.filename for warning in captured] == [
            assert_matches_reference.__code__.co_filename
        ]
        assert not history.compiled

    def test_compile_true_raises_trace_error(self, hidden_function):
        model, optimizer = make_model_and_optimizer(lambda: make_seeded_model(hidden_function))
        before = flatten_weights(model)
        with pytest.raises(tg.TraceError, match=get_location_pattern(hidden_function)):
            tg.fit(model, nn.MSELoss(), optimizer, X, Y, compile=True)
        assert (flatten_weights(model) == before).all()
        assert model.call_count == 0


def test_leaf_outside_optimizer_holds_last_step_gradient(fit):
    model, gain = nn.Linear(1, 1), tg.tensor(1.0, requires_grad=True)
    gain.grad = tg.tensor(100.0)

    def compute_loss(output, target):
        return (output - target).square().mean() + 3 * gain

    fit(model, compute_loss, optim.SGD(model.parameters(), lr=0.1), [[1.0]], [[2.0]], epochs=4)
    assert gain.grad.item() == 3


def test_late_trace_error_falls_back_with_one_warning():
    def make_options(model, _):
        def replace_hidden_function(history):
            if len(history.train_loss) == 2:
                model.hidden_function = branch_on_value

        return {"callback": replace_hidden_function}

    with pytest.warns(UserWarning, match=get_location_pattern(branch_on_value)) as captured:
        history, _ = assert_matches_reference(
            tg.fit, lambda: CustomModel(TRACEABLE["noise"]), make_options=make_options
        )
    assert (len(captured), history.compiled) == (1, False)


class ModeDependentScale(nn.Linear):
    def train(self, mode=True):
        self.scale = 1.0 if mode else 0.5
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.scale


def test_overridden_train_method_is_called_after_validation(fit):
    def make_model():
        return nn.Sequential(ModeDependentScale(4, 3)).train()

    _, model = assert_matches_reference(fit, make_model, validation=(X, Y))
    assert model[0].scale == 1
