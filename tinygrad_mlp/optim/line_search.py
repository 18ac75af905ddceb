"""A line search for the strong Wolfe conditions (Nocedal and Wright, chapter 3).

The conditions are a sufficient decrease of the loss, and a reduced magnitude of its directional
derivative (the curvature condition).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_DECREASE_FACTOR, _CURVATURE_FACTOR = 1e-4, 0.9


class LinePoint(NamedTuple):
    """An evaluation on the search line. Its NumPy scalars round in the parameters' dtype."""

    step_size: Any
    loss: float
    slope: Any
    grad: np.ndarray


def search_strong_wolfe(
    evaluate: Callable[[Any], LinePoint],
    start: LinePoint,
    step_size: Any,
    max_iterations: int,
    tolerance: float,
) -> LinePoint:
    """Return a point that satisfies the conditions relative to `start`, or the best one found.

    Calls `evaluate` at `step_size`, and then at most `max_iterations` more times. Stops when the
    bracket is narrower than `tolerance`.
    """

    def violates_decrease(point: LinePoint) -> bool:
        return point.loss > start.loss + _DECREASE_FACTOR * point.step_size * start.slope

    def satisfies_curvature(point: LinePoint) -> bool:
        return abs(point.slope) <= -_CURVATURE_FACTOR * start.slope

    # Bracketing phase: increase the step until the last two points enclose an acceptable one.
    previous, current = start, evaluate(step_size)
    for iteration in range(max_iterations):
        if violates_decrease(current) or (iteration > 1 and current.loss >= previous.loss):
            break
        if satisfies_curvature(current):
            return current
        if current.slope >= 0:
            break
        lower = current.step_size + 0.01 * (current.step_size - previous.step_size)
        step_size = _minimize_cubic(previous, current, lower, current.step_size * 10)
        previous, current = current, evaluate(step_size)
    else:
        return start if start.loss <= current.loss else current

    # Zoom phase. A trial step may be close to an end of the bracket, but not twice in a row.
    bracket, was_near_end = [previous, current], False
    best_index = int(not previous.loss <= current.loss)
    for _ in range(max_iterations - iteration):
        left, right = sorted(end.step_size for end in bracket)
        if right - left < tolerance:
            break
        step_size = _minimize_cubic(bracket[0], bracket[1], left, right)
        margin = 0.1 * (right - left)
        is_near_end = min(right - step_size, step_size - left) < margin
        if is_near_end and (was_near_end or not left < step_size < right):
            step_size = right - margin if right - step_size < step_size - left else left + margin
            is_near_end = False
        point, was_near_end = evaluate(step_size), is_near_end
        if violates_decrease(point) or point.loss >= bracket[best_index].loss:
            bracket[1 - best_index] = point
            best_index = int(not bracket[0].loss <= bracket[1].loss)
        elif satisfies_curvature(point):
            return point
        else:
            if (
                point.slope * (bracket[1 - best_index].step_size - bracket[best_index].step_size)
                >= 0
            ):
                bracket[1 - best_index] = bracket[best_index]
            bracket[best_index] = point
    return bracket[best_index]


@np.errstate(all="ignore")
def _minimize_cubic(a: LinePoint, b: LinePoint, lower: Any, upper: Any) -> Any:
    """Return the minimizer in `[lower, upper]` of the cubic that interpolates `a` and `b`."""
    a, b = (a, b) if a.step_size <= b.step_size else (b, a)
    d1 = (
        a.slope
        + b.slope
        - np.divide(3 * (a.loss - b.loss), a.step_size - b.step_size, dtype=a.grad.dtype)
    )
    d2 = np.sqrt(d1 * d1 - a.slope * b.slope)
    minimizer = b.step_size - (b.step_size - a.step_size) * (
        (b.slope + d2 - d1) / (b.slope - a.slope + 2 * d2)
    )
    return (lower + upper) / 2 if np.isnan(minimizer) else min(max(minimizer, lower), upper)
