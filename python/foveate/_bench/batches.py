"""`paged_attention` on the batches that a server runs, as CUDA graphs."""

import dataclasses
import itertools
import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import foveate
from foveate._bench import peers, reference, throughput
from foveate._bench.contenders import FA3, FOVEATE, Contender, captured
from foveate._bench.throughput import Measure, Row
from foveate._bench.workloads import Workload
from foveate._functions import MaskMod

_E4M3 = torch.float8_e4m3fn
_SCALE = 0.25  # Of an e4m3 cache.
# vLLM gives FlashAttention 3 the first in its full CUDA graphs, and elsewhere lets it choose.
_MOST_SPLITS = (32, 0)


@dataclasses.dataclass(frozen=True)
class Batch:
    """One step of a server. All requests are causal."""

    heads: tuple[int, int, int]  # Hq, Hkv and E.
    queries: Sequence[int]
    keys: Sequence[int]
    page: int = 16
    window: int | None = None
    shared_prefix: int = 0  # Keys whose pages all requests share.
    e4m3: bool = False
    special: bool = False  # A case of its own, outside the geomean.

    @property
    def mask_mod(self) -> MaskMod:
        masks = foveate.masks
        return masks.causal if self.window is None else masks.sliding_window(self.window)

    def cache_bytes(self) -> int:
        """Of the keys and values that any query sees, counted once."""
        reach = self.window or max(self.keys)
        seen = sum(min(n, reach + q - 1) for q, n in zip(self.queries, self.keys, strict=True))
        seen -= (len(self.keys) - 1) * self.shared_prefix
        return seen * 2 * self.heads[1] * self.heads[2] * (1 if self.e4m3 else 2)


def _lengths(count: int, median: int, most: int, seed: int = 0) -> list[int]:
    """Log-normal ones."""
    drawn = torch.randn(count, generator=torch.Generator().manual_seed(seed))
    return (median * drawn.exp()).clamp(8, most).int().tolist()


def batches(device: str) -> dict[str, Batch]:
    """A CPU's have an eighth of the requests."""
    llama, small, chat = (32, 8, 128), (32, 8, 64), _lengths(128, 1000, 32768)
    suffixes = _lengths(64, 200, 2000)
    full = {
        "decode_1x1k": Batch(llama, [1], [1024]),
        "decode_1x128k": Batch(llama, [1], [131072]),
        "decode_chat": Batch(llama, [1] * 128, chat),
        "decode_chat_fp8": Batch(llama, [1] * 128, chat, e4m3=True),
        "decode_chat_page1": Batch(llama, [1] * 128, chat, page=1),
        "decode_one_long": Batch(llama, [1] * 64, [100000] + [300] * 63),
        "decode_one_head": Batch((8, 1, 128), [1] * 128, chat),
        "decode_local": Batch((64, 8, 64), [1] * 128, chat, window=128),
        "decode_shared_prefix": Batch(
            llama, [1] * 64, [16384 + n for n in suffixes], shared_prefix=16384
        ),
        "speculative": Batch(llama, [4] * 32, _lengths(32, 3000, 32768)),
        "mixed": Batch(llama, [1] * 96 + [1500, 400, 100], [*chat[:96], 6000, 400, 900]),
        "small_mixed": Batch(small, [1] * 127 + [700], [*chat[:127], 700], special=True),
        "small_prefill": Batch(small, [800] * 10, [800] * 10, special=True),
        "small_shared_prefill": Batch(
            small, [80] * 100, [8272] * 100, shared_prefix=8192, special=True
        ),
    }
    if device == "cuda":
        return full
    return {
        name: dataclasses.replace(batch, queries=batch.queries[::8], keys=batch.keys[::8])
        for name, batch in full.items()
    }


