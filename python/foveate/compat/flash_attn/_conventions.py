"""FlashAttention's options as mask and score functions, and its form of `lse`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from foveate import scores
from foveate._binding.arguments import check_device, integer, real
from foveate._binding.tensors import check_tensor
from foveate._functions import MaskMod, ScoreMod
from foveate._functions.bands import band

UNBOUNDED = (-1, -1)
_FARTHEST = 2**31 - 1


def mask_of(causal: bool, window_size: Sequence[int], lead: int = 0) -> MaskMod | None:
    """Query `q` is aligned with key `q + lead`."""
    before = after = None
    if window_size is not UNBOUNDED:
        if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
            raise TypeError(f"window_size is {window_size} but must be two integers: left, right")
        before, after = _reach(window_size[0]), _reach(window_size[1])
    return band(before, 0 if causal else after, lead)


def _reach(size: int) -> int | None:
    size = integer(size, "a side of window_size")
    return size if 0 <= size < _FARTHEST else None


def score_of(
    softcap: float, alibi_slopes: Tensor | None, batches: int, q: Tensor, lead: int = 0
) -> ScoreMod | None:
    """The cap comes first. `q` has its heads second to last."""
    softcap = real(softcap, "softcap")
    if math.isnan(softcap):
        raise ValueError("softcap is nan but must be a positive number, or 0 for none")
    cap = scores.soft_cap(softcap) if softcap > 0 else None
    if alibi_slopes is None:
        return cap
    _check_slopes(alibi_slopes, batches, q)

    def biased(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        slope = alibi_slopes[h] if alibi_slopes.dim() == 1 else alibi_slopes[b, h]
        score = score if cap is None else cap(score, b, h, q, kv)
        return score - slope.float() * (q + lead - kv).abs()

    return biased


def _check_slopes(slopes: Tensor, batches: int, q: Tensor) -> None:
    check_tensor(slopes, "alibi_slopes")
    heads = q.shape[-2]
    if not slopes.is_floating_point():
        raise TypeError(f"alibi_slopes is {slopes.dtype} but must be torch.float32")
    if slopes.shape != (heads,) and slopes.shape != (batches, heads):
        raise ValueError(
            f"alibi_slopes has shape {list(slopes.shape)} "
            f"but must have shape [{heads}] or [{batches}, {heads}]"
        )
    check_device(slopes, "alibi_slopes", q)


def marked(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse.isneginf(), torch.inf).contiguous()
