"""Reads the zip archives that PyTorch's `torch.save` writes, without running their pickle.

`pickle.Unpickler` is not used even with an allowlist: it lets a file modify the allowed objects,
and hashes keys of unbounded depth. The interpreter here has only the opcodes that build data.
"""

import io
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
lazy import pickletools
lazy import zipfile

import numpy as np

from .. import dtypes
from ..autograd import Size, Tensor
from ..devices import device
from ..methods import from_array
from ..nn import Parameter

# A file may expand to this many bytes plus a multiple of its size. Tied weights count each time.
BASE_BYTE_LIMIT, MAX_EXPANSION_FACTOR = 2**28, 32
MAX_KEY_ITEM_COUNT = 64  # in a dict key or set member, with nested tuples flattened
_BYTES_PER_ITEM = 128  # an upper bound for one entry of a set or a dict

# The element type in the file and after loading. NumPy has no bfloat16, so its bits are read.
_STORAGE_DTYPES = frozendict(
    {
        f"torch.{name}Storage": pair.split()
        for name, pair in {
            "Double": "f8 f8", "Float": "f4 f4", "Half": "f2 f4", "BFloat16": "u2 f4",
            "Long": "i8 i8", "Int": "i4 i4", "Short": "i2 i4", "Char": "i1 i4",
            "Byte": "u1 u1", "Bool": "u1 ?",
        }.items()
    }
)  # fmt: skip
_DTYPES = frozendict(
    {f"torch.{dtype.name}": dtype for dtype in dtypes.DTYPE_BY_NUMPY.values()}
    | dict.fromkeys(("torch.float16", "torch.bfloat16"), dtypes.float32)
)
_LITERAL_OPCODES = frozenset(
    """BININT BININT1 BININT2 LONG1 LONG4 BINFLOAT BINUNICODE SHORT_BINUNICODE BINUNICODE8
    BINBYTES SHORT_BINBYTES BINBYTES8 NONE""".split()  # noqa: SIM905
)


class _RejectedFileError(Exception):
    """The file is well formed, but unsupported. The message continues its name."""


@dataclass(frozen=True, slots=True)
class _Global:
    """An allowed name in the pickle. It is never imported."""

    name: str


