"""The interpreter at the bottom of each thread's stack. It defers the calls that have recurred."""

import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from ... import dtypes, ops
from ...core import Interpreter, Op, OpKind, run_backward, thread_state, wrap_array
from ...core.engine import accumulate_grads
from ...errors import TraceError
from ...methods import Tensor, anomaly
from ...nn.utils import clip_parameter_grads
from ...runtime.eager_kernels import KernelInterpreter
from ...runtime.thread_pool import get_num_threads
from . import policy
from .appender import MISMATCH, make_appender
from .buffers import BufferPool
from .call_trie import Call, CallObserver
from .clipping import ClippingCache
from .matching import (
    UNSUPPORTED,
    describe_operands,
    differs_in_float,
    erase_row_count,
    find_row_count,
    is_layer,
    read_if_pending,
    starts_next_pass,
)
from .planner import NOT_YET_RECURRED, Planner
from .recorder import make_call, register_results
from .segment import Segment, run_eagerly
from .update import UpdateCache
lazy from .lazy_backward import run_lazy_backward

_DEFERRABLE_OPS = frozenset(ops.PRIMITIVES)
_ARITHMETIC_OPS = (ops.add, ops.sub, ops.mul, ops.div)
_NOT_DEFERRED: Any = sentinel("_NOT_DEFERRED")
_UNKNOWN: Any = sentinel("_UNKNOWN")
_apply_eagerly, _call_eagerly = Interpreter.apply, Interpreter.call


