"""Fills `object_cache` from a child process, while this process goes on.

A thread would not do: numba holds the GIL, llvmlite has one lock for all its calls, and LLVM cannot
be interrupted at exit. The child is only an optimization. If it fails, its entries stay missing.
"""

import atexit
import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
lazy import pickle
lazy import subprocess
lazy import tempfile

# The child imports what its parent would, and nothing from the working directory before that.
_CHILD_SOURCE = """
import gc, os, pickle, sys
gc.disable()
sys.modules["scipy"] = None  # numba would spend 0.2 s to import its BLAS
sys.path[:] = pickle.load(sys.stdin.buffer)
for task in pickle.load(sys.stdin.buffer):
    task()
os._exit(0)
"""
# numba would optimize each function again for each of its callers. `target` does it once.
_CHILD_VARIABLES = frozendict(NUMBA_OPT="0", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
TIMEOUT_SECONDS = 300

_processes: dict[str, subprocess.Popen[bytes]] = {}  # by the key of each of their tasks


def start_tasks(tasks: Mapping[str, Any], is_low_priority: bool) -> None:
    """Call the picklable values of `tasks` in one child process, except those already started."""
    tasks = {key: task for key, task in tasks.items() if key not in _processes}
    # In a frozen or embedding application, `sys.executable` is that application.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    if not tasks or not is_python or hasattr(sys, "frozen"):
        return
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as request:
        request.write(pickle.dumps(sys.path) + pickle.dumps(list(tasks.values())))
        request.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD_SOURCE],
            stdin=request,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **_CHILD_VARIABLES},
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        _processes.update(dict.fromkeys(tasks, process))
        if is_low_priority and hasattr(os, "setpriority"):
            os.setpriority(os.PRIO_PROCESS, process.pid, 19)


def is_busy() -> bool:
    """Return whether a child process is running."""
    return any(process.poll() is None for process in list(_processes.values()))


def wait_for_task(key: str) -> None:
    """Wait for the child that runs the task `key`, if there is one."""
    if process := _processes.get(key):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(TIMEOUT_SECONDS)


@atexit.register
def _kill_processes() -> None:
    """Do not wait: on a busy machine, a process of low priority takes seconds to terminate."""
    for process in list(_processes.values()):
        process.kill()
    _forget_processes()


def _forget_processes() -> None:
    for process in list(_processes.values()):
        process.returncode = 0  # otherwise its finalizer warns that it is still running
    _processes.clear()


if hasattr(os, "register_at_fork"):  # a forked process must neither wait for them nor kill them
    os.register_at_fork(after_in_child=_forget_processes)
