"""Foveate in Hugging Face Transformers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from foveate import masks
from foveate._attention import ScoreMod, flex_attention
from foveate._block_mask import COVERS_ANY_LENGTH, MaskMod

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="foveate"` work."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("foveate", _attention)
    # Without this, Transformers would pass no mask at all.
    AttentionMaskInterface.register("foveate", _mask)


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    mask_function: MaskMod = masks.causal,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> BlockMask:
    """The mask function, as a BlockMask of one block: `generate` passes on nothing else."""
    # A static cache advances its offset in place, before the layers run.
    q_start, kv_start = (x.clone() if isinstance(x, Tensor) else x for x in (q_offset, kv_offset))
    unpadded = None if attention_mask is None else attention_mask.bool()

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        kv = kv + kv_start
        keep = mask_function(b, h, q + q_start, kv)
        if unpadded is None:
            return keep
        known = unpadded.shape[1]  # A static cache has room for more.
        return keep & (kv < known) & _broadcast_at(unpadded, b, kv.clamp(max=known - 1))

    count = torch.ones(1, 1, 1, dtype=torch.int32, device=device).expand(batch_size, 1, 1)
    first = count.new_zeros(1, 1, 1, 1).expand(batch_size, 1, 1, 1)
    return BlockMask(
        (q_length, kv_length),
        count,
        first,
        None,
        None,
        count,
        first,
        None,
        None,
        COVERS_ANY_LENGTH,
        mask_mod,
    )


def _broadcast_at(tensor: Tensor, *position: Tensor) -> Tensor:
    """The entry at `position`, where an axis of size 1 serves every index."""
    return tensor[
        tuple(i * 0 if size == 1 else i for i, size in zip(position, tensor.shape, strict=True))
    ]


def _score_mod(softcap: float | None, biases: list[Tensor]) -> ScoreMod | None:
    if not softcap and not biases:
        return None

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        if softcap:
            score = softcap * torch.tanh(score / softcap)
        for bias in biases:
            score = score + _broadcast_at(bias, b, h, q, kv)
        return score

    return score_mod


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | BlockMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for selection in ("indices", "block_indices"):
        if options.get(selection) is not None:
            raise NotImplementedError(
                f"{type(module).__name__} selects its keys through `{selection}`, which "
                'attn_implementation="foveate" does not take: use "sdpa"'
            )
    biases = [] if position_bias is None else [position_bias]
    block_mask, mask_mod = None, None
    if isinstance(attention_mask, BlockMask):
        if attention_mask.BLOCK_SIZE == COVERS_ANY_LENGTH:
            mask_mod = attention_mask.mask_mod
        else:
            block_mask = attention_mask
    elif attention_mask is None:
        # The rule of Transformers' SDPA path, which models that build no mask rely on.
        if query.shape[2] > 1 and (
            getattr(module, "is_causal", True) if is_causal is None else is_causal
        ):
            mask_mod = masks.causal
    elif attention_mask.dim() != 4:
        raise ValueError(f"attention_mask has {attention_mask.dim()} axes but must have 4")
    elif attention_mask.is_floating_point():
        biases.append(attention_mask)
    else:
        mask_mod = lambda b, h, q, kv: _broadcast_at(attention_mask, b, h, q, kv).bool()

    out = flex_attention(
        query, key, value, _score_mod(softcap, biases), block_mask, scaling, enable_gqa=True,
        kernel_options=options.get("kernel_options"), mask_mod=mask_mod, sinks=s_aux,
        dropout_p=dropout,
    )  # fmt: skip
    return out.transpose(1, 2).contiguous(), None
