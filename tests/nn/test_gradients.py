"""The functions of `nn.functional`, against finite differences."""

import pytest
from hypothesis import given, settings

import tinygrad_mlp as tg
from tests.ops.test_composites import pairs
from tinygrad_mlp.autograd import gradcheck, gradgradcheck
from tinygrad_mlp.nn import functional as F

CALLS = [
    "leaky_relu(x, 0.2)", "prelu(x, y[0])", "elu(x, 0.5)", "selu(x)", "gelu(x)", "gelu(x, 'tanh')",
    "silu(x)", "mish(x)", "logsigmoid(x)", "softplus(x, 2)", "softsign(x)", "normalize(x)",
    "cosine_similarity(x, y)", "layer_norm(x, x.shape[1:], y[0], y[-1], 0.1)",
    "batch_norm(x.T, None, None, y[:, 0], y[:, 1], True, eps=0.1)",
    "batch_norm(x, y[0].detach() * 0, tg.ones_like(y[0]), y[0], y[-1])",
    "embedding(tg.tensor([[1, 0], [1, 1]]), x.T)", "l1_loss(x, y)",
    "smooth_l1_loss(x, y, beta=0.7)", "huber_loss(x, y, 'sum', 0.7)",
    "kl_div(x, y.abs(), reduction='batchmean')", "kl_div(x, y, log_target=True)",
    "celu(x, 0.5)", "hardsigmoid(x)", "hardswish(x)", "softmin(x, 1)",
    "rms_norm(x, x.shape[1:], y[0])",
    "glu(tg.cat([x, y], 1))", "pad(x, (1, 1), 'reflect')", "bilinear(x, y, (x.T @ y)[None])",
    "scaled_dot_product_attention(x, y, y, is_causal=True)", "gaussian_nll_loss(x, y, x.exp())",
    "poisson_nll_loss(x, y.abs())",
    # PyTorch's own third derivative of this one is wrong, so it cannot be the reference.
    "tg.autograd.grad(layer_norm(x, x.shape[1:], eps=0.1), x, y, create_graph=True)",
]  # fmt: skip


@pytest.mark.parametrize("call", CALLS)
@settings(max_examples=4)
@given(pair=pairs())
def test_first_and_second_derivatives_match_finite_differences(call, pair):
    function = tg.enable_grad(eval(f"lambda x, y: {call}", {**vars(F), "tg": tg}))
    assert gradcheck(function, pair, atol=1e-6, rtol=1e-5)
    assert gradgradcheck(function, pair, atol=1e-6, rtol=1e-5)
