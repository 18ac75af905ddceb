"""The command-line interface. Each subcommand is a module with `add_parser(subparsers)`.

A subcommand's parser sets `handler`, a function that takes the parsed arguments and may return an
exit status. Slow modules are imported lazily, so `--help` does not load them.
"""

import argparse
from collections.abc import Sequence

from .. import __version__
from . import evaluate, export, fit, predict, run

SUBCOMMANDS = (fit, predict, evaluate, export, run)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="tinygrad-mlp", description="Train dense neural networks on a CPU."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    return arguments.handler(arguments) or 0
