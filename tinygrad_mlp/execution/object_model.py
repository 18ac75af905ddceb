"""Classifies types by how the state of their instances can be guarded."""

import contextvars
import enum
import functools
import keyword
import os
import types
import weakref
from collections import deque
from collections.abc import MappingView

import numpy as np

from .. import dtypes
from ..autograd import Tensor
from ..methods import VersionedDict
from ..nn import Module
from ..nn.module import REGISTRY_NAMES
from ..optim import Optimizer
from ..random import Generator
from . import purity
from .bytecode import find_names
from .purity import Origin, get_origin, is_native_class
from .reachability import WRAPPED_ATTRIBUTES
from .snapshots import cache_by_class


class ObjectKind(enum.Enum):
    STATELESS = enum.auto()
    TENSOR = enum.auto()
    FUNCTION = enum.auto()
    CLASS = enum.auto()
    MODULE = enum.auto()  # a Python module
    ARRAY = enum.auto()
    BUFFER = enum.auto()  # a ctypes object, a bytearray or another owner of C memory
    CONTAINER = enum.auto()
    WRAPPER = enum.auto()  # a bound method, a partial, a property or a native callable
    VIEW = enum.auto()  # a mapping proxy, or the keys, values or items of a dict
    WEAK_REFERENCE = enum.auto()
    CONTEXT_VARIABLE = enum.auto()
    ENVIRONMENT = enum.auto()
    CACHED_FUNCTION = enum.auto()
    DATA_FRAME = enum.auto()
    LOGGER = enum.auto()
    LIBRARY_GENERATOR = enum.auto()
    RANDOM_GENERATOR = enum.auto()
    INSTANCE = enum.auto()  # all of its state is in attributes
    ITERATOR = enum.auto()
    OPAQUE = enum.auto()


_KINDS_BY_BASE_CLASS: dict[type | tuple[type, ...], ObjectKind] = {
    Tensor: ObjectKind.TENSOR,
    types.FunctionType: ObjectKind.FUNCTION,
    type: ObjectKind.CLASS,
    types.ModuleType: ObjectKind.MODULE,
    np.ndarray: ObjectKind.ARRAY,
    (dict, frozendict, list, tuple, set, frozenset, deque): ObjectKind.CONTAINER,
    (types.MappingProxyType, MappingView): ObjectKind.VIEW,
    weakref.ref: ObjectKind.WEAK_REFERENCE,
    contextvars.ContextVar: ObjectKind.CONTEXT_VARIABLE,
    type(os.environ): ObjectKind.ENVIRONMENT,
    type(functools.cache(len)): ObjectKind.CACHED_FUNCTION,
    Generator: ObjectKind.LIBRARY_GENERATOR,
    tuple(WRAPPED_ATTRIBUTES): ObjectKind.WRAPPER,
    (dtypes.dtype, np.ufunc, np.finfo, np.iinfo): ObjectKind.STATELESS,
}
# Immutable types. They are listed by name so that their modules need not be imported.
_STATELESS_MODULES = {"datetime", "decimal", "pathlib", "re", "typing"}
_STATELESS_TYPE_NAMES = {
    "GenericAlias", "NotImplementedType", "Struct", "_abc_data", "_tuplegetter", "code", "ellipsis",
    "getset_descriptor", "member_descriptor", "object", "sentinel", "_PlaceholderType",
    "_lru_list_elem",
}  # fmt: skip
_TRANSPARENT_NATIVE_CLASSES = (object, types.SimpleNamespace, int, float, str)
# Base classes from these modules read no instance attributes that user code does not name.
_MIXIN_MODULES = {"abc", "argparse", "builtins", "collections.abc", "enum", "types", "typing"}
_SETUP_METHODS = {
    "__init__", "__repr__", "__getstate__", "__setstate__", "add_param_group", "extra_repr",
    "load_state_dict", "reset_parameters", "state_dict",
}  # fmt: skip


@cache_by_class
def classify_type(cls: type) -> ObjectKind:
    for base_class, kind in _KINDS_BY_BASE_CLASS.items():
        if issubclass(cls, base_class):
            return kind
    module_name = cls.__module__
    if get_origin(cls) is Origin.EXTERNAL:
        package = module_name.partition(".")[0]
        if package in _STATELESS_MODULES or cls.__name__ in _STATELESS_TYPE_NAMES:
            return ObjectKind.STATELESS
        if package == "logging" and hasattr(cls, "getEffectiveLevel"):
            return ObjectKind.LOGGER
        if package == "pandas":
            return ObjectKind.DATA_FRAME if hasattr(cls, "to_numpy") else ObjectKind.OPAQUE
    if purity.is_random_generator_class(cls):
        return ObjectKind.RANDOM_GENERATOR
    if hasattr(cls, "__buffer__"):
        return ObjectKind.BUFFER
    if all(map(_is_transparent, cls.__mro__)):
        return ObjectKind.INSTANCE
    if hasattr(cls, "__next__"):
        return ObjectKind.ITERATOR
    is_callable = any("__call__" in vars(base) for base in cls.__mro__)
    return ObjectKind.WRAPPER if is_native_class(cls) and is_callable else ObjectKind.OPAQUE


def is_plain_attribute(cls: type, name: str) -> bool:
    """Return whether the expression `instance.name` just reads the instance's dict."""
    return (
        name.isidentifier()
        and not keyword.iskeyword(name)
        and not hasattr(cls, name)
        and type(cls.__getattribute__) is not types.FunctionType
    )


def _is_transparent(cls: type) -> bool:
    """Return whether `cls` keeps all the state of its instances in attributes."""
    if cls in _TRANSPARENT_NATIVE_CLASSES or cls.__module__ == "typing":
        return True
    is_known = get_origin(cls) is not Origin.EXTERNAL or purity.is_pure_module(cls.__module__)
    return is_known and not is_native_class(cls)


@cache_by_class
def get_implicit_attributes(cls: type) -> frozenset[str] | None:
    """Return the attributes of an instance that unobserved code may read, or None for all.

    The library's own code is not observed, so this covers the methods that `cls` inherits from it.
    """
    if issubclass(cls, Tensor | VersionedDict):
        return frozenset()
    names: set[str] = set()
    for base in cls.__mro__:
        origin = get_origin(base)
        if origin is Origin.EXTERNAL and base.__module__ not in _MIXIN_MODULES:
            if not is_native_class(base):
                return None
        elif base is Module:
            names.update(REGISTRY_NAMES, ["forward"])
        elif origin is Origin.LIBRARY and issubclass(cls, Module | Optimizer):
            names |= _find_method_names(base)
        elif origin is Origin.LIBRARY:
            return None
    if issubclass(cls, enum.Enum):
        names.add("_value_")
    return frozenset(names - {"_state_dtypes"})  # a parameter's own guard covers its dtype


@functools.cache
def _find_method_names(cls: type) -> frozenset[str]:
    """Return the names in the methods of a library class, and in the helpers that they call."""
    methods = {name: value for name, value in vars(cls).items() if name not in _SETUP_METHODS}
    pending = list(methods.values())
    names = set(methods)
    while pending:
        function = pending.pop()
        function = function.fget if type(function) is property else function
        function = getattr(function, "__wrapped__", function)
        if type(function) is types.FunctionType:
            new_names = find_names(function.__code__) - names
            names |= new_names
            helpers = (function.__globals__.get(name) for name in new_names)
            pending += (f for f in helpers if getattr(f, "__module__", None) == cls.__module__)
    return frozenset(names)
