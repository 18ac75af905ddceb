"""Each way in which a run can stop, and the resulting state of the model and the optimizer."""

import _thread
import re
import signal
import threading

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.training.reference_loop import (
    LABELS,
    ConstantModel,
    X,
    Y,
    assert_close,
    assert_matches_reference,
    flatten_weights,
    make_model_and_optimizer,
    make_network,
)
from tinygrad_mlp import nn, optim
from tinygrad_mlp.optim import lr_scheduler


def compute_l1_loss(prediction, target):
    return (prediction - target).abs().mean()


def fit_unit_steps(fit, model, best, **options):
    """`w` increases by 1 per epoch, so the validation loss is lowest after epoch number `best`."""
    optimizer = optim.SGD(model.parameters(), lr=1)
    return fit(
        model, compute_l1_loss, optimizer, [0.0], [1e15], validation=([0.0], [best]), **options
    )


@pytest.mark.parametrize(
    ("best", "epoch_count", "reason"), [(495, 500, "epochs"), (20, 30, "patience")]
)
def test_patience_restores_best_validation_weights(fit, best, epoch_count, reason):
    history = fit_unit_steps(fit, model := ConstantModel(), best, epochs=500, patience=10)
    assert history.val_loss == [abs(epoch - best) for epoch in range(1, epoch_count + 1)]
    assert (model.w.item(), history.best_epoch, history.stop_reason) == (best, best - 1, reason)


def test_last_weights_are_kept_without_patience(fit):
    history = fit_unit_steps(fit, model := ConstantModel(), 70, epochs=100)
    assert (model.w.item(), history.best_epoch) == (100, 69)


def test_best_weights_are_restored_when_callback_stops_run(fit):
    fit_unit_steps(
        fit, model := ConstantModel(), 5, patience=10, callback=lambda history: len(history.lr) == 8
    )
    assert model.w.item() == 5


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize(("patience", "expected"), [(10, 5), (None, 8)])
def test_callback_exception_preserves_progress(fit, error, patience, expected):
    def callback(history):
        if len(history.lr) == 8:
            raise error

    with pytest.raises(error):
        fit_unit_steps(fit, model := ConstantModel(), 5, patience=patience, callback=callback)
    assert model.w.item() == expected


