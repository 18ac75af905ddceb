"""An operation with a hand-written gradient, in PyTorch's form. `Op` is a shorter alternative."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..core import (
    Op,
    apply,
    next_sequence_number,
    refresh_view,
    thread_state,
    wrap_array,
)
from ..methods.grad_mode import no_grad
from ..methods.tensor import Tensor
from ..ops import with_slice

# True while forward mode records the backward pass, which it then differentiates.
is_recording_transpose = ContextVar("is_recording_transpose", default=False)


class FunctionCtx:
    """The state that `forward` passes to `backward`. Any attribute may be set on it."""

    saved_tensors: tuple[Any, ...] = ()
    _dirty: tuple[Tensor, ...] = ()
    _non_differentiable: tuple[Tensor, ...] = ()

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Save `tensors`, which `backward` reads from `saved_tensors`."""
        if not all(value is None or isinstance(value, Tensor) for value in tensors):
            raise TypeError("save_for_backward takes tensors. Set other values as ctx.name = ...")
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare that the inputs `tensors` were modified in place, and are returned."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declare that the outputs `tensors` have no gradient."""
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Accepted, but an unused output's gradient is always zeros, never None."""


class Function:
    """Subclass this with a static `forward` and `backward`, and call `apply`.

    Written in tensor operations, it can be differentiated twice, and it runs on the engine.

    >>> import tinygrad_mlp as tg
    >>> class Cube(Function):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         ctx.save_for_backward(x)
    ...         return x**3
    ...     @staticmethod
    ...     def backward(ctx, grad):
    ...         (x,) = ctx.saved_tensors
    ...         return grad * 3 * x**2
    >>> x = tg.tensor(2.0, requires_grad=True)
    >>> tg.autograd.grad(Cube.apply(x), x)
    (tensor(12.),)
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """`forward(ctx, *inputs)`, or `forward(*inputs)` if there is a `setup_context`."""
        raise NotImplementedError("A Function needs a static forward(ctx, *inputs).")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Fill `ctx`, for a `forward` that does not take it."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """From a gradient for each output, one for each input (or None)."""
        raise NotImplementedError("This Function has no static backward(ctx, *grads).")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"Call {type(self).__name__}.apply(...), without making an instance.")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        for value in args:
            if isinstance(value, Tensor):
                refresh_view(value)
        ctx = FunctionCtx(
            tuple(isinstance(value, Tensor) and value.requires_grad for value in args)
        )
        with no_grad():
            if cls.setup_context is Function.setup_context:
                result = cls.forward(ctx, *args, **kwargs)
            else:
                result = cls.forward(*args, **kwargs)
                cls.setup_context(ctx, args, result)
        if not (thread_state.grad_enabled and any(ctx.needs_input_grad)):
            return result
        has_multiple_outputs = isinstance(result, tuple)
        outputs = _FunctionCall(cls.__name__, cls.backward, ctx).record_outputs(
            args, result if has_multiple_outputs else [result]
        )
        return tuple(outputs) if has_multiple_outputs else outputs[0]


def _find_by_identity(tensor: Any, values: Sequence[Any]) -> int | None:
    return next((index for index, value in enumerate(values) if value is tensor), None)


def _attach_node(out: Tensor, op: Op, inputs: Sequence[Tensor]) -> Tensor:
    out.set_history(out.make_node(op, inputs, {}), True)
    return out


class _FunctionCall:
    """The graph state of one `Function.apply`. It holds no tensor, which avoids a reference cycle.

    A node has one output. Multiple outputs are therefore concatenated into a flat output, of which
    only the gradient is allocated. Each output has a node that writes its slice of that gradient.
    """

    def __init__(self, name: str, backward: Callable[..., Any], ctx: FunctionCtx) -> None:
        self.name, self.backward, self.ctx = name, backward, ctx

    def record_outputs(self, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """Return `results`, with the differentiable ones attached to the graph."""
        ctx, outputs = self.ctx, list(results)
        inputs = [value for value in args if isinstance(value, Tensor)]
        saved, dirty, non_differentiable = ctx.saved_tensors, ctx._dirty, ctx._non_differentiable
        ctx.saved_tensors = ctx._dirty = ctx._non_differentiable = ()
        self.is_tensor = [isinstance(value, Tensor) for value in args]
        self.layouts = [(r.shape, r.dtype) if isinstance(r, Tensor) else None for r in results]
        self.differentiable_indices = [
            index
            for index, value in enumerate(results)
            if isinstance(value, Tensor)
            and value.is_floating_point()
            and _find_by_identity(value, non_differentiable) is None
        ]
        differentiable = [results[index] for index in self.differentiable_indices]
        self.offsets = list(
            itertools.accumulate((value.numel() for value in differentiable), initial=0)
        )
        # Saved tensors become inputs of the node, so they are version-checked and freed with it.
        self.origins = [
            None
            if value is None
            else (_find_by_identity(value, inputs), _find_by_identity(value, differentiable))
            for value in saved
        ]
        self.origins = [
            (None, origin[1]) if origin and _find_by_identity(value, dirty) is not None else origin
            for value, origin in zip(saved, self.origins)
        ]
        node_inputs = [*inputs, *(value.detach() for value in saved if value is not None)]

        for index, value in zip(self.differentiable_indices, differentiable):
            if _find_by_identity(value, dirty) is not None:
                if value.view_info is not None or (value.requires_grad and value.is_leaf):
                    raise RuntimeError(f"{self.name} changed a view or a leaf in place: clone it.")
                value.array_storage.last_recorded_write = next_sequence_number()
            elif any(value.array_storage is other.array_storage for other in inputs):
                outputs[index] = value.detach().clone()  # a later write must not reach the input
            else:
                outputs[index] = value.detach()
        op = Op(self.name, self.backward, self.compute_input_grads)
        if len(differentiable) == 1:
            _attach_node(outputs[self.differentiable_indices[0]], op, node_inputs)
        elif differentiable:
            numpy_dtype = np.result_type(*(value.array for value in differentiable))
            flat_output = _attach_node(
                wrap_array(np.broadcast_to(np.zeros((), numpy_dtype), self.offsets[-1])),
                op,
                node_inputs,
            )
            for output_index, index in enumerate(self.differentiable_indices):
                self.attach_output_slice(outputs[index], output_index, flat_output)
        return outputs

    def attach_output_slice(self, out: Tensor, output_index: int, flat_output: Tensor) -> Tensor:
        """Attach `out` to the graph as slice number `output_index` of `flat_output`."""
        key, size = (slice(*self.offsets[output_index : output_index + 2]), ...), self.offsets[-1]

        def scatter_grad(grad: Tensor, *values: Tensor) -> Tensor:
            return apply(with_slice, grad.new_zeros(size), grad.reshape(-1), key=key)

        return _attach_node(out, Op(self.name, self.backward, scatter_grad), [flat_output])

    def compute_input_grads(
        self, grad: Tensor, out: Tensor, *node_inputs: Tensor
    ) -> list[Tensor | None]:
        """The node's gradient rule."""
        count = sum(self.is_tensor)
        grads = [layout and grad.new_zeros(layout[0], dtype=layout[1]) for layout in self.layouts]
        for index, (start, end) in zip(
            self.differentiable_indices, itertools.pairwise(self.offsets)
        ):
            shape, dtype = self.layouts[index]  # type: ignore[misc]
            part = grad if len(self.differentiable_indices) == 1 else grad[start:end].reshape(shape)
            grads[index] = part.to(dtype, copy=True)  # `backward` may write to it

        saved_copies = iter(node_inputs[count:])

        def restore_saved_tensor(input_index: int | None, output_index: int | None) -> Tensor:
            copy = next(saved_copies)
            if input_index is not None:
                return node_inputs[input_index]
            if output_index is None or not thread_state.grad_enabled:
                return copy
            return (
                out
                if len(self.differentiable_indices) == 1
                else self.attach_output_slice(copy, output_index, out)
            )

        self.ctx.saved_tensors = tuple(
            origin and restore_saved_tensor(*origin) for origin in self.origins
        )
        try:
            returned = self.backward(self.ctx, *grads)
        finally:
            self.ctx.saved_tensors = ()
        input_grads = self.check_input_grads(
            returned if isinstance(returned, tuple | list) else [returned], node_inputs[:count]
        )
        if is_recording_transpose.get() and grad.requires_grad:
            for input_grad, input in zip(input_grads, node_inputs):
                if input.requires_grad and input_grad is not None and not input_grad.requires_grad:
                    raise RuntimeError(
                        f"Forward mode differentiates {self.name}.backward, which returned a "
                        "gradient that is detached from its grad argument. Write it in tensor "
                        "operations, return None for a zero gradient, or use vjp or jacrev."
                    )
        return input_grads

    def check_input_grads(
        self, returned: Sequence[Any], inputs: Sequence[Tensor]
    ) -> list[Tensor | None]:
        expected_count = len(self.is_tensor)
        if len(returned) < expected_count or any(
            value is not None for value in returned[expected_count:]
        ):
            raise RuntimeError(
                f"{self.name}.backward returned {len(returned)} gradients for {expected_count} "
                "inputs. Return one for each argument of forward, or None if it needs none."
            )
        input_grads = list(itertools.compress(returned, self.is_tensor))
        for input_grad, input in zip(input_grads, inputs):
            if input_grad is not None and not isinstance(input_grad, Tensor):
                raise TypeError(f"{self.name}.backward returned a {type(input_grad).__name__}.")
            if input_grad is not None and input_grad.ndim < len(input.shape):
                raise RuntimeError(
                    f"{self.name}.backward returned a gradient of shape {tuple(input_grad.shape)} "
                    f"for an input of shape {tuple(input.shape)}."
                )
        return input_grads


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a `backward` that is not differentiable, so that a second derivative raises."""

    def raise_error(*values: Tensor) -> Tensor:
        raise RuntimeError("This Function is once_differentiable: it has no second derivative.")

    @functools.wraps(backward)
    def call_backward(ctx: FunctionCtx, *grads: Any) -> Any:
        with no_grad():
            returned = backward(ctx, *grads)
        sources = [value for value in (*grads, *ctx.saved_tensors) if isinstance(value, Tensor)]
        return tuple(
            _attach_node(value.detach(), Op("Error", raise_error, raise_error), sources)
            if thread_state.grad_enabled and isinstance(value, Tensor)
            else value
            for value in (returned if isinstance(returned, tuple) else [returned])
        )

    return call_backward
