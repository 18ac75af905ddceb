"""Vector functions against a higher precision, and every kernel at every vector width."""

import math

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.compiler.differential import assert_engine_agrees
from tinygrad_mlp.kernels import instruction
from tinygrad_mlp.nn import functional as F

REFERENCE_FUNCTIONS = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": lambda x: np.array([math.erf(value) for value in x]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "floor": np.floor,
    "round": np.rint,
}


def sample_full_range(dtype):
    """Return values of every magnitude, dense samples of typical ranges, and special values."""
    rng, float_info = np.random.default_rng(0), np.finfo(dtype)
    bits = rng.integers(0, 256, 40_000 * float_info.dtype.itemsize, np.uint8).view(dtype)
    typical = [rng.uniform(-size, size, 20_000) for size in (1, 6, 110, 760, 1e6)]
    half_pi_multiples = np.arange(1, 5000) * (np.pi / 2)
    special_values = [
        0,
        0.5,
        1,
        np.inf,
        np.nan,
        float_info.max,
        float_info.tiny,
        float_info.smallest_subnormal,
    ]
    parts = [
        bits,
        *typical,
        half_pi_multiples,
        1 + np.arange(-50, 50) * float_info.eps,
        special_values,
        np.negative(special_values),
    ]
    return np.concatenate([np.asarray(part, dtype) for part in parts])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", REFERENCE_FUNCTIONS)
def test_error_is_within_four_ulp(name, dtype):
    x = sample_full_range(dtype)
    actual = tg.compile(lambda x: getattr(x, name)())(tg.from_numpy(x)).numpy()
    with np.errstate(all="ignore"):
        reference = REFERENCE_FUNCTIONS[name](
            x.astype(np.float64 if dtype == "float32" else np.longdouble)
        )
        rounded = reference.astype(dtype)
        ulps = np.abs(actual - reference) / np.spacing(np.abs(rounded))
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    if name == "sigmoid":  # eagerly too, a denormal result is 1 / infinity
        finite &= rounded >= np.finfo(dtype).tiny
    worst = np.argmax(np.where(finite, np.nan_to_num(ulps, nan=np.inf), 0))
    assert ulps[worst] <= 4, f"{name}({x[worst]!r}) is {actual[worst]!r}, not {reference[worst]!r}"


def test_nan_and_infinity_propagate_as_in_eager_mode():
    special = tg.tensor([0.0, 1.0, -1.0, math.inf, -math.inf, math.nan])

    def apply_ops(a, b):
        pairs = [a.maximum(b), a.minimum(b), a < b, a <= b, a == b, a != b, a / b, a**b]
        grid = a + b
        return [
            *pairs,
            a.relu(),
            a.sign(),
            a.clamp(0, 1),
            grid.amax(0),
            grid.amax(1),
            grid.argmax(1),
        ]

    assert_engine_agrees(apply_ops, special.unsqueeze(1), special)


@pytest.mark.parametrize(
    ("vector_bytes", "dtype"),
    [(16, tg.float32), (32, tg.float32), (64, tg.float32), (16, tg.float64)],
)
def test_every_vector_width_matches_eager(vector_bytes, dtype, monkeypatch):
    monkeypatch.setattr(instruction, "get_vector_bytes", lambda: vector_bytes)
    shapes = [(1, 9, 21), (3, 40, 5), (19, 1, 2), (37, 18, 70), (70, 300, 150), (1100, 5, 3)]
    for row_count, input_count, output_count in shapes:
        sizes = (row_count, input_count), (output_count, input_count), (output_count,)
        leaves = [tg.randn(size, dtype=dtype, requires_grad=True) for size in sizes]

        def compute_loss_and_grads(labels, leaves=leaves):
            h = F.linear(*leaves) * 0.1
            h = h.tanh() + h.erf() * h.cos() + (h.sigmoid() + 1).log1p() - h.amax(0)
            loss = F.cross_entropy(F.dropout(h, 0.2), labels)
            return [loss, h, *tg.autograd.grad(loss, leaves)]

        assert_engine_agrees(
            compute_loss_and_grads, tg.randint(output_count, (row_count,)), scale=5
        )
