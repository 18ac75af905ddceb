"""Translates an MLP estimator's parameters into the arguments of `fit`."""

import functools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from .. import optim
from ..autograd import Tensor
from ..optim import lr_scheduler
from ..random import Generator, use_generator
from ..training import History, fit
from .lbfgs import train_lbfgs
from .losses import BatchLoss
from .network import Network

SOLVERS = {"adam", "sgd", "rprop", "lbfgs", "lm"}
SCHEDULES = {"auto", "constant", "invscaling", "adaptive", "inverse_time", "cosine"}
DEFAULT_BATCH_SIZE = DEFAULT_EPOCH_COUNT = 200
# An annealed run has this many epochs, adjusted to the range of steps but not below the minimum.
ANNEALED_EPOCH_COUNT, MIN_ANNEALED_EPOCH_COUNT, ANNEALED_STEP_RANGE = 100, 20, (1600, 6000)
MIN_ANNEALED_BATCH_COUNT = 8  # in an epoch, so that a small set gets its steps cheaply
MIN_ANNEALED_ROW_COUNT = 50  # fewer rows are interpolated, where a high rate amplifies rounding
MIN_STALL_EPOCHS, MIN_STALL_STEPS = 10, 50  # n_iter_no_change="auto" requires both
MAX_EAGER_STEP_COUNT = 30  # up to this many steps, tracing costs more than it saves
MIN_ADAPTIVE_LEARNING_RATE = 1e-6
PRIOR_PRECISION = 1.0  # alpha="auto" adds this times sum(weight**2) / 2 to the summed loss
# An annealed run converges further, so it needs a stronger prior.
CLASSIFIER_PRIOR_FACTOR, REGRESSOR_PRIOR_FACTOR = 2, 5
DECAY_WARM_UP_FRACTION = 0.2  # full weight decay from the start can zero a deep or narrow network


