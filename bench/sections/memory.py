"""Peak resident memory of a process that trains with Adam on shuffled batches."""

import sys
from dataclasses import replace

from ..jobs import WORKLOADS
from ..report import format_number
from . import Session
from .subprocesses import run_script

MEGABYTE = 2**20
# On Linux, getrusage also counts the peak of the process that launched this one.
PEAK_BYTES_EXPRESSIONS = {
    "linux": "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024",
    "darwin": "__import__('resource').getrusage(0).ru_maxrss",
}
SCRIPT = """
from bench.implementations import IMPLEMENTATIONS
from bench.jobs import Job
IMPLEMENTATIONS[{name!r}].load_builder()({job!r}).train({epochs})
print({peak_expression})
"""


def run_section(session: Session) -> None:
    report = session.report
    names = [entry.name for entry in session.filter_implementations("fit", "eager", "torch")]
    interfaces = [name for name in names if name != "torch"]
    if not interfaces:
        return
    if sys.platform not in PEAK_BYTES_EXPRESSIONS:
        report.write_line("\nPeak memory is measured only on Linux and macOS.")
        return

    def measure_peak_megabytes(
        name: str, workload: str, epochs: int = 3, **overrides: int
    ) -> float | None:
        job = replace(WORKLOADS[workload], optimizer="adam", shuffle=True, **overrides)
        script = SCRIPT.format(
            name=name, job=job, epochs=epochs, peak_expression=PEAK_BYTES_EXPRESSIONS[sys.platform]
        )
        size = run_script(report, f"{name} on {workload}", script)
        return size and size / MEGABYTE

    def measure_and_report(
        label: str, selected_names: list[str], *job: object, **overrides: int
    ) -> dict:
        peaks = {name: measure_peak_megabytes(name, *job, **overrides) for name in selected_names}
        cells = {name: format_number(size) if size else "FAILED" for name, size in peaks.items()}
        report.write_row(label, *(cells.get(name, "-") for name in names))
        report.data.setdefault("peak_megabytes", {})[label] = peaks
        return peaks

    report.start_table("Peak memory of the process, in MB", ["job", *names], (20,))
    # Fills the kernel cache, to exclude the compiler's memory.
    for name in interfaces:
        measure_peak_megabytes(name, "tabular")
    peaks = {
        label: measure_and_report(label, names, label) for label in ["tabular", "mnist", "wide"]
    }
    for name in interfaces if "torch" in names else []:
        ratios = {
            label: row_peaks["torch"] / row_peaks[name] if all(row_peaks.values()) else None
            for label, row_peaks in peaks.items()
        }
        report.add_minimum(f"peak memory, torch / {name}", ratios, "x")

    for name, peak in measure_and_report("mnist, 50 epochs", interfaces, "mnist", 50).items():
        growth = peaks["mnist"][name] and peak and peak - peaks["mnist"][name]
        report.add_metric(f"growth of {name}'s peak from 3 to 50 epochs", growth, " MB")
    if "fit" not in names:
        return
    mnist, baseline_peak = WORKLOADS["mnist"], peaks["mnist"]["fit"]
    added_megabytes = (60_000 - mnist.row_count) * mnist.widths[0] * 4 / MEGABYTE
    large_data_peaks = measure_and_report("mnist, 60,000 rows", ["fit"], "mnist", row_count=60_000)
    large_data_peak = large_data_peaks["fit"]
    copy_count = (
        baseline_peak and large_data_peak and (large_data_peak - baseline_peak) / added_megabytes
    )
    report.add_metric("copies of the data held during fit", copy_count, "")
