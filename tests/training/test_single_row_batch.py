"""A last batch of one row is skipped if, and only if, batch normalization rejects it."""

from functools import partial

import pytest

from tests.training.reference_loop import (
    X,
    Y,
    assert_close,
    assert_matches_reference,
    make_model_and_optimizer,
    make_network,
)
from tinygrad_mlp import nn, optim
from tinygrad_mlp.nn import functional as F

BATCH_SIZES = [11, 22]  # X has 23 rows


def make_batch_norm_network():
    return nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3), nn.BatchNorm1d(6), nn.Linear(6, 3))


class FunctionalBatchNorm(nn.Linear):
    def forward(self, x):
        return super().forward(F.batch_norm(x, None, None, training=True))


class NestedBatchNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = make_batch_norm_network()

    def forward(self, x):
        return self.layers(x).tanh()


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(
    "make_model", [make_batch_norm_network, NestedBatchNorm, partial(FunctionalBatchNorm, 4, 3)]
)
def test_batch_norm_model_trains_as_with_drop_last(fit, make_model, as_function, batch_size):
    def fit_without_drop_last(model, *arguments, drop_last, **options):
        return fit((lambda x: model(x)) if as_function else model, *arguments, **options)

    def make_options(_, optimizer):
        return {"scheduler": optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=15)}

    options = {"batch_size": batch_size, "drop_last": True, "validation": (X, Y)}
    assert_matches_reference(
        fit_without_drop_last, make_model, make_options=make_options, **options
    )


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
def test_early_stopping_restores_same_state_as_with_drop_last(fit, batch_size):
    states = []
    for drop_last in (False, True):
        model, optimizer = make_model_and_optimizer(make_batch_norm_network)
        options = {"epochs": 1, "batch_size": batch_size, "patience": 1, "drop_last": drop_last}
        fit(model, nn.MSELoss(), optimizer, X, Y, **options)
        states.append(model.state_dict())
    for name, expected in states[1].items():
        assert_close(states[0][name].numpy(), expected.numpy())


def make_frozen_batch_norm_network():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3).eval())


def make_sequence_batch_norm_network():
    return nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(4, 3))


@pytest.mark.parametrize(
    "make_model", [make_network, make_frozen_batch_norm_network, make_sequence_batch_norm_network]
)
def test_model_that_accepts_one_row_trains_on_it(fit, make_model):
    assert_matches_reference(fit, make_model, batch_size=11)


def test_batch_norm_enabled_by_callback_skips_row_from_then_on(fit):
    model, optimizer = make_model_and_optimizer(make_frozen_batch_norm_network)
    options = {"epochs": 3, "batch_size": 11, "callback": lambda _: model.train()}
    history = fit(model, nn.MSELoss(), optimizer, X, Y, **options)
    assert (len(history.train_loss), model[1].num_batches_tracked.item()) == (3, 4)


@pytest.mark.parametrize(("row_count", "batch_size"), [(23, 1), (1, None), (1, 8)])
def test_only_single_row_batches_still_raise(fit, row_count, batch_size):
    model, optimizer = make_model_and_optimizer(make_batch_norm_network)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        fit(model, nn.MSELoss(), optimizer, X[:row_count], Y[:row_count], batch_size=batch_size)
