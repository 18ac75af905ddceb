"""`Tensor`: the core's fields, PyTorch's autograd attributes, and the methods of each subject."""

import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .. import dtypes, ops
from ..core import (
    Node,
    Op,
    TensorBase,
    apply,
    increment_version,
    next_sequence_number,
    thread_state,
    wrap_array,
)
from ..core.engine import accumulate_grads
from ..errors import get_user_source_location
from ..size import Size
from . import anomaly, backward_api, promotion
from .arithmetic import ArithmeticMethods
from .composite_math import CompositeMathMethods
from .conversion import ConversionMethods
from .grad_fn import GradFn
from .grad_mode import deferrable
from .in_place import InPlaceMethods
from .in_place_variants import InPlaceVariants
from .indexing import IndexingMethods
from .manipulation import ManipulationMethods
from .memory import MemoryMethods
from .ordering import OrderingMethods
from .products import ProductMethods
from .reductions import ReductionMethods
from .statistics import StatisticsMethods
from .unsupported import UnsupportedMethods
from .versioned_dict import VersionedDict
from .views import ViewMethods

# The library's own entries in a tensor's `__dict__`. Any other is an attribute that a user set.
TENSOR_FIELDS = frozenset(
    ("array", "array_storage", "shape", "dtype", "view_info", "raw_grad", "grad_hooks",
     "pending", "_requires_grad", "_grad_fn", "_retain_grad_handle")
)  # fmt: skip


class Tensor(
    TensorBase,
    ArithmeticMethods,
    CompositeMathMethods,
    ProductMethods,
    ReductionMethods,
    OrderingMethods,
    StatisticsMethods,
    ViewMethods,
    IndexingMethods,
    ManipulationMethods,
    InPlaceMethods,
    InPlaceVariants,
    ConversionMethods,
    MemoryMethods,
    UnsupportedMethods,
    is_tensor_type=True,
):
    """An n-dimensional array that can record how it was computed.

    >>> import tinygrad_mlp as tg
    >>> x = tg.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    tensor([2., 4.])
    """

    is_weak_scalar = False  # True if it represents a Python float, and so never decides a dtype

    __hash__ = object.__hash__

    def __init__(self, *data: Any) -> None:
        """`Tensor([3, 4])` holds those values and `Tensor(3, 4)` has that shape, in floats."""
        if len(data) == 1 and isinstance(data[0], Tensor):
            vars(self).update(vars(copy.copy(data[0][...])))  # a view, of any dtype
        else:
            self.set_array(promotion.make_initial_array(data, dtypes.get_default_dtype()))

    # What the core delegates, because it concerns PyTorch's conventions and not calculus.

    promote_operands = staticmethod(promotion.promote_operands)
    make_shape_error = staticmethod(promotion.make_shape_error)

    def make_node(self, op: Op, inputs: Sequence[Any], options: dict[str, Any]) -> Node:
        """The node for this tensor as the result of `op`."""
        node = GradFn(op, inputs, self, options)
        if anomaly.enabled:
            node.source_location = get_user_source_location()
        return node

    @staticmethod
    def make_invalid_saved_tensor(node: Node, value: Any) -> Tensor:
        return InvalidSavedTensor(node, getattr(value, "shape", value))

    def _owns_memory(self) -> bool:
        """Whether this tensor is as a clone would be: contiguous, and its array's only user."""
        if self._requires_grad or thread_state.interpreter.is_tracing:
            return False
        flags = self.array.flags if sys.getrefcount(self.array) == 2 else None
        return flags is not None and flags.owndata and flags.c_contiguous and not self.view_info

    # PyTorch's attributes

    @property
    def requires_grad(self) -> bool:
        """Whether operations on this tensor are recorded."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value and not self.is_floating_point():
            raise RuntimeError(
                f"Only float tensors can require gradients, and this one holds {self.dtype.name}. "
                "Write 1.0 in place of 1, or convert it with .float()."
            )
        if self._grad_fn is not None and not value:
            raise RuntimeError(
                "requires_grad can be turned off only on a leaf, and this tensor was computed "
                "from others. Use .detach() for a copy outside the graph."
            )
        if value and self._grad_fn is None:
            self.view_info = None  # it becomes a leaf, independent of its base
        self.set_history(self._grad_fn, bool(value))

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated, or None."""
        thread_state.interpreter.on_grad_access(self, True)
        grad = self.raw_grad
        if isinstance(grad, LazyGradient):
            grad = self.raw_grad = wrap_array(grad.array.copy())
        return grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        thread_state.interpreter.on_grad_access(self, False)
        if value is not None and (value.shape != self.shape or value.dtype is not self.dtype):
            raise RuntimeError(
                f"A gradient must match its tensor, which is {self.dtype.name} of shape "
                f"{tuple(self.shape)}, not {value.dtype.name} of shape {tuple(value.shape)}."
            )
        self.raw_grad = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def grad_fn(self) -> Node | None:
        """The node that computed this tensor, or None for a leaf."""
        return self._grad_fn

    @property
    def is_leaf(self) -> bool:
        return not self._requires_grad if self.pending else self._grad_fn is None

    @deferrable
    def detach(self) -> Tensor:
        """The same memory, outside the graph."""
        return wrap_array(self.array, self.array_storage)

    def clone(self, *, memory_format: Any = None) -> Tensor:
        """A copy in new memory. Gradients flow through it."""
        return apply(ops.copy, self, dtype=self.dtype.numpy)

    @property
    @deferrable
    def data(self) -> Tensor:
        """The same memory, outside the graph and hidden from the check on saved tensors."""
        return wrap_array(self.array)

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f".data must be a Tensor, not a {type(value).__name__}. Use tensor().")
        if self._requires_grad and not value.is_floating_point():
            raise RuntimeError(f"A tensor that requires grad cannot hold {value.dtype.name}.")
        _ = self.array  # flushes it, if it is pending
        self.array, self.shape, self.dtype = value.array, value.shape, value.dtype
        increment_version()

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tensor | Iterable[Tensor] | None = None,
    ) -> None:
        """Add this tensor's gradient to the `.grad` of each leaf that it depends on.

        Args:
            gradient: the gradient of this tensor. It may be omitted for a scalar.
            retain_graph, create_graph, inputs: as in `autograd.backward`.
        """
        backward_api.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> HookHandle:
        """Call `hook` with this tensor's gradient. A result other than None replaces it."""
        if not self._requires_grad:
            raise RuntimeError("This tensor does not require grad, so it will have no gradient.")
        edge = self._grad_fn or self
        edge.grad_hooks = edge.grad_hooks or (VersionedDict() if edge is self else {})
        return HookHandle(edge.grad_hooks, hook)

    def retain_grad(self) -> None:
        """Fill `.grad` during `backward` although this tensor is not a leaf."""
        if (self.is_leaf and self._requires_grad) or self.retains_grad:
            return
        reference = weakref.ref(self)

        def store_grad(grad: Tensor) -> None:
            if (tensor := reference()) is not None:
                accumulate_grads({tensor: grad})

        self._retain_grad_handle = self.register_hook(store_grad)

    @property
    def retains_grad(self) -> bool:
        return hasattr(self, "_retain_grad_handle")

    def read_array(self, reason: str) -> np.ndarray:
        """The values, for Python to read. `reason` names the read in a TraceError."""
        thread_state.interpreter.on_host_read(reason)
        return self.array if self.pending is None else self.pending.read_values(self)

    def __getstate__(self) -> dict[str, Any]:
        array = self.read_array("copy or pickle")
        attributes = {name: vars(self)[name] for name in vars(self) if name not in TENSOR_FIELDS}
        fields = {"array": array, "_requires_grad": self._requires_grad, "raw_grad": self.grad}
        return attributes | fields

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickling creates a new NumPy dtype object, and fast paths compare dtypes by identity.
        array = state["array"].view(dtypes.get_array_dtype(state["array"]).numpy)
        self.set_array(array)
        vars(self).update(state, array=array)

    def __copy__(self) -> Tensor:
        _ = (
            self.array,
            isinstance(self.raw_grad, LazyGradient) and self.grad,
        )  # a deferred value belongs to one tensor
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        duplicate = memo[id(self)] = object.__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return duplicate


