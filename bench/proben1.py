"""Reproduce a table of PROBEN1: python bench/proben1.py DATA_DIRECTORY

DATA_DIRECTORY contains the benchmark's .dt files. The protocol, the networks and the published
figures are from L. Prechelt, "PROBEN1", technical report 21/94, University of Karlsruhe, 1994,
table 10.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim

# (hidden widths, mean test error, its standard deviation, percentage misclassified, epochs)
PUBLISHED = {
    "cancer1": ((4, 2), 1.32, 0.13, 1.38, 116),
    "card1": ((32,), 10.35, 0.29, 14.05, 30),
    "diabetes1": ((32,), 16.99, 0.91, 24.10, 201),
    "glass1": ((16, 8), 9.24, 0.32, 32.70, 71),
    "heart1": ((32,), 14.19, 0.64, 19.72, 57),
}
INITIAL_STEP_SIZE, STRIP_LENGTH, MAX_EPOCH_COUNT = 0.0125, 5, 3000


def read_splits(path):
    """Return the training, validation and test splits in `path`, each as (inputs, outputs)."""
    lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    header = {key.strip(): int(value) for key, value in (line.split("=") for line in lines[:7])}
    input_count = header["bool_in"] + header["real_in"]
    sizes = [header[f"{part}_examples"] for part in ("training", "validation", "test")]
    rows = np.loadtxt(lines[7:], np.float32)
    if rows.shape != (
        expected_shape := (sum(sizes), input_count + header["bool_out"] + header["real_out"])
    ):
        raise ValueError(
            f"the header declares shape {expected_shape}, but the data has shape {rows.shape}"
        )
    parts = np.split(rows, np.cumsum(sizes)[:2])
    return [(tg.tensor(part[:, :input_count]), tg.tensor(part[:, input_count:])) for part in parts]


def run_trials(splits, hidden_widths, run_count):
    """Yield (100 x test MSE, percentage misclassified, epochs) for `run_count` seeds."""
    (x, y), (x_val, y_val), (x_test, y_test) = splits
    layers = []
    for fan_in, fan_out in itertools.pairwise([x.shape[1], *hidden_widths, y.shape[1]]):
        layers += [nn.Linear(fan_in, fan_out), nn.Softsign()]
    model, mse = nn.Sequential(*layers[:-1]), nn.MSELoss()
    optimizer = optim.Rprop(model.parameters(), lr=INITIAL_STEP_SIZE)

    @tg.compile
    def train_epoch():
        optimizer.zero_grad()
        loss = mse(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    @tg.compile
    @tg.no_grad()
    def compute_errors(x, y):
        output = model(x)
        return mse(output, y), (output.argmax(1) != y.argmax(1)).float().mean()

    for seed in range(run_count):
        tg.manual_seed(seed)
        for param in model.parameters():  # in place, so that one trace serves every run
            nn.init.uniform_(param, -0.01, 0.01)
        for state in optimizer.state.values():
            state["prev"].zero_()
            state["step_size"].fill_(INITIAL_STEP_SIZE)
        best_loss = np.inf
        for epochs in range(STRIP_LENGTH, MAX_EPOCH_COUNT + 1, STRIP_LENGTH):  # noqa: B007
            strip_losses = [train_epoch().item() for _ in range(STRIP_LENGTH)]
            validation_loss = compute_errors(x_val, y_val)[0].item()
            if validation_loss < best_loss:
                best_loss = validation_loss
                test_errors = [100 * error.item() for error in compute_errors(x_test, y_test)]
            if validation_loss > 1.05 * best_loss or np.mean(strip_losses) <= 1.0001 * min(
                strip_losses
            ):
                break
        yield *test_errors, epochs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, metavar="DATA_DIRECTORY")
    parser.add_argument("--runs", type=int, default=60)
    arguments = parser.parse_args()
    if arguments.runs < 2:
        parser.error(f"--runs must be at least 2 for a standard deviation, got {arguments.runs}.")
    paths = {
        path.stem: path for path in arguments.data_directory.rglob("*.dt") if path.stem in PUBLISHED
    }
    if not paths:
        parser.error(f"{arguments.data_directory} contains none of {'.dt, '.join(PUBLISHED)}.dt.")
    data = {}
    for name, path in sorted(paths.items()):
        try:
            data[name] = read_splits(path)
        except (ValueError, KeyError) as error:
            parser.error(f"{path} is not a PROBEN1 file of 7 header lines and a table: {error}")

    start = time.perf_counter()
    print(f"{'':19}{'100 x test MSE':^30}{'% misclassified':>19}{'epochs':>17}")
    print(f"{'set':11}{'hidden':8}{'measured':>15}{'published':>15}" + " measured published" * 2)
    for name, splits in data.items():
        hidden_widths, mean, deviation, error_rate, epochs = PUBLISHED[name]
        results = np.array(list(run_trials(splits, hidden_widths, arguments.runs)))
        measured, measured_deviation = results.mean(0), results[:, 0].std(ddof=1)
        print(
            f"{name:11}{'+'.join(map(str, hidden_widths)):8}"
            f"{measured[0]:7.2f} +- {measured_deviation:4.2f}"
            f"{mean:7.2f} +- {deviation:4.2f}"
            f"{measured[1]:9.2f}{error_rate:10.2f}{measured[2]:9.0f}{epochs:10}"
        )
    print(f"{arguments.runs} runs of each, in {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    main()
