"""Norms, linear systems and factorizations. The last two dims of a tensor are its matrices.

The sign of each eigenvector and singular vector is arbitrary, and may differ from PyTorch's.
"""

import math
from collections import namedtuple
from collections.abc import Sequence

from .autograd import Tensor, apply
from .dtypes import finfo
from .errors import make_missing_name_handler
from .methods import cat
from .methods.arguments import accept_numpy_keywords
from .methods.products import check_matrices
from .methods.reductions import Dims, DType
from .methods.views import normalize_dim
from .ops import linalg as _ops

_Slogdet = namedtuple("_Slogdet", "sign logabsdet")
_Eigh = namedtuple("_Eigh", "eigenvalues eigenvectors")
_SVD = namedtuple("_SVD", "U S Vh")
_QR = namedtuple("_QR", "Q R")
_Lstsq = namedtuple("_Lstsq", "solution residuals rank singular_values")
type Tolerance = Tensor | float | None


@accept_numpy_keywords
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
) -> Tensor:
    """`sum(|x| ** ord) ** (1 / ord)`, over `dim` or over all dims."""
    return x.norm(ord, dim, keepdim, dtype=dtype)


@accept_numpy_keywords
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType = None,
) -> Tensor:
    """A vector norm over one dim, or a matrix norm over two. By default, the Euclidean norm."""
    dims = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    if ord is None or ord == "fro" or len(dims) == 1:
        return input.norm(ord, dim, keepdim, dtype=dtype)
    return matrix_norm(input, ord, dims, keepdim, dtype=dtype)


def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType = None,
) -> Tensor:
    """The norm `ord` over the two dims `dim`: "fro", "nuc", or plus or minus 1, 2 or infinity."""
    dims = [normalize_dim(d, A.ndim) for d in dim]
    if len(set(dims)) != 2 or ord not in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise RuntimeError(
            f"A matrix norm takes two dims and ord 'fro', 'nuc', 1, 2, inf or their negatives, not "
            f"dim={dims} and ord={ord!r}. To treat a tensor as one vector, use vector_norm."
        )
    if ord == "fro":
        return A.norm(2, dims, keepdim, dtype=dtype)
    matrices = A.to(dtype=dtype).permute(*(d for d in range(A.ndim) if d not in dims), *dims)
    if ord in ("nuc", 2, -2):
        values = svdvals(matrices)
    else:
        values = matrices.norm(1, -2 if ord in (1, -1) else -1)  # of columns, or of rows
    if isinstance(ord, str) or not values.shape[-1]:
        result = values.sum(-1)
    else:
        result = values.amax(-1) if ord > 0 else values.amin(-1)
    return result.unsqueeze(min(dims)).unsqueeze(max(dims)) if keepdim else result


def inv(A: Tensor) -> Tensor:
    """The inverse of `A`. A singular matrix raises RuntimeError."""
    return A.inverse()


def matrix_exp(A: Tensor) -> Tensor:
    """The matrix exponential of `A`."""
    return apply(_ops.matrix_exp, check_matrices("matrix_exp", A))


def det(A: Tensor) -> Tensor:
    """The determinant of `A`."""
    return A.det()


