"""`fit` pads small data, which changes no result, so that row counts share a program."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.training.reference_loop import (
    LABELS,
    X,
    Y,
    assert_matches_reference,
    make_dropout_network,
    make_model_and_optimizer,
)
from tinygrad_mlp import nn
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.runtime import program_cache
from tinygrad_mlp.training import padding


def make_hooked_network():
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
    model[0].register_forward_hook(lambda module, inputs, output: output - output.mean(0))
    return model


@pytest.mark.parametrize("batch_size", [5, None])
@pytest.mark.parametrize(
    ("loss_fn", "y"),
    [
        (nn.HuberLoss(reduction="sum"), Y),
        (F.l1_loss, Y),
        (nn.BCEWithLogitsLoss(pos_weight=tg.tensor([1.0, 2.0, 3.0])), (Y > 0).astype(np.float32)),
        (nn.KLDivLoss(reduction="batchmean"), np.abs(Y)),
        (nn.CrossEntropyLoss(label_smoothing=0.2), LABELS),
        (nn.CrossEntropyLoss(), tg.tensor(Y).softmax(1).numpy()),
        (nn.CrossEntropyLoss(tg.tensor([1.0, 2.0, 5.0])), LABELS),
        (nn.CrossEntropyLoss(), np.where(np.arange(23) == 3, -100, LABELS)),
    ],
)
def test_losses_match_reference_loop(loss_fn, y, batch_size):
    options = {"y": y, "batch_size": batch_size, "validation": (X[:7], y[:7])}
    assert_matches_reference(tg.fit, loss_fn=loss_fn, **options)


@pytest.mark.parametrize(
    "make_model",
    [make_hooked_network, lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))],
)
def test_models_that_mix_rows_match_reference_loop(make_model):
    assert_matches_reference(tg.fit, make_model)


def test_last_batch_of_a_long_run_is_padded_to_fewer_rows_than_a_step(monkeypatch):
    monkeypatch.setattr(padding, "MAX_EXTRA_COST", 0)
    assert_matches_reference(tg.fit, batch_size=20)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("row_count", [140, 161, 1380])
def test_large_batches_match_reference_loop(row_count, drop_last):
    x, y = (np.tile(array, (60, 1))[:row_count] for array in (X, Y))
    assert_matches_reference(tg.fit, x=x, y=y, batch_size=70, drop_last=drop_last)


def test_callback_may_change_the_data():
    def halve_inputs(_):
        x[:] *= 0.5

    histories = []
    for compile in (True, False):
        x = X.copy()
        model, optimizer = make_model_and_optimizer()
        options = {"epochs": 4, "batch_size": 5, "compile": compile, "callback": halve_inputs}
        histories.append(tg.fit(model, nn.MSELoss(), optimizer, x, Y, **options).train_loss)
    np.testing.assert_allclose(*histories, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "max_extra_cost", "trace_count"),
    [
        ({"batch_size": 8}, 10**9, 2),  # the step and validation
        ({"batch_size": 8}, 0, 3),  # and the last batch
        ({"batch_size": None}, 10**9, 2),
        ({"make_model": make_dropout_network, "drop_last": True, "validation": (X, Y)}, 0, 2),
    ],
)
def test_folds_of_different_sizes_share_programs(monkeypatch, options, max_extra_cost, trace_count):
    monkeypatch.setattr(padding, "MAX_EXTRA_COST", max_extra_cost)
    structures, compile_structure = [], program_cache.compile_structure
    monkeypatch.setattr(
        program_cache, "compile_structure", lambda s: structures.append(s) or compile_structure(s)
    )
    program_cache.clear_program_cache()
    for count in (17, 19, 22):
        fold = {"x": X[:count], "y": Y[:count], "validation": (X[count:], Y[count:])}
        assert_matches_reference(tg.fit, **fold | options)
    assert [len(structure.traces) for structure in structures] == [trace_count]
