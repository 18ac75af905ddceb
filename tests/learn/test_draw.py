import itertools
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn
from tinygrad_mlp.learn.formulas import FormulaWriter


def find_elements(picture, tag):
    return list(ElementTree.fromstring(picture.svg).iter(f"{{http://www.w3.org/2000/svg}}{tag}"))


def get_texts(picture):
    return [element.text for element in find_elements(picture, "text")]


def get_boxes(picture):
    rects = [element for element in find_elements(picture, "rect") if element.get("rx")]
    return [[float(element.get(key)) for key in ("x", "y", "width", "height")] for element in rects]


def compute_loss(model):
    return nn.MSELoss()(model(tg.randn(5, 4)), tg.randn(5, 4))


def make_layers(count):
    return [layer for _ in range(count) for layer in (nn.Linear(4, 4), nn.GELU())]


def test_shows_names_shapes_values_and_gradients_without_side_effects():
    w, x = tg.tensor([2.0, 3.0], requires_grad=True), tg.tensor([5.0, 7.0])
    loss = (w * x).sum()
    labels = get_texts(learn.draw(loss))
    assert {"w (2,)", "mul1 (2,)", "[2, 3]", "= w * x", "31"} < set(labels)
    index = labels.index("d_w (2,)")
    assert labels[index + 1 : index + 3] == ["= d_mul1 * x", "[5, 7]"]
    assert w.grad is None
    loss.backward()
    assert "grad [5, 7]" in get_texts(learn.draw(loss, dual=False))  # a freed graph is still drawn


@pytest.mark.parametrize("fold", [True, False])
def test_picture_after_backward_equals_picture_before(fold):
    model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Dropout(), nn.ReLU(inplace=True))
    loss = nn.CrossEntropyLoss()(model(tg.tensor([0, 3, 3])), tg.tensor([1, 0, 2]))
    before = learn.draw(loss, fold=fold).svg
    loss.backward()
    assert learn.draw(loss, fold=fold).svg == before
    with pytest.raises(RuntimeError, match="freed by an earlier backward"):
        loss.backward()


def test_intermediate_values_and_gradients_are_shown_after_backward():
    hidden = tg.tensor(1.5, requires_grad=True) * tg.tensor(2.0)
    loss = hidden**2
    loss.backward()
    labels = get_texts(learn.draw(loss, dual=False))
    assert labels[labels.index("hidden") :][2:4] == ["3", "grad 6"]


@pytest.mark.parametrize(("row_count", "reason"), [(5, "a leaf has changed"), (500, "not kept")])
def test_graph_that_cannot_be_recomputed_names_the_fix(row_count, reason):
    model = nn.Linear(4, 4)
    loss = model(tg.randn(row_count, 4)).square().sum()
    loss.backward()
    tg.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match=f"{reason}.*retain_graph=True"):
        learn.draw(loss)


def test_folded_layers_have_their_names_and_integer_inputs_are_drawn():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Flatten(), nn.LayerNorm(6), nn.GELU())
    model.head = nn.Linear(6, 2)
    tokens, classes = tg.tensor([[0, 1], [2, 3], [4, 0]]), tg.tensor([1, 0, 1])
    labels = set(get_texts(learn.draw(nn.CrossEntropyLoss()(model(tokens), classes))))
    assert {"embedding1 (3, 2, 3)", "layernorm1 (3, 6)", "gelu1 (3, 6)", "head (3, 2)"} < labels
    assert {"tokens (3, 2)", "classes (3,)"} < labels


def test_dual_reverses_arrows_and_sums_at_forks():
    w = tg.tensor(3.0, requires_grad=True)
    picture = learn.draw(w * w.sin())
    labels = get_texts(picture)
    assert labels[labels.index("d_w") :][1:3] == ["= d_loss * sin1", "+ d_sin1 * cos(w)"]
    y_coordinates = [
        [float(point.split(",")[1]) for point in line.get("points").split()]
        for line in find_elements(picture, "polyline")
    ]
    assert [ys[0] < ys[-1] for ys in y_coordinates] == [True] * 3 + [False] * 3


def test_folds_layers_and_then_blocks():
    model = nn.Sequential(*make_layers(2))
    assert "= GELU '1'" in get_texts(learn.draw(compute_loss(model)))
    assert "= GELU '1'" not in get_texts(learn.draw(compute_loss(model), fold=False))
    model = nn.Sequential(*(nn.Sequential(*make_layers(5)) for _ in range(4)))
    assert {"= Sequential '3'", "3.0.weight and 9 more"} < set(
        get_texts(learn.draw(compute_loss(model)))
    )


def test_long_graph_is_folded_and_only_visible_rules_are_formatted(monkeypatch):
    formatted_rules, original = [], FormulaWriter.write_formulas
    monkeypatch.setattr(
        FormulaWriter, "write_formulas", lambda *a: formatted_rules.append(a) or original(*a)
    )
    value = w = tg.tensor(0.5, requires_grad=True)
    for _ in range(1500):
        value = (value * w).cos()
    picture = learn.draw(value)
    assert "= 2988 more ops" in get_texts(picture)
    assert len(get_boxes(picture)) < 30
    assert len(formatted_rules) < 30


@pytest.mark.parametrize("fold", [True, False])
def test_boxes_are_in_bounds_and_disjoint(fold):
    model = nn.Sequential(*make_layers(1), nn.LayerNorm(4), nn.Linear(4, 4))
    penalty = sum((parameter**2).sum() for parameter in model.parameters())
    picture = learn.draw(compute_loss(model) + penalty, fold=fold)
    for x, y, width, height in get_boxes(picture):
        assert 0 < x < x + width < picture.width and 0 < y < y + height < picture.height
    for a, b in itertools.combinations(get_boxes(picture), 2):
        assert any(a[k] + a[k + 2] < b[k] or b[k] + b[k + 2] < a[k] for k in (0, 1))


def test_draws_single_leaf():
    assert len(get_boxes(learn.draw(tg.tensor(1.0, requires_grad=True)))) == 2


def test_user_names_are_escaped_in_svg_and_png(tmp_path, pyplot):
    name, w = r"<i>$\oops$ & é</i>", tg.tensor(3.0, requires_grad=True)
    picture = learn.draw(w.sin(), names={name: w})
    assert name in get_texts(picture)
    picture.save(tmp_path / "graph.svg")
    assert (tmp_path / "graph.svg").read_text("utf-8") == picture._repr_svg_()
    picture.save(tmp_path / "graph.png", dpi=72)
    pixels = pyplot.imread(tmp_path / "graph.png")
    assert pixels.shape[:2] == pytest.approx((picture.height, picture.width), abs=1)
    assert pixels.min() < 0.3
    with pytest.raises(ValueError, match=r"End it with \.svg"):
        picture.save(tmp_path / "graph")


def test_svg_needs_no_optional_dependency(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "sklearn", "scipy", "pandas", "PIL"]))
import tinygrad_mlp as tg
from tinygrad_mlp import learn
picture = learn.draw(tg.tensor(3.0, requires_grad=True).sin())
picture.save("graph.svg")
picture.save("graph.png")
"""
    options = {"cwd": tmp_path, "env": {"PATH": ""}, "capture_output": True, "text": True}
    errors = subprocess.run([sys.executable, "-c", script], **options).stderr
    assert "cos" in (tmp_path / "graph.svg").read_text("utf-8")
    assert "This needs matplotlib" in errors and "[learn]" in errors
