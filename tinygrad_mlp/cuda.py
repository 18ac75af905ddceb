"""`torch.cuda` for a CPU-only library: queries report no GPU, and commands are no-ops."""

from typing import Any

from .errors import make_missing_name_handler


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


def manual_seed(seed: int) -> None:
    """Ignore `seed`: there is no GPU generator."""


def synchronize(device: Any = None) -> None:
    """Return immediately: no `device` runs asynchronously."""


def empty_cache() -> None:
    """Do nothing: there is no GPU memory cache."""


manual_seed_all = manual_seed


__getattr__ = make_missing_name_handler(__name__)
