"""The programs in examples/pytorch print the same under PyTorch and under `tinygrad-mlp run`."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = sorted((Path(__file__).parents[2] / "examples" / "pytorch").glob("*.py"))
NUMBER = re.compile(r"(\d+\.\d+(?:e[-+]\d+)?)")


def get_last_digit_unit(number):
    digits, _, exponent = number.partition("e")
    return 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_program_output_matches_pytorch(torch, program, capsys):
    pytest.importorskip("sklearn")
    try:
        runpy.run_path(str(program), run_name="__main__")
    finally:
        torch.set_default_dtype(torch.float32)
    command = [sys.executable, "-m", "tinygrad_mlp", "run", program]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    actual, expected = NUMBER.split(process.stdout), NUMBER.split(capsys.readouterr().out)
    assert actual[::2] == expected[::2] and len(actual) > 5
    for actual_number, expected_number in zip(actual[1::2], expected[1::2]):
        tolerance = 1.5 * get_last_digit_unit(
            expected_number
        )  # the last digit may round either way
        assert float(actual_number) == pytest.approx(float(expected_number), abs=tolerance)
