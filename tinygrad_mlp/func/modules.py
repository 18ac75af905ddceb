"""Modules as pure functions of their parameters and buffers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..autograd import Tensor
from ..methods.views import stack
from ..nn.module import REGISTRY_NAMES, Module

type NamedTensors = Mapping[str, Tensor]


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: NamedTensors | Sequence[NamedTensors],
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with other tensors in place of its parameters and buffers.

    Args:
        parameter_and_buffer_dicts: the replacements by dotted name, in one dict or several.
        args: a tuple of arguments, or the only argument.
        tie_weights: replace a tensor under all of its names, if it is given under one.
        strict: raise if a name is unknown, or if a parameter or buffer has no replacement.
    """
    dicts = parameter_and_buffer_dicts
    items = [item for d in ([dicts] if isinstance(dicts, Mapping) else dicts) for item in d.items()]
    if len(replacements := dict(items)) != len(items):
        raise ValueError("A name is in more than one of parameter_and_buffer_dicts. Keep one.")
    members = _list_members(module)
    if tie_weights:
        tied = {m.tensor: replacements[m.path] for m in members if m.path in replacements}
        replacements = {m.path: tied[m.tensor] for m in members if m.tensor in tied} | replacements
    if strict:
        missing = dict([*module.named_parameters(), *module.named_buffers()]).keys() - replacements
        if names := sorted(missing | replacements.keys() - {member.path for member in members}):
            raise RuntimeError(f"With strict=True, these names are missing or unknown: {names}.")
    members = [member for member in members if member.path in replacements]
    try:
        for member in members:
            member.set_tensor(replacements[member.path])
        return module(*(args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
    finally:
        for member in members:
            member.set_tensor(member.tensor)


class _Member(NamedTuple):
    """A parameter or buffer of `owner`, under its dotted `path` and its attribute `name`."""

    path: str
    owner: Module
    name: str
    tensor: Tensor

    def set_tensor(self, tensor: Tensor) -> None:
        """Assignment would reject a tensor that is not a Parameter."""
        attributes = vars(self.owner)
        for registry in (attributes, *(attributes[name] for name in REGISTRY_NAMES)):
            if self.name in registry:
                registry[self.name] = tensor


def _list_members(module: Module, prefix: str = "", ancestors: Any = ()) -> list[_Member]:
    """The tensor attributes of `module` and its descendants, once for each path."""
    members = []
    for name, value in vars(module).items():
        if isinstance(value, Tensor):
            members.append(_Member(prefix + name, module, name, value))
        elif isinstance(value, Module) and value not in ancestors:
            members += _list_members(value, f"{prefix}{name}.", (*ancestors, module))
    return members


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of `models`, each stacked along a new dim 0 for `vmap`.

    The results are copies, and are leaves that an optimizer can update.
    """
    if len({(type(model), model.training) for model in models}) != 1:
        raise RuntimeError("models must be one or more modules of one class, in one training mode.")

    def stack_members(members: list[dict[str, Any]]) -> dict[str, Tensor]:
        return {
            name: stack([m[name].detach() for m in members]).requires_grad_(first.requires_grad)
            for name, first in members[0].items()
        }

    return (
        stack_members([dict(model.named_parameters()) for model in models]),
        stack_members([dict(model.named_buffers()) for model in models]),
    )
