"""cuDNN's flags. Setting them has no effect."""

from ..cuda import is_available  # noqa: F401

enabled = allow_tf32 = True
benchmark = deterministic = False
