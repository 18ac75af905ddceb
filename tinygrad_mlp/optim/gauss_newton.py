"""The Gauss-Newton matrix and the gradient of a sum of squares, from the graph of the loss."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import ops
from ..autograd import Tensor
from ..autograd.batching import map_examples
from ..core import Edge, Node, OpKind, run_backward, sort_topologically, wrap_array

TILE_ELEMENT_COUNT = 2**20  # of the Jacobian, which is never held whole
_LINEAR_OPS = (ops.add, ops.sub, ops.neg, ops.sum, ops.cat, ops.copy)

type Columns = dict[Tensor, slice]  # each parameter's columns of the Jacobian
# Flat indices of residuals, and their rows of the Jacobian, transposed.
type Tiles = Iterator[tuple[slice, np.ndarray]]


def build_normal_equations(loss: Tensor, params: list[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """`2 * J.T @ C @ J` and `2 * J.T @ C @ r` in `params`, for `loss = sum(c * r**2)`."""
    offsets = list(itertools.accumulate((param.numel() for param in params), initial=0))
    columns = {param: slice(*pair) for param, pair in zip(params, itertools.pairwise(offsets))}
    count, squares = offsets[-1], _find_squares(loss)
    matrix, gradient = np.zeros((count, count)), np.zeros(count)
    seed: Any = loss.grad_fn, wrap_array(np.ones(loss.shape, loss.dtype.numpy))
    for square, coefficients in run_backward([seed], set(squares), True).items():
        if (coefficients.array < 0).any():
            raise ValueError("LevenbergMarquardt needs a loss whose squares have weights >= 0.")
        scales = np.sqrt(2 * np.broadcast_to(coefficients.array, square.shape), dtype=float).ravel()
        residuals, edge = square.values[1].ravel() * scales, square.parents[0]
        tiles = _make_layer_tiles(edge, columns, count) or _make_generic_tiles(edge, columns, count)
        for indices, tile in tiles:
            tile *= scales[indices]
            matrix += tile @ tile.T
            gradient += tile @ residuals[indices]
    return matrix, gradient


def _find_squares(loss: Tensor) -> list[Node]:
    """The nodes `r * r` and `r ** 2` of which `loss` is a linear combination."""
    squares, edges = [], {loss.grad_fn}
    for node in reversed(sort_topologically([loss.grad_fn])):  # type: ignore[list-item]
        if node not in edges:
            continue
        op, parents, last_value = node.op, node.parents, node.values[-1]
        is_power = op is ops.pow and np.isscalar(last_value) and last_value == 2
        if is_power or (op is ops.mul and parents[0] is parents[1]):
            squares.append(node)
            continue
        is_scaling = op in (ops.mul, ops.div) and parents[1] is None
        is_scaling |= op is ops.mul and parents[0] is None
        is_linear = is_scaling or op in _LINEAR_OPS or op.kind is OpKind.VIEW
        if not is_linear or any(isinstance(parent, Tensor) for parent in parents):
            raise ValueError(
                f"LevenbergMarquardt needs a loss that is a weighted sum of squares, such as "
                f"mse_loss, and this one has a term computed by {op.name}. Use LBFGS or Adam."
            )
        edges.update(parents)
    return squares


def _make_generic_tiles(edge: Edge, columns: Columns, count: int) -> Tiles:
    """For any graph: a backward pass for each residual, batched by `vmap`."""
    size = edge.shape.numel()
    largest = max([count, size, *(node.shape.numel() for node in sort_topologically([edge]))])
    tile_size = max(1, TILE_ELEMENT_COUNT // largest)

    def compute_grads(seed: Tensor) -> list[Tensor | None]:
        return list(map(run_backward([(edge, seed)], {*columns}, True).get, columns))

    for start in range(0, size, tile_size):
        basis = np.eye(min(tile_size, size - start), size, start, edge.dtype.numpy)
        grads = map_examples(compute_grads, [wrap_array(basis.reshape(-1, *edge.shape))], [True])
        tile = np.zeros((count, len(basis)))
        for part, grad in zip(columns.values(), grads):
            tile[part] = 0 if grad is None else grad.array.reshape(len(basis), -1).T
        yield slice(start, start + len(basis)), tile


def _make_layer_tiles(edge: Edge, columns: Columns, count: int) -> Tiles | None:
    """For `Linear` layers on independent rows: a backward pass for each output, or else None.

    A row's gradient of a weight is the outer product of the layer's output gradient and its input.
    """
    nodes, row_count = sort_topologically([edge]), edge.shape[0] if edge.shape else 0
    layers = [node for node in nodes if any(parent in columns for parent in node.parents)]
    for node in layers:
        if node.op is not ops.linear or node.shape[0] != row_count or node.parents[0] in columns:
            return None
    if not (layers and row_count):
        return None

    def compute_deltas(seed: np.ndarray) -> list[np.ndarray]:
        seed_tensor = wrap_array(seed.astype(edge.dtype.numpy).reshape(edge.shape))
        grads = run_backward([(edge, seed_tensor)], {*layers}, True)
        return [grads[n].array if n in grads else np.zeros(n.shape) for n in layers]

    output_count = edge.shape.numel() // row_count
    deltas = [compute_deltas(np.tile(unit, (row_count, 1))) for unit in np.eye(output_count)]
    # The rows are independent if scaling each residual scales only the gradients of its row.
    probe = _make_probe(row_count, output_count)
    tolerance = np.finfo(edge.dtype.numpy).eps ** 0.5
    for actual, *parts in zip(compute_deltas(probe), *deltas):
        expected: Any = sum(part * scale[:, None] for part, scale in zip(parts, probe.T))
        if abs(actual - expected).max() > tolerance * abs(expected).max():
            return None

    def generate_tiles(tile_size: int) -> Tiles:
        for output, start in itertools.product(range(output_count), range(0, row_count, tile_size)):
            end = min(start + tile_size, row_count)
            tile = np.zeros((count, end - start))
            for node, delta in zip(layers, deltas[output]):
                delta, (_, weight, bias) = delta[start:end].T.copy(), node.parents
                if weight in columns:
                    inputs = node.values[1][start:end].T.copy()
                    tile[columns[weight]] += (delta[:, None] * inputs).reshape(-1, end - start)
                if bias in columns:
                    tile[columns[bias]] += delta
            yield slice(start * output_count + output, end * output_count, output_count), tile

    # A tile of at least `count` rows amortizes the sum into the matrix. More would leave the cache.
    return generate_tiles(max(1, min(max(count, 256), TILE_ELEMENT_COUNT // count)))


@functools.lru_cache(2)
def _make_probe(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, shape)
