"""A layer's part of Transformers' paged cache, which later versions arrange anew."""

from typing import Any, NamedTuple

from torch import Tensor

from foveate.hf._refusal import refusal


class LayerCache(NamedTuple):
    keys: Tensor  # [pages, page_size, heads, size]
    values: Tensor
    group: int  # The layers of a group have their tokens in the same slots.
    leads_group: bool
    window: int | None  # With one, the cache is a ring of that many slots for each request.


def layer_cache(owner: type, cache: Any, layer: int) -> LayerCache:
    if hasattr(cache, "layer_to_allocator"):
        allocator = cache.layer_to_allocator.get(layer)
        if not hasattr(allocator, "_kv_page_views"):
            raise refusal(owner, "continuous batching keeps no keys and values for it")
        keys, values = allocator._kv_page_views[layer]
        group, place = allocator.index, allocator.layer_indices.index(layer)
    else:
        group, place = cache.layer_index_to_group_indices[layer]
        allocator = cache.group_cache_managers[group]
        keys = cache.key_cache[place].unflatten(0, (-1, cache.block_size))
        values = cache.value_cache[place].unflatten(0, (-1, cache.block_size))
    return LayerCache(keys, values, group, place == 0, getattr(allocator, "sliding_window", None))
