"""The linear, gradient boosting and trivial models that the network is compared with."""

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multioutput import MultiOutputRegressor
from threadpoolctl import threadpool_limits

from .splitting import Splitter

MAX_LINEAR_OUTPUTS = 50_000_000  # limit on rows times outputs
# Gradient boosting is a reference, and must cost less than the network.
MAX_BOOSTING_CELLS, MAX_BOOSTING_ROWS, MAX_BOOSTING_FEATURES = 600_000, 30_000, 1000
MAX_BOOSTING_OUTPUTS, MAX_BOOSTING_TREES = 26, 100


def predict_baselines(
    x: np.ndarray,
    y: np.ndarray,
    splitter: Splitter,
    x_test: np.ndarray,
    rng: np.random.Generator,
    notes: list[str],
) -> dict[str, np.ndarray]:
    """Fit each baseline on `x` and `y`, and return its probabilities or values for `x_test`.

    Samples are drawn with `splitter` and `rng`. A limit on gradient boosting is added to `notes`.
    """
    is_classification = y.dtype.kind != "f"
    output_count = int(y.max() + 1 if is_classification else y[0].size)
    linear = LogisticRegression(max_iter=300) if is_classification else Ridge()
    models = {"linear": (linear, MAX_LINEAR_OUTPUTS // output_count)}
    if output_count <= MAX_BOOSTING_OUTPUTS and x.shape[1] <= MAX_BOOSTING_FEATURES:
        trees_per_round = 1 if is_classification and output_count == 2 else output_count
        round_count = max(20, MAX_BOOSTING_TREES // trees_per_round)
        boosting = (
            HistGradientBoostingClassifier if is_classification else HistGradientBoostingRegressor
        )(
            max_iter=round_count,
            learning_rate=min(0.25, 8 / round_count),
            max_leaf_nodes=16,
            min_samples_leaf=int(np.clip(len(y) // 20, 1, 20)),
            l2_regularization=1.0,
            early_stopping=False,
            random_state=0,
        )
        row_limit = min(MAX_BOOSTING_ROWS, MAX_BOOSTING_CELLS // x.shape[1])
        models["boosting"] = MultiOutputRegressor(boosting) if y.ndim > 1 else boosting, row_limit
    else:
        notes.append(
            f"Gradient boosting was not compared: its limits are {MAX_BOOSTING_OUTPUTS} classes or "
            f"targets, and {MAX_BOOSTING_FEATURES:,} features."
        )
    models["trivial"] = DummyClassifier() if is_classification else DummyRegressor(), len(y)
    outputs = {}
    with threadpool_limits(1, "openmp"):  # small trees do not repay the threads' spin waits
        for name, (model, row_limit) in models.items():
            rows = splitter.sample_rows(row_limit, rng) if len(y) > 1.2 * row_limit else slice(None)
            if name == "boosting" and isinstance(rows, np.ndarray):
                notes.append(f"Gradient boosting used a sample of {len(rows):,} training rows.")
            model.fit(x[rows], y[rows])
            outputs[name] = (model.predict_proba if is_classification else model.predict)(x_test)
    return outputs
