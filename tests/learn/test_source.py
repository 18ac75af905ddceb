"""Generated backprop runs on NumPy alone, matches autograd, and is readable."""

import ast
import math
import random
import re

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn
from tinygrad_mlp.nn import functional as F


class Shortcut(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Linear(width, width)

    def forward(self, x):
        return x + self.inner(x).tanh()


class Formula(nn.Module):
    """A layer with a weight `w` of three numbers."""

    def __init__(self, formula):
        super().__init__()
        self.formula, self.w = formula, nn.Parameter(tg.randn(3))

    def forward(self, x):
        return self.formula(x, self.w)


ACTIVATIONS = [
    nn.Tanh, nn.Sigmoid, nn.ReLU, nn.Softsign, nn.Softplus, nn.GELU, nn.SiLU, nn.Mish, nn.ELU,
    nn.SELU, nn.LeakyReLU, nn.PReLU, nn.LogSigmoid, nn.Identity, lambda: nn.GELU("tanh"),
    lambda: nn.ReLU(inplace=True), lambda: nn.Softmax(1), lambda: nn.Dropout().eval(),
]  # fmt: skip
BLOCKS = [nn.LayerNorm, nn.BatchNorm1d, lambda width: nn.BatchNorm1d(width).eval(), Shortcut]
TARGETS = {
    "values": lambda row_count, width: tg.randn(row_count, width).double(),
    "probabilities": lambda row_count, width: tg.randn(row_count, width).double().softmax(1),
    "labels": lambda row_count, width: tg.randint(width, (row_count,)),
}
# Each loss, with the model's last layer and the kind of target.
LOSSES = [
    (nn.MSELoss(), nn.Identity(), "values"),
    (nn.MSELoss(reduction="sum"), nn.Tanh(), "values"),
    (nn.L1Loss(), nn.Identity(), "values"),
    (nn.HuberLoss(delta=0.7), nn.Identity(), "values"),
    (nn.SmoothL1Loss(), nn.Identity(), "values"),
    (lambda out, y: 0.5 * ((out - y) ** 2).sum(1).mean(), nn.Identity(), "values"),
    (nn.BCELoss(), nn.Sigmoid(), "probabilities"),
    (nn.BCEWithLogitsLoss(), nn.Identity(), "probabilities"),
    (nn.KLDivLoss(reduction="batchmean"), nn.LogSoftmax(1), "probabilities"),
    (nn.CrossEntropyLoss(), nn.Identity(), "probabilities"),
    (nn.CrossEntropyLoss(), nn.Identity(), "labels"),
    (F.cross_entropy, nn.Identity(), "labels"),
    (nn.CrossEntropyLoss(label_smoothing=0.1, reduction="sum"), nn.Identity(), "labels"),
    (nn.NLLLoss(), nn.LogSoftmax(1), "labels"),
]


def load_backprop(source):
    imports = {
        alias.name
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    assert imports <= {"numpy", "math"}
    exec(source, namespace := {})
    return namespace["backprop"]


def assert_matches_autograd(source, model, loss_fn, x, y, tolerance=1e-9):
    params = {name: p.detach().numpy().copy() for name, p in model.named_parameters()}
    loss, grads = load_backprop(source)(params, x.numpy().copy(), y.numpy())
    model.zero_grad()
    expected = loss_fn(model(x), y)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=tolerance)
    assert list(grads) == [name for name, p in model.named_parameters() if p.requires_grad]
    for name, grad in grads.items():
        expected_grad = dict(model.named_parameters())[name].grad
        expected_grad = (
            np.zeros_like(params[name]) if expected_grad is None else expected_grad.numpy()
        )
        np.testing.assert_allclose(grad, expected_grad, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("seed", range(8 * len(LOSSES)))
def test_random_model_matches_autograd_on_other_rows_and_weights(seed):
    rng = random.Random(seed)
    tg.manual_seed(seed)
    loss_fn, last_layer, target_kind = LOSSES[seed % len(LOSSES)]
    inputs, outputs, has_embedding = rng.randint(1, 7), rng.randint(2, 7), seed % 5 == 0
    layers = [nn.Embedding(9, 2), nn.Flatten()] if has_embedding else []
    width = inputs * 2 if has_embedding else inputs
    for _ in range(rng.randint(0, 3)):
        layers.append(nn.Linear(width, width := rng.randint(3, 9), bias=rng.random() < 0.8))
        layers += [rng.choice(BLOCKS)(width)] * (rng.random() < 0.4)
        layers.append(rng.choice(ACTIVATIONS)())
    model = nn.Sequential(*layers, nn.Linear(width, outputs), last_layer).double()

    def make_batch(row_count):
        x = (
            tg.randint(9, (row_count, inputs))
            if has_embedding
            else tg.randn(row_count, inputs).double()
        )
        return x, TARGETS[target_kind](row_count, outputs)

    source = learn.backprop_source(model, loss_fn, *make_batch(rng.randint(3, 9)))
    with tg.no_grad():
        for param in model.parameters():
            param += 0.2 * tg.randn(param.shape)
    assert_matches_autograd(source, model, loss_fn, *make_batch(rng.randint(10, 30)))


def make_two_layer_model(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(3, 4), activation(), nn.Linear(4, 2))


def test_classifier_source_has_textbook_form():
    x, y = tg.randn(5, 3), tg.randint(2, (5,))
    source = learn.backprop_source(make_two_layer_model(), nn.CrossEntropyLoss(), x, y)
    assert source.endswith("""
    # Backward: d_v is the gradient of the loss by v
    d_z2 = (exp / total - label_mask.astype(W1.dtype)) / n  # CrossEntropyLoss
    d_a1 = d_z2 @ W2  # Linear '2'
    d_W2 = d_z2.T @ a1
    d_b2 = d_z2.sum(axis=0)
    d_z1 = d_a1 * (1 - a1 ** 2)  # Tanh '1'
    d_W1 = d_z1.T @ x  # Linear '0'
    d_b1 = d_z1.sum(axis=0)
    return loss, {'0.weight': d_W1, '0.bias': d_b1, '2.weight': d_W2, '2.bias': d_b2}
""")


def test_names_describe_their_values():
    block = nn.LayerNorm(4), nn.GELU(), Shortcut(4)
    model = nn.Sequential(
        nn.Embedding(5, 4), *block, nn.LayerNorm(4), nn.Flatten(), nn.Linear(8, 3)
    )
    x, y = tg.randint(5, (6, 2)), tg.randint(3, (6,))
    source = learn.backprop_source(model, nn.CrossEntropyLoss(), x, y)
    names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    assert {"gamma", "d_beta", "std", "d_z1_rows"} < names
    assert not [name for name in names if re.search(r"^part|_\d+$", name)]


def test_model_that_limits_its_row_count_gets_general_source():
    model = Formula(lambda x, w: x * w)
    model.register_forward_pre_hook(lambda _, args: None if len(args[0]) < 30 else [][0])
    assert "assert" not in learn.backprop_source(model, nn.MSELoss(), *tg.randn(2, 5, 3))


def test_half_squared_error_simplifies_to_error():
    def compute_half_squared_error(out, y):
        error = out - y
        return 0.5 * (error**2).sum()

    source = learn.backprop_source(
        make_two_layer_model(), compute_half_squared_error, tg.randn(5, 3), tg.randn(5, 2)
    )
    assert "d_W2 = error.T @ a1" in source


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid, nn.ReLU, nn.SiLU])
@pytest.mark.parametrize(("loss_fn", "last_layer", "target_kind"), LOSSES)
def test_two_layer_source_is_short_and_preserves_float32(
    activation, loss_fn, last_layer, target_kind
):
    model, x, y = (
        make_two_layer_model(activation).append(last_layer),
        tg.randn(5, 3),
        TARGETS[target_kind](5, 2),
    )
    y = y.float() if y.is_floating_point() else y
    source = learn.backprop_source(model, loss_fn, x, y)
    assert len(lines := source.splitlines()) <= 40
    assert max(map(len, lines)) <= 100
    assert_matches_autograd(source, model, loss_fn, x, y, tolerance=1e-5)


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({}, [0, 1, 1, 0, 1, 0, 1, 1, 0, 1, 0, 1, 1, 0, -100]),
        ({"ignore_index": 0}, [1, 1, 1]),
        ({"weight": tg.tensor([0.25, 2.0])}, [0, 1, 1]),
    ],
)
def test_supports_ignored_labels_and_class_weights(options, labels):
    model, loss_fn = make_two_layer_model().double(), nn.CrossEntropyLoss(**options).double()
    source = learn.backprop_source(model, loss_fn, tg.randn(len(labels), 3), labels)
    y = tg.tensor([*labels, 0, 1])
    assert_matches_autograd(source, model, loss_fn, tg.randn(len(y), 3).double(), y)


