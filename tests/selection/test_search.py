import itertools
import os
import signal
import time

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import load_iris
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import tinygrad_mlp as tg
from tinygrad_mlp.estimators import MLPClassifier, MLPRegressor, TablePreparer
from tinygrad_mlp.selection import Bootstrap, TopologySearch

X, y = load_iris(return_X_y=True)
PLANE = np.random.default_rng(0).uniform(-1, 1, (200, 2))
WIDTHS = [(2,), (4,), (8,), (16,)]


class FakeEstimator(ClassifierMixin, BaseEstimator):
    """A no-op estimator, so that a test's scorer determines the results."""

    def __init__(self, hidden_layer_sizes=(), parameter=0):
        self.hidden_layer_sizes, self.parameter = hidden_layer_sizes, parameter

    def fit(self, X, y):
        self.units = sum(self.hidden_layer_sizes)
        self.coefs_ = [np.zeros(self.units)]
        return self


def run_fake_search(score, strategy="grid", **settings):
    def scoring(model, rows, labels):
        return score(model, rows[0, 0]) if isinstance(model, FakeEstimator) else 0.0

    search = TopologySearch(FakeEstimator(), strategy, scoring=scoring, cv=KFold(4), **settings)
    return search.fit(np.arange(4)[:, None], [0, 1, 0, 1])  # fold k tests on the value k


@pytest.mark.parametrize("shape", [(200, 2), (60, 2), (200, 10), (1000, 5)])
def test_growth_selects_linear_model_for_separable_data(shape):
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, shape)
    search = TopologySearch(MLPClassifier())
    search.fit(points, points @ rng.normal(size=shape[1]) > 0.3)
    assert search.best_params_["hidden_layer_sizes"] == ()
    assert search.diagnosis_.verdict == "good fit"


def test_growth_finds_small_network_for_xor():
    labels = PLANE.prod(1) > 0
    search = TopologySearch(MLPClassifier()).fit(PLANE, labels)
    assert 2 <= sum(search.best_params_["hidden_layer_sizes"]) <= 16
    test_points = np.random.default_rng(1).uniform(-1, 1, (1000, 2))
    assert search.score(test_points, test_points.prod(1) > 0) > 0.93


def test_growth_adds_layer_when_width_stalls():
    def score(model, fold):
        widths = model.hidden_layer_sizes
        return 0.4 + 0.05 * min(max(widths, default=0), 8) + 0.2 * (len(widths) == 2)

    candidates = run_fake_search(score, "grow").cv_results_["topology"]
    assert candidates == [(), (2,), (4,), (8,), (16,), (32,), (8, 8), (6, 6)]


def test_growth_tries_penalty_and_wide_layer_on_overfitting():
    noise = np.random.default_rng(0).normal(size=(40, 60))
    search = TopologySearch(MLPClassifier(max_iter=50), cv=2).fit(noise, np.arange(40) % 2)
    assert search.cv_results_["topology"] == [(), (), (), (64,)]
    assert search.cv_results_["param_alpha"] == [None, 1, 10, None]


def test_selects_smallest_within_one_standard_error():
    means = {2: 0.80, 4: 0.89, 8: 0.90, 16: 0.895}  # the standard error is 0.0115
    search = run_fake_search(
        lambda m, fold: means[m.units] + 0.02 * (-1) ** fold, topologies=WIDTHS
    )
    assert search.best_estimator_.hidden_layer_sizes == (4,)
    assert search.cv_results_["rank_test_score"].tolist() == [4, 3, 1, 2]
    assert len(pd.DataFrame(search.cv_results_)) == 4


