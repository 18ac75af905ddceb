"""Fitting and scoring of candidates on folds: the task that a worker runs."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.base import ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import check_scoring
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from ..estimators.folds import Split
from ..estimators.prepared_fit import PreparedFit, supports_fit_many
from ..nn import Module
from ..training import fit_many

TOPOLOGY_PARAMETER = "hidden_layer_sizes"
MAX_PREPARED_BYTES = 2**30  # the approximate size of the folds that a search keeps scaled


class FoldResult(NamedTuple):
    """The result of one fit."""

    train: float
    test: float
    weight_count: float
    seconds: float
    error: str = ""


type Fit = tuple[dict[str, Any], int]  # a candidate's parameters, and the index of a fold


@dataclass
class Trial:
    """One candidate, with a score for each fold."""

    topology: tuple[int, ...]
    params: dict[str, Any]
    scores: list[FoldResult] = field(default_factory=list)

    @property
    def test_scores(self) -> np.ndarray:
        return np.array([result.test for result in self.scores])

    @property
    def mean_test_score(self) -> float:
        return float(self.test_scores.mean())

    @property
    def mean_train_score(self) -> float:
        return float(np.mean([result.train for result in self.scores]))

    @property
    def weight_count(self) -> float:
        return float(np.max([result.weight_count for result in self.scores]))

    @property
    def error(self) -> str:
        return next((result.error for result in self.scores if result.error), "")


def compute_standard_error(scores: np.ndarray) -> float:
    return float(scores.std(ddof=1) / math.sqrt(len(scores))) if len(scores) > 1 else 0.0


def select_trial(trials: list[Trial], folds: Any = slice(None)) -> Trial:
    """Return the smallest of `trials` within one standard error of the best, on `folds`."""
    scored = [(trial, trial.test_scores[folds]) for trial in trials if not trial.error]
    best = max((scores for _, scores in scored), key=np.mean)
    threshold = best.mean() - compute_standard_error(best)
    eligible = [(trial, scores.mean()) for trial, scores in scored if scores.mean() >= threshold]
    return min(eligible, key=lambda pair: (pair[0].weight_count, -pair[1]))[0]


@dataclass
class CrossValidationProblem:
    """An estimator with its data, splits and scoring.

    It is serialized with each task: Dask would store bare arrays on one worker, and lose them if
    that worker died.
    """

    estimator: Any
    X: Any
    y: Any
    splits: list[Split]
    scoring: Any
    sample_weight: np.ndarray | None = None
    prefix: str = ""  # of the network's parameters, inside a Pipeline
    deadline: float = math.inf  # by time.time(), which workers share

    def __post_init__(self) -> None:
        self.scorer = check_scoring(self.estimator, self.scoring)
        self._prepared: dict[Any, tuple[PreparedFit, list[Any], float, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": {}}

    def can_fit_many(self, params: dict[str, Any]) -> bool:
        """Whether the candidate `params` is an MLP, or a Pipeline that ends in one."""
        name, network = self._split_pipeline(self.estimator)[-1]
        prefix = name and f"{name}__"
        return (
            supports_fit_many(network)
            and prefix + "solver" not in params
            and all(key.startswith(prefix) for key in params)
        )

    def score_folds(
        self, params: dict[str, Any], folds: Iterable[int], ignore_deadline: bool, thread_count: int
    ) -> list[FoldResult]:
        """Score `params` on `folds`, stopping at the deadline unless `ignore_deadline` is set."""
        fits = ((params, fold) for fold in folds if ignore_deadline or time.time() < self.deadline)
        results: dict[int, FoldResult] = {}
        if self.can_fit_many(params):
            self.score_fits(fits, results.__setitem__, thread_count)
            return [results[index] for index in range(len(results))]
        fit_rows = functools.partial(self.fit_candidate, params)
        return [self._score_model(fit_rows, self.splits[fold][0], fold) for _, fold in fits]

    def score_fits(
        self, fits: Iterable[Fit], on_result: Callable[[int, FoldResult], Any], thread_count: int
    ) -> None:
        """Train `fits` with `fit_many`, and call `on_result` with each one's index and result."""
        pending: list[Any] = []

        def generate_runs() -> Iterator[dict[str, Any]]:
            for index, (params, fold) in enumerate(fits):
                start_time = time.perf_counter()
                try:
                    run, finish = self._create_run(params, fold)
                except Exception as error:
                    on_result(index, _describe_failure(error, start_time))
                else:
                    pending.append((index, fold, finish, start_time))
                    yield run

        def score_run(run_index: int, history: Any) -> None:
            (index, fold, finish, start_time), pending[run_index] = pending[run_index], None
            if isinstance(history, Exception):
                on_result(index, _describe_failure(history, start_time))
            else:
                on_result(index, self._score_model(finish, history, fold, start_time))

        options: dict[str, Any] = {"thread_count": thread_count, "progress": False}
        fit_many(generate_runs(), return_exceptions=True, on_result=score_run, **options)

    @staticmethod
    def _split_pipeline(model: Any) -> list[tuple[str, Any]]:
        return list(model.steps) if type(model) is Pipeline else [("", model)]

    def _create_run(self, params: dict[str, Any], fold: int) -> tuple[dict[str, Any], Any]:
        """Like `PreparedFit.create_run`. Candidates that differ only in topology share the data."""
        name, network = self._split_pipeline(self.estimator)[-1]
        settings = dict(params)
        topology = settings.pop(self.prefix + TOPOLOGY_PARAMETER, network.hidden_layer_sizes)
        key = fold, np.size(topology) > 0, *((key, id(value)) for key, value in settings.items())
        if (entry := self._prepared.get(key)) is None:
            model = clone(self.estimator).set_params(**clone(params, safe=False))
            X, y, fit_params = self._select_rows(self.splits[fold][0])
            steps = self._split_pipeline(model)
            if len(steps) > 1:
                preprocessing = model[:-1]
                X, steps[:-1] = preprocessing.fit_transform(X, y), preprocessing.steps
            prepared = PreparedFit(steps[-1][1], X, y, **fit_params)
            byte_count = 8 * len(y) * steps[-1][1].n_features_in_
            entry = prepared, steps[:-1], byte_count, settings  # which keeps the key's ids unique
            if sum(item[2] for item in (entry, *self._prepared.values())) <= MAX_PREPARED_BYTES:
                self._prepared[key] = entry
        (run, finish), steps = entry[0].create_run(topology), entry[1]
        return run, (
            lambda history: Pipeline([*steps, (name, finish(history))])
        ) if name else finish

    def fit_candidate(self, params: dict[str, Any], row_indices: np.ndarray | None = None) -> Any:
        model = clone(self.estimator).set_params(**clone(params, safe=False))
        X, y, fit_params = self._select_rows(row_indices)
        step = self.prefix if isinstance(model, Pipeline) else ""
        return model.fit(X, y, **{step + name: value for name, value in fit_params.items()})

    def _select_rows(self, row_indices: np.ndarray | None) -> tuple[Any, Any, dict[str, Any]]:
        def select(data: Any) -> Any:
            if row_indices is None:
                return data
            return (
                data[row_indices] if type(data) is np.ndarray else _safe_indexing(data, row_indices)
            )

        if self.sample_weight is None:
            return select(self.X), select(self.y), {}
        return select(self.X), select(self.y), {"sample_weight": select(self.sample_weight)}

    def _score_rows(self, model: Any, row_indices: np.ndarray) -> float:
        X, y, score_params = self._select_rows(row_indices)
        if self.scoring is None and type(y) is np.ndarray and y.ndim == 1:
            # scikit-learn's validation of `y` would take longer than a small fit.
            weight, score_method = score_params.get("sample_weight"), type(model).score
            if score_method is ClassifierMixin.score:
                return float(np.average(model.predict(X) == y, weights=weight))
            if score_method is RegressorMixin.score and weight is None and y.std() > 0:
                error = np.square(y - model.predict(X).reshape(y.shape)).sum()
                return float(1 - error / np.square(y - y.mean()).sum())
        with config_context(skip_parameter_validation=True):  # validated in the baseline's scoring
            return float(self.scorer(model, X, y, **score_params))

    def _score_model(
        self,
        get_model: Callable[[Any], Any],
        argument: Any,
        fold: int,
        start_time: float | None = None,
    ) -> FoldResult:
        (train, test), start_time = self.splits[fold], start_time or time.perf_counter()
        try:
            model = get_model(argument)
            seconds = time.perf_counter() - start_time
            scores = self._score_rows(model, train), self._score_rows(model, test)
        except Exception as error:
            return _describe_failure(error, start_time)
        if not math.isfinite(scores[1]):
            reason = f"The score of fold {fold} is {scores[1]}."
            if len(test) == 1:
                reason += (
                    " It tests one row, and R2 or AUC needs more. Use fewer folds, or a scoring "
                    "such as 'neg_mean_squared_error' or 'accuracy'."
                )
            return FoldResult(scores[0], math.nan, self._count_weights(model), seconds, reason)
        return FoldResult(*scores, self._count_weights(model), seconds)

    def _count_weights(self, model: Any) -> float:
        for name in self.prefix.split("__")[:-1]:
            model = model[name] if isinstance(model, Pipeline) else getattr(model, f"{name}_")
        if isinstance(module := getattr(model, "module_", None), Module):
            return sum(param.numel() for param in module.parameters())
        layers = [*getattr(model, "coefs_", ()), *getattr(model, "intercepts_", ())]
        return sum(array.size for array in layers)

    def compute_baseline_score(self) -> float:
        """Return the score, on all rows, of a model that ignores the inputs."""
        return score_baseline(self.estimator, self.scoring, self.y, self.y, self.sample_weight)


