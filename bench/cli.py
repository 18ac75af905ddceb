"""The command-line interface: select sections, jobs and implementations, and save the results."""

import argparse
import platform
import time
from contextlib import closing
from dataclasses import asdict
from importlib.metadata import packages_distributions, version
from pathlib import Path

from .implementations import IMPLEMENTATIONS, Implementation, make_user_implementation
from .jobs import LEARNING_RATES, WORKLOADS, Job, make_random_job, make_standard_jobs
from .runner import BenchmarkRunner
from .sections import (
    Session,
    many,
    matmul,
    memory,
    models,
    predict,
    programs,
    startup,
    topology,
    train,
    worst_cases,
)
from .workers import CORE_COUNT
lazy from .chart import save_chart, save_speedup_chart  # the only user of matplotlib

SECTIONS = {
    "train": train,
    "models": models,
    "programs": programs,
    "topology": topology,
    "many": many,
    "predict": predict,
    "matmul": matmul,
    "startup": startup,
    "memory": memory,
    "worst-cases": worst_cases,
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Times tinygrad_mlp against every peer that is installed. The exit status is 1 "
        "if an implementation fails or reaches a different loss.",
        epilog="example: python -m bench train -i fit,jax-loop -w xor,mnist -o sgd",
    )
    add_argument, list_help = parser.add_argument, "comma-separated names from: "
    add_argument("sections", nargs="?", help=list_help + ", ".join(SECTIONS))
    add_argument(
        "-w", "--workloads", help=list_help + ", ".join(WORKLOADS) + "; or random0, random1..."
    )
    add_argument("-i", "--implementations", help=list_help + ", ".join(IMPLEMENTATIONS))
    add_argument("-o", "--optimizers", help=list_help + ", ".join(LEARNING_RATES))
    add_argument("--random", type=int, metavar="N", help="replace the workloads with N random jobs")
    add_argument("--seed", type=int, default=0, help="for --random (default 0)")
    add_argument("--rounds", type=int, default=5, help="timed runs for each median (default 5)")
    add_argument(
        "--mine", type=Path, metavar="FILE", help="your own backprop, like bench/my_backprop.py"
    )
    add_argument(
        "--output-directory",
        type=Path,
        metavar="DIR",
        help="write results.json, results.md and chart.png",
    )
    return parser


def parse_names(text: str | None, known_names: list[str], kind: str) -> list[str]:
    """Return the names in comma-separated `text`, in the order of `known_names`; all if None."""
    names = known_names if text is None else [name.strip() for name in text.split(",")]
    for name in names:
        if name not in known_names:
            raise ValueError(f"there is no {kind} {name!r}. Choose from: {', '.join(known_names)}")
    return [name for name in known_names if name in names]


def select_jobs(options: argparse.Namespace) -> list[Job]:
    if options.random is None:
        jobs = make_standard_jobs()
    else:
        jobs = [make_random_job(options.seed, index) for index in range(options.random)]
    workloads = parse_names(options.workloads, list({job.workload: 0 for job in jobs}), "workload")
    optimizers = parse_names(options.optimizers, list(LEARNING_RATES), "optimizer")
    jobs = [job for job in jobs if job.workload in workloads and job.optimizer in optimizers]
    if not jobs:
        raise ValueError(
            "no job matches --workloads and --optimizers. Rprop runs only on full-batch workloads."
        )
    return jobs


def select_implementations(options: argparse.Namespace) -> list[Implementation]:
    names = parse_names(options.implementations, list(IMPLEMENTATIONS), "implementation")
    implementations = [IMPLEMENTATIONS[name] for name in names]
    if options.implementations and (
        missing := [entry.library for entry in implementations if not entry.is_installed]
    ):
        raise ValueError(
            f"{missing[0]} is not installed. Install it, or omit it from --implementations."
        )
    if options.mine:
        if not options.mine.is_file():
            raise ValueError(f"--mine: there is no file {options.mine}")
        implementations.append(make_user_implementation(str(options.mine.resolve())))
    return implementations


def write_header(session: Session, missing: list[str]) -> None:
    report, distributions = session.report, packages_distributions()
    libraries = sorted(
        {"numpy", "numba"}
        | {entry.library for entry in session.implementations if not entry.is_tinygrad_mlp}
    )
    versions = {library: version(distributions[library][0]) for library in libraries}
    machine = f"{platform.system()} {platform.machine()}, {CORE_COUNT} cores"
    software = ", ".join(f"{library} {release}" for library, release in versions.items())
    report.write_line(f"# Benchmark\n\n{machine}; Python {platform.python_version()}, {software}.")
    if missing:
        report.write_line(f"Skipped because they are not installed: {', '.join(missing)}.")
    report.write_line()
    for job in session.workloads:
        report.write_line(f"- {job.workload} ({job.size_class}): {job.format_description()}")
    jobs = {job.name: asdict(job) for job in session.jobs}
    report.data |= {"machine": machine, "versions": versions, "jobs": jobs}


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        # The other sections ignore the jobs, so a job filter omits them by default.
        has_job_filter = options.workloads or options.optimizers or options.random or options.mine
        default = "train,topology,predict" if has_job_filter else None
        sections = parse_names(options.sections or default, list(SECTIONS), "section")
        jobs, implementations = select_jobs(options), select_implementations(options)
        if options.rounds < 1:
            raise ValueError(f"--rounds must be at least 1, got {options.rounds}")
        if options.output_directory:
            options.output_directory.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    start = time.perf_counter()
    with closing(BenchmarkRunner(options.rounds)) as runner:
        session = Session(jobs, [entry for entry in implementations if entry.is_installed], runner)
        write_header(session, [entry.name for entry in implementations if not entry.is_installed])
        for name in sections:
            SECTIONS[name].run_section(session)
    report = session.report
    report.write_summary()
    print(f"\nThe run took {time.perf_counter() - start:.0f} s.")
    if options.output_directory:
        report.save(options.output_directory)
        if "train" in report.data:
            save_chart(report.data["train"], options.output_directory / "chart.png")
        has_peer = {"eager", "torch"} <= {entry.name for entry in session.implementations}
        if has_peer and not report.failures and {"programs", "models"} <= report.data.keys():
            save_speedup_chart(report.data, options.output_directory / "speedup.png")
    return 1 if report.failures else 0
