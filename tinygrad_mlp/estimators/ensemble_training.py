"""Trains the members of an ensemble in cycles, until their out-of-fold loss stops improving."""

import copy
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse, special, stats

from .. import nn, optim
from ..autograd import no_grad
from ..creation import from_numpy
from ..random import Generator, use_generator
from ..training import fit_many
from ..training.progress import ProgressBar
from . import losses
from .ensemble_network import EnsembleNetwork, Member
from .folds import Split
from .network import predict_in_blocks
from .solvers import Samples

LOSSES = {
    "softmax": losses.softmax_log_loss,
    "logistic": losses.logistic_log_loss,
    "identity": losses.squared_error,
}
WARM_UP_FRACTION = 0.2  # of a cycle's steps
MIN_IMPROVEMENT = 0.01  # times a cycle's index: the relative gain that justifies another cycle
MAX_STEP_DECAY = 0.1  # limits the decay of a cycle with very few steps
MAX_RELEVANCE_ROW_COUNT, RELEVANCE_EXPONENT = 20_000, 0.3


class Recipe(NamedTuple):
    """The hyperparameters of every member.

    Attributes:
        cycle_epochs: the length of each cycle, in which the learning rate rises and decays to 0.
        learning_rate: the rate of a weight matrix is this over the square root of its fan-in.
        total_decay: in the first cycle, decay alone would scale the weights by `exp(-total_decay)`.
            It grows with the square root of a cycle's length.
        embedding_decay: the same, for the weights of the periodic embeddings.
        sigma: the standard deviation of the initial frequencies of the periodic embeddings.
        loss_tolerance: the relative increase of the out-of-fold loss in a cycle that averaging the
            members is assumed to make up for, if the targets have no noise.
    """

    hidden_widths: list[int]
    batch_size: int
    cycle_epochs: list[int]
    learning_rate: float
    total_decay: float
    embedding_decay: float
    sigma: float
    loss_tolerance: float


def make_recipe(row_count: int, is_classification: bool, effort: float) -> Recipe:
    """Return the hyperparameters for `row_count` rows. `effort` is the estimator's.

    More rows support higher frequencies, less decay and wider layers, and need fewer epochs.
    """
    size = row_count / 1000
    width = np.clip(50 * size**0.15, 48, 128) * min(effort**0.3, effort**0.1)
    epochs = max(1, 7.5 / math.sqrt(size)) * min(1, effort) ** 0.3
    default_cycle_count = 4 if is_classification or row_count > 8000 else 5
    cycle_count = max(1, round(default_cycle_count + 0.5 * math.log2(effort)))
    total_decay = (2.1 if is_classification else 0.32) * size**-0.4
    return Recipe(
        hidden_widths=[16 * max(1, round(width / 16))] * 2,
        batch_size=32 * 2 ** int(np.searchsorted([800, 20_000, 100_000], row_count)),
        cycle_epochs=[math.ceil(epochs * 2**cycle) for cycle in range(cycle_count)],
        learning_rate=0.14 if is_classification else 0.28,
        total_decay=total_decay,
        embedding_decay=total_decay * 0.7 / size,
        sigma=0.25 * min(size, 8) ** 0.55,
        loss_tolerance=(0.12 if is_classification else 0.06) * min(1, size / 2) ** 2,
    )


