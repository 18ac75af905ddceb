"""Guards each kind of object that escapes into traced code, and refuses the unknown kinds."""

import copy
import dataclasses
import functools
import gc
import operator
import os
import pickle
import types
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .. import dtypes
from ..autograd import Tensor
from ..core import Node, sort_topologically, thread_state
from ..methods import VersionedDict
from ..nn import Module
from ..optim import Optimizer
from ..random import Generator, get_current_generator
from ..runtime.thread_pool import get_num_threads, set_num_threads
from ..tracing.pytree import is_immutable
from . import purity, snapshots
from .access_guards import AccessGuards, UnguardableError
from .guards import MISSING, GuardKind, fingerprint_array, make_guard
from .namespace_watcher import find_library_patches, library_patches, watch_namespace
from .object_model import ObjectKind, classify_type, get_implicit_attributes
from .purity import Origin, get_origin
from .reachability import WRAPPED_ATTRIBUTES, get_closure_values

# Functions that access attributes of their first argument, and those that may access any object's.
ATTRIBUTE_FUNCTION_IDS = set(map(id, (getattr, hasattr, setattr, delattr, vars, dir)))
REFLECTIVE_FUNCTION_IDS = ATTRIBUTE_FUNCTION_IDS | {
    *map(id, (operator.attrgetter, operator.methodcaller, copy.copy, copy.deepcopy, copy.replace)),
    *map(id, (dataclasses.asdict, dataclasses.astuple, dataclasses.replace)),
}
_METHOD_TYPES = (types.FunctionType, staticmethod, classmethod, property)
_MAX_ITEM_GUARD_COUNT = 16  # a longer sequence gets one guard on all of its elements


