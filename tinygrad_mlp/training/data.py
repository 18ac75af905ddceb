"""Training data: validated once, never modified, and converted one batch at a time."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes, nn, ops
from ..autograd import Tensor, apply
from ..core import sort_topologically, wrap_array
from ..errors import report_usage_error
from ..methods import collect_leaves
from ..nn import functional
from ..ops import Op
from ..utils.data import DataLoader, Dataset

# Reads rows through NumPy, for arrays that no kernel supports, such as int16 or a record field.
_gather_rows = Op("gather_rows", lambda indices, array, dtype: array[indices].astype(dtype))

type Batch = tuple[list[Any], list[Any]]  # the inputs and the targets

_FINITE_CHECK_BLOCK_SIZE = 2**16  # elements; a block stays in cache between its min and its max


class DataArray:
    """One `array` of `x` or `y`, and the `dtype` in which the model or the loss receives it."""

    def __init__(self, array: np.ndarray, dtype: dtypes.dtype) -> None:
        self.array, self.dtype = array.view(), dtype
        self.array.flags.writeable = False
        has_flat_rows = array.ndim <= 2 or array[0].flags.c_contiguous
        has_item_strides = not any(stride % array.itemsize for stride in array.strides)
        self._is_native = (
            array.dtype in dtypes.DTYPE_BY_NUMPY and has_flat_rows and has_item_strides
        )

    def load_rows(self, row_indices: Tensor | None) -> Tensor:
        """Return a copy of the rows at `row_indices`, or of all rows if it is None."""
        if not self._is_native:
            if row_indices is None:
                row_indices = wrap_array(np.arange(len(self.array)))
            return apply(_gather_rows, row_indices, array=self.array, dtype=self.dtype.numpy)
        source = wrap_array(self.array.view(dtypes.get_array_dtype(self.array).numpy))
        rows = (source if row_indices is None else source[row_indices]).to(self.dtype)
        # The model may modify its input in place. If it does not, the compiler removes the copy.
        return rows.clone() if rows is source else rows


class ArrayData:
    """The arrays of a model's `inputs` and of its loss's `targets`, with a row for each example."""

    def __init__(self, inputs: list[DataArray], targets: list[DataArray], row_count: int) -> None:
        self.inputs, self.targets, self.row_count = inputs, targets, row_count


class BatchSource(NamedTuple):
    """A task computes `loss_fn` on the rows of `data` at `row_indices`, or all if it is empty."""

    data: ArrayData | None  # None for a streamed batch
    row_indices: np.ndarray
    loss_fn: Any

    def load_batch(self) -> Batch:
        assert self.data is not None
        indices = wrap_array(self.row_indices) if len(self.row_indices) else None
        inputs = [array.load_rows(indices) for array in self.data.inputs]
        return inputs, [array.load_rows(indices) for array in self.data.targets]


class TrainingData(ArrayData):
    """Validated inputs and targets with the same row count.

    Args:
        x, y: the arguments of `fit`.
        model, loss_fn: inspected to decide whether integer data holds features or indices.
        float_dtype: the dtype of the model's parameters.
        name_prefix: precedes "x" and "y" in error messages.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        model: Any,
        loss_fn: Any,
        float_dtype: dtypes.dtype,
        name_prefix: str = "",
    ) -> None:
        inputs = _convert_to_arrays(x, f"{name_prefix}x", float_dtype)
        targets = _convert_to_arrays(y, f"{name_prefix}y", float_dtype)
        row_counts = {name: len(array) for name, array in (inputs | targets).items()}
        row_count = max(row_counts.values(), default=0)
        if len(set(row_counts.values())) > 1:
            counts = ", ".join(f"{name} has {count}" for name, count in row_counts.items())
            raise ValueError(f"Every array needs one row for each example, but {counts}.")
        if not row_count:
            raise ValueError(f"{name_prefix}x has no rows, so there is nothing to fit.")
        input_arrays = [
            DataArray(array, _infer_input_dtype(array, model, float_dtype))
            for array in inputs.values()
        ]
        target_arrays = [
            DataArray(array, _infer_target_dtype(array, loss_fn, float_dtype))
            for array in targets.values()
        ]
        super().__init__(input_arrays, target_arrays, row_count)
        if targets and (
            isinstance(loss_fn, nn.BCEWithLogitsLoss)
            or loss_fn is functional.binary_cross_entropy_with_logits
        ):
            _check_binary_targets(*next(iter(targets.items())))


