"""Lines as PyTorch's users write them, which must print the same under both libraries."""

import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_matches_pytorch, values

LINES = """
torch.Tensor([3, 4]), torch.Tensor(3, 4).shape, torch.Tensor(), torch.LongTensor([[1, 2]])
torch.FloatTensor(np.arange(3)), torch.DoubleTensor(2, 3).shape, torch.ByteTensor([1])
i.type(torch.FloatTensor), x.type("torch.DoubleTensor"), i.type(), i.type(torch.int32), i.type_as(x)
isinstance(x, torch.FloatTensor), isinstance(i, torch.FloatTensor), torch.is_tensor(x)
x.sum(axis=1, keepdims=True), torch.mean(input=x, axis=0), torch.cat([x, x], axis=1)
x.max(1), x.min(dim=0, keepdim=True), x.max(1)[1], x.sort(descending=True), x.topk(2).indices
torch.max(x, -x), torch.max(x, other=-x), x.std(False), x.var(1, correction=0), x.norm(1)
torch.add(x, 1, out=torch.empty(0)), torch.max(x, 1, out=(torch.empty(2), torch.LongTensor(2)))[1]
torch.zeros(size=(2, 1), dtype=float, device="cpu"), torch.ones(2, dtype=int), torch.eye(2).bool()
torch.zeros_like(x, memory_format=torch.preserve_format), x.new_tensor([1]), x.new(2, 1).shape
x.device, str(x.device), torch.device("cuda:1"), x.to("cpu", torch.float64), x.to(i), x.is_cuda
torch.cuda.is_available(), torch.backends.mps.is_available(), torch.cuda.manual_seed_all(0)
torch.accelerator.is_available(), torch.cuda.device_count()
torch.accelerator.current_accelerator(check_available=True),
x.shape[1:], x.size()[0], torch.Size([2, 3]).numel(), x.nelement(), torch.numel(x), 2 in i
f"{x[0, 0]:.4f}", "%.2f" % x[0, 1], "abc"[i[1]], 10**x, i % 2, i // 2, 7 // (i + 1), -x % 0.3
torch.tensor([x[0, 0], x[1, 1]]), torch.tensor([w[0, :1], w[1, :1]]), torch.tensor([x.sum(), 1.0])
torch.cat([torch.tensor([]), x]), torch.where(x > 0), torch.arange(end=3), torch.arange(i[2])
torch.linspace(0, 1, 11).tolist(), torch.linspace(-torch.pi, torch.pi, 50).tolist()
torch.linspace(-1, 1, 7, dtype=torch.float64), torch.logspace(-3, 0, 4), torch.arange(0, 1, 0.3)
torch.zeros(3, 4).scatter_(1, i.view(-1, 1), 1), x.clone().add_(-0.1, x), x.clone().unsqueeze_(0)
torch.finfo(torch.float32).tiny, torch.iinfo(torch.int64).max, torch.histogram(x, 3), x.median(1)
(y := torch.randn(9, 900)).topk(3), y.topk(3, largest=False), y.median(1), y.median()
torch.cdist(torch.rand(30, 2), torch.rand(2, 2) + 1).sum(0), torch.cumprod(x, 1), x.diff()
torch.zeros(0, 3), torch.zeros(0).long(), torch.tensor([torch.nan, -torch.inf, 1e-7])
torch.arange(2000.0), torch.arange(7000).view(7, 10, 100), torch.ones(2, 1, 1, 2).double()
w, w + 1, w * w, w / 2, 1 - w, w**2, w @ w.T, w.sum(), w.sum(0), w.mean(), w.mean(1), w.max()
w.relu(), w.tanh(), w.softmax(1), w.log_softmax(1), w.view(-1), w[0], w[:, 1:], w[i[:2]], w.clone()
w.double(), torch.cat([w, w]), torch.stack([w, w]), w.unsqueeze(0), w.t(), w[:1].squeeze(), w.T
w.norm(), w.std(), w.clamp(0), w.max(1), w.transpose(0, 1), w.exp(), -w, w[0].dot(w[1])
torch.nn.Parameter(x), torch.nn.Linear(3, 1)(x), torch.nn.functional.mse_loss(w, x)
(w + 1).grad_fn, (w * w).sum().grad_fn.next_functions[0][0].next_functions, w.exp().grad_fn.name()
torch.autograd.Variable(x, requires_grad=True), isinstance(x, torch.autograd.Variable)
torch.inference_mode()(lambda: w * 2)(), torch.inference_mode(lambda: w * 2)()
torch.tensor([i[1], x[0, 0]]), torch.tensor([1.0, np.float64(2)]), torch.tensor([np.float32(1), 2])
torch.tensor(np.array([1], "i1")).long(), torch.Tensor(i), torch.Tensor(w).requires_grad
x.shape + (1,), x.stride(), x.T.stride(0), [0] * i[2], x[:, torch.newaxis], x.split(split_size=1)
x[[[0, 1], [1, 2]]], x[[i[1], i[2]]], x[[slice(None), 0]], i[torch.ByteTensor([1, 0, 1])]
x.clone().resize_(3, 2), x.clone().resize_(4), x.clone().transpose_(0, 1), reversed(i)
torch.cat([x, x], out=torch.empty(4, 3)), torch.mm(x, x.T, out=torch.empty(7)), torch.diff(x)
torch.linalg.norm(x[:, :1], 2), torch.addcdiv(x, x, x), torch.empty(2).uniform_(to=3)
torch.cartesian_prod(i, i), torch.cartesian_prod(i), f"{torch.nn.Parameter(x[0, 0])}"
x.add(2, x), x.clone().sub_(3, x), x.clone().addcmul_(2, x, x), x.clone().addcdiv_(-0.1, x, x + 1)
x.dist(-x), x.argwhere(), torch.tensor(1e-7)
w[0] @ w[1], w @ w[0], w.clone().add_(1), w[0, :], 1 / w, 2**w, w.max(-w), w.masked_fill(w > 0, 0)
torch.autograd.grad((w**2).sum(), w, create_graph=True)[0], w.gather(1, i[None]), w.amin(1)
i & 1, i | 4, i ^ i.flip(0), ~i, ~i.byte(), i << 2, (i >> 1) & 1, (i > 0) & i, True ^ (i > 0)
""".strip().splitlines()


