"""SGD, Adam and Rprop in NumPy. Each factory returns `update(gradient)`, which mutates `param`."""

from collections.abc import Callable
from itertools import count

import numpy as np

from ..jobs import (
    BETA1,
    BETA2,
    EPSILON,
    MOMENTUM,
    RPROP_ETA_MINUS,
    RPROP_ETA_PLUS,
    RPROP_MAX_STEP,
    RPROP_MIN_STEP,
)

Update = Callable[[np.ndarray], None]


def make_sgd_update(param: np.ndarray, learning_rate: float) -> Update:
    velocity, scratch = np.zeros_like(param), np.empty_like(param)

    def update(gradient: np.ndarray) -> None:
        nonlocal param, velocity
        velocity *= MOMENTUM
        velocity += gradient
        param -= np.multiply(velocity, learning_rate, out=scratch)

    return update


def make_adam_update(param: np.ndarray, learning_rate: float) -> Update:
    first_moment, second_moment, scratch = (
        np.zeros_like(param),
        np.zeros_like(param),
        np.empty_like(param),
    )
    step_counter = count(1)

    def update(gradient: np.ndarray) -> None:
        # The averages are kept without their (1 - beta) factors, which move into the scalars
        # below with the bias corrections. That saves three passes over the arrays.
        nonlocal param, first_moment, second_moment, scratch
        t = next(step_counter)
        first_moment *= BETA1
        first_moment += gradient
        second_moment *= BETA2
        second_moment += np.square(gradient, out=scratch)
        root_scale = ((1 - BETA2) / (1 - BETA2**t)) ** 0.5
        np.sqrt(second_moment, out=scratch)
        scratch += EPSILON / root_scale
        np.divide(first_moment, scratch, out=scratch)
        scratch *= learning_rate * (1 - BETA1) / (1 - BETA1**t) / root_scale
        param -= scratch

    return update


def make_rprop_update(param: np.ndarray, learning_rate: float) -> Update:
    step_size, previous_sign = np.full_like(param, learning_rate), np.zeros_like(param)
    # Indexed by sign_product: 0, 1 or -1.
    factors = np.array([1, RPROP_ETA_PLUS, RPROP_ETA_MINUS], param.dtype)

    def update(gradient: np.ndarray) -> None:
        nonlocal param, step_size, previous_sign
        sign = np.sign(gradient)
        sign_product = (sign * previous_sign).astype(np.intp)
        step_size *= factors.take(sign_product)
        step_size.clip(RPROP_MIN_STEP, RPROP_MAX_STEP, out=step_size)
        previous_sign = sign * (sign_product >= 0)  # skip the update after a sign change
        param -= previous_sign * step_size

    return update


OPTIMIZERS = {"sgd": make_sgd_update, "adam": make_adam_update, "rprop": make_rprop_update}
