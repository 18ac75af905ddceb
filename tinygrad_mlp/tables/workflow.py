"""`fit_table`: split, preprocess, search, train and evaluate."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..estimators import TablePreparer
from ..selection import Diagnosis
from . import scores
from .baselines import predict_baselines
from .columns import Column
from .leakage import describe_leaks
from .limits import MAX_FEATURE_CELLS, MAX_WEIGHTS, MIN_ROWS, TableError, pluralize, quote_items
from .model import TableModel, get_target_range
from .reading import ColumnSelector, Table
from .run import POOR_GENERALIZATION, Run
from .split_detection import choose_split
from .splitting import SMALL_GROUP_COUNT, Splitter, group_duplicates
from .targets import find_targets
from .training import Candidate, Choice, Trainer

MODELS = ("auto", "mlp", "ensemble")
DEFAULT_MAX_TIME = 60.0
MAX_UNITS, MAX_SMALL_UNITS = 128, 32  # a wider network is not small beside the ensemble's members
MAX_TEST_ERROR = 0.5  # relative to the trivial model's: a "good fit" must stay below it
MAX_TEST_GAP = 0.15  # between the relative test and validation errors


def fit_table(
    table: Table,
    target: ColumnSelector,
    *,
    drop: ColumnSelector = (),
    keep: ColumnSelector = (),
    time: ColumnSelector = (),
    group: str | int | None = None,
    split: str = "auto",
    task: str | None = None,
    model: str = "auto",
    hidden: Sequence[int] | None = None,
    strategy: str | None = None,
    max_time: float = DEFAULT_MAX_TIME,
    seed: int = 0,
    progress: bool | None = None,
) -> Run:
    """Hold out a test set, preprocess the columns, select and train a model, and test it once.

    Args:
        table: the result of `read_table`.
        target, drop: the columns to predict and to exclude, by name or 1-based number.
        keep: columns to use as inputs even if they resemble identifiers, such as 1, 2, 3.
        time: test on the latest rows by this column, or by several, such as year and month.
        group: keep the rows that share a value of this column on one side of every split.
        split: "auto" detects time order and repeated identifiers; "random" ignores them.
        task: "classification" or "regression". By default it is inferred from the target.
        model: "mlp" for a searched network, or "ensemble". "auto" trains both, and keeps the
            network if its validation loss is within one standard error of the ensemble's.
        hidden: the widths of the hidden layers. They imply "mlp", and skip the search.
        strategy: the strategy of `TopologySearch`, by default "grow". It implies "mlp".
        max_time: seconds after which the search starts no new fit. Excludes the final training.
        seed: the seed for the splits and the initial weights.
        progress: whether to show progress bars on stderr. By default, in a terminal or notebook.
    """
    if not isinstance(table, Table):
        raise TableError(
            "fit_table takes what read_table returns. Save a DataFrame with to_csv first, or pass "
            "it to TablePreparer and TopologySearch."
        )
    names, dropped, kept = table.find(target), table.find(drop), table.find(keep)
    if not names or set(names) & set(dropped):
        raise TableError("Name at least one target column, and do not drop it.")
    if split not in ("auto", "random"):
        raise TableError(
            f"--split takes 'auto' or 'random', not {split!r}. See --time and --group."
        )
    if model not in MODELS:
        raise TableError(f"--model takes {quote_items(MODELS)}, not {model!r}.")
    if hidden is not None or strategy is not None:
        if model == "ensemble":
            raise TableError(
                "--hidden and --strategy apply to --model mlp, not to --model ensemble. Omit one."
            )
        model = "mlp"
    time, group = table.find(time), None if group is None else table.find(group)[0]
    targets = find_targets(table, names, task)
    y, is_classification = targets.y, bool(targets.classes)
    inputs, plans = _select_inputs(table, targets.present, names + dropped, kept)
    uses = {plan["name"]: plan["action"] for plan in plans}
    uses |= dict.fromkeys(dropped, "dropped: excluded by the user") | dict.fromkeys(names, "target")

    groups, duplicates = group_duplicates(
        table.frame[targets.present], list(inputs), y, is_classification
    )
    group_count = groups.max() + 1
    chosen_split, groups = choose_split(
        table, targets.present, names, groups, time, group, split == "random"
    )
    # A held-out group's identifier never occurs in training, so the network could only memorize it.
    if (name := chosen_split.group_column) in set(inputs) - set(kept) and inputs.shape[1] > 1:
        inputs, uses[name] = inputs.drop(columns=name), "dropped: it identifies the groups"
    strata, rng = y if is_classification else np.zeros(len(y), int), np.random.default_rng(seed)
    splitter = Splitter(chosen_split.kind, groups, strata)
    is_truth_table = group_count < max(MIN_ROWS, 1.5 * len(targets.classes))
    if has_test_set := splitter.kind != "random" or not is_truth_table:
        train, test = splitter.split_holdout(rng)
    else:  # every row is needed for training
        train = test = np.arange(len(y))
    preparer = _fit_preparer(train_inputs := inputs.iloc[train])
    # In float32, values far from zero would lose the digits in which they differ.
    fits_float32 = is_classification or (y.std(0) > np.maximum(abs(y.mean(0)) / 100, 1e-15)).all()
    dtype = np.float32 if fits_float32 else np.float64
    x = preparer.transform(train_inputs).astype(dtype, copy=False)
    identifiers = {plan["name"] for plan in plans if plan["kind"] == "identifier"}
    identifiers.update(chosen_split.columns)
    template = TableModel([], names, targets.classes, preparer, None)
    template.identifiers = [name for name in table.columns if name in identifiers]
    template.target_range = [] if is_classification else get_target_range(y[train])
    template.time_columns, template.group_column = (
        chosen_split.time_columns,
        chosen_split.group_column,
    )
    if hidden is not None:
        _check_hidden([x.shape[1], *hidden, len(targets.classes or names)])

    notes = table.notes + targets.notes + _describe_rare_classes(y, targets.classes)
    if not has_test_set:
        notes.append(
            f"With only {pluralize(group_count, 'different row')}, none was held out, since "
            "duplicates stay together. The scores are those of the training rows."
        )
    elif splitter.kind == "group" and (count := len(np.unique(groups))) < SMALL_GROUP_COUNT:
        notes.append(f"With only {count} groups, the test score is a rough guide.")
    elif group_count < SMALL_GROUP_COUNT:
        notes.append(f"With only {group_count} different rows, the test score is a rough guide.")
    train_rows = train_inputs, x, y[train], splitter.select_rows(train)
    trainer = Trainer(template, *train_rows, has_test_set, seed, progress, rng, notes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # `notes` report the same conditions
        warnings.filterwarnings("ignore", module="sklearn")
        notes += describe_leaks(inputs, y, names, preparer) if has_test_set else []
        candidate, choice = _select_candidate(trainer, model, hidden, strategy or "grow", max_time)
        x_test = preparer.transform(inputs.iloc[test])
        baselines = predict_baselines(x, trainer.y, trainer.splitter, x_test, rng, notes)

    candidate.model.columns = _describe_columns(table, candidate.model)
    uses |= dict.fromkeys(inputs, "dropped: the validation loss is lower without it")
    uses |= {plan["name"]: plan["action"] for plan in candidate.model.preparer.columns_}
    x_test = candidate.model.preparer.transform(inputs.iloc[test])
    if has_test_set:
        candidate.model.calibrate(x_test, y[test])
    options: dict[str, Any] = {"drop": dropped or None, "keep": kept or None}
    options |= {"time": time or None, "group": group, "split": None if split == "auto" else split}
    options |= {"task": task, "model": model, "hidden": hidden, "strategy": strategy}
    options |= {"max_time": max_time if candidate.search else None, "seed": seed}
    run = Run(
        table=table,
        model=candidate.model,
        choice=choice,
        options={"target": names}
        | {key: item for key, item in options.items() if item is not None},
        task_reason=targets.reason,
        uses={name: uses[name] for name in table.columns},
        duplicates=duplicates,
        train_lines=inputs.index[train].to_numpy(),
        test_lines=inputs.index[test if has_test_set else []].to_numpy(),
        split=chosen_split,
        lines=inputs.index[test].to_numpy(),
        actual=y[test],
        outputs=candidate.model.predict_prepared(x_test),
        units=splitter.select_rows(test).assign_units(),
        scored_on="test" if has_test_set else "training",
        baselines={
            name: scores.score_outputs(y[test], baselines[name], names) for name in baselines
        },
        search=candidate.search,
        history=candidate.history,
        diagnosis=None,
        notes=notes,
    )
    run.diagnosis = candidate.diagnosis and _add_test_evidence(candidate.diagnosis, run)
    return run


def _select_candidate(
    trainer: Trainer, model: str, hidden: Sequence[int] | None, strategy: str, max_time: float
) -> tuple[Candidate, Choice]:
    """Train what `model` asks for, and return the candidate to keep, with the reason."""
    if model == "ensemble":
        return trainer.train_ensemble(), Choice("")
    max_units = MAX_SMALL_UNITS if model == "auto" and trainer.can_split else MAX_UNITS
    search = trainer.search_topology(strategy, max_time, max_units) if hidden is None else None
    network, choice = trainer.validate_network(search, hidden or ()), Choice("")
    if model == "auto" and not trainer.can_split:
        choice = Choice("No ensemble was trained, since no rows are left to compare it on.")
    elif model == "auto":
        ensemble = dataclasses.replace(trainer.train_ensemble(), search=search)
        is_within_error, choice = trainer.compare_candidates(network, ensemble)
        if not is_within_error:
            return ensemble, choice
    return trainer.refit_network(network), choice


def _describe_columns(table: Table, model: TableModel) -> list[Column]:
    """Return the formats with which `model` reads the columns of a table like `table`."""
    input_names, columns = set(model.inputs), []
    for name, column in table.columns.items():
        if name in model.targets:  # `evaluate_model` reads a target in its training format
            column = dataclasses.replace(column, kind="skipped", labels=[], target=True)
        elif name not in input_names:
            column = Column(name, "skipped")
        columns.append(dataclasses.replace(column))
    return columns


def _add_test_evidence(diagnosis: Diagnosis, run: Run) -> Diagnosis:
    """Restate `diagnosis` with the test error of `run`, which may overrule its verdict."""
    if run.model.classes:
        metric, error = "log loss", run.test["log_loss"] / run.baselines["trivial"]["log_loss"]
    else:  # under drift the training mean is easy to beat, so R2 is the stricter reference
        metric, error = "squared error", 1 - run.test["r2"]
    evidence = (
        f"Relative to a constant prediction, the {metric} is {diagnosis.train_error:.0%} in "
        f"training, {diagnosis.validation_error:.0%} in validation and {error:.0%} in the test."
    )
    diagnosis = dataclasses.replace(diagnosis, evidence=evidence)
    error_limit = max(MAX_TEST_ERROR, diagnosis.validation_error + MAX_TEST_GAP)
    if diagnosis.verdict != "good fit" or error <= error_limit:
        return diagnosis
    cause = {"time": "The target may drift over time", "group": "The groups may differ"}
    advice = f"{cause.get(run.split.kind, 'There may be too few rows')}: rely on the test score."
    return dataclasses.replace(diagnosis, verdict=POOR_GENERALIZATION, advice=advice)


def _select_inputs(
    table: Table, row_mask: np.ndarray, excluded: list[str], keep: list[str]
) -> tuple[pd.DataFrame, list[dict[str, Any]]]:
    """Return the usable input columns, and the preprocessing plan for each column."""
    frame = table.frame.drop(columns=excluded)[row_mask]
    categorical = [name for name in table.options.get("categorical", ()) if name in frame]
    if frame.columns.empty:
        raise TableError(
            "No column is left to learn from, besides the target. If the file has more columns "
            "than were found, set --separator."
        )
    # TablePreparer detects identifiers and free text only in object columns.
    high_cardinality = {
        name: object
        for name, column in frame.select_dtypes("category").items()
        if 2 * column.nunique() > column.count()
    }
    try:
        preparer = TablePreparer(
            None, categorical=categorical, keep=[name for name in keep if name in frame]
        )
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # `uses` has these
            preparer.fit(frame.astype(high_cardinality))
    except ValueError as error:
        raise TableError(str(error)) from None
    kept = [plan["name"] for plan in preparer.columns_ if plan["features"]]
    return frame[kept], preparer.columns_


def _fit_preparer(inputs: pd.DataFrame) -> TablePreparer:
    """Fit a preparer, lowering `max_categories` if the matrix would exceed MAX_FEATURE_CELLS."""
    counts = inputs.select_dtypes("category").nunique().to_numpy()
    indicator_budget = MAX_FEATURE_CELLS / len(inputs) - 2 * (inputs.shape[1] - len(counts))
    limit = next((n for n in range(100, 2, -1) if counts.clip(max=n).sum() <= indicator_budget), 2)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return TablePreparer(keep=list(inputs), max_categories=limit).fit(inputs)


def _describe_rare_classes(y: np.ndarray, classes: list[list[Any]]) -> list[str]:
    counts = np.bincount(y).tolist() if classes else []
    rare = [", ".join(map(str, labels)) for labels, count in zip(classes, counts) if count < 5]
    note = f"Classes with under 5 rows are hard to learn or to test: {quote_items(rare)}."
    return [note] if rare else []


def _check_hidden(widths: list[int]) -> None:
    weights = sum(map(math.prod, itertools.pairwise(widths)))
    if min(widths) < 1 or len(widths) > 102:
        raise TableError("--hidden takes up to 100 widths, each above 0, such as 16,8.")
    if weights > MAX_WEIGHTS:
        raise TableError(
            f"--hidden makes {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. "
            "Use fewer units."
        )
