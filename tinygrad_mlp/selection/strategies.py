"""Search strategies, which decide the order in which candidates are evaluated.

A strategy is a function of a `SearchSpace`. It calls `space.evaluate`, which caches every result
and raises `BudgetExhausted` at the time or candidate limit, so a strategy keeps no state.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize

from .diagnosis import MAX_GENERALIZATION_GAP
from .trials import Trial, compute_standard_error, select_trial

Topology = tuple[int, ...]
Candidate = tuple[Topology, dict[str, Any]]
MAX_STALL_COUNT = 2  # consecutive doublings without improvement that end the growth
STRONGER_ALPHAS, WIDE_LAYER_WIDTH = (1.0, 10.0), 64  # candidates that are tried against overfitting
MAX_SEPARABLE_ERROR = 0.2  # a linear model's relative validation error that suggests separability


class BudgetExhausted(Exception):
    """The search has reached `max_time` or `max_candidates`."""


@dataclass
class SearchSpace:
    """The candidates of a search, and the function that evaluates them."""

    evaluate: Callable[[Sequence[Candidate]], list[Trial]]
    trials: list[Trial]  # evaluated so far
    topologies: list[Topology] | None  # if the user listed them
    max_units: int
    max_layers: int
    choices: dict[str, list[Any]]  # the values of the other parameters
    get_relative_error: Callable[[float], float]  # a score's error over the baseline's
    low_error: float
    alpha: str | None  # the name of the penalty's parameter, if growth may set it
    unregularized_params: dict[str, Any]  # for a linear fit with no penalty
    budget: int
    rng: np.random.Generator

    @property
    def widths(self) -> list[int]:
        """2, 4, 8 and so on, up to `max_units`."""
        powers = range(1, (self.max_units - 1).bit_length())
        return [*(2**power for power in powers), self.max_units]

    def list_settings(self) -> list[dict[str, Any]]:
        combinations = itertools.product(*self.choices.values())
        return [dict(zip(self.choices, values)) for values in combinations]

    # The stochastic strategies represent a candidate as a point with an integer index on each axis.

    def get_axis_sizes(self) -> list[int]:
        """Return the number of values on each axis."""
        layers = [self.max_layers + 1, *[len(self.widths)] * self.max_layers]
        topology_axes = layers if self.topologies is None else [len(self.topologies)]
        return topology_axes + [len(values) for values in self.choices.values()]

    def decode_point(self, point: Sequence[float]) -> Candidate:
        indices = [min(int(index), size - 1) for index, size in zip(point, self.get_axis_sizes())]
        if self.topologies is None:
            topology = tuple(self.widths[index] for index in indices[1 : 1 + indices[0]])
        else:
            topology = self.topologies[indices[0]]
        choice_indices = indices[len(indices) - len(self.choices) :]
        params = {name: self.choices[name][i] for name, i in zip(self.choices, choice_indices)}
        return topology, params

    def compute_costs(self, points: Any) -> np.ndarray:
        """Return SciPy's objective at `points`: the validation error, or 2 for a failure."""
        trials = self.evaluate([self.decode_point(point) for point in points])
        errors = (self.get_validation_error(trial) for trial in trials)
        return np.nan_to_num([math.atan(error) for error in errors], nan=2.0)

    def get_train_error(self, trial: Trial) -> float:
        """Return the relative training error of `trial`, or NaN if it failed."""
        return math.nan if trial.error else self.get_relative_error(trial.mean_train_score)

    def get_validation_error(self, trial: Trial) -> float:
        """Return the relative validation error of `trial`, or NaN if it failed."""
        return math.nan if trial.error else self.get_relative_error(trial.mean_test_score)


def search_grid(space: SearchSpace) -> None:
    """Evaluate every topology with every setting. By default a network's layers are equal."""
    depths = range(1, space.max_layers + 1)
    uniform_topologies = [(width,) * depth for width in space.widths for depth in depths]
    topologies = space.topologies or [(), *uniform_topologies]
    space.evaluate(list(itertools.product(topologies, space.list_settings())))


def search_randomly(space: SearchSpace) -> None:
    axis_sizes = space.get_axis_sizes()
    points = space.rng.integers(axis_sizes, size=(20 * space.budget, len(axis_sizes)))
    space.evaluate([space.decode_point(point) for point in points])  # duplicates are cached


