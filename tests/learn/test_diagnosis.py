"""Mistakes in the backprop of a classifier with an embedding, LayerNorm and a residual path."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(6, 4), nn.LayerNorm(4)
        self.up, self.relu, self.down = nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)
        self.tanh, self.head = nn.Tanh(), nn.Linear(4, 3)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        nn.init.uniform_(self.norm.bias, -0.5, 0.5)

    def forward(self, tokens):
        h = self.embed(tokens).mean(1)
        return self.head(self.tanh(h + self.down(self.relu(self.up(self.norm(h))))))


MANUAL_BACKPROP = """
def backprop(params, x, y):
    E, gain, shift, W1, b1, W2, b2, W3, b3 = params.values()
    n, length = x.shape
    h = E[x].mean(1)
    sigma = np.sqrt(h.var(1, keepdims=True) + 1e-5)
    unit = (h - h.mean(1, keepdims=True)) / sigma
    normed = unit * gain + shift
    z1 = normed @ W1.T + b1
    a1 = np.maximum(z1, 0)
    z2 = h + a1 @ W2.T + b2
    a2 = np.tanh(z2)
    logits = a2 @ W3.T + b3
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    loss = -np.log(p[np.arange(n), y]).mean()

    d = p.copy()
    d[np.arange(n), y] -= 1
    d /= n
    d_W3, d_b3 = d.T @ a2, d.sum(0)
    d_a2 = d @ W3
    d_z2 = d_a2 * (1 - a2**2)
    d_W2, d_b2 = d_z2.T @ a1, d_z2.sum(0)
    d_a1 = d_z2 @ W2
    d_z1 = d_a1 * (z1 > 0)
    d_W1, d_b1 = d_z1.T @ normed, d_z1.sum(0)
    d_normed = d_z1 @ W1
    d_gain, d_shift = (d_normed * unit).sum(0), d_normed.sum(0)
    g = d_normed * gain
    d_h = (g - g.mean(1, keepdims=True) - unit * (g * unit).mean(1, keepdims=True)) / sigma
    d_h += d_z2
    d_rows = np.repeat(d_h[:, None], length, 1) / length
    d_E = np.zeros_like(E)
    np.add.at(d_E, x, d_rows)
    return loss, dict(zip(params, [d_E, d_gain, d_shift, d_W1, d_b1, d_W2, d_b2, d_W3, d_b3]))
"""
ONE_HOT, TANH, MASK = "d[np.arange(n), y] -= 1", "d_a2 * (1 - a2**2)", "d_a1 * (z1 > 0)"
# The original text, its replacement, the first wrong gradient, and a part of the diagnosis.
MISTAKES = [
    (ONE_HOT, "pass", "head.weight", "subtract the one-hot labels"),
    (MASK, "d_a1 * (z1 < 0)", "up.weight", "an inverted mask. ReLU 'relu'"),
    (ONE_HOT, "d[:, y] -= 1", "head.weight", "whole columns"),
    ("d_z2.T @ a1", "d_z2.T @ z1", "down.weight", "its input, not the output of Linear 'up'"),
    (ONE_HOT, "d[y] -= 1", "head.weight", "whole rows"),
    (ONE_HOT, "d -= y[:, None]", "head.weight", "class numbers"),
    (ONE_HOT, "d[np.arange(n), y] += 1", "head.weight", "subtracted, not added"),
    ("d = p.copy()", "d = logits.copy()", "head.weight", "logits in place of probabilities"),
    (ONE_HOT + "\n    d /= n", "d /= n; " + ONE_HOT, "head.weight", "a 1/n too early"),
    ("d /= n", "d *= p * (1 - p) / n", "head.weight", "applied twice"),
    ("d.sum(0)\n    d_a2", "d.sum(1)\n    d_a2", "head.bias", "the wrong axis"),
    (TANH, "d_a2 * a2 * (1 - a2)", "down.weight", "the sigmoid's derivative"),
    (TANH, "1 - a2**2", "down.weight", "a missing chain rule"),
    (MASK, "d_a1 * (d_a1 > 0)", "up.weight", "a mask from the gradient"),
    (MASK, "d_a1 * a1", "up.weight", "the activation in place of its derivative"),
    ("d_z1.T @ normed", "d_a1.T @ normed", "up.weight", "went through ReLU 'relu' unchanged"),
    ("d_z2 @ W2", "d_z2 @ W1", "up.weight", "needs its weight, not up.weight"),
    ("d_a2 = d @ W3", "W3 -= 0.5 * d_W3; d_a2 = d @ W3", "down.weight", "updated head.weight"),
    ("d_normed * unit", "d_normed * h", "norm.weight", "in place of the normalized input"),
    ("g = d_normed * gain", "g = d_normed", "embed.weight", "the weight of LayerNorm 'norm'"),
    ("d_h += d_z2", "d_h = g / sigma + d_z2", "embed.weight", "constant statistics"),
    ("d_h += d_z2", "pass", "embed.weight", "a missing path"),
    (", 1) / length", ", 1)", "embed.weight", "A mean divides its gradient too"),
    ("np.add.at(d_E, x, d_rows)", "d_E[x] += d_rows", "embed.weight", "use np.add.at"),
]  # fmt: skip


def check_mutated_source(original="", replacement="", loss_fn=None):
    assert original in MANUAL_BACKPROP
    exec(MANUAL_BACKPROP.replace(original, replacement), namespace := {"np": np})
    tg.manual_seed(0)
    arguments = (
        Classifier(),
        loss_fn or nn.CrossEntropyLoss(),
        tg.randint(6, (9, 5)),
        tg.randint(3, (9,)),
    )
    return learn.check_backprop(namespace["backprop"], *arguments, timing=False)


def test_correct_function_passes():
    assert check_mutated_source()


@pytest.mark.parametrize(("original", "replacement", "first_wrong", "diagnosis"), MISTAKES)
def test_locates_and_explains_mistake(original, replacement, first_wrong, diagnosis):
    report = check_mutated_source(original, replacement)
    assert report.wrong == first_wrong
    assert diagnosis in report.slip


def test_explains_mistake_inside_a_loss_function():
    assert (
        "whole columns" in check_mutated_source(*MISTAKES[2][:2], nn.functional.cross_entropy).slip
    )


def test_unknown_mistake_names_the_layers_to_check():
    slip = check_mutated_source(MASK, "d_a1 * np.cos(z1)").slip
    assert "none of the usual ones" in slip and "ReLU 'relu'" in slip and "head" not in slip
