"""Tensor methods and dtype promotion, against PyTorch."""

import itertools
import operator

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_matches_pytorch, assert_tensors_close, values

# x is (2, 3, 4), y is (3, 1), m is (4, 4) and v is (4,). `lib` is either library.
EXPRESSIONS = """
x + y; x - y; x * y; x / y; 2 - x; 2 / x; -x; abs(x); x ** 3; x.abs() ** y; 10 ** x; 0.3 ** x
x.add(y, alpha=0.3); x.sub(y, alpha=2); x.maximum(y); lib.minimum(x, y); x.max(y); x.min(y)
x.exp(); x.expm1(); x.abs().log(); x.abs().log1p(); x.abs().sqrt(); x.square(); x.sin(); x.cos()
x.tanh(); x.sigmoid(); x.erf(); x.relu(); x.sign(); x.floor(); x.round(); x.lerp(x * y, 0.3)
x.clamp(-0.5, 0.5); x.clamp(min=0); x.clamp(max=y); x.clamp(1, -1); x.masked_fill(y > 0, 2)
lib.where(x > y, x, y); lib.where(x > 0, x, 0.1); lib.where(x > 0, 1.0, 2); x.where(y < 0, y)
x > y; x >= 0; x < y; x <= y; x == x; x != y; (x > 0) & (y > 0); (x > 0) | (y > 0); ~(x > 0)
x.logical_and(y); x.relu().logical_or(y.relu()); x.relu().logical_not(); x.log().isnan()
(x / x.relu()).detach().isfinite(); x.long(); x.int(); x.relu().bool(); x.clone(); x.detach()
x @ m; x @ v; v @ m; m @ v; v @ v; m @ m; v @ x.mT; x @ x.mT; y.T @ x; m[:2, :3] @ x
x.sum(); x.sum(1); x.sum((0, -1), keepdim=True); x.mean(); x.mean(-1); x.mean([0, 2], True)
x.var(); x.var(1); x.var(1, unbiased=False, keepdim=True); x.std(); x.std((0, 1)); x.norm()
x.norm(dim=-1, keepdim=True); x.amax(1); x.amin((0, 2), keepdim=True); x.max(); x.min()
x.max(1); x.min(-1, keepdim=True); x.max(dim=0).indices; x.argmax(); x.argmin(1); x.argmax(-1, True)
(x > 0).sum(); (x > 1).any(); (x > 1).any(1); (x > -1).all(); (x > -1).all(2, keepdim=True)
(x * 3).long().amin(1); (x * 3).long().argmin(1); (x > 0).amin(0); x.logsumexp(1)
x.logsumexp((0, 2), True); x.softmax(1); x.softmax(-1); x.log_softmax(0); x.sum_to_size(3, 1)
v[0].sum(0); v[0].mean(); v[0].softmax(0); v[0].max(0); v[0].argmax(); v[0].flatten(); v[0].t()
x.reshape(4, -1); x.view(-1); x.mT.reshape(6, 4); x.flatten(); x.flatten(1); x.flatten(0, 1)
y.squeeze(); y.squeeze(0); y.squeeze(-1); x.unsqueeze(0); x.unsqueeze(-1); x.permute(2, 0, 1)
x.transpose(0, -1); m.t(); m.T; y.expand(2, -1, 5); x.narrow(2, -3, 2); x.mT.contiguous()
lib.cat([x, x * 2], -1); lib.cat([m, v[None]]); lib.stack([v, m[1]], 1); lib.stack([x, x], -1)
x.gather(2, x.argmax(2, True)); m.gather(0, lib.tensor([[3, 3], [0, 1]])); lib.stack(list(m))
x[:0].sum(); x[:0] @ m; lib.cat([x[:0], x]); x[:0].softmax(1); m[:, :0] @ m[:0]
x.new_zeros(2, 3); x.new_ones(()); x.new_full((2,), 3); lib.zeros_like(x); lib.full_like(y, 2)
lib.zeros(2, 3); lib.ones((2,)); lib.full((2,), 3); lib.full((2,), True); lib.eye(2, 3)
lib.arange(4); lib.arange(1, 2, 0.3); lib.arange(5, 0, -2); lib.linspace(-1, 1, 5)
lib.tensor([1, 2.5]); lib.tensor([]); lib.tensor(True); lib.Tensor([3, 4]); lib.as_tensor([1])
"""
STATEMENTS = """
x += y; x -= 2; x *= y; x /= y; x **= 2; x *= x; x += x; x.relu_(); x.clamp_(-0.5, 0.5); x.zero_()
x.fill_(2); x.copy_(y); x.add_(y, alpha=2); x.lerp_(y, 0.25); x.mul_(y).add_(1).mul_(y)
x = x.detach().clone().add_(y); x = (x[0] @ x[0, 0]).add_(1); x = x.max(1).values.mul_(2)
x = (x[0], x.mul_(y))[0] * 1
"""


