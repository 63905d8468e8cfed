"""The indexers of sparse models, and exact top-k."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.arguments import check_axes, check_optional, integer, real, word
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
    weights: Tensor | None
    topk: int
    causal: bool
    offset: int
    offsets: Tensor | None
    k_scale: Tensor | None
    k_start: Tensor | None
    k_end: Tensor | None
    block_table: Tensor | None
    return_slots: bool
    groups: int | None = None
    tokens_per_key: int = 1
    block_size: int = 1
    block_score: str = "max"
    init_blocks: int = 0
    local_blocks: int = 0
    tail: bool = False
    activation: str = "relu"
    lse: Tensor | None = None
    scale: float | None = None


_CANDIDATES = (
    "SymInt topk, bool causal, SymInt offset, Tensor? offsets, Tensor? k_scale, Tensor? k_start, "
    "Tensor? k_end, Tensor? block_table, bool return_slots"
)
_RULE_DEFAULTS = (*_IndexCall._field_defaults.values(),)


class _Index(Operator[_IndexCall, Tensor]):
    """The lightning indexer: the call's fields that have defaults keep them."""

    schema = f"indexer_topk(Tensor q, Tensor k, Tensor weights, {_CANDIDATES}) -> Tensor"
    differentiable = 0

    def run(self, call: _IndexCall) -> Tensor:
        word(call.activation, "activation", "relu", "linear", "softmax")
        word(call.block_score, "block_score", "max", "sum")
        q, k = calls.pad_rows(call.q, call.k, "q", "k")
        padded, chosen = call, self.empty(call)
        if q is not call.q:
            by_default = call.activation == "softmax" and call.scale is None
            scale = call.q.shape[-1] ** -0.5 if by_default else call.scale
            padded = call._replace(q=q, k=k, scale=scale)
        launch(lambda context: _core.indexer_topk(context, padded, chosen.data_ptr()), q, [chosen])
        return chosen

    def empty(self, call: _IndexCall) -> Tensor:
        batches, queries = call.q.shape[:2]
        groups = () if call.groups is None else (call.groups,)
        return _empty_indices(call.q, batches, *groups, queries, call.topk + int(call.tail))

    def flops(self, call: _IndexCall) -> int:
        pages = 1 if call.block_table is None else call.block_table.shape[1]
        return 2 * call.q.numel() * call.k.shape[1] * pages

    def folded(self, call: _IndexCall, samples: Samples) -> Any:
        keys = ("k", "k_scale") if call.block_table is None else ("block_table",)
        batched = "q", "weights", "lse", "offsets", "k_start", "k_end", *keys
        return samples.unfold(self.traced(samples.fold(call, batched)))


class _IndexByRule(_Index):
    schema = (
        f"indexer_lists(Tensor q, Tensor k, Tensor? weights, {_CANDIDATES}, SymInt? groups, "
        "SymInt tokens_per_key, SymInt block_size, str block_score, SymInt init_blocks, "
        "SymInt local_blocks, bool tail, str activation, Tensor? lse, float? scale) -> Tensor"
    )


_index, _index_by_rule = _Index(_IndexCall), _IndexByRule(_IndexCall)


@torch.no_grad()
def indexer_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor | None,
    topk: int,
    *,
    k_scale: Tensor | None = None,
    causal: bool = True,
    q_offset: int | Tensor = 0,
    k_start: Tensor | None = None,
    k_end: Tensor | None = None,
    block_table: Tensor | None = None,
    return_slots: bool = False,
    groups: int | None = None,
    tokens_per_key: int = 1,
    block_size: int = 1,
    block_score: Literal["max", "sum"] = "max",
    init_blocks: int = 0,
    local_blocks: int = 0,
    tail: bool = False,
    activation: Literal["relu", "linear", "softmax"] = "relu",
    lse: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Each query's best keys by `k_scale[s] * sum_h weights[t, h] * relu(q[t, h] . k[s])`, or its
    best blocks of keys.

    Args:
        q: `[B, S, Hi, Di]`, with up to 128 heads to a list, of up to 256 entries. May be in e4m3.
        k: `[B, Skv, Di]` like `q`, or with a block table `[pages, page_size, Di]`. With `groups`,
            it may have a head for each: `[B, Skv, groups, Di]`.
        weights: fp32 `[B, S, Hi]`, or None for 1.
        topk: How many keys or blocks to choose.
        k_scale: fp32, with all axes of `k` but the last.
        causal: Leave out keys with a token past `q_offset + t`.
        q_offset: In tokens. A number, or an integer tensor `[B]` or `[B, S]`.
        k_start: `[B]` or `[B, S]`. Leave out the keys before it.
        k_end: The same. Leave out the keys from here on.
        block_table: int32 `[B, max_pages]`. Entries outside a query's range may hold anything.
        return_slots: Give `page * page_size + row`, as `sparse_mla_decode` takes it.
        groups: Make a list for each of this many groups of consecutive heads.
        tokens_per_key: Each key was pooled from this many tokens.
        block_size: Choose among blocks of this many keys.
        block_score: The "max" or "sum" of the scores of a block's keys that are not left out.
        init_blocks: This many first blocks of a query's range are always among its `topk`.
        local_blocks: So are this many last ones, up to the query's own, complete or not.
        tail: The query's own block, while it is incomplete, is chosen on top of `topk`.
        activation: With "linear" there is no relu. With "softmax" a head adds
            `exp(scale * q[t, h] . k[s] - lse[t, h])`, and there are no weights.
        lse: fp32 `[B, S, Hi]`, of attention over `k`.
        scale: That attention's. Defaults to `Di ** -0.5`.

    Returns:
        int32 `[B, S, topk]`, or with `groups` `[B, groups, S, topk]`, and one more entry for a
        tail. Lists ascend and are padded with -1. Ties go to the lower index.
    """
    check_axes(q, "q", "batch", "queries", "heads", "size")
    check_tensor(k, "k")
    rows = ("batch", "keys") if block_table is None else ("pages", "page size")
    check_axes(k, "k", *rows, *(["groups"] if groups is not None and k.dim() > 3 else []), "size")
    check_optional(
        weights=weights, k_scale=k_scale, k_start=k_start, k_end=k_end, block_table=block_table,
        lse=lse,
    )  # fmt: skip
    if torch._C._is_any_autocast_enabled():
        k = autocast(k, "k") if block_table is None else k
        q = autocast(q, "q", k.dtype)
        weights = None if weights is None else copyable(weights, "weights").float()
    rule = (
        None if groups is None else integer(groups, "groups", 1, q.shape[2]),
        integer(tokens_per_key, "tokens_per_key", 1, _MOST),
        integer(block_size, "block_size", 1, _MOST),
        word(block_score, "block_score", "max", "sum"),
        integer(init_blocks, "init_blocks", 0, _MOST),
        integer(local_blocks, "local_blocks", 0, _MOST),
        bool(tail),
        word(activation, "activation", "relu", "linear", "softmax"),
        lse,
        None if scale is None else real(scale, "scale"),
    )
    causal, offset, offsets = calls.causality_of(causal, q_offset)
    call = _IndexCall(
        q, k, weights, integer(topk, "topk", 0, _MOST), causal, offset, offsets,
        k_scale, k_start, k_end, block_table, bool(return_slots), *rule,
    )  # fmt: skip
    is_lightning = weights is not None and lse is None and rule == _RULE_DEFAULTS
    return (_index if is_lightning else _index_by_rule)(call)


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
