"""`tinygrad-mlp export`, compared with `TableModel.predict`."""

import json

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
reference = pytest.importorskip("onnx.reference")
pd = pytest.importorskip("pandas")

from tinygrad_mlp import tables  # noqa: E402
from tinygrad_mlp.cli import main  # noqa: E402


def make_frame(row_count):
    rng = np.random.default_rng(0)
    size, color = rng.normal(5, 1, row_count), rng.choice(["red", "açaí", "blue", ""], row_count)
    return pd.DataFrame(
        {
            "size": np.where(rng.random(row_count) < 0.1, np.nan, size),
            "color": color,
            "member": rng.choice(["no", "yes"], row_count),
            "day": pd.to_datetime(rng.integers(19000, 19900, row_count), unit="D"),
            "price": size * 10 + 5 * (color == "red") + rng.normal(size=row_count),
            "grade": np.array(["low", "mid", "high"])[np.digitize(size, [4.5, 5.5])],
            "sold": (size + rng.normal(size=row_count) > 5).astype(int),
            "aisle": rng.choice([*"ABCDEFGHIJKL", ""], row_count),
        }
    )


@pytest.mark.parametrize("target", ["price", "grade", "sold"])
@pytest.mark.parametrize("model_option", ["--hidden=8", "--model=ensemble"])
def test_graph_matches_predict(tmp_path, target, model_option):
    frame = make_frame(120)[["size", "color", "member", "day", "aisle", target]]
    frame.to_csv(table_path := tmp_path / "table.csv", index=False)
    model_path, graph_path = str(tmp_path / "table.model"), str(tmp_path / "table.onnx")
    options = ["--target", target, model_option, "--out", model_path]
    assert main(["fit", str(table_path), *options]) == 0
    for _ in range(2):  # an earlier export is replaced
        assert main(["export", model_path, graph_path]) == 0
    for existing_path in (model_path, str(table_path)):
        assert main(["export", model_path, existing_path]) == 1

    rows, model = frame.head(30).copy(), tables.load_model(model_path)
    rows.loc[0, ["size", "color", "member", "day"]] = 1e6, "unseen", "unseen", pd.NaT
    rows.loc[1, ["size", "color", "day"]] = -1e6, "N/A", pd.Timestamp("2040-01-01 06:00")
    rows.loc[2, "aisle"] = "unseen"
    days = (rows["day"] - pd.Timestamp(0)) / pd.Timedelta(days=1)
    inputs = {name: rows.assign(day=days)[name].to_numpy() for name in model.inputs}
    assert len(inputs) == 5
    proto, expected = onnx.load(graph_path), model.predict(rows)
    values, *probabilities = reference.ReferenceEvaluator(proto).run(None, inputs)
    if model.classes:
        assert values.tolist() == expected[target].tolist()
        names = [f"p({label})" for (label,) in json.loads(proto.metadata_props[0].value)]
        np.testing.assert_allclose(probabilities[0], expected[names], atol=1e-5)
    else:
        np.testing.assert_allclose(values, expected[target], rtol=1e-5)
