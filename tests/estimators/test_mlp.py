"""MLP features that go beyond scikit-learn's."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_diabetes, load_iris, load_wine
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.model_selection import cross_val_score

import tinygrad_mlp as tg
from tinygrad_mlp.errors import DivergenceError
from tinygrad_mlp.estimators import MLPClassifier, MLPRegressor
from tinygrad_mlp.estimators.network import ACTIVATIONS

X, y = load_iris(return_X_y=True)


def make_classifier(**settings):
    return MLPClassifier(**{"hidden_layer_sizes": (8,), "random_state": 0} | settings)


def make_regressor(**settings):
    return MLPRegressor(**{"hidden_layer_sizes": (8,), "random_state": 0} | settings)


@pytest.mark.parametrize("solver", ["adam", "sgd", "rprop", "lbfgs"])
def test_solver_converges_compiled(solver):
    model = make_classifier(solver=solver).fit(X, y)
    assert model.score(X, y) > 0.95
    assert model.history_.compiled


def test_rprop_defaults_to_full_batch():
    tiled_data = np.tile(X, (3, 1)), np.tile(y, 3)
    full_batch, auto = (
        make_classifier(solver="rprop", batch_size=size).fit(*tiled_data) for size in (None, "auto")
    )
    assert auto.loss_curve_ == full_batch.loss_curve_


def test_no_hidden_layer_matches_linear_models():
    exact_settings = {"hidden_layer_sizes": (), "solver": "lbfgs", "scale": False, "tol": 1e-9}
    model = make_classifier(**exact_settings, alpha=1, max_iter=1000).fit(X, y)
    logistic = LogisticRegression(tol=1e-9, max_iter=1000).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), logistic.predict_proba(X), atol=2e-3)
    model, ridge = make_regressor(**exact_settings, alpha=3).fit(X, y), Ridge(3).fit(X, y)
    np.testing.assert_allclose(model.coefs_[0][:, 0], ridge.coef_, atol=1e-3)
    model = make_regressor(**exact_settings | {"scale": True}, alpha=0, loss="poisson").fit(
        X, y + 5
    )
    counts = PoissonRegressor(alpha=0, tol=1e-9).fit(X, y + 5)
    np.testing.assert_allclose(model.predict(X), counts.predict(X), rtol=1e-3)


def test_default_score_on_unscaled_diabetes():
    inputs, target = load_diabetes(return_X_y=True, scaled=False)
    assert cross_val_score(MLPRegressor(random_state=0), inputs, target * 1e5).mean() > 0.4


def test_default_fit_anneals_unless_a_training_parameter_is_set():
    history = make_classifier().fit(X, y).history_
    epochs = np.arange(320)  # 1,600 steps in 5 batches of 32
    assert history.lr == pytest.approx(0.02 * (1 + np.cos(np.pi * epochs / 320)))
    for settings in ({"max_iter": 50}, {"n_iter_no_change": 5}, {"warm_start": True}):
        assert set(make_classifier(**settings).fit(X, y).history_.lr) == {0.03}


def test_auto_early_stopping_splits_only_large_sets():
    wine = load_wine(return_X_y=True)
    assert cross_val_score(MLPClassifier(random_state=0), *wine).mean() > 0.96
    assert make_classifier().fit(*wine).validation_loss_curve_ == []
    large = make_classifier(max_iter=12).fit(np.tile(X, (70, 1)), np.tile(y, 70))
    assert len(large.validation_loss_curve_) == large.n_iter_


def test_validation_set_records_curve_and_restores_best_weights():
    noisy = np.random.default_rng(0).permutation(y[::5])
    model = make_classifier(alpha=0, n_iter_no_change=10).fit(X[::5], noisy, X_val=X, y_val=y)
    curve = model.validation_loss_curve_
    assert model.history_.stop_reason == "patience"
    assert len(curve) == np.argmin(curve) + 11
    assert -model.predict_log_proba(X)[range(150), y].mean() == pytest.approx(min(curve))
    model.set_params(early_stopping=False).fit(X[::5], noisy, X_val=X, y_val=y)
    assert len(model.validation_loss_curve_) > len(curve)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sample_weight_equals_repeated_rows(solver):
    counts = np.random.default_rng(0).integers(0, 4, 150)
    model = make_regressor(solver=solver, batch_size=None, max_iter=25)
    weighted = copy.copy(model).fit(X, y, counts)
    repeated = model.fit(X.repeat(counts, 0), y.repeat(counts))
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-6)
    np.testing.assert_allclose(weighted.module_.inputs.mean, np.average(X, 0, counts))


@pytest.mark.parametrize(("weights", "prior"), [(None, 0.1), ("balanced", 0.5), ({"b": 3}, 0.25)])
def test_class_weight_shifts_prior(weights, prior):
    model = make_classifier(solver="lbfgs", class_weight=weights)
    model.fit(np.zeros((100, 1)), ["a"] * 90 + ["b"] * 10)
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(prior, abs=1e-3)


def test_dropout_applies_only_in_training():
    model = make_classifier(dropout=0.5).fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(X), model.predict_proba(X))
    assert model.loss_ > 2 * -model.predict_log_proba(X)[range(150), y].mean()


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        ("constant", lambda epoch: 0.1),
        ("inverse_time", lambda epoch: 0.1 / (1 + epoch / 4)),
        ("invscaling", lambda epoch: 0.1 / (150 * epoch + 1) ** 0.5),
        ("cosine", lambda epoch: 0.05 * (1 + np.cos(np.pi * epoch / 8))),
        (lambda o: tg.optim.lr_scheduler.ExponentialLR(o, 0.5), lambda epoch: 0.1 / 2**epoch),
    ],
)
def test_learning_rate_schedule_matches_formula(schedule, rate):
    model = make_classifier(learning_rate=schedule, learning_rate_init=0.1, tau=4, max_iter=8)
    if schedule == "invscaling":  # scikit-learn's Adam ignores it, and its programs rely on that
        assert model.fit(X, y).history_.lr == [0.1] * 8
        model.set_params(solver="sgd")
    assert model.fit(X, y).history_.lr == pytest.approx([rate(epoch) for epoch in range(8)])


def test_adaptive_rate_divides_by_five_until_minimum():
    model = make_classifier(solver="sgd", learning_rate="adaptive", tol=1, n_iter_no_change=1)
    rates = sorted(set(model.fit(X, y).history_.lr), reverse=True)
    assert rates == pytest.approx([0.01 / 5**k for k in range(7)])
    assert model.n_iter_ < 20


def compute_pinball_loss(output, target):
    return tg.maximum(0.9 * (target - output), 0.1 * (output - target))


@pytest.mark.parametrize(
    ("loss", "low", "high"),
    [
        ("squared_error", 148, 149),
        ("absolute_error", 45, 55),
        ("huber", 58.5, 59.5),
        (compute_pinball_loss, 85, 95),
    ],
)
def test_loss_converges_to_its_minimizer(loss, low, high):
    values = np.append(np.arange(99), 10_000)
    model = make_regressor(loss=loss, solver="rprop", tol=0, hidden_layer_sizes=())
    assert low < model.fit(np.zeros((100, 1)), values).predict([[0]])[0] < high


@pytest.mark.parametrize("labels", [y, y == 1])
def test_classifier_trains_on_squared_error(labels):
    model = make_classifier(loss="squared_error").fit(X, labels)
    errors = model.predict_proba(X) - (labels[:, None] == model.classes_)
    per_output = (errors**2).sum(1).mean() / (2 if model.n_outputs_ > 1 else 4)
    assert model.loss_ == pytest.approx(per_output, rel=0.05)
    assert model.score(X, labels) > 0.9


def test_multioutput_and_multilabel_targets():
    targets = np.column_stack([X[:, 0] * 1e6, X[:, 1] * 1e-6])
    assert make_regressor().fit(X, targets).score(X, targets) > 0.98
    labels = np.column_stack([y > 0, y > 1]).astype(int)
    assert make_classifier().fit(X, labels).score(X, labels) > 0.95


def test_coefs_hidden_outputs_and_module_match_predict():
    model = make_regressor(hidden_layer_sizes=(5, 3), activation=["tanh", "relu"]).fit(X, 100 * y)
    weights, biases = model.coefs_, model.intercepts_
    first = np.tanh(X @ weights[0] + biases[0])
    second = np.maximum(first @ weights[1] + biases[1], 0)
    for actual, expected in zip(model.hidden_outputs(X), [first, second], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-9)
    np.testing.assert_allclose(model.predict(X), (second @ weights[2] + biases[2])[:, 0], atol=1e-9)
    assert isinstance(model.module_, tg.nn.Module)
    np.testing.assert_allclose(model.module_(tg.tensor(X)).detach()[:, 0], model.predict(X))


def test_all_activations_train():
    model = make_classifier(
        hidden_layer_sizes=(6,) * len(ACTIVATIONS), activation=list(ACTIVATIONS)
    )
    assert model.fit(X, y).loss_ < model.loss_curve_[0] / 2


@pytest.mark.parametrize(
    ("make_model", "method"), [(make_classifier, "predict_proba"), (make_regressor, "predict")]
)
def test_input_gradients_match_finite_differences(make_model, method):
    model = make_model(activation="tanh").fit(X, y)
    predict = getattr(model, method)
    differences = [(predict(X + step) - predict(X - step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(model.input_gradients(X), np.stack(differences, -1), atol=1e-6)


@pytest.mark.parametrize("row_count", [1, 2049, 40_001])
@pytest.mark.parametrize("labels", [y, y == 1])
def test_prediction_is_independent_of_batch_size(row_count, labels):
    model, index = make_classifier().fit(X, labels), np.arange(row_count) % 150
    for _ in range(2):  # the second call may use a different code path
        np.testing.assert_allclose(model.predict_proba(X[index]), model.predict_proba(X)[index])
        np.testing.assert_array_equal(model.predict(X[index]), model.predict(X)[index])


def test_prediction_reflects_weight_updates():
    model = make_regressor().fit(X, y)
    before = [model.predict(X[:1]) for _ in range(500)][-1]
    with tg.no_grad():
        model.module_.layers[-1].bias += 1
    assert model.predict(X[:1]) == pytest.approx(before + y.std())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_network_dtype_matches_input_dtype(dtype):
    inputs = X.astype(dtype)
    assert make_classifier().fit(inputs, y).predict_proba(inputs).dtype == dtype
    assert make_regressor().fit(inputs, y).coefs_[0].dtype == dtype


def test_random_state_is_thread_safe_and_preserves_global_state():
    def fit_and_predict(seed):
        model = make_classifier(random_state=seed, dropout=0.2, batch_size=16, early_stopping=True)
        return model.fit(X, y).predict_proba(X)

    library_state, numpy_state = tg.get_rng_state(), np.random.get_state()
    serial_results = [fit_and_predict(seed) for seed in range(3)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(
            list(pool.map(fit_and_predict, [0, 1, 2] * 3)), serial_results * 3
        )
    assert not np.allclose(serial_results[0], serial_results[1])
    assert tg.equal(tg.get_rng_state(), library_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)


def test_fit_works_under_no_grad():
    with tg.no_grad():
        assert make_classifier().fit(X, y).score(X, y) > 0.95


def test_partial_fit_penalty_uses_total_sample_count():
    rng, model = np.random.default_rng(0), make_regressor(hidden_layer_sizes=(), solver="sgd")
    for batch in rng.normal(size=(300, 50, 1)):
        model.partial_fit(batch, 3 * batch[:, 0])
    assert model.coefs_[0].item() == pytest.approx(3, abs=0.002)


def test_state_round_trips_through_save(tmp_path):
    names = np.array(["a", "b", "c"])[y]
    model = make_classifier(dropout=0.1).fit(X, names)
    tg.save(model.to_state(), tmp_path / "model")
    loaded = MLPClassifier.from_state(tg.load(tmp_path / "model"))
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert loaded.predict(X).tolist() == model.predict(X).tolist()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"hidden_layer_sizes": (4, 0)}, ValueError, "positive integers"),
        ({"activation": ["tanh", "relu"]}, ValueError, "one for each of the 1 hidden"),
        ({"solver": "lbfgs", "dropout": 0.5}, ValueError, "requires dropout=0"),
        ({"loss": tg.nn.MSELoss()}, ValueError, "reduction='none'"),
        ({"warm_start": True, "hidden_layer_sizes": (3,)}, ValueError, "warm_start=False"),
        ({"solver": "sgd", "learning_rate_init": 1e6}, DivergenceError, "too high"),
    ],
)
def test_failed_fit_raises_and_restores_previous_model(settings, error, message):
    model = make_regressor().fit(X, y)
    before = model.predict(X)
    with pytest.raises(error, match=message):
        model.set_params(**settings).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), before)


def test_oversized_sparse_matrix_raises():
    with pytest.raises(ValueError, match="TruncatedSVD"):
        make_regressor().fit(sparse.eye(100_000, format="csr"), np.arange(100_000))


def test_coefs_item_assignment_updates_model():
    model = make_regressor(hidden_layer_sizes=(), max_iter=1).fit(X, y)
    model.coefs_[0], model.intercepts_[0] = [[1], [0], [0], [2]], [5]
    np.testing.assert_allclose(model.predict(X), X[:, 0] + 2 * X[:, 3] + 5)
    detached_copy = copy.deepcopy(model.intercepts_)
    detached_copy[0] = [0]
    assert model.intercepts_[0] == pytest.approx([5])


@pytest.mark.parametrize("value", ["Lima", np.nan])
def test_text_or_nan_error_suggests_table_preparer(value):
    with pytest.raises(ValueError, match=r"make_pipeline\(TablePreparer\(\), MLPClassifier"):
        make_classifier().fit(pd.DataFrame({"town": [1.0, value]}), [0, 1])


def test_refit_on_array_clears_feature_names():
    model = (
        make_classifier(max_iter=1).fit(pd.DataFrame(X, columns=list("abcd")), y).fit(X[:, :2], y)
    )
    assert model.n_features_in_ == 2 and not hasattr(model, "feature_names_in_")
