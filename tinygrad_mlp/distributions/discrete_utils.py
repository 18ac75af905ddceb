"""Helpers for the discrete distributions, which take either `probs` or `logits`."""

import math
from typing import Any

from .. import dtypes
from ..autograd import Tensor


def select_probs_or_logits(probs: Any, logits: Any) -> Any:
    if (probs is None) == (logits is None):
        raise ValueError("Pass either probs or logits, and not both.")
    return probs if logits is None else logits


def clamp_probs(probs: Tensor) -> Tensor:
    """Clamp `probs` to `[eps, 1 - eps]`, so that `log(probs)` and `log(1 - probs)` are finite."""
    eps = dtypes.finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def compute_kl_terms(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """Return `p * log_ratio`, but 0 where `p` is 0, and otherwise infinity where `q` is 0."""
    return (p * log_ratio).masked_fill(q == 0, math.inf).masked_fill(p == 0, 0)
