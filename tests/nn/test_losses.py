"""Losses: agreement with PyTorch, extreme inputs and usage errors."""

import math

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_matches_pytorch, values
from tinygrad_mlp import errors, nn
from tinygrad_mlp.nn import functional as F

parametrize_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def make_probabilities(*shape):
    return 1 / (1 + np.exp(values(*shape, seed=1)))


@parametrize_reduction
@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("MSELoss", []),
        ("BCELoss", []),
        ("BCELoss", ["weight"]),
        ("BCEWithLogitsLoss", []),
        ("BCEWithLogitsLoss", ["weight", "pos_weight"]),
    ],
)
def test_elementwise_losses_match_pytorch(torch, name, weights, reduction):
    def compute_loss(lib, x, y):
        options = {option: lib.tensor(make_probabilities(3) * 3) for option in weights}
        loss = getattr(lib.nn, name)(reduction=reduction, **options)
        return loss(x.sigmoid() if name == "BCELoss" else x, y)

    assert_matches_pytorch(torch, compute_loss, values(4, 3), make_probabilities(4, 3), order=2)


@parametrize_reduction
@pytest.mark.parametrize("shape", [(4,), (6, 4), (5, 4, 2), (6, 300)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("NLLLoss", {}),
        ("NLLLoss", {"ignore_index": 2}),
        ("CrossEntropyLoss", {"ignore_index": -1}),
        ("CrossEntropyLoss", {"label_smoothing": 0.2}),
        ("CrossEntropyLoss", {"label_smoothing": 0.2, "ignore_index": 2}),
    ],
)
def test_class_losses_match_pytorch(torch, name, options, weighted, shape, reduction):
    class_count, label_shape = (
        (shape[1], shape[:1] + shape[2:]) if len(shape) > 1 else (shape[0], ())
    )
    labels = np.resize([3, options.get("ignore_index", -100), 0, 1, 3], label_shape)

    def compute_loss(lib, x, y):
        weight = lib.tensor(make_probabilities(class_count)) if weighted else None
        return getattr(lib.nn, name)(weight, reduction=reduction, **options)(x, y)

    assert_matches_pytorch(torch, compute_loss, values(*shape), labels, order=2)


