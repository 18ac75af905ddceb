"""`check_backprop`: a learner's own backward pass, against autograd's."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..autograd import Tensor, enable_grad
from ..errors import TraceError
from ..execution import compile
from ..nn import Module
from .diagnosis import diagnose_gradient
from .display import TextRepr
from .formulas import format_values
from .model_trace import Objective, ReferencePass, is_close

TIMING_SECONDS = 0.05  # for each implementation


@dataclass(repr=False)
class Report(TextRepr):
    """The result of `check_backprop`. It is true if the loss and all gradients are correct.

    Attributes:
        wrong: the first parameter, from the output backward, whose gradient is wrong; "loss" if
            only the loss is; or None.
        slip: the likely mistake there.
        verdicts: for the loss and each parameter, from the output backward, whether it is right.
        seconds: the time of one call, for "yours", "eager" and "engine".
    """

    verdicts: dict[str, bool]
    wrong: str | None = None
    slip: str | None = None
    evidence: str = ""
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.wrong is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            lines = [f"The loss and all {len(self.verdicts) - 1} gradients agree with autograd."]
        else:
            lines = [f"{'right' if ok else 'WRONG'}  {name}" for name, ok in self.verdicts.items()]
            lines += ["", f"The first mistake from the output is at {self.wrong}.", self.evidence]
            lines.append(f"Likely cause: {self.slip}")
        if self.seconds:
            times = (f"{name} {seconds * 1e6:,.1f} µs" for name, seconds in self.seconds.items())
            lines.append(f"One forward and backward pass: {', '.join(times)}.")
        return "\n".join(lines)


def check_backprop(
    backprop: Callable[..., Any],
    model: Module,
    loss_fn: Callable[..., Any],
    x: Any,
    y: Any,
    *,
    timing: bool = True,
) -> Report:
    """Compare `backprop(params, x, y)` with autograd, name its first mistake, and time it.

    >>> from tinygrad_mlp import nn
    >>> def backprop(params, x, y):
    ...     error = x @ params["weight"].T - y
    ...     return (error**2).mean(), {"weight": 2 * error.T @ x}
    >>> model, x, y = nn.Linear(1, 1, bias=False), [[1.0], [2.0], [3.0]], [[5.0], [7.0], [9.0]]
    >>> check_backprop(backprop, model, nn.MSELoss(), x, y, timing=False).slip
    'a missing 1/n. It is 3 times too large, and the loss is a mean over n = 3 rows.'

    Args:
        backprop: receives arrays, with `params` keyed by the names in `model.named_parameters()`.
            It returns the loss and a dict of gradients with the same keys.
        model, loss_fn, x, y: as for `backprop_source`. `model` is not changed.
        timing: whether to time `backprop`, eager execution and the engine.
    """
    if isinstance(backprop, Module | str) or not callable(backprop):
        raise TypeError(
            "check_backprop takes your function first, and then the model, the loss, x and y. "
            f"It was given a {type(backprop).__name__}."
        )
    objective = Objective(model, loss_fn, x, y)
    reference = ReferencePass(objective)
    if reference.is_random:
        raise ValueError(
            "The model draws random numbers, as Dropout does, so no two passes have the same "
            "gradients. Call model.eval() first."
        )
    arguments = objective.copy_arguments()
    loss, actual = _parse_result(backprop(*arguments))
    is_correct = {
        name: name in actual and is_close(actual[name], expected, reference.estimate_scale(name))
        for name, expected in reference.gradients.items()
    }
    order, expected_loss = list(is_correct), reference.loss_value
    is_loss_correct = is_close(loss.reshape(-1), expected_loss.reshape(-1), 0)
    report = Report({"the loss": is_loss_correct} | is_correct)
    loss_message = f"Your loss is {format_values(loss)} and autograd's is {expected_loss:.4g}."
    if name := next((name for name in order if not is_correct[name]), None):
        report.wrong, expected = name, reference.gradients[name]
        if name in actual:
            report.evidence = f"Yours:     {_format_gradient(actual[name])}\n"
            report.evidence += f"Autograd:  {_format_gradient(expected)}"
            report.slip = diagnose_gradient(actual[name], name, objective, reference, arguments[0])
        else:
            report.evidence = f"Your keys are {list(actual)}."
            report.slip = f"a missing gradient. Return one under each of {order}."
        if not is_loss_correct:
            report.evidence += f"\n{loss_message} Check the forward pass first."
    elif not is_loss_correct:
        report.wrong, report.evidence = "loss", loss_message
        report.slip = "the gradients are right, so look at the line that computes the loss."
    if timing:
        report.seconds = _time_implementations(backprop, objective, reference)
    return report


def _format_gradient(array: np.ndarray) -> str:
    return f"shape {array.shape}, starting {format_values(array.ravel()[:4])}"


def _parse_result(result: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    match result:
        case loss, Mapping() as grads:
            arrays = {key: np.asarray(v, float) for key, v in grads.items() if v is not None}
            return np.asarray(loss, float), arrays
    raise TypeError(
        "backprop must end with `return loss, grads`, where grads is a dict with the keys of "
        f"params. It returned a {type(result).__name__} that is not such a pair."
    )


def _time_implementations(
    backprop: Callable[..., Any], objective: Objective, reference: ReferencePass
) -> dict[str, float]:
    model, arguments = objective.model, objective.copy_arguments()
    batch, input_count = objective.make_batch(), len(objective.inputs)

    def run_step(*batch: Tensor) -> Tensor:
        model.zero_grad()
        loss = objective.loss_fn(model(*batch[:input_count]), *batch[input_count:])
        loss.backward()
        return loss

    seconds = {"yours": _measure_min_seconds(lambda: backprop(*arguments))}
    leaves = {flow.edge for step in reference.steps.values() for flow in step.input_grads}
    grads = {p: p.grad for p in (*model.parameters(), *leaves) if isinstance(p, Tensor)}
    buffers = {buffer: buffer.array.copy() for buffer in model.buffers()}
    try:
        for leaf in grads:
            leaf.grad = None
        with enable_grad():
            seconds["eager"] = _measure_min_seconds(lambda: run_step(*batch))
            compiled = compile(run_step)
            seconds["engine"] = _measure_min_seconds(lambda: compiled(*batch))
    except TraceError:
        pass  # the engine cannot run this model, so it has no time
    finally:
        for leaf, grad in grads.items():
            leaf.grad = grad
        for buffer, values in buffers.items():
            np.copyto(buffer.array, values)
    return seconds


def _measure_min_seconds(function: Callable[[], Any]) -> float:
    function()
    times: list[float] = []
    end = time.perf_counter() + TIMING_SECONDS
    while (start := time.perf_counter()) < end or len(times) < 3:
        function()
        times.append(time.perf_counter() - start)
    return min(times)
