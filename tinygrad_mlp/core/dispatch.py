"""The forward pass: `apply` runs an op and links its result into the graph."""

import contextvars
from collections.abc import Sequence
from typing import Any

import numpy as np

from .annotations import Tensor
from .engine import accumulate_grads, run_backward
from .node import ViewInfo, refresh_view
from .op import Op, OpKind
from .state import ThreadState, thread_state
from .storage import next_sequence_number
from .tensor_base import TensorBase, wrap_array

_EFFECT = OpKind.EFFECT
# Like PyTorch, ops do not warn of overflow or NaN. A context costs a tenth of `np.errstate`.
_ignore_fp_context = contextvars.Context()
_ignore_fp_context.run(np.seterr, all="ignore")
copy_ignore_fp_context = _ignore_fp_context.copy


def apply(op: Op, *inputs: Any, **options: Any) -> Tensor:
    """Run `op` on `inputs`, which are tensors and numbers. `options` go to its forward and rules.

    Every op that a tensor method runs, in place or not, passes through this function.
    """
    return thread_state.interpreter.apply(op, inputs, options)


class Interpreter:
    """Eager execution. A subclass overrides methods, and `with interpreter:` pushes it."""

    is_tracing = False
    outer: Interpreter  # the next interpreter on the stack

    def __enter__(self) -> None:
        self.outer, thread_state.interpreter = thread_state.interpreter, self

    def __exit__(self, *exception: object) -> None:
        thread_state.interpreter = self.outer

    @classmethod
    def set_as_default(cls) -> None:
        """Put an instance of this class at the bottom of each thread's stack."""
        ThreadState.make_interpreter, thread_state.interpreter = cls, cls()

    def apply(self, op: Op, inputs: Sequence[Any], options: dict[str, Any]) -> Tensor:
        if op.promote:
            inputs = TensorBase.tensor_type.promote_operands(inputs, op.promote)
        arrays, requires_grad = [], False
        for operand in inputs:
            if isinstance(operand, TensorBase):
                if operand.view_info is not None:
                    refresh_view(operand)
                requires_grad = requires_grad or operand._requires_grad
                operand = operand.array
            arrays.append(operand)

        result = self.compute(op, arrays, options)

        if op.kind is _EFFECT:
            inputs[0].array_storage.last_write = next_sequence_number()
            return inputs[0]
        if op.view and (result.base is not None or result is arrays[0]):
            out = wrap_array(result, inputs[0].array_storage)
            is_recorded = thread_state.grad_enabled
            out.view_info = ViewInfo(op, inputs, options, is_recorded, next_sequence_number())
        else:
            out = wrap_array(result)
        if requires_grad and op.grad and thread_state.grad_enabled and out.dtype.is_floating_point:
            out._grad_fn, out._requires_grad = out.make_node(op, inputs, options), True
        return out

    def compute(self, op: Op, arrays: list[Any], options: dict[str, Any]) -> np.ndarray:
        return run_forward(op, arrays, options)

    def call(self, function: Any, scope_name: str | None, args: Any, kwargs: Any) -> Any:
        """Run a library function that is composed of ops. Its nodes record `scope_name`."""
        outer = thread_state.scope
        thread_state.scope = (scope_name, outer) if scope_name else outer
        try:
            return function(*args, **kwargs)
        finally:
            thread_state.scope = outer

    def backward(self, loss: Tensor) -> None:
        """Run `loss.backward()` for a scalar. The caller has disabled gradient recording."""
        accumulate_grads(run_backward([(loss._grad_fn or loss, loss.new_ones(loss.shape))]))

    def update_parameters(self, optimizer: Any, loss: Any) -> None:
        optimizer.apply_rule(loss)

    def reset_recording(self) -> None:
        """Called before the default generator is seeded, or the default dtype is set."""

    def on_host_read(self, reason: str) -> None:
        """Called before Python reads a tensor's values, as in `.item()`."""

    def on_host_array(self, array: np.ndarray) -> None:
        """Called when a tensor starts to share the memory of a user's array."""

    def on_grad_access(self, tensor: Tensor, is_read: bool) -> None:
        """Called before `tensor.grad` is read or assigned."""


def run_forward(op: Op, arrays: list[Any], options: dict[str, Any]) -> np.ndarray:
    try:
        if options:
            result = copy_ignore_fp_context().run(op.forward, *arrays, **options)
        else:  # a call without ** is faster
            result = copy_ignore_fp_context().run(op.forward, *arrays)
    except ValueError as error:
        raise TensorBase.tensor_type.make_shape_error(error, op, arrays) from None
    return result if type(result) is np.ndarray else np.asarray(result)  # NumPy's 0-d is a scalar


Interpreter.set_as_default()
