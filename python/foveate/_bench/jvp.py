"""Forward mode, beside the forward pass alone. Both count that one's work."""

from functools import partial

import torch
from torch import Tensor

import foveate
from foveate._bench import reference, throughput
from foveate._bench.contenders import FOVEATE, Contender
from foveate._bench.throughput import Measure, Row
from foveate._bench.workloads import Workload
from foveate._bench.workloads import workloads as usual_workloads


def _measure(workload: Workload, name: str, device: str, rounds: int, with_peers: bool) -> Row:
    inputs = tuple(workload.inputs(device))
    tangents = tuple(map(torch.randn_like, inputs))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = foveate.flex_attention(
            q, k, v, workload.score_mod, enable_gqa=True, mask_mod=workload.mask_mod
        )
        return out

    calls: dict[str, Contender] = {FOVEATE: partial(torch.func.jvp, attend, inputs, tangents)}
    out, tangent = calls[FOVEATE]()
    reference.check(workload, inputs, out)
    reference.check(workload, inputs, tangent, tangents=tangents)
    if with_peers:
        calls["forward alone"] = partial(attend, *inputs)
    row = throughput.rate_row(name, reference.flops(workload, device), device)
    row.seconds = throughput.time_in_turns(calls, device, rounds)
    return row


def workloads(device: str) -> dict[str, Measure]:
    usual = usual_workloads(device)
    names = "dense", "causal", "window", "softcap", "dim64", "dim256"
    return {name: partial(_measure, usual[name]) for name in names if name in usual}
