"""A layer's settings as functions. Ready ones are recorded once, which spares the host."""

import functools
from dataclasses import dataclass

from torch import Tensor

from foveate import masks, scores
from foveate._functions import MaskMod, ScoreMod
from foveate._functions.ready import Ready


@dataclass(frozen=True, eq=False, repr=False)
class _RootAlibi(Ready):
    slopes: Tensor

    def __call__(self, score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score - self.slopes[h] * (q - kv).clamp(min=0).float().sqrt()


@dataclass(frozen=True, eq=False, repr=False)
class _InTurn(Ready):
    first: ScoreMod
    second: ScoreMod

    def __call__(self, score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return self.second(self.first(score, b, h, q, kv), b, h, q, kv)


def score_function(
    cap: float | None, slopes: Tensor | None, is_root: bool, last: ScoreMod | None
) -> ScoreMod | None:
    steps: list[ScoreMod] = [scores.soft_cap(cap)] if cap else []
    if slopes is not None:
        steps.append(_RootAlibi(slopes) if is_root else scores.alibi(slopes))
    if last is not None:
        steps.append(last)
    return functools.reduce(_InTurn, steps) if steps else None


def band(causal: bool, window: int | None) -> MaskMod | None:
    if window is None:
        return masks.causal if causal else None
    return masks.sliding_window(window, causal=causal)


def narrowed(mask_mod: MaskMod | None, by: MaskMod | None) -> MaskMod | None:
    if mask_mod is None or by is None:
        return by if mask_mod is None else mask_mod
    return masks.Both(mask_mod, by)
