"""The gate's rotary embedding."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from foveate._binding.arguments import real

_NUMBERS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def checked_scaling(scaling: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    if not isinstance(scaling, Mapping):
        raise TypeError(f"rope_scaling is {type(scaling).__name__} but must be a dict or None")
    kind = scaling.get("rope_type")
    if not isinstance(kind, str) or kind not in _NUMBERS:
        raise ValueError(f'rope_scaling has rope_type {kind!r} but must have "linear" or "llama3"')
    if set(scaling) != {"rope_type", *_NUMBERS[kind]}:
        raise ValueError(
            f"rope_scaling has {list(scaling)} but must have {['rope_type', *_NUMBERS[kind]]}"
        )
    numbers = {name: real(scaling[name], f"rope_scaling's {name}") for name in _NUMBERS[kind]}
    for name, number in numbers.items():
        if not 0 < number < math.inf:
            raise ValueError(f"rope_scaling's {name} is {number} but must be positive and finite")
    if kind == "llama3" and numbers["low_freq_factor"] >= numbers["high_freq_factor"]:
        raise ValueError("rope_scaling's low_freq_factor must be below its high_freq_factor")
    return {"rope_type": kind, **numbers}


def frequencies(
    pairs: int, theta: float, scaling: Mapping[str, Any] | None, device: torch.device
) -> Tensor:
    """In fp64: at a million tokens, fp32 would be off by degrees."""
    plain: Tensor = theta ** (torch.arange(pairs, dtype=torch.float64, device=device) / -pairs)
    if scaling is None:
        return plain
    slowed: Tensor = plain / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    # Llama 3 slows only the pairs that made few turns in its first context.
    turns = plain * (scaling["original_max_position_embeddings"] / math.tau)
    few, many = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return slowed.lerp(plain, ((turns - few) / (many - few)).clamp(0, 1))


def rotate(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = vectors.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
