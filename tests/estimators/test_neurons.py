import numpy as np
import pytest
from scipy import optimize, special
from sklearn.datasets import load_breast_cancer, load_iris, load_wine, make_circles
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from tinygrad_mlp.errors import DivergenceError
from tinygrad_mlp.estimators import Adaline, Adatron, Perceptron

CORNERS = [[0, 0], [0, 1], [1, 0], [1, 1]]
X, y = load_iris(return_X_y=True)


def make_separable_data(seed, row_count=120, feature_count=5):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(row_count, feature_count))
    net_inputs = points @ rng.normal(size=feature_count) - 0.5
    return points[abs(net_inputs) > 0.2], net_inputs[abs(net_inputs) > 0.2] > 0


def test_perceptron_epoch_matches_manual_calculation():
    # Initially only the last row of AND is misclassified, and it adds 0.5 * 2 * (1, 1, 1).
    model = Perceptron(max_iter=1, shuffle=False, scale=False).fit(CORNERS, [0, 0, 0, 1])
    assert (model.coef_.tolist(), model.intercept_.tolist()) == ([[1, 1]], [1])
    assert model.history_ == {"errors": [3]}


@pytest.mark.parametrize("seed", range(3))
def test_perceptron_converges_on_offset_separable_data(seed):
    points, labels = make_separable_data(seed)
    model = Perceptron(random_state=0).fit(points + 1e4, labels)
    assert model.converged_ and model.history_["errors"][-1] == 0
    assert model.score(points + 1e4, labels) == 1


def test_perceptron_keeps_best_epoch_on_xor():
    model = Perceptron(max_iter=50, random_state=0).fit(CORNERS, [0, 1, 1, 0])
    assert not model.converged_ and model.n_iter_ == 50
    assert model.score(CORNERS, [0, 1, 1, 0]) == 1 - min(model.history_["errors"]) / 4


@pytest.mark.parametrize("estimator_class", [Perceptron, Adaline, Adatron])
def test_multiclass_uses_one_neuron_per_class(estimator_class):
    points, labels = load_wine(return_X_y=True)
    model = estimator_class(random_state=0).fit(points, labels)
    assert model.coef_.shape == (3, 13) and model.score(points, labels) > 0.98
    assert len(model.history_["errors"]) == model.n_iter_


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer])
def test_adaline_matches_least_squares(load):
    points, labels = load(return_X_y=True)
    signs = np.where(labels == 1, 1, -1)
    model, exact = Adaline(random_state=0).fit(points, signs), LinearRegression().fit(points, signs)
    np.testing.assert_allclose(model.decision_function(points), exact.predict(points), atol=0.02)
    min_loss = np.mean((exact.predict(points) - signs) ** 2)
    assert model.history_["loss"][-1] == pytest.approx(min_loss, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "activate", "low"), [("logistic", special.expit, 0), ("tanh", np.tanh, -1)]
)
def test_delta_rule_minimizes_error_after_activation(name, activate, low):
    points, targets = X[50:, :2], np.where(y[50:] == 2, 1, low)
    best = optimize.least_squares(lambda w: activate(points @ w[:2] + w[2]) - targets, np.zeros(3))
    model = Adaline(activation=name, random_state=0).fit(points, targets)
    assert model.history_["loss"][-1] == pytest.approx(np.mean(best.fun**2), rel=1e-3)


def test_adaline_divergence_error_names_learning_rate():
    with pytest.raises(DivergenceError, match="learning_rate=1 is too high"):
        Adaline(1, scale=False).fit(X, y)


