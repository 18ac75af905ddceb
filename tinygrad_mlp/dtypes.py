"""Element types and PyTorch's type promotion rules."""

import builtins
from typing import Any

import numpy as np


class dtype:
    """An element type, such as `float32`. `numpy` is the NumPy dtype that stores it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.numpy = np.dtype(name)
        self.itemsize = self.numpy.itemsize
        self.is_floating_point = self.numpy.kind == "f"

    def __repr__(self) -> str:
        return f"torch.{self.name}"

    def __reduce__(self) -> str:
        return self.name  # the name of a global, so copying and unpickling preserve identity


# From narrowest to widest, which is also the order of promotion.
ALL_DTYPES = bool, uint8, int32, int64, float32, float64 = tuple(
    dtype(name) for name in ("bool", "uint8", "int32", "int64", "float32", "float64")
)
DTYPE_BY_NUMPY = {member.numpy: member for member in ALL_DTYPES}
_CATEGORY_BY_KIND = {"b": 0, "u": 1, "i": 1, "f": 2}
_default_dtype = float32


def get_default_dtype() -> dtype:
    """Return the dtype of tensors created from Python floats: initially `float32`."""
    return _default_dtype


def set_default_dtype(d: dtype) -> None:
    """Use `d`, `float32` or `float64`, for new parameters and tensors of Python floats."""
    global _default_dtype
    if d not in (float32, float64):
        raise TypeError(f"set_default_dtype takes float32 or float64, not {d!r}.")
    _default_dtype = d


def get_array_dtype(array: np.ndarray) -> dtype:
    """Return the dtype of `array`. Raise TypeError if a Tensor does not support it."""
    if array.dtype not in DTYPE_BY_NUMPY:
        raise TypeError(
            f"A Tensor cannot hold NumPy's {array.dtype}; it holds "
            f"{', '.join(supported.name for supported in ALL_DTYPES)}. "
            "Convert with array.astype('float32')."
        )
    return DTYPE_BY_NUMPY[array.dtype]


def get_number_dtype(number: Any) -> dtype:
    """Return the dtype inferred for the Python or NumPy scalar `number`."""
    if isinstance(number, (builtins.bool, np.bool_)):
        return bool
    return int64 if isinstance(number, (int, np.integer)) else _default_dtype


def get_category(element_type: dtype) -> int:
    """Return the promotion category of `element_type`: 0 for bool, 1 for integer, 2 for float."""
    return _CATEGORY_BY_KIND[element_type.numpy.kind]


def result_type(*operands: Any) -> dtype:
    """Return the common dtype to which `operands`, arrays or tensors or numbers, are promoted.

    Arrays have priority over 0-d arrays, which have priority over Python numbers. An operand of
    lower priority determines the result only if its category is higher, so a scalar never promotes
    float32 to float64.
    """
    return ALL_DTYPES[max(map(_get_priority, operands))[2]]


def _get_priority(operand: Any) -> tuple[int, int, int]:
    if isinstance(operand, (int, float, np.generic)):
        return _PRIORITIES[get_number_dtype(operand)][0]
    return _PRIORITIES[DTYPE_BY_NUMPY.get(operand.dtype, operand.dtype)][2 if operand.shape else 1]


_PRIORITIES = {  # as a number, with no dims, and with dims
    member: [(get_category(member), rank, index) for rank in range(3)]
    for index, member in enumerate(ALL_DTYPES)
}


def promote_types(type1: dtype, type2: dtype) -> dtype:
    """Return the dtype to which tensors of `type1` and `type2` are promoted."""
    return max(type1, type2, key=ALL_DTYPES.index)


class finfo:
    """The numerical limits of the floating-point dtype `type`.

    >>> finfo(float32).eps
    1.1920928955078125e-07
    """

    def __init__(self, type: dtype | None = None) -> None:
        limits = np.finfo((type or _default_dtype).numpy)
        self.bits, self.eps = limits.bits, float(limits.eps)
        self.min, self.max = float(limits.min), float(limits.max)
        self.tiny = self.smallest_normal = float(limits.tiny)


class iinfo:
    """The numerical limits of the integer dtype `type`."""

    def __init__(self, type: dtype) -> None:
        limits = np.iinfo(type.numpy)
        self.bits, self.min, self.max = limits.bits, limits.min, limits.max


def resolve_dtype(specifier: Any) -> dtype:
    """Return the dtype for `specifier`: a dtype, or Python's `float`, `int` or `bool`."""
    if type(specifier) is dtype:
        return specifier
    for python_type, equivalent in ((float, float64), (int, int64), (builtins.bool, bool)):
        if specifier is python_type:
            return equivalent
    raise TypeError(f"Expected a dtype such as tinygrad_mlp.float32, not {specifier!r}.")


# PyTorch's legacy tensor type names, as returned by `Tensor.type()`.
TYPE_NAMES = {
    member: f"torch.{name}Tensor"
    for member, name in zip(ALL_DTYPES, ("Bool", "Byte", "Int", "Long", "Float", "Double"))
}
