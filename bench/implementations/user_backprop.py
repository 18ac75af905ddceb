"""The `--mine` file: `backprop(params, x, y)` returns the loss and a dict of gradients.

`params` holds NumPy arrays under the names that `named_parameters()` gives a Sequential with tanh
between its layers: "0.weight" (outputs, inputs), "0.bias", "2.weight" and so on. `y` is a matrix of
targets for mean squared error, or a vector of labels for mean cross-entropy on the logits. Raise
NotImplementedError to skip a job. `bench/my_backprop.py` is an example.
"""

import runpy

import numpy as np

from ..jobs import Job
from . import Trainer, UnsupportedJobError, make_python_loop
from .numpy_backprop import Network
from .numpy_optimizers import OPTIMIZERS


def build_trainer(job: Job, path: str) -> Trainer:
    if job.activation != "tanh" or job.dropout:
        raise UnsupportedJobError("--mine runs only on tanh networks without dropout")
    backprop = runpy.run_path(path).get("backprop")
    if not callable(backprop):
        raise ValueError(f"{path} has no function backprop(params, x, y). Define it at top level.")
    layers = job.make_initial_layers()
    params = {
        f"{2 * i}.{kind}": array
        for i, layer in enumerate(layers)
        for kind, array in zip(["weight", "bias"], layer)
    }
    updates = {
        name: OPTIMIZERS[job.optimizer](param, job.learning_rate) for name, param in params.items()
    }

    try:
        _, gradients = backprop(params, *next(job.iterate_batches()))
    except NotImplementedError as error:
        raise UnsupportedJobError(str(error) or "backprop raised NotImplementedError") from None
    expected_shapes = {name: param.shape for name, param in params.items()}
    shapes = {name: np.shape(gradient) for name, gradient in gradients.items()}
    if shapes != expected_shapes:
        raise ValueError(
            f"backprop returned gradients of shapes {shapes}. "
            f"Return one gradient per parameter, with these names and shapes: {expected_shapes}."
        )

    def step(x: np.ndarray, y: np.ndarray) -> None:
        _, gradients = backprop(params, x, y)
        for name, update in updates.items():
            update(gradients[name])

    train = make_python_loop(job, step, lambda x, y: Network(job, layers).evaluate_loss(x, y))
    return Trainer(train, lambda: layers)
