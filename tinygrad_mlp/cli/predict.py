"""`tinygrad-mlp predict`: write a saved model's predictions for the rows of a table."""

import argparse
import sys
from pathlib import Path
from typing import Any

lazy import pandas as pd

from ..serialization.safetensors_format import write_atomically
from . import common
lazy from .. import tables


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "predict",
        help="predict for a table with a saved model",
        description="Write a CSV row for each row of the table: its identifiers, then a label with "
        "probabilities, or values. Columns are matched by name.",
    )
    common.add_model_arguments(parser, "the new rows, in any format that `fit` reads")
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", help="where to write the CSV (default: stdout)")
    add("--semicolons", action="store_true", help="write semicolons and decimal commas")
    add(
        "--interval",
        type=float,
        metavar="0.9",
        help="add conformal intervals, or sets of classes, with this coverage",
    )
    parser.set_defaults(handler=run_command)


@common.report_user_errors
def run_command(arguments: argparse.Namespace) -> None:
    inputs, outputs = [arguments.model, arguments.table], {"predictions": arguments.out}
    common.check_output_paths(inputs, outputs, force=True)  # the header is not known yet

    model = tables.load_model(arguments.model)
    options = common.get_reading_options(arguments)
    table = model.read(arguments.table, allow_empty=arguments.allow_empty, **options)
    predictions = model.predict(table, interval=arguments.interval)
    frame = pd.concat([model.get_identifiers(table), predictions], axis=1)
    common.check_output_paths(inputs, outputs, arguments.force, list(frame))
    for note in table.notes:
        common.print_message(f"Note: {note}", sys.stderr)
    text = tables.to_csv(frame, semicolons=arguments.semicolons)
    if arguments.out:  # without a byte-order mark, Excel decodes non-ASCII text incorrectly
        write_atomically(arguments.out, text.encode("utf-8" if text.isascii() else "utf-8-sig"))
    else:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.flush()
