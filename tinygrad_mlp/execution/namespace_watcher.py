"""Detects changes to classes and imported modules with CPython's dict watchers.

These namespaces rarely change. A change increments the mutation counter, so their guards cost
nothing per call. The watcher also detects patches to the library, whose code is not observed.
"""

import atexit
import ctypes
import functools
import gc
import sys
import types
from typing import Any

from ..core import increment_version
from .purity import PACKAGE_NAME, Origin, get_origin

_MODIFIED = 1  # PyDict_EVENT_MODIFIED
# The subpackages that run during a trace. In the first group, module globals are watched too.
_API_PACKAGES = ("nn", "optim", "distributions")
_TRACED_PACKAGES = (*_API_PACKAGES, "core", "methods", "autograd")

_library_modules: dict[int, dict[str, Any]] = {}  # namespaces, by address
_library_classes: dict[int, dict[str, Any]] = {}
library_patches = types.SimpleNamespace(count=0)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, *[ctypes.c_void_p] * 3)
def _on_dict_event(event: int, address: int, key_address: int | None, _: int | None) -> int:
    """Run before a watched dict changes. It takes addresses, as the dict may be deallocated."""
    increment_version()
    if key_address and (address in _library_modules or address in _library_classes):
        key = ctypes.cast(key_address, ctypes.py_object).value
        if address in _library_modules:  # resolving a lazy import is not a patch
            library_patches.count += event == _MODIFIED and callable(_library_modules[address][key])
        else:  # Python itself caches these in a class
            library_patches.count += not key.startswith(("__slotnames", "__annotat"))
    return 0


@functools.cache
def _get_watcher_id() -> int:
    watcher_id = ctypes.pythonapi.PyDict_AddWatcher(_on_dict_event)
    atexit.register(ctypes.pythonapi.PyDict_ClearWatcher, watcher_id)
    return watcher_id


def watch_namespace(owner: type | types.ModuleType) -> dict[str, Any]:
    """Return the dict of `owner`, any change to which now increments the mutation counter."""
    namespace = gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)
    ctypes.pythonapi.PyDict_Watch(_get_watcher_id(), ctypes.py_object(namespace))
    return namespace


def find_library_patches() -> list[Any]:
    """Return the user's callables that were assigned to the library's classes and modules."""
    _watch_library(len(sys.modules))
    return _scan_library(library_patches.count, len(_library_classes))


@functools.lru_cache(maxsize=1)
def _watch_library(module_count: int) -> None:
    """Watch the library's namespaces. `module_count` invalidates the cache after an import."""
    for name, module in list(sys.modules.items()):
        if not name.startswith(f"{PACKAGE_NAME}.") or id(vars(module)) in _library_modules:
            continue
        subpackage = name.split(".")[1]
        if subpackage in _API_PACKAGES:
            _library_modules[id(vars(module))] = watch_namespace(module)
        for value in list(vars(module).values()) if subpackage in _TRACED_PACKAGES else ():
            if isinstance(value, type) and value.__module__ == name:
                namespace = watch_namespace(value)
                _library_classes[id(namespace)] = namespace


@functools.lru_cache(maxsize=1)
def _scan_library(patch_count: int, class_count: int) -> list[Any]:
    """Find user callables in the watched namespaces. The arguments invalidate the cache."""
    patches = []
    for namespace in (*_library_modules.values(), *_library_classes.values()):
        for value in list(namespace.values()):
            function = value.fget if type(value) is property else value
            function = value.__func__ if type(value) in (staticmethod, classmethod) else function
            if callable(function) and get_origin(function) is Origin.USER:
                patches.append(value)
    return patches