class DeferredInterpreter(KernelInterpreter):
    """Matches each call against the trie, and returns pending tensors for as long as it matches.

    A call is considered only if an operand requires grad or is a result of the segment. Others,
    such as preparing a batch or drawing random numbers, run at once, and their results are inputs.
    """

    is_enabled = True  # for all threads

    def __init__(self) -> None:
        self.statistics = policy.Statistics()
        self._lock = threading.RLock()  # another thread may read a pending tensor
        self.segment: Segment | None = None
        self.reset_recording()

    def reset_recording(self) -> None:
        """Discard what was learned, so that what runs natively depends only on what follows."""
        self._discard_recording()
        self._updates: WeakKeyDictionary[Any, UpdateCache] = WeakKeyDictionary()
        self._miss_count = self._eager_work = self._pause = 0
        self._pause_length, self._has_lazy_graphs = policy.FIRST_PAUSE_LENGTH, False

    def _discard_recording(self) -> None:
        self.end_segment()
        self._root, self._pool = Call(), BufferPool()
        self._clipping = ClippingCache()
        self._skipped_counts: Counter[Any] = Counter()
        self._call_count, self._planner = 0, Planner(self._pool)

    # The interpreter protocol

    def apply(self, op: Op, inputs: Sequence[Any], options: dict[str, Any]) -> Tensor:
        segment = self.segment
        if segment is None or segment.is_deferring:
            for operand in inputs:
                if isinstance(operand, Tensor) and (operand.requires_grad or operand.pending):
                    break
            else:
                return _apply_eagerly(self, op, inputs, options)
            if segment is None and not (op.grad and self._may_start_segment(op, None, inputs)):
                return _apply_eagerly(self, op, inputs, options)
        if self._pause:
            self._pause -= 1
        elif op in _DEFERRABLE_OPS:
            if (result := self._defer_call(op, None, inputs, options)) is not _NOT_DEFERRED:
                return result
        elif segment is not None:
            if op.grad is None and not op.view and segment.is_deferring:  # it needs only values
                count = op.kind is OpKind.EFFECT
                inputs = [*inputs[:count], *map(read_if_pending, inputs[count:])]
        return _apply_eagerly(self, op, inputs, options)

    def call(self, function: Any, scope_name: str | None, args: Any, kwargs: Any) -> Any:
        if function is clip_parameter_grads:
            if self.is_enabled and (norm := self._clipping.run(*args)) is not None:
                self.statistics.native_counts["clippings"] += 1
                return norm
        elif not self._pause and (
            self.segment or self._may_start_segment(function, scope_name, args)
        ):
            result = self._defer_call(function, scope_name, args, kwargs)
            if result is not _NOT_DEFERRED:
                return result
        return _call_eagerly(self, function, scope_name, args, kwargs)

    def backward(self, loss: Tensor) -> None:
        segment = loss.pending
        if segment is not None and segment.owner is self and segment.is_deferring:
            with self._lock:
                if self._run_segment(segment, None, segment.slots[id(loss)]):
                    return
        if self.segment is not None and not self.segment.is_deferring:
            self.segment = None
        edge = loss.grad_fn or loss  # flushes it, if it is pending
        self._propagate_grads([(edge, wrap_array(np.ones(loss.shape, loss.dtype.numpy)))])

    def _propagate_grads(self, seeds: list[tuple[Any, Tensor]]) -> None:
        with run_eagerly():
            if self._has_lazy_graphs and self.is_enabled and (count := run_lazy_backward(seeds)):
                self.statistics.native_counts["parts of backward passes"] += count
            else:
                accumulate_grads(run_backward(seeds))

    def update_parameters(self, optimizer: Any, loss: Any) -> None:
        cache = self._updates.get(optimizer) or self._updates.setdefault(optimizer, UpdateCache())
        if self.is_enabled:
            if cache.run(optimizer, self._eager_work >= policy.LOAD_THRESHOLD):
                self.statistics.native_counts["optimizer steps"] += 1
                return
            self.statistics.eager_counts[cache.eager_reason] += 1
            self._eager_work += sum(len(group["params"]) for group in optimizer.param_groups)
        with run_eagerly():
            optimizer.apply_rule(loss)

    def on_host_read(self, reason: str) -> None:
        if self.segment is not None and not self.segment.is_deferring:
            self.segment = None

    # Matching

    def _may_start_segment(self, function: Any, scope_name: str | None, operands: Any) -> bool:
        """Whether a call starts a graph from leaves, or is a layer after an interruption."""
        has_leaf = False
        for operand in operands:
            if isinstance(operand, Tensor) and operand.requires_grad:
                if operand.grad_fn is not None:
                    if self._eager_work < policy.LOAD_THRESHOLD:
                        self._eager_work += 1 + operand.numel() // policy.ELEMENTS_PER_CALL
                    return self._has_lazy_graphs and is_layer(function, scope_name)
                has_leaf = True
        return has_leaf

    def _defer_call(self, function: Any, scope_name: str | None, args: Any, kwargs: Any) -> Any:
        """The call's result, which is pending if it has recurred, or `_NOT_DEFERRED`."""
        if (segment := self.segment) is not None:
            parent, prefix = segment.call, function
        elif self.is_enabled and not anomaly.enabled:
            if self._planner.refusal_count > policy.MAX_REFUSAL_COUNT:
                self._discard_recording()  # the programs belong to earlier loops
            parent, prefix = self._root, (function, dtypes.get_default_dtype(), get_num_threads())
        else:
            return _NOT_DEFERRED
        for call in parent.recent_children.get(prefix, ()):
            if (result := self._append_call(call, args, kwargs, False)) is not MISMATCH:
                return result
        key = [prefix, thread_state.grad_enabled]
        new_inputs: list[Tensor] = []
        flags = describe_operands(args, segment, key, new_inputs)
        if kwargs:
            key += kwargs
            flags |= describe_operands(kwargs.values(), segment, key, new_inputs)
        if not 0 < flags < UNSUPPORTED:
            return _NOT_DEFERRED
        if not (segment or thread_state.grad_enabled or is_layer(function, scope_name)):
            return _NOT_DEFERRED  # a few ops on parameters, as in an update by hand
        child = parent.children.get(tuple(key), _UNKNOWN)
        signature = function, scope_name, args, kwargs
        if child is None or segment is not self.segment:  # another thread may have flushed it
            return _NOT_DEFERRED
        if child is _UNKNOWN:
            if segment is None and self._skip_first_call(tuple(key), new_inputs):
                return _NOT_DEFERRED
            return self._handle_miss(signature, key, new_inputs, flags)
        if segment is not None and not segment.is_deferring:
            return self._record_call(segment, signature, tuple(key), new_inputs)
        if child not in (recent := parent.recent_children.get(prefix, ())):
            child.append = child.append or make_appender(child, self._pool)
            parent.recent_children[prefix] = (child, *recent[: policy.MAX_RECENT_COUNT - 1])
        result = self._append_call(child, args, kwargs, True)
        return _NOT_DEFERRED if result is MISMATCH else result

    def _append_call(self, call: Call, args: Any, kwargs: Any, is_matched: bool) -> Any:
        """Copy the new inputs of `call`, and return its pending result, or MISMATCH."""
        if (segment := self.segment) is None:
            if call.length > 1 or call.replay_count > policy.MAX_REPLAY_COUNT:
                return MISMATCH
            segment = Segment(self, self._root)
            segment.first_call = call
        with self._lock:
            try:
                if not segment.is_deferring:
                    return MISMATCH
                if (result := call.append(segment, args, kwargs, is_matched)) is not MISMATCH:
                    self.segment = segment
                    call.start_count += 1
                return result
            except BaseException as error:
                segment.discard_unfinished_call()
                if not isinstance(error, TraceError):
                    raise
        reason = "an input is out of range, or was written while a view was pending"
        self._replay_segment(segment, reason)
        self.segment = None
        return _NOT_DEFERRED

    def _skip_first_call(self, key: Any, inputs: list[Tensor]) -> bool:
        """Count a call that would start a path. It is recorded only once it is frequent."""
        counts, erased_key = self._skipped_counts, erase_row_count(key, find_row_count(inputs))
        if counts[erased_key] >= policy.SKIPPED_SHARE * policy.COMPILE_THRESHOLD:
            if self._eager_work >= policy.LOAD_THRESHOLD:
                return False
        elif len(counts) > policy.MAX_CALL_COUNT:
            counts.clear()
        counts.update({key, erased_key})
        self._eager_work += 1 + max(x.numel() for x in inputs) // policy.ELEMENTS_PER_CALL
        self.statistics.eager_counts[NOT_YET_RECURRED] += 1
        return True

    def _handle_miss(self, signature: Any, key: list[Any], new_inputs: Any, flags: int) -> Any:
        (function, _, args, kwargs), segment = signature, self.segment
        if segment is None:
            segment = self.segment = Segment(self, self._root)
        elif segment.call.length >= policy.MAX_SEGMENT_LENGTH or starts_next_pass(segment, flags):
            self.end_segment()
            return self._defer_call(*signature)
        elif function in _ARITHMETIC_OPS and float in map(type, args):
            # From its second value on, a float is an input.
            tensor, number = args if type(args[1]) is float else args[::-1]
            variants = [k for k in segment.call.children if differs_in_float(k, key)]
            if variants and tensor.dtype.is_floating_point:
                with np.errstate(over="ignore"):
                    scalar = wrap_array(np.array(number, tensor.dtype.numpy))
                return self.apply(function, [scalar if x is number else x for x in args], kwargs)
        if segment.is_deferring:
            self._replay_segment(segment, "the sequence of calls had not occurred before")
        return self._record_call(segment, signature, tuple(key), new_inputs)

    def _record_call(
        self, segment: Segment, signature: Any, key: Any, new_inputs: list[Tensor]
    ) -> Any:
        """Run a call eagerly, and move along the trie, which is extended if need be."""
        function, scope_name, args, kwargs = signature
        self.segment = None  # if the call raises, or is not recorded, the segment ends
        observer = CallObserver()
        with observer:
            if isinstance(function, Op):
                result = observer.apply(function, args, kwargs)
            else:
                result = observer.call(function, scope_name, args, kwargs)
        children = segment.call.children
        if key not in children:
            children[key] = make_call(segment, key, signature, new_inputs, observer, result)
            if segment.call is self._root and thread_state.grad_enabled:
                if not getattr(result, "requires_grad", True):
                    children[key] = None  # such as a comparison, which starts no graph
            self._call_count += 1
            self._count_miss()
        if (call := children[key]) is not None and not self._pause:
            for tensor in new_inputs:
                segment.slots[id(tensor)] = slot = len(segment.references)
                segment.inputs[slot] = tensor, tensor.array, tensor.array_storage.last_write, None
                segment.references.append(ref(tensor))
            register_results(segment, call, result)
            self.segment, segment.call = segment, call
            if call.length == 1:
                segment.first_call, call.skipped_count = call, self._skipped_counts[key]
        if (
            self._call_count > policy.MAX_CALL_COUNT
            or self._pool.byte_count > policy.MAX_BUFFER_BYTES
        ):
            self._discard_recording()
        return result

    def _count_miss(self) -> None:
        self._miss_count += 1
        if self._miss_count > policy.MAX_MISS_COUNT:
            self.statistics.eager_counts["recording was paused, since the calls did not recur"] += 1
            self._miss_count, self._pause = 0, self._pause_length
            self._pause_length *= 2

    # Flushing

    def end_segment(self) -> None:
        if (segment := self.segment) is not None:
            if segment.is_deferring:
                self.flush_segment(segment)
            self.segment = None

    def flush_segment(self, segment: Segment) -> None:
        """Give every pending tensor of `segment` its array."""
        with self._lock:
            if segment.error:
                raise segment.error
            if segment.is_deferring:
                self._run_segment(segment, None, None)

    def read_pending_values(self, segment: Segment, tensor: Tensor) -> np.ndarray:
        """The values of `tensor`, which stays pending if its graph may yet be differentiated."""
        with self._lock:
            slot, infos = segment.slots[id(tensor)], segment.call.slot_infos
            if segment.is_deferring and not infos[infos[slot].memory_slot].is_input:
                if slot not in segment.values:
                    self._run_segment(segment, slot, None)
                if tensor.pending is not None and segment.is_deferring:
                    return segment.values[slot].copy()
        return tensor.array

    def _run_segment(self, segment: Segment, read_slot: int | None, loss_slot: int | None) -> bool:
        """Run `segment` natively and return True, or replay it eagerly."""
        key = (dead_flags := segment.get_dead_flags()), read_slot, loss_slot
        if dead_flags.count(False) == len(segment.inputs) and not segment.call.is_fallible:
            segment.is_deferring, self.segment = False, None
            return True
        plan = segment.call.plans.get(key) or self._planner.make_plan(segment, key)
        if isinstance(plan, str) or not plan.is_applicable(segment):
            if isinstance(segment.call.plans.get(key), str):  # this will not change
                segment.first_call.replay_count += policy.NATIVE_CREDIT
            self._replay_segment(
                segment, plan if isinstance(plan, str) else "an input changed before backward"
            )
            return False
        try:
            plan.run_program(segment)
        except Exception:  # the replay raises it again, and names the line
            self._replay_segment(segment, "an op raised an error")
            return False
        plan.deliver_results(segment)
        self._has_lazy_graphs |= plan.saves_values
        self.statistics.native_counts["reads" if loss_slot is None else "backward passes"] += 1
        if plan.is_final:
            segment.is_deferring, self.segment, self._miss_count = False, None, 0
            if segment.first_call.replay_count > 0:
                segment.first_call.replay_count -= policy.NATIVE_CREDIT
        elif loss_slot is None:
            segment.read_count += 1
        else:
            segment.append_backward(loss_slot)
        if loss_slot is not None:
            if segment.edges:
                self._propagate_grads(plan.get_edge_grads(segment))
            plan.deliver_gradients(segment)
        return True

    def _replay_segment(self, segment: Segment, reason: str) -> None:
        with self._lock:
            if segment.call.length:
                segment.first_call.replay_count += 1
                self.statistics.eager_counts[reason] += 1
            try:
                segment.replay()
            except Exception:
                self.segment = None
                raise
