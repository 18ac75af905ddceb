"""The test set, the folds and early stopping follow time order and repeated identifiers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tests.tables.samples import make_houses
from tinygrad_mlp.estimators import MLPRegressor
from tinygrad_mlp.selection import TopologySearch
from tinygrad_mlp.tables import (
    TableError,
    evaluate_model,
    fit_table,
    load_model,
    save_model,
    training,
)


def make_random_walk(row_count=400):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"date": pd.date_range("2021-03-01", periods=row_count)})
    return frame.assign(noise=rng.normal(size=row_count), y=rng.normal(size=row_count).cumsum())


def make_visits(name="patient_id", group_count=100, group_size=8):
    """Each group has its own measurements and a random label. The rows are shuffled."""
    rng = np.random.default_rng(2)
    groups = rng.permutation(np.repeat(np.arange(group_count), group_size))
    values = rng.normal(size=(group_count, 5))[groups] + rng.normal(0, 0.05, (len(groups), 5))
    frame = pd.DataFrame(values, columns=list("abcde"))
    return frame.assign(**{name: 500 + groups}, y=rng.choice(["no", "yes"], group_count)[groups])


def get_sides(run, values):
    """Return `values`, one per row of the file, for the training rows and the test rows."""
    return (np.asarray(values)[lines - 2] for lines in (run.train_lines, run.test_lines))


TIME_LAYOUTS = {
    "ascending": lambda frame: frame,
    "descending": lambda frame: frame[::-1],
    "panel": lambda frame: pd.concat([frame[:40].assign(site=site) for site in "pqrs"]),
    "missing": lambda frame: frame.assign(date=frame["date"].mask(frame.index % 50 == 7)),
}


@pytest.mark.parametrize("layout", TIME_LAYOUTS)
def test_ordered_dates_are_tested_on_latest_rows(make_table, layout):
    frame = TIME_LAYOUTS[layout](make_random_walk())
    run = fit_table(make_table(frame), "y", hidden=[])
    train, test = get_sides(run, frame["date"])
    assert np.nanmax(train) < test.min() and 0.15 < len(test) / len(frame) < 0.25
    assert "latest by 'date'" in str(run) and run.to_dict()["split"]["kind"] == "time"


@pytest.mark.parametrize("month_format", ["%m", "%b"])
@pytest.mark.parametrize("step", [1, -1])
def test_calendar_columns_order_rows(make_table, month_format, step):
    frame = make_random_walk()[::step]
    dates = frame.pop("date").dt
    frame = frame.assign(Day=dates.day, Month=dates.strftime(month_format), Year=dates.year)
    run = fit_table(make_table(frame), "y", hidden=[])
    train, test = get_sides(run, frame.index)
    assert train.max() < test.min() and run.split.columns == ["Year", "Month", "Day"]


def test_dropped_columns_still_define_the_split(make_table):
    for frame, name, kind in (
        (make_random_walk(), "date", "time"),
        (make_visits("user"), "user", "group"),
    ):
        assert fit_table(make_table(frame, skip=name), "y", drop=name, hidden=[]).split.kind == kind


def test_random_walk_is_not_called_a_good_fit(make_table):
    run = fit_table(make_table(make_random_walk()), "y", hidden=[16])
    assert run.test["r2"] < 0.3 and "Good fit" not in str(run)


@pytest.mark.parametrize("name", ["patient_id", "Subject#", "recordingId", "animal"])
def test_repeated_identifier_stays_on_one_side(make_table, name):
    frame = make_visits(name)
    run = fit_table(make_table(frame), "y", hidden=[32])
    train, test = get_sides(run, frame[name])
    assert set(train).isdisjoint(test) and name not in run.model.inputs
    assert run.test["accuracy"] < 0.8
    assert np.ptp(run.intervals["accuracy"]) > 0.3  # of 20 groups, not of 160 rows


def test_evaluation_resamples_the_groups_of_the_model(make_table, tmp_path):
    table = make_table(frame := make_visits(group_size=16))
    save_model(fit_table(table, "y", hidden=[]).model, tmp_path / "model")
    model = load_model(tmp_path / "model")
    grouped = evaluate_model(model, table.path)
    ungrouped = evaluate_model(model, make_table(frame.drop(columns="patient_id")).path)
    for evaluation, sample_count in (grouped, 100), (ungrouped, 1600):
        expected = 2 * 1.96 * np.sqrt(0.25 / sample_count)
        assert np.ptp(evaluation.intervals["accuracy"]) == pytest.approx(expected, rel=0.25)
    assert "too narrow" in str(ungrouped) and "too narrow" not in str(grouped)


@pytest.mark.parametrize("days_per_patient", [0, 10])
def test_dated_visits_keep_patients_together(make_table, days_per_patient):
    frame = make_visits().sort_values("patient_id")
    days = np.arange(len(frame)) % 8 + days_per_patient * (frame["patient_id"] - 500)
    frame["visit"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    run = fit_table(make_table(frame), "y", hidden=[])
    train, test = get_sides(run, frame["patient_id"])
    assert train.max() < test.min() if days_per_patient else set(train).isdisjoint(test)


@pytest.mark.parametrize(
    "frame",
    [
        make_houses(),
        make_houses().rename(columns={"data": "birth_date"}).sort_values("birth_date"),
        make_houses().sort_values("cidade").assign(store_id=np.arange(150) % 4),
        make_houses().assign(shop=[f"s{index % 30}" for index in range(150)]),
        make_houses().assign(category_id=np.arange(150) % 30, customer_age=np.arange(150) % 40),
    ],
)
def test_attributes_and_categories_are_split_at_random(make_table, frame):
    assert fit_table(make_table(frame), "valor", hidden=[]).split.kind == "random"


def test_options_override_detection(make_table):
    frame = make_houses().assign(lot=np.arange(150) % 10)
    table = make_table(frame)
    train, test = get_sides(fit_table(table, "valor", time="data", hidden=[]), frame["data"])
    assert train.max() < test.min()
    train, test = get_sides(fit_table(table, "valor", group="lot", hidden=[]), frame["lot"])
    assert set(train).isdisjoint(test)
    run = fit_table(make_table(make_random_walk()), "y", split="random", hidden=[])
    assert run.test_lines.min() < 50 and "split='random'" in run.to_python_script()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "cidade"}, "needs dates or numbers"),
        ({"group": "cidade"}, "gives 3"),
        ({"time": "valor"}, "cannot name a target"),
        ({"time": "data", "split": "random"}, "cannot be combined"),
        ({"split": "time"}, "--split takes"),
    ],
)
def test_invalid_split_options_raise(make_table, options, message):
    with pytest.raises(TableError, match=message):
        fit_table(make_table(make_houses()), "valor", **options)


@pytest.mark.parametrize("option", ["time", "group"])
def test_folds_and_early_stopping_follow_the_split(make_table, monkeypatch, option):
    monkeypatch.setattr(training, "EARLY_STOPPING_MIN_ROWS", 100)
    monkeypatch.setattr(training, "MAX_SEARCH_ROWS", 200)
    original_fit, training_sets = MLPRegressor.fit, []

    def record_fit(self, X, y, **options):
        training_sets.append((y, options.get("y_val")))
        return original_fit(self, X, y, **options)

    monkeypatch.setattr(MLPRegressor, "fit", record_fit)
    original_search, searched_targets = TopologySearch.fit, []
    monkeypatch.setattr(
        TopologySearch,
        "fit",
        lambda self, X, y: searched_targets.append(y) or original_search(self, X, y),
    )
    frame = make_random_walk().drop(columns="date").assign(unit=np.arange(400) // 5)
    frame["y"] = frame["unit"]  # so that a set's targets identify its units
    run = fit_table(
        make_table(frame.sample(frac=1)), "y", model="mlp", max_time=0, **{option: "unit"}
    )
    searched = searched_targets[0]
    pairs = [(searched[train], searched[test]) for train, test in run.search.cv]
    for train, held_out in [*pairs, training_sets[-1]]:
        assert train.max() < held_out.min() if option == "time" else set(train).isdisjoint(held_out)


def test_class_that_first_occurs_late_is_trained(make_table):
    frame = make_random_walk(100).assign(y=["a", "b"] * 46 + ["c"] * 8)
    run = fit_table(make_table(frame), "y", max_time=0)
    assert {"p(a)", "p(b)", "p(c)"} < set(run.model.predict(frame))


def test_too_few_groups_per_class_is_reported(make_table):
    frame = make_visits(group_count=5).assign(y=lambda frame: frame["patient_id"] % 3)
    with pytest.raises(TableError, match="training needs every class"):
        fit_table(make_table(frame), "y")


def test_search_learns_a_rare_class(make_table):
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.normal(size=(13_000, 3)), columns=list("abc"))
    frame["y"] = rng.binomial(1, np.where(abs(frame["a"]) > 1.8, 0.25, 0.003))
    model = fit_table(make_table(frame[:3000]), "y").model
    assert roc_auc_score(frame["y"][3000:], model.predict(frame[3000:])["p(1)"]) > 0.85


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("a + 2 * b", "ab"),
        ("a * c", "ac"),
        ("exp(b / 10)", "b"),
        ("c > 50", "c"),
        ("a + b + noise", ""),
    ],
)
def test_columns_that_give_the_target_away_are_named(make_table, formula, expected):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(1, 100, (400, 3)), columns=list("abc"))
    frame["y"] = frame.assign(noise=rng.normal(0, 5, 400)).eval(formula)
    notes = " ".join(fit_table(make_table(frame), "y", hidden=[]).notes)
    assert "".join(name for name in "abc" if repr(name) in notes) == expected
