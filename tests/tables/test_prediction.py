"""Conformal coverage, limits on extrapolation, and the spelling of predicted labels."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.tables.samples import make_houses, write_csv
from tinygrad_mlp import tables
from tinygrad_mlp.tables import TableError


def make_noisy_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count).round(4)
    y = 3 * x + (1 + abs(x)) * rng.standard_t(3, row_count)
    label = np.array(["high", "low", "middle"])[np.digitize(y, [-1.5, 1.5])]
    return pd.DataFrame({"x": x, "y": y.round(4), "label": label})


@pytest.mark.parametrize("target", ["y", "label"])
def test_intervals_and_sets_have_the_requested_coverage(make_table, tmp_path, target):
    table = make_table(make_noisy_rows(9000, seed=0)[["x", target]])
    run = tables.fit_table(table, target, hidden=[])
    tables.save_model(run.model, tmp_path / "m")
    model, new_rows = tables.load_model(tmp_path / "m"), make_noisy_rows(10_000, seed=1)
    for coverage in (0.8, 0.95):
        output = model.predict(new_rows, interval=coverage)
        if target == "y":
            is_covered = new_rows["y"].between(output["lower(y)"], output["upper(y)"])
        else:
            sets = output["set(label)"].str.split(" | ", regex=False)
            is_covered = [label in labels for label, labels in zip(new_rows["label"], sets)]
        standard_error = np.sqrt(coverage * (1 - coverage) / len(run.test_lines))
        assert np.mean(is_covered) == pytest.approx(coverage, abs=3.5 * standard_error)


def test_interval_uses_the_finite_sample_rank_for_each_target(make_table):
    frame = make_houses()[["área", "valor"]].assign(twice=lambda frame: 2 * frame["valor"])
    model = tables.fit_table(make_table(frame), ["valor", "twice"], hidden=[]).model
    x = model.preparer.transform(frame[:19])
    model.calibrate(x, model.predict_prepared(x) + np.outer(np.arange(1, 20), [100, -200]))
    row = model.predict(frame[:1], interval=0.9).iloc[0]  # the rank is ceil(20 * 0.9) = 18
    assert row["upper(valor)"] - row["valor"] == pytest.approx(1800, abs=1)
    assert row["twice"] - row["lower(twice)"] == pytest.approx(3600, abs=1)
    with pytest.raises(TableError, match=r"19 test rows.*at most 0\.95"):
        model.predict(frame, interval=0.96)
    with pytest.raises(TableError, match="between 0 and 1"):
        model.predict(frame, interval=90)


def test_version_1_model_has_no_intervals():
    model = tables.load_model(Path(__file__).with_name("version_1.safetensors"))
    with pytest.raises(TableError, match="Fit it again"):
        model.predict(make_houses(3), interval=0.9)


def test_forecast_holds_the_trend_and_keeps_the_sign(make_table, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=200, freq="7D")})
    frame["wind"] = rng.uniform(0, 10, 200).round(2)
    frame["level"] = (300 - np.arange(200) - 9 * frame["wind"]).round(2)
    model = tables.fit_table(make_table(frame), "level", hidden=[]).model
    future = pd.DataFrame({"date": ["2030-01-01", "2090-01-01", "2030-01-01"], "wind": [1, 1, 1e6]})
    table = model.read(write_csv(future, tmp_path / "new.csv"))
    output = model.predict(table, interval=0.9)
    assert output["level"].iloc[0] == pytest.approx(output["level"].iloc[1], abs=1)
    assert 80 < output["level"].iloc[0] < 150
    assert output["level"].iloc[2] == output["lower(level)"].iloc[2] == 0
    assert sum("does not extrapolate" in note for note in table.notes) == 2


@pytest.mark.parametrize("labels", [("01", "02"), ("+1", "-1"), ("1.0", "2.0"), ("0", "1")])
def test_numeric_labels_keep_their_spelling(make_table, labels):
    frame = pd.DataFrame({"x": np.linspace(-1, 1, 40).round(2), "y": np.repeat(labels, 20)})
    model = tables.fit_table(make_table(frame), "y", hidden=[]).model
    header, *lines = tables.to_csv(model.predict(frame.iloc[[0, -1]])).splitlines()
    assert tuple(line.split(",")[0] for line in lines) == labels
    assert set(header.split(",")) == {"y", *(f"p({label})" for label in labels)}


def test_frame_is_read_with_the_training_date_order_and_sentinels(make_table):
    frame = make_houses()[["área", "data", "valor"]]
    frame.loc[::10, "área"] = -9999
    text_frame = frame.assign(data=frame["data"].dt.strftime("%d/%m/%Y"))
    table = make_table(text_frame)
    model = tables.fit_table(table, "valor", hidden=[]).model
    rows = np.flatnonzero(frame["data"].dt.day <= 12)
    np.testing.assert_allclose(
        model.predict(text_frame.iloc[rows]), model.predict(table).iloc[rows], rtol=1e-5
    )
