"""The Bernoulli distribution."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from ..autograd import Tensor
from ..methods import broadcast_tensors
from ..nn import functional as F
from .discrete_utils import clamp_probs, compute_kl_terms, select_probs_or_logits
from .distribution import Distribution, broadcast_parameters


class Bernoulli(Distribution):
    """1 with probability `probs`, or `sigmoid(logits)`, and otherwise 0. Pass one of the two."""

    _repr_attributes = ("probs", "logits")

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        parameter = select_probs_or_logits(probs, logits)
        (parameter,) = broadcast_parameters(parameter)
        super().__init__(parameter.shape, (), validate_args)
        if probs is None:
            self.logits = parameter
            self._validate(lambda: parameter == parameter, "logits must be numbers")
        else:
            self.probs = parameter
            self._validate(
                lambda: (parameter >= 0) & (parameter <= 1), "probs must be between 0 and 1"
            )

    @cached_property
    def probs(self) -> Tensor:
        return self.logits.sigmoid()

    @cached_property
    def logits(self) -> Tensor:
        probs = clamp_probs(self.probs)
        return probs.log() - (-probs).log1p()

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.probs.detach().expand(self._extended_shape(sample_shape)).bernoulli()

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate(lambda: (value == 0) | (value == 1), "a value must be 0 or 1")
        logits, value = broadcast_tensors(self.logits, value)
        return -F.binary_cross_entropy_with_logits(logits, value, reduction="none")

    def entropy(self) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")

    def _compute_kl_divergence(self, other: Self) -> Tensor:
        log_ratio_at_one = F.logsigmoid(self.logits) - F.logsigmoid(other.logits)
        log_ratio_at_zero = F.logsigmoid(-self.logits) - F.logsigmoid(-other.logits)
        p, q = self.probs, other.probs
        return compute_kl_terms(p, q, log_ratio_at_one) + compute_kl_terms(
            1 - p, 1 - q, log_ratio_at_zero
        )
