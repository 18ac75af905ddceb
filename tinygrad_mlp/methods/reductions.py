"""Reductions: sums, maxima and minima, and the statistics and norms composed of them."""

import math
from collections.abc import Sequence
from typing import Any

from .. import dtypes, ops
from ..core import apply, thread_state
from ..core.annotations import Tensor
from ..ops.indexing import is_in_range
from ..size import Size
from .arguments import Max, Min, accept_numpy_keywords
from .composite_math import promote_to_float
from .grad_mode import composite
from .indexing import gather_selection
from .views import normalize_dim

Dims = int | Sequence[int] | None
DType = dtypes.dtype | None


def _normalize_dims(tensor: Tensor, dim: Dims) -> tuple[int, ...]:
    ndim = len(tensor.shape)
    if dim is None:
        return tuple(range(ndim))
    if type(dim) is int and ndim:
        return (normalize_dim(dim, ndim),)
    requested: Any = dim if isinstance(dim, (tuple, list)) else [dim]
    dims = sorted([normalize_dim(d, ndim) for d in requested])
    return tuple(dims if dims and ndim else range(ndim))


def _invert_order(tensor: Tensor) -> Tensor:
    """An order-reversing map that cannot overflow and is its own inverse."""
    if tensor.is_floating_point():
        return -tensor
    return (
        ~tensor
        if tensor.dtype is dtypes.bool
        else (255 if tensor.dtype is dtypes.uint8 else -1) - tensor
    )


