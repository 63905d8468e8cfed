"""Sparse MLA: prefill, training and decode."""

import torch
from torch import Tensor

from foveate._binding.arguments import check_axes, check_optional, integer, real
from foveate._binding.tensors import check_tensor
from foveate._machinery.autocast import autocast
from foveate._machinery.buffers import check_buffer, is_writable, refuse_aliases
from foveate._machinery.calls import tensors_in
from foveate._machinery.dispatch import is_observed, is_traced
from foveate._ops.deepseek import calls, mla_operators
from foveate._ops.deepseek.calls import KEY_SIZE, LATENT_SIZE, Causality, ExtraCache, GatherCall

_NO_EXTRA = ExtraCache()


def _check_inputs(q: Tensor, kv: Tensor, indices: Tensor, paged: bool = False) -> None:
    check_axes(q, "q", "batch", "queries", "heads", "size")
    if paged:
        check_axes(kv, "cache", "pages", "page size", "1", "size")
    else:
        check_axes(kv, "kv", "batch", "keys", "groups", "size")
    check_tensor(indices, "indices")


def _check_extra(extra: ExtraCache) -> None:
    if extra.cache is None:
        if extra.indices is not None or extra.topk_length is not None:
            raise ValueError("extra_cache is None, so its indices and lengths must be None too")
        return
    check_axes(extra.cache, "extra_cache", "pages", "page size", "1", "size")
    check_tensor(extra.indices, "extra_indices")
    check_optional(extra_topk_length=extra.topk_length)


def attend(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float | None,
    causality: Causality,
    topk_length: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    paged: bool = False,
    max_scores: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    autocast_dtype: torch.dtype | None = None,
    extra: ExtraCache = _NO_EXTRA,
) -> mla_operators.Results:
    """The output, lse and, if asked for, each row's largest score. Callers check the buffers."""
    _check_inputs(q, kv, indices, paged)
    check_optional(topk_length=topk_length, sinks=sinks)
    scale = None if sm_scale is None else real(sm_scale, "sm_scale")
    if torch._C._is_any_autocast_enabled():
        kv = kv if paged else autocast(kv, "kv", autocast_dtype)
        q = autocast(q, "q", kv.dtype if kv.itemsize > 1 else torch.bfloat16)
    _check_extra(extra)
    call = GatherCall(
        q, kv, indices, *causality, topk_length, sinks, scale, paged, max_scores, *extra
    )
    operator = mla_operators.attend if call.extra_cache is None else mla_operators.attend_two_caches
    given = {name: t for name, t in (("out", out), ("lse", lse)) if t is not None}
    if given and not torch.compiler.is_compiling() and not is_traced(tensors_in((call, out, lse))):
        refuse_aliases({k: t for k, t in call._asdict().items() if isinstance(t, Tensor)}, given)
        fits = out is None or (out.data_ptr() % calls.ALIGNMENT == 0 and out.dtype == q.dtype)
        if fits and all(map(is_writable, (out, lse))) and not is_observed(call, out, lse):
            results = operator.run(call, out, lse)
            torch.autograd.graph.increment_version(given.values())
            return results
    new_out, new_lse, largest = operator(call)
    return (
        new_out if out is None else out.copy_(new_out),
        new_lse if lse is None else lse.copy_(new_lse),
        largest,
    )


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float | None = None,
    *,
    d_v: int = LATENT_SIZE,
    causal: bool = True,
    q_offset: int | Tensor = 0,
    topk_length: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention in which each query names its own keys. Differentiable.

    Args:
        q: `[B, S, H, D]`, with D 576 or 512.
        kv: `[B, Skv, G, D]`. Head `h` uses group `h // (H // G)`.
        indices: int32 `[B, S, G, topk]`, or `[B, S, topk]` for all groups. A slot whose index is
            not from 0 to `Skv - 1` is skipped. A repeated index counts once for each slot.
        sm_scale: Defaults to `D ** -0.5`.
        d_v: A value is the first `d_v` entries of its row of `kv`, at most 512.
        causal: Also skip an index greater than `q_offset + s`.
        q_offset: A number, or an integer tensor `[B]` or `[B, S]`.
        topk_length: `[B]` or `[B, S]`. Also skip the slots from here on.
        sinks: `[H]`. Adds `exp(sinks[h])` to each row's denominator.

    Returns:
        `out [B, S, H, d_v]` and fp32 `lse [B, S, H]`, which leaves the sinks out. A row without a
        key gives zeros, and `lse` -inf.
    """
    d_v = integer(d_v, "d_v", 1, LATENT_SIZE)
    causality = calls.causality_of(causal, q_offset)
    out, lse, _ = attend(q, kv, indices, sm_scale, causality, topk_length, sinks)
    return out if d_v == LATENT_SIZE else out[..., :d_v].contiguous(), lse


def sparse_mla_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float | None = None,
    *,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`sparse_mla` for inference: causal, in bf16, with D = 576.

    It fills `out` and `lse`, if they are given, and returns those same objects. They must be
    contiguous, and share no memory with each other or with an input.
    """
    _check_inputs(q, kv, indices)
    if torch._C._is_any_autocast_enabled():
        q, kv = autocast(q, "q", torch.bfloat16), autocast(kv, "kv", torch.bfloat16)
    if q.dtype != torch.bfloat16:
        raise TypeError(f"q is {q.dtype} but must be torch.bfloat16")
    if q.shape[3] != KEY_SIZE:
        raise ValueError(f"q has shape {list(q.shape)} but its last size must be {KEY_SIZE}")
    rows, causality = q.shape[:3], Causality(True, 0, None)
    check_buffer(out, "out", (*rows, LATENT_SIZE), q.dtype, q)
    check_buffer(lse, "lse", rows, torch.float32, q)
    return attend(q, kv, indices, sm_scale, causality, out=out, lse=lse, autocast_dtype=q.dtype)[:2]


def quantize_mla_cache(kv: Tensor) -> Tensor:
    """From `[..., 576]` to uint8 `[..., 656]`: 512 e4m3, an fp32 scale per 128, and 64 bf16."""
    check_tensor(kv, "kv")
    if kv.dim() == 0 or kv.shape[-1] != KEY_SIZE:
        raise ValueError(f"kv has shape {list(kv.shape)} but its last size must be {KEY_SIZE}")
    return mla_operators.quantize(mla_operators.QuantizeCall(kv.detach()))


def sparse_mla_decode(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    sm_scale: float | None = None,
    *,
    topk_length: Tensor | None = None,
    sinks: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`sparse_mla` on a paged cache, without a causal mask. It has no derivative.

    Args:
        q: `[B, Sq, H, D]`, with D 576 or 512.
        cache: `[pages, page_size, 1, D]` like `q`, or in FP8: for 576, `[..., 656]` from
            `quantize_mla_cache`, and for 512, DeepSeek V4's `[..., 584]`.
        indices: int32 `[B, Sq, topk]`: `page * page_size + row`. One out of range is skipped.
        sm_scale: Defaults to `D ** -0.5`.
        topk_length: `[B]` or `[B, Sq]`. Also skip the slots from here on.
        sinks: `[H]`.
        extra_cache: A second cache of the same format, whose keys join the same softmax.
        extra_indices: Its `indices`, of any width.
        extra_topk_length: Its `topk_length`.

    Under deterministic algorithms, no bit of a request's result depends on the rest of the batch.
    """
    extra = ExtraCache(extra_cache, extra_indices, extra_topk_length)
    causality = Causality(False, 0, None)
    return attend(
        q, cache, indices, sm_scale, causality, topk_length, sinks, paged=True, extra=extra
    )[:2]
