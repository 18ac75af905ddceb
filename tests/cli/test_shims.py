"""The replacements for torchvision and TensorBoard. Downloads use only a local server."""

import functools
import gzip
import hashlib
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

import tinygrad_mlp as tg
from bench.mnist_tutorial import TUTORIAL, write_idx_files
from tinygrad_mlp.cli.shims import datasets, transforms
from tinygrad_mlp.cli.shims.tensorboard import SummaryWriter
from tinygrad_mlp.utils.data import DataLoader, Subset


@pytest.fixture
def root(tmp_path):
    write_idx_files(tmp_path / "MNIST" / "raw", 192)
    return tmp_path


def read_pixels(root):
    content = (root / "MNIST/raw/train-images-idx3-ubyte").read_bytes()
    return np.frombuffer(content[16:], np.uint8).reshape(-1, 1, 28, 28)


NORMALIZE = transforms.Normalize((0.5,), (0.25,))


@pytest.mark.parametrize(
    "steps",
    [
        [transforms.ToTensor(), NORMALIZE],
        [transforms.ToImage(), transforms.ToDtype(tg.float32, scale=True), NORMALIZE],
        [transforms.ToTensor(), transforms.Lambda(lambda x: x.view(1, 28, 28)), NORMALIZE],
        [transforms.Lambda(np.array), transforms.ToTensor(), NORMALIZE],
    ],
)
def test_batches_and_examples_are_normalized(root, steps):
    pytest.importorskip("PIL")
    dataset = datasets.MNIST(root, transform=transforms.Compose(steps))
    images, labels = next(iter(DataLoader(Subset(dataset, [5, 2]), batch_size=2)))
    np.testing.assert_allclose(images, read_pixels(root)[[5, 2]] / 255 * 4 - 2, atol=1e-6)
    assert (images.dtype, labels.dtype) == (tg.float32, tg.int64)
    assert dataset[2][0].equal(images[1]) and dataset[2][1] == labels[1]


def test_known_transforms_are_not_called_per_example(root, monkeypatch):
    monkeypatch.delattr(transforms.ToImage, "__call__")
    assert len(list(DataLoader(datasets.MNIST(root, transform=transforms.ToTensor()), 64))) == 3


def test_tutorial_matches_pytorch(root, torch):
    pytest.importorskip("torchvision")
    (script := root / "tutorial.py").write_text(TUTORIAL)
    actual, expected = (
        subprocess.check_output([sys.executable, *launcher, script, root, "2"]).split()[1:]
        for launcher in (["-m", "tinygrad_mlp", "run"], [])
    )
    np.testing.assert_allclose(np.float64(actual), np.float64(expected), rtol=1e-4)


def test_missing_and_truncated_files_are_reported(root):
    with pytest.raises(RuntimeError, match=r"not found.*FashionMNIST"):
        datasets.FashionMNIST(root)
    path = root / "MNIST/raw/train-images-idx3-ubyte"
    for length in (1000, 3):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(RuntimeError, match="truncated"):
            datasets.MNIST(root)


def test_download_verifies_checksums(root, monkeypatch):
    directory, resources = root / "MNIST" / "raw", []
    for path in sorted(directory.iterdir()):
        path.with_suffix(".gz").write_bytes(content := gzip.compress(path.read_bytes()))
        resources.append((f"{path.name}.gz", hashlib.md5(content).hexdigest()))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=directory)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"{url}absent/", url])
        threading.Thread(target=server.serve_forever).start()
        try:
            with pytest.raises(RuntimeError, match=r"404.*checksum"):
                datasets.MNIST(root / "copy", download=True)
            assert not (root / "copy").exists()
            monkeypatch.setattr(datasets.MNIST, "resources", resources)
            dataset = datasets.MNIST(root / "copy", download=True)
        finally:
            server.shutdown()
    np.testing.assert_array_equal(dataset.data, read_pixels(root)[:, 0])
    assert len(datasets.MNIST(root / "copy", train=False, download=True)) == 32  # with no server


def test_summary_writer_accepts_tensors(tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    weight = tg.tensor([1.0, 2.0], requires_grad=True)
    with SummaryWriter(log_dir=tmp_path) as writer:
        writer.add_scalar("loss", weight.sum(), global_step=tg.tensor(7))
        writer.add_histogram("weight", weight)
    content, events = next(tmp_path.iterdir()).read_bytes(), []
    while content:  # a record is a length, a checksum, an event and a checksum
        length = int.from_bytes(content[:8], "little")
        events.append(event_pb2.Event.FromString(content[12 : 12 + length]))
        content = content[16 + length :]
    assert (events[1].step, events[1].summary.value[0].simple_value) == (7, 3)
    assert events[2].summary.value[0].histo.sum == 3
