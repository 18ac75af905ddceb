"""Exception types, and helpers that build error messages."""

import contextlib
import importlib
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import numpy as np

PACKAGE_DIRECTORY = str(Path(__file__).parent)
_LIBRARY_PATHS = (PACKAGE_DIRECTORY, str(Path(np.__file__).parent), contextlib.__file__)


class TraceError(RuntimeError):
    """The code does something that cannot be traced and compiled. It can still run eagerly."""


class WarmUpRequiredError(TraceError):
    """This call creates state, such as an optimizer's, so only later calls can be compiled."""


class DivergenceError(RuntimeError):
    """Training produced a loss or a weight that is not finite."""


# Set by `tinygrad-mlp run`, which must reproduce a PyTorch script even if it has usage errors.
tolerate_usage_errors = False
_warning_registry: dict[Any, Any] = {}  # suppresses repeated warnings from one source line


def get_user_source_location(frame: FrameType | None = None) -> tuple[str, int]:
    """Return the filename and line number of the innermost user frame, starting at `frame`."""
    frame = frame or sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_PATHS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def report_usage_error(message: str) -> None:
    """Raise ValueError(message) for a call that PyTorch accepts but that trains a wrong model.

    Under `tinygrad-mlp run`, issue a warning instead.
    """
    if not tolerate_usage_errors:
        raise ValueError(message)
    warnings.warn_explicit(
        message, UserWarning, *get_user_source_location(), registry=_warning_registry
    )


# Unsupported PyTorch features: a pattern for their lowercase names, and the explanation.
_UNSUPPORTED_FEATURES = {
    r"(lazy)?conv(_?transpose)?(\dd|olution)|.*pool\dd": (
        "Convolutions and pooling are not supported: flatten the input and use Linear layers."
    ),
    r"(rnn|lstm|gru)(_?cell|base)?": (
        "Recurrent layers are not supported: write the step with Linear layers, in a loop."
    ),
    r"b?float(8_.*|16)|half(tensor)?|bfloat16tensor|autocast|amp|gradscaler": (
        "Half precision is not supported: use float32."
    ),
    r"(view_as_)?complex\d*|c(float|double|half)|fft|polar|imag|conj|angle": (
        "Complex tensors are not supported: keep the real and imaginary parts in two tensors."
    ),
    r"(to_)?sparse.*|to_dense|coalesce": "Sparse tensors are not supported: use a dense tensor.",
    r"int8|int16|short|char|uint(16|32|64)|(short|char)tensor": (
        "The integer dtypes are uint8, int32 and int64: use one of those."
    ),
}
NO_GPU = "GPUs are not supported: tinygrad_mlp runs on the CPU only. Use device('cpu')."


def make_missing_name_error(owner: str, name: str) -> AttributeError:
    """Build the error for the attribute `name` that `owner` lacks and PyTorch may have.

    >>> print(make_missing_name_error("tinygrad_mlp", "float16"))
    tinygrad_mlp has no attribute 'float16'. Half precision is not supported: use float32
    """
    reasons = [
        reason
        for pattern, reason in _UNSUPPORTED_FEATURES.items()
        if re.fullmatch(pattern, name.lower())
    ]
    if "cuda" in owner.split(".") and not name.startswith("_"):
        reasons.append(NO_GPU)
    reasons.append(
        "If PyTorch has it, it is not supported here: tinygrad_mlp covers the part of PyTorch "
        'that dense networks use, which the page "Coming from PyTorch" lists.'
    )
    # No final period: a traceback may append ". Did you mean ...?" to the message.
    return AttributeError(f"{owner} has no attribute {name!r}. {reasons[0].removesuffix('.')}")


def make_missing_name_handler(module: str) -> Callable[[str], NoReturn]:
    """Return a `__getattr__` for `module`, which implements a subset of PyTorch's module."""

    def raise_missing_name(name: str) -> NoReturn:
        raise make_missing_name_error(module, name)

    return raise_missing_name


def require_module(module: str, extra: str) -> None:
    """Import the optional dependency `module`, or raise an error that names its pip `extra`."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f'This needs {module}. In the project directory, run: pip install ".[{extra}]"'
        raise ModuleNotFoundError(message, name=module) from error


def make_trace_error(source_location: tuple[str, int], problem: str, suggestion: str) -> TraceError:
    """Build a TraceError that reports `problem` at `source_location`, then `suggestion`."""
    filename, line_number = source_location
    return TraceError(f"{filename}, line {line_number}: {problem} {suggestion}")
