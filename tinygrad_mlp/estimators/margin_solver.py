"""The maximum-margin solver of the Adatron.

The maximum margin requires `sum(alpha * sign) = 0`. The textbook rule, which updates the bias with
alpha, only penalizes that sum, and so finds a smaller margin. Here an epoch uses the bias
`multiplier + bias_rate * sum(alpha * sign)`, which then becomes the multiplier (the method of
multipliers). That drives the sum to 0.
"""

import math

import numpy as np

lazy from . import neuron_kernels as kernels

MAX_ACTIVE_SET_SIZE = 300  # a solve is cubic in the number of support vectors
MIN_RELATIVE_MARGIN = 3e-5  # a margin below this fraction of the data's radius counts as zero


class MarginSolver:
    """One neuron's dual problem. `rows` is samples of mean squared norm 1, or their Gram matrix.

    Attributes:
        weights: the sum of `alpha * sign * row`. With a Gram matrix, these are the net inputs.
        error_counts, min_margins: for each epoch. A misclassified sample has a negative margin.
    """

    def __init__(
        self, rows: np.ndarray, is_gram: bool, signs: np.ndarray, max_alpha: float
    ) -> None:
        self.rows, self.is_gram, self.signs, self.max_alpha = rows, int(is_gram), signs, max_alpha
        self.alpha, self.weights, self.bias = np.zeros(len(rows)), np.zeros(rows.shape[1]), 0.0
        self.error_counts: list[float] = []
        self.min_margins: list[float] = []
        self.margin, self.converged = 0.0, False

    def solve(self, rate: float, epochs: int, tol: float, seed: np.ndarray) -> None:
        """Continue up to epoch `epochs`. With an empty `seed`, rows are visited in order."""
        row_count, width = self.rows.shape
        problem = self.rows, self.signs, self.alpha, self.weights, self.max_alpha
        # A low rate makes the steps of alpha larger. A tight bound on alpha needs a higher one.
        bias_rate = max(0.1, 1 / (self.max_alpha * row_count))
        rows = self.rows
        squares = rows.diagonal() if self.is_gram else np.einsum("ij,ij->i", rows, rows)
        step_sizes = rate / (bias_rate + squares)
        candidates, candidate_count = np.arange(row_count), row_count
        totals, imbalance = np.empty(4), 0.0
        # Active-set solves get about as many multiply-adds as the epochs.
        max_size = min(MAX_ACTIVE_SET_SIZE, row_count if self.is_gram else 2 * width + 8)
        epoch_cost, budget = 2 * row_count * (width + 40) + 20_000, -(max_size**3) / 8
        for _ in range(len(self.error_counts), epochs):
            bias = self.bias + bias_rate * imbalance
            if self.is_gram:
                kernels.run_kernel_adatron_epoch(*problem, bias, bias_rate, step_sizes, tol)
            else:
                order = (
                    candidates[:candidate_count]
                    if seed.size and candidate_count
                    else np.arange(row_count)
                )
                kernels.run_adatron_epoch(*problem, bias, bias_rate, step_sizes, order, seed)
            imbalance = float(self.alpha.dot(self.signs))
            self.bias += bias_rate * imbalance
            if (budget := budget + epoch_cost) > 0:
                budget -= (
                    self._solve_active_set(candidates[:candidate_count], max_size) + epoch_cost
                )
                imbalance = float(self.alpha.dot(self.signs))
            net_inputs = self.weights if self.is_gram else self.rows.dot(self.weights)
            candidate_count = kernels.evaluate_margins(
                net_inputs, self.signs, self.alpha, self.max_alpha, self.bias, candidates, totals
            )
            error_count, min_g, max_violation, alpha_sum = totals.tolist()
            squared_norm = self.weights.dot(
                self.alpha * self.signs if self.is_gram else self.weights
            )
            self.margin = 1 / math.sqrt(max(squared_norm, 1e-300))
            self.error_counts.append(int(error_count))
            self.min_margins.append(min_g * self.margin)
            bias_error = abs(imbalance) * (1 + abs(self.bias))
            self.converged = max_violation < tol and bias_error < tol * min(alpha_sum, 1)
            # The norm of the alpha-weighted mean of the samples bounds the hard margin.
            margin_bound = math.hypot(1 / self.margin, bias_error) / max(alpha_sum, 1e-300)
            is_inseparable = math.isinf(self.max_alpha) and margin_bound < MIN_RELATIVE_MARGIN
            if self.converged or is_inseparable:
                break

    def _solve_active_set(self, candidates: np.ndarray, max_size: int) -> float:
        """Solve for up to `max_size` free support vectors, and return the cost in multiply-adds.

        Coordinate ascent alone is very slow when features differ in scale or the margin is small.
        """
        alpha = self.alpha[candidates]
        free = candidates[(alpha > 0) & (alpha < self.max_alpha)]
        if len(free) > max_size:
            if self.is_gram:
                return 0
            # Rows in the overlap of the classes have the largest alphas.
            free = free[np.argpartition(-self.alpha[free], max_size)]
        size, bias = min(len(free), max_size), np.array([self.bias])
        problem = self.rows, self.signs, self.alpha, self.weights, self.max_alpha
        removed_count = kernels.solve_active_set(
            *problem, self.is_gram, free[:size], np.zeros((size + 3, size + 2)), bias
        )
        if size == len(free):
            self.bias = float(bias[0])
        return size**2 * (size / 4 + removed_count / 2)
