"""Dicts that increment the mutation counter, so that guards on their contents can be skipped."""

from collections.abc import Callable
from typing import Any

from ..core import increment_version


def _count_mutations(method: Callable[..., Any]) -> Any:
    def mutate(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            increment_version()

    return mutate


class VersionedDict(dict[Any, Any]):
    """A dict that increments the mutation counter at each change."""

    __slots__ = ()
    __setitem__ = _count_mutations(dict.__setitem__)
    __delitem__ = _count_mutations(dict.__delitem__)
    update, __ior__ = _count_mutations(dict.update), _count_mutations(dict.__ior__)
    pop, popitem = _count_mutations(dict.pop), _count_mutations(dict.popitem)
    setdefault, clear = _count_mutations(dict.setdefault), _count_mutations(dict.clear)


class VersionedDefaultDict(VersionedDict):
    """A VersionedDict in which a missing key gets an empty VersionedDict."""

    __slots__ = ()

    def __missing__(self, key: Any) -> VersionedDict:
        return self.setdefault(key, VersionedDict())
