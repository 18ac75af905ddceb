"""The random stream. For the same seed it gives the numbers that PyTorch gives on a CPU."""

from . import draws
from .generator import (
    Generator,
    default_generator,
    get_current_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
    use_generator,
)

__all__ = [
    "Generator",
    "default_generator",
    "draws",
    "get_current_generator",
    "get_rng_state",
    "initial_seed",
    "manual_seed",
    "seed",
    "set_rng_state",
    "use_generator",
]
