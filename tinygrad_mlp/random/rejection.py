"""Gamma and Poisson samplers. They use a variable number of random words for each element."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .. import ops
from ..core import Op, OpKind, apply
from ..ops.shape_rules import get_first_shape
from .draws import transform_to_normal_pair
from .generator import Generator

_MAX_SERIES_CONCENTRATION = 1e5  # above it, the normal approximation is accurate to 1e-4


def _draw_gamma(generator: Generator, concentration: float) -> float:
    """Marsaglia and Tsang, "A simple method for generating gamma variables", 2000."""
    draw_fraction = generator.draw_fraction
    if concentration < 1:
        factor = (1 - draw_fraction()) ** (1 / concentration)
        return factor * _draw_gamma(generator, concentration + 1)
    mode = concentration - float(np.float32(1 / 3))  # PyTorch's constant has this precision
    while True:
        normal, generator.spare_normal = generator.spare_normal, None
        if normal is None:
            normal, generator.spare_normal = transform_to_normal_pair(
                draw_fraction(), draw_fraction()
            )
        if (cube := (1 + normal / math.sqrt(9 * mode)) ** 3) <= 0:
            continue
        if math.log(1 - draw_fraction()) < normal**2 / 2 + mode * (1 - cube + math.log(cube)):
            return mode * cube


def _draw_poisson(generator: Generator, rate: float) -> float:
    """Knuth's product of uniforms for a small `rate`, and otherwise Hörmann's PTRS (1993)."""
    draw_fraction = generator.draw_fraction
    if rate < 10:
        count, product, threshold = 0, draw_fraction(), math.exp(-rate)
        while product > threshold:
            count, product = count + 1, product * draw_fraction()
        return count
    b = 0.931 + 2.53 * math.sqrt(rate)
    a = 0.02483 * b - 0.059
    while True:
        offset, height = draw_fraction() - 0.5, draw_fraction()
        margin = 0.5 - abs(offset)
        count = math.floor((2 * a / margin + b) * offset + rate + 0.43)
        if margin >= 0.07 and height <= 0.9277 - 3.6224 / (b - 2):
            return count
        if count >= 0 and (margin >= 0.013 or height <= margin):
            envelope = height * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b)
            if math.log(envelope) <= count * math.log(rate) - rate - math.lgamma(count + 1):
                return count


def _draw_each(draw: Callable[..., float], parameters: np.ndarray, generator: Generator) -> Any:
    """0 and infinity give themselves, and a negative or NaN parameter gives NaN."""
    samples = [
        draw(generator, value) if 0 < value < math.inf else value if value >= 0 else math.nan
        for value in parameters.ravel().tolist()
    ]
    return np.array(samples, parameters.dtype).reshape(parameters.shape)


def _compute_gamma_derivative(concentration: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """How `samples` move with `concentration` at a fixed quantile, from the series of the CDF."""
    is_large = concentration > _MAX_SERIES_CONCENTRATION
    alpha, x = (
        np.where(is_large, 1, array).astype(np.float64) for array in (concentration, samples)
    )
    term, factor = x / alpha, ops.polygamma.forward(alpha + 1) - np.log(x)
    total, term_sum = term * factor, term
    while (term > 1e-17 * term_sum).any():
        alpha = alpha + 1
        term, factor = term * x / alpha, factor + 1 / alpha
        total, term_sum = total + term * factor, term_sum + term
    total = np.where(is_large, (1 + samples / concentration) / 2, np.where(x == 0, 0, total))
    return total.astype(samples.dtype)


def _reject_second_derivative(*tensors: Any) -> Any:
    raise NotImplementedError("A gamma sample has no second derivative in its concentration.")


_gamma_derivative = Op(
    "gamma_derivative", _compute_gamma_derivative, _reject_second_derivative, shape=get_first_shape
)
gamma = Op(
    "gamma",
    partial(_draw_each, _draw_gamma),
    lambda grad, out, alpha, generator: grad * apply(_gamma_derivative, alpha, out),
    kind=OpKind.RANDOM,
    shape=get_first_shape,
)
poisson = Op(
    "poisson", partial(_draw_each, _draw_poisson), kind=OpKind.RANDOM, shape=get_first_shape
)