@pytest.mark.parametrize("offset", [0, 100, 1e6])
@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
@pytest.mark.parametrize("seed", range(3))
def test_adatron_margin_matches_hard_margin_svc(seed, unit, offset):
    points, labels = make_separable_data(seed)
    svc = SVC(kernel="linear", C=1e9, tol=1e-6).fit(points, labels)
    expected_margin, transformed = unit / np.linalg.norm(svc.coef_), points * unit + offset
    model = Adatron().fit(transformed, labels)
    distances = model.decision_function(transformed) / np.linalg.norm(model.coef_)
    assert np.where(labels, distances, -distances).min() == pytest.approx(expected_margin, rel=0.01)
    assert model.margin_ == pytest.approx(expected_margin, rel=0.01)
    assert model.history_["margin"][-1] == pytest.approx(expected_margin, rel=0.01)
    assert set(model.support_) == set(svc.support_)


@pytest.mark.parametrize("kernel", ["rbf", "poly", lambda a, b: (a @ b.T + 1) ** 2])
def test_kernel_adatron_matches_svc(kernel):
    points, labels = make_circles(100, noise=0.05, factor=0.5, random_state=0)
    settings = {"kernel": kernel, "gamma": 1, "coef0": 1}
    model = Adatron(**settings).fit(points, labels)
    svc = SVC(**settings, C=1e9, tol=1e-6).fit(points, labels)
    np.testing.assert_allclose(
        model.decision_function(points), svc.decision_function(points), atol=0.02
    )
    np.testing.assert_array_equal(model.support_vectors_, points[model.support_])


def test_soft_margin_matches_svc_and_is_automatic():
    points, labels = scale(X[50:, :2]), y[50:]
    svc = SVC(kernel="linear", C=1, tol=1e-6).fit(points, labels)
    for model in (Adatron(C=1), Adatron()):
        np.testing.assert_allclose(model.fit(points, labels).coef_, svc.coef_, atol=0.01)
        assert pytest.approx([1]) == model.C_
    with pytest.warns(ConvergenceWarning, match="lower C"):
        Adatron(C=np.inf).fit(points, labels)


def test_kernel_row_limit_raises():
    with pytest.raises(ValueError, match="at most 15,000"):
        Adatron("rbf").fit(np.zeros((15_001, 1)), np.arange(15_001) % 2)


def make_overlapping_data(row_count):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(row_count, 10))
    return points, points[:, 0] + rng.normal(size=row_count) > 0.5


def test_adatron_closes_duality_gap_on_large_overlapping_data():
    points, labels = make_overlapping_data(20_000)
    model = Adatron(C=1).fit(points, labels)
    g = np.where(labels, 1, -1) * model.decision_function(points)
    w = model.dual_coef_ @ model.support_vectors_
    primal = np.square(model.coef_).sum() / 2 + np.maximum(1 - g, 0).sum()
    dual = (
        abs(model.dual_coef_).sum() - np.square(w).sum() / 2
    )  # they are equal only at the optimum
    assert model.converged_ and primal == pytest.approx(dual, rel=1e-4)
    assert Adatron().fit(points, labels).converged_


def test_perceptron_stops_early_on_overlapping_data():
    model = Perceptron(random_state=0).fit(*make_overlapping_data(20_000))
    assert not model.converged_ and model.n_iter_ < 50
    errors = (
        model.set_params(n_iter_no_change=30).fit(*make_overlapping_data(200)).history_["errors"]
    )
    assert len(errors) == np.argmin(errors) + 31


@pytest.mark.parametrize("max_alpha", [1e-4, 1, 1e6])
def test_kernel_adatron_matches_svc_on_overlapping_data(max_alpha):
    points, labels = make_overlapping_data(600)
    model, svc = (
        Adatron("rbf", C=max_alpha).fit(points, labels),
        SVC(C=max_alpha).fit(points, labels),
    )
    assert model.converged_
    np.testing.assert_allclose(
        model.decision_function(points), svc.decision_function(points), atol=0.02
    )


@pytest.mark.parametrize("seed", range(10))
def test_perceptron_separates_classes_with_a_tiny_margin(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(500, 10))
    labels = points @ rng.normal(size=10) > 0
    assert (
        Perceptron(max_iter=20_000, random_state=0).fit(points, labels).score(points, labels) == 1
    )
