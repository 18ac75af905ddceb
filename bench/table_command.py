"""Measure the table commands: python bench/table_command.py [--rows 100000] ["FILE --target Y" ...]

Each quoted argument holds arguments of `tinygrad-mlp fit`, and `--rows` adds a generated table of
20 columns with semicolons, decimal commas and dates. `fit --out --report` and `predict` each run in
a process of their own. Run it twice, so that the kernels are cached.

The error is the test log loss or 1 - R2. Its reference is scikit-learn's HistGradientBoosting with
default settings and native categories, on the same training and test rows. Both are averaged over
`--seeds` splits, and so are the times.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import ensemble, metrics

from tinygrad_mlp import tables
from tinygrad_mlp.cli import common, fit


def generate_table(row_count, path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, 17)).round(3)).add_prefix("x")
    frame["shop"] = np.char.add("shop ", (shops := rng.integers(0, 30, row_count)).astype(str))
    frame["sold"] = pd.to_datetime(rng.integers(19000, 20000, row_count), unit="D")
    signal = np.sin(2 * frame["x0"]) + frame["x1"] * frame["x2"] + shops % 3
    frame["y"] = (signal + rng.normal(0, 0.3, row_count)).round(3)
    frame.to_csv(path, index=False, sep=";", decimal=",", date_format="%d/%m/%Y")
    return f"{shlex.quote(str(path))} --target y"


def run_command(*arguments):
    """Return the output of `tinygrad-mlp`, and its wall seconds, CPU seconds and peak gigabytes."""
    start_time, command = time.perf_counter(), [sys.executable, "-m", "tinygrad_mlp", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This command failed: {shlex.join(map(str, command))}")
    wall_time = time.perf_counter() - start_time
    return output, [wall_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6]


def compute_boosting_error(fit_arguments):
    """Return the test error of gradient boosting, on the split that `fit_arguments` give."""
    fit.add_parser((parser := argparse.ArgumentParser()).add_subparsers())
    arguments = parser.parse_args(["fit", *fit_arguments])
    table = tables.read_table(arguments.table, **common.get_reading_options(arguments))
    names = ["drop", "time", "group", "task", "seed"]
    options = {name: getattr(arguments, name) for name in names}
    run = tables.fit_table(table, arguments.target, hidden=[], **options)
    x = table.frame[run.model.inputs].apply(
        lambda column: (column - column.min()).dt.days if column.dtype.kind == "M" else column
    )
    kind, errors = "Classifier" if run.model.classes else "Regressor", []
    for target in run.model.targets:
        y_train, y_test = (
            table.frame[target][lines] for lines in (run.train_lines, run.test_lines)
        )
        model = getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=0)
        model.fit(x.loc[run.train_lines], y_train)
        if run.model.classes:
            probabilities = model.predict_proba(x.loc[run.test_lines])
            errors.append(metrics.log_loss(y_test, probabilities, labels=model.classes_))
        else:
            errors.append(1 - model.score(x.loc[run.test_lines], y_test))
    return np.mean(errors)


def measure_table(description, seed_count, directory):
    """Return the cells of a row of the report, for the `fit` arguments in `description`."""
    results, kinds, (path, *_) = [], [], shlex.split(description)
    for seed in range(seed_count):
        arguments = [*shlex.split(description), "--seed", str(seed)]
        outputs = ["--json", "--out", directory / "model", "--report", directory / "report.html"]
        output, costs = run_command("fit", *arguments, *outputs)
        summary = json.loads(output)
        error = summary["test"].get("log_loss") or 1 - summary["test"]["r2"]
        kinds.append(summary["model"])
        results.append([error, compute_boosting_error(arguments), *costs])
    _, (predict_time, *_) = run_command("predict", directory / "model", path)
    figures = [f"{value:.3g}" for value in (*np.mean(results, 0), predict_time)]
    return [Path(path).name, f"{summary['rows']:,}", ", ".join(kinds), *figures]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar='"FILE --target Y"')
    parser.add_argument("--rows", type=int, nargs="+", default=[])
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    print("| table | rows | kept | error | boosting's | fit, s | CPU, s | GB | predict, s |")
    print("|---|--:|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        generated = [generate_table(n, directory / f"generated_{n}.csv") for n in arguments.rows]
        for description in [*arguments.tables, *generated]:
            cells = measure_table(description, arguments.seeds, directory)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
