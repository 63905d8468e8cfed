"""Indexers that score single keys, or pools of neighbouring keys, as DeepSeek's does."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from foveate._ops.deepseek.indexer import indexer_topk
from foveate.hf import _sight
from foveate.hf._accelerate.own_code import Arguments, cache_in, queries_and_keys, rotary_function
from foveate.hf._refusal import refusal
from foveate.hf._selection import Selection
from foveate.hf._sight import Sight


def head_weights(projection: Any, states: Tensor) -> Tensor:
    """Without the models' positive factors, which change no ranking."""
    weights: Tensor = projection(states.to(projection.weight.dtype))
    return weights.float()


def _best(
    q: Tensor,
    k: Tensor,
    weights: Tensor | None,
    sight: Sight,
    keys: int,
    pool: int = 1,
    tail: bool = True,
) -> Selection:
    """Row n of `k` stands for the keys numbered from `n * pool`. `tail` adds an unfinished pool."""
    first, finished = None if sight.first is None else sight.first // pool, sight.end // pool
    count = min(keys // pool, k.shape[1])
    pools = indexer_topk(q, k, weights, count, causal=False, k_start=first, k_end=finished)
    if pool == 1:
        return Selection(sight.keys_of(pools)[:, None])
    if tail:
        pools = torch.cat([pools, finished[..., None].int()], 2)
    return Selection(
        pools[:, None], pool, sight.end, None if sight.numbers is None else sight.order()
    )


def _counted(given: Arguments) -> Sight:
    return _sight.of_counts(given["attention_mask"], given["hidden_states"].shape[1])


@torch.no_grad()
def single_keys(indexer: Any, given: Arguments) -> Any:
    q, k = queries_and_keys(indexer, given)
    weights = head_weights(indexer.weights_proj, given["hidden_states"])
    return _best(q, k, weights, _counted(given), indexer.index_topk)


@torch.no_grad()
def single_keys_under_a_mask(indexer: Any, given: Arguments) -> Any:
    if not isinstance(sight := given["attention_mask"], Sight):
        return type(indexer).forward(indexer, **given)
    q, k = queries_and_keys(indexer, given)
    weights = head_weights(indexer.weights_proj, given["hidden_states"])
    return _best(q, sight.in_order(k), weights, sight, indexer.index_topk)


@torch.no_grad()
def mean_pools(indexer: Any, given: Arguments) -> Any:
    q, k = queries_and_keys(indexer, given)
    return _best(q, k, None, _counted(given), indexer.token_budget, indexer.compress_ratio)


@torch.no_grad()
def mean_pools_under_a_mask(indexer: Any, given: Arguments) -> Any:
    """Its own code pools the keys anew for every query."""
    if not isinstance(sight := given["attention_mask"], Sight):
        return type(indexer).forward(indexer, **given)
    states, pool, rotate = given["hidden_states"], indexer.compress_ratio, rotary_function(indexer)
    heads = indexer.index_qk_proj(states).unflatten(2, (-1, indexer.index_head_dim))
    q, k = indexer.q_layernorm(heads[:, :, :-1]), heads[:, :, -1]
    angles = given["position_embeddings"]  # Of the cached tokens too.
    cos, sin = (each[:, -states.shape[1] :] for each in angles)
    q = rotate(q, cos=cos, sin=sin, unsqueeze_dim=2)
    if (cache := cache_in(given)) is not None:
        k = cache.update_indexer(k, indexer.layer_idx)

    sight = sight.aligned(pool)
    count = sight.capacity // pool
    members = sight.in_order(k)[:, : count * pool].unflatten(1, (count, pool))
    k = indexer.k_layernorm(members.mean(2, dtype=torch.float32).to(k.dtype))
    starts = (torch.arange(count, device=k.device) * pool).expand(len(k), -1)
    starts = sight.keys_of(starts).clamp(max=angles[0].shape[1] - 1)  # A static cache is longer.
    cos, sin = (_sight.look_up(each, starts) for each in angles)
    k = rotate(k[:, :, None], cos=cos, sin=sin, unsqueeze_dim=2)[:, :, 0]
    return _best(q.to(states.dtype), k.to(states.dtype), None, sight, indexer.token_budget, pool)


def _best_gated(indexer: Any, q: Tensor, k: Tensor, states: Tensor, sight: Sight) -> Selection:
    weights, tail = (
        head_weights(indexer.weights_proj, states),
        indexer.index_kpool_always_select_tail,
    )
    return _best(q, k, weights, sight, indexer.index_topk, indexer.index_kpool, tail)


@torch.no_grad()
def gated_pools(indexer: Any, given: Arguments) -> Any:
    q, k = queries_and_keys(indexer, given)
    return _best_gated(indexer, q, k, given["hidden_states"], _counted(given))


@torch.no_grad()
def gated_pools_under_a_mask(indexer: Any, given: Arguments) -> Any:
    """Its cache holds each token's key, its gates, and whether it is real."""
    states, real_queries = given["hidden_states"], given["attention_mask"]
    q = indexer.wq_b(given["q_resid"]).unflatten(2, (-1, indexer.head_dim))
    k = indexer.k_norm(indexer.wk(states))
    gates = linear(states, indexer.index_kpool_compress_gate)
    rows = torch.cat([k, gates, real_queries[..., None].to(k.dtype)], 2)
    positions = torch.arange(states.shape[1], device=states.device)
    if (cache := cache_in(given)) is not None:
        rows = cache.update_indexer(rows, indexer.layer_idx)
        positions = positions + cache.layers[indexer.layer_idx].get_seq_length() - len(positions)
    real = rows[..., -1].bool()
    check_no_gaps(indexer, real)
    sight = _sight.of_padding(real, positions.where(real_queries, -1))
    return _best_gated(indexer, q, indexer.get_pooled_states(rows)[0].to(q.dtype), states, sight)


def check_no_gaps(indexer: Any, real: Tensor) -> None:
    if _sight.has_gaps(real):
        cause = "its `attention_mask` has padding between two tokens"
        raise refusal(type(indexer), cause, "pad on the left to generate")
