"""Judges timings against their targets, and writes the table and the plot."""

import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.timing import OURS, Timing

DOCS = Path(__file__).parents[1] / "docs"
LIMITS = ("index_select", "bare socket")
"""What the hardware allows. They are shown beside the peers, and are not counted among them."""


@dataclass(frozen=True)
class Row:
    work: str
    result: str
    target: str = ""
    met: bool | None = None
    timings: Mapping[str, Timing] = field(default_factory=dict)
    plotted: bool = False


def faster(work: str, timings: Mapping[str, Timing], target: float, *, plotted: bool = False) -> Row:
    """At least `target` times faster than the best peer."""
    best = min((name for name in timings if name not in (OURS, *LIMITS)), key=lambda name: timings[name].median)
    ratio = timings[best].median / timings[OURS].median
    return Row(work, f"{ratio:.3g}× as fast as {best}", f"{target:g}×", ratio >= target, timings, plotted)


def within(work: str, timings: Mapping[str, Timing], target: float) -> Row:
    """At most `target` times the time of the last contender."""
    ratio = timings[OURS].median / timings[other := list(timings)[-1]].median
    return Row(work, f"{ratio:.3g}× the time of {other}", f"at most {target:g}×", ratio <= target, timings)


def table(rows: Sequence[Row]) -> str:
    lines = [["Work", OURS, "Beside it", "Result", "Target"], ["---"] * 5]
    for row in rows:
        others = "<br>".join(f"{name}: {timing}" for name, timing in row.timings.items() if name != OURS)
        verdict = {None: "", True: ", met", False: ", **missed**"}[row.met]
        lines.append([row.work, str(row.timings.get(OURS, "")), others, row.result, row.target + verdict])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def publish(rows: Sequence[Row]) -> None:
    page, marks = DOCS / "performance.md", ("<!-- make bench: start -->", "<!-- make bench: end -->")
    before, _, after = re.split("|".join(marks), page.read_text())
    page.write_text(f"{before}{marks[0]}\n{_hardware()}\n\n{table(rows)}\n{marks[1]}{after}")
    _plot([row for row in rows if row.plotted], DOCS / "performance.png")


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Measured on {psutil.cpu_count()} cores of {model[1] if model else platform.machine()} with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        f"torch {version('torch')} and Ray {version('ray')}."
    )


def _plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    figure.suptitle("Median time in µs, with a line to the 99th percentile. Lower is better, and grey is the limit.")
    for row, axes in zip(rows, figure.subplots(2, (len(rows) + 1) // 2).flat, strict=False):
        ordered = sorted(row.timings.items(), key=lambda item: -item[1].median)
        for place, (name, timing) in enumerate(ordered):
            colour = "#1a7f4b" if name == OURS else "#999999" if name in LIMITS else "#3b6fb6"
            axes.plot([timing.median * 1e6, timing.p99 * 1e6], [place] * 2, "-o", color=colour, markevery=[0])
        axes.set(xscale="log", yticks=range(len(ordered)), yticklabels=[name for name, _ in ordered])
        axes.set_title(row.work, fontsize=10, loc="right")  # A long title then extends over the names, not the edge.
        axes.tick_params(which="minor", labelbottom=False)
        axes.grid(axis="x", alpha=0.3)
    figure.savefig(path, dpi=90)