def train_members(
    network: EnsembleNetwork,
    samples: Samples,
    splits: list[Split],
    activation: str,
    recipe: Recipe,
    generator: Generator,
    progress: bool | None,
) -> list[float]:
    """Train a member on each split, keep the best cycle, and return each cycle's out-of-fold loss.

    Args:
        samples: the members' inputs, and class indices, 0/1 columns or standardized targets.
        activation: a key of LOSSES. Unless it is "identity", the logits are also calibrated.
    """
    targets = samples.y
    if activation == "softmax":
        targets = np.eye(network.architecture.widths[-1], dtype=np.float32)[targets]
    network.members.float()
    _initialize_scales(network, samples._replace(y=targets), splits)
    training_sets = [samples.select_rows(train) for train, _ in splits]
    optimizers = [_create_optimizer(member, recipe) for member in network.members]
    curve: list[float] = []
    max_loss = math.inf
    progress_bar = ProgressBar(progress, len(splits) * sum(recipe.cycle_epochs))
    epoch_counts: list[int] = []

    def report_progress(index: int, history: Any) -> None:
        if not isinstance(history, Exception):
            epoch_counts.append(len(history.train_loss))
            progress_bar.update(sum(epoch_counts), history)

    loss_fn = losses.BatchLoss(LOSSES[activation])
    try:
        for cycle, epochs in enumerate(recipe.cycle_epochs):
            runs = [
                _create_run(*arguments, recipe, epochs)
                for arguments in zip(network.members, optimizers, training_sets)
            ]
            with use_generator(generator):
                fit_many(runs, loss_fn=loss_fn, on_result=report_progress, progress=False)
            outputs = predict_out_of_fold(network, samples.x, splits)
            loss, null_loss, calibration = _calibrate(outputs, targets, samples.weight, activation)
            curve.append(loss)
            if loss < max_loss:
                if calibration:
                    network.outputs.set_buffers(*calibration)
                best_state = copy.deepcopy(network.state_dict())
            if loss > max_loss * (1 - MIN_IMPROVEMENT * cycle):
                break
            explained_fraction = max(0, 1 - loss / null_loss)
            max_loss = loss * (1 + recipe.loss_tolerance * explained_fraction**2)
    finally:
        progress_bar.close()
    network.load_state_dict(best_state)
    network.zero_grad()
    network.members.double()  # so that rounding does not depend on a row's position in its batch
    return curve


def predict_out_of_fold(network: EnsembleNetwork, x: np.ndarray, splits: list[Split]) -> np.ndarray:
    """Average the members that were validated on each row of their input `x`. NaN if none was."""
    sums, counts = np.zeros((len(x), network.architecture.widths[-1])), np.zeros((len(x), 1))
    for member, (_, validation) in zip(network.members, splits):
        sums[validation] += predict_in_blocks(member, x[validation], x.dtype)
        counts[validation] += 1
    return sums / np.where(counts > 0, counts, np.nan)


def _calibrate(
    outputs: np.ndarray, targets: np.ndarray, weight: np.ndarray | None, activation: str
) -> tuple[float, float, tuple[np.ndarray, Any] | None]:
    """Fit `outputs * scale + bias`, where `bias` is a multiple of the classes' prior logits.

    Returns:
        Its log loss, that of the prior alone, and `(bias, scale)`. For regression, which is not
        calibrated, the RMSE, 1 and None.
    """
    is_scored = ~np.isnan(outputs[:, 0])
    average = functools.partial(np.average, weights=None if weight is None else weight[is_scored])
    if activation == "identity":
        return math.sqrt(average(np.square(outputs - targets)[is_scored].mean(1))), 1.0, None
    # As in Platt scaling, smoothed targets keep the scale finite when no row is misclassified.
    smoothing, is_softmax = 2 / (is_scored.sum() + 2), activation == "softmax"
    targets = targets + smoothing * (1 / (targets.shape[1] if is_softmax else 2) - targets)
    prior = (np.log if is_softmax else special.logit)(np.average(targets, 0, weight))
    outputs, targets = outputs[is_scored], targets[is_scored]

    def compute_loss_and_gradient(factors: Any) -> tuple[float, list[float]]:
        logits = outputs * factors[0] + prior * factors[1]
        log_sums = (
            special.logsumexp(logits, 1, keepdims=True) if is_softmax else np.logaddexp(0, logits)
        )
        residuals = np.exp(logits - log_sums) - targets
        gradient = [average(np.vecdot(residuals, term)) for term in (outputs, prior)]
        return average(log_sums.sum(1) - np.vecdot(logits, targets)), gradient

    result = optimize.minimize(
        compute_loss_and_gradient, [1, 0], jac=True, bounds=[(0.01, 4), (-4, 4)], tol=1e-6
    )
    null_loss = compute_loss_and_gradient([0, 1])[0]
    return float(result.fun), null_loss, (prior * result.x[1], result.x[0])


