"""Batches, validation, optimizers, schedulers and callbacks."""

import copy
import pickle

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
    assert_same_run,
    flatten_weights,
    make_dropout_network,
    make_model_and_optimizer,
    make_momentum_sgd,
    make_network,
    run_reference_loop,
)
from tinygrad_mlp import nn, optim
from tinygrad_mlp.optim import lr_scheduler


def assert_matches_torch(fit, torch, make_model, make_optimizer, make_scheduler=None, **options):
    runs = []
    for library in (tg, torch):
        library.manual_seed(1)
        model = make_model(library.nn)
        optimizer = make_optimizer(model.parameters(), library.optim)
        if make_scheduler:
            options["scheduler"] = make_scheduler(library.optim.lr_scheduler, optimizer)
        train, extra_options = (
            (fit, {}) if library is tg else (run_reference_loop, {"library": torch})
        )
        loss_fn = library.nn.CrossEntropyLoss()
        runs += [train(model, loss_fn, optimizer, X, LABELS, **options, **extra_options), model]
    assert_same_run(*runs)
    for actual, expected in zip(runs[1].parameters(), runs[3].parameters()):
        assert_close(actual.grad.numpy(), expected.grad.numpy())
    assert_close(tg.rand(3).numpy(), torch.rand(3).numpy())


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("batch_size", [None, 1, 5, 22, 23, 100])
def test_batches_dropout_and_validation_match_pytorch(fit, torch, batch_size, shuffle):
    options = {"batch_size": batch_size, "shuffle": shuffle, "validation": (X[:7], LABELS[:7])}
    assert_matches_torch(fit, torch, make_dropout_network, make_momentum_sgd, epochs=3, **options)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Rprop"])
def test_optimizers_match_pytorch(fit, torch, name):
    def make_optimizer(params, optim):
        return getattr(optim, name)(params, lr=0.01)

    assert_matches_torch(fit, torch, make_network, make_optimizer, epochs=4, batch_size=8)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("batch_size", [None, 1, 5, 22, 23])
def test_drop_last_matches_pytorch(fit, torch, batch_size, shuffle):
    options = {"epochs": 3, "batch_size": batch_size, "shuffle": shuffle, "drop_last": True}
    assert_matches_torch(fit, torch, make_dropout_network, make_momentum_sgd, **options)


def test_drop_last_shortens_one_cycle_schedule(fit):
    def make_options(_, optimizer):
        return {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=5, steps_per_epoch=4)}

    assert_matches_reference(fit, make_options=make_options, drop_last=True)


# The gradient norms of this problem range from about 0.1 to 1.5, so 0.5 clips only some steps.
@pytest.mark.parametrize("max_grad_norm", [0.01, 0.5, 100, float("inf")])
@pytest.mark.parametrize("batch_size", [None, 5])
def test_max_grad_norm_matches_pytorch(fit, torch, batch_size, max_grad_norm):
    options = {"epochs": 4, "batch_size": batch_size, "max_grad_norm": max_grad_norm}
    assert_matches_torch(fit, torch, make_network, make_momentum_sgd, **options)


def test_max_grad_norm_bounds_step_length(fit):
    model = ConstantModel()  # the gradient is about -200 at every step
    optimizer = optim.SGD(model.parameters(), lr=1)
    fit(model, nn.MSELoss(), optimizer, [0.0], [100.0], epochs=3, max_grad_norm=2)
    assert model.w.item() == pytest.approx(6)


SCHEDULERS = {
    "step": lambda module, optimizer: module.StepLR(optimizer, 2, 0.5),
    "step to zero": lambda module, optimizer: module.StepLR(optimizer, 3, 0.0),
    "milestones": lambda module, optimizer: module.MultiStepLR(optimizer, [1, 4]),
    "exponential": lambda module, optimizer: module.ExponentialLR(optimizer, 0.7),
    "linear to zero": lambda module, optimizer: module.LinearLR(optimizer, 1.0, 0.0, 4),
    "lambda from zero": lambda module, optimizer: module.LambdaLR(
        optimizer, lambda epoch: epoch % 3
    ),
    "cosine through zero": lambda module, optimizer: module.CosineAnnealingLR(optimizer, 3),
    "one cycle": lambda module, optimizer: module.OneCycleLR(
        optimizer, 0.1, epochs=7, steps_per_epoch=3
    ),
    "plateau": lambda module, optimizer: module.ReduceLROnPlateau(
        optimizer, patience=0, threshold=0.2, factor=0.5
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("use_adam", [False, True])
def test_schedulers_match_pytorch(fit, torch, name, use_adam):
    make_optimizer = (
        (lambda params, optim: optim.AdamW(params, lr=0.02)) if use_adam else make_momentum_sgd
    )
    options = {
        "epochs": 7,
        "batch_size": 8,
        "validation": (X[:7], LABELS[7:14]) if use_adam else None,
    }
    assert_matches_torch(fit, torch, make_network, make_optimizer, SCHEDULERS[name], **options)


def test_history_records_applied_learning_rate(fit):
    model = ConstantModel()
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    scheduler = lr_scheduler.InverseTimeLR(optimizer, tau=1)
    history = fit(model, tg.mean, optimizer, [0.0], (), epochs=4, scheduler=scheduler)
    assert history.lr == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4])
    assert model.w.item() == pytest.approx(-25 / 12)  # every gradient is 1


