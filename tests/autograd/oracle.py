"""Running the same code in this library and in PyTorch, and comparing the results."""

import numpy as np

import tinygrad_mlp as tg


def values(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def assert_tensors_close(actual, expected, rtol=None, atol=None):
    """The same dtype, shape and values, to the dtype's rounding."""
    assert (str(actual.dtype), tuple(actual.shape)) == (str(expected.dtype), tuple(expected.shape))
    rounding = 1e-11 if actual.dtype is tg.float64 else 2e-6
    np.testing.assert_allclose(
        actual.detach().numpy(),
        expected.detach().numpy(),
        rtol=rounding if rtol is None else rtol,
        atol=rounding if atol is None else atol,
    )


def assert_matches_pytorch(torch, function, *arrays, order=1, tolerance=None):
    """`function(library, *tensors)` gives the same results, and derivatives up to `order`."""
    actual, expected = (_compute_results(lib, function, arrays, order) for lib in (tg, torch))
    for pair in zip(actual, expected, strict=True):
        assert_tensors_close(*pair, tolerance, tolerance)


def _compute_results(lib, function, arrays, order):
    inputs = [lib.tensor(a, requires_grad=order > 0 and a.dtype.kind == "f") for a in arrays]
    variables = [tensor for tensor in inputs if tensor.requires_grad]
    lib.manual_seed(0)
    outs = function(lib, *inputs)
    outs = list(outs) if isinstance(outs, tuple) else [outs]
    results = list(outs)
    for _ in range(order):
        # The sum of zeros keeps every variable in the graph, so a missing gradient counts as 0.
        total = sum(tensor.masked_fill(tensor == tensor, 0).sum() for tensor in variables)
        for out in outs:
            total = total + (out * lib.tensor(values(*out.shape), dtype=total.dtype)).sum()
        outs = lib.autograd.grad(total, variables, create_graph=True)
        results += outs
    return results
