"""A static estimate of the modules, tensors and optimizers that a function may use.

No guard relies on it. It supplies what must be known before the function runs, or without a trace.
"""

import functools
import types
from collections import deque
from typing import Any, NamedTuple

from ..autograd import Tensor
from ..nn import Module
from ..nn.module import REGISTRY_NAMES
from ..optim import Optimizer
from ..tracing.pytree import is_immutable
from .bytecode import find_names
from .purity import Origin, get_origin
from .snapshots import copy_attributes

MAX_OBJECT_COUNT = 100_000
WRAPPED_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}


class ReachableObjects(NamedTuple):
    modules: list[Module]
    tensors: list[Tensor]
    optimizers: list[Optimizer]


def get_closure_values(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # the variable is unbound
            continue
    return values


def find_reachable_objects(*roots: Any) -> ReachableObjects:
    """Follow closures, containers, and the globals and attributes that user code names."""
    reachable = ReachableObjects([], [], [])
    visited: dict[int, Any] = {}
    names = {"__call__", "__wrapped__", "forward", "backward", "step", "rule", *REGISTRY_NAMES}
    names |= {"__init__", "__getitem__"}
    unnamed_values: dict[str, list[Any]] = {}  # attributes that no code has named so far
    pending = deque(roots)
    while pending and len(visited) < MAX_OBJECT_COUNT:
        obj = pending.popleft()
        if is_immutable(obj) or id(obj) in visited:
            continue
        visited[id(obj)] = obj
        is_user_defined = get_origin(obj) is Origin.USER
        attributes: dict[str, Any] = {}
        if isinstance(obj, Tensor):
            reachable.tensors.append(obj)
        elif type(obj) is types.FunctionType:
            pending += get_closure_values(obj)
            if is_user_defined:
                code_names = find_names(obj.__code__)
                pending += obj.__defaults__, obj.__kwdefaults__
                for name in sorted(code_names):
                    pending += obj.__globals__.get(name), *unnamed_values.pop(name, ())
                names |= code_names
        elif isinstance(obj, type | types.ModuleType):
            if is_user_defined:
                attributes = dict(vars(obj))
                pending += obj.__bases__ if isinstance(obj, type) else ()
        else:
            if isinstance(obj, dict | frozendict | types.MappingProxyType):
                pending += *obj, *obj.values()
            elif isinstance(obj, tuple | list | deque | set | frozenset):
                pending += obj
            elif isinstance(obj, Module):
                reachable.modules.append(obj)
            elif isinstance(obj, Optimizer):
                reachable.optimizers.append(obj)
                pending.append(vars(obj).get("param_groups"))
            pending += [getattr(obj, name) for name in WRAPPED_ATTRIBUTES.get(type(obj), ())]
            pending.append(type(obj))
            attributes = copy_attributes(obj)
        for name, value in attributes.items():
            (pending if name in names else unnamed_values.setdefault(name, [])).append(value)
    return reachable
