"""The rows of `foveate bench --field`: attention as real models call it."""

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveate import masks
from foveate._bench.workloads import Pattern, Workload
from foveate._functions import MaskMod, ScoreMod

_AXES = "batch", "q_heads", "kv_heads", "q_len", "kv_len", "head_dim"
_HEAD_SIZES = 32, 48, 64, 72, 80, 96, 128
_VIDEO, _VIDEO_WINDOW = (21, 30, 52), (9, 13, 21)  # Frames, height and width.

# Gives a shape its functions. It also takes the span, and the device.
Kind = Callable[[Workload, int, str], Workload]


@dataclass(frozen=True)
class Case:
    """A workload before its tensors are made, so that it can still be resized."""

    kind: Kind
    sizes: Workload
    span: int  # In tokens: the window, the block, or the median document.

    def workload(self, device: str) -> Workload:
        return self.kind(self.sizes, self.span, device)

    def resized(self, span: float, **sizes: Any) -> "Case":
        return Case(self.kind, replace(self.sizes, **sizes), math.ceil(span))


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _lognormal(count: int, median: int, most: int) -> Tensor:
    return (median * torch.randn(count, generator=_seeded()).exp()).clamp(8, most).int()


def _check_square(sizes: Workload) -> None:
    if sizes.q_len != sizes.kv_len:
        raise ValueError("it needs as many queries as keys")


def _plain(sizes: Workload, span: int, device: str) -> Workload:
    return replace(sizes, pattern=Pattern())


def _decoder(sizes: Workload, span: int, device: str) -> Workload:
    cached = sizes.kv_len - sizes.q_len
    if cached < 0:
        raise ValueError("it needs at least as many keys as queries")
    mask_mod = masks.shifted(masks.causal, cached) if cached else masks.causal
    return replace(sizes, mask_mod=mask_mod, pattern=Pattern(causal=True))


def _local(sizes: Workload, window: int, device: str) -> Workload:
    _check_square(sizes)
    mask_mod: MaskMod = lambda b, h, q, kv: (q >= kv) & (q - kv < window)
    return replace(sizes, mask_mod=mask_mod, pattern=Pattern(causal=True, window=window))


def _local_with_sinks(sizes: Workload, window: int, device: str) -> Workload:
    sinks = torch.randn(sizes.q_heads, generator=_seeded()).to(device, sizes.dtype)
    return replace(_local(sizes, window, device), sinks=sinks)


def _packed(causal: bool, sizes: Workload, median: int, device: str) -> Workload:
    _check_square(sizes)
    tokens = sizes.q_len
    ends = _lognormal(tokens, median, tokens).cumsum(0)
    lengths = torch.tensor([0, *ends[ends < tokens].tolist(), tokens]).diff()
    doc = torch.repeat_interleave(lengths).int().to(device)
    within: MaskMod = lambda b, h, q, kv: doc[q] == doc[kv]
    earlier: MaskMod = lambda b, h, q, kv: (doc[q] == doc[kv]) & (q >= kv)
    pattern = Pattern(causal, lengths=tuple(lengths.tolist()))
    return replace(sizes, batch=1, mask_mod=earlier if causal else within, pattern=pattern)


def _padded(sizes: Workload, median: int, device: str) -> Workload:
    valid = _lognormal(sizes.batch, median, sizes.kv_len).to(device)
    keep = torch.arange(sizes.kv_len, device=device) < valid[:, None]
    return replace(
        sizes,
        mask_mod=lambda b, h, q, kv: keep[b, kv],
        mask_per_batch=True,
        pattern=Pattern(valid=valid),
        attn_mask=keep[:, None, None],
    )


def _pair_bias(sizes: Workload, span: int, device: str) -> Workload:
    bias = torch.randn(sizes.q_heads, sizes.q_len, sizes.kv_len, generator=_seeded())
    bias = bias.to(device, sizes.dtype).requires_grad_()
    score_mod: ScoreMod = lambda score, b, h, q, kv: score + bias[h, q, kv]
    return replace(sizes, score_mod=score_mod, learned=(bias,), attn_mask=bias[None])


