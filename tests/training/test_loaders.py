"""`fit` on a DataLoader gives the numbers of a hand-written loop over it."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.training.reference_loop import (
    X,
    Y,
    assert_close,
    assert_same_run,
    flatten_weights,
    make_dropout_network,
    make_model_and_optimizer,
)
from tinygrad_mlp import nn, optim
from tinygrad_mlp.utils import data
from tinygrad_mlp.utils.data import DataLoader

DATASET = data.TensorDataset(tg.tensor(X), tg.tensor(Y))


class NoisyDataset(data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return tg.tensor(X[index]) + 0.1 * tg.rand(4), Y[index]


class UnsizedDataset(data.IterableDataset):
    def __iter__(self):
        return zip(X, Y)


NATIVE_LOADERS = {
    "sequential": lambda: DataLoader(DATASET, 5),
    "shuffled": lambda: DataLoader(DATASET, 5, shuffle=True),
    "drop_last": lambda: DataLoader(DATASET, 5, shuffle=True, drop_last=True),
    "full_batch": lambda: DataLoader(DATASET, 100, shuffle=True),
    "generator": lambda: DataLoader(DATASET, 5, True, generator=tg.Generator().manual_seed(3)),
    "persistent": lambda: DataLoader(DATASET, 5, True, num_workers=1, persistent_workers=True),
    "subsets": lambda: DataLoader(
        data.Subset(data.Subset(DATASET, range(22, 3, -1)), [1, 9, 3, 3, 17, -1, 6]), 5, True
    ),
    "weighted": lambda: DataLoader(
        DATASET, 5, sampler=data.WeightedRandomSampler(X[:, 0] ** 2, 33)
    ),
}
STREAMED_LOADERS = {
    "random_dataset": lambda: DataLoader(NoisyDataset(), 5, shuffle=True),
    "iterable": lambda: DataLoader(UnsizedDataset(), 5),
    "batch_sampler": lambda: DataLoader(DATASET, batch_sampler=[[0, 1], [5, 4, 3, 9], [7]]),
    "collate_fn": lambda: DataLoader(DATASET, 5, collate_fn=lambda b: data.default_collate(b[1:])),
    "default_generator": lambda: DataLoader(DATASET, 5, True, generator=tg.manual_seed(2)),
}
LOADERS = NATIVE_LOADERS | STREAMED_LOADERS


def run_loader_loop(model, loss_fn, optimizer, loader, *, epochs, validation=None, scheduler=None):
    def run_epoch(batches):
        losses, row_counts = [], []
        for x, y in batches:
            loss = loss_fn(model(x), y)
            if model.training:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if scheduler:
                    scheduler.step()
            losses.append(loss.item())
            row_counts.append(len(x))
        return np.average(losses, weights=row_counts)

    history = tg.History()
    for _ in range(epochs):
        history.lr.append(optimizer.param_groups[0]["lr"])
        model.train()
        history.train_loss.append(run_epoch(loader))
        if validation is not None:
            model.eval()
            history.val_loss.append(run_epoch(validation))
    return history


def assert_matches_loop(fit, loader_name, validation_name, uses_scheduler=False):
    runs, rng_states = [], []
    for train in (fit, run_loader_loop):
        model, optimizer = make_model_and_optimizer(make_dropout_network)
        loader, options = LOADERS[loader_name](), {"validation": LOADERS[validation_name]()}
        if uses_scheduler:
            options["scheduler"] = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 3 * len(loader))
        runs += [train(model, nn.MSELoss(), optimizer, loader, epochs=3, **options), model]
        rng_states.append(tg.get_rng_state().tolist())
    assert_same_run(*runs)
    assert rng_states[0] == rng_states[1]
    return runs[0]


@pytest.mark.parametrize("name", NATIVE_LOADERS)
def test_tensor_dataset_matches_loop(fit, name):
    assert_matches_loop(fit, name, name)


@pytest.mark.parametrize("name", STREAMED_LOADERS)
def test_streamed_loader_matches_loop(name):
    assert not assert_matches_loop(tg.fit, name, name).compiled


def test_native_and_streamed_loaders_combine():
    assert assert_matches_loop(tg.fit, "shuffled", "random_dataset").compiled
    assert_matches_loop(tg.fit, "random_dataset", "shuffled")


@pytest.mark.parametrize("name", ["shuffled", "random_dataset"])
def test_one_cycle_scheduler_steps_after_each_batch(name):
    assert_matches_loop(tg.fit, name, name, uses_scheduler=True)


@pytest.mark.parametrize("validation_name", [None, "sequential", "iterable"])
@pytest.mark.parametrize("name", ["sequential", "iterable"])
def test_early_stopping_restores_same_weights_as_with_arrays(name, validation_name):
    runs = []
    for arguments, validation in (
        ({"x": LOADERS[name]()}, validation_name and LOADERS[validation_name]()),
        ({"x": X, "y": Y, "batch_size": 5, "shuffle": False}, validation_name and (X, Y)),
    ):
        model, optimizer = make_model_and_optimizer(make_optimizer=lambda p: optim.Adam(p, 0.5))
        options = {"epochs": 30, "patience": 2, "validation": validation}
        runs += [tg.fit(model, nn.MSELoss(), optimizer, **arguments, **options), model]
    assert_same_run(*runs)
    assert runs[0].stop_reason == "patience"


def test_tensors_keep_their_dtypes_and_later_ones_are_targets(fit):
    def compute_masked_loss(prediction, target, mask):
        assert mask.dtype is tg.bool
        return ((prediction - target.where(mask, 0)) ** 2).mean()

    model, optimizer = make_model_and_optimizer()
    expected = np.mean((model(tg.tensor(X)).detach().numpy() - np.maximum(Y, 0)) ** 2)
    dataset = data.TensorDataset(*map(tg.tensor, (X, np.where(Y > 0, Y, np.nan), Y > 0)))
    history = fit(model, compute_masked_loss, optimizer, DataLoader(dataset, 23), epochs=1)
    assert_close(history.train_loss, [expected])


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (DataLoader(DATASET), {"y": Y}, ValueError, "omit y"),
        (DataLoader(DATASET), {"batch_size": 2, "shuffle": True}, ValueError, "size and shuffle"),
        (DataLoader(DATASET), {"drop_last": True}, ValueError, "omit drop_last"),
        (DataLoader(DATASET, 99, drop_last=True), {}, ValueError, "no rows"),
        (DataLoader([]), {}, ValueError, "no rows"),
        (DataLoader(DATASET), {"validation": DataLoader([])}, ValueError, "no rows"),
        (DataLoader([{"x": 1.0}]), {}, TypeError, "is a dict"),
        (DataLoader(NoisyDataset()), {"compile": True}, tg.TraceError, "not a TensorDataset"),
        (X, {}, TypeError, "y is missing"),
    ],
)
def test_invalid_arguments_leave_model_unchanged(x, options, error, message):
    model, optimizer = make_model_and_optimizer()
    initial_weights = flatten_weights(model)
    with pytest.raises(error, match=message):
        tg.fit(model, nn.MSELoss(), optimizer, x, **options)
    np.testing.assert_array_equal(flatten_weights(model), initial_weights)
