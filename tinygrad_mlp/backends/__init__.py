"""PyTorch's GPU backends. None is available, and setting their flags has no effect."""

from types import SimpleNamespace

from ..errors import make_missing_name_handler
from . import cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]

cuda = SimpleNamespace(is_built=mps.is_built, matmul=SimpleNamespace(allow_tf32=False))


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Ignore `mode` and `warn_only`: every algorithm is already deterministic."""


def set_float32_matmul_precision(precision: str) -> None:
    """Ignore `precision`: matrix multiplication always uses full float32 precision."""


__getattr__ = make_missing_name_handler(__name__)
