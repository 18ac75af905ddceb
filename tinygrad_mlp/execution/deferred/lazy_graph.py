"""The graph behind tensors that a native program has computed.

A plan keeps the graph of its trace. Each step gets its own copy, with its own leaves, and a node of
that copy is created only when something refers to it. `lazy_backward` differentiates it natively.
Any other use of a saved value first repeats the forward pass eagerly.
"""

import copy
import threading
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...core import Node, next_sequence_number, sort_topologically
from ...core.storage import Storage
from ...methods import Tensor
from ...methods.grad_fn import GradFn
from ...tracing.tracer import Tracer
from . import policy
from .buffers import allocate_like
from .call_trie import Call
from .segment import run_eagerly


class GraphTemplate:
    """The traced nodes that the tensors in `slots` depend on, after the calls up to `call`."""

    def __init__(self, call: Call, tensors: Sequence[Any], slots: Sequence[int]) -> None:
        self.call, self.slots, self.thread_id = call, slots, threading.get_ident()
        self.input_slots = [slot for slot, info in enumerate(call.slot_infos) if info.is_input]
        self.leaf_slots = [slot for slot in self.input_slots if call.slot_infos[slot].requires_grad]
        self.nodes = self.list_nodes(tensors)
        # A node has its index, and a leaf the complement of its index in `leaf_slots`.
        self.indices: dict[Any, int] = {node: index for index, node in enumerate(self.nodes)}
        self.indices |= {tensors[slot]: ~index for index, slot in enumerate(self.leaf_slots)}
        self.freed_indices = {self.indices[node] for node in self.nodes if node.is_freed}
        self.parent_indices = [list(map(self.indices.get, node.parents)) for node in self.nodes]
        _drop_values(self.nodes)
        self._inputs: dict[int, np.ndarray] = {}
        self.latest_inputs: dict[int, bytes] = {}  # steps share the values that have not changed
        self.programs: dict[tuple[int, ...], Any] = {}  # backward programs, by their seed nodes

    def list_nodes(self, tensors: Sequence[Any]) -> list[Node]:
        return sort_topologically(tensors[slot].grad_fn for slot in self.slots)

    def resize(self, call: Call, inputs: dict[int, np.ndarray]) -> GraphTemplate:
        """The template of a path with another row count. Its nodes are traced on first use."""
        template = copy.copy(self)
        template.call, template._inputs = call, inputs
        del template.nodes
        return template

    @cached_property
    def nodes(self) -> list[Node]:
        tracer = Tracer(allows_abstract=True)
        tracer.has_abstract_values = True  # so that no value is checked
        with run_eagerly(), tracer:
            nodes = self.list_nodes(self.call.run_path(self._inputs))
        _drop_values(nodes)
        return nodes

    def allocate_inputs(self) -> dict[int, np.ndarray]:
        return {slot: allocate_like(self.call.slot_infos[slot])[0] for slot in self.input_slots}


def _drop_values(nodes: list[Node]) -> None:
    """Free `nodes`, with the small inputs that `free` keeps, since those belong to one step."""
    for node in nodes:
        node.free()
        node.values = [x.shape if type(x) is np.ndarray else x for x in node.values]