class Samples(NamedTuple):
    """Inputs, encoded targets and optional sample weights."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None

    def select_rows(self, index: np.ndarray) -> Samples:
        weight = None if self.weight is None else self.weight[index]
        return Samples(self.x[index], self.y[index], weight)

    @property
    def total_weight(self) -> float:
        """The sum of the sample weights, which default to 1."""
        return len(self.x) if self.weight is None else float(self.weight.sum())

    def to_fit_arguments(self) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        weights = () if self.weight is None else (self.weight / self.weight.mean(),)
        return self.x, (self.y, *weights)


class TrainingSet(NamedTuple):
    """The standardized data of one training call, and how long to train on it."""

    samples: Samples
    validation: Samples | None = None
    epochs: int = 1
    stops_early: bool = False
    is_annealed: bool = False


class Solver:
    """The state kept between training calls: the generator, optimizer and scheduler."""

    def __init__(self, seed: int) -> None:
        self.seed, self.generator = seed, Generator().manual_seed(seed)
        self.optimizer: Any = None
        self.scheduler: Any = None
        self.optimizer_settings: tuple[Any, ...] = ()
        self.total_weight = 0.0  # of all samples seen, for alpha="auto"
        self.last_checksum = -1

    def count_samples(self, samples: Samples) -> None:
        """Add `samples` to `total_weight`, unless they repeat those of the previous call."""
        checksum = zlib.crc32(samples.x[:: 1 + len(samples.x) // 8].tobytes())
        self.total_weight += samples.total_weight * (checksum != self.last_checksum)
        self.last_checksum = checksum

    def train(
        self, estimator: BaseEstimator, network: Network, loss: BatchLoss, data: TrainingSet
    ) -> History:
        """Train `network` on `data`, with the parameters of `estimator`."""
        arguments = self.build_fit_arguments(estimator, network, loss, data)
        if estimator.solver == "lbfgs":
            return train_lbfgs(estimator, network, **arguments)
        with use_generator(self.generator):
            return fit(**arguments)

    def build_fit_arguments(
        self, estimator: BaseEstimator, network: Network, loss: BatchLoss, data: TrainingSet
    ) -> dict[str, Any]:
        """Return the keyword arguments of `fit`, or those of `train_lbfgs` for that solver."""
        samples, epochs, row_count = data.samples, data.epochs, len(data.samples.x)
        batch_size = _get_batch_size(estimator, row_count)
        if estimator.alpha == "auto":
            decay = PRIOR_PRECISION / max(self.total_weight, DEFAULT_BATCH_SIZE)
            if data.is_annealed and hasattr(estimator, "classes_"):
                decay *= CLASSIFIER_PRIOR_FACTOR
            elif _adapts_to_noise(estimator, data):
                decay *= REGRESSOR_PRIOR_FACTOR / network.widths[-1] ** 0.5
        else:
            decay = estimator.alpha / (batch_size * samples.total_weight / row_count)
        stall_limit = math.inf if data.is_annealed else get_stall_epoch_limit(estimator, row_count)
        reachable_limit = int(stall_limit) if stall_limit < epochs else None
        x, y = samples.to_fit_arguments()
        arguments = {
            "loss_fn": loss,
            "x": x,
            "y": y,
            "epochs": epochs,
            "validation": data.validation and data.validation.to_fit_arguments(),
            "patience": (reachable_limit or epochs) if data.stops_early else None,
        }
        if estimator.solver == "lbfgs":
            return arguments | {"weight_decay": decay}

        self._build_optimizer(estimator, network, data)
        if estimator.solver == "rprop":
            arguments["loss_fn"] = _add_l2_penalty(loss, network, decay)
        else:
            self.optimizer.param_groups[0]["weight_decay"] = decay
        if data.is_annealed:
            self.scheduler = lr_scheduler.LambdaScheduler(
                self.optimizer,
                lr=functools.partial(_compute_cosine_factor, epochs),
                weight_decay=functools.partial(_compute_warm_up_factor, epochs),
            )
        is_adaptive = estimator.learning_rate == "adaptive" and self.scheduler is not None
        monitors_train_loss = reachable_limit and not data.stops_early and not is_adaptive
        should_compile = epochs * math.ceil(row_count / batch_size) > MAX_EAGER_STEP_COUNT
        return arguments | {
            "model": network.layers,
            "optimizer": self.optimizer,
            "batch_size": batch_size,
            "shuffle": estimator.shuffle,
            "tol_patience": reachable_limit,
            "tol": estimator.tol if monitors_train_loss else None,
            "scheduler": self.scheduler,
            "callback": _has_reached_min_learning_rate if is_adaptive else None,
            "progress": bool(estimator.verbose),
            "compile": None if should_compile else False,
        }

    def _build_optimizer(
        self, estimator: BaseEstimator, network: Network, data: TrainingSet
    ) -> None:
        """Build the optimizer and the scheduler, unless their settings are unchanged."""
        learning_rate = _get_initial_learning_rate(estimator, network, data.is_annealed)
        settings = {
            "adam": {"betas": (estimator.beta_1, estimator.beta_2), "eps": estimator.epsilon},
            "sgd": {
                "momentum": estimator.momentum,
                "nesterov": estimator.nesterovs_momentum and estimator.momentum > 0,
            },
            "rprop": {"step_sizes": (1e-6, 1.0)},
            "lm": {},
        }[estimator.solver]
        requested_settings = (
            estimator.solver,
            settings,
            learning_rate,
            estimator.learning_rate,
            data.is_annealed,
            estimator.power_t,
            estimator.tau,
        )
        if requested_settings == self.optimizer_settings:
            return
        groups = [
            {"params": [layer.weight for layer in network.linears]},
            {"params": [layer.bias for layer in network.linears]},
        ]
        optimizer_class: Any = {
            "adam": _NoiseAdaptiveAdam if _adapts_to_noise(estimator, data) else optim.Adam,
            "sgd": optim.SGD,
            "rprop": optim.Rprop,
            "lm": optim.LevenbergMarquardt,
        }[estimator.solver]
        optimizer = optimizer_class(groups, lr=learning_rate, **settings)
        self.scheduler = _build_scheduler(estimator, optimizer, len(data.samples.x))
        self.optimizer, self.optimizer_settings = optimizer, requested_settings


class _NoiseAdaptiveAdam(optim.Adam):
    """Adam on the gradient of the RMSE, for a loss that is half the MSE.

    A fixed weight decay then acts strongly on noisy targets, and weakly on those that fit closely.
    """

    def rule(self, param: Tensor, grad: Tensor, state: Any, hyper: Any) -> None:
        inverse_rmse = (2 * hyper["loss"] + 1e-4).rsqrt()
        super().rule(param, grad * inverse_rmse, state, hyper)


def _adapts_to_noise(estimator: BaseEstimator, data: TrainingSet) -> bool:
    is_standardized_regression = estimator.scale and not hasattr(estimator, "classes_")
    has_defaults = estimator.alpha == "auto" and estimator.loss == "squared_error"
    return data.is_annealed and is_standardized_regression and has_defaults


def should_anneal(estimator: BaseEstimator, row_count: int) -> bool:
    """Whether `fit` uses Adam with a cosine schedule, since no parameter asks for anything else."""
    names = "max_iter", "learning_rate", "learning_rate_init", "n_iter_no_change"
    return (
        estimator.solver == "adam"
        and row_count >= MIN_ANNEALED_ROW_COUNT
        and all(getattr(estimator, name) == "auto" for name in names)
        and estimator.early_stopping in ("auto", False)
        and not estimator.warm_start
    )


def get_epoch_count(estimator: BaseEstimator, row_count: int) -> int:
    """Resolve `max_iter` for a `fit` on `row_count` rows."""
    if not should_anneal(estimator, row_count):
        return DEFAULT_EPOCH_COUNT if estimator.max_iter == "auto" else int(estimator.max_iter)
    step_count = math.ceil(row_count / _get_batch_size(estimator, row_count))
    low, high = (limit // step_count for limit in ANNEALED_STEP_RANGE)
    return max(min(ANNEALED_EPOCH_COUNT, high), low, MIN_ANNEALED_EPOCH_COUNT)


def _get_batch_size(estimator: BaseEstimator, row_count: int) -> int:
    if estimator.solver in ("lbfgs", "lm") or estimator.batch_size is None:
        return row_count
    if estimator.batch_size == "auto":
        if should_anneal(estimator, row_count):  # nearly equal, since a tiny last batch adds noise
            batch_count = max(math.ceil(row_count / DEFAULT_BATCH_SIZE), MIN_ANNEALED_BATCH_COUNT)
            return max(8 * math.ceil(row_count / batch_count / 8), 32)
        return row_count if estimator.solver == "rprop" else min(DEFAULT_BATCH_SIZE, row_count)
    return min(int(estimator.batch_size), row_count)


def get_stall_epoch_limit(estimator: BaseEstimator, row_count: int) -> float:
    """Resolve `n_iter_no_change` for a training set of `row_count` rows.

    An overshoot takes dozens of steps to decay, and on a small set an epoch is a single step.
    """
    if estimator.n_iter_no_change != "auto":
        return float(estimator.n_iter_no_change)
    return max(
        MIN_STALL_EPOCHS,
        math.ceil(MIN_STALL_STEPS / math.ceil(row_count / _get_batch_size(estimator, row_count))),
    )


def _get_initial_learning_rate(
    estimator: BaseEstimator, network: Network, is_annealed: bool
) -> float:
    if estimator.solver == "lm":
        return 1.0
    if estimator.learning_rate_init != "auto":
        return float(estimator.learning_rate_init)
    if estimator.solver != "adam":
        return 0.01
    # Adam moves every weight about equally, so a step's effect grows with the number of units.
    unit_count = sum(network.widths[1:-1])
    return 2 / max(unit_count, 50) if is_annealed else 0.3 / max(unit_count, 10)


def _build_scheduler(estimator: BaseEstimator, optimizer: optim.Optimizer, row_count: int) -> Any:
    if estimator.solver == "lm":  # its damping sets the step size
        return None
    match estimator.learning_rate:
        case "auto" | "constant":
            return None
        case "invscaling" if estimator.solver != "sgd":  # as in scikit-learn; it would stall Adam
            return None
        case "invscaling":
            factor = functools.partial(_compute_invscaling_factor, row_count, estimator.power_t)
            return lr_scheduler.LambdaLR(optimizer, factor)
        case "inverse_time":
            return lr_scheduler.InverseTimeLR(optimizer, estimator.tau)
        case "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, get_epoch_count(estimator, row_count))
        case "adaptive":
            return lr_scheduler.ReduceLROnPlateau(
                optimizer,
                factor=0.2,
                patience=int(min(get_stall_epoch_limit(estimator, row_count), 2**31)),
                threshold=estimator.tol,
                threshold_mode="abs",
            )
    return estimator.learning_rate(optimizer)


def _compute_cosine_factor(epoch_count: int, epoch: int) -> float:
    return (1 + math.cos(math.pi * epoch / epoch_count)) / 2


def _compute_warm_up_factor(epoch_count: int, epoch: int) -> float:
    return min((epoch + 1) / (DECAY_WARM_UP_FRACTION * epoch_count), 1.0)


def _compute_invscaling_factor(row_count: int, power: float, epoch: int) -> float:
    return float((row_count * epoch + 1) ** -power)


def _has_reached_min_learning_rate(history: History) -> bool:
    return history.lr[-1] <= MIN_ADAPTIVE_LEARNING_RATE


def _add_l2_penalty(loss: BatchLoss, network: Network, decay: float) -> Any:
    """Add an L2 penalty to the gradient of `loss`, but not its value: Rprop has no decay option."""
    weights = [layer.weight for layer in network.linears]

    def compute_penalized_loss(*arguments: Any) -> Any:
        penalty: Any = sum(weight.square().sum() for weight in weights) * (decay / 2)
        return loss(*arguments) + (penalty - penalty.detach())

    return compute_penalized_loss if decay else loss