def test_loss_guard_is_kept_only_if_batch_triggers_it():
    model, y = make_two_layer_model().append(nn.Sigmoid()), tg.ones(5, 2)
    x = tg.randn(5, 3)
    assert "# This assumes" in learn.backprop_source(model, nn.BCELoss(), x, y)
    nn.init.constant_(model[2].bias, 40)
    source = learn.backprop_source(model, nn.BCELoss(), x, y)
    assert "# This assumes" not in source
    with np.errstate(all="ignore"):
        assert_matches_autograd(source, model, nn.BCELoss(), x, y, tolerance=1e-5)


sinh = tg.Op("sinh", np.sinh, grad=lambda grad, out, x: grad * (1 + out * out).sqrt())


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, w: tg.apply(sinh, x * w),
        lambda x, w: tg.cat([x[:, :1] * w[0], (x * w)[:, 1:].exp()], 1),
        lambda x, w: (x * w - (x * w).mean(0)) / (x * w).std(0),
        lambda x, w: (x * w).clamp(-0.5, 0.5) + (x * w).amax(1, keepdim=True),
        lambda x, w: -(-x * w) * -w - (w - x) - (w - x),
        lambda x, w: (x @ x.T) @ (x * w) / len(x),
        lambda x, w: (x * w).where(x > 0, 0) - (x / w).where(x > 0, w) + 0 * w,
        lambda x, w: x.T.mul(w[:, None]).T.reshape(-1).sin().reshape(-1, 3),
    ],
)
def test_renders_custom_formulas_and_ops(formula):
    model = Formula(formula).double()
    source = learn.backprop_source(model, nn.MSELoss(), tg.randn(5, 3), tg.randn(5, 3))
    assert_matches_autograd(source, model, nn.MSELoss(), *tg.randn(2, 8, 3).double())


