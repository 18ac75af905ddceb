"""Extends the JSON encoding to whole Modules.

A Module is stored as its class name, members and attributes, and is rebuilt through the public API.
This library's classes and functions are stored by public name, such as "nn.Linear", so a file does
not depend on the package's layout. An attribute of any other type is pickled.
"""

import io
import sys
import warnings
from collections import OrderedDict
from typing import Any
lazy import pickle
lazy import pkgutil

import numpy as np

from .. import dtypes
from ..autograd import Size, Tensor
from ..devices import device
from ..errors import PACKAGE_DIRECTORY
from ..nn import Module
from ..nn.utils.parametrizations import SpectralNorm, WeightNorm, make_parametrized_class
from .json_encoding import decode_value, encode_value

_PACKAGE_NAME = __name__.partition(".")[0]
_PUBLIC_NAMESPACES = ("Tensor.", "", "optim.swa_utils.", "nn.init.", "nn.functional.", "nn.")
# Maps a section of the file to the registry that it is read from, which has PyTorch's name.
_REGISTRIES = {
    section: f"_{section}"
    for section in ("parameters", "buffers", "modules", "forward_pre_hooks", "forward_hooks")
}
_FORMULA_TYPES: dict[str, Any] = {"weight_norm": WeightNorm, "spectral_norm": SpectralNorm}
_LIBRARY_VALUE_TYPES = (Module, Tensor, Size, device, dtypes.dtype, *_FORMULA_TYPES.values())
_JSON_ENCODED_TYPES = {type(None), bool, int, float, str, tuple, list, set, dict, OrderedDict}


class Encoder:
    """Encodes one value for `save`. `arrays` receives its arrays, by name."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.has_modules = False
        self._shared: dict[int, tuple[int, Any]] = {}  # by id: the index in the file, the object
        self._public_names: dict[int, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        """Return `value` as JSON data. `path` is its dotted name."""
        if not isinstance(value, Module):
            return encode_value(value, path, self.arrays, self.encode)
        if not self.has_modules:
            self.has_modules, self._public_names = True, _collect_public_names()
        return self._encode_member(value, path)

    def _encode_member(self, value: Any, path: str) -> Any:
        if id(value) in self._shared:
            return ["reference", self._shared[id(value)][0]]
        if isinstance(value, Module | Tensor):
            self._shared[id(value)] = (index := len(self._shared)), value
            if isinstance(value, Module):
                class_name = self._get_class_name(type(value))
                return ["module", index, class_name, self._encode_sections(value, path)]
            return ["shared", index, encode_value(value, path, self.arrays, self._encode_member)]
        if id(value) in self._public_names:
            return ["public_name", self._public_names[id(value)]]
        for tag, cls in _FORMULA_TYPES.items():
            if type(value) is cls:
                return ["formula", tag, vars(value)]
        if type(value) in _JSON_ENCODED_TYPES or isinstance(value, _LIBRARY_VALUE_TYPES):
            return encode_value(value, path, self.arrays, self._encode_member)
        return self._encode_pickle(value, path)

    def _get_class_name(self, cls: type) -> str:
        while _is_library_object(cls) and "__reduce_ex__" in vars(cls):  # compiled or parametrized
            cls = cls.__bases__[0]
        if "<locals>" in cls.__qualname__:
            _warn(f"load cannot rebuild {cls.__qualname__}: define it at the top level of a file.")
        return self._public_names.get(id(cls), f"{cls.__module__}:{cls.__qualname__}")

    def _encode_sections(self, module: Module, path: str) -> dict[str, Any]:
        state = vars(module)
        sections = {section: state[registry] for section, registry in _REGISTRIES.items()}
        excluded = {*vars(Module()), *(name for names in sections.values() for name in names)}
        sections["attributes"] = {name: state[name] for name in state if name not in excluded}
        sections["attributes"]["training"] = module.training
        sections["parametrizations"] = {
            name[1:].removesuffix("_formula"): sections["attributes"].pop(name)
            for name, value in state.items()
            if type(value) in _FORMULA_TYPES.values()
        }
        encoded: dict[str, Any] = {section: {} for section in sections} | {"omitted": []}
        for section, members in sections.items():
            for name, value in members.items():
                label = f"{section}[{name}]" if section.endswith("hooks") else name
                member_path, shared_count = f"{path}.{label}".lstrip("."), len(self._shared)
                try:
                    encoded[section][str(name)] = self._encode_member(value, member_path)
                except (AttributeError, RuntimeError, TypeError, pickle.PicklingError) as error:
                    while len(self._shared) > shared_count:
                        self._shared.popitem()
                    encoded["omitted"].append(member_path)
                    _warn(f"save omits {member_path} ({error}). Set it again after loading.")
        if buffers := sections["buffers"]:
            saved = module.state_dict()
            encoded["non_persistent"] = [
                name for name in buffers if buffers[name] is not None and name not in saved
            ]
        return encoded

    def _encode_pickle(self, value: Any, path: str) -> Any:
        """Pickle `value`. The library's objects in it are encoded separately."""
        members: list[Any] = []

        def encode_library_object(obj: Any) -> int | None:
            if isinstance(obj, _LIBRARY_VALUE_TYPES) or id(obj) in self._public_names:
                members.append(self._encode_member(obj, f"{path}.{len(members)}"))
                return len(members) - 1
            if _is_library_object(obj) and not hasattr(obj, "__self__"):
                raise TypeError(f"it holds a {type(obj).__name__} that has no stable format")
            return None

        pickler = pickle.Pickler(file := io.BytesIO(), 5)
        pickler.persistent_id = encode_library_object  # type: ignore[method-assign]
        pickler.dump(value)
        return ["pickle", self.encode(np.frombuffer(file.getvalue(), np.uint8), path), members]


