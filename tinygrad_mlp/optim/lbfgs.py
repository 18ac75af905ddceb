"""Limited-memory BFGS, which treats all parameters as one vector."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import Tensor, enable_grad, no_grad
from ..creation import from_numpy
from .line_search import LinePoint, search_strong_wolfe
from .optimizer import Optimizer, Params, State, check_non_negative


class LBFGS(Optimizer):
    """A quasi-Newton method that estimates curvature from the last `history_size` iterations.

    One `step` runs up to `max_iter` iterations and `max_eval` evaluations of the closure. It stops
    early when no gradient element exceeds `tolerance_grad`, or when the loss or the parameters
    change by less than `tolerance_change`. `maximize` maximizes the objective. Use full batches and
    `line_search_fn="strong_wolfe"`. Its control flow depends on tensor values, so it runs eagerly.

    >>> import tinygrad_mlp as tg
    >>> x = tg.zeros(2, requires_grad=True)
    >>> optimizer = LBFGS([x], line_search_fn="strong_wolfe")
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = (x[0] - 1) ** 2 + 10 * (x[1] + 2) ** 2
    ...     loss.backward()
    ...     return loss
    >>> optimizer.step(closure).item(), x.round().tolist()
    (41.0, [1.0, -2.0])
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        if line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(f"line_search_fn is None or 'strong_wolfe', not {line_search_fn!r}.")
        defaults = check_non_negative(
            lr=lr,
            max_iter=max_iter,
            max_eval=max_iter * 5 // 4 if max_eval is None else max_eval,
            tolerance_grad=tolerance_grad,
            tolerance_change=tolerance_change,
            history_size=history_size,
        )
        super().__init__(
            params, defaults | {"line_search_fn": line_search_fn, "maximize": maximize}
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("LBFGS takes one group of parameters. Pass them all in one list.")
        super().add_param_group(param_group)

    @property
    def _params(self) -> list[Tensor]:
        return self.param_groups[0]["params"]

    @no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Optimize, and return the initial loss. `closure` computes the loss and gradients."""
        if closure is None:
            raise TypeError(
                "LBFGS.step needs a closure: a function that calls zero_grad, computes the loss, "
                "calls backward and returns the loss."
            )
        closure = enable_grad()(closure)
        hyper, state = self.param_groups[0], self.state[self._params[0]]
        lr, tolerance = float(hyper["lr"]), hyper["tolerance_change"]
        initial_eval_count = state.setdefault("func_evals", 0)
        state.setdefault("n_iter", 0)

        def read_objective(loss: Any) -> tuple[float, np.ndarray]:
            state["func_evals"] += 1
            grad = _flatten_tensors(
                [p.new_zeros(p.shape) if p.grad is None else p.grad for p in self._params]
            )
            return (-float(loss), -grad) if hyper["maximize"] else (float(loss), grad)

        def evaluate_at(origin: np.ndarray, direction: np.ndarray, step_size: Any) -> LinePoint:
            self._set_parameters(origin + step_size * direction)
            loss, grad = read_objective(closure())
            return LinePoint(step_size, loss, grad @ direction, grad)

        loss, grad = read_objective(initial_loss := closure())
        for iteration in range(1, int(hyper["max_iter"]) + 1):
            if abs(grad).max() <= hyper["tolerance_grad"]:
                break
            state["n_iter"] += 1
            direction = _compute_direction(state, grad, hyper["history_size"])
            step_size = lr if state["n_iter"] > 1 else min(1.0, 1 / abs(grad).sum()) * lr
            state.update(grad=from_numpy(grad), move=from_numpy(step_size * direction))
            start = LinePoint(0, loss, grad @ direction, grad)
            origin = _flatten_tensors(self._params)
            if start.slope > -tolerance:
                break
            evaluate = functools.partial(evaluate_at, origin, direction)
            if hyper["line_search_fn"]:
                max_iterations = math.ceil(
                    hyper["max_eval"] - (state["func_evals"] - initial_eval_count)
                )
                point = search_strong_wolfe(
                    evaluate, start, step_size, max_iterations, 1e-9 / abs(direction).max()
                )
            elif iteration == hyper["max_iter"]:  # the next call of `step` evaluates this point
                point = start._replace(step_size=step_size)
            else:
                point = evaluate(step_size)
            update, loss, grad = point.step_size * direction, point.loss, point.grad
            self._set_parameters(origin + update)
            state["move"] = from_numpy(update)
            is_exhausted = state["func_evals"] - initial_eval_count >= hyper["max_eval"]
            if is_exhausted or abs(update).max() <= tolerance or abs(loss - start.loss) < tolerance:
                break
        return initial_loss

    def _set_parameters(self, vector: np.ndarray) -> None:
        start = 0
        for param in self._params:
            param.copy_(from_numpy(vector[start : start + param.numel()].reshape(param.shape)))
            start += param.numel()


def _flatten_tensors(tensors: list[Tensor]) -> np.ndarray:
    return np.concatenate(
        [
            tensor.read_array("LBFGS, whose control flow depends on values").ravel()
            for tensor in tensors
        ]
    )


@np.errstate(all="ignore")
def _compute_direction(state: State, grad: np.ndarray, history_size: int) -> np.ndarray:
    """Update the history, and return `-grad` times the inverse Hessian estimate.

    This is the two-loop recursion. A history entry holds a parameter update, the resulting change
    in the gradient, and their dot product.
    """
    history = state.setdefault("history", [])
    if "move" in state:
        grad_change = grad - state["grad"].array
        if (curvature := grad_change @ state["move"].array) > 1e-10:  # positive curvature only
            history.append((state["move"], from_numpy(grad_change), float(curvature)))
            del history[: max(len(history) - history_size, 0)]
    direction, alphas = -grad, []
    for update, grad_change, curvature in reversed(history):
        alphas.append(update.array @ direction / curvature)
        direction -= alphas[-1] * grad_change.array
    if history:
        _, grad_change, curvature = history[-1]
        direction *= curvature / (grad_change.array @ grad_change.array)
    for update, grad_change, curvature in history:
        direction += (alphas.pop() - grad_change.array @ direction / curvature) * update.array
    return direction
