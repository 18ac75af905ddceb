"""Guards the values that traced code reads along access paths, and can undo changes to them.

Only objects that existed before the trace are recorded. An object is *tracked* once it has been
read along a guarded access path, such as `config` in `config.scale`. It *escapes* when it is used
as a whole: passed, called, iterated or stored. Then the contents of a container are guarded, and
so is each attribute of an instance that is accessed on a receiver that cannot be identified.
An object whose state cannot be guarded raises UnguardableError before it is used.
"""

import abc
import functools
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..core import increment_version
from ..errors import TraceError, make_trace_error
from ..nn import Module
from ..nn.module import REGISTRY_NAMES
from ..tracing.pytree import is_immutable
from . import purity, snapshots
from .bytecode import Subscript
from .guards import MISSING, Guard, GuardKind, make_guard
from .namespace_watcher import watch_namespace
from .object_model import ObjectKind, classify_type, is_plain_attribute
from .purity import Origin, get_origin
from .reachability import MAX_OBJECT_COUNT


class UnguardableError(Exception):
    """The traced code uses state that no guard can check. The message describes the use."""

    def to_trace_error(self, location: tuple[str, int]) -> TraceError:
        return make_trace_error(
            location,
            f"the step {self}, so a replay could give a stale result.",
            "Compute the value outside the step and pass it as an argument, and draw random "
            "numbers with this library.",
        )


class UnresolvedImport(BaseException):
    """Interrupts a trace so that an import, `args[0]()`, can run outside it."""


