"""Optimizers: agreement with PyTorch, closed-form updates, and the requirements of compilation."""

import copy
import pickle

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_tensors_close, values
from tinygrad_mlp import nn, optim
from tinygrad_mlp.execution.deferred import policy

PYTORCH_OPTIMIZERS = [
    "SGD(p, 0.1)",
    "SGD(p, 0.1, momentum=0.9, weight_decay=0.01)",
    "SGD(p, 0.1, momentum=0.9, dampening=0.4)",
    "SGD(p, 0.1, dampening=0.4, maximize=True)",
    "SGD(p, 0.1, momentum=0.8, nesterov=True, weight_decay=0.01)",
    "Adam(p)",
    "Adam(p, 0.05, (0.0, 0.5), 1e-3, weight_decay=0.1, amsgrad=True, maximize=True)",
    "AdamW(p, 0.05)",
    "AdamW(p, 0.05, weight_decay=0.3, amsgrad=True)",
    "Rprop(p)",
    "Rprop(p, 0.1, (0.3, 1.5), (0.02, 0.2), maximize=True)",
    "RMSprop(p)",
    "RMSprop(p, 0.02, 0.9, weight_decay=0.1, momentum=0.5, centered=True)",
    "Adadelta(p, 0.5, 0.8, weight_decay=0.1)",
    "Adagrad(p)",
    "Adamax(p, 0.05, weight_decay=0.1, maximize=True)",
    "NAdam(p, 0.05, weight_decay=0.1, decoupled_weight_decay=True)",
    "RAdam(p, 0.05, (0.8, 0.9), weight_decay=0.1)",
    "Adagrad(p, 0.1, 0.2, 0.05, 0.3)",
]
EXTRA_OPTIMIZERS = [
    "NormalizedGD(p)",
    *(f"Rprop(p, variant={v!r})" for v in ("rprop-", "rprop+", "irprop+")),
]


def build_model_and_optimizer(lib, call, dtype="float64"):
    lib.manual_seed(0)
    layers = lib.nn.Linear(3, 4), lib.nn.Tanh(), lib.nn.Linear(4, 2)
    model = lib.nn.Sequential(*layers).to(getattr(lib, dtype))
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.03}]
    return model, eval(call, {**vars(lib.optim), "p": groups})


def take_steps(lib, model, optimizer, steps):
    for step in steps:
        x, y = (lib.tensor(values(5, n, seed=step), dtype=model[0].bias.dtype) for n in (3, 2))

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = lib.nn.functional.mse_loss(model(x), y)
            loss.backward()
            return loss

        if step % 4 == 3 or optimizer.defaults.get("variant") == "irprop+":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


