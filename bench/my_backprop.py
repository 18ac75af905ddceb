"""A template for `--mine`: `python -m bench train --mine bench/my_backprop.py`."""

import numpy as np


def backprop(params: dict, x: np.ndarray, y: np.ndarray) -> tuple[float, dict]:
    """Return the mean squared error of a one-hidden-layer tanh network, and its gradients."""
    if len(params) != 4 or y.ndim != 2:
        raise NotImplementedError("only one hidden layer with mean squared error is supported")
    hidden = np.tanh(x @ params["0.weight"].T + params["0.bias"])
    error = hidden @ params["2.weight"].T + params["2.bias"] - y

    output_delta = 2 * error / error.size
    hidden_delta = output_delta @ params["2.weight"] * (1 - hidden**2)
    return np.mean(error**2), {
        "0.weight": hidden_delta.T @ x,
        "0.bias": hidden_delta.sum(axis=0),
        "2.weight": output_delta.T @ hidden,
        "2.bias": output_delta.sum(axis=0),
    }
