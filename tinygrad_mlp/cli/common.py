"""Reading options, output path checks and error handling for the table commands."""

import argparse
import contextlib
import csv
import functools
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ..errors import DivergenceError, require_module

Handler = Callable[[argparse.Namespace], None]


def parse_number_list(text: str) -> list[float]:
    return [] if text == "none" else [float(item) for item in text.split(",")]


parse_number_list.__name__ = "numbers"  # argparse shows it in "invalid numbers value: ..."
READING_OPTIONS: dict[str, dict[str, Any]] = {
    "sheet": {
        "metavar": "NAME",
        "help": "the workbook's sheet (default: the largest that matches)",
    },
    "header": {"type": int, "metavar": "LINE", "help": "the line of column names, or 0 for none"},
    "separator": {"metavar": "CHAR", "help": "a character, 'tab' or 'space'"},
    "encoding": {"metavar": "NAME", "help": "if not UTF-8, UTF-16 or Windows-1252"},
    "decimal": {
        "choices": [".", ","],
        "metavar": "CHAR",
        "help": "'.' or ',', for values like 1,234",
    },
    "dates": {"choices": ["dmy", "mdy"], "help": "day or month first, as in 01/02/2024"},
    "missing": {
        "type": parse_number_list,
        "metavar": "NUMBERS",
        "help": "missing-value codes, as in --missing=-200,-1, or 'none'",
    },
}
OUTPUT_DESCRIPTIONS = {
    "model": "a model that `fit` saved",
    "report": "a report that tinygrad-mlp wrote",
    "graph": "a graph that `export` wrote",
    "predictions": "predictions with the same columns",
}
REPORT_SIGNATURE = re.compile(rb"; img-src data:[^<]*<title>(Predicting|Evaluating) ")
ONNX_SIGNATURE = b"\x08\x09\x12\x0ctinygrad_mlp"  # the IR version, then the producer's name
INTERVAL_COLUMN = re.compile(r"(lower|upper|set)\(.*\)")
SIGNATURE_BYTES = 2**20  # how much of an existing output is read to identify its kind


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the table (each is detected if omitted)")
    for name, settings in READING_OPTIONS.items():
        group.add_argument(f"--{name}", **settings)


def get_reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in READING_OPTIONS}


def add_force_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="replace a file that is not an earlier output"
    )


def add_model_arguments(parser: argparse.ArgumentParser, table_help: str) -> None:
    """Add the arguments of a command that applies a saved model to a table."""
    add = parser.add_argument
    add("model", type=Path, help="a file that `fit --out` wrote")
    add("table", type=Path, help=table_help)
    add("--allow-empty", action="store_true", help="accept an input column that has no values")
    add_force_option(parser)
    add_reading_options(parser)


def add_summary_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--report", type=Path, metavar="FILE", help="where to write an HTML report")
    add("--json", action="store_true", help="print one JSON object in place of the summary")


def check_output_paths(
    inputs: list[Path],
    outputs: Mapping[str, Path | None],
    force: bool,
    prediction_columns: Collection[str] = (),
) -> None:
    """Raise ValueError unless each of `outputs` is writable, and writing it loses no data.

    Args:
        inputs: the files that the command reads. They are never replaced.
        outputs: the path, if any, for each kind in OUTPUT_DESCRIPTIONS.
        force: whether to replace a file that is not an earlier output of the same kind.
        prediction_columns: the header of the predictions that will be written.
    """
    used_paths = list(inputs)
    for kind, path in outputs.items():
        if path is None:
            continue
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # raises OSError for a symlink loop or an overlong name
        resolved = Path(os.path.realpath(path))
        for other in used_paths:
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else str(resolved) == os.path.realpath(other):
                raise ValueError(f"Writing {path} would overwrite {other}. Choose another name.")
        directory = resolved.parent
        if path.is_dir():
            raise ValueError(f"{path} is a directory. Pass the path of a file in it.")
        if not directory.is_dir():
            raise ValueError(f"Cannot write {path}: create the directory {directory} first.")
        if not os.access(path if path.exists() else directory, os.W_OK):
            raise ValueError(f"Cannot write {path}: permission denied.")
        if path.is_file() and not (force or _is_replaceable(path, kind, prediction_columns)):
            raise ValueError(
                f"{path} exists, and does not hold {OUTPUT_DESCRIPTIONS[kind]}. Choose another "
                "name, or pass --force to replace it."
            )
        if kind == "report":
            require_module("matplotlib", "tables")
        used_paths.append(path)


def _is_replaceable(path: Path, kind: str, prediction_columns: Collection[str]) -> bool:
    """Return whether the file `path` is empty, or is an earlier output of `kind`."""
    with path.open("rb") as file:
        if not (head := file.read(SIGNATURE_BYTES)):
            return True
    if kind == "model":  # a safetensors file is an 8-byte length, then a JSON header
        return head[8:9] == b"{" and b"tinygrad_mlp.tables" in head
    if kind == "graph":
        return head.startswith(ONNX_SIGNATURE)
    if kind == "report":
        return head.startswith(b"<!doctype html>") and REPORT_SIGNATURE.search(head) is not None

    def remove_intervals(names: Collection[str]) -> list[str]:
        return [name.lstrip("'") for name in names if not INTERVAL_COLUMN.fullmatch(name)]

    lines = head[: csv.field_size_limit()].decode("utf-8-sig", "replace").splitlines()
    headers = (next(csv.reader(lines, delimiter=separator), []) for separator in ",;")
    return remove_intervals(prediction_columns) in map(remove_intervals, headers)


def print_message(text: object, stream: Any) -> None:
    """Print `text` to `stream`, escaping characters that its encoding cannot represent."""
    encoding = stream.encoding or "utf-8"
    print(str(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def report_user_errors(handler: Handler) -> Callable[[argparse.Namespace], int]:
    """Wrap `handler` to turn an expected exception into a one-line message and an exit status."""

    @functools.wraps(handler)
    def wrapper(arguments: argparse.Namespace) -> int:
        try:
            handler(arguments)
        except BrokenPipeError:  # the consumer, such as `head`, closed the pipe
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt:
            print_message("tinygrad-mlp: interrupted.", sys.stderr)
            return 130
        except MemoryError:
            print_message("tinygrad-mlp: out of memory. Use a sample of the rows.", sys.stderr)
            return 1
        except (ValueError, OSError, ImportError, DivergenceError) as error:
            print_message(f"tinygrad-mlp: {error}", sys.stderr)
            return 1
        return 0

    return wrapper
