"""scikit-learn's own checks, and its MLP as an oracle."""

import inspect

import numpy as np
import pytest
from sklearn import neural_network
from sklearn.datasets import load_iris
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import check_estimator

from tinygrad_mlp import estimators
from tinygrad_mlp.estimators import Adatron

CLASS_NAMES = ["MLPClassifier", "MLPRegressor"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "estimator",
    [*(getattr(estimators, name)() for name in estimators.__all__), Adatron("rbf")],
    ids=str,
)
def test_check_estimator_passes(estimator):
    if "effort" in estimator.get_params():
        estimator.set_params(effort=0.02, cv=2)
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert [
        (result["check_name"], result["exception"])
        for result in results
        if result["status"] == "failed"
    ] == []
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("class_name", CLASS_NAMES)
def test_accepts_all_sklearn_parameters(class_name):
    estimator, reference = (
        inspect.signature(getattr(library, class_name)) for library in (estimators, neural_network)
    )
    assert set(reference.parameters) <= set(estimator.parameters)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("class_name", "class_count", "settings"),
    [
        ("MLPClassifier", 3, {"solver": "adam"}),
        ("MLPClassifier", 2, {"solver": "sgd", "activation": "logistic"}),
        ("MLPRegressor", 3, {"solver": "sgd", "nesterovs_momentum": False, "activation": "tanh"}),
        ("MLPClassifier", 3, {"solver": "lbfgs", "activation": "tanh"}),
    ],
)
def test_training_from_equal_weights_matches_sklearn(class_name, class_count, settings):
    X, y = load_iris(return_X_y=True)
    X, y = scale(X), y % class_count
    settings |= {"alpha": 0.1, "learning_rate_init": 0.01, "batch_size": 50, "shuffle": False}
    settings |= {"hidden_layer_sizes": (5,), "max_iter": 10, "random_state": 0}
    reference = getattr(neural_network, class_name)(**settings).fit(X, y)
    estimator = getattr(estimators, class_name)(**settings, scale=False).fit(X, y)
    estimator.coefs_, estimator.intercepts_ = reference.coefs_, reference.intercepts_
    estimator = type(estimator).from_state(
        estimator.to_state()
    )  # which drops the optimizer's moments
    for model in (estimator, reference):
        model.set_params(warm_start=True).fit(X, y)
    for actual, expected in zip(
        estimator.coefs_ + estimator.intercepts_, reference.coefs_ + reference.intercepts_
    ):
        np.testing.assert_allclose(
            actual, expected, atol=2e-3 if estimator.solver == "adam" else 1e-8
        )