@pytest.fixture
def default_sigint_handler():
    """A background process inherits an ignored SIGINT, and would never be interrupted."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("patience", [10**9, None])
def test_keyboard_interrupt_leaves_model_usable(fit, patience):
    fit_unit_steps(
        fit, ConstantModel(), 1, epochs=1
    )  # so that the engine is loaded before the timer starts
    timer = threading.Timer(0.7, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        fit_unit_steps(fit, model := ConstantModel(), 3, epochs=10**8, patience=patience)
    final_weight = model.w.item()
    assert final_weight == 3 if patience else final_weight > 3
    fit_unit_steps(fit, model, 3, epochs=2)
    assert model.w.item() == final_weight + 2


@pytest.mark.parametrize(("patience", "epoch_count"), [(None, 15), (3, 8)])
def test_tol_stops_once_the_training_loss_stalls(fit, patience, epoch_count):
    model = ConstantModel(
        1.0
    )  # w halves, so the losses are 1, 1/4, ...: the sixth improves by less than 0.01
    optimizer = optim.SGD(model.parameters(), lr=0.25)
    history = fit(model, nn.MSELoss(), optimizer, [0.0], [0.0], tol=0.01, patience=patience)
    assert history.train_loss == [0.25**epoch for epoch in range(epoch_count)]
    assert history.stop_reason == "tol"


def test_patience_monitors_training_loss_without_validation(fit):
    model = ConstantModel()
    history = fit(
        model, compute_l1_loss, optim.SGD(model.parameters(), lr=1), [0.0], [3.0], patience=2
    )
    assert (history.train_loss, history.stop_reason) == ([3, 2, 1, 0, 0, 0], "patience")


@pytest.mark.parametrize("label", [-4, 3])
@pytest.mark.parametrize("split", ["training", "validation"])
def test_out_of_range_label_raises_and_rolls_back(fit, label, split):
    invalid_labels = np.append(LABELS[:-1], label)
    y, y_val = (invalid_labels, LABELS) if split == "training" else (LABELS, invalid_labels)

    def fit_after_failure(model, loss_fn, optimizer, *data, **options):
        invalid_options = options | {"validation": (X, y_val)}
        with pytest.raises(IndexError, match=rf"(?<![\d-]){label}\b"):
            fit(model, loss_fn, optimizer, X, y, **invalid_options)
        return fit(model, loss_fn, optimizer, *data, **options)

    def make_options(_, optimizer):
        return {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=25)}

    assert_matches_reference(
        fit_after_failure,
        make_network,
        optim.Adam,
        nn.CrossEntropyLoss(),
        y=LABELS,
        make_options=make_options,
        shuffle=False,
    )


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:, :3], Y, r"\b3\b.*\b4\b|\b4\b.*\b3\b"),
        (X, Y[:, :2], r"3\).*2\)"),
        (X, Y[:20], "x has 23, y has 20"),
        (X[:0], Y[:0], "no rows"),
    ],
)
def test_shape_mismatch_raises_and_leaves_model_usable(fit, x, y, message):
    def fit_after_failure(model, loss_fn, optimizer, *data, **options):
        with pytest.raises((ValueError, RuntimeError), match=message):
            fit(model, loss_fn, optimizer, x, y, **options)
        return fit(model, loss_fn, optimizer, *data, **options)

    assert_matches_reference(fit_after_failure, shuffle=False)


@pytest.mark.parametrize("patience", [None, 1000])
def test_divergence_error_names_epoch(fit, patience):
    model = ConstantModel(1.0)  # each step multiplies w by -1e10, so the 17th loss is 1e320
    optimizer = optim.SGD(model.parameters(), lr=(1e10 + 1) / 2)
    with pytest.raises(tg.DivergenceError, match=r"epoch 17 of 100.*5e\+09"):
        fit(model, nn.MSELoss(), optimizer, [0.0], [0.0], patience=patience)
    assert model.w.item() == 1  # the weight that gave the lowest loss


def test_late_divergence_rolls_back_to_reported_epoch(fit):
    model, optimizer = make_model_and_optimizer()

    def increase_lr(history):
        optimizer.param_groups[0]["lr"] = 0.05 if len(history.lr) < 30 else 1e12

    with pytest.raises(tg.DivergenceError, match="epoch 31") as captured:
        fit(model, nn.MSELoss(), optimizer, X, Y, batch_size=4, callback=increase_lr)
    epochs = int(re.search(r"after epoch (\d+)", str(captured.value))[1])
    reference_model, reference_optimizer = make_model_and_optimizer()
    fit(reference_model, nn.MSELoss(), reference_optimizer, X, Y, batch_size=4, epochs=epochs)
    assert_close(flatten_weights(model), flatten_weights(reference_model))
    for actual, expected in zip(optimizer.state.values(), reference_optimizer.state.values()):
        assert_close(actual["momentum_buffer"].numpy(), expected["momentum_buffer"].numpy())


def test_divergence_in_last_step_is_detected(fit):
    model = ConstantModel()  # the loss is 0, and its gradient is infinite
    with pytest.raises(tg.DivergenceError, match="epoch 1 of 1"):
        fit(model, lambda w: w.sqrt().sum(), optim.SGD(model.parameters()), [0.0], (), epochs=1)
    assert model.w.item() == 0


def test_initial_nan_loss_is_not_attributed_to_learning_rate(fit):
    model = ConstantModel(-1.0)
    with pytest.raises(tg.DivergenceError, match="before the first step"):
        fit(model, lambda w: w.log().sum(), optim.SGD(model.parameters()), [0.0], ())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epochs": 1e3}, "epochs must be an integer"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"patience": True}, "patience must be"),
        ({"tol": -1}, "tol must be"),
        ({"drop_last": "yes"}, "drop_last must be True or False"),
        ({"drop_last": True, "batch_size": 24}, "would drop every row: x has 23 rows"),
        *(
            ({"max_grad_norm": value}, "max_grad_norm must be a positive number")
            for value in (0, -1.0, float("nan"), True, "1")
        ),
        ({"validation": 0.2}, "must be a pair"),
        ({"callback": [print]}, "one function"),
        ({"scheduler": lr_scheduler.StepLR}, "one scheduler"),
        ({"scheduler": lr_scheduler.StepLR(make_model_and_optimizer()[1], 1)}, "another optimizer"),
        ({"optimizer": make_model_and_optimizer()[1]}, "none of this model's parameters"),
        ({"loss_fn": nn.MSELoss}, r"MSELoss\(\)"),
        ({"loss_fn": nn.MSELoss(reduction="none")}, "one element"),
    ],
)
def test_invalid_argument_error_names_parameter(fit, overrides, message):
    model, optimizer = make_model_and_optimizer()
    arguments = {"model": model, "loss_fn": nn.MSELoss(), "optimizer": optimizer, "x": X, "y": Y}
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**arguments | overrides)
    assert (flatten_weights(model) == flatten_weights(make_model_and_optimizer()[0])).all()


def test_one_cycle_with_too_few_steps_is_rejected(fit):
    model, optimizer = make_model_and_optimizer()
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=100)
    with pytest.raises(ValueError, match="total_steps=500"):
        fit(model, nn.MSELoss(), optimizer, X, Y, batch_size=5, scheduler=scheduler)