def _nearby(batch: Batch, draw: random.Random) -> Batch:
    """Up to twice or half the requests and lengths, with another model's heads and other pages."""
    requests = list(zip(batch.queries, batch.keys, strict=True))
    # The rare kinds of request stay, however few are drawn.
    kept = sorted({max(requests, key=lambda request: request[1]), max(requests), min(requests)})
    count = len(requests) if len(requests) == 1 else round(len(requests) * 2 ** draw.uniform(-1, 1))
    requests = kept + draw.choices(requests, k=max(count - len(kept), 0))
    stretch = 2 ** draw.uniform(-1, 1)
    page = batch.page if batch.page == 1 else draw.choice([16, 32, 64, 256])
    prefix = int(batch.shared_prefix * stretch) // page * page
    key_heads = max(1, batch.heads[1] // draw.choice([1, 1, 2, 4]))
    return dataclasses.replace(
        batch,
        heads=(key_heads * draw.choice([2, 4, 5, 7, 8, 16]), key_heads, batch.heads[2]),
        queries=[queries for queries, _ in requests],
        keys=[max(prefix + queries, int(keys * stretch)) for queries, keys in requests],
        page=page,
        window=batch.window and draw.choice([128, 512, 1024]),
        shared_prefix=prefix,
    )


def around(known: Mapping[str, Batch], count: int, seed: int) -> dict[str, Batch]:
    """Other batches of each one's kind. One depends only on its name and the seed."""
    names = {f"{name}.{n + 1}": batch for name, batch in known.items() for n in range(count)}
    return {name: _nearby(batch, random.Random(f"{name} {seed}")) for name, batch in names.items()}


class Inputs(NamedTuple):
    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    table: Tensor
    lengths: Tensor
    starts: Tensor


def inputs_of(batch: Batch, device: str) -> Inputs:
    """The pages are in random order."""
    generator = torch.Generator(device).manual_seed(0)
    heads, key_heads, size = batch.heads
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    needed, shared = (
        ints([-(-n // batch.page) for n in batch.keys]),
        batch.shared_prefix // batch.page,
    )
    entries = torch.arange(int(needed.max()), device=device)
    own = (entries >= shared) & (entries < needed[:, None])
    pages = torch.randperm(shared + int(own.sum()), generator=generator, device=device).int()
    table = torch.zeros_like(own, dtype=torch.int32)
    table[:, :shared], table[own] = pages[:shared], pages[shared:]

    draw = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    caches = [draw(len(pages), batch.page, key_heads, size) for _ in range(2)]
    if batch.e4m3:
        caches = [(cache / _SCALE).to(_E4M3) for cache in caches]
    starts = ints([0, *itertools.accumulate(batch.queries)])
    query = draw(sum(batch.queries), heads, size)
    return Inputs(query, caches[0], caches[1], table, ints(batch.keys), starts)


def ours(batch: Batch, inputs: Inputs) -> Contender:
    scale = inputs.query.new_full([1], _SCALE, dtype=torch.float32) if batch.e4m3 else None
    return partial(
        foveate.paged_attention, *inputs[:5], mask_mod=batch.mask_mod, cu_seqlens_q=inputs.starts,
        max_query_len=max(batch.queries), key_scale=scale, value_scale=scale,
    )  # fmt: skip


def _flash_attention_3(batch: Batch, inputs: Inputs, most_splits: int) -> Contender:
    """vLLM's build. As there, it plans once for all layers, so that is not timed. With an e4m3
    cache it needs e4m3 queries, whose rounding is not timed either."""
    module, query = peers.installed("vllm.vllm_flash_attn"), inputs.query
    shared: dict[str, Any] = {
        "max_seqlen_q": max(batch.queries),
        "max_seqlen_k": max(batch.keys),
        "cu_seqlens_q": inputs.starts,
        "causal": True,
        "window_size": (-1, -1) if batch.window is None else (batch.window - 1, 0),
        "num_splits": most_splits,
    }
    plan = module.get_scheduler_metadata(
        len(batch.keys), num_heads_q=batch.heads[0], num_heads_kv=batch.heads[1],
        headdim=batch.heads[2], cache_seqlens=inputs.lengths, qkv_dtype=inputs.key_cache.dtype,
        page_size=batch.page, **shared,
    )  # fmt: skip
    if batch.e4m3:
        scale = query.new_full((len(batch.keys), batch.heads[1]), _SCALE, dtype=torch.float32)
        shared |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), scale)
        query = (query / _SCALE).to(_E4M3)
    return partial(
        module.flash_attn_varlen_func, query, inputs.key_cache, inputs.value_cache,
        seqused_k=inputs.lengths, block_table=inputs.table, scheduler_metadata=plan, fa_version=3,
        **shared,
    )  # fmt: skip


def check(batch: Batch, inputs: Inputs, out: Tensor, peer: bool = False) -> None:
    """The first and last request, and those with the most keys and the most queries."""
    requests = range(len(batch.keys))
    most = [max(requests, key=counts.__getitem__) for counts in (batch.keys, batch.queries)]
    for request in {0, requests[-1], *most}:
        queries, keys = batch.queries[request], batch.keys[request]
        pages = inputs.table[request, : -(-keys // batch.page)].long()
        rows = slice(first := sum(batch.queries[:request]), first + queries)
        dense = [
            cache[pages].flatten(0, 1)[:keys].to(out.dtype) * (_SCALE if batch.e4m3 else 1)
            for cache in (inputs.key_cache, inputs.value_cache)
        ]
        q, k, v, found = (t.transpose(0, 1)[None] for t in (inputs.query[rows], *dense, out[rows]))
        mask = foveate.masks.shifted(batch.mask_mod, keys - queries)
        workload = Workload(1, *batch.heads[:2], queries, keys, batch.heads[2], mask)
        reference.check(workload, (q, k, v), found, peer)


def _checked_peer(batch: Batch, inputs: Inputs, expected: Tensor, most_splits: int) -> Contender:
    call = captured(_flash_attention_3(batch, inputs, most_splits))
    if not batch.e4m3:
        check(batch, inputs, call(), peer=True)
    # Its queries and weights are then in e4m3 too, so only a gross error shows.
    elif not (error := (call() - expected).float().norm() / expected.float().norm()) <= 0.1:
        raise reference.WrongResultError(f"wrong result: {error:.0%} away from Foveate's")
    return call


def _measure(batch: Batch, name: str, device: str, rounds: int, with_peers: bool) -> Row:
    inputs = inputs_of(batch, device)
    row = Row(name, "GB/s", batch.cache_bytes() / 1e9, not batch.special)
    calls = {FOVEATE: captured(ours(batch, inputs)) if device == "cuda" else ours(batch, inputs)}
    check(batch, inputs, out := calls[FOVEATE]())
    if with_peers and device == "cuda":
        try:
            calls |= {f"{FA3}, {n}": _checked_peer(batch, inputs, out, n) for n in _MOST_SPLITS}
        except Exception as error:
            row.failures[FA3] = throughput.reason(error)
    seconds = throughput.time_in_turns(calls, device, rounds, within=1)
    row.seconds[FOVEATE] = seconds.pop(FOVEATE)
    if seconds:
        row.seconds[FA3] = min(seconds.values())
    return row


def workloads(device: str, others: int | None = None, seed: int = 0) -> dict[str, Measure]:
    """With `others`, so many batches of the same kind in each one's place."""
    known = batches(device) if others is None else around(batches(device), others, seed)
    return {name: partial(_measure, batch) for name, batch in known.items()}
