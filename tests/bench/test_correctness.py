"""Every implementation matches the reference loss, and the check detects one that does not."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("scipy")

from bench import correctness
from bench.implementations import (
    IMPLEMENTATIONS,
    Trainer,
    UnsupportedJobError,
    make_user_implementation,
)
from bench.implementations.numpy_backprop import ACTIVATIONS, Network
from bench.jobs import WORKLOADS, Job, make_random_job, make_standard_jobs

EXAMPLE_PATH = Path(correctness.__file__).with_name("my_backprop.py")
CLASSIFICATION_JOB = Job("labels", (5, 7, 6, 3), row_count=50, batch_size=8, loss="cross_entropy")
REGRESSION_JOB = replace(CLASSIFICATION_JOB, workload="values", loss="mse")
JOBS = [
    CLASSIFICATION_JOB,
    replace(CLASSIFICATION_JOB, optimizer="adam", activation="relu"),
    replace(REGRESSION_JOB, activation="sigmoid"),
    replace(REGRESSION_JOB, optimizer="rprop", activation="gelu", batch_size=50),
    replace(REGRESSION_JOB, optimizer="adam", dropout=0.2, shuffle=True, validation_row_count=11),
]


@pytest.mark.parametrize("base_job", [CLASSIFICATION_JOB, REGRESSION_JOB], ids=lambda job: job.loss)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_reference_gradient_matches_finite_differences(base_job, activation):
    job = replace(base_job, activation=activation, dtype="float64")
    network = Network(job, job.make_initial_layers())
    network.backprop(*job.data)
    direction = 1e-7 * np.random.default_rng(0).standard_normal(network.parameters.size)
    network.parameters += direction
    loss_plus = network.evaluate_loss(*job.data)
    network.parameters -= 2 * direction
    loss_minus = network.evaluate_loss(*job.data)
    assert network.gradient @ direction == pytest.approx(
        (loss_plus - loss_minus) / 2, rel=1e-5, abs=1e-15
    )


# These two share their code with "torch" and "jax-loop". The first needs a slow C++ build, and
# the second needs a new process for its XLA flag.
@pytest.mark.parametrize("name", sorted(set(IMPLEMENTATIONS) - {"torch-compile", "jax-flag"}))
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_implementation_reaches_the_reference_loss(name, job):
    pytest.importorskip(IMPLEMENTATIONS[name].library)
    expected = correctness.compute_reference_losses(job)
    if name == "sklearn" and (job.dropout or job.optimizer == "rprop"):
        with pytest.raises(UnsupportedJobError, match="scikit-learn has no"):
            correctness.build_verified_trainer(IMPLEMENTATIONS[name], job, expected)
    else:
        trainer = correctness.build_verified_trainer(IMPLEMENTATIONS[name], job, expected)
        assert correctness.compute_loss(job, trainer.get_layers()) < expected.initial


def test_skipped_epoch_raises_loss_mismatch():
    class EpochSkippingImplementation:
        def load_builder(self):
            def build(job):
                trainer = IMPLEMENTATIONS["numpy"].load_builder()(job)
                return Trainer(lambda epochs: trainer.train(epochs - 1), trainer.get_layers)

            return build

    job = WORKLOADS["xor"]
    with pytest.raises(correctness.LossMismatchError):
        correctness.build_verified_trainer(
            EpochSkippingImplementation(), job, correctness.compute_reference_losses(job)
        )


def test_user_backprop_is_checked_against_reference(tmp_path):
    job = WORKLOADS["parabola"]
    expected = correctness.compute_reference_losses(job)
    trainer = correctness.build_verified_trainer(
        make_user_implementation(str(EXAMPLE_PATH)), job, expected
    )
    assert correctness.compute_loss(job, trainer.get_layers()) == pytest.approx(
        expected.final, rel=1e-5
    )

    incorrect_path = tmp_path / "no_derivative.py"
    incorrect_path.write_text(EXAMPLE_PATH.read_text().replace(" * (1 - hidden**2)", ""))
    with pytest.raises(correctness.LossMismatchError):
        correctness.build_verified_trainer(
            make_user_implementation(str(incorrect_path)), job, expected
        )


def test_only_full_batch_workloads_run_rprop():
    jobs = make_standard_jobs() + [make_random_job(0, index) for index in range(50)]
    assert all(job.batch_size == job.row_count for job in jobs if job.optimizer == "rprop")
    large_workloads = {job.workload for job in make_standard_jobs() if job.size_class == "large"}
    assert large_workloads == {"fullbatch", "mnist", "wide"}


def test_random_jobs_are_determined_by_seed():
    assert make_random_job(1, 0) == make_random_job(1, 0) != make_random_job(2, 0)
