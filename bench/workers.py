"""Long-lived worker processes, one per implementation and thread setting.

Libraries size their thread pools at import, and their idle threads spin-wait. Each therefore runs
in its own process, which returns a result only after its threads are idle. This module must not
import NumPy, because a worker sets its environment variables first.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

CORE_COUNT = os.process_cpu_count() or 1
THREAD_VARIABLES = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "PJRT_NPROC",
]


def set_thread_environment(thread_count: int | None) -> None:
    if thread_count is not None:
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(thread_count)))
    if thread_count == 1:
        os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
        os.environ["JAX_CPU_ENABLE_ASYNC_DISPATCH"] = "false"


def call_and_wait_until_idle(function: Callable, *arguments: Any) -> Any:
    """Call `function`, then wait up to one second until this process stops using the CPU.

    tinygrad_mlp compiles in child processes, which must not run during another worker's timing.
    """
    result = function(*arguments)
    while (
        background := sys.modules.get("tinygrad_mlp.kernels.background")
    ) and background.is_busy():
        time.sleep(0.01)
    for _ in range(100):
        start_cpu_seconds = time.process_time()
        time.sleep(0.01)
        if time.process_time() - start_cpu_seconds < 0.002:
            break
    return result


class Worker:
    """One worker process. `thread_count=None` keeps every library's default thread count."""

    def __init__(self, thread_count: int | None = None) -> None:
        self.thread_count = thread_count
        self.start_process()

    def start_process(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.executor = ProcessPoolExecutor(
            1, context, set_thread_environment, (self.thread_count,)
        )

    def submit(self, function: Callable, *arguments: Any) -> Future:
        try:
            return self.executor.submit(call_and_wait_until_idle, function, *arguments)
        except BrokenProcessPool:  # an earlier task crashed the process and was reported
            self.start_process()
            return self.submit(function, *arguments)

    def call(self, function: Callable, *arguments: Any) -> Any:
        return self.submit(function, *arguments).result()

    def close(self) -> None:
        self.executor.shutdown(cancel_futures=True)
