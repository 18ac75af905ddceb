"""Input limits, `TableError`, and helpers that format error messages."""

import difflib
from collections.abc import Iterable

MAX_BYTES = 2**31  # size of a file, or of a decompressed workbook
MAX_CELLS = 200_000_000
MAX_FEATURE_CELLS = 400_000_000  # cells of the feature matrix; above it, rare categories are merged
MAX_COLUMNS = 20_000
MAX_CLASSES = 1_000
MAX_WEIGHTS = 100_000_000
MAX_NUMBER = 1e30
MIN_ROWS = 10  # rows with a target; also the distinct rows needed for a test split


class TableError(ValueError):
    """A table or a model file is invalid. The message gives the cause and the fix."""


def check_table_size(row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise TableError(
            f"The table has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Put one example on each row, or remove columns."
        )
    if row_count * column_count > MAX_CELLS:
        raise TableError(
            f"The table spans at least {row_count:,} rows by {column_count:,} columns, and the "
            f"limit is {MAX_CELLS:,} cells. Use a sample of the rows, or delete any stray, distant "
            "cell."
        )


def check_file_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise TableError(
            f"The file holds {byte_count / 2**30:.1f} GiB, and the limit is {MAX_BYTES / 2**30:g} "
            "GiB. Use a sample of the rows."
        )


def quote_items(texts: Iterable[object], max_count: int = 8) -> str:
    """Join up to `max_count` of `texts`, each quoted, truncated and with escapes.

    >>> quote_items(["a", "b", "c"], max_count=2)
    "'a', 'b' and 1 more"
    """
    texts = list(texts)
    quoted = [
        repr(text if len(text) <= 60 else text[:57] + "...") for text in map(str, texts[:max_count])
    ]
    return ", ".join(quoted) + (
        f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    )


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest_name(name: str, names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest of `names` to `name`, or "" if none is close."""
    folded = {other.casefold(): other for other in names}
    matches = difflib.get_close_matches(name.casefold(), folded, n=1)
    matches = matches or [other for other in folded if name.casefold() in other]
    return f" Did you mean {quote_items([folded[matches[0]]])}?" if matches else ""
