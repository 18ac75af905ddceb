"""`save` and `load`: safetensors files whose metadata holds the non-tensor values as JSON."""

import json
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
lazy import safetensors.numpy

from .. import dtypes
from ..methods import from_array
from .atomic_write import write_atomically
from .json_encoding import decode_value
from .module_encoding import Decoder, Encoder
from .torch_format import load_torch_archive

FORMAT_VERSION = 2  # adds Modules. A file without one is written as version 1
File = str | os.PathLike[str] | BinaryIO

_METADATA_KEY = "tinygrad_mlp"
# How the metadata value that `save` writes begins, to recognize it if its key is corrupted.
_DESCRIPTION_PREFIXES = ('{"version": 1, "value": ', '{"version": 2, "value": ')
_UNSUPPORTED_DTYPE_MESSAGE = (
    "{} holds tensors of type {}. Convert them with .float() and save it again."
)


def save(obj: Any, f: File) -> None:
    """Write `obj` to `f`, a path or a binary file object.

    `obj` may hold tensors, arrays, numbers, strings and Modules, nested in dicts, lists, tuples and
    sets. An existing file is replaced atomically.

    >>> import io
    >>> import tinygrad_mlp as tg
    >>> file = io.BytesIO()
    >>> tg.save({"epoch": 3, "weights": tg.ones(2)}, file)
    >>> tg.load(io.BytesIO(file.getvalue()))
    {'epoch': 3, 'weights': tensor([1., 1.])}
    """
    encoder = Encoder()
    value, arrays = encoder.encode(obj, ""), encoder.arrays
    version = FORMAT_VERSION if encoder.has_modules else 1
    description = json.dumps(
        {"version": version, "value": value, "crc": _compute_checksum(value, arrays)}
    )
    content = safetensors.numpy.save(arrays, {"format": "pt", _METADATA_KEY: description})
    if isinstance(f, str | os.PathLike):
        write_atomically(f, content)
    else:
        f.write(content)


def load(f: File, map_location: Any = None, *, weights_only: Any = None, mmap: Any = None) -> Any:
    """Read `f`: a file from `save`, a checkpoint from PyTorch, or any safetensors file as a dict.

    No code is run, unless `weights_only` is False and `save` wrote a whole Module to `f`. Pass that
    only for a file that you trust. `map_location` and `mmap` have no effect.
    """
    if isinstance(f, str | os.PathLike):
        name, content = os.fspath(f), Path(f).read_bytes()
    else:
        name, content = getattr(f, "name", "The file"), f.read()
    if content.startswith(b"PK\x03\x04"):
        return load_torch_archive(content, name)
    try:
        arrays = safetensors.numpy.load(content)
    except safetensors.SafetensorError as error:
        raise RuntimeError(f"{name} {_describe_invalid_file(content)}") from error
    except KeyError as error:  # an element type that NumPy lacks
        raise RuntimeError(_UNSUPPORTED_DTYPE_MESSAGE.format(name, error)) from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    metadata = header.get("__metadata__") or {}
    if (description := metadata.get(_METADATA_KEY)) is None:
        if metadata.get("format") == "pt" and any(
            text.startswith(_DESCRIPTION_PREFIXES) for text in metadata.values()
        ):
            raise RuntimeError(
                f"{name} is damaged (its metadata has no {_METADATA_KEY!r} key). "
                "Save or copy it again."
            )
        if unsupported := {
            str(array.dtype)
            for array in arrays.values()
            if array.dtype not in dtypes.DTYPE_BY_NUMPY
        }:
            raise RuntimeError(
                _UNSUPPORTED_DTYPE_MESSAGE.format(name, ", ".join(sorted(unsupported)))
            )
        return {key: from_array(arrays[key]) for key in header if key in arrays}
    try:
        document = json.loads(description)
        if (version := document["version"]) > FORMAT_VERSION:
            raise RuntimeError(
                f"{name} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Install a newer release of tinygrad_mlp."
            )
        if "crc" in document and document["crc"] != _compute_checksum(document["value"], arrays):
            raise ValueError("its contents do not match their checksum")
        if version == 1:
            return decode_value(document["value"], arrays)
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise RuntimeError(f"{name} is damaged ({error!r}). Save or copy it again.") from error
    if weights_only is not False:
        raise RuntimeError(
            f"{name} holds a whole Module, and rebuilding it can run any code. If you trust the "
            "file, pass weights_only=False."
        )
    return Decoder(arrays).decode(document["value"])


def _compute_checksum(value: Any, arrays: dict[str, np.ndarray]) -> int:
    """Return the CRC-32 of `value` and `arrays`. safetensors itself validates only the layout."""
    names = sorted(arrays)
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    checksum = zlib.crc32(json.dumps([value, layout]).encode())
    for name in names:
        checksum = zlib.crc32(arrays[name].ravel().data, checksum)
    return checksum


def _describe_invalid_file(content: bytes) -> str:
    """Explain why safetensors could not parse `content`."""
    if content[8:9] == b"{" or not content:
        return "is truncated or damaged. Save or copy it again."
    if content.startswith(b"\x80"):
        return (
            "is a plain pickle, such as PyTorch wrote before version 1.6, and load rejects it. "
            "In a current PyTorch, load it and write it again with torch.save."
        )
    return "is not a file that save wrote: it is not in the safetensors format."
