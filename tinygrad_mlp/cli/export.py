"""`tinygrad-mlp export`: write a saved model as an ONNX file."""

import argparse
from pathlib import Path
from typing import Any

from . import common
lazy from .. import tables
lazy from ..tables.onnx_export import export_model


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="write a saved model as an ONNX file",
        description="Write an ONNX graph that takes the table's columns, prepares them, and "
        "predicts.",
    )
    parser.add_argument("model", type=Path, help="a file that `fit --out` wrote")
    parser.add_argument("out", type=Path, metavar="out.onnx", help="where to write the graph")
    common.add_force_option(parser)
    parser.set_defaults(handler=run_command)


@common.report_user_errors
def run_command(arguments: argparse.Namespace) -> None:
    common.check_output_paths([arguments.model], {"graph": arguments.out}, arguments.force)
    export_model(tables.load_model(arguments.model), arguments.out)
