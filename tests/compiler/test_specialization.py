"""Sequence kernels give the interpreter's bits and errors, next to guard pages and NaN gaps."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.compiler.differential import add_guard_page
from tinygrad_mlp import nn, optim
from tinygrad_mlp.kernels import instruction, native
from tinygrad_mlp.runtime import executable, hot_code
from tinygrad_mlp.runtime.program_cache import clear_program_cache
from tinygrad_mlp.runtime.specialization import find_overlapping_slots, install_sequence


def specialize_second_run(monkeypatch):
    """Compile sequences at once, in this process. Return the list of those installed later."""
    installed = []

    def record_sequence(bound, sequence, *arguments):
        installed.append(sequence)
        install_sequence(bound, sequence, *arguments)

    monkeypatch.setattr(hot_code, "HOT_CYCLES_PER_INSTRUCTION", 0)
    monkeypatch.setattr(hot_code, "MIN_HOT_RUN_COUNT", 2)
    monkeypatch.setattr(native, "are_kernels_cached", lambda *_: True)
    monkeypatch.setattr(executable, "install_sequence", record_sequence)
    clear_program_cache()
    return installed


@pytest.mark.parametrize(
    ("vector_bytes", "dtype", "batch_size"),
    [(16, tg.float32, 7), (32, tg.float32, 1), (64, tg.float32, 5), (32, tg.float64, 3)],
)
def test_training_is_bitwise_identical(monkeypatch, vector_bytes, dtype, batch_size):
    monkeypatch.setattr(instruction, "get_vector_bytes", lambda: vector_bytes)

    def train_model():
        tg.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).to(dtype)
        x, y = tg.randn(2 * batch_size, 3, dtype=dtype), tg.randn(2 * batch_size, 2, dtype=dtype)
        for tensor in (x, y):
            add_guard_page(tensor, at_end=True)
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        history = tg.fit(model, nn.MSELoss(), optimizer, x, y, epochs=3, batch_size=batch_size)
        tensors = [tensor for p in model.parameters() for tensor in (p.detach(), p.grad)]
        return history.train_loss, [tensor.numpy().tobytes() for tensor in tensors]

    expected = train_model()
    installed = specialize_second_run(monkeypatch)
    assert train_model() == expected
    assert installed


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_partial_vectors_stay_inside_their_tensors(monkeypatch, vector_bytes):
    monkeypatch.setattr(instruction, "get_vector_bytes", lambda: vector_bytes)
    installed = specialize_second_run(monkeypatch)
    sizes = (1, 2, 3, 7, 13, 15, 19)
    tensors = [add_guard_page(tg.arange(n, dtype=tg.float32), n != 2) for n in sizes]

    @tg.compile
    def double_tensors():
        for tensor in tensors:
            tensor += tensor
        return [tensor.sum() for tensor in tensors]

    for factor in (2, 4, 8):
        assert [x.item() for x in double_tensors()] == [factor * sum(range(n)) for n in sizes]
    assert installed


def test_failed_call_raises_its_own_error(monkeypatch):
    """Both gathers are inside a sequence, and a host call separates it from the next one."""
    installed = specialize_second_run(monkeypatch)
    short, long = tg.arange(3.0), tg.arange(5.0)
    compiled = tg.compile(lambda i, j: (short[i] + long[j]).cumsum(0)[i].neg())
    for _ in range(3):
        assert compiled(tg.tensor([1, 0]), tg.tensor([4, 3])).tolist() == [-8, -5]
    assert installed
    with pytest.raises(IndexError, match=r"index 3 .* size 3"):
        compiled(tg.tensor([3, 0]), tg.tensor([0, 0]))
    with pytest.raises(IndexError, match=r"index 7 .* size 5"):
        compiled(tg.tensor([0, 0]), tg.tensor([0, 7]))
    with pytest.raises(IndexError, match=r"index 2 .* size 2"):
        compiled(tg.tensor([2, 0]), tg.tensor([0, 0]))


def test_slots_inside_another_buffer_are_located():
    outer, other = np.zeros(10, np.float32), np.zeros(3)
    buffers = [outer[4:], other, outer[:4], outer]
    locations = find_overlapping_slots(buffers, [buffer.ctypes.data for buffer in buffers])
    assert locations == {0: (3, 16), 2: (3, 0)}
