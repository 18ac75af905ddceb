"""Memory use does not grow with the length of a run, and an oversized batch raises."""

import gc
import tracemalloc

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim
from tinygrad_mlp.runtime import program_cache


def train_network(width, x, **options):
    model = nn.Sequential(nn.Linear(x.shape[1], width), nn.Tanh(), nn.Linear(width, 1))
    optimizer = optim.SGD(model.parameters(), lr=1e-3)
    return tg.fit(model, nn.MSELoss(), optimizer, x, x[:, :1], compile=True, **options)


@pytest.fixture
def get_traced_memory():
    """A function that returns the current and the peak number of allocated bytes."""
    train_network(3, tg.rand(50_000, 2), epochs=1, batch_size=500)  # loads the kernels
    tracemalloc.start()
    yield lambda: (gc.collect(), tracemalloc.get_traced_memory())[1]
    tracemalloc.stop()


def test_peak_memory_is_bounded_over_a_million_steps(get_traced_memory):
    x = np.random.default_rng(0).random((50_000, 40))  # 16 MB, to be converted to float32
    train_network(4, x, epochs=20, batch_size=1)
    assert get_traced_memory()[1] < x.nbytes + 2e6


def test_peak_memory_does_not_grow_with_validation_rows(get_traced_memory):
    x = np.broadcast_to(np.float32(1), (200_000, 2))  # one activation of all rows takes 51 MB
    train_network(64, x[:8], epochs=1, validation=(x, x[:, :1]))
    assert get_traced_memory()[1] < 10e6


def test_retained_memory_is_bounded_over_many_topologies(get_traced_memory, monkeypatch):
    monkeypatch.setattr(program_cache, "MAX_ENTRY_COUNT", 3)
    x, byte_counts = tg.rand(8, 2), []
    for widths in (range(2, 8), range(8, 28)):
        for width in widths:
            train_network(width, x, epochs=1)
        byte_counts.append(get_traced_memory()[0])
    assert (
        byte_counts[1] - byte_counts[0] < 20 * 15_000
    )  # the caches of shapes, which are bounded too


def test_memory_error_suggests_batch_size():
    x = np.broadcast_to(np.float32(1), (10**7, 1))
    with pytest.raises(MemoryError, match="batch_size"):
        train_network(2 * 10**7, x)
