"""Products with a function's Jacobian, in reverse and forward mode, on flat lists of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core import next_sequence_number, refresh_view, run_backward, thread_state, wrap_array
from ..methods import Tensor
from ..methods.grad_mode import enable_grad, set_grad_enabled
from ..methods.views import cat
from .batching import collect_recent_nodes, get_edge, map_examples
from .function import is_recording_transpose

type LinearMap = Callable[..., list[Tensor]]


class Linearization:
    """The `outputs` of `function(*inputs)`, and its derivative at `inputs`.

    Results are recorded only if gradients are enabled and something outside needs them: an input
    or a tensor in the function's closure that requires grad. With `is_recorded`, they always are.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        is_recorded: bool = False,
    ) -> None:
        for tensor in inputs:
            if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
                kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
                raise RuntimeError(f"Only float tensors can be differentiated, not {kind}.")
        is_enabled, first_sequence_number = thread_state.grad_enabled, next_sequence_number()
        with enable_grad():
            self.variables = [
                x.clone() if is_enabled and x.requires_grad else x.detach().requires_grad_()
                for x in inputs
            ]
            self._variable_edges = [get_edge(variable) for variable in self.variables]
            self._outputs = list(function(*self.variables))
        for output in self._outputs:
            if not isinstance(output, Tensor):
                raise RuntimeError(
                    f"The function to differentiate must return tensors, not a "
                    f"{type(output).__name__}. Return other values with has_aux=True."
                )
            refresh_view(output)
        self._output_edges = [get_edge(output) for output in self._outputs]
        self._first_sequence_number, self._is_enabled = first_sequence_number, is_enabled
        self.is_recorded = is_recorded or any(map(self.has_outer_graph, self._outputs))
        self.outputs = [x if self.is_recorded else x.detach() for x in self._outputs]

    def has_outer_graph(self, tensor: Tensor) -> bool:
        """Whether `tensor` depends on anything that requires grad, other than the variables."""
        if not (self._is_enabled and tensor.requires_grad):
            return False
        nodes = collect_recent_nodes([get_edge(tensor)], self._first_sequence_number)
        edges = {get_edge(tensor), *(parent for node in nodes for parent in node.parents)}
        return bool(edges - {None, *nodes, *self._variable_edges})

    def compute_vjp(self, *cotangents: Tensor) -> list[Tensor]:
        """Reverse mode: for a vector shaped as each output, a gradient for each input."""
        return _propagate(
            self._output_edges, cotangents, self._outputs, self.variables, self.is_recorded
        )

    def make_jvp(self) -> LinearMap:
        """Forward mode. The vjp is linear in its cotangents, so its own vjp is the jvp."""
        outputs = self._outputs
        cotangents = [x.new_zeros(x.shape, requires_grad=x.is_floating_point()) for x in outputs]
        with enable_grad(), is_recording_transpose.set(True):
            grads = _propagate(self._output_edges, cotangents, outputs, self.variables, True)
        edges = [get_edge(grad) for grad in grads]
        return lambda *tangents: _propagate(edges, tangents, grads, cotangents, self.is_recorded)

    def compute_jacobians(
        self, is_forward: bool = False, chunk_size: int | None = None
    ) -> list[list[Tensor]]:
        """For each output, its Jacobian for each input, of shape `output.shape + input.shape`."""
        if not is_forward:
            return _apply_to_basis(self.compute_vjp, self._outputs, chunk_size)
        columns = _apply_to_basis(self.make_jvp(), self.variables, chunk_size)
        return [
            [
                block.permute([*range(x.ndim, block.ndim), *range(x.ndim)])
                for block, x in zip(row, self.variables)
            ]
            for row in zip(*columns)
        ]


def _propagate(
    edges: Sequence[Any],
    vectors: Sequence[Tensor],
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    is_recorded: bool,
) -> list[Tensor]:
    """Propagate `vectors` from the `edges` of `sources` to `targets`. An unused one gets zeros."""
    if (shapes := [tuple(x.shape) for x in vectors]) != [tuple(x.shape) for x in sources]:
        raise RuntimeError(
            f"The vectors to multiply by the Jacobian have shapes {shapes}, and must have "
            f"{[tuple(x.shape) for x in sources]}."
        )
    is_recorded = is_recorded or any(vector.requires_grad for vector in vectors)
    target_edges: list[Any] = [get_edge(target) for target in targets]
    with set_grad_enabled(is_recorded and thread_state.grad_enabled):
        seeds = [(edge, vector) for edge, vector in zip(edges, vectors) if edge is not None]
        grads = run_backward(seeds, {*target_edges} - {None}, retain_graph=True)
        return [
            grads[edge].clone() if edge in grads else target.new_zeros(target.shape)
            for edge, target in zip(target_edges, targets)
        ]


def _apply_to_basis(
    linear_map: LinearMap, templates: Sequence[Tensor], chunk_size: int | None
) -> list[list[Tensor]]:
    """For each template, the results of `linear_map` for a unit vector at each of its elements."""
    sizes = [template.numel() for template in templates]
    offsets, total, chunks = np.cumsum([0, *sizes]).tolist(), sum(sizes), []
    for start in range(0, total or 1, chunk_size or total or 1):
        count = min(chunk_size or total, total - start)
        basis = [
            wrap_array(np.eye(count, size, start - offset, x.dtype.numpy).reshape(count, *x.shape))
            for x, size, offset in zip(templates, sizes, offsets)
        ]
        chunks.append(map_examples(linear_map, basis, [True] * len(basis)))
    results = concatenate_chunks(chunks)
    return [
        [rows[offset : offset + size].reshape((*x.shape, *rows.shape[1:])) for rows in results]
        for x, size, offset in zip(templates, sizes, offsets)
    ]


def concatenate_chunks(chunks: list[list[Tensor]]) -> list[Tensor]:
    """Join the corresponding tensors of `chunks` along dim 0."""
    return chunks[0] if len(chunks) == 1 else [cat(parts) for parts in zip(*chunks)]
