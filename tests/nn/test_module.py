"""Module and its containers."""

from collections import OrderedDict

import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_tensors_close
from tinygrad_mlp import nn
from tinygrad_mlp.core import thread_state


def build_mixed_module(lib):
    """A module with every kind of member, some of them shared."""
    lib.manual_seed(0)
    layers, model = lib.nn, lib.nn.Module()
    model.body = layers.Sequential(OrderedDict(first=layers.Linear(2, 2), act=layers.Tanh()))
    model.scale = layers.Parameter(lib.ones(2))
    model.register_buffer("count", lib.zeros(1, dtype=lib.int64))
    model.register_buffer("scratch", lib.zeros(1), persistent=False)
    model.heads = layers.ModuleList([layers.Linear(2, 1), layers.Linear(2, 1), model.body])
    model.named = layers.ModuleDict({"b": layers.Linear(2, 2, bias=False), "a": layers.ReLU()})
    model.named["b"].weight = model.body.first.weight
    model.extras = layers.ParameterList([lib.zeros(2, 3), layers.Parameter(lib.ones(1))])
    return model


@pytest.mark.parametrize("member_kind", ["parameters", "buffers", "modules", "children"])
def test_member_names_and_order_match_pytorch(torch, member_kind):
    actual, expected = (
        getattr(build_mixed_module(lib), f"named_{member_kind}")() for lib in (tg, torch)
    )
    assert [name for name, _ in actual] == [name for name, _ in expected]


def test_state_dict_and_repr_match_pytorch(torch):
    actual, expected = build_mixed_module(tg), build_mixed_module(torch)
    assert repr(actual) == repr(expected)
    assert list(actual.state_dict()) == list(expected.state_dict())
    for pair in zip(actual.double().state_dict().values(), expected.double().state_dict().values()):
        assert_tensors_close(*pair)


def test_load_state_dict_copies_in_place():
    source, model = nn.Linear(2, 2), nn.Linear(2, 2)
    weight = model.weight
    assert repr(model.load_state_dict(source.state_dict())) == "<All keys matched successfully>"
    expected = source.weight.tolist()
    source.weight.data.zero_()
    assert model.weight is weight and weight.tolist() == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"bias": tg.ones(1)}, "size mismatch for bias"), ({}, "Missing.*bias"), ({"b": 1}, "Unexp")],
)
def test_mismatched_state_dict_changes_nothing(changes, message):
    model = nn.Linear(2, 2)
    before = model.weight.tolist()
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict({"weight": tg.zeros(2, 2), **changes})
    assert model.weight.tolist() == before


