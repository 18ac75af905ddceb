"""The restored weights are those on which the best monitored loss was measured."""

import copy

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.training.reference_loop import (
    ConstantModel,
    X,
    Y,
    assert_close,
    flatten_weights,
    make_model_and_optimizer,
    run_reference_loop,
)
from tinygrad_mlp import nn, optim


def compute_loss(model):
    return nn.functional.mse_loss(model(tg.tensor(X)), tg.tensor(Y)).item()


def make_batch_norm_network():
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def make_oscillating_adam(params):
    return optim.Adam(params, lr=0.5)


@pytest.mark.parametrize("epochs", [1, 2, 100])
def test_full_batch_restores_weights_before_best_step(fit, epochs):
    model = ConstantModel(1.0)  # each step multiplies w by -3
    optimizer = optim.SGD(model.parameters(), lr=2)
    history = fit(model, nn.MSELoss(), optimizer, [0.0], [0.0], epochs=epochs, patience=2)
    assert (history.train_loss, model.w.item()) == ([1, 9, 81][:epochs], 1)


def test_best_last_epoch_restores_weights_of_its_loss(fit):
    model = ConstantModel(1.0)  # each step halves w
    optimizer = optim.SGD(model.parameters(), lr=0.25)
    history = fit(model, nn.MSELoss(), optimizer, [0.0], [0.0], epochs=4, patience=2)
    assert (history.best_epoch, history.train_loss[-1], model.w.item()) == (3, 1 / 64, 1 / 8)


@pytest.mark.parametrize("batch_size", [None, 5, 22])
def test_weights_and_buffers_match_last_forward_pass_of_best_epoch(fit, batch_size):
    options = {"batch_size": batch_size, "drop_last": batch_size == 22}
    model, optimizer = make_model_and_optimizer(make_batch_norm_network, make_oscillating_adam)
    history = fit(model, nn.MSELoss(), optimizer, X, Y, epochs=200, patience=2, **options)
    assert history.stop_reason == "patience"

    reference_model, optimizer = make_model_and_optimizer(
        make_batch_norm_network, make_oscillating_adam
    )
    states = []
    reference_model.register_forward_pre_hook(
        lambda module, _: states.append(copy.deepcopy(module.state_dict()))
    )
    epochs = history.best_epoch + 1
    run_reference_loop(reference_model, nn.MSELoss(), optimizer, X, Y, epochs=epochs, **options)
    for name, actual in model.state_dict().items():
        assert_close(actual.numpy(), states[-1][name].numpy())


def test_callback_changes_before_best_epoch_are_restored(fit):
    model = ConstantModel(1.0)

    def set_weight(history):
        model.w.data.fill_(0.5 if len(history.train_loss) == 2 else 4)

    optimizer = optim.SGD(model.parameters(), lr=2)
    history = fit(model, nn.MSELoss(), optimizer, [0.0], [0.0], patience=2, callback=set_weight)
    assert (history.train_loss, model.w.item()) == ([1, 16, 0.25, 16, 16], 0.5)


def test_lbfgs_restores_weights_of_best_loss():
    model, optimizer = make_model_and_optimizer(make_optimizer=lambda p: optim.LBFGS(p, max_iter=3))
    history = tg.fit(model, nn.MSELoss(), optimizer, X, Y, epochs=4, patience=2)
    assert compute_loss(model) == pytest.approx(min(history.train_loss))


@pytest.mark.parametrize("validation", [None, (X, Y)])
@pytest.mark.parametrize(
    "make_view",
    [lambda: tg.randn(4, 3).T, lambda: tg.randn(3, 8)[:, ::2], lambda: tg.randn(5, 6)[1:4, 1:5]],
    ids=["transposed", "strided", "offset"],
)
def test_non_contiguous_parameter_is_restored(fit, make_view, validation):
    tg.manual_seed(0)
    model = nn.Linear(4, 3)
    model.weight = nn.Parameter(make_view())
    optimizer = make_oscillating_adam(model.parameters())
    history = fit(model, nn.MSELoss(), optimizer, X, Y, patience=2, validation=validation)
    assert history.stop_reason == "patience"
    assert compute_loss(model) == pytest.approx(min(history.val_loss or history.train_loss), 1e-5)


@pytest.mark.parametrize("patience", [None, 1000])
def test_rollback_excludes_step_that_caused_divergence(fit, patience):
    model, optimizer = make_model_and_optimizer()

    def increase_lr(history):
        if len(history.train_loss) == 64:  # without patience, epoch 65 saves a checkpoint
            optimizer.param_groups[0]["lr"] = 1e12

    with pytest.raises(tg.DivergenceError, match="before the last step of epoch 65"):
        fit(model, nn.MSELoss(), optimizer, X, Y, patience=patience, callback=increase_lr)
    reference_model, reference_optimizer = make_model_and_optimizer()
    run_reference_loop(reference_model, nn.MSELoss(), reference_optimizer, X, Y, epochs=64)
    assert_close(flatten_weights(model), flatten_weights(reference_model))
    for actual, expected in zip(optimizer.state.values(), reference_optimizer.state.values()):
        assert_close(actual["momentum_buffer"].numpy(), expected["momentum_buffer"].numpy())


@pytest.mark.parametrize("dtype", [tg.float32, tg.float64])
def test_diverged_weight_is_detected_while_loss_is_finite(fit, dtype):
    model = ConstantModel().to(dtype)  # one step makes w huge, and tanh keeps the loss finite
    optimizer = optim.SGD(model.parameters(), lr=float(np.finfo(dtype.numpy).max) / 2)
    with pytest.raises(tg.DivergenceError, match="epoch 2 of 100"):
        fit(model, lambda w: w.tanh().sum(), optimizer, [0.0], (), patience=5)
    assert model.w.item() == 0


def test_buffer_that_aliases_part_of_a_parameter_is_restored(fit):
    model, optimizer = make_model_and_optimizer(make_optimizer=make_oscillating_adam)
    model.register_buffer("second_row", model[0].weight.detach()[1])
    history = fit(model, nn.MSELoss(), optimizer, X, Y, patience=2)
    assert compute_loss(model) == pytest.approx(min(history.train_loss), 1e-5)


def test_buffer_replaced_by_callback_is_restored(fit):
    model = ConstantModel(1.0)  # each step halves w, so the last epoch is the best
    model.register_buffer("unused", tg.zeros(3))

    def replace_buffer_data(history):
        model.unused.data = tg.full((3,), float(len(history.train_loss)))

    optimizer = optim.SGD(model.parameters(), lr=0.25)
    options = {"epochs": 4, "patience": 2, "callback": replace_buffer_data}
    fit(model, nn.MSELoss(), optimizer, [0.0], [0.0], **options)
    assert model.unused.tolist() == [3, 3, 3]
