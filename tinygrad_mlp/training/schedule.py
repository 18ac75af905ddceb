"""Steps a scheduler ahead of training, so that native code can read its settings from a table."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..optim import Optimizer, lr_scheduler
from ..optim.optimizer import Group
lazy from ..execution.dynamic_scalars import HyperparameterInputs

MIN_LOOKAHEAD, MAX_LOOKAHEAD = 128, 2048  # scheduler steps; an early stop discards the unused ones
_SCHEDULED_KEYS = (
    "lr",
    "momentum",
    "betas",
)  # a built-in scheduler saves any other's initial value


class SettingsSnapshot:
    """The parameter groups of `optimizer` and the attributes of `scheduler`, which may be None."""

    def __init__(self, optimizer: Optimizer, scheduler: Any) -> None:
        attributes = (getattr(item, "__dict__", {}) for item in _iterate_schedulers(scheduler))
        self._copies = {id(x): (x, dict(x)) for x in (*optimizer.param_groups, *attributes)}

    def get_value(self, group: Group, key: str) -> Any:
        return self._copies[id(group)][1][key]

    def restore(self) -> None:
        for values, copy in self._copies.values():
            values.update(copy)


class Schedule:
    """A `scheduler` of `optimizer`, stepped after each batch if `is_per_step`, or else each epoch.

    Attributes:
        is_builtin: whether a step changes nothing but the optimizer's settings.
        can_run_ahead: whether the settings depend only on the number of steps.
    """

    def __init__(self, scheduler: Any, optimizer: Optimizer, is_per_step: bool) -> None:
        self.scheduler, self._optimizer, self.is_per_step = scheduler, optimizer, is_per_step
        schedulers = list(_iterate_schedulers(scheduler))
        self.is_builtin = all(_is_builtin(type(item)) for item in schedulers)
        # A user's function or `get_lr` is trusted only where a return to Python would be costly.
        functions = (value for item in schedulers for value in _iterate_values(item))
        has_user_code = not self.is_builtin or not all(
            map(_is_builtin, filter(callable, functions))
        )
        self.can_run_ahead = (is_per_step or not has_user_code) and all(
            _is_builtin(item.step) and not isinstance(item, lr_scheduler.ReduceLROnPlateau)
            for item in schedulers
        )
        self._lookahead, self._ahead_count = MIN_LOOKAHEAD, 0

    def run_ahead(self, count: int, inputs: HyperparameterInputs, table: np.ndarray) -> list[float]:
        """Step up to `count` times, and write the values of `inputs` after each step to `table`.

        Return the first group's rate after each step. The steps end before one that makes a change
        that the compiled programs cannot follow.
        """
        first_group = self._optimizer.param_groups[0]
        self._snapshot = SettingsSnapshot(self._optimizer, self.scheduler)
        self._ahead_count = count = min(count, self._lookahead)
        self._lookahead = min(2 * self._lookahead, MAX_LOOKAHEAD)
        try:
            columns = self._take_steps(count)
        except Exception:  # single steps raise it again, if training gets that far
            self.can_run_ahead, count, columns = False, 0, []
        table[:count], rates = inputs.array, [self._snapshot.get_value(first_group, "lr")] * count
        for group, key, values in columns:
            current = self._snapshot.get_value(group, key)
            count = inputs.tabulate_setting(group, key, current, values[:count], table)
            rates = values if group is first_group and key == "lr" else rates
        self.rewind(count)
        self._ahead_count = count
        return np.asarray(rates[:count], float).tolist()

    def _take_steps(self, count: int) -> list[tuple[Group, str, Any]]:
        """Return each group and key that may have changed, and its value after each step."""
        scheduler, groups = self.scheduler, self._optimizer.param_groups
        if type(scheduler) in (lr_scheduler.LambdaLR, lr_scheduler.LambdaScheduler):
            return [
                (group, key, np.array([(x, *group[key][1:]) for x in xs]) if key == "betas" else xs)
                for group, key, xs in scheduler.advance(count)
            ]
        settings = [
            (group, key)
            for group in groups
            for key in group
            if not self.is_builtin or key in _SCHEDULED_KEYS or f"initial_{key}" in group
        ]
        values = [group[key] for group, key in settings]
        for _ in range(count):
            scheduler.step()
            values += [group[key] for group, key in settings]
        columns = (values[index :: len(settings)] for index in range(len(settings)))
        return [
            (*setting, column[1:])
            for setting, column in zip(settings, columns)
            if column.count(column[0]) <= count
        ]

    def rewind(self, count: int) -> None:
        """Undo all but the first `count` steps of `run_ahead`, once."""
        ahead_count, self._ahead_count = self._ahead_count, 0
        if count < ahead_count:
            self._snapshot.restore()
            for _ in range(count):
                self.scheduler.step()


def _is_builtin(definition: Any) -> bool:
    """Return whether a class, a function or a `functools.partial` is defined in this package."""
    module_name = getattr(getattr(definition, "func", definition), "__module__", None) or ""
    return module_name.partition(".")[0] == __name__.partition(".")[0]


def _iterate_values(scheduler: Any) -> Iterator[Any]:
    """Yield the attributes of `scheduler`, and the items of those that are lists."""
    for value in getattr(scheduler, "__dict__", {}).values():
        yield from value if isinstance(value, list) else [value]


def _iterate_schedulers(scheduler: Any) -> Iterator[Any]:
    """Yield `scheduler` and those that it holds, as a SequentialLR does."""
    yield scheduler
    for value in _iterate_values(scheduler) if _is_builtin(type(scheduler)) else ():
        if hasattr(value, "optimizer") and hasattr(value, "step"):
            yield from _iterate_schedulers(value)
