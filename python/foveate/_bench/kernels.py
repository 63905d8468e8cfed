"""Where a call's time goes, by kernel. On a CPU, by PyTorch's operator."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from rich import box
from rich.table import Table
from torch.profiler import ProfilerActivity, profile

from foveate._bench.contenders import Contender

_LONGEST_NAME = 90


class Spent(NamedTuple):
    launches: int = 0
    seconds: float = 0.0


Profile = dict[str, Spent]


def by_kernel(call: Contender, device: str) -> Profile:
    if device == "cpu":
        with profile(activities=[ProfilerActivity.CPU], acc_events=True) as run:
            call()
        return {e.key: Spent(e.count, e.self_cpu_time_total / 1e6) for e in run.key_averages()}
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as run:
        call()
        torch.cuda.synchronize()
    kernels = [e for e in run.events() if e.device_type.name == "CUDA"]
    found: Profile = {}
    ended = 0.0
    # A kernel may be launched before the one ahead of it has ended, and then waits for it.
    for kernel in sorted(kernels, key=lambda e: e.time_range.end):
        start, ended = max(kernel.time_range.start, ended), kernel.time_range.end
        launches, seconds = found.get(kernel.name, Spent())
        found[kernel.name] = Spent(launches + 1, seconds + (ended - start) / 1e6)
    return found


def table(profiles: Mapping[str, Profile], title: str) -> Table:
    """Kernels that every contender launches equally often share a line."""
    result = Table("kernel", title=title, box=box.SIMPLE_HEAD)
    for contender in profiles:
        result.add_column(f"{contender}, ms", justify="right")
        result.add_column("launches", justify="right")

    def add(label: str, names: list[str]) -> None:
        cells = []
        for each in profiles.values():
            spent = [each[name] for name in names if name in each]
            seconds, launches = sum(s.seconds for s in spent), sum(s.launches for s in spent)
            cells += [f"{seconds * 1e3:.3f}", f"{launches:,}"] if spent else ["", ""]
        result.add_row(label.removeprefix("void ")[:_LONGEST_NAME], *cells)

    spent = {
        n: [p.get(n, Spent()) for p in profiles.values()] for p in profiles.values() for n in p
    }
    names = sorted(spent, key=lambda name: -max(s.seconds for s in spent[name]))
    alike = [n for n in names if len(profiles) > 1 and len({s.launches for s in spent[n]}) == 1]
    for name in names:
        if name not in alike:
            add(name, [name])
    if alike:
        add(f"{len(alike)} others, launched alike", alike)
    add("all", names)
    return result
