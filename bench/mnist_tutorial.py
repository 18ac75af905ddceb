"""Time the usual MNIST tutorial under PyTorch and under `run`: python bench/mnist_tutorial.py

The images are synthetic, in IDX files of MNIST's format. PyTorch needs torchvision.
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TUTORIAL = """
import sys, time
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

torch.manual_seed(0)
transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])
train_set = datasets.MNIST(sys.argv[1], train=True, transform=transform)
test_set = datasets.MNIST(sys.argv[1], train=False, transform=transform)
train_loader = DataLoader(train_set, batch_size=64, shuffle=True)
test_loader = DataLoader(test_set, batch_size=1000)
model = nn.Sequential(
    nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
)
criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), lr=1e-3)

start_time = time.perf_counter()
for epoch in range(int(sys.argv[2])):
    total_loss = 0.0
    for images, labels in train_loader:
        optimizer.zero_grad()
        loss = criterion(model(images), labels)
        loss.backward()
        optimizer.step()
        total_loss += loss.item()
    with torch.no_grad():
        correct_count = sum((model(x).argmax(1) == y).sum().item() for x, y in test_loader)
duration = time.perf_counter() - start_time
print(duration, total_loss / len(train_loader), correct_count / len(test_set))
"""


def write_idx_files(directory, train_row_count):
    """Write noisy copies of ten random images to `directory`, as a training and a test split."""
    rng = np.random.default_rng(0)
    prototypes = rng.integers(0, 32, (10, 28, 28), np.uint8)
    directory.mkdir(parents=True)
    for split, row_count in (("train", train_row_count), ("t10k", train_row_count // 6)):
        labels = rng.integers(0, 10, row_count, np.uint8)
        images = prototypes[labels] + rng.integers(0, 224, (row_count, 28, 28), np.uint8)
        for name, array in (("images", images), ("labels", labels)):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            path = directory / f"{split}-{name}-idx{array.ndim}-ubyte"
            path.write_bytes(header + array.tobytes())


def time_command(command):
    """Return the seconds of the process and of its training, the loss and the accuracy."""
    start_time = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - start_time, *map(float, output.split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    launchers = {"tinygrad_mlp": [sys.executable, "-m", "tinygrad_mlp", "run"]}
    if importlib.util.find_spec("torchvision"):
        launchers["PyTorch"] = [sys.executable]
    with tempfile.TemporaryDirectory() as root:
        write_idx_files(Path(root, "MNIST", "raw"), arguments.rows)
        (script := Path(root, "tutorial.py")).write_text(TUTORIAL)
        time_command([*launchers["tinygrad_mlp"], script, root, "1"])  # fills the kernel cache
        print("| library | process (s) | training (s) | loss | accuracy |\n|---|---|---|---|---|")
        for name, launcher in launchers.items():
            results = time_command([*launcher, script, root, str(arguments.epochs)])
            print("| {} | {:.2f} | {:.2f} | {:.4f} | {:.4f} |".format(name, *results))


if __name__ == "__main__":
    main()
