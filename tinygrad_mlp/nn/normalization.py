"""Layers that standardize their input, and then apply a learned scale and shift."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..creation import DType, ones, tensor, zeros
from . import functional as F
from . import init
from .module import Module
from .parameter import Parameter


class _AffineNorm(Module):
    def __init__(
        self, shape: Sequence[int], weight: bool, bias: bool, device: Any, dtype: DType
    ) -> None:
        super().__init__()
        self.register_parameter("weight", Parameter(ones(shape, dtype=dtype)) if weight else None)
        self.register_parameter(
            "bias", Parameter(zeros(shape, dtype=dtype)) if weight and bias else None
        )
        self.to(device)

    def reset_parameters(self) -> None:
        for param, value in ((self.weight, 1), (self.bias, 0)):
            if param is not None:
                init.constant_(param, value)


class BatchNorm1d(_AffineNorm):
    """Standardizes each feature over the batch. The input is (batch, `num_features`[, length]).

    `eps` is added to the variance, and `affine` adds a learned weight and bias. With
    `track_running_stats`, eval mode uses running averages from training, which are exponential with
    factor `momentum`, or cumulative if that is None.

    >>> import tinygrad_mlp as tg
    >>> BatchNorm1d(1, affine=False)(tg.tensor([[10.0], [30.0]])).flatten().round().tolist()
    [-1.0, 1.0]
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_features,), affine, bias, device, dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, initial_value in (
            ("running_mean", zeros(num_features, dtype=dtype)),
            ("running_var", ones(num_features, dtype=dtype)),
            ("num_batches_tracked", tensor(0)),
        ):
            self.register_buffer(name, initial_value if track_running_stats else None)

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (2, 3):
            raise ValueError(
                f"BatchNorm1d takes 2 or 3 dims, not shape {tuple(input.shape)}. "
                "Make a single example a batch with .unsqueeze(0)."
            )
        mean, var, batch_count = self.running_mean, self.running_var, self.num_batches_tracked
        if self.training and not self.track_running_stats:
            mean = var = None
        updates_statistics = self.training and mean is not None
        momentum: Any = self.momentum
        if momentum is None and updates_statistics:
            momentum = 1 / (batch_count + 1).to(input.dtype)
        uses_batch_statistics = self.training or mean is None
        out = F.batch_norm(
            input, mean, var, self.weight, self.bias, uses_batch_statistics, momentum, self.eps
        )
        if updates_statistics:
            batch_count.add_(1)
        return out

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, {self._format_attributes('eps', 'momentum', 'affine')}, "
            f"bias={self.bias is not None}, {self._format_attributes('track_running_stats')}"
        )


class LayerNorm(_AffineNorm):
    """Standardizes each sample over its trailing `normalized_shape`, in training and eval mode.

    `eps` is added to the variance. `elementwise_affine` adds a learned weight and, with `bias`, a
    bias.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: DType = None,
    ) -> None:
        shape = tuple(np.atleast_1d(normalized_shape).tolist())
        super().__init__(shape, elementwise_affine, bias, device, dtype)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        attributes = self._format_attributes("eps", "elementwise_affine")
        return f"{self.normalized_shape}, {attributes}, bias={self.bias is not None}"


class RMSNorm(_AffineNorm):
    """Divides each sample by its root mean square over its trailing `normalized_shape`.

    `eps` defaults to the dtype's. `elementwise_affine` adds a learned weight.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: DType = None,
    ) -> None:
        shape = tuple(np.atleast_1d(normalized_shape).tolist())
        super().__init__(shape, elementwise_affine, False, device, dtype)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {self._format_attributes('eps', 'elementwise_affine')}"
