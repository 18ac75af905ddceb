"""A variant of a compiled function that serves a range of row counts."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..autograd import Tensor
from ..core import apply, wrap_array
from ..tracing import pytree
from ..tracing.row_masking import RowCountError
from ..tracing.row_padding import SIZE_DEPENDENT_FUNCTIONS, RowPadding, get_row_range
from .arguments import InputSpec, Placeholders, get_input_array
from .compiled_variant import CompiledVariant
from .guards import is_equal_value

# The attributes and library functions from which Python code could learn a tensor's size, and those
# whose ops depend on it other than through a threshold.
_SIZE_NAME = re.compile(
    r"(.*_)?(shapes?|array|storage|stride)|size|numel|nelement|nbytes|is_same_size|is_contiguous"
    r"|storage_offset|dim_order|grad_fn|view_info|__(len|repr|getstate|reduce.*|array.*)__"
    rf"|{'|'.join(SIZE_DEPENDENT_FUNCTIONS)}"
)


class RowSpec(NamedTuple):
    """The description of a contiguous input whose first dim is any of `row_range`."""

    row_range: range
    spec: InputSpec  # with no first dim and no strides


def generalize_arguments(tree_spec: pytree.TreeSpec, inputs: list[Any]) -> pytree.TreeSpec | None:
    """Return `tree_spec` with a RowSpec for each input with the row count, or None if none fits."""
    arrays = [getattr(value, "array", value) for value in inputs]
    if (row_count := _get_row_count(arrays)) < 2:
        return None
    for value, array in zip(inputs, arrays):
        if type(array) is np.ndarray and array.shape[:1] == (row_count,):
            if not array.flags.c_contiguous or getattr(value, "requires_grad", False):
                return None

    def generalize_tree(tree_spec: pytree.TreeSpec) -> pytree.TreeSpec:
        cls, keys, spec = tree_spec
        if cls is not pytree.LEAF:
            return cls, keys, tuple(map(generalize_tree, spec))
        if type(spec) is InputSpec and spec.shape[:1] == (row_count,):
            fields = *spec[:2], spec.shape[1:], spec.dtype, (), spec.is_writable
            return cls, keys, RowSpec(get_row_range(row_count), InputSpec(*fields))
        return tree_spec

    return generalize_tree(tree_spec)


def _get_row_count(arrays: Sequence[Any]) -> int:
    """Return the first dim of the first of `arrays` that has one, or 0."""
    for array in arrays:
        if type(array) is np.ndarray and array.ndim:
            return len(array)
    return 0


class PaddedVariant(CompiledVariant):
    """Its buffers have the capacity of a range of row counts. A call fills their leading rows.

    Args:
        function: the function to trace.
        tree_spec, inputs: the result of `describe_arguments`.

    Raises:
        RowCountError: the function must be traced for each row count.
    """

    def __init__(
        self, function: Callable[..., Any], tree_spec: pytree.TreeSpec, inputs: list[Any]
    ) -> None:
        arrays = list(map(get_input_array, inputs))
        row_count = _get_row_count(arrays)
        self._padding = padding = RowPadding(get_row_range(row_count))
        self._padded_indices = [i for i, x in enumerate(arrays) if x.shape[:1] == (row_count,)]

        def resize_inputs(new_count: int) -> list[Any]:
            resized = list(inputs)
            for index in self._padded_indices:
                array, value = arrays[index], inputs[index]
                rows = np.ascontiguousarray(array[np.arange(new_count) % row_count])
                rows.flags.writeable = array.flags.writeable
                resized[index] = wrap_array(rows) if isinstance(value, Tensor) else rows
            return resized

        *smaller_inputs, full_inputs = map(resize_inputs, padding.traced_counts)
        self._probes = [Placeholders(function, tree_spec, values) for values in smaller_inputs]
        super().__init__(function, tree_spec, full_inputs)
        session, self._can_use_fast_path = self._session, False
        own_name = getattr(getattr(function, "func", function), "__name__", "")
        if (
            session.has_opaque_code
            or session.inspects_tensor_attributes
            or any(
                map(_SIZE_NAME.fullmatch, {own_name, *session.used_names, *session.called_names})
            )
        ):
            raise RowCountError("the function may read the size of a tensor")
        owners = [owner for owner, _ in self._grad_inputs]
        if (
            self._input_grads
            or self._input_flags
            or self._written_indices
            or int in map(type, owners)
        ):
            raise RowCountError("the function changes an argument, or uses its .grad")
        if not all(is_equal_value(x.result_spec, self._result_spec) for x in session.captures):
            raise RowCountError("the structure of the result depends on the row count")
        self._full_results, self._result_dims = self._results, []
        for index, result in enumerate(self._results):
            shapes = [capture.trace.outputs[index].shape for capture in session.captures]
            self._result_dims.append({dim + result.ndim for dim in padding.find_row_dims(shapes)})
        self._results = list(self._results)
        del session.captures[:-1], self._probes
        padding.steps.clear()

    def _get_traced_functions(self, placeholders: Placeholders) -> list[Callable[[], Any]]:
        def call_function(row_count: int, placeholders: Placeholders) -> Any:
            with self._padding.make_interpreter(row_count, placeholders.buffers):
                result, tensors = placeholders.call_function(), list[Tensor]()
                pytree.flatten_result(result, tensors)
                for tensor in tensors:  # an op, so that the runs compare the results too
                    apply(ops.expand, tensor.detach(), shape=tensor.array.shape)
                return result

        runs = zip(self._padding.traced_counts, [*self._probes, placeholders])
        return [functools.partial(call_function, *run) for run in runs]

    def _copy_inputs(self, inputs: Sequence[Any]) -> None:
        arrays = [getattr(value, "array", value) for value in inputs]
        self._padding.set_row_count(row_count := len(arrays[self._padded_indices[0]]))
        rows, whole = slice(row_count), slice(None)
        for index, (buffer, array) in enumerate(zip(self._buffers, arrays)):
            buffer[rows if index in self._padded_indices else ...] = array
        for index, (result, dims) in enumerate(zip(self._full_results, self._result_dims)):
            if dims:
                key = [rows if dim in dims else whole for dim in range(result.ndim)]
                self._results[index] = result[tuple(key)]
