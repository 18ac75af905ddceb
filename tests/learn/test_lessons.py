"""Each lesson runs, saves its picture, and produces the results that it describes."""

import runpy
from pathlib import Path

import numpy as np
import pytest

LESSONS = Path(__file__).parents[2] / "examples" / "lessons"


def check_one_neuron(apply_threshold_unit, apply_tanh_neuron, x, y, **_):
    assert apply_threshold_unit(x).tolist() == apply_tanh_neuron(x).sign().tolist() == y.tolist()


def check_perceptron_adaline_adatron(margins, **_):
    assert margins["Adaline"] < 0 < margins["Perceptron"] < margins["Adatron"]


def check_regions(accuracies, **_):
    assert min(accuracies.values()) > 0.99


def check_batch_sizes(histories, **_):
    online, batches, full = (history.train_loss for history in histories.values())
    assert online[4] < batches[4] < full[4]
    assert np.mean(batches[-20:]) < np.mean(online[-20:])


def check_momentum_decay_rprop(final_losses, **_):
    assert final_losses["Rprop"] < final_losses["momentum"] < final_losses["gradient descent"]


def check_fit_and_growth(small_model, large_model, search, x, y, x_val, y_val, **_):
    assert small_model.score(x, y) < search.score(x, y) < large_model.score(x, y)
    assert (
        small_model.score(x_val, y_val)
        < large_model.score(x_val, y_val)
        < search.score(x_val, y_val)
    )


def check_posteriors(mean_absolute_error, mse, error_counts, **_):
    assert mean_absolute_error < 0.02
    assert mse[-1] < mse[0] and error_counts[-1] > error_counts[0]


def check_parabola(test_errors, **_):
    one_side, odd, with_a_constant, least_squares, deep, least_on_one_side, small_model = (
        test_errors
    )
    assert min(one_side, odd) > 500
    assert least_squares < with_a_constant < 50
    assert least_squares < deep and least_on_one_side < small_model


def check_preparing_data(recalls, **_):
    assert recalls["balanced"] > 2 * recalls[None]


def check_vanishing_gradients(ax, **_):
    sigmoid, _, relu = (line.get_ydata()[0] / line.get_ydata()[-1] for line in ax.lines)
    assert sigmoid < 1e-6 and 0.1 < relu < 10


@pytest.mark.parametrize("script", sorted(LESSONS.glob("*.py")), ids=lambda path: path.stem)
def test_lesson_results_match_its_claims(script, pyplot, tmp_path, monkeypatch):
    pytest.importorskip("sklearn")
    pytest.importorskip("pandas")
    monkeypatch.chdir(tmp_path)
    name = script.stem[3:]
    globals()[f"check_{name}"](**runpy.run_path(str(script), run_name="__main__"))
    assert (tmp_path / f"{name}.png").exists() or name == "preparing_data"
