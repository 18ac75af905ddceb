import io

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.estimators import TablePreparer

pytestmark = pytest.mark.filterwarnings("ignore:Column .* was dropped")
ROW_COUNT = 60
ORDER = {"size": ["small", "medium", "large"]}


@pytest.fixture
def table():
    rng, indices = np.random.default_rng(0), np.arange(ROW_COUNT)
    return pd.DataFrame(
        {
            "row": indices + 1,
            "code": [f"X{index:03}" for index in indices],
            "comment": [f"said {index} things" for index in indices],
            "constant": 14.62,
            "empty": np.nan,
            "mass": np.where(indices % 10, rng.normal(50, 5, ROW_COUNT), np.nan),
            "sex": ["f", "m"] * 30,
            "colour": ["red", "green", "blue", None] * 15,
            "size": ["small", "large", "medium"] * 20,
            "day": pd.date_range("2024-01-01", periods=ROW_COUNT),
        }
    )


def transform_to_frame(preparer, table):
    return pd.DataFrame(preparer.transform(table), columns=preparer.get_feature_names_out())


def test_column_kinds_and_encodings(table):
    preparer = TablePreparer(ordered=ORDER).fit(table)
    kinds = "identifier identifier text constant empty number category category ordered date"
    assert [plan["kind"] for plan in preparer.columns_] == kinds.split()
    assert [line.split()[0] for line in preparer.summary().splitlines()] == list(table)
    assert "6 missing, filled with the median" in preparer.summary()
    matrix, filled = (
        transform_to_frame(preparer, table),
        table["mass"].fillna(table["mass"].median()),
    )
    np.testing.assert_allclose(matrix["mass"], (filled - filled.mean()) / filled.std(ddof=0), 1e-5)
    assert matrix["mass missing"].tolist() == table["mass"].isna().tolist()
    assert matrix["sex=m"].tolist() == [0, 1] * 30
    assert matrix["colour=missing"].tolist() == [0, 0, 0, 1] * 15
    assert matrix["size"][:3].tolist() == pytest.approx([-(1.5**0.5), 1.5**0.5, 0])
    weekly = matrix["day sin(week)"].to_numpy()
    np.testing.assert_allclose(weekly[7:], weekly[:-7], atol=1e-6)


def test_csv_round_trip_preserves_encoding(table):
    parsed = pd.read_csv(io.StringIO(table.to_csv(index=False)))
    np.testing.assert_allclose(
        *(TablePreparer().fit_transform(frame) for frame in (parsed, table)), atol=1e-6
    )


def test_ordered_categorical_supplies_order():
    sizes = pd.Categorical(["large", "small", "medium"], ORDER["size"], ordered=True)
    assert TablePreparer(None).fit_transform({"size": sizes}).tolist() == [[2], [0], [1]]


def test_range_scaling():
    matrix = TablePreparer("range", feature_range=(-1, 1)).fit_transform({"x": [-5, -4, -2, 3, 5]})
    assert matrix[:, 0].tolist() == pytest.approx([-1, -0.8, -0.4, 0.6, 1])


def test_pca_drops_redundant_columns():
    a, b = np.random.default_rng(0).normal(size=(2, ROW_COUNT))
    matrix = TablePreparer(n_components=0.99).fit_transform({"a": a, "b": b, "sum": a + b})
    assert matrix.shape == (ROW_COUNT, 2) and matrix.var(0).sum() == pytest.approx(3)


def test_unseen_categories_and_missing_values_are_encoded(table):
    preparer = TablePreparer(None, ordered=ORDER).fit(table)
    new = table[:1].assign(sex="x", colour="pink", size="huge", day=pd.NaT)
    row = transform_to_frame(preparer, new).iloc[0]
    assert (row["sex=m"], row.filter(like="colour").sum(), row["size"]) == (0.5, 0, 1)
    assert np.isfinite(row).all()


def test_label_variants_share_an_indicator():
    preparer = TablePreparer().fit({"member": ["yes", "no", "YES", "yes"], "code": list("aAaA")})
    actual = preparer.transform({"member": ["Yes", "No ", "maybe"], "code": list("aAb")})
    assert actual.tolist() == [[1, 1], [0, 0], [0.5, 0.5]]


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%m/%d/%y", "%d %b %Y", "%Y%m%dT%H%M%S"])
def test_text_dates_match_datetimes(table, date_format):
    days = table[["day"]]
    text = days.assign(day=days["day"].dt.strftime(date_format))
    expected = TablePreparer().fit_transform(days)[:5]  # these five alone are ambiguous
    np.testing.assert_array_equal(TablePreparer().fit(text).transform(text[:5]), expected)


def test_automatic_drop_warns(table):
    with pytest.warns(UserWarning, match="'row' was dropped") as records:
        TablePreparer(drop=["code"]).fit(table)
    assert "'code'" not in str(records[0].message) and records[0].filename == __file__


@pytest.mark.parametrize(("clip", "expected"), [(True, [30, 2012]), (False, [99, 2050])])
def test_clip_limits_numbers_and_holds_years(clip, expected):
    preparer = TablePreparer(None, clip=clip).fit({"x": [10, 20, 15], "year": [2010, 2011, 2012]})
    assert preparer.transform({"x": [99], "year": [2050]}).tolist() == [expected]


def test_columns_are_matched_by_name(table):
    preparer = TablePreparer().fit(table)
    shuffled = table.iloc[:, ::-1].drop(columns="comment").assign(extra=1)
    np.testing.assert_array_equal(preparer.transform(shuffled), preparer.transform(table))
    with pytest.raises(ValueError, match=r"no column 'mass'\. Did you mean 'Mass'"):
        preparer.transform(table.rename(columns={"mass": "Mass"}))


def test_measurements_are_not_classified_as_identifiers():
    indices = np.arange(ROW_COUNT)
    table = {
        "year": 1960 + indices,
        "x": indices - 30,
        "price": indices**2,
        "kept": indices,
        "id": indices,
    }
    preparer = TablePreparer(keep=["kept"]).fit(table)
    assert preparer.get_feature_names_out().tolist() == ["year", "x", "price", "kept"]


def test_constant_column_is_detected_despite_rounding():
    table = {"same": np.full(1000, 14.62), "x": np.linspace(0, 1, 1000)}
    assert TablePreparer().fit(table).columns_[0]["kind"] == "constant"


def test_state_round_trips_through_save(table, tmp_path):
    preparer = TablePreparer(ordered=ORDER, n_components=3, drop=["sex"]).fit(table)
    tg.save(preparer.to_state(), tmp_path / "state")
    loaded = TablePreparer.from_state(tg.load(tmp_path / "state"))
    np.testing.assert_array_equal(loaded.transform(table), preparer.transform(table))


@pytest.mark.parametrize(
    ("column", "settings", "message"),
    [
        ([*np.linspace(0, 1, 20), "?"], {}, r"'x' holds numbers, but also '\?'"),
        ([1, 2, np.inf], {}, "infinite in row 2"),
        (["low", "high", "top"], {"ordered": {"x": ["low", "high"]}}, "has 'top'"),
        (["01/02/2024", "03/04/2024"], {}, "day first or month first"),
        (["31/01/2024", "01/31/2024"], {}, "dates, day first, but row 1"),
        ([1, 1, 1], {}, "No column is left"),
        (["", " "], {"ordered": {"x": ["low", "high"]}}, "it has no values"),
        ([1, 2], {"drop": ["xx"]}, "Did you mean 'x'"),
    ],
)
def test_invalid_column_raises(column, settings, message):
    with pytest.raises(ValueError, match=message):
        TablePreparer(**settings).fit({"x": column})
