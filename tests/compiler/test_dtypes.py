"""Every primitive op, on every dtype at its extreme values, gives eager's result when compiled."""

import contextlib
import math

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.compiler.graphs import run_natively
from tinygrad_mlp import ops
from tinygrad_mlp.compiler import lowering
from tinygrad_mlp.compiler.structure import ElementType
from tinygrad_mlp.core import OpKind

DTYPES = [np.dtype(name) for name in ("bool", "uint8", "int32", "int64", "float32", "float64")]
INTEGERS = [0, 1, -1, 2, 3, 127, 128, 255, 256, 300, 2**24 + 1, -(2**31) - 1, 2**53 + 1]
FLOATS = [0.0, -0.0, 0.5, -0.5, 1.5, -1.5, 2.5, -2.0, -3.0, 4.0, 1e20, 1e-20, 1e300]
FLOATS += [math.inf, -math.inf, math.nan]
SCALARS = [False, True, *INTEGERS, 2**60 + 2**36 + 1, 2**64, *FLOATS]

ELEMENTWISE_OPS = [op for op in ops.PRIMITIVES if op.kind is OpKind.ELEMENTWISE]
BINARY_OPS = [
    *(ops.add, ops.sub, ops.mul, ops.div, ops.pow, ops.maximum, ops.minimum),
    *(ops.eq, ops.ne, ops.lt, ops.le, ops.atan2, ops.floor_divide, ops.fmod, ops.remainder),
]
UNARY_OPS = [
    op
    for op in ELEMENTWISE_OPS
    if op not in (*BINARY_OPS, ops.where, ops.copy, ops.bitwise, ops.check_range)
]
# IEEE 754 leaves the sign of their zeros open, or it depends on the order of a sum.
UNSIGNED_ZERO_OPS = {ops.maximum, ops.minimum, ops.relu, ops.amax, ops.sum, ops.matmul, ops.linear}


