"""Checks and times each contender on a workload."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from foveate._bench import reference
from foveate._bench.contenders import FOVEATE, Contender, backward_contenders, contenders
from foveate._bench.kernels import Profile
from foveate._bench.workloads import Workload


@dataclass
class Row:
    workload: str
    unit: str
    work: float  # The rate, in that unit, if it took one second.
    in_geomean: bool
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    shape: Sequence[int] = ()  # B, Hq, Hkv, L, S and E, where the name does not fix them.
    kernels: dict[str, Profile] = field(default_factory=dict)  # By contender, if asked for.
    bytes: dict[str, int] = field(default_factory=dict)  # Of the GPU's memory, by what it is for.


# Takes the row's name, the device, the rounds, and whether to time peers.
Measure = Callable[[str, str, int, bool], Row]
Timer = Callable[[Contender, str], float]  # Takes the device, and gives seconds.


def _seconds(call: Contender, device: str) -> float:
    if device == "cpu":
        return min(timeit.repeat(call, number=1, repeat=5))
    from triton.testing import do_bench  # type: ignore[import-untyped]

    time.sleep(0.2)  # A card at its power limit slows down, and would pass that on to the next.
    return float(do_bench(call, warmup=20, rep=80, return_mode="median")) / 1e3


def measure(
    name: str,
    workload: Workload,
    device: str,
    rounds: int,
    with_peers: bool,
    backward: bool = False,
    contenders: Callable[[Workload, Sequence[Tensor], bool], dict[str, Contender]] = contenders,
) -> Row:
    inputs = workload.inputs(device)
    if workload.q_len == 1:
        row = Row(name, "GB/s", sum(t.nbytes for t in inputs) / 1e9, not workload.special)
    else:
        row = rate_row(name, reference.flops(workload, device), device, not workload.special)

    calls = contenders(workload, inputs, with_peers)
    check: Callable[[Any], None] = partial(reference.check, workload, inputs)
    if backward:
        row.work *= 2.5
        d_out, leaves = workload.d_out(device), [t.requires_grad_() for t in inputs]
        calls = backward_contenders(calls, [*leaves, *workload.learned], d_out)
        check = reference.gradient_check(workload, inputs, d_out)
    return check_and_time(row, calls, check, device, rounds)


def rate_row(name: str, flops: float, device: str, in_geomean: bool = False) -> Row:
    unit, size = ("GFLOP/s", 1e9) if device == "cpu" else ("TFLOP/s", 1e12)
    return Row(name, unit, flops / size, in_geomean)


def reason(error: Exception) -> str:
    """In one line. A compiler's first line often only announces the next."""
    kind = "" if isinstance(error, NotImplementedError) else f"{type(error).__name__}: "
    first, *rest = str(error).strip().splitlines() or [""]
    return kind + " ".join([first, *rest[: first.endswith(":")]])


def time_in_turns(
    calls: dict[str, Contender],
    device: str,
    rounds: int,
    *,
    timer: Timer | None = None,
    within: float = math.inf,
    turn: Callable[[str], AbstractContextManager[Any]] = nullcontext,
) -> dict[str, float]:
    """After one round, only peers `within` that many times the fastest peer's time go on."""
    timings: dict[str, list[float]] = {contender: [] for contender in calls}
    running = list(calls)
    for _ in range(rounds):
        for contender in running:
            with turn(contender):
                timings[contender].append((timer or _seconds)(calls[contender], device))
        seconds = {contender: statistics.median(times) for contender, times in timings.items()}
        peers = {c: each for c, each in seconds.items() if not c.startswith(FOVEATE)}
        limit = within * min(peers.values(), default=math.inf)
        running = [c for c in reversed(running) if peers.get(c, 0) <= limit]
    return seconds


def check_and_time(
    row: Row,
    calls: dict[str, Contender],
    check: Callable[[Any], None],
    device: str,
    rounds: int,
    timer: Timer | None = None,
) -> Row:
    for contender, call in calls.items():
        try:
            check(call())
        except Exception as error:
            if contender.startswith(FOVEATE):
                raise
            row.failures[contender] = reason(error)
    able = {contender: call for contender, call in calls.items() if contender not in row.failures}
    row.seconds = time_in_turns(able, device, rounds, timer=timer)
    return row