def slogdet(A: Tensor) -> _Slogdet:
    """`(sign, logabsdet)` of the determinant of `A`, without overflow."""
    sign, logarithm = apply(_ops.slogdet, check_matrices("slogdet", A)).unbind(-1)
    return _Slogdet(sign.detach(), logarithm)


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X with `A @ X = B`, or `X @ A = B` if not `left`. `B` holds matrices or vectors."""
    if left and _holds_vectors(A, B):
        return _solve_matrices(A, B.unsqueeze(-1), left).squeeze(-1)
    return _solve_matrices(A, B, left)


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """`solve` with the `upper` or lower triangle of `A`, whose diagonal is 1 if `unitriangular`."""
    triangle = A.triu(int(unitriangular)) if upper else A.tril(-unitriangular)
    if unitriangular:
        triangle = triangle + A.new_ones(A.shape[-1]).diag()
    return _solve_matrices(triangle, B, left)


def _holds_vectors(A: Tensor, B: Tensor) -> bool:
    return B.ndim == 1 or B.shape == A.shape[:-1]


def _solve_matrices(A: Tensor, B: Tensor, left: bool) -> Tensor:
    check_matrices("solve", A)
    if check_matrices("solve", B, is_square=False).dtype is not A.dtype:
        raise RuntimeError(f"solve: A is {A.dtype.name} and B is {B.dtype.name}. Convert one.")
    return apply(_ops.solve, A, B) if left else apply(_ops.solve, A.mT, B.mT).mT


def pinv(
    A: Tensor,
    rcond: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """The pseudoinverse. Singular values up to `max(atol, rtol * largest)` count as 0.

    `rcond` is another name for `rtol`. With `hermitian`, only the lower triangle is read.
    """
    check_matrices("pinv", A, is_square=hermitian)
    absolute, relative = A.new_tensor(0 if atol is None else atol), rtol if rcond is None else rcond
    if relative is None:
        relative = (absolute == 0) * (finfo(A.dtype).eps * max(A.shape[-2:]))
    return apply(_ops.pinv, A, absolute, A.new_tensor(relative), hermitian=hermitian)


def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> _Lstsq:
    """The `solution` of least norm that minimizes `|A @ X - B|`, with `rcond` as in `pinv`.

    As in PyTorch, `driver` decides which of `residuals`, `rank` and `singular_values` are empty.
    """
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(f"lstsq: driver is 'gels', 'gelsy', 'gelsd' or 'gelss', not {driver!r}.")
    is_vector, inverse = _holds_vectors(A, B), pinv(A, rcond)
    targets = B.unsqueeze(-1) if is_vector else B
    solution, empty, (row_count, column_count) = inverse @ targets, A.new_empty(0), A.shape[-2:]
    rank = (inverse * A.mT).sum((-2, -1)).round().long().expand(solution.shape[:-2])  # a trace
    has_residuals = driver not in (None, "gelsy") and row_count > column_count
    has_residuals = has_residuals and bool((rank == column_count).all())
    return _Lstsq(
        solution.squeeze(-1) if is_vector else solution,
        ((A @ solution - targets) ** 2).sum(-2) if has_residuals else empty,
        empty.long() if driver == "gels" else rank,
        svdvals(A.detach()) if driver in ("gelsd", "gelss") else empty,
    )


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L with `L @ L.mT = A` for a positive definite `A`; L.mT if `upper`."""
    check_matrices("cholesky", A)
    return apply(_ops.cholesky, A.mT).mT if upper else apply(_ops.cholesky, A)


def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """The X with `A @ X = input`, for the lower or `upper` Cholesky factor `input2` of A."""
    lower = (input2.mT if upper else input2).tril()
    return _solve_matrices(lower.mT, _solve_matrices(lower, input, True), True)


def eigh(A: Tensor, UPLO: str = "L") -> _Eigh:
    """Ascending `eigenvalues`, and `eigenvectors` in columns, from the triangle `UPLO` of `A`."""
    factors = apply(_ops.eigh, check_matrices("eigh", A), triangle=UPLO)
    return _Eigh(factors[..., 0, :].clone(), factors[..., 1:, :].clone())


def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    return eigh(A, UPLO).eigenvalues


def svd(A: Tensor, full_matrices: bool = True) -> _SVD:
    """`(U, S, Vh)` with `A = U @ diag(S) @ Vh`. With `full_matrices`, U and Vh are square."""
    factors = apply(_ops.svd, check_matrices("svd", A, is_square=False))
    u, values, v = factors.split([A.shape[-2], 1, A.shape[-1]], -2)
    if full_matrices:
        u, v = _extend_to_square(u), _extend_to_square(v)
    return _SVD(u.clone(), values.squeeze(-2).clone(), v.mT.clone())


def svdvals(A: Tensor) -> Tensor:
    """The singular values of `A`, in descending order."""
    return svd(A, full_matrices=False).S


def qr(A: Tensor, mode: str = "reduced") -> _QR:
    """`(Q, R)` with `A = Q @ R`. Q is square in `mode` "complete", and empty in mode "r"."""
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"qr: mode is 'reduced', 'complete' or 'r', not {mode!r}.")
    q, r = apply(_ops.qr, check_matrices("qr", A, is_square=False)).split(A.shape[-2:], -2)
    if mode == "complete":
        q = _extend_to_square(q)
        r = cat([r, r.new_zeros(*r.shape[:-1], q.shape[-1] - r.shape[-1])], -1)
    return _QR(A.new_empty(0) if mode == "r" else q.clone(), r.mT.triu())


def _extend_to_square(q: Tensor) -> Tensor:
    return q if q.shape[-1] == q.shape[-2] else cat([q, apply(_ops.complement, q)], -1)


__getattr__ = make_missing_name_handler(__name__)
