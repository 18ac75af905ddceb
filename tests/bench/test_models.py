"""The other models reach PyTorch's loss, and the benchmark detects a wrong loss or output."""

import pytest

pytest.importorskip("scipy")

from bench.correctness import LossMismatchError, ReferenceLosses
from bench.implementations import IMPLEMENTATIONS
from bench.report import Report
from bench.sections import models, programs


@pytest.mark.parametrize("name", models.list_model_names())
def test_model_reaches_the_loss_of_pytorch(torch, name):
    expected = models.compute_reference_losses("torch", name)
    assert expected.final < expected.initial
    for interface in ("eager", "compile"):
        models.make_model_timer(IMPLEMENTATIONS[interface], name, expected)


@pytest.mark.parametrize("name", ["embedding", "vae"])  # with buffers, and with random numbers
def test_jax_model_reaches_the_loss_of_pytorch(torch, name):
    pytest.importorskip("jax")
    expected = models.compute_reference_losses("torch", name)
    models.make_model_timer(IMPLEMENTATIONS["jax-loop"], name, expected)


def test_wrong_model_loss_raises_loss_mismatch():
    with pytest.raises(LossMismatchError):
        models.make_model_timer(IMPLEMENTATIONS["eager"], "stack", ReferenceLosses(9.0, 8.0))


def test_program_output_is_compared_to_one_percent():
    assert programs.is_same_output("step 5: loss 0.5001", "step 5: loss 0.5000")
    assert not programs.is_same_output("step 5: loss -0.5000", "step 5: loss 0.5000")
    assert not programs.is_same_output("step 5: loss nan", "step 5: loss 0.5000")


def test_program_runs_with_this_library_as_torch(tmp_path):
    path, report = tmp_path / "program.py", Report()
    path.write_text("import torch\nassert 'tinygrad_mlp' in torch.__version__\n")
    results = programs.time_program(report, path, [IMPLEMENTATIONS["eager"]], round_count=2)
    assert not report.failures and len(results["eager"].samples) == 2
