"""Elementwise ops on vectors. Each is accurate to a few ULP, and propagates NaN and infinity."""

import math
import operator
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np

from .vector_builder import LLVM_TYPES, KernelValue, Variable

_LN2 = Decimal("0.693147180559945309417232121458176568075500134360255")
_PI = Decimal("3.14159265358979323846264338327950288419716939937511")

# For `emit_erf`: the limit of |x|, and the coefficients of p and q. They are least-squares fits on
# Chebyshev nodes, reweighted until the relative error of the result is below half a ULP.
_FLOAT32_ERF = (
    3.93,
    (
        -0.2045078, 0.15217178, 0.045669504, 0.017753616, 0.0014425293, 0.0064202677, -0.0015542922,
        0.0008318521,
    ),
    (
        0.88622695, -1.1812389, 0.6347384, -0.17177998, 0.023399344, -0.0012826308,
    ),
)  # fmt: skip
_FLOAT64_ERF = (
    5.95,
    (
        -0.4195409303581501, 0.26200729473681045, 0.0035379059376458976, 0.018160833168620733,
        0.004335745995351579, 0.004038264283293834, 0.0004580041050729578, 0.000245989389233003,
        0.0002034611037670566, -2.178371387751836e-06, 4.957628976341552e-06,
        1.4203660474045706e-05, -7.793893120914542e-06, 5.854488842357703e-06,
        -3.820248150295884e-06, 2.5038382961377628e-06, -1.350689165002172e-06,
        5.924821115918026e-07, -2.033473260028914e-07, 5.4017404592171834e-08,
        -1.0719617359826455e-08, 1.518472168907658e-09, -1.3789306438119268e-10,
        6.332972342801739e-12,
    ),
    (
        0.886226925452758, -1.3718084688128918, 0.9471478247697324, -0.38280806350085383,
        0.09980298555781318, -0.017404453070665946, 0.002029977429534628, -0.00015268628901758528,
        6.719644091416236e-06, -1.3182159629444026e-07,
    ),
)  # fmt: skip


def _get_float_info(x: KernelValue) -> np.finfo:
    return np.finfo(np.float64 if x.is_double else np.float32)


def _emit_polynomial(x: KernelValue, coefficients: Sequence[float]) -> KernelValue:
    """`c[0] + c[1] x + ...` as two interleaved chains, which halves the latency."""
    if len(coefficients) > 7:
        square = x * x
        return _emit_horner(square, coefficients[1::2]) * x + _emit_horner(
            square, coefficients[0::2]
        )
    return _emit_horner(x, coefficients)


def _emit_horner(x: KernelValue, coefficients: Sequence[float]) -> KernelValue:
    total = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _split_constant(constant: Decimal, bits: int, count: int) -> list[float]:
    """Return `count` floats that sum to `constant`, for Cody-Waite range reduction.

    All but the last have only `bits` significant bits, so their small multiples are exact.
    """
    parts = []
    for _ in range(count - 1):
        fraction, exponent = math.frexp(constant)
        parts.append(math.ldexp(round(fraction * 2**bits), exponent - bits))
        constant -= Decimal(parts[-1])
    return [*parts, float(constant)]


def _emit_round(x: KernelValue, bias: int = 0) -> tuple[KernelValue, KernelValue]:
    """Return the integer n nearest to `x` as a float, and an int whose low bits are `n + bias`.

    Adding a large constant shifts the fraction out of the mantissa.
    """
    offset = 1.5 * 2.0 ** _get_float_info(x).nmant + bias
    shifted = x + offset
    return shifted - offset, shifted.bitcast_to_int()


def _emit_exp_reduction(x: KernelValue, shift: int = 0) -> tuple[KernelValue, KernelValue]:
    """Return `(e, r)` with `x = n ln 2 + r`. e ends in the exponent field of 2^(n + shift)."""
    multiple, exponent = _emit_round(x * (1 / math.log(2)), _get_float_info(x).maxexp - 1 + shift)
    for part in _split_constant(_LN2, 32 if x.is_double else 12, 2):
        x = x - multiple * part
    return exponent, x


def _emit_power_of_two(exponent: KernelValue, prototype: KernelValue) -> KernelValue:
    """Return the float, of the type of `prototype`, whose exponent field is `exponent`."""
    return (exponent << _get_float_info(prototype).nmant).bitcast(prototype.element_type)


