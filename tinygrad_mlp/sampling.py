"""Random factory functions. Each samples from `generator`, or from the default generator."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from . import dtypes
from .autograd import Size, Tensor, apply
from .core import wrap_array
from .creation import FactoryOptions, apply_factory_options, get_requested_dtype, inherit_dtype
from .methods.in_place import check_sample_dtype, sample_floats_like
from .methods.in_place_variants import sample_integers_like
from .methods.manipulation import broadcast_tensors
from .ops import Op, check_range
from .random import Generator, draws, get_current_generator

Shape = Sequence[int] | None
OptionalGenerator = Generator | None


def _sample_floats(
    op: Op, shape: Sequence[int], generator: OptionalGenerator, options: FactoryOptions
) -> Tensor:
    dtype, generator = get_requested_dtype(options), generator or get_current_generator()
    check_sample_dtype(op, dtype)
    samples = apply(op, shape=tuple(shape), dtype=dtype.numpy, generator=generator)
    return apply_factory_options(samples, options)


def _sample_in_layout_of(
    op: Op, input: Tensor, generator: OptionalGenerator, options: FactoryOptions
) -> Tensor:
    """As in PyTorch, sample in the order of a dense tensor with the stride order of `input`."""
    options = inherit_dtype(input, options)
    if input.view_info is None or 0 in input.array.strides:
        return _sample_floats(op, input.shape, generator, options)
    template = wrap_array(np.empty_like(input.array, get_requested_dtype(options).numpy))[...]
    return apply_factory_options(sample_floats_like(op, template, generator).contiguous(), options)


def rand(
    *sizes: Any,
    size: Shape = None,
    generator: OptionalGenerator = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Uniform values in [0, 1)."""
    return _sample_floats(draws.uniform, Size.of(sizes, size), generator, options)


def randn(
    *sizes: Any,
    size: Shape = None,
    generator: OptionalGenerator = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Normal values, with mean 0 and standard deviation 1."""
    return _sample_floats(draws.normal, Size.of(sizes, size), generator, options)


def randint(
    low: int = 0,
    high: Any = None,
    size: Shape = None,
    *,
    generator: OptionalGenerator = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Integers from `low` up to but not including `high`. `randint(high, size)` starts at 0."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    template = wrap_array(np.empty(Size.of((size,)), bool))  # it gives only the shape
    samples = sample_integers_like(low, high, template, generator)
    return apply_factory_options(samples.to(get_requested_dtype(options, dtypes.int64)), options)


def randperm(
    n: int, *, generator: OptionalGenerator = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    """The numbers from 0 to n - 1, in random order."""
    if n < 0:
        raise RuntimeError(f"randperm: n must not be negative, and it is {n}.")
    order = apply(draws.permutation, generator=generator or get_current_generator(), count=int(n))
    return apply_factory_options(order.to(get_requested_dtype(options, dtypes.int64)), options)


def rand_like(
    input: Tensor, *, generator: OptionalGenerator = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    return _sample_in_layout_of(draws.uniform, input, generator, options)


def randn_like(
    input: Tensor, *, generator: OptionalGenerator = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    return _sample_in_layout_of(draws.normal, input, generator, options)


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: OptionalGenerator = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    return randint(low, high, input.shape, generator=generator, **inherit_dtype(input, options))


def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Shape = None,
    *,
    generator: OptionalGenerator = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Normal samples of shape `size`, or one for each element of `mean` and `std`.

    As in PyTorch, their gradient is zero. To differentiate, write `mean + std * randn_like(std)`.
    """
    tensors = [tensor for tensor in (mean, std) if isinstance(tensor, Tensor)]
    if size is not None:
        template = Tensor().new_zeros(size, dtype=get_requested_dtype(options))
        return apply_factory_options(
            template.normal_(float(mean), float(std), generator=generator), options
        )
    if not tensors:
        raise TypeError("normal needs size=, unless mean or std is a tensor.")
    message = "normal: std cannot be negative, and it is {value}."
    scale = tensors[0].convert_operand(std).detach()
    scale = apply(check_range, scale, low=0, high=float("inf"), ignore=None, message=message)
    shape = broadcast_tensors(*tensors)[0].shape
    values = (
        _sample_floats(draws.normal, shape, generator, inherit_dtype(tensors[0], {})) * scale + mean
    )
    for tensor in tensors:
        if tensor.requires_grad:  # in the graph, with a gradient of zero
            values = values.detach().where(values.new_ones((), dtype=dtypes.bool), values + tensor)
    return apply_factory_options(values, options)
