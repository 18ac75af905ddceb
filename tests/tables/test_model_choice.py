"""The choice between the searched network and the ensemble, and tables that need the ensemble."""

import numpy as np
import pandas as pd
import pytest

from tests.tables.samples import make_houses
from tinygrad_mlp.tables import TableError, fit_table, inspection, training


def make_sales(row_count, store_count, store_effect):
    rng = np.random.default_rng(4)
    stores, price = rng.integers(0, store_count, row_count), rng.uniform(-2, 2, row_count).round(3)
    sales = store_effect * rng.normal(size=store_count)[stores] + np.cos(2 * price)
    frame = pd.DataFrame({"store": np.char.add("s", stores.astype(str)), "price": price})
    return frame.assign(sales=(sales + rng.normal(0, 0.3, row_count)).round(3))


def test_linear_target_keeps_the_small_network(make_table):
    run = fit_table(make_table(make_houses()[["área", "cidade", "valor"]]), "valor", max_time=0)
    assert (run.to_dict()["model"], run.hidden) == ("mlp", [])
    assert "Kept the small network" in str(run)


def test_every_category_of_a_large_column_is_learned(make_table):
    run = fit_table(make_table(make_sales(4000, 250, store_effect=3)), "sales", max_time=0)
    # The noise allows an R2 of 0.99, and the 100 most frequent stores alone about 0.5.
    assert run.model.kind == "ensemble" and run.test["r2"] > 0.93
    losses, error = run.choice.losses, run.choice.standard_error
    assert losses["mlp"] - losses["ensemble"] > error > 0 and "Kept the ensemble" in str(run)


def test_irrelevant_category_column_is_dropped(make_table):
    frame = make_sales(900, 140, store_effect=0)
    run = fit_table(make_table(frame), "sales", max_time=0)
    test_rows = run.table.frame.loc[run.test_lines]
    noise = test_rows["sales"] - np.cos(2 * test_rows["price"])
    assert run.test["r2"] > 1 - np.mean(noise**2) / test_rows["sales"].var(ddof=0) - 0.03
    assert run.model.inputs == ["price"] and run.uses["store"].startswith("dropped")
    assert len(run.model.predict(make_table(frame[["price"]]).path)) == 900


def test_category_column_that_matters_only_in_an_interaction_is_kept(make_table):
    frame = make_sales(750, 25, store_effect=0)
    frame["price"] -= frame.groupby("store")["price"].transform("mean")
    frame["sales"] = frame["price"] * np.where(frame["store"].str[1:].astype(int) % 2, 1, -1)
    assert fit_table(make_table(frame), "sales", model="ensemble").test["r2"] > 0.9


@pytest.mark.parametrize("model", ["auto", "ensemble"])
def test_test_rows_do_not_affect_the_choice_or_the_model(make_table, model):
    frame = make_sales(200, 12, store_effect=1)
    first = fit_table(make_table(frame), "sales", model=model, max_time=0)
    changed = frame.copy()
    changed.loc[first.test_lines - 2, ["price", "sales"]] *= -5
    changed.loc[first.test_lines - 2, "store"] = "new"
    second = fit_table(make_table(changed), "sales", model=model, max_time=0)
    assert second.test["r2"] < first.test["r2"] and second.choice == first.choice
    assert second.model.predict(frame).equals(first.model.predict(frame))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("option", ["time", "group"])
def test_members_are_validated_as_the_test_set_is(make_table, monkeypatch, option, is_large):
    monkeypatch.setattr(training, "EARLY_STOPPING_MIN_ROWS", 100 if is_large else 1000)
    frame = make_sales(200, 3, store_effect=1).assign(unit=np.arange(200) % 40)
    run = fit_table(make_table(frame), "sales", max_time=0, **{option: "unit"})
    assert run.model.kind == "ensemble"
    units, ensemble = run.table.frame["unit"][run.train_lines].to_numpy(), run.model.estimator
    for train, validation in ensemble.cv:
        assert set(units[train]).isdisjoint(units[validation])
        assert option == "group" or (units[validation] > units[train].max()).all()
    assert len(ensemble.module_.members) == 5


def test_ensemble_of_a_time_split_learns_from_the_latest_rows(make_table):
    frame = make_sales(400, 3, store_effect=0).assign(day=np.arange(400) // 2)
    frame.loc[(frame["day"] >= 140) & (frame.index % 2 == 0), ["store", "sales"]] = "new", 5.0
    run = fit_table(make_table(frame), "sales", time="day", drop="day", model="ensemble")
    assert run.model.predict(frame[frame["store"] == "new"])["sales"].mean() > 4


@pytest.mark.parametrize(("model", "expected"), [("auto", "mlp"), ("ensemble", "ensemble")])
def test_truth_table_is_not_used_for_a_comparison(make_table, model, expected):
    xor = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [0, 1, 1, 0]})
    run = fit_table(make_table(pd.concat([xor] * 3)), "y", model=model)
    assert (run.model.kind, run.choice.losses, run.test["accuracy"]) == (expected, {}, 1)


@pytest.mark.parametrize("options", [{"hidden": []}, {"strategy": "grow"}])
def test_network_options_imply_mlp(make_table, options):
    table = make_table(make_sales(200, 3, store_effect=1))
    run = fit_table(table, "sales", max_time=0, **options)
    assert (run.model.kind, run.choice.losses) == ("mlp", {})
    with pytest.raises(TableError, match="not to --model ensemble"):
        fit_table(table, "sales", model="ensemble", **options)


def test_wide_table_inspects_the_columns_that_the_ensemble_uses(make_table, monkeypatch):
    monkeypatch.setattr(inspection, "MAX_COLUMN_COUNT", 2)
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 4)), columns=list("abcd"))
    table = make_table(frame := make_sales(400, 12, store_effect=1).join(noise))
    model = fit_table(table, "sales", model="ensemble").model
    inspector = inspection.ColumnInspector(model, table.frame, frame["sales"].to_numpy())
    assert {item.column for item in inspector.compute_importances()} == {"store", "price"}
