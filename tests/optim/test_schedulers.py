"""Learning-rate schedulers."""

import json

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import optim

SCHEDULES = [
    "StepLR(o, 3, 0.5)",
    "MultiStepLR(o, [7, 2, 7, 0])",
    "ExponentialLR(o, 0.9)",
    "LinearLR(o)",
    "LinearLR(o, 1.0, 0.0, 8)",
    "LambdaLR(o, [lambda e: 1 / (2 + e), lambda e: 0.9**e])",
    "CosineAnnealingLR(o, 5, 0.001)",
    "CosineAnnealingLR(o, 1)",
    "OneCycleLR(o, [1.0, 0.5], 20)",
    "OneCycleLR(o, 1.0, None, 4, 5, 0.25, 'linear', three_phase=True)",
    "OneCycleLR(o, 1.0, 20, cycle_momentum=False)",
    "ConstantLR(o, 0.5, 4)",
    "CyclicLR(o, 0.01, [1.0, 0.5], 3, 2, 'triangular2')",
    "CyclicLR(o, 0.01, 1.0, 3, mode='exp_range', gamma=0.9, cycle_momentum=False)",
    "ReduceLROnPlateau(o, patience=1, cooldown=2, min_lr=[0.002, 0])",
    "ReduceLROnPlateau(o, 'max', 0.5, 0, 0.1, 'abs', eps=0.01)",
    "ExponentialLR(o, 0.9), StepLR(o, 4), LinearLR(o), CosineAnnealingLR(o, 6)",
]
RESTARTING_SCHEDULES = [
    "CosineAnnealingWarmRestarts(o, 3, 2, 0.01)",
    "CyclicLR(o, 0.01, 1.0, 2, scale_fn=lambda cycle: 1 / cycle)",
    "SequentialLR(o, [LinearLR(o), ConstantLR(o, 0.5, 2), CosineAnnealingLR(o, 9)], [4, 8])",
]
METRICS = [3, 2, 2, 2, 2.05, 2.2, 1, 1, 1, 0.99999, 1, 4, 1, 1, 1, 1, 0.5, 1, 1, 1]


def build_schedulers(lib, call, optimizer="SGD"):
    groups = [{"params": [lib.zeros(1, requires_grad=True)], "lr": lr} for lr in (0.1, 0.7)]
    instance = getattr(lib.optim, optimizer)(groups)
    return instance, *eval(f"[{call}]", {**vars(lib.optim.lr_scheduler), "o": instance})


def record_rates(optimizer, *schedulers, metrics=METRICS):
    rows = []
    for metric in metrics:
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step(*[metric] * ("Plateau" in type(scheduler).__name__))
        momenta = [g["betas"][0] if "betas" in g else g["momentum"] for g in optimizer.param_groups]
        rows.append([g["lr"] for g in optimizer.param_groups] + scheduler.get_last_lr() + momenta)
    return rows


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("call", SCHEDULES + RESTARTING_SCHEDULES)
def test_every_step_matches_pytorch(torch, call, optimizer):
    actual, expected = (
        build_schedulers(tg, call, optimizer),
        build_schedulers(torch, call, optimizer),
    )
    assert actual[-1].get_last_lr() == pytest.approx(expected[-1].get_last_lr())
    np.testing.assert_allclose(
        record_rates(*actual), record_rates(*expected), rtol=1e-9, atol=1e-14
    )


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("call", [call for call in SCHEDULES[:-1] if "Plateau" not in call])
def test_step_with_epoch_matches_pytorch(torch, call):
    (_, actual), (optimizer, expected) = build_schedulers(tg, call), build_schedulers(torch, call)
    optimizer.step()
    for epoch in (0, 1, 2, 2, 9, 4):
        actual.step(epoch)
        expected.step(epoch)
        assert actual.get_last_lr() == pytest.approx(expected.get_last_lr())
    with pytest.raises(TypeError, match="Only ReduceLROnPlateau takes a loss"):
        actual.step(0.25)


@pytest.mark.parametrize("call", [call for call in SCHEDULES[:-1] if "Plateau" not in call])
def test_resuming_with_last_epoch_matches_pytorch(torch, call):
    def record_resumed_rates(lib):
        optimizer, first = build_schedulers(lib, call)
        record_rates(optimizer, first, metrics=METRICS[:3])
        second = eval(
            f"{call[:-1]}, last_epoch=2)", {**vars(lib.optim.lr_scheduler), "o": optimizer}
        )
        return record_rates(optimizer, second, metrics=METRICS[:9])

    np.testing.assert_allclose(
        record_resumed_rates(tg), record_resumed_rates(torch), rtol=1e-9, atol=1e-14
    )


