"""What is timed: shapes, masks and score functions, as a FlexAttention user would write them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from foveate._functions import MaskMod, ScoreMod
from foveate.masks import causal

_DOCUMENT_LENGTHS = [
    301, 4177, 90, 1533, 822, 2950, 47, 610, 5208, 1111, 233, 1890,
    3405, 77, 968, 2164, 415, 1302, 159, 2731, 688, 1006, 520, 361,
]  # fmt: skip


@dataclass(frozen=True)
class Pattern:
    """A mask, as a kernel with fixed patterns is asked for it."""

    causal: bool = False  # The last query is aligned with the last key.
    window: int | None = None  # Keys, the query's own included.
    lengths: tuple[int, ...] = ()  # Of packed documents.
    valid: Tensor | None = None  # Each batch's keys before its padding.

    @property
    def at_most_causal(self) -> bool:
        return self.window is None and not self.lengths and self.valid is None


@dataclass(frozen=True)
class Workload:
    batch: int
    q_heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    mask_mod: MaskMod | None = None
    score_mod: ScoreMod | None = None
    block_size: int = 128
    mask_per_head: bool = False
    dtype: torch.dtype = torch.bfloat16
    learned: tuple[Tensor, ...] = ()  # What `score_mod` reads that gets a gradient.
    special: bool = False  # A case of its own, outside the geomean.
    table: Tensor | None = None  # The mask, for `block_sparse_attention`.
    shared_part: float = 0  # Of all keys, and of all values, in standard deviations.
    mask_per_batch: bool = False
    value_dim: int | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0
    by_token: bool = False  # Stored [B, L, H, E], as a projection leaves it.
    trains: bool = True
    pattern: Pattern | None = None  # The functions, for FlashAttention.
    attn_mask: Tensor | None = None  # The functions, for SDPA.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, self.q_heads, self.kv_heads, self.q_len, self.kv_len, self.head_dim

    @property
    def out_dim(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def grouped(self) -> bool:
        return self.q_heads != self.kv_heads

    def _noise(self, heads: int, length: int, size: int, generator: torch.Generator) -> Tensor:
        middle = (length, heads) if self.by_token else (heads, length)
        like: dict[str, Any] = {"device": generator.device, "dtype": self.dtype}
        tensor = torch.randn(self.batch, *middle, size, generator=generator, **like)
        return tensor.transpose(1, 2) if self.by_token else tensor

    def d_out(self, device: str) -> Tensor:
        generator = torch.Generator(device).manual_seed(1)
        return self._noise(self.q_heads, self.q_len, self.out_dim, generator)

    def inputs(self, device: str) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        tensors = [
            self._noise(self.q_heads, self.q_len, self.head_dim, generator),
            self._noise(self.kv_heads, self.kv_len, self.head_dim, generator),
            self._noise(self.kv_heads, self.kv_len, self.out_dim, generator),
        ]
        for tensor in tensors[1:]:
            tensor += self.shared_part * tensor[:1, :1, :1]
        return tensors


def _window(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return (q >= kv) & (q - kv < 1024)


def _prefix_lm(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return (q >= kv) | (kv < 1024)


def _neighbourhood(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    """A 13 x 13 window on a 128 x 128 image, moved inward at the borders."""
    row, column = (q // 128).clamp(6, 121), (q % 128).clamp(6, 121)
    return ((row - kv // 128).abs() <= 6) & ((column - kv % 128).abs() <= 6)


def _softcap(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return 30.0 * torch.tanh(score / 30.0)


def _documents(device: str) -> MaskMod:
    lengths = torch.tensor(_DOCUMENT_LENGTHS)
    doc = torch.repeat_interleave(torch.arange(len(lengths)), lengths).int().to(device)
    return lambda b, h, q, kv: (doc[q] == doc[kv]) & (q >= kv)


def _alibi(heads: int, device: str) -> ScoreMod:
    slopes = torch.exp2(-8.0 * torch.arange(1, heads + 1, device=device) / heads)
    return lambda score, b, h, q, kv: score + slopes[h] * (kv - q)


def random_blocks(block: int, device: str, heads: int = 16, length: int = 32768) -> Workload:
    """Each head keeps a tenth of the blocks, and the diagonal."""
    n = length // block
    keep = torch.rand(heads, n, n, generator=torch.Generator().manual_seed(0)) < 0.1
    keep = (keep | torch.eye(n, dtype=torch.bool)).to(device)
    mask_mod: MaskMod = lambda b, h, q, kv: keep[h, q // block, kv // block]
    return Workload(
        1,
        heads,
        heads,
        length,
        length,
        128,
        mask_mod,
        block_size=block,
        mask_per_head=True,
        special=block < 128,
        table=keep[None],
    )


def workloads(device: str) -> dict[str, Workload]:
    if device != "cpu":
        return gpu_workloads(device)
    return {
        "causal": Workload(1, 8, 8, 4096, 4096, 64, causal, dtype=torch.float32),
        "window": Workload(1, 8, 8, 4096, 4096, 64, _window, dtype=torch.float32),
        "causal_bf16": Workload(1, 8, 8, 4096, 4096, 64, causal, special=True),
        "causal_bf16_dim128": Workload(1, 8, 8, 4096, 4096, 128, causal, special=True),
    }


def gpu_workloads(device: str) -> dict[str, Workload]:
    usual = (4, 16, 16, 8192, 8192, 128)
    return {
        "dense": Workload(*usual),
        "causal": Workload(*usual, causal),
        "window": Workload(*usual, _window),
        "prefix_lm": Workload(*usual, _prefix_lm),
        "alibi": Workload(*usual, causal, _alibi(16, device)),
        "softcap": Workload(*usual, causal, _softcap),
        "documents": Workload(1, 16, 16, 32768, 32768, 128, _documents(device)),
        "neighbourhood": Workload(2, 16, 16, 16384, 16384, 128, _neighbourhood),
        "gqa": Workload(2, 32, 8, 8192, 8192, 128, causal),
        "dim64": Workload(4, 32, 32, 8192, 8192, 64, causal),
        "dim256": Workload(4, 8, 8, 8192, 8192, 256, causal),
        "short": Workload(32, 16, 16, 1024, 1024, 128, causal),
        "blocks128": random_blocks(128, device),
        "blocks64": random_blocks(64, device),
        "decode": Workload(32, 32, 8, 1, 8192, 128, special=True),
    }


def backward_workloads(device: str) -> dict[str, Workload]:
    known = workloads(device)
    if device == "cpu":
        return known
    del known["decode"]
    bias = (
        torch.randn(16, 16384, generator=torch.Generator().manual_seed(0))
        .to(device)
        .requires_grad_()
    )
    relative: ScoreMod = lambda score, b, h, q, kv: score + bias[h, q - kv]
    with_global: MaskMod = lambda b, h, q, kv: _window(b, h, q, kv) | (kv < 128)
    long = (1, 4, 4, 65536, 65536, 128)
    return known | {
        "learned_bias": Workload(
            4, 16, 16, 8192, 8192, 128, causal, relative, learned=(bias,), special=True
        ),
        "long_window": Workload(*long, _window, special=True),
        "global_keys": Workload(*long, with_global, special=True),
        "shared_part": replace(known["causal"], shared_part=1, special=True),
    }
