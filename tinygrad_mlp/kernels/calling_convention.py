"""How a compiled Python function receives its arguments, and calls programs and other functions.

Its native signature is always `int64 f(int64 *argument_words, int64 control_block_address)`.
"""

import array
import ctypes
import functools
import struct
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np

from ..buffers import get_address, view_at

# The type of an argument: (dtype, ndim) for an array, a dtype for a structure, or int or float.
type ArgumentType = tuple[np.dtype, int] | np.dtype | type

EXCEPTION_RESULT = -(2**63)  # what a compiled function returns if it raised an exception
_get_structure_dtype = functools.cache(np.dtype)


def run_program(programs: Any, index: int) -> int:
    """Run `programs[index]`, and return the address of the instruction that failed, or 0.

    In Python, `programs` holds callables. Under `bind_loop`, this calls the interpreter instead.
    """
    programs[index]()
    return 0


def view_memory(address: int, count: int, scalar_type: type[np.generic]) -> np.ndarray:
    """Return a 1-D view of `count` elements at `address`, in Python or in compiled code."""
    dtype = np.dtype(scalar_type)
    return view_at(int(address), int(count) * dtype.itemsize, dtype, [])


def pack_arguments(arguments: Sequence[Any]) -> tuple[array.array[int], tuple[ArgumentType, ...]]:
    """Return `arguments` as int64 words, and their types. An array is its address and its shape."""
    words: list[int] = []
    types: list[ArgumentType] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            if not argument.flags.c_contiguous:
                raise ValueError(
                    f"Expected a C-contiguous array, but shape {argument.shape} has strides "
                    f"{argument.strides}. Use np.ascontiguousarray."
                )
            words.append(get_address(argument))
            words += argument.shape
            types.append((argument.dtype, argument.ndim))
        elif isinstance(argument, (float, np.floating)):
            words += struct.unpack("q", struct.pack("d", argument))
            types.append(float)
        elif isinstance(argument, ctypes.Structure):
            words.append(ctypes.addressof(argument))
            types.append(_get_structure_dtype(type(argument)))
        else:
            words.append(argument)
            types.append(int)
    return array.array("q", words), tuple(types)


def get_referenced_globals(function: Any) -> dict[str, Any]:
    """Return the globals that `function` names. Attribute access resolves lazy imports."""
    module = sys.modules[function.__module__]
    names = function.__code__.co_names
    return {name: getattr(module, name) for name in names if name in function.__globals__}


def collect_callees(function: Any) -> list[FunctionType]:
    """Return `function` and the Python functions that it calls by a global name, transitively."""
    functions, overloaded = [function], (run_program, view_memory)
    for caller in functions:  # the list grows during the iteration
        for callee in get_referenced_globals(caller).values():
            if isinstance(callee, FunctionType) and callee not in (*functions, *overloaded):
                functions.append(callee)
    return functions
