"""`flash_attn_with_kvcache`. A cache without a table has one page for each request."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._binding.arguments import check_axes, check_device, integer, size_of
from foveate._functions import MaskMod
from foveate._machinery.requirements import unless_faulty
from foveate._ops.paged import paged_attention
from foveate.compat.flash_attn._appending import append, check_new, rotary_of
from foveate.compat.flash_attn._conventions import UNBOUNDED, marked, mask_of, score_of
from foveate.masks import Both


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = UNBOUNDED,
    softcap: float = 0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends. It has no derivative.

    The caches are `[batch, capacity, heads, size]`, or with `block_table`,
    `[pages, page_size, heads, size]`. The rotary tables turn `q` and `k` first.
    """
    check_axes(q, "q", "batch", "seqlen", "heads", "head size")
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_axes(cache, name, "batch or pages", "length", "heads", "head size")
    _check_splits(num_splits)
    table = _table_of(q, k_cache, block_table, cache_batch_idx)
    appends = k is not None or v is not None
    if cache_seqlens is None and appends:
        raise ValueError("cache_seqlens is None, but must say where k and v go")
    lengths = _lengths_of(q, cache_seqlens, table.shape[1] * k_cache.shape[1])
    mask = mask_of(causal, window_size)
    rotary = rotary_of(rotary_cos, rotary_sin, rotary_interleaved, q, appends)
    turns_each_query = mask is not None
    if q.shape[1] == 1 and window_size == UNBOUNDED:
        mask = None  # It sees every key.
    if cache_leftpad is not None:
        mask = _past_padding(mask, cache_leftpad, q, block_table)
    score = score_of(softcap, alibi_slopes, q.shape[0], q)

    def attend(q: Tensor, lengths: Tensor) -> Any:
        results = paged_attention(
            q.transpose(1, 2), k_cache, v_cache, table, lengths, score_mod=score, mask_mod=mask,
            scale=softmax_scale, return_lse=return_softmax_lse,
        )  # fmt: skip
        if return_softmax_lse:
            return results[0].transpose(1, 2), marked(results[1])
        return results.transpose(1, 2)

    if not appends:
        return attend(q, lengths)
    new = check_new(k, v, k_cache, v_cache, q)
    count, turned = new[0].shape[1], q.shape[1] if turns_each_query else 1
    room = table.shape[1] * k_cache.shape[1] - count
    if rotary is not None:
        room = min(room, rotary.cos.shape[0] - max(count, turned))
    message = (
        "cache_seqlens must leave room for k in the cache and in rotary_cos, "
        "and block_table or cache_batch_idx must name a place in the cache for each new key"
    )
    if room < 0 or k_cache.numel() == 0:
        raise ValueError(message)
    starts = lengths.clamp(0, room)
    positions = starts[:, None] + torch.arange(max(count, turned), device=q.device)
    places = positions[:, :count]
    listed, offsets = table, places
    if block_table is not None:
        listed, offsets = table.gather(1, places // k_cache.shape[1]), places % k_cache.shape[1]
    pages = listed.clamp(0, k_cache.shape[0] - 1)
    faults = (starts != lengths).any() | (pages != listed).any()

    def append_and_attend(starts: Tensor) -> Any:
        query, keys = q, new[0]
        if rotary is not None:
            query, keys = rotary.turn(q, positions[:, :turned]), rotary.turn(keys, places)
        slots = pages.long(), offsets
        append(k_cache, keys, slots, faults)
        append(v_cache, new[1], slots, faults)
        return attend(query, (starts + count).masked_fill(faults, 0))

    return unless_faulty(append_and_attend, starts, faults, message)


def _check_splits(num_splits: int) -> None:
    is_unsplit = integer(num_splits, "num_splits") == 1
    if num_splits != 0 and not (is_unsplit and torch.are_deterministic_algorithms_enabled()):
        raise NotImplementedError(
            f"num_splits is {num_splits} but must be 0: Foveate chooses the splits. "
            "Under torch.use_deterministic_algorithms(True) it makes none, and takes 1 too"
        )


def _check_integers(tensor: Tensor, name: str, q: Tensor, *further_axes: str) -> None:
    check_axes(tensor, name, "batch", *further_axes)
    if tensor.dtype != torch.int32:
        raise TypeError(f"{name} is {tensor.dtype} but must be torch.int32")
    if tensor.shape[0] != q.shape[0]:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} but must have q's batch size, {q.shape[0]}"
        )
    check_device(tensor, name, q)


def _table_of(q: Tensor, k_cache: Tensor, table: Tensor | None, rows: Tensor | None) -> Tensor:
    if table is not None:
        if rows is not None:
            raise ValueError("block_table and cache_batch_idx are both given, but one must be None")
        _check_integers(table, "block_table", q, "most pages")
        return table
    if rows is not None:
        _check_integers(rows, "cache_batch_idx", q)
    elif k_cache.shape[0] < q.shape[0]:
        raise ValueError(
            f"k_cache has shape {list(k_cache.shape)} but must have q's batch size, {q.shape[0]}"
        )
    else:
        rows = torch.arange(q.shape[0], dtype=torch.int32, device=q.device)
    return rows.unsqueeze(1)


def _lengths_of(q: Tensor, cache_seqlens: int | Tensor | None, capacity: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        _check_integers(cache_seqlens, "cache_seqlens", q)
        return cache_seqlens
    length = capacity if cache_seqlens is None else size_of(cache_seqlens, "cache_seqlens", 0)
    if length > capacity:
        raise ValueError(f"cache_seqlens is {length} but must be at most the cache's {capacity}")
    return torch.full(q.shape[:1], length, dtype=torch.int32, device=q.device)


def _past_padding(mask: MaskMod | None, firsts: Tensor, q: Tensor, table: Tensor | None) -> MaskMod:
    if table is not None:
        raise ValueError("block_table and cache_leftpad are both given, but one must be None")
    _check_integers(firsts, "cache_leftpad", q)
    is_real: MaskMod = lambda b, h, q, kv: kv >= firsts[b]
    return is_real if mask is None else Both(mask, is_real)
