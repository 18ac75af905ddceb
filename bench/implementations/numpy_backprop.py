"""Manual backpropagation in NumPy: the reference for every other implementation.

The parameters are views of one flat array, as are the gradients, so one optimizer update covers the
network. Each layer writes to preallocated buffers.
"""

import numpy as np
from scipy.special import ndtr

from ..jobs import Job, Layers
from . import Trainer, make_python_loop
from .numpy_optimizers import OPTIMIZERS


def sigmoid(z: np.ndarray, out: np.ndarray) -> None:
    np.exp(np.negative(z, out=out), out=out)
    out += 1
    np.reciprocal(out, out=out)


# The activation a = f(z), written into `out`, and its derivative f'(z) from z and a.
ACTIVATIONS = {
    "tanh": (np.tanh, lambda z, a: 1 - a * a),
    "relu": (lambda z, out: np.maximum(z, 0, out=out), lambda z, a: z > 0),
    "sigmoid": (sigmoid, lambda z, a: a * (1 - a)),
    "gelu": (
        lambda z, out: np.multiply(z, ndtr(z), out=out),
        lambda z, a: ndtr(z) + z * np.exp(-0.5 * z * z) * (2 * np.pi) ** -0.5,
    ),
}


def compute_mse(z: np.ndarray, y: np.ndarray) -> float:
    """Return the mean squared error, and overwrite the outputs `z` with its gradient."""
    z -= y
    loss = np.vdot(z, z) / z.size
    z *= 2 / z.size
    return loss


def compute_cross_entropy(z: np.ndarray, y: np.ndarray) -> float:
    """Return the loss, and overwrite the logits `z` with (softmax - one-hot) / row_count."""
    row_count = len(z)
    label_indices = np.arange(row_count), y
    z -= z.max(axis=1, keepdims=True)
    label_logit_sum = z[label_indices].sum()
    exp_sums = np.exp(z, out=z).sum(axis=1, keepdims=True)
    z /= exp_sums * row_count
    z[label_indices] -= 1 / row_count
    return (np.log(exp_sums).sum() - label_logit_sum) / row_count


LOSSES = {"mse": compute_mse, "cross_entropy": compute_cross_entropy}


def flatten_layers(layers: Layers) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """Return a flat copy of `layers`, its (inputs, outputs) weight views and its bias views."""
    arrays = [array.T for layer in layers for array in layer]
    flat = np.concatenate([array.ravel() for array in arrays])
    segments = np.split(flat, np.cumsum([array.size for array in arrays])[:-1])
    views = [segment.reshape(array.shape) for segment, array in zip(segments, arrays)]
    return flat, views[::2], views[1::2]


class Network:
    def __init__(self, job: Job, layers: Layers) -> None:
        self.job = job
        self.parameters, self.weights, self.biases = flatten_layers(layers)
        self.gradient, self.weight_gradients, self.bias_gradients = flatten_layers(layers)
        self.activate, self.derivative = ACTIVATIONS[job.activation]
        self.loss = LOSSES[job.loss]
        self.rng = np.random.default_rng(0)
        self.buffers: dict[int, tuple] = {}

    def get_buffers(self, row_count: int) -> tuple:
        """Return each layer's pre-activations, activations and deltas, and a vector of ones."""
        if row_count not in self.buffers:
            dtype = self.parameters.dtype
            z, a, delta = (
                [np.empty((row_count, width), dtype) for width in self.job.widths[1:]]
                for _ in range(3)
            )
            self.buffers[row_count] = z, a, delta, np.ones(row_count, dtype)
        return self.buffers[row_count]

    def forward(self, x: np.ndarray, dropout: float = 0) -> tuple[np.ndarray, list, list]:
        """Return the outputs, and each layer's input and dropout mask for the backward pass."""
        z, a, _, _ = self.get_buffers(len(x))
        inputs, masks = [], []
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases)):
            if i > 0:
                x = a[i - 1]
                self.activate(z[i - 1], out=x)
                if dropout:
                    keep_mask = self.rng.random(x.shape, np.float32) >= dropout
                    masks.append(keep_mask * x.dtype.type(1 / (1 - dropout)))
                    x = x * masks[-1]
            inputs.append(x)
            np.dot(x, weight, out=z[i])
            z[i] += bias
        return z[-1], inputs, masks

    def backprop(self, x: np.ndarray, y: np.ndarray) -> float:
        """Return the loss on the batch (`x`, `y`), and write its gradient to `self.gradient`."""
        z, a, deltas, ones = self.get_buffers(len(x))
        delta, inputs, masks = self.forward(x, self.job.dropout)
        loss = self.loss(delta, y)
        for i in reversed(range(len(self.weights))):
            np.dot(inputs[i].T, delta, out=self.weight_gradients[i])
            np.dot(ones, delta, out=self.bias_gradients[i])  # faster than a sum over rows
            if i > 0:
                delta = np.dot(delta, self.weights[i].T, out=deltas[i - 1])
                delta *= self.derivative(z[i - 1], a[i - 1])
                if masks:
                    delta *= masks[i - 1]
        return loss

    def evaluate_loss(self, x: np.ndarray, y: np.ndarray) -> float:
        return self.loss(self.forward(x)[0], y)

    def get_layers(self) -> Layers:
        return [(weight.T, bias) for weight, bias in zip(self.weights, self.biases)]


def build_trainer(job: Job) -> Trainer:
    network = Network(job, job.make_initial_layers())
    update = OPTIMIZERS[job.optimizer](network.parameters, job.learning_rate)

    def step(x: np.ndarray, y: np.ndarray) -> None:
        network.backprop(x, y)
        update(network.gradient)

    return Trainer(make_python_loop(job, step, network.evaluate_loss), network.get_layers)
