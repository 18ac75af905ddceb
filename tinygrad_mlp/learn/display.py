"""Formatting results as text for a terminal and as HTML for a notebook."""

from collections.abc import Container, Iterable, Sequence
from html import escape


class TextRepr:
    """Uses `str` as its `repr`, so that an interactive prompt shows it without `print`."""

    def __repr__(self) -> str:
        return str(self)


class Markup(str):
    """HTML, which is not escaped again."""


def format_text_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Container[int]
) -> str:
    """Return aligned columns. The columns whose indices are in `numeric` are right-aligned."""
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    lines = [
        "  ".join(
            cell.rjust(width) if column in numeric else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in (header, ["-" * width for width in widths], *rows)
    ]
    return "\n".join(lines)


def format_html_table(header: Sequence[str], rows: Iterable[Sequence[str]], caption: str) -> str:
    """Return an HTML table. Cells keep their line breaks, and are escaped unless Markup."""
    style = "text-align:left;vertical-align:top;padding:2px 10px"
    head = "".join(f'<th style="{style}">{escape(cell)}</th>' for cell in header)
    cell_tag = f'<td style="{style};white-space:pre-wrap;font-family:monospace">'
    cells = ((c if isinstance(c, Markup) else escape(c) for c in row) for row in rows)
    body = "".join("<tr>" + "".join(f"{cell_tag}{c}</td>" for c in row) + "</tr>" for row in cells)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'{table}<p style="white-space:pre-wrap">{escape(caption)}</p>'
