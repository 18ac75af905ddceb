"""Wherever state is stored and however it is read, a replay sees a change to it."""

import argparse
import array
import collections
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import importlib
import logging
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim
from tinygrad_mlp.execution.object_model import get_implicit_attributes
from tinygrad_mlp.nn import functional as F

CALL_COUNT = 4  # enough to reach the generated fast path


class Plain:
    def __init__(self, value=None):
        self.value = value


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Computed(Plain):
    @property
    def computed(self):
        return self.value

    def __getitem__(self, key):
        return self.value

    def __getattr__(self, name):
        if name != "dynamic":
            raise AttributeError(name)
        return self.value


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


def make_module(value):
    module = types.ModuleType("user_settings")
    module.value = value
    return module


def set_value(holder, value):
    holder.value = value


def attach_value(holder, value):
    holder.value = value
    return holder


def make_cell(value):
    def write(new_value):
        nonlocal value
        value = new_value

    return types.SimpleNamespace(read=lambda: value, write=write)


def make_context_variable(value):
    return contextvars.ContextVar("value", default=value)


def make_object_array(value):
    holder = np.empty(1, object)
    holder[0] = value
    return holder


ATTRIBUTE_READS = [
    "{}.value",
    "getattr({}, 'value')",
    "getattr({}, 'value', None)",
    "getattr({}, 'VALUE'.lower())",
    "operator.attrgetter('value')({})",
    "functools.reduce(getattr, ['value'], {})",
    "[holder.value for holder in [{}]][0]",
]
ITEM_READS = ["{}['k']", "{}.get('k')", "next(iter({}.values()))", "{{**{}}}['k']"]
INDEX_READS = ["{}[0]", "{}[-1]", "[*{}][0]", "operator.itemgetter(0)({})"]
set_key = lambda holder, value: holder.update(k=value)  # noqa: E731
set_index = lambda holder, value: holder.__setitem__(0, value)  # noqa: E731

# How to create a holder of a value, the expressions that read it, and how to replace it.
HOLDERS = {
    "instance": (Plain, [*ATTRIBUTE_READS, "vars({})['value']", "copy.copy({}).value"], set_value),
    "instance dict": (Plain, ["{}.__dict__['value']"], lambda h, v: vars(h).update(value=v)),
    "slots": (Slotted, [*ATTRIBUTE_READS, "dataclasses.replace({}).value"], set_value),
    "descriptor": (Computed, ["{}.computed", "{}['any']", "{}.dynamic"], set_value),
    "namespace": (lambda v: argparse.Namespace(value=v), ATTRIBUTE_READS, set_value),
    "Python module": (make_module, ATTRIBUTE_READS, set_value),
    "Module": (lambda v: attach_value(nn.Tanh(), v), ATTRIBUTE_READS, set_value),
    "tensor": (lambda v: attach_value(tg.ones(1), v), ATTRIBUTE_READS, set_value),
    "function": (lambda v: attach_value(lambda: None, v), ATTRIBUTE_READS, set_value),
    "class": (
        lambda v: type("Settings", (), {"value": staticmethod(v)}),
        [*ATTRIBUTE_READS, "{}().value"],
        lambda h, v: set_value(h, staticmethod(v)),
    ),
    "shadowed class attribute": (
        lambda v: type("Settings", (), {"value": staticmethod(v)})(),
        ATTRIBUTE_READS,
        set_value,
    ),
    "dict": (lambda v: {"k": v}, ITEM_READS, set_key),
    "defaultdict": (lambda v: collections.defaultdict(int, k=v), ITEM_READS, set_key),
    "ChainMap": (lambda v: collections.ChainMap({"k": v}), ITEM_READS, set_key),
    "UserDict": (lambda v: collections.UserDict(k=v), ITEM_READS, set_key),
    "dict subclass": (lambda v: AttributeDict(k=v), [*ITEM_READS, "{}.k"], set_key),
    "list": (lambda v: [v], INDEX_READS, set_index),
    "long list": (lambda v: [v] * 20, INDEX_READS[::2], set_index),
    "deque": (lambda v: collections.deque([v], 1), INDEX_READS, lambda h, v: h.append(v)),
    "object array": (make_object_array, INDEX_READS, set_index),
    "closure": (make_cell, ["{}.read()"], lambda h, v: h.write(v)),
    "default": (
        lambda v: lambda value=v: value,
        ["{}()"],
        lambda h, v: setattr(h, "__defaults__", (v,)),
    ),
    "context variable": (make_context_variable, ["{}.get()"], lambda h, v: h.set(v)),
    "partial": (
        lambda v: functools.partial(dict, k=v),
        ["{}()['k']"],
        lambda h, v: h.keywords.update(k=v),
    ),
    "frozendict": (lambda v: frozendict(k=v), ITEM_READS, None),
    "mapping proxy": (lambda v: types.MappingProxyType({"k": v}), ITEM_READS, None),
    "tuple": (lambda v: (v,), INDEX_READS, None),
    "bound method": (lambda v: [v].__getitem__, ["{}(0)"], None),
}
# Code that evaluates EXPRESSION, which refers to the global `root`, when `read()` is called.
READERS = [
    "def read(): return EXPRESSION",
    "def read(root=root): return EXPRESSION",
    "read = (lambda root: lambda: EXPRESSION)(root)",
    "def read(): return sum(EXPRESSION for _ in range(1))",
    "class Reader:\n def __init__(self): self.x = EXPRESSION\nread = lambda: Reader().x",
    "class Reader:\n def __float__(self): return EXPRESSION\nread = lambda: float(Reader())",
    "@tg.no_grad()\ndef read(): return EXPRESSION",
    "def read():\n class Local: x = EXPRESSION\n return Local.x",
]