def test_epoch_loss_weights_batches_by_row_count(fit):
    model = ConstantModel()
    optimizer = optim.SGD(model.parameters(), lr=0)
    data = np.zeros(3), np.sqrt([10, 10, 9])
    history = fit(model, nn.MSELoss(), optimizer, *data, epochs=1, batch_size=2, shuffle=False)
    assert history.train_loss == pytest.approx([29 / 3])


# Minimizing (w - 0.25)^2 from 0 with a first step of 0.1 gives w = 0.1, 0.22, 0.364. Then the
# gradient changes sign and the loss has increased, so the step halves to 0.072. For "rprop-" the
# next gradient has the same sign, so the step grows to 0.0864.
@pytest.mark.parametrize(
    ("variant", "target", "expected"),
    [
        ("irprop-", 0.25, 0.364 - 0.072),
        ("rprop-", 0.25, 0.364 - 0.072 - 0.0864),
        ("rprop+", 0.25, 0.22 + 0.072),
        ("irprop+", 0.25, 0.22 + 0.072),
        ("rprop+", 0.35, 0.22 + 0.072),
        ("irprop+", 0.35, 0.364 - 0.072),  # the loss decreased, so the step is not reverted
    ],
)
def test_rprop_variants_match_hand_calculation(fit, variant, target, expected):
    model = ConstantModel()
    optimizer = optim.Rprop(model.parameters(), lr=0.1, variant=variant)
    fit(model, nn.MSELoss(), optimizer, [0.0], [target], epochs=5)
    assert model.w.item() == pytest.approx(expected)


@pytest.mark.parametrize("variant", ["irprop-", "rprop-", "rprop+", "irprop+"])
def test_rprop_variants_match_reference(fit, variant):
    assert_matches_reference(
        fit, make_network, lambda p: optim.Rprop(p, variant=variant), batch_size=None, epochs=20
    )


def test_normalized_gd_step_norm_equals_learning_rate(fit):
    model, optimizer = make_model_and_optimizer(
        make_network, lambda params: optim.NormalizedGD(params, lr=0.1)
    )
    reference_model = copy.deepcopy(model)
    nn.MSELoss()(reference_model(tg.tensor(X)), tg.tensor(Y)).backward()
    fit(model, nn.MSELoss(), optimizer, X, Y, epochs=1)
    for param, initial in zip(model.parameters(), reference_model.parameters()):
        grad = initial.grad.numpy()
        assert_close((initial - param).detach().numpy(), 0.1 * grad / np.linalg.norm(grad))


@pytest.mark.parametrize("name", ["step", "one cycle", "plateau"])
def test_resumed_pickled_run_matches_uninterrupted_run(fit, name):
    def make_training_objects():
        model, optimizer = make_model_and_optimizer(make_dropout_network, optim.Adam)
        return model, optimizer, SCHEDULERS[name](lr_scheduler, optimizer)

    def train_epochs(model, optimizer, scheduler, epochs):
        options = {"epochs": epochs, "batch_size": 8, "scheduler": scheduler}
        return fit(model, nn.MSELoss(), optimizer, X, Y, **options)

    expected = train_epochs(*(uninterrupted := make_training_objects()), 6)
    first = train_epochs(*(interrupted := make_training_objects()), 3)
    second = train_epochs(*(resumed := pickle.loads(pickle.dumps(interrupted))), 3)
    assert first.lr + second.lr == expected.lr
    assert_close(first.train_loss + second.train_loss, expected.train_loss)
    assert_close(flatten_weights(resumed[0]), flatten_weights(uninterrupted[0]))


def test_long_run_records_every_epoch():
    model = ConstantModel()
    history = tg.fit(model, tg.mean, optim.SGD(model.parameters(), lr=1), [0.0], (), epochs=20000)
    assert history.train_loss == [-epoch for epoch in range(20000)]
    assert (len(history.lr), history.best_epoch, history.stop_reason) == (20000, 19999, "epochs")


