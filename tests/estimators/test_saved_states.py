"""States written by release 0.1.0 still load. Never regenerate the file."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.estimators import MLPClassifier, MLPRegressor, TablePreparer


@pytest.fixture
def saved():
    return tg.load(Path(__file__).parent / "data" / "states_v1.safetensors")


def test_version_1_preparer_gives_the_saved_matrix(saved):
    matrix = TablePreparer.from_state(saved["preparer"]).transform(pd.DataFrame(saved["table"]))
    np.testing.assert_allclose(matrix, saved["matrix"], atol=1e-9)


def test_version_1_classifier_gives_the_saved_probabilities(saved):
    model = MLPClassifier.from_state(saved["classifier"])
    assert (model.classes_.tolist(), model.n_iter_) == (["blue", "green", "red"], 5)
    actual = model.predict_proba(np.asarray(saved["matrix"]))
    np.testing.assert_allclose(actual, saved["probabilities"])


def test_version_1_regressor_gives_the_saved_predictions_and_resumes(saved):
    model, X = MLPRegressor.from_state(saved["regressor"]), np.asarray(saved["matrix"])
    np.testing.assert_allclose(model.predict(X), saved["predictions"])
    assert len(model.partial_fit(X, 100 + 10 * X[:, 0]).loss_curve_) == 6
