"""Layers and losses as plain functions of the primitives."""

# ruff: noqa: F401
from ...errors import make_missing_name_handler
from .activations import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    prelu,
    relu,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    softsign,
    tanh,
)
from .class_losses import cross_entropy, nll_loss
from .elementwise_losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from .extra_activations import (
    celu,
    glu,
    gumbel_softmax,
    hardsigmoid,
    hardswish,
    hardtanh,
    relu6,
    softmin,
)
from .extra_layers import bilinear, pad, rms_norm, scaled_dot_product_attention
from .layers import dropout, embedding, linear, one_hot
from .likelihood_losses import gaussian_nll_loss, poisson_nll_loss
from .normalization import batch_norm, cosine_similarity, layer_norm, normalize

__getattr__ = make_missing_name_handler(__name__)