def test_zero_epochs_change_nothing(fit):
    model, optimizer = make_model_and_optimizer()
    assert fit(model, nn.MSELoss(), optimizer, X, Y, epochs=0).train_loss == []
    assert (flatten_weights(model) == flatten_weights(make_model_and_optimizer()[0])).all()


def test_eval_mode_is_suspended_during_training(fit):
    def fit_from_eval_mode(model, *arguments, **options):
        return fit(model.eval(), *arguments, **options)

    _, model = assert_matches_reference(fit_from_eval_mode, make_dropout_network)
    assert not any(module.training for module in model.modules())


def test_module_inside_function_is_validated_in_eval_mode(fit):
    def fit_function(model, *arguments, **options):
        return fit(lambda x: model(x), *arguments, **options)

    assert_matches_reference(fit_function, make_dropout_network, validation=(X, Y))


def test_fit_trains_under_no_grad(fit):
    assert_matches_reference(tg.no_grad()(lambda *arguments, **options: fit(*arguments, **options)))


MUTATIONS = {
    "weights in place": lambda model, _: model[0].weight.data.mul_(0.5),
    "weights through numpy": lambda model, _: model[3].bias.detach().numpy().fill(1),
    "weights replaced": lambda model, _: setattr(model[0].weight, "data", tg.ones(6, 4) / 9),
    "a layer's mode": lambda model, _: model[2].train(not model[2].training),
    "dropout probability": lambda model, _: setattr(model[2], "p", model[2].p / 2),
    "frozen": lambda model, _: model[0].requires_grad_(not model[0].weight.requires_grad),
    "a layer": lambda model, _: model.__setitem__(1, nn.Sigmoid()),
    "learning rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.01),
    "momentum to zero": lambda _, optimizer: optimizer.param_groups[0].update(momentum=0),
    "state": lambda model, optimizer: optimizer.state[model[0].weight]["momentum_buffer"].zero_(),
    "the seed": lambda *_: tg.manual_seed(5),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_callback_mutation_applies_to_next_epoch(fit, name):
    def make_options(model, optimizer):
        return {
            "callback": lambda history: (
                len(history.train_loss) % 2 or MUTATIONS[name](model, optimizer)
            )
        }

    assert_matches_reference(fit, make_dropout_network, make_options=make_options, epochs=6)


def test_custom_scheduler_may_mutate_model(fit):
    def make_options(model, optimizer):
        class MutatingScheduler(lr_scheduler.ExponentialLR):
            def step(self):
                super().step()
                model[2].p /= 2
                model[0].weight.data.mul_(0.9)

        return {"scheduler": MutatingScheduler(optimizer, 0.9)}

    assert_matches_reference(fit, make_dropout_network, make_options=make_options)


def test_callback_reads_current_weights_and_train_mode_is_restored(fit):
    scores = []

    def fit_with_scoring(model, loss_fn, *arguments, **options):
        def record_score(_):
            scores.append(loss_fn(model.eval()(tg.tensor(X)), tg.tensor(Y)).item())

        return fit(model, loss_fn, *arguments, callback=record_score, **options)

    history, _ = assert_matches_reference(fit_with_scoring, make_dropout_network, validation=(X, Y))
    assert_close(scores, history.val_loss)


@pytest.mark.parametrize(
    ("callback_result", "should_stop"),
    [(True, True), (np.True_, True), (tg.tensor(True), True), (False, False), (17, False)],
)
def test_only_boolean_true_from_callback_stops_run(fit, callback_result, should_stop):
    model, optimizer = make_model_and_optimizer()
    history = fit(
        model, nn.MSELoss(), optimizer, X, Y, epochs=3, callback=lambda _: callback_result
    )
    expected = (1, "callback") if should_stop else (3, "epochs")
    assert (len(history.train_loss), history.stop_reason) == expected


@pytest.mark.parametrize("progress", [True, False, None])
def test_progress_bar_without_terminal_requires_progress_true(fit, capsys, progress):
    model, optimizer = make_model_and_optimizer()
    history = fit(model, nn.MSELoss(), optimizer, X, Y, validation=(X, Y), progress=progress)
    output = capsys.readouterr().err
    assert ("epoch 100/100" in output) == bool(progress)
    assert (f"val_loss={history.val_loss[-1]:.3g}" in output) == bool(progress)


def test_parameter_first_read_through_a_read_only_view_is_trained(fit):
    class EinsumModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.Parameter(tg.rand(2, 2, 3)) for _ in range(2))

        def forward(self, x):
            return tg.einsum("bfk,fkd->bd", x.reshape(-1, 2, 2), self.first) + self.second[0, 0]

    assert_matches_reference(fit, EinsumModel)
