"""Decides whether `compile` traces a call. Every decision is by counts, so that seeds reproduce."""

from collections import Counter
from collections.abc import Hashable

TRACE_COST = 100  # a trace takes about as long as this many eager calls
INITIAL_TRACE_COUNT = 3  # such as training, a shorter last batch and evaluation
MAX_CREDIT = 8 * TRACE_COST
MIN_IDLE_CALL_COUNT = 8 * TRACE_COST  # a variant that ran more recently is not evicted
MAX_MISSED_KEY_COUNT = 4096


class TraceBudget:
    """Limits the time of tracing to about that of the calls that it could replace.

    Attributes:
        call_count: the calls so far, which the caller increments.
        untraced_call_count: how many of them were not allowed a trace.
    """

    def __init__(self) -> None:
        self.call_count = self.untraced_call_count = 0
        self._charged_count = -INITIAL_TRACE_COUNT * TRACE_COST  # replays that traces have used up
        self._miss_counts: Counter[int] = Counter()  # by hash, to keep no argument alive

    def _get_credit(self) -> int:
        return self.call_count - self.untraced_call_count - self._charged_count

    def allows_trace(self, key: Hashable, trace_count: int = 1) -> bool:
        """Return whether replays have repaid the earlier traces, or `key` keeps recurring."""
        return max(self._get_credit(), self.get_miss_count(key)) >= trace_count * TRACE_COST

    def charge_trace(self, key: Hashable, trace_count: int = 1) -> None:
        credit, cost = self._get_credit(), trace_count * TRACE_COST
        self._charged_count += credit - max(min(credit, MAX_CREDIT) - cost, 0)
        self._miss_counts.pop(hash(key), None)

    def get_miss_count(self, key: Hashable) -> int:
        return self._miss_counts[hash(key)]

    def record_miss(self, *keys: Hashable) -> None:
        if len(self._miss_counts) >= MAX_MISSED_KEY_COUNT:
            self._miss_counts.clear()
        self._miss_counts.update(map(hash, keys))
        self.untraced_call_count += 1
