"""Schedulers that decay the rate, or warm it up."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ..optimizer import Group, Optimizer
from .base import LRScheduler, PerGroup, check_positive, expand_per_group


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = check_positive("step_size", step_size), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        is_decay_epoch = self.last_epoch and self.last_epoch % self.step_size == 0
        return self._scale_rates(self.gamma if is_decay_epoch else 1)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the epochs in `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scale_rates(self.gamma ** self.milestones.count(self.last_epoch))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # PyTorch stores a mapping from each milestone to its multiplicity.
        self.milestones = sorted(Counter(self.milestones).elements())


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scale_rates(self.gamma if self._step_count > 1 else 1)


class InverseTimeLR(LRScheduler):
    """`lr = initial_lr / (1 + epoch / tau)`, so the rate has halved after `tau` epochs.

    >>> import tinygrad_mlp as tg
    >>> optimizer = tg.optim.SGD([tg.zeros(1, requires_grad=True)], lr=1.0)
    >>> scheduler = InverseTimeLR(optimizer, tau=1)
    >>> scheduler.step()
    >>> scheduler.get_last_lr()
    [0.5]
    """

    def __init__(self, optimizer: Optimizer, tau: float, last_epoch: int = -1) -> None:
        self.tau = check_positive("tau", tau)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scale_rates(
            1 - 1 / (self.tau + self.last_epoch) if self._step_count > 1 else 1
        )


class LinearLR(LRScheduler):
    """Interpolates a factor on the rate from `start_factor` to `end_factor` in `total_iters`."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "start_factor must be above 0, end_factor at least 0 and both at most 1, not "
                f"{start_factor} and {end_factor}."
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._scale_rates(self.start_factor)
        if self._step_count == 1 or self.last_epoch > self.total_iters:
            return self._get_rates()
        factor_range = self.end_factor - self.start_factor
        previous = self.total_iters * self.start_factor + (self.last_epoch - 1) * factor_range
        return self._scale_rates(1 + factor_range / previous)


class ConstantLR(LRScheduler):
    """Multiplies the rate by `factor` for the first `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"factor must be between 0 and 1, not {factor}.")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch and self.last_epoch == self.total_iters:
            return self._scale_rates(1 / self.factor) if self.factor else self.base_lrs
        return self._scale_rates(1 if self.last_epoch else self.factor)


class LambdaLR(LRScheduler):
    """`lr = initial_lr * lr_lambda(epoch)`, with one function or one for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = expand_per_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def _list_settings(self) -> list[tuple[int, str, float, int]]:
        """Return the group index, key, initial value and function index of each setting."""
        return [(index, "lr", base_lr, index) for index, base_lr in enumerate(self.base_lrs)]

    def _scale_settings(self, factors: Sequence[Any]) -> list[tuple[Group, str, Any]]:
        groups, settings = self.optimizer.param_groups, self._list_settings()
        return [(groups[i], key, value * factors[n]) for i, key, value, n in settings]

    def get_lr(self) -> list[float]:
        factors = [function(self.last_epoch) for function in self.lr_lambdas]
        return [rate for _, _, rate in self._scale_settings(factors)]

    def advance(self, count: int) -> list[tuple[Group, str, np.ndarray]]:
        """Take `count` steps at once. Return each group and key, and its value after each step."""
        steps = range(self.last_epoch + 1, self.last_epoch + count + 1)
        distinct = {id(function): function for function in self.lr_lambdas}
        factors = {key: np.fromiter(map(f, steps), float, count) for key, f in distinct.items()}
        self.last_epoch, self._step_count = steps[-1] - 1, self._step_count + count - 1
        self.step()
        return self._scale_settings([factors[id(function)] for function in self.lr_lambdas])

    def state_dict(self) -> dict[str, Any]:
        """Return the state, with the attributes of callable objects but without functions."""
        attributes = [
            None if inspect.isroutine(function) else dict(vars(function))
            for function in self.lr_lambdas
        ]
        return super().state_dict() | {"lr_lambdas": attributes}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        functions = self.lr_lambdas
        super().load_state_dict(state_dict)
        for function, attributes in zip(functions, self.lr_lambdas):
            if attributes:
                vars(function).update(attributes)
        self.lr_lambdas = functions


