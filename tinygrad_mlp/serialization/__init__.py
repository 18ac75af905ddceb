"""Saving and loading tensors and nested values."""

from .atomic_write import write_atomically
from .safetensors_format import load, save

__all__ = ["load", "save", "write_atomically"]
