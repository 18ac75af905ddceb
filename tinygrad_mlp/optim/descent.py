"""Optimizers that step along the negative gradient."""

from ..autograd import Tensor
from .optimizer import (
    Group,
    Optimizer,
    Params,
    State,
    check_non_negative,
    compute_descent_gradient,
    make_zero_state,
    resolve_hints,
)


class SGD(Optimizer):
    """Gradient descent, with optional momentum.

        g = grad + weight_decay * param
        buffer = momentum * buffer + (1 - dampening) * g     (the first time, g itself)
        param -= lr * buffer                                 (Nesterov: g + momentum * buffer)

    Here and in the other optimizers, `foreach`, `fused` and `capturable` have no effect.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        defaults = check_non_negative(lr=lr, momentum=momentum) | {"dampening": dampening}
        defaults |= check_non_negative(weight_decay=weight_decay)
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov=True needs a momentum above 0, and no dampening.")
        defaults |= {"nesterov": nesterov, "maximize": maximize}
        super().__init__(
            params, defaults | resolve_hints(hints, "foreach", "differentiable", "fused")
        )

    def init_state(self, param: Tensor, group: Group) -> State:
        # Allocated even with no momentum, since OneCycleLR may enable it.
        return make_zero_state(param, "momentum_buffer")

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        direction = grad = compute_descent_gradient(param, grad, hyper)
        if momentum := hyper["momentum"]:
            if hyper["dampening"]:  # the step count exempts the first step from dampening
                grad = grad * (1 - state["step"].sign() * hyper["dampening"])
                state["step"].add_(1)
            direction = buffer = state["momentum_buffer"]
            buffer.copy_(buffer * momentum + grad)
            if hyper["nesterov"]:
                direction = buffer * momentum + grad
        param -= hyper["lr"] * direction


class NormalizedGD(Optimizer):
    """Gradient descent with a fixed step length: `param -= lr * grad / |grad|`.

    `|grad|` is the Euclidean norm of the whole tensor. A zero gradient leaves `param` unchanged.
    """

    def __init__(self, params: Params, lr: float = 1e-2) -> None:
        super().__init__(params, check_non_negative(lr=lr))

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        # Scale the largest element to 1, so that the sum of squares cannot overflow or underflow.
        max_magnitude = grad.abs().amax()
        scaled = grad / max_magnitude.masked_fill(max_magnitude == 0, 1)
        norm = (scaled * scaled).sum().sqrt().maximum(1)
        param += scaled * (-hyper["lr"] / norm)
