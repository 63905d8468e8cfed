"""MiniMax-M3's indexer: each head lists the blocks whose best key scores highest."""

from typing import Any

import torch
from torch import Tensor

from foveate._ops.deepseek.indexer import indexer_topk
from foveate.hf import _selection, _sight
from foveate.hf._accelerate.indexers import check_no_gaps
from foveate.hf._accelerate.own_code import Arguments, cache_in, rotary_function


def _queries_and_keys(indexer: Any, given: Arguments) -> tuple[Tensor, Tensor]:
    """`[B, H, L, size]` and `[B, 1, L, size]`."""
    states, size = given["hidden_states"], indexer.head_dim
    q = indexer.q_norm(indexer.q_proj(states).unflatten(2, (-1, size))).transpose(1, 2)
    k = indexer.k_norm(indexer.k_proj(states))[:, None]
    q, k = rotary_function(indexer)(q, k, *(t[..., :size] for t in given["position_embeddings"]))
    return q.to(states.dtype), k.to(states.dtype)


def _best(
    indexer: Any, q: Tensor, k: Tensor, positions: Tensor, first: Tensor | None = None
) -> Tensor:
    """`[B, H, L, count]`, among the keys from `first` to each query's position."""
    offsets = positions - torch.arange(q.shape[2], device=q.device)
    return indexer_topk(
        q.transpose(1, 2), k, None, indexer.topk_blocks, q_offset=offsets, k_start=first,
        groups=q.shape[1], block_size=indexer.block_size, local_blocks=indexer.local_blocks,
        activation="linear",
    )  # fmt: skip


@torch.no_grad()
def blocks_by_position(indexer: Any, given: Arguments) -> Any:
    """As its own code does, it takes `position_ids` for places among the keys, padding and all."""
    q, k = _queries_and_keys(indexer, given)
    if (cache := cache_in(given)) is not None:
        k = cache.layers[indexer.layer_idx].update_index(k)
    return _best(indexer, q, k[:, 0], given["position_ids"])


@torch.no_grad()
def blocks(indexer: Any, given: Arguments) -> Any:
    q, k = _queries_and_keys(indexer, given)
    counts, length, k = given["attention_mask"], q.shape[2], k[:, 0]
    with_padding = torch.arange(counts.shape[1], device=counts.device) + counts[:, :1]
    if (cache := cache_in(given)) is not None:
        k = cache.update_compressed_states(k, indexer.layer_idx, with_padding, length)
    sight, first = _sight.of_counts(counts, length), None
    if sight.numbers is not None:
        check_no_gaps(indexer, sight.numbers >= 0)
        first = sight.keys_of(torch.zeros_like(sight.end[:, 0])).clamp(min=0)
    positions = sight.keys_of(sight.end - 1)
    return _selection.within(
        sight, _best(indexer, q, k, positions, first), indexer.block_size
    ), None
