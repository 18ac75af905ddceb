"""Kernel selection for elementwise values, and their partition into fusion groups.

Every value gets the kernel of its single op, so the program runs without generated code. The values
of a group are made adjacent, so that one generated kernel can replace their instructions later.
"""

from collections import Counter

from ... import ops
from ...kernels import registry
from ...kernels.registry import SCALAR, VECTOR
from .. import cost_model
from ..ir import Graph, Opcode, Value


def fuse_elementwise(graph: Graph) -> None:
    """Move each elementwise value into the group of its first user, if that can compute it."""
    users = graph.get_users()
    positions: dict[Value, int] = {}  # the index of the last value of each value's group
    group_sizes: Counter[int] = Counter()
    for index, value in reversed(list(enumerate(graph.values))):
        if value.function:
            _select_kernel(graph, value, value.function.name)
        readers = [user for user in users[value] if user]
        is_scalar = not value.shape and value.opcode in (Opcode.ELEMENTWISE, Opcode.CONVERT)
        if (is_scalar or value.kernel[:1] == ("map",)) and not value.is_loop_invariant:
            first = min(map(positions.__getitem__, readers), default=index)
            if group_sizes[first] < cost_model.MAX_FUSED_OP_COUNT and all(
                _can_fuse(value, user) for user in readers if positions[user] == first
            ):
                index = first
            value.fusion_group = index
        positions[value] = index
        group_sizes[index] += 1
    graph.values.sort(key=positions.__getitem__)


def _can_fuse(source: Value, user: Value) -> bool:
    """Whether each element of `user` reads only the same element of `source`."""
    return (
        user.fusion_group is not None
        and user.contiguous_dim == source.contiguous_dim
        and all(view == source.full_view for view in user.inputs if view.value is source)
    )


def _select_kernel(graph: Graph, value: Value, name: str) -> None:
    if value.dtype != graph.compute_dtype:
        value.kernel = ("scalar", name, value.dtype.value)
        return
    dim = value.contiguous_dim
    leaves = [SCALAR if value.shape and not view.strides[dim] else VECTOR for view in value.inputs]
    if name in registry.COMMUTATIVE_OPS and leaves[0] == SCALAR:
        leaves, value.inputs = leaves[::-1], value.inputs[::-1]
    if leaves == [VECTOR, VECTOR] and _is_running_average(graph, value):
        name = "flushed_add"
    value.kernel = ("map", (name, *leaves))


def _is_running_average(graph: Graph, value: Value) -> bool:
    """Whether `value` is `buffer * scalar + x`, and is stored to that buffer.

    Such a sum flushes denormals to zero. An average of zero gradients would otherwise stay denormal
    indefinitely, and Intel processors compute denormals very slowly.
    """
    return value.function is ops.add and any(
        (store := graph.stores.get(factor.value)) and store.value is value
        for term in value.inputs
        if term.value.function is ops.mul and not all(any(v.strides) for v in term.value.inputs)
        for factor in term.value.inputs
    )