class Dependencies(AccessGuards):
    """The guards of one or more traces, and the objects that those traces reached.

    Args:
        roots: the objects that the traced code starts from, by their names in messages.
    """

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.optimizers: list[Optimizer] = []
        self.flags: list[tuple[Any, str, bool]] = []  # the original `training` and `requires_grad`
        self.functions: dict[int, list[types.FunctionType]] = {}  # by the id of their code
        self.cached_code_ids: set[int] = set()  # of the functions behind `functools.lru_cache`
        self.has_user_code = False  # whether the roots lead to a user's function or class
        self.arrays: list[tuple[np.ndarray, str]] = []  # those whose contents are guarded
        self.array_backups: dict[int, np.ndarray] = {}  # by the id of the array
        self._started_code: dict[int, types.CodeType] = {}
        self._param_group_ids: set[int] = set()

        self._guard_setting(dtypes.get_default_dtype, dtypes.set_default_dtype, "the default dtype")
        self._guard_setting(get_num_threads, set_num_threads, "the number of threads")
        mode = make_guard(GuardKind.ATTRIBUTE, thread_state, "grad_enabled", "the gradient mode")
        self._transient_guards.append(mode)
        self._add_undo(setattr, thread_state, "grad_enabled", mode.expected)
        self._pending += ((patch, "a patch to the library") for patch in find_library_patches())
        self.add_guard(GuardKind.ATTRIBUTE, library_patches, "count", "a library attribute", True)
        self._pending.append((get_current_generator(), "the seed"))
        self._pending += ((root, path) for path, root in roots)
        self._process_pending()

    def _add_undo(self, function: Callable[..., Any], *args: Any) -> None:
        self._undo_actions.append(functools.partial(function, *args))

    def _guard_setting(self, read: Callable[[], Any], write: Callable[..., Any], path: str) -> None:
        value = self.add_guard(GuardKind.CALL, read, None, path)
        self._add_undo(lambda: read() == value or write(value))

    def start_code(self, code: types.CodeType) -> None:
        """Guard the closures and defaults of the functions with this `code`, which is starting."""
        if id(code) not in self._started_code:
            self._started_code[id(code)] = code
            for function in self.functions.get(id(code), ()):
                self._guard_closure(function)
            self._process_pending()

    def _guard_closure(self, function: types.FunctionType) -> None:
        self.add_guard(GuardKind.ATTRIBUTE, function, "__code__", function.__qualname__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            value = self.add_guard(GuardKind.ATTRIBUTE, cell, "cell_contents", name)
            self._add_undo(snapshots.restore_cell, cell, value)
            self.track(value, name)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                path = f"{function.__name__}.{name}"
                self._pending.append(
                    (self.add_guard(GuardKind.ATTRIBUTE, function, name, path), path)
                )

    def _guard_object(self, obj: Any, path: str) -> None:
        if id(obj) in REFLECTIVE_FUNCTION_IDS or isinstance(
            obj, operator.attrgetter | operator.methodcaller
        ):
            self.add_wildcard_name(None)
        match classify_type(type(obj)):
            case ObjectKind.STATELESS | ObjectKind.RANDOM_GENERATOR:  # the observer checks calls
                pass
            case ObjectKind.TENSOR:
                self._guard_tensor(obj, path)
            case ObjectKind.FUNCTION:
                self._guard_function(obj, path)
            case ObjectKind.CLASS:
                self._guard_class(obj)
            case ObjectKind.MODULE:
                self._add_attribute_owner(obj, frozenset())
            case ObjectKind.ARRAY:
                self._guard_array(obj, path)
            case ObjectKind.BUFFER:
                self._guard_buffer(obj, path)
            case ObjectKind.CONTAINER:
                self._guard_container(obj, path)
            case ObjectKind.WRAPPER:
                self._guard_wrapper(obj, path)
            case ObjectKind.VIEW:
                self._pending += ((mapping, path) for mapping in gc.get_referents(obj))
            case ObjectKind.WEAK_REFERENCE:
                self._pending.append((self.add_guard(GuardKind.CALL, obj, None, path), path))
            case ObjectKind.CONTEXT_VARIABLE:
                read = functools.partial(obj.get, MISSING)
                self.add_guard(GuardKind.CALL, read, None, path)
                self._pending.append((_get_context_value(obj), path))
            case ObjectKind.ENVIRONMENT:
                # `os.environ` would decode every entry for each comparison.
                encoded = next(value for value in vars(obj).values() if type(value) is dict)
                is_unchanged = functools.partial(operator.eq, encoded, dict(encoded))
                self.add_guard(GuardKind.CALL, is_unchanged, None, "the environment")
                self._add_undo(_restore_environment, dict(os.environ))
            case ObjectKind.CACHED_FUNCTION:
                self._guard_cached_function(obj, path)
            case ObjectKind.DATA_FRAME:  # its arrays are held by native objects
                self.add_guard(GuardKind.CALL, lambda: zlib.crc32(pickle.dumps(obj)), None, path)
            case ObjectKind.LOGGER:
                self.add_guard(GuardKind.CALL, obj.getEffectiveLevel, None, f"the level of {path}")
            case ObjectKind.LIBRARY_GENERATOR:
                self._transient_guards.append(
                    make_guard(GuardKind.ATTRIBUTE, obj, "seed_count", path)
                )
                self._add_undo(_restore_generator, obj, obj.seed_count, obj.__getstate__())
            case ObjectKind.INSTANCE if not purity.is_standard_stream(obj):
                self._guard_instance(obj, path)
            case ObjectKind.ITERATOR if not purity.is_standard_stream(obj):
                raise UnguardableError(f"uses the iterator {path}, whose position is hidden")
            case _ if not purity.is_standard_stream(obj):
                raise UnguardableError(f"uses {path}, a {type(obj).__name__} whose state is hidden")

    def _add_attribute_owner(self, owner: Any, implicit_names: frozenset[str] | None) -> None:
        """Guard the attributes of `owner` that are used so far, and those that will be."""
        self._attribute_owners.append(owner)
        names = self._wildcard_names | (implicit_names or frozenset())
        self._read_attributes(owner, names, implicit_names is None or self._uses_all_names)

    def _guard_tensor(self, tensor: Tensor, path: str) -> None:
        self.tensors.append(tensor)
        self.add_guard(GuardKind.ATTRIBUTE, tensor, "array", f"{path}.data", True)
        self.add_guard(GuardKind.ATTRIBUTE, tensor, "requires_grad", f"{path}.requires_grad", True)
        if tensor.grad_fn is None:
            self.flags.append((tensor, "requires_grad", tensor.requires_grad))
        else:
            self._guard_graph(tensor, tensor.grad_fn, f"the graph of {path}")
        if tensor.requires_grad:
            hooks_path = f"the hooks of {path}"
            hooks = self.add_guard(GuardKind.ATTRIBUTE, tensor, "grad_hooks", hooks_path, True)
            self._pending.append((hooks, hooks_path))
        if get_origin(tensor) is Origin.USER:
            self._pending.append((type(tensor), path))
        self._add_attribute_owner(tensor, frozenset())

    def _guard_graph(self, tensor: Tensor, root: Node, path: str) -> None:
        """Guard a graph that was built before the trace, since `backward` would free it."""
        self.add_guard(GuardKind.ATTRIBUTE, tensor, "grad_fn", path, True)
        self.add_guard(GuardKind.ATTRIBUTE, root, "is_freed", path)
        for node in sort_topologically([root]):
            self._add_undo(snapshots.restore_attributes, node, snapshots.copy_attributes(node))
            self._pending += ((leaf, path) for leaf in node.parents if isinstance(leaf, Tensor))
            self._pending.append((node.grad_hooks, path))

    def _check_purity(self, function: Any, path: str) -> None:
        """Refuse an impure function, which unobserved code such as `map` could call."""
        if not (purity.is_pure_callable(function) or purity.is_generator_constructor(function)):
            raise UnguardableError(f"uses {purity.describe_callable(function)}")
        if function is os.getenv:
            self._pending.append((os.environ, path))

    def _guard_function(self, function: types.FunctionType, path: str) -> None:
        origin = get_origin(function)
        self._check_purity(function, path)
        if origin is Origin.USER:
            self.has_user_code = True
            self.functions.setdefault(id(function.__code__), []).append(function)
            if id(function.__code__) in self._started_code:
                self._guard_closure(function)
            self._add_attribute_owner(function, frozenset())
        elif origin is Origin.LIBRARY:  # the library never rebinds its closure variables
            self._pending += ((value, path) for value in get_closure_values(function))
        else:  # a decorator, such as `contextmanager` or `singledispatch`
            self._pending += ((vars(function).get(n), path) for n in ("__wrapped__", "registry"))

    def _guard_class(self, cls: type) -> None:
        if get_origin(cls) is not Origin.USER or purity.is_native_class(cls):
            return  # the namespace watcher covers the library's classes
        self.has_user_code = True
        self._pending += ((base, base.__name__) for base in (*cls.__bases__, type(cls)))
        namespace = watch_namespace(cls)
        # A new attribute may hide an inherited one.
        self.add_guard(GuardKind.LENGTH, namespace, None, f"the class {cls.__name__}", True)
        for name, value in self._get_original_attributes(cls).items():
            if type(value) in _METHOD_TYPES or (name.startswith("__") and callable(value)):
                self._read_attribute(cls, name)  # unobserved code may call any method
                function = getattr(value, "__func__", value)
                if get_origin(function) is not Origin.EXTERNAL or type(value) is property:
                    self._pending.append((value, f"{cls.__name__}.{name}"))
        self._add_attribute_owner(cls, get_implicit_attributes(cls) or frozenset())

    def _guard_instance(self, obj: Any, path: str) -> None:
        cls = type(obj)
        if cls.__module__.startswith(__package__):  # compiled code runs as what it wraps
            wrapper = obj.compiled if isinstance(obj, Module) else obj
            self._pending.append((getattr(wrapper, "__wrapped__", None), path))
            if not isinstance(obj, Module):
                return
        if isinstance(obj, Optimizer):
            self.optimizers.append(obj)
            for group_index, group in enumerate(vars(obj).get("param_groups", ())):
                self._param_group_ids.add(id(group))
                for index, param in enumerate(group["params"]):  # names them in messages
                    self.track(param, f"{path}.param_groups[{group_index}]['params'][{index}]")
            if hasattr(obj, "state_dtypes"):
                obj.sync_state_dtypes()
        elif isinstance(obj, Module) and "training" in vars(obj):
            self.flags.append((obj, "training", obj.training))
        if isinstance(obj, Module) or get_origin(cls) is Origin.USER:
            path_of_class = f"the class of {path}"
            is_versioned = isinstance(obj, Module)
            self.add_guard(GuardKind.ATTRIBUTE, obj, "__class__", path_of_class, is_versioned)
            self._pending.append((cls, cls.__name__))
        if cls.__dictoffset__:  # a new attribute may hide a method
            attributes = snapshots.get_instance_dict(obj)
            self.add_guard(GuardKind.LENGTH, attributes, None, f"the attributes of {path}")
        self._add_attribute_owner(obj, get_implicit_attributes(cls))

    def _guard_wrapper(self, wrapper: Any, path: str) -> None:
        if callable(wrapper):
            self._check_purity(wrapper, path)
        if type(wrapper) is types.MethodType and wrapper.__name__ in ("train", "eval"):
            self.add_wildcard_name("training")
        for cls, names in WRAPPED_ATTRIBUTES.items():
            values = [getattr(wrapper, name) for name in names] if isinstance(wrapper, cls) else []
            self._pending += ((v, path) for v in values if not isinstance(v, types.ModuleType))

    def _guard_cached_function(self, function: Any, path: str) -> None:
        self._check_purity(function, path)
        self.cached_code_ids.add(id(getattr(function.__wrapped__, "__code__", None)))
        self._pending.append((function.__wrapped__, path))
        results = [value for value in gc.get_referents(function) if value is not vars(function)]
        self._pending += ((value, f"the cache of {path}") for value in results)

    def _guard_array(self, array: np.ndarray, path: str) -> None:
        self.arrays.append((array, path))
        self.add_guard(GuardKind.CALL, functools.partial(fingerprint_array, array), None, path)
        if array.dtype == object:
            self._pending += ((element, path) for element in array.flat)
        if type(array) is not np.ndarray:  # a masked array, for example, has more state
            self._pending.append((getattr(array, "__dict__", None), path))
        if array.flags.writeable:
            self.array_backups[id(array)] = array.copy()
            self._add_undo(self._restore_array, array)

    def _restore_array(self, array: np.ndarray) -> None:
        backup = self.array_backups.get(id(array), array)
        if array.shape == backup.shape and fingerprint_array(array) != fingerprint_array(backup):
            array[...] = backup

    def _guard_buffer(self, buffer: Any, path: str) -> None:
        with memoryview(buffer) as view:
            has_pointers = any(code in view.format.split(":")[0] for code in "&PzZOXT")
            if has_pointers or hasattr(buffer, "seek") or callable(buffer):
                raise UnguardableError(
                    f"uses {path}, a {type(buffer).__name__} whose state is hidden"
                )
        self.add_guard(GuardKind.CALL, lambda: memoryview(buffer).tobytes(), None, path)
        self._add_undo(_restore_buffer, buffer, memoryview(buffer).tobytes())

    def _guard_container(self, container: Any, path: str) -> None:
        is_versioned = isinstance(container, VersionedDict)
        if not is_versioned and get_origin(container) is Origin.USER:
            self._guard_instance(container, path)
        if isinstance(container, defaultdict):
            self._pending.append((container.default_factory, path))
        if isinstance(container, dict | frozendict):
            base_class: Any = dict if isinstance(container, dict) else frozendict
            for key, value in list(base_class.items(container)):  # a subclass may override it
                item_path = f"{path}[{key!r}]" if is_immutable(key) else f"{path}[...]"
                if isinstance(container, dict):
                    self.add_guard(GuardKind.ITEM, container, key, item_path, is_versioned)
                self._pending += (key, f"a key of {path}"), (value, item_path)
        else:
            self._pending += ((value, f"{path}[{index}]") for index, value in enumerate(container))
        if isinstance(container, tuple | frozenset | frozendict):
            return
        is_dict = isinstance(container, dict)
        contents = tuple(container.items() if is_dict else container)
        self._add_undo(snapshots.restore_container, container, contents)
        if is_dict:  # the order of the keys matters, except in an optimizer's settings
            is_ordered = len(container) > 1 and id(container) not in self._param_group_ids
        else:
            is_ordered = isinstance(container, set) or len(container) > _MAX_ITEM_GUARD_COUNT
            for index in range(0 if is_ordered else len(container)):
                self.add_guard(GuardKind.ITEM, container, index, f"{path}[{index}]")
        kind = GuardKind.ELEMENTS if is_ordered else GuardKind.LENGTH
        self.add_guard(kind, container, None, path, is_versioned)


def _get_context_value(variable: Any) -> Any:
    try:
        return variable.get()
    except LookupError:
        return None


def _restore_generator(generator: Generator, seed_count: int, state: Any) -> None:
    """Undo a reseeding. The tracer undoes draws, and other threads' draws must stay."""
    if generator.seed_count != seed_count:
        generator.__setstate__(state)
        generator.seed_count = seed_count


def _restore_buffer(buffer: Any, original: bytes) -> None:
    if isinstance(buffer, bytearray):
        buffer[:] = original
    elif memoryview(buffer).nbytes == len(original) and memoryview(buffer).tobytes() != original:
        np.frombuffer(buffer, np.uint8)[:] = np.frombuffer(original, np.uint8)


def _restore_environment(original: dict[str, str]) -> None:
    for name in original.keys() | os.environ.keys():
        if os.environ.get(name) != original.get(name):
            snapshots.restore_item(os.environ, name, original.get(name, MISSING))
