"""Describes objects by their structure: their types, attributes, aliasing and memory layouts."""

import functools
import types
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from .. import dtypes
from ..core import Op, thread_state
from ..kernels import instruction
from ..methods import VersionedDict
from ..optim import Optimizer
from ..random import get_current_generator
from ..runtime.thread_pool import get_num_threads
from ..tracing.aliasing import find_alias_groups
from ..tracing.pytree import is_immutable
from .dynamic_scalars import HyperparameterInputs
from .namespace_watcher import find_library_patches, library_patches
from .object_model import ObjectKind, classify_type, get_implicit_attributes
from .purity import Origin, get_origin
from .reachability import WRAPPED_ATTRIBUTES, get_closure_values
from .snapshots import copy_attributes, get_instance_dict, get_slot_names

MAX_OBJECT_COUNT = 20_000
_EXACT_TYPES = {str, bool, int, types.NoneType}  # equal values of one type are interchangeable
_COLLECTION_TYPES = {tuple, list, dict, set, VersionedDict}


class UncacheableError(Exception):
    """The key might miss something that a trace depends on."""


class TraceKey:
    """Two sets of `roots` with equal keys give the same trace, apart from what user code looks up.

    Args:
        roots: everything that the traced functions receive.
        hyperparameters: the settings whose values are left out, since they are inputs.
        allows_user_code: describe every attribute, and accept objects from outside the library.

    Attributes:
        value: the hashable description.
        objects: the mutable objects, in the order of the description.
        indices: the index of each of `objects`, by its id.
        memory: the arrays among `objects`, in groups that overlap.

    Raises:
        UncacheableError: an object cannot be described.
    """

    def __init__(
        self, roots: Iterable[Any], hyperparameters: HyperparameterInputs, allows_user_code: bool
    ) -> None:
        if find_library_patches():
            raise UncacheableError
        self.allows_user_code, self._arrays = allows_user_code, list[np.ndarray]()
        self._inputs: dict[int, dict[str, Any]] = {}  # placeholders, by the id of their group
        for (settings, key), value in zip(hyperparameters.slots, hyperparameters.values):
            placeholder = f"{len(value)} inputs" if type(value) is tuple else "an input"
            self._inputs.setdefault(id(settings), {})[key] = placeholder
        self._scalars: dict[bytes, int] = {}
        self.objects: list[Any] = []
        self.indices: dict[int, int] = {}
        self._parts: list[Any] = [dtypes.get_default_dtype(), thread_state.grad_enabled]
        self._parts += library_patches.count, get_num_threads(), instruction.get_vector_bytes()
        parts, objects, indices = self._parts, self.objects, self.indices
        pending: list[Any] = [*roots, get_current_generator()]
        for obj in pending:  # the list grows during the iteration
            cls: Any = type(obj)
            if cls in _EXACT_TYPES:
                parts += cls, obj
            elif cls in _COLLECTION_TYPES and (cls is tuple or not obj):  # identity is an accident
                parts += cls, len(obj)
                pending += obj
            elif (index := indices.setdefault(id(obj), len(objects))) < len(objects):
                parts.append(index)
            elif (describe := _get_describer(cls, allows_user_code)) and index < MAX_OBJECT_COUNT:
                objects.append(obj)
                parts.append(cls)
                pending += describe(self, obj)
            elif is_immutable(obj):
                parts += cls, repr(obj)
                del indices[id(obj)]
            else:
                raise UncacheableError
        self.memory = find_alias_groups(self._arrays)
        for group in self.memory:
            if len(group.arrays) > 1:
                members = [indices[id(array)] for array in group.arrays]
                parts.append(tuple(sorted(zip(members, group.offsets))))
        self.value = tuple(parts)

    # Each method adds an object to the description, and returns the objects that it holds.

    def describe_array(self, array: np.ndarray) -> Iterable[Any]:
        self._parts += array.shape, array.strides, array.dtype, array.flags.writeable
        if array.size:
            self._arrays.append(array)
        if not array.ndim:  # the compiler merges equal scalars, such as step counts
            self._parts.append(self._scalars.setdefault(array.tobytes(), len(self._scalars)))
        return ()

    def describe_tensor(self, tensor: Any) -> Iterable[Any]:
        if not tensor.is_leaf or tensor.view_info or tensor.grad_hooks:
            raise UncacheableError
        self._parts.append(tensor.requires_grad)
        return (tensor.array,)

    def describe_dict(self, mapping: dict[Any, Any]) -> Iterable[Any]:
        if inputs := self._inputs.get(id(mapping)):
            mapping = mapping | inputs
        if set(map(type, mapping)) == {str}:  # a shortcut for the usual case
            self._parts.append(tuple(mapping))
            return mapping.values()
        self._parts.append(len(mapping))
        return *mapping, *mapping.values()

    def describe_sequence(self, items: Collection[Any]) -> Iterable[Any]:
        self._parts.append(len(items))
        return items

    def describe_wrapper(self, wrapper: Any) -> Iterable[Any]:
        return [getattr(wrapper, name) for name in WRAPPED_ATTRIBUTES[type(wrapper)]]

    def describe_function(self, function: types.FunctionType) -> Iterable[Any]:
        if (origin := get_origin(function)) is Origin.EXTERNAL:
            return self.describe_identity(function)
        if origin is Origin.USER and not self.allows_user_code:
            raise UncacheableError
        # Not the function itself: its closure may hold weights, which a key must not keep alive.
        self._parts += function.__code__, id(function.__globals__)
        attributes = vars(function) if origin is Origin.USER else None
        closure = tuple(get_closure_values(function))
        return closure, function.__defaults__, function.__kwdefaults__, attributes

    def describe_identity(self, obj: Any) -> Iterable[Any]:
        if not self.allows_user_code and get_origin(obj) is not Origin.LIBRARY:
            raise UncacheableError
        self._parts.append(obj)
        return ()

    def describe_instance(self, obj: Any) -> Iterable[Any]:
        attributes = copy_attributes(obj) if get_slot_names(type(obj)) else get_instance_dict(obj)
        names = _select_names(obj.__class__, tuple(attributes), self.allows_user_code)
        self._parts.append(names)
        return map(attributes.__getitem__, names)


