"""The function that Transformers calls for each layer's attention."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.attention.flex_attention import BlockMask

from foveate import masks
from foveate._functions import MaskMod, ScoreMod
from foveate._ops.flex import operators
from foveate._ops.flex.attention import checked_call, output_by_token, seeded
from foveate._ops.sdpa.broadcasting import entries_of
from foveate.hf import _latents
from foveate.hf._code import may_skip_masks
from foveate.hf._decoding import decode
from foveate.hf._keywords import check_keywords
from foveate.hf._mask import LazyMask, Window, build
from foveate.hf._packing import (
    check_other_layers,
    has_lengths,
    lengths_in,
    starts_from_lengths,
    starts_from_positions,
    within_documents,
)
from foveate.hf._refusal import refusal
from foveate.hf._selection import Shape, check_selecting_mask, handed_over, suits_a_mask


def attend(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | BlockMask | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if (
        not is_dynamo_compiling()
        and type(attention_mask) is LazyMask
        and s_aux is sinks is position_bias is None
        and not (softcap or dropout)
    ):
        decoded = decode(query, key, value, attention_mask.window, scaling, options)
        if decoded is not None:
            return decoded, None
    owner = type(module)
    check_keywords(owner, options)
    sizes, key_sizes = query.shape, key.shape
    if len(sizes) != 4:
        raise refusal(owner, f"its query has {len(sizes)} axes, not 4")
    # Eager attention's matmuls broadcast, and some models keep the rotary embedding in fp32.
    if sizes[0] == 1 and key_sizes[0] != 1:
        query = query.expand(key_sizes[0], -1, -1, -1)
        sizes = query.shape
    if not query.dtype == key.dtype == value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    shape = (sizes[0], sizes[1], sizes[2], key_sizes[2])
    if shape[2] > 1:
        check_other_layers(module, options)

    dropout = dropout if module.training else 0
    row_sinks = None
    if s_aux is not None or sinks is not None:
        sinks, row_sinks = _sinks(owner, s_aux, sinks, shape)

    selection, is_whole = handed_over(module, attention_mask, options, shape)
    precision = options.get("precision")
    if selection is not None and precision is not None:
        raise refusal(owner, "it selects keys, and so runs in 16 bits", "leave `precision` out")
    if selection is not None and attention_mask is None and not is_whole:
        unstated = _unstated_mask(module, is_causal, options.get("sliding_window"), shape)
        is_whole = unstated is None or unstated is masks.causal
        if unstated is masks.causal:
            end = torch.arange(1, shape[2] + 1, device=query.device).expand(shape[0], -1)
            selection = selection._replace(end=end)
    has_latents = _latents.are_unexpanded(module, value)
    is_plain = not (softcap or dropout or options.get("kernel_options"))
    is_plain = is_plain and position_bias is row_sinks is None
    if selection is not None and is_whole and is_plain and not suits_a_mask(options, query, key):
        if has_latents:
            return _latents.attend(module, query, key, selection, scaling, sinks), None
        return selection.attend(query, key, value, scaling, sinks), None
    if has_latents:
        key, value = _latents.expanded(module, key)

    biases = []
    if position_bias is not None:
        biases.append(_over_scores(owner, "position_bias", position_bias, shape))
    block_mask, mask_mod = None, None
    if is_whole:
        pass
    elif isinstance(attention_mask, LazyMask) and _fits(attention_mask.window, shape):
        mask_mod = _window_function(module, attention_mask.window, options, query)
    elif isinstance(attention_mask, BlockMask):
        if has_lengths(options):
            raise refusal(owner, "it got both a BlockMask and `cu_seq_lens_q`", "give one")
        if selection is not None:
            raise refusal(owner, "it got a BlockMask, and selects keys too", "give a tensor")
        block_mask = attention_mask
    else:
        if attention_mask is None:
            mask_mod = _unstated_mask(module, is_causal, options.get("sliding_window"), shape)
        elif attention_mask.is_floating_point():
            dense = (
                build(attention_mask) if isinstance(attention_mask, LazyMask) else attention_mask
            )
            biases.append(_over_scores(owner, "attention_mask", dense, shape))
        else:
            mask_mod = _boolean_function(owner, attention_mask, shape)
        if has_lengths(options):
            lengths = lengths_in(options)
            starts = starts_from_lengths(owner, lengths, (shape[0], *shape[2:]), query.device)
            if selection is None:
                check_selecting_mask(module, attention_mask, starts)
            mask_mod = within_documents(mask_mod, starts, restart=False)
    if selection is not None:
        mask_mod = selection.narrowing(mask_mod, shape)

    score_mod = _score_function(softcap, biases) if softcap or biases else None
    call = checked_call(
        query, key, value, score_mod, block_mask, scaling, True, row_sinks is not None,
        options.get("kernel_options"), mask_mod=mask_mod, sinks=sinks, dropout_p=dropout,
        precision=precision,
    )  # fmt: skip
    call = seeded(call)
    if row_sinks is None:
        return output_by_token(call), None
    out, lse, _ = operators.attend(call)
    assert lse is not None
    out = (out * torch.sigmoid(lse[..., None] - row_sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _fits(window: Window, shape: Shape) -> bool:
    """Whether the rule can stand for the mask. If not, the mask is built, and may broadcast."""
    sizes = (window.rule.shape[0], window.rows, window.columns)
    return sizes == (shape[0], shape[2], shape[3]) and window.rule.holds()


def _window_function(
    module: Module, window: Window, options: dict[str, Any], query: Tensor
) -> MaskMod | None:
    rule, positions = window.rule, options.get("position_ids")
    starts = None
    if has_lengths(options):
        lengths = lengths_in(options)
        find = lambda: starts_from_lengths(type(module), lengths, rule.shape, query.device)
        starts = rule.starts.get(module, lengths, find)
    elif rule.is_plain and rule.may_be_packed_by(positions):
        starts = rule.starts.get(module, (positions,), lambda: starts_from_positions(positions))
    return window.function(starts)


def _unstated_mask(
    module: Module, is_causal: bool | None, window: Any, shape: Shape
) -> MaskMod | None:
    """A model that builds no mask says with these what it means, as it does to SDPA."""
    _, _, length, keys = shape
    if may_skip_masks(type(module)) and not is_causal:
        return None
    if is_causal is None:
        config = getattr(module, "config", None)
        is_causal = getattr(module, "is_causal", False) and getattr(config, "is_causal", True)
    if window is None:
        return masks.causal if is_causal and length > 1 else None
    if not isinstance(window, int):
        raise refusal(type(module), f"it builds no mask, and its `sliding_window` is {window}")
    in_window = masks.sliding_window(window, causal=bool(is_causal))
    return masks.shifted(in_window, keys - 1) if length == 1 else in_window


def _over_scores(owner: type, name: str, tensor: Tensor, shape: Shape) -> Tensor:
    """`tensor` with four axes, each the size of the scores' or 1."""
    full = tensor[(None,) * (4 - tensor.dim())] if tensor.dim() < 4 else tensor
    if full.dim() == 4 and full.shape[3] > shape[3]:
        full = full[..., : shape[3]]  # A mask may have room for more keys.
    if full.dim() != 4 or any(
        size != 1 and size != wanted for size, wanted in zip(full.shape, shape, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} but must broadcast to {list(shape)}, "
            f"the scores of {owner.__name__}"
        )
    return full


