"""TopologySearch: cross-validated selection of the hidden layer sizes."""

import functools
import math
import time
import warnings
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.utils import get_tags, indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from ..estimators import validation
from ..estimators.constraints import (
    NON_NEGATIVE,
    POSITIVE_INTEGER,
    Constraints,
    HasMethods,
    StrOptions,
)
from ..estimators.folds import make_splits
from ..training.progress import should_show_progress
from .diagnosis import Diagnosis, diagnose_scores
from .evaluator import Evaluator
from .strategies import STRATEGIES, BudgetExhausted, SearchSpace, Topology
from .trials import (
    TOPOLOGY_PARAMETER,
    CrossValidationProblem,
    Trial,
    compute_relative_error,
    compute_standard_error,
    select_trial,
)

DEFAULT_CANDIDATE_COUNT = 30  # for the strategies that do not terminate by themselves
QUANTILE_COUNT = 16  # values that represent a distribution in param_grid
# Relative training errors that end the growth. Squared errors decrease faster.
LOW_CLASSIFICATION_ERROR, LOW_REGRESSION_ERROR = 0.02, 0.002


def _require_estimator_method(method: str) -> Any:
    return available_if(
        lambda search: hasattr(getattr(search, "best_estimator_", search.estimator), method)
    )


class TopologySearch(MetaEstimatorMixin, BaseEstimator):
    """Cross-validates topologies, and picks the smallest within one standard error of the best.

    >>> import numpy as np
    >>> from tinygrad_mlp.estimators import MLPClassifier
    >>> X = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    >>> TopologySearch(MLPClassifier()).fit(X, X[:, 0] > 0).best_topology_
    ()

    Args:
        estimator: one with `hidden_layer_sizes`, or a Pipeline that contains one.
        strategy: "grow", "grid", "random", "genetic" or "anneal".
        topologies: an explicit list of candidates. By default widths double up to `max_units`, in
            up to `max_layers` hidden layers.
        param_grid: other parameters to search: a list or a SciPy distribution for each name.
        cv: a splitter, or a number of shuffled folds that respect classes and `groups`.
        scoring: a scikit-learn scorer or its name. By default, the estimator's `score` method.
        max_candidates: by default 30 for "random", "genetic" and "anneal", and otherwise no limit.
        max_time: seconds after which no new fit starts, except the first candidate and the refit.
        n_jobs: threads, or the workers of the active joblib backend. Results are identical.
        refit: fit `best_estimator_` on all the rows.
        random_state: seeds the folds, the strategy, and any nested `random_state` that is None.
        progress: show a bar. By default a terminal or a notebook gets one after a second.

    Attributes:
        best_params_, best_topology_, best_estimator_, best_index_: the selected candidate.
        cv_results_: a dict of columns, with a row for each candidate in the order tried.
        expected_score_: an estimate for new rows. Each fold scores the candidate that the other
            folds would choose, which avoids the selection bias of the best mean.
        diagnosis_: the selected candidate's `Diagnosis`.
        stop_reason_: "finished", "max_candidates", "max_time" or "interrupted".
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "estimator": [HasMethods(["fit"])],
        "strategy": [StrOptions(set(STRATEGIES))],
        "topologies": ["array-like", None],
        "param_grid": [dict, None],
        "cv": ["cv_object"],
        "scoring": [str, callable, None],
        "max_units": [POSITIVE_INTEGER],
        "max_layers": [POSITIVE_INTEGER],
        "max_candidates": [POSITIVE_INTEGER, None],
        "max_time": [NON_NEGATIVE, None],
        "n_jobs": [Integral, None],
        "refit": ["boolean"],
        "random_state": ["random_state"],
        "progress": ["boolean", None],
    }

    def __init__(
        self,
        estimator: Any,
        strategy: str = "grow",
        *,
        topologies: Any = None,
        param_grid: dict[str, Any] | None = None,
        cv: Any = 5,
        scoring: Any = None,
        max_units: int = 128,
        max_layers: int = 2,
        max_candidates: int | None = None,
        max_time: float | None = None,
        n_jobs: int | None = -1,
        refit: bool = True,
        random_state: Any = 0,
        progress: bool | None = None,
    ) -> None:
        self.estimator, self.strategy, self.topologies = estimator, strategy, topologies
        self.param_grid, self.cv, self.scoring = param_grid, cv, scoring
        self.max_units, self.max_layers = max_units, max_layers
        self.max_candidates, self.max_time, self.n_jobs = max_candidates, max_time, n_jobs
        self.refit, self.random_state, self.progress = refit, random_state, progress

    def __sklearn_tags__(self) -> Any:
        tags, estimator_tags = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.estimator_type = estimator_tags.estimator_type
        for name in ("classifier_tags", "regressor_tags", "input_tags", "target_tags"):
            setattr(tags, name, getattr(estimator_tags, name))
        return tags

    @validation.restore_on_error
    def fit(self, X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None) -> Self:
        """Search on `X` and `y`, weighted by `sample_weight`, and refit the selected candidate.

        Rows with the same value in `groups` stay in one fold. Ctrl-C ends the search, and selects
        among the candidates that have finished.
        """
        self._validate_params()
        seed = validation.make_seed(self.random_state)
        problem = self._build_problem(X, y, groups, sample_weight, seed)
        is_finite = self.strategy in ("grow", "grid")
        max_candidates = self.max_candidates or (math.inf if is_finite else DEFAULT_CANDIDATE_COUNT)
        # After scoring a fold, BLAS's idle threads would spin on the cores that train the next.
        with self._make_progress_bar(max_candidates) as progress_bar, threadpool_limits(1, "blas"):
            evaluator = Evaluator(problem, self.n_jobs, max_candidates, progress_bar)
            space, self.stop_reason_ = self._build_search_space(evaluator, seed), "finished"
            try:
                STRATEGIES[self.strategy](space)
            except BudgetExhausted as exhausted:
                self.stop_reason_ = str(exhausted)
            except KeyboardInterrupt:
                problem.deadline = 0  # running tasks stop after their current fit
                if all(trial.error for trial in evaluator.trials):
                    raise
                self.stop_reason_ = "interrupted"
                warnings.warn(
                    f"The search was interrupted, and keeps its {len(evaluator.trials)} results.",
                    stacklevel=3,
                )
        self._store_results(problem, evaluator.trials)
        return self

    def _build_problem(
        self, X: Any, y: Any, groups: Any, sample_weight: Any, seed: int
    ) -> CrossValidationProblem:
        deadline = time.time() + (math.inf if self.max_time is None else self.max_time)
        estimator, params = clone(self.estimator), self.estimator.get_params()
        names = [name for name in params if name.rpartition("__")[2] == TOPOLOGY_PARAMETER]
        if len(names) != 1:
            raise ValueError(
                f"TopologySearch needs an estimator with one {TOPOLOGY_PARAMETER} parameter, such "
                f"as MLPClassifier or a Pipeline that ends in it. This one has {len(names)}."
            )
        if y is None:
            raise ValueError("TopologySearch requires y to be passed, but the target y is None.")
        seed_names = [name for name in params if name.rpartition("__")[2] == "random_state"]
        unset = [name for name in seed_names if params[name] is None]
        estimator.set_params(**dict.fromkeys(unset, seed))
        X, y, groups = indexable(X, y, groups)
        cv = 5 if self.cv is None else self.cv
        splits = make_splits(cv, X, y, groups, is_classifier(estimator), seed)
        prefix = names[0].removesuffix(TOPOLOGY_PARAMETER)
        weight = validation.validate_sample_weight(sample_weight, len(y))
        return CrossValidationProblem(
            estimator, X, y, splits, self.scoring, weight, prefix, deadline
        )

    def _build_search_space(self, evaluator: Evaluator, seed: int) -> SearchSpace:
        problem = evaluator.problem
        estimator_params, choices = problem.estimator.get_params(), {}
        for requested, values in (self.param_grid or {}).items():
            name = requested if requested in estimator_params else problem.prefix + requested
            if name not in estimator_params or name == problem.prefix + TOPOLOGY_PARAMETER:
                raise ValueError(
                    f"param_grid cannot search {requested!r}. It takes the estimator's parameters, "
                    f"except {TOPOLOGY_PARAMETER}, which goes in `topologies`."
                )
            choices[name] = _list_parameter_values(requested, values)
        alpha = problem.prefix + "alpha"
        auto_names = {
            name
            for name, value in estimator_params.items()
            if isinstance(value, str) and value == "auto"
        }
        auto_names -= set(choices)
        unregularized_params = {alpha: 0.0, problem.prefix + "learning_rate_init": 0.3}
        if not (is_classifier(self) and auto_names >= set(unregularized_params)):
            unregularized_params = {}
        baseline = functools.cache(problem.compute_baseline_score)
        return SearchSpace(
            evaluate=evaluator,
            trials=evaluator.trials,
            topologies=None if self.topologies is None else _validate_topologies(self.topologies),
            max_units=int(self.max_units),
            max_layers=self.max_layers,
            choices=choices,
            get_relative_error=lambda score: compute_relative_error(
                score, baseline(), problem.scorer
            ),
            low_error=LOW_CLASSIFICATION_ERROR if is_classifier(self) else LOW_REGRESSION_ERROR,
            alpha=alpha if alpha in auto_names else None,
            unregularized_params=unregularized_params,
            budget=self.max_candidates or DEFAULT_CANDIDATE_COUNT,
            rng=np.random.default_rng(seed),
        )

    def _make_progress_bar(self, max_candidates: float) -> Any:
        return tqdm(
            desc="Searching",
            total=None if math.isinf(max_candidates) else max_candidates,
            unit=" networks",
            delay=0 if self.progress else 1,
            disable=not should_show_progress(self.progress),
        )

    def _store_results(self, problem: CrossValidationProblem, trials: list[Trial]) -> None:
        failed = [trial for trial in trials if trial.error]
        if len(failed) == len(trials):
            raise ValueError(f"Every candidate failed. The first: {failed[0].error}")
        if failed:
            warnings.warn(
                f"{len(failed)} of {len(trials)} candidates failed and rank last: see "
                f"cv_results_['error']. The first, {failed[0].topology}: {failed[0].error}",
                stacklevel=4,
            )
        best = select_trial(trials)
        self.cv_results_, self.n_splits_ = _build_cv_results(trials), len(problem.splits)
        self.best_index_ = [trial is best for trial in trials].index(True)
        self.best_params_, self.best_topology_ = dict(best.params), best.topology
        self.expected_score_ = _estimate_expected_score(problem, trials)
        self.scorer_ = problem.scorer
        self.baseline_score_ = problem.compute_baseline_score()
        self.__dict__.pop("best_estimator_", None)
        if self.refit:
            self.best_estimator_ = problem.fit_candidate(best.params)

    @property
    def diagnosis_(self) -> Diagnosis:
        train, test = (
            self.cv_results_[f"mean_{part}_score"][self.best_index_] for part in ("train", "test")
        )
        model = getattr(self, "best_estimator_", self.estimator)
        return diagnose_scores(
            model, self.scorer_, train, test, self.baseline_score_, self.baseline_score_
        )

    @property
    def best_score_(self) -> float:
        raise AttributeError(
            "TopologySearch has no best_score_, since selection biases that score upward. Use "
            "expected_score_, or score on a test set. The biased score is "
            "cv_results_['mean_test_score'][best_index_]."
        )

    # Delegation to best_estimator_

    def _get_best_estimator(self) -> Any:
        check_is_fitted(self, "best_estimator_", msg="Call fit first, with refit=True.")
        return self.best_estimator_

    def predict(self, X: Any) -> np.ndarray:
        return self._get_best_estimator().predict(X)

    @_require_estimator_method("predict_proba")
    def predict_proba(self, X: Any) -> np.ndarray:
        return self._get_best_estimator().predict_proba(X)

    def score(self, X: Any, y: Any, **score_params: Any) -> float:
        """Return the score of `best_estimator_` on `X` and `y`, according to `scoring`."""
        best = self._get_best_estimator()
        return float(self.scorer_(best, X, y, **score_params))

    @property
    def classes_(self) -> np.ndarray:
        return self._get_best_estimator().classes_

    @property
    def n_features_in_(self) -> int:
        return self._get_best_estimator().n_features_in_


def _validate_topologies(requested: Any) -> list[Topology]:
    topologies = [tuple(np.atleast_1d(widths).tolist()) for widths in requested]
    all_widths = [width for widths in topologies for width in widths]
    if not topologies or not all(isinstance(width, int) and width > 0 for width in all_widths):
        raise ValueError(
            f"topologies must be a list such as [(), (8,), (16, 8)], not {requested!r}."
        )
    return list(dict.fromkeys(topologies))


def _list_parameter_values(name: str, requested: Any) -> list[Any]:
    if hasattr(requested, "ppf"):
        values = np.unique(requested.ppf((np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT))
        return (values.astype(int) if hasattr(requested, "pmf") else values).tolist()
    if isinstance(requested, str) or not np.iterable(requested) or not list(requested):
        raise ValueError(
            f"param_grid[{name!r}] must be a list or a distribution, not {requested!r}."
        )
    return list(requested)


def _estimate_expected_score(problem: CrossValidationProblem, trials: list[Trial]) -> float:
    """Score each fold with the candidate selected on the folds that share no test row with it."""
    tests, scores = [test for _, test in problem.splits], []
    if sum(not trial.error for trial in trials) == 1:
        return select_trial(trials).mean_test_score
    overlap = np.bincount(np.concatenate(tests)).max() > 1
    for fold, test in enumerate(tests):
        other_folds = [
            index
            for index, other_test in enumerate(tests)
            if index != fold and not (overlap and np.isin(other_test, test).any())
        ]
        if other_folds:
            scores.append(select_trial(trials, other_folds).test_scores[fold])
    return float(np.mean(scores)) if scores else math.nan


def _build_cv_results(trials: list[Trial]) -> dict[str, Any]:
    tests = np.array([trial.test_scores for trial in trials])
    results: dict[str, Any] = {
        "params": [trial.params for trial in trials],
        "topology": [trial.topology for trial in trials],
        "n_weights": np.array([trial.weight_count for trial in trials]),
        "mean_test_score": tests.mean(1),
        "std_test_score": tests.std(1),
        "sem_test_score": np.array([compute_standard_error(scores) for scores in tests]),
        "rank_test_score": rankdata(np.nan_to_num(-tests.mean(1), nan=np.inf), "min").astype(int),
        "mean_train_score": np.array([trial.mean_train_score for trial in trials]),
        "mean_fit_time": np.array(
            [np.mean([result.seconds for result in trial.scores]) for trial in trials]
        ),
        "error": [trial.error for trial in trials],
    }
    for name in dict.fromkeys(name for trial in trials for name in trial.params):
        results[f"param_{name}"] = [trial.params.get(name) for trial in trials]
    return results | {f"split{fold}_test_score": column for fold, column in enumerate(tests.T)}