@settings(max_examples=400)
@given(data=st.data(), reader=st.sampled_from(READERS))
def test_change_to_nested_state_is_detected(data, reader):
    names = data.draw(st.lists(st.sampled_from(sorted(HOLDERS)), min_size=1, max_size=3))
    mutable_depths = [depth for depth, name in enumerate(names) if HOLDERS[name][2]]
    if not mutable_depths:
        return
    expression = "root"
    for name in names:
        expression = data.draw(st.sampled_from(HOLDERS[name][1])).format(expression)

    def build_holders(value):
        holders = [value]
        for name in reversed(names):
            holders.insert(0, HOLDERS[name][0](holders[0]))
        return holders

    holders, depth = build_holders(1.0), data.draw(st.sampled_from(mutable_depths))
    namespace = {module.__name__: module for module in (copy, dataclasses, functools, operator)}
    namespace |= {"__name__": "user_script", "tg": tg, "root": holders[0]}
    source = reader.replace("EXPRESSION", expression)
    exec(f"{source}\ndef scale(x): return x * read()", namespace)
    compiled, x = tg.compile(namespace["scale"]), tg.ones(())
    assert [compiled(x).item() for _ in range(CALL_COUNT)] == [1] * CALL_COUNT
    assert compiled.traces == 1
    HOLDERS[names[depth]][2](holders[depth], build_holders(2.0)[depth + 1])
    assert compiled(x).item() == 2


def store_in_data_frame(patch):
    table = pytest.importorskip("pandas").DataFrame({"weight": [1.0], "name": ["a"]})
    return lambda: table["weight"].sum(), lambda: table.iloc.__setitem__((0, 0), 2.0)


def store_behind_view(patch):
    values = (table := {"weight": 1.0}).values()
    return lambda: sum(values), lambda: table.update(weight=2.0)


def store_in_format_field(patch):
    holder, template = Plain(1), "{0.value}"
    return lambda: int(template.format(holder)), lambda: set_value(holder, 2)


def store_in_namespace_equality(patch):
    left, right = types.SimpleNamespace(value=1), types.SimpleNamespace(value=1)
    return lambda: 1 + (left != right), lambda: set_value(left, 2)


def store_in_caught_attribute_error(patch):
    tensors = [tg.ones(1)]

    def read():
        try:
            return next(iter(tensors)).value
        except AttributeError:
            return 1

    return read, lambda: set_value(tensors[0], 2)


def store_in_instance_dict(patch):
    holder = Plain(1)
    return lambda: holder.value, lambda: setattr(holder, "__dict__", {"value": 2})


def store_in_new_property(patch):
    holder = Plain(1)
    return lambda: holder.value, lambda: patch.setattr(Plain, "value", property(lambda _: 2), False)


