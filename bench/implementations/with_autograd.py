"""HIPS autograd, with the NumPy optimizers."""

import autograd.numpy as anp
import numpy as np
from autograd import value_and_grad
from autograd.scipy.special import erf, expit
from autograd.tracer import getval

from ..jobs import Job
from . import Trainer, make_python_loop
from .numpy_optimizers import OPTIMIZERS

ACTIVATIONS = {
    "tanh": anp.tanh,
    "relu": lambda z: z * (z > 0),
    "sigmoid": expit,
    "gelu": lambda z: 0.5 * z * (1 + erf(z * 0.5**0.5)),
}


def build_trainer(job: Job) -> Trainer:
    params = [array.T.copy() for layer in job.make_initial_layers() for array in layer]
    updates = [OPTIMIZERS[job.optimizer](param, job.learning_rate) for param in params]
    activate, rng = ACTIVATIONS[job.activation], np.random.default_rng(0)
    one_hot = np.eye(job.widths[-1], dtype=job.dtype)

    def compute_loss(params: list, x: np.ndarray, y: np.ndarray, dropout: float = 0) -> float:
        *hidden, last_weight, last_bias = params
        for weight, bias in zip(hidden[::2], hidden[1::2]):
            x = activate(anp.dot(x, weight) + bias)
            if dropout:
                keep_mask = rng.random(x.shape, np.float32) >= dropout
                x = x * (keep_mask.astype(job.dtype) / (1 - dropout))
        out = anp.dot(x, last_weight) + last_bias
        if job.loss == "mse":
            return anp.sum(anp.square(out - y)) / y.size
        out = out - anp.max(getval(out), axis=1, keepdims=True)
        log_sum_exp = anp.log(anp.sum(anp.exp(out), axis=1))
        return (anp.sum(log_sum_exp) - anp.sum(out * one_hot[y])) / len(y)

    compute_loss_and_gradients = value_and_grad(compute_loss)

    def step(x: np.ndarray, y: np.ndarray) -> None:
        _, gradients = compute_loss_and_gradients(params, x, y, job.dropout)
        for update, gradient in zip(updates, gradients):
            update(gradient)

    train = make_python_loop(job, step, lambda x, y: compute_loss(params, x, y))
    return Trainer(train, lambda: [(w.T, b) for w, b in zip(params[::2], params[1::2])])
