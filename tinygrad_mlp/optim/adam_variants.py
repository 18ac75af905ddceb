"""Adamax, NAdam and RAdam. Their other hyperparameters are those of `Adam`."""

from typing import Any

from .. import dtypes
from ..autograd import Tensor
from .adaptive import update_adam_averages
from .optimizer import (
    Group,
    Optimizer,
    Params,
    State,
    check_betas,
    check_non_negative,
    make_zero_state,
    resolve_hints,
)


class _AdamVariant(Optimizer):
    def __init__(self, params: Params, flags: Group, betas: Any, **numbers: float) -> None:
        defaults = check_non_negative(**numbers) | {"betas": check_betas(betas)}
        names = "maximize", "foreach", "capturable", "differentiable"
        super().__init__(params, defaults | resolve_hints(flags, *names))

    def init_state(self, param: Tensor, group: Group) -> State:
        return make_zero_state(param, "exp_avg", "exp_avg_sq")


class Adamax(_AdamVariant):
    """Adam that divides by `u = max(beta2 * u, |grad| + eps)`, not by a root mean square."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        **flags: bool | None,
    ) -> None:
        super().__init__(params, flags, betas, lr=lr, eps=eps, weight_decay=weight_decay)

    def init_state(self, param: Tensor, group: Group) -> State:
        return make_zero_state(param, "exp_avg", "exp_inf")

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        (beta1, beta2), grad = hyper["betas"], update_adam_averages(param, grad, state, hyper)
        norm = state["exp_inf"].copy_((state["exp_inf"] * beta2).maximum(grad.abs() + hyper["eps"]))
        param -= state["exp_avg"] / norm * (hyper["lr"] / (1 - beta1 ** state["step"]))


class NAdam(_AdamVariant):
    """Adam with Nesterov momentum of `beta1 * (1 - 0.96 ** (step * momentum_decay) / 2)`."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        **flags: bool | None,
    ) -> None:
        numbers = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(
            params, flags, betas, lr=lr, eps=eps, momentum_decay=momentum_decay, **numbers
        )

    def init_state(self, param: Tensor, group: Group) -> State:
        product = param.new_ones((), dtype=dtypes.get_default_dtype())  # PyTorch's dtype
        return super().init_state(param, group) | {"mu_product": product}

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        (beta1, beta2), grad = hyper["betas"], update_adam_averages(param, grad, state, hyper)
        lr, step, decay = hyper["lr"], state["step"], hyper["momentum_decay"]
        mu, next_mu = (beta1 * (1 - 0.96 ** (count * decay) / 2) for count in (step, step + 1))
        product = state["mu_product"].mul_(mu.to(state["mu_product"].dtype)).double()
        direction = grad * (lr * (1 - mu) / (1 - product))
        direction = direction + state["exp_avg"] * (lr * next_mu / (1 - product * next_mu))
        param -= direction / ((state["exp_avg_sq"] / (1 - beta2**step)).sqrt() + hyper["eps"])


class RAdam(_AdamVariant):
    """Rectified Adam: momentum alone at first, then Adam with a rate that warms up by itself."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        **flags: bool | None,
    ) -> None:
        numbers = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, flags, betas, lr=lr, eps=eps, **numbers)

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        update_adam_averages(param, grad, state, hyper)
        (beta1, beta2), step = hyper["betas"], state["step"]
        correction, max_length = 1 - beta2**step, 2 / (1 - beta2) - 1
        length = max_length - 2 * step * beta2**step / correction  # of the average, in steps
        rectifier = (
            (length - 4) * (length - 2) / length * max_length / (max_length - 4) / (max_length - 2)
        )
        factor = (rectifier * correction).sqrt() / (state["exp_avg_sq"].sqrt() + hyper["eps"])
        param -= state["exp_avg"] * factor.where(length > 5, 1) * (hyper["lr"] / (1 - beta1**step))
