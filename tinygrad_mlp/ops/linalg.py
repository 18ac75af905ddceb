"""Ops on batches of matrices, on NumPy's LAPACK.

An op has one result, so a factorization stacks its factors, which have equally many columns.
They can raise because of their values, so they are not in `PRIMITIVES`, which may be deferred.
"""

import math
from typing import Any

import numpy as np

from ..core import Op, apply
from .movement import cat
from .shape_rules import broadcast_shapes, get_first_shape
from .special import multiply_other_elements


def _compute_solve_grads(grad: Any, out: Any, a: Any, b: Any) -> list[Any]:
    b_grad = apply(solve, a.mT, grad)
    return [-b_grad @ out.mT, b_grad]


def _compute_cofactors(a: np.ndarray) -> np.ndarray:
    """`det(a) * inv(a).mT`, in a form that holds for a singular `a` too."""
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)  # the SVD raises for any other
    u, values, vh = np.linalg.svd(np.where(is_finite, a, 0).astype(np.float64))
    scaled = u * multiply_other_elements(values, values.prod(-1))[..., None, :]
    result = np.linalg.det(u @ vh)[..., None, None] * scaled @ vh
    return np.where(is_finite, result, math.nan).astype(a.dtype)


def _compute_cofactors_grad(grad: Any, out: Any, a: Any) -> Any:
    transposed_inverse = a.inverse().mT
    return (grad * out).sum(
        (-2, -1), True
    ) * transposed_inverse - out @ grad.mT @ transposed_inverse


def _compute_cholesky_grad(grad: Any, out: Any, a: Any) -> Any:
    lower = (out.mT @ grad).tril()
    symmetric = (lower + lower.tril(-1).mT) / 2
    return apply(solve, out.mT, apply(solve, out.mT, symmetric).mT)


def _compute_pinv(a: np.ndarray, atol: np.ndarray, rtol: np.ndarray, hermitian: bool) -> np.ndarray:
    u, values, vh = np.linalg.svd(a, full_matrices=False, hermitian=hermitian)
    threshold = np.maximum(atol[..., None], rtol[..., None] * values[..., :1])
    return (vh.mT * np.where(values > threshold, 1 / values, 0)[..., None, :]) @ u.mT


def _compute_pinv_grad(grad: Any, out: Any, a: Any, atol: Any, rtol: Any, hermitian: bool) -> Any:
    left, right = grad.mT @ out @ out.mT, out.mT @ (out @ grad.mT)
    return left - a @ (out @ left) + right - right @ out @ a - out.mT @ grad @ out.mT


def _divide_by_gaps(matrix: Any, row: Any) -> Any:
    """`matrix[i, j] / (row[j] - row[i])`, but 0 on the diagonal and where `matrix` is 0."""
    gaps = row - row.mT
    is_diagonal = gaps.new_ones(gaps.shape[-1]).diag() != 0
    return matrix / gaps.masked_fill(is_diagonal | ((gaps == 0) & (matrix == 0)), math.inf)


def _compute_eigh(a: np.ndarray, triangle: Any) -> np.ndarray:
    values, vectors = np.linalg.eigh(a, triangle)
    return np.concatenate([values[..., None, :], vectors], -2)


def _compute_eigh_grad(grad: Any, out: Any, a: Any, triangle: str) -> Any:
    vectors = out[..., 1:, :]
    projected = vectors.mT @ grad[..., 1:, :]
    inner = _divide_by_gaps((projected - projected.mT) / 2, out[..., :1, :])
    return vectors @ (inner + grad[..., 0, :].diag_embed()) @ vectors.mT


def _compute_svd(a: np.ndarray) -> np.ndarray:
    u, values, vh = np.linalg.svd(a, full_matrices=False)
    return np.concatenate([u, values[..., None, :], vh.mT], -2)


def _compute_svd_grad(grad: Any, out: Any, a: Any) -> Any:
    sizes = [a.shape[-2], 1, a.shape[-1]]
    (u, values, v), (u_grad, values_grad, v_grad) = out.split(sizes, -2), grad.split(sizes, -2)
    left, right = u.mT @ u_grad, v.mT @ v_grad
    skew = (left - left.mT) * values + values.mT * (right - right.mT)
    result = u @ (_divide_by_gaps(skew, values**2) + values_grad[..., 0, :].diag_embed()) @ v.mT
    divisor = values.masked_fill(values == 0, math.inf)
    if sizes[0] > sizes[2]:
        return result + (u_grad - u @ left) / divisor @ v.mT
    return result + u / divisor @ (v_grad - v @ right).mT if sizes[0] < sizes[2] else result


