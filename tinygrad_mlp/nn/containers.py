"""Modules that hold other modules or parameters, with the interface of a list or a dict."""

import itertools
import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from ..autograd import Tensor
from .module import Module
from .parameter import Parameter


class _Container(Module):
    """A container whose members are modules."""

    @property
    def _registry(self) -> dict[str, Any]:
        return self._modules

    def _set_member(self, name: str, member: Any) -> None:
        self.add_module(name, member)


class _ParameterContainer(_Container):
    @property
    def _registry(self) -> dict[str, Any]:
        return self._parameters

    def _set_member(self, name: str, member: Any) -> None:
        param = member if isinstance(member, Parameter) else Parameter(member)
        self.register_parameter(name, param)


class _ListContainer(_Container):
    """An ordered container whose members are named by their index."""

    def __init__(self, members: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if members is None else members)

    def _make_slice(self, members: dict[str, Any]) -> Self:
        return type(self)(members.values())

    def _get_member_name(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Index {index} is out of range for {len(self)} members.")
        return list(self._registry)[index]

    def _replace_members(self, members: list[Any]) -> None:
        for name in list(self._registry):
            delattr(self, name)
        self.extend(members)

    def __len__(self) -> int:
        return len(self._registry)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._registry.values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._make_slice(dict(list(self._registry.items())[index]))
        return self._registry[self._get_member_name(index)]

    def __setitem__(self, index: int, member: Any) -> None:
        self._set_member(self._get_member_name(index), member)

    def __delitem__(self, index: int | slice) -> None:
        members = list(self)
        del members[index]
        self._replace_members(members)

    def append(self, member: Any) -> Self:
        # A slice of a Sequential keeps its names, so `str(len(self))` may already be in use.
        names = map(str, itertools.count(len(self)))
        self._set_member(next(name for name in names if name not in self._registry), member)
        return self

    def extend(self, members: Iterable[Any]) -> Self:
        for member in list(members):
            self.append(member)
        return self

    __iadd__ = extend

    def insert(self, index: int, member: Any) -> Self:
        *others, added = self.append(member)
        others.insert(index, added)
        self._replace_members(others)
        return self

    def pop(self, index: int | slice) -> Any:
        member = self[index]
        del self[index]
        return member


class Sequential(_ListContainer):
    """Applies `modules` in order. Pass them as arguments, or as one mapping from names.

    >>> from tinygrad_mlp import nn
    >>> nn.Sequential(nn.Linear(2, 3), nn.Tanh())
    Sequential(
      (0): Linear(in_features=2, out_features=3, bias=True)
      (1): Tanh()
    )
    """

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            super().__init__()
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            super().__init__(modules)

    def _set_member(self, name: str, member: Any) -> None:
        if not isinstance(member, Module):
            raise TypeError(
                f"Sequential takes modules, not a {type(member).__name__}. Write nn.Tanh() with "
                "its parentheses, and unpack a list with Sequential(*layers)."
            )
        self.add_module(name, member)

    def _make_slice(self, members: dict[str, Any]) -> Self:
        return type(self)(members)

    def __add__(self, other: Sequential) -> Sequential:
        return Sequential(*self, *other) if isinstance(other, Sequential) else NotImplemented

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            input = module(input)
        return input


class ModuleList(_ListContainer):
    """A list that registers `modules` as children. It has no `forward`."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__(modules)

    def _format_children(self) -> list[str]:
        lines, start = [], 0
        for text, repeats in itertools.groupby(map(repr, self)):
            count = len(list(repeats))
            label = f"({start}):" if count == 1 else f"({start}-{start + count - 1}): {count} x"
            lines.append(f"{label} {text}")
            start += count
        return lines


class ParameterList(_ParameterContainer, _ListContainer):
    """A list that registers the tensors in `values` as parameters."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__(values)

    def _format_children(self) -> list[str]:
        return [
            f"  ({i}): Parameter containing: [{p.dtype} of size {'x'.join(map(str, p.shape))}]"
            for i, p in enumerate(self)
        ]


class _DictContainer(_Container):
    def update(self, members: Any) -> None:
        """Add `members`, a mapping or an iterable of `(name, member)` pairs."""
        for name, member in dict(members).items():
            self[name] = member

    def __getitem__(self, key: str) -> Any:
        return self._registry[key]

    def __setitem__(self, key: str, member: Any) -> None:
        self._set_member(key, member)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __len__(self) -> int:
        return len(self._registry)

    def __iter__(self) -> Iterator[str]:
        return iter(self._registry)

    def pop(self, key: str) -> Any:
        member = self[key]
        delattr(self, key)
        return member

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def keys(self) -> KeysView[str]:
        return self._registry.keys()

    def values(self) -> ValuesView[Any]:
        return self._registry.values()

    def items(self) -> ItemsView[str, Any]:
        return self._registry.items()


class ModuleDict(_DictContainer):
    """A dict that registers `modules` as children. It has no `forward`."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(modules or {})


class ParameterDict(_ParameterContainer, _DictContainer):
    """A dict that registers the tensors in `parameters`. A plain dict is added in key order."""

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(parameters or {})

    def update(self, members: Any) -> None:
        is_unordered = type(members) in (dict, frozendict)
        super().update(sorted(members.items()) if is_unordered else members)

    def _format_children(self) -> list[str]:
        return [
            f"  ({key}): Parameter containing: [{p.type()} of size {'x'.join(map(str, p.shape))}]"
            for key, p in self.items()
        ]
