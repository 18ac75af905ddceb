"""In-place variants of other methods, and random fills, built on `in_place`."""

import math
from collections.abc import Callable
from typing import Any, Concatenate

from .. import dtypes, ops
from ..core import apply, mutation_counter, thread_state
from ..core.annotations import Tensor
from ..random import Generator, draws, get_current_generator
from ..size import Size
from .arithmetic import ArithmeticMethods
from .composite_math import CompositeMathMethods
from .grad_mode import deferrable
from .in_place import sample_like
from .manipulation import ManipulationMethods
from .statistics import StatisticsMethods
from .views import cat

_PROBABILITY_MESSAGE = "bernoulli: a probability must lie in [0, 1], and one is {value}."


def _make_in_place[**P](
    method: Callable[Concatenate[Tensor, P], Tensor],
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The method that writes `method`'s result into the tensor itself."""

    def update_in_place(self: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        def compute_new_values(old: Tensor) -> Tensor:
            arguments: Any = [old if argument is self else argument for argument in args]
            return method(old, *arguments, **kwargs)

        return self.overwrite(compute_new_values, (*args, *kwargs.values()))

    update_in_place.__name__ = update_in_place.__qualname__ = f"{method.__name__}_"
    update_in_place.__doc__ = f"`{method.__name__}`, in place."
    return deferrable(update_in_place)


class InPlaceVariants:
    abs_ = _make_in_place(ArithmeticMethods.abs)
    addcdiv_ = _make_in_place(CompositeMathMethods.addcdiv)
    addcmul_ = _make_in_place(CompositeMathMethods.addcmul)
    ceil_ = _make_in_place(CompositeMathMethods.ceil)
    clamp_ = clip_ = _make_in_place(ArithmeticMethods.clamp)
    clamp_max_ = _make_in_place(CompositeMathMethods.clamp_max)
    clamp_min_ = _make_in_place(CompositeMathMethods.clamp_min)
    cos_ = _make_in_place(ArithmeticMethods.cos)
    eq_ = _make_in_place(ArithmeticMethods.eq)
    erf_ = _make_in_place(ArithmeticMethods.erf)
    exp_ = _make_in_place(ArithmeticMethods.exp)
    expm1_ = _make_in_place(ArithmeticMethods.expm1)
    floor_ = _make_in_place(ArithmeticMethods.floor)
    floor_divide_ = __ifloordiv__ = _make_in_place(CompositeMathMethods.floor_divide)
    ge_ = _make_in_place(ArithmeticMethods.ge)
    gt_ = _make_in_place(ArithmeticMethods.gt)
    index_add_ = _make_in_place(ManipulationMethods.index_add)
    le_ = _make_in_place(ArithmeticMethods.le)
    lerp_ = _make_in_place(ArithmeticMethods.lerp)
    log_ = _make_in_place(ArithmeticMethods.log)
    log1p_ = _make_in_place(ArithmeticMethods.log1p)
    log2_ = _make_in_place(CompositeMathMethods.log2)
    log10_ = _make_in_place(CompositeMathMethods.log10)
    logical_and_ = _make_in_place(ArithmeticMethods.logical_and)
    logical_not_ = _make_in_place(ArithmeticMethods.logical_not)
    logical_or_ = _make_in_place(ArithmeticMethods.logical_or)
    logical_xor_ = _make_in_place(CompositeMathMethods.logical_xor)
    lt_ = _make_in_place(ArithmeticMethods.lt)
    masked_fill_ = _make_in_place(ArithmeticMethods.masked_fill)
    nan_to_num_ = _make_in_place(CompositeMathMethods.nan_to_num)
    ne_ = _make_in_place(ArithmeticMethods.ne)
    neg_ = _make_in_place(ArithmeticMethods.neg)
    reciprocal_ = _make_in_place(CompositeMathMethods.reciprocal)
    relu_ = _make_in_place(ArithmeticMethods.relu)
    remainder_ = __imod__ = _make_in_place(CompositeMathMethods.remainder)
    round_ = _make_in_place(ArithmeticMethods.round)
    rsqrt_ = _make_in_place(CompositeMathMethods.rsqrt)
    scatter_ = _make_in_place(ManipulationMethods.scatter)
    scatter_add_ = _make_in_place(ManipulationMethods.scatter_add)
    scatter_reduce_ = _make_in_place(StatisticsMethods.scatter_reduce)
    sigmoid_ = _make_in_place(ArithmeticMethods.sigmoid)
    sign_ = _make_in_place(ArithmeticMethods.sign)
    sin_ = _make_in_place(ArithmeticMethods.sin)
    sqrt_ = _make_in_place(ArithmeticMethods.sqrt)
    square_ = _make_in_place(ArithmeticMethods.square)
    tanh_ = _make_in_place(ArithmeticMethods.tanh)
    tril_ = _make_in_place(ManipulationMethods.tril)
    triu_ = _make_in_place(ManipulationMethods.triu)
    __iand__ = _make_in_place(ArithmeticMethods.__and__)
    __ior__ = _make_in_place(ArithmeticMethods.__or__)
    __ixor__ = _make_in_place(CompositeMathMethods.__xor__)

    def fill_diagonal_(self: Tensor, fill_value: float) -> Tensor:
        if self.ndim != 2:
            raise RuntimeError(f"fill_diagonal_ takes a matrix, not {self.ndim} dims.")
        indices = list(range(min(self.shape)))
        self[indices, indices] = fill_value
        return self

    def squeeze_(self: Tensor, dim: int | None = None) -> Tensor:
        return self._replace_with_view(lambda old: old.squeeze(dim))

    def unsqueeze_(self: Tensor, dim: int) -> Tensor:
        return self._replace_with_view(lambda old: old.unsqueeze(dim))

    def t_(self: Tensor) -> Tensor:
        return self._replace_with_view(lambda old: old.t())

    def transpose_(self: Tensor, dim0: int, dim1: int) -> Tensor:
        return self._replace_with_view(lambda old: old.transpose(dim0, dim1))

    def resize_(self: Tensor, *sizes: Any) -> Tensor:
        """Change the shape to `sizes`. Excess elements are dropped, and new ones are zero."""
        shape = Size.of(sizes)
        count = math.prod(shape)
        if self.requires_grad or min(shape, default=0) < 0:
            raise RuntimeError("resize_ takes no -1, and no tensor that requires grad. Use view.")
        if count > self.numel():
            self.data = cat([self.flatten(), self.new_zeros(count - self.numel())])
        return self._replace_with_view(lambda old: old.flatten()[:count].reshape(shape))

    def _replace_with_view(self: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
        """Rebind this tensor's fields to those of `view(self)`."""
        if self.requires_grad and self.grad_fn is None and thread_state.grad_enabled:
            raise RuntimeError(
                "The shape of a leaf that requires grad cannot be changed in place. "
                "Use the method without the underscore."
            )
        new = view(self.__copy__()).__copy__()
        if self.view_info is None:
            new.view_info = None  # it still owns its memory, and so can be written to
        vars(self).update(vars(new))
        mutation_counter.increment_version()
        return self

    def detach_(self: Tensor) -> Tensor:
        """Detach this tensor from the graph, in place."""
        self.view_info = None
        self.set_history(None, False)
        return self

    def bernoulli(
        self: Tensor, p: float | None = None, *, generator: Generator | None = None
    ) -> Tensor:
        """Bernoulli samples, with probability `p` or the probabilities in this tensor."""
        if p is not None:
            return self.new_zeros(self.shape).bernoulli_(p, generator=generator)
        generator = generator or get_current_generator()
        probabilities, shape = _check_probabilities(self), tuple(self.shape)
        fractions = apply(draws.uniform, shape=shape, dtype=self.dtype.numpy, generator=generator)
        samples = (fractions < probabilities).to(self.dtype)
        # As in PyTorch, the result is in the graph and has a gradient of zero.
        return samples + self * 0 if self.requires_grad else samples

    def bernoulli_(
        self: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None
    ) -> Tensor:
        if isinstance(p, InPlaceVariants):
            probabilities = _check_probabilities(p)
            fractions = sample_like(self, draws.uniform, generator, dtype=p.dtype.numpy)
            return self.copy_(fractions < probabilities)
        if not 0 <= p <= 1:
            raise RuntimeError(_PROBABILITY_MESSAGE.format(value=p))
        options = {"probability": float(p), "dtype": self.dtype.numpy}
        return self.copy_(sample_like(self, draws.bernoulli, generator, **options))

    def random_(
        self: Tensor,
        low: int | None = None,
        to: int | None = None,
        *,
        generator: Generator | None = None,
    ) -> Tensor:
        """Fill with integers in [low, to). A single argument is `to`.

        Without arguments, the range is the non-negative integers that the dtype represents exactly.
        """
        if to is None:
            low, to = 0, low
        if to is not None:
            return self.copy_(sample_integers_like(low or 0, to, self, generator))
        precision_bits = {
            "bool": 1,
            "uint8": 8,
            "int32": 31,
            "int64": 63,
            "float32": 24,
            "float64": 53,
        }
        span = 2 ** precision_bits[self.dtype.name] + self.is_floating_point()
        return self.copy_(
            sample_like(self, draws.integers, generator, span=span, wide=span > 2**32)
        )

    def exponential_(
        self: Tensor, lambd: float = 1, *, generator: Generator | None = None
    ) -> Tensor:
        """Fill with samples from the exponential distribution with mean `1 / lambd`."""
        if not lambd > 0:
            raise RuntimeError(f"exponential_: lambd must be positive, not {lambd}.")
        fractions = sample_like(self, draws.uniform, generator, dtype=dtypes.float64.numpy)
        return self.copy_((-fractions).log1p() / -lambd)

    def multinomial(
        self: Tensor,
        num_samples: int,
        replacement: bool = False,
        *,
        generator: Generator | None = None,
    ) -> Tensor:
        """Sample `num_samples` indices along the last dim, in proportion to the weights."""
        if self.ndim not in (1, 2) or not self.is_floating_point():
            raise RuntimeError("multinomial takes a vector or a matrix of float weights.")
        if num_samples < 1 or (num_samples > self.shape[-1] and not replacement):
            raise RuntimeError(
                f"multinomial cannot draw {num_samples} of {self.shape[-1]} indices. Draw at "
                "least one, and pass replacement=True to draw more than there are."
            )
        uses_quantiles, generator = (
            replacement and num_samples > 1,
            generator or get_current_generator(),
        )
        shape = (*self.shape[:-1], num_samples) if uses_quantiles else tuple(self.shape)
        fractions = apply(
            draws.uniform, shape=shape, dtype=dtypes.float64.numpy, generator=generator
        )
        if uses_quantiles:
            return apply(draws.quantiles, self, fractions)
        keys = apply(draws.sampling_keys, self, fractions)
        return keys.argmax(-1, True) if num_samples == 1 else keys.topk(num_samples).indices


def _check_probabilities(p: Tensor) -> Tensor:
    values = p.detach().masked_fill(p.isnan(), math.inf)  # the range check lets NaN pass
    message = _PROBABILITY_MESSAGE + " (NaN counts as inf.)"
    return apply(ops.check_range, values, low=0, high=1, ignore=None, message=message)


def sample_integers_like(
    low: int, high: int, template: Tensor, generator: Generator | None
) -> Tensor:
    """An int64 value in [low, high) for each element of `template`."""
    if high <= low:
        raise RuntimeError(f"randint: high ({high}) must be greater than low ({low}).")
    span = int(high) - int(low)
    samples = sample_like(template, draws.integers, generator, span=span, wide=span >= 2**28)
    return samples + int(low) if low else samples
