"""PyTorch's switches for gradient recording, and the scopes of composite functions."""

import functools
from collections.abc import Callable
from typing import Any

from ..core import thread_state


def is_grad_enabled() -> bool:
    """Whether operations in this thread are being recorded for `backward`."""
    return thread_state.grad_enabled


class _GradMode:
    enabled: bool

    def __new__(cls, function: Any = None) -> Any:
        self = super().__new__(cls)
        self._previous = []
        return self(function) if callable(function) else self  # a decorator without parentheses

    _previous: list[bool]

    def __enter__(self) -> None:
        self._previous.append(thread_state.grad_enabled)
        thread_state.grad_enabled = self.enabled

    def __exit__(self, *error: object) -> None:
        thread_state.grad_enabled = self._previous.pop()

    def __call__[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        enabled = self.enabled

        @functools.wraps(function)
        def call_in_mode(*args: P.args, **kwargs: P.kwargs) -> R:
            with set_grad_enabled(enabled):
                return function(*args, **kwargs)

        return call_in_mode


class no_grad(_GradMode):
    """Disable gradient recording inside a `with` block or a decorated function.

    >>> import tinygrad_mlp as tg
    >>> with tg.no_grad():
    ...     (tg.ones(1, requires_grad=True) * 2).requires_grad
    False
    """

    enabled = False


class enable_grad(_GradMode):
    """Enable gradient recording, for example inside `no_grad`."""

    enabled = True


class inference_mode(_GradMode):
    """Equivalent to `no_grad`, or to `enable_grad` if `mode` is False."""

    enabled = False

    def __new__(cls, mode: Any = True) -> Any:
        return super().__new__(cls, mode)

    def __init__(self, mode: bool = True) -> None:
        self.enabled = not mode


class set_grad_enabled(_GradMode):
    """Turn recording on or off: permanently as a plain call, or for a block with `with`."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        super().__enter__()

    def __enter__(self) -> None:
        pass

    def __call__[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        self.__exit__()
        return super().__call__(function)


def composite[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a `function` composed of primitives, so that its nodes record its name."""
    name = function.__name__

    @functools.wraps(function)
    def call_in_scope(*args: P.args, **kwargs: P.kwargs) -> R:
        return thread_state.interpreter.call(function, name, args, kwargs)

    return call_in_scope


def deferrable[F: Callable[..., Any]](method: F) -> F:
    """Mark a method that uses a tensor's memory, so that on a pending tensor it is one call."""

    @functools.wraps(method)
    def call_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.pending is None:
            return method(self, *args, **kwargs)
        return thread_state.interpreter.call(method, None, (self, *args), kwargs)

    return call_method  # type: ignore[return-value]
