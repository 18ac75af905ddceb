"""Benchmark sections. Each module has `run_section(session)`, which appends to the report."""

import time
from dataclasses import dataclass, field

import numpy as np

from ..implementations import Implementation
from ..jobs import Job
from ..report import Report
from ..runner import BenchmarkRunner
from ..workers import CORE_COUNT


@dataclass
class Session:
    jobs: list[Job]
    implementations: list[Implementation]
    runner: BenchmarkRunner
    report: Report = field(default_factory=Report)

    def filter_implementations(self, *names: str) -> list[Implementation]:
        return [
            implementation
            for implementation in self.implementations
            if implementation.name in names
        ]

    @property
    def workloads(self) -> list[Job]:
        """The first selected job of each workload, for sections that ignore the optimizer."""
        first_jobs = {}
        for job in self.jobs:
            first_jobs.setdefault(job.workload, job)
        return list(first_jobs.values())

    def get_peak_flops(self, thread_count: int = CORE_COUNT, dtype: str = "float32") -> float:
        """Return the FLOP/s of a large BLAS matmul, as an estimate of the CPU's peak rate."""
        peaks = self.report.data.setdefault("peak_flops", {})
        key = f"{dtype}, threads={thread_count}"
        if key not in peaks:
            peaks[key] = self.runner.get_worker("numpy", thread_count).call(
                measure_gemm_flops, dtype
            )
        return peaks[key]


def measure_gemm_flops(dtype: str, size: int = 2048) -> float:
    a, b, out = np.random.default_rng(0).random((3, size, size), dtype)
    times = []
    for _ in range(6):
        start = time.perf_counter()
        np.matmul(a, b, out=out)
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