@parametrize_reduction
@pytest.mark.parametrize("shape", [(4,), (6, 4), (5, 4, 2)])
@pytest.mark.parametrize("use_defaults", [True, False])
def test_soft_targets_match_pytorch(torch, use_defaults, shape, reduction):
    def compute_loss(lib, x, y):
        options = (
            {}
            if use_defaults
            else {"weight": lib.tensor(make_probabilities(4)), "label_smoothing": 0.1}
        )
        return lib.nn.functional.cross_entropy(x, y, reduction=reduction, **options)

    assert_matches_pytorch(torch, compute_loss, values(*shape), make_probabilities(*shape), order=2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", [0, 1])
def test_bce_matches_pytorch_where_probabilities_saturate(torch, target, dtype):
    def compute_loss_and_gradient(lib):
        p = lib.tensor(np.array([0, 1e-40, 1e-13, 1e-11, 0.3, 1], dtype), requires_grad=True)
        loss = lib.nn.BCELoss(reduction="none")(p, lib.full_like(p, target))
        loss.sum().backward()
        return loss.tolist() + p.grad.tolist()

    assert compute_loss_and_gradient(tg) == pytest.approx(
        compute_loss_and_gradient(torch), rel=1e-5
    )


def test_deprecated_reduction_arguments():
    x, y = tg.tensor([1.0, 3.0]), tg.zeros(2)
    assert nn.MSELoss(size_average=False)(x, y).item() == 10
    assert F.mse_loss(x, y, reduce=False).tolist() == [1, 9]


@pytest.mark.parametrize(
    ("logits", "loss", "gradient"),
    [
        ([1000.0, 0], 1000, [1, -1]),
        ([1e8, 1e8], math.log(2), [0.5, -0.5]),
        ([-math.inf, 0], 0, [0, 0]),
    ],
)
def test_cross_entropy_with_extreme_logits(logits, loss, gradient):
    x = tg.tensor([logits], requires_grad=True)
    out = F.cross_entropy(x, tg.tensor([1]))
    out.backward()
    assert out.item() == pytest.approx(loss) and x.grad.tolist() == [gradient]


def test_bce_with_logits_derivatives_at_zero():
    x = tg.zeros(1, requires_grad=True)
    loss = F.binary_cross_entropy_with_logits(x, tg.zeros(1))
    (gradient,) = tg.autograd.grad(loss, x, create_graph=True)
    assert (gradient.item(), tg.autograd.grad(gradient, x)[0].item()) == (0.5, 0.25)


def test_bce_with_extreme_logits():
    x = tg.tensor([-1000.0, 1000, -1000, 1000], requires_grad=True)
    loss = F.binary_cross_entropy_with_logits(x, tg.tensor([0, 0, 1, 1]), reduction="none")
    loss.sum().backward()
    assert (loss.tolist(), x.grad.tolist()) == ([0, 1000, 1000, 0], [0, 1, -1, 0])


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize(("label", "class_count"), [(-4, 5), (5, 5), (-1, 300), (300, 300)])
def test_out_of_range_label_is_reported(loss, label, class_count):
    with pytest.raises(
        IndexError, match=f"Label {label} is out of range: with {class_count} classes"
    ):
        loss(tg.zeros(2, class_count), tg.tensor([0, label]))


@pytest.mark.parametrize(
    ("loss", "x", "y", "message"),
    [
        (F.cross_entropy, tg.zeros(2, 3), tg.zeros(2), r"target\.long\(\)"),
        (F.cross_entropy, tg.zeros(2, 3), tg.zeros(2, 1).long(), r"squeeze\(1\)"),
        (F.cross_entropy, tg.zeros(2, 3), tg.zeros(2, 3).long(), "one-hot"),
        (F.nll_loss, tg.zeros(2, 3), tg.zeros(1).long(), "one label for each row"),
        (F.binary_cross_entropy, tg.tensor([1.5]), tg.ones(1), "prediction is 1.5.*Sigmoid"),
        (F.binary_cross_entropy, tg.tensor([0.5]), -tg.ones(1), "target is -1"),
        (F.binary_cross_entropy, tg.zeros(2, 1), tg.ones(2), r"unsqueeze\(1\)"),
        (F.binary_cross_entropy_with_logits, tg.zeros(2), tg.ones(2, 1), r"unsqueeze\(1\)"),
        (F.mse_loss, tg.zeros(2, 3), tg.ones(2, 2), "do not broadcast"),
        (F.mse_loss, tg.zeros(2), np.ones(2), "not a Tensor"),
    ],
)
def test_invalid_input_error_suggests_fix(loss, x, y, message):
    with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
        loss(x, y)


def test_nan_prediction_gives_nan_loss():
    assert F.binary_cross_entropy(tg.tensor([math.nan]), tg.ones(1)).isnan()


def test_column_and_row_broadcast_is_rejected(monkeypatch):
    column, row = tg.tensor([[0.0], [2.0]]), tg.tensor([0.0, 2.0])
    with pytest.raises(ValueError, match=r"broadcast to \(2, 2\).*target\.unsqueeze\(1\)"):
        F.mse_loss(column, row)
    monkeypatch.setattr(errors, "tolerate_usage_errors", True)
    with pytest.warns(UserWarning, match="every row with every other"):
        assert F.mse_loss(column, row).item() == 2


def test_target_broadcast_only_warns():
    with pytest.warns(UserWarning, match="repeated"):
        assert F.mse_loss(tg.ones(2, 3), tg.zeros(3)).item() == 1


@pytest.mark.parametrize(
    "softmax", [nn.Softmax(1), F.softmax, lambda x: x.softmax(1), lambda x: x.softmax(1).view(2, 3)]
)
def test_softmax_before_cross_entropy_is_rejected(softmax):
    with pytest.raises(ValueError, match="output of a softmax"):
        F.cross_entropy(softmax(tg.randn(2, 3, requires_grad=True)), tg.tensor([0, 1]))


@pytest.mark.parametrize("sigmoid", [nn.Sigmoid(), lambda x: x[:, None].sigmoid().squeeze(1)])
def test_sigmoid_before_bce_with_logits_is_rejected(sigmoid):
    with pytest.raises(ValueError, match="output of a sigmoid"):
        nn.BCEWithLogitsLoss()(sigmoid(tg.randn(2, requires_grad=True)), tg.ones(2))


@pytest.mark.parametrize(
    "logits",
    [
        nn.LogSoftmax(1),
        lambda x: x.softmax(1).log(),
        lambda x: x.softmax(1) / 0.1,
        lambda x: x.softmax(1).mul_(5),
        lambda x: x.sigmoid() * 8,
        lambda x: x.view(2, 3),
    ],
)
def test_transformed_softmax_or_sigmoid_is_accepted(logits):
    x = logits(tg.randn(2, 3, requires_grad=True))
    assert F.cross_entropy(x, tg.tensor([0, 1])).isfinite()
    assert F.binary_cross_entropy_with_logits(x, tg.ones(2, 3)).isfinite()
