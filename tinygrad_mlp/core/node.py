"""The graph: a node for each recorded op, with the values that its gradient rule needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .annotations import Tensor
from .op import Op
from .state import thread_state
from .storage import next_sequence_number
from .tensor_base import TensorBase, wrap_array

MAX_KEPT_SIZE = 1024  # elements. From its leaves and such data, `learn` recomputes a freed graph.


class Node:
    """One call of an op. It holds arrays and earlier nodes, so the graph has no reference cycle."""

    def __init__(self, op: Op, inputs: Sequence[Any], out: Tensor, options: dict[str, Any]) -> None:
        self.op, self.options, self.shape, self.dtype = op, options, out.shape, out.dtype
        self.sequence_number, self.scope = next_sequence_number(), thread_state.scope
        self.grad_hooks: dict[int, Any] | None = None
        # The destination of each input's gradient: the node that computed it, a leaf, or None.
        parents: list[Any] = []
        # The output, and then the inputs. A number has no storage.
        values: list[Any] = [out.array]
        storages: list[Any] = [out.array_storage]
        for operand in inputs:
            if isinstance(operand, TensorBase):
                parents.append((operand._grad_fn or operand) if operand._requires_grad else None)
                values.append(operand.array)
                storages.append(operand.array_storage)
            else:
                parents.append(None)
                values.append(operand)
                storages.append(None)
        self.parents, self.values, self.storages, self.is_freed = parents, values, storages, False

    def restore_tensors(self) -> list[Any]:
        """The output and the inputs. One that was freed or overwritten raises if a rule uses it."""
        tensors = []
        for value, storage in zip(self.values, self.storages):
            if storage is None:
                tensors.append(value)
            elif self.is_freed or storage.last_write > self.sequence_number:
                tensors.append(TensorBase.tensor_type.make_invalid_saved_tensor(self, value))
            else:
                tensors.append(wrap_array(value, storage))
        if thread_state.grad_enabled:  # a gradient of this gradient must reach the same parents
            for index, edge in enumerate([self, *self.parents]):
                if isinstance(edge, Node):
                    tensors[index]._grad_fn, tensors[index]._requires_grad = edge, True
                elif edge is not None and type(tensors[index]) is TensorBase.tensor_type:
                    tensors[index] = edge
        return tensors

    def free(self) -> None:
        """Replace the saved arrays by their shapes, except for small inputs without a parent."""
        if not self.is_freed:
            self.values = [
                _release_array(value, is_data=edge is None) if storage else value
                for value, storage, edge in zip(self.values, self.storages, (self, *self.parents))
            ]
            self.is_freed = True


def _release_array(array: Any, is_data: bool) -> Any:
    if not is_data or array.size > MAX_KEPT_SIZE:
        return array.shape
    return array if array.base is None else array.copy()  # a view would keep all of its base


@dataclass(slots=True)
class ViewInfo:
    """The call that created a view. `inputs[0]` is its base."""

    op: Op
    inputs: Sequence[Any]
    options: dict[str, Any]
    is_recorded: bool  # False under no_grad
    sequence_number: int


def refresh_view(tensor: Any) -> None:
    """Rebase `tensor` if it is a view whose base has been overwritten by a recorded op."""
    info = tensor.view_info
    if info is not None and tensor.array_storage.last_recorded_write > info.sequence_number:
        rebase_view(tensor)


def rebase_view(view: Tensor) -> None:
    """Link `view` to the current history of its base."""
    info, base = view.view_info, view.view_info.inputs[0]
    if base.view_info is not None:
        rebase_view(base)
    view.view_info = ViewInfo(
        info.op, info.inputs, info.options, info.is_recorded, next_sequence_number()
    )
    if info.is_recorded and base._requires_grad:
        view.set_history(view.make_node(info.op, info.inputs, info.options), True)
