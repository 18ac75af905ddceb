"""Evaluates candidates on threads or joblib's workers, within a time and candidate budget."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import joblib
import numpy as np

from .strategies import BudgetExhausted, Candidate
from .trials import TOPOLOGY_PARAMETER, CrossValidationProblem, Fit, FoldResult, Trial


class Evaluator:
    """Maps candidates to their trials, and caches the results."""

    def __init__(
        self,
        problem: CrossValidationProblem,
        n_jobs: int | None,
        max_candidates: float,
        progress_bar: Any,
    ) -> None:
        self.problem, self.n_jobs = problem, n_jobs
        self.max_candidates, self.progress_bar = max_candidates, progress_bar
        self.trials: list[Trial] = []
        self._cache: dict[Any, Trial] = {}

    def __call__(self, candidates: Sequence[Candidate]) -> list[Trial]:
        # Values may be unhashable, but equal values are the same object, so keys use id().
        keys = [
            (topology, *((name, id(value)) for name, value in params.items()))
            for topology, params in candidates
        ]
        uncached = [
            item for item in dict(zip(keys, candidates)).items() if item[0] not in self._cache
        ]
        allowed = uncached[: int(min(len(uncached), self.max_candidates - len(self.trials)))]
        name = self.problem.prefix + TOPOLOGY_PARAMETER
        trials = [Trial(topology, {name: topology, **params}) for _, (topology, params) in allowed]
        backend, default_n_jobs = joblib.parallel.get_active_backend(prefer="threads")
        is_local = getattr(backend, "supports_sharedmem", False)
        if trials and is_local and all(self.problem.can_fit_many(trial.params) for trial in trials):
            n_jobs = self.n_jobs or default_n_jobs or 1
            self._run_with_fit_many(trials, backend.effective_n_jobs(n_jobs))
        elif trials:
            self._run_with_joblib(trials)
        self._cache.update((key, trial) for (key, _), trial in zip(allowed, trials))
        if any(len(trial.scores) < len(self.problem.splits) for trial in trials):
            raise BudgetExhausted("max_time")
        if len(allowed) < len(uncached):
            raise BudgetExhausted("max_candidates")
        return [self._cache[key] for key in keys]

    def _run_with_fit_many(self, trials: list[Trial], thread_count: int) -> None:
        problem, fold_count = self.problem, len(self.problem.splits)
        exempt_count = 0 if self.trials else fold_count  # the first trial ignores the deadline
        results: dict[int, FoldResult] = {}
        next_index = 0

        def generate_fits() -> Iterator[Fit]:
            for index in range(len(trials) * fold_count):
                if index >= exempt_count and time.time() >= problem.deadline:
                    return
                yield trials[index // fold_count].params, index % fold_count

        def record_in_order(index: int, result: FoldResult) -> None:
            nonlocal next_index
            results[index] = result
            while next_index in results:
                self._add_scores(trials[next_index // fold_count], [results.pop(next_index)])
                next_index += 1

        problem.score_fits(generate_fits(), record_in_order, thread_count)

    def _run_with_joblib(self, trials: list[Trial]) -> None:
        """Submit one task per trial, or split its folds across tasks if workers would be idle."""
        problem, fold_count = self.problem, len(self.problem.splits)
        parallel = joblib.Parallel(self.n_jobs, prefer="threads", return_as="generator")
        tasks_per_trial = min(
            fold_count, math.ceil(2 * joblib.effective_n_jobs(self.n_jobs) / len(trials))
        )
        tasks = [
            (trial, folds.tolist())
            for trial in trials
            for folds in np.array_split(range(fold_count), tasks_per_trial)
        ]
        first_trial = None if self.trials else trials[0]  # exempt from the deadline

        def generate_tasks() -> Iterator[Any]:
            for trial, folds in tasks:
                if trial is not first_trial and time.time() >= problem.deadline:
                    return
                score_folds = joblib.delayed(problem.score_folds)
                yield score_folds(trial.params, folds, trial is first_trial, thread_count=1)

        for scores, (trial, _) in zip(parallel(generate_tasks()), tasks):
            self._add_scores(trial, scores)

    def _add_scores(self, trial: Trial, scores: list[FoldResult]) -> None:
        trial.scores += scores
        if len(trial.scores) == len(self.problem.splits):
            self.trials.append(trial)
            status = f"{trial.topology} scores {trial.mean_test_score:.3g}"
            self.progress_bar.set_postfix_str(status, refresh=False)
            self.progress_bar.update()
