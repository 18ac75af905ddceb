"""The categorical distribution of one-hot vectors."""

from collections.abc import Sequence
from typing import Any, Self

from ..autograd import Tensor
from ..nn import functional as F
from .categorical import Categorical
from .distribution import Distribution
from .kl import kl_divergence


class OneHotCategorical(Distribution):
    """`Categorical(probs, logits)`, whose samples are one-hot vectors."""

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self.base_dist = Categorical(probs, logits, validate_args)
        shape = (logits if probs is None else probs).shape
        super().__init__(shape[:-1], shape[-1:], validate_args)

    @property
    def probs(self) -> Tensor:
        return self.base_dist.probs

    mean = probs

    @property
    def logits(self) -> Tensor:
        return self.base_dist.logits

    @property
    def mode(self) -> Tensor:
        return F.one_hot(self.base_dist.mode, self.event_shape[0]).to(self.probs.dtype)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        indices = self.base_dist.sample(sample_shape)
        return F.one_hot(indices, self.event_shape[0]).to(self.probs.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate(
            lambda: ((value == 0) | (value == 1)) & (value.sum(-1, True) == 1),
            "a value must be one-hot",
        )
        return self.base_dist.log_prob(value.argmax(-1))

    def entropy(self) -> Tensor:
        return self.base_dist.entropy()

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        return kl_divergence(self.base_dist, other.base_dist)
