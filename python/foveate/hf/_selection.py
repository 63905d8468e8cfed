"""The keys that a model selects for each query."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.utils.import_utils import is_tracing

from foveate._functions import MaskMod
from foveate._ops.selected.attention import selected_attention
from foveate.hf import _sight
from foveate.hf._code import mentions
from foveate.hf._mask import LazyMask
from foveate.hf._packing import (
    has_documents,
    has_lengths,
    lengths_in,
    marks_documents,
    starts_from_lengths,
    starts_from_positions,
)
from foveate.hf._refusal import refusal
from foveate.hf._sight import Sight

Shape = tuple[int, int, int, int]  # Of the scores: batch, heads, queries, keys.

# A layer that calls this makes its mask from its selection, and from nothing else.
MASK_BUILDER = "build_attention_mask_from_topk"


class Selection(NamedTuple):
    indices: Tensor  # [B, groups of heads, L, count]
    block_size: int = 1
    end: Tensor | None = None  # [B, L]. A query's keys from here on do not count.
    order: Tensor | None = None  # [B, places]. The above count these places, which name the keys.

    def in_place(self) -> "Selection":
        """Without `order`."""
        if self.order is None:
            return self
        places = self._replace(order=None).of_single_keys().indices
        counts = places >= 0
        if self.end is not None:
            counts &= places < self.end[:, None, :, None]
        return Selection(_sight.look_up(self.order, places.where(counts, 0)).where(counts, -1))

    def of_single_keys(self) -> "Selection":
        if self.block_size == 1 or self.order is not None:
            return self.in_place()
        within = torch.arange(self.block_size, dtype=torch.int32, device=self.indices.device)
        keys = (self.indices.int()[..., None] * self.block_size + within).flatten(3)
        return Selection(keys.clamp(min=-1), 1, self.end)

    def causality(self) -> dict[str, Any]:
        """`end`, as the kernels take it."""
        if self.end is None:
            return {"causal": False}
        counted = torch.arange(1, self.end.shape[1] + 1, device=self.end.device)
        return {"causal": True, "q_offset": (self.end - counted).int()}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, sinks: Tensor | None
    ) -> Tensor:
        """`[B, L, Hq, Ev]`."""
        if self.order is not None:
            if query.shape[2] == 1:  # For one query, a copy of the keys would not pay.
                return self.in_place().attend(query, key, value, scale, sinks)
            key, value = (
                _sight.look_up(t.transpose(1, 2), self.order).transpose(1, 2) for t in (key, value)
            )
        indices, groups = self.indices, self.indices.shape[1]
        if groups not in (1, key.shape[1], query.shape[1]):
            heads = key.shape[1] if key.shape[1] % groups == 0 else query.shape[1]
            indices = indices.repeat_interleave(heads // groups, 1)
        out: Tensor = selected_attention(
            query, key, value, indices, block_size=self.block_size, sinks=sinks, scale=scale,
            **self.causality(),
        )  # fmt: skip
        return out.transpose(1, 2)

    def narrowing(self, mask_mod: MaskMod | None, shape: Shape) -> MaskMod:
        """As a mask, which reads a table of every query and block."""
        indices, size, end, _ = self.in_place()
        blocks, heads = -(-shape[3] // size), shape[1] // indices.shape[1]
        places = indices.long().where((indices >= 0) & (indices < blocks), blocks)
        table = places.new_zeros((*places.shape[:3], blocks + 1), dtype=torch.bool)
        table = table.scatter(3, places, True)

        def keeps(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            keep = table[b, h // heads, q, kv if size == 1 else kv // size]
            keep = keep if end is None else keep & (kv < end[b, q])
            return keep if mask_mod is None else keep & mask_mod(b, h, q, kv)

        return keeps


def within(sight: Sight, indices: Tensor, block_size: int) -> Selection:
    """`indices` count all keys, padding too. Blocks that `sight` might cut become single keys."""
    if sight.first is None and sight.numbers is None:
        return Selection(indices, block_size, sight.end)
    return Selection(sight.only_seen(Selection(indices, block_size).of_single_keys().indices))


def handed_over(
    module: Module, mask: Any, options: dict[str, Any], shape: Shape
) -> tuple[Selection | None, bool]:
    """What the layer selects, if anything, and whether its mask and documents then add nothing."""
    keys, blocks = options.get("indices"), options.get("block_indices")
    for made in (keys, blocks, mask):
        if isinstance(made, Selection):  # By `accelerate`'s modules.
            return made, True
    if keys is None and blocks is None:
        return None, False
    owner = type(module)
    if keys is not None and blocks is not None:
        raise refusal(owner, "it passes both `indices` and `block_indices`")
    if keys is not None:
        found = Selection(_lists(owner, "indices", keys, shape))
    else:
        found = Selection(_lists(owner, "block_indices", blocks, shape), _block_size(module))
        if mask is None and options.get("cache_position") is not None:
            cause = "it tells attention nothing of its padding"
            raise refusal(owner, cause, "call foveate.hf.accelerate(model)")

    is_whole = keys is not None and mentions(owner, MASK_BUILDER)
    sight = _sight.of_mask(module, mask, {}) if isinstance(mask, LazyMask) else mask
    if isinstance(sight, Sight):
        found, is_whole = within(sight, found.indices, found.block_size), True
    if blocks is not None and isinstance(sight, Sight):
        _check_one_document(owner, sight.first)
    starts = None
    if has_lengths(options):
        starts = starts_from_lengths(
            owner, lengths_in(options), (shape[0], *shape[2:]), found.indices.device
        )
    elif isinstance(mask, LazyMask):
        starts = _sight.marked_starts(module, mask.window.rule, options, mask.device)
    elif shape[2] == shape[3] and marks_documents(options):
        starts = starts_from_positions(options["position_ids"])
    if starts is not None and blocks is not None:
        _check_one_document(owner, starts)
    elif starts is not None:
        _check_stays_within(owner, found.indices, found.indices >= 0, starts)
    return found, is_whole


def suits_a_mask(options: dict[str, Any], query: Tensor, key: Tensor) -> bool:
    """A key gathered for one head of one query costs far more than its share of a masked tile.

    The indexer that made these lists has built larger tensors than the mask.
    """
    is_models_own = isinstance(options.get("indices"), Tensor)
    return is_models_own and query.shape[1] == key.shape[1] > 1 and query.shape[2] >= 128


def _lists(owner: type, name: str, indices: Any, shape: Shape) -> Tensor:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        raise refusal(owner, f"its `{name}` is not an int32 or int64 tensor")
    lists = indices[:, None] if indices.dim() == 3 else indices
    fits = lists.dim() == 4 and lists.shape[0] == shape[0] and lists.shape[2] == shape[2]
    if not fits or lists.shape[1] == 0 or shape[1] % lists.shape[1] != 0:
        cause = f"its `{name}` has shape {list(indices.shape)}, not a list for each query"
        raise refusal(owner, cause)
    return lists


def _block_size(module: Module) -> int:
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if not isinstance(size, int):
        raise refusal(type(module), "it passes `block_indices`, but has no `indexer.block_size`")
    return size


def _check_one_document(owner: type, starts: Tensor | None) -> None:
    if has_documents(starts):
        cause = "its blocks of keys take no notice of packed documents"
        raise refusal(owner, cause, "pad them instead")


def check_selecting_mask(module: Module, mask: Any, starts: Tensor) -> None:
    """Some layers fold their selection into an additive mask."""
    if getattr(module, "indexer", None) is not None and type(mask) is Tensor:
        keys = torch.arange(mask.shape[-1], device=mask.device)
        _check_stays_within(type(module), keys, mask == 0, starts)


def _check_stays_within(owner: type, keys: Tensor, kept: Tensor, starts: Tensor) -> None:
    """Leaving out another document's keys would not bring back those that they displaced."""
    if not is_tracing(kept) and (kept & (keys < starts[:, None, :, None])).any():
        cause = "its indexer selects keys across the ends of packed documents"
        raise refusal(owner, cause, "call foveate.hf.accelerate(model), or pad them instead")
