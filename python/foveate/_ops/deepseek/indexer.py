"""The lightning indexer and exact top-k."""

import math
from typing import Any

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.arguments import check_axes, check_optional, integer
from foveate._binding.tensors import check_tensor, context_of, describe, describe_optional, readable
from foveate._machinery.autocast import autocast, copyable
from foveate._machinery.dispatch import check_devices, count_flops, dispatch
from foveate._ops.deepseek import calls
from foveate._tune import launch

_MOST = 2**31 - 1


def _empty_indices(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def _index(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    causal: bool,
    offset: int,
    offsets: Tensor | None,
    k_scale: Tensor | None,
    k_start: Tensor | None,
    k_end: Tensor | None,
    block_table: Tensor | None,
    return_slots: bool,
) -> Tensor:
    q, k = calls.pad_rows(q, k, "q", "k")
    arguments = (
        calls.describe_rows(q, "q"),
        calls.describe_rows(k, "k"),
        describe(weights, "weights"),
        topk,
        calls.Causality(causal, offset, offsets).describe(),
        describe_optional(k_scale, "k_scale"),
        describe_optional(k_start, "k_start"),
        describe_optional(k_end, "k_end"),
        describe_optional(block_table, "block_table"),
        return_slots,
    )
    chosen = _empty_indices(q, *q.shape[:2], topk)
    launch(lambda context: _core.indexer_topk(context, arguments, chosen.data_ptr()), q, [chosen])
    return chosen


_index_operator = torch.library.custom_op("foveate::indexer_topk", _index, mutates_args=())


@_index_operator.register_fake
def _(q: Tensor, k: Tensor, weights: Tensor, topk: int, *rest: Any) -> Tensor:
    check_devices(q, k, weights, *rest)
    return _empty_indices(q, *q.shape[:2], topk)


def _flops(q: torch.Size, k: torch.Size, *rest: Any) -> int:
    table: torch.Size | None = rest[-2]
    return 2 * math.prod(q) * (k[1] if table is None else k[1] * table[1])


count_flops(_index_operator, _flops)


@torch.no_grad()
def indexer_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    *,
    k_scale: Tensor | None = None,
    causal: bool = True,
    q_offset: int | Tensor = 0,
    k_start: Tensor | None = None,
    k_end: Tensor | None = None,
    block_table: Tensor | None = None,
    return_slots: bool = False,
) -> Tensor:
    """Each query's best keys by `k_scale[s] * sum_h weights[t, h] * relu(q[t, h] . k[s])`.

    Args:
        q: `[B, S, Hi, Di]`, with up to 128 heads of up to 256 entries. It may be in e4m3.
        k: `[B, Skv, Di]` like `q`, or with a block table `[pages, page_size, Di]`.
        weights: fp32 `[B, S, Hi]`.
        topk: How many keys to choose.
        k_scale: fp32, with the first two axes of `k`.
        causal: Leave out keys past `q_offset + t`.
        q_offset: A number, or an integer tensor `[B]` or `[B, S]`.
        k_start: `[B]` or `[B, S]`. Leave out the keys before it.
        k_end: The same. Leave out the keys from here on.
        block_table: int32 `[B, max_pages]`. Entries outside a query's range may hold anything.
        return_slots: Give `page * page_size + row`, as `sparse_mla_decode` takes it.

    Returns:
        int32 `[B, S, topk]` in the order of the keys, padded with -1. Ties go to the lower index.
    """
    check_axes(q, "q", "batch", "queries", "heads", "size")
    check_axes(
        k, "k", *(("batch", "keys") if block_table is None else ("pages", "page size")), "size"
    )
    check_tensor(weights, "weights")
    check_optional(k_scale=k_scale, k_start=k_start, k_end=k_end, block_table=block_table)
    if torch._C._is_any_autocast_enabled():
        k = autocast(k, "k") if block_table is None else k
        q, weights = autocast(q, "q", k.dtype), copyable(weights, "weights").float()
    return dispatch(
        _index_operator, _index, q, k, weights, integer(topk, "topk", 0, _MOST),
        *calls.causality_of(causal, q_offset),
        k_scale, k_start, k_end, block_table, bool(return_slots),
    )  # fmt: skip


def _select(scores: Tensor, k: int) -> Tensor:
    rows = readable(scores, "scores").reshape(scores.shape[:-1].numel(), scores.shape[-1])
    if rows.dtype != torch.float32 or rows.stride(1) != 1:
        rows = rows.float().contiguous()
    chosen = _empty_indices(scores, *scores.shape[:-1], k)
    _core.topk(context_of(scores), describe(rows, "scores"), k, chosen.data_ptr())
    return chosen


_select_operator = torch.library.custom_op("foveate::topk", _select, mutates_args=())
_select_operator.register_fake(lambda scores, k: _empty_indices(scores, *scores.shape[:-1], k))


@torch.no_grad()
def topk(scores: Tensor, k: int) -> Tensor:
    """The int32 indices of the `k` largest along the last axis, ascending and padded with -1.

    It is exact. Ties, -0 and 0 too, go to the lower index, and NaN ranks highest.
    """
    check_tensor(scores, "scores")
    if scores.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(
            f"scores is {scores.dtype} but must be torch.float32, torch.bfloat16 or torch.float16"
        )
    if scores.dim() == 0:
        raise ValueError("scores has shape [] but must have at least one axis")
    return dispatch(_select_operator, _select, scores, integer(k, "k", 0, _MOST))