def _boolean_function(owner: type, mask: Tensor, shape: Shape) -> MaskMod:
    if mask.dim() != 4:
        raise refusal(owner, f"its {mask.dtype} mask has {mask.dim()} axes, not 4")
    keeps = entries_of(_over_scores(owner, "attention_mask", mask, shape))
    return lambda b, h, q, kv: keeps(b, h, q, kv).bool()


def _score_function(softcap: float | None, biases: list[Tensor]) -> ScoreMod:
    readers = [entries_of(bias) for bias in biases]

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        if softcap:
            score = softcap * torch.tanh(score / softcap)
        for read in readers:
            score = score + read(b, h, q, kv)
        return score

    return score_mod


def _sinks(
    owner: type, s_aux: Tensor | None, sinks: Tensor | None, shape: Shape
) -> tuple[Tensor | None, Tensor | None]:
    """Sinks for each head, which the kernel takes, or else for each row, as one more score."""
    if s_aux is not None and sinks is not None:
        raise refusal(owner, "it passes both `s_aux` and `sinks`")
    given = sinks if s_aux is None else s_aux
    if given is None or given.dim() == 1:
        return given, None
    if given.dim() != 4 or given.shape[3] != 1:
        raise refusal(owner, f"its sinks have shape {list(given.shape)}, not [H] or [B, H, L, 1]")
    return None, _over_scores(owner, "sinks", given, (*shape[:3], 1))