def make_extreme_values(dtype):
    if dtype.kind == "b":
        return tg.tensor([False, True, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        values = [info.min, info.max, info.tiny, info.smallest_subnormal, *INTEGERS, *FLOATS]
    else:
        info = np.iinfo(dtype)
        values = [info.min, info.max, *(n for n in INTEGERS if info.min <= n <= info.max)]
    with np.errstate(over="ignore"):
        return tg.from_numpy(np.array(values, dtype))


def generate_elementwise_cases(x):
    """Yield `(op, inputs, options)` for the vector `x` of extreme values."""
    column, mask = x.unsqueeze(1), tg.arange(len(x)) % 2 == 0
    for op in UNARY_OPS:
        yield op, [x], {}
    for op in BINARY_OPS:
        yield op, [column, x], {}
        yield op, [x, x], {}
    for op in (ops.floor_divide, ops.fmod, ops.remainder, ops.pow):
        yield op, [x, tg.full(x.shape, 3).to(x.dtype)], {}  # integers reject other operands
    yield ops.where, [mask, column, x], {}
    yield ops.bitwise, [column, x], {"name": "xor"}
    for dtype in DTYPES:
        yield ops.copy, [x], {"dtype": dtype}
        other = make_extreme_values(dtype)
        for op in (ops.add, ops.lt, ops.eq, ops.maximum):
            yield op, [column, other], {}
        yield ops.where, [mask.unsqueeze(1), column, other], {}
        yield ops.cat, [x, other], {"dim": 0}
        yield ops.with_slice, [x, other[1:3]], {"key": (slice(0, 2), ...)}


def generate_scalar_cases(x):
    mask = tg.arange(len(x)) % 2 == 0
    for scalar in SCALARS:
        for op in BINARY_OPS:
            if op.name in ("atan2", "floor_divide", "fmod", "remainder") and scalar not in (3, 2.5):
                continue  # these have no kernel
            yield op, [x, scalar], {}
            yield op, [scalar, x], {}
        yield ops.where, [mask, x, scalar], {}
        yield ops.full, [], {"shape": (2,), "value": scalar, "dtype": x.array.dtype}
    for first, second in ((2, 0.25), (0.25, 2), (2, 3), (1e-20, 2)):
        yield ops.mul, [x * first, second], {}


def generate_structural_cases(x):
    count, indices = len(x), tg.arange(len(x)).flip(0)
    # Reductions of two elements do not depend on the order of evaluation.
    pairs = tg.stack([x.unsqueeze(1).expand(count, count), x.expand(count, count)], -1)
    padded = tg.stack([x, tg.zeros_like(x)], 1)
    for source in (pairs, pairs == x[1], x.unsqueeze(1).expand(count, 2)):
        for op in (ops.sum, ops.amax):
            yield op, [source], {"dims": (source.ndim - 1,), "keepdim": False}
        yield ops.argmax, [source], {"dim": source.ndim - 1, "keepdim": False}
    yield ops.matmul, [padded, padded.T], {}
    yield ops.linear, [padded, padded, tg.zeros_like(x)], {}
    yield ops.prod, [pairs], {}
    for op in (ops.cumsum, ops.cumprod):
        yield op, [pairs], {"dim": 2}
    yield ops.argsort, [x], {"dim": 0, "descending": True}
    yield ops.argpartition, [x], {"dim": 0, "rank": 1}
    yield ops.reshape, [padded.T], {"shape": (2 * count,)}
    yield ops.permute, [pairs], {"dims": (2, 0, 1)}
    yield ops.expand, [x], {"shape": (3, count)}
    yield ops.slice, [x], {"key": (slice(None, None, -2), ...)}
    yield ops.diagonal, [pairs], {"offset": 0, "dims": (0, 1)}
    yield ops.take, [x, indices], {}
    yield ops.select, [padded, indices[0]], {}
    yield ops.put, [x, x, indices], {}
    yield ops.scatter_add, [x, indices], {"shape": (count,)}
    limits = {"low": -math.inf, "high": math.inf, "ignore": None, "message": ""}
    yield ops.check_range, [x], limits


CASE_GENERATORS = [generate_elementwise_cases, generate_scalar_cases, generate_structural_cases]


def is_same_result(op, actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return np.False_
    if expected.dtype.kind != "f":
        return actual == expected
    info = np.finfo(expected.dtype)
    with np.errstate(all="ignore"):
        is_close = np.isclose(actual, expected, 16 * info.eps, 2 * info.smallest_subnormal, True)
    has_same_sign = (np.signbit(actual) == np.signbit(expected)) | (expected != 0)
    return is_close & (has_same_sign | (op in UNSIGNED_ZERO_OPS))


def assert_cases_agree(generate_cases, x):
    """Run all the cases that eager code accepts in one compiled program."""
    accepted = {}
    for index, (op, inputs, options) in enumerate(generate_cases(x)):
        with contextlib.suppress(Exception):
            accepted[index] = op, inputs, tg.apply(op, *inputs, **options).array
    indices = frozenset(accepted)

    def run_cases(x):
        cases = (case for index, case in enumerate(generate_cases(x)) if index in indices)
        return [tg.apply(op, *inputs, **options) for op, inputs, options in cases]

    differences = []
    for (op, inputs, expected), actual in zip(
        accepted.values(), run_natively(run_cases, x), strict=True
    ):
        if not (is_same := is_same_result(op, actual, expected)).all():
            operands = [getattr(item, "dtype", item) for item in inputs]
            differences.append(f"{op.name}{operands}: {actual[~is_same]} != {expected[~is_same]}")
    assert accepted
    assert not differences, "\n".join(differences)


@pytest.fixture(params=[ElementType.FLOAT32, ElementType.FLOAT64], ids="{}_program".format)
def _compute_dtype(request, monkeypatch):
    monkeypatch.setattr(lowering, "_select_compute_dtype", lambda trace: request.param)


@pytest.mark.usefixtures("_compute_dtype")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("generate_cases", CASE_GENERATORS)
def test_ops_agree_on_extreme_values(generate_cases, dtype):
    assert_cases_agree(generate_cases, make_extreme_values(dtype))


@pytest.mark.usefixtures("_compute_dtype")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ops_agree_on_gathered_values(dtype):
    """Indexing changes the storage dtype of bools, narrow integers and float32 values."""

    def generate_cases(x):
        gathered = x[tg.arange(len(x))]
        yield from generate_elementwise_cases(gathered)
        yield from generate_structural_cases(gathered)

    assert_cases_agree(generate_cases, make_extreme_values(dtype))


@pytest.mark.usefixtures("_compute_dtype")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_constant_folding_agrees_on_extreme_values(dtype):
    numbers = make_extreme_values(dtype).tolist()

    def generate_cases(x):
        for number in numbers:
            constant = tg.apply(ops.full, shape=x.shape, value=number, dtype=dtype)
            yield from ((ops.copy, [constant], {"dtype": target}) for target in DTYPES)
            yield from ((op, [constant], {}) for op in (ops.neg, ops.sign, ops.sqrt))
            # NumPy takes a broadcast exponent of 0.5 as sqrt, which differs at -0.0 and -inf.
            for op in (ops.add, ops.mul, ops.sub, ops.lt, *[ops.pow] * (number != 0.5)):
                yield from ((op, [other, constant], {}) for other in (x, constant))

    assert_cases_agree(generate_cases, make_extreme_values(dtype))


def test_cases_cover_every_primitive():
    x = make_extreme_values(np.dtype("float32"))
    covered = {op for generate_cases in CASE_GENERATORS for op, _, _ in generate_cases(x)}
    assert set(ops.PRIMITIVES) <= covered


def test_uint8_values_above_127_survive_indexing():
    pixels = tg.tensor([[10, 200, 255]], dtype=tg.uint8)
    invert = tg.compile(lambda rows: 255 - pixels[rows])
    assert invert(tg.tensor([0])).tolist() == [[245, 55, 0]]