@pytest.mark.parametrize("strategy", ["grow", "grid", "random", "genetic", "anneal"])
def test_strategy_finds_optimum_within_budget_deterministically(strategy):
    def score(model, fold):
        return 0.9 - abs(np.log2(model.units + 1) - 4) / 10 - abs(model.parameter - 2) / 20

    settings = {"param_grid": {"parameter": stats.randint(0, 4)}, "n_jobs": 1}
    first, second = (run_fake_search(score, strategy, **settings) for _ in range(2))
    candidates = first.cv_results_["params"]
    assert candidates == second.cv_results_["params"]
    assert len(candidates) <= (60 if strategy == "grid" else 30)
    assert first.cv_results_["mean_test_score"][first.best_index_] > 0.84


def test_scores_match_cross_val_score_for_any_thread_count():
    cv, before = Bootstrap(3, random_state=0), tg.get_rng_state()
    model = MLPClassifier(dropout=0.1, batch_size=50, max_iter=30)
    expected = [
        cross_val_score(
            MLPClassifier(
                **model.get_params() | {"hidden_layer_sizes": topology, "random_state": 0}
            ),
            *(X, y),
            cv=cv,
            scoring="neg_log_loss",
        ).mean()
        for topology in WIDTHS[:2]
    ]
    for thread_count in (1, 4):
        settings = {"topologies": WIDTHS[:2], "cv": cv, "n_jobs": thread_count}
        search = TopologySearch(model, "grid", scoring="neg_log_loss", **settings).fit(X, y)
        assert search.cv_results_["mean_test_score"].tolist() == expected
    assert tg.equal(tg.get_rng_state(), before)


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_default_scores_match_separate_fits_with_outliers(estimator_class):
    inputs, cv = np.where(X == 7.9, 1e3, X), KFold(4, shuffle=True, random_state=0)
    model = make_pipeline(FunctionTransformer(np.sqrt), estimator_class(random_state=0))
    settings = {"topologies": [(), (4,), (3, 3)], "cv": cv}
    for estimator in (model, model[-1]):
        results = TopologySearch(estimator, "grid", **settings).fit(inputs, y).cv_results_
        for params, score in zip(results["params"], results["mean_test_score"]):
            expected = cross_val_score(estimator.set_params(**params), inputs, y, cv=cv).mean()
            assert score == pytest.approx(expected, rel=1e-12)


def test_pipeline_is_fitted_per_fold():
    def collect_fold_weights(table):
        fold_weights = []

        def scoring(model, rows, target):
            if hasattr(model, "steps"):
                fold_weights.append((model[0].columns_[0]["scale"], model[-1].coefs_[0].tolist()))
            return 0.0

        model = make_pipeline(TablePreparer(), MLPRegressor(max_iter=5))
        settings = {"cv": KFold(2), "scoring": scoring, "n_jobs": 1, "param_grid": {"alpha": [1]}}
        search = TopologySearch(model, "grid", topologies=[3], **settings).fit(table, y)
        assert search.best_params_ == {
            "mlpregressor__hidden_layer_sizes": (3,),
            "mlpregressor__alpha": 1,
        }
        return fold_weights

    table = pd.DataFrame(X).assign(kind=["a", "b"] * 75)
    clean = collect_fold_weights(table)
    table.iloc[0, 0] = 1e9  # held out by the first fold
    with_outlier = collect_fold_weights(table)
    assert with_outlier[0] == clean[0] and with_outlier[-1] != clean[-1]


def test_sample_weight_applies_to_fits_and_scores():
    is_mislabeled = np.arange(150) % 4 == 0
    search = TopologySearch(MLPClassifier(), "grid", topologies=[()])
    assert (
        search.fit(X, (y + is_mislabeled) % 3, sample_weight=~is_mislabeled).expected_score_ > 0.88
    )


def test_failed_candidate_ranks_last_with_error():
    with pytest.warns(UserWarning, match="2 of 4 candidates failed"):
        search = run_fake_search(
            lambda model, fold: np.nan if model.units == 2 else 1 / (model.units - 4) - 5,
            topologies=WIDTHS,
        )
    results = search.cv_results_
    assert results["rank_test_score"].tolist() == [3, 3, 1, 2] and search.best_topology_ == (8,)
    assert "is nan" in results["error"][0] and "ZeroDivisionError" in results["error"][1]


