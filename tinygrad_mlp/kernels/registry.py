"""The ops that have kernels, and the keys that name kernels. A key is `(family, *parameters)`.

A "map" kernel computes one `Expression`: an op's name, then a leaf for each input that says how it
is read. VECTOR is contiguous along a row, SCALAR is one value per row, and UNIFORM is one value.

A "fused" kernel is generated for a hot program, and computes a sequence of `Step`s: an op's name,
then the index of each argument among the kernel's inputs followed by the results of its steps.
"""

from typing import Any, NamedTuple

Expression = tuple[str, ...]
Step = tuple[Any, ...]
KernelKey = tuple[Any, ...]


class KernelCall(NamedTuple):
    """One of the calls of a `("sequence", calls)` kernel, whose own operands are whole buffers."""

    kernel: KernelKey
    fields: tuple[int, ...]  # the leading words of its instruction, with zeros for the addresses
    operands: tuple[tuple[int, int, int], ...]  # operand index, buffer index and byte offset


UNARY_OPS = (
    "copy", "neg", "abs", "sign", "floor", "round", "relu", "square", "sqrt",
    "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf",
)  # fmt: skip
COMPUTE_BOUND_OPS = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf")
COMPARISON_OPS = ("eq", "ne", "lt", "le")
COMMUTATIVE_OPS = ("add", "mul", "maximum", "minimum", "eq", "ne")
BINARY_OPS = (*COMMUTATIVE_OPS, "sub", "div", "pow", "lt", "le")
ARITY = dict.fromkeys(UNARY_OPS, 1) | dict.fromkeys(BINARY_OPS, 2) | {"where": 3}

VECTOR, SCALAR, UNIFORM = "v", "s", "u"
MASK = "m"  # a vector of NumPy bools; the engine stores its own bools as floats

# Other dtypes run one element at a time: integers, and the float64 scalars of a float32 program,
# such as an optimizer's step count.
_INTEGER_OPS = (
    "add",
    "sub",
    "mul",
    "neg",
    "square",
    "maximum",
    "minimum",
    *COMPARISON_OPS,
    "where",
)
SCALAR_OPS = {
    "int64": _INTEGER_OPS,
    "float64": (*_INTEGER_OPS, "div", "pow", "sqrt", "sign", "abs"),
}
