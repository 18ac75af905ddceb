"""Loss modules. Their formulas and parameters are documented in `nn.functional`."""

from ..autograd import Tensor
from . import functional as F
from .functional.loss_utils import LegacyFlag, resolve_reduction
from .module import Module


class _Loss(Module):
    def __init__(
        self, size_average: LegacyFlag = None, reduce: LegacyFlag = None, reduction: str = "mean"
    ) -> None:
        super().__init__()
        self.reduction = resolve_reduction(size_average, reduce, reduction)


class _WeightedLoss(_Loss):
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: LegacyFlag = None,
        reduce: LegacyFlag = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.register_buffer("weight", weight)


class MSELoss(_Loss):
    """The squared error, for regression."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """The absolute error, for regression with outliers."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(_Loss):
    """The absolute error, replaced by a quadratic where it is below `beta`."""

    def __init__(
        self,
        size_average: LegacyFlag = None,
        reduce: LegacyFlag = None,
        reduction: str = "mean",
        beta: float = 1.0,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.beta = beta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(_Loss):
    """Half the squared error where the absolute error is below `delta`, and linear elsewhere."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.huber_loss(input, target, self.reduction, self.delta)


class KLDivLoss(_Loss):
    """The Kullback-Leibler divergence, from log-probabilities. Use `reduction="batchmean"`."""

    def __init__(
        self,
        size_average: LegacyFlag = None,
        reduce: LegacyFlag = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        is_batchmean = reduction == "batchmean" and size_average is None and reduce is None
        super().__init__(size_average, reduce, "sum" if is_batchmean else reduction)
        self.reduction, self.log_target = reduction if is_batchmean else self.reduction, log_target

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class NLLLoss(_WeightedLoss):
    """The multiclass loss for log-probabilities, such as the output of `LogSoftmax`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: LegacyFlag = None,
        ignore_index: int = -100,
        reduce: LegacyFlag = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(_WeightedLoss):
    """The multiclass loss for logits: the model ends in `Linear`, with no `Softmax`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: LegacyFlag = None,
        ignore_index: int = -100,
        reduce: LegacyFlag = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class BCELoss(_WeightedLoss):
    """The binary classification loss for probabilities, such as the output of `Sigmoid`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """The binary classification loss for logits: the model has no final `Sigmoid`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: LegacyFlag = None,
        reduce: LegacyFlag = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class GaussianNLLLoss(_Loss):
    """The loss for a model that predicts the mean and the variance of its target."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.full, self.eps = full, eps

    def forward(self, input: Tensor, target: Tensor, var: Tensor | float) -> Tensor:
        return F.gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)


class PoissonNLLLoss(_Loss):
    """The loss for a model that predicts the logarithm of an expected count."""

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        size_average: LegacyFlag = None,
        eps: float = 1e-8,
        reduce: LegacyFlag = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.log_input, self.full, self.eps = log_input, full, eps

    def forward(self, log_input: Tensor, target: Tensor) -> Tensor:
        return F.poisson_nll_loss(
            log_input, target, self.log_input, self.full, eps=self.eps, reduction=self.reduction
        )
