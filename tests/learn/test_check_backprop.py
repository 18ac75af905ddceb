import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn

MANUAL_BACKPROP = """
def backprop(params, x, y):
    W1, b1, W2, b2, W3, b3 = params.values()
    z1 = x @ W1.T + b1
    a1 = np.tanh(z1)
    a2 = 1 / (1 + np.exp(-(a1 @ W2.T + b2)))
    error = a2 @ W3.T + b3 - y
    d3 = 2 * error / error.size
    d2 = (d3 @ W3) * a2 * (1 - a2)
    d1 = (d2 @ W2) * (1 - a1**2)
    grads = [d1.T @ x, d1.sum(0), d2.T @ a1, d2.sum(0), d3.T @ a2, d3.sum(0)]
    return (error**2).mean(), dict(zip(params, grads))
"""


def check_mutated_source(original="", replacement="", dtype=tg.float32, **options):
    assert original in MANUAL_BACKPROP
    exec(MANUAL_BACKPROP.replace(original, replacement), namespace := {"np": np})
    layers = nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 2)
    model, x, y = nn.Sequential(*layers).to(dtype), tg.randn(7, 3), tg.randn(7, 2)
    options = {"timing": False} | options
    return learn.check_backprop(namespace["backprop"], model, nn.MSELoss(), x, y, **options)


def test_correct_function_passes_and_is_timed():
    report = check_mutated_source(timing=True)
    assert report and report.wrong is None
    assert list(report.seconds) == ["yours", "eager", "engine"]
    assert str(report).startswith("The loss and all 6 gradients agree")


@pytest.mark.parametrize("dtype", [tg.float32, tg.float64])
@pytest.mark.parametrize(
    ("original", "replacement", "first_wrong", "diagnosis"),
    [
        ("2 * error", "-2 * error", "4.weight", "a sign"),
        ("(1 - a1**2)", "(a1**2 - 1)", "0.weight", "a sign"),
        (" / error.size", "", "4.weight", "a missing 1/n. It is 14 times too large"),
        ("error.size", "len(x)", "4.weight", "a missing 1/n for the outputs"),
        ("2 * error", "error", "4.weight", "a missing 2"),
        ("2 * error / error.size", "-error", "4.weight", "a sign, and a missing 1/n"),
        ("d2.sum(0)", "d2.mean(0)", "2.bias", "a 1/n too many"),
        ("d2.sum(0)", "d2", "2.bias", "a missing sum over the rows"),
        ("d2.sum(0)", "d2.sum(0, keepdims=True)", "2.bias", "the shape"),
        ("d3.T @ a2", "a2.T @ d3", "4.weight", "a transpose"),
        ("d2.T @ a1", "a1.T @ d2", "2.weight", "a transpose"),
        ("d2 @ W2", "d2 @ W2.T", "0.weight", "a transpose. Going back through Linear '2'"),
        (" * (1 - a1**2)", "", "0.weight", "activation derivative. The gradient went through Tanh"),
        (" * a2 * (1 - a2)", "", "2.weight", "went through Sigmoid '3' unchanged"),
        ("1 - a1**2", "1 - z1**2", "0.weight", "Tanh '1' was taken at the wrong value"),
        ("1 - a1**2", "1 - np.tanh(a1) ** 2", "0.weight", "Tanh '1' was taken at the wrong value"),
        ("1 - a1**2", "1 - a1", "0.weight", "a missing factor or square"),
        ("1 - a1**2", "np.cos(a1)", "0.weight", "none of the usual ones"),
        ("d1.T @ x", "1.01 * d1.T @ x", "0.weight", "a constant factor"),
        ("d1.T @ x", "W1 * np.nan", "0.weight", "a NaN"),
        ("d3.T @ a2, d3.sum(0)", "d3.T @ a2", "4.bias", "a missing gradient"),
        ("(error**2).mean()", "(error**2).sum()", "loss", "the line that computes the loss"),
    ],
)
def test_diagnoses_common_mistakes(original, replacement, first_wrong, diagnosis, dtype):
    report = check_mutated_source(original, replacement, dtype)
    assert not report
    assert report.wrong == first_wrong
    assert diagnosis in report.slip and report.slip in str(report)


def test_detects_mistake_in_vanishing_gradient():
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(3, 3), nn.Sigmoid())))
    arguments = model, nn.MSELoss(), *tg.randn(2, 5, 3)
    exec(learn.backprop_source(*arguments).replace("d_W1 = ", "d_W1 = -"), namespace := {})
    report = learn.check_backprop(namespace["backprop"], *arguments, timing=False)
    assert (report.wrong, report.slip[:6]) == ("0.weight", "a sign")


def test_reports_incorrect_forward_pass():
    assert "Check the forward pass first" in str(check_mutated_source("W1.T + b1", "W1.T"))


def test_model_is_unchanged_by_function_that_updates_params():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))
    arguments = model, nn.CrossEntropyLoss(), tg.randn(9, 3), tg.randint(2, (9,))
    exec(learn.backprop_source(*arguments), namespace := {})

    def backprop(params, x, y):
        result = namespace["backprop"](params, x, y)
        params["0.weight"] -= result[1]["0.weight"]
        return result

    model[0].bias.grad = old = tg.ones(4)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert learn.check_backprop(backprop, *arguments)
    assert all(tg.equal(before[name], tensor) for name, tensor in model.state_dict().items())
    assert model[0].weight.grad is None
    assert model[0].bias.grad is old and (old == 1).all()


def test_rejects_invalid_arguments():
    with pytest.raises(TypeError, match="return loss, grads"):
        check_mutated_source("(error**2).mean(), dict", "dict")
    model, other_arguments = (
        nn.Sequential(nn.Linear(2, 2), nn.Dropout()),
        (nn.MSELoss(), *tg.ones(2, 3, 2)),
    )
    with pytest.raises(TypeError, match="your function first"):
        learn.check_backprop(model, print, *other_arguments)
    with pytest.raises(ValueError, match=r"model\.eval"):
        learn.check_backprop(print, model, *other_arguments)


class Autoencoder(nn.Module):
    """A module without submodules, whose weight is used twice."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(tg.randn(3, 2))

    def forward(self, x):
        return (x @ self.w).tanh() @ self.w.T


@pytest.mark.parametrize(
    ("derivative_power", "path_count", "diagnosis"),
    [(1, 2, None), (0, 2, "a missing activation derivative"), (1, 1, "a missing path")],
)
def test_diagnoses_mistakes_inside_custom_module(derivative_power, path_count, diagnosis):
    def backprop(params, x, y):
        w = params["w"]
        code = np.tanh(x @ w)
        error = code @ w.T - y
        d_out = 2 * error / error.size
        path_grads = [x.T @ (d_out @ w * (1 - code**2) ** derivative_power), d_out.T @ code]
        return (error**2).mean(), {"w": sum(path_grads[:path_count])}

    x = tg.randn(5, 3)
    report = learn.check_backprop(backprop, Autoencoder(), nn.MSELoss(), x, x, timing=False)
    assert (report.slip and report.slip.partition(".")[0]) == diagnosis
