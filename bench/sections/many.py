"""Time to train 64 small models: `fit_many` against JAX's `vmap` of its whole compiled loop."""

from ..correctness import ReferenceLosses, build_verified_trainer, compute_reference_losses
from ..implementations import Implementation
from ..jobs import Job
from ..report import compute_speedup, format_result, format_speedup
from ..runner import Timer
from . import Session

MODEL_COUNT, STEP_COUNT = 64, 2000
JOBS = [
    Job("iris", (4, 16, 3), 150, 16, "cross_entropy", "adam", shuffle=True),
    Job("curve", (1, 30, 1), 100, 100, "mse", "sgd"),
    Job("wine", (13, 24, 3), 178, 178, "cross_entropy", "adam", "relu"),
    Job("folds", (10, 32, 16, 1), 400, 32, "mse", "adam", "relu", "float32", 0.0, True, 100),
    Job("cancer", (30, 20, 2), 569, 64, "cross_entropy", "sgd", shuffle=True),
]
IMPLEMENTATIONS = [
    Implementation(name, builder, library, arguments=(*arguments, MODEL_COUNT))
    for name, builder, library, *arguments in [
        ("fit_many", "with_tinygrad_mlp.build_fit_many_trainer", "tinygrad_mlp"),
        ("jax-vmap", "with_jax.build_loop_trainer", "jax", 1),
    ]
]


def make_many_timer(implementation: Implementation, job: Job, expected: ReferenceLosses) -> Timer:
    trainer = build_verified_trainer(implementation, job, expected)
    trainer.train(epochs := job.count_epochs(STEP_COUNT))  # so that no compilation is timed
    return Timer(lambda _: trainer.train(epochs), target_seconds=0)


def run_section(session: Session) -> None:
    report, ratios = session.report, {}
    implementations = [entry for entry in IMPLEMENTATIONS if entry.is_installed]
    title = f"Milliseconds for {STEP_COUNT:,} steps of each of {MODEL_COUNT} models"
    columns = ["job", *(entry.name for entry in implementations), "speed-up"]
    report.start_table(title, columns, (78,))
    for job in JOBS:
        expected = session.runner.get_worker("numpy", 1).call(compute_reference_losses, job)
        results = session.runner.run_benchmark(implementations, make_many_timer, job, expected)
        ratios[job.name] = ratio = compute_speedup(results, "fit_many", "jax-vmap")
        times = (format_result(result, 1e3) for result in results.values())
        report.write_row(
            f"{job.optimizer}, {job.format_description()}", *times, format_speedup(ratio)
        )
        report.record_results("many", job.name, results)
    if len(implementations) == 2:
        report.add_geometric_mean("fit_many : jax-vmap", list(ratios.values()))
        report.add_minimum("fit_many : jax-vmap", ratios, "x")
