"""Classifies code by origin, and lists the external functions that a traced function may call.

User code is observed while it runs. External code (the standard library, NumPy, SciPy and pandas)
is not observed, so it is accepted only if it is known to depend on its arguments alone.
"""

import enum
import functools
import os
import sys
import types
from typing import Any

import numpy as np

from ..errors import PACKAGE_DIRECTORY

PACKAGE_NAME = __name__.partition(".")[0]
_STDLIB_DIRECTORY = os.path.dirname(functools.__file__)
_NUMERIC_PACKAGES = {"numpy", "scipy", "pandas"}

_PURE_MODULES = {
    "abc", "argparse", "array", "bisect", "builtins", "cmath", "collections", "contextlib", "copy",
    "dataclasses", "decimal", "enum", "fractions", "functools", "heapq", "itertools", "json",
    "math", "numbers", "operator", "re", "reprlib", "statistics", "string", "struct", "textwrap",
    "types", "typing", "weakref", "numpy", "pandas", "scipy.special", "scipy.linalg",
}  # fmt: skip
# Exceptions within those modules: they use files, clocks, entropy or process-wide settings.
_IMPURE_NAMES = {
    "builtins": {
        "__import__", "breakpoint", "compile", "eval", "exec", "globals", "input", "open",
    },
    "argparse": {"ArgumentParser", "FileType", "parse_args", "parse_known_args"},
    "contextlib": {"chdir"},
    "decimal": {"getcontext", "setcontext"},
    "statistics": {"kde_random", "samples"},
    "numpy": {
        "DataSource", "datetime64", "dump", "fromfile", "fromregex", "genfromtxt", "geterr", "load",
        "loadtxt", "memmap", "open_memmap", "save", "savetxt", "savez", "savez_compressed",
        "set_printoptions", "seterr", "tofile",
    },
}  # fmt: skip
_PURE_PANDAS_NAMES = {
    "abs", "astype", "copy", "count", "get", "item", "items", "keys", "max", "mean", "median",
    "min", "nunique", "std", "sum", "to_dict", "to_list", "to_numpy", "tolist", "unique", "var",
}  # fmt: skip
# Pure members of other modules. The environment and context variables have guards of their own.
_PURE_FUNCTIONS = {
    ("contextvars", "get"), ("datetime", "timedelta"), ("os", "getenv"), ("pathlib", "Path"),
    ("posixpath", "basename"), ("posixpath", "join"), ("sys", "exc_info"),
}  # fmt: skip
_IMPURE_LIBRARY_NAMES = {
    "get_rng_state", "get_state", "initial_seed", "load", "load_file", "save", "save_file", "seed",
}  # fmt: skip
_OUTPUT_MODULES = {"logging", "warnings", "py_warnings", "pprint"}


class Origin(enum.Enum):
    USER = enum.auto()  # includes third-party packages other than the numeric ones
    LIBRARY = enum.auto()  # this package
    EXTERNAL = enum.auto()


@functools.cache
def get_module_origin(module_name: str) -> Origin:
    package = module_name.partition(".")[0]
    if package == PACKAGE_NAME:
        return Origin.LIBRARY
    if package in _NUMERIC_PACKAGES or package.startswith(("namedtuple_", "_cython_")):
        return Origin.EXTERNAL
    if package in sys.stdlib_module_names:  # unless a user's file has the same name
        path = getattr(sys.modules.get(package), "__file__", None)
        if path is None or path.startswith(_STDLIB_DIRECTORY):
            return Origin.EXTERNAL
    return Origin.USER


def get_code_origin(code: types.CodeType, global_names: dict[str, Any]) -> Origin:
    """Classify by globals and file name, since `functools.wraps` overwrites `__module__`."""
    if code.co_filename.startswith(PACKAGE_DIRECTORY):
        return Origin.LIBRARY
    origin = get_module_origin(str(global_names.get("__name__")))
    is_doctest = code.co_filename.startswith("<doctest")
    return Origin.USER if is_doctest else origin


def get_origin(obj: Any) -> Origin:
    """Return the origin of a function, class or module, or of the class of any other object."""
    if type(obj) is types.FunctionType:
        return get_code_origin(obj.__code__, obj.__globals__)
    if isinstance(obj, types.ModuleType):
        return get_module_origin(str(vars(obj).get("__name__")))
    return get_module_origin(str((obj if isinstance(obj, type) else type(obj)).__module__))


