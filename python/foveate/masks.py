"""Ready mask functions. Combine them with `and_masks` and `or_masks`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveate._block_mask import MaskMod
from foveate._tensors import check_tensor

__all__ = [
    "causal",
    "documents",
    "neighbourhood",
    "prefix_lm",
    "shifted",
    "sliding_window",
    "streaming",
]


def _check_at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if value < least:
            raise ValueError(f"{name} is {value} but must be at least {least}")


def _of_batch(value: int | Tensor, b: Tensor) -> int | Tensor:
    return value[b] if isinstance(value, Tensor) and value.dim() > 0 else value


def causal(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    """Each query sees the keys up to its own position. With cached keys, see `shifted`."""
    return q >= kv


def shifted(mask_mod: MaskMod, q_offset: int | Tensor) -> MaskMod:
    """`mask_mod` for queries that start at position `q_offset`, a number or a tensor `[B]`."""
    return lambda b, h, q, kv: mask_mod(b, h, q + _of_batch(q_offset, b), kv)


def sliding_window(size: int, *, causal: bool = True) -> MaskMod:
    """Each query sees the keys fewer than `size` positions away, itself included."""
    _check_at_least(1, size=size)
    if causal:
        return lambda b, h, q, kv: (kv <= q) & (kv > q - size)
    return lambda b, h, q, kv: (kv < q + size) & (kv > q - size)


def prefix_lm(length: int | Tensor) -> MaskMod:
    """Causal, but all see the first `length` keys: a number or a tensor `[B]`."""
    return lambda b, h, q, kv: (q >= kv) | (kv < _of_batch(length, b))


def streaming(sinks: int, window: int) -> MaskMod:
    """Causal: each query sees the first `sinks` keys and the last `window`."""
    _check_at_least(0, sinks=sinks)
    _check_at_least(1, window=window)
    return lambda b, h, q, kv: (kv <= q) & ((kv > q - window) | (kv < sinks))


def documents(
    ids: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    length: int | None = None,
    causal: bool = True,
) -> MaskMod:
    """Packed documents, which do not see each other.

    Give `ids`, `[L]` or `[B, L]`, with each token's document; or `cu_seqlens`, which is 0 and then
    each document's end. With that, `length` saves a wait for the device, and makes any tokens
    past the last end one more document.
    """
    if cu_seqlens is not None and ids is None:
        ids = _document_ids(cu_seqlens, length)
    elif ids is None or cu_seqlens is not None:
        raise ValueError("documents must be given one of ids and cu_seqlens")
    check_tensor(ids, "ids")
    if ids.dim() not in (1, 2):
        raise ValueError(f"ids has shape {list(ids.shape)} but must be [L] or [B, L]")

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        row = ids if ids.dim() == 1 else ids[b if ids.shape[0] > 1 else 0]
        same = row[q] == row[kv]
        return same & (q >= kv) if causal else same

    return mask_mod


def _document_ids(cu_seqlens: Tensor, length: int | None) -> Tensor:
    check_tensor(cu_seqlens, "cu_seqlens")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) == 0:
        raise ValueError(
            f"cu_seqlens has shape {list(cu_seqlens.shape)} but must be [documents + 1]"
        )
    positions = torch.arange(
        int(cu_seqlens[-1]) if length is None else length, device=cu_seqlens.device
    )
    return torch.searchsorted(cu_seqlens.contiguous(), positions, right=True, out_int32=True)


def neighbourhood(grid: Sequence[int], window: Sequence[int]) -> MaskMod:
    """Each token of an image or video, in row-major order, sees a window around itself.

    `grid` and `window` have one size for each axis. At the borders the window moves inward.
    """
    if (
        not grid
        or len(grid) != len(window)
        or not all(1 <= w <= g for g, w in zip(grid, window, strict=True))
    ):
        raise ValueError(
            f"window is {window} but must have a size from 1 to the grid's, {grid}, on each axis"
        )

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        keep = q.new_ones((), dtype=torch.bool)
        for size, width in zip(reversed(grid), reversed(window), strict=True):
            start = (q % size - width // 2).clamp(0, size - width)
            keep = keep & (kv % size >= start) & (kv % size < start + width)
            q, kv = q // size, kv // size
        return keep & (q == kv)  # Tokens past the grid form further grids.

    return mask_mod
