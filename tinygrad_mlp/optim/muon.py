"""Muon: momentum whose update is orthogonalized."""

import math

from ..autograd import Tensor
from .optimizer import Group, Optimizer, Params, State, check_non_negative

_RATE_FACTORS = {  # of the numbers of rows and columns
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def _round_to_bfloat16(x: Tensor) -> Tensor:
    """Round float32 values to 8 significant bits, by Veltkamp's splitting."""
    scaled = x * (2**16 + 1)
    return scaled - (scaled - x)


class Muon(Optimizer):
    """Momentum for matrices, with each update's singular values moved close to 1.

    That takes `ns_steps` Newton-Schulz iterations with `ns_coefficients`, rounded to bfloat16 as
    in PyTorch. `adjust_lr_fn` scales `lr` by the matrix's shape: "original", "match_rms_adamw" or
    "spectral_unclamped". `weight_decay` is decoupled. Train biases with another optimizer.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        if adjust_lr_fn not in (None, *_RATE_FACTORS):
            raise ValueError(f"adjust_lr_fn is one of {[*_RATE_FACTORS]}, not {adjust_lr_fn!r}.")
        defaults = check_non_negative(lr=lr, weight_decay=weight_decay, momentum=momentum, eps=eps)
        defaults |= {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "ns_steps": ns_steps}
        super().__init__(params, defaults | {"adjust_lr_fn": adjust_lr_fn})

    def init_state(self, param: Tensor, group: Group) -> State:
        if param.ndim != 2:
            raise ValueError(
                f"Muon updates only matrices, not a parameter of shape {tuple(param.shape)}. "
                "Give the others to AdamW."
            )
        return {"momentum_buffer": param.new_zeros(param.shape)}

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        momentum, buffer = hyper["momentum"], state["momentum_buffer"]
        buffer.copy_(buffer * momentum + grad * (1 - momentum))
        update = buffer * momentum + grad * (1 - momentum) if hyper["nesterov"] else buffer
        (a, b, c), is_tall = hyper["ns_coefficients"], param.shape[0] > param.shape[1]
        x = _round_to_bfloat16((update.T if is_tall else update).float())
        x = _round_to_bfloat16(x / _round_to_bfloat16(x.norm()).maximum(hyper["eps"]))
        for _ in range(hyper["ns_steps"]):
            gram = _round_to_bfloat16(x @ x.T)
            x = _round_to_bfloat16(x * a + _round_to_bfloat16(gram * b + gram @ gram * c) @ x)
        rate = hyper["lr"] * _RATE_FACTORS[hyper["adjust_lr_fn"] or "original"](*param.shape)
        decayed = param * (1 - hyper["lr"] * hyper["weight_decay"])
        param.copy_(decayed - (x.T if is_tall else x).to(param.dtype) * rate)
