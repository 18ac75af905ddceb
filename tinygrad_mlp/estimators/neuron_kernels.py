"""Numba kernels for the single-layer learning rules, which train one sample at a time.

The callers allocate all the arrays. `seed` is the one-element state of a random generator.
"""

import functools
import math

import numpy as np

from ..kernels.native import jit

IDENTITY, LOGISTIC, TANH, SIGN = range(4)
MAX_PASS_COUNT = 4  # over the Adatron's candidates, in an epoch
INDEX_MASK = 2**14 - 1  # covers the row indices of a Gram matrix
# Reassociation allows the dot products to be vectorized. Views need no reference counts.
_jit_kernel = functools.partial(jit, fastmath={"reassoc", "contract", "nsz"}, _nrt=False)


def _dot(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for j in range(len(left)):
        total += left[j] * right[j]
    return total


def _add_scaled(target: np.ndarray, factor: float, source: np.ndarray) -> None:
    for j in range(len(target)):
        target[j] += factor * source[j]


def _shuffle(order: np.ndarray, seed: np.ndarray) -> None:
    """Fisher-Yates, on a 64-bit linear congruential generator. An empty `seed` disables it."""
    for i in range(1, len(order) * len(seed)):
        seed[0] = seed[0] * 6364136223846793005 + 1442695040888963407
        j = (seed[0] >> 33 & 0x7FFFFFFF) * (i + 1) >> 31
        order[i], order[j] = order[j], order[i]


def _activate(net_input: float, activation_code: int) -> tuple[float, float]:
    """Return the output and its derivative."""
    if activation_code == SIGN:
        return (1.0 if net_input > 0 else -1.0), 1.0
    if activation_code == IDENTITY:
        return net_input, 1.0
    output = 1 / (1 + math.exp(-net_input * activation_code))  # tanh(x) = 2 * logistic(2 * x) - 1
    slope = output * (1 - output)
    return (output, slope) if activation_code == LOGISTIC else (2 * output - 1, 4 * slope)


@_jit_kernel
def run_delta_epoch(
    x: np.ndarray,
    targets: np.ndarray,
    order: np.ndarray,
    seed: np.ndarray,
    w: np.ndarray,
    rate: float,
    activation_code: int,
    mse: np.ndarray,
) -> int:
    """Apply `w += rate * (target - output) * slope * x`, and return the misclassified row count.

    The last column of `x` is all ones, for the bias. `mse` receives the mean squared error.
    """
    _shuffle(order, seed)
    error_count, squared_error = 0, 0.0
    for row in order:
        for k in range(len(w)):
            output, slope = _activate(_dot(w[k], x[row]), activation_code)
            step = rate * (targets[row, k] - output) * slope
            if step != 0:
                _add_scaled(w[k], step, x[row])
    for row in range(len(x)):
        max_net_input, predicted = -math.inf, 0
        for k in range(len(w)):
            net_input = _dot(w[k], x[row])
            squared_error += (_activate(net_input, activation_code)[0] - targets[row, k]) ** 2
            if net_input > max_net_input:
                max_net_input, predicted = net_input, k
        error_count += (targets[row, predicted] == 1) != (len(w) > 1 or max_net_input > 0)
    mse[0] = squared_error / targets.size
    return error_count


@_jit_kernel
def run_adatron_epoch(
    rows: np.ndarray,
    signs: np.ndarray,
    alpha: np.ndarray,
    weights: np.ndarray,
    max_alpha: float,
    bias: float,
    bias_rate: float,
    step_sizes: np.ndarray,
    candidates: np.ndarray,
    seed: np.ndarray,
) -> None:
    """Apply `alpha += step * (1 - g)`, clipped to [0, `max_alpha`], and update the bias with it.

    It cycles through `candidates`. `weights` is kept equal to the sum of `alpha * sign * row`.
    """
    for _ in range(min(len(rows) // len(candidates), MAX_PASS_COUNT)):
        _shuffle(candidates, seed)
        for i in candidates:
            g = signs[i] * (_dot(weights, rows[i]) + bias)
            new_alpha = min(max(alpha[i] + step_sizes[i] * (1 - g), 0.0), max_alpha)
            change = (new_alpha - alpha[i]) * signs[i]
            if change != 0:
                alpha[i], bias = new_alpha, bias + bias_rate * change
                _add_scaled(weights, change, rows[i])


def _compute_violation(g: float, alpha: float, max_alpha: float) -> float:
    """The KKT conditions: alpha is `max_alpha` inside the margin, and 0 outside it."""
    return max(1 - g if alpha < max_alpha else 0.0, g - 1 if alpha > 0 else 0.0)


@_jit_kernel
def run_kernel_adatron_epoch(
    gram: np.ndarray,
    signs: np.ndarray,
    alpha: np.ndarray,
    net_inputs: np.ndarray,
    max_alpha: float,
    bias: float,
    bias_rate: float,
    step_sizes: np.ndarray,
    tol: float,
) -> None:
    """Like `run_adatron_epoch` on a Gram matrix, always updating the largest KKT violation.

    It ends when that is small beside `tol` or `sum(alpha * sign)`, the error of the bias.
    """
    i, change, imbalance = 0, 0.0, _dot(alpha, signs)
    for step in range(len(gram) + 1):
        # Non-negative floats order as their bits, so one vectorized maximum gives the index too.
        best, row = np.int32(0), gram[i]
        for j in range(len(gram)):
            net_inputs[j] += change * row[j]
            violation = _compute_violation(signs[j] * (net_inputs[j] + bias), alpha[j], max_alpha)
            bits = np.float32(violation).view(np.int32)
            best = max(best, np.int32(bits & ~INDEX_MASK | j))
        i = int(best) & INDEX_MASK
        g = signs[i] * (net_inputs[i] + bias)
        violation = _compute_violation(g, alpha[i], max_alpha)
        if step == len(gram) or violation < max(tol / 2, min(abs(imbalance) * bias_rate / 4, 0.1)):
            return
        new_alpha = min(max(alpha[i] + step_sizes[i] * (1 - g), 0.0), max_alpha)
        change, alpha[i] = (new_alpha - alpha[i]) * signs[i], new_alpha
        bias, imbalance = bias + bias_rate * change, imbalance + change


@_jit_kernel
def evaluate_margins(
    net_inputs: np.ndarray,
    signs: np.ndarray,
    alpha: np.ndarray,
    max_alpha: float,
    bias: float,
    candidates: np.ndarray,
    totals: np.ndarray,
) -> int:
    """List the `candidates` whose alpha may still change, and return their number.

    `totals` receives the error count, the minimum of `g`, the largest KKT violation, and the sum
    of `alpha`. `net_inputs` exclude `bias`.
    """
    error_count, min_g, max_violation, count = 0, math.inf, 0.0, 0
    for i in range(len(signs)):
        g = signs[i] * (net_inputs[i] + bias)
        error_count, min_g = error_count + (g <= 0), min(min_g, g)
        max_violation = max(max_violation, _compute_violation(g, alpha[i], max_alpha))
    for i in range(len(signs)):
        g, candidates[count] = signs[i] * (net_inputs[i] + bias), i
        is_near_margin = abs(g - 1) <= max_violation / 4
        count += is_near_margin | (_compute_violation(g, alpha[i], max_alpha) > 0)
    totals[0], totals[1], totals[2], totals[3] = error_count, min_g, max_violation, alpha.sum()
    return count


@_jit_kernel
def solve_active_set(
    rows: np.ndarray,
    signs: np.ndarray,
    alpha: np.ndarray,
    weights: np.ndarray,
    max_alpha: float,
    is_gram: int,
    free: np.ndarray,
    factor: np.ndarray,
    bias: np.ndarray,
) -> int:
    """Move the alphas of the rows `free` toward `g = 1`, removing each that reaches a bound.

    Return the number removed, and store the solution's `bias` if there is one. `factor`, zeros of
    shape (n + 3, n + 2) for n free rows, holds the Cholesky factor of their Gram matrix plus 1,
    beside the forward solves of the residuals and of a vector of ones.
    """
    size, imbalance = len(free), _dot(alpha, signs)
    direction, changes, pivots = factor[size, :size], factor[size + 1], factor[size + 2]
    for k in range(size):
        i, row, pivots[k] = free[k], factor[k], k
        for j in range(k, size):
            row[j] = 1 + (rows[i, free[j]] if is_gram else _dot(rows[i], rows[free[j]]))
        ridge = 1e-12 * row[k]
        row[size] = signs[i] - (weights[i] if is_gram else _dot(weights, rows[i]))
        row[size + 1] = 1.0
        for j in range(k):
            _add_scaled(row[k:], -factor[j, k], factor[j, k:])
        row[k] = max(row[k], 0.0) + ridge
        inverse_pivot = 1 / math.sqrt(row[k])
        for j in range(k, size + 2):
            row[j] *= inverse_pivot
    count = size
    while count > 1:
        # Choose the bias that makes sum(alpha * sign) zero, and substitute backward.
        shift = (_dot(factor[:count, size], factor[:count, size + 1]) + imbalance) / _dot(
            factor[:count, size + 1], factor[:count, size + 1]
        )
        step, blocking = 1.0, -1
        for k in range(count - 1, -1, -1):
            j, row = int(pivots[k]), factor[k]
            known = shift * row[size + 1] + _dot(row[j + 1 : size], direction[j + 1 :])
            direction[j] = (row[size] - known) / row[j]
            i = free[j]
            distance = alpha[i] if direction[j] * signs[i] < 0 else max_alpha - alpha[i]
            if distance < step * abs(direction[j]):
                step, blocking = distance / abs(direction[j]), k
        for k in range(count):
            j = int(pivots[k])
            i, change = free[j], step * direction[j] * signs[free[j]]
            new_alpha = min(max(alpha[i] + change, 0.0), max_alpha)
            new_alpha = (
                new_alpha if k != blocking else max_alpha if direction[j] * signs[i] > 0 else 0.0
            )
            changes[j], alpha[i] = changes[j] + (new_alpha - alpha[i]) * signs[i], new_alpha
            factor[k, size] += step * ((shift - imbalance) * factor[k, size + 1] - factor[k, size])
        if blocking < 0:
            bias[0] = shift - imbalance
            break
        imbalance, count, direction[int(pivots[blocking])] = imbalance * (1 - step), count - 1, 0.0
        for k in range(blocking, count):  # Givens rotations restore the triangular form
            j = int(pivots[k + 1])
            pivots[k], upper, lower = j, factor[k, j:], factor[k + 1, j:]
            norm = math.sqrt(upper[0] ** 2 + lower[0] ** 2)
            cos, sin = upper[0] / norm, lower[0] / norm
            for j in range(len(upper)):
                upper[j], lower[j] = (
                    cos * upper[j] + sin * lower[j],
                    cos * lower[j] - sin * upper[j],
                )
    for j in range(size):
        _add_scaled(weights, changes[j], rows[free[j]])
    return size - count
