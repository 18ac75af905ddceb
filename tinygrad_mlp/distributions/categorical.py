"""The categorical distribution."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from .. import dtypes
from ..autograd import Tensor
from ..methods import broadcast_tensors
from ..methods.grad_mode import deferrable
from .discrete_utils import clamp_probs, compute_kl_terms, select_probs_or_logits
from .distribution import Distribution


class Categorical(Distribution):
    """An index along the last dim of `probs` or `logits`, which are normalized to sum to 1.

    >>> import tinygrad_mlp as tg
    >>> Categorical(tg.tensor([0.0, 0.0, 5.0])).sample()
    tensor(2)
    """

    _repr_attributes = ("probs", "logits")

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        parameter = select_probs_or_logits(probs, logits)
        if not isinstance(parameter, Tensor) or not parameter.ndim:
            raise ValueError(
                "Categorical takes a tensor, with one element per category. Use tensor()."
            )
        super().__init__(parameter.shape[:-1], (), validate_args)
        if probs is None:
            self.logits = parameter.log_softmax(-1)
            self._validate(
                lambda: self.logits == self.logits, "a row's largest logit must be finite"
            )
        else:
            self.probs = _normalize_probs(parameter)
            self._validate(lambda: self.probs >= 0, "probs must be 0 or more, with a sum above 0")

    @cached_property
    def probs(self) -> Tensor:
        return self.logits.softmax(-1)

    @cached_property
    def logits(self) -> Tensor:
        return _compute_logits(self.probs)

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if not sample_shape and len(self.batch_shape) < 2:  # the same draw, in fewer ops
            return self.probs.multinomial(1).squeeze(-1)
        rows = self.probs.reshape(-1, self.probs.shape[-1])
        samples = rows.multinomial(math.prod(sample_shape), replacement=True)
        return samples.T.reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if value.is_floating_point():
            self._validate(lambda: value == value.floor(), "a value must be an integer")
        return _select_logits(self.logits, value)

    def entropy(self) -> Tensor:
        return _compute_entropy(self.logits, self.probs)

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        return compute_kl_terms(self.probs, other.probs, self.logits - other.logits).sum(-1)


# A policy calls these at each step of an episode, so each is deferred as one call.


@deferrable
def _normalize_probs(probs: Tensor) -> Tensor:
    return probs / probs.sum(-1, keepdim=True)


@deferrable
def _compute_logits(probs: Tensor) -> Tensor:
    return clamp_probs(probs).log()


@deferrable
def _select_logits(logits: Tensor, value: Tensor) -> Tensor:
    indices = value.long().unsqueeze(-1)
    if value.shape != logits.shape[:-1]:
        indices, logits = broadcast_tensors(indices, logits)
        indices = indices[..., :1]
    return logits.gather(-1, indices).squeeze(-1)


@deferrable
def _compute_entropy(logits: Tensor, probs: Tensor) -> Tensor:
    return -(logits.clamp(min=dtypes.finfo(logits.dtype).min) * probs).sum(-1)
