"""Checks and times both passes of a field row, beside its peers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch

import foveate
from foveate._bench import reference, throughput
from foveate._bench.contenders import FOVEATE, Contender, backward_of, captured
from foveate._bench.peers import Peer
from foveate._bench.throughput import Row
from foveate._bench.workloads import Workload

FORWARD, BACKWARD = "forward", "backward"
_WITHIN = 1.5  # A peer this much slower than another is not the fastest, whatever the noise.

Turn = tuple[str, str]  # A pass and a contender.


def passes(workload: Workload) -> list[str]:
    return [FORWARD, BACKWARD] if workload.trains else [FORWARD]


def _foveate(workload: Workload, inputs: Sequence[torch.Tensor]) -> Contender:
    q, k, v = inputs
    return partial(
        foveate.flex_attention, q, k, v, workload.score_mod, enable_gqa=workload.grouped,
        mask_mod=workload.mask_mod, sinks=workload.sinks, dropout_p=workload.dropout_p,
    )  # fmt: skip


class Contest:
    """`check` compiles every contender and may share the device. `time` must have it alone.

    `announce` is told each turn, and None after it, so that a crash can be put down to someone.
    The turns in `crashed`, each with its cause, are left out.
    """

    def __init__(
        self,
        name: str,
        workload: Workload,
        device: str,
        crashed: Mapping[Turn, str] = {},
        announce: Callable[[Turn | None], None] = lambda turn: None,
    ) -> None:
        self._workload, self._device, self._announce = workload, device, announce
        self._inputs = [t.requires_grad_(workload.trains) for t in workload.inputs(device)]
        self._leaves = [*self._inputs, *workload.learned]
        self._calls: dict[str, Contender] = {}
        row = throughput.rate_row(name, reference.flops(workload, device), device, in_geomean=True)
        self._rows = {
            which: dataclasses.replace(
                row,
                work=row.work * (2.5 if which == BACKWARD else 1),
                failures={who: why for (when, who), why in crashed.items() if when == which},
                shape=workload.shape,
            )
            for which in passes(workload)
        }

    @contextlib.contextmanager
    def _turn(self, which: str, contender: str) -> Iterator[None]:
        self._announce((which, contender))
        yield
        if self._device == "cuda":
            torch.cuda.synchronize()  # After a kernel's fault, this raises and nothing can go on.
        self._announce(None)

    def _attempt(self, which: str, contender: str, action: Callable[[], None]) -> None:
        failures = self._rows[which].failures
        if contender not in failures:
            with self._turn(which, contender):
                try:
                    action()
                except Exception as error:
                    failures[contender] = throughput.reason(error)
            torch.cuda.empty_cache()

    def _check_forward(self, contender: str, call: Contender) -> None:
        reference.check(self._workload, self._inputs, call(), peer=contender != FOVEATE)

    def check(self, peers: Mapping[str, Peer]) -> None:
        workload, inputs = self._workload, self._inputs

        def forward(contender: str, prepare: Peer) -> None:
            self._calls[contender] = prepare(workload, inputs)
            self._check_forward(contender, self._calls[contender])

        for contender, prepare in {FOVEATE: _foveate, **peers}.items():
            self._attempt(FORWARD, contender, partial(forward, contender, prepare))
        if not workload.trains:
            return

        self._rows[BACKWARD].failures |= self._rows[FORWARD].failures
        d_out = workload.d_out(self._device)
        check = reference.gradient_check(workload, inputs, d_out)

        def backward(contender: str) -> None:
            gradients = backward_of(self._calls[contender], self._leaves, d_out)()
            check(gradients, peer=contender != FOVEATE)

        for contender in self._calls:
            self._attempt(BACKWARD, contender, partial(backward, contender))

    def time(self, rounds: int) -> dict[str, Row]:
        """Each pass's row. Where Foveate failed, nothing is timed."""
        for which, row in self._rows.items():
            if FOVEATE in row.failures:
                continue
            calls = {who: call for who, call in self._calls.items() if who not in row.failures}
            if which == BACKWARD:
                d_out = self._workload.d_out(self._device)
                calls = {who: backward_of(call, self._leaves, d_out) for who, call in calls.items()}
            elif self._device == "cuda" and not self._workload.trains:  # As a server runs it.
                calls = {who: captured(call) for who, call in calls.items()}
                for who, call in calls.items():
                    with self._turn(which, who):
                        self._check_forward(who, call)
            turn = partial(self._turn, which)
            row.seconds = throughput.time_in_turns(
                calls, self._device, rounds, within=_WITHIN, turn=turn
            )
        return self._rows
