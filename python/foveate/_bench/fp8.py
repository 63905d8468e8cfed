"""The forward pass with `precision="fp8"`, on the field's rows that have many keys."""

from functools import partial

import torch

import foveate
from foveate._bench import field_rows, peers, reference, throughput
from foveate._bench.contenders import FA3, FOVEATE, Contender
from foveate._bench.field_rows import Case
from foveate._bench.throughput import Measure, Row

_ROWS = (
    "video_dense llama_128k block_diffusion video_window qwen_next llama_4k mla_prefill "
    "chunked_prefill gpt2"
).split()


def _measure(case: Case, name: str, device: str, rounds: int, with_peers: bool) -> Row:
    workload = case.workload(device)
    inputs = q, k, v = workload.inputs(device)
    attend = partial(
        foveate.flex_attention, q, k, v, workload.score_mod, enable_gqa=True,
        mask_mod=workload.mask_mod,
    )  # fmt: skip
    calls: dict[str, Contender] = {FOVEATE: partial(attend, precision="fp8")}
    check = partial(reference.check, workload, inputs, eight_bits=True)
    check(calls[FOVEATE]())
    row = throughput.rate_row(name, reference.flops(workload, device), device)
    if with_peers:
        calls["16 bits"] = attend
    if with_peers and device == "cuda":
        try:  # It gets its tensors in e4m3 beforehand. Noise needs no scales.
            peer = peers.PEERS["fa3"](workload, [t.to(torch.float8_e4m3fn) for t in inputs])
            check(peer(), peer=True)
            calls[FA3] = peer
        except Exception as error:
            row.failures[FA3] = throughput.reason(error)
    row.seconds = throughput.time_in_turns(calls, device, rounds)
    return row


def workloads(device: str) -> dict[str, Measure]:
    cases = field_rows.cases(device)
    return {name: partial(_measure, cases[name]) for name in _ROWS}
