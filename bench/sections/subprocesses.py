"""Run a script in a new interpreter, for measurements that earlier work would affect."""

import os
import subprocess
import sys
from pathlib import Path

from ..report import Report


def run_script(report: Report, label: str, script: str, **environment: str) -> float | None:
    """Return the last number that `script` prints. On failure, record it and return None."""
    lines = run_python(report, label, ["-c", script], **environment)
    return float(lines[-1]) if lines else None


def run_python(report: Report, label: str, arguments: list[str], **environment: str) -> list[str]:
    """Return the lines that `python arguments` prints. On failure, record it and return []."""
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    stderr_lines = process.stderr.strip().splitlines()
    if process.returncode:
        report.record_failure(
            "subprocess",
            label,
            stderr_lines[-1] if stderr_lines else f"status {process.returncode}",
        )
        return []
    if stderr_lines:
        report.notes.setdefault(f"stderr: {' '.join(stderr_lines)}", []).append(label)
    return process.stdout.splitlines()
