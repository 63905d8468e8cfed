"""The results as a table and as a chart."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from foveate._bench.contenders import FA3, FLASH_MLA, FLEX, FOVEATE, TUNED
from foveate._bench.throughput import Row

FASTEST = "fastest peer"

_COLOURS = {
    FOVEATE: "#0b63ce",
    FLEX: "#e69f00",
    FASTEST: "#e69f00",
    FA3: "#e69f00",
    FLASH_MLA: "#e69f00",
    "cuDNN": "#8c8c8c",
    TUNED: "#8c8c8c",
    "SDPA": "#8c8c8c",
    "dense causal": "#8c8c8c",
    "16 bits": "#8c8c8c",
    "forward alone": "#8c8c8c",
    "without pages": "#8c8c8c",
    "PyTorch": "#e69f00",
    "Triton NSA": "#e69f00",
    "vLLM's default": "#e69f00",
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
    peer = next((name for name in (TUNED, FA3, FLASH_MLA) if name in names), FLEX)
    if speedups := [_speedup(row, peer) for row in rows if row.in_geomean and peer in row.seconds]:
        result.caption = (
            f"In brackets, Foveate's speed over the peer's. Geomean over {peer} on "
            f"{len(speedups)} rows: {statistics.geometric_mean(speedups):.2f}x"
        )
    return result


class Lead(NamedTuple):
    """Foveate's speed over a row's fastest peer."""

    ratio: float
    workload: str
    peer: str


def lead(row: Row) -> Lead | None:
    peers = [name for name in row.seconds if not name.startswith(FOVEATE)]
    if FOVEATE not in row.seconds:
        return None
    return min((Lead(_speedup(row, peer), row.workload, peer) for peer in peers), default=None)


def verdict(row: Row, which: str) -> str:
    """One pass of a row, in a line."""
    if FOVEATE in row.failures:
        return f"{row.workload}, {which}: {row.failures[FOVEATE]}"
    seconds = row.seconds[FOVEATE]
    ours = f"{row.workload}, {which}: {seconds * 1e3:.4g} ms, {row.work / seconds:,.0f} {row.unit}"
    return f"{ours}, {best.ratio:.2f}x {best.peer}" if (best := lead(row)) else ours


class Standing(NamedTuple):
    leads: list[Lead]
    geomean: float
    worst: Lead


def standing(rows: Sequence[Row]) -> Standing | None:
    """None if Foveate failed on a row: the others alone would flatter it."""
    leads = [each for each in map(lead, rows) if each is not None]
    if not leads or any(FOVEATE in row.failures for row in rows):
        return None
    return Standing(leads, statistics.geometric_mean(each.ratio for each in leads), min(leads))


def field_table(rows: Sequence[Row], title: str) -> Table:
    names = list(dict.fromkeys([FOVEATE, *(name for row in rows for name in row.seconds)]))
    result = Table("workload", "B Hq Hkv L S E", title=title, box=box.SIMPLE_HEAD)
    for name in (*names, FASTEST, "ratio"):
        result.add_column(name, justify="right")
    for row in rows:
        rates = [f"{row.work / row.seconds[n]:,.0f}" if n in row.seconds else "-" for n in names]
        against = (best.peer, f"{best.ratio:.2f}x") if (best := lead(row)) else ()
        result.add_row(row.workload, " ".join(map(str, row.shape)), *rates, *against)
    if total := standing(rows):
        result.caption = (
            f"Geomean over the {FASTEST} on {len(total.leads)} rows: {total.geomean:.2f}x. "
            f"Worst: {total.worst.workload}, {total.worst.ratio:.2f}x"
        )
    return result


def failures(rows: Sequence[Row]) -> list[str]:
    """One line for each contender and reason."""
    where: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for failure in row.failures.items():
            where.setdefault(failure, []).append(row.workload)
    return [
        f"{name} cannot run {'any row' if len(some) == len(rows) > 1 else ', '.join(some)}: {why}"
        for (name, why), some in sorted(where.items())
    ]


def beside_fastest(rows: Sequence[Row]) -> list[Row]:
    """The timed rows, with one peer for a chart."""

    def seconds(row: Row) -> dict[str, float]:
        peer = {FASTEST: row.seconds[best.peer]} if (best := lead(row)) else {}
        return {FOVEATE: row.seconds[FOVEATE], **peer}

    return [dataclasses.replace(r, seconds=seconds(r), failures={}) for r in rows if r.seconds]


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


def save_chart(panels: Mapping[str, Sequence[Row]], path: Path) -> None:
    """A panel under each title."""
    drawn = {title: [r for r in rows if r.unit == rows[0].unit] for title, rows in panels.items()}
    width = max(5, *(0.8 * len(rows) for rows in drawn.values()))
    figure = Figure(figsize=(width, 4 * len(drawn)), layout="constrained")
    for place, (title, rows) in enumerate(drawn.items(), 1):
        draw(figure.add_subplot(len(drawn), 1, place), rows, title)
    figure.savefig(path, dpi=130)