def _compute_qr(a: np.ndarray) -> np.ndarray:
    q, r = np.linalg.qr(a)
    return np.concatenate([q, r.mT], -2)


def _compute_qr_grad(grad: Any, out: Any, a: Any) -> Any:
    """Differentiates the leading square of R. For a wide `a`, the rest is `Q.mT @ a[:, size:]`."""
    row_count, size = a.shape[-2], out.shape[-1]
    sizes = [row_count, size, a.shape[-1] - size]
    q, r_transposed, _ = out.split(sizes, -2)
    q_grad, r_transposed_grad, rest_grad = grad.split(sizes, -2)
    q_grad = q_grad + a[..., size:] @ rest_grad
    lower = (r_transposed.mT @ r_transposed_grad - q_grad.mT @ q).tril()
    numerator = q_grad + q @ (lower + lower.tril(-1).mT)
    return apply(
        cat, apply(solve, r_transposed.mT, numerator.mT).mT, q @ rest_grad.mT, dim=a.ndim - 1
    )


def _compute_matrix_exp(a: np.ndarray) -> np.ndarray:
    """Scale each matrix to a 1-norm below 1, sum 18 Taylor terms, and square to undo the scale."""
    counts = np.frexp(np.abs(a).sum(-2).max(-1, initial=0))[1].clip(0)[..., None, None]
    scaled, result = np.ldexp(a.astype(np.float64), -counts), np.eye(a.shape[-1])
    for order in range(18, 0, -1):
        result = np.eye(a.shape[-1]) + scaled @ result / order
    for step in range(counts.max(initial=0)):
        result = np.where(step < counts, result @ result, result)
    return result.astype(a.dtype)


def _compute_matrix_exp_grad(grad: Any, out: Any, a: Any) -> Any:
    """The upper right block of the exponential of `[[a.mT, grad], [0, a.mT]]`."""
    rows = [apply(cat, *row, dim=a.ndim - 1) for row in ((a.mT, grad), (a * 0, a.mT))]
    return apply(matrix_exp, apply(cat, *rows, dim=a.ndim - 2))[..., : a.shape[-1], a.shape[-1] :]


matrix_exp: Op = Op(
    "matrix_exp", _compute_matrix_exp, _compute_matrix_exp_grad, shape=get_first_shape
)
solve: Op = Op(
    "solve",
    np.linalg.solve,
    _compute_solve_grads,
    shape=lambda a, b: (*broadcast_shapes(a[:-2], b[:-2]), *b[-2:]),
)
inv = Op("inv", np.linalg.inv, lambda grad, out, a: -out.mT @ grad @ out.mT, shape=get_first_shape)
cofactors = Op("cofactors", _compute_cofactors, _compute_cofactors_grad, shape=get_first_shape)
det = Op(
    "det",
    np.linalg.det,
    lambda grad, out, a: grad[..., None, None] * apply(cofactors, a),
    shape=lambda a: a[:-2],
)
# The sign and the logarithm of the absolute value, along a new last dim.
slogdet = Op(
    "slogdet",
    lambda a: np.stack(np.linalg.slogdet(a), -1),
    lambda grad, out, a: grad[..., 1:, None] * a.inverse().mT,
    shape=lambda a: (*a[:-2], 2),
)
cholesky = Op("cholesky", np.linalg.cholesky, _compute_cholesky_grad, shape=get_first_shape)
pinv = Op(
    "pinv",
    _compute_pinv,
    (_compute_pinv_grad,),
    shape=lambda a, *_, hermitian: (*a[:-2], a[-1], a[-2]),
)
eigh = Op(
    "eigh", _compute_eigh, _compute_eigh_grad, shape=lambda a, triangle: (*a[:-2], a[-1] + 1, a[-1])
)
svd = Op(
    "svd", _compute_svd, _compute_svd_grad, shape=lambda a: (*a[:-2], sum(a[-2:]) + 1, min(a[-2:]))
)
qr = Op("qr", _compute_qr, _compute_qr_grad, shape=lambda a: (*a[:-2], sum(a[-2:]), min(a[-2:])))
# The columns that extend orthonormal columns to a square orthogonal matrix.
complement = Op(
    "complement",
    lambda q: np.linalg.qr(q, "complete").Q[..., q.shape[-1] :].copy(),
    shape=lambda q: (*q[:-1], q[-2] - q[-1]),
)
