"""`compile`: replays a function natively for as long as its guards are satisfied."""

import functools
import sys
import threading
import types
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

from ..core import thread_state
from ..errors import TraceError, WarmUpRequiredError
from ..methods import anomaly
from ..nn import Module
from .guards import GUARD_FAILURE
from .trace_budget import MIN_IDLE_CALL_COUNT, TRACE_COST, TraceBudget
lazy from .arguments import InputKind, describe_arguments, format_arguments, select_specialization
lazy from .compiled_variant import CompiledVariant, detach_result
lazy from .padded_variant import PaddedVariant, generalize_arguments

MAX_VARIANT_COUNT = 32  # for one function
MAX_VARIANTS_PER_KEY = 8
PADDED_TRACE_COST = 3  # in ordinary traces
_DIFFERENTIABLE_WARNING = (
    "This compiled function runs eagerly, since it returns a tensor that gradients could still "
    "flow through. Call it under no_grad, return that tensor with .detach(), or call backward "
    "inside the function."
)


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "inductor",
    mode: str | None = None,
) -> Any:
    """Run a function of tensors, such as a whole training step, on the engine.

    >>> import tinygrad_mlp as tg
    >>> w = tg.tensor([0.0], requires_grad=True)
    >>> optimizer = tg.optim.SGD([w], lr=0.25)
    >>> @tg.compile
    ... def step(target):
    ...     optimizer.zero_grad()
    ...     loss = ((w - target) ** 2).sum()
    ...     loss.backward()
    ...     optimizer.step()
    ...     return loss
    >>> [step(tg.tensor([4.0])).item() for _ in range(3)]
    [16.0, 4.0, 1.0]

    Results are copies, outside the graph; a function whose result could still be differentiated
    runs eagerly, with a warning. If any state that the function uses changes, it is traced again,
    and `step.reasons` says why. `print(step)` shows the program.

    Args:
        model: a function, or a Module. The Module that is returned shares its state, and is
            compiled under `no_grad` and eager otherwise.
        dynamic: whether one program serves a range of row counts, where that is possible: True
            from the first call, False never, and None once row counts have varied for a while.
        fullgraph, backend, mode: PyTorch's hints to its own compiler. They are ignored.
    """
    if model is None:
        return functools.partial(compile, dynamic=dynamic)
    if isinstance(model, Module):
        return _compile_module(model, dynamic)
    return Compiled(model, dynamic)


