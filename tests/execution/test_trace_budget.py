"""A compiled function whose calls keep needing new traces runs them as ordinary code."""

import pytest

import tinygrad_mlp as tg


def test_signatures_that_never_recur_are_not_traced():
    scale = tg.compile(lambda x, factor: x * factor)
    assert [scale(tg.ones(1), factor).item() for factor in range(300)] == list(range(300))
    assert (scale.traces, scale.untraced_calls) == (3, 297)


def test_recurring_signature_is_traced():
    scale = tg.compile(lambda x, factor: x * factor)
    for factor in [1, 2, 3] + [4] * 150:
        assert scale(tg.ones(1), factor).item() == factor
    assert (scale.traces, scale.untraced_calls) == (4, 100)


def test_replays_repay_traces():
    scale = tg.compile(lambda x, factor: x * factor)
    for factor in range(40):
        for _ in range(101):
            scale(tg.ones(1), factor)
    assert (scale.traces, scale.untraced_calls) == (40, 0)


def test_variants_in_use_are_not_evicted():
    scale, x = tg.compile(lambda x, factor: x * factor), tg.ones(1)
    for call_index in range(33 * 250):
        scale(x, call_index % 33)
    assert scale.traces == 32


def test_state_that_changes_at_each_call_is_not_traced_each_time():
    factor = 0
    scale = tg.compile(lambda x: x * factor)
    for factor in range(300):
        assert scale(tg.ones(1)).item() == factor
    assert scale.traces == 8


def test_untraced_call_returns_detached_copies():
    weight, total = tg.ones(1, requires_grad=True), tg.zeros(1)

    @tg.compile
    def step(factor):
        (loss := (weight * factor).sum()).backward()
        return {"loss": loss, "total": total.add_(1)}

    results = [step(factor) for factor in range(10)]
    assert step.untraced_calls
    assert [result["loss"].numpy() for result in results] == list(range(10))
    assert [result["total"].item() for result in results] == list(range(1, 11))


def test_untraceable_signature_that_has_run_keeps_running():
    read = tg.compile(lambda x, index: x.item() if index == 9 else x)
    with pytest.raises(tg.TraceError):
        read(tg.ones(1), 9)
    for index in range(3):
        read(tg.ones(1), index)
    assert [read(tg.ones(1), 9) for _ in range(250)] == [1.0] * 250