def test_shared_frozen_and_unused_parameters():
    shared = nn.Linear(3, 3)
    model = nn.Sequential(shared, nn.Tanh(), shared, nn.Linear(3, 2).requires_grad_(False)).double()
    model.spare = nn.Parameter(tg.ones(2).double())
    x, y = tg.randn(5, 3).double(), tg.randn(5, 2).double()
    source = learn.backprop_source(model, nn.MSELoss(), x, y)
    assert_matches_autograd(source, model, nn.MSELoss(), x, y)


def test_multiple_inputs_and_row_weights():
    class TwoInputLinear(nn.Linear):
        def forward(self, a, b):
            return super().forward(a * b)

    def compute_weighted_loss(out, y, weights):
        return (weights * (out - y) ** 2).sum()

    model, (a, b), (y, w) = TwoInputLinear(3, 1, bias=False), np.ones((2, 4, 3)), np.ones((2, 4, 1))
    backprop = load_backprop(learn.backprop_source(model, compute_weighted_loss, (a, b), (y, w)))
    loss, grads = backprop({"weight": np.ones((1, 3))}, (a, 2 * b), (y, 3 * w))
    assert loss == 4 * 3 * 5**2
    assert grads["weight"].tolist() == [[4 * 3 * 2 * 5 * 2] * 3]


def test_dropout_draws_mask_without_side_effects():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Linear(4, 2))
    x, y = tg.randn(5, 3), tg.randn(5, 2)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    rng_state = tg.get_rng_state()
    source = learn.backprop_source(model, nn.MSELoss(), x, y)
    assert "np.random.random((n, 4)) < 0.75" in source
    assert tg.equal(rng_state, tg.get_rng_state())
    assert all(tg.equal(before[name], tensor) for name, tensor in model.state_dict().items())
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("name", ["class", "np", "x", 'it\'s "odd"\nprint(1)', "peso é", "```"])
def test_user_names_are_sanitized(name):
    model = nn.Sequential()
    model.add_module(name, Formula(lambda x, w: x * w))
    model.add_module("last", nn.Linear(3, 2))
    x, y = tg.randn(5, 3).double(), tg.randn(5, 2).double()
    source = learn.backprop_source(model.double(), nn.MSELoss(), x, y)
    assert_matches_autograd(source, model, nn.MSELoss(), x, y)
    assert "\nprint(1)" not in source
    assert source._repr_markdown_().startswith("````python" if name == "```" else "```python")


def test_fixed_batch_size_is_asserted():
    model = Formula(lambda x, w: x * w + tg.arange(5)[:, None])
    x, y = tg.randn(2, 5, 3)
    source = learn.backprop_source(model, nn.MSELoss(), x, y)
    assert_matches_autograd(source, model, nn.MSELoss(), x, y, tolerance=1e-5)
    with pytest.raises(AssertionError, match="tied to this size"):
        load_backprop(source)({"w": np.ones(3)}, np.ones((6, 3)), np.ones((6, 3)))


@pytest.mark.parametrize(
    ("model", "loss_fn", "error", "message"),
    [
        (Formula(lambda x, w: x * w if x.sum() > 0 else x + w), nn.MSELoss(), ValueError, "line"),
        (nn.Linear(3, 3), nn.MSELoss, TypeError, r"MSELoss\(\)"),
        (nn.Linear(3, 3), nn.MSELoss(reduction="none"), ValueError, "one number"),
        (nn.Tanh(), nn.MSELoss(), ValueError, "no parameter"),
        (np.tanh, nn.MSELoss(), TypeError, "nn.Module"),
    ],
)
def test_rejects_unsupported_arguments(model, loss_fn, error, message):
    with pytest.raises(error, match=message):
        learn.backprop_source(model, loss_fn, *tg.randn(2, 5, 3))


