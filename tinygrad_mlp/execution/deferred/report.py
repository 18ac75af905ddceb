"""The public switch for deferred execution, and its report."""

from typing import Any

from ...core import thread_state
from .interpreter import DeferredInterpreter


def _get_deferred_interpreter() -> Any:
    interpreter = thread_state.interpreter
    while not isinstance(interpreter, DeferredInterpreter):
        interpreter = interpreter.outer
    return interpreter


class set_deferred_execution:
    """Turn deferred execution of plain loops on or off, for all threads. It is on by default.

    A plain call lasts, and a `with` statement lasts for its block.

    Args:
        enabled: if False, every op runs on NumPy when it is called.
    """

    def __init__(self, enabled: bool) -> None:
        self._was_enabled = DeferredInterpreter.is_enabled
        self._set_enabled(enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._set_enabled(self._was_enabled)

    @staticmethod
    def _set_enabled(enabled: bool) -> None:
        _get_deferred_interpreter().end_segment()
        DeferredInterpreter.is_enabled = bool(enabled)


def explain_deferred_execution(reset: bool = False) -> str:
    """Describe what this thread's plain loops ran natively, and why the rest ran eagerly.

    Args:
        reset: start counting again afterwards.
    """
    statistics = _get_deferred_interpreter().statistics
    native = ", ".join(f"{count:,} {kind}" for kind, count in statistics.native_counts.items())
    lines = [f"Ran natively: {native or 'nothing'}."]
    if not DeferredInterpreter.is_enabled:
        lines.append("Deferred execution is turned off.")
    if statistics.eager_counts:
        lines.append("Ran eagerly:")
        lines += [
            f"{count:>8,}  {reason}" for reason, count in statistics.eager_counts.most_common()
        ]
    if reset:
        statistics.native_counts.clear()
        statistics.eager_counts.clear()
    return "\n".join(lines)
