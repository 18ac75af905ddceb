"""`torch.compile` under `run`. As in PyTorch it accepts any code, and keeps autograd graphs."""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

from ..core import thread_state
from ..errors import TraceError
from ..execution import compile
from ..nn import Module


def compile_with_fallback(
    model: Callable[..., Any] | None = None, *, dynamic: bool | None = None, **options: Any
) -> Any:
    """Compile `model`, a function or a Module, where possible.

    `dynamic` is passed to `compile`. PyTorch's other `options` are ignored.
    """
    if model is None:
        return functools.partial(compile_with_fallback, dynamic=dynamic)
    # Eager execution gives the same results, so the script's author need not be told of it.
    warnings.filterwarnings("ignore", "(The model|This compiled function) runs eagerly")
    compiled = compile(model, dynamic=dynamic)
    return compiled if isinstance(model, Module) else _FallbackFunction(model, compiled)


class _FallbackFunction:
    """Calls the `compiled` function, or the original in a gradient mode where that has failed."""

    def __init__(self, function: Callable[..., Any], compiled: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self.compiled = function, compiled
        self._eager_grad_modes: set[bool] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        grad_mode = thread_state.grad_enabled
        if grad_mode not in self._eager_grad_modes and not thread_state.interpreter.is_tracing:
            try:
                return self.compiled(*args, **kwargs)
            except TraceError:  # the trace has been undone
                self._eager_grad_modes.add(grad_mode)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)
