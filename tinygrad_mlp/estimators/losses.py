"""The MLP losses. Each is unreduced: it returns a value per row, or per row and output."""

from collections.abc import Callable

from ..autograd import Tensor
from ..nn import functional as F

Loss = Callable[[Tensor, Tensor], Tensor]


def squared_error(output: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(output, target, reduction="none") * 0.5


def absolute_error(output: Tensor, target: Tensor) -> Tensor:
    return F.l1_loss(output, target, reduction="none")


def huber(output: Tensor, target: Tensor) -> Tensor:
    return F.huber_loss(output, target, reduction="none")


def poisson(output: Tensor, target: Tensor) -> Tensor:
    """Half the deviance, where `output` is the logarithm of the rate."""
    return output.exp() - target + target * (target.maximum(1e-30).log() - output)


def softmax_log_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def logistic_log_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def softmax_squared_error(logits: Tensor, one_hot: Tensor) -> Tensor:
    return squared_error(logits.softmax(1), one_hot)


def logistic_squared_error(logits: Tensor, target: Tensor) -> Tensor:
    return squared_error(logits.sigmoid(), target)


REGRESSION_LOSSES = {
    loss.__name__: loss for loss in (squared_error, absolute_error, huber, poisson)
}
CLASSIFICATION_LOSSES = {
    ("log_loss", "softmax"): softmax_log_loss,
    ("log_loss", "logistic"): logistic_log_loss,
    ("squared_error", "softmax"): softmax_squared_error,
    ("squared_error", "logistic"): logistic_squared_error,
}


class BatchLoss:
    """Reduces `loss`: sums over outputs and averages over rows. `weight` must have mean 1."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss

    def __call__(self, output: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        return self.compute_unreduced(output, target, weight).sum() / output.shape[0]

    def compute_unreduced(
        self, output: Tensor, target: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """Return the weighted losses, with rows on dim 0. `fit` uses it to mask padding rows."""
        losses, row_count = self.loss(output, target), output.shape[0]
        if losses.shape[:1] != (row_count,):
            raise ValueError(
                f"loss must return a value for each of the {row_count} rows, but returned shape "
                f"{tuple(losses.shape)}. Remove the reduction, or pass reduction='none'."
            )
        if weight is not None:
            losses = losses * weight.reshape(row_count, *[1] * (losses.ndim - 1))
        return losses