def _initialize_scales(network: EnsembleNetwork, samples: Samples, splits: list[Split]) -> None:
    """Start each feature's scale from the variance of the targets that its quantile bins explain.

    Irrelevant features then begin small, but not at zero, since they may matter in combination.
    """
    scaled_count = network.architecture.scaled_count
    for member, (train, _) in zip(network.members, splits):
        x, y, weight = samples.select_rows(train[:: 1 + len(train) // MAX_RELEVANCE_ROW_COUNT])
        weight = np.ones(len(x)) if weight is None else weight
        y = (y - np.average(y, 0, weight)) * weight[:, None]
        total = (np.square(y).sum(1) / weight).sum() + 1e-30
        bin_count = int(np.clip(len(x) ** 0.4, 4, 32))
        bins = x.astype(int) + 1
        ranks = stats.rankdata(x[:, :scaled_count], axis=0) - 0.5
        bins[:, :scaled_count] = ranks * (bin_count / len(x))
        bins += (starts := np.cumsum(sizes := bins.max(0) + 1) - sizes)
        membership = sparse.csr_array(
            (np.ones(bins.size), bins.ravel(), np.arange(len(x) + 1) * x.shape[1])
        ).T
        bin_weights = membership @ weight
        explained = np.square(membership @ y).sum(1) / (bin_weights + 1e-300) / total
        # By chance, each bin but one explains 1 / n of the variance.
        relevance = np.add.reduceat(explained - (bin_weights > 0) / len(x), starts) + 1 / len(x)
        relevance = relevance.clip(0)
        scale = (relevance + 0.02 * relevance.max() + 1 / len(x)) ** RELEVANCE_EXPONENT
        scale /= np.sqrt(np.square(scale).mean())
        with no_grad():
            member.scale.copy_(from_numpy(scale[member.source_columns]))


def _create_optimizer(member: Member, recipe: Recipe) -> optim.Optimizer:
    """Return AdamW with a "total_decay" in each group, from which each cycle sets its decay."""
    (*hidden_layers, output_layer), decay = member.layers, recipe.total_decay
    groups = [([layer.weight], layer.in_features**-0.5, decay) for layer in hidden_layers]
    groups += [
        ([output_layer.weight], 0.4 * output_layer.in_features**-0.5, decay),
        ([member.scale], 1.2, 0.15 * decay),
    ]
    undecayed_params = [layer.bias for layer in member.layers]
    for embedding in member.embeddings.values():
        if isinstance(embedding, nn.PeriodicEmbedding):
            groups.append(([embedding.weight], 0.12, recipe.embedding_decay))
            undecayed_params += embedding.frequency, embedding.phase
        else:  # a rare category's vector would memorize its rows
            groups.append(([embedding.weight], 0.025, min(8, 1.5 * recipe.cycle_epochs[0])))
    groups.append((undecayed_params, 0.45, 0))
    param_groups = [
        {"params": params, "lr": recipe.learning_rate * factor, "total_decay": total_decay}
        for params, factor, total_decay in groups
    ]
    return optim.AdamW(param_groups, betas=(0.9, 0.98))


def _create_run(
    member: Member, optimizer: optim.Optimizer, samples: Samples, recipe: Recipe, epochs: int
) -> dict[str, Any]:
    """Return the arguments of `fit` for one cycle of `epochs`."""
    batch_size = min(recipe.batch_size, len(samples.x))
    step_count = epochs * (len(samples.x) // batch_size)
    for group in optimizer.param_groups:
        group["lr"] = group.get("initial_lr", group["lr"])
        total_decay = group["total_decay"] * math.sqrt(epochs / recipe.cycle_epochs[0])
        peak_decay = min(2 * total_decay / step_count, MAX_STEP_DECAY)
        group["weight_decay"] = peak_decay / group["lr"]
    steps = np.arange(step_count + 1)
    factors = np.minimum(
        (steps + 1) / (WARM_UP_FRACTION * step_count), 1 - steps / (step_count + 1)
    )
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, factors.tolist().__getitem__)
    x, y = samples.to_fit_arguments()
    run = {"model": member, "optimizer": optimizer, "x": x, "y": y, "epochs": epochs}
    run |= {"batch_size": batch_size, "drop_last": True}
    return run | {"scheduler": scheduler, "scheduler_interval": "step"}
