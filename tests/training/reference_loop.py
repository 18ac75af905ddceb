"""A hand-written training loop that `fit` is compared with, and small models and data."""

import numpy as np

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim

_rng = np.random.default_rng(0)
X = _rng.normal(size=(23, 4)).astype(np.float32)
Y = _rng.normal(size=(23, 3)).astype(np.float32)
LABELS = _rng.integers(3, size=23)


def make_network(nn=nn):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.0), nn.Linear(6, 3))


def make_dropout_network(nn=nn):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 3))


def make_momentum_sgd(params, optim=optim):
    return optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01)


def make_model_and_optimizer(make_model=make_network, make_optimizer=make_momentum_sgd):
    tg.manual_seed(1)
    model = make_model()
    return model, make_optimizer(model.parameters())


def flatten_weights(model):
    return np.concatenate([param.detach().numpy().ravel() for param in model.parameters()])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-5)


def run_reference_loop(
    model,
    loss_fn,
    optimizer,
    x,
    y,
    *,
    epochs,
    batch_size=None,
    shuffle=True,
    drop_last=False,
    max_grad_norm=None,
    validation=None,
    scheduler=None,
    scheduler_interval=None,
    callback=None,
    library=tg,
):
    """Train as `fit` is documented to. `library` is this package or PyTorch."""

    def make_tensors(values):
        return list(map(library.tensor, values if isinstance(values, tuple) else [values]))

    x, y, history, scheduler_name = (
        make_tensors(x),
        make_tensors(y),
        tg.History(),
        type(scheduler).__name__,
    )
    row_count = len(x[0])
    is_per_step = scheduler_interval == "step" or scheduler_name == "OneCycleLR"
    batch_size = min(batch_size or row_count, row_count)
    for _ in range(epochs):
        history.lr.append(optimizer.param_groups[0]["lr"])
        order = (
            library.randperm(row_count)
            if shuffle and batch_size < row_count
            else library.arange(row_count)
        )
        loss_sum, used_row_count = 0.0, row_count - (row_count % batch_size if drop_last else 0)
        for start in range(0, used_row_count, batch_size):
            rows = order[start : start + batch_size]

            def closure(rows=rows):
                optimizer.zero_grad()
                loss = loss_fn(model(*(array[rows] for array in x)), *(array[rows] for array in y))
                loss.backward()
                if max_grad_norm is not None:
                    library.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
                return loss

            loss_sum += optimizer.step(closure).item() * len(rows)
            if is_per_step:
                scheduler.step()
        history.train_loss.append(loss_sum / used_row_count)
        if validation:
            model.eval()
            prediction = model(*make_tensors(validation[0]))
            history.val_loss.append(loss_fn(prediction, *make_tensors(validation[1])).item())
            model.train()
        if scheduler_name == "ReduceLROnPlateau":
            scheduler.step((history.val_loss or history.train_loss)[-1])
        elif scheduler and not is_per_step:
            scheduler.step()
        if callback:
            callback(history)
    return history


def assert_same_run(actual, model, expected, reference_model):
    assert_close(actual.train_loss, expected.train_loss)
    assert_close(actual.val_loss, expected.val_loss)
    np.testing.assert_allclose(actual.lr, expected.lr, rtol=1e-9, atol=1e-15)
    assert_close(flatten_weights(model), flatten_weights(reference_model))


def assert_matches_reference(
    fit,
    make_model=make_network,
    make_optimizer=make_momentum_sgd,
    loss_fn=None,
    x=X,
    y=Y,
    make_options=None,
    **options,
):
    """Compare `fit` with the loop. `make_options(model, optimizer)` returns further options."""
    runs = []
    for train in (fit, run_reference_loop):
        model, optimizer = make_model_and_optimizer(make_model, make_optimizer)
        settings = {"epochs": 5, "batch_size": 5} | options
        settings |= make_options(model, optimizer) if make_options else {}
        runs += [train(model, loss_fn or nn.MSELoss(), optimizer, x, y, **settings), model]
    assert_same_run(*runs)
    return runs[:2]


class ConstantModel(nn.Module):
    """Predicts the scalar parameter `w` for any input."""

    def __init__(self, start=0.0):
        super().__init__()
        self.w = nn.Parameter(tg.tensor([start], dtype=tg.float64))

    def forward(self, x):
        return x * 0 + self.w
