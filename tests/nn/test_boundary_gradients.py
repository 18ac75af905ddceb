"""Values and derivatives match PyTorch at branch points and at the bounds of a clamp."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_matches_pytorch

BRANCH_POINTS = np.array([-2, -1, -0.5, 0, 0.5, 1, 2])
EPS = np.finfo(np.float64).eps


def make_function(source):
    return lambda lib, x: eval(
        source, {**vars(lib.distributions), **vars(lib.nn.functional), "x": x}
    )


@pytest.mark.parametrize(
    "source",
    [
        "huber_loss(x, x * 0, 'none')", "huber_loss(x * 0, x, 'none', 0.5)",
        "smooth_l1_loss(x, x * 0, reduction='none')", "smooth_l1_loss(x, x * 0, beta=0.5)",
        "smooth_l1_loss(x, x * 0, beta=0)", "l1_loss(x, x * 0)", "relu(x)", "leaky_relu(x, 0.2)",
        "softsign(x)", "logsigmoid(x)", "binary_cross_entropy_with_logits(x, x.sigmoid())",
    ],
)  # fmt: skip
def test_piecewise_function_at_branch_points(torch, source):
    assert_matches_pytorch(torch, make_function(source), BRANCH_POINTS, order=2)


@pytest.mark.parametrize(
    "source", ["softplus(x, 2, 1)", "prelu(x, x[-1:])", "elu(x, 0.5)", "selu(x)"]
)
def test_first_derivative_at_branch_points(torch, source):
    assert_matches_pytorch(torch, make_function(source), BRANCH_POINTS)


@pytest.mark.parametrize(
    "source",
    ["normalize(x, eps=5)", "normalize(x, 1, eps=7)", "cosine_similarity(x, x[-1:], eps=5)"],
)
def test_norm_below_at_and_above_eps(torch, source):
    assert_matches_pytorch(
        torch, make_function(source), np.array([[0, 0], [1, 2], [3, 4], [12.0, 5]])
    )


@pytest.mark.parametrize(
    "source",
    [
        "Bernoulli(x).logits", "Bernoulli(x).entropy()",
        "Bernoulli(x).log_prob(x.detach().round())",
        "Categorical(x[:, None] * x.new_tensor([1, -1]) + x.new_tensor([0, 1])).logits",
        "Categorical(x[:, None] * x.new_tensor([1, -1]) + x.new_tensor([0, 1])).entropy()",
    ],
)  # fmt: skip
def test_probabilities_at_clamp_bounds(torch, source):
    assert_matches_pytorch(
        torch, make_function(source), np.array([0, EPS / 2, EPS, 0.25, 1 - EPS, 1])
    )


@pytest.mark.parametrize("target", [0, 0.25, 1])
def test_bce_at_logarithm_and_denominator_bounds(torch, target):
    def compute_loss_and_gradient(lib):
        p = lib.tensor(np.array([0, np.exp(-100), 1e-12, 1 - 1e-12, 1]), requires_grad=True)
        loss = lib.nn.functional.binary_cross_entropy(p, lib.full_like(p, target), reduction="none")
        loss.sum().backward()
        return loss.tolist() + p.grad.tolist()

    assert compute_loss_and_gradient(tg) == pytest.approx(compute_loss_and_gradient(torch))


@pytest.mark.parametrize("name", ["huber_loss", "smooth_l1_loss"])
def test_loss_gradient_at_nan_and_infinity(torch, name):
    def compute_gradient(lib):
        x = lib.tensor([np.nan, np.inf, -np.inf], requires_grad=True)
        getattr(lib.nn.functional, name)(x, lib.zeros(3), reduction="sum").backward()
        return x.grad.tolist()

    np.testing.assert_array_equal(compute_gradient(tg), compute_gradient(torch))
