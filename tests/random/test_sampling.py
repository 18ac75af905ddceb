"""The samplers give PyTorch's numbers, and the same generator state afterwards."""

import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_tensors_close
from tests.compiler.differential import assert_engine_agrees

RANDOM_OPS = {
    "multinomial": lambda lib, p: lib.multinomial(p, 1, replacement=True),
    "multinomial of several": lambda lib, p: lib.multinomial(p, 3),
    "multinomial with replacement": lambda lib, p: lib.multinomial(p, 40, True),
    "multinomial of a vector": lambda lib, p: p[0].multinomial(9, True),
    "bernoulli": lambda lib, p: lib.bernoulli(p),
    "bernoulli into another dtype": lambda lib, p: lib.zeros(p.shape).long().bernoulli_(p),
    "bernoulli_": lambda lib, p: p.clone().bernoulli_(0.3),
    "exponential_": lambda lib, p: p.clone().exponential_(2),
    "normal": lambda lib, p: lib.normal(p, p[0]),
    "normal around a number": lambda lib, p: lib.normal(2.0, p),
    "normal of a size": lambda lib, p: lib.normal(2, 3, size=p.shape),
    "randn_like": lambda lib, p: lib.randn_like(p),
    "rand_like": lambda lib, p: lib.rand_like(p),
    "rand_like, transposed": lambda lib, p: lib.rand_like(p.T),
    "randn_like, transposed": lambda lib, p: lib.randn_like(p.T),
    "uniform_, transposed": lambda lib, p: p.clone().T.uniform_(),
    "normal_, a slice": lambda lib, p: p.clone()[:, 1:].normal_(),
    "randn_like, a slice": lambda lib, p: lib.randn_like(p[:, 1:]),
    "random_, transposed": lambda lib, p: p.clone().T.random_(9),
    "exponential_, transposed": lambda lib, p: p.clone().T.exponential_(),
    "randint_like": lambda lib, p: lib.randint_like(p, 2, 9),
    "random_": lambda lib, p: p.clone().random_(5),
    "random_ of any float": lambda lib, p: p.clone().random_(),
    "random_ of any int64": lambda lib, p: p.long().random_(),
    "random_ of any int32": lambda lib, p: p.int().random_(),
    "random_ of any byte": lambda lib, p: p.byte().random_(),
    **{
        f"randint below {high}": lambda lib, p, high=high: lib.randint(-3, high, p.shape)
        for high in (2**28 - 4, 2**28, 2**32, 2**62)
    },
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(2, 5), (7, 11), (600, 500)], ids=str)
@pytest.mark.parametrize("name", RANDOM_OPS)
def test_samples_and_next_state_match_pytorch(torch, name, shape, dtype):
    results = []
    for lib in (tg, torch):
        lib.manual_seed(3)
        p = lib.rand(shape, dtype=getattr(lib, dtype))
        results.append((RANDOM_OPS[name](lib, p), lib.rand(2)))
    for actual, expected in zip(*results):
        assert_tensors_close(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", RANDOM_OPS)
def test_compiled_samples_match_eager(name):
    assert_engine_agrees(lambda p: [RANDOM_OPS[name](tg, p)], tg.rand(4, 5))


@pytest.mark.parametrize("sample_count", [0, 3, 624, 700])
def test_a_state_resumes_the_stream_in_either_library(torch, sample_count):
    for source, target in ((tg, tg), (tg, torch), (torch, tg)):
        source.manual_seed(5)
        source.rand(sample_count), source.randn(sample_count % 2)
        state = source.get_rng_state()
        expected = source.randn(3), source.rand(700)
        target.manual_seed(6)
        target.set_rng_state(target.tensor(state.numpy()))
        assert target.initial_seed() == 5
        assert_tensors_close(target.randn(3), expected[0])
        assert_tensors_close(target.rand(700), expected[1])
