"""Regression tests for common failure modes of MLP estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris

from tinygrad_mlp.estimators import Adaline, Adatron, MLPClassifier, MLPRegressor, Perceptron

X, y = load_iris(return_X_y=True)  # its rows are sorted by class
NAMES = np.array(["setosa", "versicolor", "virginica"])[y]
CLASSIFIERS = [MLPClassifier(8, random_state=0), Perceptron(random_state=0), Adatron()]
ESTIMATORS = [*CLASSIFIERS, Adaline(random_state=0), MLPRegressor(8, random_state=0)]


def predict_outputs(model, rows):
    names = "predict_proba", "decision_function", "predict"
    return next(getattr(model, name) for name in names if hasattr(model, name))(rows)


@pytest.mark.parametrize(
    "labels", [NAMES, NAMES.astype(object), pd.Series(NAMES, dtype="category")]
)
def test_string_labels_work_with_early_stopping(labels):
    model = MLPClassifier(8, early_stopping=True, random_state=0).fit(X, labels)
    assert model.score(X, labels) > 0.9


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_early_stopping_on_two_rows_raises(estimator_class):
    with pytest.raises(ValueError, match="cannot split 2 samples"):
        estimator_class(early_stopping=True).fit([[0], [1]], [0, 1])


@pytest.mark.parametrize("model", ESTIMATORS, ids=str)
def test_refit_discards_previous_state(model):
    refitted = clone(model).fit(X[:100, :2] * 50, y[:100] + 7).fit(X, y)
    np.testing.assert_array_equal(
        predict_outputs(refitted, X), predict_outputs(clone(model).fit(X, y), X)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.2, "batch_size": 32},
        {"solver": "sgd", "learning_rate": "invscaling", "batch_size": 32},
        {"solver": "rprop"},
    ],
)
def test_incremental_training_matches_single_fit(settings):
    model = MLPRegressor(8, max_iter=6, random_state=0, **settings)
    warm, partial = clone(model).set_params(max_iter=1, warm_start=True), clone(model)
    for _ in range(6):
        warm.fit(X, y)
        partial = pickle.loads(pickle.dumps(partial.partial_fit(X, y)))
    model.fit(X, y)
    for resumed in (warm, partial):
        np.testing.assert_allclose(resumed.predict(X), model.predict(X), atol=1e-9)
        assert resumed.loss_curve_ == pytest.approx(model.loss_curve_)


@pytest.mark.parametrize("model", CLASSIFIERS, ids=str)
def test_rows_sorted_by_class_are_learned(model):
    assert clone(model).fit(X.repeat(5, 0), y.repeat(5)).score(X, y) > 0.9


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1e9, 0), (1, 1e9), (1e-9, 1e-4)])
def test_score_is_invariant_to_units(scale, offset, dtype):
    inputs = (X[:, :3] * [1e-6, 1, 1e7] + [0, 1000, 0]).astype(dtype)
    target = X[:, 3] * scale + offset
    assert MLPRegressor(8, random_state=0).fit(inputs, target).score(inputs, target) > 0.92


def test_validation_outlier_does_not_affect_training():
    with_outlier = X[1::2].copy()
    with_outlier[0, 0] = 1e9
    model = MLPClassifier(8, early_stopping=False, random_state=0)
    clean_model, outlier_model = (
        clone(model).fit(X[::2], y[::2], X_val=X_val, y_val=y[1::2])
        for X_val in (X[1::2], with_outlier)
    )
    np.testing.assert_array_equal(clean_model.predict_proba(X), outlier_model.predict_proba(X))


@pytest.mark.parametrize("outlier_row", [0, -1])  # in the training set, and in the test set
@pytest.mark.parametrize("is_classification", [False, True])
def test_input_outlier_does_not_affect_score(outlier_row, is_classification):
    inputs = np.random.default_rng(0).normal(size=(400, 2))
    target = inputs.sum(1) > 0 if is_classification else inputs.sum(1)
    inputs[outlier_row, 0] = 1e9
    model = (MLPClassifier if is_classification else MLPRegressor)(8, random_state=0)
    model.fit(inputs[:200], target[:200])
    assert model.score(inputs[200:], target[200:]) > 0.9
    loaded = type(model).from_state(model.to_state())
    np.testing.assert_array_equal(predict_outputs(loaded, inputs), predict_outputs(model, inputs))


@pytest.mark.parametrize("hidden_layer_sizes", [(), (8,)])
def test_heavy_tail_that_explains_the_target_is_not_clipped(hidden_layer_sizes):
    inputs = np.random.default_rng(0).lognormal(0, 1.5, (1000, 2))
    model = MLPRegressor(hidden_layer_sizes, random_state=0).fit(inputs, 3 * inputs[:, 0])
    assert model.predict([[inputs[:, 0].max(), 1]]) == pytest.approx(3 * inputs[:, 0].max(), 0.05)


def test_singleton_class_warns_and_keeps_probability_column():
    labels = np.where(np.arange(150) == 0, "stray", NAMES)
    with pytest.warns(UserWarning, match="stray"):
        model = MLPClassifier(8, early_stopping=True, random_state=0).fit(X, labels)
    assert model.classes_.tolist() == ["setosa", "stray", "versicolor", "virginica"]
    assert model.predict_proba(X[[1, 60, 140]]).argmax(1).tolist() == [0, 2, 3]


@pytest.mark.parametrize("model", ESTIMATORS, ids=str)
def test_reordered_columns_raise(model):
    table = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(ValueError, match="same order"):
        clone(model).fit(table, y).predict(table[list("dcba")])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "model", [*ESTIMATORS, MLPClassifier(8, solver="rprop", alpha=0, random_state=0)], ids=str
)
def test_constant_column_does_not_affect_predictions(model, dtype):
    rows = np.arange(1000) % 100
    inputs = np.column_stack([X[rows], np.full(1000, 14.62)]).astype(dtype)
    model = clone(model).fit(inputs, y[rows])
    shifted = inputs + np.array([0, 0, 0, 0, 5], dtype)
    np.testing.assert_allclose(
        predict_outputs(model, shifted), predict_outputs(model, inputs), atol=1e-6
    )


def test_repeated_predictions_have_the_same_bits():
    rows = np.random.default_rng(0).normal(size=(8, 5))
    model = MLPClassifier((20, 20), activation="tanh", random_state=0).fit(rows, [0, 1] * 4)
    assert len({model.predict_proba(rows).tobytes() for _ in range(400)}) == 1
