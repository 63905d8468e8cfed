"""Ready score functions."""

import torch
from torch import Tensor

from foveate._attention import ScoreMod
from foveate._tensors import check_tensor

__all__ = ["alibi", "alibi_slopes", "relative_bias", "soft_cap"]


def alibi_slopes(heads: int, device: torch.device | str | None = None) -> Tensor:
    """The slopes of Press et al. Past a power of two, further heads take the slopes in between."""
    if heads < 1:
        raise ValueError(f"heads is {heads} but must be at least 1")
    base = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * base + 1, 2), *range(1, 2 * (heads - base), 2)]
    return torch.tensor([2 ** (-4 * step / base) for step in steps], device=device)


def alibi(slopes: Tensor) -> ScoreMod:
    """Lowers each score by `slopes[h]` times the distance between query and key."""
    check_tensor(slopes, "slopes")
    if slopes.dim() != 1:
        raise ValueError(f"slopes has shape {list(slopes.shape)} but must be [heads]")
    return lambda score, b, h, q, kv: score - slopes[h].float() * (q - kv).abs()


def soft_cap(cap: float) -> ScoreMod:
    """Squeezes scores smoothly into (-cap, cap)."""
    if not cap > 0:
        raise ValueError(f"cap is {cap} but must be positive")
    return lambda score, b, h, q, kv: cap * torch.tanh(score / cap)


def relative_bias(table: Tensor) -> ScoreMod:
    """Adds `table[h, R + q - kv]`, for a table `[heads, 2 R + 1]`. Farther pairs take its ends."""
    check_tensor(table, "table")
    if table.dim() != 2 or table.shape[1] % 2 == 0:
        raise ValueError(f"table has shape {list(table.shape)} but must be [heads, 2 R + 1]")
    reach = table.shape[1] // 2
    return lambda score, b, h, q, kv: score + table[h, (q + reach - kv).clamp(0, 2 * reach)]
