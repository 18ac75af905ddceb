"""Resilient backpropagation, which uses only the sign of each gradient."""

import math

from ..autograd import Tensor
from .optimizer import (
    Group,
    Optimizer,
    Params,
    State,
    check_non_negative,
    make_zero_state,
    resolve_hints,
)

VARIANTS = ("irprop-", "rprop-", "rprop+", "irprop+")


class Rprop(Optimizer):
    """An adaptive step size per weight. Use full batches: mini-batch noise changes the signs.

    A step size starts at `lr`. It is multiplied by `etas[1]` while the gradient keeps its sign and
    by `etas[0]` when the sign changes, and is clamped to `step_sizes`. `variant` selects the
    behavior at a sign change:

        variant     weight                                     stored gradient
        "irprop-"   unchanged (the default, and PyTorch's)     0
        "rprop-"    updated with the new step size             the new gradient
        "rprop+"    last update reverted                       0
        "irprop+"   last update reverted if the loss rose      0

    "irprop+" needs the loss, so call `step(closure)` with a closure that returns it.
    """

    reads_lr = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        variant: str = "irprop-",
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"etas must be a factor between 0 and 1 and one above 1, not {etas}.")
        if not 0 <= step_sizes[0] <= step_sizes[1]:
            raise ValueError(
                f"step_sizes must be (min, max) with 0 <= min <= max, not {step_sizes}."
            )
        defaults = check_non_negative(lr=lr) | {"variant": variant, "maximize": maximize}
        defaults |= resolve_hints(hints, "foreach", "differentiable", "capturable")
        super().__init__(params, defaults | {"etas": tuple(etas), "step_sizes": tuple(step_sizes)})

    def init_state(self, param: Tensor, group: Group) -> State:
        if group["variant"] not in VARIANTS:
            raise ValueError(f"variant must be one of {VARIANTS}, not {group['variant']!r}.")
        state = make_zero_state(param, "prev") | {
            "step_size": param.new_full(param.shape, group["lr"])
        }
        if group["variant"] == "irprop+":
            state["prev_loss"] = param.new_full((), math.inf)
        return state

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        variant, (eta_minus, eta_plus) = hyper["variant"], hyper["etas"]
        min_step, max_step = hyper["step_sizes"]
        if variant == "irprop+" and hyper["loss"] is None:
            raise RuntimeError(
                'Rprop\'s "irprop+" compares each loss with the last. Call step(closure), where '
                "the closure zeroes the gradients, calls backward and returns the loss."
            )
        state["step"].add_(1)
        grad = -grad if hyper["maximize"] else grad
        sign, old_step = grad.sign(), state["step_size"]
        sign_product = sign * state["prev"]  # one factor is a sign, so the product cannot underflow
        sign_changed = sign_product < 0
        new_step = (old_step * eta_plus).where(
            sign_product > 0, (old_step * eta_minus).where(sign_changed, old_step)
        )
        new_step = new_step.maximum(min_step).minimum(max_step)

        # After a sign change, a step of the old size against the new gradient reverts the last one.
        if variant == "irprop-":
            distance = new_step.masked_fill(sign_changed, 0)
        elif variant == "rprop-":
            distance = new_step
        elif variant == "rprop+":
            distance = old_step.where(sign_changed, new_step)
        else:
            loss = -hyper["loss"] if hyper["maximize"] else hyper["loss"]
            loss = state["prev_loss"].convert_operand(loss).reshape(())
            distance = old_step.where(loss > state["prev_loss"], 0).where(sign_changed, new_step)
            state["prev_loss"].copy_(loss)
        param -= sign * distance
        old_step.copy_(new_step)
        state["prev"].copy_(grad if variant == "rprop-" else grad.masked_fill(sign_changed, 0))
