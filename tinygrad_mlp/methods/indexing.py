"""`tensor[key]` and `tensor[key] = value`, with basic and advanced indexing."""

import operator
from collections.abc import Iterator, Sequence
from types import NoneType
from typing import Any

import numpy as np

from .. import dtypes, ops
from ..core import TensorBase, apply, thread_state, wrap_array
from ..core.annotations import Tensor
from .arguments import accept_numpy_keywords
from .grad_mode import composite
from .in_place import check_broadcastable, check_writable
from .promotion import from_array
from .views import normalize_dim

_BASIC_TYPES, _BOUND_TYPES = frozenset((int, slice, NoneType)), frozenset((int, NoneType))


class IndexingMethods:
    def __getitem__(self: Tensor, key: Any) -> Tensor:
        """Integers and slices give a view. Lists, arrays, tensors and masks give a copy."""
        if type(key) in (int, slice) and self.shape:  # fast paths for the most common keys
            return apply(ops.slice, self, key=(_normalize_key_part(key), ...))
        if _is_index_tensor(key) and self.shape:
            return apply(ops.take, self, key)
        if (
            type(key) is tuple
            and 0 < len(key) <= len(self.shape)
            and all(map(_is_index_tensor, key))
        ):
            return apply(ops.take, self, *key)
        self, key = _select_by_scalar_tensors(self, key)
        basic_key, indices = _parse_key(key, tuple(self.shape))
        view = (
            self if indices and _selects_all(basic_key) else apply(ops.slice, self, key=basic_key)
        )
        if not indices:
            return view
        taken = apply(ops.take, _move_dims_to_front(view, list(indices)), *indices.values())
        order = _get_result_permutation(view.ndim, indices)
        return taken.permute(order).clone() if order else taken

    def __setitem__(self: Tensor, key: Any, value: Any) -> None:
        values = self.convert_operand(value)
        is_mask = isinstance(key, TensorBase) and key.dtype is dtypes.bool
        if is_mask and not values.ndim and key.shape == self.shape[: key.ndim]:
            mask = key.reshape(*key.shape, *[1] * (self.ndim - key.ndim))
            # The shape is fixed, so it compiles.
            self.overwrite(lambda old: values.where(mask, old), [values])
            return
        self, key = _select_by_scalar_tensors(self, key)
        basic_key, indices = _parse_key(key, tuple(self.shape))
        while values.shape and len(values) == 1:  # broadcasting restores leading dims of size 1
            values = values.squeeze(0)
        if not indices:
            if self._is_write_recorded(values):
                self.overwrite(lambda old: old._with_slice(basic_key, values))
            else:
                apply(ops.slice, self, key=basic_key).copy_(values)
            return

        ndim, dims = (
            len(ops.infer_shape(ops.slice, [self.shape], {"key": basic_key}) or ()),
            list(indices),
        )
        if order := _get_result_permutation(ndim, indices):
            values = values.reshape(*[1] * (len(order) - values.ndim), *values.shape)
            values = values.permute(np.argsort(order).tolist())
        if not self._is_write_recorded(values):  # write only the indexed elements
            check_writable(self.array)
            permuted = _move_dims_to_front(self.detach()[basic_key], dims)
            if values.shape:
                shapes = [permuted.shape, *(index.shape for index in indices.values())]
                check_broadcastable(
                    tuple(values.shape), ops.infer_shape(ops.take, shapes, {}) or ()
                )
            apply(ops.write, permuted, values, *indices.values())
            return

        def compute_new_values(old: Tensor) -> Tensor:
            permuted = _move_dims_to_front(old[basic_key], dims)._put(
                tuple(indices.values()), values
            )
            inverse_order = np.argsort([*dims, *(d for d in range(ndim) if d not in dims)]).tolist()
            return old._with_slice(basic_key, permuted.permute(inverse_order))

        self.overwrite(compute_new_values)

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        rows = (self[row] for row in range(len(self)))
        return iter(self.unbind()) if self.requires_grad else rows

    def __reversed__(self: Tensor) -> Tensor:
        return self.flip(0)

    def __contains__(self: Tensor, value: Any) -> bool:
        return bool((self == value).any())

    @accept_numpy_keywords
    @composite
    def gather(self: Tensor, dim: int, index: Tensor) -> Tensor:
        """Select by `index` along `dim`: for `dim=1`, `out[i, j] = self[i, index[i, j]]`."""
        if len(self.shape) + len(index.shape) < 2:
            return self.reshape(-1).gather(dim, index.reshape(-1)).reshape(index.shape).clone()
        return apply(ops.take, self, *make_gather_indices("gather", self, dim, index))

    def _with_slice(self: Tensor, key: Any, values: Tensor) -> Tensor:
        return apply(ops.with_slice, self, values, key=key)

    def _put(self: Tensor, indices: Sequence[Tensor], values: Tensor) -> Tensor:
        return apply(ops.put, self, values, *indices)

    def _scatter_add(self: Tensor, indices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        return apply(ops.scatter_add, self, *indices, shape=tuple(shape))


def check_index(name: str, index: Tensor, dim: int, size: int) -> Tensor:
    """Return `index` if it lies in [0, size). NumPy alone would accept negative indices."""
    last = size - 1
    message = f"{name}: index {{value}} is out of range. Along dim {dim} it runs from 0 to {last}."
    return apply(
        ops.check_range, _convert_to_int64(index), low=0, high=last, ignore=None, message=message
    )


def make_gather_indices(name: str, tensor: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    """An index for every dim of `tensor`: `index` along `dim`, and a range along the others."""
    axis = normalize_dim(dim, tensor.ndim)
    if index.ndim != tensor.ndim:
        raise RuntimeError(
            f"{name}: the tensor has {tensor.ndim} dims and the index {index.ndim}. "
            "They must be equal: unsqueeze the index."
        )
    checked_index = check_index(name, index, dim, tuple(tensor.shape)[axis])
    return _make_index_grid(checked_index, axis, keepdim=True)


def gather_selection(
    tensor: Tensor, index: Tensor, dim: int, keepdim: bool = True
) -> tuple[Tensor, Tensor]:
    """`(values, index)` for a valid `index` along `dim`. Without `keepdim`, it lacks that dim."""
    if not tensor.shape:
        return tensor.gather(dim, index), index
    grid = _make_index_grid(index, dim % len(tensor.shape), keepdim)
    return apply(ops.take, tensor, *grid), index


def _make_index_grid(index: Tensor, axis: int, keepdim: bool) -> list[Tensor]:
    last_dim = len(index.shape) - 1
    grid = [
        wrap_array(np.arange(size).reshape(size, *[1] * (last_dim - dim)))
        for dim, size in enumerate(index.shape)
        if not (keepdim and dim == axis)
    ]
    grid.insert(axis, index)
    return grid


def _select_by_scalar_tensors(tensor: Tensor, key: Any) -> tuple[Tensor, Any]:
    """Apply the 0-d integer tensors in `key`, and return the view and the rest of the key.

    They act as integers, but a trace cannot read their values.
    """
    if not thread_state.interpreter.is_tracing:
        return tensor, key
    parts = list(key) if _is_multidimensional(key) else [key]
    for part_index, part in reversed(list(enumerate(parts))):
        if (
            isinstance(part, TensorBase.tensor_type)
            and not part.shape
            and part.dtype.numpy.kind == "i"
        ):
            dim_counts = [
                _count_indexed_dims(_normalize_key_part(p)) if getattr(p, "ndim", 1) else 1
                for p in parts
            ]
            if sum(dim_counts) > tensor.ndim:
                raise IndexError(f"Too many indices for a tensor of shape {tuple(tensor.shape)}.")
            follows_ellipsis = any(earlier is ... for earlier in parts[:part_index])
            dim = (
                tensor.ndim - sum(dim_counts[part_index:])
                if follows_ellipsis
                else sum(dim_counts[:part_index])
            )
            tensor = apply(
                ops.select,
                _move_dims_to_front(tensor, [dim]),
                _convert_to_int64(parts.pop(part_index)),
            )
    return tensor, tuple(parts)


def _is_index_tensor(part: Any) -> bool:
    return type(part) is TensorBase.tensor_type and part.dtype is dtypes.int64 and part.shape != ()


def _is_multidimensional(key: Any) -> bool:
    """In PyTorch, a short list of anything but numbers has one part for each dim, like a tuple."""
    return isinstance(key, tuple) or (
        type(key) is list and len(key) < 32 and not all(map(np.isscalar, key))
    )


def _parse_key(key: Any, shape: tuple[int, ...]) -> tuple[tuple[Any, ...], dict[int, Tensor]]:
    """Split `key` into a basic key, which gives a view, and index tensors by dim of that view."""
    parts = [*map(_normalize_key_part, key if _is_multidimensional(key) else (key,))]
    if len(parts) <= len(shape) and _BASIC_TYPES.issuperset(map(type, parts)):
        return (*parts, ...), {}
    dim_counts = [_count_indexed_dims(part) for part in parts]
    if sum(dim_counts) > len(shape):
        fix = "" if shape else " It is a scalar: read it with .item()."
        raise IndexError(f"Too many indices: {sum(dim_counts)} for a tensor of shape {shape}.{fix}")
    basic_key: list[Any] = []
    indices: dict[int, Tensor] = {}
    source_dim = view_dim = 0  # the next dim of the tensor, and of the view
    for part, dim_count in zip(parts, dim_counts):
        if part is Ellipsis:
            dim_count = len(shape) - sum(dim_counts)
        if not isinstance(part, TensorBase.tensor_type):
            basic_key.append(part)
        elif part.dtype is dtypes.bool:
            if part.shape != shape[source_dim : source_dim + dim_count] or not dim_count:
                raise IndexError(
                    f"A mask of shape {tuple(part.shape)} does not match a tensor of shape {shape} "
                    f"at dim {source_dim}."
                )
            mask_indices = np.nonzero(part.read_array("a mask, whose result has no fixed shape"))
            indices.update(
                (view_dim + d, wrap_array(index)) for d, index in enumerate(mask_indices)
            )
            basic_key += [slice(None)] * dim_count
        else:
            indices[view_dim] = part
            basic_key.append(slice(None))
        source_dim += dim_count
        view_dim += 1 if part is None else 0 if isinstance(part, int) else dim_count
    return (*basic_key, *([] if Ellipsis in basic_key else [Ellipsis])), indices


def _normalize_key_part(part: Any) -> Any:
    if part is None or part is Ellipsis or type(part) is int:
        return part
    if isinstance(part, slice):
        if _BOUND_TYPES.issuperset((type(part.start), type(part.stop), type(part.step))):
            return part
        bounds = (
            bound if bound is None or isinstance(bound, int) else operator.index(bound)
            for bound in (part.start, part.stop, part.step)
        )
        return slice(*bounds)
    if isinstance(part, np.integer):
        return int(part)
    if not isinstance(part, TensorBase.tensor_type):
        array = np.asarray(part)
        part = from_array(
            array.astype(np.int64) if array.dtype.kind in "iu" or not array.size else array
        )
    if part.dtype in (dtypes.bool, dtypes.uint8):  # uint8 is PyTorch's legacy mask dtype
        return part.bool()
    return _convert_to_int64(part) if part.ndim else int(_convert_to_int64(part))


def _convert_to_int64(index: Tensor) -> Tensor:
    if index.dtype not in (dtypes.int64, dtypes.int32):
        raise IndexError(
            f"An index must hold integers or bools, not {index.dtype.name}. Use .long() or .bool()."
        )
    return index.long()


def _count_indexed_dims(part: Any) -> int:
    """The number of tensor dims that `part` of a key consumes."""
    if isinstance(part, TensorBase.tensor_type):
        return part.ndim if part.dtype is dtypes.bool else 1
    return 0 if part is None or part is Ellipsis else 1


def _selects_all(basic_key: tuple[Any, ...]) -> bool:
    return all(part is Ellipsis or part == slice(None) for part in basic_key)


def _move_dims_to_front(tensor: Tensor, dims: list[int]) -> Tensor:
    if dims[-1] == len(dims) - 1:
        return tensor
    return tensor.permute(*dims, *(d for d in range(tensor.ndim) if d not in dims))


def _get_result_permutation(ndim: int, indices: dict[int, Tensor]) -> list[int]:
    """The permutation that moves the result dims of adjacent `indices` to their position, or []."""
    dims = list(indices)
    if dims[0] == 0 or dims[-1] - dims[0] != len(dims) - 1:
        return []
    index_ndim = max(index.ndim for index in indices.values())
    other_dims = range(index_ndim, index_ndim + ndim - len(dims))
    return [*other_dims[: dims[0]], *range(index_ndim), *other_dims[dims[0] :]]
