"""Splitting, repeating, reordering and scattering, built on `views` and `indexing`."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import dtypes, ops
from ..core import apply, wrap_array
from ..core.annotations import Tensor
from ..size import Size
from .arguments import accept_numpy_keywords
from .grad_mode import composite
from .indexing import check_index, make_gather_indices
from .views import cat, normalize_dim

# A view's gradient is as large as its base, so the backward pass through n views takes quadratic
# time. More views than this are created by splitting hierarchically.
_MAX_VIEW_COUNT = 8


class ManipulationMethods:
    @accept_numpy_keywords
    def select(self: Tensor, dim: int, index: int) -> Tensor:
        return self[(slice(None),) * normalize_dim(dim, self.ndim) + (index,)]

    @accept_numpy_keywords
    @composite
    def unbind(self: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
        """The slices along `dim`, each without that dim."""
        key_prefix = (slice(None),) * normalize_dim(dim, self.ndim)
        is_hierarchical = self.requires_grad and self.size(dim) > _MAX_VIEW_COUNT
        return tuple(
            apply(ops.slice, block, key=(*key_prefix, index, ...))
            for block in (self.split(_MAX_VIEW_COUNT, dim) if is_hierarchical else [self])
            for index in range(block.size(dim))
        )

    @accept_numpy_keywords
    @composite
    def split(
        self: Tensor, split_size: Any = None, dim: int = 0, *, split_size_or_sections: Any = None
    ) -> tuple[Tensor, ...]:
        """Views along `dim`. `split_size` is their maximum length, or a list of lengths."""
        size, lengths = self.size(dim), split_size_or_sections if split_size is None else split_size
        if not isinstance(lengths, Sequence):
            if lengths < min(size, 1):
                raise RuntimeError(f"split: split_size must be positive, not {lengths}.")
            lengths = (
                [min(lengths, size - start) for start in range(0, size, lengths)] if size else [0]
            )
        if sum(lengths) != size:
            raise RuntimeError(f"split: the lengths {list(lengths)} do not sum to {size}.")
        if self.requires_grad and len(lengths) > _MAX_VIEW_COUNT:
            halves = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
            blocks = self.split([sum(half) for half in halves], dim)
            return blocks[0].split(halves[0], dim) + blocks[1].split(halves[1], dim)
        starts = itertools.accumulate(lengths, initial=0)
        return tuple(self.narrow(dim, start, length) for start, length in zip(starts, lengths))

    @accept_numpy_keywords
    def chunk(self: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """At most `chunks` views along `dim`. Only the last may be shorter."""
        if chunks < 1:
            raise RuntimeError(f"chunk: chunks must be positive, not {chunks}.")
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    @composite
    def repeat(self: Tensor, *sizes: Any, repeats: Sequence[int] | None = None) -> Tensor:
        """Tile this tensor `repeats[d]` times along each dim `d`."""
        counts = Size.of(sizes, repeats)
        if len(counts) < self.ndim:
            raise RuntimeError(f"repeat needs a count for each of {self.ndim} dims, not {counts}.")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape))
        interleaved = self.reshape([n for _, size in pairs for n in (1, size)])
        copies = interleaved.expand([n for dim_pair in pairs for n in dim_pair])
        return copies.reshape([count * size for count, size in pairs]).clone()

    def tile(self: Tensor, *sizes: Any, dims: Sequence[int] | None = None) -> Tensor:
        counts = Size.of(sizes, dims)
        return self.repeat((1,) * (self.ndim - len(counts)) + counts)

    @accept_numpy_keywords
    def repeat_interleave(self: Tensor, repeats: int | Tensor, dim: int | None = None) -> Tensor:
        """Repeat each entry along `dim` consecutively, `repeats` times."""
        source, dim = (self.flatten(), 0) if dim is None else (self, dim)
        counts = (
            repeats.read_array("repeat_interleave") if hasattr(repeats, "read_array") else repeats
        )
        return source.index_select(dim, wrap_array(np.arange(source.size(dim)).repeat(counts)))

    @composite
    def flip(self: Tensor, *positional_dims: Any, dims: Sequence[int] | None = None) -> Tensor:
        """A copy with `dims` reversed."""
        flipped_dims = [normalize_dim(dim, self.ndim) for dim in Size.of(positional_dims, dims)]
        if len(set(flipped_dims)) < len(flipped_dims):
            raise RuntimeError(f"flip: dims={flipped_dims} contains a duplicate.")
        steps = (-1 if dim in flipped_dims else 1 for dim in range(self.ndim))
        key = (*(slice(None, None, step) for step in steps), ...)
        return apply(ops.slice, self, key=key).clone()

    @composite
    def roll(
        self: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None
    ) -> Tensor:
        """Shift the entries circularly by `shifts` along `dims`."""
        if dims is None or dims in ((), []):
            return self.flatten().roll(shifts, 0).reshape(self.shape).clone()
        rolled, shifts, dims = self, Size.of((shifts,)), Size.of((dims,))
        if len(shifts) != len(dims):
            raise RuntimeError(f"roll: shifts={shifts} and dims={dims} must have the same length.")
        for shift, dim in zip(shifts, dims):
            offset = shift % (self.size(dim) or 1)
            rolled = cat(rolled.split([self.size(dim) - offset, offset], dim)[::-1], dim)
        return rolled

    @composite
    def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
        """A copy of each window of `size` entries along `dimension`, in a new last dim."""
        source = self if self.ndim else self.unsqueeze(0)
        dim = normalize_dim(dimension, source.ndim)
        if not 0 <= size <= source.size(dim) or step < 1:
            raise RuntimeError(
                f"unfold: size must be from 0 to {source.size(dim)} and step at least 1, not "
                f"{size} and {step}."
            )
        starts = np.arange(0, source.size(dim) - size + 1, step)
        windows = source[(slice(None),) * dim + (starts[:, None] + np.arange(size),)]
        other_dims = (d for d in range(windows.ndim) if d != dim + 1)
        return windows.permute(*other_dims, dim + 1) if self.ndim else windows[0]

    @accept_numpy_keywords
    @composite
    def index_select(self: Tensor, dim: int, index: Tensor) -> Tensor:
        """The entries along `dim` that a 1-d `index` lists."""
        if index.ndim > 1:
            raise IndexError(f"index_select takes a 1-d index, not shape {tuple(index.shape)}.")
        if not self.ndim:
            return self.gather(dim, index.reshape(()))
        rows = check_index("index_select", index.reshape(-1), dim, self.size(dim))
        return self[(slice(None),) * normalize_dim(dim, self.ndim) + (rows,)]

    @accept_numpy_keywords
    @composite
    def take_along_dim(self: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
        """As `gather`, but the other dims broadcast. Without `dim`, both tensors are flattened."""
        if dim is None:
            return self.flatten().gather(0, indices.flatten())
        if indices.ndim != self.ndim:
            raise RuntimeError(f"take_along_dim: indices has {indices.ndim} dims, not {self.ndim}.")
        grid = list(map(wrap_array, np.indices(self.shape, sparse=True)))
        grid[normalize_dim(dim, self.ndim)] = indices
        return self[tuple(grid)]

    def masked_select(self: Tensor, mask: Tensor) -> Tensor:
        values, mask = broadcast_tensors(self, mask)
        return values.flatten()[mask.flatten()]

    @composite
    def scatter(
        self: Tensor,
        dim: int,
        index: Tensor,
        src: Tensor | float | None = None,
        *,
        value: float | None = None,
        reduce: str | None = None,
    ) -> Tensor:
        """The reverse of `gather`: for `dim=1`, a copy with `out[i, index[i, j]] = src[i, j]`."""
        if (source := value if src is None else src) is None:
            raise TypeError("scatter needs src or value.")
        if reduce == "add":
            return self.scatter_add(dim, index, self.convert_operand(source))
        if reduce is not None:
            raise NotImplementedError(f"scatter: reduce={reduce!r} is not supported, only 'add'.")
        if not (self.ndim and index.ndim):
            row = source.reshape(-1) if hasattr(source, "reshape") else source
            return self.reshape(-1).scatter(0, index.reshape(-1), row).reshape(self.shape).clone()
        values = _crop_to_index(self.convert_operand(source), index)
        return self._put(make_gather_indices("scatter", self, dim, index), values)

    @composite
    def scatter_add(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
        """As `scatter`, but `src` is added to the existing values."""
        if not (self.ndim and index.ndim):
            flat = self.reshape(-1).scatter_add(0, index.reshape(-1), src.reshape(-1))
            return flat.reshape(self.shape).clone()
        indices = make_gather_indices("scatter_add", self, dim, index)
        return self + _crop_to_index(src, index)._scatter_add(indices, self.shape)

    @composite
    def index_add(
        self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
    ) -> Tensor:
        """A copy with each entry of `source` along `dim` added at its index in `index`."""
        values = source if alpha == 1 else (source * alpha).to(self.dtype)
        if not source.ndim:
            return self.scatter_add(dim, index, values)
        rows = check_index("index_add", index.reshape(-1), dim, self.size(dim))
        if normalize_dim(dim, self.ndim) == 0:
            return self + values._scatter_add([rows], self.shape)
        updates = values.transpose(0, dim)._scatter_add([rows], self.transpose(0, dim).shape)
        return self + updates.transpose(0, dim)

    @accept_numpy_keywords
    def diff(
        self: Tensor,
        n: int = 1,
        dim: int = -1,
        prepend: Tensor | None = None,
        append: Tensor | None = None,
    ) -> Tensor:
        """The `n`-th forward difference along `dim`."""
        if n < 0:
            raise RuntimeError(f"diff: n must not be negative, and it is {n}.")
        if not n:
            return self.clone()
        parts = [part for part in (prepend, self, append) if part is not None]
        values = cat(parts, dim) if len(parts) > 1 else self
        for _ in range(min(n, values.size(dim))):
            length = values.size(dim) - 1
            later, earlier = values.narrow(dim, 1, length), values.narrow(dim, 0, length)
            values = later != earlier if values.dtype is dtypes.bool else later - earlier
        return values

    @composite
    def diagonal(self: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
        """A view of the diagonal `offset` of `dim1` and `dim2`, as the last dim."""
        dim_pair = normalize_dim(dim1, self.ndim), normalize_dim(dim2, self.ndim)
        if dim_pair[0] == dim_pair[1]:
            raise RuntimeError(f"diagonal needs two different dims, not {dim1} and {dim2}.")
        return apply(ops.diagonal, self, offset=operator.index(offset), dims=dim_pair)

    @composite
    def diag(self: Tensor, diagonal: int = 0) -> Tensor:
        """The diagonal of a matrix, or a matrix with this vector as its diagonal."""
        if self.ndim not in (1, 2):
            raise RuntimeError(f"diag takes a vector or a matrix, not {self.ndim} dims.")
        if self.ndim == 2:
            return self.diagonal(diagonal).clone()
        return ops.embed_diagonal(self, (self.size(0) + abs(diagonal),) * 2, diagonal, (0, 1))

    @composite
    def diag_embed(self: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
        """Matrices over `dim1` and `dim2`, with this tensor's last dim as diagonal `offset`."""
        dim_pair = normalize_dim(dim1, self.ndim + 1), normalize_dim(dim2, self.ndim + 1)
        if dim_pair[0] == dim_pair[1]:
            raise RuntimeError(f"diag_embed needs two different dims, not {dim1} and {dim2}.")
        shape = list(self.shape[:-1])
        for dim in sorted(dim_pair):
            shape.insert(dim, self.size(-1) + abs(offset))
        return ops.embed_diagonal(self, tuple(shape), offset, dim_pair)

    @composite
    def tril(self: Tensor, diagonal: int = 0) -> Tensor:
        """Zeros above the diagonal."""
        return self.masked_fill(~_make_lower_triangle_mask(self, diagonal), 0)

    @composite
    def triu(self: Tensor, diagonal: int = 0) -> Tensor:
        """Zeros below the diagonal."""
        return self.masked_fill(_make_lower_triangle_mask(self, diagonal - 1), 0)


