"""Usage patterns that defeat a cache or a guard, each measured in a new process."""

import random
import time
from collections.abc import Callable
from functools import partial

import numpy as np

lazy import tinygrad_mlp as tg

from ..report import format_number
from . import Session
from .subprocesses import run_script


def measure_seconds(function: Callable, *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def make_model(depth: int = 2) -> tg.nn.Sequential:
    blocks = [(tg.nn.Linear(12, 12), tg.nn.Tanh()) for _ in range(depth)]
    return tg.nn.Sequential(*(layer for block in blocks for layer in block))


def make_training_step() -> Callable:
    model = make_model()
    optimizer = tg.optim.Adam(model.parameters())

    def run_step(x: tg.Tensor) -> None:
        optimizer.zero_grad()
        tg.nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()

    return run_step


def compare_compiled_with_plain(function: Callable, row_counts: list[int]) -> float:
    """Return compiled time / plain time for one call per entry of `row_counts`, after one call."""
    batches = [tg.randn(row_count, 12) for row_count in row_counts]
    compiled, seconds = tg.compile(function), []
    for variant in (compiled, function):
        variant(batches[0])
        seconds.append(sum(measure_seconds(variant, batch) for batch in batches))
    return seconds[0] / seconds[1]


def measure_non_repeating_loop() -> float:
    model, x = make_model(depth=1), tg.randn(32, 12)
    optimizer, rng = tg.optim.Adam(model.parameters()), random.Random(0)
    activations = [tg.relu, tg.sigmoid, tg.sin, tg.cos, tg.abs, tg.tanh]

    def train(is_deferred: bool) -> None:
        with tg.set_deferred_execution(is_deferred):
            for _ in range(200):
                hidden = x
                for activation in rng.choices(activations, k=8):
                    hidden = activation(model(hidden))
                optimizer.zero_grad()
                hidden.mean().backward()
                optimizer.step()

    samples = [[measure_seconds(train, setting) for setting in (True, False)] for _ in range(15)]
    on_seconds, off_seconds = np.median(samples, axis=0)
    return on_seconds / off_seconds


def measure_rotating_batch_sizes() -> float:
    with tg.no_grad():
        return compare_compiled_with_plain(make_model(), list(range(2, 50)) * 20)


def measure_varying_row_counts() -> float:
    return compare_compiled_with_plain(make_training_step(), list(range(8, 160)))


def measure_unused_array() -> float:
    model = make_model()
    model.training_data = np.ones(2**24, np.float32)
    with tg.no_grad():
        return compare_compiled_with_plain(model, [200] * 30)


def measure_depth_scaling() -> float:
    def measure_fit_seconds(depth: int) -> float:
        model, x = make_model(depth), tg.randn(200, 12)
        fit = partial(tg.fit, epochs=1, compile=False, progress=False)
        return measure_seconds(fit, model, tg.nn.MSELoss(), tg.optim.Adam(model.parameters()), x, x)

    deep_seconds, shallow_seconds = (min(map(measure_fit_seconds, [n] * 3)) for n in (250, 25))
    return deep_seconds / shallow_seconds


def measure_slowest_step() -> float:
    run_step, x = make_training_step(), tg.randn(4, 12)
    return 1e3 * max(measure_seconds(run_step, x) for _ in range(15_000))


CASES = {
    "a loop that never repeats, deferral on / off": (measure_non_repeating_loop, "x"),
    "48 batch sizes in rotation, compiled / plain": (measure_rotating_batch_sizes, "x"),
    "a new row count at each step, compiled / plain": (measure_varying_row_counts, "x"),
    "a model with an unused 64 MB array, compiled / plain": (measure_unused_array, "x"),
    "one step of uncompiled fit, 250 layers / 25 layers": (measure_depth_scaling, "x"),
    "the slowest of a plain loop's first 15,000 steps": (measure_slowest_step, " ms"),
}


def run_section(session: Session) -> None:
    report = session.report
    if not any(entry.is_tinygrad_mlp for entry in session.implementations):
        return
    report.start_table("Time in the worst cases", ["case", "value"], (max(map(len, CASES)), 9))
    for label, (measure, unit) in CASES.items():
        script = f"from {__name__} import {measure.__name__} as measure; print(measure())"
        value = run_script(report, label, script)
        report.write_row(label, "FAILED" if value is None else format_number(value) + unit)
        report.data.setdefault("worst_cases", {})[label] = value
