"""Describes a call's arguments as a cache key, and creates their placeholders for tracing.

An argument is either an *input*, which is copied into a buffer on each call, or a constant that
the trace is specialized on: by value if it is immutable, and otherwise by identity, with guards.
"""

import enum
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import creation
from ..autograd import Tensor
from ..core import thread_state, wrap_array
from ..errors import TraceError, get_user_source_location, make_trace_error
from ..methods import TENSOR_FIELDS
from ..tracing import pytree
from . import snapshots
from .bytecode import find_consuming_calls
from .dynamic_scalars import DynamicScalar, ScalarCondition


class InputKind(enum.StrEnum):
    TENSOR = enum.auto()
    FLOAT = enum.auto()
    ARRAY = enum.auto()


class InputSpec(NamedTuple):
    """What a placeholder has in common with its argument."""

    kind: InputKind
    input_index: int  # an object that is passed twice has one index
    shape: tuple[int, ...] = ()
    dtype: np.dtype | None = None
    strides: tuple[int, ...] = ()
    is_writable: bool = True
    requires_grad: bool = False
    is_leaf: bool = True


_INPUT_KINDS = {
    Tensor: InputKind.TENSOR,
    np.ndarray: InputKind.ARRAY,
    float: InputKind.FLOAT,
    np.float64: InputKind.FLOAT,
}
_make_float_spec = functools.cache(functools.partial(InputSpec, InputKind.FLOAT))


class ValueKey(NamedTuple):
    cls: type
    text: str  # distinguishes 0.0 from -0.0
    value: Any


class IdentityKey:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and other.value is self.value


class ArgumentError(TraceError):
    """A placeholder cannot stand for its argument, so the trace must be specialized on it."""

    def __init__(self, kind: InputKind) -> None:
        super().__init__(f"The trace must be specialized on its {kind.name} arguments.")
        self.kind = kind


def select_specialization(error: Exception, inputs: list[Any]) -> InputKind | None:
    """Return the kind of `inputs` whose placeholders may have caused `error` in a trace."""
    if isinstance(error, ArgumentError):
        return error.kind
    return InputKind.FLOAT if any(isinstance(value, float) for value in inputs) else None


def has_custom_attributes(tensor: Tensor) -> bool:
    return not TENSOR_FIELDS.issuperset(vars(tensor))


def describe_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], specialized_kinds: frozenset[InputKind]
) -> tuple[pytree.TreeSpec, list[Any]]:
    """Return the specification of the arguments, and the inputs among them."""
    inputs: list[Any] = []
    specs: dict[int, InputSpec] = {}

    def describe_leaf(leaf: Any) -> Any:
        kind = _INPUT_KINDS.get(cls := type(leaf))
        if (
            kind is None
            or kind in specialized_kinds
            or (cls is Tensor and (leaf.grad_hooks or has_custom_attributes(leaf)))
            or (cls is np.ndarray and leaf.dtype.kind not in "biuf")
        ):
            is_value = pytree.is_immutable(leaf)
            return ValueKey(cls, repr(leaf), leaf) if is_value else IdentityKey(leaf)
        if cls is Tensor:
            array, requires_grad = leaf.array, leaf.requires_grad
        elif cls is np.ndarray:
            array, requires_grad = leaf, False
        else:
            inputs.append(leaf)
            return _make_float_spec(len(inputs) - 1)
        if (spec := specs.get(id(leaf))) is None:
            is_writable, is_leaf = array.flags.writeable, not requires_grad or leaf.is_leaf
            layout = array.shape, array.dtype, array.strides, is_writable
            fields = kind, len(inputs), *layout, requires_grad, is_leaf
            spec = specs[id(leaf)] = tuple.__new__(InputSpec, fields)  # faster than InputSpec()
            inputs.append(leaf)
        return spec

    return pytree.flatten_tree((args, kwargs), describe_leaf), inputs


def get_leaves(tree_spec: pytree.TreeSpec) -> list[Any]:
    leaves: list[Any] = []
    pytree.unflatten_tree(tree_spec, leaves.append)
    return leaves


def format_arguments(tree_spec: pytree.TreeSpec) -> str:
    def format_leaf(leaf: Any) -> str:
        if isinstance(leaf, InputSpec):
            return "float" if leaf.kind is InputKind.FLOAT else f"{leaf.dtype}{list(leaf.shape)}"
        return leaf.text if isinstance(leaf, ValueKey) else f"a {type(leaf.value).__name__}"

    return ", ".join(map(format_leaf, get_leaves(tree_spec)))


