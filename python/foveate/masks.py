"""Ready mask functions. Combine them with `&`, `|` and `~`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveate._binding.arguments import integer, real
from foveate._binding.tensors import check_tensor
from foveate._functions import MaskMod
from foveate._functions.ready import (
    FARTHEST,
    Ready,
    check_function,
    check_integers,
    check_per_batch,
    checked_offset,
    of_batch,
    require,
)

__all__ = [
    "ReadyMask",
    "causal",
    "documents",
    "neighbourhood",
    "prefix_lm",
    "shifted",
    "sliding_window",
    "streaming",
]

_LONGEST = 2**31 - 1
_ENDLESS = 2 * FARTHEST  # No two positions are this far apart.


class ReadyMask(Ready):
    """A mask function that combines with any other by `&` and `|`."""

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        raise NotImplementedError

    def __and__(self, other: MaskMod) -> "ReadyMask":
        return Both(self, check_function(other, "the right side of &"))

    def __rand__(self, other: MaskMod) -> "ReadyMask":
        return Both(check_function(other, "the left side of &"), self)

    def __or__(self, other: MaskMod) -> "ReadyMask":
        return Either(self, check_function(other, "the right side of |"))

    def __ror__(self, other: MaskMod) -> "ReadyMask":
        return Either(check_function(other, "the left side of |"), self)

    def __invert__(self) -> "ReadyMask":
        return Not(self)


@dataclass(frozen=True, eq=False, repr=False)
class Both(ReadyMask):
    first: MaskMod
    second: MaskMod

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return self.first(b, h, q, kv) & self.second(b, h, q, kv)


@dataclass(frozen=True, eq=False, repr=False)
class Either(ReadyMask):
    first: MaskMod
    second: MaskMod

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return self.first(b, h, q, kv) | self.second(b, h, q, kv)


@dataclass(frozen=True, eq=False, repr=False)
class Not(ReadyMask):
    mask_mod: MaskMod

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return ~self.mask_mod(b, h, q, kv)


@dataclass(frozen=True, eq=False, repr=False)
class Causal(ReadyMask):
    """Each query sees the keys up to its own position. With cached keys, see `shifted`."""

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return q >= kv

    def __reduce__(self) -> str:
        return "causal"  # A copy is the same object, as a function's is.

    def __repr__(self) -> str:
        return "causal"


causal = Causal()


@dataclass(frozen=True, eq=False, repr=False)
class Shifted(ReadyMask):
    mask_mod: MaskMod
    q_offset: int | Tensor

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return self.mask_mod(b, h, q + of_batch(self.q_offset, b), kv)


def shifted(mask_mod: MaskMod, q_offset: int | Tensor) -> Shifted:
    """`mask_mod` for queries that start at position `q_offset`, a number or a tensor `[B]`."""
    return Shifted(check_function(mask_mod, "mask_mod"), checked_offset(q_offset))


@dataclass(frozen=True, eq=False, repr=False)
class SlidingWindow(ReadyMask):
    size: int
    causal: bool

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        if self.size >= _ENDLESS:
            return kv <= q if self.causal else q.new_ones((), dtype=torch.bool)
        return (kv <= q if self.causal else kv < q + self.size) & (kv > q - self.size)


def sliding_window(size: int, *, causal: bool = True) -> SlidingWindow:
    """Each query sees the keys fewer than `size` positions away, itself included."""
    return SlidingWindow(_count(size, "size", 1, _ENDLESS), bool(causal))


@dataclass(frozen=True, eq=False, repr=False)
class PrefixLM(ReadyMask):
    length: int | Tensor

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        length: int | Tensor = of_batch(self.length, b)
        if isinstance(self.length, Tensor) and self.length.is_floating_point():
            kv = kv.double()  # The tensor's own dtype would round it.
        return (q >= kv) | (kv < length)


def prefix_lm(length: int | Tensor) -> PrefixLM:
    """Causal, but all see the first `length` keys: a number or a tensor `[B]`."""
    if not isinstance(length, Tensor):
        return PrefixLM(_count(length, "length", 0, _LONGEST))
    check_per_batch(length, "length")
    return PrefixLM(length)


@dataclass(frozen=True, eq=False, repr=False)
class Streaming(ReadyMask):
    sinks: int
    window: int

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        if self.window >= _ENDLESS:
            return kv <= q
        return (kv <= q) & ((kv > q - self.window) | (kv < self.sinks))


def streaming(sinks: int, window: int) -> Streaming:
    """Causal: each query sees the first `sinks` keys and the last `window`."""
    return Streaming(_count(sinks, "sinks", 0, _LONGEST), _count(window, "window", 1, _ENDLESS))


def _count(keys: Any, name: str, least: int, most: int) -> int:
    """A number of keys. All from `most` on, infinity too, mean the same."""
    if not isinstance(keys, (int, torch.SymInt)):
        keys = real(keys, name)
    if not keys >= least:
        raise ValueError(f"{name} is {keys} but must be at least {least}")
    if keys >= most:
        return most
    return math.ceil(keys) if isinstance(keys, float) else integer(keys, name)


@dataclass(frozen=True, eq=False, repr=False)
class Documents(ReadyMask):
    ids: Tensor
    causal: bool
    cu_seqlens: Tensor | None = None

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        ids = self.ids
        # It may have been written since. PyTorch's kernels, with int32 positions, cannot search.
        if self.cu_seqlens is not None and not (isinstance(q, Tensor) and q.dtype == torch.int32):
            ids = _document_ids(self.cu_seqlens, ids.shape[0])
        row = ids if ids.dim() == 1 else of_batch(ids, b)
        same = row[q] == row[kv]
        return same & (q >= kv) if self.causal else same


def documents(
    ids: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    length: int | None = None,
    causal: bool = True,
) -> Documents:
    """Packed documents, which do not see each other.

    Give `ids`, `[L]` or `[B, L]`, with each token's document; or `cu_seqlens`, which is 0 and then
    each document's end. With that, `length` saves a wait for the device, and makes any tokens
    past the last end one more document.
    """
    if cu_seqlens is not None and ids is None:
        cu_seqlens = _checked_ends(cu_seqlens, waits=length is None)
        length = int(cu_seqlens[-1]) if length is None else integer(length, "length", 0, _LONGEST)
        ids = _document_ids(cu_seqlens, length)
    elif ids is None or cu_seqlens is not None:
        raise ValueError("documents must be given one of ids and cu_seqlens")
    elif length is not None:
        raise ValueError("length is given with ids, but goes only with cu_seqlens")
    check_tensor(ids, "ids")
    if ids.dim() not in (1, 2):
        raise ValueError(f"ids has shape {list(ids.shape)} but must be [L] or [B, L]")
    return Documents(ids, bool(causal), cu_seqlens)


def _checked_ends(cu_seqlens: Tensor, waits: bool) -> Tensor:
    check_tensor(cu_seqlens, "cu_seqlens")
    check_integers(cu_seqlens, "cu_seqlens")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) == 0:
        raise ValueError(
            f"cu_seqlens has shape {list(cu_seqlens.shape)} but must be [documents + 1]"
        )
    sound = (cu_seqlens[0] == 0) & (cu_seqlens[1:] >= cu_seqlens[:-1]).all()
    sound = sound.cpu() if waits else sound  # Then it may as well raise at once.
    return require(cu_seqlens, sound, "cu_seqlens must start at 0 and never fall")


def _document_ids(cu_seqlens: Tensor, length: int) -> Tensor:
    positions = torch.arange(length, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens.contiguous(), positions, right=True, out_int32=True)


@dataclass(frozen=True, eq=False, repr=False)
class Neighbourhood(ReadyMask):
    grid: tuple[int, ...]
    window: tuple[int, ...]

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        keep = q.new_ones((), dtype=torch.bool)
        for size, width in zip(reversed(self.grid), reversed(self.window), strict=True):
            start = (q % size - width // 2).clamp(0, size - width)
            keep = keep & (kv % size >= start) & (kv % size < start + width)
            q, kv = q // size, kv // size
        return keep & (q == kv)  # Tokens past the grid form further grids.


def neighbourhood(grid: Sequence[int], window: Sequence[int]) -> Neighbourhood:
    """Each token of an image or video, in row-major order, sees a window around itself.

    `grid` and `window` have one size for each axis. At the borders the window moves inward.
    """
    grid = tuple(integer(size, "a size of grid") for size in grid)
    window = tuple(integer(size, "a size of window") for size in window)
    if (
        not grid
        or len(grid) != len(window)
        or not all(1 <= w <= g for g, w in zip(grid, window, strict=True))
    ):
        raise ValueError(
            f"window is {window} but must have a size from 1 to the grid's, {grid}, on each axis"
        )
    return Neighbourhood(grid, window)
