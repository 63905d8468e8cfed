"""Runs the benchmarks that the command line asks for."""

import dataclasses
import json
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from matplotlib.backend_bases import FigureCanvasBase
from rich.console import Console
from rich.progress import track

from foveate import _core
from foveate._bench import (
    blocks,
    deepseek,
    latency,
    memory,
    paged,
    portable,
    report,
    throughput,
    tuned,
)
from foveate._bench.workloads import backward_workloads, workloads


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.get_num_threads()} CPU threads ({_core.cpu_instruction_sets()[0]})"


def _check(options: Namespace) -> None:
    """Before minutes of timing, not after."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch finds no GPU")
    if options.rounds < 1:
        raise ValueError(f"--rounds is {options.rounds} but must be at least 1")
    for path in (options.chart, options.json):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{path} must name a file in a folder that exists")
    if options.chart.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--chart is {options.chart} but must name a picture, such as chart.png")


def _attention(device: str, backward: bool) -> dict[str, throughput.Measure]:
    shapes = (backward_workloads if backward else workloads)(device)

    def measure(name: str, device: str, rounds: int, with_peers: bool) -> throughput.Row:
        return throughput.measure(name, shapes[name], device, rounds, with_peers, backward)

    return dict.fromkeys(shapes, measure)


class _Subject(NamedTuple):
    title: str
    workloads: Callable[[str], dict[str, throughput.Measure]]
    scratch: Callable[[], dict[str, int]] | None
    with_times: bool = False


_SUBJECTS = {
    "forward": _Subject("Forward", partial(_attention, backward=False), None),
    "backward": _Subject("Backward", partial(_attention, backward=True), memory.backward_scratch),
    "deepseek": _Subject(
        "DeepSeek sparse attention", deepseek.workloads, memory.indexer_scratch, True
    ),
    "blocks": _Subject("Block-sparse attention", blocks.workloads, memory.plan_scratch, True),
    "paged": _Subject("Paged attention", paged.workloads, None, True),
    "portable": _Subject("The portable path", portable.workloads, None),
    "tuned": _Subject("Defaults and tuned", tuned.workloads, None),
}


def _host_time(options: Namespace, console: Console, with_peers: bool) -> dict[str, float]:
    seconds = latency.host_seconds(options.device, with_peers)
    console.print(f"Host time per call on {_hardware(options.device)}")
    for name, each in seconds.items():
        console.print(f"  {name:<32}{each * 1e6:6.1f} us")
    if latency.DECODE not in seconds:
        console.print("  No decode step: Transformers is not installed")
    return seconds


def run(options: Namespace) -> None:
    _check(options)
    console = Console(markup=False, highlight=False)
    results: dict[str, Any] = {"hardware": _hardware(options.device), "torch": torch.__version__}
    if options.subject != "host":
        results |= _tabulate(options, console)
    elif options.workloads:
        raise ValueError(f"--host takes no workload, but got {options.workloads[0]!r}")
    else:  # FlexAttention would take longer to compile than all this takes to run.
        results["host_seconds"] = _host_time(options, console, with_peers=False)
    if options.json is not None:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


def _tabulate(options: Namespace, console: Console) -> dict[str, Any]:
    device, subject = options.device, _SUBJECTS[options.subject]
    known = subject.workloads(device)
    if unknown := [name for name in options.workloads if name not in known]:
        raise ValueError(
            f"there is no workload {unknown[0]!r} on {device}: choose from {', '.join(known)}"
        )
    rows = [
        known[name](name, device, options.rounds, options.peers)
        for name in track(
            options.workloads or known,
            "Checking and timing",
            console=Console(stderr=True),
            auto_refresh=False,
        )
    ]
    title = f"{subject.title} on {_hardware(device)}"
    console.print(report.table(rows, title, subject.with_times))
    for row in rows:
        for peer, reason in row.failures.items():
            console.print(f"{peer} failed on {row.workload}: {reason}")
    report.save_chart(rows, title, options.chart)
    console.print(f"The chart is in {options.chart}")

    results: dict[str, Any] = {"rows": [dataclasses.asdict(r) for r in rows]}
    whole = device == "cuda" and not options.workloads
    if whole and subject.scratch is not None:
        results["scratch_bytes"] = subject.scratch()
        for call, size in results["scratch_bytes"].items():
            console.print(f"Scratch of the {call}: {size / 2**20:,.0f} MiB")
    elif whole and options.subject == "tuned":
        seconds = results["tuning_seconds"] = latency.first_call_seconds(tuned=True)
        console.print(f"Tuning both passes of a call with an empty cache: {seconds:.1f} s")
    elif whole and options.subject == "forward":
        results["host_seconds"] = _host_time(options, console, options.peers)
        first = results["first_call_seconds"] = latency.first_call_seconds()
        console.print(f"First call with new functions and an empty cache: {first:.2f} s")
    return results
