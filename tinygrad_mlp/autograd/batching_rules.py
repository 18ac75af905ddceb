"""Batching rules: how to compute an op for all examples of a batch at once.

A rule is called as `rule(op, batch_size, *operands, **options)`. An operand is a `Batch`, or a
value that all examples share. The result has the batch in dim 0.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import ops
from ..core import Op, OpKind, thread_state
from ..ops import special

type Shape = tuple[int, ...]


class BatchedArray:
    """The `.array` of a tensor inside `vmap`. It has the shape of one example.

    Attributes:
        examples: all examples, along dim 0. Under nested `vmap`s it is itself a BatchedArray.
        owner: the interpreter of the `vmap` that it belongs to.
    """

    def __init__(self, examples: Any, owner: Any) -> None:
        self.examples, self.owner = examples, owner
        self.shape, self.dtype, self.ndim = examples.shape[1:], examples.dtype, examples.ndim - 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> Shape:
        return self.examples.strides[1:]

    def repeat_for_batch(self, array: np.ndarray) -> Any:
        """A writable copy of `array` for each example, at every level that this array has."""
        examples = run_op(ops.expand, array, shape=(self.examples.shape[0], *array.shape))
        if type(self.examples) is BatchedArray:
            return BatchedArray(self.examples.repeat_for_batch(examples), self.owner)
        return BatchedArray(run_op(ops.copy, examples, dtype=array.dtype), self.owner)

    def __getattr__(self, name: str) -> Any:
        if name in ("base", "flags", "itemsize", "nbytes"):
            return getattr(self.examples, name)
        if name.startswith("__"):
            raise AttributeError(name)
        return self.__array__()

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            "A tensor inside vmap has one value for each example, so Python cannot read it (with "
            ".item(), `if`, print, a bool mask or NumPy) and it is invalid after vmap returns. "
            "Use tensor operations such as where, or return the tensor from the function."
        )

    __eq__ = __ne__ = __bool__ = __getitem__ = __array__  # the defaults would ignore the values


class Batch:
    """An operand of a rule that differs between the `examples` of the running `vmap`."""

    def __init__(self, examples: Any) -> None:
        self.examples, self.shape, self.ndim = examples, examples.shape[1:], examples.ndim - 1


def run_op(op: Op, *arrays: Any, **options: Any) -> Any:
    """Compute `op` on arrays, with the current interpreter."""
    return thread_state.interpreter.compute(op, list(arrays), options)


def _reshape(array: Any, *shape: int) -> Any:
    return array if array.shape == shape else run_op(ops.reshape, array, shape=shape)


def _transpose(array: Any) -> Any:
    return run_op(ops.permute, array, dims=(*range(array.ndim - 2), array.ndim - 1, array.ndim - 2))


def _align(operand: Any, ndim: int) -> Any:
    """`operand`, shaped to broadcast against a batch whose examples have `ndim` dims."""
    if type(operand) is not Batch:
        return operand
    shape = ((1,) * ndim + operand.shape)[operand.ndim :]
    return _reshape(operand.examples, operand.examples.shape[0], *shape)


def _expand(operand: Any, batch_size: int) -> Any:
    """The examples of `operand`, which is repeated if they share it."""
    if type(operand) is Batch:
        return operand.examples
    return run_op(ops.expand, operand, shape=(batch_size, *operand.shape))


def _get_max_ndim(operands: Any) -> int:
    return max(getattr(operand, "ndim", 0) for operand in operands)


def _shift_dims(dims: Any) -> Any:
    return dims + (dims >= 0) if isinstance(dims, int) else tuple(map(_shift_dims, dims))


def batch_by_loop(op: Op, batch_size: int, *operands: Any, **options: Any) -> Any:
    """The rule of any op that has no other: one call for each example."""
    results = []
    for index in range(batch_size):
        arrays = [
            run_op(ops.slice, x.examples, key=(index, ...)) if type(x) is Batch else x
            for x in operands
        ]
        result = run_op(op, *arrays, **options)
        results.append(_reshape(result, 1, *result.shape))
    return run_op(ops.cat, *results, dim=0)


def _batch_elementwise(op: Op, batch_size: int, *operands: Any, **options: Any) -> Any:
    ndim = _get_max_ndim(operands)
    return run_op(op, *[_align(operand, ndim) for operand in operands], **options)


def _batch_along_dims(op: Op, batch_size: int, *operands: Any, **options: Any) -> Any:
    """For an op that acts on the dims in its `dim` or `dims` option, or on trailing dims."""
    options |= {name: _shift_dims(options[name]) for name in ("dim", "dims") if name in options}
    return run_op(op, *[_expand(operand, batch_size) for operand in operands], **options)


def _batch_argmax(op: Op, batch_size: int, x: Batch, dim: int | None, keepdim: bool) -> Any:
    if dim is not None and x.ndim:
        return _batch_along_dims(op, batch_size, x, dim=dim, keepdim=keepdim)
    rows = _reshape(x.examples, batch_size, math.prod(x.shape))
    return _reshape(run_op(op, rows, dim=1, keepdim=False), batch_size, *[1] * (x.ndim * keepdim))


def _batch_reshape(op: Op, batch_size: int, x: Batch, shape: Shape) -> Any:
    examples = _align(x, len(shape)) if op is ops.expand else x.examples
    return run_op(op, examples, shape=(batch_size, *shape))


def _batch_permute(op: Op, batch_size: int, x: Batch, dims: Shape) -> Any:
    return run_op(op, x.examples, dims=(0, *_shift_dims(dims)))


def _batch_slice(op: Op, batch_size: int, x: Any, *values: Any, key: tuple[Any, ...]) -> Any:
    ndim = len(ops.infer_shape(ops.slice, [x.shape], {"key": key}) or ()) if values else 0
    aligned = [_align(value, ndim) for value in values]
    return run_op(op, _expand(x, batch_size), *aligned, key=(slice(None), *key))


def _batch_indices(batch_size: int, indices: Any) -> list[Any]:
    """`indices`, after an index that selects each example."""
    ndim = _get_max_ndim(indices)
    example_index = np.arange(batch_size).reshape(batch_size, *[1] * ndim)
    return [example_index, *(_align(index, ndim) for index in indices)]


def _batch_take(op: Op, batch_size: int, x: Any, *indices: Any) -> Any:
    all_indices = _batch_indices(batch_size, indices)
    arrays = [x.examples, *all_indices] if type(x) is Batch else [x, *all_indices[1:]]
    result = run_op(ops.take, *arrays)
    # `select` promises a view. This is a copy, so it is made read-only: a write would be lost.
    return run_op(ops.expand, result, shape=result.shape) if op is ops.select else result


def _batch_select(op: Op, batch_size: int, x: Any, index: Any) -> Any:
    if type(index) is Batch or type(index) is BatchedArray:
        return _batch_take(op, batch_size, x, index)
    swap = (1, 0, *range(2, x.ndim + 1))
    return run_op(op, run_op(ops.permute, x.examples, dims=swap), index)


def _batch_scatter_add(op: Op, batch_size: int, values: Any, *indices: Any, shape: Shape) -> Any:
    values = _align(values, _get_max_ndim(indices) + len(shape) - len(indices))
    return run_op(op, values, *_batch_indices(batch_size, indices), shape=(batch_size, *shape))


def _batch_put(op: Op, batch_size: int, x: Any, values: Any, *indices: Any, **options: Any) -> Any:
    """For `put`, and for the effects, which have the same inputs."""
    if op.kind is OpKind.EFFECT and type(x) is not Batch:
        raise RuntimeError(
            "vmap: values that differ between examples are written in place to a tensor that all "
            "examples share. Write x = x + y in place of x += y, or create x with zeros_like of a "
            "batched tensor. For BatchNorm, call eval() or set track_running_stats=False."
        )
    ndim = x.ndim + (_get_max_ndim(indices) - len(indices) if indices else 0)
    all_indices = _batch_indices(batch_size, indices) if indices else ()
    return run_op(op, _expand(x, batch_size), _align(values, ndim), *all_indices, **options)


def _batch_product(op: Op, batch_size: int, x: Any, y: Any, *bias: Any) -> Any:
    """For `matmul` and `linear`. With a shared matrix, all examples form one larger product."""
    if type(x) is Batch and y.ndim == 2 and Batch not in map(type, (y, *bias)):
        *row_shape, width = x.examples.shape
        rows = run_op(op, _reshape(x.examples, math.prod(row_shape), width), y, *bias)
        return _reshape(rows, *row_shape, rows.shape[1])
    if op is ops.linear:
        product = run_op(ops.matmul, _align(x, 2), _transpose(_align(y, 2)))
        return run_op(ops.add, product, _align(bias[0], 2))
    if type(x) is not Batch and x.ndim == 2:
        y_transposed = Batch(_transpose(y.examples))
        return _transpose(_batch_product(op, batch_size, y_transposed, _transpose(x)))
    return _batch_elementwise(ops.mul if x.shape[-1] == 1 else op, batch_size, x, y)


type BatchingRule = Callable[..., Any]

_DIM_OPS = (
    *(ops.prod, special.product_of_others, special.recurrence, ops.cumsum, ops.cumprod),
    *(ops.argsort, ops.argpartition, ops.cat, ops.diagonal, ops.check_range),
)
_RULES: dict[Op | OpKind, BatchingRule] = {
    OpKind.ELEMENTWISE: _batch_elementwise,
    OpKind.EFFECT: _batch_put,
    **dict.fromkeys(_DIM_OPS, _batch_along_dims),
    ops.argmax: _batch_argmax,
    ops.reshape: _batch_reshape,
    ops.expand: _batch_reshape,
    ops.permute: _batch_permute,
    ops.slice: _batch_slice,
    ops.with_slice: _batch_slice,
    ops.take: _batch_take,
    ops.select: _batch_select,
    ops.scatter_add: _batch_scatter_add,
    ops.put: _batch_put,
    ops.matmul: _batch_product,
    ops.linear: _batch_product,
}


def get_batching_rule(op: Op) -> BatchingRule:
    """The rule of `op`, or else the default for its kind, or else the loop."""
    if op.kind is OpKind.REDUCTION and op.shape is None:  # its options are `dims` and `keepdim`
        return _batch_along_dims
    return _RULES.get(op) or _RULES.get(op.kind, batch_by_loop)