@functools.lru_cache(maxsize=1024)
def _select_names(cls: Any, names: tuple[str, ...], allows_user_code: bool) -> tuple[str, ...]:
    """Return the attributes that a trace may read. `defaults` repeats an optimizer's rate."""
    if allows_user_code:
        is_optimizer = issubclass(cls, Optimizer)
        return tuple(name for name in names if name != "defaults" or not is_optimizer)
    used = get_implicit_attributes(cls)
    return tuple(name for name in names if used is None or name in used or name == "training")


@functools.lru_cache(maxsize=1024)
def _get_describer(cls: Any, allows_user_code: bool) -> Any:
    kind, is_library = classify_type(cls), get_origin(cls) is Origin.LIBRARY
    if cls is np.ndarray:
        return TraceKey.describe_array
    if cls is types.FunctionType:
        return TraceKey.describe_function
    if cls in (types.MethodType, functools.partial, slice):
        return TraceKey.describe_wrapper
    if issubclass(cls, type | types.ModuleType | np.ufunc | Op | dtypes.dtype):
        return TraceKey.describe_identity
    if kind is ObjectKind.INSTANCE and (is_library or allows_user_code):
        return None if issubclass(cls, int | float | str) else TraceKey.describe_instance
    if get_origin(cls) is Origin.USER:
        return None
    if issubclass(cls, dict):
        return TraceKey.describe_dict
    if issubclass(cls, list | tuple | set | frozenset):
        return TraceKey.describe_sequence
    if kind is ObjectKind.LIBRARY_GENERATOR:
        return lambda *_: ()
    return TraceKey.describe_tensor if kind is ObjectKind.TENSOR else None
