"""Removing from generated source the special cases that a textbook's loss does not have.

PyTorch's losses ignore the label -100 and clamp logarithms. If a batch triggers neither guard, the
source omits them and states the assumption in a comment.
"""

import numpy as np

from .. import ops
from .expressions import Expression
from .names import list_scopes

_VALID_LABELS = "every label is a class number"
# For each loss: the comparison in its guard, the usual result, and the assumption that implies it.
_GUARDS = {
    "cross_entropy": (ops.ne, True, _VALID_LABELS),
    "nll_loss": (ops.ne, True, _VALID_LABELS),
    "binary_cross_entropy": (ops.lt, False, "no probability is rounded to 0 or 1"),
}


def _find_guards(expressions: list[Expression]) -> dict[Expression, tuple[bool, str]]:
    guards = {}
    for guard in expressions:
        if guard.op not in (ops.ne, ops.lt) or isinstance(limit := guard.inputs[1], Expression):
            continue
        for owner, _ in list_scopes(guard.scope):
            if isinstance(owner, str) and owner in _GUARDS:
                op, usual_result, assumption = _GUARDS[owner]
                # An `ignore_index` that is a valid class is likely to occur, so its guard stays.
                if guard.op is op and (op is ops.lt or limit < 0):
                    guards[guard] = usual_result, assumption
    return guards


def find_assumptions(expressions: list[Expression]) -> list[str]:
    """Return the assumptions for other batches. There are none if this batch triggered a guard."""
    guards = _find_guards(expressions)
    if any(np.any(guard.array != usual_result) for guard, (usual_result, _) in guards.items()):
        return []
    return sorted({assumption for _, assumption in guards.values()})


def remove_guards(expressions: list[Expression]) -> None:
    """Replace the comparison of each guard by its usual result."""
    for guard, (usual_result, assumption) in _find_guards(expressions).items():
        for other in expressions if assumption == _VALID_LABELS else ():
            other.is_one_hot |= other.op is ops.eq and other.inputs[0] is guard.inputs[0]
        guard.op, guard.inputs = ops.full, []
        guard.options = {"shape": guard.shape, "value": usual_result, "dtype": guard.dtype}
