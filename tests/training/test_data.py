"""Every data format gives the result of float32 arrays, or an error that names the index."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.training.reference_loop import (
    LABELS,
    X,
    Y,
    assert_matches_reference,
    make_model_and_optimizer,
)
from tinygrad_mlp import nn
from tinygrad_mlp.nn import functional as F

INTEGER_X = np.abs(X * 2).round()  # exact in every dtype


def make_memory_mapped(array, directory):
    np.save(path := directory / f"{array.ndim}.npy", array)
    return np.load(path, mmap_mode="r")


def make_record_field(array, _):
    records = np.zeros(len(array), [("flag", "u1"), ("value", array.dtype, array.shape[1:])])
    records["value"] = array
    return records["value"]


def make_pandas_object(array, _):
    library = pytest.importorskip("pandas")
    if array.ndim == 1:
        return library.Series(array, index=np.arange(len(array))[::-1])
    return library.DataFrame(array).astype({0: "int64", 1: "Float64"})


CONVERTERS = {
    "tensor": lambda a, _: tg.tensor(a),
    "list": lambda a, _: a.tolist(),
    "pandas": make_pandas_object,
    "column-major": lambda a, _: np.asfortranarray(a),
    "strided": lambda a, _: np.stack([a, a + 1], axis=-1)[..., 0],
    "reversed": lambda a, _: np.flip(np.flip(a).copy()),
    "read-only": lambda a, _: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "mapped": make_memory_mapped,
    "field": make_record_field,
} | {
    name: lambda a, _, name=name: a.astype(name)
    for name in ["uint8", "int16", "int32", "int64", "float16", "float64", ">f4", "object"]
}


@pytest.mark.parametrize("batch_size", [None, 5])
@pytest.mark.parametrize("data_format", CONVERTERS)
def test_result_is_independent_of_data_format(fit, data_format, batch_size, tmp_path):
    x, y = CONVERTERS[data_format](INTEGER_X, tmp_path), CONVERTERS[data_format](LABELS, tmp_path)

    def fit_converted(model, loss_fn, optimizer, *_, **options):
        return fit(model, loss_fn, optimizer, x, y, **options | {"validation": (x, y)})

    options = {"epochs": 2, "batch_size": batch_size, "validation": (INTEGER_X, LABELS)}
    assert_matches_reference(
        fit_converted, loss_fn=nn.CrossEntropyLoss(), x=INTEGER_X, y=LABELS, **options
    )


@pytest.mark.parametrize("dtype", [bool, int])
def test_integer_targets_are_converted_for_float_losses(fit, dtype):
    def fit_converted(model, loss_fn, optimizer, x, y, **options):
        return fit(model, loss_fn, optimizer, x, y.astype(dtype), **options)

    assert_matches_reference(
        fit_converted, loss_fn=nn.BCEWithLogitsLoss(), y=(Y > 0).astype(np.float32)
    )


@pytest.mark.parametrize("order", ["C", "F"])
def test_multidimensional_rows_match_reference(fit, order):
    x = np.array(X.reshape(23, 2, 2), order=order)
    assert_matches_reference(fit, lambda: nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), x=x)


def test_tuples_pass_multiple_inputs_and_sample_weights(fit):
    class GroupOffsetModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.offsets = nn.Linear(4, 3), nn.Parameter(tg.randn(3, 3))

        def forward(self, x, group):
            return self.linear(x) + self.offsets[group]

    def compute_weighted_loss(logits, labels, weight):
        return (F.cross_entropy(logits, labels, reduction="none") * weight).mean()

    x, y = (X, LABELS[::-1].copy()), (LABELS, np.abs(Y[:, 0]))
    assert_matches_reference(
        fit, GroupOffsetModel, loss_fn=compute_weighted_loss, x=x, y=y, validation=(x, y)
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", ">f4"])
@pytest.mark.parametrize("batch_size", [None, 5])
def test_in_place_model_does_not_modify_data(fit, batch_size, dtype):
    class InPlaceLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(0.5))

    def fit_converted(model, loss_fn, optimizer, _, y, **options):
        return fit(model, loss_fn, optimizer, x, y, **options | {"validation": (x, y)})

    x = X.astype(dtype)
    assert_matches_reference(
        fit_converted, lambda: InPlaceLinear(4, 3), batch_size=batch_size, validation=(X, Y)
    )
    assert (x == X).all()


@pytest.mark.parametrize(
    ("value", "dtype", "description"),
    [
        (np.nan, "float32", "NaN"),
        (-np.inf, "float16", "-inf"),
        (1e300, "float64", r"1e\+300, which is infinite in float32"),
        ("n/a", "object", "'n/a'"),
        (None, "object", "None"),
    ],
)
@pytest.mark.parametrize("name", ["x", "y", "validation x"])
def test_invalid_value_error_names_row_and_column(name, value, dtype, description):
    data = {"x": X, "y": Y, "validation x": X}
    data[name] = data[name].astype(dtype)
    data[name][17, 2] = value
    (model, optimizer), (x, y, x_val) = make_model_and_optimizer(), data.values()
    with pytest.raises(
        (ValueError, TypeError), match=f"^{name} has {description}.* row 17, column 2"
    ):
        tg.fit(model, nn.MSELoss(), optimizer, x, y, validation=(x_val, Y))


def test_masked_values_are_rejected():
    model, optimizer = make_model_and_optimizer()
    with pytest.raises(ValueError, match="x has masked values"):
        tg.fit(model, nn.MSELoss(), optimizer, np.ma.masked_greater(X, 1), Y)


def test_validation_columns_are_matched_by_name(fit):
    table = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))

    def fit_dataframe(model, loss_fn, optimizer, _, y, **options):
        options["validation"] = table[list("dbca")], y
        return fit(model, loss_fn, optimizer, table, y, **options)

    assert_matches_reference(fit_dataframe, validation=(X, Y))


def test_integer_inputs_are_features_for_custom_module(fit):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

        def forward(self, x):
            return self.layer(x)

    def fit_integers(model, loss_fn, optimizer, x, y, **options):
        return fit(model, loss_fn, optimizer, INTEGER_X.astype(int), y, **options)

    assert_matches_reference(fit_integers, Network, x=INTEGER_X)


@pytest.mark.parametrize(
    ("loss_fn", "x", "y", "message"),
    [
        (nn.CrossEntropyLoss(), X, X[:, :1] > 0, "one output"),
        (nn.BCEWithLogitsLoss(), X, np.sign(X[:, :1]), "from -1 to 1"),
        (lambda out, y: ((out - y) ** 2).mean(), X, X[:, 0], "every row with every other"),
        (nn.MSELoss(), [[1, 2, 3, 4], [1]], [[0], [1]], "same length"),
        (nn.MSELoss(), tg.utils.data.TensorDataset(tg.ones(2, 4)), None, "its own batches"),
    ],
)
def test_unlearnable_data_is_rejected(fit, loss_fn, x, y, message):
    model = nn.Linear(4, 1)
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model, loss_fn, tg.optim.SGD(model.parameters()), x, y)


def test_inputs_computed_from_parameters_are_rejected(fit):
    first, model = nn.Linear(4, 4), nn.Linear(4, 3)
    optimizer = tg.optim.SGD([*first.parameters(), *model.parameters()])
    with pytest.raises(ValueError, match="inside the model"):
        fit(model, nn.MSELoss(), optimizer, first(tg.ones(len(Y), 4)), Y)
