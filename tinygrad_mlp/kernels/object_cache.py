"""A disk cache of object code, and the linker that loads that code into the process.

An entry is one file, named by a hash of everything that its code depends on, so it is never stale
and installations can share a directory. Files are written by atomic rename and checksummed, so
concurrent processes need no lock. An entry that cannot be read or written is compiled again.
"""

import contextlib
import functools
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
lazy from importlib.util import find_spec

import numpy as np
lazy import llvmlite
lazy from llvmlite import binding

from . import background, target

MAX_CACHE_BYTES = 64 * 2**20  # the kernels of one dtype take less than 1 MB
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The variables that change the LLVM IR that numba generates.
_NUMBA_VARIABLES = ("LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO")

_lock = threading.Lock()
_addresses: dict[str, int] = {}  # of the loaded functions, by key
_unchecked_bytes = MAX_CACHE_BYTES  # written since the last eviction


class Function(NamedTuple):
    """A native function. `build` returns LLVM IR, and the function's name in it."""

    key: str
    build: Callable[[], tuple[str, str]]
    speed_level: int = 2  # LLVM's level 3 takes up to twice as long, and few functions gain from it

    @property
    def symbol(self) -> str:
        return f"tinygrad_mlp_{self.key}"


def define_function(description: object, build: Callable[..., Any], *arguments: Any) -> Function:
    """Return the function that `build(*arguments)` generates.

    `repr(description)` must identify it, given the sources of this package, the processor and the
    library versions, which are part of every key.
    """
    key = hashlib.sha256(repr((_hash_environment(), description)).encode()).hexdigest()[:32]
    return Function(key, functools.partial(build, *arguments))


def load_function(function: Function) -> int:
    """Return the address of `function`, which is compiled only on a cache miss."""
    key = function.key
    if key not in _addresses:
        background.wait_for_task(key)
        with _lock:
            if key not in _addresses:
                object_code, linker = read_entry(key) or _compile(function), _get_linker()
                linker.add_object_file(binding.ObjectFileRef.from_data(object_code))
                linker.finalize_object()
                _addresses[key] = linker.get_function_address(function.symbol)
    return _addresses[key]


def is_cached(function: Function) -> bool:
    """Return whether `function` is loaded or has an entry, intact or not."""
    return function.key in _addresses or any(
        os.path.exists(directory / f"{function.key}.kernel")
        for directory in get_cache_directories()
    )


def prefetch_functions(functions: Sequence[Function], is_low_priority: bool = False) -> None:
    """Start to compile the uncached ones of `functions` in a child process. They must pickle."""
    missing = [function for function in functions if not is_cached(function)]
    if missing and write_entry("probe", b""):  # the child has no other way to return its results
        task = functools.partial(_compile_in_child, _hash_environment())
        tasks = {function.key: functools.partial(task, function) for function in missing}
        background.start_tasks(tasks, is_low_priority)


def _compile_in_child(environment_hash: str, function: Function) -> None:
    # After an upgrade of the package, the child has other sources than those that the key names.
    if _hash_environment() == environment_hash and not is_cached(function):
        _compile(function)


def _compile(function: Function) -> bytes:
    with _disable_global_lazy_imports():
        llvm_ir, name = function.build()
    object_code = target.compile_object(llvm_ir, name, function.symbol, function.speed_level)
    write_entry(function.key, object_code)
    return object_code


@contextlib.contextmanager
def _disable_global_lazy_imports() -> Iterator[None]:
    """Suspend `-X lazy_imports=all`, under which numba fails to compile some functions."""
    previous_mode = sys.get_lazy_imports()
    sys.set_lazy_imports("normal")
    try:
        yield
    finally:
        sys.set_lazy_imports(previous_mode)


@functools.cache
def _get_linker() -> binding.ExecutionEngine:
    """Return the process's linker. It owns the loaded code, which is never unloaded."""
    machine = target.create_target_machine()
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


@functools.cache
def _hash_environment() -> str:
    directory = Path(__file__).parent
    paths = [directory.parent / "buffers.py", *sorted(directory.glob("*.py"))]
    # Importing numba takes 300 ms, and importlib.metadata 25 ms.
    numba_directory = Path(getattr(find_spec("numba"), "origin", "")).parent
    paths += sorted(numba_directory.glob("_version.py*"))
    versions = llvmlite.__version__, np.__version__
    settings = [os.environ.get(f"NUMBA_{name}") for name in _NUMBA_VARIABLES]
    platform = binding.get_process_triple(), target.get_cpu(), sys.implementation.cache_tag
    digest = hashlib.sha256(repr((versions, settings, platform)).encode())
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def get_cache_directories() -> list[Path]:
    """Return the directories to search, in order. New entries go to the first writable one."""
    if configured := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(configured, "tinygrad_mlp")]
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    user_cache = os.environ.get(variable) or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__" / "objects", Path(user_cache, "tinygrad_mlp")]


def _compute_checksum(key: str, object_code: bytes) -> bytes:
    """The checksum covers `key`, so a valid entry under another entry's name is rejected too."""
    return hashlib.sha256(key.encode() + object_code).digest()


def read_entry(key: str) -> bytes | None:
    """Return the object code stored under `key`, or None if no intact entry exists."""
    for directory in get_cache_directories():
        path = directory / f"{key}.kernel"
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            checksum, object_code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _compute_checksum(key, object_code):
                with contextlib.suppress(OSError):
                    os.utime(path)  # eviction orders entries by modification time
                return object_code
    return None


def write_entry(key: str, object_code: bytes) -> bool:
    """Store `object_code` under `key`. Return False if no cache directory is writable."""
    global _unchecked_bytes
    for directory in get_cache_directories():
        # The suffix is an entry's, so that eviction also removes what a killed process left.
        temporary_path = directory / f"{key}.{os.urandom(8).hex()}.kernel"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(_compute_checksum(key, object_code) + object_code)
            temporary_path.replace(directory / f"{key}.kernel")
        except OSError:
            with contextlib.suppress(OSError):
                temporary_path.unlink()
        else:
            _unchecked_bytes += len(object_code)
            if _unchecked_bytes > MAX_CACHE_BYTES // 64:  # listing a full directory is slow
                _unchecked_bytes = 0
                _evict_entries(directory)
            return True
    return False


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries until the rest fit in MAX_CACHE_BYTES."""
    entries = []
    for path in directory.glob("*.kernel"):
        with contextlib.suppress(OSError):  # another process may have deleted it
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()


if hasattr(os, "register_at_fork"):  # a child must not inherit a linker in the middle of an update
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
