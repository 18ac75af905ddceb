"""Saving whole Modules."""

import argparse
import functools
import io
import sys
from types import ModuleType

import numpy as np
import pytest
import safetensors.numpy

import tinygrad_mlp as tg
from tinygrad_mlp import nn
from tinygrad_mlp.nn import functional as F


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = argparse.Namespace(scale=2.0, offset=tg.ones(1), mean=np.arange(3.0))
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.GELU())
        self.heads = nn.ModuleDict({"tied": nn.Linear(3, 3, bias=False), "same": self.body[0]})
        self.heads["tied"].weight = self.body[0].weight
        self.gains = nn.ParameterList([nn.Parameter(tg.rand(3), requires_grad=False)])
        self.activations = [tg.tanh, F.relu, functools.partial(F.leaky_relu, negative_slope=0.3)]
        self.register_buffer("shift", tg.rand(3), persistent=False)
        self.register_forward_hook(self.scale_output)

    def scale_output(self, module, inputs, output):
        return output * self.config.scale + self.config.offset

    def forward(self, x):
        x = self.heads["tied"](self.body(x)) * self.gains[0] + self.shift
        return sum(activation(x) for activation in self.activations)


@pytest.fixture(autouse=True)
def importable_network(monkeypatch):
    monkeypatch.setitem(sys.modules, "user_models", module := ModuleType("user_models"))
    monkeypatch.setattr(Network, "__module__", "user_models")
    module.Network = Network


def save_bytes(value):
    tg.save(value, file := io.BytesIO())
    return file.getvalue()


def load_module(content):
    return tg.load(io.BytesIO(content), weights_only=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrap", [lambda model: model, tg.compile])
def test_module_round_trips(wrap):
    model, x = Network(), tg.randn(5, 3)
    model(x)
    loaded = load_module(save_bytes({"model": wrap(model.eval())}))["model"]
    assert type(loaded) is Network and repr(loaded) == repr(model)
    assert loaded(x).equal(model(x)) and list(loaded.state_dict()) == list(model.state_dict())
    assert loaded.heads["tied"].weight is loaded.body[0].weight
    assert loaded.heads["same"] is loaded.body[0] and not loaded.gains[0].requires_grad


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("namespace", [nn.utils, nn.utils.parametrizations])
@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_parametrized_layer_round_trips(namespace, name):
    model, x = getattr(namespace, name)(nn.Linear(3, 3)), tg.randn(2, 3)
    loaded = load_module(save_bytes(model))
    assert loaded(x).equal(model(x)) and list(loaded.state_dict()) == list(model.state_dict())


@pytest.mark.parametrize("weights_only", [None, True])
def test_module_needs_weights_only_false(weights_only):
    with pytest.raises(RuntimeError, match="pass weights_only=False"):
        tg.load(io.BytesIO(save_bytes(nn.Linear(1, 1))), weights_only=weights_only)


def test_version_1_file_cannot_hold_a_module():
    content = save_bytes(nn.Linear(1, 1)).replace(b'version\\": 2', b'version\\": 1')
    with pytest.raises(RuntimeError, match="damaged"):
        tg.load(io.BytesIO(content))


def test_file_has_state_dict_names_and_no_internal_names():
    content = save_bytes(model := Network())
    assert content.count(b"tinygrad_mlp") == 1 and b"_modules" not in content  # the metadata key
    weight = safetensors.numpy.load(content)["body.0.weight"]
    assert weight.tolist() == model.body[0].weight.tolist()


def test_unpicklable_attribute_is_omitted_with_warnings():
    model, scale = nn.Linear(1, 1), tg.ones(1)
    model.steps, model.scale = [scale, lambda x: x], scale
    with pytest.warns(UserWarning, match="save omits steps"):
        content = save_bytes(model)
    with pytest.warns(UserWarning, match="steps could not be saved"):
        loaded = load_module(content)
    assert loaded.weight.equal(model.weight) and loaded.scale.equal(scale)


def test_local_class_keeps_its_weights():
    class Local(nn.Linear): ...

    with pytest.warns(UserWarning, match="top level"):
        content = save_bytes(Local(1, 1))
    assert set(safetensors.numpy.load(content)) == {"weight", "bias"}
    with pytest.raises(RuntimeError, match=r"cannot import .*Local"):
        load_module(content)
