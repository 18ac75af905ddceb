"""A module's backward hook, made of a forward pre-hook and a forward hook."""

from collections.abc import Callable
from typing import Any

from ..autograd import Function, Tensor, is_grad_enabled
from ..methods import HookHandle

type Values = tuple[Any, ...]


class _InterceptGradients(Function):
    """The identity on `tensors`. Their gradients pass through `callback` together."""

    @staticmethod
    def forward(ctx: Any, callback: Callable[[Values], Values], *tensors: Tensor) -> Any:
        ctx.callback = callback
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, *ctx.callback(grads)


def _find_tracked_indices(values: Values) -> list[int]:
    tracked = [i for i, value in enumerate(values) if getattr(value, "requires_grad", False)]
    return tracked if is_grad_enabled() else []


def _replace_items(values: Values, indices: list[int], items: Values) -> Values:
    replacements = dict(zip(indices, items))
    return tuple(replacements.get(index, value) for index, value in enumerate(values))


def _intercept_gradients(values: Values, callback: Callable[[Values], Values | None]) -> Values:
    """`values`, with `callback` applied to their gradients if any of them requires grad."""
    if not (indices := _find_tracked_indices(values)):
        return values

    def run_callback(grads: Values) -> Values:
        zeros = (v.new_zeros(v.shape) if isinstance(v, Tensor) else None for v in values)
        replacements = callback(_replace_items(tuple(zeros), indices, grads))
        return grads if replacements is None else tuple(replacements[i] for i in indices)

    copies = _InterceptGradients.apply(run_callback, *(values[i] for i in indices))
    return _replace_items(values, indices, copies)


class BackwardHook:
    """Calls `hook(module, grad_input, grad_output)` for each call of `module`, until `remove()`."""

    def __init__(self, module: Any, hook: Callable[..., Any]) -> None:
        self._hook = hook
        self._calls: list[list[Values]] = []  # for each running call, a list for its grad_output
        self._handles: list[HookHandle] = [
            module.register_forward_pre_hook(self._intercept_inputs),
            module.register_forward_hook(self._intercept_outputs),
        ]

    def _intercept_inputs(self, module: Any, args: Values) -> Values:
        pending: list[Values] = []
        self._calls.append(pending)
        return _intercept_gradients(
            args, lambda grads: self._hook(module, grads, pending.pop()) if pending else None
        )

    def _intercept_outputs(self, module: Any, args: Values, output: Any) -> Any:
        pending, has_tracked_input = self._calls.pop(), bool(_find_tracked_indices(args))

        def receive_gradients(grads: Values) -> None:
            if has_tracked_input:
                pending[:] = [grads]
            else:
                self._hook(module, (None,) * len(args), grads)

        if not isinstance(output, tuple):
            return _intercept_gradients((output,), receive_gradients)[0]
        return getattr(output, "_make", tuple)(_intercept_gradients(output, receive_gradients))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
