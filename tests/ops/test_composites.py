"""The functions built from the primitives: against finite differences, and on the engine."""

import inspect
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.compiler.differential import assert_engine_agrees
from tests.ops.cases import arrays, as_tensors
from tinygrad_mlp.autograd import gradcheck, gradgradcheck


def make_permutation(x):
    """A distinct index for each element of a row."""
    return x.detach().argsort(1)


def make_in_place_call(method, *args):
    return lambda x, y: getattr(x.clone(), method)(*(y if a == "y" else a for a in args))


UNARY = """reciprocal tan sinh cosh atanh atan asin acos ceil trunc nan_to_num prod median trace
diagonal diag tril triu ravel unbind diff norm var std abs neg sign floor round relu exp expm1 sin
cos tanh sigmoid erf square sum mean amax amin clone contiguous flatten squeeze t asinh
exp2 lgamma digamma diag_embed"""
POSITIVE = "sqrt rsqrt log log1p log2 log10 logit"
BINARY = """add sub mul div maximum minimum atan2 logaddexp remainder fmod floor_divide dist view_as
reshape_as expand_as type_as copysign"""
WITH_DIM = (
    "prod cumsum cumprod sort median flip unbind max min logsumexp softmax log_softmax unsqueeze"
    " logcumsumexp"
)
CALLS = {
    **{n: lambda x, y, n=n: getattr(x, n)() for n in UNARY.split()},
    **{n: lambda x, y, n=n: getattr(x.abs(), n)() for n in POSITIVE.split()},
    **{n: lambda x, y, n=n: getattr(x, n)(y) for n in BINARY.split()},
    **{f"{n}(1)": lambda x, y, n=n: getattr(x, n)(1) for n in WITH_DIM.split()},
    **{f"norm({p})": lambda x, y, p=p: x.norm(p, 0) for p in (1, 3, 0.5, -2, tg.inf, -tg.inf)},
    "linalg.norm": lambda x, y: tg.linalg.norm(x, 1),
    "acosh": lambda x, y: (x + 2).acosh(),
    "xlogy": lambda x, y: x.xlogy(y.abs()),
    "cummax": lambda x, y: x.cummax(1).values,
    "cummin": lambda x, y: x.cummin(0).values,
    "quantile": lambda x, y: x.quantile(0.3, 1),
    "cov": lambda x, y: x.cov(),
    "corrcoef": lambda x, y: x.corrcoef(),
    "mode": lambda x, y: x.mode(1).values,
    "trapezoid": lambda x, y: tg.trapezoid(x, y),
    "var_mean": lambda x, y: tg.var_mean(x, 1),
    "std_mean": lambda x, y: tg.std_mean(x, 1),
    "det": lambda x, y: (x @ y.T).det(),
    "logdet": lambda x, y: (x @ x.T + tg.eye(len(x))).logdet(),
    "inverse": lambda x, y: (x @ x.T + tg.eye(len(x))).inverse(),
    "take_along_dim": lambda x, y: x.take_along_dim(make_permutation(y)[:1], 1),
    "scatter_reduce": lambda x, y: x.scatter_reduce(1, make_permutation(x) // 2, y, "mean"),
    "addcmul": lambda x, y: x.addcmul(x, y, value=2),
    "addcdiv": lambda x, y: x.addcdiv(x, y, value=2),
    "addmm": lambda x, y: tg.addmm(x[:, 0], x, y.T, beta=2, alpha=3),
    "mm": lambda x, y: x.mm(y.T),
    "mv": lambda x, y: x.mv(y[0]),
    "bmm": lambda x, y: x[:, None].bmm(y[..., None]),
    "dot": lambda x, y: x[0].dot(y[0]),
    "outer": lambda x, y: x[0].outer(y[:, 0]),
    "einsum": lambda x, y: tg.einsum("ij,kj,k...->i...", x, y, x),
    "einsum(trace)": lambda x, y: tg.einsum("ii", x @ y.T),
    "cdist": lambda x, y: tg.cdist(x, y),
    "topk": lambda x, y: x.topk(2),
    "split": lambda x, y: x.split(2, 1),
    "chunk": lambda x, y: x.chunk(2, 1),
    "repeat": lambda x, y: x.repeat(2, 1, 2),
    "repeat_interleave": lambda x, y: x.repeat_interleave(2, 1),
    "roll": lambda x, y: x.roll((1, -1), (0, 1)),
    "index_select": lambda x, y: x.index_select(1, make_permutation(y)[0]),
    "index_add": lambda x, y: x.index_add(1, make_permutation(y)[0] // 2, y, alpha=2),
    "scatter": lambda x, y: x.scatter(1, make_permutation(x)[:, :1], y),
    "scatter_add": lambda x, y: x.scatter_add(1, make_permutation(x) // 2, y),
    "diag(vector)": lambda x, y: x[0].diag(-1),
    "meshgrid": lambda x, y: tg.meshgrid(x[0], y[:, 0], indexing="xy"),
    "pow": lambda x, y: x.abs().pow(y),
    "matmul": lambda x, y: (x[0].matmul(y.T), x[None].matmul(y.T), x[None].matmul(y[0])),
    "lerp": lambda x, y: x.lerp(y, x),
    "where": lambda x, y: x.where(y > 0, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 2),
    "clamp": lambda x, y: x.clamp(y - 1, y),
    "clamp_min": lambda x, y: x.clamp_min(y),
    "clamp_max": lambda x, y: x.clamp_max(y),
    "gather": lambda x, y: x.gather(1, make_permutation(y) // 2),
    "select": lambda x, y: x.select(1, -1),
    "narrow": lambda x, y: x.narrow(1, 1, 1),
    "reshape": lambda x, y: x.T.reshape(-1),
    "view": lambda x, y: x.view(-1),
    "unflatten": lambda x, y: x.unflatten(1, (1, -1)),
    "permute": lambda x, y: x[None].permute(2, 0, 1),
    "transpose": lambda x, y: x.transpose(0, 1),
    "expand": lambda x, y: x.expand(2, -1, -1),
    "broadcast_to": lambda x, y: x[0].broadcast_to(y.shape),
    "broadcast_tensors": lambda x, y: tg.broadcast_tensors(x[0], y[:, :1]),
    "sum_to_size": lambda x, y: x.sum_to_size(len(x), 1),
    "unfold": lambda x, y: x.unfold(1, 2, 1),
    "tile": lambda x, y: x.tile(2),
    "cat": lambda x, y: tg.cat([x, y], 1),
    "stack": lambda x, y: tg.stack([x, y], 1),
    "hstack": lambda x, y: tg.hstack([x, y]),
    "vstack": lambda x, y: tg.vstack([x, y[0]]),
    "column_stack": lambda x, y: tg.column_stack([x, y[:, 0]]),
    "cartesian_prod": lambda x, y: tg.cartesian_prod(x[0], y[0]),
    "vector_norm": lambda x, y: tg.linalg.vector_norm(x, 3, 1),
    "exp_": make_in_place_call("exp_"),
    "addcmul_": make_in_place_call("addcmul_", "y", "y"),
    "unsqueeze_": lambda x, y: x.clone().unsqueeze_(0).mul_(y),
    "masked_fill_": lambda x, y: x.clone().masked_fill_(y > 0, 2),
    "fill_diagonal_": make_in_place_call("fill_diagonal_", 2),
}
parametrize_calls = pytest.mark.parametrize("name", CALLS)


# Every other public function is named here, by the reason why it needs no check.
NO_GRADIENT = """all allclose any argmax argmin argsort argwhere bincount bool byte count_nonzero
detach eq equal ge gt histogram int isclose isfinite isinf isnan le logical_and logical_not
logical_or logical_xor long lt multinomial ne nonzero unique arange empty empty_like eye from_numpy
full full_like linspace logspace ones ones_like tensor zeros zeros_like new new_empty new_full
new_ones new_tensor new_zeros rand rand_like randint randint_like randn randn_like randperm
bucketize searchsorted from_dlpack histc"""
NO_TENSOR = """backward cuda dim element_size is_complex is_contiguous is_floating_point is_tensor
item ndimension nelement numel numpy register_hook retain_grad size stride tolist
set_default_tensor_type detect_anomaly is_anomaly_enabled is_grad_enabled set_printoptions data_ptr
result_type storage storage_offset set_default_dtype"""
INTERNAL = """convert_operand get_writable_array make_invalid_saved_tensor make_node
make_shape_error overwrite promote_operands read_array"""
CHECKED_BY_PYTORCHS_SAMPLES = "bernoulli normal masked_select"  # random, or of no fixed shape
CONVERSIONS = "as_tensor cpu double float pin_memory to type"  # the `copy` op, or nothing


def test_every_public_function_is_covered():
    module_prefixes = ("tinygrad_mlp.methods.",)
    module_prefixes += ("tinygrad_mlp.creation", "tinygrad_mlp.sampling", "tinygrad_mlp.functions")
    functions = [
        function
        for owner in (tg, tg.Tensor)
        for _, function in inspect.getmembers(owner, inspect.isfunction)
        if function.__module__.startswith(module_prefixes)
    ]
    # An alias counts under its first name, and an in-place form is a write of the plain one.
    names = {
        function.__name__
        for function in functions
        if "_" not in (function.__name__[0], function.__name__[-1])
    }
    listed = [*CALLS, NO_GRADIENT, NO_TENSOR, CHECKED_BY_PYTORCHS_SAMPLES, CONVERSIONS, INTERNAL]
    assert names - set(re.findall(r"\w+", " ".join(listed))) == set()


def sample_within_unit_interval(rng, shape):
    return rng.uniform(0.2, 0.8, shape) * rng.choice([-1, 1], shape)


@st.composite
def pairs(draw):
    shape = draw(st.integers(1, 2)), draw(st.integers(2, 3))
    return as_tensors(
        [draw(arrays(shape, sample_within_unit_interval, salt)) for salt in (0, 1)], True
    )


@parametrize_calls
@settings(max_examples=4)
@given(pair=pairs())
def test_first_and_second_derivatives_match_finite_differences(name, pair):
    assert gradcheck(CALLS[name], pair, atol=1e-6, rtol=1e-5)
    assert gradgradcheck(CALLS[name], pair, atol=1e-6, rtol=1e-5)


@parametrize_calls
def test_values_and_gradients_on_the_engine_follow_new_inputs(name):
    rng = np.random.default_rng(0)
    x, y = (
        tg.tensor(sample_within_unit_interval(rng, (4, 5))).float().requires_grad_() for _ in "xy"
    )

    def forward_and_backward():
        outs = CALLS[name](x + tg.rand(4, 5) / 10, y)
        outs = list(outs) if isinstance(outs, tuple) else [outs]
        total = sum((out * tg.rand(out.shape)).sum() for out in outs)
        return [*outs, *tg.autograd.grad(total, (x, y), materialize_grads=True)]

    assert_engine_agrees(forward_and_backward)


@pytest.mark.parametrize("name", ["unique", "nonzero", "bincount"])
def test_a_shape_that_depends_on_the_values_cannot_be_compiled(name):
    with pytest.raises(tg.TraceError, match=name):
        tg.compile(getattr(tg, name))(tg.tensor([1, 0, 1]))
