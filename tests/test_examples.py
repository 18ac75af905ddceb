"""Run the examples and the code blocks of the README and the docs, and check the docs' links."""

import gzip
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        output = capsys.readouterr().out
        assert "compiled=True" in output
        return float(re.search(r"held-out rows: ([\d.]+)%", output)[1])

    return run_example


def test_digits_reaches_96_percent_compiled(run_example):
    pytest.importorskip("sklearn")
    assert run_example("digits.py") >= 96


def test_fashion_mnist_trains_on_idx_files(run_example, tmp_path):
    rng = np.random.default_rng(0)
    for split, row_count in (("train", 600), ("t10k", 50)):
        labels = rng.integers(10, size=row_count, dtype=np.uint8)
        images = rng.integers(40, size=(row_count, 28, 28), dtype=np.uint8)
        images[np.arange(row_count), 2 * labels] = (
            255  # the index of the bright row encodes the label
        )
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            path = tmp_path / f"{split}-{name}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes(), compresslevel=1))
    assert run_example("fashion_mnist.py", tmp_path) >= 95


def test_fashion_mnist_reports_missing_file(run_example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_example("fashion_mnist.py", tmp_path)
    assert "train-images-idx3-ubyte.gz is missing" in capsys.readouterr().err


def extract_code_blocks(page_path):
    return re.findall(
        r"^```python\n(.*?)^```", page_path.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


PAGE_PATHS = [
    page_path
    for page_path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    if extract_code_blocks(page_path)
]


@pytest.mark.parametrize("page_path", sorted(PAGE_PATHS), ids=lambda page_path: page_path.name)
def test_code_blocks_print_documented_output(page_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "__main__"}
    for code_block in extract_code_blocks(page_path):
        exec(compile(code_block, str(page_path), "exec"), namespace)
        output = capsys.readouterr().out
        for expected_text in re.findall(r"# prints (.*)", code_block):
            assert expected_text in output


def test_reference_page_matches_docstrings():
    generator = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    expected = generator["render_reference"]()
    assert generator["REFERENCE_PATH"].read_text("utf-8") == expected, "Run docs/make_reference.py."


@pytest.mark.parametrize(
    "page_path", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda path: path.name
)
def test_relative_links_and_anchors_resolve(page_path):
    prose = re.sub(r"```.*?```", "", page_path.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page_path.parent / path if path else page_path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
