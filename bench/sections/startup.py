"""Start-up time: the import, and the first compiled step with a cold and a warm kernel cache."""

import time
from statistics import median
from tempfile import TemporaryDirectory

from . import Session
from .subprocesses import run_script

IMPORT_SCRIPT = """
import time
start = time.perf_counter()
import {}
print(time.perf_counter() - start)
"""
FIRST_STEP_SCRIPT = """
import time
from dataclasses import replace
from bench.implementations import with_tinygrad_mlp
from bench.jobs import WORKLOADS
with_tinygrad_mlp.{}(replace(WORKLOADS["tabular"], row_count=32)).train(1)
print(time.time() - {})
"""


def compute_median(samples: list[float | None]) -> float | None:
    return None if None in samples else median(samples)


def run_section(session: Session) -> None:
    report, round_count = session.report, session.runner.round_count
    report.start_table("Start-up", ["measurement", "seconds"], (45,))

    def report_seconds(label: str, seconds: float | None) -> float | None:
        report.write_row(label, "FAILED" if seconds is None else f"{seconds:.3f}")
        report.data.setdefault("startup", {})[label] = seconds
        return seconds

    modules = ["numpy", "tinygrad_mlp"]
    samples = [
        run_script(report, module, IMPORT_SCRIPT.format(module))
        for module in modules * (2 * round_count)
    ]
    numpy_seconds, package_seconds = (
        report_seconds(f"import {module}", compute_median(samples[i::2]))
        for i, module in enumerate(modules)
    )
    ratio = package_seconds and numpy_seconds and package_seconds / numpy_seconds
    report.add_metric("import time, tinygrad_mlp / numpy", ratio, "x")

    for implementation in session.filter_implementations("fit", "compile"):
        builder_name = implementation.builder.removeprefix("with_tinygrad_mlp.")
        with TemporaryDirectory() as cache_directory:
            cold_seconds, *warm_samples = (
                run_script(
                    report,
                    f"{implementation.name}, process {process_number}",
                    FIRST_STEP_SCRIPT.format(builder_name, time.time()),
                    NUMBA_CACHE_DIR=cache_directory,
                )
                for process_number in range(1, min(round_count, 3) + 2)
            )
        for cache_state, seconds in (
            ("cold cache", cold_seconds),
            ("warm cache", compute_median(warm_samples)),
        ):
            label = f"{implementation.name}, launch to first step, {cache_state}"
            report_seconds(label, seconds)
