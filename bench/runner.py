"""Time implementations in interleaved rounds, and report the median of each."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from .implementations import Implementation, UnsupportedJobError
from .workers import Worker

# A case stops after three rounds once its timed runs total this duration.
CASE_BUDGET_SECONDS = 1.0


@dataclass
class Timer:
    """Times `run(repeat_count)` in a worker, raising the count until a run lasts long enough."""

    run: Callable[[int], object]
    target_seconds: float
    repeat_count: int = 1
    units_per_repeat: int = 1
    verify: Callable[[], None] = lambda: None  # called after the last round

    def measure_once(self) -> tuple[float, float]:
        """Return the seconds per unit of work, and the seconds of the whole run."""
        while True:
            start = time.perf_counter()
            self.run(self.repeat_count)
            elapsed = time.perf_counter() - start
            if elapsed > 0.6 * self.target_seconds:
                return elapsed / (self.repeat_count * self.units_per_repeat), elapsed
            self.repeat_count = int(self.repeat_count * self.target_seconds / elapsed) + 1


current_timer: Timer  # in a worker process: the timer of the current benchmark


def set_up_timer(make_timer: Callable[..., Timer], *arguments: Any) -> None:
    global current_timer
    current_timer = make_timer(*arguments)


def sample_timer() -> tuple[float, float]:
    return current_timer.measure_once()


def verify_result() -> None:
    current_timer.verify()


@dataclass
class Result:
    """The median time at the fastest thread setting, or the reason for a skip or failure."""

    seconds: float | None = None
    thread_count: int | None = None
    samples: list[float] = field(default_factory=list)
    skipped: str | None = None
    failed: str | None = None


@dataclass
class BenchmarkCase:
    """One implementation at one thread setting."""

    implementation: Implementation
    worker: Worker
    samples: list[float] = field(default_factory=list)
    total_seconds: float = 0.0

    def needs_more_samples(self, cases: list[BenchmarkCase]) -> bool:
        """Return False if another thread setting is clearly faster, or the time budget is used."""
        if len(self.samples) >= 2 or self.total_seconds > 0.7:
            thread_variants = [case for case in cases if case.implementation == self.implementation]
            if min(self.samples) > 1.25 * min(median(case.samples) for case in thread_variants):
                return False
        return len(self.samples) < 3 or self.total_seconds < CASE_BUDGET_SECONDS


def format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


class BenchmarkRunner:
    """Owns the worker processes and runs benchmarks on them."""

    def __init__(self, round_count: int) -> None:
        self.round_count = round_count
        self.workers: dict[tuple[str, int | None], Worker] = {}

    def get_worker(self, name: str, thread_count: int | None) -> Worker:
        if (name, thread_count) not in self.workers:
            self.workers[name, thread_count] = Worker(thread_count)
        return self.workers[name, thread_count]

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def run_benchmark(
        self,
        implementations: list[Implementation],
        make_timer: Callable[..., Timer],
        *timer_arguments: Any,
    ) -> dict[str, Result]:
        """Time `make_timer(implementation, *timer_arguments)` at each of its thread settings."""
        results = {implementation.name: Result() for implementation in implementations}
        cases = [
            BenchmarkCase(implementation, self.get_worker(implementation.name, thread_count))
            for implementation in implementations
            for thread_count in implementation.thread_settings
        ]

        def call_or_drop_case(case: BenchmarkCase, action: Callable, *arguments: Any) -> Any:
            """Call `action`. If it raises, record why and drop all cases of that implementation."""
            nonlocal cases
            try:
                return action(*arguments)
            except UnsupportedJobError as reason:
                results[case.implementation.name].skipped = str(reason)
            except Exception as error:
                results[case.implementation.name].failed = format_error(error)
            cases = [other for other in cases if other.implementation != case.implementation]

        # Setup is not timed, so the workers run it concurrently.
        futures = [
            case.worker.submit(set_up_timer, make_timer, case.implementation, *timer_arguments)
            for case in cases
        ]
        for case, future in zip(cases, futures):
            call_or_drop_case(case, future.result)
        active_cases = cases
        for _ in range(self.round_count):
            for case in active_cases:
                if case in cases and (
                    timing := call_or_drop_case(case, case.worker.call, sample_timer)
                ):
                    case.samples.append(timing[0])
                    case.total_seconds += timing[1]
            active_cases = [case for case in cases if case.needs_more_samples(cases)]
        for case, future in [(case, case.worker.submit(verify_result)) for case in cases]:
            call_or_drop_case(case, future.result)
        for case in sorted(cases, key=lambda case: median(case.samples), reverse=True):
            # The fastest thread setting comes last and overwrites the others.
            results[case.implementation.name] = Result(
                median(case.samples), case.worker.thread_count, case.samples
            )
        return results
