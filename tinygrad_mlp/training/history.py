"""The record of a training run."""

from dataclasses import dataclass, field


@dataclass
class History:
    """The result of `fit`. The lists hold one float for each finished epoch.

    Attributes:
        train_loss: the mean of the batch losses, weighted by row count.
        val_loss: the loss on the whole validation set, in eval mode. Empty without one.
        lr: the learning rate of the first parameter group at the start of the epoch.
        best_epoch: the index of the lowest validation loss, or else of the lowest training loss.
        stop_reason: "epochs", "patience", "tol" or "callback". None while training is running.
        compiled: whether the run used the compiled engine.
    """

    train_loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    stop_reason: str | None = None
    compiled: bool = False

    def __repr__(self) -> str:
        losses = {"train_loss": self.train_loss, "val_loss": self.val_loss}
        last = "".join(f"{name}={values[-1]:.4g}, " for name, values in losses.items() if values)
        return (
            f"History(epochs={len(self.train_loss)}, {last}best_epoch={self.best_epoch}, "
            f"stop_reason={self.stop_reason!r}, compiled={self.compiled})"
        )
