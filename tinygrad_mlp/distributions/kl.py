"""The Kullback-Leibler divergence."""

from ..autograd import Tensor
from .distribution import Distribution


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """Return the expectation of `log(p / q)` under `p`, for two distributions of the same type."""
    if not (isinstance(p, type(q)) or isinstance(q, type(p))) or p.event_shape != q.event_shape:
        raise NotImplementedError(
            f"kl_divergence takes two distributions of the same type and event shape, "
            f"not {p} and {q}."
        )
    return p._compute_kl_divergence(q)
