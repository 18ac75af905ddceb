"""The PROBEN1 protocol, on a small file of the same format."""

import sys

import numpy as np
import pytest

from bench import proben1

HEADER = """bool_in=0
real_in=2
bool_out=2
real_out=0
training_examples=60
validation_examples=30
test_examples=20
"""


@pytest.fixture
def data_path(tmp_path):
    x = np.random.default_rng(0).uniform(0, 0.4, (110, 2))
    x[::2, 0] += 0.6
    rows = np.column_stack([x, x[:, 0] > 0.5, x[:, 0] < 0.5])
    np.savetxt(path := tmp_path / "cancer1.dt", rows, header=HEADER.strip(), comments="")
    return path


def run_main(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["proben1.py", *map(str, arguments)])
    proben1.main()


def test_table_lists_measured_and_published_results(data_path, monkeypatch, capsys):
    run_main(monkeypatch, data_path.parent, "--runs", 2)
    row = next(line for line in capsys.readouterr().out.splitlines() if "cancer1" in line).split()
    assert float(row[2]) < 0.5 and row[5:8] == ["1.32", "+-", "0.13"]
    assert float(row[8]) == 0


def test_trials_are_independent(data_path, monkeypatch):
    splits, manual_seed = proben1.read_splits(data_path), proben1.tg.manual_seed
    assert [len(x) for x, _ in splits] == [60, 30, 20]
    monkeypatch.setattr(proben1.tg, "manual_seed", lambda _: manual_seed(0))
    first, second = proben1.run_trials(splits, (4,), 2)
    assert first == second


def test_missing_or_truncated_file_is_reported(data_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_main(monkeypatch, data_path.parent / "elsewhere")
    assert "contains none of cancer1.dt" in capsys.readouterr().err
    data_path.write_text("\n".join(data_path.read_text().splitlines()[:-1]))
    with pytest.raises(SystemExit):
        run_main(monkeypatch, data_path.parent)
    assert "declares shape (110, 4)" in capsys.readouterr().err
