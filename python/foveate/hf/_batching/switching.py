"""Keeps a model on Foveate in continuous batching.

Transformers would switch it to FlashAttention or refuse it, and has no hook to object. So a few of
its functions are wrapped, of which each version has only some. They act only on Foveate's models.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.generation.continuous_batching import continuous_api, initialization
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from foveate.hf._batching.attention import attend
from foveate.hf._refusal import refusal

# No mask function has this name, so a model builds no mask while it runs under it.
_PAGED = "foveate_paged"


@functools.cache
def install() -> None:
    # Compiled code may copy a cache that it writes through several views.
    reason = "Foveate writes the paged cache in place: compile with fullgraph=False"
    AttentionInterface.register(_PAGED, torch.compiler.disable(attend, reason=reason))
    _wrap(continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _switch)
    _wrap(continuous_api, "hook_cached_tensor_meta", _probe_without_pages)
    _wrap(PagedAttentionCache, "update", _leave_in_place)
    for name in ("ensure_decode_fast_path_is_available", "ensure_block_table_is_available"):
        _wrap(initialization, name, _allow_block_tables)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)


def _switch(original: Any, manager: Any, model: Any, *arguments: Any, **options: Any) -> None:
    config = model.config.get_text_config()
    if config._attn_implementation == "foveate":
        _check_layers(type(model), config)
        manager._original_attn_impl = _implementations(model.config)  # It sets these at the end.
        model.set_attn_implementation(_PAGED)
    elif config._attn_implementation != _PAGED:
        original(manager, model, *arguments, **options)


def _check_layers(owner: type, config: Any) -> None:
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    others = sorted(set(kinds) - {"attention", "full_attention", "sliding_attention"})
    if getattr(config, "kv_lora_rank", None):
        others.append("latent attention")
    if others:
        cause = f"continuous batching keeps no keys and values for its {others[0]} layers"
        raise refusal(owner, cause, "use `generate`")


def _implementations(config: Any) -> dict[str, str]:
    parts = {"": config} | {name: getattr(config, name) for name in config.sub_configs}
    return {name: part._attn_implementation for name, part in parts.items() if part is not None}


def _probe_without_pages(original: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    """An ordinary forward pass, from which Transformers learns the shapes of the keys."""
    if model.config.get_text_config()._attn_implementation != _PAGED:
        return original(model, *arguments, **options)
    model.set_attn_implementation("foveate")
    try:
        return original(model, *arguments, **options)
    finally:
        model.set_attn_implementation(_PAGED)


def _leave_in_place(
    original: Any, cache: Any, key_states: Any, value_states: Any, *arguments: Any, **options: Any
) -> Any:
    """Where the model itself calls `update`, that would copy all of its keys out of the cache."""
    if cache.config._attn_implementation != _PAGED:
        return original(cache, key_states, value_states, *arguments, **options)
    for_attention = options["kwargs"] if "kwargs" in options else arguments[-1]
    for_attention["cache"] = cache
    return key_states, value_states


def _allow_block_tables(original: Any, config: Any, *arguments: Any, **options: Any) -> None:
    """In a step of decoding they spare the host a list of every key's slot."""
    if config._attn_implementation != _PAGED:
        original(config, *arguments, **options)
