"""`tinygrad-mlp run`: execute an unmodified PyTorch script with this library as `torch`."""

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

from .torch_alias import install_torch_alias


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a PyTorch script on this library",
        description="Run a Python script in which `import torch` imports this library.",
    )
    # One argument takes the script and all that follows, so that even `--` reaches the script.
    parser.add_argument(
        "command", nargs=argparse.PARSER, metavar="script.py", help="the script and its arguments"
    )
    parser.set_defaults(handler=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    script = Path(arguments.command[0]).absolute()
    if not script.is_file():
        print(f"tinygrad-mlp run: there is no file {script}.", file=sys.stderr)
        return 2
    install_torch_alias()
    sys.argv = list(arguments.command)
    sys.path[0] = str(script.resolve().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_code.co_filename != str(script):
            traceback = traceback.tb_next  # omit the frames above the script, as `python` does
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return 1
    return 0
