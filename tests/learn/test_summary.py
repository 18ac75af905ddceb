import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn


def test_counts_shared_and_frozen_parameters_and_reports_output_shapes():
    model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    model[1][1].weight = model[1][0].weight
    model[0].requires_grad_(False)
    summary = learn.summary(model, [[1, 2, 3]] * 5)
    assert [(layer.name, layer.output, layer.parameters) for layer in summary.layers] == [
        ("0", (5, 4), 16),
        ("1", (5, 4), 0),
        ("1.0", (5, 4), 20),
        ("1.1", (5, 4), 4),
    ]
    assert str(summary).endswith("40 parameters, 24 trainable, 160 bytes")


def test_preserves_training_flags_and_running_statistics():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout().eval())
    learn.summary(model, tg.randn(5, 3))
    assert [module.training for module in model.modules()] == [True, True, False]
    assert not model[0].running_mean.any()


def test_html_escapes_module_names():
    html = learn.summary(nn.ModuleDict({"<b>": nn.Linear(1, 1)}))._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html


def test_rejects_non_module():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        learn.summary([nn.Linear(1, 1)])
