import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from tests.tables.samples import make_houses, write_csv
from tinygrad_mlp import tables
from tinygrad_mlp.cli import main
from tinygrad_mlp.tables.inspection import ColumnInspector
from tinygrad_mlp.tables.scores import compute_intervals


def test_evaluate_command_matches_sklearn(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tables.save_model(run.model, "model")
    write_csv(frame := make_houses(80, seed=5), "new.csv")
    for _ in range(2):  # the second run replaces the first report
        assert main(["evaluate", "model", "new.csv", "--json", "--report", "r.html"]) == 0
        actual = json.loads(capsys.readouterr().out)["test"]
    predictions = run.model.predict(frame)
    if run.model.classes:
        is_positive, probability = frame["porte"] == "média", predictions["p(média)"]
        expected = {
            "accuracy": metrics.accuracy_score(frame["porte"], predictions["porte"]),
            "log_loss": metrics.log_loss(is_positive, probability),
            "roc_auc": metrics.roc_auc_score(is_positive, probability),
        }
    else:
        expected = {"r2": metrics.r2_score(frame["valor"], predictions["valor"])}
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert "Which columns matter" in Path("r.html").read_text(encoding="utf-8")


def test_unseen_label_is_an_error_and_missing_label_is_excluded(runs, tmp_path):
    frame = make_houses(20).assign(área=3000, porte=["GRANDE"] * 15 + ["nova"] * 3 + [""] * 2)
    model = runs["classification"].model
    evaluation = tables.evaluate_model(model, write_csv(frame, tmp_path / "new.csv"))
    assert evaluation.test["accuracy"] == pytest.approx(15 / 18)
    assert "never saw" in str(evaluation) and "2 rows with no target" in str(evaluation)
    assert "(unseen)" in tables.report(evaluation)


@pytest.mark.parametrize("labels", [["01", "02"], ["0.50", "1.50"], [3, 10]])
def test_numeric_labels_match_in_new_table(make_table, labels):
    frame = make_houses()[["área"]]
    table = make_table(frame.assign(y=np.where(frame["área"] > 1750, *labels)))
    model = tables.fit_table(table, "y", hidden=[]).model
    assert tables.evaluate_model(model, table.path).test["accuracy"] > 0.9


def test_table_without_target_is_rejected(run, tmp_path):
    path = write_csv(make_houses().drop(columns=run.model.targets), tmp_path / "new.csv")
    with pytest.raises(tables.TableError, match="no target column"):
        tables.evaluate_model(run.model, path)


@pytest.mark.parametrize("row_count", [400, 20_000])
def test_rmse_interval_matches_normal_theory(row_count):
    rng = np.random.default_rng(0)
    actual, errors = rng.normal(0, 3, row_count), rng.normal(size=row_count)
    low, high = compute_intervals(actual, actual + errors, np.arange(row_count))["rmse"]
    assert low < np.sqrt(np.mean(errors**2)) < high
    assert high - low == pytest.approx(2 * 1.96 / np.sqrt(2 * row_count), rel=0.2)


def test_perfect_accuracy_has_a_wilson_lower_bound():
    actual = np.arange(20) % 2
    interval = compute_intervals(actual, np.eye(2)[actual], np.arange(20))["accuracy"]
    assert interval == pytest.approx([20 / (20 + 1.96**2), 1], abs=1e-3)


def test_inspection_recovers_a_linear_model(make_table):
    table = make_table(frame := make_houses(1000).drop(columns="porte"))
    model = tables.fit_table(table, "valor", hidden=[]).model
    inspector = ColumnInspector(model, table.frame, frame["valor"].to_numpy())
    actual = {item.column: item.mean for item in inspector.compute_importances()}
    # Permuting an additive term adds twice its variance to the squared error.
    terms = {"área": 100 * frame["área"], "cidade": 5e4 * (frame["cidade"] == "Belém")}
    expected = {name: 2 * term.var() / frame["valor"].var() for name, term in terms.items()}
    assert actual == pytest.approx(expected | {"data": 0}, rel=0.1, abs=0.01)
    grid, (curve,) = inspector.compute_dependence("área")
    assert np.polyfit(grid, curve, 1)[0] == pytest.approx(100, rel=0.03)
    grid, (curve,) = inspector.compute_dependence("cidade")
    np.testing.assert_allclose(curve - curve.min(), 5e4 * (grid == "Belém"), atol=2e3)
