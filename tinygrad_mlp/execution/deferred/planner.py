"""Counts the flushes of each path, and compiles a plan for those that recur."""

from collections import Counter, defaultdict
from typing import Any

from ...errors import TraceError, get_user_source_location
from . import policy
from .buffers import BufferPool
from .segment import Segment
lazy from .padded_plan import PaddedPlan, get_padding_key
lazy from .plan import Plan

NOT_YET_RECURRED = "the sequence of calls had not yet recurred often enough"


class Planner:
    """One thread's plans, which share `pool`.

    Attributes:
        refusal_count: the flushes that `policy.MAX_PLAN_COUNT` has left without a plan.
    """

    def __init__(self, pool: BufferPool) -> None:
        self._pool, self._plan_count, self.refusal_count = pool, 0, 0
        self._padded_plans: dict[Any, Any] = {}
        self._row_counts: dict[Any, Counter[int]] = defaultdict(Counter)

    def make_plan(self, segment: Segment, key: Any) -> Plan | str:
        """A plan, or the reason why there is none. `key` holds the last arguments of Plan."""
        call, first = segment.call, segment.first_call
        if segment.read_count >= policy.MAX_READ_COUNT and key[1] is not None:
            return "values were read many times between a forward and its backward pass"
        call.flush_counts[key] += 1
        count = call.flush_counts[key]
        is_hot = segment.values or any(not isinstance(plan, str) for plan in call.plans.values())
        # The skipped occurrences of the first call presumably took this path equally often.
        estimate = count * (1 + first.skipped_count / max(first.start_count, 1))
        is_hot = is_hot or estimate > policy.COMPILE_THRESHOLD
        if is_hot and count > policy.CONTINUATION_THRESHOLD:
            return self._compile_plan(Plan, segment, key, call.plans, key)
        row_count, padding_key = get_padding_key(call)
        if padding_key is None:
            return NOT_YET_RECURRED
        if (plan := self._padded_plans.get(padding_key := (padding_key, key))) is None:
            (counts := self._row_counts[padding_key])[row_count] += 1
            if len(counts) < 2 or counts.total() <= policy.PADDING_THRESHOLD:
                return NOT_YET_RECURRED
            plan = self._compile_plan(PaddedPlan, segment, key, self._padded_plans, padding_key)
        if isinstance(plan, str):
            return plan
        call.plans[key] = plan.bind(segment)
        return call.plans[key]

    def _compile_plan(
        self, plan_type: Any, segment: Segment, key: Any, cache: dict[Any, Any], cache_key: Any
    ) -> Any:
        if self._plan_count >= policy.MAX_PLAN_COUNT:
            self.refusal_count += 1
            return f"the limit of {policy.MAX_PLAN_COUNT} programs was reached"
        try:
            cache[cache_key] = plan_type(segment, self._pool, *key)
            self._plan_count += 1
        except TraceError as error:
            file, line = get_user_source_location()
            cache[cache_key] = f"{file}, line {line}: {error}"
        except Exception as error:  # if the data is the cause, the replay raises it
            if plan_type is not Plan:  # or an integer was mistaken for the row count
                return cache.setdefault(cache_key, f"with another row count, {error}")
            segment.call.flush_counts[key] = -policy.COMPILE_THRESHOLD
            return "an op raised an error"
        return cache[cache_key]
