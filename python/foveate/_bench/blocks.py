"""The workloads of block-sparse attention, SeerAttention and `create_block_mask`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

import foveate
from foveate import masks, seer
from foveate._bench import reference, throughput
from foveate._bench.contenders import FOVEATE, Contender
from foveate._bench.reference import WrongResultError
from foveate._bench.throughput import Measure, Row, check_and_time, rate_row
from foveate._bench.workloads import Workload, random_blocks
from foveate._functions import MaskMod

DENSE = "dense causal"  # Foveate's own.
_BLOCK, _DOCUMENT = 64, 3001


def _from_table(workload: Workload, inputs: Sequence[Tensor], _: bool) -> dict[str, Contender]:
    (q, k, v), table, size = inputs, workload.table, workload.block_size
    assert table is not None
    return {FOVEATE: lambda: foveate.block_sparse_attention(q, k, v, table, block_size=size)}


def _blocks(
    size: int, backward: bool, name: str, device: str, rounds: int, with_peers: bool, **shape: int
) -> Row:
    workload = random_blocks(size, device, **shape)
    return throughput.measure(name, workload, device, rounds, with_peers, backward, _from_table)


def _beside_dense(
    name: str, dense: Workload, inputs: Sequence[Tensor], ours: Contender, rounds: int
) -> Row:
    """`ours` has been checked. Its rate counts the work of dense attention."""
    q, k, v = inputs
    attend = partial(foveate.flex_attention, q, k, v, enable_gqa=True, mask_mod=masks.causal)
    reference.check(dense, inputs, attend())
    row = rate_row(name, reference.flops(dense, q.device.type), q.device.type)
    return check_and_time(
        row, {FOVEATE: ours, DENSE: attend}, lambda _: None, q.device.type, rounds
    )


@torch.no_grad()
def _seer(dense: Workload, name: str, device: str, rounds: int, with_peers: bool) -> Row:
    """An untrained gate, with the least top-k that keeps a tenth of the causal blocks."""
    q, k, v = inputs = dense.inputs(device)
    torch.manual_seed(0)
    gate = seer.AttentionGate(dense.q_heads, dense.kv_heads, dense.head_dim, block_size=_BLOCK)
    scores = gate.to(q)(q, k)
    tenth = seer.select_blocks(scores, topk=scores.shape[-1]).sum() / 10
    topk = next(n for n in range(len(k[0, 0])) if seer.select_blocks(scores, topk=n).sum() >= tenth)

    def attend() -> Any:
        table = seer.select_blocks(gate(q, k), topk=topk)
        return foveate.block_sparse_attention(q, k, v, table, block_size=_BLOCK, causal=True)

    table = seer.select_blocks(scores, topk=topk)
    kept: MaskMod = lambda b, h, q, kv: table[b, h, q // _BLOCK, kv // _BLOCK] & (q >= kv)
    reference.check(dataclasses.replace(dense, mask_mod=kept), inputs, attend())
    return _beside_dense(name, dense, inputs, attend, rounds)


def _targets(dense: Workload, name: str, device: str, rounds: int, with_peers: bool) -> Row:
    q, k, v = inputs = dense.inputs(device)
    attend = partial(seer.attention_with_targets, q, k, v, block_size=_BLOCK)
    out, targets = attend()
    reference.check(dense, inputs, out)
    for row in (0, targets.shape[2] // 2, targets.shape[2] - 1):
        end = (row + 1) * _BLOCK
        scores = q[-1, -1, end - _BLOCK : end].double() @ k[-1, -1, :end].double().T
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(end - _BLOCK + 1)
        weights = (scores * dense.head_dim**-0.5).masked_fill(hidden, -torch.inf).softmax(-1)
        maxima = weights.view(_BLOCK, -1, _BLOCK).amax((0, 2))
        if not targets[-1, -1, row, : row + 1].double().allclose(maxima / maxima.sum(), 2e-3):
            raise WrongResultError(f"wrong result: the targets of row {row}")
    return _beside_dense(name, dense, inputs, attend, rounds)


def long_documents(length: int, device: str) -> MaskMod:
    doc = torch.arange(length, device=device) // _DOCUMENT
    return lambda b, h, q, kv: (doc[q] == doc[kv]) & (q >= kv)


def _block_mask(length: int, name: str, device: str, rounds: int, with_peers: bool) -> Row:
    arguments = long_documents(length, device), None, None, length, length, device
    calls: dict[str, Contender] = {FOVEATE: lambda: foveate.create_block_mask(*arguments)}
    if with_peers and device == "cuda":
        calls["PyTorch"] = partial(torch.compile(pytorch.create_block_mask), *arguments)

    def check(mask: Any) -> None:
        """A row keeps the blocks from its first query's document on."""
        rows = torch.arange(length // 128, device=device)
        first = rows * 128 // _DOCUMENT * _DOCUMENT // 128
        if not torch.equal((mask.kv_num_blocks + mask.full_kv_num_blocks)[0, 0], rows - first + 1):
            raise WrongResultError("wrong result: the rows have other numbers of blocks")

    return check_and_time(Row(name, "tokens/ms", length / 1e3, False), calls, check, device, rounds)


def workloads(device: str) -> dict[str, Measure]:
    on_cpu = device == "cpu"
    shape: dict[str, Any] = {"heads": 4, "length": 8192} if on_cpu else {}
    dense = Workload(
        1, *((4, 1, 8192, 8192) if on_cpu else (32, 8, 32768, 32768)), 128, masks.causal
    )
    return {
        **{
            f"blocks{size}{suffix}": partial(_blocks, size, bool(suffix), **shape)
            for suffix in ("", "_backward")
            for size in ((128, 64) if on_cpu else (128, 64, 32, 16))
        },
        "seer": partial(_seer, dense),
        "targets": partial(_targets, dense),
        "block_mask": partial(_block_mask, 2**17 if on_cpu else 2**20),
    }
