"""The worker threads that share a program's tiled loops.

Workers are Python threads that sleep on an event, and spin in native code only while loops keep
arriving. The calling thread never waits for a worker to start: it runs every tile that no worker
has claimed. So a program on a busy machine degrades to one thread, and does not stall.
"""

import os
import threading

import numpy as np

from ..buffers import allocate_aligned, get_address
from ..kernels.control_block import (
    CONTROL_BLOCK_WORD_COUNT,
    IS_OWNED,
    MAX_THREAD_COUNT,
    SPINNING_WORKER_COUNT,
)
lazy from ..kernels import native


def _get_default_thread_count() -> int:
    # joblib and job schedulers set this variable so that their processes do not oversubscribe.
    setting = os.environ.get("OMP_NUM_THREADS", "")
    requested_count = int(setting) if setting.isdecimal() and int(setting) else 16
    return min(requested_count, os.process_cpu_count() or 1, MAX_THREAD_COUNT)


_thread_count = _get_default_thread_count()


def get_num_threads() -> int:
    """Return the maximum number of threads that the engine uses."""
    return _thread_count


def set_num_threads(count: int) -> None:
    """Let the engine use up to `count` threads. The default is one for each core, up to 16."""
    global _thread_count
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"set_num_threads: count must be an integer of at least 1, not {count!r}.")
    _thread_count = min(int(count), MAX_THREAD_COUNT)


class ThreadCountTuner:
    """Chooses between one thread and `thread_count`, by periodically timing the other choice.

    On cores that share no cache, transferring updated weights can cost more than a worker saves. On
    oversubscribed cores, each loop may wait for a preempted worker. The tiles are the same for both
    choices, so the choice never changes a result.
    """

    PROBE_DURATION_SECONDS, WINDOW_SECONDS, MIN_PROBE_INTERVAL_SECONDS = 0.001, 0.01, 0.06
    MAX_PROBE_OVERHEAD = 0.005  # the fraction of time that a stable choice loses to probes
    SINGLE_THREAD_PENALTY = 1.03  # a near tie goes to the workers

    def __init__(self, thread_count: int) -> None:
        self.thread_count = self._max_thread_count = thread_count
        self.remaining_seconds = self.WINDOW_SECONDS  # until the next decision
        self._elapsed_seconds, self._step_count = 0.0, 0  # of the current window
        self._other_cost: float | None = None  # the last seconds per step of the other choice
        self._seconds_since_switch = self._backoff_seconds = 0.0

    def record_timing(self, seconds: float, step_count: int) -> None:
        """Record that `step_count` steps took `seconds`, and update `thread_count` if it is due."""
        self._elapsed_seconds += seconds
        self._step_count += step_count
        self.remaining_seconds -= seconds
        if self.remaining_seconds > 0:
            return
        is_serial, is_probe = self.thread_count == 1, not self._seconds_since_switch
        cost = self._elapsed_seconds / max(self._step_count, 1)
        cost *= self.SINGLE_THREAD_PENALTY if is_serial else 1
        self._seconds_since_switch += self._elapsed_seconds
        self._elapsed_seconds, self._step_count = 0.0, 0
        self.remaining_seconds = self.WINDOW_SECONDS
        if self._other_cost is None:
            # A serial step takes up to `thread_count` parallel ones, and seldom beats a long one.
            interval = cost * 4 * min(16, self.thread_count + cost / self.WINDOW_SECONDS)
        elif self._other_cost < cost:
            interval = 0
            # The backoff starts short, so that one stall does not disable the workers for long.
            self._backoff_seconds = 2 * self._backoff_seconds + 30 * cost if is_probe else 0
        else:
            loss = (1 - cost / self._other_cost) * max(
                self._other_cost, self.PROBE_DURATION_SECONDS
            )
            interval = min(loss / self.MAX_PROBE_OVERHEAD, self._backoff_seconds)
            interval = max(interval, self.MIN_PROBE_INTERVAL_SECONDS)
        if self._seconds_since_switch >= interval:
            self.thread_count = self._max_thread_count if is_serial else 1
            self._other_cost, self._seconds_since_switch = cost, 0.0
            self.remaining_seconds = self.PROBE_DURATION_SECONDS


class ThreadPool:
    """The workers of the process. While one program uses them, others run single-threaded."""

    def __init__(self) -> None:
        self._control_block = allocate_aligned(CONTROL_BLOCK_WORD_COUNT, np.dtype(np.int64))
        self._control_block_address = get_address(self._control_block)
        self.reset()

    def reset(self) -> None:
        """Discard all workers. A forked child does not inherit its parent's threads."""
        self._control_block[:] = 0
        self._lock = threading.Lock()
        self._wake_events: list[threading.Event] = []

    def run(self, entry: native.EntryPoint, address: int, thread_count: int) -> int:
        """Return `entry(address, control_block_address)`, run on up to `thread_count` threads."""
        if thread_count == 1 or self._lock.locked():
            return entry(address, 0)
        with self._lock:
            self._control_block[IS_OWNED] = 1
            try:
                if self._control_block[SPINNING_WORKER_COUNT] < thread_count - 1:
                    self._wake_workers(thread_count - 1)
                return entry(address, self._control_block_address)
            finally:
                self._control_block[IS_OWNED] = 0

    def _wake_workers(self, worker_count: int) -> None:
        while len(self._wake_events) < worker_count:
            worker_loop, wake_event = native.load_worker_loop(), threading.Event()
            self._wake_events.append(wake_event)
            arguments = worker_loop, len(self._wake_events), wake_event
            threading.Thread(target=self._run_worker, args=arguments, daemon=True).start()
        for wake_event in self._wake_events[:worker_count]:
            wake_event.set()

    def _run_worker(
        self, worker_loop: native.EntryPoint, thread_index: int, wake_event: threading.Event
    ) -> None:
        while wake_event.wait():
            wake_event.clear()
            worker_loop(thread_index, self._control_block_address)


pool = ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