class LazyGradient:
    """A gradient that is still in a compiled program's memory. It is copied when it is read."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


class InvalidSavedTensor(Tensor):
    """A saved value that was freed or overwritten. Its shape is known; any other use raises."""

    def __init__(self, node: Node, shape: tuple[int, ...]) -> None:
        self.shape, self._node, self._was_freed = Size(shape), node, node.is_freed
        self._requires_grad, self._grad_fn, self.view_info = False, None, None

    def _raise_error(self) -> Any:
        op, scope = self._node.op.name, self._node.scope
        if scope and isinstance(scope[0], str):
            op += f" (in {scope[0]})"
        raise RuntimeError(
            f"The values saved by {op} were freed by an earlier backward pass through the same "
            "graph. Pass retain_graph=True to the first backward, or run the forward pass again."
            if self._was_freed
            else f"A tensor of shape {tuple(self.shape)}, needed for the gradient of {op}, was "
            f"modified by an inplace operation after {op} ran. Write x = x + y in place of x += y, "
            "or clone it first, and call optimizer.step() only after backward."
        )

    array = array_storage = dtype = property(_raise_error)


class HookHandle:
    """Adds `hook` to the dict `hooks`, and removes it again on `remove()`."""

    def __init__(self, hooks: dict[int, Any], hook: Callable[..., Any]) -> None:
        self._hooks, self._key = hooks, next_sequence_number()
        hooks[self._key] = hook

    def remove(self) -> None:
        self._hooks.pop(self._key, None)
