"""Which sequence each token is in, and the masks and positions that follow from that.

It is found anew in each call: no version counter sees a `.data` write or a graph's replay.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate._functions import MaskMod, ScoreMod


class Tokens(NamedTuple):
    """Of the queries, or of the keys."""

    starts: Tensor  # [B + 1]
    ids: Tensor  # Each token's sequence, from 1. Padding has B + 1.
    is_real: Tensor | None  # None if all padding is at the end.

    def real(self) -> Tensor:
        return self.ids < self.starts.shape[0] if self.is_real is None else self.is_real

    def start(self, b: Tensor) -> Tensor:
        """The clamp shows that 32 bits suffice."""
        return self.starts[b].long().clamp(0, self.ids.shape[0])

    def sequence(self, token: Tensor) -> Tensor:
        """Padding counts as part of the last one."""
        return self.ids[token].long().clamp(1, self.starts.shape[0] - 1) - 1


def tokens_of(starts: Tensor, positions: Tensor, lengths: Tensor | None = None) -> Tokens:
    """Any values are safe. The first start is 0, unless `lengths` leave gaps after sequences."""
    ids = torch.searchsorted(starts.contiguous(), positions, right=True, out_int32=True)
    if lengths is None:
        return Tokens(starts, ids, None)
    ends = torch.nn.functional.pad(starts[:-1] + lengths, (1, 1))
    is_real = positions < ends[ids]
    return Tokens(starts, torch.where(is_real, ids, starts.shape[0]), is_real)


class Packing(NamedTuple):
    """Its functions take positions in the whole tensors."""

    queries: Tokens
    keys: Tokens
    aligns_ends: bool = True  # Or else a sequence's first query is aligned with its first key.

    def has_gaps(self) -> bool:
        return self.queries.is_real is not None or self.keys.is_real is not None

    def diagonal(self, b: Tensor, q: Tensor) -> Tensor:
        """The key that this query of sequence `b` is aligned with."""
        if self.queries is self.keys:
            return q
        edge = b + 1 if self.aligns_ends else b
        return q + (self.keys.start(edge) - self.queries.start(edge))

    def relative(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """For a mask or a score that needs only the distance between its positions."""

        def moved(*arguments: Any) -> Tensor:
            *score, _, h, q, kv = arguments
            b = self.queries.sequence(q)
            return function(*score, b, h, self.diagonal(b, q), kv)

        return moved

    def mask(self, band: MaskMod | None, mask_mod: MaskMod | None) -> MaskMod:
        """`band` needs only the distance. `mask_mod` gets positions in the sequence."""
        queries, keys = self.queries, self.keys
        if band is not None and queries is not keys:
            band = self.relative(band)
        own = None if mask_mod is None else self._at_real_pairs(mask_mod)
        has_gaps, query_end = self.has_gaps(), queries.starts[-1]
        key_end = query_end if queries is keys else keys.starts[-1]

        def kept(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            sequence = queries.ids[q]
            # The kernels know the second form, and load nothing past those ends.
            real = (
                sequence < queries.starts.shape[0] if has_gaps else (q < query_end) & (kv < key_end)
            )
            keep = (sequence == keys.ids[kv]) & real
            if band is not None:
                keep = keep & band(b, h, q, kv)
            return keep if own is None else keep & own(b, h, q, kv)

        return kept

    def score(self, score_mod: ScoreMod) -> ScoreMod:
        keys = self.keys

        def modified(score: Tensor, _: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            b = self.queries.sequence(q)
            q = self.diagonal(b, q) - keys.start(b)
            # Where the pair is kept that is the same sequence, and this needs no query.
            return score_mod(score, b, h, q, kv - keys.start(keys.sequence(kv)))

        return modified

    def _at_real_pairs(self, mask_mod: MaskMod) -> MaskMod:
        """A mask may read out of range at no pair, so a real one stands in for each of the rest."""
        queries, keys = self.queries, self.keys
        count = queries.starts.shape[0] - 1
        sizes = queries.starts.diff()
        if queries is not keys:
            sizes = torch.minimum(sizes, keys.starts.diff())
        fullest = sizes.argmax(0, keepdim=True)

        def inside(token: Tensor, tokens: Tokens, b: Tensor) -> Tensor:
            return torch.minimum(torch.maximum(token, tokens.start(b)), tokens.start(b + 1) - 1)

        def own(_: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            b = queries.sequence(q)
            b = torch.where(sizes[b] > 0, b, fullest[b * 0]).clamp(0, count - 1)
            first = keys.start(b)
            q, kv = self.diagonal(b, inside(q, queries, b)), inside(kv, keys, b)
            return mask_mod(b, h, q - first, kv - first)

        return own
