"""Fused programs in the cases that random graphs seldom reach."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.compiler.differential import add_guard_page, assert_fusion_preserves_bits
from tinygrad_mlp.nn import functional as F


def test_fused_store_does_not_overwrite_a_broadcast_input():
    x = add_guard_page(tg.arange(1.0, 46).view(5, 9), at_end=True)
    expected = (x[0] * x + 1) * 2 + x

    def update():
        x.add_((x[0] * x + 1) * 2)
        return []

    assert_fusion_preserves_bits(update, [x])
    assert x.tolist() == expected.tolist()


def test_fused_scalars_keep_their_dtypes():
    count, x = tg.tensor(2**40 + 1), tg.ones(9)

    def update():
        count.add_(2)
        return [x * (count.double() - 2**40).sqrt().float()]

    assert "fused add float64" in str(assert_fusion_preserves_bits(update, [count]))
    assert count.item() == 2**40 + 3


def test_running_average_flushes_denormals():
    average, grad = tg.tensor([1.5e-38, -1.5e-38, 1.0] * 7), tg.zeros(21)
    assert_fusion_preserves_bits(lambda: [average.copy_(0.5 * average + grad)], [average])
    assert average.tolist() == [0, 0, 0.5] * 7


@pytest.mark.parametrize("size", [16, 37])
def test_normal_draws_need_no_host_call(size):
    compiled = assert_fusion_preserves_bits(lambda: [tg.randn(size)])
    tg.manual_seed(0)
    expected = tg.randn(size)
    tg.manual_seed(0)
    np.testing.assert_allclose(compiled()[0], expected, atol=2e-6)
    assert "NumPy" not in str(compiled)


@pytest.mark.parametrize("index", [0, 21, 36])
def test_vectorized_range_check_finds_an_invalid_element(index):
    compute_loss, probabilities = tg.compile(F.binary_cross_entropy), tg.full((37,), 0.5)
    assert compute_loss(probabilities, tg.ones(37)).item() == pytest.approx(np.log(2))
    probabilities[index] = 1.5
    with pytest.raises(RuntimeError, match=r"1\.5"):
        compute_loss(probabilities, tg.ones(37))
