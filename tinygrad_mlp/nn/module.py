"""The base class of layers, models and losses."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from .. import dtypes
from ..autograd import Tensor, no_grad
from ..core import increment_version, thread_state
from ..errors import report_usage_error
from ..methods import HookHandle, UnsupportedAttribute, VersionedDict, clear_grads
from .backward_hooks import BackwardHook
from .parameter import Parameter

# The attributes of a Module that hold a VersionedDict. Editing one of these dicts, or replacing it,
# increments the global version. The names are PyTorch's.
REGISTRY_NAMES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


class IncompatibleKeys(NamedTuple):
    """The keys that `load_state_dict` found only in the module, or only in the state_dict."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


class Module:
    """A function with parameters. Assign parameters and layers in `__init__`; write `forward`.

    >>> from tinygrad_mlp import nn
    >>> class Residual(nn.Module):
    ...     def __init__(self, width):
    ...         super().__init__()
    ...         self.layer = nn.Linear(width, width)
    ...
    ...     def forward(self, x):
    ...         return x + self.layer(x).tanh()
    >>> list(Residual(4).state_dict())
    ['layer.weight', 'layer.bias']
    """

    def __init__(self) -> None:
        # The registries record each member's order and kind. It is also stored as an ordinary
        # attribute, for fast access.
        self._parameters: dict[str, Parameter | None] = VersionedDict()
        self._buffers: dict[str, Tensor | None] = VersionedDict()
        self._modules: dict[str, Any] = VersionedDict()
        self._non_persistent_buffers: set[str] = set()  # names that `state_dict` omits
        self._forward_pre_hooks: dict[int, Callable[..., Any]] = VersionedDict()
        self._forward_hooks: dict[int, Callable[..., Any]] = VersionedDict()
        self.training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. Call the module itself instead, so that its hooks run."""
        raise NotImplementedError(
            f"{type(self).__name__} has no forward method. Define one, or check its spelling."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer_scope = thread_state.scope
        thread_state.scope = (self, outer_scope)
        try:
            if self._forward_hooks or self._forward_pre_hooks:
                return self._forward_with_hooks(args, kwargs)
            return self.forward(*args, **kwargs)
        finally:
            thread_state.scope = outer_scope

    def _forward_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for hook in list(self._forward_pre_hooks.values()):
            if (replacement := hook(self, args)) is not None:
                args = replacement if isinstance(replacement, tuple) else (replacement,)
        output = self.forward(*args, **kwargs)
        for hook in list(self._forward_hooks.values()):
            if (replacement := hook(self, args, output)) is not None:
                output = replacement
        return output

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> HookHandle:
        """Call `hook(module, args)` before `forward`. A result other than None replaces `args`."""
        return HookHandle(self._forward_pre_hooks, hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> HookHandle:
        """Call `hook(module, args, output)` after `forward`. It may return a new `output`."""
        return HookHandle(self._forward_hooks, hook)

    def register_full_backward_hook(self, hook: Callable[..., Any]) -> BackwardHook:
        """Call `hook(module, grad_input, grad_output)` in `backward`; it may return grad_input."""
        return BackwardHook(self, hook)

    # Registration

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = vars(self)
        if isinstance(value, Parameter) or name in attributes.get("_parameters", ()):
            self.register_parameter(name, value)
        elif isinstance(value, Module) or name in attributes.get("_modules", ()):
            self.add_module(name, value)
        elif name in attributes.get("_buffers", ()):
            self._register_member("_buffers", Tensor, name, value)
        else:
            object.__setattr__(self, name, value)
            if name.startswith("_"):  # the assignment may have replaced a registry
                increment_version()

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        for registry in (self._parameters, self._buffers, self._modules):
            registry.pop(name, None)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _register_member(self, registry_name: str, member_type: Any, name: str, value: Any) -> None:
        attributes, class_name = vars(self), type(self).__name__
        if registry_name not in attributes:
            raise AttributeError(
                f"{class_name} sets {name!r} before Module.__init__ has run. "
                "Begin its __init__ with super().__init__()."
            )
        if value is not None and not isinstance(value, member_type):
            raise TypeError(
                f"{class_name}.{name} must be a {member_type.__name__} or None, "
                f"not a {type(value).__name__}."
                + (
                    " To change its values, use .copy_() under no_grad."
                    * (member_type is Parameter)
                )
            )
        if not name or "." in name or callable(getattr(type(self), name, None)):
            raise KeyError(
                f"{name!r} cannot name a member of {class_name}: it is empty, has a dot, or is the "
                "name of a method. Choose another."
            )
        for other in {"_parameters", "_buffers", "_modules"} - {registry_name}:
            attributes[other].pop(name, None)
        attributes[registry_name][name] = attributes[name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Register `param` as the attribute `name`, as assignment does."""
        self._register_member("_parameters", Parameter, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Register `tensor` as the untrained attribute `name`, saved only if `persistent`."""
        self._register_member("_buffers", Tensor, name, tensor)
        (self._non_persistent_buffers.discard if persistent else self._non_persistent_buffers.add)(
            name
        )

    def add_module(self, name: str, module: Module | None) -> None:
        """Register `module` as the child `name`, as assignment does."""
        self._register_member("_modules", Module, name, module)

    register_module = add_module

    # Traversal. A shared module or tensor is yielded once, under its first name.

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _deduplicate_members(iter(self._modules.items()))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        return _deduplicate_members(self._traverse_modules(prefix))

    def modules(self) -> Iterator[Module]:
        """Yield this module and all its descendants."""
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> Module:
        """Return the descendant with the dotted name `target`, as in `named_modules`."""
        return operator.attrgetter(target)(self) if target else self

    def named_parameters(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        modules = self._traverse_modules(prefix) if recurse else [(prefix, self)]
        if recurse:
            self._check_unregistered_parameters(modules)
        return _iterate_registries(modules, "_parameters")

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yield this module's parameters and, if `recurse`, those of its descendants."""
        return (param for _, param in self.named_parameters(recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return self._iterate_members("_buffers", prefix, recurse)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _traverse_modules(
        self, path: str, ancestors: tuple[Module, ...] = ()
    ) -> list[tuple[str, Module]]:
        """List `(path, module)` for every path to a module, skipping links to `ancestors`."""
        modules, ancestors = [(path, self)], (*ancestors, self)
        for name, child in self._modules.items():
            if child is not None and child not in ancestors:
                name = f"{path}.{name}" if path else name
                modules += (
                    child._traverse_modules(name, ancestors) if child._modules else [(name, child)]
                )
        return modules

    def _iterate_members(
        self, registry_name: str, prefix: str = "", recurse: bool = True
    ) -> Iterator[Any]:
        modules = self._traverse_modules(prefix) if recurse else [(prefix, self)]
        return _iterate_registries(modules, registry_name)

    def _check_unregistered_parameters(self, modules: list[tuple[str, Module]]) -> None:
        for _, module in modules:
            attributes = vars(module)
            for name in attributes.keys() - _BASE_ATTRIBUTES:
                if isinstance(value := attributes[name], _BUILTIN_CONTAINERS):
                    contained = {
                        param for param in _find_parameters(value, set()) if param.requires_grad
                    }
                    if contained and contained - {
                        param for _, param in self._iterate_members("_parameters")
                    }:
                        report_usage_error(
                            f"{type(module).__name__}.{name} is a plain {type(value).__name__}, so "
                            "parameters() would omit the parameters in it, and they would never be "
                            "trained. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList."
                        )

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every descendant and on this module, children before their parent."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes, gradients and dtypes

    def train(self, mode: bool = True) -> Self:
        """Set `training` to `mode` in this module and all its descendants."""
        if not isinstance(mode, bool):
            raise ValueError(f"train takes True or False, not {mode!r}. To train, use fit.")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on every parameter."""
        for _, param in self._iterate_members("_parameters"):
            param.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set the gradient of every parameter to None, or to zeros if not `set_to_none`."""
        clear_grads((param for _, param in self._iterate_members("_parameters")), set_to_none)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Convert float parameters and buffers as `Tensor.to` would. The only device is "cpu".

        "meta", the device of a template for `functional_call`, leaves the module on the CPU.
        """
        args = tuple("cpu" if str(arg) == "meta" else arg for arg in args)
        kwargs = {name: value for name, value in kwargs.items() if str(value) != "meta"}
        requested_dtype = _DTYPE_PROBE.to(*args, **kwargs).dtype
        return (
            self if requested_dtype is _DTYPE_PROBE.dtype else self._convert_dtype(requested_dtype)
        )

    def type(self, dst_type: Any) -> Self:
        return self._convert_dtype(_DTYPE_PROBE.type(dst_type).dtype)

    def _convert_dtype(self, dtype: dtypes.dtype) -> Self:
        if not dtype.is_floating_point:
            raise TypeError(f"A Module converts only to float32 or float64, not {dtype.name}.")
        for _, member in (
            *self._iterate_members("_parameters"),
            *self._iterate_members("_buffers"),
        ):
            for tensor in (member, member.grad):
                if tensor is not None and tensor.is_floating_point():
                    tensor.data = tensor.data.to(dtype)
        return self

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def cpu(self) -> Self:
        return self

    def cuda(self, device: Any = None) -> Self:
        return self.to("cuda")

    # State

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """Return the parameters and persistent buffers by `prefix` + name, without copying.

        The tensors are detached unless `keep_vars` is set.
        """
        return OrderedDict(
            (prefix + _join_path(path, name), tensor if keep_vars else tensor.detach())
            for path, module in self._traverse_modules("")
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None
            and not (name in module._non_persistent_buffers and name in module._buffers)
        )

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy the values of `state_dict` into the parameters and buffers with the same names.

        With `strict`, missing and unexpected keys are errors. With `assign`, the tensors of
        `state_dict` replace the module's and keep their own dtype, so create the optimizer
        afterwards. On any error the module is unchanged.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict takes a dict, not a {type(state_dict).__name__}. "
                "Pass the result of state_dict()."
            )
        targets = self.state_dict(keep_vars=True)
        missing = [name for name in targets if name not in state_dict]
        unexpected = [name for name in state_dict if name not in targets]
        values = {name: state_dict[name] for name in targets if name in state_dict}
        for name, value in values.items():
            if assign:
                values[name] = _prepare_assignment(name, targets[name], value)
            else:
                with no_grad():  # clone, since `value` may alias another target
                    values[name] = targets[name].convert_operand(value).clone()
        problems = [
            f"size mismatch for {name}: the state_dict has shape {tuple(value.shape)}, and the "
            f"module has shape {tuple(targets[name].shape)}"
            for name, value in values.items()
            if value.shape != targets[name].shape
        ]
        for label, names in (("Missing", missing), ("Unexpected", unexpected)):
            if strict and names:
                problems.append(f"{label} key(s): {', '.join(map(str, names))}")
        if problems:
            raise RuntimeError(
                f"This state_dict does not match {type(self).__name__}, so nothing was loaded. "
                "Build the model as it was when saved.\n  " + "\n  ".join(problems)
            )
        with no_grad():
            for name, value in values.items():
                if not assign:
                    targets[name].copy_(value)
                    continue
                if isinstance(targets[name], Parameter):
                    value.requires_grad = targets[name].requires_grad
                path, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(path), attribute, value)
        return IncompatibleKeys(missing, unexpected)

    # Printing

    def extra_repr(self) -> str:
        """Return the configuration to print after the class name."""
        return ""

    def _format_attributes(self, *names: str) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _format_children(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        extra_lines, children = self.extra_repr().splitlines(), self._format_children()
        body = "\n".join(extra_lines + children)
        if children or len(extra_lines) > 1:
            body = f"\n{body}".replace("\n", "\n  ") + "\n"
        return f"{type(self).__name__}({body})"


_UNSUPPORTED_METHODS = """bfloat16 compile get_buffer get_parameter half register_backward_hook
register_full_backward_pre_hook share_memory to_empty"""
for _name in _UNSUPPORTED_METHODS.split():
    setattr(Module, _name, UnsupportedAttribute("Module", _name))

_DTYPE_PROBE = Tensor().to(dtypes.uint8)  # converting it shows which dtype, if any, `to` requests
_BUILTIN_CONTAINERS = (list, tuple, set, frozenset, dict, frozendict)
_BASE_ATTRIBUTES = frozenset(vars(Module()))


def _prepare_assignment(name: str, target: Tensor, value: Any) -> Tensor:
    """Return the tensor that replaces `target` in `load_state_dict(assign=True)`."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"load_state_dict(assign=True) needs a Tensor for {name}, not a "
            f"{type(value).__name__}. Convert it with tensor(), or pass assign=False."
        )
    if target.requires_grad and not value.is_floating_point():
        raise TypeError(f"{name} requires grad, so it cannot be assigned {value.dtype.name} data.")
    if isinstance(target, Parameter) and not isinstance(value, Parameter):
        return Parameter(value, target.requires_grad)
    return value


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _iterate_registries(modules: list[tuple[str, Module]], registry_name: str) -> Iterator[Any]:
    """Yield the dotted name and the value of each distinct member of a registry of `modules`."""
    seen = {id(None)}
    for path, module in modules:
        for name, member in getattr(module, registry_name).items():
            if id(member) not in seen:
                seen.add(id(member))
                yield f"{path}.{name}" if path else name, member


def _deduplicate_members(named_members: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, member in named_members:
        if member is not None and id(member) not in seen:
            seen.add(id(member))
            yield name, member


def _find_parameters(value: Any, seen: set[int]) -> Iterator[Parameter]:
    """Yield the parameters in the arbitrarily nested builtin container `value`."""
    seen.add(id(value))
    for item in value.values() if isinstance(value, Mapping) else value:
        if isinstance(item, Parameter):
            yield item
        elif isinstance(item, Module):
            yield from (param for _, param in item._iterate_members("_parameters"))
        elif isinstance(item, _BUILTIN_CONTAINERS) and id(item) not in seen:
            yield from _find_parameters(item, seen)
