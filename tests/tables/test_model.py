import csv
import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tg
from tests.tables.samples import make_houses, write_csv
from tinygrad_mlp import tables
from tinygrad_mlp.tables import TableError, load_model, save_model


@pytest.fixture
def model(runs):
    return runs["regression"].model


def test_loaded_model_predicts_identically(run, tmp_path):
    save_model(run.model, tmp_path / "m")
    assert load_model(tmp_path / "m").predict(run.table.path).equals(run.model.predict(run.table))


def test_version_1_file_loads(tmp_path):
    """The file was fitted on `make_houses()`. Do not regenerate it: it pins the saved format."""
    model = load_model(Path(__file__).with_name("version_1.safetensors"))
    path = tmp_path / "new.csv"
    path.write_text("área;cidade;data\n1.700;Belém;01/02/2023\n2.100;Natal;\n", encoding="utf-8")
    actual = model.predict(path)
    assert actual["porte"].tolist() == ["média", "grande"]
    assert actual["p(grande)"].tolist() == pytest.approx([0.33388, 0.97957], abs=1e-4)


def test_version_2_file_loads(tmp_path):
    """The file holds an ensemble. Do not regenerate it: it pins the saved format."""
    model = load_model(Path(__file__).with_name("version_2.safetensors"))
    path = tmp_path / "new.csv"
    path.write_text("lote,área,cidade,rua\n7,1700,Belém,r3\n8,2100,Natal,\n", encoding="utf-8")
    actual = model.predict(path, interval=0.9)
    assert (model.kind, model.group_column, model.identifiers) == (
        "ensemble",
        "lote",
        ["id", "lote"],
    )
    expected = [[218927.31, 214476.97, 223377.65], [210556.62, 206106.27, 215006.96]]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_predict_ignores_column_order_and_dialect(run, tmp_path):
    new_rows = make_houses(12, seed=1)
    expected = run.model.predict(new_rows)
    reordered = new_rows.iloc[::-1, ::-1].drop(columns=["porte", "valor", "id"]).assign(extra="x")
    actual = run.model.predict(
        write_csv(reordered.rename(columns={"área": "AREA "}), tmp_path / "new.csv")
    )
    pd.testing.assert_frame_equal(actual[::-1].reset_index(drop=True), expected, atol=1e-5)


@pytest.mark.parametrize("brazilian", [False, True])
def test_single_row_prediction_matches_batch(model, tmp_path, brazilian):
    new_rows = make_houses(12, seed=1).drop(columns="valor")
    paths = (
        write_csv(new_rows[index : index + 1], tmp_path / "new.csv", brazilian)
        for index in range(12)
    )
    actual = [model.predict(path)["valor"].item() for path in paths]
    np.testing.assert_allclose(actual, model.predict(new_rows)["valor"], rtol=1e-5)


def test_headerless_table_matches_by_position(tmp_path):
    frame, path = make_houses()[["valor", "área", "cidade"]], tmp_path / "t.data"
    frame.to_csv(path, header=False, index=False, sep=" ")
    model = tables.fit_table(tables.read_table(path), 1, hidden=[]).model
    frame.iloc[:1, 1:].to_csv(path, header=False, index=False)
    assert model.predict(path)["column 1"].item() == pytest.approx(frame["valor"][0], rel=0.05)
    path.write_text("1,2,3,4\n")
    with pytest.raises(TableError, match="4 columns cannot be matched"):
        model.predict(path)


def test_missing_column_raises_and_unseen_category_is_noted(model, tmp_path):
    path = tmp_path / "new.csv"
    with pytest.raises(TableError, match=r"no column 'cidade'\. Did you mean 'cidades'"):
        model.read(write_csv(make_houses(3).rename(columns={"cidade": "cidades"}), path))
    assert (
        "never saw 'Natal'"
        in model.read(write_csv(make_houses(3).assign(cidade="Natal"), path)).notes[0]
    )


def test_corrupted_file_is_rejected_or_predicts_identically(model, tmp_path):
    save_model(model, path := tmp_path / "m")
    original, rng, rejected_count = path.read_bytes(), np.random.default_rng(0), 0
    expected = model.predict(rows := make_houses(3))
    for trial in range(600):
        content, index = bytearray(original), rng.integers(len(original))
        if trial % 6 == 0:
            del content[index:]
        else:
            content[index] = rng.choice(list(b'0159"{[,a')) if trial % 2 else content[index] ^ 0x41
        path.write_bytes(content)
        try:
            loaded = load_model(path)
        except TableError:
            rejected_count += 1
        else:
            assert loaded.predict(rows).equals(expected)
    assert rejected_count > 500


def test_load_model_rejects_other_formats(model, tmp_path):
    (path := tmp_path / "m").write_bytes(pickle.dumps({"format": "tinygrad_mlp.tables"}))
    with pytest.raises(TableError, match="pickle"):
        load_model(path)
    tg.save({"weight": tg.ones(2)}, path)
    with pytest.raises(TableError, match="not a model"):
        load_model(path)
    save_model(model, path)
    tg.save(tg.load(path) | {"version": 3}, path)
    with pytest.raises(TableError, match="newer release"):
        load_model(path)


@pytest.mark.parametrize("semicolons", [False, True])
def test_to_csv_escapes_formulas(semicolons):
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "a;=1", 'a,"=1']
    frame = pd.DataFrame({"=name": texts, "value": -1.5})
    text = tables.to_csv(frame, semicolons=semicolons)
    for separator in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.strip(' "').startswith(("=", "+", "@", "-A"))]
    assert text.splitlines()[1] == ("'=1+1;-1,5" if semicolons else "'=1+1,-1.5")