class SavedValues:
    """What one step's backward pass needs: the values of its inputs, and the arrays it depends on.

    Args:
        snapshots: for each input slot, the values that the forward pass used.
        tensors: the inputs and results, by slot. A write to one is a write to a saved value.
        scopes: `thread_state.scope` at each call.
    """

    nodes: list[Node] | None = None  # those of an eager forward pass

    def __init__(
        self,
        template: GraphTemplate,
        snapshots: dict[int, np.ndarray],
        tensors: dict[int, Tensor],
        scopes: list[Any],
    ) -> None:
        self._template, self._scopes, latest = template, scopes, template.latest_inputs
        for slot, snapshot in snapshots.items():
            if (data := snapshot.tobytes()) != latest.get(slot):
                latest[slot] = data
        self.inputs = latest.copy()
        self._arrays = [
            (slot, tensor.array, tensor.array_storage, latest.get(slot) or tensor.array.tobytes())
            for slot, tensor in tensors.items()
        ]

    def is_unchanged(self, sequence_number: int) -> bool:
        for _, array, storage, data in self._arrays:
            if storage.last_write > sequence_number or array.tobytes() != data:
                return False
        return self.nodes is None

    def get_node(self, index: int) -> Node:
        """Node `index` of an eager forward pass, with the storages of the user's tensors."""
        if self.nodes is None:
            template, arrays = self._template, self._template.allocate_inputs()
            template.call.get_path()[0].replay_count += 2 * policy.NATIVE_CREDIT
            for slot, array in arrays.items():
                assign_bytes(array, self.inputs[slot])
            with run_eagerly(), Tracer():  # some functions record other nodes when they are traced
                tensors = template.call.run_path(arrays, self._scopes)
            self.nodes, storages = template.list_nodes(tensors), {}
            for slot, array, storage, data in self._arrays:
                storages[tensors[slot].array_storage] = storage
                if array.tobytes() != data:  # a write through `.data` or NumPy reaches the rules
                    tensors[slot].array[...] = array
            for node in self.nodes:
                for position, storage in enumerate(node.storages):
                    if storage and storage.last_write < node.sequence_number:
                        node.storages[position] = storages.get(storage) or Storage()
        return self.nodes[index]


def assign_bytes(array: np.ndarray, data: bytes) -> None:
    array[...] = np.ndarray(array.shape, array.dtype, data)


class LazyGraph:
    """One step's copy of `template`. Its unfreed nodes keep the saved values alive."""

    get_saved_values: Any = type(None)  # a weak reference
    freed_indices: frozenset[int] = frozenset()  # beyond those that the template has freed

    def __init__(self, template: GraphTemplate, leaves: list[Tensor]) -> None:
        self.template, self.leaves, self.sequence_number = template, leaves, next_sequence_number()
        self._nodes: dict[int, weakref.ref[LazyNode]] = {}

    def get_edge(self, index: int | None) -> Any:
        if index is None or index < 0:
            return None if index is None else self.leaves[~index]
        node = self._nodes[index]() if index in self._nodes else None
        if node is None:
            self._nodes[index] = weakref.ref(node := LazyNode(self, index))
        return node

    def attach(self, saved_values: SavedValues) -> None:
        self.get_saved_values = weakref.ref(saved_values)
        for node in self.list_live_nodes():
            node.set_saved_values(self.get_node_values(node.index))

    def get_node_values(self, index: int) -> SavedValues | None:
        is_freed = index in self.freed_indices or index in self.template.freed_indices
        return None if is_freed else self.get_saved_values()

    def list_live_nodes(self) -> list[LazyNode]:
        return [node for reference in self._nodes.values() if (node := reference()) is not None]

    def can_run_natively(self) -> bool:
        saved = self.get_saved_values()
        return (
            saved is not None
            and not self.freed_indices
            and self.template.thread_id == threading.get_ident()
            and saved.is_unchanged(self.sequence_number)
            and not any(edge.grad_hooks for edge in self.list_live_nodes() + self.leaves)
        )

    def free_nodes(self, indices: frozenset[int]) -> None:
        self.freed_indices |= indices
        for node in self.list_live_nodes():
            if node.index in indices:
                node.set_saved_values(None)


class LazyNode(GradFn):
    """A node whose fields come from the template, or from an eager pass if it is not freed."""

    grad_hooks: Any = None

    def __init__(self, graph: LazyGraph, index: int) -> None:
        self.graph, self.index = graph, index
        self.set_saved_values(graph.get_node_values(index))

    def set_saved_values(self, saved_values: SavedValues | None) -> None:
        self.saved_values, self.is_freed = saved_values, saved_values is None

    def __getattr__(self, name: str) -> Any:
        if name in ("values", "storages", "scope") and self.saved_values:
            return getattr(self.saved_values.get_node(self.index), name)
        return getattr(self.graph.template.nodes[self.index], name)

    def free(self) -> None:
        self.graph.freed_indices |= {self.index}
        self.set_saved_values(None)

    @cached_property
    def sequence_number(self) -> float:  # type: ignore[override]
        return self.graph.sequence_number + self.index / len(self.graph.template.indices)

    @cached_property
    def parents(self) -> list[Any]:  # type: ignore[override]
        return list(map(self.graph.get_edge, self.graph.template.parent_indices[self.index]))
