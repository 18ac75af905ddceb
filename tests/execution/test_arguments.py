"""A traced argument behaves as the real one, or the trace is specialized on it."""

import collections
import math
import warnings

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tests.compiler.differential import assert_close
from tinygrad_mlp import nn
from tinygrad_mlp.nn import functional as F

CALL_COUNT = 5  # enough to reach the generated fast path


def run_eagerly(function):
    return function


def is_float(value):
    match value:
        case float():
            return True
    return False


def invert_or_zero(value):
    try:
        return 1 / value
    except ZeroDivisionError:
        return 0.0


FLOAT_USES = {
    "where": lambda x, p: tg.where(x > 0, p, 0),
    "abs and mod": lambda x, p: x * abs(p) + x * (p % 0.2),
    "dict key": lambda x, p: x * {0.3: 2, 0.7: 3}.get(p, 4),
    "isinstance float": lambda x, p: x * p if isinstance(p, float) else -x,
    "isinstance Tensor": lambda x, p: x * isinstance(p, tg.Tensor),
    "is_tensor": lambda x, p: x * tg.is_tensor(p),
    "type": lambda x, p: x * (type(p) is float),
    "hasattr": lambda x, p: x * hasattr(p, "shape"),
    "class pattern": lambda x, p: x * is_float(p),
    "float method": lambda x, p: x * p.is_integer(),
    "sum of comparisons": lambda x, p: x * 0.1 ** ((p > 0.5) + (p > 0.6)),
    "negated comparison": lambda x, p: x * -(p > 0.5),
    "truth value": lambda x, p: x * (p or 5),
    "min and max": lambda x, p: x * min(max(p, 0.1), 0.5),
    "membership": lambda x, p: x * (p in (0.3, 1.0)),
    "zero division": lambda x, p: x * invert_or_zero(p),
    "round": lambda x, p: x * round(p) + x * round(p, 1),
    "math": lambda x, p: x * math.exp(p) + x * math.floor(p),
    "numpy": lambda x, p: x * np.tanh(p) + x * (np.float32(2) * p),
    "format": lambda x, p: x * len(f"{p}"),
    "divmod": lambda x, p: x * divmod(p, 0.25)[0],
    "sum": lambda x, p: x * sum([p, p, 1]),
    "tensor": lambda x, p: tg.tensor(p),
    "as_tensor": lambda x, p: tg.as_tensor(p),
    "tensor of a list": lambda x, p: tg.tensor([p, 1]),
    "new_tensor": lambda x, p: x.new_tensor(p),
    "full": lambda x, p: tg.full((2,), p),
    "full_like": lambda x, p: tg.full_like(x, p),
    "fill_": lambda x, p: x.clone().fill_(p),
    "masked_fill": lambda x, p: x.masked_fill(x > 0, p),
    "clamp": lambda x, p: x.clamp(min=p),
    "power": lambda x, p: x.abs() ** abs(p) + 2**p,
    "reflected operators": lambda x, p: (p - x) + (p < x) + p / (x + 3),
    "alpha": lambda x, p: x.float().add(x, alpha=p),
    "lerp": lambda x, p: x.float().lerp(x.float() * 2, p),
    "linspace": lambda x, p: tg.linspace(0, p, 3),
    "leaky_relu": lambda x, p: F.leaky_relu(x.float() - 1, p),
    "dropout": lambda x, p: F.dropout(x.float(), abs(p)),
    "Bernoulli": lambda x, p: tg.distributions.Bernoulli(abs(p)).sample((20,)),
    "Normal": lambda x, p: tg.distributions.Normal(p, 1.0).log_prob(x.float()),
}


@pytest.mark.parametrize("dtype", [tg.int64, tg.float32])
@pytest.mark.parametrize("function", FLOAT_USES.values(), ids=FLOAT_USES)
def test_float_argument_behaves_as_a_float(function, dtype):
    compiled, x = tg.compile(function), tg.arange(3, dtype=dtype)
    for value in (0.3, 0.7, 0.0, -0.5, 1.0):
        tg.manual_seed(0)
        expected = function(x, value)
        tg.manual_seed(0)
        assert_close(compiled(x, value), expected)


def test_float_argument_is_an_input_unless_its_value_is_needed():
    x = tg.ones(2)
    scale = tg.compile(lambda x, s: x.sum() * (1 - s))
    assert [scale(x, s).item() for s in (0.5, 0.0, -1.0)] == [1, 2, 4]
    assert (scale.traces, scale(x, 0.5).dtype) == (1, tg.float32)
    branch = tg.compile(lambda x, s: x * math.floor(s) if s > 1 else -x)
    assert [branch(x, s)[0].item() for s in (2.5, 0.5, 3.5)] == [2, -1, 3]


def test_comparison_of_a_float_is_traced_once_for_each_outcome():
    warm_up = tg.compile(lambda x, progress: x * (progress * 2 if progress < 0.5 else 1))
    assert [warm_up(tg.ones(()), n / 8).item() for n in range(8)] == [0, 0.25, 0.5, 0.75, *[1] * 4]
    assert warm_up.traces == 2


