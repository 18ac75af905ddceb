"""The base class of schedulers, and their concatenation."""

import bisect
import copy
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from ...errors import report_usage_error
from ..optimizer import Optimizer

PerGroup = float | Sequence[float]


class LRScheduler:
    """The base class. A subclass defines `get_lr` in terms of `last_epoch` and `base_lrs`.

    To resume, build the optimizer and the scheduler, and then load the `state_dict` of each.
    """

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._set_optimizer(optimizer)
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(
                    "last_epoch resumes a schedule, but the optimizer has no initial_lr. "
                    "Load the optimizer's state_dict first."
                )
            group.setdefault("initial_lr", group["lr"])
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch, self._step_count = last_epoch, 0
        self.step()

    def _set_optimizer(self, optimizer: Optimizer) -> None:
        name = type(self).__name__
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{name} takes an optimizer, not a {type(optimizer).__name__}.")
        if not optimizer.reads_lr:
            report_usage_error(
                f"{name} would do nothing: {type(optimizer).__name__} reads lr only once, as its "
                "first step size, and then adapts by itself. Remove the scheduler."
            )
        self.optimizer = optimizer

    def _get_rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Iterable[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates):
            group["lr"] = rate
        self._last_lr = self._get_rates()

    def _scale_rates(self, factor: float) -> list[float]:
        return [rate * factor for rate in self._get_rates()]

    def get_lr(self) -> list[float]:
        """Compute the rate of each group for `last_epoch`. Only `step` should call this."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr.")

    def step(self, epoch: int | None = None) -> None:
        """Advance by one epoch, or to `epoch`. Call it after the optimizer's `step`."""
        if epoch is None:
            epoch = self.last_epoch + 1
        elif not isinstance(epoch, Integral) or epoch < 0:
            raise TypeError(
                f"{type(self).__name__}.step takes an integer epoch or no argument, not {epoch!r}. "
                "Only ReduceLROnPlateau takes a loss."
            )
        if epoch <= self.last_epoch:  # rates are computed recursively, so restart from epoch 0
            self.last_epoch, self._step_count = -1, 0
            self._set_rates(self.base_lrs)
        while self.last_epoch < epoch:
            self.last_epoch += 1
            self._step_count += 1
            self._set_rates(self.get_lr())

    def get_last_lr(self) -> list[float]:
        """Return the rate that this scheduler last set for each group."""
        return list(self._last_lr)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore `state_dict`, from this scheduler or from PyTorch's of the same name."""
        vars(self).update(copy.deepcopy(state_dict))


class SequentialLR(LRScheduler):
    """Runs `schedulers` in turn. Each of `milestones` is the epoch at which the next one starts."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        if len(schedulers) != len(milestones) + 1 or not all(
            s.optimizer is optimizer and hasattr(s, "base_lrs") for s in schedulers
        ):
            raise ValueError(
                "SequentialLR takes one more scheduler than milestones, each on the same optimizer "
                "and none a ReduceLROnPlateau."
            )
        self._set_optimizer(optimizer)
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        self.last_epoch = last_epoch + 1
        schedulers[bisect.bisect_right(milestones, 0)].step(0)
        self._last_lr = self._get_rates()

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        index = bisect.bisect_right(self._milestones, self.last_epoch)
        scheduler, start = self._schedulers[index], [0, *self._milestones][index]
        scheduler.last_epoch = max(scheduler.last_epoch, 0)  # PyTorch saves -1 until it starts
        scheduler.step(self.last_epoch - start)
        self._last_lr = self._get_rates()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        for scheduler, saved in zip(self._schedulers, state.pop("_schedulers"), strict=True):
            scheduler.load_state_dict(saved)
        super().load_state_dict(state)


def check_positive(name: str, value: Any) -> Any:
    if not value > 0:
        raise ValueError(f"{name} must be above 0, not {value}.")
    return value


def expand_per_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    group_count = len(optimizer.param_groups)
    if not isinstance(value, list | tuple):
        return [value] * group_count
    if len(value) != group_count:
        raise ValueError(
            f"{name} has {len(value)} entries, but the optimizer has {group_count} groups."
        )
    return list(value)