def test_accents_are_stripped_and_transposes_are_inlined():
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(3, 2), nn.Linear(3, 2)
            self.register_parameter("ação", nn.Parameter(tg.ones(2)))

        def forward(self, x):
            return (self.a(x) + self.b(x.tanh())) * self.ação

    source = learn.backprop_source(Skip(), nn.MSELoss(), tg.randn(5, 3), tg.randn(5, 2))
    assert "d_acao = " in source and "d_z1.T @ x" in source and ".T  #" not in source


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, w: x * w / x.numel() / (x.size(0) - 1) ** 0.5,
        lambda x, w: x * w * (x.shape[0] ** 2 % 5),
        lambda x, w: x * w * (0.3 / len(x)) + w / (len(x) - 1),
        lambda x, w: x * w / math.sqrt(len(x)),
        lambda x, w: (x * w).view(len(x), -1) - x.detach().mean(),
        lambda x, w: x * w + tg.arange(len(x))[:, None],
        lambda x, w: (x * w).gather(1, x.argmax(1, keepdim=True)) + x,
        lambda x, w: tg.cat([x, x * w])[x.shape[0] :],
        lambda x, w: (x * w).roll(1, 0),
    ],
)
def test_formula_of_row_count_is_correct_for_other_batch_sizes(formula):
    model = Formula(formula).double()
    source = learn.backprop_source(model, nn.MSELoss(), *tg.randn(2, 5, 3))
    for row_count in (3, 64):
        assert_matches_autograd(source, model, nn.MSELoss(), *tg.randn(2, row_count, 3).double())


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_unknown_function_of_row_count_fixes_batch_size(dropout):
    model = Formula(lambda x, w: F.dropout(x * w, dropout) * math.log(len(x)))
    assert "assert len(x) == 5" in learn.backprop_source(model, nn.MSELoss(), *tg.randn(2, 5, 3))


@pytest.mark.parametrize("row_count", [5, 32])
def test_branch_on_row_count_fixes_batch_size(row_count):
    model = Formula(lambda x, w: x * w if len(x) > 20 else x + w)
    source = learn.backprop_source(model, nn.MSELoss(), *tg.randn(2, row_count, 3))
    assert f"assert len(x) == {row_count}" in source


def make_writing_model(get_view, is_recorded):
    def formula(x, w):
        hidden = x * w if is_recorded else x.clone()
        earlier_view = hidden[:, :1]
        get_view(hidden).mul_(2)
        return hidden * w + earlier_view

    return Formula(formula).double()


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize(
    "get_view",
    [
        lambda hidden: hidden,
        lambda hidden: hidden[1:][:, 0],
        lambda hidden: hidden.T[0],
        lambda hidden: hidden.view(-1)[:2],
        lambda hidden: hidden[tg.tensor(1)],
    ],
    ids=["base", "slice", "transpose", "reshape", "select"],
)
def test_write_through_view_updates_base_and_other_views(get_view, is_recorded):
    model = make_writing_model(get_view, is_recorded)
    source = learn.backprop_source(model, nn.MSELoss(), *tg.randn(2, 5, 3))
    assert_matches_autograd(source, model, nn.MSELoss(), *tg.randn(2, 5, 3).double())


def test_rejects_writes_that_have_no_pure_form():
    shared = tg.ones(3)
    untraced_view = shared[:1]
    aliasing_model = Formula(lambda x, w: x * w * untraced_view.add_(1) * shared)
    for model in (make_writing_model(tg.Tensor.diagonal, False), aliasing_model):
        with pytest.raises(ValueError, match="written through a diagonal or an untraced view"):
            learn.backprop_source(model, nn.MSELoss(), *tg.randn(2, 5, 3))
    assert shared.tolist() == [1, 1, 1]


def test_symbolic_sizes_do_not_outlive_the_trace():
    activations = []
    model = nn.Sequential(nn.Linear(3, 43), nn.Linear(43, 3), Formula(lambda x, w: x * w / len(x)))
    model[0].register_forward_hook(lambda module, inputs, output: activations.append(output))
    assert "n = len(x)" in learn.backprop_source(model, nn.MSELoss(), *tg.randn(2, 5, 3))
    tensors = [*activations, *model.parameters()]
    assert {type(size) for tensor in tensors for size in tensor.shape} == {int}