LAYOUTS = {
    "dense": lambda base: base[:6].view(2, 3),
    "offset": lambda base: base[3:9].view(2, 3),
    "transposed": lambda base: base[:6].view(3, 2).t(),
    "stepped": lambda base: base[::2].view(2, 3),
    "reversed": lambda base: base[:6].view(2, 3)[::-1],
    "columns": lambda base: base.view(2, 6)[:, 1:4],
    "expanded": lambda base: base[:3].expand(2, 3),
}
TENSOR_USES = {
    "read": lambda a, b, state: a * 2 + b,
    "write": lambda a, b, state: a.add_(1) * b,
    "write to contiguous": lambda a, b, state: a.contiguous().sub_(1) + b,
    "write to reshape": lambda a, b, state: a.reshape(-1).mul_(2) + b.flatten(),
    "write to row": lambda a, b, state: a[0].zero_() + b,
    "write to state": lambda a, b, state: state.add_(1).sum() + a + b,
    "read state": lambda a, b, state: a.neg_() + state.sum(),
    "view": lambda a, b, state: a.view(-1) * 1,
    "is_contiguous": lambda a, b, state: b * a.is_contiguous(),
    "stride": lambda a, b, state: b * a.stride(0),
    "identity": lambda a, b, state: a * (a is b),
    "result layout": lambda a, b, state: (y := a * 2).contiguous().add_(1) + y,
}


@settings(max_examples=120)
@example(use="result layout", calls=[("dense", "separate"), ("transposed", "separate")])
@example(use="write to contiguous", calls=[("dense", "separate"), ("transposed", "separate")])
@given(
    use=st.sampled_from(sorted(TENSOR_USES)),
    calls=st.lists(
        st.tuples(
            st.sampled_from(sorted(LAYOUTS)),
            st.sampled_from(["separate", "same tensor", "same memory", "state"]),
        ),
        min_size=2,
        max_size=2,
    ),
)
def test_strided_and_aliased_arguments_match_eager(use, calls):
    def collect_results(decorate):
        state, results = tg.arange(12.0), []
        function = decorate(lambda a, b, use=TENSOR_USES[use]: use(a, b, state))
        for layout, aliasing in [calls[0]] * CALL_COUNT + [calls[1]]:
            base = state if aliasing == "state" else tg.arange(12.0) + 5
            a = LAYOUTS[layout](base)
            b = {"same tensor": a, "same memory": base[1:7].view(2, 3)}.get(aliasing, tg.ones(2, 3))
            try:
                results.append(function(a, b).tolist())
            except RuntimeError as error:
                results.append(type(error))
            results += base.tolist(), state.tolist()
        return results

    assert collect_results(tg.compile) == collect_results(run_eagerly)


@given(
    arguments=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=2, max_size=4),
    initial_grads=st.sampled_from(["none", "separate", "shared", "overlapping", "flat buffer"]),
)
def test_gradients_of_aliased_tensors_match_eager(arguments, initial_grads):
    def compute_grads(decorate):
        leaves = [tg.full((2,), n + 1.0, requires_grad=True) for n in range(3)]
        captured, flat = leaves[0], tg.ones(6)
        for n, leaf in enumerate(leaves):
            leaf.grad = {
                "separate": tg.ones(2),
                "shared": flat[:2],
                "overlapping": flat[n : n + 2],
                "flat buffer": flat[2 * n : 2 * n + 2],
            }.get(initial_grads)
        function = decorate(lambda a, b: (a * b * b * captured).sum().backward())
        for first, second in arguments:
            function(leaves[first], leaves[second])
        return [
            leaf.grad if leaf.grad is None else leaf.grad.tolist() for leaf in leaves
        ], flat.tolist()

    assert compute_grads(tg.compile) == compute_grads(run_eagerly)


def test_gradient_reaches_the_argument():
    @tg.compile
    def differentiate(x):
        (x.requires_grad_() ** 2).sum().backward()

    x = tg.tensor([1.0, 2.0])
    assert [(differentiate(x), x.grad.tolist())[1] for _ in range(3)] == [[2, 4], [4, 8], [6, 12]]


def test_assigned_grad_is_the_tensor_itself():
    first, second = tg.ones(2, requires_grad=True), tg.ones(2, requires_grad=True)
    captured, argument = tg.zeros(2), tg.zeros(2)

    @tg.compile
    def assign(grad):
        first.grad, second.grad = captured, grad

    assign(argument)
    assert first.grad is captured and second.grad is argument


def test_argument_with_a_history_is_refused():
    with pytest.raises(tg.TraceError, match="detach"):
        tg.compile(tg.exp)(tg.ones(1, requires_grad=True) * 2)


def test_in_place_changes_reach_arguments_that_share_memory():
    state = tg.zeros(3)

    @tg.compile
    def increment(a, b):
        a += 1
        state.add_(10)
        return b.clone()

    a, b = tg.zeros(3), tg.zeros(3)
    assert (increment(a, b).tolist(), a.tolist()) == ([0] * 3, [1] * 3)
    assert increment(a, a.detach()).tolist() == [2] * 3
    assert increment(b, state[:]).tolist() == [30] * 3
    assert increment(state, b).tolist() == [1] * 3
    assert state.tolist() == [41] * 3


