"""Shallow copies of Python state, which detect and undo the side effects of a trace."""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from ..methods import TENSOR_FIELDS, Tensor
from .guards import MISSING, is_equal_value
from .purity import is_native_class

_TENSOR_MEMBERS = TENSOR_FIELDS | set(dir(Tensor))


def cache_by_class[R](function: Callable[[Any], R]) -> Callable[[Any], R]:
    """Cache a function of a class. The cache is bounded, since it keeps the classes alive."""
    return functools.lru_cache(maxsize=1024)(function)


@cache_by_class
def get_slot_names(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        if not is_native_class(base)
        for name, value in vars(base).items()
        if type(value) is types.MemberDescriptorType
    ]


def get_instance_dict(obj: Any) -> dict[str, Any]:
    """Return `vars(obj)`, or an empty dict, without running a user's `__getattribute__`."""
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def copy_attributes(obj: Any) -> dict[str, Any]:
    """Return the attributes that are stored in `obj` itself, in its dict or in slots."""
    attributes = dict(vars(obj) if isinstance(obj, type) else get_instance_dict(obj))
    for name in get_slot_names(type(obj)):
        try:
            attributes[name] = object.__getattribute__(obj, name)
        except AttributeError:
            continue
    return attributes


def list_attribute_names(obj: Any) -> tuple[str, ...]:
    """Return the names in the dict of `obj`, apart from the fields of a tensor."""
    excluded = TENSOR_FIELDS if isinstance(obj, Tensor) else ()
    return tuple([name for name in get_instance_dict(obj) if name not in excluded])


def find_changed_attributes(obj: Any, original: dict[str, Any]) -> list[str]:
    """Return the names that were added, removed or rebound since `copy_attributes`."""
    current = copy_attributes(obj)
    if len(current) == len(original) and all(
        map(operator.is_, current.values(), original.values())
    ):
        return []
    return [
        name
        for name in original | current
        if not is_equal_value(current.get(name, MISSING), original.get(name, MISSING))
    ]


def restore_attributes(obj: Any, original: dict[str, Any]) -> None:
    for name in find_changed_attributes(obj, original):
        if isinstance(obj, type) or name in get_slot_names(type(obj)):
            base: Any = type if isinstance(obj, type) else object
            if name in original:
                base.__setattr__(obj, name, original[name])
            else:
                base.__delattr__(obj, name)
        else:
            restore_item(get_instance_dict(obj), name, original.get(name, MISSING))


def restore_item(mapping: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    elif mapping.get(key, MISSING) is not value:
        mapping[key] = value


def restore_cell(cell: types.CellType, value: Any) -> None:
    cell.cell_contents = value
    if value is MISSING:
        del cell.cell_contents


def restore_container(container: Any, original: tuple[Any, ...]) -> None:
    """Refill a list, deque or set with the `original` elements, or a dict with those items."""
    is_dict = isinstance(container, dict)
    if not is_equal_value(tuple(container.items() if is_dict else container), original):
        container.clear()
        refill = container.extend if hasattr(container, "extend") else container.update
        refill(dict(original) if is_dict else original)


def is_tensor_field(name: str) -> bool:
    """Return whether `name` belongs to Tensor, as opposed to an attribute that a user added."""
    return name in _TENSOR_MEMBERS
