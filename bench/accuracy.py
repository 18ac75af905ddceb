"""Compare default settings on tables: python bench/accuracy.py DATA_DIRECTORY OUTPUT_DIRECTORY

DATA_DIRECTORY has the subdirectories `classification` and `regression`, with a .tsv or .csv file
(optionally compressed) for each table. Its columns are numeric, and one is named `target`.

Classes with fewer than 10 rows are dropped. Each table is split 70/30 at random, stratified for
classes, with three seeds below 2,500 rows and otherwise one. A table's error is the mean test log
loss, or RMSE over the target's standard deviation, plus 0.01, so that a solved table does not
dominate. Every model runs on one thread, in a process of its own, after an untimed warm-up fit.

Results are saved in OUTPUT_DIRECTORY/MODEL/TABLE.json. The report covers all that are there.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

OWN_MODELS, PEER_MODELS = ("ensemble", "mlp"), ("catboost", "lightgbm", "realmlp")
TASKS = ("classification", "regression")
MIN_CLASS_ROW_COUNT, MIN_SINGLE_SPLIT_ROW_COUNT, ERROR_OFFSET = 10, 2500, 0.01
WARM_UP_ROW_COUNT = 200
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}


def create_model(name, is_classification, seed):
    """Return an unfitted model. Its library is imported here: no interpreter has all of them."""
    kind = "Classifier" if is_classification else "Regressor"
    if name in OWN_MODELS:
        from tinygrad_mlp import estimators

        prefix = "MLPEnsemble" if name == "ensemble" else "MLP"
        return getattr(estimators, prefix + kind)(random_state=seed)
    if name == "catboost":
        import catboost

        options = {"thread_count": 1, "verbose": False, "allow_writing_files": False}
        return getattr(catboost, f"CatBoost{kind}")(random_seed=seed, **options)
    if name == "lightgbm":
        import lightgbm

        return getattr(lightgbm, f"LGBM{kind}")(random_state=seed, n_jobs=1, verbose=-1)
    import pytabkit

    # Its authors' settings for log loss.
    options = {"val_metric_name": "cross_entropy", "use_ls": False} if is_classification else {}
    model_class = getattr(pytabkit, f"RealMLP_TD_{kind}")
    return model_class(random_state=seed, n_threads=1, device="cpu", verbosity=0, **options)


def find_tables(data_directory):
    """Return the path of each table by its name, sorted by task and name."""
    paths = [path for task in TASKS for path in sorted((data_directory / task).glob("*.[tc]sv*"))]
    return {path.name.partition(".")[0]: path for path in paths}


def read_table(path):
    """Return the inputs and targets in `path`, and whether the targets are classes."""
    table = pd.read_csv(path, sep="\t" if ".tsv" in path.suffixes else ",")
    is_classification = path.parent.name == "classification"
    if is_classification:
        table = table[table.groupby("target")["target"].transform("size") >= MIN_CLASS_ROW_COUNT]
    y = table.pop("target").to_numpy()
    y = np.unique(y, return_inverse=True)[1] if is_classification else y.astype(float)
    return table.to_numpy(float), y, is_classification


def measure_split(model, x, y, is_classification, seed):
    """Return the test error of `model` on one split, and the wall and CPU seconds of its fit."""
    x_train, x_test, y_train, y_test = train_test_split(
        x, y, test_size=0.3, random_state=seed, stratify=y if is_classification else None
    )
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    model.fit(x_train, y_train)
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    if is_classification:
        probabilities = model.predict_proba(x_test).astype(float)
        error = log_loss(y_test, probabilities / probabilities.sum(1, keepdims=True))
    else:
        error = root_mean_squared_error(y_test, model.predict(x_test)) / y.std()
    return {"error": error + ERROR_OFFSET, "wall_seconds": wall_seconds, "cpu_seconds": cpu_seconds}


def measure_model(name, paths, max_row_count, output_directory):
    """Save the results of the model `name` on each table of `paths`, as they finish."""
    (output_directory / name).mkdir(parents=True, exist_ok=True)
    x = np.random.default_rng(0).normal(size=(WARM_UP_ROW_COUNT, 4))
    for is_classification in (True, False):
        y = (x[:, 0] > 0).astype(int) if is_classification else x[:, 0]
        create_model(name, is_classification, 0).fit(x, y)
    for table_name, path in paths.items():
        x, y, is_classification = read_table(path)
        if len(x) > max_row_count:
            continue
        splits = [
            measure_split(
                create_model(name, is_classification, seed), x, y, is_classification, seed
            )
            for seed in range(3 if len(x) < MIN_SINGLE_SPLIT_ROW_COUNT else 1)
        ]
        result = {key: float(np.mean([split[key] for split in splits])) for key in splits[0]}
        result |= {"row_count": len(x), "column_count": x.shape[1], "splits": splits}
        (output_directory / name / f"{table_name}.json").write_text(json.dumps(result, indent=1))
        print(f"{name}, {table_name}: error {result['error']:.4f}", file=sys.stderr, flush=True)


def print_report(table_names, output_directory):
    """Print each saved error, and compare each of this library's models with each peer."""
    results = {}
    for name in OWN_MODELS + PEER_MODELS:
        paths = {table: output_directory / name / f"{table}.json" for table in table_names}
        saved = {
            table: json.loads(path.read_text()) for table, path in paths.items() if path.exists()
        }
        results |= {name: saved} if saved else {}
    print(f"{'error (wall seconds)':26}" + "".join(f"{name:>18}" for name in results))
    for table in table_names:
        cells = [
            "{error:.4f} ({wall_seconds:.2f})".format(**saved[table]) if table in saved else "-"
            for saved in results.values()
        ]
        print(f"{table:26}" + "".join(f"{cell:>18}" for cell in cells))
    print(
        f"\n{'geometric means':26}{'error ratio':>12}{'wins':>10}{'speedup':>10}{'in CPU time':>13}"
    )
    for name in OWN_MODELS:
        for peer in PEER_MODELS:
            own_results, peer_results = results.get(name, {}), results.get(peer, {})
            if not (tables := own_results.keys() & peer_results.keys()):
                continue
            errors, wall_times, cpu_times = (
                [own_results[table][key] / peer_results[table][key] for table in tables]
                for key in ("error", "wall_seconds", "cpu_seconds")
            )
            wins = f"{sum(ratio < 1 for ratio in errors)} of {len(tables)}"
            print(
                f"{f'{name} / {peer}':26}{geometric_mean(errors):12.3f}{wins:>10}"
                f"{1 / geometric_mean(wall_times):9.2f}x{1 / geometric_mean(cpu_times):12.2f}x"
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path, metavar="DATA_DIRECTORY")
    parser.add_argument("output_directory", type=Path, metavar="OUTPUT_DIRECTORY")
    parser.add_argument(
        "--models",
        nargs="*",
        choices=OWN_MODELS + PEER_MODELS,
        default=OWN_MODELS,
        help="the models to run; with none, only report (default: ensemble mlp)",
    )
    parser.add_argument("--tables", nargs="+", help="the tables to run and report (default: all)")
    parser.add_argument("--max-rows", type=int, default=sys.maxsize, help="skip larger tables")
    parser.add_argument(
        "--peer-python",
        default=sys.executable,
        help="an interpreter with the peers, pandas and scikit-learn (default: this one)",
    )
    parser.add_argument("--worker", choices=OWN_MODELS + PEER_MODELS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    paths = find_tables(arguments.data_directory)
    if not paths:
        parser.error(f"{arguments.data_directory} has no table in {' or '.join(TASKS)}.")
    if unknown_names := set(arguments.tables or ()) - paths.keys():
        parser.error(f"--tables must be among {', '.join(paths)}, not {min(unknown_names)}.")
    paths = {name: paths[name] for name in arguments.tables or paths}
    if arguments.worker:
        measure_model(arguments.worker, paths, arguments.max_rows, arguments.output_directory)
        return
    failed_models = []
    for name in arguments.models:
        python = arguments.peer_python if name in PEER_MODELS else sys.executable
        # -P keeps this directory's modules from shadowing those of a peer.
        command = [python, "-P", __file__, *sys.argv[1:], "--worker", name]
        if subprocess.run(command, env=os.environ | ONE_THREAD).returncode:
            failed_models.append(name)
    print_report(list(paths), arguments.output_directory)
    if failed_models:
        sys.exit(f"{', '.join(failed_models)} failed. If a peer is missing, pass --peer-python.")


if __name__ == "__main__":
    main()
