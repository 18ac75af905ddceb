"""For each op, how to keep padding rows out of its result. `row_padding` defines the terms."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..core import Interpreter, Op, OpKind
from ..errors import TraceError
from .ir import BUILTIN_OPS

type RowDims = set[int]  # negative indices, so that broadcasting preserves them

_INTEGER_CHECKED_OPS = (ops.floor_divide, ops.fmod, ops.pow, ops.remainder)  # padding could raise
_ALONG_DIM_OPS = (ops.argpartition, ops.argsort, ops.cat, ops.cumprod, ops.cumsum)


class RowCountError(TraceError):
    """The trace must be specialized on the row count. The message gives the reason."""


class RowMasker(NamedTuple):
    """Inserts masks through `interpreter`.

    Attributes:
        mask: True for the rows that are not padding.
        is_row_index: whether an array is the constant `arange(capacity)`, in any shape.
    """

    interpreter: Interpreter
    mask: np.ndarray
    is_row_index: Callable[[np.ndarray], bool]

    def mask_operands(
        self,
        op: Op,
        operands: list[Any],
        row_dims: list[RowDims],
        options: dict[str, Any],
        shape_dims: RowDims,
    ) -> list[Any]:
        """Return the operands with which `op` ignores padding, or raise RowCountError.

        `row_dims` are those of `operands`, and `shape_dims` those of the option `shape`.
        """
        if op in (ops.expand, ops.full, ops.permute) or (op is ops.write and len(operands) == 2):
            return operands
        if op.kind is OpKind.RANDOM:
            raise RowCountError("the number of random draws depends on the row count")
        x, dims = operands[0], row_dims[0]
        if op.kind is OpKind.ELEMENTWISE or op is ops.update:
            function = options.get("function", op)
            can_raise = function in _INTEGER_CHECKED_OPS and np.result_type(*operands).kind != "f"
            if function in BUILTIN_OPS and not can_raise:
                return operands
        elif op in (ops.sum, ops.amax, ops.argmax):
            reduced = options.get("dims", [options.get("dim")])
            if None in reduced and dims != {-x.ndim}:
                raise RowCountError("a flat index of argmax depends on the row count")
            dims = dims if None in reduced else dims & {dim % x.ndim - x.ndim for dim in reduced}
            if op is ops.sum or x.dtype.kind == "b":
                return [self._fill_padding(x, dims, False)]
            if x.dtype.kind == "f" or not dims:
                return [self._fill_padding(x, dims, -math.inf)]
        elif op in (ops.matmul, ops.linear):  # both are masked, since 0 * NaN is NaN
            inner_dims = row_dims[1] & {-2 if op is ops.matmul else -1}
            masked = map(self._fill_padding, operands, (dims & {-1}, inner_dims))
            return [*masked, *operands[2:]]
        elif op is ops.check_range:
            for fill in (0, 1):
                if options["low"] <= fill <= options["high"]:
                    return [self._fill_padding(x, dims, fill)]
        elif op in (ops.take, ops.scatter_add, ops.put, ops.write):
            is_scatter = op is ops.scatter_add
            indexed = (len(options["shape"]), shape_dims) if is_scatter else (x.ndim, dims)
            return self._mask_indexing(op, operands, row_dims, *indexed)
        elif op in _ALONG_DIM_OPS:
            if options["dim"] % x.ndim - x.ndim not in dims:
                return operands
        elif op in (ops.slice, ops.with_slice):
            if _keeps_all_rows(options["key"], x.ndim, dims, self.mask.size):
                return operands
        elif op is ops.reshape and _keeps_row_dims(x.shape, dims, options["shape"], shape_dims):
            return operands
        raise RowCountError(f"{op.name} is applied across the rows")

    def _fill_padding(self, x: Any, dims: Iterable[int], fill: float = False) -> Any:
        for dim in sorted(dims):
            mask = self.mask.reshape(-1, *[1] * (-1 - dim))
            x = self.interpreter.compute(ops.where, [mask, x, x.dtype.type(fill).item()], {})
        return x

    def _mask_indexing(
        self, op: Op, operands: list[Any], row_dims: list[RowDims], ndim: int, indexed_dims: RowDims
    ) -> list[Any]:
        """Mask an op that indexes the leading dims of an array with `ndim` and `indexed_dims`."""
        start = 1 if op in (ops.take, ops.scatter_add) else 2
        result, mixed_dims = operands[:start], set().union(*row_dims[start:])
        for dim, (index, dims) in enumerate(zip(operands[start:], row_dims[start:]), -ndim):
            if dim not in indexed_dims:
                result.append(self._fill_padding(index, dims))
            elif len(dims) == 1 and self.is_row_index(index):  # padding only addresses padding
                result.append(index)
                mixed_dims -= dims
            else:  # the bounds, and the meaning of a negative index, would be the capacity's
                raise RowCountError("rows are selected by index")
        if op is ops.scatter_add:
            trailing_count = ndim - len(operands[start:])
            result[0] = self._fill_padding(result[0], [d - trailing_count for d in mixed_dims])
        elif mixed_dims and op is not ops.take:
            raise RowCountError("the rows are written by index")
        return result


def _keeps_all_rows(key: tuple[Any, ...], ndim: int, row_dims: RowDims, capacity: int) -> bool:
    """Return whether `key` selects each of `row_dims` whole and in order, for any row count."""
    parts = [part for part in key if part is not None]
    position = parts.index(...) if ... in parts else len(parts)
    before, after = parts[:position], parts[position + 1 :]
    parts = before + [slice(None)] * (ndim - len(before) - len(after)) + after
    return all(
        isinstance(part := parts[dim], slice) and part.indices(capacity) == (0, capacity, 1)
        for dim in row_dims
    )


def _keeps_row_dims(
    shape: tuple[int, ...], row_dims: RowDims, new_shape: tuple[int, ...], new_row_dims: RowDims
) -> bool:
    """Return whether a reshape only regroups the dims between the row dims."""
    if -1 in new_shape:
        dim = new_shape.index(-1)
        known_size = -math.prod(new_shape)
        new_shape = (*new_shape[:dim], math.prod(shape) // known_size, *new_shape[dim + 1 :])
        if len(new_row_dims) < len(row_dims):
            new_row_dims = new_row_dims | {dim - len(new_shape)}

    def group_sizes(shape: tuple[int, ...], row_dims: RowDims) -> list[int]:
        bounds = [0, *(len(shape) + dim + side for dim in sorted(row_dims) for side in (0, 1))]
        return [math.prod(shape[a:b]) for a, b in itertools.pairwise([*bounds, len(shape)])]

    return group_sizes(shape, row_dims) == group_sizes(new_shape, new_row_dims)
