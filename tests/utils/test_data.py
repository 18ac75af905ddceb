"""Data loaders give PyTorch's batches, and consume the same random numbers."""

from collections import namedtuple

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.utils import data

Pair = namedtuple("Pair", "left right")
LOADERS = [
    "DataLoader(rows)",
    "DataLoader(rows, 4, shuffle=True)",
    "DataLoader(rows, 4, True, drop_last=True, generator=generator)",
    "DataLoader(rows, 4, drop_last=True)",
    "DataLoader(rows, 4, shuffle=True, drop_last=True)",
    "DataLoader(rows, 20, shuffle=True)",
    "DataLoader(rows, 4, sampler=RandomSampler(rows, True, 9))",
    "DataLoader(rows, 4, sampler=RandomSampler(rows, num_samples=6))",
    "DataLoader(TensorDataset(lib.rand(3, 7).T, lib.arange(14)[::2]), 3, shuffle=True)",
    "DataLoader([1, 2.5, 0.5, 3], 2)",
    "DataLoader(rows, None, shuffle=True)",
    "DataLoader(rows + rows, 5, shuffle=True)",
    "DataLoader(random_split(rows, [7, 4])[0], 3, shuffle=True)",
    "DataLoader(random_split(Subset(rows, range(1, 10)), [0.5, 0.3, 0.2], generator)[1], 2, True)",
    "DataLoader(Subset(rows, lib.tensor([4, 1, -1])), 2)",
    "DataLoader(rows, 4, sampler=RandomSampler(rows, True, 37))",
    "DataLoader(rows, 4, sampler=RandomSampler(rows, num_samples=25, generator=generator))",
    "DataLoader(rows, 2, sampler=SubsetRandomSampler(np.array([5, 2, 8])))",
    "DataLoader(rows, 4, sampler=WeightedRandomSampler(np.arange(11), 9))",
    "DataLoader(rows, 4, sampler=WeightedRandomSampler(list(range(11)), 5, False))",
    "DataLoader(rows, batch_sampler=[[3, 1], [0]])",
    "DataLoader(rows, 3, collate_fn=len)",
    "DataLoader(Doubled(*rows.tensors), 4, shuffle=True)",
    "DataLoader(rows.tensors[0], 4, shuffle=True)",
    "DataLoader(np.arange(10.0).reshape(5, 2), 2, shuffle=True)",
    "DataLoader(mixed, 2, shuffle=True)",
    "DataLoader(mixed, None)",
    "DataLoader(Stream(), 2)",
]


@pytest.mark.parametrize("loader", LOADERS)
def test_two_epochs_match_pytorch(torch, loader):
    def format_epochs(lib):
        class Doubled(lib.utils.data.TensorDataset):
            def __getitem__(self, index):
                return self.tensors[0][index] * 2

        class Stream(lib.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(5))

            def __len__(self):
                return 5

        lib.manual_seed(3)
        rows = lib.utils.data.TensorDataset(lib.rand(11, 2), lib.arange(11))
        mixed = [
            {"a": (n, n / 2, str(n)), "b": Pair(np.float32(n), np.ones(2, "int32")), "c": [n > 1]}
            for n in range(3)
        ]
        generator = lib.Generator().manual_seed(1)
        data_loader = eval(loader, {**vars(lib.utils.data), **locals(), "np": np})
        epochs = [list(data_loader), next(iter(data_loader)), list(data_loader)]
        return repr(
            (
                epochs,
                len(data_loader),
                data_loader.batch_size,
                lib.rand(1),
                lib.rand(1, generator=generator),
            )
        )

    assert format_epochs(tg) == format_epochs(torch)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_frozendict_examples_match_pytorch(torch, batch_size):
    examples = [frozendict(x=np.float32(index)) for index in range(2)]
    actual, expected = (
        list(lib.utils.data.DataLoader(examples, batch_size)) for lib in (tg, torch)
    )
    assert repr(actual) == repr(expected)


@pytest.mark.parametrize("name", ["DataLoader", "Dataset", "IterableDataset", "Sampler"])
def test_classes_accept_type_argument(name):
    assert getattr(data, name)[int].__origin__ is getattr(data, name)


def test_batch_is_a_differentiable_copy():
    x, w = tg.zeros(4), tg.ones(4, requires_grad=True)
    for batch, differentiable_batch in data.DataLoader(data.TensorDataset(x, w), 2):
        batch += 1
        differentiable_batch.sum().backward()
    assert (x.tolist(), w.grad.tolist()) == ([0] * 4, [1] * 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("TensorDataset(tg.ones(3), tg.ones(2))", r"\[3, 2\] rows"),
        ("TensorDataset(np.ones(3))", "takes tensors"),
        ("random_split(range(10), [5, 4])", "add up to"),
        ("random_split(range(10), [11, -1])", "add up to"),
        ("DataLoader([1], 0)", "batch_size must be"),
        ("DataLoader([1], 2.0)", "batch_size must be"),
        ("DataLoader([], shuffle=True)", "empty"),
        ("DataLoader([1], shuffle=True, sampler=[0])", "shuffle and sampler"),
        ("list(DataLoader([tg.ones(1), tg.ones(2)], 2))", "one shape"),
        ("list(DataLoader([None]))", "NoneType"),
    ],
)
def test_invalid_usage_is_reported(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        eval(call, {**vars(data), "tg": tg, "np": np})
