"""Finds the modules to replace. They keep their classes and parameters, and get other methods."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel

from foveate.hf import _latents
from foveate.hf._accelerate import deepseek_v4, indexers, layers, minimax
from foveate.hf._accelerate.own_code import Arguments
from foveate.hf._code import mentions
from foveate.hf._refusal import refusal
from foveate.hf._selection import MASK_BUILDER, Selection

Replacement = Callable[[Any, Arguments], Any]

# For each class, its forms across the versions of Transformers, by a word of its code.
_SINGLE_KEYS: dict[str, Replacement] = {
    "select_indexer_tokens": indexers.single_keys,
    "update_indexer": indexers.single_keys_under_a_mask,
}
_MEAN_POOLS: dict[str, Replacement] = {
    "select_compression_indices": indexers.mean_pools,
    "nonzero": indexers.mean_pools_under_a_mask,
}
_INDEXERS: dict[str, dict[str, Replacement]] = {
    "AXK2Indexer": _SINGLE_KEYS,
    "DeepseekV32Indexer": _SINGLE_KEYS,
    "DeepseekV4Indexer": {
        "select_compression_indices": deepseek_v4.indexer,
        "store_compression_weights": deepseek_v4.indexer,
    },
    "Dots3NoteTextIndexer": _SINGLE_KEYS,
    "Glm5NextTextIndexer": {
        "select_compression_indices": indexers.gated_pools,
        "get_pooled_states": indexers.gated_pools_under_a_mask,
    },
    "GlmMoeDsaIndexer": _SINGLE_KEYS,
    "HYV4Indexer": _SINGLE_KEYS,
    "HYV4VLIndexer": _SINGLE_KEYS,
    "MiniMaxM3VLIndexer": {
        "select_topk_indices": minimax.blocks,
        "update_index": minimax.blocks_by_position,
    },
    "MistralLarge4TextIndexer": _SINGLE_KEYS,
    "Qwen4ExpTextQSAIndexer": _MEAN_POOLS,
    "Qwen4MoeTextQSAIndexer": _MEAN_POOLS,
    "Qwen4TextQSAIndexer": _MEAN_POOLS,
}


def install(model: Module) -> None:
    modules = list(model.modules()) if isinstance(model, Module) else []
    outermost = next((each for each in modules if isinstance(each, PreTrainedModel)), None)
    if outermost is None:
        raise TypeError(f"model is {type(model).__name__} but must be a model of Transformers")
    # All are found first, so that a refusal changes nothing.
    found = [(layer, *each) for layer in modules for each in _replacements(layer)]
    outermost.set_attn_implementation("foveate")
    if outermost.config._attn_implementation != "foveate":
        cause = "it cannot change its implementation"
        raise refusal(type(outermost), cause, 'load it with attn_implementation="foveate"')
    for each in found:
        _replace(*each)


def install_where_needed(model: Module) -> None:
    """After Transformers 5.17, MiniMax-M3's own code hands on its blocks without their padding."""
    for layer in model.modules():
        kind = type(getattr(layer, "indexer", None))
        if kind.__name__ == "MiniMaxM3VLIndexer" and _known_form(kind) is minimax.blocks:
            for each in _replacements(layer):
                _replace(layer, *each)


def _replace(layer: Module, module: Module, name: str, replacement: Replacement) -> None:
    _pass_selections(type(layer).__module__)
    names = tuple(inspect.signature(getattr(type(module), name)).parameters)[1:]
    method = functools.partial(_run, replacement, module, layer.config, name, names)
    # Accelerate's hooks have taken the place of `forward`, and call this.
    is_hooked = name == "forward" and "_old_forward" in vars(module)
    setattr(module, "_old_forward" if is_hooked else name, method)


def _replacements(layer: Any) -> Iterator[tuple[Module, str, Replacement]]:
    """If this is an attention layer that selects: each module, its method and what to run."""
    kind = type(layer)
    if kind.__name__ == "DeepseekV4Attention" and _is_built_in(kind):
        yield layer, "forward", deepseek_v4.attention
        if layer.compressor is not None:
            yield layer.compressor, "forward", deepseek_v4.compressor
        if (indexer := getattr(layer.compressor, "indexer", None)) is not None:
            yield indexer, "forward", _for_indexer(type(indexer))
    elif hasattr(layer, "indexer") and "Compressor" not in kind.__name__:
        if layer.indexer is not None:
            yield layer.indexer, "forward", _for_indexer(type(layer.indexer))
            yield layer, "forward", layers.attention
        elif "prev_topk_indices" not in inspect.signature(kind.forward).parameters:
            return
        if hasattr(layer, "expand_kv") and _latents.fit_the_kernels(layer):
            yield layer, "expand_kv", layers.expand_kv
        if hasattr(layer, MASK_BUILDER):
            yield layer, MASK_BUILDER, layers.selection_as_mask


def _is_built_in(kind: type) -> bool:
    """Code from a hub may reuse a name for another rule."""
    return kind.__module__.startswith("transformers.models.")


def _known_form(kind: type) -> Replacement | None:
    forms = _INDEXERS.get(kind.__name__, {}) if _is_built_in(kind) else {}
    return next((form for word, form in forms.items() if mentions(kind, word)), None)


def _for_indexer(kind: type) -> Replacement:
    if (form := _known_form(kind)) is not None:
        return form
    raise refusal(kind, "`accelerate` does not know how it selects", "only set the implementation")


def _run(
    replacement: Replacement, module: Module, config: Any, name: str, names: tuple[str, ...], /,
    *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    if config._attn_implementation != "foveate":
        return getattr(type(module), name)(module, *args, **kwargs)
    return replacement(module, dict(zip(names, args, strict=False)) | kwargs)


@functools.cache
def _pass_selections(file: str) -> None:
    """Later Transformers turn every selection into a mask. Any but Foveate's still is."""
    build = getattr(sys.modules[file], MASK_BUILDER, None)
    if build is None:
        return

    @functools.wraps(build)
    def passing(config: Any, topk_indices: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(topk_indices, Selection):
            return topk_indices
        return build(config, topk_indices, *args, **kwargs)

    setattr(sys.modules[file], MASK_BUILDER, passing)
