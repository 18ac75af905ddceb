"""MLPEnsembleClassifier and MLPEnsembleRegressor, on tables whose best prediction is known."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import r2_score
from sklearn.model_selection import TimeSeriesSplit

import tinygrad_mlp as tg
from tinygrad_mlp.estimators import MLPEnsembleClassifier, MLPEnsembleRegressor, TablePreparer
from tinygrad_mlp.estimators.ensemble_training import make_recipe


def make_table(row_count, seed):
    """Return a table with text, missing values and outliers, and a noiseless target."""
    rng = np.random.default_rng(seed)
    towns, size = rng.integers(40, size=row_count), rng.normal(size=row_count)
    is_missing, is_red = rng.random((2, row_count)) < [[0.2], [0.5]]
    y = np.cos(towns) + np.where(is_missing, -1, size > 0.5) + is_red
    table = {
        "town": [f"town {town}" for town in towns],
        "size": np.where(is_missing, np.nan, size),
        "color": np.where(is_red, "red", None),
        "noise": np.where(rng.random(row_count) < 0.01, 1e30, rng.normal(size=row_count)),
    }
    return pd.DataFrame(table), y


@pytest.fixture(scope="module")
def table_model():
    return MLPEnsembleRegressor(cv=3, random_state=0).fit(*make_table(600, seed=0))


def test_learns_text_missing_values_and_a_threshold_despite_outliers(table_model):
    test_score = table_model.score(*make_table(1000, seed=1))
    assert test_score > 0.95
    y = make_table(600, seed=0)[1]
    assert table_model.oof_score_ == pytest.approx(r2_score(y, table_model.oof_predictions_))
    assert table_model.oof_score_ == pytest.approx(test_score, abs=0.04)


def test_unseen_category_gets_an_average_effect(table_model):
    rows = pd.DataFrame({"town": ["Atlantis", None], "size": 2.0, "color": "red", "noise": -1e300})
    np.testing.assert_allclose(table_model.predict(rows), 2, atol=0.5)


def test_state_holds_only_builtin_types_and_arrays(table_model):
    state, X = table_model.to_state(), make_table(50, seed=1)[0]
    arrays = state.pop("arrays")
    restored = MLPEnsembleRegressor.from_state(json.loads(json.dumps(state)) | {"arrays": arrays})
    np.testing.assert_array_equal(restored.predict(X[X.columns[::-1]]), table_model.predict(X))
    assert restored.feature_names_in_.tolist() == X.columns.tolist()


def test_module_is_traceable(table_model):
    X = make_table(50, seed=1)[0]
    with tg.no_grad():
        output = tg.compile(table_model.module_)(tg.tensor(table_model.preparer_.transform(X)))
    np.testing.assert_allclose(output.numpy()[:, 0], table_model.predict(X), atol=1e-4)


def test_seed_fixes_the_result_and_leaves_the_global_generator(capsys):
    X, y = make_table(100, seed=0)
    options = {"effort": 0.1, "cv": 2, "random_state": 0}
    rng_state = tg.get_rng_state()
    first = MLPEnsembleRegressor(**options).fit(X, y)
    second = MLPEnsembleRegressor(**options, progress=True).fit(X, y)
    np.testing.assert_array_equal(first.predict(X), second.predict(X))
    assert tg.equal(rng_state, tg.get_rng_state())
    assert "100%" in capsys.readouterr().err


def test_probabilities_are_calibrated_and_follow_class_weights():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    logits = 1.5 * X[:, 0] - 1
    y = np.where(rng.random(3000) < expit(logits), "yes", "no")
    for class_weight, odds_factor in [(None, 1), ({"no": 1, "yes": 4}, 4)]:
        model = MLPEnsembleClassifier(cv=3, class_weight=class_weight, random_state=0)
        actual = model.fit(X[:2000], y[:2000]).predict_proba(X[2000:])[:, 1]
        assert np.abs(actual - expit(logits[2000:] + np.log(odds_factor))).mean() < 0.04


def test_wide_noise_gives_a_chance_score_and_the_class_frequency():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 200)), np.arange(100) % 4 == 0
    model = MLPEnsembleClassifier(cv=3, random_state=0).fit(X, y)
    assert model.oof_score_ < 0.8
    assert np.abs(model.predict_proba(rng.normal(size=(100, 200)))[:, 1] - 0.25).mean() < 0.1


def test_groups_stay_in_one_fold():
    groups = np.arange(300) % 30
    X, y = groups[:, None], np.random.default_rng(0).normal(size=30)[groups]
    model = MLPEnsembleRegressor(cv=3, preparer=TablePreparer(categorical=[0]), random_state=0)
    assert model.fit(X, y).oof_score_ > 0.9
    assert model.fit(X, y, groups=groups).oof_score_ < 0.1


def test_rows_that_no_split_validates_have_no_prediction():
    X, y = make_table(90, seed=0)
    model = MLPEnsembleRegressor(0.1, cv=TimeSeriesSplit(2), random_state=0).fit(X, y)
    np.testing.assert_array_equal(np.isnan(model.oof_predictions_), np.arange(90) < 30)
    assert np.isfinite(model.oof_score_)


def test_several_targets_and_zero_weights(tmp_path):
    X = np.random.default_rng(0).normal(size=(300, 2))
    y, weight = X * [1e-6, 1e6] + [0, 1e12], np.arange(300) % 3
    corrupted = np.where(weight[:, None] > 0, y, -1e15)
    regressor = MLPEnsembleRegressor(0.5, cv=2, random_state=0).fit(X, corrupted, weight)
    assert regressor.score(X, y) > 0.95
    classifier = MLPEnsembleClassifier(0.5, cv=2, random_state=0).fit(X, X > 0)
    assert classifier.oof_predictions_.shape == (300, 2)
    assert classifier.oof_score_ > 0.9
    tg.save(classifier.to_state(), tmp_path / "model")
    restored = MLPEnsembleClassifier.from_state(tg.load(tmp_path / "model"))
    np.testing.assert_array_equal(restored.predict_proba(X), classifier.predict_proba(X))


def test_effort_adds_members():
    X = np.random.default_rng(0).normal(size=(40, 1))
    model = MLPEnsembleRegressor(2, cv=2, random_state=0).fit(X, np.arange(40) % 2)
    assert len(model.module_.members) == 4
    assert MLPEnsembleRegressor.from_state(model.to_state()).get_params() == model.get_params()


def test_training_work_grows_no_faster_than_the_rows():
    epoch_counts = [sum(make_recipe(10**power, True, 1).cycle_epochs) for power in range(2, 8)]
    assert epoch_counts == sorted(epoch_counts, reverse=True)
    assert make_recipe(10**6, True, 1).hidden_widths == make_recipe(10**7, True, 1).hidden_widths
