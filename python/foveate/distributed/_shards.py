"""What the ranks agree on before a pass: where each one's tokens are, and who sees which keys."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from foveate import _core
from foveate._binding.tensors import DTYPES, context_of, readable
from foveate._functions.record.rewrite import moved
from foveate._functions.record.tape import Tape
from foveate._machinery.groups import group_named
from foveate._ops.block_mask import ListCall, make_lists
from foveate._ops.flex.call import Call

BLOCK = 128  # Keys travel in runs of this many.


class Shards:
    """`wanted[r]` lists the keys of rank r that this one sees, and `owed[r]` the reverse."""

    def __init__(self, call: Call, positions: Tensor | None, group_name: Any) -> None:
        _core.check(context_of(call.query), call)
        self.call = call
        positions = None if positions is None else readable(positions, "positions")
        self.group = group_named(group_name)
        self.rank, self.ranks = dist.get_rank(self.group), dist.get_world_size(self.group)
        lengths, self._last = self._agree(positions)
        self._positions = self._gather_positions(positions, lengths)
        seen = self._seen_blocks(lengths)
        asked = torch.empty_like(seen)
        dist.all_to_all_single(asked, seen, group=self.group)
        self.wanted = self._keys_in(seen, lengths)
        self.owed = self._keys_in(asked, [lengths[self.rank]] * self.ranks)

    def call_on(self, source: int, key: Tensor, value: Tensor) -> Call:
        """On this rank's own keys, or on those that it wanted of another."""
        call, keys = self.call, self._positions[source]
        if source != self.rank:
            keys = keys[self.wanted[source]]
        seed = call.seed
        if seed is not None:  # The kernel adds the batch to it.
            seed = seed + (self.rank * self.ranks + source) * len(call.query)
        score, mask = (self._placed(tape, keys) for tape in (call.score, call.mask))
        return call._replace(key=key, value=value, score=score, mask=mask, seed=seed)

    def anywhere(self, values: Tensor) -> bool:
        """Whether some rank has a value that is not zero."""
        found = values.any().int()
        dist.all_reduce(found, dist.ReduceOp.MAX, self.group)
        return bool(found)

    def _placed(self, tape: Tape | None, keys: Tensor) -> Tape | None:
        def place(table: Tensor, index: Tensor) -> Tensor:
            return table[index].long().clamp(0, self._last)  # The bounds keep it in 32 bits.

        queries = self._positions[self.rank]
        return moved(tape, lambda b, h, q, kv: (b, h, place(queries, q), place(keys, kv)))

    def _gathered(self, mine: Tensor) -> Tensor:
        everyone = mine.new_empty(self.ranks, len(mine))
        dist.all_gather(list(everyone), mine, group=self.group)
        return everyone

    def _agree(self, positions: Tensor | None) -> tuple[list[int], int]:
        """The ranks' lengths and the last position. If they do not fit, all raise alike."""
        query, key, value = self.call[:3]
        given = positions is not None
        span = positions.aminmax() if positions is not None and len(positions) else (0, 0)
        form = given, DTYPES.index(key.dtype), *key.shape[:2], key.shape[3], *value.shape[::3]
        mine = torch.tensor([query.shape[2], *map(int, span), *form], device=query.device)
        lengths, least, most, *forms = self._gathered(mine).T.tolist()
        names = (
            "whether positions is given", "key's dtype", "key's batch size", "key's heads",
            "key's head size", "value's batch size", "value's head size",
        )  # fmt: skip
        for name, values in zip(names, forms, strict=True):
            if other := next((r for r, value in enumerate(values) if value != values[0]), 0):
                raise ValueError(f"ranks 0 and {other} differ in {name}, but must agree")
        last = max(most) if given else sum(lengths) - 1
        if min(least) < 0 or last >= 2**31 - 1:
            raise ValueError(
                f"positions go from {min(least)} to {last} but must be from 0 to 2^31 - 2"
            )
        return lengths, last

    def _gather_positions(self, positions: Tensor | None, lengths: list[int]) -> list[Tensor]:
        device = self.call.query.device
        if positions is None:
            ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
            return [torch.arange(*span, dtype=torch.int32, device=device) for span in ends]
        padded = pad(positions.to(device, torch.int32), (0, max(lengths) - len(positions) + 1))
        return [row[:length] for row, length in zip(self._gathered(padded), lengths, strict=True)]

    def _seen_blocks(self, lengths: list[int]) -> Tensor:
        """For each other rank, which of its blocks some query here sees."""
        query = self.call.query
        seen = query.new_zeros(self.ranks, max(lengths) // BLOCK + 1, dtype=torch.uint8)
        for source, keys in enumerate(self._positions):
            if source == self.rank or len(keys) == 0 or query.numel() == 0:
                continue
            if (mask := self._placed(self.call.mask, keys)) is None:
                seen[source] = 1
                continue
            used = zip(mask.uses_batch_and_head(), query.shape, strict=False)
            shape = (*[size if uses else 1 for uses, size in used], query.shape[2], len(keys))
            viewers = make_lists.run(ListCall(query, mask, shape, (BLOCK, BLOCK), False))[2]
            seen[source, : viewers.shape[2]] = viewers.amax((0, 1)) > 0
        return seen

    def _keys_in(self, blocks: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        kept = blocks.cpu().repeat_interleave(BLOCK, 1)
        return [
            row[:length].nonzero()[:, 0].to(blocks.device)
            for row, length in zip(kept, lengths, strict=True)
        ]
