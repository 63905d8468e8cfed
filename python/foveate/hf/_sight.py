"""A causal mask with padding and packed documents, as a range of keys for each query."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from foveate.hf._mask import LazyMask, Rule
from foveate.hf._packing import (
    has_lengths,
    lengths_in,
    starts_from_lengths,
    starts_from_positions,
)


class Sight(NamedTuple):
    """The keys that are not padding have rising numbers, and a query sees a range of numbers."""

    first: Tensor | None  # [B, L]. None unless documents are packed.
    end: Tensor  # [B, L]
    numbers: Tensor | None  # [B, S], with -1 for padding. None if key j has number j.
    capacity: int  # Every number is less.

    def keys_of(self, numbers: Tensor) -> Tensor:
        """The key that has each of `numbers [B, ...]`, or -1."""
        if self.numbers is None:
            return numbers
        batch, keys = self.numbers.shape
        # The last column is for the number -1, and the one before it takes the padding.
        table = self.numbers.new_full((batch, self.capacity + 2), -1, dtype=torch.int32)
        places = self.numbers.where(self.numbers >= 0, self.capacity)
        own = torch.arange(keys, dtype=torch.int32, device=table.device).expand(batch, -1)
        return look_up(table.scatter(1, places, own), numbers)

    def order(self) -> Tensor:
        """`[B, capacity]`: the key of every number."""
        numbers = torch.arange(self.capacity, device=self.end.device)
        return self.keys_of(numbers.expand(len(self.end), -1))

    def in_order(self, states: Tensor) -> Tensor:
        """`states [B, S, ...]` by their keys' numbers."""
        return states if self.numbers is None else look_up(states, self.order())

    def only_seen(self, keys: Tensor) -> Tensor:
        """`keys [B, G, L, count]`, with -1 for those that their query does not see."""
        numbers = keys
        if self.numbers is not None:
            table = pad(self.numbers.int(), (0, 1), value=-1)
            numbers = look_up(table, keys.clamp(-1, self.numbers.shape[1]))
        first = 0 if self.first is None else self.first[:, None, :, None]
        return keys.where((numbers >= first) & (numbers < self.end[:, None, :, None]), -1)

    def aligned(self, size: int) -> "Sight":
        """With gaps in the numbers, so that each document starts at a multiple of `size`."""
        if self.first is None or size == 1:
            return self
        gaps = (-self.first.diff(prepend=self.first[:, :1]) % size).cumsum(1)
        numbers = self.numbers
        if numbers is None:
            numbers = torch.arange(self.capacity, device=gaps.device)
        numbers = (numbers + gaps).where(numbers >= 0, -1)
        more = self.capacity * (size - 1) if is_tracing(gaps) else int(gaps.max())
        return Sight(self.first + gaps, self.end + gaps, numbers, self.capacity + more)

    def simplified(self) -> "Sight":
        """Without `numbers`, if all padding is on the right. For several queries it waits."""
        numbers = self.numbers
        if numbers is None or self.end.shape[1] == 1 or is_tracing(numbers):
            return self
        own = torch.arange(numbers.shape[1], device=numbers.device)
        return self._replace(numbers=None) if ((numbers == own) | (numbers < 0)).all() else self


def look_up(table: Tensor, places: Tensor) -> Tensor:
    """`table[b, places[b]]` for each batch."""
    rows = torch.arange(len(places), device=table.device).view(-1, *[1] * (places.dim() - 1))
    return table.expand(len(places), *table.shape[1:])[rows, places]


def of_padding(real: Tensor, positions: Tensor, starts: Tensor | None = None) -> Sight:
    """From `real [B, S]`, and the keys `[B, L]` that are each query's own and its first."""
    counts = pad(real.cumsum(1), (1, 0))
    first = None if starts is None else counts.gather(1, starts.long())
    end = counts.gather(1, (positions + 1).clamp(max=real.shape[1]))
    return Sight(first, end, (counts[:, 1:] - 1).where(real, -1), real.shape[1]).simplified()


def of_mask(module: Module, mask: LazyMask, options: dict[str, Any]) -> Sight | None:
    """None if it is not such a mask. Documents may also be marked in `options`."""
    rule = mask.window.rule
    batch, length, keys = rule.shape
    if mask.shape != (batch, 1, length, keys) or not rule.holds() or rule.kv_offset != 0:
        return None
    starts = None
    if cast(object, rule.function) is not masking_utils.causal_mask_function:
        starts = _starts_under(module, rule, mask.device)
        if starts is None:
            return None
    marked = marked_starts(module, rule, options, mask.device)
    if marked is not None:
        starts = (marked if starts is None else marked.maximum(starts)).expand(batch, -1)
    positions = (torch.arange(length, device=mask.device) + rule.q_offset).expand(batch, -1)
    if rule.unpadded is None or not rule.is_padded:
        return Sight(starts, positions + 1, None, keys)
    return of_padding(rule.unpadded[:, :keys].expand(batch, -1), positions, starts)


def marked_starts(
    module: Module, rule: Rule, options: dict[str, Any], device: torch.device
) -> Tensor | None:
    if has_lengths(options):
        return starts_from_lengths(type(module), lengths_in(options), rule.shape, device)
    positions = options.get("position_ids")
    return starts_from_positions(positions) if rule.may_be_packed_by(positions) else None


def _starts_under(module: Module, rule: Rule, device: torch.device) -> Tensor | None:
    """Of the documents in a function of Transformers' own. None if it does more than part them."""
    batch, length, keys = rule.shape
    is_causal = getattr(getattr(module, "config", None), "is_causal", True)
    if rule.use_vmap or rule.is_local or length != keys or not is_causal:
        return None
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(length, device=device)
    looks_ahead = rule.function(rows, tokens[0], tokens[:-1], tokens[1:])
    if not is_tracing(tokens) and looks_ahead.any():
        return None
    continues = rule.function(rows, tokens[0], tokens, (tokens - 1).clamp(min=0))
    return (tokens * ~continues).cummax(-1).values.expand(batch, -1)


def ends_in(counts: Tensor, length: int) -> Tensor:
    """`Sight.end` alone. Here a query that is padding sees nothing."""
    return counts[:, -length:].where(counts[:, -length - 1 :].diff() > 0, 0)


def of_counts(counts: Tensor, length: int) -> Sight:
    """From the compression mask of later Transformers: how many numbers are taken before each key.

    It has one axis if documents are packed, and starts with as many negative entries as the cache
    has free places.
    """
    is_packed, counts = counts.dim() == 1, torch.atleast_2d(counts)
    steps, end = counts.diff(), ends_in(counts, length)
    first = (end - 1).where(steps[:, -length:] > 1, 0).cummax(1).values if is_packed else None
    capacity = steps.shape[1]
    columns = torch.arange(capacity, device=counts.device) - counts[:, :1]
    numbers = pad((counts[:, 1:] - 1).where(steps > 0, -1), (0, 1), value=-1)
    return Sight(first, end, numbers.gather(1, columns.clamp(max=capacity)), capacity).simplified()


def has_gaps(real: Tensor) -> bool:
    """Whether padding lies between two keys of a row of `real [B, S]`."""
    if is_tracing(real):
        return False
    return bool(((real & ~pad(real, (1, 0))[:, :-1]).sum(1) > 1).any())
