"""Schedulers whose rate rises and falls."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ..optimizer import Optimizer
from .base import LRScheduler, PerGroup, check_positive, expand_per_group


class OneCycleLR(LRScheduler):
    """Raises the rate from `max_lr / div_factor` to `max_lr`, then anneals it. Step it per batch.

    Pass `total_steps`, or `epochs` and `steps_per_epoch`. The rate rises for the fraction
    `pct_start` of the steps, and ends at the initial rate divided by `final_div_factor`. With
    `cycle_momentum`, the momentum (or Adam's first beta) varies inversely, between `max_momentum`
    and `base_momentum`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._set_optimizer(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or epochs and steps_per_epoch.")
            total_steps = epochs * steps_per_epoch
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be between 0 and 1, not {pct_start}.")
        if anneal_strategy not in _INTERPOLATORS:
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}.")
        _check_momentum(optimizer, cycle_momentum)
        self.total_steps = check_positive("total_steps", total_steps)
        self.anneal_strategy, self.cycle_momentum = anneal_strategy, cycle_momentum
        # The phase boundaries: (step, group key of the rate, group key of the momentum).
        peak_step = pct_start * total_steps - 1
        self.corners = [
            (0, "initial_lr", "max_momentum"),
            (peak_step, "max_lr", "base_momentum"),
            *([(2 * peak_step, "initial_lr", "max_momentum")] if three_phase else []),
            (total_steps - 1, "min_lr", "max_momentum"),
        ]
        group_limits = zip(
            expand_per_group("max_lr", max_lr, optimizer),
            expand_per_group("base_momentum", base_momentum, optimizer),
            expand_per_group("max_momentum", max_momentum, optimizer),
        )
        for group, (peak_lr, low, high) in zip(optimizer.param_groups, group_limits):
            if last_epoch == -1:
                initial_lr = peak_lr / div_factor
                group.update(
                    initial_lr=initial_lr, max_lr=peak_lr, min_lr=initial_lr / final_div_factor
                )
                group.update({"base_momentum": low, "max_momentum": high} if cycle_momentum else {})
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        step = self.last_epoch
        if step > self.total_steps:
            raise ValueError(
                f"OneCycleLR was stepped {step} times, but total_steps is {self.total_steps}. "
                "Set it to the number of epochs times the number of batches in each."
            )
        phases = [(a, b) for a, b in zip(self.corners, self.corners[1:]) if a[0] < b[0]]
        phases = phases or [((-1, *self.corners[0][1:]), self.corners[-1])]  # a cycle of one step
        start, end = next((phase for phase in phases if step <= phase[1][0]), phases[-1])
        interpolate = _INTERPOLATORS[self.anneal_strategy]
        fraction = (step - start[0]) / (end[0] - start[0])
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            _set_momentum(group, interpolate(group[start[2]], group[end[2]], fraction))
        return [interpolate(g[start[1]], g[end[1]], fraction) for g in self.optimizer.param_groups]

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        if phases := state.pop("_schedule_phases", None):  # PyTorch's format
            ends = [(phase["end_step"], phase["end_lr"], phase["end_momentum"]) for phase in phases]
            state["corners"] = [self.corners[0], *ends]
            state["anneal_strategy"] = state.pop("_anneal_func_type")
        super().load_state_dict(state)


class CyclicLR(LRScheduler):
    """Cycles the rate between `base_lr` and `max_lr`, and momentum inversely. Step it per batch.

    The amplitude is constant in `mode` "triangular", halves each cycle in "triangular2", and decays
    by `gamma` each step in "exp_range". `scale_fn` replaces `mode`: it gives the amplitude's factor
    from the number of the cycle, or of the step if `scale_mode` is "iterations".
    """

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._set_optimizer(optimizer)
        _check_momentum(optimizer, cycle_momentum)
        if not scale_fn and mode not in ("triangular", "triangular2", "exp_range"):
            raise ValueError(f"mode is 'triangular', 'triangular2' or 'exp_range', not {mode!r}.")
        self.total_size = step_size_up + (
            step_size_up if step_size_down is None else step_size_down
        )
        self.step_ratio = check_positive("step_size_up", step_size_up) / self.total_size
        self.mode, self.gamma, self.scale_mode = mode, gamma, scale_mode
        self._scale_fn_custom, self.cycle_momentum = scale_fn, cycle_momentum
        self.max_lrs = expand_per_group("max_lr", max_lr, optimizer)
        self.base_momentums = expand_per_group("base_momentum", base_momentum, optimizer)
        self.max_momentums = expand_per_group("max_momentum", max_momentum, optimizer)
        for group, rate in zip(
            optimizer.param_groups, expand_per_group("base_lr", base_lr, optimizer)
        ):
            group["initial_lr"] = rate
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        cycle, phase = divmod(self.last_epoch / self.total_size, 1)
        is_rising = phase <= self.step_ratio
        height = phase / self.step_ratio if is_rising else (1 - phase) / (1 - self.step_ratio)
        if self._scale_fn_custom:
            count = int(cycle) + 1 if self.scale_mode == "cycle" else self.last_epoch
            height *= self._scale_fn_custom(count)
        elif self.mode != "triangular":
            height *= 0.5**cycle if self.mode == "triangular2" else self.gamma**self.last_epoch
        groups = self.optimizer.param_groups if self.cycle_momentum else ()
        for group, high, low in zip(groups, self.max_momentums, self.base_momentums):
            _set_momentum(group, _interpolate_linear(high, low, height))
        return [_interpolate_linear(*pair, height) for pair in zip(self.base_lrs, self.max_lrs)]

    def state_dict(self) -> dict[str, Any]:
        """Return the state, without `scale_fn`."""
        return super().state_dict() | {"_scale_fn_custom": None}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({k: v for k, v in state_dict.items() if k != "_scale_fn_custom"})


class CosineAnnealingWarmRestarts(LRScheduler):
    """Decays the rate to `eta_min` along a cosine, and restarts.

    The first period has `T_0` epochs, and each next one is `T_mult` times as long.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        if T_mult < 1:
            raise ValueError(f"T_mult must be at least 1, not {T_mult}.")
        self.T_0 = self.T_i = check_positive("T_0", T_0)
        self.T_mult, self.eta_min = T_mult, eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        fraction = self.T_cur / self.T_i
        return [_interpolate_cosine(rate, self.eta_min, fraction) for rate in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Advance by one epoch, or to `epoch`, which may be fractional."""
        if epoch is None:
            self.last_epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
        elif not epoch >= 0:
            raise ValueError(f"epoch must be zero or more, not {epoch}.")
        else:
            self.last_epoch, self.T_cur, self.T_i = math.floor(epoch), epoch, self.T_0
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._set_rates(self.get_lr())


def _check_momentum(optimizer: Optimizer, cycle_momentum: bool) -> None:
    if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
        raise ValueError(
            f"{type(optimizer).__name__} has no momentum to cycle. Pass cycle_momentum=False."
        )


def _set_momentum(group: dict[str, Any], momentum: float) -> None:
    if "betas" in group:
        group["betas"] = (momentum, *group["betas"][1:])
    else:
        group["momentum"] = momentum


def _interpolate_linear(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction


def _interpolate_cosine(start: float, end: float, fraction: float) -> float:
    return _interpolate_linear(end, start, (1 + math.cos(math.pi * fraction)) / 2)


_INTERPOLATORS = {"cos": _interpolate_cosine, "linear": _interpolate_linear}
