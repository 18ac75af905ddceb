"""Cases with no PyTorch equivalent, which are checked for superlinear scaling."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial

import tinygrad_mlp as tg
from tinygrad_mlp import learn

from .tensors import Run

BASE_SIZE = 20


def _build_scalar_chain(length: int) -> tg.Tensor:
    """Build a scalar graph of `length` three-node segments that share one weight."""
    x, weight = tg.tensor(0.5), tg.tensor(0.9, requires_grad=True)
    for _ in range(length):
        x = (x * weight + 0.1).tanh()
    return x


def _build_deep_loss(layer_count: int) -> tg.Tensor:
    modules = [module for _ in range(layer_count) for module in (tg.nn.Linear(8, 8), tg.nn.Tanh())]
    return tg.nn.Sequential(*modules)(tg.randn(4, 8)).square().mean()


def make_startup_case(size: int) -> Run:
    """Time the command's start-up. `size` is ignored, so the ratio is not meaningful."""
    command = [sys.executable, "-m", "tinygrad_mlp", "--help"]
    return partial(subprocess.run, command, check=True, capture_output=True)


CASES: dict[str, Callable[[int], Run]] = {
    "scalar backward": lambda size: lambda: _build_scalar_chain(100 * size).backward(),
    "explain(scalars)": lambda size: lambda: str(learn.explain(_build_scalar_chain(size))),
    "explain(layers)": lambda size: lambda: str(learn.explain(_build_deep_loss(size))),
    "draw(scalars)": lambda size: lambda: learn.draw(_build_scalar_chain(size))._repr_svg_(),
    "draw(layers)": lambda size: lambda: learn.draw(_build_deep_loss(size))._repr_svg_(),
    "command line": make_startup_case,
}
