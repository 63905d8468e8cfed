"""The part of a mask that is shown, classified by the planner."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from foveate import _core
from foveate._binding.arguments import size_of
from foveate._binding.tensors import context_of
from foveate._functions import MaskMod
from foveate._functions.record import record_mask
from foveate._functions.record.tape import Tape
from foveate._ops.function_mask import key_lists, lists_in_force

Bits = NDArray[np.uint8]

_MOST_TILES = 2**26  # Past this many, larger ones are shown.
_PARTIAL, _FULL = 1, 2


class View(NamedTuple):
    mask: Tape  # Of positions within the view.
    queries: range  # Both start at a tile's edge.
    keys: range
    tile: tuple[int, int]

    def classify(self, cell: tuple[int, int]) -> tuple[Bits, Bits]:
        """Which cells of that size keep some pair, and which keep all."""
        rows, columns = _count(self.queries, cell[0]), _count(self.keys, cell[1])
        context = context_of(torch.empty(0, device=self.mask.device))
        sizes = len(self.queries), len(self.keys), *cell
        words = np.frombuffer(_core.classify(context, self.mask, *sizes), np.uint8)
        kept, full = (
            np.unpackbits(bits.reshape(rows, -1), axis=1, count=columns, bitorder="little")
            for bits in words.reshape(-1, 2, 4).swapaxes(0, 1)
        )
        return kept, full


def view_of(
    mask: MaskMod | BlockMask, queries: Any, keys: Any, b: int, h: int, tile: tuple[int, int]
) -> View:
    b, h = size_of(b, "b", 0), size_of(h, "h", 0)
    if isinstance(mask, BlockMask):
        lengths = mask.seq_lengths
        rows = _span(lengths[0] if queries is None else queries, "queries")
        columns = _span(lengths[1] if keys is None else keys, "keys")
        if rows.stop > lengths[0] or columns.stop > lengths[1]:
            raise ValueError(f"{rows} and {columns} must lie within the mask's lengths, {lengths}")
        mask_mod = _as_function(mask, b, h)
    else:
        if queries is None:
            raise TypeError("queries is None but must be a length or a range for a mask function")
        rows, columns = _span(queries, "queries"), _span(queries if keys is None else keys, "keys")
        mask_mod = mask
    while _count(rows, tile[0]) * _count(columns, tile[1]) > _MOST_TILES:
        tile = 2 * tile[0], 2 * tile[1]
    rows, columns = (
        range(span.start - span.start % size, span.stop)
        for span, size in zip((rows, columns), tile, strict=True)
    )

    def shown(batch: Tensor, head: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return mask_mod(batch + b, head + h, q + rows.start, kv + columns.start)

    captured = record_mask(mask_mod, torch.device("cpu")).tensors
    device = next((t.device for t in captured if not t.is_cpu), torch.device("cpu"))
    return View(record_mask(shown, device), rows, columns, tile)


def _count(span: range, size: int) -> int:
    return -(-len(span) // size)


def _span(span: Any, name: str) -> range:
    if not isinstance(span, range):
        return range(size_of(span, name, 1))
    if span.step != 1 or not 0 <= span.start < span.stop < 2**31:
        raise ValueError(f"{name} is {span} but must hold some consecutive positions below 2^31")
    return span


def _as_function(mask: BlockMask, b: int, h: int) -> MaskMod:
    """For one batch and head."""
    for name, index, size in zip("bh", (b, h), key_lists(mask)[0].shape, strict=False):
        if 1 < size <= index:
            raise ValueError(f"{name} is {index} but must be below {size} for this mask")
    lists = lists_in_force(mask)
    if not lists:
        return mask.mask_mod
    rows, columns = mask.BLOCK_SIZE
    blocks = _count(range(mask.seq_lengths[0]), rows), _count(range(mask.seq_lengths[1]), columns)
    table = torch.zeros(blocks, dtype=torch.uint8)
    for kind, counts, indices in zip((_PARTIAL, _FULL), lists[::2], lists[1::2], strict=False):
        counts, indices = (
            t[b % t.shape[0], h % t.shape[1], : blocks[0]] for t in (counts, indices)
        )
        indices = indices[:, : int(counts.max())].cpu()
        row, slot = (torch.arange(indices.shape[1]) < counts.cpu()[:, None]).nonzero().unbind(1)
        listed = indices[row, slot]
        if ((listed < 0) | (listed >= blocks[1])).any():
            raise ValueError(f"mask lists a block that is not from 0 to {blocks[1] - 1}")
        table[row, listed] = kind
    table = table.to(lists[0].device)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        kind = table[q // rows, kv // columns]
        return (kind == _FULL) | ((kind == _PARTIAL) & mask.mask_mod(b, h, q, kv))

    return mask_mod
