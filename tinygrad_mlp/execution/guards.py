"""Guards: conditions on Python state under which a trace is valid, and their generated checks."""

import enum
import functools
import operator
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import mutation_counter
from ..tracing.pytree import is_immutable

MISSING: Any = sentinel("MISSING")
GUARD_FAILURE: Any = sentinel("GUARD_FAILURE")
MAX_COPIED_BYTES = 2**16  # a guard holds the checksum of a larger array instead of a copy
MAX_INTERPRETED_CHECK_COUNT = 16  # generating code costs about as much as this many loops


class GuardKind(enum.StrEnum):
    """The expression that reads the guarded value from the guard's holder and key."""

    ITEM = "{holder}[{key}]"
    CONTAINS = "({key} in {holder})"
    ATTRIBUTE = "{holder}.{name}"
    LENGTH = "len({holder})"
    ELEMENTS = "tuple({holder})"
    CALL = "{holder}()"


class Guard(NamedTuple):
    kind: GuardKind
    holder: Any
    key: Any
    expected: Any
    path: str  # the name of the value in messages
    is_versioned: bool  # whether a change to the value increments the mutation counter

    def read_value(self) -> Any:
        return _read_value(self.kind, self.holder, self.key)

    def is_satisfied(self) -> bool:
        return is_equal_value(self.read_value(), self.expected)


def make_guard(
    kind: GuardKind, holder: Any, key: Any, path: str, is_versioned: bool = False
) -> Guard:
    """Return a guard that expects the current value."""
    return Guard(kind, holder, key, _read_value(kind, holder, key), path, is_versioned)


def _read_value(kind: GuardKind, holder: Any, key: Any) -> Any:
    try:
        if kind is GuardKind.ITEM:  # a defaultdict must not insert the key
            return holder.get(key, MISSING) if isinstance(holder, dict) else holder[key]
        if kind is GuardKind.ATTRIBUTE:
            return getattr(holder, key)
        return _compile_reader(kind)(holder, key)
    except LookupError, AttributeError, ValueError:
        return MISSING


@functools.cache
def _compile_reader(kind: GuardKind) -> Callable[[Any, Any], Any]:
    return eval(f"lambda holder, key: {kind.value.format(holder='holder', key='key')}")


def is_equal_value(left: Any, right: Any) -> bool:
    """Return whether both are the same object, or equal immutable values of the same type."""
    if left is right or type(left) is not type(right):
        return left is right
    if type(left) is tuple:
        return len(left) == len(right) and (
            all(map(operator.is_, left, right)) or all(map(is_equal_value, left, right))
        )
    if isinstance(left, float | np.floating):  # distinguishes -0.0, and equates NaNs
        return repr(left) == repr(right)
    return is_immutable(left) and bool(left == right)


def fingerprint_array(array: np.ndarray) -> tuple[Any, ...]:
    """Return the shape, the dtype and the bytes of `array`, or a checksum if it is large."""
    if array.nbytes <= MAX_COPIED_BYTES:
        return array.shape, array.dtype, array.tobytes()
    checksum = 0
    for block in np.nditer(array, ["external_loop", "buffered", "refs_ok"], buffersize=2**16):
        checksum = zlib.crc32(block.tobytes(), checksum)  # type: ignore[attr-defined]
    return array.shape, array.dtype, checksum


class GuardSet:
    """Checks `guards` in a loop at first, and with generated code once that pays off."""

    def __init__(self, guards: Sequence[Guard], uses_versions: bool = True) -> None:
        self.guards, self._uses_versions = guards, uses_versions
        self._check_count = 0

    def check(self) -> Any:
        """Return True if all guards are satisfied. The generated function replaces this method."""
        self._check_count += 1
        if self._check_count > MAX_INTERPRETED_CHECK_COUNT:
            namespace: dict[str, Any] = {}
            checks = self.emit_source(namespace)
            vars(self)["check"] = compile_guarded_function("", checks, ["return True"], namespace)
        return all(map(Guard.is_satisfied, self.guards))

    def emit_source(self, namespace: dict[str, Any]) -> list[str]:
        """Return statements that return GUARD_FAILURE if a guard fails, and add their globals."""
        if not self._uses_versions:
            return _emit_guard_source(self.guards, namespace)
        versioned = GuardSet([guard for guard in self.guards if guard.is_versioned], False)
        namespace |= {"counter": mutation_counter, "checked": [None], "versioned": versioned}
        return [
            *_emit_guard_source([g for g in self.guards if not g.is_versioned], namespace),
            "if (version := counter.global_version) is not checked[0]:",
            " if versioned.check() is not True: return GUARD_FAILURE",
            " checked[0] = version",
        ]


def _emit_guard_source(guards: Sequence[Guard], namespace: dict[str, Any]) -> list[str]:
    """Return one statement for each guard. The only user text in it is attribute names."""
    statements = ["pass"]
    namespace["is_equal"] = is_equal_value
    for index, guard in enumerate(guards):
        holder, key, expected = f"holder{index}", f"key{index}", f"expected{index}"
        namespace |= {holder: guard.holder, key: guard.key, expected: guard.expected}
        value = guard.kind.value.format(holder=holder, key=key, name=guard.key)
        if guard.kind is GuardKind.LENGTH:
            failure = f"{value} != {guard.expected}" if guard.expected else holder
        elif guard.expected is MISSING or (
            guard.kind is GuardKind.ITEM and isinstance(guard.holder, defaultdict)
        ):  # the expression would raise, or insert a key
            namespace[f"guard{index}"] = guard
            failure = f"not guard{index}.is_satisfied()"
        elif guard.expected is None or isinstance(guard.expected, bool):
            failure = f"{value} is not {guard.expected}"
        else:
            failure = f"(value := {value}) is not {expected} and not is_equal(value, {expected})"
        statements.append(f"if {failure}: return GUARD_FAILURE")
    return statements


def compile_guarded_function(
    parameters: str, checks: Sequence[str], body: Sequence[str], namespace: dict[str, Any]
) -> Callable[..., Any]:
    """Compile `checks` followed by `body`. A failed lookup in `checks` returns GUARD_FAILURE."""
    lines = [f"def function({parameters}):", " try:", *(f"  {line}" for line in checks)]
    lines += [" except (LookupError, AttributeError, ValueError): return GUARD_FAILURE"]
    scope: dict[str, Any] = namespace | {"GUARD_FAILURE": GUARD_FAILURE, "__name__": __name__}
    exec("\n".join([*lines, *(f" {line}" for line in body)]), scope)
    return scope.pop("function")  # avoids a reference cycle through its globals