def train_parameters(lib, model, optimizer, steps):
    take_steps(lib, model, optimizer, steps)
    return [param.tolist() for param in model.parameters()]


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "LBFGS"]
)
def test_repr_matches_pytorch(torch, name):
    actual, expected = (getattr(lib.optim, name)([lib.ones(1)]) for lib in (tg, torch))
    assert repr(actual) == repr(expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("call", PYTORCH_OPTIMIZERS)
def test_every_step_matches_pytorch(torch, call, dtype):
    actual, expected = (
        build_model_and_optimizer(tg, call, dtype),
        build_model_and_optimizer(torch, call, dtype),
    )
    for step in range(12):
        train_parameters(tg, *actual, [step])
        train_parameters(torch, *expected, [step])
        for a, b in zip(actual[0].parameters(), expected[0].parameters()):
            assert_tensors_close(a, b)
            assert_tensors_close(a.grad, b.grad)


@pytest.mark.parametrize("call", PYTORCH_OPTIMIZERS)
def test_training_resumes_from_pytorch_state_dict(torch, call):
    actual, expected = build_model_and_optimizer(tg, call), build_model_and_optimizer(torch, call)
    train_parameters(torch, *expected, range(3))
    for target, source in zip(actual, expected):
        target.load_state_dict(source.state_dict())
    for a, b in zip(
        train_parameters(tg, *actual, range(3, 6)), train_parameters(torch, *expected, range(3, 6))
    ):
        np.testing.assert_allclose(a, b, atol=1e-11)


def copy_via_state_dict(call, pair):
    new_pair = build_model_and_optimizer(tg, call)
    for new, old in zip(new_pair, pair):
        new.load_state_dict(old.state_dict())
    return new_pair


@pytest.mark.parametrize(
    "make_copy",
    [
        copy_via_state_dict,
        lambda _, pair: copy.deepcopy(pair),
        lambda _, p: pickle.loads(pickle.dumps(p)),
    ],
    ids=["state_dict", "deepcopy", "pickle"],
)
@pytest.mark.parametrize("call", PYTORCH_OPTIMIZERS + EXTRA_OPTIMIZERS)
def test_copy_trains_identically_and_independently(call, make_copy):
    original = build_model_and_optimizer(tg, call)
    train_parameters(tg, *original, range(3))
    duplicate = make_copy(call, original)
    assert train_parameters(tg, *duplicate, range(3, 6)) == train_parameters(
        tg, *original, range(3, 6)
    )


@pytest.mark.parametrize("call", PYTORCH_OPTIMIZERS + EXTRA_OPTIMIZERS)
def test_state_is_preallocated_and_updated_in_place(call):
    model, optimizer = build_model_and_optimizer(tg, call)

    def collect_arrays():
        states = [optimizer.state[param].values() for param in model.parameters()]
        return [tensor.array for group in (*states, model.parameters()) for tensor in group]

    before, start = collect_arrays(), copy.deepcopy(optimizer.state_dict())
    train_parameters(tg, model, optimizer, range(2))
    optimizer.load_state_dict(start)
    assert all(a is b for a, b in zip(before, collect_arrays(), strict=True))


@pytest.mark.parametrize("call", PYTORCH_OPTIMIZERS + EXTRA_OPTIMIZERS)
def test_frozen_parameters_and_missing_gradients_are_skipped(call):
    model, optimizer = build_model_and_optimizer(tg, call)
    before = train_parameters(tg, model, optimizer, range(2))
    model[0].weight.grad, model[0].bias.requires_grad = None, False
    grad = model[2].weight.grad.tolist()
    optimizer.step(lambda: 1.0)
    after = [param.tolist() for param in model.parameters()]
    assert after[:2] == before[:2] and after[2] != before[2]
    assert model[2].weight.grad.tolist() == grad


def test_groups_and_state_dict_may_be_frozendicts():
    param = tg.zeros(1, requires_grad=True)
    optimizer = optim.SGD([frozendict(params=[param], lr=0.5)], momentum=0.5)
    state = frozendict({0: frozendict(momentum_buffer=tg.full((1,), 4.0))})
    groups = [frozendict(group) for group in optimizer.state_dict()["param_groups"]]
    optimizer.load_state_dict(frozendict(state=state, param_groups=groups))
    param.grad = tg.ones(1)
    optimizer.step()
    assert param.item() == -0.5 * (0.5 * 4 + 1)


def test_state_follows_later_dtype_conversion():
    late, early = (
        build_model_and_optimizer(tg, "Adam(p)", "float32"),
        build_model_and_optimizer(tg, "Adam(p)"),
    )
    late[0].double()
    assert train_parameters(tg, *late, range(3)) == train_parameters(tg, *early, range(3))


def record_updates(make_optimizer, gradients, losses=None, dtype=tg.float64):
    """Return the decrease of one weight at each step, for the given `gradients`."""
    param = tg.zeros(1, dtype=dtype, requires_grad=True)
    optimizer, positions = make_optimizer([param]), [0.0]
    for gradient, loss in zip(gradients, losses or gradients):
        param.grad = tg.tensor([gradient], dtype=dtype)
        optimizer.step(lambda loss=loss: loss)
        positions.append(param.item())
    return pytest.approx(-np.diff(positions), rel=1e-6, abs=1e-12)


@pytest.mark.parametrize(
    ("variant", "losses", "expected"),
    [
        ("irprop-", None, [0, 0.072]),
        ("rprop-", None, [-0.072, 0.036]),
        ("rprop+", None, [-0.144, 0.072]),
        ("irprop+", [5, 4, 3, 3.5, 3], [-0.144, 0.072]),
        ("irprop+", [5, 4, 3, 2, 1], [0, 0.072]),
    ],
)
def test_rprop_variants_at_sign_change(variant, losses, expected):
    updates = record_updates(
        lambda p: optim.Rprop(p, 0.1, variant=variant), [1, 1, 1, -1, 1], losses
    )
    assert updates == [0.1, 0.12, 0.144, *expected]


def test_rprop_step_grows_with_tiny_gradients():
    assert record_updates(lambda p: optim.Rprop(p, 0.1), [1e-25] * 2, dtype=tg.float32) == [
        0.1,
        0.12,
    ]


def test_irprop_plus_requires_closure():
    param = tg.zeros(1, requires_grad=True)
    param.grad = tg.ones(1)
    with pytest.raises(RuntimeError, match=r"step\(closure\)"):
        optim.Rprop([param], variant="irprop+").step()
    assert param.item() == 0


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30, 0])
def test_normalized_gd_has_fixed_step_length(scale):
    param = tg.zeros(2, requires_grad=True)
    param.grad = tg.tensor([3.0, -4.0]) * scale
    optim.NormalizedGD([param], lr=0.5).step()
    assert param.tolist() == pytest.approx([-0.3, 0.4] if scale else [0, 0])


def test_duplicate_parameter_is_updated_once():
    assert record_updates(lambda p: optim.SGD(p + p, 0.1), [1]) == [0.1]


