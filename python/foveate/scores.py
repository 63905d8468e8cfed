"""Ready score functions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foveate._binding.arguments import integer, real
from foveate._binding.tensors import check_tensor
from foveate._functions import ScoreMod
from foveate._functions.ready import Ready, check_function, checked_offset, of_batch, require

__all__ = ["alibi", "alibi_slopes", "relative_bias", "shifted", "soft_cap"]

# Beyond these, fp32 could not hold a cap's reciprocal. The higher one changes no score under 2^52.
_LOWEST_CAP, _HIGHEST_CAP = 2.0**-64, 2.0**64


def alibi_slopes(heads: int, device: torch.device | str | None = None) -> Tensor:
    """The slopes of Press et al. Past a power of two, further heads take the slopes in between."""
    heads = integer(heads, "heads")
    if heads < 1:
        raise ValueError(f"heads is {heads} but must be at least 1")
    base = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * base + 1, 2), *range(1, 2 * (heads - base), 2)]
    return torch.tensor([2 ** (-4 * step / base) for step in steps], device=device)


@dataclass(frozen=True, eq=False, repr=False)
class Alibi(Ready):
    slopes: Tensor

    def __call__(self, score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score - self.slopes[h].float() * (q - kv).abs()


def alibi(slopes: Tensor) -> Alibi:
    """Lowers each score by `slopes[h]` times the distance between query and key."""
    check_tensor(slopes, "slopes")
    if slopes.dim() != 1:
        raise ValueError(f"slopes has shape {list(slopes.shape)} but must be [heads]")
    return Alibi(slopes)


@dataclass(frozen=True, eq=False, repr=False)
class SoftCap(Ready):
    cap: float | Tensor

    def __call__(self, score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        cap = self.cap
        if isinstance(cap, Tensor):
            cap = cap.float().clamp(_LOWEST_CAP, _HIGHEST_CAP)
        elif cap >= _HIGHEST_CAP:
            return score
        elif cap < _LOWEST_CAP:
            cap = _LOWEST_CAP
        return cap * torch.tanh(score / cap)


def soft_cap(cap: float | Tensor) -> SoftCap:
    """Squeezes scores smoothly into (-cap, cap). A cap of infinity leaves them as they are."""
    if isinstance(cap, Tensor):
        check_tensor(cap, "cap")
        if cap.numel() != 1:
            raise ValueError(f"cap has shape {list(cap.shape)} but must have one element")
        return SoftCap(require(cap, cap > 0, "cap must be positive"))
    cap = real(cap, "cap")
    if not cap > 0:
        raise ValueError(f"cap is {cap} but must be positive")
    return SoftCap(cap)


@dataclass(frozen=True, eq=False, repr=False)
class RelativeBias(Ready):
    table: Tensor

    def __call__(self, score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        reach = self.table.shape[1] // 2
        return score + self.table[h, (q + reach - kv).clamp(0, 2 * reach)]


def relative_bias(table: Tensor) -> RelativeBias:
    """Adds `table[h, R + q - kv]`, for a table `[heads, 2 R + 1]`. Farther pairs take its ends."""
    check_tensor(table, "table")
    if table.dim() != 2 or table.shape[1] % 2 == 0:
        raise ValueError(f"table has shape {list(table.shape)} but must be [heads, 2 R + 1]")
    return RelativeBias(table)


@dataclass(frozen=True, eq=False, repr=False)
class Shifted(Ready):
    score_mod: ScoreMod
    q_offset: int | Tensor

    def __call__(self, score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return self.score_mod(score, b, h, q + of_batch(self.q_offset, b), kv)


def shifted(score_mod: ScoreMod, q_offset: int | Tensor) -> Shifted:
    """`score_mod` for queries that start at position `q_offset`, a number or a tensor `[B]`."""
    return Shifted(check_function(score_mod, "score_mod"), checked_offset(q_offset))