def load_torch_archive(content: bytes, name: str) -> Any:
    """Return the value in the archive `content`. `name` identifies the file in errors."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return _ArchiveReader(archive, len(content)).read_value()
    except _RejectedFileError as error:
        raise RuntimeError(f"{name} {error}") from None
    except (
        zipfile.BadZipFile, ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError,
        TypeError, ValueError,
    ) as error:  # fmt: skip
        raise RuntimeError(
            f"{name} is truncated or damaged ({type(error).__name__}: {error!s:.200}). "
            "Save or copy it again."
        ) from error


class _ArchiveReader:
    def __init__(self, archive: zipfile.ZipFile, file_size: int) -> None:
        self._archive, self._storages = archive, dict[tuple[str, str], np.ndarray]()
        self._records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        self._byte_count, self._byte_limit = 0, BASE_BYTE_LIMIT + MAX_EXPANSION_FACTOR * file_size
        if "data.pkl" not in self._records or "constants.pkl" in self._records:
            raise _RejectedFileError(
                "is a zip archive, but not one that torch.save wrote. For a TorchScript model, "
                "call torch.save(model.state_dict(), path) in PyTorch."
            )
        byte_order = self._read_record("byteorder") if "byteorder" in self._records else b"little"
        self._byte_order = {b"little": "<", b"big": ">"}[byte_order]
        self._constructors: dict[str, Callable[..., Any]] = {
            "torch._utils._rebuild_tensor_v2": self._rebuild_tensor,
            "torch._utils._rebuild_parameter": lambda data, flag, _: Parameter(data, flag is True),
            "torch.Size": lambda sizes: Size(_check_sizes(sizes)),
            "torch.device": _rebuild_device,
            "collections.OrderedDict": lambda: OrderedDict(),
            "collections.Counter": lambda counts: Counter(_check_type(counts, dict)),
            "builtins.set": lambda items: set(_check_keys(_check_type(items, list))),
            "builtins.bytes": lambda: b"",
            "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # bytes, in protocol 2
            "numpy.dtype": _rebuild_numpy_dtype,
            "numpy._core.multiarray.scalar": lambda dtype, data: _read_numbers(data, dtype)[0],
            "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),  # BUILD fills it
        }

    def read_value(self) -> Any:
        """Interpret data.pkl."""
        stack: list[Any] = []
        outer_stacks, memo = list[list[Any]](), dict[int, Any]()
        for opcode, argument, _ in pickletools.genops(self._read_record("data.pkl")):
            match name := opcode.name:
                case _ if name in _LITERAL_OPCODES:
                    stack.append(argument)
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    memo[len(memo) if argument is None else int(argument)] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])  # type: ignore[index]
                case "NEWTRUE" | "NEWFALSE":
                    stack.append(name == "NEWTRUE")
                case "EMPTY_TUPLE" | "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET":
                    stack.append(
                        {"TUPLE": tuple, "LIST": list, "DICT": dict, "SET": set}[name[6:]]()
                    )
                case "MARK":
                    outer_stacks.append(stack)
                    stack = []
                case "TUPLE" | "APPENDS" | "SETITEMS" | "ADDITEMS":
                    items, stack = stack, outer_stacks.pop()
                    _add_items(name, stack, items)
                case "TUPLE1" | "TUPLE2" | "TUPLE3" | "APPEND" | "SETITEM":
                    count = 3 if name == "TUPLE3" else 2 if name in ("TUPLE2", "SETITEM") else 1
                    _add_items(name, stack, [stack.pop() for _ in range(count)][::-1])
                case "GLOBAL":
                    stack.append(self._resolve_global(*str(argument).split(" ", 1)))
                case "STACK_GLOBAL":
                    stack[-2:] = [self._resolve_global(stack[-2], stack[-1])]
                case "REDUCE":
                    arguments = self._count_copies(stack.pop())
                    stack[-1] = self._constructors[_check_type(stack[-1], _Global).name](*arguments)
                case "BUILD":
                    self._set_state(stack[-2], stack.pop())
                case "BINPERSID":
                    stack[-1] = self._read_storage(*_check_type(stack[-1], tuple))
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case _:
                    raise _RejectedFileError(
                        f"uses the pickle opcode {name}, which load does not allow. In PyTorch, "
                        "save only tensors, numbers and strings, with the default pickle_protocol."
                    )
        (value,) = stack
        return value

    def _resolve_global(self, module: str, attribute: str) -> Any:
        name = f"{_check_type(module, str):.200}.{_check_type(attribute, str):.200}"
        name = name.replace("__builtin__.", "builtins.").replace("numpy.core.", "numpy._core.")
        if name in _DTYPES:
            return _DTYPES[name]
        if name in self._constructors or name in _STORAGE_DTYPES or name == "numpy.ndarray":
            return _Global(name)
        raise _RejectedFileError(
            f"refers to {name!r}, which load does not allow, since it runs no code from a PyTorch "
            "file. In PyTorch, save only dense real tensors, numbers and strings: for a model, "
            "torch.save(model.state_dict(), path)."
        )

    def _count_bytes(self, byte_count: int) -> None:
        self._byte_count += byte_count
        if self._byte_count > self._byte_limit:
            raise _RejectedFileError(
                f"expands to more than {self._byte_limit:,} bytes, the limit for a file of its "
                "size. If it holds expanded tensors, call .contiguous() on them before saving."
            )

    def _count_copies(self, arguments: Any) -> tuple[Any, ...]:
        """Count a copy of each of `arguments`, since a pickle can pass one object many times."""
        self._count_bytes(_BYTES_PER_ITEM * len(_check_type(arguments, tuple)))
        for value in arguments:
            if isinstance(value, str | bytes | tuple | list | dict):
                item_size = 1 if isinstance(value, str | bytes) else _BYTES_PER_ITEM
                self._count_bytes(item_size * len(value))
        return arguments

    def _read_record(self, name: str) -> bytes:
        info = self._records[name]
        if info.compress_type != zipfile.ZIP_STORED:
            raise _RejectedFileError(
                "is compressed, and torch.save does not compress. Use the file that it wrote."
            )
        self._count_bytes(info.file_size)
        info.CRC = info.CRC or None  # type: ignore[assignment]  # PyTorch can omit checksums
        return self._archive.read(info)

    def _read_storage(self, tag: str, cls: Any, key: str, location: str, count: int) -> np.ndarray:
        """Return a storage as a vector. Its `location`, such as "cuda:0", is ignored."""
        cache_key = _check_type(cls, _Global).name, _check_type(key, str)
        if cache_key not in self._storages:
            stored_dtype, dtype = _STORAGE_DTYPES[cls.name]
            array = np.frombuffer(self._read_record(f"data/{key}"), self._byte_order + stored_dtype)
            if array.size != _check_type(count, int):
                raise ValueError(f"storage {key} has {array.size} elements, not {count}")
            if cls.name == "torch.BFloat16Storage":  # the upper 16 bits of a float32
                array = (array.astype(np.uint32) << 16).view(np.float32)
            with np.errstate(invalid="ignore"):  # a signaling NaN
                self._storages[cache_key] = array.astype(dtype)
        return self._storages[cache_key]

    def _rebuild_tensor(
        self, storage: Any, offset: int, shape: Any, strides: Any, requires_grad: bool, hooks: Any,
        metadata: Any = None,
    ) -> Tensor:  # fmt: skip
        if _check_type(storage, np.ndarray).ndim != 1:
            raise TypeError("a tensor has no storage")
        if metadata:
            raise _RejectedFileError("holds a lazily negated tensor. Save its .resolve_neg().")
        _check_sizes((offset,))
        steps = zip(_check_sizes(shape), _check_sizes(strides), strict=True)
        last_index = offset + sum((size - 1) * stride for size, stride in steps)
        self._count_bytes((element_count := math.prod(shape)) * storage.itemsize)
        if not element_count:
            array = np.empty(shape, storage.dtype)
        elif last_index >= storage.size:
            raise ValueError(f"a tensor reads element {last_index} of {storage.size}")
        else:
            byte_strides = [stride * storage.itemsize for stride in strides]
            array = np.ndarray(
                shape, storage.dtype, storage, offset * storage.itemsize, byte_strides
            )
            if element_count > last_index - offset + 1:  # elements overlap, so writes would too
                array = array.copy()
        return from_array(array).requires_grad_(requires_grad is True)

    def _set_state(self, target: Any, state: Any) -> None:
        if isinstance(target, np.dtype):
            if _check_type(_check_type(state, tuple)[1], str) not in ("|", np.dtype("f8").str[0]):
                raise _RejectedFileError("holds NumPy data of another byte order. Save tensors.")
        elif type(target) is np.ndarray and target.shape == (0,):
            _, shape, dtype, is_fortran, data = self._count_copies(state)
            _read_numbers(data, dtype).reshape(_check_sizes(shape))  # validates the state
            target.__setstate__((1, shape, dtype, is_fortran is True, data))  # type: ignore[arg-type]
        else:  # a state_dict's `_metadata` attribute holds layer versions, which are not used
            _check_type(target, OrderedDict)


def _add_items(opcode: str, stack: list[Any], items: list[Any]) -> None:
    """Push a tuple of `items`, or add them to the container at the top of `stack`."""
    if opcode.startswith("TUPLE"):
        stack.append(tuple(items))
    elif opcode.startswith("APPEND"):
        _check_type(stack[-1], list).extend(items)
    elif opcode == "ADDITEMS":
        _check_type(stack[-1], set).update(_check_keys(items))
    else:
        for key, value in zip(_check_keys(items[::2]), items[1::2], strict=True):
            _check_type(stack[-1], dict)[key] = value


def _check_type(value: Any, cls: type) -> Any:
    if not isinstance(value, cls):
        raise TypeError(f"expected {cls.__name__}, found {type(value).__name__}")
    return value


def _check_sizes(sizes: Any) -> tuple[int, ...]:
    if len(_check_type(sizes, tuple)) > 64 or not all(
        type(size) is int and 0 <= size < 2**63 for size in sizes
    ):
        raise ValueError("a size, stride or offset is out of range")
    return sizes


def _check_keys(keys: list[Any]) -> Iterable[Any]:
    """Return `keys`, after checking that each can be hashed in bounded time."""
    for key in keys:
        items = [key]
        for item in items:  # grows during the loop
            items += item if isinstance(item, tuple) else ()
            if len(items) > MAX_KEY_ITEM_COUNT or (type(item) is int and item.bit_length() > 64):
                raise ValueError("a dict key or set member is too large")
    return keys


def _rebuild_device(name: str, index: int | None = None) -> device:
    return device(_check_type(name, str), None if index is None else _check_sizes((index,))[0])


def _rebuild_numpy_dtype(code: str, *flags: Any) -> np.dtype:
    if _check_type(code, str)[:1] not in "biuf" or code[1:] not in ("1", "2", "4", "8"):
        raise _RejectedFileError(f"holds NumPy data of type {code[:20]!r}. Save it as a list.")
    return np.dtype(code)


def _read_numbers(data: Any, dtype: Any) -> np.ndarray:
    return np.frombuffer(_check_type(data, bytes), _check_type(dtype, np.dtype))
