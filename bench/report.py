"""The benchmark report: printed incrementally, and saved as Markdown and JSON."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from .runner import Result


def format_number(value: float) -> str:
    """Format `value` with about three significant digits and no exponent."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 9.995 else f"{value:.2f}"


def format_result(result: Result, scale: float = 1e6) -> str:
    if result.seconds is None:
        return "skipped" if result.skipped else "FAILED"
    return format_number(result.seconds * scale) + ("*" if (result.thread_count or 1) > 1 else "")


def compute_speedup(results: dict[str, Result], interface: str, peer: str) -> float | None:
    times = [results[name].seconds if name in results else None for name in (peer, interface)]
    return times[0] / times[1] if all(times) else None


def format_speedup(ratio: float | None) -> str:
    return "-" if ratio is None else format_number(ratio) + "x"


@dataclass
class SummaryMetric:
    name: str
    value: float | None  # None if a measurement failed
    unit: str


class Report:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.data: dict[str, Any] = {}
        self.summary: list[SummaryMetric] = []
        self.failures: list[str] = []
        self.notes: dict[str, list[str]] = {}  # message -> labels of the rows it applies to
        self.column_widths: list[int] = []

    def write_line(self, line: str = "") -> None:
        self.lines.append(line)
        print(line, flush=True)

    def start_table(
        self, title: str, columns: list[str], column_widths: tuple[int, ...] = (16,)
    ) -> None:
        """Start a Markdown table whose columns are padded to align in a terminal."""
        self.flush_notes()
        self.write_line(f"\n## {title}\n")
        self.column_widths = [
            *column_widths,
            *(max(len(column), 8) for column in columns[len(column_widths) :]),
        ]
        self.write_row(*columns)
        self.write_row(
            "-" * self.column_widths[0],
            *("-" * (width - 1) + ":" for width in self.column_widths[1:]),
        )

    def write_row(self, label: str, *cells: str) -> None:
        padded = [text.rjust(width) for text, width in zip(cells, self.column_widths[1:])]
        self.write_line("| " + " | ".join([label.ljust(self.column_widths[0]), *padded]) + " |")

    def record_results(self, section: str, label: str, results: dict[str, Result]) -> None:
        self.data.setdefault(section, {})[label] = {
            name: asdict(result) for name, result in results.items()
        }
        for name, result in results.items():
            if result.failed:
                self.record_failure(name, label, result.failed)
            elif result.skipped:
                self.notes.setdefault(f"{name} skipped: {result.skipped}", []).append(label)

    def record_failure(self, name: str, label: str, error: str) -> None:
        self.failures.append(f"{name} on {label}: {error}")
        self.notes.setdefault(f"{name} FAILED with {error}", []).append(label)

    def flush_notes(self) -> None:
        if self.notes:
            self.write_line()
        for note, labels in self.notes.items():
            self.write_line(f"- {note} ({', '.join(labels)})")
        self.notes = {}

    def add_metric(self, name: str, value: float | None, unit: str) -> None:
        self.summary.append(SummaryMetric(name, value, unit))

    def add_geometric_mean(self, name: str, ratios: list[float | None]) -> None:
        """Summarize `ratios`. The mean has no value if any ratio is None."""
        if ratios:
            value = None if None in ratios else geometric_mean(ratios)
            self.add_metric(f"{name}, mean of {len(ratios)}", value, "x")

    def add_minimum(self, name: str, values: dict[str, float | None], unit: str) -> None:
        """Summarize `values` by the lowest one and its label. None counts as the lowest."""
        if values:
            label = min(values, key=lambda label: values[label] or 0)
            self.add_metric(f"{name}, minimum ({label})", values[label], unit)

    def write_summary(self) -> None:
        if self.summary:
            width = max(len(metric.name) for metric in self.summary)
            self.start_table("Summary", ["metric", "value"], (width, 9))
            for metric in self.summary:
                text = "-" if metric.value is None else format_number(metric.value) + metric.unit
                self.write_row(metric.name, text)
        self.flush_notes()
        if self.failures:
            self.write_line(f"\nFailures: {len(self.failures)}. Each is listed under its table.")

    def save(self, output_directory: Path) -> None:
        summary = [asdict(metric) for metric in self.summary]
        data = self.data | {"summary": summary, "failures": self.failures}
        (output_directory / "results.json").write_text(
            json.dumps(data, indent=1) + "\n", encoding="utf-8"
        )
        (output_directory / "results.md").write_text("\n".join(self.lines) + "\n", encoding="utf-8")
