"""Diagnosis of underfitting and overfitting."""

import math
from dataclasses import dataclass
from typing import Any

from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.pipeline import Pipeline
from sklearn.utils import indexable

from ..estimators.folds import make_splits
from ..estimators.validation import make_seed
from ..runtime.thread_pool import get_num_threads
from ..training import History
from .trials import CrossValidationProblem, Trial, compute_relative_error, score_baseline

# Thresholds on errors relative to the baseline's:
MAX_TRAIN_ERROR = 0.5  # a training error above this indicates underfitting
MAX_GENERALIZATION_GAP = 0.15  # a larger excess of validation error may indicate overfitting
IMBALANCED_ACCURACY = 0.9  # from this baseline accuracy, the classes count as imbalanced


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`. `str()` gives the verdict, evidence and advice as a paragraph.

    Attributes:
        verdict: "underfitting", "overfitting" or "good fit".
        evidence, advice: the scores behind the verdict, and the suggested next step.
        train_score, validation_score, baseline_score: the last is a constant predictor's.
        train_error, validation_error: as fractions of the baseline's error.
    """

    verdict: str
    evidence: str
    advice: str
    train_score: float
    validation_score: float
    baseline_score: float
    train_error: float
    validation_error: float

    def __str__(self) -> str:
        return f"{self.verdict.capitalize()}. {self.evidence} {self.advice}"


def diagnose(
    estimator: Any,
    X: Any,
    y: Any,
    X_val: Any = None,
    y_val: Any = None,
    *,
    cv: Any = 5,
    groups: Any = None,
    scoring: Any = None,
    random_state: Any = 0,
) -> Diagnosis:
    """Classify a model as underfitting, overfitting or a good fit, and suggest the next step.

    Errors are relative to those of a baseline that always predicts the majority class or the mean.

    >>> from tinygrad_mlp.estimators import MLPRegressor
    >>> X, y = [[x] for x in range(-20, 21)], [x * x for x in range(-20, 21)]
    >>> diagnose(MLPRegressor((), random_state=0), X, y).verdict
    'underfitting'

    Args:
        estimator: a classifier or a regressor.
        X, y: the training data.
        X_val, y_val: a validation set. With it, `estimator` must already be fitted on `X` and `y`.
            Without it, clones of `estimator` are cross-validated.
        cv, groups, random_state: the splitter or number of folds, the row groups, and the seed.
        scoring: a scikit-learn scorer or its name. By default, the estimator's `score` method.
    """
    if (X_val is None) != (y_val is None):
        raise ValueError("A validation set needs both X_val and y_val.")
    scorer = check_scoring(estimator, scoring)
    if X_val is not None:
        scores = scorer(estimator, X, y), scorer(estimator, X_val, y_val)
        baselines = [score_baseline(estimator, scoring, y, y_test) for y_test in (y, y_val)]
        return diagnose_scores(estimator, scorer, *scores, *baselines)
    X, y, groups = indexable(X, y, groups)
    splits = make_splits(cv, X, y, groups, is_classifier(estimator), make_seed(random_state))
    problem = CrossValidationProblem(estimator, X, y, splits, scoring)
    trial = Trial((), {}, problem.score_folds({}, range(len(splits)), True, get_num_threads()))
    if trial.error:
        raise ValueError(f"The estimator could not be cross-validated. {trial.error}")
    baseline = problem.compute_baseline_score()
    return diagnose_scores(
        estimator, scorer, trial.mean_train_score, trial.mean_test_score, baseline, baseline
    )


def diagnose_scores(
    estimator: Any,
    scorer: Any,
    train: float,
    validation: float,
    train_baseline: float,
    baseline: float,
) -> Diagnosis:
    """Return the diagnosis for the `train` and `validation` scores and their baselines."""
    train, validation = float(train), float(validation)
    train_error = compute_relative_error(train, train_baseline, scorer)
    validation_error = compute_relative_error(validation, baseline, scorer)
    if math.isnan(train_error + validation_error):
        raise ValueError("A score is NaN, so no diagnosis is possible. There may be too few rows.")
    constant = "the majority class" if is_classifier(estimator) else "the mean"
    evidence = (
        f"The model scores {train:.3g} in training and {validation:.3g} in validation. Always "
        f"predicting {constant} scores {round(baseline, 12) + 0:.3g}. Relative to that baseline, "
        f"the error is {train_error:.0%} in training and {validation_error:.0%} in validation."
    )
    if validation_error - train_error > max(MAX_GENERALIZATION_GAP, train_error / 2):
        verdict = "overfitting"
        advice = "Get more rows, shrink the network, or regularize: alpha, dropout, early stopping."
        if validation_error > 0.9:
            advice += " It barely beats the baseline, so check that the inputs predict the target."
    elif train_error > MAX_TRAIN_ERROR:
        verdict = "underfitting"
        advice = "Try a larger network, a smaller alpha or more epochs."
        if _stopped_before_convergence(estimator):
            advice = "The loss was still falling, so raise max_iter. Then try a larger network."
        advice += " If that does not help, the inputs may be insufficient to predict the target."
    else:
        verdict = "good fit"
        advice = "Score it once on a test set that was not used for model selection."
    if is_classifier(estimator) and baseline >= IMBALANCED_ACCURACY and verdict != "good fit":
        advice = (
            "The classes are imbalanced, so accuracy is uninformative: diagnose again with "
            f"scoring='balanced_accuracy'. {advice}"
        )
    return Diagnosis(
        verdict, evidence, advice, train, validation, baseline, train_error, validation_error
    )


def _stopped_before_convergence(estimator: Any) -> bool:
    model = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    curve = list(getattr(model, "loss_curve_", ()))
    iteration_count = getattr(model, "n_iter_", 0) if curve else 0
    curve = curve[len(curve) - iteration_count :]  # the latest call's epochs
    if len(curve) < 2:
        return False
    if isinstance(history := getattr(model, "history_", None), History):
        reached_max_iter = history.stop_reason == "epochs"
    else:
        reached_max_iter = len(curve) >= getattr(model, "max_iter", 0)
    return reached_max_iter and curve[-1] < 0.99 * curve[(len(curve) - 1) * 3 // 4]