class AccessGuards(abc.ABC):
    """Guards along access paths. A subclass guards the objects that escape."""

    def __init__(self) -> None:
        self.guards: dict[tuple[GuardKind, int, Any], Guard] = {}
        self.inspects_tensor_attributes = False  # whether attributes added to a tensor may matter
        self.used_names: set[str] = set()  # every attribute name that user code accessed
        self.called_names: set[str] = set()  # of the library's functions that user code called
        # Whether user code handled an exception, or called external code that may inspect tensors.
        self.has_opaque_code = False
        self._tracked: dict[int, tuple[Any, str]] = {}  # each object with its path, by id
        self._escaped_ids: set[int] = set()
        self._attribute_owners: list[Any] = []  # the escaped objects that have attributes
        self._transient_guards: list[Guard] = []  # may change between calls, but not during one
        self._original_attributes: dict[int, dict[str, Any]] = {}
        self._wildcard_names: set[str] = set()
        self._uses_all_names = False
        self._attempted_imports: set[Any] = set()
        self._undo_actions: list[Callable[[], Any]] = []
        self._pending: deque[tuple[Any, str]] = deque()

    # Side effects

    def find_changes(self) -> list[Guard]:
        """Return a failed guard for each value that differs from when it was first read."""
        guards = (*self.guards.values(), *self._transient_guards)
        changes = [guard for guard in guards if not guard.is_satisfied()]
        for object_id, original in self._original_attributes.items():
            obj, path = self._tracked[object_id]
            for name in snapshots.find_changed_attributes(obj, original):
                if not (isinstance(obj, Tensor) and snapshots.is_tensor_field(name)):
                    expected = original.get(name, MISSING)
                    changes.append(
                        Guard(GuardKind.ATTRIBUTE, obj, name, expected, f"{path}.{name}", False)
                    )
        return changes

    def restore_state(self) -> None:
        for undo in reversed(self._undo_actions):
            undo()
        for object_id, original in self._original_attributes.items():
            snapshots.restore_attributes(self._tracked[object_id][0], original)
        increment_version()

    # Accesses

    def is_tracked(self, obj: Any) -> bool:
        return id(obj) in self._tracked

    def add_guard(
        self, kind: GuardKind, holder: Any, key: Any, path: str, is_versioned: bool = False
    ) -> Any:
        """Guard a value unless it is already guarded, and return the expected value."""
        identity = kind, id(holder), key
        if (guard := self.guards.get(identity)) is None:
            guard = self.guards[identity] = make_guard(kind, holder, key, path, is_versioned)
        return guard.expected

    def read_item(self, mapping: Any, key: Any, path: str, is_versioned: bool = False) -> Any:
        """Guard one entry of a dict, or its absence, and return its original value or MISSING."""
        if type(value := mapping.get(key)) is types.LazyImportType:
            self.request_import((id(mapping), key), lambda: mapping.update({key: value.resolve()}))
            return MISSING  # the import failed, so the traced code raises too
        if (GuardKind.CONTAINS, id(mapping), key) in self.guards:
            return MISSING
        if (GuardKind.ITEM, id(mapping), key) not in self.guards:
            undo = functools.partial(snapshots.restore_item, mapping, key)
            self._undo_actions.append(functools.partial(undo, mapping.get(key, MISSING)))
            if key not in mapping:
                self.add_guard(GuardKind.CONTAINS, mapping, key, path, is_versioned)
                return MISSING
        return self.track(self.add_guard(GuardKind.ITEM, mapping, key, path, is_versioned), path)

    def request_import(self, key: Any, run_import: Callable[[], Any]) -> None:
        """Interrupt the trace so that `run_import` runs outside it, unless it was attempted."""
        if key not in self._attempted_imports:
            self._attempted_imports.add(key)
            raise UnresolvedImport(run_import)

    def track(self, obj: Any, path: str) -> Any:
        if obj is not MISSING and not is_immutable(obj):
            self._tracked.setdefault(id(obj), (obj, path))
        return obj

    def follow_path(self, obj: Any, path: tuple[Any, ...]) -> None:
        """Guard each step of an access path from `obj`, and let the last value escape."""
        for index, step in enumerate(path):
            if isinstance(obj, np.ndarray) and step in ("shape", "ndim", "size", "dtype"):
                if self.is_tracked(obj):
                    self.add_guard(GuardKind.ATTRIBUTE, obj, step, self._get_path(obj, step))
                return
            is_field = isinstance(obj, Tensor) and self._check_tensor_field(obj, step)
            value = self._read_step(obj, step) if self.is_tracked(obj) and not is_field else MISSING
            if value is MISSING:  # the result is computed, so later receivers are unknown
                self.escape(obj)
                for remaining_step in path[index + is_field :]:
                    if type(remaining_step) is str:
                        self.add_wildcard_name(remaining_step)
                return
            obj = value
        self.escape(obj)

    def _check_tensor_field(self, tensor: Tensor, step: Any) -> bool:
        """Record an access to `tensor`, and return whether the library implements it."""
        if type(step) is Subscript:
            return True
        if step == "array":
            raise UnguardableError("reads the array of a tensor")
        self.used_names.add(step)
        is_field = snapshots.is_tensor_field(step) and step != "__dict__"
        self.inspects_tensor_attributes |= not is_field
        return is_field and get_origin(tensor) is Origin.LIBRARY

    def _read_step(self, obj: Any, step: Any) -> Any:
        """Return the result of one step if it is a stored value, and otherwise MISSING."""
        if type(step) is Subscript:
            path = f"{self._tracked[id(obj)][1]}[{step.key!r}]"
            if type(obj) in (dict, OrderedDict) and is_immutable(step.key):
                return self.read_item(obj, step.key, path)
            if type(obj) is list and type(step.key) is int:
                return self.track(self.add_guard(GuardKind.ITEM, obj, step.key, path), path)
            return MISSING
        if step in ("train", "eval"):  # a replay repeats the switch only if it knows the old mode
            self.add_wildcard_name("training")
        if isinstance(obj, types.ModuleType):
            return self._read_module_attribute(obj, step)
        kind = classify_type(type(obj))
        if kind is ObjectKind.RANDOM_GENERATOR:
            raise UnguardableError(f"uses the random generator {self._tracked[id(obj)][1]}")
        if kind not in (ObjectKind.INSTANCE, ObjectKind.TENSOR, ObjectKind.FUNCTION):
            return MISSING
        if step == "__dict__":
            self.read_all_attributes(obj)
        elif is_plain_attribute(type(obj), step) or step in snapshots.get_slot_names(type(obj)):
            return self._read_attribute(obj, step)  # neither a method nor a property
        return MISSING

    def _read_module_attribute(self, module: types.ModuleType, name: str) -> Any:
        namespace, path = vars(module), self._get_path(module, name)
        if get_origin(module) is Origin.USER:
            if name == "__dict__":
                self.read_all_attributes(module)
            elif name not in namespace:
                if "__path__" in namespace:  # it may be a submodule that is imported lazily
                    self.request_import((id(namespace), name), lambda: getattr(module, name))
                self.escape(self.read_item(namespace, "__getattr__", path))
            return self.read_item(namespace, name, path)
        if name not in namespace or purity.is_standard_stream(namespace[name]):
            return MISSING
        return self.read_item(watch_namespace(module), name, path, is_versioned=True)

    def _get_path(self, obj: Any, name: str) -> str:
        return f"{self._tracked[id(obj)][1]}.{name}"

    def _get_original_attributes(self, obj: Any) -> dict[str, Any]:
        if (original := self._original_attributes.get(id(obj))) is None:
            original = self._original_attributes[id(obj)] = snapshots.copy_attributes(obj)
        return original

    def _read_attribute(self, obj: Any, name: str) -> Any:
        """Guard an attribute that is stored in `obj`, and return its original value or MISSING."""
        value = self._get_original_attributes(obj).get(name, MISSING)
        path, holder, kind = self._get_path(obj, name), obj, GuardKind.ATTRIBUTE
        is_versioned = name in REGISTRY_NAMES and isinstance(obj, Module)
        if isinstance(obj, type):
            holder, kind, is_versioned = watch_namespace(obj), GuardKind.ITEM, True
        elif name not in snapshots.get_slot_names(type(obj)) and not (
            value is not MISSING and is_plain_attribute(type(obj), name)
        ):
            holder = snapshots.get_instance_dict(obj)
            kind = GuardKind.CONTAINS if value is MISSING else GuardKind.ITEM
        expected = False if kind is GuardKind.CONTAINS else value
        guard = Guard(kind, holder, name, expected, path, is_versioned)
        self.guards.setdefault((kind, id(holder), name), guard)
        return self.track(value, path)

    def add_wildcard_name(self, name: str | None) -> None:
        """Guard the attribute `name`, or all attributes if it is None, of every escaped object."""
        if name is None or name in ("__dict__", "__getattribute__"):
            names, is_new = set(), not self._uses_all_names
            self._uses_all_names = self.inspects_tensor_attributes = True
        else:
            names = {name, "training"} if name in ("train", "eval") else {name}
            is_new = name not in self._wildcard_names
            self._wildcard_names |= names
            self.used_names |= names
            self.inspects_tensor_attributes |= name == "__dir__"
        for owner in list(self._attribute_owners) if is_new else ():
            self._read_attributes(owner, names, read_all=not names)
        self._process_pending()

    def read_all_attributes(self, obj: Any) -> None:
        """Guard every attribute of `obj`, including the inherited ones."""
        self.inspects_tensor_attributes |= isinstance(obj, Tensor)
        self.escape(obj)
        bases = (obj if isinstance(obj, type) else type(obj)).__mro__
        for owner in filter(self.is_tracked, (obj, *bases)):
            if isinstance(owner, types.ModuleType) or id(owner) in self._original_attributes:
                self._read_attributes(owner, set(), read_all=True)
        self._process_pending()

    def _read_attributes(self, owner: Any, names: Collection[str], read_all: bool = False) -> None:
        """Guard the attributes of `owner` that are in `names`, and queue their values to escape."""
        if isinstance(owner, types.ModuleType):
            is_user_module = get_origin(owner) is Origin.USER
            if is_user_module and (read_all or "__dir__" in names):
                if read_all:
                    names = [name for name in vars(owner) if not name.startswith("__")]
                self.add_guard(GuardKind.LENGTH, vars(owner), None, self._get_path(owner, "*"))
            for name in sorted(vars(owner).keys() & names):
                if is_user_module or not callable(vars(owner)[name]):  # calls are checked anyway
                    value = self._read_module_attribute(owner, name)
                    self._pending.append((value, self._get_path(owner, name)))
            return
        is_tensor = isinstance(owner, Tensor)
        original = self._get_original_attributes(owner)
        if "__eq__" in names or "__repr__" in names:  # both read every attribute of a namespace
            read_all |= type(owner).__name__ in ("Namespace", "SimpleNamespace")
        if "__dir__" in names and not isinstance(owner, type):
            list_names = functools.partial(snapshots.list_attribute_names, owner)
            self.add_guard(GuardKind.CALL, list_names, None, self._get_path(owner, "__dict__"))
        for name in list(original if read_all or len(names) > 1 else original.keys() & names):
            is_used = name in names or (read_all and not name.startswith("__"))
            if is_used and not (is_tensor and snapshots.is_tensor_field(name)):
                value = self._read_attribute(owner, name)
                self._pending.append((value, self._get_path(owner, name)))
        if read_all and not isinstance(owner, type) and not is_tensor:
            path = f"the attributes of {self._tracked[id(owner)][1]}"
            self.add_guard(GuardKind.LENGTH, snapshots.get_instance_dict(owner), None, path)

    # Escapes

    def add_root(self, obj: Any, path: str) -> None:
        self.escape(self.track(obj, path))

    def escape(self, obj: Any) -> None:
        """Guard what any use of `obj` may depend on, if it existed before the trace."""
        if self.is_tracked(obj) and id(obj) not in self._escaped_ids:
            self._pending.append(self._tracked[id(obj)])
            self._process_pending()

    def _process_pending(self) -> None:
        while self._pending:
            obj, path = self._pending.popleft()
            if id(obj) in self._escaped_ids or obj is MISSING or is_immutable(obj):
                continue
            if len(self.guards) > MAX_OBJECT_COUNT:
                raise UnguardableError(f"uses over {MAX_OBJECT_COUNT:,} objects, such as {path}")
            self._guard_object(*self._tracked.setdefault(id(obj), (obj, path)))
            self._escaped_ids.add(id(obj))

    @abc.abstractmethod
    def _guard_object(self, obj: Any, path: str) -> None:
        """Guard the state of an escaped object, and queue the objects that it holds."""
