"""Alias analysis: which arrays overlap in memory."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..buffers import get_address


class AddressRanges:
    """The byte ranges of `arrays`, to test other arrays against."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self._bounds = [_get_bounds(array) for array in arrays if array.size]

    def overlaps_range(self, start: int, end: int) -> bool:
        return any(start < high and low < end for low, high, _ in self._bounds)

    def overlaps(self, array: np.ndarray) -> bool:
        return self.overlaps_range(*_get_bounds(array)[:2])

    def is_disjoint(self, array: np.ndarray) -> bool:
        return not self.overlaps(array)


@dataclass(slots=True)
class AliasGroup:
    """Arrays that overlap, directly or through one another, in the addresses `start` to `end`."""

    start: int
    end: int
    arrays: list[np.ndarray]
    offsets: list[int]  # of each array's first element from `start`, in bytes
    first_index: int


def find_alias_groups(arrays: list[np.ndarray]) -> list[AliasGroup]:
    """Partition non-empty `arrays`. The groups are in the order of their first array."""
    groups: list[AliasGroup] = []
    bounds = sorted([(*_get_bounds(array), index) for index, array in enumerate(arrays)])
    for start, end, address, index in bounds:
        if not groups or start >= groups[-1].end:
            groups.append(AliasGroup(start, end, [arrays[index]], [address - start], index))
            continue
        group = groups[-1]
        group.end, group.first_index = max(group.end, end), min(group.first_index, index)
        group.arrays.append(arrays[index])
        group.offsets.append(address - group.start)
    return sorted(groups, key=lambda group: group.first_index)


def _get_bounds(array: np.ndarray) -> tuple[int, int, int]:
    """Return the addresses of the first byte, of the byte after the last, and of element 0."""
    address = get_address(array)
    if array.flags.forc:
        return address, address + array.nbytes, address
    return *byte_bounds(array), address
