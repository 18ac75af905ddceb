"""Time per training step after warm-up, for every implementation."""

import math

from .. import correctness
from ..implementations import Implementation
from ..jobs import Job
from ..report import compute_speedup, format_number, format_result, format_speedup
from ..runner import Result, Timer
from ..workers import CORE_COUNT
from . import Session

# (tinygrad_mlp interface, peer) pairs whose speed-up is reported.
COMPARISONS = [
    ("fit", "jax-loop"),
    ("fit", "jax-flag"),
    ("fit", "numpy"),
    ("fit", "numba"),
    ("fit", "torch"),
    ("fit", "mine"),
    ("compile", "jax-step"),
    ("eager", "torch"),
]

Results = dict[Job, dict[str, Result]]


def make_training_timer(
    implementation: Implementation, job: Job, expected: correctness.ReferenceLosses
) -> Timer:
    trainer = correctness.build_verified_trainer(implementation, job, expected)

    def check_loss_is_finite() -> None:
        if not math.isfinite(correctness.compute_loss(job, trainer.get_layers())):
            raise correctness.LossMismatchError("the loss is not finite after the timed runs")

    epochs = job.count_epochs(implementation.min_step_count)
    return Timer(
        trainer.train,
        implementation.target_seconds,
        epochs,
        job.steps_per_epoch,
        check_loss_is_finite,
    )


def run_section(session: Session) -> None:
    report = session.report
    names = [implementation.name for implementation in session.implementations]
    report.start_table(
        "Microseconds per training step (* the peer was fastest on all cores)", ["job", *names]
    )
    results = {}
    for job in session.jobs:
        expected = session.runner.get_worker("numpy", CORE_COUNT).call(
            correctness.compute_reference_losses, job
        )
        results[job] = session.runner.run_benchmark(
            session.implementations, make_training_timer, job, expected
        )
        report.write_row(job.name, *map(format_result, results[job].values()))
        report.record_results("train", job.name, results[job])
    report_speedups(session, results, [pair for pair in COMPARISONS if set(pair) <= set(names)])
    report_peak_fractions(session, results, names)


def report_speedups(session: Session, results: Results, pairs: list[tuple[str, str]]) -> None:
    if not pairs:
        return
    report = session.report
    report.start_table(
        "Speed-up of tinygrad_mlp over a peer", ["job", *(" : ".join(pair) for pair in pairs)]
    )
    for job, job_results in results.items():
        ratios = {" : ".join(pair): compute_speedup(job_results, *pair) for pair in pairs}
        report.write_row(job.name, *map(format_speedup, ratios.values()))
        report.data.setdefault("speedups", {})[job.name] = ratios
    for interface, peer in pairs:
        ratios = {
            job: compute_speedup(job_results, interface, peer)
            for job, job_results in results.items()
            if not job_results[peer].skipped
        }
        name = f"{interface} : {peer}"
        for size_class in ("all", "small", "large"):
            selected = [
                ratio for job, ratio in ratios.items() if size_class in ("all", job.size_class)
            ]
            report.add_geometric_mean(f"{name}, {size_class} jobs", selected)
        report.add_minimum(name, {job.name: ratio for job, ratio in ratios.items()}, "x")


def report_peak_fractions(session: Session, results: Results, names: list[str]) -> None:
    report = session.report
    peaks = {job.dtype: session.get_peak_flops(CORE_COUNT, job.dtype) for job in results}
    rates = ", ".join(
        f"{format_number(peak / 1e9)} GFLOP/s in {dtype}" for dtype, peak in peaks.items()
    )
    report.start_table(
        f"Matmul throughput as a percentage of all cores' peak ({rates})", ["job", *names]
    )
    for job, job_results in results.items():
        seconds_at_peak = job.flops_per_step / peaks[job.dtype]
        fractions = {
            name: result.seconds and seconds_at_peak / result.seconds
            for name, result in job_results.items()
        }
        report.write_row(
            job.name,
            *(
                f"{format_number(100 * fraction)}%" if fraction else "-"
                for fraction in fractions.values()
            ),
        )
        report.data.setdefault("fraction_of_peak", {})[job.name] = fractions
