"""Decides when to run natively."""

# ruff: noqa: F401
from .compile_api import compile
from .deferred.interpreter import DeferredInterpreter
from .deferred.report import explain_deferred_execution, set_deferred_execution