def store_in_logger_level(patch):
    logger = logging.Logger("test", 1)
    return lambda: logger.level, lambda: logger.setLevel(2)


def store_in_base_class(patch):
    cls = type("Child", (type("Parent", (), {"weight": 1.0}),), {})
    return lambda: cls().weight, lambda: setattr(cls, "weight", 2.0)


def store_in_array(patch):
    values = np.ones(2)
    return lambda: values.mean(), lambda: values.fill(2)


def store_in_large_array(patch):
    values = np.ones(2**14)
    return lambda: values.max(), lambda: values.put(5000, 2)


def store_in_mask(patch):
    values = np.ma.array([1.0, 2.0], mask=[False, True])
    return lambda: values.max(), lambda: values.mask.fill(False)


def store_in_length(patch):
    log = []
    return lambda: len(log) + 1, lambda: log.append(0)


def store_in_set(patch):
    members = {1}
    return lambda: max(members), lambda: members.symmetric_difference_update({1, 2})


def store_in_ctypes(patch):
    number = ctypes.c_double(1)
    return lambda: number.value, lambda: setattr(number, "value", 2)


def store_in_bytearray(patch):
    values = bytearray([1])
    return lambda: values[0], lambda: values.insert(0, 2)


def store_in_typed_array(patch):
    values = array.array("d", [1])
    return lambda: values[0], lambda: values.insert(0, 2)


def store_in_getenv(patch):
    return lambda: int(os.getenv("TEST_SCALE", "1")), lambda: patch.setenv("TEST_SCALE", "2")


def store_in_environ(patch):
    patch.setenv("TEST_SCALE", "1")
    return lambda: int(os.environ["TEST_SCALE"]), lambda: patch.setenv("TEST_SCALE", "2")


def store_in_argv(patch):
    patch.setattr(sys, "argv", ["script"])
    return lambda: len(sys.argv), lambda: sys.argv.append("--flag")


def store_in_missing_attribute(patch):
    module = make_module(None)
    return lambda: getattr(module, "gain", 1), lambda: setattr(module, "gain", 2)


def store_in_shadowed_builtin(patch):
    namespace = {}
    return eval("lambda: abs(-1)", namespace), lambda: namespace.update(abs=lambda x: 2)


def store_in_weak_reference(patch):
    reference = weakref.ref(holder := Plain(1))
    return lambda: reference().value, lambda: set_value(holder, 2)


def store_in_class_identity(patch):
    holder, other = Plain(), type("Other", (Plain,), {})
    return lambda: 1 + isinstance(holder, other), lambda: setattr(holder, "__class__", other)


def store_in_code(patch):
    def read():
        return 1

    return read, lambda: setattr(read, "__code__", (lambda: 2).__code__)


def store_in_enum_member(patch):
    member = enum.Enum("Mode", {"FAST": [1]}).FAST
    return lambda: member.value[0], lambda: member.value.insert(0, 2)


def store_in_cached_result(patch):
    get_settings = functools.cache(lambda: {"scale": 1})
    get_settings()
    return lambda: get_settings()["scale"], lambda: get_settings().update(scale=2)


def store_behind_cleared_cache(patch):
    holder = Plain(1)
    read = functools.cache(lambda: holder.value)
    read()
    return read, lambda: (set_value(holder, 2), read.cache_clear())


def store_in_dispatch_table(patch):
    read = functools.singledispatch(lambda value: 1)
    return lambda: read(0), lambda: read.register(int, lambda value: 2)


def store_in_library_method(patch):
    layer, x = nn.Softsign(), tg.zeros(())
    return lambda: layer(x) + 1, lambda: patch.setattr(nn.Softsign, "forward", lambda *_: 1)


def store_in_library_function(patch):
    x = tg.ones(())
    return lambda: F.relu(x), lambda: patch.setattr(F, "relu", lambda x: 2)


def store_in_earlier_library_patch(patch):
    layer, holder, x = nn.Softsign(), Plain(1), tg.zeros(())
    patch.setattr(nn.Softsign, "forward", lambda self, x: holder.value)
    return functools.partial(layer, x), lambda: set_value(holder, 2)


