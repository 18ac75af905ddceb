"""The native program for one flush of one path, and how its results reach the tensors."""

import contextlib
from typing import Any
from weakref import ref

import numpy as np

from ... import ops
from ...core import (
    apply,
    copy_ignore_fp_context,
    run_backward,
    sort_topologically,
    thread_state,
    wrap_array,
)
from ...core.tensor_base import make_pending_tensor
from ...errors import TraceError
from ...methods import Tensor
from ...methods.backward_api import compute_grads
from ...runtime.loader import load_executable
from ...tracing.tracer import Tracer
from . import policy
from .buffers import BufferPool, GradientBuffer, allocate_like
from .call_trie import Call
from .lazy_graph import GraphTemplate, LazyGraph, SavedValues
from .segment import Segment, run_eagerly

_MAX_EARLY_VALUE_SIZE = 1024  # elements of a live result that is computed before it is asked for


class Plan:
    """Computes the values of a segment's live tensors, and perhaps the gradients of a loss.

    Args:
        dead_flags: the result of `segment.get_dead_flags`.
        read_slot, loss_slot: the tensor that is being read, or differentiated, if any.

    Attributes:
        is_final: whether the segment ends. Otherwise its tensors stay pending, because one has a
            graph that a later backward pass could use.
        saves_values: whether the segment ends although it has such a graph, which becomes lazy.

    Raises:
        TraceError: the segment is to be replayed eagerly. The message gives the reason.
    """

    def __init__(
        self,
        segment: Segment,
        pool: BufferPool,
        dead_flags: tuple[bool, ...],
        read_slot: int | None,
        loss_slot: int | None,
    ) -> None:
        self._call, self._pool, infos = segment.call, pool, segment.call.slot_infos
        self._read_slot, self._loss_slot = read_slot, loss_slot
        self._live_slots = [
            s for s, info in enumerate(infos) if not (info.is_input or dead_flags[s])
        ]
        self._inputs = {slot: pool.get_snapshot(slot, infos[slot]).array for slot in segment.inputs}
        trace = self._trace().trace
        if segment.edges and (self.saves_values or not (self.is_final or loss_slot is None)):
            raise TraceError("a graph was interrupted a second time")
        if self.is_final and loss_slot is None:
            self._check_is_profitable(segment)
        self._executable = load_executable(trace)
        self._executable.run_prologue()
        self._outputs = list(zip(self._output_slots, self._executable.outputs))

    def _trace(self, context: Any = None) -> Tracer:
        """Trace the path, inside `context` if there is one, and choose the program's outputs."""
        read_slot, loss_slot = self._read_slot, self._loss_slot
        tracer = Tracer(allows_abstract=True)
        self.gradients: list[tuple[int, GradientBuffer]] = []
        self._checked_slots: set[int] = set()  # the inputs that eager code would read later
        self._eager_inputs: list[int] = []
        with run_eagerly(), tracer, context or contextlib.nullcontext():
            tensors = self._call.run_path(self._inputs)
            if loss_slot is not None:
                self._trace_backward(tensors, loss_slot)
                self._free_spent_derivatives(tensors)
            self._finish_trace(tensors)
        nodes = sort_topologically(tensors[slot].grad_fn for slot in self._live_slots)
        live_nodes = {node for node in nodes if not node.is_freed}
        self.is_final = not live_nodes or (
            loss_slot is not None and self._is_tail(live_nodes, tensors)
        )
        self.saves_values = (
            not self.is_final and read_slot is None and self._can_close(live_nodes, tensors)
        )
        if self.saves_values:
            storages = {storage for node in live_nodes for storage in node.storages}
            self._saved_inputs = [s for s in self._inputs if tensors[s].array_storage in storages]
            self._checked_slots.update(self._saved_inputs)
            self.is_final, live_nodes = True, set()
        if self.is_final:
            self._plan_results(tensors, live_nodes)
        else:
            self._output_slots = [
                slot
                for slot in self._live_slots
                if slot == read_slot or tensors[slot].numel() <= _MAX_EARLY_VALUE_SIZE
            ]
        tracer.trace.outputs = [tracer.get_operand(tensors[s].array) for s in self._output_slots]
        return tracer

    def _finish_trace(self, tensors: list[Any]) -> None:
        """Called with the tensor of each slot, before the trace ends."""

    def _trace_backward(self, tensors: list[Any], loss_slot: int) -> None:
        loss, infos, pool = tensors[loss_slot], self._call.slot_infos, self._pool
        saved = {
            storage for node in sort_topologically([loss.grad_fn]) for storage in node.storages
        }
        thread_state.grad_enabled = False
        grads = run_backward([(loss.grad_fn, loss.new_ones(loss.shape))])
        for slot, (tensor, info) in enumerate(zip(tensors, infos)):
            if info.is_input and (tensor.array_storage in saved or tensor in grads):
                self._checked_slots.add(slot)
            if info.is_input and tensor in grads:
                self.gradients.append((slot, buffer := pool.get_gradient_buffer(slot, info)))
                apply(ops.write, wrap_array(buffer.array), grads[tensor])

    def _free_spent_derivatives(self, tensors: list[Any]) -> None:
        """Free the rest of a derivative's graph, if the backward pass has freed part of it.

        A first derivative that served only for a second one would otherwise keep the segment open.
        """
        for call in self._call.get_path():
            for slot in call.result_slots if call.function is compute_grads else ():
                nodes = sort_topologically([tensors[slot].grad_fn])
                for node in nodes if any(node.is_freed for node in nodes) else ():
                    node.free()

    def _can_close(self, live_nodes: set[Any], tensors: list[Any]) -> bool:
        """Whether `live_nodes` are to become a lazy graph. If not, the segment stays open."""
        calls = [call for call in self._call.get_path() if call.function is compute_grads]
        if any(tensors[slot].grad_fn in live_nodes for call in calls for slot in call.result_slots):
            if self._loss_slot is None:
                raise TraceError("the graph of an autograd.grad result was interrupted")
            return False
        # A model that got no gradient, such as a generator, is about to be used by later calls.
        leaves = {edge for node in live_nodes for edge in node.parents if isinstance(edge, Tensor)}
        return self._loss_slot is None or any(tensors[s] in leaves for s, _ in self.gradients)

    def _is_tail(self, live_nodes: set[Any], tensors: list[Any]) -> bool:
        """Whether the remaining graph hangs from freed nodes only, as a logged metric does."""
        if any(isinstance(parent, Tensor) for node in live_nodes for parent in node.parents):
            return False
        has_started = False  # a write after the first of its calls would spoil their eager run
        for call in self._call.get_path():
            has_started |= any(tensors[slot].grad_fn in live_nodes for slot in call.result_slots)
            if has_started and call.returned_slot is not None:
                return False
        return True

    def _plan_results(self, tensors: list[Any], live_nodes: set[Any]) -> None:
        """Views, and results with live nodes, are computed eagerly from the program's outputs."""
        infos, required_slots = self._call.slot_infos, set(self._live_slots)
        self._eager_calls: list[Call] = []
        for call in reversed(self._call.get_path()):
            slots = required_slots.intersection(call.result_slots)
            if any(infos[s].memory_slot != s or tensors[s].grad_fn in live_nodes for s in slots):
                self._eager_calls.insert(0, call)
                required_slots.update(call.operand_slots)
        if any(call.function is compute_grads for call in self._eager_calls):
            raise TraceError("a result of autograd.grad that is kept is not part of the loss")
        eager_slots = {slot for call in self._eager_calls for slot in call.result_slots}
        self._eager_inputs = [slot for slot in required_slots if infos[slot].is_input]
        self._checked_slots.update(self._eager_inputs)
        self._output_slots = [
            slot
            for slot in sorted(required_slots)
            if not infos[slot].is_input and slot not in eager_slots
        ]
        nodes = {s: node for s in required_slots if (node := tensors[s].grad_fn) not in live_nodes}
        self._template = GraphTemplate(self._call, tensors, list(nodes))
        self._node_indices = {slot: self._template.indices.get(nodes[slot]) for slot in nodes}

    def _check_is_profitable(self, segment: Segment) -> None:
        byte_count = sum(array.nbytes for _, array, _, _ in segment.inputs.values())
        element_count = sum(
            info.shape.numel() for info in self._call.slot_infos if not info.is_input
        )
        benefit = self._call.op_count + 4 * element_count / policy.ELEMENTS_PER_CALL
        if self.saves_values:  # the backward pass repeats the forward pass
            benefit = 3 * self._call.op_count - element_count / policy.ELEMENTS_PER_CALL
            benefit, byte_count = benefit - policy.SAVE_COST_IN_OPS, 4 * byte_count
        if benefit <= policy.FLUSH_COST_IN_OPS + byte_count / policy.BYTES_PER_OP:
            raise TraceError("a computation is too short to repay copying or saving its inputs")

    def is_applicable(self, segment: Segment) -> bool:
        """Whether the inputs are still as eager code would need them for this flush."""
        return segment.are_inputs_unchanged(self._checked_slots)

    def run_program(self, segment: Segment) -> None:
        """It writes only to buffers, so if it raises, nothing has changed."""
        for _, buffer in self.gradients:
            buffer.release()
        self._executable.run()

    def get_edge_grads(self, segment: Segment) -> list[tuple[Any, Tensor]]:
        """The gradient of each input that is not a leaf, with the node that it flows to."""
        gradients = [pair for pair in self.gradients if pair[0] in segment.edges]
        return [
            (segment.edges[slot], wrap_array(buffer.array.copy())) for slot, buffer in gradients
        ]

    def deliver_gradients(self, segment: Segment) -> None:
        inputs, edges = segment.inputs, segment.edges
        for slot, buffer in self.gradients:
            if slot in edges:
                continue
            if (leaf := inputs[slot][0]).raw_grad is None:
                buffer.get_owner, leaf.raw_grad = ref(leaf), buffer
            else:  # `backward` has turned recording off, so this is what `grad +=` would do
                total = leaf.grad.get_writable_array()  # type: ignore[union-attr]
                copy_ignore_fp_context().run(np.add, total, buffer.array, total)

    def deliver_results(self, segment: Segment) -> None:
        inputs = segment.inputs
        if not self.is_final:
            segment.values = {slot: output.copy() for slot, output in self._outputs}
            return
        leaves = [segment.edges.get(slot) or inputs[slot][0] for slot in self._template.leaf_slots]
        graph, references = LazyGraph(self._template, leaves), segment.references
        tensors = {slot: inputs[slot][0] for slot in self._eager_inputs}
        for slot, output in self._outputs:
            if (info := self._call.slot_infos[slot]).strides is None:
                array = output.copy()
            else:
                (array := allocate_like(info)[0])[...] = output
            if (tensor := references[slot]()) is None:  # the base of a live view
                tensor = make_pending_tensor(None, info.shape, info.dtype, info.requires_grad)
            tensor.resolve_pending(array, None, graph.get_edge(self._node_indices[slot]), None)
            tensors[slot] = tensor
        if self.saves_values:
            tensors |= {slot: inputs[slot][0] for slot in self._saved_inputs}
            saved_values = SavedValues(self._template, self._inputs, tensors, segment.scopes)
            graph.attach(saved_values)  # the variable keeps it alive for the nodes of views
        if self._eager_calls:
            self._run_eager_calls(tensors, references, graph)

    def _run_eager_calls(self, tensors: Any, references: list[Any], graph: LazyGraph) -> None:
        with run_eagerly():
            for call in self._eager_calls:
                for slot, result in zip(call.result_slots, call.run(tensors)):
                    node = result.grad_fn
                    if slot in self._node_indices:
                        node = graph.get_edge(self._node_indices[slot])
                    tensors[slot] = result if (live := references[slot]()) is None else live
                    tensors[slot].resolve_pending(
                        result.array, result.array_storage, node, result.view_info
                    )
