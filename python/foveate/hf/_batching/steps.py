"""One step of a group of layers. Its tables are made on the device, so a graph can replay them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import masks
from foveate._functions import ScoreMod
from foveate._ops.append import append_to_cache
from foveate._ops.flex.attention import flex_attention
from foveate._ops.merge import merge_states
from foveate._ops.paged import paged_attention
from foveate.hf._batching.cache import LayerCache


class Batch(NamedTuple):
    """The requests, as Transformers describes them to a group. Padding has no queries or keys."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int
    read_slots: Tensor  # Of each request's keys in turn. Empty if no request has cached any.
    write_slots: Tensor
    table: Tensor | None  # In a step of decoding, this may come in place of the slots.


class Layer(NamedTuple):
    query: Tensor  # [tokens, heads, size]
    key: Tensor
    value: Tensor
    cache: LayerCache
    scale: float | None
    score_mod: ScoreMod | None
    sinks: Tensor | None

    def append(self, slots: Tensor) -> None:
        append_to_cache(self.key, self.value, self.cache.keys, self.cache.values, slots)

    def attend(self, batch: Batch, table: Tensor, lengths: Tensor, **options: Any) -> Any:
        keys, values = self.cache.keys, self.cache.values
        if self.cache.window is not None:  # A ring's keys start anywhere: each is a page.
            keys, values = keys.flatten(0, 1).unsqueeze(1), values.flatten(0, 1).unsqueeze(1)
        return paged_attention(
            self.query, keys, values, table, lengths, scale=self.scale, score_mod=self.score_mod,
            cu_seqlens_q=batch.query_starts, max_query_len=batch.most_queries, **options,
        )  # fmt: skip


def step_of(batch: Batch, cache: LayerCache, tokens: int) -> "PagedStep | RingStep":
    lengths, page = batch.key_starts.diff(), cache.keys.shape[1]
    if batch.table is not None:
        last = (lengths - 1).clamp(min=0)
        pages = batch.table.gather(1, (last // page).long()[:, None])[:, 0]
        slots = torch.where(lengths > 0, pages.long() * page + last % page, -1)
        return PagedStep(batch, batch.table, lengths, slots)
    is_fresh = batch.read_slots.numel() == 0
    if cache.window is None:
        slots = batch.write_slots if is_fresh else batch.read_slots
        table = _rows_of(slots, batch.key_starts, batch.most_keys, page) // page
        return PagedStep(batch, table, lengths, batch.write_slots)
    if is_fresh or batch.most_queries > 1:
        return RingStep(batch, cache.window, tokens)
    # One new key replaces only the one that has just left the window.
    table = _rows_of(batch.read_slots, batch.key_starts, min(batch.most_keys, cache.window))
    newest = _rows_of(batch.write_slots, batch.query_starts, 1)
    table = table.scatter(1, (lengths - 1).clamp(min=0).long()[:, None], newest)
    return PagedStep(batch, table, lengths, batch.write_slots)


def _rows_of(slots: Tensor, starts: Tensor, width: int, stride: int = 1) -> Tensor:
    """A row of slots for each request. Entries past its end mean nothing."""
    places = starts[:-1, None] + torch.arange(0, width, stride, device=slots.device)
    return slots[places.clamp(max=slots.shape[0] - 1)].int()


class PagedStep(NamedTuple):
    batch: Batch
    table: Tensor
    lengths: Tensor
    slots: Tensor

    def run(self, layer: Layer) -> Tensor:
        layer.append(self.slots)
        out: Tensor = layer.attend(
            self.batch, self.table, self.lengths, mask_mod=masks.causal, sinks=layer.sinks
        )
        return out


class RingStep:
    """Several new keys would overwrite some that their queries need, so they are read apart."""

    def __init__(self, batch: Batch, window: int, tokens: int) -> None:
        self.batch, self.window = batch, window
        starts = batch.query_starts
        rows = torch.arange(tokens, dtype=torch.int32, device=starts.device)
        own_start = starts[torch.searchsorted(starts, rows, right=True) - 1]
        self.first_seen = torch.maximum(own_start, rows - (window - 1))
        self.table = None
        if batch.read_slots.numel():
            self.queries = starts.diff()
            self.cached = batch.key_starts.diff() - self.queries
            self.table = _rows_of(batch.read_slots, batch.key_starts, min(batch.most_keys, window))

    def run(self, layer: Layer) -> Tensor:
        if self.table is None:
            out, _ = self._attend_new(layer, layer.sinks)
        else:
            parts = [self._attend_new(layer, None), self._attend_cached(layer, self.table)]
            if layer.sinks is not None:  # They count as a key whose value is zero.
                out, lse = parts[0]
                parts.append((torch.zeros_like(out), layer.sinks.float().expand_as(lse)))
            outs, lses = zip(*parts, strict=True)
            out, _ = merge_states(torch.stack(outs), torch.stack(lses))
        layer.append(self.batch.write_slots)
        return out

    def _attend_new(self, layer: Layer, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        first_seen = self.first_seen
        query, key, value = (rows.transpose(0, 1)[None] for rows in layer[:3])
        out, lse = flex_attention(
            query, key, value, layer.score_mod, scale=layer.scale, enable_gqa=True, sinks=sinks,
            mask_mod=lambda b, h, q, kv: (kv <= q) & (kv >= first_seen[q]), return_lse=True,
        )  # fmt: skip
        return out[0].transpose(0, 1), lse[0].transpose(0, 1)

    def _attend_cached(self, layer: Layer, table: Tensor) -> Any:
        # The call aligns the last query with the last cached key, but all queries come after it.
        queries, window = self.queries, self.window
        in_window = lambda b, h, q, kv: kv > q + queries[b] - window
        return layer.attend(self.batch, table, self.cached, mask_mod=in_window, return_lse=True)
