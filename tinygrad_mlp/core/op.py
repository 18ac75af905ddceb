"""The record that defines an operation."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any, Literal

type Rule = Callable[..., Any]

# An EFFECT writes to its first input, and a RANDOM op advances its `generator` option.
OpKind = Enum("OpKind", "ELEMENTWISE REDUCTION VIEW CONTRACTION EFFECT RANDOM OTHER")


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """An operation: its name, its forward on NumPy arrays, and its gradient on Tensors.

    A gradient rule is called as `rule(grad, out, *inputs, **options)`, where `grad` is the
    gradient of the output. It holds only calculus: the backward pass undoes broadcasting and sums
    over paths. Because a rule is written in Tensor operations, it can be differentiated again.

    >>> import numpy as np, tinygrad_mlp as tg
    >>> sinh = tg.Op("sinh", np.sinh, grad=lambda grad, out, x: grad * (1 + out * out).sqrt())
    >>> x = tg.tensor(0.0, requires_grad=True)
    >>> tg.autograd.grad(tg.apply(sinh, x), x)
    (tensor(1.),)

    Attributes:
        name: the name in errors and printed programs.
        forward: `forward(*arrays, **options)`, a pure function.
        grad: one rule for each input; or a single rule, which returns one gradient for a single
            input and a list for several; or None if the result has no gradient.
        promote: "common" first converts the inputs to one dtype, and "float" to one float dtype.
        view: whether the result may share the first input's memory. It implies `OpKind.VIEW`.
        kernel: a faster forward for large arrays, which returns None where it does not apply.
        kernel_from: the number of elements in the first input from which `kernel` is tried.
        kind: the family of ops, which supplies the default shape rule.
        shape: `shape(*input_shapes, **options)`, the shape rule if it differs from the default.
    """

    name: str
    forward: Callable[..., Any]
    grad: Rule | tuple[Rule | None, ...] | None = None
    promote: Literal["common", "float"] | None = None
    view: bool = False
    kernel: Callable[..., Any] | None = None
    kernel_from: int = 2**15
    _: KW_ONLY
    kind: OpKind = OpKind.OTHER
    shape: Rule | None = None

    def __post_init__(self) -> None:
        if self.view:
            object.__setattr__(self, "kind", OpKind.VIEW)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"
