"""Products of vectors and matrices, implemented with `matmul` or a broadcast `mul`."""

import math
import string
from typing import Any

from .. import dtypes
from ..core import apply
from ..core.annotations import Tensor
from ..ops import linalg
from .grad_mode import composite
from .reductions import compute_safe_sqrt


def _compute_product(name: str, ndims: tuple[int, int], left: Tensor, right: Tensor) -> Tensor:
    if (left.ndim, right.ndim) != ndims:
        raise RuntimeError(
            f"{name} takes tensors of {ndims[0]} and {ndims[1]} dims, not shapes "
            f"{tuple(left.shape)} and {tuple(right.shape)}. Use matmul (@) for other shapes."
        )
    return left.unsqueeze(1) * right if name == "outer" else left.matmul(right)


class ProductMethods:
    def mm(self: Tensor, mat2: Tensor) -> Tensor:
        return _compute_product("mm", (2, 2), self, mat2)

    def mv(self: Tensor, vec: Tensor) -> Tensor:
        return _compute_product("mv", (2, 1), self, vec)

    @composite
    def bmm(self: Tensor, mat2: Tensor) -> Tensor:
        return _compute_product("bmm", (3, 3), self, mat2)

    def dot(self: Tensor, tensor: Tensor) -> Tensor:
        return _compute_product("dot", (1, 1), self, tensor)

    def outer(self: Tensor, vec2: Tensor) -> Tensor:
        return _compute_product("outer", (1, 1), self, vec2)

    @composite
    def addmm(
        self: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
    ) -> Tensor:
        """`beta * self + alpha * (mat1 @ mat2)`. With `beta=0`, even a NaN in `self` is ignored."""
        product = mat1.mm(mat2) if alpha == 1 else mat1.mm(mat2) * alpha
        if beta == 0:
            return product + self.masked_fill(self.new_ones((), dtype=dtypes.bool), 0)
        return product + (self if beta == 1 else self * beta)

    @composite
    def trace(self: Tensor) -> Tensor:
        if self.ndim != 2:
            raise RuntimeError(f"trace takes a matrix, not {self.ndim} dims.")
        return self.diagonal().sum()

    def inverse(self: Tensor) -> Tensor:
        """The inverse of each square matrix in the last two dims."""
        return apply(linalg.inv, check_matrices("inv", self))

    def det(self: Tensor) -> Tensor:
        """The determinant of each square matrix in the last two dims."""
        return apply(linalg.det, check_matrices("det", self))

    def logdet(self: Tensor) -> Tensor:
        """`log(det())`, without overflow. It is NaN for a negative determinant."""
        sign, logarithm = apply(linalg.slogdet, check_matrices("logdet", self)).unbind(-1)
        return logarithm.masked_fill(sign < 0, math.nan)


def check_matrices(name: str, tensor: Tensor, is_square: bool = True) -> Tensor:
    """Return `tensor` if its last two dims are float matrices, which function `name` requires."""
    shape = tuple(tensor.shape)
    if len(shape) < 2 or not tensor.is_floating_point() or (is_square and shape[-1] != shape[-2]):
        raise RuntimeError(
            f"{name} takes {'square ' * is_square}float matrices in the last two dims, not "
            f"{tensor.dtype.name} of shape {shape}."
        )
    return tensor


@composite
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """The distance from each row of `x1` to each row of `x2`."""
    if p < 0:
        raise RuntimeError(f"cdist: p must not be negative, and it is {p}.")
    if p == 2 and max(x1.size(-2), x2.size(-2)) > 25 and not str(compute_mode).startswith("donot"):
        # As in PyTorch, many rows use a matrix product, which is fast but inexact near 0.
        squares = (x1**2).sum(-1, True) + (x2**2).sum(-1).unsqueeze(-2) + (-2 * x1) @ x2.mT
        return compute_safe_sqrt(squares.relu())
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)


@composite
def einsum(equation: str, *operands: Any) -> Tensor:
    """Multiply `operands`, and sum over the labels of `equation` that are absent after `->`.

    >>> import tinygrad_mlp as tg
    >>> tg.einsum("ij,j->i", tg.ones(2, 3), tg.arange(3.0))
    tensor([3., 3.])
    """
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    terms, result = _parse_equation(equation, [tensor.ndim for tensor in tensors])
    product, result_term = _take_repeated_diagonals(tensors[0], terms[0])
    for index in range(1, len(tensors)):
        required_labels = result + "".join(terms[index + 1 :])
        product, result_term = _contract(
            product,
            result_term,
            *_take_repeated_diagonals(tensors[index], terms[index]),
            required_labels,
        )
    return _sum_and_permute(product, result_term, result).clone()


def _parse_equation(equation: str, ndims: list[int]) -> tuple[list[str], str]:
    """The dim labels of each operand and of the result. `...` is expanded to digits."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    ellipsis_ndims = [ndim - len(term.replace("...", "")) for term, ndim in zip(terms, ndims)]
    batch = string.digits[: max(ellipsis_ndims)]
    terms = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, ellipsis_ndims)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result = result.replace("...", batch)
    if left.count(",") + 1 != len(ndims) or list(map(len, terms)) != ndims:
        raise RuntimeError(f"einsum: {equation!r} does not match operands with {ndims} dims.")
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise RuntimeError(f"einsum: the result of {equation!r} has a new or repeated label.")
    return terms, result


def _take_repeated_diagonals(tensor: Tensor, term: str) -> tuple[Tensor, str]:
    """Take the diagonal for each label that is repeated."""
    for label in term:
        if term.count(label) > 1:
            first, last = term.index(label), term.rindex(label)
            if tensor.shape[first] != tensor.shape[last]:
                raise RuntimeError(f"einsum: {label} names dims of two sizes in {tensor.shape}.")
            tensor = tensor.diagonal(0, first, last)
            term = term[:first] + term[first + 1 : last] + term[last + 1 :] + label
    return tensor, term


def _sum_and_permute(tensor: Tensor, term: str, order: str) -> Tensor:
    """The dims named in `order`, in that order. The others are summed."""
    if summed_dims := [dim for dim, label in enumerate(term) if label not in order]:
        tensor = tensor.sum(summed_dims)
    kept_labels = [label for label in term if label in order]
    return tensor.permute([kept_labels.index(label) for label in order])


def _contract(
    a: Tensor, left: str, b: Tensor, right: str, required_labels: str
) -> tuple[Tensor, str]:
    """One batched matrix product, which sums over the shared labels that are not required."""
    shared = [label for label in left if label in right]
    batch = "".join(label for label in shared if label in required_labels)
    inner = "".join(label for label in shared if label not in required_labels)
    rows = "".join(label for label in left if label not in right and label in required_labels)
    columns = "".join(label for label in right if label not in left and label in required_labels)
    sizes = dict(zip(left, a.shape))
    sizes |= {c: n for c, n in zip(right, b.shape) if sizes.get(c, 1) == 1}

    def merge_dim_groups(tensor: Tensor, term: str, *groups: str) -> Tensor:
        order = "".join(groups)
        expanded = _sum_and_permute(tensor, term, order).expand([sizes[label] for label in order])
        return expanded.reshape([math.prod(sizes[label] for label in group) for group in groups])

    x, y = (
        merge_dim_groups(a, left, batch, rows, inner),
        merge_dim_groups(b, right, batch, inner, columns),
    )
    product = x @ y if inner else x * y
    result_term = batch + rows + columns
    return product.reshape([sizes[label] for label in result_term]), result_term
