"""Ordinary code compiles once. Anything else is refused at its line, with no side effect."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import itertools
import logging
import math
import operator
import os
import pathlib
import queue
import random
import re
import statistics
import sys
import threading
import time
import typing
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.compiler.differential import assert_close
from tinygrad_mlp import nn, optim

LOGGER = logging.getLogger(__name__)
ARGUMENTS = argparse.Namespace(scale=2.0, output=pathlib.Path("results"))
PATTERN = re.compile("a+")


class Mode(enum.IntEnum):
    FAST = 2

    def get_factor(self):
        return self.value * 2


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 2.0
    widths: tuple = (1, 2)
    options: dict = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def total_width(self):
        return sum(self.widths)


class Point(typing.NamedTuple):
    x: float
    y: float = 1.0


class Square(tg.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, grad):
        return 2 * context.saved_tensors[0] * grad


SETTINGS, INNER = Settings(), tg.compile(lambda x: x * ARGUMENTS.scale)
COMPILED_MODULE = tg.compile(nn.Linear(2, 2).requires_grad_(False))


@contextlib.contextmanager
def provide_scale():
    yield 2


@functools.lru_cache(maxsize=8)
def make_ramp(length):
    return tg.arange(length) * 2.0


def match_point(x):
    match Point(2.0):
        case Point(scale, _):
            return x * scale


def use_context_manager(x):
    with provide_scale() as scale, contextlib.suppress(KeyError), np.errstate(all="ignore"):
        return x * scale


def import_optional_package(x):
    try:
        import no_such_package
    except ImportError:
        return x * 2
    return no_such_package


def warn_and_continue(x):
    with warnings.catch_warnings(action="ignore"):
        warnings.warn("deprecated", stacklevel=1)
    return x


ORDINARY_FUNCTIONS = {
    "math": lambda x: x * math.sqrt(math.pi) + math.prod(x.shape) + sys.float_info.epsilon,
    "builtins": lambda x: x * sum(sorted(map(abs, range(3)))) * len(str(x.dtype).split(".")),
    "itertools": lambda x: sum(x * a * b for a, b in itertools.pairwise(range(4))),
    "functools": lambda x: functools.reduce(operator.mul, [x, functools.partial(tg.add, x)(1)]),
    "collections": lambda x: x * collections.Counter("aab")["a"] * len(collections.deque([1])),
    "dataclass": lambda x: x * Settings().scale * (Settings() == SETTINGS) * len(repr(SETTINGS)),
    "asdict": lambda x: x * dataclasses.asdict(SETTINGS)["scale"],
    "replace": lambda x: x * dataclasses.replace(SETTINGS, scale=3).scale,
    "deepcopy": lambda x: x * copy.deepcopy(SETTINGS).scale,
    "cached_property": lambda x: x * SETTINGS.total_width,
    "lru_cache": lambda x: x * make_ramp(2),
    "argparse": lambda x: x * ARGUMENTS.scale * vars(ARGUMENTS)["scale"],
    "frozendict": lambda x: x * frozendict(a=2)["a"],
    "enum": lambda x: x * Mode.FAST.get_factor() * Mode(2) * len(Mode.FAST.name) * len(list(Mode)),
    "named tuple": lambda x: x * Point(2.0)._replace(y=3).y,
    "class pattern": match_point,
    "numbers": lambda x: x * float(fractions.Fraction(1, 2)) * float(decimal.Decimal("0.5")),
    "statistics": lambda x: x * statistics.fmean([1, 2]),
    "regular expression": lambda x: x * len(PATTERN.findall("aba")) * len(re.sub("a", "", "ab")),
    "typing": lambda x: typing.cast(tg.Tensor, x) * isinstance(x, tg.Tensor | pathlib.Path),
    "NumPy constants": lambda x: x * np.pi + np.finfo(np.float32).eps + np.float32(2),
    "NumPy functions": lambda x: x * np.linalg.norm(np.linspace(0, 1, 3).reshape(1, -1).sum(0)),
    "seeded NumPy generator": lambda x: x * np.random.default_rng(0).normal(),
    "seeded Python generator": lambda x: x * random.Random(0).uniform(0, 1),
    "default dtype": lambda x: x * tg.ones(2, dtype=tg.get_default_dtype()),
    "print": lambda x: (print("shape", x.shape), print(SETTINGS, file=sys.stderr), x)[-1],
    "stream": lambda x: (sys.stdout.write("step"), sys.stdout.flush(), x)[-1],
    "logging": lambda x: (LOGGER.warning("%s", x.shape), logging.getLogger().info("a"), x)[-1],
    "warnings": warn_and_continue,
    "context manager": use_context_manager,
    "optional import": import_optional_package,
    "Function": lambda x: tg.autograd.grad(Square.apply(y := x.clone().requires_grad_()).sum(), y)[
        0
    ],
    "compiled function": lambda x: INNER(x) + COMPILED_MODULE(x),
    "new Module": lambda x: nn.Sequential(nn.Tanh(), nn.Softmax(0))(x),
    "long function": eval(
        "lambda x: x * (" + " + ".join(f"(ARGUMENTS.scale + {n}.5)" for n in range(300)) + ")"
    ),
}


@pytest.mark.parametrize("function", ORDINARY_FUNCTIONS.values(), ids=ORDINARY_FUNCTIONS)
def test_ordinary_code_compiles_once(function):
    compiled = tg.compile(function)
    for n in range(5):
        x = tg.tensor([1.0, n])
        assert_close(compiled(x), function(x))
    assert compiled.traces == 1


GENERATOR, COUNTER, TEXT = np.random.default_rng(0), itertools.count(), io.StringIO("1\n2\n")
QUEUE, LOCAL, LOCK = queue.Queue(), threading.local(), threading.Lock()
LOG, TABLE, VALUES, CALL_COUNT = [], {"count": 0}, np.zeros(2**14), 0
CLOCKS, COUNTS, BYTES = {"now": time.time}, collections.defaultdict(int), bytearray(1)
WEIGHT = tg.ones(1)


def ignore_errors(function):
    try:
        return function()
    except Exception:
        return 1


UNREPEATABLE_FUNCTIONS = {
    "branch on a tensor": lambda x: x if x.sum() > 0 else -x,
    "item": lambda x: x / x.max().item(),
    "boolean mask": lambda x: x[x > 0],
    "clock": lambda x: x * (time.time() > 0),
    "clock in a dict": lambda x: x * (CLOCKS["now"]() > 0),
    "clock in a partial": lambda x: x * (functools.partial(time.time)() > 0),
    "clock in map": lambda x: x * len(list(map(time.gmtime, [None]))),
    "clock with a caught error": lambda x: x * bool(ignore_errors(lambda: time.time())),
    "date": lambda x: x * datetime.date.today().year,
    "NumPy date": lambda x: x * (np.datetime64("now") is None),
    "process id": lambda x: x * os.getpid(),
    "entropy": lambda x: x * len(uuid.uuid4().hex),
    "file": lambda x: x * len(open(__file__).name),  # noqa: SIM115
    "path": lambda x: x * ARGUMENTS.output.exists(),
    "NumPy file": lambda x: x * np.load("weights.npy"),
    "tensor file": lambda x: x * tg.load("weights.pt"),
    "open stream": lambda x: x * int(TEXT.readline()),
    "Python generator": lambda x: x * (random.random() < 2),
    "random.sample": lambda x: x[random.sample(range(2), 1)],
    "random.seed": lambda x: (random.seed(1), x),
    "NumPy global generator": lambda x: x * (np.random.rand() < 2),
    "NumPy generator": lambda x: x * (GENERATOR.random() < 2),
    "two generators": lambda x: np.random.default_rng(0) and [GENERATOR][0].random(),
    "unseeded generator": lambda x: x * (np.random.default_rng().random() < 2),
    "library seed": lambda x: x * tg.rand(1, generator=tg.manual_seed(0)),
    "initial seed": lambda x: x * tg.initial_seed(),
    "iterator": lambda x: x * next(COUNTER),
    "queue": lambda x: x * QUEUE.qsize(),
    "thread-local state": lambda x: x * getattr(LOCAL, "scale", 1),
    "lock": lambda x: x * LOCK.locked(),
    "eval": lambda x: x * eval("CALL_COUNT"),
    "globals": lambda x: x * globals()["CALL_COUNT"],
    "append": lambda x: LOG.append(1),
    "dict update": lambda x: TABLE.update(count=TABLE["count"] + 1),
    "defaultdict insertion": lambda x: x * COUNTS[len(COUNTS)],
    "attribute": lambda x: setattr(ARGUMENTS, "scale", ARGUMENTS.scale + 1),
    "class attribute": lambda x: setattr(Square, "count", getattr(Square, "count", 0) + 1),
    "tensor attribute": lambda x: setattr(WEIGHT, "last", x * 2),
    "large array": lambda x: (np.add(VALUES, 1, out=VALUES), x)[1],
    "buffer": lambda x: BYTES.append(1),
    "environment": lambda x: os.environ.update(TEST_COUNT=os.getenv("TEST_COUNT", "") + "1"),
    "default dtype": lambda x: tg.set_default_dtype(tg.float64),
}


def get_user_state():
    return copy.deepcopy([
        random.getstate(), GENERATOR.bit_generator.state, np.random.get_state()[1].tolist(),
        tg.get_rng_state().tolist(), repr(COUNTER), TEXT.tell(), LOG, TABLE, COUNTS, VALUES.sum(),
        ARGUMENTS, BYTES, dict(os.environ), hasattr(Square, "count"), hasattr(WEIGHT, "last"),
        str(tg.get_default_dtype()),
    ])  # fmt: skip


@pytest.mark.parametrize("function", UNREPEATABLE_FUNCTIONS.values(), ids=UNREPEATABLE_FUNCTIONS)
def test_unrepeatable_code_is_refused_at_its_line_with_no_side_effect(function):
    tg.manual_seed(1)
    state, line_number = get_user_state(), function.__code__.co_firstlineno
    with pytest.raises(tg.TraceError, match=rf"test_purity\.py, line {line_number}:"):
        tg.compile(function)(tg.ones(2))
    assert get_user_state() == state


def test_counter_in_a_global_is_refused_at_its_line():
    def count_calls(x):
        global CALL_COUNT
        CALL_COUNT += 1
        return x * abs(CALL_COUNT)

    line_number = count_calls.__code__.co_firstlineno + 2
    with pytest.raises(tg.TraceError, match=f"line {line_number}: the step changes CALL_COUNT"):
        tg.compile(count_calls)(tg.ones(1))
    assert CALL_COUNT == 0


def test_write_to_a_tensor_that_numpy_reads_is_refused():
    state = tg.ones(2)
    array = state.numpy()
    with pytest.raises(tg.TraceError, match="shares its memory with the NumPy array"):
        tg.compile(lambda x: state.copy_(x) * array.sum())(tg.zeros(2))
    assert state.tolist() == [1, 1]


def test_iterator_is_refused_before_it_is_used():
    numbers = itertools.count()
    with pytest.raises(tg.TraceError, match="iterator numbers"):
        tg.compile(lambda x: x * next(numbers))(tg.ones(1))
    assert next(numbers) == 0


def test_backward_through_an_earlier_graph_is_refused_and_does_not_free_it():
    weight = tg.tensor([3.0], requires_grad=True)
    square = weight * weight
    with pytest.raises(tg.TraceError, match="changes the graph of square"):
        tg.compile(lambda: square.sum().backward())()
    square.sum().backward()
    assert weight.grad.item() == 6


def test_fit_trains_eagerly_if_the_model_is_refused():
    model, offsets = nn.Linear(1, 1), iter(range(100))
    arguments = (
        nn.MSELoss(),
        optim.SGD(model.parameters(), lr=0.0),
        tg.zeros(1, 1),
        model.bias.data[None],
    )

    def predict(x):
        return model(x) + next(offsets)

    with pytest.raises(tg.TraceError, match="iterator offsets"):
        tg.fit(predict, *arguments, epochs=1, compile=True)
    with warnings.catch_warnings(action="ignore"):
        history = tg.fit(predict, *arguments, epochs=3)
    assert not history.compiled and history.train_loss == pytest.approx([0, 1, 4], abs=1e-5)


def test_threads_trace_at_once_and_observe_only_their_own_code():
    barrier = threading.Barrier(3, timeout=60)

    def wait_for_other_threads(x):  # an op's forward is not observed
        if x.all():
            barrier.wait()
        return x

    synchronize = tg.Op("synchronize", wait_for_other_threads)

    def read_scale(settings):
        return settings["scale"] if settings["is_pure"] else time.time()

    def trace_and_change(scale):
        settings, trigger = {"scale": scale, "is_pure": True}, tg.ones(())
        compiled = tg.compile(lambda x: tg.apply(synchronize, trigger) + x * read_scale(settings))
        first = compiled(tg.ones(())).item()
        trigger.zero_()
        settings["scale"] *= 10
        return first, compiled(tg.ones(())).item()

    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(trace_and_change, scale) for scale in (2, 3)]
        for _ in range(3):  # two traced runs and one replay
            read_scale({"is_pure": False})
            barrier.wait()
    assert [future.result() for future in futures] == [(3, 20), (4, 30)]


def test_tracing_coexists_with_a_debugger():
    settings, line_events = {"scale": 1}, []

    def record_event(frame, event, argument):
        if frame.f_code.co_filename == __file__:
            line_events.append(time.time())
            return record_event

    compiled, previous = tg.compile(lambda x: x * settings["scale"]), sys.gettrace()
    sys.settrace(record_event)
    try:
        compiled(tg.ones(()))
        assert sys.gettrace() is record_event
    finally:
        sys.settrace(previous)
    settings["scale"] = 2
    assert line_events and compiled(tg.ones(())).item() == 2
    tools = [n for n in range(6) if sys.monitoring.get_tool(n) == "tinygrad_mlp"]
    assert [sys.monitoring.get_events(tool) for tool in tools] == [0]
