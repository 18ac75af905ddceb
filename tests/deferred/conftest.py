import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.execution.deferred import policy


@pytest.fixture
def low_thresholds(monkeypatch):
    """Compile a sequence as soon as it recurs."""
    for name in ("COMPILE_THRESHOLD", "CONTINUATION_THRESHOLD", "LOAD_THRESHOLD"):
        monkeypatch.setattr(policy, name, 0)
    monkeypatch.setattr(policy, "FLUSH_COST_IN_OPS", -1000)
    monkeypatch.setattr(policy, "SAVE_COST_IN_OPS", -1000)
    monkeypatch.setattr(policy, "MAX_PLAN_COUNT", 10_000)
    tg.explain_deferred_execution(reset=True)
