"""The base class of distributions."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from .. import dtypes, ops
from ..autograd import Size, Tensor, apply, no_grad
from ..creation import tensor
from ..methods import broadcast_tensors
from ..methods.grad_mode import deferrable


class Distribution:
    """A batch of distributions. A sample has shape `sample_shape + batch_shape + event_shape`.

    Unless `validate_args=False`, a parameter or a value outside its range is an error.
    """

    has_rsample = False
    _repr_attributes: ClassVar[tuple[str, ...]] = ()
    _default_validate_args: ClassVar[bool] = True

    def __init__(
        self,
        batch_shape: Sequence[int] = (),
        event_shape: Sequence[int] = (),
        validate_args: bool | None = None,
    ) -> None:
        self.batch_shape, self.event_shape = Size(batch_shape), Size(event_shape)
        self._validate_args = (
            self._default_validate_args if validate_args is None else validate_args
        )

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        Distribution._default_validate_args = value

    if TYPE_CHECKING:  # a subclass may define these as attributes or as properties

        def __getattr__(self, name: str) -> Any: ...

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def expand(self, batch_shape: Sequence[int]) -> Self:
        """Return this distribution with its parameters broadcast to `batch_shape`."""
        expanded, old_ndim = copy.copy(self), len(self.batch_shape)
        for name, value in vars(self).items():
            if isinstance(value, Tensor | Distribution) and not name.startswith("_"):
                shape = value.shape if isinstance(value, Tensor) else value.batch_shape
                setattr(expanded, name, value.expand((*batch_shape, *shape[old_ndim:])))
        expanded.batch_shape = Size(batch_shape)
        return expanded

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw `sample_shape` samples, without recording gradients."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw `sample_shape` samples that are differentiable with respect to the parameters."""
        raise NotImplementedError(f"{type(self).__name__} has no rsample. Use sample and log_prob.")

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the logarithm of the probability mass or density at `value`."""
        raise NotImplementedError(f"{type(self).__name__} must define log_prob.")

    def entropy(self) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define entropy.")

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        raise NotImplementedError(f"kl_divergence is not supported for {type(self).__name__}.")

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Size:
        return Size((*sample_shape, *self.batch_shape, *self.event_shape))

    def _validate(self, condition: Callable[[], Tensor], requirement: str) -> None:
        """Raise an error unless all of `condition()` is true. Compiled code checks it too."""
        if self._validate_args:
            _check_condition(condition(), f"{type(self).__name__}: {requirement}")

    def __repr__(self) -> str:
        values = {name: vars(self)[name] for name in self._repr_attributes if name in vars(self)}
        fields = (f"{name}: {v if v.numel() == 1 else v.shape}" for name, v in values.items())
        return f"{type(self).__name__}({', '.join(fields)})"


class SymmetricDistribution(Distribution):
    """A distribution that is symmetric about `loc`, and stretched by `scale`."""

    has_rsample = True
    _repr_attributes = ("loc", "scale")

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale = broadcast_parameters(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)
        self._validate(lambda: (self.scale > 0) & (self.loc == self.loc), "scale must be above 0")

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean


@deferrable
def _check_condition(condition: Tensor, requirement: str) -> Tensor:
    message = f"{requirement}, and no element may be NaN."
    return apply(ops.check_range, condition.float(), low=1, high=1, ignore=None, message=message)


def sum_last_dims(values: Tensor, dim_count: int) -> Tensor:
    return values.flatten(-dim_count).sum(-1) if dim_count else values


def broadcast_parameters(*values: Tensor | float) -> Sequence[Tensor]:
    """Return `values` as tensors of one shape. Numbers take the dtype of the first tensor."""
    typed = (value for value in values if isinstance(value, Tensor) and not value.is_weak_scalar)
    dtype = next((value.dtype for value in typed), dtypes.get_default_dtype())
    tensors = (v if isinstance(v, Tensor) else tensor(v, dtype=dtype) for v in values)
    return broadcast_tensors(*(v.to(dtype) if v.is_weak_scalar else v for v in tensors))
