"""NumPy's keyword aliases, and the named tuples that methods return."""

import functools
from collections.abc import Callable
from typing import Any, cast

from ..core.annotations import Tensor


def accept_numpy_keywords[F: Callable[..., Any]](function: F) -> F:
    """Accept `axis=` for `dim=`, and `keepdims=` for `keepdim=`."""

    @functools.wraps(function)
    def call_with_renamed_keywords(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            for numpy_name, torch_name in (("axis", "dim"), ("keepdims", "keepdim")):
                if numpy_name in kwargs and torch_name not in kwargs:
                    kwargs[torch_name] = kwargs.pop(numpy_name)
        return function(*args, **kwargs)

    return cast(F, call_with_renamed_keywords)


class Selection(tuple["Tensor", "Tensor"]):
    """The `(values, indices)` result of `max`, `sort` and similar methods along a dim."""

    __slots__ = ()
    _fields = ("values", "indices")

    def __new__(cls, *fields: Any) -> Selection:
        return super().__new__(cls, fields[0] if len(fields) == 1 else fields)

    @property
    def values(self) -> Tensor:
        return self[0]

    @property
    def indices(self) -> Tensor:
        return self[1]

    def __repr__(self) -> str:
        fields = ",\n".join(f"{name}={value!r}" for name, value in zip(self._fields, self))
        return f"torch.return_types.{type(self).__name__.lower()}(\n{fields})"


class Max(Selection): ...


class Min(Selection): ...


class Cummax(Selection): ...


class Cummin(Selection): ...


class Sort(Selection): ...


class Topk(Selection): ...


class Median(Selection): ...


class Histogram(Selection):
    _fields = ("hist", "bin_edges")
    hist, bin_edges = Selection.values, Selection.indices
