"""partial_fit and warm_start: drift in the data, and attributes that describe one call."""

import numpy as np
import pytest
from sklearn import neural_network
from sklearn.datasets import load_iris

from tinygrad_mlp import estimators
from tinygrad_mlp.estimators import MLPClassifier, MLPRegressor
from tinygrad_mlp.estimators.scaling import ColumnStatistics

LATENT = np.random.default_rng(0).normal(size=(24_000, 2))
TARGET = LATENT[:, 0] + np.sin(LATENT[:, 1])
AFTER_DRIFT = np.arange(len(LATENT)) >= 2000


def train_on_stream(model, X, y, batch_size=100, **params):
    for start in range(0, len(X), batch_size):
        model.partial_fit(X[start : start + batch_size], y[start : start + batch_size], **params)
    return model


def apply_drift(values, scale, offset):
    return np.where(AFTER_DRIFT, values.T * scale + offset, values.T).T


DRIFTS = pytest.mark.parametrize(("scale", "offset"), [(1e3, 0), (1e-2, 0), (1, 20)])


@DRIFTS
def test_regressor_follows_input_drift(scale, offset):
    X = apply_drift(LATENT, scale, offset)
    model = train_on_stream(MLPRegressor(random_state=0), X, TARGET)
    assert model.score(X[-1000:], TARGET[-1000:]) > 0.9


@DRIFTS
def test_regressor_follows_target_drift(scale, offset):
    y = apply_drift(TARGET, scale, offset)
    model = train_on_stream(MLPRegressor(random_state=0), LATENT, y)
    assert model.score(LATENT[-1000:], y[-1000:]) > 0.9


@DRIFTS
def test_classifier_follows_input_drift(scale, offset):
    X, y = apply_drift(LATENT, scale, offset), TARGET > 0
    model = train_on_stream(MLPClassifier(random_state=0), X, y, classes=[False, True])
    assert model.score(X[-1000:], y[-1000:]) > 0.9


def test_poisson_regressor_follows_rate_drift():
    rates = apply_drift(np.exp(LATENT[:, 0] / 2), 10, 0)
    model = train_on_stream(MLPRegressor(loss="poisson", random_state=0), LATENT, rates)
    assert model.score(LATENT[-1000:], rates[-1000:]) > 0.9


@pytest.mark.parametrize("initial_scale", [0, 1e-3])
@pytest.mark.parametrize("source", ["partial_fit", "fit", "from_state"])
def test_feature_that_starts_to_vary_is_learned(source, initial_scale):
    X = LATENT[:8000].copy()
    X[:1000, 1] *= initial_scale
    y, model = X[:, 0] + np.sin(X[:, 1]), MLPRegressor(max_iter=10, random_state=0)
    getattr(model, "partial_fit" if source == "partial_fit" else "fit")(X[:1000], y[:1000])
    if source == "from_state":
        model = MLPRegressor.from_state(model.to_state())
    assert train_on_stream(model, X[1000:], y[1000:]).score(X[-1000:], y[-1000:]) > 0.9


@pytest.mark.parametrize("method", ["partial_fit", "fit"])
@pytest.mark.parametrize("hidden_layer_sizes", [(), (8, 4)])
@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_rescaling_preserves_predictions(loss, hidden_layer_sizes, method):
    X, y = LATENT[:500], np.exp(TARGET[:500] / 4)
    model = MLPRegressor(hidden_layer_sizes, loss=loss, max_iter=2, random_state=0).fit(X, y)
    expected = model.predict(X)
    model.set_params(learning_rate_init=1e-300, warm_start=True)  # so only the scaling changes
    getattr(model, method)(X + 2.5, y * 3)
    np.testing.assert_allclose(model.module_.inputs.mean, X.mean(0) + 1.25)
    np.testing.assert_allclose(model.module_.inputs.scale, np.vstack([X, X + 2.5]).std(0))
    expected_mean = np.log(2 * y.mean()) if loss == "poisson" else 2 * y.mean()
    np.testing.assert_allclose(model.module_.outputs.mean, [expected_mean])
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-12)


def test_stationary_stream_with_an_outlier_keeps_its_scaling():
    X = LATENT[:5000].copy()
    X[3000, 0] = 1e6
    model = train_on_stream(MLPRegressor(4, random_state=0), X, TARGET[:5000])
    np.testing.assert_allclose(model.module_.inputs.scale, X[:100].std(0))


def test_stream_of_single_rows_is_learned_in_any_units():
    X, y = LATENT[:300] * [1e-6, 1e6], TARGET[:300] * 1e-5
    assert train_on_stream(MLPRegressor(random_state=0), X, y, batch_size=1).score(X, y) > 0.85


def test_statistics_within_the_window_match_numpy():
    X, counts = LATENT[:600] + 1e6, np.arange(600) % 3 + 1.0
    statistics = ColumnStatistics.from_rows(X[:7], counts[:7]).add_rows(X[7:], counts[7:])
    repeated = X.repeat(counts.astype(int), 0)
    np.testing.assert_allclose(statistics.mean, repeated.mean(0), rtol=1e-12)
    np.testing.assert_allclose(statistics.scale, repeated.std(0))


def test_rare_indicator_keeps_its_cumulative_scale():
    indicator = (np.arange(50_000) == 5)[:, None] * 1.0
    statistics = ColumnStatistics.from_rows(indicator[:100], None)
    for batch in indicator[100:].reshape(-1, 100, 1):
        statistics = statistics.add_rows(batch, None)
    assert statistics.scale == pytest.approx([indicator.std()])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("class_name", ["MLPClassifier", "MLPRegressor"])
def test_counters_match_sklearn_across_calls(class_name):
    X, y = load_iris(return_X_y=True)

    def collect_counters(library):
        model = getattr(library, class_name)(hidden_layer_sizes=4, max_iter=3, warm_start=True)
        counters = []
        for method in ("fit", "fit", "partial_fit", "partial_fit", "fit"):
            getattr(model, method)(X, y)
            assert model.loss_ == model.loss_curve_[-1]
            assert model.best_loss_ == min(model.loss_curve_)
            counters.append((model.n_iter_, model.t_, len(model.loss_curve_)))
        model.set_params(warm_start=False, early_stopping=True).fit(X, y)
        return [*counters, (model.n_iter_, model.best_loss_)]

    assert collect_counters(estimators) == collect_counters(neural_network)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_n_iter_of_a_warm_start_survives_to_state(solver):
    model = MLPRegressor(4, solver=solver, max_iter=3, warm_start=True, random_state=0)
    model.fit(LATENT[:50], TARGET[:50]).fit(LATENT[:50], TARGET[:50])
    assert model.n_iter_ == MLPRegressor.from_state(model.to_state()).n_iter_ == 3
