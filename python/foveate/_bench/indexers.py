"""The indexers of DeepSeek V3.2 and of the other models that select their keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import foveate
from foveate._bench.contenders import FOVEATE, PYTORCH
from foveate._bench.reference import WrongResultError
from foveate._bench.throughput import Row, check_and_time, rate_row


def index_inputs(device: str, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """q and k in e4m3, the weights, and the keys' scales."""
    torch.manual_seed(0)
    q, k = (
        torch.randn(shape, device=device, dtype=torch.bfloat16).to(torch.float8_e4m3fn)
        for shape in ((1, queries, 64, 128), (1, keys, 128))
    )
    return q, k, torch.randn(1, queries, 64, device=device), 1 + torch.rand(1, keys, device=device)


def deepseek_v32(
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


MODELS = {
    "v4": _Model(64, 512, {"tokens_per_key": 4}, weighted=True),
    "glm": _Model(32, 128, {"tokens_per_key": 16, "tail": True}, weighted=True),
    "qwen": _Model(4, 512, {"tokens_per_key": 4, "tail": True}),
    "minimax": _Model(
        4, 16, {"groups": 4, "block_size": 128, "local_blocks": 1, "activation": "linear"}
    ),
}


def of_model(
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
