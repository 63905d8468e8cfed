"""The calls on batches and on packed sequences."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foveate._binding.arguments import check_axes, size_of
from foveate._core import are_heads
from foveate._ops.flex.attention import flex_attention
from foveate._ops.flex.deterministic import deterministic_attention
from foveate._ops.paged import paged_attention
from foveate._ops.varlen.attention import attend_packed, check_starts, with_packing
from foveate._ops.varlen.packing import Packing
from foveate.compat.flash_attn._conventions import UNBOUNDED, marked, mask_of, score_of

_BATCH, _PACKED = ("batch", "seqlen"), ("total",)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = UNBOUNDED,
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, seqlen, heads, size]`, with grouped heads inferred.

    A query sees `window_size[0]` keys before its own and `window_size[1]` after; -1 means all.
    `return_attn_probs` gives the output, `lse [batch, heads, seqlen]` and an empty tensor.
    """
    if is_dynamo_compiling() or not are_heads(q, k, v):
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            check_axes(tensor, name, *_BATCH, "heads", "head size")
    if return_attn_probs:
        _refuse_probabilities(dropout_p)
    batches, queries = q.shape[:2]
    lead = k.shape[1] - queries
    if queries == 1 and window_size == UNBOUNDED:
        causal = False  # It sees every key.
    is_plain = alibi_slopes is None and softcap == 0
    results = (deterministic_attention if deterministic else flex_attention)(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2),
        None if is_plain else score_of(softcap, alibi_slopes, batches, q, lead),
        None, softmax_scale, True, return_lse=return_attn_probs, dropout_p=dropout_p,
        mask_mod=mask_of(causal, window_size, lead),
    )  # fmt: skip
    if return_attn_probs:
        return results[0].transpose(1, 2), marked(results[1]), results[0].new_empty(0)
    return results.transpose(1, 2)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = UNBOUNDED,
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """The same on `[total, heads, size]`, where `lse` is `[heads, total]`.

    The two bounds on the lengths change no result. With `block_table`, `k` and `v` are
    `[pages, page_size, heads, size]`, and there is neither dropout nor a derivative.
    """
    check_axes(q, "q", *_PACKED, "heads", "head size")
    for name, starts in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        check_starts(starts, name, q)
    for name, bound in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if not isinstance(bound, Tensor):  # Reading it would wait for the device.
            size_of(bound, name, 0)
    if return_attn_probs:
        _refuse_probabilities(dropout_p)
    band = mask_of(causal, window_size)
    score = score_of(softcap, alibi_slopes, cu_seqlens_q.shape[0] - 1, q)
    options: dict[str, Any] = {"scale": softmax_scale, "return_lse": return_attn_probs}

    def attend(packing: Packing) -> Any:
        return attend_packed(
            q, k, v, packing, band, None if score is None else packing.relative(score),
            attend=deterministic_attention if deterministic else flex_attention,
            dropout_p=dropout_p, **options,
        )  # fmt: skip

    if block_table is None:
        results = with_packing(attend, q, k, v, cu_seqlens_q, cu_seqlens_k)
    elif dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p} but must be 0 with a block_table")
    else:
        results = paged_attention(
            q, k, v, block_table, cu_seqlens_k.diff(), score_mod=score, mask_mod=band,
            cu_seqlens_q=cu_seqlens_q, **options,
        )  # fmt: skip
    if return_attn_probs:
        return results[0], marked(results[1].T), results[0].new_empty(0)
    return results


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = UNBOUNDED, softcap: float = 0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` on `qkv [batch, seqlen, 3, heads, size]`."""
    q, k, v = _parts(qkv, "qkv", _BATCH)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor,
    dropout_p: float = 0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = UNBOUNDED, softcap: float = 0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` with `kv [batch, seqlen, 2, heads, size]`."""
    k, v = _parts(kv, "kv", _BATCH)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | Tensor,
    dropout_p: float = 0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = UNBOUNDED, softcap: float = 0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` on `qkv [total, 3, heads, size]`."""
    q, k, v = _parts(qkv, "qkv", _PACKED)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor, max_seqlen_k: int | Tensor,
    dropout_p: float = 0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = UNBOUNDED, softcap: float = 0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` with `kv [total, 2, heads, size]`."""
    k, v = _parts(kv, "kv", _PACKED)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def _parts(stacked: Tensor, name: str, rows: Sequence[str]) -> Any:
    """There is one for each letter of the name."""
    check_axes(stacked, name, *rows, str(len(name)), "heads", "head size")
    if stacked.shape[-3] != len(name):
        raise ValueError(
            f"{name} has shape {list(stacked.shape)} but must have size {len(name)} on axis -3"
        )
    return stacked.unbind(-3)


def _refuse_probabilities(dropout_p: float) -> None:
    """FlashAttention returns them only beside dropout."""
    if dropout_p != 0:
        raise NotImplementedError(
            "return_attn_probs is True, so dropout_p must be 0: Foveate never stores the weights"
        )
