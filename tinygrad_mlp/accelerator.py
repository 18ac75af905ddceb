"""`torch.accelerator` for a CPU-only library: no accelerator is ever available."""

# ruff: noqa: F401
from .cuda import device_count, empty_cache, is_available, synchronize
from .errors import make_missing_name_handler


def current_accelerator(check_available: bool = False) -> None:
    """Return None, whatever the value of `check_available`."""
    return None


__getattr__ = make_missing_name_handler(__name__)
