"""Conversion of nested Python values to JSON data plus named arrays, and back."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import dtypes
from ..autograd import Size, Tensor
from ..devices import device
from ..methods import from_array
from ..nn import Parameter

# Type tags in the file. Subclasses precede their bases; any other subclass loads as its base.
_COLLECTIONS: dict[str, Any] = {"size": Size, "tuple": tuple, "set": set, "list": list}
_MAPPINGS: dict[str, Any] = {"ordered_dict": OrderedDict, "dict": dict, "frozendict": frozendict}


def encode_value(
    value: Any, path: str, arrays: dict[str, np.ndarray], encode_child: Callable[[Any, str], Any]
) -> Any:
    """Return `value` as JSON data: a JSON scalar, or a list that starts with a type tag.

    Its arrays are added to `arrays`, under names derived from the dotted `path`. The items
    of a container are encoded by `encode_child(item, path)`.
    """

    def encode_item(item: Any, key: Any) -> Any:
        return encode_child(item, f"{path}.{key}" if path else str(key))

    def store_array(array: np.ndarray) -> str:
        name = path
        while not name or name in arrays or name == "__metadata__":
            name += "_"
        arrays[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        return name

    if isinstance(value, Tensor):
        tag = "parameter" if isinstance(value, Parameter) else "tensor"
        return [tag, store_array(value.read_array("save")), value.requires_grad]
    if type(value) is np.ndarray or isinstance(value, np.generic):
        if isinstance(value, np.generic):
            return ["scalar", encode_child(np.asarray(value), path)]
        if value.dtype.kind in "biuf" and value.itemsize <= 8:
            return ["array", store_array(value)]
        convertible = value.astype(np.int64) if value.dtype.kind in "mM" else value
        items = [
            encode_item(item, index) for index, item in enumerate(convertible.ravel().tolist())
        ]
        if value.dtype.kind in "OUmM":
            return ["array_of", value.dtype.str, value.shape, items]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, device):
        return ["device", str(value)]
    if isinstance(value, dtypes.dtype):
        return ["dtype", value.name]
    for tag, cls in _COLLECTIONS.items():
        if isinstance(value, cls):
            return [tag, *(encode_item(item, index) for index, item in enumerate(value))]
    for tag, cls in _MAPPINGS.items():
        if isinstance(value, cls):
            return [
                tag,
                *([encode_item(key, "key"), encode_item(item, key)] for key, item in value.items()),
            ]
    suggestion = "Keep only tensors, arrays, numbers and strings, in dicts, lists, tuples and sets."
    if hasattr(value, "state_dict"):
        suggestion = (
            "Save its state_dict(). To restore it, build it again and call load_state_dict."
        )
    raise TypeError(
        f"save cannot store the {type(value).__name__}{f' at {path!r}' if path else ''}, because "
        f"loading it would mean running code from the file. {suggestion}"
    )


def decode_value(
    encoded: Any, arrays: dict[str, np.ndarray], decode_child: Callable[[Any], Any] | None = None
) -> Any:
    """Rebuild the value for which `encode_value` produced `encoded` and `arrays`.

    `decode_child`, if given, decodes the items of a container.
    """
    decode = decode_child or (lambda item: decode_value(item, arrays))
    match encoded:
        case ["tensor", name, requires_grad]:
            return from_array(arrays[name]).requires_grad_(requires_grad)
        case ["parameter", name, requires_grad]:
            return Parameter(from_array(arrays[name]), requires_grad)
        case ["array", name]:
            return arrays[name]
        case ["scalar", array]:
            return decode(array)[()]
        case ["array_of", dtype, shape, items]:
            values = np.fromiter(map(decode, items), object, len(items))
            return values.astype(dtype).reshape(shape)
        case ["device", name]:
            return device(name)
        case ["dtype", name]:
            return dtypes.DTYPE_BY_NUMPY[np.dtype(name)]
        case [tag, *items] if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(decode, items))
        case [tag, *pairs]:
            return _MAPPINGS[tag]((decode(k), decode(v)) for k, v in pairs)
    return encoded