def _get_exp_series(r: KernelValue) -> list[float]:
    """Return the coefficients of `exp(r)` for a reduced `r`. The first two are exactly 1."""
    series = [1 / math.factorial(k) for k in range(2, 14)]
    return [1, 1, *(series if r.is_double else _shorten_series(series, -0.35, 0.35, 5))]


def _shorten_series(series: Sequence[float], low: float, high: float, count: int) -> list[float]:
    """Return `count` coefficients that approximate the polynomial `series` on `[low, high]`."""
    polynomial = np.polynomial.Polynomial(series)
    fit = np.polynomial.Chebyshev.interpolate(polynomial, count - 1, domain=(low, high))
    return fit.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _emit_reduced_expm1(r: KernelValue) -> KernelValue:
    return _emit_polynomial(r, _get_exp_series(r)[2:]) * (r * r) + r


def _emit_reduced_exp(r: KernelValue) -> KernelValue:
    return _emit_reduced_expm1(r) + 1 if r.is_double else _emit_horner(r, _get_exp_series(r))


def emit_exp(x: KernelValue) -> KernelValue:
    """2^n is split into two factors, so that results can overflow and be denormal."""
    limit, bias = 750 if x.is_double else 105, _get_float_info(x).maxexp - 1
    exponent_sum, r = _emit_exp_reduction(x.clamp_max(limit).clamp_min(-limit), shift=bias)
    first = _emit_power_of_two(exponent_sum >> 1, x)
    second = _emit_power_of_two(exponent_sum - (exponent_sum >> 1), x)
    return _emit_reduced_exp(r) * first * second


def emit_expm1(x: KernelValue) -> KernelValue:
    exponent, r = _emit_exp_reduction(x.clamp_max(710 if x.is_double else 89).clamp_min(-40), -1)
    p, half = _emit_reduced_expm1(r), _emit_power_of_two(exponent, x)
    return (half == 0.5).select(p, (p * half + (half - 0.5)) * 2).call_intrinsic("copysign", x)


def emit_sigmoid(x: KernelValue) -> KernelValue:
    """At the upper limit of `-x`, the exponent field is that of infinity, so the result is 0."""
    exponent, r = _emit_exp_reduction((-x).clamp_max(710 if x.is_double else 89).clamp_min(-40))
    return 1 / (_emit_reduced_exp(r) * _emit_power_of_two(exponent, x) + 1)


def emit_tanh(x: KernelValue) -> KernelValue:
    """`h / (h + 1)` for `h = (exp(2|x|) - 1) / 2`, with the factors of 2 folded into constants."""
    magnitude = x.call_intrinsic("fabs").clamp_max(20)
    multiple, exponent = _emit_round(magnitude * (2 / math.log(2)), _get_float_info(x).maxexp - 1)
    r = magnitude - multiple * (math.log(2) / 2)  # the division reduces the error of ln 2
    series = [coefficient * 2**k for k, coefficient in enumerate(_get_exp_series(x)[2:], 1)]
    scale = _emit_power_of_two(exponent, x)
    h = (_emit_polynomial(r, series) * (r * r) + r) * scale + (scale * 0.5 - 0.5)
    return (h / (h + 1)).call_intrinsic("copysign", x)


def emit_log(x: KernelValue, error: KernelValue | None = None) -> KernelValue:
    """Return `log(x + error)`. Without an `error`, `x` may be denormal.

    With `x = 2^n m` and m near 1, `log m = 2 atanh(s)` for `s = (m - 1) / (m + 1)`.
    """
    float_info = _get_float_info(x)
    denormal = x < float(float_info.tiny)
    bits = (x if error else denormal.select(x * 2.0**64, x)).bitcast_to_int()
    exponent = (bits - x.coerce(0.5**0.5).bitcast_to_int()) >> float_info.nmant
    f = (bits - (exponent << float_info.nmant)).bitcast(x.element_type) - 1
    n = exponent.convert(LLVM_TYPES["int32"]).convert(x.element_type)
    if error:
        f += (error * 0.5) * _emit_power_of_two(float_info.maxexp - exponent, x)
    else:
        n -= denormal.select(x.coerce(64), 0)
    s = f / (f + 2)
    terms = [2 / k for k in range(3, 23 if x.is_double else 11, 2)]
    series = _emit_polynomial(s * s, terms) * (s * s)
    high, low = _split_constant(_LN2, 32 if x.is_double else 12, 2)
    result = n * high + (f - (s * (f - series) - n * low))
    result = (x < math.inf).select(result, x)
    return (x <= 0).select((x == 0).select(x.coerce(-math.inf), math.nan), result)


