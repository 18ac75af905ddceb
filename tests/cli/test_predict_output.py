"""`predict` lines its rows up with the input's, and no command replaces a file of another kind."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tinygrad_mlp import tables
from tinygrad_mlp.cli import main

FIT = "fit train.csv --target price --hidden 0"
PREDICT = "predict model new.csv"


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    area, age = np.random.default_rng(0).integers(10, 900, (2, 100))
    frame = pd.DataFrame({"lot": [f"L{n}" for n in range(100)], "area": area, "age": age})
    frame["price"] = 1000 + 10 * area - age
    frame.to_csv(path := tmp_path_factory.mktemp("training") / "train.csv", index=False)
    return frame, tables.fit_table(tables.read_table(path), "price", hidden=[]).model


@pytest.fixture
def run_cli(training, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    training[0].to_csv("train.csv", index=False)
    tables.save_model(training[1], "model")

    def run_cli(command_line, new_rows="lot,area,age\nA,100,20\n"):
        Path("new.csv").write_text(new_rows)
        return main(command_line.split()), *capsys.readouterr()

    return run_cli


def test_identifiers_come_first_verbatim_and_empty_rows_stay(run_cli):
    rows = "area,age,LOT,owner_id\n,,,\n100,20,007,1.50\n,,,\n\n500,20,007,NA\n,,,\n"
    lines = [line.split(",") for line in run_cli(PREDICT, rows)[1].splitlines()]
    assert lines[0] == ["lot", "owner_id", "price"]
    assert [line[:2] for line in lines[2::2]] == [["007", "1.50"], ["007", "NA"]]
    assert lines[1::2] == [["", "", ""]] * 3
    assert [float(line[2]) for line in lines[2::2]] == pytest.approx([1980, 5980], rel=0.05)


def test_empty_input_column_needs_allow_empty(run_cli):
    rows = "lot,area,age\nA,,20\nB,NA,30\n"
    status, stdout, stderr = run_cli(PREDICT, rows)
    assert (status, stdout) == (1, "") and "'area'" in stderr
    assert len(run_cli(f"{PREDICT} --allow-empty", rows)[1].splitlines()) == 3


@pytest.mark.parametrize("command_line", [f"{FIT} --out", f"{FIT} --report", f"{PREDICT} --out"])
def test_output_replaces_another_kind_only_with_force(run_cli, command_line):
    Path("output").write_bytes(expected := Path("train.csv").read_bytes())
    status, _, stderr = run_cli(f"{command_line} output")
    assert status == 1 and "--force" in stderr and Path("output").read_bytes() == expected
    assert run_cli(f"{command_line} output --force")[0] == 0
    assert Path("output").read_bytes() != expected
    assert run_cli(f"{command_line} output")[0] == 0


def test_predictions_replace_those_written_with_other_options(run_cli):
    assert run_cli(f"{PREDICT} --out output --semicolons --interval 0.9")[0] == 0
    assert Path("output").read_text().startswith("lot;price;lower(price);upper(price)\n")
    assert run_cli(f"{PREDICT} --out output")[0] == 0


def test_force_never_replaces_an_input(run_cli):
    assert "would overwrite" in run_cli(f"{PREDICT} --out model --force")[2]
