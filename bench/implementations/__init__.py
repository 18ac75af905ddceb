"""The benchmarked implementations. Each has a lazily imported function from Job to Trainer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from ..jobs import Job, Layers
from ..workers import CORE_COUNT


class Trainer(NamedTuple):
    train: Callable[[int], object]  # trains for this many more epochs; the call is timed
    get_layers: Callable[[], Layers]  # returns the current weights


class UnsupportedJobError(Exception):
    """The implementation does not support a feature of the job."""


@dataclass(frozen=True)
class Implementation:
    name: str
    builder: str  # "module.function", relative to this package
    library: str
    target_seconds: float = 0.04  # approximate duration of a timed run
    min_step_count: int = 1  # minimum number of steps in a timed run
    arguments: tuple = ()  # passed to the builder after the job
    thread_count: int | None = None

    @property
    def is_tinygrad_mlp(self) -> bool:
        return self.library == "tinygrad_mlp"

    @property
    def thread_settings(self) -> list[int | None]:
        """The fixed count if set; else tinygrad_mlp's default, or 1 and all cores for a peer."""
        return (
            [self.thread_count]
            if self.is_tinygrad_mlp or self.thread_count
            else sorted({1, CORE_COUNT})
        )

    @property
    def is_installed(self) -> bool:
        return find_spec(self.library) is not None

    def load_builder(self) -> Callable[[Job], Trainer]:
        module, function = self.builder.split(".")
        build = getattr(import_module(f"{__name__}.{module}"), function)
        return lambda job: build(job, *self.arguments)


IMPLEMENTATIONS = {
    implementation.name: implementation
    for implementation in [
        # fit traces on every call, so its runs are long enough to amortize tracing.
        Implementation(
            "fit",
            "with_tinygrad_mlp.build_fit_trainer",
            "tinygrad_mlp",
            target_seconds=0.25,
            min_step_count=80,
        ),
        Implementation("compile", "with_tinygrad_mlp.build_compiled_trainer", "tinygrad_mlp"),
        Implementation(
            "eager", "with_tinygrad_mlp.build_eager_trainer", "tinygrad_mlp", target_seconds=0.15
        ),
        Implementation(
            "jax-loop", "with_jax.build_loop_trainer", "jax", target_seconds=0.1, arguments=(4,)
        ),
        Implementation("jax-flag", "with_jax.build_fused_loop_trainer", "jax", arguments=(4,)),
        Implementation("jax-step", "with_jax.build_step_trainer", "jax"),
        Implementation("numpy", "numpy_backprop.build_trainer", "numpy"),
        Implementation("numba", "numba_loops.build_trainer", "numba"),
        Implementation("torch", "with_torch.build_eager_trainer", "torch", target_seconds=0.15),
        Implementation("torch-compile", "with_torch.build_compiled_trainer", "torch"),
        Implementation("sklearn", "with_sklearn.build_trainer", "sklearn"),
        Implementation("autograd", "with_autograd.build_trainer", "autograd"),
    ]
}


def make_user_implementation(path: str) -> Implementation:
    return Implementation("mine", "user_backprop.build_trainer", "numpy", arguments=(path,))


def make_python_loop(
    job: Job,
    step: Callable[[Any, Any], object],
    validate: Callable[[Any, Any], object],
    convert: Callable[[np.ndarray], Any] = np.asarray,
) -> Callable[[int], None]:
    """Return `train(epochs)`, which calls `step` per batch and `validate` per epoch.

    `convert` turns an ndarray into the library's array type. Unshuffled batches are sliced and
    converted here, outside the timed call.
    """
    rng = np.random.default_rng(0)
    ordered_batches = [(convert(x), convert(y)) for x, y in job.iterate_batches()]
    validation = job.validation and [convert(array) for array in job.validation]

    def iterate_shuffled_epochs(epochs: int) -> Iterator[Iterator[tuple[Any, Any]]]:
        for _ in range(epochs):
            yield ((convert(x), convert(y)) for x, y in job.iterate_batches(rng))

    def train(epochs: int) -> None:
        for batches in (
            iterate_shuffled_epochs(epochs) if job.shuffle else repeat(ordered_batches, epochs)
        ):
            for x, y in batches:
                step(x, y)
            if validation:
                validate(*validation)

    return train
