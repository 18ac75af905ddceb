"""Conversion of an estimator's parameters to built-in types, for saving without pickle."""

from typing import Any

import numpy as np


def serialize_parameters(estimator: Any) -> dict[str, Any]:
    """Return the parameters of `estimator`, except callables and RandomState instances."""
    parameters = {}
    for name, value in estimator.get_params(deep=False).items():
        if not (callable(value) or isinstance(value, np.random.RandomState)):
            parameters[name] = _to_builtin(value)
    return parameters


def _to_builtin(value: Any) -> Any:
    if isinstance(value, dict):
        return {_to_builtin(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_to_builtin(item) for item in value)
    return value.tolist() if hasattr(value, "tolist") else value
