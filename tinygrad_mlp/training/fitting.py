"""`fit`: validates its arguments and starts the run."""

from collections.abc import Callable
from numbers import Real
from typing import Any, Literal

import numpy as np

from .. import dtypes
from ..errors import TraceError
from ..methods import anomaly
from ..nn import Module
from ..optim import LBFGS, Optimizer, lr_scheduler
from ..utils.data import DataLoader, Dataset
from .data import TrainingData, align_columns, check_independent_of_params
from .history import History
lazy from .driver import TrainingDriver
lazy from .loaders import LoaderData
lazy from .tasks import TrainingTasks

DEFAULT_TOL_PATIENCE = 10  # epochs; used if neither `tol_patience` nor `patience` is set
_MAX_COUNT = 2**62  # larger arguments are clamped, so that they fit the loop's int64 fields


def fit(
    model: Callable[..., Any],
    loss_fn: Callable[..., Any],
    optimizer: Optimizer,
    x: Any,
    y: Any = None,
    *,
    epochs: int = 100,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    drop_last: bool = False,
    validation: tuple[Any, Any] | DataLoader | None = None,
    patience: int | None = None,
    tol: float | None = None,
    tol_patience: int | None = None,
    max_grad_norm: float | None = None,
    scheduler: Any = None,
    scheduler_interval: Literal["epoch", "step"] | None = None,
    callback: Callable[[History], Any] | None = None,
    progress: bool | None = None,
    compile: bool | None = None,
) -> History:
    """Train `model` to minimize `loss_fn(model(x), y)`, and return the losses of each epoch.

    >>> import tinygrad_mlp as tg
    >>> from tinygrad_mlp import nn, optim
    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [[0], [1], [1], [0]]
    >>> _ = tg.manual_seed(0)
    >>> model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    >>> history = tg.fit(model, nn.MSELoss(), optim.Rprop(model.parameters()), x, y, epochs=200)
    >>> history.train_loss[-1] < 1e-4, history.compiled
    (True, True)

    Args:
        model: a Module, or any function of tensors.
        loss_fn: a function of the model's output and the targets that returns a scalar tensor.
        optimizer: updates the parameters after each batch.
        x, y: tensors or arrays with a row for each example, or tuples of them for
            `loss_fn(model(*x), *y)`. They are converted a batch at a time, and never modified.
            Or `x` is a DataLoader, and each batch `(x, *y)` gives `loss_fn(model(x), *y)`. Then
            omit `y`, `batch_size`, `shuffle` and `drop_last`.
        epochs: the maximum number of passes over the data.
        batch_size: rows per step. None for the whole set, 1 for online training.
        shuffle: permute the rows before each epoch, with the default generator. None means True.
        drop_last: skip the last batch of each epoch if it has fewer than `batch_size` rows. A last
            batch of one row is also skipped if batch normalization rejects it.
        validation: `(x, y)` or a DataLoader, to score after each epoch, in eval mode.
        patience: stop after this many epochs without a new best validation loss (or training loss,
            without validation). However the run ends, the weights that gave the best loss are
            restored: for a training loss, those before the last step of the best epoch.
        tol: stop once the training loss has failed to improve by this much for `tol_patience`
            consecutive epochs.
        tol_patience: the epoch count for `tol`. By default `patience`, or 10 without it.
        max_grad_norm: before each update, scale the gradients of the optimizer's parameters so
            that their joint 2-norm is at most this, as `nn.utils.clip_grad_norm_` does.
        scheduler: changes the optimizer's settings during the run.
        scheduler_interval: step the scheduler after each "epoch" or after each "step". None means
            "step" for OneCycleLR, and "epoch" for the others.
        callback: called with the History after each epoch. Returning True stops the run.
        progress: show a progress bar. By default a terminal or a notebook gets one after a second.
        compile: True for the engine or an error, False for eager. By default the engine, or eager
            with a warning if the model cannot be traced.

    Raises:
        DivergenceError: the loss or a weight stopped being finite. The model and the optimizer are
            restored to an earlier, finite state.
    """
    driver = create_driver(**locals())
    next(driver.run_training(), None)  # runs to the end, since `yields_calls` is False
    return driver.history


