"""Compare the estimators' times with scikit-learn's.

    python -m bench.estimators [fit] [search] [predict] [neurons] [--datasets NAME...]

Times are medians after warm-up, or a single long run. Both libraries get the same standardized
float64 arrays, settings and epoch count. scikit-learn runs at its fastest thread setting. A new
shape, and every topology of a search, includes tracing and compilation. A fit has 60 epochs, and
one in a search has 200. The search omits digits, which takes minutes, unless --datasets names it.
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import numpy as np
from sklearn import datasets, linear_model, neural_network, svm
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

from tinygrad_mlp import estimators
from tinygrad_mlp.estimators.adatron import MAX_KERNEL_ROW_COUNT
from tinygrad_mlp.execution.trace_cache import clear_trace_cache
from tinygrad_mlp.runtime.program_cache import clear_program_cache
from tinygrad_mlp.selection import TopologySearch

from .workers import CORE_COUNT

DATASET_NAMES = ["wine", "breast_cancer", "digits"]
BATCH_SIZES = (200, 32)
# scikit-learn's defaults where tinygrad_mlp's differ, with early stopping disabled in both.
SHARED_SETTINGS = {"alpha": 1e-4, "learning_rate_init": 1e-3, "n_iter_no_change": np.inf}
TOPOLOGIES = [(4,), (8,), (16,), (32,), (64,), (8, 8), (16, 16), (32, 32)]
NEURON_ROW_COUNTS = (30, 200, 3000, 20_000)
type Timings = Iterator[tuple[str, float, float]]  # a name, and each library's seconds


def load_dataset(name: str) -> tuple[np.ndarray, np.ndarray]:
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return scale(X), y


def make_estimator_pair(**settings: Any) -> list[Any]:
    """Return the MLPClassifiers of tinygrad_mlp and scikit-learn."""
    settings = {"max_iter": 60, "random_state": 0, **SHARED_SETTINGS, **settings}
    return [library.MLPClassifier(**settings) for library in (estimators, neural_network)]


def fit_with_empty_cache(estimator: Any, X: np.ndarray, y: np.ndarray) -> None:
    clear_trace_cache()
    clear_program_cache()
    estimator.fit(X, y)


def measure_seconds(run: Callable[[], object]) -> float:
    """Return the median time of `run` over 0.2 s. The first call is a warm-up unless it is slow."""
    times: list[float] = []
    while sum(times) < 0.2 or (len(times) < 4 and times[0] < 0.5):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return median(times[1:] or times)


def measure_best_seconds(run: Callable[[], object]) -> float:
    timings = []
    for threads in (CORE_COUNT, 1):  # 1 last, so no BLAS thread is left spin-waiting
        with threadpool_limits(threads):
            timings.append(measure_seconds(run))
    return min(timings)


def print_comparison(title: str, timings: Timings) -> None:
    print(f"\n| {title} | tinygrad_mlp, ms | scikit-learn, ms | ratio |\n|---|---|---|---|")
    ratios = []
    for name, candidate, baseline in timings:
        ratios.append(baseline / candidate)
        print(
            f"| {name} | {candidate * 1e3:.4g} | {baseline * 1e3:.4g} | {ratios[-1]:.1f} |",
            flush=True,
        )
    print(f"\nGeometric mean {geometric_mean(ratios):.1f}x.")


def time_fits(names: list[str], is_new_shape: bool, peer_seconds: dict[str, float]) -> Timings:
    for name, batch_size in itertools.product(names, BATCH_SIZES):
        X, y = load_dataset(name)
        candidate, baseline = make_estimator_pair(batch_size=batch_size)
        candidate.fit(X, y)  # warm-up: compiles the kernels
        fit = partial(fit_with_empty_cache, candidate) if is_new_shape else candidate.fit
        seconds, label = measure_seconds(partial(fit, X, y)), f"{name}, batch {batch_size}"
        if label not in peer_seconds:
            peer_seconds[label] = measure_best_seconds(partial(baseline.fit, X, y))
            assert candidate.n_iter_ == baseline.n_iter_
            assert candidate.score(X, y) > baseline.score(X, y) - 0.1
        yield label, seconds, peer_seconds[label]


def time_searches(names: list[str]) -> Timings:
    options = {"cv": KFold(5, shuffle=True, random_state=0), "n_jobs": CORE_COUNT}
    for name, batch_size in itertools.product(names, BATCH_SIZES):
        X, y = load_dataset(name)
        candidate, baseline = make_estimator_pair(batch_size=batch_size, max_iter=200)
        searches = (
            TopologySearch(candidate, "grid", topologies=TOPOLOGIES, progress=False, **options),
            GridSearchCV(baseline, {"hidden_layer_sizes": TOPOLOGIES}, **options),
        )
        searches[0].fit(X, y)
        cross_val_score(make_estimator_pair(max_iter=1)[1], X, y, **options)  # starts its workers
        times = [
            measure_seconds(partial(fit_with_empty_cache, search, X, y)) for search in searches
        ]
        yield f"{name}, batch {batch_size}", times[0], times[1]


def time_predictions(names: list[str]) -> Timings:
    for name in names:
        X, y = load_dataset(name)
        candidate, baseline = (model.fit(X, y) for model in make_estimator_pair(max_iter=5))
        for row_count in (1, 1000, 100_000):
            rows = X[np.arange(row_count) % len(X)]
            seconds = measure_seconds(partial(candidate.predict, rows))
            peer_seconds = measure_best_seconds(partial(baseline.predict, rows))
            yield f"{name}, {row_count:,} rows", seconds, peer_seconds


def time_single_neurons() -> Timings:
    """Time each single neuron and its closest peer on overlapping classes, with their defaults."""
    peers = {
        "Perceptron": (estimators.Perceptron(), linear_model.Perceptron()),
        "Adaline": (estimators.Adaline(), linear_model.SGDClassifier("squared_error")),
        "Adatron": (estimators.Adatron(), svm.LinearSVC(loss="hinge")),
        "Adatron, rbf": (estimators.Adatron("rbf"), svm.SVC()),
    }
    for (name, (candidate, baseline)), row_count in itertools.product(
        peers.items(), NEURON_ROW_COUNTS
    ):
        if "rbf" in name and row_count > MAX_KERNEL_ROW_COUNT:
            continue
        X, y = datasets.make_classification(row_count, random_state=0)
        candidate.fit(X, y)
        seconds = measure_seconds(partial(candidate.fit, X, y))
        yield (
            f"{name}, {row_count:,} rows",
            seconds,
            measure_best_seconds(partial(baseline.fit, X, y)),
        )


def main(arguments: list[str] | None = None) -> None:
    section_names = ["fit", "search", "predict", "neurons"]
    parser = argparse.ArgumentParser(prog="python -m bench.estimators", description=__doc__)
    parser.add_argument("sections", nargs="*", choices=section_names)
    parser.add_argument("--datasets", nargs="*", choices=DATASET_NAMES)
    options = parser.parse_args(arguments)
    sections, names = options.sections or section_names, options.datasets or DATASET_NAMES
    with warnings.catch_warnings(action="ignore"):  # scikit-learn's ConvergenceWarning
        if "fit" in sections:
            peer_seconds: dict[str, float] = {}
            print_comparison("fit, a new shape", time_fits(names, True, peer_seconds))
            print_comparison("fit, a repeated shape", time_fits(names, False, peer_seconds))
        if "search" in sections:
            print_comparison("search", time_searches(options.datasets or names[:2]))
        if "predict" in sections:
            print_comparison("predict", time_predictions(names))
        if "neurons" in sections:
            print_comparison("single neurons", time_single_neurons())


if __name__ == "__main__":
    main()