def split_cases(text):
    return [item for line in text.strip().splitlines() for item in line.split("; ")]


@pytest.mark.parametrize("expression", split_cases(EXPRESSIONS))
def test_values_and_two_derivatives_match_pytorch(torch, expression):
    function = eval(f"lambda lib, x, y, m, v: {expression}")
    assert_matches_pytorch(
        torch, function, values(2, 3, 4), values(3, 1), values(4, 4), values(4), order=2
    )


@pytest.mark.parametrize("order", [0, 1], ids=["untracked", "tracked"])
@pytest.mark.parametrize("statement", split_cases(STATEMENTS))
def test_in_place_methods_match_pytorch(torch, statement, order):
    if order and statement == "x *= x":
        statement = "x *= x.clone()"  # PyTorch cannot differentiate the shorter form

    def run(lib, x, y):
        names = {"x": x * 1, "y": y}
        exec(statement, names)
        return names["x"]

    assert_matches_pytorch(torch, run, values(2, 3, 4), values(3, 1), order=order)


@pytest.mark.parametrize(
    "expression",
    split_cases("""
x.max(); x.amax(0); x.amin(0); x.max(0); x.maximum(x * 0); x.minimum(x * 0 + 1); x.relu(); x.abs()
x.clamp(0, 1); x ** 0; x ** 1; 0 ** x.abs(); x.abs() ** x.abs(); (x * 0).norm(); (x * 0).std()
"""),
)
def test_subgradients_match_pytorch(torch, expression):
    assert_matches_pytorch(
        torch, eval(f"lambda lib, x: {expression}"), np.array([0.0, 1, 1, -1, -1, 0])
    )


DTYPES = ["bool", "uint8", "int32", "int64", "float32", "float64"]


@pytest.mark.parametrize("name", ["add", "mul", "truediv", "pow", "lt", "eq"])
def test_dtypes_promote_as_in_pytorch(torch, name):
    arrays = [np.full(shape, 2).astype(dtype) for dtype in DTYPES for shape in ((), (2,))]
    for pair in itertools.chain(
        itertools.product(arrays, [*arrays, True, 3, 0.5]), itertools.product([3, 0.5], arrays)
    ):
        if name == "pow" and all(np.asarray(item).dtype == bool for item in pair):
            continue
        actual, expected = (
            getattr(operator, name)(*(lib.tensor(a) if hasattr(a, "dtype") else a for a in pair))
            for lib in (tg, torch)
        )
        assert_tensors_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    "expression",
    split_cases("""
x.sum(); x.exp(); x.sigmoid(); x.abs(); x.sign(); x.relu(); x.floor(); x.round(); x.amin(0)
x.clamp(1, 2); x.clamp(0.5); x.masked_fill(x > 1, 5); x.where(x > 1, 0.5); x.square(); x @ x
lib.cat([x, lib.ones(1)]); x.isfinite(); x.argmin(); x.maximum(lib.tensor(1.5))
"""),
)
def test_methods_give_pytorchs_dtype(torch, expression, dtype):
    assert_matches_pytorch(
        torch, eval(f"lambda lib, x: {expression}"), np.array([3, 0, 2], dtype), order=0
    )


@pytest.mark.parametrize(
    ("invalid_call", "error", "message"),
    [
        (lambda: tg.ones(2, 3) + tg.ones(2), RuntimeError, r"\(2, 3\) and \(2,\) do not broadcast"),
        (lambda: tg.ones(2, 3) @ tg.ones(2, 3), RuntimeError, "cannot be multiplied"),
        (lambda: tg.ones(2) @ tg.ones(2).double(), RuntimeError, "dtypes differ"),
        (lambda: tg.ones(6).reshape(4), RuntimeError, "reshape"),
        (lambda: tg.ones(2).sum(1), IndexError, "out of range"),
        (lambda: tg.ones(2) + [1, 2], TypeError, "list"),  # noqa: RUF005
        (lambda: tg.arange(2).mul_(0.5), RuntimeError, "cannot be stored in place"),
        (lambda: tg.ones(2).add_(tg.ones(2, 2)), RuntimeError, "cannot be stored in place"),
        (lambda: tg.ones(2).copy_(tg.ones(3)), RuntimeError, "cannot be stored in place"),
        (lambda: tg.ones(1).expand(2).zero_(), RuntimeError, "expanded"),
        (lambda: tg.ones(2).item(), RuntimeError, "2 elements"),
        (lambda: tg.ones(2, requires_grad=True).numpy(), RuntimeError, "detach"),
        (lambda: tg.ones(2, 2).gather(1, tg.tensor([[-1]])), IndexError, "-1"),
    ],
)
def test_invalid_call_raises_a_descriptive_error(invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call()
