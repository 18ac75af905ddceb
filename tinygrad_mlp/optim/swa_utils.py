"""Averages of a model's weights over training."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from ..autograd import Tensor, no_grad
from ..creation import tensor
from ..errors import make_missing_name_handler
from ..nn import Module


class AveragedModel(Module):
    """A copy of `model` that holds the mean of the weights that `update_parameters` has seen.

    `avg_fn(average, new, count)` returns another kind of average, or `multi_avg_fn` computes it in
    place on lists. Buffers are copied, or averaged too with `use_buffers`.
    """

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        multi_avg_fn: Callable[[list[Tensor], list[Tensor], Tensor], None] | None = None,
        use_buffers: bool = False,
    ) -> None:
        if avg_fn and multi_avg_fn:
            raise ValueError("Pass either avg_fn or multi_avg_fn, and not both.")
        super().__init__()
        self.module = copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", tensor(0))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Add the current weights of `model` to the average."""
        targets, sources = ([*m.parameters(), *m.buffers()] for m in (self.module, model))
        averaged_count = len(targets if self.use_buffers else list(model.parameters()))
        averaged_count *= bool(self.n_averaged)  # the first update only copies
        update = self.multi_avg_fn or functools.partial(_update_each, self.avg_fn or _update_mean)
        if averaged_count:
            update(targets[:averaged_count], sources[:averaged_count], self.n_averaged)
        for target, source in zip(targets[averaged_count:], sources[averaged_count:], strict=True):
            target.copy_(source)
        self.n_averaged.add_(1)


def _update_mean(average: Tensor, new: Tensor, count: Tensor) -> Tensor:
    return average + (new - average) / (count + 1)


def _update_each(avg_fn: Any, averages: list[Tensor], sources: list[Tensor], count: Tensor) -> None:
    for average, source in zip(averages, sources, strict=True):
        average.copy_(avg_fn(average, source, count))


def get_ema_avg_fn(decay: float = 0.999) -> Callable[..., Tensor]:
    """Return an `avg_fn` for the exponential moving average with `decay`."""
    return lambda average, new, count: decay * average + (1 - decay) * new


def get_ema_multi_avg_fn(decay: float = 0.999) -> Callable[..., None]:
    """Return a `multi_avg_fn` for the exponential moving average with `decay`."""
    return functools.partial(_update_each, get_ema_avg_fn(decay))


__getattr__ = make_missing_name_handler(__name__)
