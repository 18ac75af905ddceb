"""Arithmetic on shapes and strides. All strides count elements."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

type Shape = tuple[int, ...]


class DimMap(NamedTuple):
    """A strided view, expressed in the dims of the contiguous array that it is a view of."""

    start: Shape  # the index of the view's first element
    steps: tuple[tuple[int, int] | None, ...]  # for each dim of the view: (base dim, step)


@functools.lru_cache(maxsize=4096)
def get_contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def are_strides_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = get_contiguous_strides(shape)
    return strides == expected or all(n == 1 or a == b for n, a, b in zip(shape, strides, expected))


def squeeze_shape(shape: Iterable[int]) -> Shape:
    return tuple([size for size in shape if size != 1])


def divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@functools.lru_cache(maxsize=4096)
def map_to_base_dims(base_shape: Shape, offset: int, shape: Shape, strides: Shape) -> DimMap | None:
    """Map a view to the dims of its base. Return None if one of its dims spans several of them."""
    base_strides = get_contiguous_strides(base_shape)
    start = tuple(offset // stride % size for stride, size in zip(base_strides, base_shape))
    low, high = list(start), list(start)
    steps: list[tuple[int, int] | None] = []
    for size, stride in zip(shape, strides):
        if size == 1 or not stride:
            steps.append(None)
            continue
        dim = next(d for d, base_stride in enumerate(base_strides) if base_stride <= abs(stride))
        step, remainder = divmod(stride, base_strides[dim])
        (high if step > 0 else low)[dim] += step * (size - 1)
        if remainder or low[dim] < 0 or high[dim] >= base_shape[dim]:
            return None
        steps.append((dim, step))
    return DimMap(start, tuple(steps))


def find_traversed_dim(
    base_shape: Shape, offset: int, shape: Shape, strides: Shape, dim: int
) -> int | None:
    """Return the dim of a contiguous base whose index always equals that of `dim` of a view."""
    base_dims = list(zip(base_shape, get_contiguous_strides(base_shape)))
    if (traversal := (shape[dim], strides[dim])) not in base_dims:
        return None
    base_dim = base_dims.index(traversal)
    merged_shape = math.prod(base_shape[:base_dim]), *traversal  # the other dims may be reshaped
    return base_dim if map_to_base_dims(merged_shape, offset, shape, strides) else None


def coalesce_dims(shape: Shape, operand_strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Drop dims of size 1, and merge adjacent dims that are contiguous in every operand."""
    sizes: list[int] = []
    merged: list[Shape] = []
    for size, strides in zip(shape, zip(*operand_strides)):
        if size == 1:
            continue
        if sizes and all(outer == inner * size for outer, inner in zip(merged[-1], strides)):
            sizes[-1], merged[-1] = sizes[-1] * size, strides
        else:
            sizes.append(size)
            merged.append(strides)
    return tuple(sizes), list(zip(*merged)) or [()] * len(operand_strides)