def compute_loss(model: Callable[..., Any], loss_fn: Callable[..., Any], batch: Batch) -> Tensor:
    """Return `loss_fn(model(*inputs), *targets)` for `batch`."""
    inputs, targets = batch
    prediction = model(*inputs)
    has_one_output = getattr(prediction, "shape", ())[1:] == (1,)
    if has_one_output and _expects_class_labels(getattr(loss_fn, "loss_fn", loss_fn)):
        raise ValueError(
            "The model has one output, and this loss needs one for each class, so nothing "
            "would be learned. For two classes, give it two outputs, or use BCEWithLogitsLoss."
        )
    loss = loss_fn(prediction, *targets)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(
            f"loss_fn must return a tensor with one element, not {actual}. "
            "Reduce it with .mean(), and do not call .item()."
        )
    if has_one_output:
        vectors = [target for target in targets if isinstance(target, Tensor) and target.ndim == 1]
        _check_target_broadcast(loss, [vector.array for vector in vectors])
    return loss


def _check_target_broadcast(loss: Tensor, target_vectors: list[np.ndarray]) -> None:
    """Detect an (n, 1) prediction minus an (n,) target in a user's loss, as built-in losses do."""
    if not target_vectors or loss.grad_fn is None or (row_count := len(target_vectors[0])) == 1:
        return
    for node in sort_topologically([loss.grad_fn]):
        if (
            node.op is ops.sub
            and node.shape == (row_count, row_count)
            and any(value is vector for value in node.values for vector in target_vectors)
        ):
            report_usage_error(
                f"The prediction has shape ({row_count}, 1) and the target ({row_count},), so the "
                "loss compares every row with every other. Pass y as a column, with reshape(-1, 1)."
            )


def check_independent_of_params(x: Any, params: list[Tensor]) -> None:
    """Raise if `x` was computed from `params`, since no gradient flows into the data."""
    for value in x if isinstance(x, tuple) else (x,):
        requires_grad = isinstance(value, Tensor) and value.requires_grad
        if requires_grad and not set(params).isdisjoint([value, *collect_leaves(value)]):
            raise ValueError(
                "x is, or was computed from, a parameter of the optimizer, and fit propagates no "
                "gradient into its data. Compute it inside the model, or pass x.detach()."
            )


def align_columns(data: Any, reference: Any) -> Any:
    """Return `data` with its columns in the order of `reference`, if both are DataFrames."""
    if isinstance(data, tuple) and isinstance(reference, tuple):
        return (*map(align_columns, data, reference, strict=False), *data[len(reference) :])
    expected, actual = (list(getattr(table, "columns", ())) for table in (reference, data))
    is_permutation = set(expected) == set(actual) and len(set(actual)) == len(actual)
    return data[expected] if is_permutation and expected != actual else data


def _convert_to_arrays(data: Any, name: str, float_dtype: dtypes.dtype) -> dict[str, np.ndarray]:
    """Return the arrays of `data`, keyed by the names that error messages use for them."""
    if not isinstance(data, tuple):
        return {name: _convert_to_array(data, name, float_dtype)}
    items = {f"{name}[{index}]": item for index, item in enumerate(data)}
    return {key: _convert_to_array(item, key, float_dtype) for key, item in items.items()}


