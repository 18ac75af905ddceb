"""Loads native code: the interpreter, the kernels, and Python functions of other packages.

All of it comes from `object_cache`. numba is imported only to compile what the cache lacks.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..buffers import get_address
from . import background, object_cache, registry
from .calling_convention import (
    EXCEPTION_RESULT,
    ArgumentType,
    collect_callees,
    get_referenced_globals,
    pack_arguments,
)
from .object_cache import Function, define_function, load_function
from .python_binding import EntryPoint as EntryPoint
from .python_binding import make_entry_point
lazy from . import generate, numba_frontend, sequence

# The kernels that numba compiles: `module.function`, and whether it takes the float dtype.
_NUMBA_KERNELS = frozendict(
    loop_nest=("blocking.run_loop_nest", False),
    matmul_blocked=("blocking.matmul_blocked", False),
    scatter_add=("scalar.scatter_add", True),
    argmax=("scalar.argmax", True),
)


def _translate_engine_function(name: str, dtype: str | None) -> tuple[str, str]:
    return numba_frontend.translate_engine_function(name, dtype)


def _generate_kernel(key: registry.KernelKey, dtype: str, lanes: int) -> tuple[str, str]:
    if key[0] == "sequence":
        return sequence.generate_sequence(key[1], dtype, lanes)
    return generate.generate_kernel(key, dtype, lanes)


def _define_engine_function(name: str, dtype: str | None = None) -> Function:
    return define_function((name, dtype), _translate_engine_function, name, dtype)


@functools.cache
def _define_kernel(key: registry.KernelKey, dtype: str, lanes: int) -> Function:
    if key[0] in _NUMBA_KERNELS:
        name, takes_dtype = _NUMBA_KERNELS[key[0]]
        return _define_engine_function(name, dtype if takes_dtype else None)
    function = define_function((key, dtype, lanes), _generate_kernel, key, dtype, lanes)
    return function._replace(speed_level=3) if key[0] == "sequence" else function


@functools.cache
def _define_interpreter() -> tuple[Function, ...]:
    """Return the interpreter and the workers' loop."""
    names = "interpreter.run_program", "interpreter.run_worker_loop"
    functions = tuple(map(_define_engine_function, names))
    if not object_cache.is_cached(functions[0]):
        print("tinygrad_mlp: compiling the engine. This is done once.", file=sys.stderr)
    return functions


@functools.cache
def load_interpreter() -> EntryPoint:
    """Return `interpreter.run_program(program_address, control_block_address)`, compiled."""
    object_cache.prefetch_functions(_define_interpreter())
    return make_entry_point(load_function(_define_interpreter()[0]))


def load_worker_loop() -> EntryPoint:
    """Return `interpreter.run_worker_loop(thread_index, control_block_address)`, compiled."""
    return make_entry_point(load_function(_define_interpreter()[1]))


def load_kernel(key: registry.KernelKey, dtype: str, lanes: int) -> int:
    """Return the address of the kernel `key`, for vectors of `lanes` floats of `dtype`."""
    return load_function(_define_kernel(key, dtype, lanes))


@functools.lru_cache(256)
def load_kernels(keys: tuple[registry.KernelKey, ...], dtype: str, lanes: int) -> tuple[int, ...]:
    """Like `load_kernel` for each of `keys`, but numba runs in a child process meanwhile."""
    functions = [_define_kernel(key, dtype, lanes) for key in keys]
    translated = [f for key, f in zip(keys, functions) if key[0] in _NUMBA_KERNELS]
    object_cache.prefetch_functions([*translated, *_define_interpreter()])
    for function in functions:
        if function not in translated:
            load_function(function)
    return tuple(map(load_function, functions))


def is_vector_kernel(key: registry.KernelKey) -> bool:
    return key[0] not in _NUMBA_KERNELS


def are_kernels_cached(keys: Sequence[registry.KernelKey], dtype: str, lanes: int) -> bool:
    """Return whether `load_kernels` would return without compiling."""
    return all(object_cache.is_cached(_define_kernel(key, dtype, lanes)) for key in keys)


