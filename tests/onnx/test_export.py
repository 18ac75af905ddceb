"""ONNX export, checked with the reference evaluator."""

import io

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import nn
from tinygrad_mlp.nn import functional as F

onnx = pytest.importorskip("onnx")
reference = pytest.importorskip("onnx.reference")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def export_model(model, args, **options):
    tg.onnx.export(model, args, file := io.BytesIO(), **options)
    return onnx.load_from_string(file.getvalue())


def assert_matches(proto, model, *inputs):
    arrays = {value.name: tensor.numpy() for value, tensor in zip(proto.graph.input, inputs)}
    with np.errstate(all="ignore"), tg.no_grad():
        (actual,) = reference.ReferenceEvaluator(proto).run(None, arrays)
        np.testing.assert_allclose(actual, model(*inputs).numpy(), 1e-4, 1e-5, strict=True)


def write_in_place(x):
    y = tg.zeros(x.shape[0], 6)
    y[:, 1:5] = x
    y[:, 0] += x[:, 2]
    y[:, [5, 1]] = 2.0
    return y.relu_()


FUNCTIONS = {
    "activations": lambda x: F.gelu(x) + F.elu(x) + F.mish(x) + F.leaky_relu(x) + F.logsigmoid(x),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(0) + F.layer_norm(x, (4,)),
    "math": lambda x: x.abs().log2() + x.tanh().asin() + x.sin() ** 2 + x.round() + x.atan(),
    "division": lambda x: x % -0.7 + x // 0.3 + x.fmod(2) + tg.atan2(x, x.flip(1)),
    "integers": lambda x: (x * 9).long() // -2 + (x * 9).long() % 4 + ((x * 9).long() & 6),
    "masks": lambda x: ((x > 0) & ~(x >= 1) | (x != x)).any(1).where(x[:, 0] < 0, x[:, 1] > 0),
    "batch statistics": lambda x: (x - x.mean(0)) * x.numel() + x.max() + x.prod(1, keepdim=True),
    "len": lambda x: x.view(len(x), 2, 2).sum(1) / len(x),
    "arange": lambda x: x[tg.arange(len(x)), x.argmax(1)],
    "slices": lambda x: tg.cat([x[:, None, ::2], x[..., None, -2:]], 1)[:, 1] + x[-1, 0],
    "sorting": lambda x: x.sort(1).values.cumsum(1) + x.topk(1).values + x.argmax(),
    "one hot": lambda x: F.one_hot(x.argmin(1), 4) * x.gather(1, x.argsort(1)),
    "scatter": lambda x: tg.zeros_like(x).scatter_add(1, (x > 0).long(), x),
    "attention": lambda x: (x[:, :, None] @ x[:, None]).softmax(-1).diagonal(1, 1, 2),
    "pairs of rows": lambda x: (x @ x.T).clamp(-1, 1),
    "writes": write_in_place,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_function_matches_at_any_row_count(function):
    tg.manual_seed(0)
    proto = export_model(function, tg.randn(2, 4))
    for row_count in (1, 9):
        assert_matches(proto, function, tg.randn(row_count, 4))


def test_module_is_exported_in_eval_mode():
    model = nn.Sequential(
        nn.Embedding(5, 2), nn.Flatten(), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 2)
    ).double()
    model(tg.randint(5, (8, 3)))
    proto = export_model(model, (tg.randint(5, (1, 3)),), input_names=["x"], output_names=["y"])
    assert (proto.ir_version, proto.opset_import[0].version, model[2].training) == (9, 20, True)
    for value, name in ((proto.graph.input[0], "x"), (proto.graph.output[0], "y")):
        assert (value.name, value.type.tensor_type.shape.dim[0].dim_param) == (name, "batch")
    assert_matches(proto, model.eval(), tg.randint(5, (7, 3)))


def test_only_inputs_with_the_batch_size_are_dynamic():
    proto = export_model(tg.addcmul, (tg.randn(2, 3), tg.randn(2, 1), tg.randn(3)))
    assert_matches(proto, tg.addcmul, tg.randn(5, 3), tg.randn(5, 1), tg.randn(3))


@pytest.mark.parametrize("model", [nn.Linear(3, 2), lambda x: tg.stack([row * 2 for row in x])])
def test_fixed_shape_is_exported_with_a_warning(model):
    with pytest.warns(UserWarning, match="only the shapes in args"):
        proto = export_model(model, tg.randn(3))
    assert_matches(proto, model, tg.randn(3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumprod(1), "cumprod cannot be exported"),
        (lambda x: tg.apply(tg.Op("tanh", np.cbrt), x), "tanh cannot be exported"),
        (lambda x: x + tg.randn_like(x), "cannot be exported"),
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's values"),
    ],
)
def test_unsupported_op_is_named_with_its_line(function, message, tmp_path):
    line_number = function.__code__.co_firstlineno
    with pytest.raises(tg.TraceError, match=rf"test_export.py, line {line_number}\b.*{message}"):
        tg.onnx.export(function, tg.ones(2, 2), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
