"""The benchmark's command line and summary. No assertion depends on a duration."""

import json

import pytest

pytest.importorskip("scipy")

from bench.cli import main
from bench.report import Report


def test_implementation_error_is_reported_with_exit_status_1(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    failing_path = tmp_path / "broken.py"
    failing_path.write_text("def backprop(params, x, y):\n    raise KeyError('lost')\n")
    arguments = ["train", "-w", "xor", "-o", "sgd", "-i", "numpy", "--rounds", "1"]

    assert main([*arguments, "--mine", str(failing_path), "--output-directory", str(tmp_path)]) == 1

    assert "mine FAILED with KeyError: 'lost'" in capsys.readouterr().out
    results = json.loads((tmp_path / "results.json").read_text())["train"]["xor/sgd"]
    assert results["numpy"]["seconds"] > 0
    assert results["mine"]["seconds"] is None
    assert "| xor/sgd" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-w", "xr"], "no workload 'xr'. Choose from: xor"),
        (["-w", "mnist", "-o", "rprop"], "only on full-batch"),
        (["--mine", "absent.py"], "no file absent.py"),
    ],
)
def test_invalid_options_print_usage_errors(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_summary_reports_geometric_means_and_minima(capsys):
    report = Report()
    report.add_geometric_mean("geometric", [1, 16])
    report.add_geometric_mean("one failed", [100, None])
    report.add_minimum("speed-up", {"a": 3, "b": 1.5}, "x")
    report.add_metric("duration", 1.2, " s")
    report.write_summary()
    rows = capsys.readouterr().out.splitlines()[-4:]
    assert [[cell_text.strip() for cell_text in row.split("|")[1:-1]] for row in rows] == [
        ["geometric, mean of 2", "4.00x"],
        ["one failed, mean of 2", "-"],
        ["speed-up, minimum (b)", "1.50x"],
        ["duration", "1.20 s"],
    ]
