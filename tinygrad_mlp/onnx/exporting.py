"""Traces a model with a symbolic row count, and writes its expressions as an ONNX graph."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import numpy as np
lazy from onnx.reference import ReferenceEvaluator

from ..autograd import Tensor, no_grad
from ..core import wrap_array
from ..errors import TraceError, get_user_source_location, make_trace_error, require_module
from ..learn.expressions import OVERWRITTEN, Expression, sort_dependencies
from ..learn.symbolic import Concretizer, SymbolicTracer, make_affine_size
from ..nn import Module
from ..serialization import write_atomically
from ..tracing import pytree
from .graph import BATCH_DIM, OPSET_VERSION, GraphBuilder
from .lowering import UnsupportedOpError, lower_expression

# `len(x)` returns a number with no formula, so the second trace guesses one, from a prime that is
# unlike any usual constant. Each result is compared with the model at other row counts.
_TRACED_ROW_COUNTS, _VERIFIED_ROW_COUNTS = ((23, False), (107, True), (211, True)), (4, 30)
_IGNORED_OPTIONS = {
    "do_constant_folding",
    "dynamic_axes",
    "dynamic_shapes",
    "dynamo",
    "export_params",
    "verbose",
}


def export(
    model: Callable[..., Any],
    args: Any,
    f: str | os.PathLike[str] | BinaryIO,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    **options: Any,
) -> None:
    """Write `model`, in eval mode, to the ONNX file `f`. The batch dimension is dynamic.

    Args:
        model: a Module, or a function of tensors.
        args: an example input, or a tuple of them. The tensors become the graph's inputs. Those
            with as many rows as the first share the batch dimension.
        f: a path or a binary file object.
        input_names, output_names: the defaults are "input", "input_1" and so on, and "output".
        opset_version: only 20 is written. Another value gives a warning.
        options: PyTorch's other options, such as `dynamic_axes`. They are ignored.

    Raises:
        TraceError: the model reads a tensor's values, or uses an op that ONNX lacks.
    """
    require_module("onnx", "onnx")
    if unknown := options.keys() - _IGNORED_OPTIONS:
        raise TypeError(f"export does not take {', '.join(sorted(unknown))}.")
    if opset_version not in (None, OPSET_VERSION):
        warnings.warn(f"export writes opset {OPSET_VERSION}, not {opset_version}.", stacklevel=2)
    exporter = _Exporter(
        model, args if isinstance(args, tuple) else (args,), input_names or (), output_names or ()
    )
    modes = (
        {module: module.training for module in model.modules()} if isinstance(model, Module) else {}
    )
    try:
        for module in modes:
            module.training = False
        with no_grad():
            proto = exporter.build_model(None)  # reports any op that cannot be exported
            if not (dynamic_proto := exporter.build_dynamic_model()):
                warnings.warn(
                    "The file accepts only the shapes in args, because the model cannot be "
                    "exported for any number of rows. Check that args has a batch dimension, "
                    "and that the model does not loop over it.",
                    stacklevel=2,
                )
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    content = (dynamic_proto or proto).SerializeToString()
    write_atomically(f, content) if isinstance(f, str | os.PathLike) else f.write(content)


def add_model(
    graph: GraphBuilder,
    model: Callable[..., Any],
    inputs: dict[str, Tensor],
    shapes: Sequence[Sequence[int]],
    guess_from: int | None = None,
) -> list[tuple[str, Expression]]:
    """Trace `model(*inputs.values())` into `graph`. Return each result's name and expression.

    `inputs` maps values of `graph` to example tensors, and `shapes` has their symbolic shapes.
    """
    tracer, tensors = SymbolicTracer(guess_from), list[Tensor]()
    for tensor, shape in zip(inputs.values(), shapes):
        tracer.set_shape(tensor, shape)
    names = {tracer.get_expression(tensor.array): name for name, tensor in inputs.items()}
    with Concretizer(), tracer:
        pytree.flatten_result(model(*inputs.values()), tensors)
        results = [tracer.get_expression(tensor.array) for tensor in tensors]
    if tracer.host_read:
        raise TraceError(f"{tracer.host_read}, which ONNX cannot repeat. Use tensor operations.")
    if not results:
        raise TypeError("The model returns no tensor, so there is nothing to export.")
    for value in sort_dependencies(results, names):
        try:
            if value not in names:
                names[value] = (
                    lower_expression(graph, value, names) if value.op else _add_array(graph, value)
                )
        except UnsupportedOpError:
            locations = (
                step.source_location
                for step in tracer.trace.instructions
                if step.output and step.output.buffer.array is value.array
            )
            op_name = (
                "a write through this view"
                if value.op is OVERWRITTEN
                else getattr(value.op, "name", "")
            )
            raise make_trace_error(
                next(locations, get_user_source_location()),
                f"{op_name} cannot be exported to ONNX.",
                "Write it with other operations, or compute it outside the model.",
            ) from None
    return [(names[value], value) for value in results]


def _add_array(graph: GraphBuilder, value: Expression) -> str:
    """Add a constant. If its size follows the row count, as in `arange(len(x))`, compute it."""
    elements, count = value.array.ravel(), math.prod(value.shape)
    if hasattr(count, "formula") and elements.size:
        if np.array_equal(elements, np.arange(elements.size)):
            indices = graph.add_range(graph.add_constant(count, np.int64))
            return graph.add_cast(graph.add_reshape(indices, value.shape), value.dtype)
        if (elements == elements[0]).all():
            return graph.add_expand(graph.add_constant(elements[0]), value.shape)
    return graph.add_constant(value.array)


class _Exporter:
    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        input_names: Sequence[str],
        output_names: Sequence[str],
    ) -> None:
        self._model, self._output_names, tensors = model, output_names, list[Tensor]()
        if any(isinstance(arg, np.ndarray) for arg in args):
            raise TypeError("args holds a NumPy array. Convert it with as_tensor.")
        self._argument_spec = pytree.flatten_result(args, tensors)
        self._arrays = {
            _get_name(input_names, "input", index): tensor.read_array("export")
            for index, tensor in enumerate(tensors)
        }
        lengths = {name: len(array) for name, array in self._arrays.items() if array.ndim}
        row_count = next(iter(lengths.values()), 0)
        self._batch_names = [name for name in lengths if 0 < lengths[name] == row_count]

    def _call_model(self, *tensors: Tensor) -> Any:
        return self._model(*pytree.unflatten_result(self._argument_spec, iter(tensors)))

    def _make_inputs(self, row_count: int | None) -> dict[str, Tensor]:
        """Return copies of the inputs, with their rows repeated or truncated to `row_count`."""
        return {
            name: wrap_array(
                array[np.arange(row_count) % len(array)]
                if row_count and name in self._batch_names
                else array.copy()
            )
            for name, array in self._arrays.items()
        }

    def build_model(self, row_count: int | None, guesses_formulas: bool = False) -> Any:
        """Return the `ModelProto` traced with `row_count` rows, or with fixed shapes for None."""
        graph, inputs, shapes = GraphBuilder(), self._make_inputs(row_count), []
        n = row_count and make_affine_size(row_count)
        for name, tensor in inputs.items():
            shape: Sequence[int] = tensor.shape
            if n and name in self._batch_names:
                graph.batch_input, shape = name, (n, *shape[1:])
            shapes.append(shape)
            graph.add_input(name, tensor.dtype.numpy, _describe_shape(shape))
        results = add_model(
            graph, self._call_model, inputs, shapes, n if guesses_formulas else None
        )
        for index, (name, value) in enumerate(results):
            output_name = _get_name(self._output_names, "output", index)
            graph.add_output(output_name, name, value.dtype, _describe_shape(value.shape))
        return graph.build_model()

    def build_dynamic_model(self) -> Any:
        """Return a `ModelProto` that matches the model at other row counts, or None."""
        for row_count, guesses_formulas in _TRACED_ROW_COUNTS:
            try:
                proto = self.build_model(row_count, guesses_formulas)
                for verified_row_count in _VERIFIED_ROW_COUNTS:
                    self._verify_model(proto, verified_row_count)
            except Exception:  # the model, the checker or the evaluator rejects a row count
                continue
            return proto
        return None

    def _verify_model(self, proto: Any, row_count: int) -> None:
        inputs, tensors = self._make_inputs(row_count), list[Tensor]()
        with np.errstate(all="ignore"):
            outputs = ReferenceEvaluator(proto).run(None, {k: x.array for k, x in inputs.items()})
        pytree.flatten_result(self._call_model(*inputs.values()), tensors)
        for actual, tensor in zip(outputs, tensors, strict=True):
            expected = tensor.read_array("export").astype(np.float64)
            tolerance = 1e-4 * np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
            np.testing.assert_allclose(
                np.asarray(actual, np.float64), expected, atol=tolerance, strict=True
            )


def _get_name(names: Sequence[str], prefix: str, index: int) -> str:
    return names[index] if index < len(names) else f"{prefix}_{index}" if index else prefix


def _describe_shape(shape: Sequence[int]) -> list[int | str | None]:
    formulas = [getattr(size, "formula", None) for size in shape]
    return [
        BATCH_DIM if formula == "n" else None if formula else size
        for size, formula in zip(shape, formulas)
    ]
