"""Levenberg-Marquardt, which minimizes a sum of squares over all parameters at once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import Tensor, enable_grad, no_grad
from ..autograd.batching import DelegatingInterpreter
from .gauss_newton import build_normal_equations
from .optimizer import Optimizer, Params, check_non_negative

MAX_PARAMETER_COUNT = 5000  # the matrix then takes 200 MB, and solving it about a second
MIN_DAMPING = 1e-20  # above zero, so that multiplication can raise it again
_READ_REASON = "LevenbergMarquardt, whose control flow depends on values"


class _GraphRetainer(DelegatingInterpreter):
    """Skips a closure's `loss.backward()`, which would free the graph that holds the residuals."""

    def backward(self, loss: Tensor) -> None:
        pass


class LevenbergMarquardt(Optimizer):
    """A second-order method for small networks whose loss is a weighted sum of squares.

    A step solves `(H + damping * I) @ update = -gradient`, where `H` is the Gauss-Newton matrix:
    `2 * J.T @ J` for the loss `sum(r**2)` and the Jacobian `J` of `r`. The residuals `r` are found
    in the graph of the loss. It suits full batches, float64 and up to 5,000 parameters.

    >>> import tinygrad_mlp as tg
    >>> x = tg.zeros(2, requires_grad=True)
    >>> optimizer = LevenbergMarquardt([x])
    >>> optimizer.step(lambda: (x[0] - 1) ** 2 + 10 * (x[1] + 2) ** 2).item(), x.round().tolist()
    (41.0, [1.0, -2.0])

    Args:
        lr: a factor on each update.
        damping: the initial damping.
        damping_factor: divides the damping after an update that lowers the loss. After any other,
            it multiplies the damping, and the update is computed again.
        max_damping: a step that fails at this damping leaves the parameters unchanged.
        weight_decay: adds `weight_decay / 2 * sum(param**2)` to the objective. Only this and `lr`
            may differ between groups.
    """

    is_eager_only = True

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        damping: float = 1e-3,
        damping_factor: float = 10.0,
        max_damping: float = 1e10,
        weight_decay: float = 0.0,
    ) -> None:
        if not (0 < damping <= max_damping < math.inf and damping_factor > 1):
            raise ValueError(
                f"damping={damping} must be in (0, max_damping], max_damping={max_damping} must be "
                f"finite, and damping_factor={damping_factor} must be above 1."
            )
        defaults = check_non_negative(lr=lr, weight_decay=weight_decay)
        limits = {"damping": damping, "damping_factor": damping_factor, "max_damping": max_damping}
        super().__init__(params, defaults | limits)
        self._list_trainable()

    def _list_trainable(self) -> list[tuple[Tensor, dict[str, Any]]]:
        pairs = [(p, g) for g in self.param_groups for p in g["params"] if p.requires_grad]
        if (count := sum(param.numel() for param, _ in pairs)) > MAX_PARAMETER_COUNT:
            raise ValueError(
                f"Levenberg-Marquardt solves a dense system in all parameters, so its limit is "
                f"{MAX_PARAMETER_COUNT:,}, and this model has {count:,}. Use a smaller network, "
                "or LBFGS or Adam (solver='lbfgs' or 'adam')."
            )
        return pairs

    @no_grad()
    @np.errstate(all="ignore")
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Make one update, and return the loss before it. `closure` returns the loss."""
        if closure is None:
            raise TypeError("LevenbergMarquardt.step needs a closure that returns the loss.")

        def compute_loss() -> Tensor:
            with enable_grad(), _GraphRetainer():
                loss = closure()
            if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.grad_fn):
                raise TypeError("closure must return the loss as a scalar tensor with its graph.")
            return loss

        loss, pairs = compute_loss(), self._list_trainable()
        params, sizes = [param for param, _ in pairs], [param.numel() for param, _ in pairs]
        origin = np.concatenate([p.read_array(_READ_REASON).ravel() for p in params], dtype=float)
        lrs, decays = (
            np.repeat([float(group[name]) for _, group in pairs], sizes)
            for name in ("lr", "weight_decay")
        )
        matrix, gradient = build_normal_equations(loss, params)
        gradient += decays * origin
        diagonal, objective = matrix.diagonal() + decays, loss.item() + decays @ origin**2 / 2
        hyper, state = self.param_groups[0], self.state[params[0]]
        damping, is_accepted = state.get("damping", hyper["damping"]), False
        try:
            while not is_accepted:
                np.fill_diagonal(matrix, diagonal + damping)
                point = origin - lrs * _solve(matrix, gradient)
                if np.isfinite(point).all():
                    _set_parameters(params, point)
                    is_accepted = compute_loss().item() + decays @ point**2 / 2 < objective
                if is_accepted:
                    damping = max(damping / hyper["damping_factor"], MIN_DAMPING)
                elif damping >= hyper["max_damping"]:
                    break
                else:
                    damping = min(damping * hyper["damping_factor"], hyper["max_damping"])
        finally:
            if not is_accepted:
                _set_parameters(params, origin)
        # After a failure, the next step may have another batch, and so starts afresh.
        state["damping"] = damping if is_accepted else hyper["damping"]
        return loss.detach()


def _solve(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(matrix, vector)
    except np.linalg.LinAlgError:  # singular: more damping is needed
        return vector * np.nan


def _set_parameters(params: list[Tensor], vector: np.ndarray) -> None:
    start = 0
    for param in params:
        param.get_writable_array()[...] = vector[start : start + param.numel()].reshape(param.shape)
        start += param.numel()