class Decoder:
    """Decodes what `Encoder` produced, given its `arrays`. A Module's code may be imported."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays, self._shared = arrays, dict[int, Any]()

    def decode(self, encoded: Any) -> Any:
        match encoded:
            case ["reference", index]:
                return self._shared[index]
            case ["shared", index, tensor]:
                return self._shared.setdefault(index, self.decode(tensor))
            case ["public_name", name]:
                return _import_object(name)
            case ["module", index, class_name, sections]:
                module = self._shared[index] = object.__new__(_import_object(class_name))
                self._restore_module(module, sections)
                return module
            case ["formula", tag, fields]:
                vars(formula := object.__new__(_FORMULA_TYPES[tag])).update(fields)
                return formula
            case ["pickle", array, members]:
                values = [self.decode(member) for member in members]
                unpickler = pickle.Unpickler(io.BytesIO(self.decode(array).tobytes()))
                unpickler.persistent_load = values.__getitem__  # type: ignore[method-assign]
                return unpickler.load()
        return decode_value(encoded, self._arrays, self.decode)

    def _restore_module(self, module: Module, sections: dict[str, Any]) -> None:
        Module.__init__(module)
        non_persistent = sections.get("non_persistent", ())
        for section, register in {  # in the order of encoding, which references rely on
            "parameters": module.register_parameter,
            "buffers": lambda name, x: module.register_buffer(name, x, name not in non_persistent),
            "modules": module.add_module,
            "forward_pre_hooks": lambda _, hook: module.register_forward_pre_hook(hook),
            "forward_hooks": lambda _, hook: module.register_forward_hook(hook),
            "attributes": vars(module).__setitem__,
            "parametrizations": lambda name, formula: _parametrize_module(module, name, formula),
        }.items():
            for name, value in sections[section].items():
                register(name, self.decode(value))
        for path in sections["omitted"]:
            _warn(f"{path} could not be saved, so the loaded model lacks it. Set it again.")


def _parametrize_module(module: Any, name: str, formula: Any) -> None:
    setattr(module, f"_{name}_formula", formula)
    module.__class__ = make_parametrized_class(module.__class__, name)


def _warn(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=(PACKAGE_DIRECTORY,))


def _is_library_object(obj: Any) -> bool:
    return str(getattr(obj, "__module__", "")).partition(".")[0] == _PACKAGE_NAME


def _collect_public_names() -> dict[int, str]:
    """Return the name of each public class and function, by its id."""
    names = {}
    for prefix in _PUBLIC_NAMESPACES:
        namespace: Any = sys.modules[_PACKAGE_NAME]
        for part in prefix.split(".")[:-1]:
            namespace = getattr(namespace, part, None)
        for name in dir(namespace):
            value = None if name.startswith("_") else getattr(namespace, name, None)
            if callable(value) and not isinstance(value, _LIBRARY_VALUE_TYPES):
                if _is_library_object(getattr(value, "func", value)):
                    names[id(value)] = prefix + name
    return names


def _import_object(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name if ":" in name else f"{_PACKAGE_NAME}:{name}")
    except (AttributeError, ImportError, ValueError) as error:
        raise RuntimeError(
            f"load cannot import {name}. Define or import it as the program that saved it did. "
            "To read only the weights, use safetensors.numpy.load_file(path)."
        ) from error
