"""Each plot contains the expected data and labels."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn, optim

pytest.importorskip("sklearn")
pytestmark = pytest.mark.usefixtures("pyplot")

X = np.random.default_rng(0).uniform(-1, 1, (60, 2))
LABELS = (X[:, 0] > 0.2).astype(int)


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_contours(ax, filled):
    contour_sets = [
        collection for collection in ax.collections if getattr(collection, "filled", None) is filled
    ]
    return [
        np.concatenate([path.vertices for path in collection.get_paths()])
        for collection in contour_sets
    ]


def make_linear(weight, bias):
    layer = nn.Linear(len(weight[0]), len(weight))
    layer.load_state_dict({"weight": tg.tensor(weight), "bias": tg.tensor(bias)})
    return layer


def test_learning_curves_mark_best_epoch(pyplot):
    history = tg.History([3.0, 2.0, 1.0], [4.0, 2.5, 3.5], best_epoch=1)
    _, ax = pyplot.subplots()
    assert learn.plot_learning_curves(history, ax) is ax
    assert ax.lines[1].get_xydata().tolist() == [[1, 4], [2, 2.5], [3, 3.5]]
    assert ax.lines[2].get_xydata().tolist() == [[2, 2.5]]
    assert get_legend_labels(ax) == ["training", "validation", "best epoch, 2"]
    both = learn.plot_learning_curves({"a": history, "b": tg.History([1.0])})
    assert get_legend_labels(both) == ["a", "a validation", "b"]


def test_decision_regions_and_hidden_unit_lines():
    first = make_linear([[9.0, 0.0], [0.0, 1.0]], [-1.8, 0.5])
    model = nn.Sequential(first, nn.Tanh(), make_linear([[5.0, 0.0]], [0.0]))
    ax = learn.plot_decision_regions(model, X, LABELS)
    left, right = get_contours(ax, filled=True)
    assert (left[:, 0].max(), right[:, 0].min()) == pytest.approx((0.2, 0.2), abs=0.01)
    vertical, horizontal = get_contours(ax, filled=False)
    np.testing.assert_allclose(vertical[:, 0], 0.2, atol=1e-5)
    np.testing.assert_allclose(horizontal[:, 1], -0.5, atol=1e-5)
    assert get_legend_labels(ax) == ["class 0", "class 1", "hidden unit"]


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (make_linear([[10.0, 0.0]], [-2.0]), LABELS),
        (nn.Sequential(make_linear([[10.0, 0.0]], [-2.0]), nn.Sigmoid()), LABELS),
        (make_linear([[0.6, 0.0]], [0.38]), LABELS[:, None].astype(float)),
        (nn.Sequential(make_linear([[10.0, 0.0]], [-2.0]), nn.Tanh()), 2 * LABELS - 1),
        (make_linear([[0.0, 0.0], [1.0, 0.0]], [0.2, 0.0]), np.eye(2)[LABELS]),
        (lambda rows: rows[:, 0] > 0.2, np.array(["no", "yes"])[LABELS]),
    ],
    ids=["logit", "probability", "least squares", "signs", "one-hot", "function"],
)
def test_default_threshold_for_each_output_type(model, y):
    right = get_contours(learn.plot_decision_regions(model, X, y), filled=True)[1]
    assert right[:, 0].min() == pytest.approx(0.2, abs=0.01)


def test_dataframe_columns_and_labels_are_escaped():
    pd = pytest.importorskip("pandas")
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from tinygrad_mlp.estimators import MLPClassifier

    table = pd.DataFrame(100 * X + 500, columns=[r"$\cost$", "age"])
    y = pd.Series(np.array(["$1 to $_", "_other"])[LABELS])
    model = make_pipeline(StandardScaler(), MLPClassifier((1,), "tanh", random_state=0))
    ax = learn.plot_decision_regions(model.fit(table, y), table, y)
    assert get_contours(ax, filled=False)[0][:, 0].mean() == pytest.approx(520, abs=10)
    assert len(get_legend_labels(ax)) == 3 and ax.get_ylabel() == "age"
    for plot_axes in (ax, learn.plot_confusion_matrix(model, table, y)):
        plot_axes.figure.draw_without_rendering()  # unescaped labels would not parse


def test_margins_pass_through_support_vectors():
    from tinygrad_mlp.estimators import Adatron

    x, y = np.array([[-3.0, 1], [0, 0], [2, 0], [5, -1]]), [0, 0, 1, 1]
    ax = learn.plot_margin(Adatron().fit(x, y), x, y)
    assert set(get_contours(ax, filled=False)[0][:, 0].round(1) + 0) == {0, 1, 2}
    assert ax.collections[-1].get_offsets().tolist() == [[0, 0], [2, 0]]


def test_optimizer_paths_follow_updates_and_mark_divergence():
    optimizers = {
        "slow": lambda params: optim.SGD(params, lr=0.25),
        "decay": lambda params: optim.lr_scheduler.StepLR(optim.SGD(params, lr=0.25), 1, 0.5),
        "unstable": lambda params: optim.SGD(params, lr=100),
    }
    ax = learn.plot_optimizer_paths(lambda w: (w**2).sum(), optimizers, (8, -4), steps=2)
    assert ax.lines[0].get_xydata().tolist() == [[8, -4], [4, -2], [2, -1]]
    assert ax.lines[1].get_xydata().tolist() == [[8, -4], [4, -2], [3, -1.5]]
    assert get_legend_labels(ax) == ["slow", "decay", "unstable (diverges)", "start"]
    assert ax.get_xlim()[1] < 10


def test_gradient_sizes_by_layer():
    model = nn.Sequential(make_linear([[1.0]], [0.0]), make_linear([[0.5]], [0.0]))
    ax = learn.plot_gradient_sizes(model, lambda out, y: out.sum(), [[2.0]], [[0.0]])
    assert ax.lines[0].get_xydata().tolist() == [[1, 1], [2, 2]]
    assert model[0].weight.grad is None


def test_search_scores_against_network_size():
    from tinygrad_mlp.estimators import MLPClassifier
    from tinygrad_mlp.selection import TopologySearch

    search = TopologySearch(MLPClassifier(max_iter=20), "grid", topologies=[(), (3,)], cv=2)
    ax = learn.plot_search(search.fit(X, LABELS))
    sizes, scores = ax.containers[0].lines[0].get_data()
    assert list(sizes) == [3, 13]
    assert list(scores) == list(search.cv_results_["mean_test_score"])


def test_confusion_matrix_counts_module_predictions():
    x, y = [[-2.0, 0], [-1, 0], [1, 0], [2, 0], [3, 0]], [0, 0, 0, 1, 1]
    ax = learn.plot_confusion_matrix(make_linear([[-1.0, 0.0], [1.0, 0.0]], [0.0, 0.0]), x, y)
    assert ax.images[0].get_array().tolist() == [[2, 1], [0, 2]]
    balanced_ax = learn.plot_confusion_matrix(lambda rows: rows[:, 0] > 0.2, X, np.arange(60) % 2)
    assert all(text.get_color()[0] > 0.9 for text in balanced_ax.texts)  # all are light on dark


@pytest.mark.parametrize(
    ("plot", "arguments", "message"),
    [
        (learn.plot_learning_curves, ([1.0, 0.5],), "History"),
        (learn.plot_decision_regions, (nn.Linear(3, 2), np.ones((4, 3)), [0, 1, 0, 1]), "two col"),
        (learn.plot_decision_regions, (nn.Linear(2, 1), X[:3], [0, 1, 2]), "y has 3"),
        (learn.plot_margin, (nn.Linear(2, 1), X, LABELS), "decision_function"),
        (learn.plot_optimizer_paths, (sum, {}, (1, 2, 3)), "two numbers"),
        (learn.plot_optimizer_paths, (sum, {"a": None}, (1, 2)), "lambda params"),
        (learn.plot_search, (None,), "TopologySearch"),
    ],
)
def test_rejects_invalid_arguments(plot, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plot(*arguments)


def test_gradient_sizes_are_in_execution_order():
    class ReversedDefinition(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.spare, self.first = (nn.Linear(1, 1, bias=False) for _ in range(3))
            nn.init.constant_(self.first.weight, 2)
            nn.init.constant_(self.last.weight, 3)

        def forward(self, x):
            return self.last(self.first(x))

    ax = learn.plot_gradient_sizes(ReversedDefinition(), lambda out, _: out.sum(), [[1.0]], [[0.0]])
    assert ax.lines[0].get_ydata().tolist() == [3, 2]


def test_pipeline_plots_use_original_units():
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from tinygrad_mlp.estimators import Adatron, MLPClassifier

    rows, labels = np.array([[100.0, 5], [200, 6], [400, 6], [500, 5]]), [0, 0, 1, 1]
    ax = learn.plot_margin(
        make_pipeline(StandardScaler(), Adatron()).fit(rows, labels), rows, labels
    )
    assert ax.collections[-1].get_offsets().tolist() == [[200, 6], [400, 6]]
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(2, max_iter=3)).fit(rows, labels)
    curve = learn.plot_learning_curves(pipeline).lines[0].get_ydata()
    assert list(curve) == pipeline[-1].loss_curve_
