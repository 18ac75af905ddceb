"""Alias `torch` and its submodules to this library for the rest of the process."""

import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from .. import errors, nn
from .shims import datasets, tensorboard, transforms
from .torch_compile import compile_with_fallback

PYTORCH_VERSION = "2.16.0"  # the release whose numerical results this library matches
_PACKAGE_NAME = __name__.partition(".")[0]
# Maps a module of this library to the PyTorch submodules whose contents it has.
_MODULE_ALIASES = {
    "nn": """nn.modules nn.modules.module nn.modules.linear nn.modules.activation
        nn.modules.batchnorm nn.modules.container nn.modules.dropout nn.modules.normalization
        nn.modules.flatten nn.modules.sparse nn.modules.distance nn.modules.lazy""",
    "nn.losses": "nn.modules.loss",
    "nn.utils": "nn.utils.clip_grad nn.utils.convert_parameters",
    "optim": """optim.sgd optim.adam optim.adamw optim.adadelta optim.adagrad optim.rmsprop
        optim.adamax optim.nadam optim.radam optim.rprop optim.lbfgs""",
    "autograd": "autograd.grad_mode",
}
_SHIMS = {
    "torchvision": ModuleType("torchvision"),
    "torchvision.datasets": datasets,
    "torchvision.datasets.mnist": datasets,
    "torchvision.transforms": transforms,
    "torchvision.transforms.transforms": transforms,
    "torchvision.transforms.v2": transforms,
    "torch.utils.tensorboard": tensorboard,
    "torch.utils.tensorboard.writer": tensorboard,
}
# Often imported but not used. Accessing an attribute of one raises an error.
_EMPTY_MODULES = "distributed multiprocessing nn.parallel utils.data.distributed"
# Weight initialisers test `isinstance(layer, nn.Conv2d)` even on a dense network.
_PLACEHOLDER_LAYERS = "Conv1d Conv2d Conv3d ConvTranspose2d BatchNorm2d GroupNorm GRU LSTM RNN"


def install_torch_alias() -> None:
    """Register this library as `torch`, and turn usage errors that PyTorch allows into warnings."""
    torch = _copy_module(sys.modules[_PACKAGE_NAME], "torch")
    vars(torch).update(
        __version__=f"{PYTORCH_VERSION}+{_PACKAGE_NAME}",
        version=SimpleNamespace(cuda=None),
        compile=compile_with_fallback,
    )
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{_PACKAGE_NAME}."):
            sys.modules[name.replace(_PACKAGE_NAME, "torch", 1)] = module
            if isinstance(module, ModuleType) and name.split(".")[1] in vars(torch):
                vars(module).setdefault("__path__", [])  # lets `_FallbackImporter` see its names
    sys.modules["torch"] = torch
    for name in _PLACEHOLDER_LAYERS.split():
        setattr(nn, name, _make_placeholder_layer(name))
    for source, paths in _MODULE_ALIASES.items():
        for path in paths.split():
            _register_module(_copy_module(sys.modules[f"torch.{source}"], f"torch.{path}"))
    for path in _EMPTY_MODULES.split():
        _register_module(_copy_module(ModuleType(path), f"torch.{path}"))
    vars(sys.modules["torch.nn.modules.batchnorm"]).update(_BatchNorm=nn.BatchNorm1d)
    for name, module in _SHIMS.items():
        _register_module(_copy_module(module, name))
    sys.meta_path.insert(0, _FallbackImporter("torch", "torchvision"))
    sys.meta_path.append(_FallbackImporter(_PACKAGE_NAME))  # the real name of `torch.nn` and others
    errors.tolerate_usage_errors = True


def _copy_module(module: ModuleType, name: str) -> ModuleType:
    """Return a package called `name` that has the attributes of `module`."""
    copy = ModuleType(name, module.__doc__)
    vars(copy).update({key: value for key, value in vars(module).items() if key[:2] != "__"})
    vars(copy).update(
        __file__=getattr(module, "__file__", __file__),
        __path__=[],
        __spec__=ModuleSpec(name, None, is_package=True),
        __getattr__=errors.make_missing_name_handler(_PACKAGE_NAME if name == "torch" else name),
    )
    return copy


def _register_module(module: ModuleType) -> None:
    parent, _, attribute = module.__name__.rpartition(".")
    sys.modules[module.__name__] = module
    if parent:
        setattr(sys.modules[parent], attribute, module)


def _make_placeholder_layer(name: str) -> type:
    def raise_unsupported(*args: Any, **kwargs: Any) -> None:
        raise errors.make_missing_name_error(nn.__name__, name)

    return type(name, (nn.Module,), {"__init__": raise_unsupported})


class _UnsupportedName(ModuleType):
    """The result of importing a missing module, class or function. Any use of it is an error."""

    def __getattr__(self, name: str) -> NoReturn:
        raise errors.make_missing_name_error(self.__name__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        owner, _, name = self.__name__.rpartition(".")
        raise errors.make_missing_name_error(owner, name)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (type(self.__name__, (), {"__init__": self.__call__}),)


class _FallbackImporter(Loader):
    """Imports any public name under `packages`, since programs import more than they use.

    `from package import name` tries `name` as a submodule if the attribute is missing.
    """

    def __init__(self, *packages: str) -> None:
        self._prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_match = name.startswith(self._prefixes) and "._" not in name
        return ModuleSpec(name, self, is_package=True) if is_match else None

    def exec_module(self, module: ModuleType) -> None:
        parent, _, name = module.__name__.rpartition(".")
        if (existing := getattr(sys.modules[parent], name, None)) is None:
            module.__class__ = _UnsupportedName
        else:  # a module that is imported lazily
            sys.modules[module.__name__] = existing
