"""The lightning indexer and exact top-k."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.arguments import check_axes, check_optional, integer
from foveate._binding.tensors import check_tensor, context_of, describe, readable
from foveate._machinery.autocast import autocast, copyable
from foveate._machinery.operator import Operator
from foveate._machinery.vmap import Samples
from foveate._ops.deepseek import calls
from foveate._tune import launch

_MOST = 2**31 - 1


def _empty_indices(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


class _IndexCall(NamedTuple):
    q: Tensor
    k: Tensor
    weights: Tensor
    topk: int
    causal: bool
    offset: int
    offsets: Tensor | None
    k_scale: Tensor | None
    k_start: Tensor | None
    k_end: Tensor | None
    block_table: Tensor | None
    return_slots: bool


class _Index(Operator[_IndexCall, Tensor]):
    schema = (
        "indexer_topk(Tensor q, Tensor k, Tensor weights, SymInt topk, bool causal, SymInt offset, "
        "Tensor? offsets, Tensor? k_scale, Tensor? k_start, Tensor? k_end, Tensor? block_table, "
        "bool return_slots) -> Tensor"
    )
    differentiable = 0

    def run(self, call: _IndexCall) -> Tensor:
        q, k = calls.pad_rows(call.q, call.k, "q", "k")
        padded, chosen = call if q is call.q else call._replace(q=q, k=k), self.empty(call)
        launch(lambda context: _core.indexer_topk(context, padded, chosen.data_ptr()), q, [chosen])
        return chosen

    def empty(self, call: _IndexCall) -> Tensor:
        return _empty_indices(call.q, *call.q.shape[:2], call.topk)

    def flops(self, call: _IndexCall) -> int:
        pages = 1 if call.block_table is None else call.block_table.shape[1]
        return 2 * call.q.numel() * call.k.shape[1] * pages

    def folded(self, call: _IndexCall, samples: Samples) -> Any:
        keys = ("k", "k_scale") if call.block_table is None else ("block_table",)
        batched = "q", "weights", "offsets", "k_start", "k_end", *keys
        return samples.unfold(self.traced(samples.fold(call, batched)))


_index = _Index(_IndexCall)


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
    call = _IndexCall(
        q, k, weights, integer(topk, "topk", 0, _MOST), *calls.causality_of(causal, q_offset),
        k_scale, k_start, k_end, block_table, bool(return_slots),
    )  # fmt: skip
    return _index(call)


class _SelectCall(NamedTuple):
    scores: Tensor
    k: int


class _Select(Operator[_SelectCall, Tensor]):
    schema = "topk(Tensor scores, SymInt k) -> Tensor"
    differentiable = 0
    any_leading_axes = True

    def run(self, call: _SelectCall) -> Tensor:
        scores, k = call
        rows = readable(scores, "scores").reshape(scores.shape[:-1].numel(), scores.shape[-1])
        if rows.dtype != torch.float32 or rows.stride(1) != 1:
            rows = rows.float().contiguous()
        chosen = self.empty(call)
        _core.topk(context_of(scores), describe(rows, "scores"), k, chosen.data_ptr())
        return chosen

    def empty(self, call: _SelectCall) -> Tensor:
        return _empty_indices(call.scores, *call.scores.shape[:-1], call.k)


_select = _Select(_SelectCall)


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
    return _select(_SelectCall(scores, integer(k, "k", 0, _MOST)))
