import json

import numpy as np
import pandas as pd
import pytest

from tests.tables.samples import make_houses
from tinygrad_mlp.estimators import MLPClassifier, MLPRegressor
from tinygrad_mlp.tables import TableError, fit_table, read_table, report, training


def test_network_beats_trivial_baseline(run):
    score = "accuracy" if run.model.classes else "r2"
    assert min(run.test[score], run.baselines["linear"][score]) > 0.89
    assert run.baselines["trivial"][score] < 0.65
    assert run.uses["id"].startswith("dropped")


def test_reported_score_matches_model_on_test_lines(runs):
    run = runs["regression"]
    errors = (run.model.predict(run.table)["valor"] - run.table.frame["valor"])[run.test_lines]
    assert run.test["mae"] == pytest.approx(errors.abs().mean(), rel=1e-3)
    assert sorted([*run.train_lines, *run.test_lines]) == list(range(2, 152))


def test_summary_is_json_serializable(run):
    summary = json.loads(json.dumps(run.to_dict(), allow_nan=False))
    assert (summary["rows"], summary["test_rows"]) == (150, 30)
    assert summary["columns"]["área"] == "number, decimal comma"
    assert summary["columns"]["data"] == "date, day first"


def test_test_rows_do_not_leak_into_model(make_table):
    frame = make_houses().drop(columns="porte")
    frame.loc[::7, "área"] = np.nan
    first = fit_table(make_table(frame), "valor", hidden=[4])
    changed = frame.copy()
    changed.loc[first.test_lines - 2, ["área", "valor"]] *= 3
    changed.loc[first.test_lines - 2, "cidade"] = "Natal"
    second = fit_table(make_table(changed), "valor", hidden=[4])
    assert second.test["r2"] != first.test["r2"]
    assert second.model.preparer.columns_ == first.model.preparer.columns_
    assert second.model.predict(frame).equals(first.model.predict(frame))


@pytest.mark.parametrize("target", ["porte", "valor"])
def test_duplicates_are_never_split(make_table, monkeypatch, target):
    frame = pd.concat([make_houses(60)] * 3).assign(id=range(180))
    estimator_class = MLPClassifier if target == "porte" else MLPRegressor
    original_fit, training_inputs = estimator_class.fit, []

    def record_fit(self, X, y, **options):
        training_inputs.append(X)
        return original_fit(self, X, y, **options)

    monkeypatch.setattr(estimator_class, "fit", record_fit)
    run = fit_table(make_table(frame), target, max_time=0)
    area = run.table.frame["área"]
    assert run.duplicates == 120
    assert set(area[run.train_lines]).isdisjoint(area[run.test_lines])
    assert sum(len(X) < len(run.train_lines) for X in training_inputs) > 3
    for X in training_inputs:  # each training subset has all three copies of a row, or none
        assert set(np.unique(X[:, 0], return_counts=True)[1]) == {3}


@pytest.mark.parametrize("has_id", [True, False])
def test_low_cardinality_inputs_score_without_bias(make_table, has_id):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"sex": rng.choice(["m", "f"], 600), "deck": rng.choice(6, 600)})
    frame["lived"] = (frame["sex"] == "f") ^ (rng.random(600) < 0.15)
    run = fit_table(make_table(frame.reset_index(drop=not has_id)), "lived", hidden=[])
    assert run.test["accuracy"] > 0.75
    assert any("rough" in note for note in run.notes) != has_id


def test_rows_without_target_are_counted_and_excluded(make_table):
    frame = make_houses().astype({"valor": object})
    frame.loc[[3, 4, 9], "valor"] = ["NA", "", "?"]
    run = fit_table(make_table(frame), "valor", hidden=[])
    assert (run.to_dict()["rows"], run.to_dict()["rows_without_target"]) == (150, 3)
    assert {5, 6, 11}.isdisjoint([*run.train_lines, *run.test_lines])
    assert "3 rows with no target, first on line 5" in " ".join(run.notes)


@pytest.mark.parametrize(
    ("name", "values", "requested_task", "task"),
    [
        ("y", [3, 4, 5], None, "classification"),
        ("y", [3, 4, 5], "regression", "regression"),
        ("y", [0.5, 1.5, 2.5], None, "regression"),
        ("y", range(15), None, "regression"),
        ("Class", range(15), None, "classification"),
        ("y", ["EU", "NA", "AS"], None, "classification"),
    ],
)
def test_task_is_inferred_from_target(make_table, name, values, requested_task, task):
    frame = make_houses(60)[["área"]].assign(**{name: np.resize(values, 60)})
    model = fit_table(make_table(frame), name, task=requested_task, hidden=[]).model
    assert model.task == task
    assert task == "regression" or model.classes == [[value] for value in sorted(values)]


def test_multiple_targets_keep_their_units(make_table):
    frame = make_houses()[["área"]].eval("small = área / 1e6\nfar = área + 1e10")
    run = fit_table(make_table(frame), ["small", 3], hidden=[])
    np.testing.assert_allclose(run.model.predict(frame)["small"], frame["small"], atol=5e-5)
    np.testing.assert_allclose(run.model.predict(frame)["far"], frame["far"], rtol=0, atol=50)
    assert list(run.test["targets"]) == ["small", "far"]


