"""Function transforms and Levenberg-Marquardt, against other libraries.

Run `python -m bench.transforms`. A library that is not installed is skipped. Every
result is first checked against ours.
"""

import functools
import importlib.util
import itertools
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
lazy import jax
lazy import torch
lazy import torch_levenberg_marquardt

import tinygrad_mlp as tg

# The layer widths and the row count of each task.
TASKS = {"per-row gradients": ((16, 32, 32, 1), 128), "Laplacian": ((2, 32, 32, 1), 256)}
LM_ITERATION_COUNT = 300


def make_task(name: str, transforms: Any, tanh: Any) -> Callable[..., Any]:
    """The function of `(params, x)` that the task `name` times, for any library's `transforms`."""

    def predict(params: list[Any], row: Any) -> Any:
        for weight, bias in itertools.batched(params[:-2], 2, strict=True):
            row = tanh(row @ weight + bias)
        return (row @ params[-2] + params[-1]).sum()

    def compute_loss(params: list[Any], row: Any) -> Any:
        return (predict(params, row) - 1) ** 2

    def compute_laplacian(params: list[Any], x: Any) -> list[Any]:
        hessians = transforms.vmap(transforms.hessian(predict, 1), (None, 0))(params, x)
        return [hessians[:, 0, 0] + hessians[:, 1, 1]]

    if name == "Laplacian":
        return compute_laplacian
    return transforms.vmap(transforms.grad(compute_loss), (None, 0))


def make_implementations(name: str) -> Iterator[tuple[str, Callable[[], Any]]]:
    (widths, row_count), rng = TASKS[name], np.random.default_rng(0)
    shapes = [shape for pair in itertools.pairwise(widths) for shape in (pair, pair[1:])]
    arrays = [rng.normal(0, 0.3, s).astype(np.float32) for s in (*shapes, (row_count, widths[0]))]

    def bind_arguments(function: Any, convert: Any) -> Callable[[], Any]:
        *params, x = map(convert, arrays)
        return functools.partial(function, params, x)

    yield "compiled", bind_arguments(tg.compile(make_task(name, tg.func, tg.tanh)), tg.tensor)
    yield "eager", bind_arguments(make_task(name, tg.func, tg.tanh), tg.tensor)
    if importlib.util.find_spec("torch"):
        yield "torch.func", bind_arguments(make_task(name, torch.func, torch.tanh), torch.tensor)
    if importlib.util.find_spec("jax"):
        call = bind_arguments(jax.jit(make_task(name, jax, jax.numpy.tanh)), jax.numpy.asarray)
        yield "jax.jit", lambda: jax.block_until_ready(call())


def measure_seconds(function: Callable[[], Any]) -> float:
    """The median time of a call, over one second."""
    times, deadline = [], time.perf_counter() + 1
    while (start := time.perf_counter()) < deadline:
        function()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def train_lm(lib: Any, iteration_count: int) -> tuple[float, float]:
    """The seconds and the final MSE of fitting `sin(3a) b` with the library `lib`."""
    lib.manual_seed(0)
    nn, x = lib.nn, lib.rand(500, 2, dtype=lib.float64) * 2 - 1
    y = (3 * x[:, :1]).sin() * x[:, 1:]
    layers = nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 1)
    model, start = nn.Sequential(*layers).double(), time.perf_counter()
    if lib is tg:
        optimizer = tg.optim.LevenbergMarquardt(model.parameters())
        tg.fit(model, nn.MSELoss(), optimizer, x, y, epochs=iteration_count, batch_size=None)
    else:
        # This submodule is not used here, and would import Lightning.
        sys.modules.setdefault("torch_levenberg_marquardt.utils", types.ModuleType("utils"))
        trainer = torch_levenberg_marquardt.training.LevenbergMarquardtModule(model)
        for _ in range(iteration_count):
            trainer.training_step(x, y)
    return time.perf_counter() - start, (model(x) - y).square().mean().item()


def run_benchmarks() -> None:
    for name in TASKS:
        expected = None
        for label, function in make_implementations(name):
            function()
            results = np.concatenate([np.asarray(result).ravel() for result in function()])
            expected = results if expected is None else expected
            np.testing.assert_allclose(results, expected, rtol=1e-3, atol=1e-4)
            print(f"{name:20} {label:26} {measure_seconds(function) * 1e6:8.0f} us", flush=True)
    libraries: dict[str, Any] = {"fit": tg}
    if importlib.util.find_spec("torch_levenberg_marquardt"):
        libraries["torch-levenberg-marquardt"] = torch
    for label, lib in libraries.items():
        train_lm(lib, 3)
        seconds, error = train_lm(lib, LM_ITERATION_COUNT)
        print(f"{'Levenberg-Marquardt':20} {label:26} {seconds * 1e3:8.0f} ms, MSE {error:.1e}")


if __name__ == "__main__":
    run_benchmarks()
