"""Apple's Metal backend, which is never available."""

from ..cuda import empty_cache, is_available, manual_seed  # noqa: F401

is_built = is_available
