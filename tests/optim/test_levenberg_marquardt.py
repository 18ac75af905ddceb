"""Levenberg-Marquardt against the normal equations, in `fit` and in MLPRegressor."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import tinygrad_mlp as tg
from tinygrad_mlp import nn
from tinygrad_mlp.estimators import MLPRegressor
from tinygrad_mlp.nn.utils import parameters_to_vector
from tinygrad_mlp.optim import LevenbergMarquardt, gauss_newton


def compute_slopes(model, x):
    x = x.clone().requires_grad_()
    return tg.autograd.grad(model(x).sum(), x, create_graph=True)[0]


RESIDUALS = {
    "independent_rows": lambda model, x: model(x) - x,
    "shared_layers": lambda model, x: model(model(x)).sum(1),
    "coupled_rows": lambda model, x: model(x).cumsum(0),
    "transposed": lambda model, x: model(x[:2]).T,
    "derivative": compute_slopes,
    "parameter": lambda model, x: model[0].weight,
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_step_solves_the_damped_normal_equations(name, monkeypatch):
    monkeypatch.setattr(gauss_newton, "TILE_ELEMENT_COUNT", 70)
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)).double()
    x, params = tg.randn(7, 2).double(), list(model.parameters())
    residuals = RESIDUALS[name](model, x)
    weights = tg.rand(residuals.shape).double()
    rows = [
        tg.autograd.grad(r, params, None, True, materialize_grads=True) for r in residuals.ravel()
    ]
    jacobian = np.array([parameters_to_vector(row).numpy() for row in rows])
    weighted, origin = jacobian.T * weights.numpy().ravel(), parameters_to_vector(params).detach()
    matrix = weighted @ jacobian + (5 + 0.1) * np.eye(len(origin))
    gradient = weighted @ residuals.detach().numpy().ravel() + 0.1 * origin.numpy()
    expected = origin.numpy() - np.linalg.solve(matrix, gradient)

    optimizer = LevenbergMarquardt(params, damping=5, weight_decay=0.1)
    optimizer.step(lambda: (weights * RESIDUALS[name](model, x) ** 2).sum() / 2)
    np.testing.assert_allclose(parameters_to_vector(params).detach(), expected, 1e-9)
    assert optimizer.state_dict()["state"][0]["damping"] == 0.5


def test_fit_reaches_a_small_error():
    x = tg.rand(500, 2, dtype=tg.float64) * 2 - 1
    y = (3 * x[:, :1]).sin() * x[:, 1:]
    layers = nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 1)
    model = nn.Sequential(*layers).double()
    optimizer = LevenbergMarquardt(model.parameters())
    history = tg.fit(model, nn.MSELoss(), optimizer, x, y, epochs=300, batch_size=None)
    assert (np.diff(history.train_loss) <= 0).all()
    assert (model(x) - y).square().mean() < 1e-7


def test_failed_step_leaves_the_parameters_unchanged():
    x = tg.ones(1, requires_grad=True)
    LevenbergMarquardt([x]).step(lambda: (x + (x != 1) * 100).square().sum())
    assert x.item() == 1


def test_regressor_with_weights_and_a_penalty_matches_ridge():
    rng = np.random.default_rng(0)
    x, y, weight = rng.normal(size=(40, 3)), rng.normal(size=(40, 2)), rng.uniform(0, 3, 40)
    model = MLPRegressor(hidden_layer_sizes=(), solver="lm", alpha=7.0, scale=False, max_iter=99)
    expected = Ridge(alpha=7.0).fit(x, y, weight).predict(x)
    np.testing.assert_allclose(model.fit(x, y, weight).predict(x), expected, atol=1e-6)


def test_unsuitable_problems_are_rejected():
    x = tg.randn(20, 2).numpy()
    with pytest.raises(ValueError, match=r"limit is 5,000.*has 10,501.*lbfgs"):
        MLPRegressor(hidden_layer_sizes=(100, 100), solver="lm").fit(x, x[:, 0])
    with pytest.raises(ValueError, match="sum of squares"):
        MLPRegressor(loss="absolute_error", solver="lm").fit(x, x[:, 0])
    param = tg.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="weights >= 0"):
        LevenbergMarquardt([param]).step(lambda: -param.square().sum())
    with pytest.raises(TypeError, match="closure"):
        LevenbergMarquardt([param]).step()
