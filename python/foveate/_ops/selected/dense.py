"""Queries that select all keys. That is dense work, so it is a mask for `flex_attention`."""

from typing import Any

import torch
from torch import Tensor

from foveate._functions import MaskMod
from foveate._machinery.autocast import copyable
from foveate._ops.selected.inputs import Inputs

_FAR = 2**40  # As in the kernels: beyond any length, yet safe to add to.


def flex_arguments(inputs: Inputs) -> dict[str, Any]:
    """Any local keys follow the others."""
    key = _joined(inputs.keys, "key")
    return {
        "query": inputs.query,
        "key": key,
        "value": _joined(inputs.values, "value") if inputs.values else key,
        "scale": inputs.scale,
        "enable_gqa": True,
        "mask_mod": _mask_of(inputs),
        "sinks": inputs.sinks,
    }


def _joined(parts: list[Tensor], name: str) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([copyable(t, name) for t in parts], 2)


def _mask_of(inputs: Inputs) -> MaskMod | None:
    causal, window, tokens = inputs.causal, inputs.window, inputs.tokens_per_key
    keys, has_local, offsets = inputs.keys[0].shape[2], len(inputs.keys) > 1, inputs.offsets
    if not causal and not has_local:
        return None
    if inputs.offset is None:
        offset = inputs.keys[-1].shape[2] - inputs.query.shape[2]
    else:
        offset = max(-_FAR, min(inputs.offset, _FAR))

    def kept(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        if offsets is None:
            position = q + offset
        else:
            own = offsets[(b, q)[: offsets.dim()]] if offsets.dim() else offsets
            position = q + own.long().clamp(-_FAR, _FAR)
        seen = kv <= position if tokens == 1 else (kv + 1) * tokens - 1 <= position
        if not has_local:  # Then all that a window holds is seen already.
            return seen
        near = (kv >= keys) & (kv - keys <= position) & (kv - keys > position - window)
        return near | ((kv < keys) & seen if causal else kv < keys)

    return kept