def _convert_to_array(data: Any, name: str, float_dtype: dtypes.dtype) -> np.ndarray:
    if isinstance(data, np.ndarray) and type(data) is not np.ndarray and np.ma.is_masked(data):
        raise ValueError(f"{name} has masked values. Impute them or drop their rows first.")
    if isinstance(data, Dataset | DataLoader):
        raise TypeError(
            f"{name} is a {type(data).__name__}, but with arrays fit makes its own batches. Pass "
            "the inputs as x and the targets as y, or one DataLoader in place of both."
        )
    try:
        array = data.array if isinstance(data, Tensor) else np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of {name} must all have the same length.") from error
    if not array.ndim:
        raise TypeError(
            f"{name} must be a tensor or a dense array with a row for each example, not a "
            f"{type(data).__name__}."
        )
    if array.dtype.kind not in "biuf":  # a DataFrame of floats and bools gives an object array
        element_types = set(map(type, array.flat))
        if invalid_types := {cls for cls in element_types if not issubclass(cls, Real | np.bool_)}:
            index, value = next(
                item for item in np.ndenumerate(array) if type(item[1]) in invalid_types
            )
            raise TypeError(
                f"{name} has {value!r} at {_format_index(*index)}, and fit needs numbers. "
                "First encode text and categories, and impute missing values."
            )
        array = array.astype(float_dtype.numpy)
    if array.dtype.kind == "f" and array.size:
        _check_finite(array, name, float_dtype)
    return array


def _format_index(row: int, *columns: int) -> str:
    column = f", column {columns[0] if len(columns) == 1 else columns}" if columns else ""
    return f"row {row}{column} (counting from 0)"


def _check_finite(array: np.ndarray, name: str, float_dtype: dtypes.dtype) -> None:
    max_value = float(np.finfo(float_dtype.numpy).max)
    block_row_count = max(1, _FINITE_CHECK_BLOCK_SIZE * len(array) // array.size)
    for start in range(0, len(array), block_row_count):
        block = array[start : start + block_row_count]
        if not -max_value <= float(block.min()) <= float(block.max()) <= max_value:
            row, *columns = np.argwhere(~(np.abs(block, dtype=np.float64) <= max_value))[0].tolist()
            value = block[(row, *columns)]
            description = (
                "NaN" if np.isnan(value) else f"{value}, which is infinite in {float_dtype.name},"
            )
            raise ValueError(
                f"{name} has {description} at {_format_index(start + row, *columns)}. "
                "Impute or drop such values first; one would propagate to every weight."
            )


def _check_binary_targets(name: str, array: np.ndarray) -> None:
    low, high = float(array.min(initial=1)), float(array.max(initial=0))
    if low < 0 or high > 1:
        raise ValueError(
            f"{name} ranges from {low:g} to {high:g}, and BCEWithLogitsLoss needs targets between "
            "0 and 1. Encode the two classes as 0 and 1."
        )


def _infer_input_dtype(array: np.ndarray, model: Any, float_dtype: dtypes.dtype) -> dtypes.dtype:
    """Keep integers as indices, unless the first layer of `model` reads them as features."""
    if array.dtype.kind in "bf" or array.dtype == np.uint8:
        return float_dtype
    if array.ndim > 1 and _get_input_feature_count(model) == array[0].size:
        return float_dtype
    while isinstance(model, nn.Sequential) and len(model):
        layers = (layer for layer in model if not isinstance(layer, nn.Flatten | nn.Dropout))
        model = next(layers, None)
    return float_dtype if isinstance(model, nn.Linear) else dtypes.int64


def _get_input_feature_count(model: Any) -> int | None:
    """Return the width of the first layer, or None if it is unknown or `model` has an Embedding."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    first_layer = next((module for module in modules if list(module.parameters(False))), None)
    has_embedding = any(isinstance(module, nn.Embedding) for module in modules)
    if isinstance(first_layer, nn.Linear | nn.BatchNorm1d | nn.LayerNorm) and not has_embedding:
        return int(next(first_layer.parameters()).shape[-1])
    return None


def _expects_class_labels(loss_fn: Any) -> bool:
    functions = functional.cross_entropy, functional.nll_loss
    return isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss) or loss_fn in functions


def _infer_target_dtype(array: np.ndarray, loss_fn: Any, float_dtype: dtypes.dtype) -> dtypes.dtype:
    if _expects_class_labels(loss_fn):
        has_labels = array.dtype.kind != "f" or (array.ndim == 1 and not (array % 1).any())
        return dtypes.int64 if has_labels else float_dtype
    is_builtin_loss = getattr(loss_fn, "__module__", "").startswith(nn.__name__)
    return float_dtype if is_builtin_loss or array.dtype.kind in "bf" else dtypes.int64