def test_multiple_class_targets_get_labels_and_probabilities(make_table):
    frame = make_houses()[["área", "porte"]].assign(cara=lambda f: (f["área"] > 2400).astype(int))
    actual = fit_table(make_table(frame), ["porte", "cara"], hidden=[]).model.predict(frame)
    assert (actual[["porte", "cara"]] == frame[["porte", "cara"]]).to_numpy().mean() > 0.9
    np.testing.assert_allclose(actual["p(cara=0)"] + actual["p(cara=1)"], 1, atol=1e-5)


def test_search_runs_on_minimum_row_count(make_table):
    run = fit_table(make_table(make_houses(10)[["área", "valor"]]), "valor", max_time=0)
    assert (len(run.train_lines), len(run.test_lines)) == (8, 2)


XOR = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [0, 1, 1, 0]})


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_truth_table_has_no_test_set(make_table, task):
    run = fit_table(make_table(pd.concat([XOR] * 3)), "y", task=task)
    assert run.model.predict(XOR)["y"].round().tolist() == [0, 1, 1, 0]
    assert (run.to_dict()["train_rows"], run.to_dict()["test_rows"]) == (12, 0)
    for text in str(run), report(run):
        assert "Training set" in text and "Not tested" in text and "test row" not in text


def test_noisy_xor_has_test_set(make_table):
    frame = pd.concat([XOR] * 20)
    frame[["a", "b"]] += np.random.default_rng(0).normal(0, 0.1, (80, 2))
    run = fit_table(make_table(frame), "y")
    assert (len(run.test_lines), run.test["accuracy"]) == (16, 1)


def test_dataframe_argument_is_rejected():
    with pytest.raises(TableError, match="read_table"):
        fit_table(make_houses(), "porte")


def test_predictions_are_invariant_to_input_scale(make_table):
    frames = [make_houses()[["área", "valor"]] * [scale, 1] for scale in (1, 1e-200)]
    unscaled, scaled = (fit_table(make_table(frame), "valor", hidden=[4]) for frame in frames)
    np.testing.assert_allclose(scaled.predicted, unscaled.predicted, rtol=1e-3)


def test_dataframe_and_file_predictions_match(make_table):
    frame = make_houses().assign(
        Nova=np.resize(["TRUE", "FALSE"], 150), CEP=np.resize(["01310", "04538", "20040"], 150)
    )
    table = make_table(frame, categorical="CEP")
    model = fit_table(table, "valor", hidden=[4]).model
    other = pd.read_csv(table.path).rename(columns=str.lower)
    other["cidade"] = other["cidade"].str.upper()
    np.testing.assert_array_equal(model.predict(other), model.predict(table.path))
    with pytest.raises(TableError, match="no column 'CEP'"):
        model.predict(other.drop(columns="cep"))


def test_class_of_duplicates_stays_in_training_set(make_table):
    frame = pd.concat(
        [make_houses(40).assign(porte="a"), *[make_houses(1, seed=1).assign(porte="b")] * 3]
    )
    run = fit_table(make_table(frame), "porte", max_time=0)
    assert {42, 43, 44} < set(run.train_lines)
    assert run.model.classes == [["a"], ["b"]]


def test_large_table_uses_sampling_and_early_stopping(make_table, monkeypatch):
    monkeypatch.setattr(training, "MAX_SEARCH_ROWS", 100)
    monkeypatch.setattr(training, "EARLY_STOPPING_MIN_ROWS", 200)
    run = fit_table(make_table(make_houses(400)), "porte", model="mlp", max_time=0)
    assert "sample of 100" in " ".join(run.notes)
    assert run.history is run.model.estimator.history_
    assert run.test["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (make_houses(), {"target": "prote"}, "Did you mean 'porte'"),
        (make_houses(), {"target": 7}, "from 1 to 6"),
        (make_houses(), {"target": "data"}, "holds dates"),
        (make_houses(), {"target": ["porte", "valor"]}, "a model for each"),
        (make_houses(), {"task": "regression"}, "holds text"),
        (make_houses(), {"target": "valor", "task": "classification"}, "limit is 1,000 classes"),
        (make_houses(), {"drop": "porte"}, "do not drop it"),
        (make_houses(), {"hidden": [20_000, 20_000]}, "limit"),
        (make_houses(), {"hidden": [4, 0]}, "above 0"),
        (make_houses(), {"model": "forest"}, "--model takes"),
        (make_houses(9), {}, "at least 10"),
        (make_houses().assign(porte="a"), {}, "only one class"),
        (make_houses().assign(valor=1e99), {}, "line 2 has '1e.99'"),
        (make_houses()[["id", "porte"]], {"drop": "id"}, "No column is left"),
        (XOR, {"target": "y"}, "repeat its rows"),
        (make_houses().eval("valor = valor * 1e-200"), {"target": "valor"}, "must reach 1e-30"),
    ],
)
def test_invalid_fit_arguments_raise(make_table, frame, options, message):
    with pytest.raises(TableError, match=message):
        fit_table(make_table(frame), **{"target": "porte", **options})


def test_keep_retains_row_counter_column(tmp_path):
    path = tmp_path / "counted.csv"
    path.write_text("n,noise,y\n" + "".join(f"{n},{n * 7 % 5},{n * n}\n" for n in range(1, 61)))
    runs = [fit_table(read_table(path), "y", keep=keep, hidden=[8]) for keep in ([], ["n"])]
    assert runs[0].test["r2"] < 0.5 < 0.95 < runs[1].test["r2"]
