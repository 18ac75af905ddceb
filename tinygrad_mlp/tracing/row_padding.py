"""Makes the row count an input of a trace: arrays are padded to a capacity, and padding is masked.

The code is traced at three row counts, and the runs are compared op by op. A *row dim* is one whose
size is the row count in each. The last run, at the capacity, keeps this invariant: the leading
elements along its row dims are the array that eager code computes, and the rest is arbitrary. An op
that could break it, or any other difference between the runs, raises RowCountError.

The runs include both ends of the range, so they detect the library's thresholds on sizes. They
cannot detect arbitrary logic such as `len(x) == 17`: the caller must exclude code that reads sizes.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..autograd.batching import DelegatingInterpreter
from ..buffers import get_address
from ..core import Interpreter, Op, OpKind, thread_state
from ..errors import TraceError
from .row_masking import RowCountError, RowDims, RowMasker
from .tracer import get_root_array

SIZE_DEPENDENT_FUNCTIONS = ("cross", "roll")  # their ops depend on a size, and not by a threshold
MIN_CAPACITY = 16
MAX_DOUBLING_CAPACITY = 256  # larger capacities are closer together, to bound the wasted work


def get_row_range(row_count: int) -> range:
    """Return the row counts that share a program with `row_count`, which must be at least 2."""
    if row_count <= MIN_CAPACITY:
        return range(2, MIN_CAPACITY + 1)  # a single row broadcasts, so it needs its own trace
    power = 1 << (row_count - 1).bit_length()
    step = power // (2 if power <= MAX_DOUBLING_CAPACITY else 8)
    start = (row_count - 1) // step * step + 1
    return range(start, start + step)


class _Step(NamedTuple):
    op: Op
    operands: list[Any]
    sources: list[Any]  # for each operand, which input or result it is, or None
    options: dict[str, Any]


class _Formula(NamedTuple):
    """The number `factor * n**power * (n - 1)**unbiased_power`, for the row count `n`."""

    factor: float
    power: int
    unbiased_power: int

    def evaluate(self, row_count: int) -> float:
        return self.factor * row_count**self.power * (row_count - 1) ** self.unbiased_power


class RowPadding:
    """The state that the three runs share, and the buffers through which the row count is read.

    For each of `traced_counts` in order, run the code inside a Tracer and `make_interpreter`. Load
    the last trace. Before each run, fill the leading rows of its inputs and call `set_row_count`.

    Args:
        row_range: the result of `get_row_range`.
    """

    def __init__(self, row_range: range) -> None:
        self.traced_counts = row_range[0], row_range[len(row_range) // 2], row_range[-1]
        self.capacity = self._row_count = row_range[-1]
        self.mask = np.ones(self.capacity, bool)
        self.steps: dict[int, list[_Step]] = {}  # by row count; they keep their arrays alive
        self._scalars: dict[tuple[_Formula, np.dtype], np.ndarray] = {}

    def make_interpreter(self, row_count: int, inputs: Iterable[np.ndarray]) -> Interpreter:
        """Return the interpreter for one run. `inputs` are the arrays that are filled for it."""
        return _RowInterpreter(self, row_count, inputs)

    def set_row_count(self, row_count: int) -> None:
        if row_count != self._row_count:
            self.mask[:row_count], self.mask[row_count:], self._row_count = True, False, row_count
            for (formula, _), buffer in self._scalars.items():
                buffer[()] = formula.evaluate(row_count)

    def find_row_dims(self, shapes: Sequence[tuple[int, ...]]) -> RowDims:
        """Return the row dims, as negative indices, of an array that had `shapes` in the runs."""
        if len(set(map(len, shapes))) > 1:
            raise RowCountError("the number of dims of a tensor depends on the row count")
        sizes_by_dim = dict(enumerate(zip(*shapes), -len(shapes[0])))
        row_dims = {dim for dim, sizes in sizes_by_dim.items() if len(set(sizes)) > 1}
        if any(sizes_by_dim[dim] != self.traced_counts for dim in row_dims):
            raise RowCountError("the size of a dim is computed from the row count")
        return row_dims

    def get_scalar_buffer(self, values: Sequence[Any], dtype: np.dtype) -> np.ndarray:
        """Return a 0-d input for a number that had `values` in the runs, such as a mean's 1/n."""
        for powers in itertools.product(range(-2, 3), range(-1, 2)):
            formula = _Formula(values[-1] / _Formula(1, *powers).evaluate(self.capacity), *powers)
            is_exact = dtype == np.int64 and min(powers) >= 0 and formula.factor % 1 == 0
            if (dtype.kind == "f" or is_exact) and all(
                math.isclose(formula.evaluate(row_count), value, rel_tol=1e-14)
                for row_count, value in zip(self.traced_counts, values)
            ):
                return self._scalars.setdefault((formula, dtype), np.array(values[-1], dtype))
        raise RowCountError("a number is computed from the row count")


