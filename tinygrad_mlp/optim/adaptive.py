"""Optimizers that scale each element's update by the recent magnitude of its gradient."""

from ..autograd import Tensor
from .optimizer import (
    Group,
    Optimizer,
    Params,
    State,
    check_betas,
    check_non_negative,
    compute_descent_gradient,
    make_zero_state,
    resolve_hints,
)


def update_adam_averages(param: Tensor, grad: Tensor, state: State, hyper: Group) -> Tensor:
    """Count the step, apply weight decay and update the averages. Return the descent gradient."""
    beta1, beta2 = hyper["betas"]
    state["step"].add_(1)
    grad = compute_descent_gradient(param, grad, hyper)
    if hyper["weight_decay"] and hyper.get("decoupled_weight_decay"):
        param *= 1 - hyper["lr"] * hyper["weight_decay"]
    state["exp_avg"].copy_(beta1 * state["exp_avg"] + (1 - beta1) * grad)
    if "exp_avg_sq" in state:  # Adamax has none
        state["exp_avg_sq"].copy_(beta2 * state["exp_avg_sq"] + (1 - beta2) * grad.square())
    return grad


class Adam(Optimizer):
    """Moving averages of the gradient and of its square, with bias correction.

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad**2
        param -= lr * (m / (1 - beta1**step)) / (sqrt(v / (1 - beta2**step)) + eps)

    `betas` is `(beta1, beta2)`. `weight_decay` adds `weight_decay * param` to the gradient.
    `amsgrad` uses the running maximum of v. `maximize` negates the gradient.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: bool | None,
    ) -> None:
        defaults = check_non_negative(lr=lr) | {"betas": check_betas(betas)}
        defaults |= check_non_negative(eps=eps, weight_decay=weight_decay)
        defaults |= {"amsgrad": amsgrad, "maximize": maximize}
        defaults |= resolve_hints(hints, "foreach", "capturable", "differentiable", "fused")
        super().__init__(params, defaults | {"decoupled_weight_decay": decoupled_weight_decay})

    def init_state(self, param: Tensor, group: Group) -> State:
        optional_names = ["max_exp_avg_sq"] if group["amsgrad"] else []
        return make_zero_state(param, "exp_avg", "exp_avg_sq", *optional_names)

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        lr, (beta1, beta2) = hyper["lr"], hyper["betas"]
        update_adam_averages(param, grad, state, hyper)
        step, grad_avg, square_avg = state["step"], state["exp_avg"], state["exp_avg_sq"]
        if hyper["amsgrad"]:
            square_avg = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square_avg))
        # Both bias corrections move into scalars, which leaves one division for each element.
        correction = (1 - beta2**step).sqrt()
        step_size = lr * correction / (1 - beta1**step)
        param -= step_size * (grad_avg / (square_avg.sqrt() + hyper["eps"] * correction))


class AdamW(Adam):
    """Adam with decoupled weight decay: `param *= 1 - lr * weight_decay` before each update."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **flags: bool,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **flags
        )


class RMSprop(Optimizer):
    """A running mean of the squared gradient.

        v = alpha * v + (1 - alpha) * grad**2
        param -= lr * grad / (sqrt(v) + eps)

    `centered` subtracts the square of the mean gradient from v. `momentum` acts on the quotient.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        defaults = check_non_negative(
            lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum
        )
        defaults |= resolve_hints(hints, "capturable", "foreach", "differentiable")
        super().__init__(params, defaults | {"centered": centered, "maximize": maximize})

    def init_state(self, param: Tensor, group: Group) -> State:
        optional_names = ["grad_avg"] if group["centered"] else []
        return make_zero_state(param, "square_avg", "momentum_buffer", *optional_names)

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        state["step"].add_(1)
        alpha, square_avg, buffer = hyper["alpha"], state["square_avg"], state["momentum_buffer"]
        grad = compute_descent_gradient(param, grad, hyper)
        square_avg.copy_(alpha * square_avg + (1 - alpha) * grad.square())
        if hyper["centered"]:
            grad_avg = state["grad_avg"].copy_(state["grad_avg"] * alpha + grad * (1 - alpha))
            square_avg = square_avg - grad_avg * grad_avg
        direction = grad / (square_avg.sqrt() + hyper["eps"])
        if hyper["momentum"]:
            direction = buffer.copy_(buffer * hyper["momentum"] + direction)
        param -= direction * hyper["lr"]


class Adagrad(Optimizer):
    """Scales by the sum of all squared gradients, so the effective learning rate only decreases.

        sum += grad**2
        param -= lr * grad / (sqrt(sum) + eps)

    `sum` starts at `initial_accumulator_value`. `lr_decay` divides `lr` by `1 + lr_decay * (step -
    1)`.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        defaults = check_non_negative(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps)
        defaults |= check_non_negative(initial_accumulator_value=initial_accumulator_value)
        defaults |= resolve_hints(hints, "foreach", "differentiable", "fused")
        super().__init__(params, defaults | {"maximize": maximize})

    def init_state(self, param: Tensor, group: Group) -> State:
        initial_sum = param.new_full(param.shape, group["initial_accumulator_value"])
        return make_zero_state(param) | {"sum": initial_sum}

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        lr, step, square_sum = hyper["lr"], state["step"], state["sum"]
        if hyper["lr_decay"]:
            lr = lr / (1 + step * hyper["lr_decay"])
        step += 1
        grad = compute_descent_gradient(param, grad, hyper)
        square_sum += grad * grad
        param -= (grad / (square_sum.sqrt() + hyper["eps"])) * lr


class Adadelta(Optimizer):
    """RMSprop whose update is also multiplied by the root mean square of recent updates.

        v = rho * v + (1 - rho) * grad**2
        delta = grad * sqrt(u + eps) / sqrt(v + eps)
        u = rho * u + (1 - rho) * delta**2
        param -= lr * delta

    `weight_decay` adds `weight_decay * param` to the gradient.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        if not 0 <= rho <= 1:
            raise ValueError(f"rho must be between 0 and 1, not {rho}.")
        defaults = check_non_negative(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)
        defaults |= resolve_hints(hints, "capturable", "foreach", "differentiable")
        super().__init__(params, defaults | {"maximize": maximize})

    def init_state(self, param: Tensor, group: Group) -> State:
        return make_zero_state(param, "square_avg", "acc_delta")

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        state["step"].add_(1)
        rho, eps = hyper["rho"], hyper["eps"]
        square_avg, delta_square_avg = state["square_avg"], state["acc_delta"]
        grad = compute_descent_gradient(param, grad, hyper)
        square_avg.copy_(rho * square_avg + (1 - rho) * grad.square())
        delta = (delta_square_avg + eps).sqrt() / (square_avg + eps).sqrt() * grad
        delta_square_avg.copy_(rho * delta_square_avg + (1 - rho) * delta.square())
        param -= delta * hyper["lr"]
