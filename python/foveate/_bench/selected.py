"""The workloads of selected attention. Times include making sets of the lists."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import foveate
from foveate._bench import peers, throughput
from foveate._bench.contenders import FOVEATE, Contender
from foveate._bench.throughput import Measure, Row
from foveate._bench.workloads import Workload
from foveate._functions import MaskMod

NSA = "Triton NSA"  # From flash-linear-attention.
_CHUNK, _TOPIC = 1024, 32  # Queries that are drawn at once, and between two independent topics.


class Model(NamedTuple):
    heads: int
    key_heads: int
    size: int
    block: int
    entries: int  # In a list.
    shared: bool = False  # Whether all heads have one list, and not each key head its own.
    uniform: bool = False


MODELS = {
    "minimax": Model(64, 4, 128, block=128, entries=16),
    "minimax_uniform": Model(64, 4, 128, block=128, entries=16, uniform=True),
    "nsa": Model(32, 2, 128, block=64, entries=16),
    "qwen_sparse": Model(24, 2, 256, block=4, entries=512, shared=True),
}


def lists_of(model: Model, length: int, device: str) -> Tensor:
    """int32 `[groups, length, entries]`: each query's best blocks and its own, padded with -1.

    Unless the model is `uniform`, neighbours agree as in a trained one: popular blocks, recent
    ones and a drifting topic all score higher. 8 neighbours keep about 2.2 times one's blocks.
    """
    generator = torch.Generator(device).manual_seed(0)
    groups, blocks = 1 if model.shared else model.key_heads, -(-length // model.block)

    def draw(rows: int) -> Tensor:
        return torch.randn(groups, rows, blocks, device=device, generator=generator)

    popular, parts = draw(1), []
    for at in torch.arange(length, device=device).split(_CHUNK):
        age = at[:, None] // model.block - torch.arange(blocks, device=device)
        scores = 0.7 * draw(len(at))
        if not model.uniform:
            topics, earlier = draw(_CHUNK // _TOPIC + 1), at % _CHUNK // _TOPIC
            along = (at % _TOPIC / _TOPIC)[:, None]
            topic = (1 - along).sqrt() * topics[:, earlier] + along.sqrt() * topics[:, earlier + 1]
            scores += popular + topic - age.clamp(min=0).log1p()
        scores = scores.masked_fill(age < 0, -torch.inf).masked_fill(age == 0, torch.inf)
        best, chosen = scores.topk(min(model.entries, blocks))
        parts.append(chosen.masked_fill(best == -torch.inf, -1).int())
    return torch.cat(parts, 1)


def _workload(model: Model, lists: Tensor) -> Workload:
    groups, length, _ = lists.shape
    keep = lists.new_zeros((groups, length, -(-length // model.block)), dtype=torch.bool)
    keep.scatter_(2, lists.clamp(min=0).long(), True)  # A list that is padded has the first block.
    sharing = model.heads // groups
    kept: MaskMod = lambda b, h, q, kv: keep[h // sharing, q, kv // model.block] & (q >= kv)
    shape = 1, model.heads, model.key_heads, length, length, model.size
    return Workload(*shape, kept, mask_per_head=groups > 1, by_token=True)


def _nsa(model: Model, lists: Tensor, inputs: Sequence[Tensor]) -> Contender:
    """Its selected branch alone, on tensors in its own layout."""
    by_token = lists.transpose(0, 1)[None].contiguous()

    def attend() -> Tensor:
        if model.block < 16 or model.heads // model.key_heads % 16 != 0:
            raise NotImplementedError("it needs blocks of 16 keys, and 16 heads to a key head")
        function = peers.installed("fla.ops.nsa.parallel").ParallelNSAFunction
        options = by_token, lists.shape[2], model.block, model.size**-0.5, None
        out: Tensor = function.apply(*[t.transpose(1, 2) for t in inputs], *options)
        return out.transpose(1, 2)

    return attend


def _measure(
    model: Model, backward: bool, name: str, device: str, rounds: int, with_peers: bool, length: int
) -> Row:
    lists = lists_of(model, length, device)

    def contenders(_: Workload, inputs: Sequence[Tensor], with_peers: bool) -> dict[str, Contender]:
        q, k, v = inputs
        ours = partial(foveate.selected_attention, q, k, v, lists[None], block_size=model.block)
        rivals = {NSA: _nsa(model, lists, inputs)} if with_peers and device == "cuda" else {}
        return {FOVEATE: ours, **rivals}

    workload = _workload(model, lists)
    return throughput.measure(name, workload, device, rounds, with_peers, backward, contenders)


def workloads(device: str) -> dict[str, Measure]:
    length = 1024 if device == "cpu" else 32768
    return {
        name + suffix: partial(_measure, model, bool(suffix), length=length)
        for suffix in ("", "_backward")
        for name, model in MODELS.items()
    }
