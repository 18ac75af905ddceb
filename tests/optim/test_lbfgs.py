import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_tensors_close, values
from tinygrad_mlp import nn, optim


def run_lbfgs(lib, objective, seed, step_count, **options):
    """Return every evaluated point followed by the final point, and the iteration count."""
    x, unused = (lib.tensor(values(n, seed=seed), requires_grad=True) for n in (4, 2))
    optimizer, path = lib.optim.LBFGS([x, unused], **options), []

    def closure():
        optimizer.zero_grad()
        path.append(x.detach().clone())
        loss = objective(x)
        loss.backward()
        return loss

    for _ in range(step_count):
        optimizer.step(closure)
    return lib.stack([*path, x.detach()]), optimizer.state[x]["n_iter"]


def compute_rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "objective", [compute_rosenbrock, lambda x: (x * x + (3 * x).sin()).sum() / 99]
)
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1, "max_iter": 4},
        {"line_search_fn": "strong_wolfe", "max_iter": 7, "history_size": 3},
        {"line_search_fn": "strong_wolfe", "max_iter": 2, "lr": 30},
        {"line_search_fn": "strong_wolfe", "max_eval": 9, "lr": 1e-3},
    ],
)
def test_evaluation_points_match_pytorch(torch, objective, options, seed):
    actual, expected = (run_lbfgs(lib, objective, seed, 3, **options) for lib in (tg, torch))
    assert_tensors_close(actual[0], expected[0], rtol=1e-6, atol=1e-6)
    assert actual[1] == expected[1]


@pytest.mark.parametrize("line_search_fn", [None, "strong_wolfe"])
def test_maximize_matches_pytorch(torch, line_search_fn):
    options = {"lr": 0.1, "max_iter": 4, "line_search_fn": line_search_fn, "maximize": True}
    actual, expected = (
        run_lbfgs(lib, lambda x: -compute_rosenbrock(x), 0, 3, **options) for lib in (tg, torch)
    )
    assert_tensors_close(actual[0], expected[0], rtol=1e-6, atol=1e-6)
    assert actual[1] == expected[1]


def test_converges_on_rosenbrock_function():
    path, _ = run_lbfgs(tg, compute_rosenbrock, 1, 1, max_iter=200, line_search_fn="strong_wolfe")
    assert path[-1].tolist() == pytest.approx([1] * 4, abs=1e-4)


@pytest.mark.filterwarnings("error")
def test_fit_runs_eagerly_without_warning():
    x, model = tg.randn(20, 2), nn.Linear(2, 1)
    y = x @ tg.tensor([[2.0], [-3.0]])
    history = tg.fit(model, nn.MSELoss(), optim.LBFGS(model.parameters()), x, y, epochs=2)
    assert not history.compiled
    assert model.weight[0].tolist() == pytest.approx([2, -3], abs=1e-3)


def test_invalid_usage_is_reported():
    a, b = tg.ones(1, requires_grad=True), tg.ones(1, requires_grad=True)
    with pytest.raises(TypeError, match="needs a closure"):
        optim.LBFGS([a]).step()
    with pytest.raises(ValueError, match="one group"):
        optim.LBFGS([{"params": a}, {"params": b}])
    with pytest.raises(ValueError, match="strong_wolfe"):
        optim.LBFGS([a], line_search_fn="wolfe")