class _RowInterpreter(DelegatingInterpreter):
    """Logs each op. At the capacity, it compares the op with the other runs and masks it."""

    is_tracing = True

    def __init__(self, padding: RowPadding, row_count: int, inputs: Iterable[np.ndarray]) -> None:
        self._padding, self._is_last = padding, row_count == padding.capacity
        self._steps = padding.steps[row_count] = []
        self._other_runs = [padding.steps.get(count, []) for count in padding.traced_counts[:-1]]
        self._arrays: list[np.ndarray] = []  # the inputs and results
        self._sources: dict[Any, Any] = {}  # by memory layout
        self._variable_roots: set[int] = set()  # the ids of the memory of inputs and results
        self._written_roots: set[int] = set()
        self._error: TraceError | None = None  # kept, in case the traced code catches it
        for array in inputs:
            self._add_source(array, is_variable=True)

    def __exit__(self, error_type: object = None, *exception: object) -> None:
        super().__exit__()
        if self._error and error_type is None:
            raise self._error
        if self._is_last and error_type is None:
            if any(len(steps) != len(self._steps) for steps in self._other_runs):
                raise RowCountError("the number of operations depends on the row count")

    def _add_source(self, array: np.ndarray, is_variable: bool) -> None:
        # The flags must match too, since they decide which writes are visible through it.
        self._sources[_get_layout(array)] = len(self._arrays), is_variable, array.flags.c_contiguous
        self._arrays.append(array)
        if is_variable:
            self._variable_roots.add(id(get_root_array(array)))

    def _is_constant(self, array: np.ndarray) -> bool:
        return id(get_root_array(array)) not in self._variable_roots

    def compute(self, op: Op, arrays: list[Any], options: dict[str, Any]) -> np.ndarray:
        sources = [
            self._sources.get(_get_layout(x)) if isinstance(x, np.ndarray) else None for x in arrays
        ]
        self._steps.append(_Step(op, list(arrays), sources, options))
        interpreter = thread_state.interpreter
        try:
            if self._is_last:
                arrays = self._pad_operands(self._steps[-1])
            result = self.outer.compute(op, arrays, options)
        except RowCountError as error:
            self._error = error
            raise
        finally:
            thread_state.interpreter = interpreter  # the Tracer resets it after a user's op
        if op.kind is not OpKind.EFFECT:
            self._add_source(result, not (op.view and np.may_share_memory(result, arrays[0])))
        else:
            self._add_source(result, is_variable=False)
            self._written_roots.add(id(get_root_array(result)))
        return result

    def _pad_operands(self, step: _Step) -> list[Any]:
        """Check `step` against the other runs, and return the operands to compute it with."""
        index, padding = len(self._steps) - 1, self._padding
        steps = [*(run[index] for run in self._other_runs if index < len(run)), step]
        if len(steps) < len(padding.traced_counts) or any(
            (other.op, other.sources, other.options.keys())
            != (step.op, step.sources, step.options.keys())
            for other in steps
        ):
            raise RowCountError("the operations depend on the row count")
        shape_dims: RowDims = set()
        for name in step.options:
            values = [other.options[name] for other in steps]
            if name == "shape":
                shape_dims = padding.find_row_dims(values)
            elif any(repr(value) != repr(values[0]) for value in values):
                raise RowCountError(f"the {name} of {step.op.name} depends on the row count")
        operands, row_dims = [], []
        for source, *values in zip(step.sources, *(other.operands for other in steps)):
            row_dims.append(padding.find_row_dims([np.shape(value) for value in values]))
            operands.append(values[-1] if source is not None else self._pad_constant(values, step))
        if not (shape_dims or any(row_dims)):
            return operands
        masker = RowMasker(self.outer, padding.mask, self._is_row_index)
        return masker.mask_operands(step.op, operands, row_dims, step.options, shape_dims)

    def _is_row_index(self, array: np.ndarray) -> bool:
        return (
            self._is_constant(array)
            and id(get_root_array(array)) not in self._written_roots
            and np.array_equal(array.ravel(), np.arange(self._padding.capacity))
        )

    def _pad_constant(self, values: list[Any], step: _Step) -> Any:
        """Return the operand for a number or an array that no op computed, given its `values`."""
        last = values[-1]
        if any(type(value) is not type(last) for value in values):
            raise RowCountError("the type of an operand depends on the row count")
        if not isinstance(last, np.ndarray):
            if all(repr(value) == repr(last) for value in values):
                return last
            if step.op.kind is not OpKind.ELEMENTWISE and step.op is not ops.update:
                raise RowCountError(f"an operand of {step.op.name} depends on the row count")
            return self._padding.get_scalar_buffer(values, np.result_type(*step.operands))
        if not self._is_constant(last) or not all(
            _get_layout(value) == _get_layout(last)
            or value.tobytes() == last[tuple(map(slice, value.shape))].tobytes()
            for value in values
        ):
            raise RowCountError("the values of a constant depend on the row count")
        return last


def _get_layout(array: np.ndarray) -> tuple[Any, ...]:
    return get_address(array), array.shape, array.strides, array.dtype