class ReductionMethods:
    @accept_numpy_keywords
    def sum(
        self: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
    ) -> Tensor:
        """The sum over `dim`, or over all dims. Bools and integers accumulate in int64."""
        return apply(
            ops.sum,
            _convert_to_accumulator_dtype(self, dtype),
            dims=_normalize_dims(self, dim),
            keepdim=keepdim,
        )

    @accept_numpy_keywords
    @composite
    def prod(
        self: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType = None
    ) -> Tensor:
        """The product over `dim`, or over all dims."""
        values, dims = _convert_to_accumulator_dtype(self, dtype), _normalize_dims(self, dim)
        kept_dims = [d for d in range(self.ndim) if d not in dims]
        rows = (
            values.permute(*kept_dims, *dims).flatten(len(kept_dims)) if dims else values.reshape(1)
        )
        product = apply(ops.prod, rows)
        keepdim_shape = [1 if d in dims else n for d, n in enumerate(self.shape)]
        return product.reshape(keepdim_shape) if keepdim else product

    @accept_numpy_keywords
    def cumsum(self: Tensor, dim: int, *, dtype: DType = None) -> Tensor:
        """The cumulative sum along `dim`."""
        values, axis = _convert_to_accumulator_dtype(self, dtype), normalize_dim(dim, self.ndim)
        return apply(ops.cumsum, values, dim=axis) if self.ndim else values.clone()

    @accept_numpy_keywords
    def cumprod(self: Tensor, dim: int, *, dtype: DType = None) -> Tensor:
        """The cumulative product along `dim`."""
        values, axis = _convert_to_accumulator_dtype(self, dtype), normalize_dim(dim, self.ndim)
        return apply(ops.cumprod, values, dim=axis) if self.ndim else values.clone()

    def sum_to_size(self: Tensor, *size: int | Sequence[int]) -> Tensor:
        """Undo broadcasting: sum over the dims along which `size` would expand to this shape."""
        input_shape, shape = tuple(self.shape), Size.of(size)
        if self.dtype.numpy.char in "?Bi" and (input_shape != shape or not input_shape):
            return self.long().sum_to_size(shape)  # narrow integers accumulate in int64
        leading_count = len(input_shape) - len(shape)
        if leading_count > 0 and input_shape[leading_count:] == shape:
            return apply(ops.sum, self, dims=tuple(range(leading_count)), keepdim=False)
        pairs = list(zip(input_shape, (None,) * leading_count + shape))
        dims = tuple([dim for dim, (old, new) in enumerate(pairs) if old != new])
        if leading_count < 0 or not {pairs[dim][1] for dim in dims} <= {None, 1}:
            raise RuntimeError(
                f"A tensor of shape {input_shape} cannot be summed to shape {shape}."
            )
        total = apply(ops.sum, self, dims=dims, keepdim=True)
        return total.reshape(shape) if leading_count else total

    @accept_numpy_keywords
    @composite
    def mean(
        self: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
    ) -> Tensor:
        """The mean over `dim`, or over all dims."""
        if dtype is not None:
            return self.to(dtype).mean(dim, keepdim)
        if not self.dtype.is_floating_point:
            raise RuntimeError(f"mean needs floats, not {self.dtype.name}. Call .float() first.")
        dims, shape = _normalize_dims(self, dim), tuple(self.shape)
        count = math.prod([shape[d] for d in dims])
        return apply(ops.sum, self, dims=dims, keepdim=keepdim) / count

    @accept_numpy_keywords
    @composite
    def var(
        self: Tensor,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        """The variance over `dim`, with divisor `n - correction`, or `n - unbiased` by default."""
        if isinstance(dim, bool):  # var(False) means unbiased=False
            return self.var(None, dim)
        shape = tuple(self.shape)
        count = math.prod([shape[d] for d in _normalize_dims(self, dim)])
        squares = (self - self.mean(dim, keepdim=True)) ** 2
        return squares.sum(dim, keepdim) / max(
            count - (unbiased if correction is None else correction), 0
        )

    @accept_numpy_keywords
    @composite
    def std(
        self: Tensor,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        """The standard deviation over `dim`: the square root of `var`."""
        is_float32 = self.dtype is dtypes.float32
        if not (is_float32 and thread_state.interpreter.is_tracing):
            variance = self.var(dim, unbiased, keepdim, correction=correction)
            if not is_float32 or is_in_range(variance.array, 1e-30, 1e38):
                return compute_safe_sqrt(variance)
        # The variance may be outside the range of float32 although its square root is not.
        return compute_safe_sqrt(
            self.double().var(dim, unbiased, keepdim, correction=correction)
        ).float()

    @accept_numpy_keywords
    @composite
    def norm(
        self: Tensor,
        p: float | str | None = "fro",
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: DType = None,
    ) -> Tensor:
        """`sum(|x| ** p) ** (1 / p)` over `dim`: by default, the Euclidean norm."""
        values = self if dtype is None else self.to(dtype)
        if not values.is_floating_point():
            raise RuntimeError(f"norm needs floats, not {values.dtype.name}. Call .float() first.")
        if p in ("fro", None, 2):
            return compute_safe_sqrt((values**2).sum(dim, keepdim))
        if p is None or (isinstance(p, str) and "inf" not in p):
            raise NotImplementedError(f"norm: p={p!r} is not supported. Give a number or 'fro'.")
        magnitudes, p = values.abs(), float(p)
        if math.isinf(p):
            return magnitudes.amax(dim, keepdim) if p > 0 else magnitudes.amin(dim, keepdim)
        if p in (0, 1):
            return (magnitudes if p else magnitudes.sign().masked_fill(magnitudes.isnan(), 1)).sum(
                dim, keepdim
            )
        return _compute_safe_power(_compute_safe_power(magnitudes, p).sum(dim, keepdim), 1 / p)

    def dist(self: Tensor, other: Tensor, p: float = 2) -> Tensor:
        """The `p`-norm of `self - other`."""
        return (self - other).norm(p)

    @accept_numpy_keywords
    def amax(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """The maximum over `dim`. Ties share the gradient equally."""
        return apply(ops.amax, self, dims=_normalize_dims(self, dim), keepdim=keepdim)

    @accept_numpy_keywords
    @composite
    def amin(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """The minimum over `dim`. Ties share the gradient equally."""
        return _invert_order(_invert_order(self).amax(dim, keepdim))

    @accept_numpy_keywords
    def argmax(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """The index of the first maximum along `dim`, or in the flattened tensor."""
        axis = None if dim is None or not self.shape else normalize_dim(dim, len(self.shape))
        return apply(ops.argmax, self, dim=axis, keepdim=keepdim)

    @accept_numpy_keywords
    def argmin(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """The index of the first minimum along `dim`, or in the flattened tensor."""
        return _invert_order(self.detach()).argmax(dim, keepdim)

    @accept_numpy_keywords
    @composite
    def max(
        self: Tensor,
        dim: int | Tensor | None = None,
        keepdim: bool = False,
        *,
        other: Tensor | None = None,
    ) -> Any:
        """The maximum; with `dim`, `(values, indices)`; with a tensor `other`, `maximum`."""
        if other is not None or isinstance(dim, ReductionMethods):
            return apply(ops.maximum, self, dim if other is None else other)
        return (
            self.amax()
            if dim is None
            else Max(gather_selection(self, self.argmax(dim, keepdim), dim, keepdim))
        )

    @accept_numpy_keywords
    @composite
    def min(
        self: Tensor,
        dim: int | Tensor | None = None,
        keepdim: bool = False,
        *,
        other: Tensor | None = None,
    ) -> Any:
        """The minimum; with `dim`, `(values, indices)`; with a tensor `other`, `minimum`."""
        if other is not None or isinstance(dim, ReductionMethods):
            return apply(ops.minimum, self, dim if other is None else other)
        return (
            self.amin()
            if dim is None
            else Min(gather_selection(self, self.argmin(dim, keepdim), dim, keepdim))
        )

    @accept_numpy_keywords
    def any(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return _preserve_uint8(self.bool().sum(dim, keepdim) != 0, self)

    @accept_numpy_keywords
    def all(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return _preserve_uint8(self.logical_not().sum(dim, keepdim) == 0, self)

    @accept_numpy_keywords
    @composite
    def logsumexp(self: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
        """`log(sum(exp(x)))`, without overflow."""
        values = promote_to_float(self)
        max_value = values.detach().amax(dim, keepdim=True)
        max_value = max_value.where(max_value.isfinite(), 0)
        total = (values - max_value).exp().sum(dim, keepdim).log()
        return total + max_value.reshape(total.shape)

    @accept_numpy_keywords
    @composite
    def softmax(self: Tensor, dim: int, dtype: DType = None) -> Tensor:
        """`exp(x) / sum(exp(x))`: positive numbers that sum to 1 along `dim`."""
        exponentials = _subtract_max(self, dim, dtype).exp()
        return exponentials * (
            1 / exponentials.sum(dim, keepdim=True)
        )  # a product has the cheaper gradient

    @accept_numpy_keywords
    @composite
    def log_softmax(self: Tensor, dim: int, dtype: DType = None) -> Tensor:
        """The logarithm of `softmax`, accurate where that rounds to 0."""
        shifted = _subtract_max(self, dim, dtype)
        return shifted - shifted.exp().sum(dim, keepdim=True).log()


def compute_safe_sqrt(square: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0, as that of PyTorch's `norm` and `std` is."""
    if not square.requires_grad:
        return square.sqrt()
    is_zero = square == 0
    return apply(ops.where, is_zero, 0.0, apply(ops.where, is_zero, 1.0, square).sqrt())


def _compute_safe_power(base: Tensor, p: float) -> Tensor:
    """`base ** p`, with a gradient of 0 at 0."""
    is_zero = base == 0
    return (base.masked_fill(is_zero, 1) ** p).masked_fill(is_zero, 0 if p > 0 else math.inf)


def _convert_to_accumulator_dtype(tensor: Tensor, dtype: DType) -> Tensor:
    """Convert `tensor` to `dtype`. By default, bools and integers become int64."""
    if dtype is not None:
        return tensor.to(dtype)
    return tensor if tensor.dtype.is_floating_point else tensor.long()


def _preserve_uint8(result: Tensor, source: Tensor) -> Tensor:
    """Convert `result` to uint8 if `source` is uint8, PyTorch's legacy mask dtype."""
    return result.byte() if source.dtype is dtypes.uint8 else result


def _subtract_max(tensor: Tensor, dim: int, dtype: DType) -> Tensor:
    """Avoids overflow. Softmax is invariant to the shift, so the maximum is detached."""
    values = tensor if dtype is None else tensor.to(dtype)
    return values - values.detach().amax(dim, True) if 0 not in values.shape else values