class Compiled:
    """A compiled function.

    Attributes:
        reasons: why it was traced, for each of the latest traces.
        traces: how many times it has been traced.
        untraced_calls: how many calls ran as ordinary code, because tracing did not pay off.
        static_reason: why it needs a trace for each row count, if it was found to.
    """

    def __init__(self, function: Callable[..., Any], dynamic: bool | None = None) -> None:
        if not callable(function):
            raise TypeError(f"compile takes a function or a Module, not {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._cache = _VariantCache(function, dynamic)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread_state.interpreter.is_tracing or anomaly.enabled:  # runs as ordinary code
            return self.__wrapped__(*args, **kwargs)
        cache = self._cache
        with cache.lock:
            cache.budget.call_count += 1
            result = GUARD_FAILURE if kwargs or cache.fast_path is None else cache.fast_path(args)
            return cache.call_function(args, kwargs) if result is GUARD_FAILURE else result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property
    def reasons(self) -> list[str]:
        return list(self._cache.reasons)

    @property
    def traces(self) -> int:
        return self._cache.trace_count

    @property
    def untraced_calls(self) -> int:
        return self._cache.budget.untraced_call_count

    @property
    def static_reason(self) -> str | None:
        return self._cache.static_reason

    def __str__(self) -> str:
        """Return the program that ran last."""
        variant = self._cache.last_variant
        return str(variant.executable) if variant else "not traced yet"

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (Compiled, (self.__wrapped__, self._cache.dynamic))


class _VariantCache:
    """The compiled variants of `function`, by argument specification and gradient mode."""

    def __init__(self, function: Callable[..., Any], dynamic: bool | None) -> None:
        self.function, self.dynamic, self.lock = function, dynamic, threading.RLock()
        self.static_reason = "dynamic is False" if dynamic is False else None
        self._has_padded_variant = False
        self.variants: dict[Any, list[CompiledVariant]] = {}
        self.last_variant: CompiledVariant | None = None
        self.fast_path: Callable[[tuple[Any, ...]], Any] | None = None
        self.reasons: deque[str] = deque(maxlen=100)
        self.trace_count, self.budget = 0, TraceBudget()
        self._specialized_kinds: frozenset[InputKind] = frozenset()  # which cannot be inputs

    def call_function(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a matching variant. Specialize on more kinds of arguments until a trace succeeds."""
        if self.last_variant:  # its fast path records nothing
            self.last_variant.last_call_index = self.budget.call_count
        kinds = required_kinds = self._specialized_kinds
        while True:
            tree_spec, inputs = describe_arguments(args, kwargs, kinds)
            key, padded_key = (tree_spec, thread_state.grad_enabled), None
            try:
                if not (variant := self._find_variant(key, inputs)):
                    padded_key = self._get_padded_key(key, inputs)
                    variant = self._find_variant(padded_key, inputs)
                if not (variant := variant or self._trace_variant(key, padded_key, inputs)):
                    break
            except WarmUpRequiredError:  # this call initializes state, so it must run eagerly
                return self.function(*args, **kwargs)
            except Exception as error:
                if kind := select_specialization(error, inputs):
                    kinds, required_kinds = kinds | {kind}, required_kinds | {kind}
                    continue
                if not (isinstance(error, TraceError) and self.budget.get_miss_count(key)):
                    raise
                self.budget.charge_trace(key)  # such calls have run before, so they go on running
                break
            self._specialized_kinds = required_kinds
            variant.last_call_index = self.budget.call_count
            if variant.is_differentiable:
                warnings.warn(_DIFFERENTIABLE_WARNING, stacklevel=3)
            if variant.is_differentiable or variant.has_aliased_grads(inputs):
                return self.function(*args, **kwargs)
            if not variant.has_aliased_inputs(inputs):
                self.last_variant, self.fast_path = variant, variant.get_fast_path()
                return variant.run(inputs)
            kinds |= {InputKind.TENSOR, InputKind.ARRAY}  # for this call only
        self.budget.record_miss(key, padded_key)
        return detach_result(self.function(*args, **kwargs))

    def _find_variant(self, key: Any, inputs: list[Any]) -> CompiledVariant | None:
        for variant in self.variants.get(key, ()):
            if variant.prepare(inputs):
                return variant
        return None

    def _get_padded_key(self, key: Any, inputs: list[Any]) -> Any:
        """Return the key that `key` shares with nearby row counts, or None."""
        if self.static_reason and not self._has_padded_variant:
            return None
        return (padded_spec := generalize_arguments(key[0], inputs)) and (padded_spec, key[1])

    def _trace_variant(
        self, key: Any, padded_key: Any, inputs: list[Any]
    ) -> CompiledVariant | None:
        """Return a new variant, for a range of row counts if they vary, unless it would not pay."""
        tree_spec, get_miss_count = key[0], self.budget.get_miss_count
        is_varying = get_miss_count(padded_key) - get_miss_count(key) > TRACE_COST
        can_pad = padded_key and not self.static_reason and key not in self.variants
        if can_pad and (is_varying or self.dynamic or self._has_padded_variant):
            is_requested = self.dynamic and self.trace_count < MAX_VARIANT_COUNT
            if not self._can_trace(padded_key, 0 if is_requested else PADDED_TRACE_COST):
                return None
            try:
                variant: CompiledVariant = PaddedVariant(self.function, tree_spec, inputs)
            except WarmUpRequiredError:
                raise
            except Exception as error:  # if the cause is not the row count, it is raised below
                self.static_reason = str(error)
            else:
                self._has_padded_variant = True
                self._add_variant(padded_key, variant, tree_spec, PADDED_TRACE_COST)
                return variant
        if not self._can_trace(key):
            return None
        variant = CompiledVariant(self.function, tree_spec, inputs)
        self._add_variant(key, variant, tree_spec)
        return variant

    def _can_trace(self, key: Any, trace_count: int = 1) -> bool:
        """Return whether the budget allows a trace for `key`. If so, make room for its variant."""
        variants = self.variants.get(key, [])
        is_key_full = len(variants) >= MAX_VARIANTS_PER_KEY
        # Changes of state, such as train and eval mode, are traced at once until the key is full.
        if (is_key_full or not variants) and not self.budget.allows_trace(key, trace_count):
            return False
        if not is_key_full and sum(map(len, self.variants.values())) < MAX_VARIANT_COUNT:
            return True
        groups = [variants] if is_key_full else self.variants.values()
        candidates = (x for group in groups for x in group)
        oldest = min(candidates, key=lambda variant: variant.last_call_index)
        if self.budget.call_count - oldest.last_call_index < MIN_IDLE_CALL_COUNT:
            return False
        remaining = {k: [x for x in group if x is not oldest] for k, group in self.variants.items()}
        self.variants = {k: group for k, group in remaining.items() if group}
        return True

    def _add_variant(
        self, key: Any, variant: CompiledVariant, tree_spec: Any, trace_count: int = 1
    ) -> None:
        if stale_variants := self.variants.get(key, []):
            reason = stale_variants[0].describe_failure()
        elif self.trace_count:
            mode = "" if thread_state.grad_enabled else ", under no_grad"
            reason = f"the arguments are new ({format_arguments(tree_spec)}{mode})"
        else:
            reason = "it was the first call"
        self.variants[key] = [variant, *stale_variants]
        if not 0 < len(stale_variants) < MAX_VARIANTS_PER_KEY - 1:
            self.budget.charge_trace(key, trace_count)
        self.reasons.append(reason)
        self.trace_count += 1


def _compile_module(module: Module, dynamic: bool | None) -> Module:
    """Return a Module that shares the `__dict__` of `module`, and so its modes and parameters."""
    function = Compiled(module, dynamic)
    call = function.__call__  # faster than calling the object
    is_refused = False

    class CompiledModule(type(module)):  # type: ignore[misc]
        compiled = staticmethod(function)

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_refused
            if not thread_state.grad_enabled and not is_refused:
                try:
                    return call(*args, **kwargs)
                except TraceError as error:
                    if thread_state.interpreter.is_tracing:  # the enclosing trace is refused
                        raise
                    is_refused = True
                    warnings.warn(f"The model runs eagerly. {error}", stacklevel=2)
            return module(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _compile_module, (module, dynamic)

    CompiledModule.__name__ = type(module).__name__
    compiled_module = object.__new__(CompiledModule)
    object.__setattr__(compiled_module, "__dict__", vars(module))
    return compiled_module
