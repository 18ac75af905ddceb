"""Ops without a kernel: the interpreter calls back into Python, which runs them eagerly."""

import ctypes
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from ..errors import make_trace_error
from ..kernels import instruction
from ..tracing.ir import BufferView, TraceInstruction
from .eager_kernels import run_eagerly

_KERNEL_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))


class HostCallback:
    """`address` is a kernel that runs one of `calls`, selected by its instruction's ROW_COUNT."""

    def __init__(self, calls: Sequence[Callable[[], None]]) -> None:
        self.errors: list[BaseException] = []
        dispatcher = _dispatch_calls(calls, self.errors)
        next(dispatcher)
        self._kernel = _KERNEL_TYPE(dispatcher.send)
        self.address = ctypes.cast(self._kernel, ctypes.c_void_p).value or 0


def bind_host_call(
    traced: TraceInstruction, arrays: Sequence[np.ndarray], output: np.ndarray
) -> Callable[[], None]:
    """Return a function that runs the op of `traced` on `arrays`, and stores it in `output`."""
    op, options, location, remaining = (
        traced.op,
        traced.options,
        traced.source_location,
        iter(arrays),
    )
    inputs = [
        next(remaining) if isinstance(item, BufferView | np.ndarray) else item
        for item in traced.inputs
    ]

    def run_forward() -> None:
        result = run_eagerly(op, inputs, options)
        if result.shape != output.shape:
            raise make_trace_error(
                location,
                f"{op.name} gave shape {result.shape}, and {output.shape} when traced.",
                "A shape that depends on the data cannot be compiled: run this eagerly.",
            )
        output[...] = result

    return run_forward


def _dispatch_calls(
    calls: Sequence[Callable[[], None]], errors: list[BaseException]
) -> Generator[int, Any]:
    """A generator, because it resumes inside its `try` block.

    A KeyboardInterrupt could reach a function before its `try`, and ctypes would discard it.
    """
    has_failed = 0
    while True:
        try:
            while True:
                words = yield has_failed
                has_failed = 0
                calls[words[instruction.ROW_COUNT]]()
        except GeneratorExit:
            return
        except BaseException as error:
            errors.append(error)
            has_failed = 1