def emit_log1p(x: KernelValue) -> KernelValue:
    rounded = x + 1
    result = emit_log(rounded, x - (rounded - 1))
    return result.call_intrinsic("copysign", x)  # for -0.0


def emit_erf(x: KernelValue) -> KernelValue:
    """`n / (n + q(a))` for `a = |x|` and `n = a + a^2 p(a)`. Near 1, rounding errors cancel."""
    limit, p, q = _FLOAT64_ERF if x.is_double else _FLOAT32_ERF
    a = x.call_intrinsic("fabs").clamp_max(limit)
    n = _emit_horner(a, p) * (a * a) + a
    return (n / (n + _emit_horner(a, q))).call_intrinsic("copysign", x)


def _emit_sin_or_cos(x: KernelValue, name: str) -> KernelValue:
    """Subtract a multiple of pi, and sum the sine's series of the remainder."""
    part_bits, part_count, limit = (30, 3, 1e6) if x.is_double else (12, 4, 6000)
    quotient, reduced = x * (1 / math.pi), x
    multiple, n = _emit_round(quotient + 0.5 if name == "cos" else quotient)
    multiple = multiple - 0.5 if name == "cos" else multiple
    for part in _split_constant(_PI, part_bits, part_count):
        reduced = reduced - multiple * part
    sign_bit = n << (_get_float_info(x).bits - 1)  # an odd n flips the sign
    reduced = (reduced.bitcast_to_int() ^ sign_bit).bitcast(x.element_type)
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 12)]
    terms = terms if x.is_double else _shorten_series(terms, 0, 2.5, 5)
    square = reduced * reduced
    series = _emit_polynomial(square, terms) * square * reduced + reduced
    result = Variable((x == 0).select(x, series) if name == "sin" else series)  # keeps -0.0
    is_large = x.call_intrinsic("fabs") > limit  # needs more bits of pi
    with x.builder.emit_if(is_large.is_any_lane_true()):
        wide = x.convert(LLVM_TYPES["float64"])
        precise = x.call_intrinsic(name) if x.is_double else _emit_sin_or_cos(wide, name)
        result.value = is_large.select(precise.convert(x.element_type), result.value)
    return result.value


def _flush_denormals(x: KernelValue) -> KernelValue:
    return (x.call_intrinsic("fabs") < float(_get_float_info(x).tiny)).select(0, x)


def _make_float_comparison(
    compare: Callable[[KernelValue, KernelValue], KernelValue],
) -> Callable[[KernelValue, KernelValue], KernelValue]:
    """Wrap `compare` to return 1 or 0 in the type of its inputs, as the engine stores bools."""
    return lambda x, y: compare(x, y).select(x.coerce(1), 0)


ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., KernelValue]] = {
    "copy": lambda x: x,
    "neg": operator.neg,
    "abs": lambda x: x.call_intrinsic("fabs"),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(x.coerce(-1), 0)),
    "floor": lambda x: x.call_intrinsic("floor"),
    "round": lambda x: x.call_intrinsic("rint"),
    "relu": lambda x: x.clamp_min(0),
    "square": lambda x: x * x,
    "sqrt": lambda x: x.call_intrinsic("sqrt"),
    "exp": emit_exp,
    "expm1": emit_expm1,
    "log": emit_log,
    "log1p": emit_log1p,
    "sin": lambda x: _emit_sin_or_cos(x, "sin"),
    "cos": lambda x: _emit_sin_or_cos(x, "cos"),
    "tanh": emit_tanh,
    "sigmoid": emit_sigmoid,
    "erf": emit_erf,
    "add": operator.add,
    "flushed_add": lambda x, y: _flush_denormals(x + y),
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": lambda x, y: x.call_intrinsic("pow", y),
    "maximum": lambda x, y: (y != y).select(y, x.clamp_min(y)),
    "minimum": lambda x, y: (y != y).select(y, x.clamp_max(y)),
    "eq": _make_float_comparison(operator.eq),
    "ne": _make_float_comparison(operator.ne),
    "lt": _make_float_comparison(operator.lt),
    "le": _make_float_comparison(operator.le),
    "where": lambda condition, x, y: (condition != 0).select(x, y),
}
