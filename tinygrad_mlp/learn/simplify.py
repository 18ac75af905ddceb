"""Algebraic simplification, such as `1 * x` to `x`, and `a / n - b / n` to `(a - b) / n`.

No rule here differentiates: the derivatives come from the traced gradient rules.
"""

import math
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from .. import ops
from ..core import Op, OpKind
from .expressions import Expression as Expr
from .names import find_layer_scope
from .numpy_printer import Code

ARITHMETIC_OPS = frozenset((ops.add, ops.sub, ops.mul, ops.div, ops.pow, ops.neg))


def simplify_expressions(exprs: Iterable[Expr], leaves: Container[Expr] = ()) -> dict[Expr, Expr]:
    """Map each of `exprs`, sorted inputs first, to its simplest form. `leaves` become opaque."""
    simplifier, simplified = _Simplifier(), dict[Any, Any]()
    for expr in exprs:
        if expr.op is None or expr in leaves:
            simplified[expr] = replace(expr, op=None, inputs=[]) if expr.op else expr
        else:
            inputs = [simplified.get(operand, operand) for operand in expr.inputs]
            simplified[expr] = simplifier.simplify(replace(expr, inputs=inputs))
    return simplified


def _get_shape(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def _has_op(value: Any, op: Op) -> bool:
    return isinstance(value, Expr) and value.op is op


def _get_number(value: Any) -> Any:
    """Return `value` if it is a number, or the number that fills it, and otherwise None."""
    value = value.options["value"] if _has_op(value, ops.full) else value
    return value if isinstance(value, int | float) else None


def _is_local(value: Any, op: Op, expr: Expr) -> bool:
    """Whether `value` is an `op` from the backward pass of the layer of `expr`."""
    if not (_has_op(value, op) and value.is_backward and isinstance(value.inputs[0], Expr)):
        return False
    layer = find_layer_scope(expr.scope)
    return layer is not None and layer is find_layer_scope(value.scope)


class _Simplifier:
    """Each rule returns a candidate, which is accepted if it preserves the shape and dtype."""

    def __init__(self) -> None:
        self._interned: dict[Any, Expr] = {}

    def simplify(self, expr: Expr) -> Expr:
        """Return the simplest form of `expr`. Results are interned, so rules can use `is`."""
        for rule in (
            self._remove_identity,
            self._remove_flattening,
            self._fold_constants,
            self._defer_broadcast,
            self._reduce_arithmetic,
            self._combine_coefficients,
            self._hoist_factors,
            self._merge_selections,
            self._simplify_one_hot,
        ):
            new = rule(expr)
            if isinstance(new, Expr) and (new.shape, new.dtype) == (expr.shape, expr.dtype):
                return new
        if expr.op and expr.op.kind is OpKind.RANDOM:
            return expr
        options = [id(v) if isinstance(v, np.ndarray) else repr(v) for v in expr.options.values()]
        return self._interned.setdefault((expr.op, expr.dtype, *expr.inputs, *options), expr)

    def _build(self, expr: Expr, op: Op, *inputs: Any, **options: Any) -> Expr:
        """Return `op(*inputs)`, simplified, with the dtype and scope of `expr`."""
        is_elementwise = op in ARITHMETIC_OPS or op is ops.where
        shape = np.broadcast_shapes(*map(_get_shape, inputs)) if is_elementwise else expr.shape
        return self.simplify(replace(expr, op=op, inputs=[*inputs], options=options, shape=shape))

    def _to_expression(self, expr: Expr, value: Any, full: Expr | None = None) -> Expr:
        """Convert a number to the dtype of `expr` and the shape of the constant `full`, or ()."""
        if isinstance(value, Expr):
            return value
        shape = full.options["shape"] if full else ()
        expr = replace(expr, shape=_get_shape(full))
        return self._build(expr, ops.full, shape=shape, value=value, dtype=expr.dtype)

    def _remove_identity(self, expr: Expr) -> Any:
        match expr:
            case Expr(ops.copy | ops.check_range | ops.reshape | ops.expand, [x]):
                return x
            case Expr(ops.where, [_, a, b]) if a is b:
                return a
            case Expr(ops.permute, [Expr(ops.permute, [x], {"dims": inner})], {"dims": outer}):
                order = [inner[dim] for dim in outer]
                return x if order == sorted(order) else None
            case Expr(ops.permute, [Expr(ops.matmul, [Expr(ops.permute, [a], options), b])]):
                if options == expr.options == {"dims": (1, 0)}:  # (a.T @ b).T is b.T @ a
                    b = self._build(replace(expr, shape=b.shape[::-1]), ops.permute, b, **options)
                    return self._build(expr, ops.matmul, b, a)
        return None

    def _remove_flattening(self, expr: Expr) -> Any:
        match expr:
            case Expr(ops.reshape, [Expr(ops.linear | ops.matmul as op, [rows, *others])]):
                # A product applies to the last dim, so the others need not be flattened for it.
                if _has_op(rows, ops.reshape) and len(rows.shape) == len(others[0].shape) == 2:
                    if (x := rows.inputs[0]).shape[:-1] == expr.shape[:-1] and len(x.shape) > 2:
                        return self._build(expr, op, x, *others)
        return None

    def _fold_constants(self, expr: Expr) -> Any:
        full = next((operand for operand in expr.inputs if _has_op(operand, ops.full)), None)
        if full is None:
            return None
        op, is_first, value = expr.op, expr.inputs[0] is full, full.options["value"]
        if op is ops.where and is_first:
            return self._to_expression(expr, expr.inputs[1 if value else 2], full)
        if op is ops.copy and isinstance(value, bool):
            return self._to_expression(expr, int(value), full)
        if op is ops.sum and value == 1 and not expr.shape:
            sizes = [size for size in full.options["shape"] if size != 1]
            is_fixed = all(isinstance(size, int) for size in sizes)
            count = math.prod(sizes) if is_fixed else Code(" * ".join(f"({s})" for s in sizes))
            return self._to_expression(expr, count)
        if value == 0 and (op in (ops.mul, ops.neg) or (op is ops.div and is_first)):
            return full
        if value == 0 and (op is ops.add or (op is ops.sub and not is_first)):
            return expr.inputs[is_first]
        return None

    def _defer_broadcast(self, expr: Expr) -> Any:
        """NumPy broadcasts implicitly, so an expand is removed or moved after its consumer."""
        match expr:
            case Expr(ops.reshape | ops.expand as op, [Expr(ops.expand, [x])], options):
                if op is ops.expand or not x.shape:
                    return self._build(expr, ops.expand, x, **options)
            case Expr(Op() as op, operands) if op in ARITHMETIC_OPS or op is ops.where:
                if expanded := next((v for v in operands if _has_op(v, ops.expand)), None):
                    inputs = [v.inputs[0] if _has_op(v, ops.expand) else v for v in operands]
                    if np.broadcast_shapes(*map(_get_shape, inputs)) == expr.shape:
                        return self._build(expr, op, *inputs)
                    if expanded.shape == expr.shape:
                        result = self._build(expr, op, *inputs)
                        return self._build(expr, ops.expand, result, **expanded.options)
        return None

    def _reduce_arithmetic(self, expr: Expr) -> Any:
        match expr.op, *expr.inputs:
            case ops.neg, Expr(ops.neg, [x]):
                return x
            case ops.div | ops.pow, a, b if _get_number(b) == 1:
                return a
            case ops.add | ops.mul as op, a, b if a is b:
                return self._build(expr, *((ops.mul, 2, a) if op is ops.add else (ops.pow, a, 2)))
            case ops.sub, a, Expr(ops.neg, [b]):
                return self._build(expr, ops.add, a, b)
            case (ops.add, a, Expr(ops.neg, [b])) | (ops.add, Expr(ops.neg, [b]), a):
                return self._build(expr, ops.sub, a, b)
        for factors in (expr.inputs, expr.inputs[::-1]) if expr.op is ops.mul else ():
            match factors:
                case a, b if _get_number(a) == 1:
                    return self._to_expression(expr, b)
                case Expr(ops.div, [one, divisor]), b if _get_number(one) == 1:
                    return self._build(expr, ops.div, b, divisor)
                case a, Expr(ops.div, [Expr() as b, divisor]) if not isinstance(a, Expr):
                    return self._build(expr, ops.div, self._build(expr, ops.mul, a, b), divisor)
        match expr:
            case Expr(ops.mul, [Expr() as x, number]) if not isinstance(number, Expr):
                return self._build(expr, ops.mul, number, x)
        return None

    def _combine_coefficients(self, expr: Expr) -> Any:
        """`0.5 * (2 * x)` and `2 * x / 2` are `x`, and `a + x + x` is `a + 2 * x`."""
        match expr.op, *expr.inputs:
            case ops.add | ops.sub as op, Expr() as a, Expr() as b if _is_local(a, op, expr):
                if a.inputs[1] is b:
                    return self._build(expr, op, a.inputs[0], self._build(expr, ops.mul, 2, b))
            case ops.sub, Expr() as a, b if _is_local(a, ops.neg, expr):
                return self._build(expr, ops.neg, self._build(expr, ops.add, a.inputs[0], b))
            case ops.mul, a, Expr(ops.mul, [int() | float() as factor, x], is_backward=True):
                return x if factor * (_get_number(a) or 0) == 1 else None
            case ops.div, Expr(ops.mul, [int() | float() as factor, x], is_backward=True), b:
                return x if factor == _get_number(b) else None
        return None

    def _hoist_factors(self, expr: Expr) -> Any:
        """Move a negation or a `/ n` out of products and sums, so that factors can combine."""
        op, inputs = expr.op, expr.inputs

        def get_divisor(value: Any) -> Any:
            is_scaled = _is_local(value, ops.div, expr) and not _get_shape(value.inputs[1])
            return value.inputs[1] if is_scaled else None

        if op in (ops.add, ops.sub):
            left, right = map(get_divisor, inputs)
            if left is not None and left == right:
                numerator = self._build(expr, op, *(operand.inputs[0] for operand in inputs))
                return self._build(expr, ops.div, numerator, left)
        indices = [0, 1] if op is ops.mul else [0] if op in (ops.div, ops.sum) else []
        if op is ops.where:
            indices = [index for index in (1, 2) if _get_number(inputs[3 - index]) == 0]
        for index in indices:
            is_negated = _is_local(inputs[index], ops.neg, expr)
            # Two scalar divisors would be swapped indefinitely.
            is_scalar_division = op is ops.div and not _get_shape(inputs[1])
            divisor = None if is_scalar_division else get_divisor(inputs[index])
            if is_negated or divisor is not None:
                stripped = [*inputs[:index], inputs[index].inputs[0], *inputs[index + 1 :]]
                x = self.simplify(replace(expr, inputs=stripped))
                return self._build(expr, *((ops.neg, x) if is_negated else (ops.div, x, divisor)))
        return None

    def _merge_selections(self, expr: Expr) -> Any:
        """`where(c, a, b) + where(c, 0, d)` is `where(c, a, b + d)`, with or without a `- y`."""
        if expr.op not in (ops.add, ops.sub) or not _is_local(expr.inputs[1], ops.where, expr):
            return None
        op, (first, right) = expr.op, expr.inputs
        left = first.inputs[0] if _is_local(first, ops.sub, expr) else first
        if not _is_local(left, ops.where, expr) or left.inputs[0] is not right.inputs[0]:
            return None
        branches = []
        for a, b in zip(left.inputs[1:], right.inputs[1:]):
            a, b = self._to_expression(expr, a), self._to_expression(expr, b)
            is_negation = op is ops.sub and _get_number(a) == 0
            branches.append(self._build(expr, *((ops.neg, b) if is_negation else (op, a, b))))
        merged = self._build(expr, ops.where, right.inputs[0], *branches)
        return merged if left is first else self._build(expr, ops.sub, merged, first.inputs[1])

    def _simplify_one_hot(self, expr: Expr) -> Any:
        """`where(c, 1, 0)` is `c`, and each row of a one-hot mask sums to 1."""
        match expr:
            case Expr(ops.where, [mask, a, b]) if (_get_number(a), _get_number(b)) == (1, 0):
                expr = replace(expr, shape=mask.shape)
                return self._build(expr, ops.copy, mask, dtype=expr.dtype)
            case Expr(ops.sum, [Expr(ops.copy, [Expr(_, [labels, _], is_one_hot=True)])]):
                if expr.options == {"dims": (1,), "keepdim": True}:
                    shape = labels.options.get("shape", labels.shape)
                    return self._build(expr, ops.expand, self._to_expression(expr, 1), shape=shape)
        return None
