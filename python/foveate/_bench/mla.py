"""Sparse and dense MLA, beside FlashMLA if it is installed. Indices are uniformly random."""

import functools
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import foveate
from foveate._bench.contenders import FLASH_MLA, FOVEATE, PYTORCH, Contender, backward_contenders
from foveate._bench.peers import installed
from foveate._bench.reference import compare
from foveate._bench.throughput import Row, check_and_time, rate_row


def _gather_and_matmul(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
    """From `[queries, H, D]`, `[keys, D]` and `[queries, topk]`."""
    rows = kv[indices]
    weights: Tensor = (q @ rows.mT * q.shape[-1] ** -0.5).softmax(-1)
    return weights @ rows[..., :512]


def _check_rows(q: Tensor, kv: Tensor, indices: Tensor, out: Tensor) -> None:
    """Shapes are as above."""
    at = torch.linspace(0, len(q) - 1, 7).long()
    exact, plain = (
        _gather_and_matmul(q[at].to(t), kv.to(t), indices[at]) for t in (torch.float64, q.dtype)
    )
    compare(out.flatten(0, 1)[at], exact, plain)


def _flash_mla() -> ModuleType:
    return installed("flash_mla", "vllm.third_party.flashmla.flash_mla_interface")


def _flash_prefill(q: Tensor, kv: Tensor, indices: Tensor) -> Contender:
    """It takes heads in multiples of 64, so they are padded beforehand."""
    heads, size = q.shape[1:]
    arguments = pad(q, (0, 0, 0, -heads % 64)), kv[:, None], indices[:, None], size**-0.5
    module = functools.cache(_flash_mla)
    return lambda: module().flash_mla_sparse_fwd(*arguments)[0][None, :, :heads]


def _flash_decode(*tensors: Tensor | None, **options: Any) -> Contender:
    """Only the first call plans, as a server does once for all layers."""

    @functools.cache
    def planned() -> Contender:
        module = _flash_mla()
        plan, _ = module.get_mla_metadata()
        return partial(module.flash_mla_with_kvcache, *tensors, 512, plan, **options)

    return lambda: planned()()[0]


def _inputs(
    device: str, queries: int, heads: int, size: int, topk: int, keys: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    q, kv = (
        torch.randn(shape, device=device, dtype=dtype)
        for shape in ((queries, heads, size), (keys, size))
    )
    return q, kv, torch.randint(keys, (queries, topk), device=device, dtype=torch.int32)


def _attend(q: Tensor, kv: Tensor, indices: Tensor) -> Contender:
    batched = q[None], kv[None, :, None], indices[None]
    return lambda: foveate.sparse_mla(*batched, causal=False)[0]


def prefill(
    heads: int,
    size: int,
    topk: int,
    keys: int,
    name: str,
    device: str,
    rounds: int,
    with_peers: bool,
    *,
    queries: int = 4096,
    dtype: torch.dtype = torch.bfloat16,
) -> Row:
    q, kv, indices = inputs = _inputs(device, queries, heads, size, topk, keys, dtype)
    calls = {FOVEATE: _attend(*inputs)}
    if with_peers and device == "cpu":
        # A few queries at a time keep the gathered rows in the cache.
        chunks = list(
            zip(
                q.split(torch.get_num_threads()),
                indices.split(torch.get_num_threads()),
                strict=True,
            )
        )
        calls[PYTORCH] = lambda: torch.cat([_gather_and_matmul(a, kv, b) for a, b in chunks])[None]
    elif with_peers:
        calls[FLASH_MLA] = _flash_prefill(*inputs)
    flops = 2 * queries * heads * topk * (size + 512)
    row = rate_row(name, flops, device, in_geomean=heads % 64 == 0)
    return check_and_time(row, calls, partial(_check_rows, *inputs), device, rounds)


def backward(
    name: str,
    device: str,
    rounds: int,
    with_peers: bool,
    *,
    queries: int = 4096,
    dtype: torch.dtype = torch.bfloat16,
) -> Row:
    heads, topk, keys = 128, 2048, 8192
    q, kv, indices = _inputs(device, queries, heads, 576, topk, keys, dtype)
    leaves, d_out = (q.requires_grad_(), kv.requires_grad_()), torch.randn_like(q[None, ..., :512])

    def reference(dtype: torch.dtype) -> Sequence[Tensor]:
        """Of the first queries, and all keys."""
        few: list[Tensor | None] = []
        sums = kv.detach().double().requires_grad_()
        for own, slots, pull in zip(
            *[t.detach().split(64) for t in (q, indices, d_out[0])], strict=True
        ):
            own = own.to(dtype).requires_grad_()
            torch.autograd.backward(_gather_and_matmul(own, sums.to(dtype), slots), pull.to(dtype))
            few = few or [own.grad]
        return [t for t in (*few, sums.grad) if t is not None]

    expected = list(zip(reference(torch.float64), reference(dtype), strict=True))

    def check(gradients: Sequence[Tensor]) -> None:
        for ours, (exact, plain) in zip(gradients, expected, strict=True):
            compare(ours[: len(exact)], exact, plain)

    calls = backward_contenders({FOVEATE: _attend(q, kv, indices)}, leaves, d_out)
    row = rate_row(name, 2 * queries * heads * topk * (3 * 576 + 2 * 512), device)
    return check_and_time(row, calls, check, device, rounds)


def decode(batches: int, name: str, device: str, rounds: int, with_peers: bool) -> Row:
    """Each request has two queries, and 32K keys of its own."""
    heads, topk, keys = 128, 2048, 32768
    q, kv, indices = _inputs(device, 2 * batches, heads, 576, topk, keys, torch.bfloat16)
    own = foveate.quantize_mla_cache(kv)
    latent, scales, _ = (part.contiguous() for part in own.split([512, 16, 128], -1))
    kv[:, :512] = latent.view(torch.float8_e4m3fn).float() * scales.view(
        torch.float32
    ).repeat_interleave(128, -1)
    cache = own.repeat(batches, 1).view(-1, 64, 1, 656)
    slots = (
        indices.view(batches, 2, -1)
        + keys * torch.arange(batches, device=device).int()[:, None, None]
    )
    queries = q.unflatten(0, (batches, 2))
    calls = {FOVEATE: lambda: foveate.sparse_mla_decode(queries, cache, slots)[0]}
    if with_peers:
        calls[FLASH_MLA] = _flash_decode(
            queries, cache, None, None, is_fp8_kvcache=True, indices=slots
        )
    row = rate_row(name, 2 * len(q) * heads * topk * (576 + 512), device)
    return check_and_time(row, calls, partial(_check_rows, q, kv, indices), device, rounds)


def dense_decode(
    heads: int,
    lengths: Sequence[int],
    name: str,
    device: str,
    rounds: int,
    with_peers: bool,
    *,
    queries: int = 1,
) -> Row:
    """On shuffled pages of 64 keys. With few heads, the rate is that of reading the cache."""
    torch.manual_seed(0)
    counts = [-(-keys // 64) for keys in lengths]
    q, cache = (
        torch.randn(shape, device=device, dtype=torch.bfloat16)
        for shape in ((len(lengths), queries, heads, 576), (sum(counts), 64, 1, 576))
    )
    pages = torch.randperm(sum(counts), device=device, dtype=torch.int32).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)
    seq_lens = torch.tensor(lengths, device=device, dtype=torch.int32)

    def check(out: Tensor) -> None:
        """Of some requests' first query."""
        for request in range(0, len(lengths), max(len(lengths) // 4, 1)):
            kv = cache[pages[request]].view(-1, 576)
            seen = torch.arange(lengths[request] - queries + 1, device=device)[None]
            _check_rows(q[request, :1], kv, seen, out[request, None, :1])

    if heads * queries < 64:
        row = Row(name, "GB/s", sum(lengths) * cache[0, 0].nbytes / 1e9, False)
    else:
        row = rate_row(name, 2 * queries * heads * sum(lengths) * (576 + 512), device)
    calls = {FOVEATE: lambda: foveate.mla_decode(q, cache, table, seq_lens)[0]}
    if with_peers and device != "cpu":
        calls[FLASH_MLA] = _flash_decode(q, cache, table, seq_lens, causal=True)
    return check_and_time(row, calls, check, device, rounds)
