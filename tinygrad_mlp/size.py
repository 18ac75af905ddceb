"""`Size`, the type of a tensor's shape."""

import math
import operator
from typing import Any


class Size(tuple[int, ...]):
    """A tensor's shape: a tuple that prints as PyTorch's does."""

    __slots__ = ()

    @staticmethod
    def of(sizes: tuple[Any, ...], keyword_value: Any = None) -> tuple[int, ...]:
        """Parse the sizes of a call written as `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`.

        An instance of a subclass of `int`, such as a symbolic size, keeps its type.
        """
        if keyword_value is not None:
            sizes = (*sizes, keyword_value)
        if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):
            sizes = tuple(sizes[0])
        for size in sizes:
            if not isinstance(size, int):
                return tuple([s if isinstance(s, int) else operator.index(s) for s in sizes])
        return sizes

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        item = tuple.__getitem__(self, key)
        return Size(item) if type(key) is slice else item

    def __add__(self, other: Any) -> Any:
        concatenated = tuple.__add__(self, other)
        return Size(concatenated) if all(isinstance(size, int) for size in other) else concatenated

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"
