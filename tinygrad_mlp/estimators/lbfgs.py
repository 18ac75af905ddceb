"""`solver="lbfgs"`: SciPy's L-BFGS-B on a compiled loss and gradient."""

from typing import Any

import numpy as np
from scipy import optimize
from sklearn.base import BaseEstimator

from ..autograd import Tensor, enable_grad, no_grad
from ..creation import from_numpy
from ..execution import compile
from ..training import History
from .losses import BatchLoss
from .network import Network


def train_lbfgs(
    estimator: BaseEstimator,
    network: Network,
    loss_fn: BatchLoss,
    x: np.ndarray,
    y: tuple[np.ndarray, ...],
    epochs: int,
    validation: Any,
    weight_decay: float,
    patience: int | None,
) -> History:
    """Train `network` on the full batch, with the `max_fun` and `tol` of `estimator`.

    The other arguments are as for `fit`. An iteration counts as an epoch.
    """
    layers, params = network.layers, list(network.parameters())
    arrays = [param.detach().numpy() for param in params]
    end_offsets = np.cumsum([array.size for array in arrays])
    decays = np.concatenate(
        [np.full(array.size, weight_decay * (array.ndim - 1)) for array in arrays]
    )
    history = History(compiled=True)
    best_parameters = np.concatenate([array.ravel() for array in arrays], dtype=float)

    def bind_loss(x: np.ndarray, targets: tuple[np.ndarray, ...]) -> Any:
        inputs = network.to_tensor(x)
        target_tensors = [
            from_numpy(target) if target.dtype.kind == "i" else network.to_tensor(target)
            for target in targets
        ]
        return lambda: loss_fn(layers(inputs), *target_tensors)

    training_loss, validation_loss = bind_loss(x, y), validation and bind_loss(*validation)

    @compile
    def compute_loss_and_grads() -> list[Any]:
        layers.zero_grad()
        value: Tensor = training_loss()
        value.backward()
        return [value.detach(), *(param.grad for param in params)]

    def load_parameters(flat: np.ndarray) -> None:
        for array, end in zip(arrays, end_offsets):
            array[...] = flat[end - array.size : end].reshape(array.shape)

    def evaluate_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        load_parameters(flat)
        value, *grads = compute_loss_and_grads()
        penalty_grad = decays * flat
        gradient = np.concatenate([grad.numpy().ravel() for grad in grads]) + penalty_grad
        return value.item() + penalty_grad @ flat / 2, gradient

    def record_iteration(intermediate_result: optimize.OptimizeResult) -> None:
        flat, epoch = intermediate_result.x, len(history.train_loss)
        history.train_loss.append(float(intermediate_result.fun - (decays * flat) @ flat / 2))
        if validation_loss:
            with no_grad():
                history.val_loss.append(validation_loss().item())
        monitored_losses = history.val_loss or history.train_loss
        if (
            history.best_epoch is None
            or monitored_losses[-1] < monitored_losses[history.best_epoch]
        ):
            history.best_epoch, best_parameters[:] = epoch, flat
        elif patience and epoch - history.best_epoch >= patience:
            history.stop_reason = "patience"
            raise StopIteration

    options = {"maxiter": epochs, "maxfun": estimator.max_fun, "gtol": estimator.tol}
    with enable_grad():
        result = optimize.minimize(
            evaluate_objective,
            best_parameters.copy(),
            method="L-BFGS-B",
            jac=True,
            callback=record_iteration,
            options=options,
        )
    load_parameters(best_parameters if patience else result.x)
    history.stop_reason = history.stop_reason or ("epochs" if result.status == 1 else "tol")
    return history