def search_by_evolution(space: SearchSpace) -> None:
    """Differential evolution. Each generation is evaluated in parallel."""
    axis_sizes = space.get_axis_sizes()
    optimize.differential_evolution(
        lambda points: space.compute_costs(points.T),
        [(0, size) for size in axis_sizes],
        init=space.rng.uniform(0, axis_sizes, (max(5, space.budget // 4), len(axis_sizes))),
        strategy="rand1bin",
        maxiter=5 * space.budget,
        tol=0,
        polish=False,
        vectorized=True,
        updating="deferred",
        seed=space.rng,
    )


def search_by_annealing(space: SearchSpace) -> None:
    """Simulated annealing, with a low initial temperature so that a short search converges."""
    optimize.dual_annealing(
        lambda point: space.compute_costs([point])[0],
        [(0, size) for size in space.get_axis_sizes()],
        initial_temp=10,
        maxfun=20 * space.budget,
        no_local_search=True,
        seed=space.rng,
    )


def search_by_growth(space: SearchSpace) -> None:
    """Start with no hidden layer, and grow while the training error is high and improving."""
    if space.topologies is not None:
        _grow_topology(
            space, sorted(space.topologies, key=lambda widths: (sum(widths), len(widths)))
        )
    elif not (_grow_topology(space, [()]) or _is_separable(space)):
        min_width = 0
        for depth in range(1, space.max_layers + 1):
            is_solved = _grow_topology(
                space, [(width,) * depth for width in space.widths if width >= min_width]
            )
            selected = _select_topology(space)
            if is_solved or (depth > 1 and len(selected) < depth):
                break
            min_width = max(selected, default=8)  # restart from the best width
        selected = _select_topology(space)
        if selected and selected[0] >= 4:  # doubling may have overshot
            space.evaluate([(tuple(width * 3 // 4 for width in selected), {})])
    successful_trials = [trial for trial in space.trials if not trial.error]
    if not successful_trials:
        return
    best = max(successful_trials, key=lambda trial: trial.mean_test_score)
    if space.choices:
        topologies = dict.fromkeys([_select_topology(space), best.topology])
        space.evaluate(list(itertools.product(topologies, space.list_settings())))
    gap = space.get_validation_error(best) - space.get_train_error(best)
    if space.alpha and gap > MAX_GENERALIZATION_GAP:
        space.evaluate([(best.topology, {space.alpha: alpha}) for alpha in STRONGER_ALPHAS])
        if space.topologies is None:  # a wide, regularized layer can overfit less than a narrow one
            space.evaluate([((min(WIDE_LAYER_WIDTH, space.max_units),), {})])


def _is_separable(space: SearchSpace) -> bool:
    """Test a linear model without the L2 penalty, which can prevent it from separating classes."""
    is_nearly_separated = space.get_validation_error(space.trials[0]) <= MAX_SEPARABLE_ERROR
    if not (space.unregularized_params and is_nearly_separated):
        return False
    (trial,) = space.evaluate([((), space.unregularized_params)])
    return space.get_train_error(trial) <= space.low_error


def _select_topology(space: SearchSpace) -> Topology:
    return () if all(trial.error for trial in space.trials) else select_trial(space.trials).topology


def _grow_topology(space: SearchSpace, topologies: list[Topology]) -> bool:
    """Evaluate `topologies` until they stop improving. Return whether the training error is low."""
    stall_count = 0
    for topology in topologies:
        previous_trials = [trial for trial in space.trials if not trial.error]
        (trial,) = space.evaluate([(topology, {})])
        if space.get_train_error(trial) <= space.low_error:
            return True
        has_improved = not trial.error and _is_improvement(space, trial, previous_trials)
        stall_count = 0 if has_improved else stall_count + 1
        if stall_count == MAX_STALL_COUNT:
            break
    return False


def _is_improvement(space: SearchSpace, trial: Trial, previous_trials: list[Trial]) -> bool:
    if not previous_trials:
        return True
    best = max(previous_trials, key=lambda trial: trial.mean_test_score)
    noise, error = compute_standard_error(best.test_scores), space.get_train_error(trial)
    if error > 0.75 and space.get_validation_error(best) > 0.75:
        return True  # still near the baseline: some problems need a minimum size
    fits_better = error < 0.9 * min(map(space.get_train_error, previous_trials))
    score, best_score = trial.mean_test_score, best.mean_test_score
    return score > best_score + noise / 2 or (fits_better and score >= best_score - noise)


STRATEGIES = {
    "grow": search_by_growth,
    "grid": search_grid,
    "random": search_randomly,
    "genetic": search_by_evolution,
    "anneal": search_by_annealing,
}
