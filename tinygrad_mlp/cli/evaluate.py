"""`tinygrad-mlp evaluate`: score a saved model on new labelled rows."""

import argparse
import json
import sys
from typing import Any

from . import common
lazy from .. import tables


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "evaluate",
        help="score a saved model on new labelled rows",
        description="Compare a model's predictions with the target column of a table. Columns are "
        "matched by name.",
    )
    common.add_model_arguments(parser, "the new rows, with the model's inputs and targets")
    common.add_summary_options(parser)
    parser.set_defaults(handler=run_command)


@common.report_user_errors
def run_command(arguments: argparse.Namespace) -> None:
    inputs = [arguments.model, arguments.table]
    common.check_output_paths(inputs, {"report": arguments.report}, arguments.force)

    model = tables.load_model(arguments.model)
    options = common.get_reading_options(arguments) | {"allow_empty": arguments.allow_empty}
    evaluation = tables.evaluate_model(model, arguments.table, **options)
    if arguments.report:
        tables.report(evaluation, arguments.report)
    text = json.dumps(evaluation.to_dict(), indent=2) if arguments.json else evaluation
    common.print_message(text, sys.stdout)