class LambdaScheduler(LambdaLR):
    """Schedules any settings of the groups: `group[key] = initial value * factors[key](step)`.

    Each of `factors` is one function, or a list with one for each group. `momentum` also names
    the first of `betas`.

    >>> import tinygrad_mlp as tg
    >>> optimizer = tg.optim.AdamW([tg.zeros(1, requires_grad=True)], lr=1.0, weight_decay=0.5)
    >>> scheduler = LambdaScheduler(optimizer, lr=lambda n: n / 4, weight_decay=lambda n: 0.5**n)
    >>> scheduler.step()
    >>> optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]
    (0.25, 0.25)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        **factors: Callable[[int], float] | Sequence[Callable[[int], float]],
    ) -> None:
        self._set_optimizer(optimizer)
        self.lr_lambdas = []
        self.settings: list[tuple[int, str, float, int]] = []
        for key, factor in factors.items():
            functions = expand_per_group(key, factor, optimizer)
            for index, (group, function) in enumerate(zip(optimizer.param_groups, functions)):
                is_beta = key == "momentum" and "betas" in group
                value = group["betas"][0] if is_beta else group.get(key)
                if not isinstance(value, Real) or not callable(function):
                    raise ValueError(
                        f"LambdaScheduler needs a numeric setting and a function, but {key} is "
                        f"{value!r} in group {index}, and its factor is {function!r}."
                    )
                if function not in self.lr_lambdas:
                    self.lr_lambdas.append(function)
                value = group.setdefault(f"initial_{key}", value)
                setting = "betas" if is_beta else key, value, self.lr_lambdas.index(function)
                self.settings.append((index, *setting))
        LRScheduler.__init__(self, optimizer)

    def _list_settings(self) -> list[tuple[int, str, float, int]]:
        return self.settings

    def get_lr(self) -> list[float]:
        factors = [function(self.last_epoch) for function in self.lr_lambdas]
        for group, key, value in self._scale_settings(factors):
            group[key] = (value, *group[key][1:]) if key == "betas" else value
        return self._get_rates()


class CosineAnnealingLR(LRScheduler):
    """Decays the rate to `eta_min` along half a cosine period of `T_max` epochs."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = check_positive("T_max", T_max), eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self._step_count == 1:
            return self._get_rates()
        eta_min, epoch = self.eta_min, self.last_epoch
        previous, current = (
            (1 + math.cos(math.pi * index / self.T_max)) / 2 for index in (epoch - 1, epoch)
        )
        if (epoch - 1) % (2 * self.T_max) == self.T_max:  # after a minimum, `previous` is 0
            return [
                rate + (base_lr - eta_min) * current
                for rate, base_lr in zip(self._get_rates(), self.base_lrs)
            ]
        return [eta_min + current / previous * (rate - eta_min) for rate in self._get_rates()]


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for over `patience` epochs.

    An improvement must exceed `threshold`: relative to the best value, or absolute with
    `threshold_mode="abs"`. After a reduction, `cooldown` epochs are not counted. The rate never
    falls below `min_lr`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: PerGroup = 0,
        eps: float = 1e-8,
    ) -> None:
        if factor >= 1:
            raise ValueError(f"factor must be below 1, not {factor}.")
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise ValueError(
                "mode must be 'min' or 'max' and threshold_mode 'rel' or 'abs', not "
                f"{mode!r} and {threshold_mode!r}."
            )
        self._set_optimizer(optimizer)
        expand_per_group("min_lr", min_lr, optimizer)
        self.mode, self.factor, self.patience = mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.min_lr, self.eps = cooldown, min_lr, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._get_rates()

    def _is_improvement(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        required_value = (
            self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        )
        return value < required_value if self.mode == "min" else value > required_value

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Advance by one epoch. `metrics` is the monitored value, usually the validation loss."""
        value = float(metrics)
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._is_improvement(value):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = self._get_rates()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            min_lrs = expand_per_group("min_lr", self.min_lr, self.optimizer)
            reduced_rates = map(max, self._scale_rates(self.factor), min_lrs, strict=False)
            rates = [new if old - new > self.eps else old for old, new in zip(rates, reduced_rates)]
        self._set_rates(rates)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        if "min_lrs" in state:  # PyTorch's format, whose default is None for per-group values
            default, per_group = state.pop("default_min_lr", None), state.pop("min_lrs")
            state["min_lr"] = per_group if default is None else default
        super().load_state_dict(state)
