import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.tables.samples import make_houses, write_csv
from tinygrad_mlp import tables
from tinygrad_mlp.cli import main
from tinygrad_mlp.estimators import MLPClassifier

FIT = "fit casas.csv --target porte --drop valor"


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_csv(make_houses(), "casas.csv", brazilian=True)

    def run_cli(command_line):
        status = main(command_line.split())
        return status, *capsys.readouterr()

    return run_cli


def test_fit_then_predict(run_cli):
    status, stdout, stderr = run_cli(f"{FIT} --out m.safetensors --report r.html --progress")
    assert status == 0 and "Searching" in stderr
    assert all(text in stdout for text in ("decimal comma", "Classification", "linear", "trivial"))
    assert "Confusion matrix" in Path("r.html").read_text(encoding="utf-8")

    write_csv(new_rows := make_houses(40, seed=1).drop(columns="valor"), "new.csv")
    status, stdout, _ = run_cli("predict m.safetensors new.csv")
    actual = pd.read_csv(io.StringIO(stdout))
    assert list(actual) == ["id", "porte", "p(grande)", "p(média)"]
    assert (actual["porte"] == new_rows["porte"]).mean() > 0.89

    assert run_cli("predict m.safetensors new.csv --out p.csv --semicolons") == (0, "", "")
    assert Path("p.csv").read_bytes().startswith("\ufeffid;porte;".encode())
    pd.testing.assert_frame_equal(pd.read_csv("p.csv", sep=";", decimal=","), actual)


def test_json_output_is_valid_and_deterministic(run_cli):
    command_line = "fit casas.csv --target 5 --target área --hidden 4,2 --json --seed"
    first, repeated, other = (
        json.loads(run_cli(f"{command_line} {seed}")[1]) for seed in (1, 1, 2)
    )
    assert (first["task"], first["rows"], first["hidden"]) == ("regression", 150, [4, 2])
    assert first["targets"] == ["valor", "área"] and first["columns"]["cidade"] == "text"
    assert first == repeated and first["test"]["r2"] != other["test"]["r2"]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit casa.csv --target porte", "no file casa.csv. Did you mean 'casas.csv'"),
        ("fit casas.csv --target prote", "Did you mean 'porte'"),
        ("fit empty.csv --target porte", "empty"),
        ("fit one.csv --target porte", "only one class"),
        ("fit . --target porte", "Cannot read"),
        (f"{FIT} --report nowhere/r.html", "create the directory"),
        (f"{FIT} --report model", "would overwrite"),
        ("predict model casas.csv", "Cannot load the model"),
        ("predict absent casas.csv", "Cannot read the model"),
    ],
)
def test_user_error_prints_one_line_and_preserves_model(run_cli, command_line, message):
    Path("empty.csv").touch()
    write_csv(make_houses().assign(porte="a"), "one.csv")
    Path("model").write_text("earlier")
    status, stdout, stderr = run_cli(
        command_line + " --force --out model" * command_line.startswith("fit")
    )
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert message in stderr
    assert Path("model").read_text() == "earlier"


@pytest.mark.parametrize(
    "patch_target", [(MLPClassifier, "fit"), (tables, "report"), (os, "fsync")]
)
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, OSError(28, "Disk full")])
def test_failed_run_preserves_existing_model(run_cli, monkeypatch, patch_target, error):
    def raise_error(*arguments, **options):
        raise error

    Path("model").write_text("earlier")
    monkeypatch.setattr(*patch_target, raise_error)
    status, _, stderr = run_cli(
        f"{FIT} --hidden 0 --force --out model" + " --report r" * (tables in patch_target)
    )
    assert status == (130 if error is KeyboardInterrupt else 1) and stderr.count("\n") == 1
    assert Path("model").read_text() == "earlier"
    assert sorted(os.listdir()) == ["casas.csv", "model"]


@pytest.mark.parametrize("name", ["casas.csv", "directory/../casas.csv", "symlink", "hardlink"])
@pytest.mark.parametrize(
    "command_line",
    [f"{FIT} --out", f"{FIT} --report", "predict m casas.csv --out", "predict casas.csv t --out"],
)
def test_output_cannot_overwrite_input(run_cli, command_line, name):
    before = Path("casas.csv").read_bytes()
    os.mkdir("directory"), os.symlink("casas.csv", "symlink"), os.link("casas.csv", "hardlink")
    status, _, stderr = run_cli(f"{command_line} {name}")
    assert status == 1 and "would overwrite" in stderr
    assert Path("casas.csv").read_bytes() == before


def test_help_skips_slow_imports():
    arguments = [sys.executable, "-X", "importtime", "-m", "tinygrad_mlp", "fit", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--target" in result.stdout and "numpy" in imported
    assert imported.isdisjoint({"pandas", "sklearn", "numba", "matplotlib"})


@pytest.mark.parametrize(
    ("module", "command_line"),
    [("clevercsv", FIT), ("matplotlib", f"{FIT} --report r.html"), ("pandas", "predict m t.csv")],
)
def test_missing_extra_prints_install_command(tmp_path, module, command_line):
    source = (
        f"import sys; sys.modules[{module!r}] = None\n"
        "from tinygrad_mlp.cli import main; sys.exit(main())"
    )
    arguments = [sys.executable, "-c", source, *command_line.split()]
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert module in result.stderr and 'pip install ".[tables]"' in result.stderr
