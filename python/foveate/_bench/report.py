"""The results as a table and as a chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from foveate._bench.contenders import FLEX, FOVEATE, TUNED
from foveate._bench.throughput import Row

_COLOURS = {
    FOVEATE: "#0b63ce",
    FLEX: "#e69f00",
    "cuDNN": "#8c8c8c",
    TUNED: "#8c8c8c",
    "SDPA": "#8c8c8c",
    "dense causal": "#8c8c8c",
    "without pages": "#8c8c8c",
    "PyTorch": "#e69f00",
    "FlashAttention 3": "#009e73",
}


def _contenders(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in (*row.seconds, *row.failures)))


def _speedup(row: Row, peer: str) -> float:
    return row.seconds[peer] / row.seconds[FOVEATE]


def table(rows: Sequence[Row], title: str, with_times: bool = False) -> Table:
    names = sorted(_contenders(rows), key=lambda name: not name.startswith(FOVEATE))
    result = Table("workload", "unit", title=title, box=box.SIMPLE_HEAD)
    if with_times:
        result.add_column("ms", justify="right")
    for name in names:
        result.add_column(name.removeprefix(f"{FOVEATE}, "), justify="right")

    def cell(row: Row, name: str) -> str:
        if name not in row.seconds:
            return "failed" if name in row.failures else ""
        rate = f"{row.work / row.seconds[name]:,.0f}"
        return rate if name.startswith(FOVEATE) else f"{rate} ({_speedup(row, name):.2f}x)"

    for row in rows:
        times = [f"{row.seconds[FOVEATE] * 1e3:.4g}"] if with_times else []
        result.add_row(row.workload, row.unit, *times, *[cell(row, name) for name in names])
    peer = TUNED if TUNED in names else FLEX
    if speedups := [_speedup(row, peer) for row in rows if row.in_geomean and peer in row.seconds]:
        result.caption = (
            f"In brackets, Foveate's speed over the peer's. Geomean over {peer} on "
            f"{len(speedups)} rows: {statistics.geometric_mean(speedups):.2f}x"
        )
    return result


def draw(axes: Axes, rows: Sequence[Row], title: str) -> None:
    names = [name for name in _contenders(rows) if name in _COLOURS]
    width = 0.84 / len(names)
    for place, name in enumerate(names):
        timed = {
            at: row.work / row.seconds[name] for at, row in enumerate(rows) if name in row.seconds
        }
        offset = (place - (len(names) - 1) / 2) * width
        bars = axes.bar(
            [at + offset for at in timed],
            list(timed.values()),
            width,
            label=name,
            color=_COLOURS[name],
        )
        axes.bar_label(bars, fmt="%.0f", fontsize=6.5)
    axes.set_xticks(range(len(rows)), [row.workload for row in rows], rotation=25, ha="right")
    axes.set(ylabel=f"{rows[0].unit}, higher is better", title=title)
    axes.margins(x=0.01, y=0.24)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(names), loc="upper right")


def save_chart(rows: Sequence[Row], title: str, path: Path) -> None:
    rows = [row for row in rows if row.unit == rows[0].unit]
    figure = Figure(figsize=(max(5, 0.8 * len(rows)), 4), layout="constrained")
    draw(figure.subplots(), rows, title)
    figure.savefig(path, dpi=130)
