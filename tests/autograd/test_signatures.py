"""`inspect.signature` evaluates annotations, so each name in one must exist at run time."""

import importlib
import inspect
import pkgutil

import pytest

import tinygrad_mlp as tg

MODULE_NAMES = [
    module.name
    for module in pkgutil.walk_packages(tg.__path__, "tinygrad_mlp.", onerror=print)
    if not module.name.endswith("__main__")
]


def collect_functions(namespace, module_name):
    """Yield the functions and methods that the module `module_name` defines in `namespace`."""
    for member in list(vars(namespace).values()):
        member = member.fget if isinstance(member, property) else member
        member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if inspect.isfunction(member):
            if member.__module__.startswith("tinygrad_mlp"):
                yield member
        elif inspect.isclass(member) and inspect.ismodule(namespace):
            if member.__module__ == module_name:
                yield from collect_functions(member, module_name)


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_every_function_has_a_signature(module_name):
    for function in collect_functions(importlib.import_module(module_name), module_name):
        inspect.signature(function)
