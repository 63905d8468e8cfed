"""The workloads of DeepSeek's attention. Indices are uniformly random."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import foveate
from foveate._bench.contenders import FOVEATE, Contender, backward_contenders
from foveate._bench.reference import WrongResultError, compare
from foveate._bench.throughput import Measure, Row, check_and_time, rate_row

PYTORCH = "PyTorch"  # Gather and matmul, or matmul and top-k.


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


def _prefill(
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
    row = rate_row(name, 2 * queries * heads * topk * (size + 512), device)
    return check_and_time(row, calls, partial(_check_rows, *inputs), device, rounds)


def _backward(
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


def _decode(batches: int, name: str, device: str, rounds: int, with_peers: bool) -> Row:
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
    row = rate_row(name, 2 * len(q) * heads * topk * (576 + 512), device)
    return check_and_time(row, calls, partial(_check_rows, q, kv, indices), device, rounds)


def _dense_decode(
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
    return check_and_time(row, calls, check, device, rounds)


def index_inputs(device: str, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """q and k in e4m3, the weights, and the keys' scales."""
    torch.manual_seed(0)
    q, k = (
        torch.randn(shape, device=device, dtype=torch.bfloat16).to(torch.float8_e4m3fn)
        for shape in ((1, queries, 64, 128), (1, keys, 128))
    )
    return q, k, torch.randn(1, queries, 64, device=device), 1 + torch.rand(1, keys, device=device)