def create_driver(
    *,
    model: Callable[..., Any],
    loss_fn: Callable[..., Any],
    optimizer: Optimizer,
    x: Any,
    y: Any,
    epochs: int,
    batch_size: int | None,
    shuffle: bool | None,
    drop_last: bool,
    validation: Any,
    patience: int | None,
    tol: float | None,
    tol_patience: int | None,
    max_grad_norm: float | None,
    scheduler: Any,
    scheduler_interval: str | None,
    callback: Callable[[History], Any] | None,
    progress: bool | None,
    compile: bool | None,
) -> TrainingDriver:
    """Validate the arguments of `fit`, and return the driver of a run that has not started."""
    _check_objects(model, loss_fn, optimizer, validation, scheduler, callback)
    if scheduler_interval not in (None, "epoch", "step"):
        raise ValueError(
            f'scheduler_interval must be "epoch" or "step", not {scheduler_interval!r}.'
        )
    if scheduler_interval == "step" and isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        raise ValueError("ReduceLROnPlateau needs the loss of an epoch. Omit scheduler_interval.")
    if isinstance(x, DataLoader):
        _check_loader_arguments(
            y=y, batch_size=batch_size, shuffle=shuffle, drop_last=drop_last or None
        )
    elif y is None and not isinstance(x, Dataset):
        raise TypeError("y is missing. Pass the targets as y, or a DataLoader as x.")
    epochs = validate_count("epochs", epochs, minimum=0)
    batch_size = _validate_optional_count("batch_size", batch_size)
    patience = _validate_optional_count("patience", patience)
    tol_patience = _validate_optional_count("tol_patience", tol_patience)
    if tol is not None and not tol >= 0:
        raise ValueError(f"tol must be zero or more, not {tol!r}.")
    if not isinstance(drop_last, bool | np.bool_):
        raise TypeError(f"drop_last must be True or False, not {drop_last!r}.")
    is_number = isinstance(max_grad_norm, Real) and not isinstance(max_grad_norm, bool)
    if max_grad_norm is not None and not (is_number and max_grad_norm > 0):
        raise ValueError(f"max_grad_norm must be a positive number or None, not {max_grad_norm!r}.")

    params = [param for group in optimizer.param_groups for param in group["params"]]
    _check_optimizer_updates_model(model, params)
    check_independent_of_params(x, params)
    float_dtypes = (param.dtype for param in params if param.is_floating_point())
    float_dtype = next(float_dtypes, dtypes.get_default_dtype())
    train_data: TrainingData | LoaderData
    validation_data: TrainingData | LoaderData | None = None
    if isinstance(x, DataLoader):
        train_data = LoaderData(x)
        batch_size, shuffle = train_data.batch_size, False
        if train_data.streaming_reason and compile:
            raise TraceError(
                f"compile=True cannot read this DataLoader, because {train_data.streaming_reason}. "
                "Omit compile to run it as a plain loop."
            )
        compile = False if train_data.streaming_reason else compile
    else:
        train_data = TrainingData(x, y, model, loss_fn, float_dtype)
    if isinstance(validation, DataLoader):
        validation_data = LoaderData(validation)
    elif validation is not None:
        x_val, y_val = align_columns(tuple(validation), (x, y))
        validation_data = TrainingData(x_val, y_val, model, loss_fn, float_dtype, "validation ")
    if drop_last and batch_size > train_data.row_count:
        raise ValueError(
            f"drop_last=True would drop every row: x has {train_data.row_count} rows and "
            f"batch_size is {batch_size}. Lower batch_size, or pass drop_last=False."
        )

    tasks = TrainingTasks(
        model,
        loss_fn,
        optimizer,
        train_data,
        validation_data,
        epoch_count=epochs,
        batch_size=batch_size or train_data.row_count,
        shuffle=shuffle is None or shuffle,
        patience=patience,
        max_grad_norm=None if max_grad_norm is None else float(max_grad_norm),
    )
    if drop_last:
        tasks.drop_partial_batch()
    if tol is not None:
        tasks.state.tol = float(tol)
        tasks.state.tol_patience = tol_patience or patience or DEFAULT_TOL_PATIENCE
    is_eager_only = isinstance(optimizer, LBFGS) or getattr(optimizer, "is_eager_only", False)
    if compile is None and (is_eager_only or anomaly.enabled):
        compile = False  # both branch on tensor values
    return TrainingDriver(tasks, scheduler, scheduler_interval, callback, compile, progress)


def _check_loader_arguments(**arguments: Any) -> None:
    if names := [name for name, value in arguments.items() if value is not None]:
        raise ValueError(
            f"x is a DataLoader, which defines the batches and their targets, so omit "
            f"{' and '.join(names)}. Set batch_size, shuffle and drop_last on the DataLoader, and "
            "pass a validation loader as validation=."
        )


def validate_count(name: str, count: Any, *, minimum: int) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < minimum:
        raise ValueError(f"{name} must be an integer, {minimum} or more, not {count!r}.")
    return min(int(count), _MAX_COUNT)


def _validate_optional_count(name: str, count: Any) -> int:
    """Return a positive `count`, or 0 for None."""
    return 0 if count is None else validate_count(name, count, minimum=1)


def _check_objects(
    model: Any, loss_fn: Any, optimizer: Any, validation: Any, scheduler: Any, callback: Any
) -> None:
    if isinstance(loss_fn, type):
        raise TypeError(f"loss_fn is a class. Pass an instance of it: {loss_fn.__name__}().")
    if not (callable(model) and callable(loss_fn) and isinstance(optimizer, Optimizer)):
        types = ", ".join(type(argument).__name__ for argument in (model, loss_fn, optimizer))
        raise TypeError(f"fit takes a model, a loss and an optimizer, in that order, not {types}.")
    is_pair = isinstance(validation, tuple | list) and len(validation) == 2
    if not (validation is None or is_pair or isinstance(validation, DataLoader)):
        raise TypeError("validation must be a pair, (x_val, y_val), or a DataLoader.")
    if isinstance(scheduler, type) or not (scheduler is None or hasattr(scheduler, "step")):
        raise TypeError(f"scheduler must be one scheduler, built on the optimizer: {scheduler!r}.")
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("The scheduler belongs to another optimizer. Build it on the one passed.")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be one function of the History, not {callback!r}.")


def _check_optimizer_updates_model(model: Any, optimizer_params: list[Any]) -> None:
    params = set(model.parameters()) if isinstance(model, Module) else set()
    if params.isdisjoint(optimizer_params) and any(param.requires_grad for param in params):
        raise ValueError(
            "The optimizer holds none of this model's parameters, so nothing would be trained. "
            "Create a new optimizer from model.parameters() for each new model."
        )
