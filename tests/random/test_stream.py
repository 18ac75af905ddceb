"""The same seed gives PyTorch's numbers."""

import copy
import pickle
import threading

import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_tensors_close
from tinygrad_mlp.random import use_generator

EXACT = {
    "rand": lambda lib: lib.rand(700),
    "rand float64": lambda lib: lib.rand(3, 5, dtype=lib.float64),
    "rand 0-d": lambda lib: lib.rand(()),
    "uniform_": lambda lib: lib.zeros(200).uniform_(-0.3, 0.77),
    "randint": lambda lib: lib.randint(-3, 10, (4, 5)),
    "randint wide": lambda lib: lib.randint(2**30, (5,)),
    "randint huge": lambda lib: lib.randint(2**40, (5,)),
    "randperm": lambda lib: lib.randperm(50),
    "randperm of one": lambda lib: lib.randperm(1),
}
APPROXIMATE = {
    "uniform_ float64": lambda lib: lib.zeros(20).double().uniform_(-0.3, 0.77),
    "randn few": lambda lib: lib.randn(3),
    "randn blocks": lambda lib: lib.randn(4, 8),
    "randn ragged": lambda lib: lib.randn(37),
    "randn float64": lambda lib: lib.randn(37, dtype=lib.float64),
    "normal_ few": lambda lib: lib.zeros(5).normal_(1, 0.5),
    "normal_": lambda lib: lib.zeros(40).normal_(1, 0.5),
}


@pytest.mark.parametrize("seed", [0, 42, 2**32 + 5, -1])
@pytest.mark.parametrize("name", EXACT | APPROXIMATE)
def test_samples_and_next_state_match_pytorch(torch, name, seed):
    draw, tolerance = (EXACT | APPROXIMATE)[name], 0 if name in EXACT else None
    tg.manual_seed(seed)
    torch.manual_seed(seed)
    for _ in range(3):
        assert_tensors_close(draw(tg), draw(torch), tolerance, tolerance)
    assert_tensors_close(tg.rand(2), torch.rand(2), 0, 0)


def test_explicit_generator_does_not_advance_the_default():
    samples = tg.rand(2, generator=tg.Generator().manual_seed(0))
    assert samples.tolist() == tg.rand(2).tolist() == pytest.approx([0.4962566, 0.7682218])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))])
def test_a_copied_generator_continues_the_stream(duplicate):
    generator = tg.Generator().manual_seed(1)
    tg.randn(1, generator=generator)
    copied = duplicate(generator)
    assert tg.randn(3, generator=copied).tolist() == tg.randn(3, generator=generator).tolist()


def test_use_generator_is_local_to_the_thread_and_block():
    expected, other_thread = tg.rand(2).tolist(), []
    tg.manual_seed(0)
    with use_generator(tg.Generator().manual_seed(9)):
        inside = tg.rand(1).item()
        thread = threading.Thread(target=lambda: other_thread.append(tg.rand(1).item()))
        thread.start()
        thread.join()
    assert [*other_thread, tg.rand(1).item()] == expected
    assert inside == tg.rand(1, generator=tg.Generator().manual_seed(9)).item()
