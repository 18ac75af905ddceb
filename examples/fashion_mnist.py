"""Classify Fashion-MNIST, Zalando Research's 28x28 images of clothes.

DATA_DIRECTORY contains the four *-ubyte.gz files from
https://github.com/zalandoresearch/fashion-mnist.
"""

import argparse
import gzip
import math
from pathlib import Path

import numpy as np

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim

EPOCH_COUNT, BATCH_SIZE = 10, 128


def read_idx(path: Path) -> np.ndarray:
    """Read a gzipped IDX file: 3 type bytes, the dimension count, the shape, then the values."""
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def load_split(data_directory: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(data_directory / f"{split}-images-idx3-ubyte.gz")
    return images / np.float32(255), read_idx(data_directory / f"{split}-labels-idx1-ubyte.gz")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data_directory", type=Path, metavar="DATA_DIRECTORY")
data_directory = parser.parse_args().data_directory
try:
    (x, y), (x_test, y_test) = (
        load_split(data_directory, "train"),
        load_split(data_directory, "t10k"),
    )
except FileNotFoundError as error:
    parser.error(f"{error.filename} is missing. DATA_DIRECTORY needs the four *-ubyte.gz files.")

tg.manual_seed(0)
model = nn.Sequential(
    nn.Flatten(),
    nn.Linear(28 * 28, 256),
    nn.ReLU(),
    nn.Linear(256, 128),
    nn.ReLU(),
    nn.Linear(128, 10),
)
optimizer = optim.AdamW(model.parameters())
scheduler = optim.lr_scheduler.OneCycleLR(
    optimizer, max_lr=3e-3, epochs=EPOCH_COUNT, steps_per_epoch=math.ceil(len(x) / BATCH_SIZE)
)
loss_fn = nn.CrossEntropyLoss()
history = tg.fit(
    model, loss_fn, optimizer, x, y, epochs=EPOCH_COUNT, batch_size=BATCH_SIZE, scheduler=scheduler
)
print(history)

model.eval()
with tg.no_grad():
    predicted = model(tg.from_numpy(x_test)).argmax(dim=1).numpy()
print(f"Accuracy on {len(y_test)} held-out rows: {(predicted == y_test).mean():.2%}")