def _indexer(
    keys: int, name: str, device: str, rounds: int, with_peers: bool, *, queries: int = 4096
) -> Row:
    """The last queries of a causal sequence."""
    topk, offset = 2048, keys - queries
    q, k, weights, k_scale = index_inputs(device, queries, keys)

    def check(chosen: Tensor) -> None:
        """No key that was left out may beat a chosen one by more than FP8 matmuls round."""
        for t in (0, queries // 2, queries - 1):
            products = q[0, t].double() @ k[0, : offset + t + 1].double().T
            scores = weights[0, t].double() @ products.relu() * k_scale[0, : offset + t + 1]
            own = chosen[0, t].long()
            gap = scores.index_fill(0, own, -torch.inf).max() - scores[own].min()
            if not ((own.diff() > 0).all() and own[0] >= 0 and gap < 2e-3 * scores.std()):
                raise WrongResultError(f"wrong result: query {t} has not the best keys")

    calls = {
        FOVEATE: lambda: foveate.indexer_topk(q, k, weights, topk, k_scale=k_scale, q_offset=offset)
    }
    row = rate_row(name, 2 * 64 * 128 * queries * (offset + (queries + 1) / 2), device)
    return check_and_time(row, calls, check, device, rounds)


class _Model(NamedTuple):
    """An indexer with heads of 128 in bf16."""

    heads: int
    topk: int
    options: dict[str, Any]
    weighted: bool = False


_MODELS = {
    "v4": _Model(64, 512, {"tokens_per_key": 4}, weighted=True),
    "glm": _Model(32, 128, {"tokens_per_key": 16, "tail": True}, weighted=True),
    "qwen": _Model(4, 512, {"tokens_per_key": 4, "tail": True}),
    "minimax": _Model(
        4, 16, {"groups": 4, "block_size": 128, "local_blocks": 1, "activation": "linear"}
    ),
}


def _model_indexer(
    model: _Model,
    tokens: int,
    name: str,
    device: str,
    rounds: int,
    with_peers: bool,
    *,
    queries: int = 4096,
) -> Row:
    """The last queries of a causal sequence. The peer makes all scores, in bf16."""
    heads, topk, options, weighted = model
    pool, size, groups = (options.get(n, 1) for n in ("tokens_per_key", "block_size", "groups"))
    offset, keys = tokens - queries, tokens // pool
    torch.manual_seed(0)
    q, k = (
        torch.randn(shape, device=device, dtype=torch.bfloat16)
        for shape in ((1, queries, heads, 128), (1, keys, 128))
    )
    weights = torch.randn(1, queries, heads, device=device) if weighted else None

    def block_scores(at: Tensor, dtype: torch.dtype) -> Tensor:
        """`[queries, groups, blocks]`"""
        scores: Tensor = q[0, at].to(dtype) @ k[0].to(dtype).T
        if "activation" not in options:
            scores = scores.relu_()
            if weights is None:
                scores = scores.sum(1, keepdim=True)
            else:
                scores = weights[0, at, None].to(dtype) @ scores
        position = (offset + at)[:, None, None]
        scores.masked_fill_(torch.arange(keys, device=device) >= (position + 1) // pool, -torch.inf)
        if size == 1:
            return scores
        own = torch.arange(keys // size, device=device) == position // size
        return torch.where(own, torch.inf, torch.amax(scores.view(*scores.shape[:2], -1, size), -1))

    def check(chosen: Tensor) -> None:
        at = torch.linspace(0, queries - 1, 5, device=device).long()
        scores = block_scores(at, torch.float64)
        lists = chosen.view(groups, queries, -1)[:, at, :topk].transpose(0, 1).long()
        found = scores.gather(-1, lists.clamp(0, scores.shape[-1] - 1)).sort(descending=True).values
        if not torch.allclose(found, scores.topk(topk).values, rtol=0.02, atol=0.5):
            raise WrongResultError("wrong result: a query has not the best keys")

    def in_pytorch() -> Tensor:
        chunks = torch.arange(queries, device=device).split(max(2**30 // (heads * keys), 1))
        lists = [block_scores(at, q.dtype).topk(topk, sorted=False).indices for at in chunks]
        return torch.cat(lists).transpose(0, 1).contiguous()

    calls = {FOVEATE: lambda: foveate.indexer_topk(q, k, weights, topk, q_offset=offset, **options)}
    if with_peers:
        calls[PYTORCH] = in_pytorch
    row = rate_row(name, 2 * heads * 128 * queries * (offset + (queries + 1) / 2) / pool, device)
    return check_and_time(row, calls, check, device, rounds)


_SPREAD = range(100, 16384, 128)  # The lengths of 128 requests.


def workloads(device: str) -> dict[str, Measure]:
    if device == "cpu":
        few = partial(_prefill, queries=64, dtype=torch.float32)
        return {
            **{f"prefill_h{h}": partial(few, h, 576, 2048, 32768) for h in (16, 64, 128)},
            "prefill_h128_bf16": partial(few, 128, 576, 2048, 32768, dtype=torch.bfloat16),
            "backward": partial(_backward, queries=16, dtype=torch.float32),
            "dense_h16": partial(_dense_decode, 16, range(500, 4000, 500)),
            "indexer_32k": partial(_indexer, 32768, queries=64),
            **{
                f"indexer_{name}_32k": partial(_model_indexer, model, 32768, queries=64)
                for name, model in _MODELS.items()
            },
        }
    return {
        **{f"prefill_{n}k": partial(_prefill, 128, 576, 2048, n << 10) for n in (8, 32, 128)},
        "prefill_h64": partial(_prefill, 64, 576, 2048, 32768),
        "prefill_h64_d512": partial(_prefill, 64, 512, 512, 32768),
        "prefill_d512": partial(_prefill, 128, 512, 1024, 32768),
        "prefill_h16": partial(_prefill, 16, 576, 2048, 32768),
        "backward": _backward,
        **{f"decode_b{n}": partial(_decode, n) for n in (2, 64, 128)},
        "dense_h16": partial(_dense_decode, 16, _SPREAD),
        "dense_h16_q2": partial(_dense_decode, 16, _SPREAD, queries=2),
        "dense_h16_one_long": partial(_dense_decode, 16, [128 << 10] + [1000] * 127),
        "dense_h128_q2": partial(_dense_decode, 128, _SPREAD, queries=2),
        **{f"indexer_{n}k": partial(_indexer, n << 10) for n in (8, 32, 128)},
        **{
            f"indexer_{name}_{n}k": partial(_model_indexer, model, n << 10)
            for name, model in _MODELS.items()
            for n in (32, 128)
        },
    }
