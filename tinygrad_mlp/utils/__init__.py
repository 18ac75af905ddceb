"""PyTorch's `utils`, of which dense networks need only `data`."""

# ruff: noqa: F401
from ..errors import make_missing_name_handler
from . import data

__getattr__ = make_missing_name_handler(__name__)
