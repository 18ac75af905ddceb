"""Time to build a new small topology and train it for 2,000 steps, in a warmed-up process."""

from dataclasses import replace
from itertools import count

from ..implementations import Implementation
from ..jobs import Job
from ..report import compute_speedup, format_result, format_speedup
from ..runner import Timer
from . import Session

STEP_COUNT = 2000


def make_topology_timer(implementation: Implementation, job: Job) -> Timer:
    # Empty arguments disable JAX's unrolling, which compiles too slowly for so short a run.
    build, extra_units = replace(implementation, arguments=()).load_builder(), count(1)
    data = {"data": job.data, "validation": job.validation}

    def train_new_topology(_: int) -> None:
        input_count, first_width, *other_widths = job.widths
        wider_job = replace(
            job, widths=(input_count, first_width + next(extra_units), *other_widths)
        )
        vars(wider_job).update(data)  # reuse the data, to exclude its generation from the timing
        build(wider_job).train(job.count_epochs(STEP_COUNT))

    train_new_topology(1)
    return Timer(train_new_topology, target_seconds=0)


def run_section(session: Session) -> None:
    report, implementations = session.report, session.filter_implementations("fit", "jax-loop")
    jobs = [job for job in session.workloads if job.size_class == "small"]
    if not (implementations and jobs):
        return
    names = [implementation.name for implementation in implementations]
    title = f"Milliseconds for {STEP_COUNT:,} steps of a new topology, compilation included"
    report.start_table(title, ["base job", *names, "speed-up"])
    ratios = []
    for job in jobs:
        results = session.runner.run_benchmark(implementations, make_topology_timer, job)
        ratios.append(compute_speedup(results, "fit", "jax-loop"))
        report.write_row(
            job.name,
            *(format_result(result, 1e3) for result in results.values()),
            format_speedup(ratios[-1]),
        )
        report.record_results("topology", job.name, results)
    if len(implementations) == 2:
        report.add_geometric_mean("new topology, fit : jax-loop", ratios)
