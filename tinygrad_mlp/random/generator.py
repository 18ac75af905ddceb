"""The random number generator, and each thread's current generator."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from ..core import thread_state, wrap_array
from ..core.annotations import Tensor
from ..devices import CPU, check_device

_STATE_WORD_COUNT = 624
_BIG_WORD, _BIG_DOUBLE_WORD = np.dtype(">u4"), np.dtype(">u8")  # big-endian: the high half first
_STATE_DTYPE = np.dtype(
    {
        "names": ["seed", "left", "seeded", "next", "words", "spare", "has_spare"],
        "formats": ["u8", "i4", "i4", "u8", f"{_STATE_WORD_COUNT}u8", "f8", "i4"],
        "offsets": [0, 8, 12, 16, 24, 5024, 5040],
        "itemsize": 5056,
    }
)


class Generator:
    """A Mersenne Twister that is seeded and read as PyTorch's CPU generator is.

    >>> import tinygrad_mlp as tg
    >>> tg.rand(2, generator=tg.Generator().manual_seed(0))
    tensor([0.4963, 0.7682])
    """

    device = CPU
    seed_count = 0  # lets a guard detect reseeding, even if the state is unchanged

    def __init__(self, device: Any = "cpu") -> None:
        check_device(device)
        self._seed = 67280421310721  # PyTorch's, for a Generator that is never seeded
        self.spare_normal: float | None = None  # the Box-Muller transform yields pairs

    @cached_property
    def _bit_generator(self) -> np.random.MT19937:
        bits = np.random.MT19937(0)  # lazily, because importing numpy.random is slow
        np.random.RandomState(bits).seed(self._seed % 2**32)
        return bits

    @cached_property
    def address(self) -> int:
        """The address of the 624 words and the position, for kernels that draw from this stream."""
        return int(self._bit_generator.ctypes.state_address)

    def manual_seed(self, seed: int) -> Generator:
        """Reset the generator with `seed`, and return it."""
        self._seed = int(seed) % 2**64
        self.seed_count += 1
        self.spare_normal = None
        if "_bit_generator" in vars(self):  # otherwise it is seeded when it is created
            np.random.RandomState(self._bit_generator).seed(self._seed % 2**32)
        return self

    def initial_seed(self) -> int:
        """The most recent seed."""
        return self._seed

    def seed(self) -> int:
        """Seed the generator from the operating system's entropy, and return the seed."""
        return self.manual_seed(int.from_bytes(os.urandom(8)))._seed

    def get_state(self) -> Tensor:
        """The state of the stream, as a tensor of bytes in PyTorch's layout."""
        state, bits = np.zeros(1, _STATE_DTYPE), self._bit_generator.state["state"]
        state["seed"], state["seeded"], state["words"] = self._seed, 1, bits["key"]
        state["left"], state["next"] = _STATE_WORD_COUNT + 1 - bits["pos"], bits["pos"]
        state["has_spare"], state["spare"] = self.spare_normal is not None, self.spare_normal or 0
        tensor = wrap_array(state.view(np.uint8))
        tensor.read_array("the generator's state")
        return tensor

    def set_state(self, new_state: Tensor) -> Generator:
        """Restore `new_state`, a result of `get_state` here or in PyTorch."""
        data = np.ascontiguousarray(new_state)
        is_valid = data.dtype == np.uint8 and data.shape == (_STATE_DTYPE.itemsize,)
        if (
            not is_valid
            or not 1 <= (state := data.view(_STATE_DTYPE)[0])["left"] <= _STATE_WORD_COUNT + 1
        ):
            raise RuntimeError("new_state is invalid. Pass a result of get_state().")
        bits = {
            "key": state["words"].astype(np.uint32),
            "pos": _STATE_WORD_COUNT + 1 - int(state["left"]),
        }
        spare = float(state["spare"]) if state["has_spare"] else None
        self.__setstate__((int(state["seed"]), spare, {"bit_generator": "MT19937", "state": bits}))
        self.seed_count += 1
        return self

    def draw_words(self, count: int) -> np.ndarray:
        """The next `count` 32-bit outputs, each in a uint64."""
        return self._bit_generator.random_raw(count)

    def draw_double_words(self, count: int) -> np.ndarray:
        """The next `count` pairs of outputs as uint64, with the first in the high half."""
        if count > 1000:  # NumPy pairs them in the same way, and more quickly
            return np.random.Generator(self._bit_generator).integers(
                2**64, size=count, dtype=np.uint64
            )
        return self.draw_words(2 * count).astype(_BIG_WORD).view(_BIG_DOUBLE_WORD).astype(np.uint64)

    def draw_fractions(self, count: int) -> list[float]:
        """The next `count` values of float64 in [0, 1)."""
        words = iter(self.draw_words(2 * count).tolist())
        return [((high << 32 | low) & 2**53 - 1) * 2.0**-53 for high, low in zip(words, words)]

    def draw_fraction(self) -> float:
        return self.draw_fractions(1)[0]

    def __getstate__(self) -> tuple[int, float | None, Any]:
        return self._seed, self.spare_normal, self._bit_generator.state

    def __setstate__(self, state: tuple[int, float | None, Any]) -> None:
        self._seed, self.spare_normal, bits = state
        self._bit_generator.state = bits


default_generator = Generator()
default_generator._seed = int.from_bytes(os.urandom(8))


class _GeneratorState(threading.local):
    generator = default_generator


_current = _GeneratorState()


def get_current_generator() -> Generator:
    """The generator that this thread draws from when a call has no `generator`."""
    return _current.generator


@contextmanager
def use_generator(generator: Generator) -> Iterator[Generator]:
    """Make `generator` the default inside a `with` block, for this thread alone."""
    previous, _current.generator = _current.generator, generator
    try:
        yield generator
    finally:
        _current.generator = previous


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, and return it."""
    thread_state.interpreter.reset_recording()
    return _current.generator.manual_seed(seed)


def seed() -> int:
    """Seed the default generator from system entropy, and return the seed."""
    return _current.generator.seed()


def initial_seed() -> int:
    return _current.generator.initial_seed()


def get_rng_state() -> Tensor:
    return _current.generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    _current.generator.set_state(new_state)
