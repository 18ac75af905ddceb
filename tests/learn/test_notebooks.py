"""The tutorial's notebooks match its Markdown. tests/test_examples.py runs the code."""

from pathlib import Path

import pytest

jupytext = pytest.importorskip("jupytext")

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial"


def read_cells(path):
    return [(cell.cell_type, cell.source) for cell in jupytext.read(path).cells]


@pytest.mark.parametrize("page", sorted(TUTORIAL.glob("[0-9]*.md")), ids=lambda path: path.stem)
def test_notebook_matches_markdown_chapter(page):
    fix_message = f"Run: jupytext --to notebook docs/tutorial/{page.name}"
    assert read_cells(page.with_suffix(".ipynb")) == read_cells(page), fix_message
