"""Check that every implementation reaches the same loss after the same number of steps."""

from typing import NamedTuple

import numpy as np

from .implementations import IMPLEMENTATIONS, Implementation, Trainer
from .implementations.numpy_backprop import Network
from .jobs import Job, Layers

STEP_COUNT = 20  # rounded up to whole epochs
EVALUATION_ROW_COUNT = 1024
# Relative to the change in the reference loss, so that too few updates fail the check.
# Rprop uses gradient signs, so it amplifies rounding errors in gradients near zero.
RELATIVE_TOLERANCES = {"sgd": 1e-3, "adam": 2e-3, "rprop": 1e-2}


class LossMismatchError(Exception):
    """An implementation's loss differs from that of the NumPy reference."""


class ReferenceLosses(NamedTuple):
    initial: float
    final: float


def compute_loss(job: Job, layers: Layers) -> float:
    """Evaluate the loss of `layers` in float64, with the same code for every implementation."""
    float64_layers = [
        (weight.astype(np.float64), bias.astype(np.float64)) for weight, bias in layers
    ]
    x, y = (array[:EVALUATION_ROW_COUNT] for array in job.data)
    return float(Network(job, float64_layers).evaluate_loss(x.astype(np.float64), y))


def build_and_train(implementation: Implementation, job: Job) -> Trainer:
    trainer = implementation.load_builder()(job)
    trainer.train(job.count_epochs(STEP_COUNT))
    return trainer


def compute_reference_losses(job: Job) -> ReferenceLosses:
    job = job.disable_randomness()
    layers = build_and_train(IMPLEMENTATIONS["numpy"], job).get_layers()
    return ReferenceLosses(compute_loss(job, job.make_initial_layers()), compute_loss(job, layers))


def build_verified_trainer(
    implementation: Implementation, job: Job, expected: ReferenceLosses
) -> Trainer:
    """Return a warmed-up trainer for `job`. Raise LossMismatchError if it misses `expected`."""
    deterministic_job = job.disable_randomness()
    trainer = build_and_train(implementation, deterministic_job)
    loss = compute_loss(deterministic_job, trainer.get_layers())
    tolerance = RELATIVE_TOLERANCES[job.optimizer] * abs(expected.initial - expected.final)
    if not abs(loss - expected.final) <= tolerance:
        raise LossMismatchError(
            f"the loss went from {expected.initial:.7g} to {loss:.7g}, "
            f"but the NumPy reference reaches {expected.final:.7g}"
        )
    return trainer if job == deterministic_job else build_and_train(implementation, job)
