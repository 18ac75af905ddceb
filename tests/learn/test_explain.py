import math
from xml.etree import ElementTree

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn, ops


def build_network():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    return model, nn.CrossEntropyLoss()(model(tg.randn(5, 3)), tg.randint(2, (5,)))


def test_step_reports_op_rule_and_gradients():
    w, x = tg.tensor(0.5, requires_grad=True), tg.tensor(3.0)
    z = w * x
    a = z.tanh()
    first, second, third = learn.explain(a * 2).steps
    assert (first.op, second.op, third.op) == ("mul", "tanh", "mul")
    assert second.formula == "tanh(z)"
    assert second.grad == 2
    assert second.flows[0].statement == "d_z = d_a * (1 - a ** 2)"
    assert second.flows[0].grad == pytest.approx(2 / math.cosh(1.5) ** 2)
    assert third.flows[0].statement == "d_w = d_z * x"
    assert third.flows[0].grad == pytest.approx(6 / math.cosh(1.5) ** 2)


def test_gradients_of_multiple_paths_are_summed():
    w = tg.tensor(3.0, requires_grad=True)
    explanation = learn.explain(w * w + 5 * w)
    flows = [flow for step in explanation.steps for flow in step.flows if flow.name == "w"]
    assert [(flow.grad, flow.total) for flow in flows] == [(5, 5), (3, 8), (3, 11)]
    assert "path 3 of 3: paths add, total 11" in str(explanation)
    assert explanation.gradients == {"w": 11}


def test_broadcast_gradient_is_summed():
    bias = tg.zeros(3, requires_grad=True)
    (flow,) = learn.explain((tg.ones(4, 3) + bias).sum()).steps[-1].flows
    assert flow.formula == "d_add1.sum(axis=0)"
    assert flow.grad.tolist() == [4, 4, 4]
    assert "broadcast" in flow.remark


def test_graph_and_grads_are_unchanged():
    model, loss = build_network()
    model[0].weight.grad = old = tg.ones(4, 3)
    loss.retain_grad()
    explanation = learn.explain(loss)
    assert model[0].weight.grad is old and (old == 1).all()
    assert model[0].bias.grad is None and loss.grad is None
    assert loss.grad_fn.op is ops.div
    assert str(learn.explain(loss)) == str(explanation)
    model.zero_grad()
    loss.backward()
    for name, param in model.named_parameters():
        np.testing.assert_array_equal(explanation.gradients[name], param.grad.numpy())


def test_step_names_layer_and_parameters():
    text = str(learn.explain(build_network()[1]))
    assert "[linear, in Linear '2']" in text
    assert "d_2.weight = d_linear2.T @ tanh1" in text


def test_parameters_of_two_models_get_prefixes():
    encoder, decoder = nn.Linear(2, 1), nn.Linear(1, 2)
    gradients = learn.explain(decoder(encoder(tg.ones(3, 2))).sum()).gradients
    assert {"encoder.weight", "decoder.weight"} < set(gradients)


