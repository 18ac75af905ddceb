"""Special functions, under the names of `torch.special`."""

# ruff: noqa: F401
import math

from .autograd import Tensor
from .errors import make_missing_name_handler
from .functions import digamma, erf, expm1, lgamma, log1p, logit, logsumexp, sigmoid, xlogy

expit, gammaln = sigmoid, lgamma


def entr(input: Tensor) -> Tensor:
    """`-input * log(input)`, which is 0 at 0 and -inf for a negative `input`."""
    return (-input.xlogy(input)).masked_fill(input < 0, -math.inf)


__getattr__ = make_missing_name_handler(__name__)
