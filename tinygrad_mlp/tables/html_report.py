"""`report`: a self-contained HTML page without scripts."""

import base64
import html
import os
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from ..serialization.safetensors_format import write_atomically
from . import plots
from .evaluation import Evaluation
from .inspection import MAX_CATEGORY_COUNT, ColumnInspector
from .run import Run
from .scores import format_score, split_by_target

MAX_MATRIX_CLASSES = 25  # above this, the most frequent errors are listed instead
MAX_PLOTTED_TARGETS, MAX_PLOTTED_CLASSES = 6, 6
MAX_IMPORTANCE_ROWS, MAX_DEPENDENCE_PLOTS = 15, 4
CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: white;
       max-width: 58rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.7rem; line-height: 1.25; }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #d5dae1; }
div, pre { overflow-x: auto; }
table { border-collapse: collapse; font-size: 0.92rem; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25rem 0.8rem; border-bottom: 1px solid #e6e9ee; text-align: left; }
.figures td + td, .figures th + th { text-align: right; }
.matrix td + td, .matrix th + th { text-align: center; }
.lead { font-size: 1.15rem; font-weight: 600; }
.chosen { background: #e3eefa; font-weight: 600; }
pre { background: #f4f6f8; padding: 1rem; font-size: 0.85rem; white-space: pre-wrap; }
td:has(.bar) { width: 38%; }
.bar { background: #1f77b4; height: 0.9rem; min-width: 1px; }
.importance { width: 100%; }
img { max-width: 100%; }
"""


class Html(str):
    """Trusted markup. `make_tag` escapes any other string."""


def make_tag(name: str, *children: object, **attributes: str) -> Html:
    """Return the element `name`, with `children` and `attributes` escaped.

    >>> make_tag("p", "1 < 2", make_tag("b", "&"), class_="note")
    '<p class="note">1 &lt; 2<b>&amp;</b></p>'
    """
    pairs = [(key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items()]
    opening = name + "".join(f' {key}="{html.escape(value)}"' for key, value in pairs if value)
    content = "".join(
        child if isinstance(child, Html) else html.escape(str(child)) for child in children
    )
    return Html(f"<{opening}>" if name in ("img", "meta") else f"<{opening}>{content}</{name}>")


def report(run: Evaluation, path: str | os.PathLike[str] | None = None) -> str:
    """Return the HTML report of `run`, a `Run` or `Evaluation`, and write it to any `path`."""
    source = run.table.path.name if run.table.path else "a table"
    targets = ", ".join(run.model.targets)
    if isinstance(run, Run):
        title = f"Predicting {targets} from {source}"
    else:
        title = f"Evaluating the model of {targets} on {source}"
    with plots.use_plot_settings():
        sections = _render_sections(run)
    head = make_tag(
        "head",
        make_tag("meta", charset="utf-8"),
        make_tag("meta", name_="viewport", content="width=device-width, initial-scale=1"),
        make_tag("meta", http_equiv="Content-Security-Policy", content=CONTENT_SECURITY_POLICY),
        make_tag("title", title),
        make_tag("style", Html(STYLE)),
    )
    body = [make_tag("h1", title)]
    for name, parts in sections.items():
        if parts:
            body.append(make_tag("section", make_tag("h2", name), *parts))
    page = "<!doctype html>\n" + make_tag("html", head, make_tag("body", *body), lang="en")
    if path is not None:
        run.table.check_output_path(path)
        write_atomically(path, page.encode(errors="replace"))
    return page


def _render_sections(run: Evaluation) -> dict[str, list[Html]]:
    header, *scores = run.format_score_table()
    sections = {
        "Result": [
            make_tag("p", run.describe_score(), class_="lead"),
            _render_table(header, scores, "figures"),
            make_tag("p", _explain_scores(run)),
        ],
        "Diagnosis": [],
        "Notes": [_render_list(run.notes)] if run.notes else [],
    }
    if run.model.classes:
        sections["Confusion matrix"] = _render_confusion_matrix(run)
        sections["ROC, precision-recall and calibration"] = _render_class_curves(run)
    else:
        sections["Predicted against actual"] = _render_scatter_plots(run)
    sections |= _render_inspection(run)
    if not isinstance(run, Run):
        return sections
    sections["Result"].insert(1, _render_list(run.list_facts()))
    columns = [(name, run.table.columns[name], use) for name, use in run.uses.items()]
    return sections | {
        "Diagnosis": [make_tag("p", run.describe_fit())],
        "Learning curves": _render_learning_curves(run),
        "Search": _render_search(run),
        "Columns": [_render_table(["Column", "Read as", "Used as"], columns)],
        "Repeat this run in Python": [make_tag("pre", make_tag("code", run.to_python_script()))],
    }


def _render_list(items: Iterable[str]) -> Html:
    return make_tag("ul", *(make_tag("li", item) for item in items))


def _render_table(
    header: Sequence[object],
    rows: Iterable[Sequence[object]],
    style: str = "",
    selected_index: int = -1,
) -> Html:
    def render_cell(value: object) -> Html:
        return value if isinstance(value, Html) else make_tag("td", value)

    lines = [
        make_tag("tr", *map(render_cell, row), class_="chosen" if index == selected_index else "")
        for index, row in enumerate(rows)
    ]
    head = make_tag("thead", make_tag("tr", *(make_tag("th", title) for title in header)))
    return make_tag("div", make_tag("table", head, make_tag("tbody", *lines), class_=style))


def _explain_scores(run: Evaluation) -> str:
    if run.model.classes:
        text = (
            "Accuracy is the fraction of rows labelled correctly; balanced accuracy and macro F1 "
            "give each class equal weight. Log loss scores the probabilities, and lower is better. "
            "ROC AUC is 1 for a perfect ranking and 0.5 for a random one."
        )
        linear, trivial = "logistic", "the class frequencies"
    else:
        text = (
            "R2 is 1 for perfect predictions and about 0 for the mean; RMSE and MAE are errors, "
            "in the target's units."
        )
        linear, trivial = "ridge", "the training mean"
    if run.baselines:
        text += (
            f" The linear model is {linear} regression, boosting is untuned gradient boosting, and "
            f"the trivial model always predicts {trivial}."
        )
    if run.intervals:
        text += f" The intervals come from resampling the {run.scored_on} rows."
    if run.scored_on == "test":
        text += " Those rows played no part in choosing or training any model."
    return text


def _list_class_labels(run: Evaluation) -> list[str]:
    labels = [", ".join(map(str, class_labels)) for class_labels in run.model.classes]
    return labels + ["(unseen)"] * (run.outputs.shape[1] - len(labels))


def _select_plotted_classes(run: Evaluation) -> dict[int, str]:
    """Return labels by class index: the rarer of two classes, or else the most frequent ones."""
    counts = Counter(run.actual[run.actual < len(run.model.classes)].tolist())
    indices = [index for index, _ in counts.most_common(MAX_PLOTTED_CLASSES)]
    labels = _list_class_labels(run)
    is_binary = len(run.model.classes) == 2
    return {index: labels[index] for index in sorted(indices[-1:] if is_binary else indices)}


def _render_confusion_matrix(run: Evaluation) -> list[Html]:
    labels = _list_class_labels(run)
    counts = Counter(zip(run.actual.tolist(), run.predicted.tolist()))
    if len(labels) > MAX_MATRIX_CLASSES:
        errors = [
            (labels[true_class], labels[predicted_class], count)
            for (true_class, predicted_class), count in counts.most_common()
            if true_class != predicted_class
        ]
        return [
            make_tag("p", "Too many classes for a matrix. These are the most frequent errors."),
            _render_table(["Actual", "Predicted", "Rows"], errors[:MAX_MATRIX_CLASSES]),
        ]
    totals = Counter(run.actual.tolist())

    def render_cell(actual: int, predicted: int) -> Html:
        count = counts[actual, predicted]
        hue = "31 119 180" if actual == predicted else "214 96 39"
        shade = (
            f"background: rgb({hue} / {0.08 + 0.5 * count / totals[actual]:.2f})" if count else ""
        )
        return make_tag("td", f"{count:,}", style=shade)

    indices = range(len(labels))
    rows = [[labels[row], *(render_cell(row, column) for column in indices)] for row in indices]
    return [
        make_tag("p", f"The {run.scored_on} rows, by actual (down) and predicted (across) class."),
        _render_table(["Actual", *labels], rows, "matrix"),
    ]


def _render_class_curves(run: Evaluation) -> list[Html]:
    if np.ptp(run.actual) == 0 or not (labels := _select_plotted_classes(run)):
        return [make_tag("p", f"These curves need two known classes in the {run.scored_on} rows.")]
    text = (
        "Each curve sets one class against the others. ROC and precision-recall show the trade-off "
        "as the probability threshold moves; AUC and AP (average precision) are their areas, and a "
        "dashed line is a random ranking. Calibrated probabilities lie on the diagonal."
    )
    if len(run.model.classes) > MAX_PLOTTED_CLASSES:
        text += f" The {len(labels)} most frequent classes are shown."
    figures = plots.plot_class_curves(run.actual, run.outputs, labels)
    titles = "ROC curve", "Precision-recall curve", "Calibration curve"
    return [make_tag("p", text), *map(_render_image, figures, titles)]


def _render_scatter_plots(run: Evaluation) -> list[Html]:
    text = (
        f"Each point is a {run.scored_on} row, and perfect predictions would lie on the dashed "
        "lines. A curve or a funnel in the residuals shows bias, or an uneven error."
    )
    parts = [make_tag("p", text)]
    names = run.model.targets[:MAX_PLOTTED_TARGETS]
    for name, *values in zip(names, split_by_target(run.actual), split_by_target(run.predicted)):
        titles = f"Predicted against actual {name}", f"Residuals of {name}"
        parts += map(_render_image, plots.plot_predictions(name, *values), titles)
    return parts


def _render_inspection(run: Evaluation) -> dict[str, list[Html]]:
    rows = run.table.frame.index.get_indexer(run.lines)
    inspector = ColumnInspector(run.model, run.table.frame.iloc[rows], run.actual)
    importances = inspector.compute_importances()[:MAX_IMPORTANCE_ROWS]
    largest = max(importances[0].mean, 1e-3)
    table_rows = [
        [
            item.column,
            f"{item.mean:z.3f} ± {item.deviation:.3f}",
            make_tag(
                "td",
                make_tag("div", class_="bar", style=f"width: {max(item.mean, 0) / largest:.1%}"),
            ),
        ]
        for item in importances
    ]
    change = "Increase in log loss" if run.model.classes else "Decrease in R2"
    text = (
        f"Permutation importance: how much the score on {len(inspector.actual):,} {run.scored_on} "
        "rows worsens when one column is shuffled. It shows what the model relies on, not what "
        "causes the target, and correlated columns can mask or inflate each other."
    )
    if len(importances) < (input_count := len(run.model.inputs)):
        text += f" The top {len(importances)} of {input_count:,} columns are shown."
    if isinstance(run, Run) and run.split.kind == "time":
        text += " Dates are held at the end of the training period, so a trend counts for nothing."
    table = _render_table(["Column", change, ""], table_rows, "importance")
    names = [item.column for item in importances if item.mean > 0.01 * largest]
    return {
        "Which columns matter": [make_tag("p", text), table],
        "Partial dependence": _render_dependence(run, inspector, names[:MAX_DEPENDENCE_PLOTS]),
    }


def _render_dependence(run: Evaluation, inspector: ColumnInspector, names: list[str]) -> list[Html]:
    # Targets may have different units, so only the first is plotted.
    labels = _select_plotted_classes(run) if run.model.classes else {0: run.model.targets[0]}
    if not (names and labels):
        return []
    subject = "probability" if len(labels) > 1 else next(iter(labels.values()))
    ylabel = f"mean p({subject})" if len(labels) == 1 and run.model.classes else f"mean {subject}"
    results = [inspector.compute_dependence(name) for name in names]
    curves = [averages[list(labels)] for _, averages in results]
    limits = [min(map(np.min, curves)), max(map(np.max, curves))]
    figures = [
        plots.plot_dependence(grid, curve, list(labels.values()), ylabel, limits)
        for (grid, _), curve in zip(results, curves)
    ]
    text = "The mean prediction when one column is set to each value, and the others are unchanged."
    text += f" At most {MAX_CATEGORY_COUNT} categories are shown, the most frequent."
    titles = (f"Partial dependence on {name}" for name in names)
    return [make_tag("p", text), *map(_render_image, figures, titles)]


def _render_learning_curves(run: Run) -> list[Html]:
    if run.history is None:
        text = (
            "The members train in cycles of increasing length, until their loss on "
            f"{'held-out' if run.diagnosis else 'the'} training rows stops falling."
        )
        rows = enumerate(map(format_score, run.model.estimator.validation_loss_curve_), 1)
        return [make_tag("p", text), _render_table(["Cycle", "Loss"], rows, "figures")]
    if run.diagnosis is None:
        text = "No rows were held out for validation."
    elif run.history is run.model.estimator.history_:
        text = "Some training rows were held out for validation, and the best epoch was kept."
    else:
        text = (
            "These come from a copy of the network, with some training rows held out for "
            "validation. The network itself was trained on all the training rows."
        )
    return [make_tag("p", text), _render_image(plots.plot_losses(run.history), "Loss by epoch")]


def _render_search(run: Run) -> list[Html]:
    if run.search is None:
        return [make_tag("p", "The options fixed the hidden layers, so there was no search.")]
    score, sign = "log loss" if run.model.classes else "MSE / variance", -1
    if run.diagnosis is None:
        score, sign = "accuracy" if run.model.classes else "R2", 1
    rows = [
        [
            (", ".join(map(str, candidate["hidden"])) or "none")
            + (f" (alpha {candidate['alpha']:g})" if candidate["alpha"] else ""),
            f"{candidate['weights']:,}",
            format_score(sign * candidate["train"]),
            f"{format_score(sign * candidate['validation'])} ± {candidate['standard_error']:.3f}",
        ]
        for candidate in run.candidates
    ]
    text = (
        f"The {run.search.strategy!r} strategy tried these networks, each on "
        f"{run.search.n_splits_} folds of the training rows, split as the test set was. "
        "Lower is better. The marked one is the smallest within one "
        "standard error of the best. These scores were used to choose it, so the test score "
        "is the better guide to new rows."
    )
    if run.model.kind == "ensemble":
        text += " The ensemble then did better than the marked network, and replaced it."
    header = ["Hidden layers", "Weights", f"Training {score}", f"Validation {score}"]
    if run.diagnosis is None:
        text = "The marked network is the smallest that fits the training rows as well as any."
        header, rows = header[:3], [row[:3] for row in rows]
    selected_index = [candidate["chosen"] for candidate in run.candidates].index(True)
    return [make_tag("p", text), _render_table(header, rows, "figures", selected_index)]


def _render_image(svg: bytes, description: str) -> Html:
    data = base64.b64encode(svg).decode()
    return make_tag("img", src=f"data:image/svg+xml;base64,{data}", alt=description)
