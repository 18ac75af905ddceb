"""Cases for tensor functions, layers and losses. Each times the forward and backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Call = Callable[..., Any]
Run = Callable[[], Any]

# `x` and `y` are square float32 matrices in (0.1, 0.9), and each row of `index` is a permutation.
_UNARY_NAMES = """abs neg acos asin atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p
log2 logit nan_to_num reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc
isnan isfinite sum mean prod var std norm median max tril trace diag diff nonzero"""
_BINARY_NAMES = (
    """add sub mul div pow maximum minimum atan2 remainder fmod logaddexp isclose mm dist lt"""
)
_DIM_OP_NAMES = """sum mean prod var max amin argmax logsumexp softmax log_softmax cumsum cumprod
sort argsort median flip unbind"""
OPS: dict[str, Call] = {
    **{
        name: lambda library, x, y, index, name=name: getattr(x, name)()
        for name in _UNARY_NAMES.split()
    },
    **{
        name: lambda library, x, y, index, name=name: getattr(x, name)(y)
        for name in _BINARY_NAMES.split()
    },
    **{
        f"{name}(1)": lambda library, x, y, index, name=name: getattr(x, name)(1)
        for name in _DIM_OP_NAMES.split()
    },
    # PyTorch has no gradient.
    "floor_divide": lambda library, x, y, index: x.detach() // y.detach(),
    "x**3": lambda library, x, y, index: (x - 0.5) ** 3,
    "norm(3)": lambda library, x, y, index: x.norm(3, 1),
    "unique": lambda library, x, y, index: x.detach().unique(),
    "clamp": lambda library, x, y, index: x.clamp(0.3, 0.7),
    "masked_fill": lambda library, x, y, index: x.masked_fill(y > 0.5, 0),
    "lerp": lambda library, x, y, index: x.lerp(y, 0.3),
    "x[rows]": lambda library, x, y, index: x[index[0]],
    "x[:, 1:]": lambda library, x, y, index: x[:, 1:],
    "x[0] += y": lambda library, x, y, index: x.clone()[0].add_(y[0]),
    "T.reshape": lambda library, x, y, index: x.T.reshape(-1),
    "where": lambda library, x, y, index: library.where(x > 0.5, x, y),
    "addcmul": lambda library, x, y, index: x.addcmul(x, y, value=2),
    "addcdiv": lambda library, x, y, index: x.addcdiv(x, y, value=2),
    "addmm": lambda library, x, y, index: library.addmm(x[0], x, y),
    "mv": lambda library, x, y, index: x.mv(y[0]),
    "dot": lambda library, x, y, index: x.flatten().dot(y.flatten()),
    "outer": lambda library, x, y, index: x[0].outer(y[0]),
    "bmm": lambda library, x, y, index: x.view(4, -1, len(x)).bmm(y.view(4, len(x), -1)),
    "einsum": lambda library, x, y, index: library.einsum("ij,kj->ik", x, y),
    "cdist": lambda library, x, y, index: library.cdist(x[:, :8], y[:, :8]),
    "topk": lambda library, x, y, index: x.topk(5),
    "cat": lambda library, x, y, index: library.cat([x, y], 1),
    "stack": lambda library, x, y, index: library.stack([x, y]),
    "chunk": lambda library, x, y, index: x.chunk(2, 1),
    "stack(unbind)": lambda library, x, y, index: library.stack(x.unbind()),
    "repeat": lambda library, x, y, index: x.repeat(2, 1),
    "repeat_interleave": lambda library, x, y, index: x.repeat_interleave(2, 0),
    "roll": lambda library, x, y, index: x.roll(3, 1),
    "gather": lambda library, x, y, index: x.gather(1, index),
    "scatter": lambda library, x, y, index: x.scatter(1, index, y),
    "scatter_add": lambda library, x, y, index: x.scatter_add(1, index, y),
    "index_select": lambda library, x, y, index: x.index_select(0, index[0]),
    "index_add": lambda library, x, y, index: x.index_add(0, index[0], y),
    "masked_select": lambda library, x, y, index: x.masked_select(y > 0.5),
}
# No gradient flows through these.
IDIOMS: dict[str, Call] = {
    "accuracy": lambda library, x, y, index: (library.max(x.data, 1)[1] == index[0]).sum(),
    "masks": lambda library, x, y, index: (x > 0.5) & ~(y > 0.5),
    "clamp(data)": lambda library, x, y, index: x.data.clamp(0.3, 0.7),
    "stack(rows)": lambda library, x, y, index: library.stack([index[0]] * len(index)),
    "x[0] = 1": lambda library, x, y, index: x.data.__setitem__(0, 1) or index,
    "one_hot": lambda library, x, y, index: library.nn.functional.one_hot(index[0], len(index)),
    "zeros_like": lambda library, x, y, index: library.zeros_like(x),
}
SAMPLING_OPS: dict[str, Call] = {
    "rand": lambda library, x, y, index: library.rand(x.shape),
    "randn": lambda library, x, y, index: library.randn(x.shape),
    "randn_like": lambda library, x, y, index: library.randn_like(x),
    "randn(float64)": lambda library, x, y, index: library.randn(x.shape, dtype=library.float64),
    "randint": lambda library, x, y, index: library.randint(10, x.shape),
    "randint(2**40)": lambda library, x, y, index: library.randint(2**40, x.shape),
    "randperm": lambda library, x, y, index: library.randperm(x.numel()),
    "uniform_": lambda library, x, y, index: library.empty(x.shape).uniform_(-1, 1),
    "normal_": lambda library, x, y, index: library.empty(x.shape).normal_(1, 2),
    "normal": lambda library, x, y, index: library.normal(x.detach(), y.detach()),
    "bernoulli": lambda library, x, y, index: x.detach().bernoulli(),
    "bernoulli_": lambda library, x, y, index: library.empty(x.shape).bernoulli_(0.3),
    "multinomial(1)": lambda library, x, y, index: x.detach().multinomial(1),
    "multinomial(size)": lambda library, x, y, index: x.detach().multinomial(len(x), True),
}
DISTRIBUTIONS: dict[str, Call] = {
    "Normal": lambda library, x, y, index: _compute_policy_terms(
        library.distributions.Normal(x, y)
    ),
    "Normal.rsample": lambda library, x, y, index: library.distributions.Normal(x, y).rsample(),
    "Uniform.rsample": lambda library, x, y, index: library.distributions.Uniform(
        x, y + 1
    ).rsample(),
    "Bernoulli": lambda library, x, y, index: _compute_policy_terms(
        library.distributions.Bernoulli(logits=x)
    ),
    "Categorical": lambda library, x, y, index: _compute_policy_terms(
        library.distributions.Categorical(logits=x)
    ),
    "Categorical(probs)": lambda library, x, y, index: _compute_policy_terms(
        library.distributions.Categorical(x)
    ),
    "kl_divergence": lambda library, x, y, index: library.distributions.kl_divergence(
        library.distributions.Normal(x, y), library.distributions.Normal(0.0, 1.0)
    ),
}

_DEFAULT_LAYER_NAMES = """ReLU LeakyReLU PReLU ELU SELU GELU SiLU Mish Softplus Softsign LogSigmoid
Sigmoid Tanh Dropout Flatten"""
LAYERS: dict[str, Call] = {
    **{
        name: lambda nn, size, name=name: getattr(nn, name)()
        for name in _DEFAULT_LAYER_NAMES.split()
    },
    "GELU(tanh)": lambda nn, size: nn.GELU("tanh"),
    "Softmax": lambda nn, size: nn.Softmax(1),
    "LogSoftmax": lambda nn, size: nn.LogSoftmax(1),
    "Linear": lambda nn, size: nn.Linear(size, size),
    "LayerNorm": lambda nn, size: nn.LayerNorm(size),
    "BatchNorm1d": lambda nn, size: nn.BatchNorm1d(size),
    "BatchNorm1d.eval": lambda nn, size: nn.BatchNorm1d(size).eval(),
    "Embedding": lambda nn, size: nn.Embedding(size, size),
}
LOSSES = """MSELoss L1Loss SmoothL1Loss HuberLoss BCELoss BCEWithLogitsLoss KLDivLoss NLLLoss
CrossEntropyLoss"""


def _compute_policy_terms(distribution: Any) -> Any:
    """Compute the terms of a policy-gradient loss from `distribution`."""
    return distribution.log_prob(distribution.sample()) + distribution.entropy()


def _make_inputs(library: Any, size: int) -> tuple[Any, Any, Any]:
    rng = np.random.default_rng(0)
    values = rng.random((2, size, size), "f4") * 0.8 + 0.1
    x, y = (library.tensor(array, requires_grad=True) for array in values)
    return x, y, library.tensor(np.tile(rng.permutation(size), (size, 1)))


def _make_forward_backward(library: Any, size: int, forward: Run, leaves: list[Any]) -> Run:
    """Return a function that runs `forward` and the backward pass.

    For `size` <= 100 the output is summed, like a loss, so that the cached backward pass applies.
    """
    output_grads: list[Any] = []

    def run() -> None:
        for leaf in leaves:
            leaf.grad = None
        out = forward()
        out = out[0] if isinstance(out, tuple) else out
        if not out.requires_grad:
            return
        if out.ndim and size <= 100:
            out = out.sum()
        elif out.ndim and not output_grads:
            output_grads.append(library.ones_like(out))
        out.backward(*output_grads)

    return run


def make_function_case(call: Call, library: Any, size: int) -> Run:
    x, y, index = _make_inputs(library, size)
    return _make_forward_backward(library, size, lambda: call(library, x, y, index), [x, y])


def make_layer_case(factory: Call, library: Any, size: int) -> Run:
    module, (x, _, index) = factory(library.nn, size), _make_inputs(library, size)
    x = (x.detach() * 10 - 5).requires_grad_()
    layer_input = index[0] if isinstance(module, library.nn.Embedding) else x
    return _make_forward_backward(
        library, size, lambda: module(layer_input), [x, *module.parameters()]
    )


def make_loss_case(name: str, library: Any, size: int) -> Run:
    module = getattr(library.nn, name)(reduction="batchmean" if name == "KLDivLoss" else "mean")
    x, y, index = _make_inputs(library, size)
    target = index[0] if name in ("NLLLoss", "CrossEntropyLoss") else y.detach()
    return _make_forward_backward(library, size, lambda: module(x, target), [x])


GROUPS = {
    "ops": {name: partial(make_function_case, call) for name, call in OPS.items()},
    "idioms": {name: partial(make_function_case, call) for name, call in IDIOMS.items()},
    "sampling": {name: partial(make_function_case, call) for name, call in SAMPLING_OPS.items()},
    "distributions": {
        name: partial(make_function_case, call) for name, call in DISTRIBUTIONS.items()
    },
    "layers": {name: partial(make_layer_case, factory) for name, factory in LAYERS.items()},
    "losses": {name: partial(make_loss_case, name) for name in LOSSES.split()},
}
