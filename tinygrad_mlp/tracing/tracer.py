"""The tracer: an interpreter that records each op, and then undoes the run.

By default it follows memory, not tensors. Each operand is a strided view of a buffer, so views,
`.data` and tied weights need no instruction of their own: they are the same memory.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..buffers import get_address
from ..core import Interpreter, Op, OpKind, thread_state, wrap_array
from ..errors import TraceError, get_user_source_location, make_trace_error
from ..methods import Tensor
from ..random import Generator
from .abstract_eval import MIN_ABSTRACT_SIZE, infer_result
from .ir import BUILTIN_OPS, Buffer, BufferView, Trace, TraceInstruction


def get_root_array(array: np.ndarray) -> np.ndarray:
    """The array that owns the memory of `array`."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class _Selection(NamedTuple):
    """`base[index]` for a 0-d tensor index: a copy in `row`, which writes keep equal to `base`."""

    base: np.ndarray
    index_copy: np.ndarray
    row: np.ndarray


class Tracer(Interpreter):
    """Records the ops in a `with` block. Its writes, gradients and random draws are then undone.

    Args:
        records_views: give each view op an instruction, and keep each result in its Buffer. An
            operand is then always a whole Buffer, and the trace is valid for any memory layout.
        allows_abstract: skip large computations and writes, and continue with zeros.
        grad_placeholders: if given, receives an array for each `.grad` that is read before it is
            assigned. The trace reads that array, so the gradient is an input.

    Attributes:
        trace: the instructions. The caller fills `trace.outputs`, using `get_operand`.
        has_abstract_values: whether any value was skipped.
        initial_grads: each `.grad` that was read before it was assigned.
        final_grads: what the run left in each `.grad` that it accessed.
    """

    is_tracing = True

    def __init__(
        self,
        *,
        records_views: bool = False,
        allows_abstract: bool = False,
        grad_placeholders: dict[Tensor, np.ndarray] | None = None,
    ) -> None:
        self.trace, self.has_abstract_values = Trace(), False
        self.initial_grads: dict[Tensor, Any] = {}
        self.final_grads: dict[Tensor, Any] = {}
        self._records_views, self._allows_abstract = records_views, allows_abstract
        self._grad_placeholders = grad_placeholders
        self._error: TraceError | None = None  # kept, in case the traced code catches it
        self._results: dict[int, tuple[BufferView, weakref.ref[np.ndarray]]] = {}
        self._selections: list[_Selection] = []
        self._host_roots: dict[int, np.ndarray] = {}  # memory that NumPy code can write
        self._snapshots: list[tuple[list[Any], int, np.ndarray]] = []
        self._saved_values: list[tuple[np.ndarray, np.ndarray]] = []
        self._saved_generators: dict[Generator, Any] = {}
        self._saved_grads: dict[Tensor, Any] = {}

    def __exit__(self, error_type: object = None, *exception: object) -> None:
        super().__exit__()
        while self._saved_values:
            np.copyto(*self._saved_values.pop())
        while self._saved_generators:
            generator, state = self._saved_generators.popitem()
            generator.__setstate__(state)
        for tensor, grad in self._saved_grads.items():
            self.final_grads[tensor], tensor.raw_grad = tensor.raw_grad, grad
        self._saved_grads.clear()
        while self._snapshots:
            inputs, index, snapshot = self._snapshots.pop()
            if inputs[index].tobytes() != snapshot.tobytes():  # NumPy code changed it afterwards
                inputs[index] = snapshot
        if self._error and error_type is None:
            raise self._error

    def get_operand(self, array: Any) -> Any:
        """How an instruction refers to `array`: as a BufferView, if the trace computed it."""
        if type(array) is not np.ndarray:
            return array
        root = array if self._records_views or array.base is None else get_root_array(array)
        entry = self._results.get(id(root))
        if entry is None or entry[1]() is not root:
            return array
        if array is root:
            return entry[0]
        offset = (get_address(array) - get_address(root)) // array.itemsize
        return BufferView(entry[0].buffer, offset, array.shape, _get_strides(array), array.dtype)

    def compute(self, op: Op, arrays: list[Any], options: dict[str, Any]) -> np.ndarray:
        if op.kind is OpKind.EFFECT:
            return self._trace_effect(op, arrays, options)
        for option in options.values():
            if isinstance(option, Tensor):
                self.on_host_read(f"its use as an option of {op.name}")
            if isinstance(option, Generator) and option not in self._saved_generators:
                self._saved_generators[option] = option.__getstate__()
        if op is ops.select and not self._records_views:
            return self._trace_selection(*arrays)
        result = self._evaluate(op, arrays, options)
        if self._records_views:
            is_view = op.view and result.base is not None
            # A new object, even if the op returned its input. A reshaped copy must own its memory.
            result = result.view() if is_view or op is not ops.reshape else result
            self._record(op, arrays, options, result)
            return result
        if op.view and (result is arrays[0] or np.may_share_memory(result, arrays[0])):
            return result
        if not result.flags.c_contiguous:
            return self._record_permuted(op, arrays, options, result)
        if result.base is not None or op not in BUILTIN_OPS or any(result is x for x in arrays):
            result = result.copy()  # a Buffer shares its memory with nothing
        self._record(op, arrays, options, result)
        return result

    def _evaluate(self, op: Op, arrays: list[Any], options: dict[str, Any]) -> np.ndarray:
        if self._allows_abstract and (result := infer_result(op, arrays, options)) is not None:
            self.has_abstract_values = True
            return result
        if self.has_abstract_values and op is ops.check_range:
            return arrays[0].copy()  # the program will check the real values
        if op in BUILTIN_OPS:
            return self.outer.compute(op, arrays, options)
        if self.has_abstract_values:
            self._error = TraceError(f"{op.name} needs real values.")
            raise self._error
        thread_state.interpreter = self.outer  # a user's forward may use tensors internally
        try:
            return self.outer.compute(op, arrays, options)
        finally:
            thread_state.interpreter = self

    def _record(self, op: Op, arrays: list[Any], options: Any, result: np.ndarray | None) -> None:
        inputs, output = [self.get_operand(array) for array in arrays], None
        for index, operand in enumerate(inputs) if self._host_roots else ():
            if type(operand) is np.ndarray and id(get_root_array(operand)) in self._host_roots:
                self._snapshots.append((inputs, index, operand.copy()))
        if result is not None:
            number, shape = len(self.trace.instructions), result.shape
            buffer = Buffer(number, shape, result if self._records_views else None)
            output = BufferView(buffer, 0, shape, _get_strides(result), result.dtype)
            self._results[id(result)] = output, weakref.ref(result)
        location, scope = get_user_source_location(), thread_state.scope
        self.trace.instructions.append(
            TraceInstruction(op, inputs, options, output, location, scope)
        )

    def _record_permuted(self, op: Op, arrays: list[Any], options: Any, result: Any) -> np.ndarray:
        """Keep eager's memory order, which decides whether `contiguous` and `reshape` copy."""
        order = sorted(range(result.ndim), key=lambda dim: -abs(result.strides[dim]))
        self._record(op, arrays, options, result := result.copy())
        copy = self.compute(ops.copy, [result.transpose(order)], {"dtype": result.dtype})
        return copy.transpose(np.argsort(order))

    def _trace_selection(self, base: np.ndarray, index: np.ndarray) -> np.ndarray:
        index = self.compute(ops.copy, [index], {"dtype": index.dtype})  # it may be written later
        row = self.compute(ops.take, [base, index], {})
        if not base[0, ...].flags.c_contiguous:  # nor is this, so `contiguous` copies it
            pairs = np.broadcast_to(row[..., None], (*row.shape, 2))
            row = self.compute(ops.copy, [pairs], {"dtype": row.dtype})[..., 0]
        self._selections.append(_Selection(base, index, row))
        view = row.view()
        view.flags.writeable = base.flags.writeable
        return view

    def _trace_effect(self, op: Op, arrays: list[Any], options: dict[str, Any]) -> np.ndarray:
        """Record any effect as a pure op, followed by a write of all elements of the target."""
        target, values, *indices = arrays
        if op is ops.update:
            values = self.compute(options["function"], arrays, {})
        elif indices:
            values = self.compute(ops.put, arrays, {})
        elif values.shape != target.shape:
            values = self.compute(ops.expand, [values], {"shape": target.shape})
        self._write(target, values)
        return target

    def _write(self, target: np.ndarray, values: np.ndarray, origin: Any = None) -> None:
        root = get_root_array(target)
        if id(root) in self._host_roots:
            self.on_host_read("a write to memory that it shares with a NumPy array")
        self._record(ops.write, [target, values], {}, None)
        if self._allows_abstract and target.size >= MIN_ABSTRACT_SIZE:
            self.has_abstract_values = True
        else:
            if self._records_views or self.get_operand(target) is target:
                self._saved_values.append((target, target.copy()))
            self.outer.compute(ops.write, [target, values], {})
        for selection in self._selections:
            base, index, row = selection
            if selection is not origin and root is get_root_array(row):
                self._write(base, self.compute(ops.put, [base, row, index], {}), selection)
            elif selection is not origin and np.may_share_memory(target, base):
                self._write(row, self.compute(ops.take, [base, index], {}), selection)

    def on_host_array(self, array: np.ndarray) -> None:
        root = get_root_array(array)
        self._host_roots[id(root)] = root
        self.outer.on_host_array(array)

    def on_grad_access(self, tensor: Tensor, is_read: bool) -> None:
        self.outer.on_grad_access(tensor, is_read)
        if tensor in self._saved_grads:
            return
        self._saved_grads[tensor] = grad = tensor.raw_grad
        if is_read and grad is not None and self._grad_placeholders is not None:
            empty = np.empty(grad.array.shape, grad.array.dtype)
            np.copyto(placeholder := self._grad_placeholders.setdefault(tensor, empty), grad.array)
            tensor.raw_grad = wrap_array(placeholder)
        if is_read:
            self.initial_grads[tensor] = tensor.raw_grad

    def on_host_read(self, reason: str) -> None:
        self._error = make_trace_error(
            get_user_source_location(),
            f"this reads a tensor's values into Python, through {reason}, and a compiled program "
            "cannot repeat what Python does with them.",
            "Use tensor operations (where, clamp, masked_fill), or return the tensor and read it "
            "outside.",
        )
        raise self._error


def _get_strides(array: np.ndarray) -> tuple[int, ...]:
    item_size = array.itemsize
    return tuple([stride // item_size for stride in array.strides])
