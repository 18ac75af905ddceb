"""Run time of the unchanged PyTorch programs in `bench/programs`, each in a new process.

The time starts after `import torch`, so it includes warm-up and whatever a library imports lazily.
"""

import math
import re
import tempfile
from pathlib import Path

from ..implementations import Implementation
from ..report import Report, compute_speedup, format_result, format_speedup
from ..runner import Result
from ..workers import THREAD_VARIABLES
from . import Session
from .subprocesses import run_python

PROGRAM_PATHS = sorted((Path(__file__).parents[1] / "programs").glob("*.py"))
LAUNCHERS = {"eager": ["-m", "tinygrad_mlp", "run"], "torch": ["-P"]}
MAX_ROUND_COUNT = 2  # the first round fills the kernel and bytecode caches


def is_same_output(line: str, expected_line: str) -> bool:
    """Return True if the numbers in `line` and `expected_line` agree to 1%."""
    numbers, expected = (re.findall(r"-?\d+\.?\d*", text) for text in (line, expected_line))
    return len(numbers) == len(expected) and all(
        math.isclose(float(a), float(b), rel_tol=0.01) for a, b in zip(numbers, expected)
    )


def write_readme_program(directory: Path) -> Path:
    """Write the README's first program to `directory`, with PyTorch's imports."""
    text = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    source = text.split("```python\n")[1].split("```")[0]
    (path := directory / "readme.py").write_text(source.replace("tinygrad_mlp", "torch"), "utf-8")
    return path


def time_program(
    report: Report, path: Path, implementations: list[Implementation], round_count: int
) -> dict[str, Result]:
    """Return the shortest time of each implementation, over rounds and thread settings."""
    results, first_lines = {entry.name: Result() for entry in implementations}, {}
    cases = [(entry.name, count) for entry in implementations for count in entry.thread_settings]
    for name, thread_count in cases * round_count:
        environment = dict.fromkeys(THREAD_VARIABLES, str(thread_count)) if thread_count else {}
        environment["PYTHONDONTWRITEBYTECODE"] = ""  # or each lazy import would compile its source
        arguments = [*LAUNCHERS[name], "bench/time_program.py", str(path)]
        if lines := run_python(report, f"{name} on {path.stem}", arguments, **environment):
            result, seconds, first_lines[name] = results[name], float(lines[-1]), lines[0]
            result.samples.append(seconds)
            if seconds == min(result.samples):
                result.seconds, result.thread_count = seconds, thread_count
    # Training amplifies rounding differences, so only the first progress line is compared.
    if len(first_lines) == 2 and not is_same_output(*first_lines.values()):
        results["eager"] = Result(failed="output {eager!r}, not {torch!r}".format(**first_lines))
    return results


def run_section(session: Session) -> None:
    report, implementations = session.report, session.filter_implementations(*LAUNCHERS)
    if not implementations:
        return
    report.start_table(
        "Seconds for an unchanged program, after `import torch` (* fastest on all cores)",
        ["program", *(entry.name for entry in implementations), "speed-up"],
    )
    ratios, round_count = {}, min(session.runner.round_count, MAX_ROUND_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        for path in (*PROGRAM_PATHS, write_readme_program(Path(directory))):
            results = time_program(report, path, implementations, round_count)
            ratios[path.stem] = compute_speedup(results, "eager", "torch")
            cells = [format_result(result, scale=1) for result in results.values()]
            report.write_row(path.stem, *cells, format_speedup(ratios[path.stem]))
            report.record_results("programs", path.stem, results)
    del ratios["readme"]  # a showcase, which would bias the mean
    if len(implementations) == 2:
        report.add_geometric_mean("eager : torch, programs", list(ratios.values()))
        report.add_minimum("eager : torch, programs", ratios, "x")
