"""Charts of the benchmark's results."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from .implementations import IMPLEMENTATIONS
from .report import format_number

MAX_COLUMN_COUNT = 4
TINYGRAD_MLP_COLOR, PEER_COLOR = "#d1495b", "#8da2b5"


def save_chart(times: dict[str, dict[str, dict]], path: Path) -> None:
    """Save one panel per job to `path`. `times` is the "train" object of results.json."""
    names = list(next(iter(times.values())))
    colors = [
        TINYGRAD_MLP_COLOR
        if name in IMPLEMENTATIONS and IMPLEMENTATIONS[name].is_tinygrad_mlp
        else PEER_COLOR
        for name in names
    ]
    column_count, row_count = min(MAX_COLUMN_COUNT, len(times)), -(-len(times) // MAX_COLUMN_COUNT)
    size = 1.5 + 3.4 * max(column_count, 2), 0.8 + row_count * (0.7 + 0.2 * len(names))
    chart = Figure(figsize=size, layout="constrained")
    panels = chart.subplots(
        row_count, column_count, sharex=True, sharey=True, squeeze=False
    ).ravel()
    max_ratio = 1.0
    for panel, (job, results) in zip(panels, times.items()):
        min_seconds = min(
            (timing["seconds"] for timing in results.values() if timing["seconds"]), default=1
        )
        for index, result in enumerate(results.values()):
            if result["seconds"]:
                bar_length = result["seconds"] / min_seconds
                label = f"{format_number(result['seconds'] * 1e6)} µs"
                panel.barh(index, bar_length, color=colors[index])
            else:
                bar_length, label = 0.5, "skipped" if result["skipped"] else "failed"
            panel.text(bar_length * 1.1, index, label, va="center", size=8)
            max_ratio = max(max_ratio, bar_length)
        panel.set_title(job, size=10, loc="left")
        panel.tick_params(labelbottom=True, labelsize=8)
        panel.spines[["top", "right"]].set_visible(False)
    for unused_panel in panels[len(times) :]:
        unused_panel.set_visible(False)
    panels[0].set(xscale="log", xlim=(0.5, 2 * max_ratio**1.25), ylim=(len(names) - 0.4, -0.6))
    panels[0].set_yticks(range(len(names)), names)
    panels[0].xaxis.set(major_locator=LogLocator(numticks=9), minor_formatter=NullFormatter())
    panels[0].xaxis.set_major_formatter("{x:,g}x")
    chart.suptitle("Time for one training step (tinygrad_mlp in red; shorter is better)")
    chart.supxlabel("multiple of the fastest implementation's time, on a log scale", size=10)
    chart.savefig(path, dpi=110)


def save_speedup_chart(data: dict[str, dict], path: Path) -> None:
    """Save the speed-ups of plain loops over PyTorch to `path`. `data` is that of results.json."""
    titles = {"programs": "Whole programs, warm-up included", "models": "One training step"}
    chart = Figure(figsize=(8, 2.8), layout="constrained")
    for panel, (section, title) in zip(chart.subplots(1, 2, sharex=True), titles.items()):
        speedups = {
            name.replace("_", " "): results["torch"]["seconds"] / results["eager"]["seconds"]
            for name, results in data[section].items()
            if name != "readme"
        }
        names = sorted(speedups, key=speedups.get)
        bars = panel.barh(names, [speedups[name] for name in names], color=TINYGRAD_MLP_COLOR)
        panel.bar_label(bars, fmt="{:.1f}x", padding=2, size=9)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(title, size=10, loc="left")
        panel.margins(x=0.12)
        panel.xaxis.set_major_formatter("{x:g}x")
        panel.spines[["top", "right"]].set_visible(False)
    chart.supxlabel("speed of unchanged code, as a multiple of PyTorch's (the line)", size=10)
    chart.savefig(path, dpi=110)
