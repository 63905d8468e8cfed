"""`scaled_dot_product_attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foveate._binding.arguments import check_device
from foveate._binding.tensors import ATTENTION_DTYPES, check_tensor
from foveate._core import are_heads
from foveate._functions import MaskMod, ScoreMod
from foveate._functions.bands import band
from foveate._ops.flex.attention import flex_attention
from foveate._ops.sdpa.broadcasting import as_heads, leading_axes, reader_of
from foveate._ops.sdpa.jagged import attend_jagged, is_jagged
from foveate.masks import Both, causal


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: str | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, in Foveate's kernels.

    Args:
        query: `[..., Hq, L, E]`, or a jagged nested tensor. The leading axes broadcast.
        key: `[..., Hkv, S, E]`.
        value: `[..., Hkv, S, Ev]`.
        attn_mask: Broadcasts to `[..., Hq, L, S]`. A boolean one is True where a pair is kept.
            Any other is added to the scores, and is differentiable. It may be a `CausalBias`.
        dropout_p: The probability of dropping a weight, seeded from PyTorch's generator.
        is_causal: Also hide later keys. The first query is aligned with the first key.
        scale: Defaults to `E ** -0.5`.
        enable_gqa: Lets `Hq` be a multiple of `Hkv`.
        precision: As in `flex_attention`.

    Returns:
        `[..., Hq, L, Ev]`. A row that keeps no key gives zeros.
    """
    if not is_dynamo_compiling() and _need_no_broadcast(query, key, value, enable_gqa):
        leading, heads = list(query.shape[:2]), (query, key, value)
    elif is_jagged(query):
        options: dict[str, Any] = {"dropout_p": dropout_p, "scale": scale, "precision": precision}
        return attend_jagged(
            scaled_dot_product_attention, query, key, value, attn_mask, is_causal, enable_gqa,
            options,
        )  # fmt: skip
    else:
        leading = leading_axes(query, key, value, enable_gqa)
        heads = as_heads(query, key, value, leading)
    score_mod: ScoreMod | None = None
    mask_mod: MaskMod | None = causal if is_causal else None
    if attn_mask is not None:
        pairs = *leading, query.shape[-2], key.shape[-2]
        score_mod, mask_mod = _functions_of(attn_mask, mask_mod, pairs, query)
    out: Tensor = flex_attention(
        *heads,
        score_mod,
        None,
        scale,
        True,
        mask_mod=mask_mod,
        dropout_p=dropout_p,
        precision=precision,
    )
    return out if len(leading) == 2 else out.view(*leading, *out.shape[2:])


def _need_no_broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """The usual case, which spares the host the general one."""
    if not are_heads(query, key, value):
        return False
    shape, keys, values = query.shape, key.shape, value.shape
    same_batches = shape[0] == keys[0] == values[0]
    return same_batches and keys[1] == values[1] and (enable_gqa or keys[1] == shape[1])


def _functions_of(
    attn_mask: Tensor, mask_mod: MaskMod | None, pairs: tuple[int, ...], query: Tensor
) -> tuple[ScoreMod | None, MaskMod | None]:
    check_tensor(attn_mask, "attn_mask")
    if type(attn_mask) is not Tensor and hasattr(attn_mask, "seq_len_kv"):
        return None, _mask_of_bias(attn_mask, pairs, mask_mod is not None)
    if attn_mask.dtype != torch.bool and attn_mask.dtype not in ATTENTION_DTYPES:
        raise TypeError(
            f"attn_mask is {attn_mask.dtype} but must be torch.bool, torch.bfloat16, torch.float16 "
            "or torch.float32"
        )
    check_device(attn_mask, "attn_mask", query)
    read = reader_of(attn_mask, pairs)
    if attn_mask.dtype != torch.bool:
        return lambda score, b, h, q, kv: score + read(b, h, q, kv), mask_mod
    return None, read if mask_mod is None else Both(mask_mod, read)


def _mask_of_bias(bias: Any, pairs: tuple[int, ...], is_causal: bool) -> MaskMod | None:
    """For PyTorch's `CausalBias`, whose module takes long to import."""
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    if bias.seq_len_q != pairs[-2] or bias.seq_len_kv != pairs[-1]:
        raise ValueError(
            f"attn_mask is for lengths {(bias.seq_len_q, bias.seq_len_kv)} "
            f"but must be for those of query and key, {tuple(pairs[-2:])}"
        )
    return band(None, 0, pairs[-1] - pairs[-2] if bias.variant.name == "LOWER_RIGHT" else 0)
