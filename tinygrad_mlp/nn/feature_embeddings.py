"""Embeddings of the columns of a table. PyTorch has no such layers."""

import itertools
import math
from collections.abc import Sequence

from .. import ops
from ..autograd import Tensor, apply
from ..creation import empty, tensor, zeros
from . import functional as F
from . import init
from .module import Module
from .parameter import Parameter


class PeriodicEmbedding(Module):
    """Maps each of `num_features` numbers to a learned vector of size `embedding_dim`.

    For each feature, the vector is `weight @ cos(frequency * x + phase)`, which lets a network fit
    sharp or irregular functions of `x`. The `num_frequencies` initial frequencies are normal, with
    a standard deviation of `sigma` cycles per unit, so standardize the input.

    >>> import tinygrad_mlp as tg
    >>> PeriodicEmbedding(4, 3)(tg.randn(5, 4)).shape
    torch.Size([5, 4, 3])
    """

    def __init__(
        self, num_features: int, embedding_dim: int, num_frequencies: int = 8, sigma: float = 0.3
    ) -> None:
        super().__init__()
        self.sigma = sigma
        self.frequency = Parameter(empty(num_features, num_frequencies, 1))
        self.phase = Parameter(empty(num_features, num_frequencies, 1))
        self.weight = Parameter(empty(num_features, embedding_dim, num_frequencies))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sample new initial values."""
        bound = 1 / math.sqrt(self.weight.shape[2])
        init.normal_(self.frequency, std=2 * math.pi * self.sigma)
        init.uniform_(self.phase, -math.pi, math.pi)
        init.uniform_(self.weight, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        _check_column_count(self, input, len(self.weight))
        cosines = (input.T.unsqueeze(1) * self.frequency + self.phase).cos()
        return (self.weight @ cosines).permute(2, 0, 1)

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.weight.shape)) + f", sigma={self.sigma}"


class CategoricalEmbedding(Module):
    """Maps an index for each feature to a learned vector of size `embedding_dim`.

    Feature `i` has `cardinalities[i]` categories. The vectors start at zero, and index -1 has a
    vector of its own, so a category that training never sees has no effect on the next layer.

    >>> import tinygrad_mlp as tg
    >>> CategoricalEmbedding([3, 500], 8)(tg.tensor([[0, 499], [2, -1]])).shape
    torch.Size([2, 2, 8])
    """

    offsets: Tensor
    limits: Tensor

    def __init__(self, cardinalities: Sequence[int], embedding_dim: int) -> None:
        super().__init__()
        self.cardinalities = list(cardinalities)
        ends = list(itertools.accumulate(count + 1 for count in cardinalities))
        self.weight = Parameter(zeros(ends[-1], embedding_dim))
        self.register_buffer("limits", tensor(self.cardinalities), persistent=False)
        self.register_buffer("offsets", tensor(ends) - self.limits, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        _check_column_count(self, input, len(self.cardinalities))
        indices = (input + self.offsets).masked_fill((input < -1) | (input >= self.limits), -1)
        message = f"CategoricalEmbedding: an index is below -1 or reaches {self.cardinalities}."
        limits = {"low": 0, "high": len(self.weight) - 1, "ignore": None}
        return F.embedding(apply(ops.check_range, indices, **limits, message=message), self.weight)

    def extra_repr(self) -> str:
        return f"{self.cardinalities}, {self.weight.shape[1]}"


def _check_column_count(layer: Module, input: Tensor, column_count: int) -> None:
    if input.shape[1:] != (column_count,):
        raise RuntimeError(
            f"{type(layer).__name__} takes an input of shape (batch, {column_count}), not "
            f"{tuple(input.shape)}."
        )