def request_kernels(keys: Sequence[registry.KernelKey], dtype: str, lanes: int) -> None:
    """Start to compile `keys` on an idle core, unless a child process is already running."""
    if not background.is_busy():
        functions = [_define_kernel(key, dtype, lanes) for key in keys]
        object_cache.prefetch_functions(functions, is_low_priority=True)


class BoundLoop(NamedTuple):
    """A compiled loop. `entry(address, control_block_address)` runs it, as for a program."""

    entry: EntryPoint
    address: int
    buffers: tuple[Any, ...]  # keeps alive the memory that `address` refers to


def bind_loop(function: Callable[..., int], programs: np.ndarray, *arguments: Any) -> BoundLoop:
    """Compile `function(programs, *arguments)`, a loop that calls `run_program(programs, index)`.

    `programs` is an int64 array of program addresses. `arguments` may include ctypes structures,
    whose fields native code updates in place. Otherwise the restrictions of `jit` apply.
    """
    words, types = pack_arguments(arguments)
    words.extend((load_function(_define_interpreter()[0]), get_address(programs)))
    entry = make_entry_point(load_function(_define_python_function(function, types, True)))
    return BoundLoop(entry, words.buffer_info()[0], (words, programs, arguments))


def prefetch_loop(function: Callable[..., int], *arguments: Any) -> None:
    """Start to compile, in a child process, what `bind_loop` needs for such `arguments`."""
    loop = _define_python_function(function, pack_arguments(arguments)[1], True)
    object_cache.prefetch_functions([loop])


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., int]:
    """Like `numba.njit(cache=True, nogil=True, **options)`, but with the engine's object cache.

    `function` is defined at module level, takes C-contiguous numeric arrays, ints and floats, and
    returns an int (None becomes 0). It must not allocate. Functions that it calls by a global name
    are compiled with it.
    """
    settings = tuple(
        (name, tuple(sorted(value)) if isinstance(value, set) else value)
        for name, value in options.items()
    )
    entry: Callable[..., int | None] = lambda *_: None  # noqa: E731

    @functools.wraps(function)
    def call(*arguments: Any) -> int:
        nonlocal entry
        if (result := entry(*arguments)) is None:  # the first call, or new argument types
            _, types = pack_arguments(arguments)
            parameters = tuple((t[0].char, t[1]) if isinstance(t, tuple) else t for t in types)
            address = load_function(_define_python_function(function, types, False, settings))
            entry = typed_entry = make_entry_point(address, parameters, is_packed=True)
            result = typed_entry(*arguments)
        if result is None:
            raise TypeError(
                f"{function.__name__} received an array that is unaligned, byte-swapped or not "
                "numeric. Convert it with `astype`."
            )
        if result == EXCEPTION_RESULT:
            raise RuntimeError(
                f"{function.__name__} raised an exception in native code. "
                f"Call {function.__name__}.__wrapped__ with the same arguments to see it."
            )
        return result

    return call


@functools.cache
def _define_python_function(
    function: Any,
    types: tuple[ArgumentType, ...],
    runs_programs: bool,
    settings: tuple[tuple[str, Any], ...] = (),
) -> Function:
    """Return `function`, specialized for `types`. `settings` are numba's options."""
    functions = collect_callees(function)
    # numba freezes the values of globals, which may come from a module that is not among these.
    constants = [
        (name, value)
        for callee in functions
        for name, value in get_referenced_globals(callee).items()
        if isinstance(value, (int, float, tuple, np.number, np.dtype))
    ]
    sources = [Path(callee.__code__.co_filename).read_bytes() for callee in functions]
    identity = function.__qualname__, function.__code__.co_firstlineno
    description = identity, sources, constants, types, runs_programs, settings
    options = {name: set(v) if isinstance(v, tuple) else v for name, v in settings}
    return define_function(
        description, _translate_function, function, types, runs_programs, options
    )


def _translate_function(*arguments: Any) -> tuple[str, str]:
    return numba_frontend.translate_function(*arguments)
