"""`tinygrad-mlp fit`: train and evaluate a model on a table, and write a report."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from . import common
lazy from .. import tables


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "fit",
        help="train and test a model on a table",
        description="Read a table, choose a model, train it, and score it on a test set.",
        epilog="A COLUMN is a name, or a number from 1. Repeat an option to give several.",
    )
    add = parser.add_argument
    column_option = {"action": "append", "default": [], "metavar": "COLUMN"}
    add("table", type=Path, help="a CSV, TSV, space-separated or Excel file")
    add("--target", required=True, help="what to predict", **column_option)
    add("--drop", help="a column to exclude", **column_option)
    add("--keep", help="a column to use although it looks like an identifier", **column_option)
    add("--categorical", help="a column whose numbers are category codes", **column_option)
    add("--time", help="test on the latest rows by this column", **column_option)
    add("--group", metavar="COLUMN", help="keep rows with the same value on one side of a split")
    add(
        "--split",
        choices=["auto", "random"],
        help="auto, the default, detects time order and repeated identifiers",
    )
    add("--task", choices=["classification", "regression"], help="default: inferred")
    add(
        "--model",
        choices=["auto", "mlp", "ensemble"],
        help="auto, the default, keeps a small searched network (mlp) if it is within one standard "
        "error of the ensemble; --hidden and --strategy imply mlp",
    )
    add(
        "--hidden",
        type=parse_widths,
        metavar="16,8",
        help="hidden layers, or 0 for none; no search",
    )
    add(
        "--strategy",
        choices=["grow", "grid", "random", "genetic", "anneal"],
        help="how to search for the hidden layers (default: grow)",
    )
    add(
        "--max-time",
        type=parse_seconds,
        metavar="SECONDS",
        help="when the search stops trying networks (default: 60); reading the table and training "
        "the selected network and the ensemble are not counted",
    )
    add("--seed", type=parse_seed, default=0, help="fixes the splits and the weights (default: 0)")
    add("--out", type=Path, metavar="FILE", help="where to save the model")
    common.add_summary_options(parser)
    add("--progress", action=argparse.BooleanOptionalAction, help="default: on a terminal")
    common.add_force_option(parser)
    common.add_reading_options(parser)
    parser.set_defaults(handler=run_command)


# argparse reports a ValueError from a converter as "invalid <its __name__> value: ...".


def parse_widths(text: str) -> tuple[int, ...]:
    return () if text in ("", "0", "none") else tuple(map(int, text.split(",")))


def parse_seconds(text: str) -> float:
    if not 0 <= float(text) < 1e9:
        raise ValueError(text)
    return float(text)


def parse_seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise ValueError(text)
    return int(text)


parse_widths.__name__, parse_seconds.__name__, parse_seed.__name__ = "widths", "seconds", "seed"


@common.report_user_errors
def run_command(arguments: argparse.Namespace) -> None:
    outputs = {"model": arguments.out, "report": arguments.report}
    common.check_output_paths([arguments.table], outputs, arguments.force)

    table = tables.read_table(
        arguments.table,
        categorical=arguments.categorical,
        skip=arguments.drop,
        expect=arguments.target,
        **common.get_reading_options(arguments),
    )
    names = ["drop", "keep", "time", "group", "split", "task", "model"]
    names += ["hidden", "strategy", "max_time", "seed", "progress"]
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    run = tables.fit_table(table, arguments.target, **options)
    if arguments.report:
        tables.report(run, arguments.report)
    if arguments.out:  # saved last, so that a failed run leaves an existing model unchanged
        tables.save_model(run.model, arguments.out)

    if arguments.json:
        for note in run.notes:
            common.print_message(f"Note: {note}", sys.stderr)
        common.print_message(json.dumps(run.to_dict(), indent=2), sys.stdout)
        return
    model_message = (
        f"Saved the model in {arguments.out}." if arguments.out else "--out saves the model."
    )
    report_message = f" Wrote the report to {arguments.report}." if arguments.report else ""
    common.print_message(f"{run}\n\n{model_message}{report_message}", sys.stdout)
