"""Layers and initializers."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_matches_pytorch, assert_tensors_close, values
from tinygrad_mlp import nn

LAYERS = [
    "Linear(4, 3)", "Linear(4, 3, bias=False)", "Tanh()", "Sigmoid()", "Softsign()", "ReLU()",
    "ReLU(inplace=True)", "Softplus()", "Softplus(beta=2, threshold=1)", "Softmax(dim=-1)",
    "LogSoftmax(dim=0)", "Identity(5)", "Flatten(0)", "Dropout(0.3)", "Dropout(0.3, inplace=True)",
    "Dropout(0)", "Dropout(1)", "Dropout().eval()", "LeakyReLU()", "LeakyReLU(0.2, True)",
    "ELU()", "ELU(0.5, inplace=True)", "SELU()", "GELU()", "GELU('tanh')", "SiLU(True)", "Mish()",
    "LogSigmoid()", "PReLU()", "Unflatten(-1, (2, 2))",
    "Sequential(Linear(4, 3, bias=False), ReLU(True), Linear(3, 2), Dropout(0.2, True))",
    "Sequential(Linear(4, 3), Flatten(0), ReLU(True), Dropout())",
]  # fmt: skip


@pytest.mark.parametrize("shape", [(4,), (5, 4), (2, 3, 4)])
@pytest.mark.parametrize("layer", LAYERS)
def test_layer_matches_pytorch_to_second_order(torch, layer, shape):
    def compute_outputs(lib, x):
        module = eval(layer, dict(vars(lib.nn))).double()
        out, params = module(x * 1), list(module.parameters())
        return out, *(
            lib.autograd.grad((out**2).sum(), params, create_graph=True) if params else ()
        )

    assert_matches_pytorch(torch, compute_outputs, values(*shape), order=2)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_repr_matches_pytorch(torch, layer):
    assert repr(eval(layer, dict(vars(nn)))) == repr(eval(layer, dict(vars(torch.nn))))


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 3, 4)])
def test_softmax_default_dim_matches_pytorch(torch, shape):
    assert_matches_pytorch(torch, lambda lib, x: lib.nn.functional.softmax(x), values(*shape))


@pytest.mark.parametrize("sizes", [(1, 1), (3, 7), (64, 32), (784, 10)])
def test_linear_initialization_matches_pytorch_bitwise(torch, sizes):
    torch.manual_seed(0)
    for pair in zip(nn.Linear(*sizes).parameters(), torch.nn.Linear(*sizes).parameters()):
        assert_tensors_close(*pair, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(3, 4), (9, 5), (5, 9)])
@pytest.mark.parametrize(
    "call",
    [
        "uniform_(w, -1, 2)", "normal_(w, 1, 0.1)", "constant_(w, 0.3)", "ones_(w)", "zeros_(w)",
        "eye_(w)", "xavier_uniform_(w, calculate_gain('tanh'))", "xavier_normal_(w)",
        "kaiming_uniform_(w, a=0.2)", "kaiming_normal_(w, mode='fan_out', nonlinearity='relu')",
        "orthogonal_(w, 2)",
    ],
)  # fmt: skip
def test_initializer_matches_pytorch(torch, call, shape):
    def compute_outputs(lib):
        weight = lib.nn.Parameter(lib.full(shape, 7.0))
        assert eval(call, {**vars(lib.nn.init), "w": weight}) is weight and weight.is_leaf
        return weight, lib.rand(1)

    assert_matches_pytorch(torch, compute_outputs, order=0)


@pytest.mark.parametrize("dtype", [tg.float32, tg.float64])
@pytest.mark.parametrize(
    ("layer", "outputs", "gradients"),
    [
        (nn.Sigmoid(), [0, 1], [0, 0]),
        (nn.Tanh(), [-1, 1], [0, 0]),
        (nn.Softplus(), [0, 1000], [0, 1]),
    ],
)
def test_activations_are_finite_for_extreme_inputs(layer, outputs, gradients, dtype):
    x = tg.tensor([-1000, 1000], dtype=dtype, requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert (out.tolist(), x.grad.tolist()) == (outputs, gradients)


def test_inplace_modifies_input():
    x = tg.tensor([-1.0, 2.0])
    assert nn.ReLU(inplace=True)(x) is x and x.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (tg.ones(5, 3), RuntimeError, r"shape \(5, 3\), but its last dim must be 4"),
        (tg.ones(()), RuntimeError, "last dim must be 4"),
        (tg.ones(5, 4).double(), RuntimeError, r"float64.*\.float\(\)"),
        (np.ones((5, 4)), TypeError, "ndarray, not a Tensor"),
    ],
)
def test_linear_reports_invalid_input(x, error, message):
    with pytest.raises(error, match=message):
        nn.Linear(4, 2)(x)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        "x.transpose(0, 2)", "x.permute(1, 2, 0)", "x.permute(2, 0, 1)[::2]", "x[:, 1:]",
        "x[0].t()", "x[:1].permute(2, 0, 1)", "x.view(6, 4)",
    ],
)  # fmt: skip
def test_dropout_of_view_uses_pytorch_mask(torch, view, inplace):
    def compute_outputs(lib, x):
        strided = eval(view, {"x": x * 1})
        return lib.nn.functional.dropout(strided, 0.5, inplace=inplace), lib.rand(1).double()

    assert_matches_pytorch(torch, compute_outputs, values(2, 3, 4))


def test_dropout_rejects_probability_above_one():
    with pytest.raises(ValueError, match="between 0 and 1"):
        nn.Dropout(50)