def store_in_numpy_function(patch):
    return lambda: np.cbrt(1.0), lambda: patch.setattr(np, "cbrt", lambda x: 2)


def store_in_instance_method(patch):
    layer, x = nn.Identity(), tg.ones(())
    return lambda: layer(x), lambda: setattr(layer, "forward", lambda x: 2)


STORES = {name: value for name, value in globals().copy().items() if name.startswith("store_")}


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_change_to_hidden_state_is_detected(store, monkeypatch):
    read, change = store(monkeypatch)
    compiled, x = tg.compile(lambda x: x * read()), tg.ones(1)
    assert [compiled(x).item() for _ in range(CALL_COUNT)] == [1] * CALL_COUNT
    assert compiled.traces == 1
    change()
    assert [compiled(x).item() for _ in range(2)] == [2, 2]
    assert compiled.traces == 2


@pytest.mark.parametrize(
    "source",
    [
        "def scale(x):\n from .settings import SCALE\n return x * SCALE",
        "def scale(x):\n from . import settings\n return x * settings.SCALE",
        "def scale(x):\n import user_package.settings as s\n return x * s.SCALE",
        "def scale(x):\n import user_package.settings\n return x * user_package.settings.SCALE",
        "lazy from . import settings\ndef scale(x): return x * settings.SCALE",
        "lazy import user_package.settings\ndef scale(x): return x * user_package.settings.SCALE",
    ],
)
def test_first_import_compiles_once_and_is_guarded(source, tmp_path, monkeypatch):
    package = tmp_path / "user_package"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "settings.py").write_text("import tinygrad_mlp as tg\nSCALE = tg.ones(2**13) * 3")
    (package / "model.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        compiled, x = tg.compile(importlib.import_module("user_package.model").scale), tg.ones(1)
        assert [compiled(x)[0].item() for _ in range(CALL_COUNT)] == [3] * CALL_COUNT
        sys.modules["user_package.settings"].SCALE = 2
        assert (compiled(x).item(), compiled.traces) == (2, 2)
    finally:
        for name in ("user_package", "user_package.model", "user_package.settings"):
            sys.modules.pop(name, None)


def test_unused_state_may_change_without_a_new_trace():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.data, self.log = nn.Linear(2, 2), np.zeros(2**14), []
            self.settings = {"scale": 2, "step": 0, "lock": threading.Lock()}

        def forward(self, x):
            output = self.layer(x)
            return output.data * self.settings["scale"] if self.layer else self.log

    model = Model()
    model.layer.data = model.data
    compiled = tg.compile(lambda x: model(x))
    for step in range(CALL_COUNT):
        model.data[0] = model.settings["step"] = step
        model.log.append(step)
        compiled(tg.ones(2))
    assert compiled.traces == 1


def test_fit_detects_a_global_that_a_constructor_reads():
    def train(compile):
        settings = {"weight": 1.0}

        class WeightedLoss(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = settings["weight"]

            def forward(self, prediction, target):
                return self.weight * F.mse_loss(prediction, target)

        tg.manual_seed(0)
        model = nn.Linear(2, 1)
        return tg.fit(
            model,
            lambda prediction, target: WeightedLoss()(prediction, target),
            optim.SGD(model.parameters(), lr=1e-4),
            tg.ones(4, 2),
            tg.ones(4, 1),
            epochs=3,
            callback=lambda history: settings.update(weight=settings["weight"] * 10),
            compile=compile,
        ).train_loss

    assert train(True) == pytest.approx(train(False), rel=1e-4)


LAYERS = [
    nn.Linear(4, 4),
    nn.Dropout(),
    nn.BatchNorm1d(4),
    nn.LayerNorm(4),
    nn.PReLU(),
    nn.GELU(),
    nn.Softmax(1),
    nn.Flatten(),
    nn.Sequential(nn.Tanh()),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_every_attribute_that_a_library_layer_reads_is_guarded(layer, monkeypatch):
    guarded_names, read_names = get_implicit_attributes(type(layer)), set()

    def record_read(self, name):
        read_names.add(name)
        return object.__getattribute__(self, name)

    monkeypatch.setattr(type(layer), "__getattribute__", record_read, raising=False)
    layer(tg.ones(3, 4))
    assert read_names & vars(layer).keys() <= guarded_names
