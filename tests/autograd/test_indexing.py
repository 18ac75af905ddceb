"""`__getitem__` and `__setitem__`, against PyTorch."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_matches_pytorch, values
from tests.compiler.differential import assert_engine_agrees

# For a tensor of shape (3, 4, 5). `t` makes a tensor in the library under test.
KEYS = """
1; -1, 2; 0, 1, 2; ...; None; :, None, 1; ..., 1:4:2; 1:, :, -2; 2:1; (); t(1); :, t(2); np.int64(1)
[2, 0]; t([2, 0]); np.array([-1, 0]); :, [3, 1]; ..., [[0, 1], [4, 2]]; [0, 2], [1, 3]; []
[[0], [2]], [1, 3]; [0, 2], :, [1, 4]; :, [0, 2], [1, 4]; 1, :, [0, 4]; [0, 1], 2, [3, 4]
None, [1, 0]; :, [1, 2], None, [0, 3]; 1:, [1, 2], 1::2; [1, 2], ..., 0; t([1, 0]).int(); range(2)
t([True, False, True]); [True, False, True]; :, t(values(4, 5) > 0); t(values(3, 4, 5) > 0)
t(values(3, 4) > 0), 1; ..., values(5) > 0; t([True, False, True]), :, [0, 1]; t([False] * 3)
"""
parametrize_keys = pytest.mark.parametrize(
    "text", [text for line in KEYS.strip().splitlines() for text in line.split("; ")]
)


def parse_key(lib, text):
    return eval(f"np.s_[{text}]", {"np": np, "t": lib.tensor, "values": values})


@parametrize_keys
def test_reading_matches_pytorch(torch, text):
    assert_matches_pytorch(
        torch, lambda lib, x: x[parse_key(lib, text)] ** 2, values(3, 4, 5), order=2
    )


@parametrize_keys
@pytest.mark.parametrize("order", [0, 1], ids=["untracked", "tracked"])
@pytest.mark.parametrize("source", ["number", "0-d", "row", "whole"])
def test_writing_matches_pytorch(torch, text, source, order):
    shape = torch.zeros(3, 4, 5)[parse_key(torch, text)].shape
    shape = {"whole": shape, "row": shape[-1:]}.get(source, ())

    def write(lib, x, new):
        x = x * 1
        x[parse_key(lib, text)] = 2.5 if source == "number" else new
        return x

    assert_matches_pytorch(torch, write, values(3, 4, 5), values(*shape, seed=1), order=order)


def test_slices_share_memory_and_lists_copy():
    x = tg.zeros(3)
    x[1:].add_(1)
    x[[0]].add_(5)
    assert x.tolist() == [0, 1, 1]


def test_a_tracked_value_written_into_zeros_stays_differentiable():
    x = tg.tensor([2.0, 3.0], requires_grad=True)
    out = tg.zeros(2, 2)
    out[0], out[1, 1] = x * x, x[0]
    out.sum().backward()
    assert x.grad.tolist() == [5, 6]


VIEW_WRITES = """
h[:, 0] += y; h[0] *= y; h[0][1] = y[0]; h[1, 1] /= y[1]; h.T[0] = y; h[1:, :2].T.mul_(y[:2])
h.view(-1).tanh_(); h.diagonal().add_(y); h[:, 0].copy_(y); h[None].squeeze(0)[2].exp_()
h.narrow(1, 1, 1).T.sub_(y); h[0].zero_(); h.T.diagonal(1).mul_(y[1:]); row.mul_(y).mul_(3)
"""


@pytest.mark.parametrize("start", ["x * 1", "x.detach() * 1"])
@pytest.mark.parametrize("line", VIEW_WRITES.strip().replace("; ", "\n").splitlines())
def test_a_write_through_a_view_is_differentiated(torch, line, start):
    body = f"h = {start}; row = h[0]; {line}; return h * x, row * y"
    exec(f"def write(lib, x, y): {body}", names := {"__name__": __name__})
    write = names["write"]
    assert_matches_pytorch(torch, write, values(3, 3), values(3), order=2)
    leaves = [tg.randn(shape, requires_grad=True) for shape in ((3, 3), (3,))]

    def compute_gradients():
        total = sum(out.sum() for out in write(tg, *leaves))
        return [total, *tg.autograd.grad(total, leaves)]

    assert_engine_agrees(compute_gradients)


def test_a_write_through_a_view_that_cannot_be_recorded_changes_nothing():
    leaf = tg.ones(2, 2, requires_grad=True)
    out = leaf * 1
    with tg.no_grad():
        unrecorded = out[0]
    for view, message in (
        (leaf[0], "leaf"),
        (unrecorded, "no_grad"),
        (out[0].expand(2, 2), "expand"),
    ):
        with pytest.raises(RuntimeError, match=message):
            view.mul_(leaf[1] * 2)
    assert leaf.tolist() == out.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("index", [3, [0, 3], (0, 0), [0.5], [True, False]])
def test_a_bad_index_is_an_index_error(index):
    with pytest.raises(IndexError):
        tg.ones(3)[index]
    with pytest.raises(IndexError):
        tg.ones(3)[index] = 0


@pytest.mark.parametrize("index", [slice(2), [0, 1]])
def test_shape_mismatch_raises_and_leaves_the_tensor_unchanged(index):
    x = tg.zeros(3)
    with pytest.raises(RuntimeError, match=r"\(3,\)"):
        x[index] = tg.ones(3)
    assert x.tolist() == [0, 0, 0]


def test_indexing_a_scalar_suggests_item():
    with pytest.raises(IndexError, match=r"\.item\(\)"):
        tg.tensor(0.5).data[0]
