"""The gate."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from foveate._binding.arguments import check_heads, real, size_of
from foveate.seer._loss import scores_of
from foveate.seer._rotary import checked_scaling, frequencies, rotate
from foveate.seer._selection import causal_blocks


class AttentionGate(nn.Module):
    """Predicts, from pooled queries and keys, how much attention each causal block gets.

    `rope_scaling` is as in Transformers, of type "linear" or "llama3". Without `shared_keys`, each
    query head has a projection of the keys to itself.
    """

    rope_scaling: dict[str, Any] | None = None
    shared_keys = True

    def __init__(
        self,
        q_heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        gate_dim: int = 128,
        block_size: int = 64,
        rope_theta: float = 10000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        shared_keys: bool = True,
    ) -> None:
        super().__init__()
        self.q_heads = size_of(q_heads, "q_heads", 1)
        self.kv_heads = size_of(kv_heads, "kv_heads", 1)
        self.head_dim = size_of(head_dim, "head_dim", 1)
        self.gate_dim = size_of(gate_dim, "gate_dim", 2)
        self.block_size = size_of(block_size, "block_size", 1)
        self.rope_theta = real(rope_theta, "rope_theta")
        self.rope_scaling = checked_scaling(rope_scaling)
        self.shared_keys = bool(shared_keys)
        if self.q_heads % self.kv_heads:
            raise ValueError(f"q_heads is {q_heads} but must be a multiple of kv_heads, {kv_heads}")
        if self.gate_dim % 2:
            raise ValueError(f"gate_dim is {gate_dim} but must be even, for the rotary embedding")
        if not 0 < self.rope_theta < math.inf:
            raise ValueError(f"rope_theta is {rope_theta} but must be positive and finite")
        self.query_weight = nn.Parameter(torch.empty(q_heads, head_dim, gate_dim))
        projections = kv_heads if shared_keys else q_heads
        self.key_weight = nn.Parameter(torch.empty(projections, 3 * head_dim, gate_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.query_weight, self.key_weight):
            bound = weight.shape[1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in settings_of(self).items())

    def forward(self, query: Tensor, key: Tensor) -> Tensor:
        """From `[B, Hq, L, E]` and `[B or 1, Hkv, S, E]`, both before the rotary embedding.

        Returns:
            fp32 `[B, Hq, query blocks, key blocks]`. Each row sums to 1 over its causal blocks.
        """
        self._check(query, key)
        size = self.block_size
        queries = _pool(query, size, _mean).to(self.query_weight.dtype)
        keys = _pool(key, size, _extremes_and_mean).to(self.key_weight.dtype)
        rows, columns = queries.shape[2], keys.shape[2]
        cos, sin = self._angles(columns, key.device)
        own = slice(columns - rows, None)
        queries = rotate(queries @ self.query_weight * self.gate_dim**-0.5, cos[own], sin[own])
        if not self.shared_keys:
            keys = keys.repeat_interleave(self.q_heads // self.kv_heads, 1)
        keys = rotate(keys @ self.key_weight, cos, sin)
        # The queries that share keys lie one above the other, so that no key is repeated.
        stacked = queries.unflatten(1, (keys.shape[1], -1)).flatten(2, 3)
        logits = (stacked @ keys.mT).reshape(len(query), self.q_heads, rows, columns)
        return scores_of(logits, ~causal_blocks(rows, columns, key.device))

    def _angles(self, blocks: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """At each block's first token."""
        each = frequencies(self.gate_dim // 2, self.rope_theta, self.rope_scaling, device)
        starts = torch.arange(blocks, dtype=each.dtype, device=device)
        angles = starts[:, None] * (self.block_size * each)
        return angles.cos().float(), angles.sin().float()

    def _check(self, query: Tensor, key: Tensor) -> None:
        check_heads(query=query, key=key)
        for name, tensor, heads in (("query", query, self.q_heads), ("key", key, self.kv_heads)):
            if not tensor.is_floating_point():
                raise TypeError(f"{name} is {tensor.dtype} but must be a floating dtype")
            if tensor.shape[1] != heads or tensor.shape[3] != self.head_dim:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)} but this gate needs "
                    f"[batch, {heads}, length, {self.head_dim}]"
                )
            if tensor.device != self.key_weight.device:
                raise ValueError(
                    f"{name} is on {tensor.device} but must be on the gate's device, "
                    f"{self.key_weight.device}"
                )
        if len(key) != 1 and len(key) != len(query):
            raise ValueError(f"key has {len(key)} batches but must have {len(query)} or 1")
        cached, size = key.shape[2] - query.shape[2], self.block_size
        if cached < 0 or (cached % size != 0 and cached % size + query.shape[2] > size):
            raise ValueError(
                f"query has length {query.shape[2]} and key {key.shape[2]}, but the queries must "
                f"be the last tokens, and start at a multiple of {size} or lie within one block"
            )


def settings_of(gate: AttentionGate) -> dict[str, Any]:
    """The arguments that made it, less the rare ones that it left alone."""
    names = "q_heads kv_heads head_dim gate_dim block_size rope_theta".split()
    names += ["rope_scaling"] * (gate.rope_scaling is not None)
    names += ["shared_keys"] * (not gate.shared_keys)
    return {name: getattr(gate, name) for name in names}


def _mean(blocks: Tensor) -> Tensor:
    return blocks.mean(-2)


def _extremes_and_mean(blocks: Tensor) -> Tensor:
    return torch.cat([blocks.amax(-2), blocks.amin(-2), blocks.mean(-2)], -1)


def _pool(tokens: Tensor, size: int, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """A short last block is reduced by itself, since padding would change its result."""
    whole = tokens.shape[2] // size
    pooled = reduce(tokens[:, :, : whole * size].unflatten(2, (whole, size)))
    if whole * size == tokens.shape[2]:
        return pooled
    return torch.cat([pooled, reduce(tokens[:, :, None, whole * size :])], 2)
