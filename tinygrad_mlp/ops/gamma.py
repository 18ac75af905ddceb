"""The logarithm of the gamma function, and its derivatives of every order."""

import math
from typing import Any

import numpy as np

from ..core import Op, apply
from .elementwise import float_op

_BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2 to B14
_SHIFT = 12  # from this argument on, the asymptotic series is accurate to float64


def _compute_lgamma(x: np.ndarray) -> np.ndarray:
    is_infinite = ((x <= 0) & (x == np.floor(x))) | (x > np.float64(2.5e305))  # `math` raises there
    arguments = np.where(is_infinite, math.inf, x).ravel().tolist()
    return np.array(list(map(math.lgamma, arguments))).astype(x.dtype).reshape(x.shape)


def _compute_polygamma(x: np.ndarray, order: int = 0) -> np.ndarray:
    """Derivative `order + 1` of lgamma, by reflection, recurrence and the asymptotic series."""
    factorial, wide = math.factorial, x.astype(np.float64)
    start = np.where(wide < 0, 1 - wide, wide)
    shifted = start + _SHIFT
    total = factorial(order - 1) / shifted**order if order else -np.log(shifted)
    for step in range(_SHIFT + 1):
        total += factorial(order) / (start + step) ** (order + 1) / (2 if step == _SHIFT else 1)
    for index, number in enumerate(_BERNOULLI_NUMBERS, 1):
        power = 2 * index + order
        total += number * factorial(power - 1) / factorial(2 * index) / shifted**power
    result = total * (-1) ** (order + 1)
    if (wide < 0).any():
        polynomial = np.array([math.pi, 0])  # derivative `order` of pi * cot(pi * x), in cot
        for _ in range(order):
            polynomial = np.convolve(np.polyder(polynomial), [-math.pi, 0, -math.pi])
        cotangent = 1 / np.tan(math.pi * (wide - np.round(wide)))
        result = np.where(wide < 0, -total - np.polyval(polynomial, cotangent), result)
    return np.where((wide == 0) & (order == 0), -1 / wide, result).astype(x.dtype)


def _compute_polygamma_grad(grad: Any, out: Any, x: Any, order: int = 0) -> Any:
    return grad * apply(polygamma, x, order=order + 1)


polygamma: Op = float_op("polygamma", _compute_polygamma, _compute_polygamma_grad)
lgamma = float_op("lgamma", _compute_lgamma, lambda grad, out, x: grad * x.digamma())
