import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

from tinygrad_mlp.estimators import MLPRegressor
from tinygrad_mlp.selection import diagnose

rng = np.random.default_rng(0)
X = rng.uniform(-1, 1, (100, 2))
PARABOLA, NOISE = X[:, 0] ** 2, rng.normal(size=100)


@pytest.mark.parametrize(
    ("scoring", "unit"),
    [(None, 1), ("neg_mean_squared_error", 1e-6), ("neg_mean_absolute_error", 1e9)],
)
@pytest.mark.parametrize(
    ("model", "y", "verdict", "advice"),
    [
        (LinearRegression(), PARABOLA, "underfitting", "larger network"),
        (DecisionTreeRegressor(random_state=0), NOISE, "overfitting", "more rows"),
        (LinearRegression(), X[:, 0] + NOISE / 10, "good fit", "test set"),
    ],
)
def test_verdict_is_invariant_to_units_and_scoring(model, y, verdict, advice, scoring, unit):
    diagnosis = diagnose(model, X, y * unit, scoring=scoring)
    assert diagnosis.verdict == verdict and advice in diagnosis.advice
    assert f"{diagnosis.validation_score:.3g}" in str(diagnosis)


def test_majority_class_accuracy_is_underfitting():
    diagnosis = diagnose(DummyClassifier(), X, np.arange(100) < 5)
    assert (diagnosis.verdict, diagnosis.baseline_score) == ("underfitting", 0.95)
    assert diagnosis.train_error == pytest.approx(1) and "balanced_accuracy" in diagnosis.advice


@pytest.mark.parametrize(("epochs", "advice"), [(3, "raise max_iter"), (200, "test set")])
def test_fitted_model_is_scored_on_validation_set(epochs, advice):
    model = MLPRegressor(16, max_iter=epochs, random_state=0).fit(X[:70], PARABOLA[:70])
    diagnosis = diagnose(model, X[:70], PARABOLA[:70], X[70:], PARABOLA[70:])
    assert diagnosis.validation_score == model.score(X[70:], PARABOLA[70:])
    assert advice in diagnosis.advice


def test_partial_fit_epochs_do_not_count_toward_max_iter():
    model = MLPRegressor(16, max_iter=3, random_state=0)
    for _ in range(3):
        model.partial_fit(X[:70], PARABOLA[:70])
    diagnosis = diagnose(model, X[:70], PARABOLA[:70], X[70:], PARABOLA[70:])
    assert diagnosis.verdict == "underfitting" and "max_iter" not in diagnosis.advice
