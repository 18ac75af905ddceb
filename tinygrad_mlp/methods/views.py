"""Sizes, and views that rearrange a tensor without copying it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from .. import dtypes, ops
from ..core import apply
from ..core.annotations import Tensor
from ..size import Size
from .arguments import accept_numpy_keywords
from .grad_mode import composite

_SEQUENCE_TYPES = (tuple, list)


def normalize_dim(dim: int, ndim: int) -> int:
    """Convert `dim` to a non-negative index. A 0-d tensor is treated as having one dim."""
    count = ndim or 1
    if not -count <= dim < count:
        raise IndexError(
            f"Dimension {dim} is out of range: expected one from {-count} to {count - 1}."
        )
    return operator.index(dim) % count


class ViewMethods:
    @property
    def ndim(self: Tensor) -> int:
        return len(self.shape)

    def dim(self: Tensor) -> int:
        return len(self.shape)

    def size(self: Tensor, dim: int | None = None) -> Any:
        """The shape, or the size of `dim`."""
        return self.shape if dim is None else tuple(self.shape)[normalize_dim(dim, len(self.shape))]

    def numel(self: Tensor) -> int:
        return math.prod(self.shape)

    def stride(self: Tensor, dim: int | None = None) -> Any:
        """The strides in elements, or the stride of `dim`."""
        strides = tuple(step // self.array.itemsize for step in self.array.strides)
        return strides if dim is None else strides[normalize_dim(dim, self.ndim)]

    nelement = numel
    ndimension = dim

    def __len__(self: Tensor) -> int:
        for size in self.shape:  # faster than `Size.__getitem__`
            return size
        raise TypeError("len() of a 0-d tensor")

    def reshape(
        self: Tensor, *sizes: int | Sequence[int], shape: Sequence[int] | None = None
    ) -> Tensor:
        """The same elements in another shape, sharing memory if possible. One size may be -1."""
        return apply(ops.reshape, self, shape=Size.of(sizes, shape))

    def view(
        self: Tensor, *sizes: int | Sequence[int], size: Sequence[int] | None = None
    ) -> Tensor:
        """As `reshape`. For strides on which PyTorch raises an error, this copies."""
        if sizes and type(sizes[0]) is dtypes.dtype:
            raise NotImplementedError(
                "view(dtype) is not supported. Use .to(dtype) to convert the values, or "
                "from_numpy(tensor.numpy().view(...)) to reinterpret the bytes."
            )
        return apply(ops.reshape, self, shape=Size.of(sizes, size))

    def view_as(self: Tensor, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    reshape_as = view_as

    def expand_as(self: Tensor, other: Tensor) -> Tensor:
        return self.expand(other.shape)

    def broadcast_to(self: Tensor, size: Sequence[int]) -> Tensor:
        return self.expand(size)

    def ravel(self: Tensor) -> Tensor:
        return self.flatten()

    def unflatten(self: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Split `dim` into dims of the given `sizes`."""
        shape, axis = tuple(self.shape), normalize_dim(dim, self.ndim)
        return self.reshape(*shape[:axis], *sizes, *shape[axis + 1 :])

    def flatten(self: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """Merge the dims from `start_dim` to `end_dim` into one."""
        shape = tuple(self.shape)
        start, end = normalize_dim(start_dim, len(shape)), normalize_dim(end_dim, len(shape)) + 1
        if start >= end:
            raise RuntimeError(f"flatten: start_dim={start_dim} is after end_dim={end_dim}.")
        return self.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])

    @accept_numpy_keywords
    @composite
    def squeeze(self: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
        """Remove dims of size 1: those in `dim`, or all."""
        input_shape = tuple(self.shape)
        requested: Any = (
            range(len(input_shape))
            if dim is None
            else dim
            if isinstance(dim, _SEQUENCE_TYPES)
            else [dim]
        )
        dims = [normalize_dim(d, len(input_shape)) for d in requested]
        shape = tuple([n for d, n in enumerate(input_shape) if n != 1 or d not in dims])
        return apply(ops.reshape, self, shape=shape)

    @accept_numpy_keywords
    @composite
    def unsqueeze(self: Tensor, dim: int) -> Tensor:
        """Insert a dim of size 1 at index `dim`."""
        shape, axis = tuple(self.shape), normalize_dim(dim, len(self.shape) + 1)
        return apply(ops.reshape, self, shape=(*shape[:axis], 1, *shape[axis:]))

    def permute(
        self: Tensor, *order: int | Sequence[int], dims: Sequence[int] | None = None
    ) -> Tensor:
        """Reorder the dims: dim `i` of the result is dim `dims[i]` of this tensor."""
        requested = tuple([normalize_dim(d, len(self.shape)) for d in Size.of(order, dims)])
        return apply(ops.permute, self, dims=requested)

    @composite
    def transpose(self: Tensor, dim0: int, dim1: int) -> Tensor:
        """Swap `dim0` and `dim1`."""
        ndim = len(self.shape)
        first, second = normalize_dim(dim0, ndim), normalize_dim(dim1, ndim)
        swap = {first: second, second: first}
        return apply(ops.permute, self, dims=tuple([swap.get(d, d) for d in range(ndim)]))

    swapaxes = transpose

    @composite
    def t(self: Tensor) -> Tensor:
        """The transpose of a matrix."""
        if self.ndim > 2:
            raise RuntimeError(f"t() takes a matrix, not {self.ndim} dims. Use transpose(a, b).")
        return self.T

    @property
    def T(self: Tensor) -> Tensor:
        """The dims in reverse order."""
        return apply(ops.permute, self, dims=tuple(reversed(range(self.ndim))))

    @property
    def mT(self: Tensor) -> Tensor:
        """A view with the last two dims swapped."""
        if len(self.shape) == 2:
            return apply(ops.permute, self, dims=(1, 0))
        return self.transpose(-2, -1)

    def expand(
        self: Tensor, *sizes: int | Sequence[int], size: Sequence[int] | None = None
    ) -> Tensor:
        """Repeat dims of size 1, without copying. A size of -1 keeps that dim."""
        shape = Size.of(sizes, size)
        if -1 in shape:
            input_shape = (-1,) * (len(shape) - self.ndim) + tuple(self.shape)
            shape = tuple(old if new == -1 else new for new, old in zip(shape, input_shape))
        return apply(ops.expand, self, shape=shape)

    def narrow(self: Tensor, dim: int, start: int, length: int) -> Tensor:
        """`length` entries of `dim`, from `start`."""
        size = self.size(dim)
        first = start + size if start < 0 else start
        if not 0 <= first <= first + length <= size:
            raise RuntimeError(f"narrow: {length} entries from {start} do not fit in {size}.")
        key_slice = slice(*Size.of((first, first + length)))
        return apply(
            ops.slice, self, key=(*[slice(None)] * normalize_dim(dim, self.ndim), key_slice, ...)
        )

    def is_contiguous(self: Tensor) -> bool:
        return self.pending.is_contiguous(self) if self.pending else self.array.flags.c_contiguous

    def contiguous(self: Tensor, memory_format: Any = None) -> Tensor:
        """This tensor if it is C-contiguous, and otherwise a contiguous copy."""
        return self if self.is_contiguous() else self.clone()


@accept_numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate `tensors` along the existing dim `dim`."""
    shapes = _collect_shapes("cat", tensors)
    reference = max(shapes, key=len)
    shape = tuple(reference)
    axis = normalize_dim(dim, len(shape))
    # An empty vector is compatible with any shape, so that a loop can start from `tensor([])`.
    if len(shape) > 1 and (0,) in shapes:
        empty_shape = (*shape[:axis], 0, *shape[axis + 1 :])
        tensors = [x.reshape(empty_shape) if x.shape == (0,) else x for x in tensors]
    return apply(ops.cat, *tensors, dim=axis)


@accept_numpy_keywords
@composite
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate `tensors` of equal shape along a new dim `dim`."""
    shapes = _collect_shapes("stack", tensors)
    shape, axis = tuple(shapes[0]), normalize_dim(dim, len(shapes[0]) + 1)
    if shapes.count(shapes[0]) < len(shapes):
        return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
    if axis == len(shape):
        return cat([apply(ops.reshape, tensor, shape=(*shape, 1)) for tensor in tensors], axis)
    joined = apply(ops.cat, *tensors, dim=axis)  # two ops, for any number of tensors
    result = apply(ops.reshape, joined, shape=(*shape[:axis], len(shapes), *shape[axis:]))
    result.view_info = None  # no other tensor shares its memory
    return result


def _collect_shapes(name: str, tensors: Sequence[Tensor]) -> list[Size]:
    if not len(tensors):
        raise ValueError(f"{name} needs at least one tensor.")
    for kind in set(map(type, tensors)):
        if not issubclass(kind, ViewMethods):
            raise TypeError(f"{name} joins Tensors, not a {kind.__name__}. Use tensor(value).")
    return [tensor.shape for tensor in tensors]
