"""Exports a `TableModel` to ONNX, with the encoding of its columns."""

import json
import math
import os

import numpy as np

from .. import dtypes
from ..autograd import Tensor, no_grad
from ..creation import as_tensor, zeros
from ..errors import require_module
from ..estimators.columns import CYCLE_DAYS, Plan
from ..estimators.labels import MISSING_MARKERS
from ..learn.symbolic import make_affine_size
from ..methods.manipulation import column_stack
from ..onnx.exporting import add_model
from ..onnx.graph import BATCH_DIM, GraphBuilder
from ..serialization import write_atomically
from .model import TARGET_MARGIN, TableModel, apply_activation

_TRACED_ROW_COUNT = 23


def export_model(model: TableModel, path: str | os.PathLike[str]) -> None:
    """Write `model` to the ONNX file `path`, with one input for each column that it uses.

    An input is a vector of strings for categories, and otherwise of float64, with NaN for a missing
    value and dates as days since 1970. There is an output for each target. A classifier also has
    "probabilities", whose columns are listed in the metadata entry "classes".
    """
    require_module("onnx", "onnx")
    graph, plans = GraphBuilder(), [plan for plan in model.preparer.columns_ if plan["features"]]
    sentinels = {column.name: column.sentinels or [] for column in model.columns}
    inputs = {
        _add_column(graph, plan): zeros(_TRACED_ROW_COUNT, dtype=dtypes.float64) for plan in plans
    }
    graph.batch_input = plans[0]["name"]

    def predict(*columns: Tensor) -> list[Tensor]:
        features = [
            feature
            for plan, values in zip(plans, columns)
            for feature in _encode_column(plan, values, sentinels.get(plan["name"], []))
        ]
        return _predict_features(model, column_stack(features))

    with no_grad():
        shapes = [(make_affine_size(_TRACED_ROW_COUNT),)] * len(inputs)
        results = add_model(graph, predict, inputs, shapes)
    if model.classes:
        (probabilities, value), (best_class, _) = results
        for target, labels in zip(model.targets, map(np.array, zip(*model.classes))):
            labels = labels if labels.dtype.kind in "bif" else labels.astype(str).astype(object)
            label = graph.add_node("Gather", graph.add_constant(labels), best_class)
            graph.add_output(target, label, labels.dtype, [BATCH_DIM])
        name = "probabilities"
        while name in (*model.inputs, *model.targets):
            name += "_"
        graph.add_output(name, probabilities, value.dtype, [BATCH_DIM, len(model.classes)])
    else:
        for target, (name, value) in zip(model.targets, results):
            graph.add_output(target, name, value.dtype, [BATCH_DIM])
    proto = graph.build_model()
    proto.metadata_props.add(key="classes", value=json.dumps(model.classes))
    write_atomically(path, proto.SerializeToString())


def _add_column(graph: GraphBuilder, plan: Plan) -> str:
    """Add the input for `plan`, and return it as float64. A label becomes its index, or -1."""
    if "categories" not in plan:
        return graph.add_input(plan["name"], np.float64, [BATCH_DIM])
    codes = {label: code for code, label in enumerate(plan["categories"])}
    codes = dict.fromkeys(sorted(MISSING_MARKERS), codes.get("", -1)) | codes
    indices = graph.add_node(
        "LabelEncoder",
        graph.add_input(plan["name"], object, [BATCH_DIM]),
        domain="ai.onnx.ml",
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=-1,
    )
    return graph.add_cast(indices, np.float64)


def _encode_column(plan: Plan, values: Tensor, sentinels: list[float]) -> list[Tensor]:
    """Compute the scaled features of `columns.encode_column`, in tensor operations."""
    if plan["kind"] == "category":
        if plan.get("is_indexed"):
            return [values]
        if len(plan["features"]) == 1:
            return [values.masked_fill(values < 0, 0.5)]
        codes = as_tensor(np.arange(len(plan["categories"]), dtype=float))
        return [(values[:, None] == codes).double()]
    is_missing = values < 0 if plan["kind"] == "ordered" else values != values
    for sentinel_value in sentinels:
        is_missing = is_missing | (values == sentinel_value)
    values = values.masked_fill(is_missing, plan["fill"])
    features = [values.clamp(*plan["limits"]) if "limits" in plan else values] * plan["varies"]
    for days in map(CYCLE_DAYS.__getitem__, plan.get("cycles", ())):
        angle = values % days * (2 * math.pi / days)
        features += [angle.sin(), angle.cos()]
    features += [is_missing.double()] * plan["marks_missing"]
    return [(features[0] - plan["offset"]) / plan["scale"], *features[1:]]


def _predict_features(model: TableModel, x: Tensor) -> list[Tensor]:
    """Return the probabilities and the most probable class, or the values of each target."""
    preparer, estimator = model.preparer, model.estimator
    x = x.to(getattr(dtypes, preparer.dtype))
    if preparer.components_ is not None:
        x = (x - as_tensor(preparer.center_)) @ as_tensor(preparer.components_).T
    output = estimator.module_(x.to(dtypes.DTYPE_BY_NUMPY[estimator.module_.dtype]))
    output = apply_activation(output, estimator.out_activation_)
    if model.classes:
        return [output, output.argmax(1)]
    infinities = np.outer([-np.inf, np.inf], np.ones(len(model.targets)))
    limits = model.clip_to_target_range(infinities, TARGET_MARGIN).T.tolist()
    return [output[:, index].clamp(*pair) for index, pair in enumerate(limits)]
