"""The primitive operations. Everything else in the library is a plain function of these."""

# ruff: noqa: F401
import sys

from ..core import Op, OpKind
from .effects import update, write
from .elementwise import (
    abs,
    add,
    copy,
    cos,
    div,
    eq,
    erf,
    exp,
    expm1,
    floor,
    le,
    log,
    log1p,
    lt,
    maximum,
    minimum,
    mul,
    ne,
    neg,
    pow,
    relu,
    round,
    sigmoid,
    sign,
    sin,
    sqrt,
    sub,
    tanh,
    where,
)
from .gamma import lgamma, polygamma
from .indexing import check_range, put, scatter_add, select, slice, take, with_slice
from .movement import cat, diagonal, embed_diagonal, expand, full, permute, reshape
from .reduction import amax, argmax, linear, matmul, sum
from .shape_rules import broadcast_shapes, infer_shape
from .special import (
    acos,
    acosh,
    argpartition,
    argsort,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise,
    cumprod,
    cumsum,
    floor_divide,
    fmod,
    log2,
    log10,
    prod,
    remainder,
)

# The pure ops, for which the tests check gradients, shape rules and the engine.
PRIMITIVES: tuple[Op, ...] = tuple(
    op
    for name in list(globals())
    # Attribute access, unlike `globals()`, resolves the names under `-X lazy_imports=all`.
    if isinstance(op := getattr(sys.modules[__name__], name), Op) and op.kind is not OpKind.EFFECT
)
