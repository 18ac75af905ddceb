"""Sizes reach op options from `Tensor.shape`, so a subclass of `int` can represent a batch size."""

import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.core import Interpreter


class SymbolicSize(int):
    def __mul__(self, other):
        return SymbolicSize(int(self) * int(other))

    __rmul__ = __mul__


class ArgumentRecorder(Interpreter):
    """Records the scalar inputs and the `shape` option of each op."""

    def __init__(self):
        self.arguments = []

    def apply(self, op, inputs, options):
        assert type(options.get("shape", ())) is tuple
        self.arguments += [*inputs, *options.get("shape", ())]
        return super().apply(op, inputs, options)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean(),
        lambda x: x.flatten(),
        lambda x: x.unsqueeze(0),
        lambda x: x.squeeze(),
        lambda x: x.reshape(x.size(0), -1),
        lambda x: x.reshape(x.numel()),
        lambda x: x.expand(2, -1, -1),
        lambda x: x.new_zeros(x.shape),
        lambda x: x @ tg.ones(3),
        tg.ones_like,
    ],
)
def test_a_symbolic_size_reaches_the_ops(function):
    x = tg.ones(5, 3)
    x.shape = tg.Size((SymbolicSize(5), 3))
    recorder = ArgumentRecorder()
    with recorder:
        function(x)
    assert SymbolicSize in map(type, recorder.arguments)
