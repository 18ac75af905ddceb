"""`torchvision.datasets.MNIST` and `FashionMNIST`, with torchvision's directory layout."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
lazy import gzip
lazy import hashlib
lazy import http.client
lazy import urllib.request
lazy import zlib

import numpy as np
lazy from PIL import Image

from ...autograd import Tensor
from ...core import wrap_array
from ...errors import require_module
from ...serialization import write_atomically
from ...utils.data import Dataset, default_collate
from .transforms import Compose, split_transform

DOWNLOAD_TIMEOUT_SECONDS = 60
MAX_DOWNLOAD_BYTES = 2**26  # the largest file has 26 MB
_FILENAMES = [
    f"{split}-{part}-ubyte.gz"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
]
_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class MNIST(Dataset):
    """Handwritten digits, from the IDX files in `root`/MNIST/raw, which may be gzipped.

    `train` selects the split. `transform` applies to an image and `target_transform` to a label.
    With `download`, a missing file is fetched from `mirrors` and checked against `resources`.
    """

    mirrors: Sequence[str] = ("https://ossci-datasets.s3.amazonaws.com/mnist/",)
    resources: Sequence[tuple[str, str]] = tuple(zip(_FILENAMES, (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873", "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3", "ec29112dd5afa0611ce80d1b7f02629c",
    )))  # fmt: skip
    classes: Sequence[str] = [f"{digit} - {name}" for digit, name in enumerate(_DIGIT_NAMES)]

    def __init__(
        self,
        root: str | os.PathLike[str],
        train: bool = True,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        download: bool = False,
    ) -> None:
        self.root, self.train = os.path.expanduser(root), train
        self.transform, self.target_transform = transform, target_transform
        self.raw_folder = os.path.join(self.root, type(self).__name__, "raw")
        self.class_to_idx = {name: index for index, name in enumerate(self.classes)}
        for filename, checksum in self.resources if download else ():
            if not _find_file(path := Path(self.raw_folder, filename)):
                _download_file([mirror + filename for mirror in self.mirrors], path, checksum)
        image_name, label_name = _FILENAMES[:2] if train else _FILENAMES[2:]
        images = _read_idx_file(Path(self.raw_folder, image_name), 3)
        labels = _read_idx_file(Path(self.raw_folder, label_name), 1)
        if len(images) != len(labels):
            raise RuntimeError(
                f"{self.raw_folder} has {len(images)} images but {len(labels)} labels. "
                "Delete its files, and pass download=True."
            )
        self.data, self.targets = wrap_array(images.copy()), wrap_array(labels.astype(np.int64))

    train_data = test_data = property(lambda self: self.data)
    train_labels = test_labels = property(lambda self: self.targets)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        image: Any = np.asarray(self.data)[int(index)]
        if not split_transform(self.transform)[0]:  # only other transforms need a PIL image
            require_module("PIL", "learn")
            image = Image.fromarray(image)
        label = int(self.targets[index])
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )

    def make_batch_getter(self) -> Callable[[np.ndarray], list[Tensor]] | None:
        """Return a function from row indices to a collated batch, if the transforms allow one."""
        batch_steps, example_steps = split_transform(self.transform)
        images, labels = np.asarray(self.data), np.asarray(self.targets, np.int64)
        is_overridden = type(self).__getitem__ is not MNIST.__getitem__
        if is_overridden or self.target_transform or not batch_steps or images.ndim != 3:
            return None

        def get_batch(rows: np.ndarray) -> list[Tensor]:
            batch = images[rows][:, None]
            for step in batch_steps:
                batch = step.transform_batch(batch)
            if not example_steps:
                return [wrap_array(batch), wrap_array(labels[rows])]
            examples = map(Compose(example_steps), map(wrap_array, batch))
            return [default_collate(list(examples)), wrap_array(labels[rows])]

        return get_batch


class FashionMNIST(MNIST):
    """Images of clothing, in the format of `MNIST`."""

    mirrors = ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",)
    resources = tuple(zip(_FILENAMES, (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d", "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79", "bb300cfdad3c16e7a12a480ee83cd310",
    )))  # fmt: skip
    classes = (
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag",
        "Ankle boot",
    )  # fmt: skip


def _find_file(gzip_path: Path) -> Path | None:
    return next((path for path in (gzip_path.with_suffix(""), gzip_path) if path.is_file()), None)


def _download_file(urls: list[str], gzip_path: Path, checksum: str) -> None:
    """Decompress the first of `urls` whose MD5 is `checksum`, to `gzip_path` without its suffix."""
    failures = []
    for url in urls:
        try:
            with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
                content = response.read(MAX_DOWNLOAD_BYTES)
        except (OSError, http.client.HTTPException) as error:
            failures.append(f"{url}: {error}")
            continue
        if hashlib.md5(content, usedforsecurity=False).hexdigest() == checksum:
            gzip_path.parent.mkdir(parents=True, exist_ok=True)
            return write_atomically(gzip_path.with_suffix(""), gzip.decompress(content))
        failures.append(f"{url}: its MD5 checksum is not {checksum}")
    raise RuntimeError(
        f"The download failed ({'; '.join(failures)}). Copy the file to {gzip_path}."
    )


def _read_idx_file(gzip_path: Path, dim_count: int) -> np.ndarray:
    """Return the bytes in an IDX file, as an array with `dim_count` dimensions."""
    if not (path := _find_file(gzip_path)):
        raise RuntimeError(f"Dataset not found: there is no {gzip_path}. Pass download=True.")
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path == gzip_path else content
        shape = np.frombuffer(content, ">u4", dim_count, 4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * dim_count)
        if content[:4] != bytes([0, 0, 8, dim_count]) or values.size != math.prod(shape):
            raise ValueError(f"its header does not describe its {values.size} bytes")
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise RuntimeError(
            f"{path} is truncated or damaged ({error}). Delete it, and pass download=True."
        ) from error
    return values.reshape(shape)
