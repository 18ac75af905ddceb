"""The state that each thread has for itself."""

import threading
from collections.abc import Callable
from typing import Any

# The innermost running module or composite function, and the scope around it.
type Scope = tuple[Any, Scope] | None


class ThreadState(threading.local):
    scope: Scope
    make_interpreter: Callable[[], Any] = type(None)  # for the bottom of each thread's stack

    def __init__(self) -> None:
        self.grad_enabled, self.scope = True, None
        self.interpreter: Any = ThreadState.make_interpreter()  # the top of the stack


thread_state = ThreadState()
