"""Gives each field row a process, so that rows compile side by side and a crash costs one result.

A process keeps what it compiled and waits. When a whole wave waits, they are timed one by one.
"""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from foveate._bench import field, throughput
from foveate._bench.contenders import FOVEATE, allow_repeated_backward
from foveate._bench.field import Turn
from foveate._bench.field_rows import Case
from foveate._bench.peers import Peer
from foveate._bench.throughput import Row

_PATIENCE = 300  # Seconds, for one contender to compile or be timed.
_GPU_BYTES = 5 * 2**30  # Allowed for each process.


class _Job(NamedTuple):
    name: str
    case: Case
    device: str
    rounds: int
    peers: Mapping[str, Peer]
    crashed: dict[Turn, str]


def _work(job: _Job, parent: Connection) -> None:
    try:
        from torch._inductor import config

        config.compile_threads = 1  # Each process would start a pool as large as the machine.
        allow_repeated_backward()
        torch.manual_seed(0)
        workload, announce = job.case.workload(job.device), lambda t: parent.send(("turn", t))
        contest = field.Contest(job.name, workload, job.device, job.crashed, announce)
        contest.check(job.peers)
        parent.send(("checked", None))
        parent.recv()
        parent.send(("timed", contest.time(job.rounds)))
    except Exception as error:
        with contextlib.suppress(ConnectionError):  # The parent may be what has gone.
            parent.send(("crashed", throughput.reason(error)))


class _Process:
    """After a crash, it starts again without the contender whose turn it was."""

    def __init__(self, job: _Job) -> None:
        self._job = job
        self.rows: dict[str, Row] = {}
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(self._job, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self) -> tuple[str, Any]:
        try:
            if not self._pipe.poll(_PATIENCE):
                return "crashed", f"it did not finish in {_PATIENCE} s"
            kind, content = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(_PATIENCE)
            code = self._process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return "crashed", f"its process ended: {cause}"
        return kind, content

    def _recover(self, turn: Turn | None, cause: str) -> None:
        self.stop()
        if turn is not None:
            self._job.crashed[turn] = cause
            self._start()
            return
        name, sizes = self._job.name, self._job.case.sizes
        for which in field.passes(sizes):
            row = self.rows[which] = throughput.rate_row(name, 0, self._job.device, in_geomean=True)
            row.shape, row.failures = sizes.shape, {FOVEATE: f"the benchmark failed: {cause}"}

    def wait_until_checked(self) -> None:
        self._follow(to_the_end=False)

    def time(self) -> dict[str, Row]:
        if not self.rows:
            self._release()
            self._follow(to_the_end=True)
            self._process.join(0.1)  # Enough to free its semaphores. Unloading PyTorch is slow.
        self.stop()
        return self.rows

    def _release(self) -> None:
        with contextlib.suppress(ConnectionError):  # If it has died, `_receive` says how.
            self._pipe.send(None)

    def _follow(self, to_the_end: bool) -> None:
        turn = None
        while not self.rows:
            match self._receive():
                case "turn", content:
                    turn = content
                case "checked", _:
                    if not to_the_end:
                        return
                    self._release()
                case "timed", rows:
                    self.rows = rows
                case _, cause:
                    self._recover(turn, cause)
                    turn = None


def default_jobs(device: str) -> int:
    cores = len(os.sched_getaffinity(0))
    if device == "cpu":
        return min(cores, 4)
    return max(1, min(cores, torch.cuda.mem_get_info()[0] // _GPU_BYTES))


def measure(
    cases: Mapping[str, Case], device: str, rounds: int, peers: Mapping[str, Peer], jobs: int
) -> Iterator[dict[str, Row]]:
    """For each case in order, the row of each pass."""
    todo = [_Job(name, case, device, rounds, peers, {}) for name, case in cases.items()]
    for first in range(0, len(todo), jobs):
        with contextlib.ExitStack() as running:
            wave = []
            for job in todo[first : first + jobs]:
                wave.append(_Process(job))
                running.callback(wave[-1].stop)
            for process in wave:
                process.wait_until_checked()
            for process in wave:
                yield process.time()
