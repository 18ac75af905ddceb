"""A fit that reuses the traces of an earlier one gives the result of eager training."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim
from tinygrad_mlp.execution.capture import FunctionTracer

CHOICES = {
    "seed": [0, 1],
    "activation": [nn.Tanh, nn.ReLU, lambda: nn.LeakyReLU(0.5), lambda: nn.LeakyReLU(0.1)],
    "dropout": [0.0, 0.25],
    "is_tied": [False, True],
    "is_frozen": [False, True],
    "is_training": [True, False],
    "lr": [0.1, 0.01],
    "momentum": [0.0, 0.5],
    "reduction": ["mean", "sum"],
    "row_count": [8, 9],
    "batch_size": [4, 16],
    "max_grad_norm": [None, 0.1, 0.2],
    "layout": [np.copy, np.asfortranarray, lambda x: x[::-1], lambda x: x.astype(np.float64)],
    "targets": [np.negative, lambda x: x, lambda x: x[::-1]],
    "has_validation": [False, True],
}
DEFAULTS = {name: values[0] for name, values in CHOICES.items()}


def train(options, compile):
    tg.manual_seed(options["seed"])
    first, last = nn.Linear(2, 2), nn.Linear(2, 2)
    model = nn.Sequential(first, options["activation"](), nn.Dropout(options["dropout"]), last)
    last.weight = first.weight if options["is_tied"] else last.weight
    first.bias.requires_grad = not options["is_frozen"]
    x = options["layout"](tg.randn(options["row_count"], 2).numpy())
    y = options["targets"](x)
    history = tg.fit(
        model.train(options["is_training"]),
        nn.MSELoss(reduction=options["reduction"]),
        optim.SGD(model.parameters(), lr=options["lr"] / 10, momentum=options["momentum"]),
        x,
        y,
        epochs=2,
        batch_size=options["batch_size"],
        max_grad_norm=options["max_grad_norm"],
        validation=(x[2:5], y[2:5]) if options["has_validation"] else None,
        compile=compile,
    )
    return [*history.train_loss, *first.weight.flatten().tolist(), *first.bias.tolist()]


@pytest.mark.parametrize("name", CHOICES)
@settings(max_examples=3)
@given(options=st.fixed_dictionaries({k: st.sampled_from(v) for k, v in CHOICES.items()}))
def test_fit_after_a_fit_that_differs_in_one_option_matches_eager(name, options):
    for value in CHOICES[name]:
        changed = options | {name: value}
        assert train(changed, True) == pytest.approx(train(changed, False), rel=1e-4, abs=1e-6)


def test_fit_with_new_weights_data_and_learning_rate_is_not_traced(monkeypatch):
    train(DEFAULTS, True)
    monkeypatch.delattr(FunctionTracer, "capture")
    options = DEFAULTS | {"seed": 1, "lr": 0.5}
    assert train(options, True) == pytest.approx(train(options, False), rel=1e-4)