def allocate_like(array: np.ndarray) -> np.ndarray:
    """Return a writable copy of `array` with the same strides, including zero or negative ones."""
    extents = [stride * (size - 1) for stride, size in zip(array.strides, array.shape)]
    if not array.size or any(stride % array.itemsize for stride in array.strides):
        return array.copy()
    memory = np.zeros(sum(map(abs, extents)) // array.itemsize + 1, array.dtype)
    offset = -sum(extent for extent in extents if extent < 0)
    result = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    result[...] = array
    return result


class Placeholders:
    """The objects that `function` receives while it is traced, and the buffers behind them.

    Args:
        function: the function that is traced.
        tree_spec, inputs: the result of `describe_arguments`.
    """

    def __init__(
        self, function: Callable[..., Any], tree_spec: pytree.TreeSpec, inputs: list[Any]
    ) -> None:
        self._function, self._tree_spec = function, tree_spec
        self.conditions: list[ScalarCondition] = []
        self.buffers = [allocate_like(get_input_array(value)) for value in inputs]
        self.values = list(map(self._make_placeholder, inputs, self.buffers))
        tensors = [value for value in self.values if isinstance(value, Tensor)]
        self._original_attributes = [(t, snapshots.copy_attributes(t)) for t in tensors]
        self.roots = {"the function": function}
        for leaf in get_leaves(tree_spec):
            if isinstance(leaf, IdentityKey):
                self.roots[f"argument {len(self.roots)}"] = leaf.value
        self.call_checks = self._make_call_checks()

    def _make_placeholder(self, value: Any, buffer: np.ndarray) -> Any:
        if isinstance(value, float):
            return DynamicScalar(buffer, conditions=self.conditions)
        array = buffer.view()
        array.flags.writeable = get_input_array(value).flags.writeable
        if isinstance(value, np.ndarray):
            return array
        if value.grad_fn is not None and thread_state.grad_enabled:
            raise make_history_error()
        placeholder = wrap_array(array)
        placeholder.requires_grad, placeholder.raw_grad = value.requires_grad, value.raw_grad
        return placeholder

    def _make_call_checks(self) -> dict[tuple[int, int], Callable[[Any], None]]:
        """NumPy's reads are not traced, so an array input may only be wrapped in a tensor."""
        args, kwargs = self._build_arguments()
        unchecked_ids = {id(value) for value in self.values if isinstance(value, np.ndarray)}
        function = self._function
        checks: dict[tuple[int, int], Callable[[Any], None]] = {}
        if type(function) is types.MethodType:
            function, args = function.__func__, (None, *args)
        if unchecked_ids and type(function) is types.FunctionType:
            code = function.__code__
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            bound = dict(zip(names[: code.co_argcount], args)) | kwargs
            array_count = sum(
                getattr(leaf, "kind", 0) is InputKind.ARRAY for leaf in get_leaves(self._tree_spec)
            )
            for name in names:
                if id(bound.get(name)) in unchecked_ids:
                    offsets = find_consuming_calls(code, name)
                    array_count -= offsets is not None
                    checks |= {(id(code), offset): _check_conversion for offset in offsets or ()}
            if not array_count:
                return checks
        if unchecked_ids:
            raise ArgumentError(InputKind.ARRAY)
        return checks

    def _build_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return pytree.unflatten_tree(
            self._tree_spec,
            lambda leaf: (
                self.values[leaf.input_index] if isinstance(leaf, InputSpec) else leaf.value
            ),
        )

    def call_function(self) -> Any:
        """Call the function with the placeholders, and refuse changes that a replay loses."""
        self.conditions.clear()
        for tensor, attributes in self._original_attributes:
            snapshots.restore_attributes(tensor, attributes)
            if isinstance(tensor, DynamicScalar):
                tensor.cached_results.clear()
        args, kwargs = arguments = self._build_arguments()
        identities = pytree.flatten_tree(arguments, IdentityKey)
        result = self._function(*args, **kwargs)
        if pytree.flatten_tree(arguments, IdentityKey) != identities:
            raise make_trace_error(
                get_user_source_location(),
                "the step changes a list or dict that is one of its arguments.",
                "Return the new values instead.",
            )
        for tensor, attributes in self._original_attributes:
            if type(tensor) is Tensor and (
                tensor.array is not attributes["array"]
                or not tensor.is_leaf
                or tensor.grad_hooks
                or has_custom_attributes(tensor)
            ):
                raise ArgumentError(InputKind.TENSOR)
        return result


def get_input_array(value: Any) -> np.ndarray:
    return value.array if isinstance(value, Tensor) else np.asarray(value)


def make_history_error() -> TraceError:
    return make_trace_error(
        get_user_source_location(),
        "an argument was computed from tensors that require grad, and gradients "
        "cannot flow out of a compiled function.",
        "Compute it inside the function, or pass it with .detach().",
    )


def _check_conversion(function: Any) -> None:
    if function is not creation.from_numpy and function is not creation.as_tensor:
        raise ArgumentError(InputKind.ARRAY)