def evaluate_to_reprs(lib, line):
    lib.manual_seed(0)
    x = lib.randn(2, 3)
    names = {"torch": lib, "np": np, "x": x, "w": x.clone().requires_grad_(), "i": lib.arange(3)}
    return [re.sub(r"0x\w+", "", repr(result)) for result in eval(line, names)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_a_line_prints_what_pytorch_prints(torch, line):
    assert evaluate_to_reprs(tg, line) == evaluate_to_reprs(torch, line)


@settings(max_examples=300)
@given(
    array=hnp.arrays(
        st.sampled_from(["float32", "float32", "float64", "int64", "int32", "uint8", "bool"]),
        hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=9),
    ),
    value_scale=st.sampled_from([0, 1, 100, 1e4]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "precision": st.integers(0, 8),
            "threshold": st.integers(0, 50),
            "edgeitems": st.integers(1, 3),
            "linewidth": st.integers(10, 120),
            "sci_mode": st.booleans(),
            "profile": st.sampled_from(["short", "full"]),
        },
    ),
)
def test_any_tensor_prints_as_in_pytorch(torch, array, value_scale, options):
    if value_scale:
        array = np.array(np.random.default_rng(0).random(array.shape) * value_scale - 0.3).astype(
            array.dtype
        )
    texts = []
    for lib in (tg, torch):
        lib.set_printoptions(**options)
        try:
            texts.append(repr(lib.tensor(array, requires_grad=array.dtype.kind == "f")))
        finally:
            lib.set_printoptions(profile="default")
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("tg.conv2d", AttributeError, "Convolutions"),
        ("tg.lstm", AttributeError, "Recurrent"),
        ("tg.float16", AttributeError, "Half precision"),
        ("x.half()", AttributeError, "Half precision"),
        ("tg.complex64", AttributeError, "Complex"),
        ("x.to_sparse()", AttributeError, "Sparse"),
        ("tg.cuda.FloatTensor", AttributeError, "GPUs"),
        ("tg.linalg.eig", AttributeError, "not supported"),
        ("x.lgamma_()", AttributeError, "not supported"),
        ("x.cuda()", RuntimeError, "GPUs"),
        ("x.to(0)", RuntimeError, "GPUs"),
        ("tg.zeros(1, device=tg.device('mps'))", RuntimeError, "GPUs"),
        ("tg.zeros(1, names=['a'])", TypeError, "names="),
        ("tg.exp(2.0)", TypeError, "takes a Tensor"),
        ("x.long() // 0", ZeroDivisionError, "zero"),
        ("x.scatter(0, -x.long(), 1)", IndexError, "out of range"),
        ("tg.multinomial(-x, 1)", RuntimeError, "negative"),
        ("tg.multinomial(x * tg.nan, 1)", RuntimeError, "NaN"),
        ("tg.multinomial(x * 0, 1)", RuntimeError, "all zero"),
        ("tg.bernoulli(x * 2)", RuntimeError, "probability"),
        ("tg.set_rng_state(x.byte())", RuntimeError, "get_state"),
    ],
)
def test_unsupported_feature_raises_a_descriptive_error(code, error, message):
    with pytest.raises(error, match=message):
        eval(code, {"tg": tg, "x": tg.ones(2)})


@pytest.mark.parametrize("name", ["relu", "leaky_relu"])
def test_the_second_derivative_of_a_piecewise_linear_net_is_zero(torch, name):
    def compute_curvature(lib, x, w):
        u = getattr(lib.nn.functional, name)(x @ w)
        (gradient,) = lib.autograd.grad(u.sum(), x, create_graph=True)
        (second_derivative,) = lib.autograd.grad(gradient[:, 0].sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="used"):
            lib.autograd.grad(gradient.sum(), x[:, 0], retain_graph=True)
        assert second_derivative.requires_grad
        return second_derivative

    assert_matches_pytorch(torch, compute_curvature, values(3, 2), values(2, 4))


def test_a_retained_gradient_is_that_of_the_latest_values():
    h = tg.ones(1, requires_grad=True) * 1
    h.retain_grad()
    h *= 3
    (2 * h).backward()
    assert h.grad.item() == 2


def test_matplotlib_takes_tensors():
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    x = tg.arange(12.0).view(3, 4)
    assert [line.get_ydata().tolist() for line in axes.plot(x)] == x.T.tolist()
    assert axes.plot([x[0, 0], x[0, 1]])[0].get_xydata().tolist() == [[0, 0], [1, 1]]
    assert axes.hist(x[0], 2)[0].tolist() == [2, 2]
    assert axes.contourf(x, x * x, x).zmax == 11
    assert axes.scatter(x[0], x[1], c=x[2]).get_array().tolist() == x[2].tolist()
    assert axes.scatter(x[:, 0], x[:, 1], c=x[:, :1]).get_array().tolist() == [0, 4, 8]


def test_unsupported_attribute_is_hidden_and_assignable():
    x = tg.ones(2)
    assert not hasattr(x, "half") and "half" not in dir(x) and "sum" in dir(x)
    x.name = "mine"
    assert pickle.loads(pickle.dumps(x)).name == "mine"
