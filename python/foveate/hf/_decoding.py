"""The short way for a plain step of decoding, which is bound by the host.

Between two layers the model's own code empties the processor's caches, so every call counts.
"""

from typing import Any

from torch import Tensor

from foveate._ops.flex.attention import checked_call
from foveate._tune import attend_directly
from foveate.hf._keywords import IDLE_IN_DECODING
from foveate.hf._mask import Window


def decode(
    query: Tensor, key: Tensor, value: Tensor, window: Window, scale: Any, options: dict[str, Any]
) -> Tensor | None:
    """One query's attention under nothing but its mask. None if the call needs the general way."""
    rule = window.rule
    batch, rows, _ = rule.shape
    if rows != 1 or window.rows != 1 or rule.dense is not None:
        return None
    sizes, key_sizes = query.shape, key.shape
    is_plain = (
        len(sizes) == len(key_sizes) == 4
        and sizes[0] == key_sizes[0] == batch
        and sizes[2] == 1
        and key_sizes[2] == window.columns
        and query.dtype is key.dtype is value.dtype
        and IDLE_IN_DECODING.issuperset(options)
    )
    if not is_plain:
        return None
    call = checked_call(query, key, value, None, None, scale, True, mask_mod=window.function())
    return attend_directly(call, True)
