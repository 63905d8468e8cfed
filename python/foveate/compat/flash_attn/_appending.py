"""New keys and values on their way into a cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveate._binding.arguments import check_axes, check_device


def check_new(
    k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, q: Tensor
) -> tuple[Tensor, Tensor]:
    """All that the writes need, before either of them."""
    if k is None or v is None:
        raise ValueError("only one of k and v is given, but both or neither must be")
    if v_cache.shape[:3] != k_cache.shape[:3]:
        raise ValueError(
            f"v_cache has shape {list(v_cache.shape)} "
            f"but must start like k_cache's, {list(k_cache.shape)}"
        )
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_axes(new, name, "batch", "seqlen", "heads", "head size")
        shape = q.shape[0], k.shape[1], *cache.shape[2:]
        if new.shape != shape:
            raise ValueError(f"{name} has shape {list(new.shape)} but must have {list(shape)}")
        if new.dtype != cache.dtype:
            raise TypeError(f"{name} is {new.dtype} but must be {cache.dtype}, like its cache")
        if new.device != q.device or cache.device != q.device:
            raise ValueError(f"{name} and its cache must be on {q.device}, like q")
    return k, v


def append(cache: Tensor, new: Tensor, slots: tuple[Tensor, Tensor], is_faulty: Tensor) -> None:
    """A GPU cannot stop at a fault, so there the cache gets back what it held."""
    with torch.no_grad():
        cache.index_put_(slots, torch.where(is_faulty, cache[slots], new))


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool

    def turn(self, rows: Tensor, positions: Tensor) -> Tensor:
        """`rows [batch, seqlen, heads, size]`, at `positions [batch, seqlen or 1]`."""
        cos, sin = (table[positions].unsqueeze(2).float() for table in (self.cos, self.sin))
        half = self.cos.shape[1]
        axis, pairs = (-1, (half, 2)) if self.interleaved else (-2, (2, half))
        x, y = rows[..., : 2 * half].float().unflatten(-1, pairs).unbind(axis)
        turned = torch.stack((x * cos - y * sin, x * sin + y * cos), axis).flatten(-2)
        return torch.cat((turned.to(rows.dtype), rows[..., 2 * half :]), -1)


def rotary_of(
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, q: Tensor, appends: bool
) -> Rotary | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None:
        raise ValueError("only one of rotary_cos and rotary_sin is given, but both must be")
    if not appends:
        raise ValueError("rotary_cos is given, so k and v must be too")
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_axes(table, name, "positions", "half of the rotary size")
        if not table.is_floating_point():
            raise TypeError(f"{name} is {table.dtype} but must be a float, such as {q.dtype}")
        if table.shape != cos.shape or 2 * table.shape[1] > q.shape[3]:
            raise ValueError(
                f"{name} has shape {list(table.shape)} but must have the other table's, "
                f"with at most {q.shape[3] // 2} columns"
            )
        check_device(table, name, q)
    return Rotary(cos, sin, bool(interleaved))
