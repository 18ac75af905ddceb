"""Tensor's methods as free functions. Each is written once, and serves as tg.f(x) and x.f()."""

import functools as _functools
import typing as _typing

import numpy as _np

from . import dtypes as _dtypes
from .autograd import Tensor
from .creation import write_to_out as _write_to_out
from .methods import views as _views

_ACCEPTS_SCALAR_INPUT = {"add", "sub", "mul", "div", "pow", "remainder", "floor_divide"}


def _make_function[F: _typing.Callable[..., _typing.Any]](method: F) -> F:
    """Wrap `method` with the two arguments that only a free function has: `input=` and `out=`."""

    @_functools.wraps(method)
    def function(
        input: _typing.Any, *args: _typing.Any, out: _typing.Any = None, **kwargs: _typing.Any
    ) -> _typing.Any:
        if not isinstance(input, Tensor) and method.__name__ not in _ACCEPTS_SCALAR_INPUT:
            raise TypeError(
                f"{method.__name__} takes a Tensor, not a {type(input).__name__}. "
                "Make it one first, with tensor(value)."
            )
        result = method(input, *args, **kwargs)
        return result if out is None else _write_results(result, out)

    return _typing.cast(F, function)


def _add_out_argument[F: _typing.Callable[..., _typing.Any]](wrapped: F) -> F:
    @_functools.wraps(wrapped)
    def function(*args: _typing.Any, out: _typing.Any = None, **kwargs: _typing.Any) -> _typing.Any:
        result = wrapped(*args, **kwargs)
        return result if out is None else _write_results(result, out)

    return _typing.cast(F, function)


def _write_results(result: _typing.Any, out: _typing.Any) -> _typing.Any:
    if isinstance(result, tuple):
        return type(result)(map(_write_to_out, result, out, strict=False))
    return _write_to_out(result, out)


def is_tensor(obj: object) -> bool:
    return isinstance(obj, Tensor)


