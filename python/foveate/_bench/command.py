"""Runs the benchmarks that the command line asks for."""

import dataclasses
import json
from argparse import Namespace
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from matplotlib.backend_bases import FigureCanvasBase
from rich.console import Console
from rich.progress import track
from rich.table import Table

from foveate import _core
from foveate._bench import (
    batches,
    blocks,
    deepseek,
    field_processes,
    field_rows,
    fp8,
    jvp,
    kernels,
    latency,
    layers,
    memory,
    models,
    paged,
    peers,
    portable,
    report,
    selected,
    throughput,
    tuned,
    vllm,
)
from foveate._bench.contenders import FOVEATE
from foveate._bench.workloads import backward_workloads, workloads


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.get_num_threads()} CPU threads ({_core.cpu_instruction_sets()[0]})"


def _check(options: Namespace) -> None:
    """Before minutes of timing, not after."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch finds no GPU")
    for name in ("rounds", "jobs", "around"):
        if (count := getattr(options, name)) is not None and count < 1:
            raise ValueError(f"--{name} is {count} but must be at least 1")
    for path in (options.chart, options.json):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{path} must name a file in a folder that exists")
    if options.chart.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--chart is {options.chart} but must name a picture, such as chart.png")
    for name in ("peers", "jobs", "shape"):
        if getattr(options, name) is not None and options.subject != "field":
            raise ValueError(f"--{name} goes only with --field")
    if options.around is not None and options.subject not in ("field", "batches"):
        raise ValueError("--around goes only with --field or --batches")
    if options.kernels and options.subject not in ("layers", "models"):
        raise ValueError("--kernels goes only with --layers or --models")
    if options.seed is not None and options.around is None:
        raise ValueError("--seed goes only with --around")


def _attention(device: str, backward: bool) -> dict[str, throughput.Measure]:
    shapes = (backward_workloads if backward else workloads)(device)

    def measure(name: str, device: str, rounds: int, with_peers: bool) -> throughput.Row:
        return throughput.measure(name, shapes[name], device, rounds, with_peers, backward)

    return dict.fromkeys(shapes, measure)


class _Subject(NamedTuple):
    title: str
    workloads: Callable[..., dict[str, throughput.Measure]]  # Takes the device.
    scratch: Callable[[], dict[str, int]] | None
    with_times: bool = False


_SUBJECTS = {
    "forward": _Subject("Forward", partial(_attention, backward=False), None),
    "backward": _Subject("Backward", partial(_attention, backward=True), memory.backward_scratch),
    "batches": _Subject("A server's batches", batches.workloads, None, True),
    "deepseek": _Subject(
        "DeepSeek sparse attention", deepseek.workloads, memory.indexer_scratch, True
    ),
    "blocks": _Subject("Block-sparse attention", blocks.workloads, memory.plan_scratch, True),
    "fp8": _Subject("FP8, with its quantising", fp8.workloads, None, True),
    "jvp": _Subject("Forward mode", jvp.workloads, None, True),
    "layers": _Subject("One attention layer, both passes", layers.workloads, None, True),
    "models": _Subject("A Llama with random weights", models.workloads, None, True),
    "paged": _Subject("Paged attention", paged.workloads, None, True),
    "portable": _Subject("The portable path", portable.workloads, None),
    "selected": _Subject("Selected attention", selected.workloads, None, True),
    "tuned": _Subject("Defaults and tuned", tuned.workloads, None),
    "vllm": _Subject("A Llama with random weights in vLLM", vllm.workloads, None, True),
}


def _host_time(options: Namespace, console: Console, with_peers: bool) -> dict[str, float]:
    seconds = latency.host_seconds(options.device, with_peers)
    console.print(f"Host time per call on {_hardware(options.device)}")
    for name, each in seconds.items():
        console.print(f"  {name:<32}{each * 1e6:6.1f} us")
    if latency.DECODE not in seconds:
        console.print("  No decode step: Transformers is not installed")
    return seconds


def _write(options: Namespace, results: dict[str, Any]) -> None:
    """After every row, so that a run which is cut short keeps them."""
    if options.json is not None:
        machine = {"hardware": _hardware(options.device), "torch": torch.__version__}
        options.json.write_text(json.dumps(machine | results, indent=1) + "\n")


def run(options: Namespace) -> None:
    _check(options)
    console = Console(markup=False, highlight=False)
    if options.subject == "field":
        _field(options, console)
    elif options.subject != "host":
        _write(options, _tabulate(options, console))
    elif options.workloads:
        raise ValueError(f"--host takes no workload, but got {options.workloads[0]!r}")
    else:  # FlexAttention would take longer to compile than all this takes to run.
        _write(options, {"host_seconds": _host_time(options, console, with_peers=False)})


def _chosen(options: Namespace, known: Collection[str]) -> list[str]:
    if unknown := [name for name in options.workloads if name not in known]:
        raise ValueError(
            f"there is no workload {unknown[0]!r} on {options.device}: "
            f"choose from {', '.join(known)}"
        )
    return list(options.workloads or known)


def _pass_results(rows: list[throughput.Row]) -> dict[str, Any]:
    results: dict[str, Any] = {"rows": [dataclasses.asdict(row) for row in rows]}
    if total := report.standing(rows):
        results["leads"] = [lead._asdict() for lead in total.leads]
        results |= {"geomean": total.geomean, "worst": total.worst._asdict()}
    return results


def _print_whole(table: Table, console: Console) -> None:
    unlimited = console.options.update_width(1000)  # Rich would cut the figures short.
    console.width = max(console.width, console.measure(table, options=unlimited).maximum)
    console.print(table)


def _field(options: Namespace, console: Console) -> None:
    device = options.device
    rivals = peers.chosen(options.peers, device) if options.with_peers else {}
    known = field_rows.cases(device)
    cases = {name: known[name] for name in _chosen(options, known)}
    if options.around is not None:
        cases = field_rows.around(cases, options.around, options.seed or 0)
    elif options.shape is not None:
        cases = field_rows.with_shapes(cases, options.shape)

    jobs = min(len(cases), options.jobs or field_processes.default_jobs(device))
    console.print(f"Compiling and checking rows, {jobs} at a time")
    passes: dict[str, list[throughput.Row]] = {}
    for measured in field_processes.measure(cases, device, options.rounds, rivals, jobs):
        for which, row in measured.items():
            passes.setdefault(which, []).append(row)
            console.print(report.verdict(row, which), soft_wrap=True)
        _write(options, {which: _pass_results(rows) for which, rows in passes.items()})

    panels = {}
    for which, rows in passes.items():
        title = f"{which.capitalize()} on {_hardware(device)}"
        table = report.field_table(rows, f"{title}, in {rows[0].unit}")
        _print_whole(table, console)
        for line in report.failures(rows):
            console.print(line)
        if timed := report.beside_fastest(rows):
            panels[title] = timed
    if panels:
        report.save_chart(panels, options.chart)
        console.print(f"The chart is in {options.chart}")
    if failed := {r.workload for rows in passes.values() for r in rows if FOVEATE in r.failures}:
        raise SystemExit(f"foveate: Foveate failed on {', '.join(sorted(failed))}")


def _tabulate(options: Namespace, console: Console) -> dict[str, Any]:
    device, subject = options.device, _SUBJECTS[options.subject]
    known = (
        subject.workloads(device, by_kernel=True) if options.kernels else subject.workloads(device)
    )
    names, rows = _chosen(options, known), []
    if options.around is not None:
        known = batches.workloads(device, options.around, options.seed or 0)
        names = [name for name in known if name.partition(".")[0] in names]
    results: dict[str, Any] = {"rows": []}
    for name in track(
        names, "Checking and timing", console=Console(stderr=True), auto_refresh=False
    ):
        rows.append(known[name](name, device, options.rounds, options.with_peers))
        results["rows"].append(dataclasses.asdict(rows[-1]))
        _write(options, results)
    title = f"{subject.title} on {_hardware(device)}"
    for row in rows:
        if row.kernels:
            _print_whole(kernels.table(row.kernels, f"One call of {row.workload}"), console)
    console.print(report.table(rows, title, subject.with_times))
    for line in report.failures(rows):
        console.print(line)
    for row in rows:
        if sizes := [f"{what} {size / 2**30:.1f} GiB" for what, size in row.bytes.items()]:
            console.print(f"{row.workload}: {', '.join(sizes)}", soft_wrap=True)
    report.save_chart({title: rows}, options.chart)
    console.print(f"The chart is in {options.chart}")

    whole = device == "cuda" and not options.workloads
    if whole and subject.scratch is not None:
        results["scratch_bytes"] = subject.scratch()
        for call, size in results["scratch_bytes"].items():
            console.print(f"Scratch of the {call}: {size / 2**20:,.0f} MiB")
    elif whole and options.subject == "tuned":
        seconds = results["tuning_seconds"] = latency.first_call_seconds(tuned=True)
        console.print(f"Tuning both passes of a call with an empty cache: {seconds:.1f} s")
    elif whole and options.subject == "forward":
        results["host_seconds"] = _host_time(options, console, options.with_peers)
        first = results["first_call_seconds"] = latency.first_call_seconds()
        console.print(f"First call with new functions and an empty cache: {first:.2f} s")
    return results