def _mask_tensor(sizes: Workload, span: int, device: str) -> Workload:
    """Causal and padded on the left, where a token sees only itself."""
    _check_square(sizes)
    keys = torch.arange(sizes.kv_len, device=device)
    most = max(1, sizes.kv_len // 4)
    padding = torch.randint(most, (sizes.batch, 1, 1, 1), generator=_seeded())
    keep = (keys[:, None] == keys) | ((keys[:, None] > keys) & (keys >= padding.to(device)))
    mask_mod: MaskMod = lambda b, h, q, kv: keep[b, 0, q, kv]
    return replace(sizes, mask_mod=mask_mod, mask_per_batch=True, attn_mask=keep)


def _block_diffusion(sizes: Workload, block: int, device: str) -> Workload:
    """A noised half, then a clean one. A token sees its own block, and earlier clean blocks."""
    half = sizes.q_len // 2

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        q_block, kv_block = q % half // block, kv % half // block
        own = (q_block == kv_block) & ((q < half) == (kv < half))
        return own | ((q_block > kv_block) & (kv >= half))

    return replace(sizes, q_len=2 * half, kv_len=2 * half, mask_mod=mask_mod)


def _video_window(sizes: Workload, span: int, device: str) -> Workload:
    """A window around each token. For another length, video and window keep their proportions."""
    stretch = (sizes.q_len / math.prod(_VIDEO)) ** (1 / 3)
    grid: list[int] = [round(size * stretch) for size in _VIDEO]
    reach: list[int] = [round(width * stretch) // 2 for width in _VIDEO_WINDOW]
    frame, line, tokens = grid[1] * grid[2], grid[2], math.prod(grid)

    def near(axis: int, q: Tensor, kv: Tensor) -> Tensor:
        centre: Tensor = q.clamp(reach[axis], grid[axis] - 1 - reach[axis])
        return (centre - kv).abs() <= reach[axis]

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (
            near(0, q // frame, kv // frame)
            & near(1, q % frame // line, kv % frame // line)
            & near(2, q % line, kv % line)
        )

    return replace(sizes, q_len=tokens, kv_len=tokens, mask_mod=mask_mod)


def _case(kind: Kind, *shape: Any, span: int = 0, **options: Any) -> Case:
    return Case(kind, replace(Workload(*shape), by_token=True, **options), span)


CASES = {
    "llama_4k": _case(_decoder, 4, 32, 8, 4096, 4096, 128),
    "llama_128k": _case(_decoder, 1, 8, 2, 131072, 131072, 128),
    "qwen_512": _case(_decoder, 16, 28, 4, 512, 512, 128),
    "gpt2": _case(_decoder, 16, 12, 12, 1024, 1024, 64),
    "gpt2_dropout": _case(_decoder, 16, 12, 12, 1024, 1024, 64, dropout_p=0.1),
    "chat_packed": _case(partial(_packed, True), 1, 32, 8, 16384, 16384, 128, span=250),
    "encoder_packed": _case(partial(_packed, False), 1, 12, 12, 65536, 65536, 64, span=60),
    "bert_padded": _case(_padded, 64, 12, 12, 512, 512, 64, span=150),
    "gpt_oss_local": _case(_local_with_sinks, 2, 64, 8, 8192, 8192, 64, span=128),
    "gemma_local": _case(_local, 2, 16, 8, 8192, 8192, 256, span=1024),
    "qwen_next": _case(_decoder, 2, 16, 2, 8192, 8192, 256),
    "gemma_global_512": _case(_decoder, 1, 16, 2, 8192, 8192, 512),
    "mla_prefill": _case(_decoder, 1, 64, 64, 8192, 8192, 192, value_dim=128),
    "vit": _case(_plain, 128, 12, 12, 197, 197, 64),
    "siglip": _case(_plain, 32, 16, 16, 729, 729, 72),
    "swin": _case(_pair_bias, 2048, 4, 4, 64, 64, 32),
    "triangle": _case(_pair_bias, 384, 4, 4, 384, 384, 32),
    "t5_bias": _case(_pair_bias, 8, 12, 12, 2048, 2048, 64),
    "mask_tensor": _case(_mask_tensor, 4, 32, 8, 4096, 4096, 128),
    "block_diffusion": _case(_block_diffusion, 2, 32, 8, 8192, 8192, 128, span=32),
    "video_dense": _case(_plain, 1, 12, 12, 32760, 32760, 128),
    "video_cross": _case(_plain, 1, 12, 12, 32760, 512, 128),
    "video_window": _case(_video_window, 1, 12, 12, 32760, 32760, 128),
    "chunked_prefill": _case(_decoder, 1, 32, 8, 512, 32768, 128, trains=False),
    "prompt_300": _case(_decoder, 1, 32, 8, 300, 300, 128, trains=False),
}


def shrunk(case: Case, longest: int) -> Case:
    """With few heads, and at most `longest` queries and keys."""
    sizes = case.sizes
    shrink = min(1, longest / max(sizes.q_len, sizes.kv_len))
    q_len, kv_len = (max(round(n * shrink), min(n, longest // 4)) for n in sizes.shape[3:5])
    return case.resized(
        min(case.span, longest // 8),
        batch=min(sizes.batch, 2),
        q_heads=4 if sizes.grouped else 2,
        kv_heads=2,
        q_len=q_len,
        kv_len=kv_len,
    )


def cases(device: str) -> dict[str, Case]:
    if device == "cpu":
        return {name: shrunk(case, 1024) for name, case in CASES.items()}
    return CASES


def _nearby(case: Case, draw: random.Random) -> Case:
    def stretched(size: int, least: float, most: float) -> int:
        return max(1, round(size * least * (most / least) ** draw.random()))

    sizes, head_dim = case.sizes, case.sizes.head_dim
    q_len, kv_len = (stretched(length, 0.4, 1.5) for length in (sizes.q_len, sizes.kv_len))
    if draw.random() < 0.5:  # Models have both round lengths and ragged ones.
        q_len, kv_len = (-(-length // 64) * 64 for length in (q_len, kv_len))
    if sizes.q_len == sizes.kv_len:
        kv_len = q_len
    elif sizes.q_len < sizes.kv_len:
        kv_len = max(q_len, kv_len)
    if head_dim in _HEAD_SIZES and draw.random() < 1 / 3:
        head_dim = draw.choice([n for n in _HEAD_SIZES if 0 < abs(n - head_dim) <= head_dim / 2])
    kv_heads = stretched(sizes.kv_heads, 0.5, 1.5)
    return case.resized(
        stretched(case.span, 0.5, 2),
        batch=stretched(sizes.batch, 0.5, 2),
        q_heads=kv_heads * sizes.q_heads // sizes.kv_heads,
        kv_heads=kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        head_dim=head_dim,
    )


def around(cases: Mapping[str, Case], count: int, seed: int) -> dict[str, Case]:
    """Other shapes of each case's kind. One depends only on its name and the seed."""
    names = {f"{name}.{n + 1}": case for name, case in cases.items() for n in range(count)}
    return {name: _nearby(case, random.Random(f"{name} {seed}")) for name, case in names.items()}


def with_shapes(cases: Mapping[str, Case], shapes: Sequence[Sequence[int]]) -> dict[str, Case]:
    """Each case's kind, at each B, Hq, Hkv, L, S and E."""
    result = {}
    for (name, case), (number, shape) in itertools.product(cases.items(), enumerate(shapes, 1)):
        resized = case.resized(case.span, **dict(zip(_AXES, shape, strict=True)))
        try:
            if min(shape) < 1 or shape[1] % shape[2]:
                raise ValueError("sizes must be positive, and Hkv must divide Hq")
            if (nearest := resized.workload("meta").shape) != tuple(shape):
                raise ValueError(f"the nearest that it has is {' '.join(map(str, nearest))}")
        except ValueError as why:
            raise ValueError(f"{name} has no shape {' '.join(map(str, shape))}: {why}") from None
        result[f"{name}.{number}"] = resized
    return result
