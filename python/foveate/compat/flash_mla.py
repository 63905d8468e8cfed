"""FlashMLA's calls for Hopper, with its shapes and conventions.

`lse` is in natural log, leaves the sink out, and is +inf for a row without a key. `out`, which vLLM
passes, is filled and returned. It must be contiguous, and share no memory with an input.
"""

from typing import Any

import torch
from torch import Tensor

from foveate._binding.arguments import check_axes, check_optional
from foveate._machinery.buffers import check_buffer
from foveate._ops.deepseek import calls, dense, mla

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_EVERYWHERE = calls.Causality(False, 0, None)


class FlashMLASchedMeta:
    """It is empty: Foveate plans each call anew, so one of these serves any shapes."""


def get_mla_metadata(*_args: Any, **_kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Gives the two arguments of `flash_mla_with_kvcache` that follow `head_dim_v`."""
    return FlashMLASchedMeta(), None


def _check_value_size(size: int, name: str) -> None:
    if size != calls.LATENT_SIZE:
        raise ValueError(f"{name} is {size} but must be {calls.LATENT_SIZE}")


def _with_empty_rows_marked(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(torch.nan, torch.inf, torch.inf)


@torch.no_grad()
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = calls.LATENT_SIZE,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Prefill, with no batch axis and no causal mask.

    `q [s_q, h_q, d]`, `kv [s_kv, h_kv, d]`, `indices [s_q, h_kv, topk]` and `topk_length [s_q]`
    give `out [s_q, h_q, 512]`, and `max_logits` and `lse`, both `[s_q, h_q]`.
    """
    check_axes(q, "q", "s_q", "h_q", "d_qk")
    check_axes(kv, "kv", "s_kv", "h_kv", "d_qk")
    check_axes(indices, "indices", "s_q", "h_kv", "topk")
    check_optional(attn_sink=attn_sink, topk_length=topk_length)
    _check_value_size(d_v, "d_v")
    check_buffer(out, "out", (*q.shape[:2], d_v), q.dtype, q)
    lengths, buffer = (None if t is None else t[None] for t in (topk_length, out))
    filled, lse, max_logits = mla.attend(
        *(q[None], kv[None], indices[None], sm_scale, _EVERYWHERE, lengths, attn_sink),
        max_scores=True,
        out=buffer,
    )
    assert max_logits is not None
    return filled[0] if out is None else out, max_logits[0], _with_empty_rows_marked(lse[0])


@torch.no_grad()
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decode, with `lse` as `[batch, h_q, s_q]`. Without `indices` it is dense.

    `indices [batch, s_q, topk]` are slots of the cache, so with them the block table and the
    lengths go unused. `topk_length` is `[batch]`.
    """
    _check_value_size(head_dim_v, "head_dim_v")
    check_axes(k_cache, "k_cache", "pages", "page size", "h_k", "size")
    if bool(is_fp8_kvcache) != (k_cache.dtype.itemsize == 1):
        raise ValueError(f"is_fp8_kvcache is {is_fp8_kvcache}, but k_cache is {k_cache.dtype}")
    check_axes(q, "q", "batch", "s_q", "h_q", "d_qk")
    check_buffer(out, "out", (*q.shape[:3], head_dim_v), q.dtype, q)
    extra = calls.ExtraCache(extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    if indices is not None:
        if causal:
            raise ValueError("causal is True but must be False where indices are given")
        sparse = q, k_cache, indices, softmax_scale, _EVERYWHERE, topk_length, attn_sink
        out, lse, _ = mla.attend(*sparse, paged=True, out=out, extra=extra)
    elif topk_length is not None or any(t is not None for t in extra):
        raise ValueError("indices is None, so topk_length and the extra_ arguments must be too")
    elif block_table is None or cache_seqlens is None:
        raise ValueError("indices is None, so block_table and cache_seqlens must be given")
    else:
        pages = k_cache, block_table, cache_seqlens
        out, lse = dense.attend(q, *pages, softmax_scale, causal, attn_sink, out)
    return out, _with_empty_rows_marked(lse).transpose(1, 2)
