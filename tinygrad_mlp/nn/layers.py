"""Layer modules. Each stores its configuration and calls its function in `nn.functional`."""

import math
from collections.abc import Sequence
from typing import Any, Self

from ..autograd import Tensor
from ..core import thread_state
from ..creation import DType, empty
from ..errors import TraceError
from . import functional as F
from . import init
from .functional.layers import check_dropout_probability
from .module import Module
from .parameter import Parameter


class Linear(Module):
    """`x @ weight.T + bias`, from `in_features` inputs to `out_features` outputs.

    Both parameters are initialized uniformly within `1 / sqrt(in_features)` of zero. `bias=False`
    omits the bias.

    >>> import tinygrad_mlp as tg
    >>> Linear(3, 2)(tg.ones(5, 3)).shape
    torch.Size([5, 2])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(empty(out_features, in_features, dtype=dtype))
        self.register_parameter(
            "bias", Parameter(empty(out_features, dtype=dtype)) if bias else None
        )
        self.to(device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sample new initial values."""
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class LazyLinear(Linear):
    """A Linear with `out_features` outputs that infers `in_features` from its first input."""

    def __init__(
        self, out_features: int, bias: bool = True, device: Any = None, dtype: DType = None
    ) -> None:
        super().__init__(0, 0, bias, device, dtype)
        self.out_features = out_features

    def forward(self, input: Tensor) -> Tensor:
        if not self.weight.numel():
            if thread_state.interpreter.is_tracing:
                raise TraceError("LazyLinear has no weights yet. Call the model on a batch first.")
            self.in_features = input.size(-1)
            self.weight.data = self.weight.new_empty(self.out_features, self.in_features)
            if self.bias is not None:
                self.bias.data = self.bias.new_empty(self.out_features)
            self.reset_parameters()
        if type(self) is LazyLinear:
            self.__class__ = Linear  # type: ignore[assignment]
        return Linear.forward(self, input)


class Bilinear(Module):
    """`x1 @ weight[k] @ x2 + bias[k]` for each of `out_features` outputs k."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        self.weight = Parameter(empty(out_features, in1_features, in2_features, dtype=dtype))
        self.register_parameter(
            "bias", Parameter(empty(out_features, dtype=dtype)) if bias else None
        )
        self.to(device).reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in1_features)
        for param in self.parameters():
            init.uniform_(param, -bound, bound)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = self._format_attributes("in1_features", "in2_features", "out_features")
        return f"{sizes}, bias={self.bias is not None}"


class Embedding(Module):
    """A table of `num_embeddings` learned vectors of size `embedding_dim`.

    The vectors are initialized from the standard normal distribution. The one at `padding_idx` is
    initialized to zero and has no gradient. `sparse` has no effect: the gradient is always dense.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: None = None,
        *,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: Any = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        if max_norm is not None:
            raise NotImplementedError("max_norm is not supported. Use F.normalize on the output.")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx is {padding_idx}, with only {num_embeddings} rows.")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.sparse = sparse
        shape = num_embeddings, embedding_dim
        self.weight = Parameter(empty(shape, dtype=dtype) if _weight is None else _weight)
        self.to(device)
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        """Build an Embedding from the rows of `embeddings`. `freeze` disables their gradient."""
        count, width = embeddings.shape
        return cls(count, width, padding_idx, _weight=embeddings).requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        """Sample new initial values."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.data[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return (
            f"{self.num_embeddings}, {self.embedding_dim}{padding}" + ", sparse=True" * self.sparse
        )


class Identity(Module):
    """Returns its input. It ignores constructor arguments, so it can replace any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input


class Flatten(Module):
    """Merges the dims from `start_dim` to `end_dim`: by default, all but the batch dim."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return self._format_attributes("start_dim", "end_dim")


class Unflatten(Module):
    """Splits `dim` into dims with the sizes in `unflattened_size`."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return self._format_attributes("dim", "unflattened_size")


class CosineSimilarity(Module):
    """The cosine of the angle between two inputs along `dim`. Each norm is at least `eps`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)


class Dropout(Module):
    """In training mode, zeroes each element with probability `p` and scales by `1 / (1 - p)`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_dropout_probability(p)
        self.p, self.inplace = p, inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)

    def extra_repr(self) -> str:
        return self._format_attributes("p", "inplace")
