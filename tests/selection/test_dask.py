"""A search on worker processes that the test starts, on loopback."""

import os

import joblib
import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.metrics import log_loss

from tinygrad_mlp.estimators import MLPClassifier
from tinygrad_mlp.selection import TopologySearch

distributed = pytest.importorskip("distributed")


def test_cluster_matches_local_results_after_worker_crash(tmp_path):
    parent_pid, crash_marker, worker_directory = (
        os.getpid(),
        tmp_path / "crash_marker",
        tmp_path / "workers",
    )
    worker_directory.mkdir()

    def scoring(model, X, y):
        if os.getpid() != parent_pid:
            (worker_directory / str(os.getpid())).touch()
            if model.hidden_layer_sizes == (4,) and crash_marker.exists():
                crash_marker.unlink()
                os._exit(1)  # the worker dies in the middle of its task
        return -log_loss(y, model.predict_proba(X))

    def run_search():
        model = MLPClassifier(dropout=0.1, batch_size=50, max_iter=30)
        search = TopologySearch(model, "grid", topologies=[(), 2, 4, 8], cv=3, scoring=scoring)
        table = search.fit(*load_iris(return_X_y=True)).cv_results_
        return {name: table[name] for name in table if name != "mean_fit_time"}, search.best_params_

    expected = run_search()
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        local_directory=str(tmp_path),
    )
    with cluster, distributed.Client(cluster), joblib.parallel_config("dask"):
        np.testing.assert_equal(run_search(), expected)
        assert list(worker_directory.iterdir())
        crash_marker.touch()
        np.testing.assert_equal(run_search(), expected)
        assert not crash_marker.exists()