def _describe_failure(error: Exception, start_time: float) -> FoldResult:
    """A failed candidate is recorded, and the search continues."""
    seconds = time.perf_counter() - start_time
    return FoldResult(math.nan, math.nan, math.nan, seconds, f"{type(error).__name__}: {error}")


def score_baseline(estimator: Any, scoring: Any, y: Any, y_test: Any, weight: Any = None) -> float:
    """Return the score on `y_test` of always predicting the majority class or the mean of `y`."""
    dummy = DummyClassifier() if is_classifier(estimator) else DummyRegressor()
    params = {} if weight is None else {"sample_weight": weight}
    dummy.fit(np.zeros((len(y), 1)), y, **params)
    return float(check_scoring(dummy, scoring)(dummy, np.zeros((len(y_test), 1)), y_test, **params))


def compute_relative_error(score: float, baseline: float, scorer: Any) -> float:
    """Return the error of `score` as a fraction of the error of `baseline`. 0 is perfect."""
    description = repr(scorer)  # the only public record of a scorer's sign
    if description.startswith("make_scorer("):
        is_negated_error = "greater_is_better=False" in description
    else:
        is_negated_error = max(score, baseline + 0.5) < 0
    perfect = 0 if is_negated_error else 1
    if baseline < perfect:
        return (perfect - score) / (perfect - baseline)
    return float(score < perfect)
