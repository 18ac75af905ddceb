"""`explain` writes a layer as one step, whose formulas are a textbook's and are true."""

import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn
from tinygrad_mlp.methods.grad_mode import composite
from tinygrad_mlp.nn import functional as F

NORM_RULE = "(g - mean(g) - x_hat * mean(g * x_hat)) / sigma"


def get_rule(loss, name="z", **names):
    steps = learn.explain(loss, names).steps
    (formula,) = (flow.formula for step in steps for flow in step.flows if flow.name == name)
    return formula


@pytest.mark.parametrize(
    ("loss_fn", "expected"),
    [
        (nn.CrossEntropyLoss(), "(softmax(z) - one_hot(y)) / 5"),
        (nn.CrossEntropyLoss(reduction="sum"), "softmax(z) - one_hot(y)"),
        (nn.CrossEntropyLoss(label_smoothing=0.2), "(softmax(z) - 0.8 * one_hot(y) - 0.05) / 5"),
        (nn.NLLLoss(), "-one_hot(y) / 5"),
        (lambda z, y: F.mse_loss(z, tg.ones(5, 4)), "2 * (z - data1) / 20"),
        (
            lambda z, y: F.binary_cross_entropy_with_logits(z, tg.rand(5, 4)),
            "(sigmoid(z) - data1) / 20",
        ),
    ],
)
def test_loss_is_one_step(loss_fn, expected):
    z, y = tg.randn(5, 4, requires_grad=True), tg.tensor([0, 3, 1, 1, 2])
    assert get_rule(loss_fn(z, y), z=z, y=y) == expected


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.ReLU(), "d_a * (z > 0)"),
        (nn.LeakyReLU(0.2), "d_a * ((z > 0) + 0.2 * (z <= 0))"),
        (nn.GELU(), "d_a * (Phi(z) + z * phi(z))"),
        (nn.Mish(), "d_a * (tanh(softplus(z)) + z * sigmoid(z) * (1 - tanh(softplus(z)) ** 2))"),
        (nn.Softmax(0), "a * (d_a - sum(d_a * a))"),
        (nn.LayerNorm(4), NORM_RULE),
        (nn.BatchNorm1d(4), NORM_RULE),
        (nn.Linear(4, 2, bias=False), "d_a @ weight"),
    ],
)
def test_layer_is_one_step(layer, expected):
    z = tg.randn(5, 4, requires_grad=True)
    a = layer(z)
    assert get_rule(a.sum(), z=z, a=a) == expected


def test_confident_classifier_has_the_same_rule():
    y = tg.tensor([0, 2, 1, 1])
    z = (25 * F.one_hot(y) + tg.randn(4, 3)).requires_grad_()
    assert get_rule(F.cross_entropy(z, y), z=z, y=y) == "(softmax(z) - one_hot(y)) / 4"


def test_rule_follows_the_real_gradient_and_not_the_layers_name():
    @composite
    def layer_norm(x):  # its variance is a constant to autograd
        return (x - x.mean(1, keepdim=True)) / (
            x.detach().var(1, False, keepdim=True) + 1e-5
        ).sqrt()

    z = tg.randn(5, 4, requires_grad=True)
    a = layer_norm(z)
    assert get_rule(a.sum(), z=z, a=a) == "(d_a - mean(d_a)) / sigma"


def test_users_layer_is_folded_to_a_formula_with_the_right_value():
    class Bump(nn.Module):
        def forward(self, x):
            return (-(x**2)).exp()

    z = tg.tensor(0.5, requires_grad=True)
    a = Bump()(z)
    rule = get_rule(a * 3, z=z, a=a)
    values = {"z": 0.5, "a": math.exp(-0.25), "d_a": 3}
    assert eval(rule, values) == pytest.approx(-3 * math.exp(-0.25))


def test_long_layer_is_shown_in_its_parts():
    query = tg.randn(2, 3, 4, requires_grad=True)
    loss = F.scaled_dot_product_attention(query, query, query, is_causal=True).sum()
    assert "softmax" in [step.op for step in learn.explain(loss).steps]


def test_layer_with_two_outputs_is_shown_op_by_op():
    class Pair(nn.Module):
        def forward(self, x):
            return (first := x.sin()), first * 2

    first, second = Pair()(tg.tensor(1.0, requires_grad=True))
    assert [step.op for step in learn.explain(first * second).steps] == ["mul", "mul", "sin"]


def test_layers_open_on_request():
    model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 3))
    loss = F.cross_entropy(model(tg.tensor([4, 0, 0])), tg.tensor([0, 1, 2]))

    def list_folded_layers(expand):
        return [s.op for s in learn.explain(loss, expand=expand).steps if s.op_count > 1]

    assert len(learn.explain(loss).steps) == 5
    assert "LayerNorm '1'" in list_folded_layers(False)
    for selector in ("1", "LayerNorm", "LayerNorm '1'", "layer_norm", model[1], [nn.LayerNorm]):
        assert set(list_folded_layers(False)) - set(list_folded_layers(selector)) == {
            "LayerNorm '1'"
        }
    assert list_folded_layers(model) == ["cross_entropy"]
    assert list_folded_layers(True) == []
    with pytest.raises(ValueError, match=r"'norm' is not a layer.*LayerNorm '1'"):
        learn.explain(loss, expand="norm")


def test_folded_flows_sum_to_the_gradient():
    z = tg.randn(5, 4, requires_grad=True)
    loss = (z + nn.LayerNorm(4)(z)).sin().sum()
    flows = [f for step in learn.explain(loss).steps for f in step.flows if f.name == "z"]
    loss.backward()
    assert [(flow.path, flow.paths) for flow in flows] == [(1, 2), (2, 2)]
    np.testing.assert_allclose(flows[0].grad + flows[1].grad, z.grad.numpy(), atol=1e-5)


def test_typeset_formula_keeps_its_parentheses():
    a, b = tg.rand(2, 2, requires_grad=True), tg.rand(2, 2)

    class Layer(nn.Module):
        def forward(self, a):
            return (a - (b - a)) * (a @ b) @ (b + 1).T

    table = ElementTree.fromstring(f"<div>{learn.explain(Layer()(a).sum())._repr_html_()}</div>")
    texts = ["".join(element.itertext()) for element in table.iter("math")]
    assert any(re.fullmatch(r"layer1=\(\(a.\(b.a\)\)⊙\(a·b\)\)·data1", text) for text in texts)
