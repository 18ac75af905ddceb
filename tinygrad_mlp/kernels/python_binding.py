"""Wraps a native function as a Python builtin, which is faster to call than ctypes."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

lazy from llvmlite import binding

from . import object_cache
lazy from . import python_wrapper

type EntryPoint = Callable[[int, int], int]

# What the wrappers call. LLVM cannot find these itself where libpython's symbols are not global.
_C_API_NAMES = (
    "PyBuffer_Release", "PyErr_Clear", "PyErr_Occurred", "PyEval_RestoreThread",
    "PyEval_SaveThread", "PyFloat_AsDouble", "PyLong_AsLongLong", "PyLong_AsVoidPtr",
    "PyLong_FromLongLong", "PyObject_GetBuffer", "PyTuple_GetItem", "PyTuple_Size",
    "Py_GetConstant",
)  # fmt: skip
_METH_VARARGS = 1


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("ml_name", ctypes.c_char_p),
        ("ml_meth", ctypes.c_void_p),
        ("ml_flags", ctypes.c_int),
        ("ml_doc", ctypes.c_char_p),
    )


@functools.cache
def _load_method_definition(parameters: tuple[Any, ...], is_packed: bool) -> _PyMethodDef:
    for name in _C_API_NAMES:
        binding.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    wrapper = object_cache.define_function(
        ("wrapper", parameters, is_packed),
        lambda: python_wrapper.generate_wrapper(parameters, is_packed),
    )
    address = object_cache.load_function(wrapper)
    definition = _PyMethodDef(b"entry_point", address, _METH_VARARGS, None)
    # Builtins point to their definition without owning it, and can outlive this module at exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return definition


@functools.cache
def make_entry_point(
    address: int, parameters: tuple[Any, ...] = (int, int), is_packed: bool = False
) -> Callable[..., Any]:
    """Return a builtin that calls the native function at `address` without the GIL.

    `parameters` and `is_packed` are as for `python_wrapper.generate_wrapper`.
    """
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.POINTER(_PyMethodDef), ctypes.py_object, ctypes.c_void_p
    )
    create_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    definition = _load_method_definition(parameters, is_packed)
    entry_point: Callable[..., Any] = create_builtin(definition, address, None)
    return entry_point