def test_argument_is_identical_to_the_captured_tensor():
    captured = tg.ones(())
    compiled = tg.compile(lambda x: x * (2 if x is captured else 3))
    assert [compiled(tg.ones(())).item() for _ in range(CALL_COUNT)] == [3] * CALL_COUNT
    assert compiled(captured).item() == 2


def test_attributes_of_a_tensor_argument_are_read():
    compiled = tg.compile(lambda x: x * getattr(x, "weight", 1))
    assert [compiled(tg.ones(())).item() for _ in range(CALL_COUNT)] == [1] * CALL_COUNT
    x = tg.ones(())
    for x.weight in (2, 3):
        assert compiled(x).item() == x.weight


def test_tensor_subclass_keeps_its_type():
    class Doubled(tg.Tensor):
        def exp(self):
            return self * 2

    compiled = tg.compile(lambda x: x.exp().detach() + isinstance(x, nn.Parameter))
    assert [compiled(tg.zeros(1)).item() for _ in range(CALL_COUNT)] == [1] * CALL_COUNT
    assert (compiled(Doubled([3.0])).item(), compiled(nn.Parameter(tg.zeros(1))).item()) == (6, 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: setattr(x, "data", x * 2),
        lambda x: setattr(x, "label", x * 2),
        lambda x: x.unsqueeze_(0),
    ],
)
def test_change_to_the_metadata_of_an_argument_is_refused(change):
    x = tg.ones(2)
    with pytest.raises(tg.TraceError, match="changes argument 1"):
        tg.compile(lambda x: (change(x), None)[1])(x)
    assert (x.tolist(), hasattr(x, "label")) == ([1, 1], False)


def test_change_to_a_list_argument_is_refused():
    with pytest.raises(tg.TraceError, match="changes a list"):
        tg.compile(lambda x, losses: losses.append(x.sum()))(tg.ones(2), [])


ARRAY_USES = {
    "std": lambda x: tg.as_tensor((x - x.mean(0)) / x.std(0)),
    "isinstance": lambda x: tg.ones(1) * isinstance(x, np.ndarray),
    "tensor": lambda x: tg.tensor(x) * 2,
    "conversion": lambda x: tg.as_tensor(x, dtype=tg.float64) * 2,
    "operand": lambda x: tg.ones(2) * x,
    "from_numpy": lambda x: tg.from_numpy(x) * 2,
    "from_numpy and NumPy": lambda x: tg.from_numpy(x) * x.max(),
    "NumPy function": lambda x: tg.from_numpy(np.exp(x)),
    "closure": lambda x: tg.tensor((lambda: x.sum())()),
}


@pytest.mark.parametrize("function", ARRAY_USES.values(), ids=ARRAY_USES)
def test_array_argument_behaves_as_an_array(function):
    compiled, x = tg.compile(function), np.array([[1, 2], [4, 8], [3, 3]], np.float32)
    for _ in range(3):
        assert_close(compiled(x), function(x))
        x[0] += 1
        assert_close(compiled(x[::-1]), function(x[::-1]))


def test_array_that_is_only_wrapped_in_a_tensor_is_an_input():
    double = tg.compile(lambda x: tg.from_numpy(x) * 2)
    assert [double(np.full(1, n)).item() for n in range(4)] == [0, 2, 4, 6]
    assert double.traces == 1


@pytest.mark.parametrize(
    "write", [lambda x: x.fill(7), lambda x: (tg.from_numpy(x).fill_(7), None)[1]]
)
def test_write_to_an_array_argument_is_refused(write):
    x = np.zeros(2**15)
    with pytest.raises(tg.TraceError):
        tg.compile(write)(x)
    assert not x.any()


def test_local_array_that_changes_between_ops_matches_eager():
    @tg.compile
    def sum_prefixes(x):
        mask, total = np.zeros(3, np.float32), 0
        for index in range(3):
            mask[index] = 1
            total = total + (x * mask).sum()
        return total

    assert [sum_prefixes(tg.ones(3) * n).item() for n in (1, 2)] == [6, 12]


Batch = collections.namedtuple("Batch", ["x"])


@pytest.mark.parametrize("container", [dict, collections.OrderedDict, frozendict, Batch])
def test_containers_of_tensors_are_inputs_and_results(container):
    def double(batch):
        return container(x=(batch.x if container is Batch else batch["x"]) * 2)

    compiled = tg.compile(double)
    for n in range(3):
        result = compiled(container(x=tg.tensor(n)))
        assert type(result) is container and result == container(x=tg.tensor(2 * n))
    assert compiled.traces == 1


def test_shape_argument_is_compared_by_value():
    compiled = tg.compile(lambda x, shape: x.expand(shape) * shape.numel())
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            assert compiled(tg.ones(1), tg.ones(2).shape).tolist() == [2, 2]
    assert compiled.traces == 1
