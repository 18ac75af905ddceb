"""Shape rules: the shape of an op's result from the shapes of its inputs.

Rules use only arithmetic on sizes, so a size may be a subclass of `int` that carries a formula.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from ..core import Op, OpKind

type Shape = tuple[int, ...]


def infer_shape(op: Op, shapes: Sequence[Shape], options: dict[str, Any]) -> Shape | None:
    """The shape of the result of `op`, or None if it has no rule. A number has the shape `()`."""
    rule = op.shape or _DEFAULT_RULES.get(op.kind)
    return tuple(rule(*shapes, **options)) if rule else None


def broadcast_shapes(*shapes: Shape, **options: Any) -> Shape:
    """The shape that `shapes` broadcast to. Raises ValueError if they are incompatible."""
    if len(shapes) == 1:
        return tuple(shapes[0])
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        result.append(next((size for size in sizes if size != 1), sizes[0]))
        if any(size not in (1, result[-1]) for size in sizes):
            raise ValueError(f"The shapes {shapes} do not broadcast.")
    return tuple(result[::-1])


def infer_reduction_shape(x: Shape, dims: Sequence[int], keepdim: bool) -> Shape:
    return tuple(1 if d in dims else size for d, size in enumerate(x) if keepdim or d not in dims)


def get_first_shape(x: Shape, *others: Shape, **options: Any) -> Shape:
    return x


_DEFAULT_RULES: dict[OpKind, Any] = {
    OpKind.ELEMENTWISE: broadcast_shapes,
    OpKind.REDUCTION: infer_reduction_shape,
    OpKind.CONTRACTION: lambda x, y: (*broadcast_shapes(x[:-2], y[:-2]), x[-2], y[-1]),
    OpKind.EFFECT: get_first_shape,
    OpKind.RANDOM: lambda shape, **options: shape,
}
