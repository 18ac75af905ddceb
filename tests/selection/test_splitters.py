import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris, make_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from tinygrad_mlp.estimators.folds import make_splits
from tinygrad_mlp.selection import Bootstrap, ClusterStratifiedKFold


@pytest.mark.parametrize("splitter_class", [Bootstrap, ClusterStratifiedKFold])
def test_splitter_is_valid_deterministic_cv(splitter_class):
    X, y = load_iris(return_X_y=True, as_frame=True)
    model, cv = LogisticRegression(max_iter=500), splitter_class(3, random_state=0)
    first, second = (cross_val_score(model, X, y, cv=cv).tolist() for _ in range(2))
    assert first == second and len(first) == 3 and min(first) > 0.88


def test_folds_are_stratified_by_cluster():
    centers = [[0, 0], [50, 0], [0, 50]]
    X, cluster = make_blobs([5, 20, 75], centers=centers, random_state=0)
    splits = list(ClusterStratifiedKFold(n_clusters=3, random_state=0).split(pd.DataFrame(X)))
    assert [np.bincount(cluster[test]).tolist() for _, test in splits] == [[1, 4, 15]] * 5
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(100))


def test_bootstrap_tests_on_out_of_bag_rows():
    splits = list(Bootstrap(random_state=0).split(np.zeros((500, 1))))
    for train, test in splits:
        assert len(train) == 500 and set(test) == set(range(500)) - set(train)
    assert np.mean([len(test) for _, test in splits]) / 500 == pytest.approx(1 / np.e, abs=0.01)


def test_groups_are_kept_together_or_rejected():
    X, groups = np.arange(120.0)[:, None], np.arange(120) % 30
    y = groups % 3
    integer_cv_splits = make_splits(5, X, y, groups, is_classification=True, seed=0)
    for train, test in [*Bootstrap(random_state=0).split(X, y, groups), *integer_cv_splits]:
        assert set(groups[train]).isdisjoint(groups[test])
    assert [np.bincount(y[test]).tolist() for _, test in integer_cv_splits] == [[8, 8, 8]] * 5
    with pytest.raises(ValueError, match="StratifiedGroupKFold"):
        next(ClusterStratifiedKFold().split(X, y, groups))


def test_integer_cv_trains_on_all_other_rows_and_tests_all_rows():
    y = np.repeat([0, 1, 2], [150, 148, 5])
    splits = make_splits(5, y[:, None], y, None, is_classification=True, seed=0)
    assert [(len(train) + len(test), sum(y[train] == 2)) for train, test in splits] == [
        (303, 4)
    ] * 5
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(303))


def test_too_few_rows_or_folds_raise():
    with pytest.raises(ValueError, match="2 or more"):
        ClusterStratifiedKFold(1)
    with pytest.raises(ValueError, match="3 rows cannot fill 5 folds"):
        next(ClusterStratifiedKFold().split([[0.5], [1], [2]]))
    with pytest.raises(ValueError, match="at least 2 rows"):
        next(Bootstrap().split([[0]]))
