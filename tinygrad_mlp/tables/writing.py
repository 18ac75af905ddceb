"""Predictions as CSV that is safe to open in a spreadsheet."""

import re

import pandas as pd

# Matches the start of a formula under any separator. A bare sign or a signed number is a value.
FORMULA_START = re.compile(r"(^|[,;\t\n\r])(?=[\s\"]*(?:[=@]|[-+](?![\d.,]*$)))")


def escape_formula(cell: object) -> object:
    """Insert an apostrophe wherever a spreadsheet would parse `cell` as a formula.

    >>> [escape_formula(cell) for cell in ["=1+1", "-A1", "-", "-2.5", "a;@b", -3]]
    ["'=1+1", "'-A1", '-', '-2.5', "a;'@b", -3]
    """
    return FORMULA_START.sub(r"\1'", cell) if isinstance(cell, str) else cell


def to_csv(frame: pd.DataFrame, *, semicolons: bool = False) -> str:
    """Return `frame` as CSV text, with an apostrophe before any text that resembles a formula.

    `semicolons=True` writes semicolons and decimal commas, as Excel expects in Brazil and much of
    Europe.
    """
    columns = [
        column
        if pd.api.types.is_numeric_dtype(column)
        else column.astype("category").map(escape_formula)
        for _, column in frame.items()
    ]
    return pd.concat(columns, axis=1).to_csv(
        header=[str(escape_formula(name)) for name in frame],
        index=False,
        sep=";" if semicolons else ",",
        decimal="," if semicolons else ".",
        lineterminator="\n",
    )
