"""The ops that turn random words into numbers. Each takes a `generator` option, and advances it."""

import math
import sys
from functools import cache, partial
from typing import Any

import numpy as np

from ..core import Op, OpKind
from ..ops.indexing import is_in_range
from .generator import Generator

Shape = tuple[int, ...]
_FLOAT64, _INT64 = np.dtype("float64"), np.dtype("int64")
_HALF_BLOCK_DTYPES = {itemsize: np.dtype(f"V{8 * itemsize}") for itemsize in (4, 8)}


@cache
def _get_constant(value: float, dtype: np.dtype) -> np.ndarray:
    """`value` as a 0-d array. With a Python number, a small NumPy op takes twice as long."""
    return np.array(value, dtype)


def draw_uniform(generator: Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """The low 24 bits of a word, or the low 53 of two, as a fraction."""
    count = math.prod(shape)
    if dtype.itemsize == 8 and count <= 8:  # Python is faster than this many NumPy calls
        return np.array(generator.draw_fractions(count)).reshape(shape)
    if dtype.itemsize == 8:
        bits, words = 53, generator.draw_double_words(count)
    else:
        bits, words = 24, generator.draw_words(count)
    words &= _get_constant((1 << bits) - 1, words.dtype)
    fractions = words.view(_INT64).reshape(shape).astype(dtype)
    fractions *= _get_constant(1 / (1 << bits), dtype)
    return fractions


def transform_to_normal_pair(angle_fraction: float, size: float) -> tuple[float, float]:
    """The Box-Muller transform of two uniform values."""
    radius, angle = math.sqrt(-2 * math.log1p(-size)), 2 * math.pi * angle_fraction
    return radius * math.cos(angle), radius * math.sin(angle)


def _draw_normal_pairs(generator: Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Two values from each two uniforms. An unused one is saved for the next call."""
    count = math.prod(shape)
    values = [] if generator.spare_normal is None else [generator.spare_normal]
    fractions = generator.draw_fractions((count - len(values) + 1) // 2 * 2)
    for angle_fraction, size in zip(fractions[::2], fractions[1::2]):
        values += transform_to_normal_pair(angle_fraction, size)
    generator.spare_normal = values.pop() if len(values) > count else None
    return np.array(values, dtype).reshape(shape)


def _apply_box_muller(uniforms: np.ndarray) -> None:
    """Turn blocks of 16 uniforms into normals in place, pairing element j with j + 8."""
    dtype = uniforms.dtype
    one, minus_two, tau = [_get_constant(value, dtype) for value in (1, -2, math.tau)]
    for start in range(0, len(uniforms), 2**15):  # in blocks that stay in the cache
        # Each half of a block moves as one item, since NumPy is slow on rows of 8.
        halves = uniforms[start : start + 2**15].view(_HALF_BLOCK_DTYPES[dtype.itemsize])
        size, angle_fraction = halves[0::2].copy().view(dtype), halves[1::2].copy().view(dtype)
        radius, angle = np.sqrt(minus_two * np.log(one - size)), tau * angle_fraction
        halves[0::2] = (radius * np.cos(angle)).view(halves.dtype)
        halves[1::2] = (radius * np.sin(angle)).view(halves.dtype)


def draw_normal(
    generator: Generator, shape: Shape, dtype: np.dtype, draw_uniform: Any = draw_uniform
) -> np.ndarray:
    count = math.prod(shape)
    if count < 16:
        return _draw_normal_pairs(generator, shape, dtype)
    values = draw_uniform(generator, (count,), dtype)
    _apply_box_muller(values[: count - count % 16])
    if count % 16:
        values[-16:] = draw_uniform(generator, (16,), dtype)
        _apply_box_muller(values[-16:])
    return values.reshape(shape)


def _draw_integers(generator: Generator, shape: Shape, span: int, wide: bool) -> np.ndarray:
    count = math.prod(shape)
    words = generator.draw_double_words(count) if wide else generator.draw_words(count)
    if count <= 256:
        words %= span
    else:  # NumPy divides by one number far more quickly than it takes a remainder
        words -= words // span * span
    return words.view(_INT64).reshape(shape)


def _draw_permutation(generator: Generator, count: int) -> np.ndarray:
    order, starts = list(range(count)), np.arange(count - 1)
    partners = starts + generator.draw_words(len(starts)).view(np.int64) % (count - starts)
    for i, j in enumerate(partners.tolist()):
        order[i], order[j] = order[j], order[i]
    return np.array(order, np.int64)


def _draw_bernoulli(
    generator: Generator, shape: Shape, probability: float, dtype: np.dtype
) -> np.ndarray:
    return np.array(draw_uniform(generator, shape, _FLOAT64) < probability, dtype)


_random_op = partial(Op, kind=OpKind.RANDOM)
uniform = _random_op("uniform", draw_uniform)
normal = _random_op("normal", draw_normal)
paired_normal = _random_op("normal", _draw_normal_pairs)  # PyTorch's, for non-contiguous memory
integers = _random_op("integers", _draw_integers)
permutation = _random_op("permutation", _draw_permutation, shape=lambda generator, count: (count,))
# Ones with the given probability, and otherwise zeros: dropout's mask.
bernoulli = _random_op("bernoulli", _draw_bernoulli)


def _check_weights(weights: np.ndarray) -> np.ndarray:
    if weights.size and not is_in_range(weights, 0, sys.float_info.max):
        raise RuntimeError(
            "multinomial: a weight is negative, infinite or NaN. If these are logits, take their "
            "softmax first; if they come from a model, its training may have diverged."
        )
    if np.count_nonzero(row_maxima := np.maximum.reduce(weights, -1)) < row_maxima.size:
        raise RuntimeError("multinomial: the weights of a row are all zero.")
    return weights


def _compute_sampling_keys(weights: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Weights over exponential draws: the largest keys are a sample without replacement."""
    return _check_weights(weights) / (-np.log1p(-fractions)).astype(weights.dtype)


def _search_quantiles(weights: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """For each fraction, the first index in its row at which the cumulative weight reaches it."""
    totals = np.atleast_2d(_check_weights(weights)).cumsum(-1)
    cumulative = (totals / totals[:, -1:]).astype(_FLOAT64)
    indices = [
        row.searchsorted(row_fractions)
        for row, row_fractions in zip(cumulative, np.atleast_2d(fractions))
    ]
    return np.array(indices, np.int64).reshape(fractions.shape)


sampling_keys = Op("sampling_keys", _compute_sampling_keys)
quantiles = Op("quantiles", _search_quantiles)

RANDOM_OPS = (uniform, normal, paired_normal, integers, permutation, bernoulli)