def test_tied_weights_get_one_accumulated_update():
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    second.weight = nn.init.constant_(first.weight, 3)
    model = nn.Sequential(first, second)
    model(tg.ones(1, 1)).backward()
    optim.SGD(model.parameters(), lr=0.25).step()
    assert first.weight.item() == 3 - 0.25 * 6


def test_subclass_can_override_step():
    class Summing(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

        @tg.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    if len(state) == 0:
                        state.update(count=0, total=tg.zeros_like(p))
                    state["count"] += 1
                    p.data.add_(state["total"].add_(p.grad), alpha=-group["lr"] / state["count"])

    assert record_updates(Summing, [1, 3]) == [0.1, 0.2]
    param = tg.zeros(1, requires_grad=True)
    param.grad, old, new = tg.ones(1), Summing([param]), Summing([param])
    old.step()
    new.load_state_dict(old.state_dict())
    old.step()
    assert (new.state[param]["count"], new.state[param]["total"].item()) == (1, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("SGD([])", "empty"),
        ("SGD(p[0])", "Pass model.parameters"),
        ("SGD(model)", "Pass model.parameters"),
        ("SGD([p[0] * 2])", "non-leaf"),
        ("SGD([{'params': p}, {'params': p}])", "more than one group"),
        ("SGD(p, lr=-1)", "lr must be"),
        ("SGD(p, nesterov=True)", "momentum"),
        ("Adam(p, betas=(0.9, 1))", "betas"),
        ("Rprop(p, variant='plus')", "irprop-"),
        ("Adam(p).load_state_dict(SGD(p).state_dict())", "another kind"),
        ("SGD(p).load_state_dict(SGD(p[:1]).state_dict())", "groups of"),
        ("Rprop(p).load_state_dict(Rprop(p[::-1]).state_dict())", "has shape"),
    ],
)
def test_invalid_arguments_are_reported(call, message):
    model = nn.Linear(2, 1)
    with pytest.raises((ValueError, TypeError), match=message):
        eval(call, {**vars(optim), "p": list(model.parameters()), "model": model})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("call", PYTORCH_OPTIMIZERS + EXTRA_OPTIMIZERS)
def test_native_update_matches_rule(call, dtype, monkeypatch):
    monkeypatch.setattr(policy, "LOAD_THRESHOLD", 0)
    results = []
    for threshold in (np.inf, 0):
        monkeypatch.setattr(policy, "COMPILE_THRESHOLD", threshold)
        monkeypatch.setattr(policy, "MAX_PLAN_COUNT", 0)  # the gradients stay eager
        tg.explain_deferred_execution(reset=True)
        model, optimizer = build_model_and_optimizer(tg, call, dtype)
        take_steps(tg, model, optimizer, range(3))
        optimizer.param_groups[0]["lr"] *= 0.5
        take_steps(tg, model, optimizer, range(3, 5))
        model[2].bias.requires_grad = False
        results.append(train_parameters(tg, model, optimizer, range(5, 8)))
    if "NormalizedGD" in call:  # its sum rounds differently
        for expected, actual in zip(*results):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
    else:
        assert results[0] == results[1]
    assert ("optimizer steps" in tg.explain_deferred_execution()) == ("irprop+" not in call)


def train_with_muon(lib, options, wrap=lambda step: step):
    params = [lib.tensor(values(*shape)).float().requires_grad_() for shape in ((5, 3), (3, 4))]
    optimizer = lib.optim.Muon(params, 0.05, **options)

    @wrap
    def step():
        optimizer.zero_grad()
        (params[0] @ params[1]).sin().sum().backward()
        optimizer.step()

    for _ in range(6):
        step()
    return params


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}]
)
@pytest.mark.parametrize("wrap", [lambda step: step, tg.compile], ids=["eager", "compiled"])
def test_muon_matches_pytorch(torch, options, wrap):
    for pair in zip(train_with_muon(tg, options, wrap), train_with_muon(torch, options)):
        assert_tensors_close(*pair)


def test_muon_rejects_a_bias():
    with pytest.raises(ValueError, match="only matrices"):
        optim.Muon(nn.Linear(2, 2).parameters())


@pytest.mark.parametrize(
    "options",
    ["", "avg_fn=get_ema_avg_fn(0.7)", "multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True"],
)
def test_averaged_model_matches_pytorch(torch, options):
    def compute_average(lib):
        model, optimizer = build_model_and_optimizer(lib, "SGD(p, 0.1)")
        model.register_buffer("total", lib.zeros(2).double())
        average = eval(f"AveragedModel(m, {options})", {**vars(lib.optim.swa_utils), "m": model})
        for step in range(4):
            take_steps(lib, model, optimizer, [step])
            model.total += step
            average.update_parameters(model)
        return average.state_dict()

    actual, expected = compute_average(tg), compute_average(torch)
    assert list(actual) == list(expected)
    for name in expected:
        assert_tensors_close(actual[name], expected[name])