def is_native_class(cls: type) -> bool:
    """Return whether `cls` is implemented in C, so that its instances may have hidden state."""
    immutable_type_flag = 1 << 8
    has_native_constructor = type(vars(cls).get("__new__")) is types.BuiltinFunctionType
    return bool(cls.__flags__ & immutable_type_flag) or has_native_constructor


def is_pure_module(module_name: str) -> bool:
    package, _, submodule = module_name.lstrip("_").partition(".")
    submodule = submodule.partition(".")[0]
    if package == "numpy" and submodule in ("random", "ctypeslib", "testing", "f2py"):
        return False
    return package in _PURE_MODULES or f"{package}.{submodule}" in _PURE_MODULES


def get_qualified_name(function: Any) -> tuple[str, str]:
    """Return the name of the module that defines a callable, and the callable's own name."""
    name = getattr(function, "__name__", type(function).__name__)
    if type(function) is types.FunctionType:
        return str(function.__globals__.get("__name__")), name
    if hasattr(function, "__objclass__"):  # a method of a native class
        return function.__objclass__.__module__, name
    if type(function) is types.BuiltinFunctionType and function.__module__ is None:
        receiver = function.__self__
        cls = receiver if isinstance(receiver, type) else type(receiver)
        owners = [base for base in cls.__mro__ if name in vars(base) and is_native_class(base)]
        return (owners[0] if owners else cls).__module__, name
    return getattr(function, "__module__", None) or type(function).__module__, name


def describe_callable(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    module_name, name = get_qualified_name(getattr(function, "__func__", function))
    return f"{module_name.lstrip('_')}.{name}, which is not known to be a pure function"


def is_pure_callable(function: Any) -> bool:
    """Return whether calling `function` uses only state that is observed or guarded."""
    if isinstance(function, np.ufunc):
        return True
    if isinstance(function, type):
        if issubclass(function, BaseException):
            return True
        if get_origin(function) is not Origin.EXTERNAL and not is_native_class(function):
            return all(map(is_pure_callable, function.__bases__))
    elif type(function) is types.FunctionType and get_origin(function) is Origin.USER:
        return True
    elif not is_native_class(type(function)):  # its `__call__` is a Python function
        return is_pure_callable(type(function))
    elif isinstance(function, functools.partial):
        return is_pure_callable(function.func)
    elif type(function) is types.MethodType:
        return is_pure_callable(function.__func__)
    elif type(function).__name__ == "_lru_cache_wrapper" or type(function) is staticmethod:
        return is_pure_callable(function.__wrapped__)
    module_name, name = get_qualified_name(function)
    package = module_name.lstrip("_").partition(".")[0]
    if package == PACKAGE_NAME:
        return name not in _IMPURE_LIBRARY_NAMES
    if get_module_origin(module_name) is Origin.USER:
        return False
    if package == "pandas":
        return name in _PURE_PANDAS_NAMES or name in ("DataFrame", "Series")
    if (package, name) in _PURE_FUNCTIONS or is_output_function(function):
        return True
    return is_pure_module(module_name) and name not in _IMPURE_NAMES.get(package, ())


def is_standard_stream(obj: Any) -> bool:
    return obj is not None and any(
        obj is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    )


def is_output_function(function: Any) -> bool:
    """Return whether `function` prints or logs, which is accepted and happens only in tracing."""
    package = get_qualified_name(function)[0].lstrip("_").partition(".")[0]
    return function is print or package in _OUTPUT_MODULES


def is_random_generator_class(cls: type) -> bool:
    """Return whether `cls` is a random number generator of Python or NumPy."""
    return any(
        base.__module__ == "_random" or base.__module__.startswith("numpy.random")
        for base in cls.__mro__
    )


def is_generator_constructor(function: Any) -> bool:
    """Return whether `function` creates a generator that an integer argument seeds."""
    module_name, name = get_qualified_name(function)
    return module_name.startswith(("random", "numpy.random")) and name in (
        "Random",
        "RandomState",
        "default_rng",
    )