def _make_lower_triangle_mask(matrix: Tensor, diagonal: int) -> Tensor:
    return wrap_array(np.tri(matrix.size(-2), matrix.size(-1), diagonal, dtypes.bool.numpy))


def _crop_to_index(values: Tensor, index: Tensor) -> Tensor:
    """The part of `values` that `index` covers."""
    if values.shape == index.shape:
        return values
    return values[tuple(map(slice, index.shape))] if values.ndim else values.expand(index.shape)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Expand `tensors` to their broadcast shape, without copying."""
    if len({tensor.shape for tensor in tensors}) == 1:
        return tensors
    shape = ops.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tuple(tensor.expand(shape) for tensor in tensors)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate 1-d `tensors` along dim 0, and others along dim 1."""
    parts = [tensor if tensor.ndim else tensor.reshape(1) for tensor in tensors]
    return cat(parts, min(parts[0].ndim - 1, 1))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate `tensors` along dim 0. A vector is treated as a row."""
    return cat([tensor if tensor.ndim > 1 else tensor.reshape(1, -1) for tensor in tensors])


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate `tensors` along dim 1. A vector is treated as a column."""
    return cat(
        [tensor if tensor.ndim > 1 else tensor.reshape(tensor.numel(), 1) for tensor in tensors], 1
    )