@pytest.mark.parametrize("keep_vars", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_assign_matches_pytorch(torch, assign, keep_vars):
    def describe_loaded_model(lib):
        model, source = build_mixed_module(lib), build_mixed_module(lib).double()
        model.scale.requires_grad = False
        before, state = model.state_dict(keep_vars=True), source.state_dict(keep_vars=keep_vars)
        model.load_state_dict(frozendict(state), assign=assign)
        source.scale.data += 1
        return [
            (name, repr(tensor), tensor is before[name], tensor is state[name])
            for name, tensor in model.state_dict(keep_vars=True).items()
        ]

    assert describe_loaded_model(tg) == describe_loaded_model(torch)


@pytest.mark.parametrize("bias", [tg.ones(3), tg.ones(2).long(), [1.0, 1.0]])
def test_failed_assignment_changes_nothing(bias):
    model = nn.Linear(2, 2)
    weight = model.weight
    with pytest.raises((RuntimeError, TypeError), match="bias"):
        model.load_state_dict({"weight": tg.zeros(2, 2), "bias": bias}, assign=True)
    assert model.weight is weight


def test_train_accepts_mode_keyword():
    assert not nn.Dropout().train(mode=False).training


def test_non_strict_load_reports_incompatible_keys():
    result = nn.Linear(1, 1).load_state_dict({"weight": tg.ones(1, 1), "b": 1}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["bias"], ["b"])


def test_train_eval_requires_grad_and_apply_are_recursive():
    model, visited = nn.Sequential(nn.Sequential(nn.Linear(1, 1)), nn.Dropout()), []
    assert not any(module.training for module in model.eval().modules())
    assert all(module.training for module in model.train().modules())
    assert not any(param.requires_grad for param in model.requires_grad_(False).parameters())
    model.apply(lambda module: visited.append(type(module).__name__))
    assert visited == ["Linear", "Sequential", "Dropout", "Sequential"]


def test_gradients_are_converted_and_cleared():
    model = nn.Linear(1, 1)
    model(tg.ones(1, 1)).backward()
    assert model.to("cpu", tg.float64).weight.grad.dtype is tg.float64
    model.zero_grad(set_to_none=False)
    assert model.weight.grad.tolist() == [[0]]
    model.zero_grad()
    assert model.weight.grad is None
    with pytest.raises(RuntimeError, match="CPU only"):
        model.to("cuda")


def test_forward_hooks_change_inputs_and_outputs_until_removed():
    model = nn.Identity()
    before = model.register_forward_pre_hook(lambda module, args: args[0] + 1)
    after = model.register_forward_hook(lambda module, args, out: out * 10)
    assert model(1) == 20
    before.remove()
    after.remove()
    assert model(1) == 1


def test_nodes_record_module_scope_and_error_restores_it():
    model = nn.Sequential(nn.Linear(2, 2))
    assert model(tg.ones(1, 2)).grad_fn.scope == ("linear", (model[0], (model, None)))
    with pytest.raises(RuntimeError):
        model(tg.ones(1, 3))
    assert thread_state.scope is None


def test_members_can_be_replaced_and_deleted():
    model = build_mixed_module(tg)
    model.scale, model.count = None, tg.ones(2)
    del model.heads, model.named, model.extras, model.body.first
    assert {k: v.tolist() for k, v in model.state_dict().items()} == {"count": [1, 1]}
    assert not hasattr(model, "heads")


@pytest.mark.parametrize("build", [nn.ModuleList, lambda layers: nn.Sequential(*layers)])
def test_module_containers_support_list_operations(build):
    a, b, c, d = (nn.Linear(1, 1) for _ in range(4))
    layers = build([a, b])
    layers.append(c)
    layers.insert(0, d)
    assert layers.pop(1) is a
    layers[-1] = a
    assert list(layers) == [d, b, a] and list(layers[1:].append(c)) == [b, a, c]
    assert [name for name, _ in layers.named_children()] == ["0", "1", "2"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: frozendict(a=m),
        lambda m: [frozenset({m})],
        lambda m: [m],
        lambda m: {"a": (m,)},
        lambda m: [m.weight],
        lambda m: {m},
    ],
)
def test_unregistered_parameters_are_rejected(wrap):
    inner, layer = nn.Module(), nn.Linear(1, 1)
    inner.layers = wrap(layer)
    with pytest.raises(ValueError, match=r"Module\.layers is a plain.*ModuleList"):
        list(nn.Sequential(inner).parameters())
    assert len(list(nn.Sequential(inner, layer).parameters())) == 2


def test_list_without_trainable_parameters_is_accepted():
    model = nn.Linear(1, 1)
    model.others = [nn.Tanh(), 3, nn.Linear(1, 1).requires_grad_(False)]
    assert len(list(model.parameters())) == 2


def test_construction_errors_suggest_fix():
    class MissingSuperInit(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(1, 1)

    with pytest.raises(AttributeError, match=r"super\(\).__init__"):
        MissingSuperInit()
    with pytest.raises(TypeError, match="must be a Parameter"):
        nn.Linear(1, 1).weight = tg.ones(1, 1)
    with pytest.raises(TypeError, match="parentheses"):
        nn.Sequential(nn.Tanh)
    with pytest.raises(NotImplementedError, match="no forward"):
        nn.Module()(1)