def var_mean(
    input: Tensor,
    dim: _typing.Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The `var` and the `mean` of `input` over `dim`."""
    mean = input.mean(None if isinstance(dim, bool) else dim, keepdim)
    return input.var(dim, unbiased, keepdim, correction=correction), mean


def std_mean(input: Tensor, *args: _typing.Any, **kwargs: _typing.Any) -> tuple[Tensor, Tensor]:
    """The `std` and the `mean` of `input`, with the arguments of `var_mean`."""
    return input.std(*args, **kwargs), var_mean(input, *args, **kwargs)[1]


def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    """The trapezoidal integral of `y` along `dim`, at the points `x` or with the spacing `dx`."""
    axis = _views.normalize_dim(dim, y.ndim) - y.ndim
    if x is not None and x.ndim == 1:
        x = x.reshape(-1, *[1] * (-axis - 1))
    left, right = (
        y[..., part, *[slice(None)] * (-axis - 1)] for part in (slice(-1), slice(1, None))
    )
    return ((left + right) * (dx if x is None else x.diff(dim=axis))).sum(axis) / 2


def result_type(tensor1: Tensor | float, tensor2: Tensor | float) -> _dtypes.dtype:
    """The dtype of `tensor1 + tensor2`."""
    operands = (
        _np.empty((0,) * x.ndim, x.dtype.numpy) if isinstance(x, Tensor) else x
        for x in (tensor1, tensor2)
    )
    return _dtypes.result_type(*operands)


cat = concat = concatenate = _add_out_argument(_views.cat)
stack = _add_out_argument(_views.stack)

abs = _make_function(Tensor.abs)
acos = _make_function(Tensor.acos)
acosh = _make_function(Tensor.acosh)
add = _make_function(Tensor.add)
addcdiv = _make_function(Tensor.addcdiv)
addcmul = _make_function(Tensor.addcmul)
addmm = _make_function(Tensor.addmm)
all = _make_function(Tensor.all)
allclose = _make_function(Tensor.allclose)
amax = _make_function(Tensor.amax)
amin = _make_function(Tensor.amin)
any = _make_function(Tensor.any)
argmax = _make_function(Tensor.argmax)
argmin = _make_function(Tensor.argmin)
argsort = _make_function(Tensor.argsort)
argwhere = _make_function(Tensor.argwhere)
asin = _make_function(Tensor.asin)
asinh = _make_function(Tensor.asinh)
atan = _make_function(Tensor.atan)
atan2 = _make_function(Tensor.atan2)
atanh = _make_function(Tensor.atanh)
bernoulli = _make_function(Tensor.bernoulli)
bincount = _make_function(Tensor.bincount)
bitwise_and = _make_function(Tensor.bitwise_and)
bitwise_left_shift = _make_function(Tensor.bitwise_left_shift)
bitwise_not = _make_function(Tensor.bitwise_not)
bitwise_or = _make_function(Tensor.bitwise_or)
bitwise_right_shift = _make_function(Tensor.bitwise_right_shift)
bitwise_xor = _make_function(Tensor.bitwise_xor)
bmm = _make_function(Tensor.bmm)
broadcast_to = _make_function(Tensor.broadcast_to)
ceil = _make_function(Tensor.ceil)
chunk = _make_function(Tensor.chunk)
clamp = _make_function(Tensor.clamp)
clamp_max = _make_function(Tensor.clamp_max)
clamp_min = _make_function(Tensor.clamp_min)
clone = _make_function(Tensor.clone)
copysign = _make_function(Tensor.copysign)
corrcoef = _make_function(Tensor.corrcoef)
cos = _make_function(Tensor.cos)
cosh = _make_function(Tensor.cosh)
count_nonzero = _make_function(Tensor.count_nonzero)
cov = _make_function(Tensor.cov)
cummax = _make_function(Tensor.cummax)
cummin = _make_function(Tensor.cummin)
cumprod = _make_function(Tensor.cumprod)
cumsum = _make_function(Tensor.cumsum)
det = _make_function(Tensor.det)
detach = _make_function(Tensor.detach)
diag = _make_function(Tensor.diag)
diag_embed = _make_function(Tensor.diag_embed)
diagonal = _make_function(Tensor.diagonal)
diff = _make_function(Tensor.diff)
digamma = _make_function(Tensor.digamma)
dist = _make_function(Tensor.dist)
div = _make_function(Tensor.div)
dot = _make_function(Tensor.dot)
eq = _make_function(Tensor.eq)
equal = _make_function(Tensor.equal)
erf = _make_function(Tensor.erf)
exp = _make_function(Tensor.exp)
exp2 = _make_function(Tensor.exp2)
expm1 = _make_function(Tensor.expm1)
flatten = _make_function(Tensor.flatten)
flip = _make_function(Tensor.flip)
floor = _make_function(Tensor.floor)
floor_divide = _make_function(Tensor.floor_divide)
fmod = _make_function(Tensor.fmod)
gather = _make_function(Tensor.gather)
ge = _make_function(Tensor.ge)
gt = _make_function(Tensor.gt)
histc = _make_function(Tensor.histc)
histogram = _make_function(Tensor.histogram)
index_add = _make_function(Tensor.index_add)
index_select = _make_function(Tensor.index_select)
inverse = _make_function(Tensor.inverse)
is_complex = _make_function(Tensor.is_complex)
is_floating_point = _make_function(Tensor.is_floating_point)
isclose = _make_function(Tensor.isclose)
isfinite = _make_function(Tensor.isfinite)
isinf = _make_function(Tensor.isinf)
isnan = _make_function(Tensor.isnan)
le = _make_function(Tensor.le)
lerp = _make_function(Tensor.lerp)
lgamma = _make_function(Tensor.lgamma)
log = _make_function(Tensor.log)
log10 = _make_function(Tensor.log10)
log1p = _make_function(Tensor.log1p)
log2 = _make_function(Tensor.log2)
log_softmax = _make_function(Tensor.log_softmax)
logaddexp = _make_function(Tensor.logaddexp)
logcumsumexp = _make_function(Tensor.logcumsumexp)
logdet = _make_function(Tensor.logdet)
logical_and = _make_function(Tensor.logical_and)
logical_not = _make_function(Tensor.logical_not)
logical_or = _make_function(Tensor.logical_or)
logical_xor = _make_function(Tensor.logical_xor)
logit = _make_function(Tensor.logit)
logsumexp = _make_function(Tensor.logsumexp)
lt = _make_function(Tensor.lt)
masked_fill = _make_function(Tensor.masked_fill)
masked_select = _make_function(Tensor.masked_select)
matmul = _make_function(Tensor.matmul)
max = _make_function(Tensor.max)
maximum = _make_function(Tensor.maximum)
mean = _make_function(Tensor.mean)
median = _make_function(Tensor.median)
min = _make_function(Tensor.min)
minimum = _make_function(Tensor.minimum)
mm = _make_function(Tensor.mm)
mode = _make_function(Tensor.mode)
mul = _make_function(Tensor.mul)
multinomial = _make_function(Tensor.multinomial)
mv = _make_function(Tensor.mv)
nan_to_num = _make_function(Tensor.nan_to_num)
narrow = _make_function(Tensor.narrow)
ne = _make_function(Tensor.ne)
neg = _make_function(Tensor.neg)
nonzero = _make_function(Tensor.nonzero)
norm = _make_function(Tensor.norm)
numel = _make_function(Tensor.numel)
outer = _make_function(Tensor.outer)
permute = _make_function(Tensor.permute)
pow = _make_function(Tensor.pow)
prod = _make_function(Tensor.prod)
quantile = _make_function(Tensor.quantile)
ravel = _make_function(Tensor.ravel)
reciprocal = _make_function(Tensor.reciprocal)
relu = _make_function(Tensor.relu)
remainder = _make_function(Tensor.remainder)
repeat_interleave = _make_function(Tensor.repeat_interleave)
reshape = _make_function(Tensor.reshape)
roll = _make_function(Tensor.roll)
round = _make_function(Tensor.round)
rsqrt = _make_function(Tensor.rsqrt)
scatter = _make_function(Tensor.scatter)
scatter_add = _make_function(Tensor.scatter_add)
scatter_reduce = _make_function(Tensor.scatter_reduce)
select = _make_function(Tensor.select)
sigmoid = _make_function(Tensor.sigmoid)
sign = _make_function(Tensor.sign)
sin = _make_function(Tensor.sin)
sinh = _make_function(Tensor.sinh)
softmax = _make_function(Tensor.softmax)
sort = _make_function(Tensor.sort)
split = _make_function(Tensor.split)
sqrt = _make_function(Tensor.sqrt)
square = _make_function(Tensor.square)
squeeze = _make_function(Tensor.squeeze)
std = _make_function(Tensor.std)
sub = _make_function(Tensor.sub)
sum = _make_function(Tensor.sum)
swapaxes = _make_function(Tensor.swapaxes)
t = _make_function(Tensor.t)
take_along_dim = _make_function(Tensor.take_along_dim)
tan = _make_function(Tensor.tan)
tanh = _make_function(Tensor.tanh)
tile = _make_function(Tensor.tile)
topk = _make_function(Tensor.topk)
trace = _make_function(Tensor.trace)
transpose = _make_function(Tensor.transpose)
tril = _make_function(Tensor.tril)
triu = _make_function(Tensor.triu)
trunc = _make_function(Tensor.trunc)
unbind = _make_function(Tensor.unbind)
unflatten = _make_function(Tensor.unflatten)
unique = _make_function(Tensor.unique)
unsqueeze = _make_function(Tensor.unsqueeze)
var = _make_function(Tensor.var)
xlogy = _make_function(Tensor.xlogy)

absolute, arccos, arcsin, arctan, arctan2, clip = abs, acos, asin, atan, atan2, clamp
divide, multiply, negative, subtract, true_divide = div, mul, neg, sub, div
greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne
arccosh, arcsinh, arctanh = acosh, asinh, atanh
