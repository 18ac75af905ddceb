"""Single-row prediction latency of a compiled model and of PyTorch, both under `no_grad`."""

from dataclasses import replace

import numpy as np

from ..implementations import Implementation
from ..implementations.numpy_backprop import Network
from ..jobs import Job
from ..report import compute_speedup, format_result, format_speedup
from ..runner import Timer
from . import Session

BUILDERS = {"compile": "with_tinygrad_mlp.build_predictor", "torch": "with_torch.build_predictor"}


def make_prediction_timer(implementation: Implementation, job: Job) -> Timer:
    predict = replace(implementation, builder=BUILDERS[implementation.name]).load_builder()(job)
    expected = Network(job, job.make_initial_layers()).forward(job.data[0][:1])[0]
    np.testing.assert_allclose(predict(3), expected, atol=1e-5)
    return Timer(predict, implementation.target_seconds)


def run_section(session: Session) -> None:
    report, implementations = session.report, session.filter_implementations(*BUILDERS)
    if not implementations:
        return
    names = [implementation.name for implementation in implementations]
    report.start_table("Microseconds to predict one row", ["workload", *names, "speed-up"])
    ratios = []
    for job in session.workloads:
        results = session.runner.run_benchmark(implementations, make_prediction_timer, job)
        ratios.append(compute_speedup(results, "compile", "torch"))
        report.write_row(
            job.workload, *map(format_result, results.values()), format_speedup(ratios[-1])
        )
        report.record_results("predict", job.workload, results)
    if len(implementations) == 2:
        report.add_geometric_mean("one-row prediction, compile : torch", ratios)