@pytest.mark.parametrize("call", [*SCHEDULES, *RESTARTING_SCHEDULES, "InverseTimeLR(o, 4)"])
def test_schedule_resumes_from_json_state_dict(call):
    first, second = build_schedulers(tg, call), build_schedulers(tg, call)
    start = record_rates(*first, metrics=METRICS[:3])
    second[0].load_state_dict(first[0].state_dict())
    for new, old in zip(second[1:], first[1:]):
        new.load_state_dict(json.loads(json.dumps(old.state_dict())))
    assert start + record_rates(*second, metrics=METRICS[3:]) == record_rates(
        *build_schedulers(tg, call)
    )


@pytest.mark.parametrize(
    "call", [*SCHEDULES[:-1], "ReduceLROnPlateau(o, patience=0, min_lr=0.004)"]
)
def test_schedule_resumes_from_pytorch_state_dict(torch, call):
    # Construct the scheduler with other arguments, so that the result depends on the loaded state.
    name = call.partition("(")[0]
    other_arguments = {"MultiStepLR": "[1]", "OneCycleLR": "3.0, 7", "ReduceLROnPlateau": ""}
    other_arguments["CyclicLR"] = "0.2, 0.3"
    other_call = call if name == "LambdaLR" else f"{name}(o, {other_arguments.get(name, 1)})"
    actual, expected = build_schedulers(tg, other_call), build_schedulers(torch, call)
    record_rates(*expected, metrics=METRICS[:3])
    for target, source in zip(actual, expected):
        target.load_state_dict(frozendict(source.state_dict()))
    rates = [record_rates(*objects, metrics=METRICS[3:]) for objects in (actual, expected)]
    np.testing.assert_allclose(*rates, rtol=1e-9, atol=1e-14)


def test_inverse_time_decay_follows_its_formula():
    rates = [row[0] for row in record_rates(*build_schedulers(tg, "InverseTimeLR(o, tau=2.5)"))]
    assert rates == pytest.approx([0.1 / (1 + epoch / 2.5) for epoch in range(1, 21)])


def test_one_cycle_enables_sgd_momentum():
    optimizer, _ = build_schedulers(tg, "OneCycleLR(o, 25.0, 10)")
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = tg.ones(1)
    optimizer.step()
    optimizer.step()
    assert param.item() == pytest.approx(-1 - 1.95)


def test_one_cycle_rejects_steps_past_total():
    with pytest.raises(ValueError, match="total_steps is 5"):
        record_rates(*build_schedulers(tg, "OneCycleLR(o, 1.0, 5)"))


@pytest.mark.parametrize("call", ["StepLR(o, 1)", "ReduceLROnPlateau(o)", "OneCycleLR(o, 1.0, 5)"])
def test_scheduler_on_rprop_is_rejected(call):
    optimizer = optim.Rprop([tg.zeros(1, requires_grad=True)])
    before = dict(optimizer.param_groups[0])
    with pytest.raises(ValueError, match="Rprop reads lr only once"):
        eval(call, {**vars(optim.lr_scheduler), "o": optimizer})
    assert optimizer.param_groups[0] == before


@pytest.mark.parametrize("call", RESTARTING_SCHEDULES)
def test_restarting_schedule_resumes_from_pytorch_state_dict(torch, call):
    actual, expected = build_schedulers(tg, call), build_schedulers(torch, call)
    record_rates(*expected, metrics=METRICS[:5])
    for target, source in zip(actual, expected):
        target.load_state_dict(source.state_dict())
    np.testing.assert_allclose(record_rates(*actual), record_rates(*expected), 1e-9, 1e-14)


def test_warm_restarts_take_fractional_epochs(torch):
    actual, expected = (build_schedulers(lib, RESTARTING_SCHEDULES[0])[1] for lib in (tg, torch))
    for epoch in (0.5, 3, 10.25, 2.75):
        actual.step(epoch)
        expected.step(epoch)
        assert actual.get_last_lr() == pytest.approx(expected.get_last_lr())
