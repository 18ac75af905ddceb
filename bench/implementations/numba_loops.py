"""Manual backpropagation in scalar loops that numba compiles, including the epoch loop.

Weights have shape (inputs, outputs), so every innermost loop is contiguous and vectorizes. Training
allocates no memory.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numba import prange

from ..jobs import (
    BETA1,
    BETA2,
    EPSILON,
    MOMENTUM,
    RPROP_ETA_MINUS,
    RPROP_ETA_PLUS,
    RPROP_MAX_STEP,
    RPROP_MIN_STEP,
    Job,
)
from . import Trainer
from .numpy_backprop import flatten_layers

Array = np.ndarray
ACTIVATIONS = ["tanh", "relu", "sigmoid", "gelu"]
OPTIMIZERS = ["sgd", "adam", "rprop"]
TANH, RELU, SIGMOID, GELU = range(4)
SGD, ADAM, RPROP = range(3)
# get_num_threads also starts numba's thread pool; a cached parallel function crashes without it.
IS_MULTITHREADED = numba.get_num_threads() > 1


def jit(parallel: bool = False) -> Callable:
    def decorate(function: Callable) -> Callable:
        # numba's cache key omits the options, so the parallel variant needs a distinct name.
        function.__qualname__ += "_threaded" * IS_MULTITHREADED
        return numba.njit(
            function,
            cache=True,
            parallel=parallel and IS_MULTITHREADED,
            fastmath={"reassoc", "contract", "arcp", "nsz"},  # vectorizes sums; preserves NaN
            error_model="numpy",
        )

    return decorate


class Network(NamedTuple):
    weights: tuple[Array, ...]
    biases: tuple[Array, ...]
    weight_gradients: tuple[Array, ...]
    bias_gradients: tuple[Array, ...]
    outputs: tuple[Array, ...]  # each layer's output, shape (batch_size, width)
    derivatives: tuple[Array, ...]  # d output / d pre-activation
    deltas: tuple[Array, ...]  # d loss / d pre-activation
    activation: int
    dropout: float


@jit(parallel=True)
def compute_linear(x: Array, weight: Array, bias: Array, out: Array, row_count: int) -> None:
    for row in prange(row_count):
        for j in range(len(bias)):
            out[row, j] = bias[j]
        for i in range(len(weight)):
            value = x[row, i]
            for j in range(len(bias)):
                out[row, j] += value * weight[i, j]


@jit(parallel=True)
def apply_activation(kind: int, out: Array, derivative: Array, row_count: int) -> None:
    scalar_type = out.dtype.type  # a Python float would promote float32 to float64
    zero, half, one = scalar_type(0), scalar_type(0.5), scalar_type(1)
    sqrt_half, pdf_scale = scalar_type(0.5**0.5), scalar_type((2 * math.pi) ** -0.5)
    for row in prange(row_count):
        for j in range(out.shape[1]):
            z = out[row, j]
            if kind == TANH:
                a = math.tanh(z)
                derivative[row, j] = one - a * a
            elif kind == RELU:
                a = max(z, zero)
                derivative[row, j] = z > zero
            elif kind == SIGMOID:
                a = one / (one + math.exp(-z))
                derivative[row, j] = a * (one - a)
            else:
                cdf = half + half * math.erf(z * sqrt_half)
                a = z * cdf
                derivative[row, j] = cdf + z * pdf_scale * math.exp(-half * z * z)
            out[row, j] = a


@jit()
def apply_dropout(probability: float, out: Array, derivative: Array, row_count: int) -> None:
    for row in range(row_count):
        for j in range(out.shape[1]):
            scale = (np.random.random() >= probability) / (1 - probability)
            out[row, j] *= scale
            derivative[row, j] *= scale


@jit()
def compute_loss_and_delta(out: Array, y: Array, delta: Array, row_count: int) -> float:
    """Return the loss and write its gradient to `delta`: MSE if `y` is 2-d, else cross-entropy."""
    scalar_type, width, loss = out.dtype.type, out.shape[1], 0.0
    if y.ndim == 2:
        scale = scalar_type(2 / (row_count * width))
        for row in range(row_count):
            for j in range(width):
                error = out[row, j] - y[row, j]
                loss += error * error
                delta[row, j] = scale * error
        return loss / (row_count * width)
    for row in range(row_count):
        max_logit, total = out[row, 0], scalar_type(0)
        for j in range(width):
            max_logit = max(max_logit, out[row, j])
        for j in range(width):
            delta[row, j] = math.exp(out[row, j] - max_logit)
            total += delta[row, j]
        for j in range(width):
            delta[row, j] /= total * scalar_type(row_count)
        delta[row, y[row]] -= scalar_type(1 / row_count)
        loss += math.log(total) + max_logit - out[row, y[row]]
    return loss / row_count


@jit(parallel=True)
def compute_parameter_gradients(
    x: Array, delta: Array, weight_gradient: Array, bias_gradient: Array, row_count: int
) -> None:
    for i in prange(len(weight_gradient)):
        for j in range(len(bias_gradient)):
            weight_gradient[i, j] = 0
        for row in range(row_count):
            value = x[row, i]
            for j in range(len(bias_gradient)):
                weight_gradient[i, j] += value * delta[row, j]
    for j in range(len(bias_gradient)):
        bias_gradient[j] = 0
    for row in range(row_count):
        for j in range(len(bias_gradient)):
            bias_gradient[j] += delta[row, j]


@jit(parallel=True)
def propagate_delta(
    delta: Array, weight: Array, derivative: Array, input_delta: Array, row_count: int
) -> None:
    zero = delta.dtype.type(0)
    for row in prange(row_count):
        for i in range(len(weight)):
            total = zero
            for j in range(weight.shape[1]):
                total += delta[row, j] * weight[i, j]
            input_delta[row, i] = total * derivative[row, i]


@jit()
def forward(network: Network, x: Array, y: Array, dropout: float) -> float:
    last_index, row_count = len(network.weights) - 1, len(x)
    for i in range(last_index + 1):
        compute_linear(
            network.outputs[i - 1] if i else x,
            network.weights[i],
            network.biases[i],
            network.outputs[i],
            row_count,
        )
        if i < last_index:
            apply_activation(
                network.activation, network.outputs[i], network.derivatives[i], row_count
            )
            if dropout:
                apply_dropout(dropout, network.outputs[i], network.derivatives[i], row_count)
    return compute_loss_and_delta(
        network.outputs[last_index], y, network.deltas[last_index], row_count
    )


@jit()
def backward(network: Network, x: Array) -> None:
    for i in range(len(network.weights) - 1, -1, -1):
        inputs, delta = network.outputs[i - 1] if i else x, network.deltas[i]
        compute_parameter_gradients(
            inputs, delta, network.weight_gradients[i], network.bias_gradients[i], len(x)
        )
        if i:
            propagate_delta(
                delta, network.weights[i], network.derivatives[i - 1], network.deltas[i - 1], len(x)
            )


@jit()
def update_parameters(
    kind: int, learning_rate: float, t: int, p: Array, g: Array, u: Array, v: Array
) -> None:
    """Apply step `t` to the flat parameters `p`, given gradient `g` and state `u`, `v`."""
    scalar_type = p.dtype.type
    if kind == SGD:  # u is the velocity
        for i in range(len(p)):
            u[i] = scalar_type(MOMENTUM) * u[i] + g[i]
            p[i] -= scalar_type(learning_rate) * u[i]
    elif kind == ADAM:  # u and v are running means of the gradient and of its square
        step_size = scalar_type(learning_rate / (1 - BETA1**t))
        correction = scalar_type(1 / (1 - BETA2**t))
        for i in range(len(p)):
            u[i] += scalar_type(1 - BETA1) * (g[i] - u[i])
            v[i] += scalar_type(1 - BETA2) * (g[i] * g[i] - v[i])
            p[i] -= step_size * u[i] / (math.sqrt(v[i] * correction) + scalar_type(EPSILON))
    else:  # u is the sign of the previous update, and v is the step size
        for i in range(len(p)):
            sign = scalar_type(g[i] > 0) - scalar_type(g[i] < 0)
            sign_product = sign * u[i]
            factor = (
                scalar_type(RPROP_ETA_PLUS)
                if sign_product > 0
                else scalar_type(RPROP_ETA_MINUS)
                if sign_product < 0
                else scalar_type(1)
            )
            v[i] = min(max(v[i] * factor, scalar_type(RPROP_MIN_STEP)), scalar_type(RPROP_MAX_STEP))
            u[i] = scalar_type(0) if sign_product < 0 else sign
            p[i] -= u[i] * v[i]


@jit()
def gather_rows(source: Array, order: Array, out: Array) -> Array:
    for row in range(len(order)):
        if source.ndim == 1:
            out[row] = source[order[row]]
        else:
            for j in range(source.shape[1]):
                out[row, j] = source[order[row], j]
    return out[: len(order)]


@jit()
def run_epochs(
    network: Network, optimizer: tuple, data: tuple, shuffle: bool, t: int, epochs: int
) -> float:
    """Train for `epochs` epochs starting at step `t`, and return the lowest validation loss."""
    kind, learning_rate, p, g, u, v = optimizer
    x, y, x_buffer, y_buffer, order, x_validation, y_validation = data
    batch_size, best_loss = len(x_buffer), math.inf
    for _ in range(epochs):
        if shuffle:
            np.random.shuffle(order)
        for start in range(0, len(x), batch_size):
            if shuffle:
                x_batch = gather_rows(x, order[start : start + batch_size], x_buffer)
                y_batch = gather_rows(y, order[start : start + batch_size], y_buffer)
            else:
                x_batch, y_batch = x[start : start + batch_size], y[start : start + batch_size]
            forward(network, x_batch, y_batch, network.dropout)
            backward(network, x_batch)
            t += 1
            update_parameters(kind, learning_rate, t, p, g, u, v)
        if len(x_validation):
            best_loss = min(best_loss, forward(network, x_validation, y_validation, 0.0))
    return best_loss


def build_trainer(job: Job) -> Trainer:
    p, weights, biases = flatten_layers(job.make_initial_layers())
    g, weight_gradients, bias_gradients = flatten_layers(job.make_initial_layers())
    row_count = max(job.batch_size, job.validation_row_count)
    buffers = [
        [np.zeros((row_count, width), job.dtype) for width in job.widths[1:]] for _ in range(3)
    ]
    arrays = map(tuple, [weights, biases, weight_gradients, bias_gradients, *buffers])
    network = Network(*arrays, ACTIVATIONS.index(job.activation), job.dropout)
    state = np.zeros_like(p), np.full_like(p, job.learning_rate if job.optimizer == "rprop" else 0)
    optimizer = OPTIMIZERS.index(job.optimizer), job.learning_rate, p, g, *state
    x, y = job.data
    validation = job.validation or (x[:0], y[:0])
    data = (
        x,
        y,
        x[: job.batch_size].copy(),
        y[: job.batch_size].copy(),
        np.arange(job.row_count),
        *validation,
    )
    step_count = 0

    def train(epochs: int) -> None:
        nonlocal step_count
        run_epochs(network, optimizer, data, job.shuffle, step_count, epochs)
        step_count += epochs * job.steps_per_epoch

    return Trainer(train, lambda: [(weight.T, bias) for weight, bias in zip(weights, biases)])