def test_custom_op_and_function_use_their_own_rules():
    class Cube(tg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return grad * 3 * ctx.saved_tensors[0] ** 2

    incorrect_op = tg.Op("sinh", np.sinh, grad=lambda grad, out, x: 7 * grad)
    w = tg.tensor(2.0, requires_grad=True)
    explanation = learn.explain(tg.apply(incorrect_op, Cube.apply(w)))
    assert explanation.steps[0].flows[0].formula == "7 * d_loss"
    assert "w ** 2" in explanation.steps[1].flows[0].formula
    assert explanation.gradients == {"w": 84}


@pytest.mark.parametrize(
    "formula",
    [
        lambda w: w[[0, 0, 1]][:, 1:].prod(),
        lambda w: w.sort(1).values.cumsum(1).cumprod(0).sum(),
        lambda w: tg.stack([w, w.T.T]).logsumexp(0).norm(),
        lambda w: w.clone().mul_(2).relu_().max(),
        lambda w: nn.functional.dropout(w).double().var(),
        lambda w: tg.autograd.grad((w**3).sum(), w, create_graph=True)[0].sum(),
    ],
)
def test_explains_and_draws_various_graphs(formula):
    w = tg.randn(2, 3, requires_grad=True)
    loss = formula(w)
    explanation = learn.explain(loss)
    assert "d_w" in learn.draw(loss, fold=False).svg
    for expand in (False, True):
        ElementTree.fromstring(f"<div>{learn.explain(loss, expand=expand)._repr_html_()}</div>")
    loss.backward()
    np.testing.assert_array_equal(explanation.gradients["w"], w.grad.numpy())


def test_html_table_has_one_row_per_flow_and_escapes_names():
    name, w = "<b>w</b> & co", tg.tensor(3.0, requires_grad=True)
    html = learn.explain(w * w.sin(), names={name: w})._repr_html_()
    page = ElementTree.fromstring(f"<div>{html}</div>")
    assert not list(page.iter("b"))
    rules = ["".join(row[2].find(".//math").itertext()) for row in page.find("table/tbody")]
    assert rules[0] == f"∂loss∂{name}=∂loss∂loss·sin1"
    assert len(rules) == 3


def test_rejects_invalid_loss():
    model, loss = build_network()
    with pytest.raises(TypeError, match=r"without \.item"):
        learn.explain(loss.item())
    with pytest.raises(RuntimeError, match="does not require grad"):
        learn.explain(loss.detach())
    with pytest.raises(RuntimeError, match="only for a scalar"):
        learn.explain(tg.ones(2, requires_grad=True) * 2)
    loss.backward()
    tg.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="Call explain or draw before backward"):
        learn.explain(loss)


def test_anomaly_detection_reports_op_and_source_line():
    w = tg.tensor(-1.0, requires_grad=True)
    with tg.autograd.set_detect_anomaly(True):
        loss = w.sqrt() * w
        with pytest.raises(RuntimeError, match=r"sqrt, at .*\n    loss = w.sqrt\(\) \* w"):
            loss.backward()


@pytest.mark.parametrize(
    "get_target", [tg.Tensor.clone, lambda grad: grad], ids=["clone", "same tensor"]
)
def test_function_that_writes_to_its_gradient_reports_both_values(get_target):
    class Ramp(tg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clamp(min=0)

        @staticmethod
        def backward(ctx, grad):
            grad = get_target(grad)
            grad[ctx.saved_tensors[0] < 0] = 0
            return grad

    w = tg.tensor([-1.0, 2.0], requires_grad=True)
    explanation = learn.explain((Ramp.apply(w) * 3).sum())
    assert (
        explanation.gradients["w"].tolist()
        == explanation.steps[-1].flows[0].grad.tolist()
        == [0, 3]
    )
    assert explanation.steps[-1].grad.tolist() == [3, 3]


@pytest.mark.parametrize(
    "get_view",
    [lambda g: g[1:][0], lambda g: g.T[:, 1], lambda g: g.view(-1)[2:], lambda g: g[tg.tensor(1)]],
    ids=["slice", "transpose", "reshape", "select"],
)
def test_formula_includes_write_through_view(get_view):
    def zero_second_row(grad, out, x):
        result = grad.clone()
        get_view(result).zero_()
        return result

    w = tg.ones(2, 2, requires_grad=True)
    loss = (3 * tg.apply(tg.Op("masked", np.copy, zero_second_row), w)).sum()
    (flow,) = learn.explain(loss).steps[-1].flows
    assert flow.grad.tolist() == [[3, 3], [0, 0]]
    assert "replaced(" in flow.formula


def test_rejects_op_rule_that_overwrites_its_gradient():
    double = tg.Op("double", lambda x: 2 * x, lambda grad, out, x: grad.mul_(2))
    with pytest.raises(RuntimeError, match="rule of double modifies its grad"):
        learn.explain(3 * tg.apply(double, tg.tensor(1.0, requires_grad=True)))
