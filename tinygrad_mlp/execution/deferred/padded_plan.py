"""One program for the paths that differ only in their row count, as episodes and last batches do.

Each row count has its own path in the trie, so its shapes are validated by an eager run.
"""

import copy
import dataclasses
from typing import Any

import numpy as np

from ... import ops
from ...core import apply
from ...tracing.row_masking import RowCountError
from ...tracing.row_padding import SIZE_DEPENDENT_FUNCTIONS, RowPadding, get_row_range
from ...tracing.tracer import Tracer
from .call_trie import Call, SlotInfo, map_arguments
from .matching import erase_row_count, find_row_count
from .plan import Plan
from .segment import Segment


def get_padding_key(call: Call) -> tuple[int, Any]:
    """The row count of the path to `call`, and what it shares with paths of similar row counts."""
    row_count = find_row_count(info for info in call.slot_infos if info.is_input)
    if row_count < 2 or not any(x.is_input and _has_rows(x, row_count) for x in call.slot_infos):
        return row_count, None
    keys = tuple(erase_row_count(step.key, row_count) for step in call.get_path())
    aliasing = tuple(info.memory_slot for info in call.slot_infos)
    return row_count, (get_row_range(row_count), keys, aliasing)


def _has_rows(info: SlotInfo, row_count: int) -> bool:
    return info.shape[:1] == (row_count,) and not info.requires_grad and info.strides is None


def _resize_path(call: Call, row_count: int, new_count: int) -> Call:
    def resize(value: Any) -> Any:
        return new_count if type(value) is int and value == row_count else value

    parent = Call()
    for step in call.get_path():
        if step.scope_name in SIZE_DEPENDENT_FUNCTIONS:
            raise RowCountError(f"{step.scope_name} depends on the row count")
        args = map_arguments(resize, step.args)
        kwargs = dict(zip(step.kwargs, map_arguments(resize, list(step.kwargs.values()))))
        parent = dataclasses.replace(step, parent=parent, args=args, kwargs=kwargs)
    return parent


class PaddedPlan(Plan):
    """A Plan whose buffers hold a range of row counts. `bind` gives the plan of one path."""

    _row_count: int

    def _trace(self, tracer_context: Any = None) -> Tracer:
        call, snapshots = self._call, self._inputs
        row_count = find_row_count(call.slot_infos[slot] for slot in snapshots)
        self._padding = padding = RowPadding(get_row_range(row_count))
        self._row_slots = [s for s in snapshots if _has_rows(call.slot_infos[s], row_count)]
        for new_count in padding.traced_counts:
            rows = np.arange(new_count) % row_count
            self._call = _resize_path(call, row_count, new_count)
            self._inputs = snapshots | {slot: snapshots[slot][rows] for slot in self._row_slots}
            tracer = super()._trace(padding.make_interpreter(new_count, self._inputs.values()))
        if self.saves_values:
            raise RowCountError("a graph was interrupted before backward")
        padding.steps.clear()
        return tracer

    def _finish_trace(self, tensors: list[Any]) -> None:
        for slot in self._live_slots:  # an op, so that the runs compare the results too
            apply(ops.expand, tensors[slot].detach(), shape=tensors[slot].array.shape)

    def bind(self, segment: Segment) -> PaddedPlan:
        """A plan for the path of `segment`, which shares this one's program."""
        plan, infos = copy.copy(self), segment.call.slot_infos

        def select_rows(array: np.ndarray, slot: int) -> np.ndarray:
            key: Any = (*map(slice, infos[slot].shape), ...)
            return array[key]

        plan._call, plan._row_count = segment.call, infos[self._row_slots[0]].shape[0]
        plan._inputs = {slot: select_rows(array, slot) for slot, array in self._inputs.items()}
        plan._outputs = [(slot, select_rows(array, slot)) for slot, array in self._outputs]
        if self.is_final:
            path = segment.call.get_path()
            plan._eager_calls = [path[call.length - 1] for call in self._eager_calls]
            plan._template = self._template.resize(segment.call, plan._inputs)
        return plan

    def run_program(self, segment: Segment) -> None:
        self._padding.set_row_count(self._row_count)
        for slot in self._row_slots:
            self._inputs[slot][...] = segment.inputs[slot][3].array  # type: ignore[union-attr]
        super().run_program(segment)
