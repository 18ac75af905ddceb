"""A large validation set is scored in batches only where that gives the loss of the whole set."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.training.reference_loop import LABELS, X, Y, assert_close, make_dropout_network
from tinygrad_mlp import nn, optim
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.training import validation
from tinygrad_mlp.training.data import TrainingData

CLASS_WEIGHT = tg.tensor([0.0, 1.0, 5.0])
PROBABILITIES = tg.tensor(Y).softmax(1).numpy()
IGNORED_LABELS = np.where(np.arange(23) < 7, -100, LABELS)  # the first batch has no valid label


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(validation, "VALIDATION_BATCH_SIZE", 5)


def make_stack(*layers):
    return nn.Sequential(nn.Linear(4, 3), *layers)


def make_hooked_network():
    model = make_stack(nn.Tanh())
    model[0].register_forward_hook(lambda module, inputs, output: output - output.mean(0))
    return model


class CenteredLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def assert_gives_whole_set_loss(fit, model, loss_fn, y, **options):
    optimizer = optim.SGD(model.parameters(), 0.01)
    arrays = {"x": X[-4:], "y": y[-4:], "validation": (X, y)}
    history = fit(model, loss_fn, optimizer, epochs=2, **arrays, **options)
    assert_close(history.val_loss[-1], loss_fn(model.eval()(tg.tensor(X)), tg.tensor(y)).item())


@pytest.mark.parametrize(
    ("make_model", "loss_fn", "y", "expected_batch_size"),
    [
        (make_dropout_network, nn.MSELoss(), Y, 5),
        (make_stack, nn.L1Loss(reduction="sum"), Y, 5),
        (make_stack, F.cross_entropy, IGNORED_LABELS, 5),
        (make_stack, nn.CrossEntropyLoss(CLASS_WEIGHT, label_smoothing=0.2), IGNORED_LABELS, 5),
        (make_stack, nn.CrossEntropyLoss(CLASS_WEIGHT), PROBABILITIES, 5),
        (make_stack, nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHT), PROBABILITIES, 5),
        (lambda: make_stack(nn.LogSoftmax(-1)), nn.NLLLoss(CLASS_WEIGHT), LABELS, 5),
        (make_stack, nn.KLDivLoss(reduction="batchmean"), PROBABILITIES, 5),
        (lambda: make_stack(nn.BatchNorm1d(3), nn.LayerNorm(3)), F.mse_loss, Y, 5),
        (lambda: make_stack(nn.BatchNorm1d(3, track_running_stats=False)), F.mse_loss, Y, 23),
        (lambda: make_stack(nn.Softmax(-2)), F.mse_loss, Y, 23),
        (lambda: CenteredLinear(4, 3), F.mse_loss, Y, 23),
        (make_hooked_network, F.mse_loss, Y, 23),
        (make_stack, lambda out, y: F.mse_loss(out, y).sqrt(), Y, 23),
    ],
)
def test_validation_loss_is_that_of_whole_set(fit, make_model, loss_fn, y, expected_batch_size):
    tg.manual_seed(0)
    model = make_model()
    arrays = TrainingData(X, y, model, loss_fn, tg.float32)
    assert validation.plan_validation(model, loss_fn, arrays, 4).batch_size == expected_batch_size
    assert_gives_whole_set_loss(fit, model, loss_fn, y)


def test_callback_may_make_model_mix_rows(fit):
    model = make_stack(softmax := nn.Softmax(1))
    callback = lambda history: setattr(softmax, "dim", 0)  # noqa: E731
    assert_gives_whole_set_loss(fit, model, nn.MSELoss(), Y, callback=callback)


def test_callback_may_change_class_weights(fit):
    loss_fn = nn.CrossEntropyLoss(tg.ones(3))
    callback = lambda history: loss_fn.weight.copy_(CLASS_WEIGHT)  # noqa: E731
    assert_gives_whole_set_loss(fit, make_stack(), loss_fn, LABELS, callback=callback)
