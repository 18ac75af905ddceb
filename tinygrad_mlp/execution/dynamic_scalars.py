"""Python floats that change between calls, such as a learning rate, as inputs of a trace."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..optim import Optimizer

# An expression of the float arguments, and the value that it had during the trace.
type ScalarCondition = tuple[Callable[[], Any], bool]

_PARTIAL_OPERATORS = (operator.truediv, operator.floordiv, operator.mod, operator.pow)


def _bind_operands(function: Callable[..., Any], operands: Iterable[Any]) -> Callable[[], Any]:
    """Return a function that applies `function` to the current values of `operands`."""
    readers = [x.evaluate if isinstance(x, DynamicScalar) else lambda x=x: x for x in operands]
    return lambda: function(*[read() for read in readers])


def _gives_float(evaluate: Callable[[], Any]) -> bool:
    try:
        return isinstance(evaluate(), float)
    except ArithmeticError:
        return False


def _get_conditions(operands: Iterable[Any]) -> list[ScalarCondition] | None:
    lists = (getattr(operand, "conditions", None) for operand in operands)
    return next((conditions for conditions in lists if conditions is not None), None)


def _make_arithmetic_method(
    method: Callable[..., Tensor], function: Callable[..., Any], is_reflected: bool = False
) -> Any:
    """Wrap a Tensor `method` so that arithmetic on scalars, `function`, gives a scalar."""

    def apply_arithmetic(self: DynamicScalar, *others: Any) -> Tensor:
        if not all(isinstance(other, DynamicScalar | int | float) for other in others):
            if not isinstance(others[0], Tensor):
                self.read_array(f"arithmetic with a {type(others[0]).__name__}")
            return method(self, *others)
        key = method, *(id(x) if isinstance(x, DynamicScalar) else repr(x) for x in others)
        if key not in self.cached_results:
            operands = (*others, self) if is_reflected else (self, *others)
            evaluate, conditions = _bind_operands(function, operands), _get_conditions(operands)
            can_fail = function is operator.pow or isinstance(operands[-1], DynamicScalar)
            if conditions is not None and function in _PARTIAL_OPERATORS and can_fail:
                # Python raises or gives a complex number where a tensor would hold inf or NaN.
                if not _gives_float(evaluate):
                    self.read_array("arithmetic that has no real result")
                conditions.append((lambda: _gives_float(evaluate), True))
            result = DynamicScalar(method(self, *others).array, False, conditions, evaluate)
            self.cached_results[key] = result, others
        return self.cached_results[key][0]

    return apply_arithmetic


def _make_comparison_method(method: Callable[..., Tensor], function: Callable[..., Any]) -> Any:
    """Wrap a Tensor `method` so that comparing scalars gives a bool, as it does for floats."""

    def compare(self: DynamicScalar, other: Any) -> Any:
        if isinstance(other, Tensor) and not isinstance(other, DynamicScalar):
            return method(self, other)
        if other is None or isinstance(other, str):
            return NotImplemented
        if self.is_positive and isinstance(other, int | float) and other <= 0:
            self.is_sign_read = True
            return function(1.0, other)
        conditions = _get_conditions((self, other))
        if conditions is None or not isinstance(other, DynamicScalar | int | float):
            self.read_array("a comparison")
            return method(self, other)
        evaluate = _bind_operands(function, (self, other))
        conditions.append((evaluate, result := evaluate()))
        return result

    return compare


class DynamicScalar(Tensor):
    """A float64 scalar that, like the float it stands for, never widens a float32 tensor.

    Args:
        buffer: the 0-d array that holds the value.
        is_positive: whether the trace will be replayed only with positive values.
        conditions: receives the outcome of each comparison, which a replay must check. If it is
            None, a comparison counts as reading the value.
        evaluate: computes the current value in Python. The default reads `buffer`.
    """

    is_weak_scalar = True
    is_sign_read = False  # whether a comparison has relied on `is_positive`

    def __init__(
        self,
        buffer: np.ndarray,
        is_positive: bool = False,
        conditions: list[ScalarCondition] | None = None,
        evaluate: Callable[[], float] | None = None,
    ) -> None:
        self.set_array(buffer)
        self.is_positive, self.conditions = is_positive, conditions
        self.evaluate = evaluate or buffer.item
        # An optimizer's rule repeats the same arithmetic for each parameter.
        self.cached_results: dict[Any, tuple[Tensor, Any]] = {}

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        key = *args, *kwargs.items()
        if key not in self.cached_results:
            self.cached_results[key] = super().to(*args, **kwargs), None
        return self.cached_results[key][0]

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        self.read_array("its use as a key")
        return id(self)

    __add__ = __radd__ = _make_arithmetic_method(Tensor.add, operator.add)
    __mul__ = __rmul__ = _make_arithmetic_method(Tensor.mul, operator.mul)
    __sub__ = _make_arithmetic_method(Tensor.sub, operator.sub)
    __rsub__ = _make_arithmetic_method(Tensor.__rsub__, operator.sub, True)
    __truediv__ = _make_arithmetic_method(Tensor.div, operator.truediv)
    __rtruediv__ = _make_arithmetic_method(Tensor.__rtruediv__, operator.truediv, True)
    __pow__ = _make_arithmetic_method(Tensor.pow, operator.pow)
    __rpow__ = _make_arithmetic_method(Tensor.__rpow__, operator.pow, True)
    __mod__ = _make_arithmetic_method(Tensor.__mod__, operator.mod)
    __rmod__ = _make_arithmetic_method(Tensor.__rmod__, operator.mod, True)
    __floordiv__ = _make_arithmetic_method(Tensor.__floordiv__, operator.floordiv)
    __rfloordiv__ = _make_arithmetic_method(Tensor.__rfloordiv__, operator.floordiv, True)
    __neg__ = _make_arithmetic_method(Tensor.neg, operator.neg)
    __pos__ = _make_arithmetic_method(Tensor.clone, operator.pos)
    __abs__ = _make_arithmetic_method(Tensor.abs, operator.abs)
    # `rate *= 2` creates a new float, so it must not write to the buffer.
    __iadd__, __isub__, __imul__, __itruediv__ = __add__, __sub__, __mul__, __truediv__
    __ipow__, __imod__, __ifloordiv__ = __pow__, __mod__, __floordiv__
    __eq__ = _make_comparison_method(Tensor.__eq__, operator.eq)
    __ne__ = _make_comparison_method(Tensor.__ne__, operator.ne)
    __lt__ = _make_comparison_method(Tensor.lt, operator.lt)
    __le__ = _make_comparison_method(Tensor.le, operator.le)
    __gt__ = _make_comparison_method(Tensor.gt, operator.gt)
    __ge__ = _make_comparison_method(Tensor.ge, operator.ge)


def check_conditions(conditions: Iterable[ScalarCondition]) -> bool:
    """Return whether each expression has the value that it had during the trace."""
    try:
        return all(evaluate() == expected for evaluate, expected in conditions)
    except ArithmeticError, TypeError:
        return False


def _get_components(setting: Any) -> tuple[Any, ...]:
    return setting if type(setting) is tuple else (setting,)


def _can_be_input(setting: Any, allows_zero: bool) -> bool:
    """Zero stays a constant unless `allows_zero`, so that a rule can skip the term it disables."""
    if type(setting) is tuple:
        return all(isinstance(x, float) and x > 0 for x in setting or [None])
    return isinstance(setting, float) and (setting > 0 or (allows_zero and setting == 0))


class HyperparameterInputs:
    """The positive floats in the groups of `optimizers`, and the buffers that a program reads.

    A rate may also be zero, as schedules often make it, unless the traced code compares it.

    Attributes:
        slots, values: the group and the key of each input, and its value.
        array: the memory of all buffers.
        allows_zero: for each input, whether the traces are also valid if it is zero.
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self.slots = [
            (group, key)
            for group in groups
            for key, value in group.items()
            if _can_be_input(value, key == "lr")
        ]
        self.values = [group[key] for group, key in self.slots]
        self.allows_zero = [key == "lr" for _, key in self.slots]
        components = list(map(_get_components, self.values))
        self.array = np.array([x for values in components for x in values], np.float64)
        bounds = itertools.accumulate(map(len, components), initial=0)
        self._columns = list(itertools.starmap(range, itertools.pairwise(bounds)))

    @functools.cached_property
    def _buffers(self) -> list[list[np.ndarray]]:
        return [[self.array[index, ...] for index in columns] for columns in self._columns]

    def get_buffers(self) -> list[np.ndarray]:
        return [buffer for buffers in self._buffers for buffer in buffers]

    def tabulate_setting(
        self, group: dict[str, Any], key: str, current: Any, values: Any, table: np.ndarray
    ) -> int:
        """Write the `values` that follow `current` in `group[key]` to successive rows of `table`.

        A row has the layout of `array`. Return how many of `values` the traces remain valid for.
        """
        for (owner, name), allows_zero, columns in zip(self.slots, self.allows_zero, self._columns):
            if owner is group and name == key:
                rows = np.array(values, np.float64).reshape(len(values), len(columns))
                table[: len(rows), columns.start : columns.stop] = rows
                is_valid = (rows >= 0 if allows_zero else rows > 0).all(axis=1)
                return len(rows) if is_valid.all() else int(is_valid.argmin())
        if isinstance(values, np.ndarray):
            values = values.tolist() if values.ndim == 1 else list(map(tuple, values))
        return next((i for i, value in enumerate(values) if value != current), len(values))

    @contextlib.contextmanager
    def use_placeholders(self) -> Iterator[None]:
        """Replace the settings with DynamicScalars for the duration of the context."""
        placeholders = []
        for (group, key), value, buffers in zip(self.slots, self.values, self._buffers):
            scalars = tuple(DynamicScalar(buffer, buffer.item() > 0) for buffer in buffers)
            group[key] = scalars if type(value) is tuple else scalars[0]
            placeholders.append(group[key])
        try:
            yield
        finally:
            current = [group.get(key) for group, key in self.slots]
            for (group, key), value in zip(self.slots, self.values):
                group[key] = value
        if not all(map(operator.is_, current, placeholders)):
            raise RuntimeError("The step changes its optimizer's settings.")
        for index, placeholder in enumerate(placeholders):
            self.allows_zero[index] &= not _get_components(placeholder)[0].is_sign_read

    def has_changed(self) -> bool:
        for (group, key), old in zip(self.slots, self.values):  # noqa: SIM110 (`any` is slower)
            if group.get(key) is not old:
                return True
        return False

    def update_buffers(self) -> bool:
        """Copy the settings to their buffers. Return False if one can no longer be an input."""
        changes = []
        for index, (group, key) in enumerate(self.slots):
            value, old = group.get(key), self.values[index]
            if value is not old:
                is_same_size = len(_get_components(value)) == len(self._buffers[index])
                if not (is_same_size and _can_be_input(value, self.allows_zero[index])):
                    return False
                changes.append((index, value))
        for index, value in changes:  # all or none, since callers run the prologue only after True
            for buffer, component in zip(self._buffers[index], _get_components(value)):
                buffer[()] = component
            self.values[index] = value
        return True
