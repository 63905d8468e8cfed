"""DeepSeek V4: a window of keys, and some or all of the compressed entries before it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from foveate._ops.deepseek.indexer import indexer_topk
from foveate.hf import _sight
from foveate.hf._accelerate.indexers import head_weights
from foveate.hf._accelerate.layers import check_unpacked
from foveate.hf._accelerate.own_code import (
    Arguments,
    WithParts,
    cache_in,
    queries_and_keys,
    rotary_function,
)
from foveate.hf._mask import LazyMask, Rule, make_mask
from foveate.hf._refusal import refusal
from foveate.hf._selection import Selection

_FOR_THE_LAYER = {"hidden_states", "position_embeddings", "position_ids", "attention_mask"}
_FOR_THE_LAYER |= {"cache", "past_key_values"}


def attention(layer: Any, given: Arguments) -> tuple[Tensor, None]:
    states, masks, positions = (
        given["hidden_states"],
        given["attention_mask"],
        given["position_ids"],
    )
    options = {name: value for name, value in given.items() if name not in _FOR_THE_LAYER}
    has_counts = isinstance(masks, dict)  # After Transformers 5.17.
    mask = masks["sliding_attention"] if has_counts else masks
    (cos, sin), rotate = given["position_embeddings"][layer.rope_layer_type], rotary_function(layer)
    cache = cache_in(given)

    low_rank = layer.q_a_norm(layer.q_a_proj(states))
    query = layer.q_b_proj(low_rank).unflatten(2, (-1, layer.head_dim))
    # Its own norm would keep all queries in fp32 too.
    query = rms_norm(query, (layer.head_dim,), eps=layer.config.rms_norm_eps)
    query = rotate(query, cos, sin, unsqueeze_dim=2).transpose(1, 2)
    key = rotate(layer.kv_norm(layer.kv_proj(states))[:, None], cos, sin)
    if cache is not None:
        key, _ = cache.update(key, key, layer.layer_idx)

    if layer.compressor is not None:
        check_unpacked(layer, given)
        rule = _window_rule(layer, mask)
        rest = (masks["compression"], cache) if has_counts else (cache, layer.layer_idx)
        entries, finished, picks = layer.compressor(states, low_rank, positions, *rest)
        if picks is None:
            mask = _with_entries(rule, finished, entries.shape[2])
        else:
            mask = _with_picks(rule, layer.sliding_window, picks)
        key = torch.cat([key, entries], 2)
    out, _ = ALL_ATTENTION_FUNCTIONS["foveate"](
        layer, query, key, key, mask, layer.attention_dropout, layer.scaling,
        s_aux=layer.sinks, sliding_window=layer.sliding_window, **options,
    )  # fmt: skip
    out = rotate(out, cos, -sin, unsqueeze_dim=2).reshape(
        *states.shape[:2], layer.config.o_groups, -1
    )
    return layer.o_b_proj(layer.o_a_proj(out).flatten(2)), None


def _window_rule(layer: Any, mask: Any) -> Rule:
    rule = mask.window.rule if isinstance(mask, LazyMask) else None
    is_window = rule is not None and rule.is_local and not rule.use_vmap and rule.holds()
    if rule is None or not is_window or not getattr(layer.config, "is_causal", True):
        cause = "its mask is not the model's own causal window"
        raise refusal(type(layer), cause, "give a mask of two axes, or do not accelerate it")
    return rule


def _with_entries(rule: Rule, finished: Tensor, entries: int) -> LazyMask | None:
    batch, length, near = rule.shape

    def keeps(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        in_window = (kv < near) & rule.keeps(b, h, q, kv.clamp(max=near - 1))
        return in_window | ((kv >= near) & (kv < finished[b, q] + near))

    return make_mask(
        batch, length, near + entries, mask_function=keeps, dtype=rule.dtype, device=finished.device
    )


def _with_picks(rule: Rule, window: int, picks: Tensor) -> Selection:
    (batch, length, near), device = rule.shape, picks.device
    b, q = torch.arange(batch, device=device)[:, None, None], torch.arange(length, device=device)
    own = q[:, None] + rule.q_offset - rule.kv_offset
    keys = own + torch.arange(1 - window, 1, device=device)
    is_kept = (keys >= 0) & rule.keeps(b, b * 0, q[:, None], keys.clamp(0, near - 1))
    lists = (
        keys.int().where(is_kept, -1).expand(batch, -1, -1),
        (picks + near).where(picks >= 0, -1),
    )
    return Selection(torch.cat(lists, 2)[:, None])


def _finished(module: Any, given: Arguments) -> Tensor:
    """`[B, L]`: how many entries each query may see."""
    batch, length = given["hidden_states"].shape[:2]
    if "attention_mask" in given:
        tokens = _sight.ends_in(given["attention_mask"], length)
    else:
        tokens = given["position_ids"].expand(batch, -1) + 1
    finished: Tensor = tokens // module.compress_rate
    return finished


def compressor(module: Any, given: Arguments) -> tuple[Tensor, Tensor, Tensor | None]:
    """The entries, `_finished`, and any selection. Its own code makes a mask for no queries."""
    states, own = given["hidden_states"], type(module).forward
    no_picks = states.new_empty((len(states), 0, 0), dtype=torch.int64)
    indexer, finished = getattr(module, "indexer", None), _finished(module, given)
    parts: dict[str, Any] = {"indexer": lambda *_, **__: no_picks}
    if "attention_mask" in given:
        entries, _ = own(WithParts(module, **parts), **given)
    else:
        parts["kv_proj"] = lambda _: module.kv_proj(states)
        parts["gate_proj"] = lambda _: module.gate_proj(states)
        shorter = {"hidden_states": states[:, :0], "position_ids": given["position_ids"][:, :1]}
        entries, _ = own(WithParts(module, **parts), **given | shorter)
        if states.shape[1] == 1:  # Then its own code hides no entry, whatever the position.
            finished = torch.full_like(finished, entries.shape[2])
    return entries, finished, None if indexer is None else indexer(**given)


@torch.no_grad()
def indexer(module: Any, given: Arguments) -> Tensor:
    q, k = queries_and_keys(module, given)
    weights = head_weights(module.scorer.weights_proj, given["hidden_states"])
    count = min(module.index_topk, k.shape[1])
    return indexer_topk(q, k, weights, count, causal=False, k_end=_finished(module, given))
