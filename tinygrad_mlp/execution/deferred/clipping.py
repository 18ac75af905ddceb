"""`clip_grad_norm_` as one native program, on the buffers where a native backward pass ends."""

import threading
from collections import Counter
from typing import Any

from ...core import wrap_array
from ...methods import Tensor
from ...nn.utils import clip_parameter_grads
from . import policy
from .buffers import GradientBuffer
from .segment import run_eagerly
lazy from ...runtime.loader import load_executable
lazy from ...tracing.tracer import Tracer

_MAX_PROGRAM_COUNT = 8


class ClippingCache:
    def __init__(self) -> None:
        self._programs: dict[Any, Any] = {}
        self._counts: Counter[Any] = Counter()

    def run(
        self, parameters: list[Any], max_norm: Any, order: float, error_if_nonfinite: bool
    ) -> Tensor | None:
        """Clip the gradients and return their norm, or do nothing if there is no program."""
        buffers = [grad for param in parameters if (grad := param.raw_grad) is not None]
        if error_if_nonfinite or type(max_norm) not in (int, float):
            return None
        if set(map(type, buffers)) != {GradientBuffer}:
            return None
        key = *buffers, max_norm, order
        if (executable := self._programs.get(key)) is None:
            if len(self._counts) > policy.MAX_PLAN_COUNT:  # max_norm changes at each step
                self._counts.clear()
            self._counts[key] += 1
            if (
                self._counts[key] <= policy.CONTINUATION_THRESHOLD
                or len(self._programs) >= _MAX_PROGRAM_COUNT
                or any(buffer.thread_id != threading.get_ident() for buffer in buffers)
            ):
                return None
            executable = self._programs[key] = _compile_clipping(buffers, max_norm, order)
        executable.run()
        return wrap_array(executable.outputs[0].copy())


def _compile_clipping(buffers: list[GradientBuffer], max_norm: float, order: float) -> Any:
    parameters = [wrap_array(buffer.array) for buffer in buffers]
    for param in parameters:
        param.raw_grad = wrap_array(param.array)
    tracer = Tracer(allows_abstract=True)
    with run_eagerly(), tracer:
        total_norm = clip_parameter_grads(parameters, max_norm, order, False)
    tracer.trace.outputs = [tracer.get_operand(total_norm.array)]
    executable = load_executable(tracer.trace)
    executable.run_prologue()
    return executable