def test_all_candidates_failing_raises_the_cause():
    with pytest.raises(ValueError, match="contains NaN"):
        TopologySearch(MLPClassifier()).fit(np.where(X > 7, np.nan, X), y)
    with pytest.raises(ValueError, match="continuous"):
        TopologySearch(MLPClassifier()).fit(X, np.linspace(0, 1, 150))


def test_expected_score_is_near_chance_on_random_labels():
    rng = np.random.default_rng(0)
    noise, labels = rng.normal(size=(60, 5)), np.arange(60) % 2
    topologies = [(width,) for width in range(1, 31)]
    search = TopologySearch(MLPClassifier(max_iter=3), "grid", topologies=topologies, n_jobs=1)
    search.fit(noise, labels)
    assert (
        abs(search.expected_score_ - 0.5) < 0.1 < search.cv_results_["mean_test_score"].max() - 0.5
    )
    with pytest.raises(AttributeError, match="expected_score_"):
        _ = search.best_score_


def test_singleton_class_warns_and_is_in_all_training_folds():
    labels = np.where(np.arange(150) == 0, "b-stray", np.array(["a", "c", "d"])[y])

    def count_probability_columns(model, rows, target):
        return model.predict_proba(rows).shape[1]

    search = TopologySearch(
        MLPClassifier(max_iter=5), "grid", topologies=[()], scoring=count_probability_columns
    )
    with pytest.warns(UserWarning, match="b-stray"):
        assert search.fit(X, labels).expected_score_ == 4


@pytest.mark.parametrize("thread_count", [1, 2])
def test_interrupt_keeps_finished_results(thread_count):
    def score(model, fold):
        if model.units == 16 and fold == 3 and not next(interrupt_counter):
            time.sleep(0.2)  # lets the other candidates finish
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
        return model.units

    interrupt_counter, handler = (
        itertools.count(),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        with pytest.warns(UserWarning, match="keeps its 3 results"):
            search = run_fake_search(score, topologies=WIDTHS, n_jobs=thread_count)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert search.stop_reason_ == "interrupted"
    assert search.best_estimator_.units == 8


def test_time_and_candidate_limits_stop_search(monkeypatch):
    def score(model, fold):
        clock[0] += 1
        return 0.5

    clock = [0]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    for seconds, finished in ((0, 1), (20, 2)):  # a candidate takes 8
        search = run_fake_search(score, max_time=seconds, n_jobs=1)
        assert (search.stop_reason_, len(search.cv_results_["params"])) == ("max_time", finished)
    search = run_fake_search(score, max_candidates=3)
    assert (search.stop_reason_, len(search.cv_results_["params"])) == ("max_candidates", 3)


def test_progress_bar_writes_to_stderr(capsys):
    run_fake_search(lambda model, fold: 0.5, topologies=WIDTHS, progress=True)
    assert "4 networks" in capsys.readouterr().err
    run_fake_search(lambda model, fold: 0.5, topologies=WIDTHS)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"estimator": TablePreparer()}, "one hidden_layer_sizes"),
        ({"topologies": [(0,)]}, "must be a list such as"),
        ({"param_grid": {"alpah": [1]}}, "cannot search 'alpah'"),
        ({"param_grid": {"activation": "tanh"}}, "must be a list or a distribution"),
    ],
)
def test_invalid_argument_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        TopologySearch(**{"estimator": MLPClassifier()} | settings).fit(X, y)


@pytest.mark.filterwarnings("ignore:R.2 score is not well-defined")
def test_single_row_fold_error_suggests_scoring():
    search = TopologySearch(MLPRegressor(), topologies=[()], cv=4)
    with pytest.raises(ValueError, match=r"tests one row.*neg_mean_squared_error"):
        search.fit(PLANE[:4], PLANE[:4, 0])
    assert search.set_params(scoring="neg_mean_squared_error").fit(PLANE[:4], PLANE[:4, 0])
