"""Schedulers that native code follows without returning to Python."""

import math

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.training.reference_loop import X, Y, assert_matches_reference, make_model_and_optimizer
from tinygrad_mlp import nn, optim
from tinygrad_mlp.optim import lr_scheduler
from tinygrad_mlp.training.runners import CompiledRunner


def make_grouped_adamw(params):
    first, *others = params
    groups = [{"params": [first], "lr": 0.03, "weight_decay": 0.0}, {"params": others}]
    return optim.AdamW(groups, lr=0.01, weight_decay=0.3)


class WarmUpLR(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [rate * min(1, self.last_epoch / 7) for rate in self.base_lrs]


class AlternatingLR(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [0.02 if self.last_epoch % 5 in (1, 2) else 0.001] * 2  # the same two objects


class HalvingScheduler:
    def __init__(self, optimizer):
        self.group = optimizer.param_groups[0]

    def step(self):
        self.group["lr"] /= 2


SCHEDULERS = {
    "rate through zero": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: n % 3),
    "cyclic momentum": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.001, 0.02, 4),
    "subclass": WarmUpLR,
    "recurring objects": AlternatingLR,
    "duck type": HalvingScheduler,
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)],
        [6],
    ),
    "all settings": lambda optimizer: lr_scheduler.LambdaScheduler(
        optimizer,
        lr=[math.sqrt, lambda n: 1],
        weight_decay=lambda n: 1 + n,
        momentum=lambda n: 0.9**n,
    ),
    "decay through zero": lambda optimizer: lr_scheduler.LambdaScheduler(
        optimizer, weight_decay=lambda n: n // 8 % 2
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(("interval", "batch_size"), [("step", 5), ("step", 23), ("epoch", 5)])
def test_schedule_matches_reference_loop(name, interval, batch_size):
    history, _ = assert_matches_reference(
        tg.fit,
        make_optimizer=make_grouped_adamw,
        make_options=lambda _, optimizer: {"scheduler": SCHEDULERS[name](optimizer)},
        scheduler_interval=interval,
        batch_size=batch_size,
        epochs=18,
        validation=(X[:7], Y[:7]),
    )
    assert history.compiled


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_early_stop_leaves_scheduler_at_last_step(fit, interval):
    model, optimizer = make_model_and_optimizer()
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.99)
    options = {"scheduler": scheduler, "scheduler_interval": interval, "tol": 1, "tol_patience": 3}
    assert len(fit(model, nn.MSELoss(), optimizer, X, Y, batch_size=5, **options).lr) == 4
    step_count = 20 if interval == "step" else 4
    assert scheduler.last_epoch == step_count
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.05 * 0.99**step_count)


def test_schedule_error_is_raised_at_its_step(fit):
    model, optimizer = make_model_and_optimizer(make_optimizer=optim.Adam)
    scheduler = lr_scheduler.LambdaLR(optimizer, ([1.0] * 13).__getitem__)
    options = {"scheduler": scheduler, "scheduler_interval": "step", "batch_size": 5}
    with pytest.raises(IndexError):
        fit(model, nn.MSELoss(), optimizer, X, Y, **options)
    assert optimizer.state[model[0].weight]["step"].item() == 13


def test_per_step_schedule_runs_in_few_native_calls(monkeypatch):
    runners, run_epochs = [], CompiledRunner.run_epochs
    monkeypatch.setattr(CompiledRunner, "run_epochs", lambda x: (runners.append(x), run_epochs(x)))
    model, optimizer = make_model_and_optimizer()
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda n: n % 100 / 100)
    options = {"scheduler": scheduler, "scheduler_interval": "step", "batch_size": 1}
    tg.fit(model, nn.MSELoss(), optimizer, X, Y, **options)
    assert len(runners) < 100  # of 2,300 steps
    assert len(set(runners)) == 1


def test_rule_that_branches_on_zero_rate_follows_schedule(fit):
    class CountingSGD(optim.Optimizer):
        def rule(self, param, grad, state, hyper):
            param -= grad * hyper["lr"] if hyper["lr"] > 0 else 0.01

    assert_matches_reference(
        fit,
        make_optimizer=lambda params: CountingSGD(params, {"lr": 0.1}),
        make_options=lambda _, optimizer: {
            "scheduler": lr_scheduler.LambdaLR(optimizer, lambda n: float(n not in (0, 9)))
        },
        scheduler_interval="step",
    )


def test_lambda_scheduler_scales_initial_settings():
    optimizer = make_grouped_adamw(nn.Linear(1, 1).parameters())
    scheduler = SCHEDULERS["all settings"](optimizer)
    scheduler.step(4)
    settings = [(g["lr"], g["weight_decay"], *g["betas"]) for g in optimizer.param_groups]
    np.testing.assert_allclose(settings, [(0.06, 0, 0.9**5, 0.999), (0.01, 1.5, 0.9**5, 0.999)])
    with pytest.raises(ValueError, match="decay is None in group 0"):
        lr_scheduler.LambdaScheduler(optimizer, decay=math.sqrt)


def test_invalid_scheduler_interval_is_rejected():
    model, optimizer = make_model_and_optimizer()
    with pytest.raises(ValueError, match="not 'batch'"):
        tg.fit(model, nn.MSELoss(), optimizer, X, Y, scheduler_interval="batch")
    options = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "scheduler_interval": "step"}
    with pytest.raises(ValueError, match="loss of an epoch"):
        tg.fit(model, nn.MSELoss(), optimizer, X, Y, **options)
