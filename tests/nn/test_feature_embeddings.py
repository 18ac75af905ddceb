"""The embeddings of a table's columns, against their formulas in NumPy."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import nn


def test_periodic_embedding_matches_its_formula():
    tg.manual_seed(0)
    layer, x = nn.PeriodicEmbedding(3, 2, num_frequencies=4), tg.randn(5, 3)
    frequency, phase, weight = (param.detach().numpy() for param in layer.parameters())
    cosines = np.cos(x.numpy()[:, :, None] * frequency[..., 0] + phase[..., 0])
    expected = np.einsum("bfk,fdk->bfd", cosines, weight)
    np.testing.assert_allclose(layer(x).detach().numpy(), expected, atol=1e-6)
    with pytest.raises(RuntimeError, match=r"shape \(batch, 3\), not \(5, 1\)"):
        layer(x[:, :1])


def test_each_category_and_each_unknown_index_has_its_own_vector():
    layer = nn.CategoricalEmbedding([2, 3], 1)
    layer.weight.data.copy_(tg.arange(7.0)[:, None])
    output = layer(tg.tensor([[-1, -1], [0, 0], [1, 2]]))
    assert output.squeeze(2).tolist() == [[0, 3], [1, 4], [2, 6]]


@pytest.mark.parametrize("indices", [[2, 0], [0, -2]])
def test_index_of_another_feature_is_rejected(indices):
    with pytest.raises(IndexError, match=r"below -1 or reaches \[2, 3\]"):
        nn.CategoricalEmbedding([2, 3], 1)(tg.tensor([indices]))
