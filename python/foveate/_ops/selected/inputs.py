"""`selected_attention`'s arguments: their checks, and the form that its two ways start from."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveate._binding.arguments import check_device, check_heads, check_optional, integer, real
from foveate._binding.tensors import check_tensor
from foveate._machinery.autocast import autocast

_LONGEST = 2**31 - 1
_NAMES = "key", "value", "local's key", "local's value"


class Inputs(NamedTuple):
    query: Tensor
    keys: list[Tensor]  # The selected ones, and then any local ones. All have one batch size.
    values: list[Tensor]  # The same, or none if they are the keys.
    indices: Tensor | None
    offsets: Tensor | None
    sinks: Tensor | None
    block_size: int
    causal: bool
    offset: int | None
    window: int
    tokens_per_key: int
    scale: float | None


def checked_inputs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Tensor | None,
    *,
    block_size: int = 1,
    causal: bool = True,
    q_offset: int | Tensor | None = None,
    window: int = 0,
    local: Sequence[Tensor] | None = None,
    tokens_per_key: int = 1,
    sinks: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Inputs:
    if local is not None and (not isinstance(local, (tuple, list)) or len(local) != 2):
        raise TypeError(f"local is {type(local).__name__} but must be a pair: (key, value)")
    tensors = [key, value, *(local or ())]
    check_heads(query=query, **dict(zip(_NAMES, tensors, strict=False)))
    check_optional(indices=indices, sinks=sinks)
    block_size = integer(block_size, "block_size", 1, _LONGEST)
    window = integer(window, "window", 0, _LONGEST)
    tokens_per_key = integer(tokens_per_key, "tokens_per_key", 1, _LONGEST)
    if local is None and window > 0 and tokens_per_key > 1:
        raise ValueError(
            f"tokens_per_key is {tokens_per_key} but must be 1 for a window without local keys: "
            "pass local"
        )
    offset, offsets = None, None
    if isinstance(q_offset, Tensor):
        offsets = _checked_offsets(q_offset, query)
    elif q_offset is not None:
        offset = integer(q_offset, "q_offset")

    _check_shapes(query, tensors)
    keys_are_values = value is key and (local is None or local[1] is local[0])
    named = list(zip(tensors, _NAMES, strict=False))[:: 2 if keys_are_values else 1]
    if torch._C._is_any_autocast_enabled():
        query, named = autocast(query, "query"), [(autocast(t, name), name) for t, name in named]
    for tensor, name in named:
        if tensor.dtype != query.dtype:
            raise TypeError(f"{name} is {tensor.dtype} but must be {query.dtype}, like query")
    tensors = [tensor for tensor, _ in named]
    if any(tensor.shape[0] != key.shape[0] for tensor in tensors):
        tensors = [tensor.expand(query.shape[0], -1, -1, -1) for tensor in tensors]
    keys, values = (tensors, []) if keys_are_values else (tensors[::2], tensors[1::2])
    return Inputs(
        query, keys, values, indices, offsets, sinks, block_size, bool(causal), offset, window,
        tokens_per_key, None if scale is None else real(scale, "scale"),
    )  # fmt: skip


def _check_shapes(query: Tensor, tensors: list[Tensor]) -> None:
    """Before any is padded, expanded or joined, after which an error would show other shapes."""
    for place, (tensor, name) in enumerate(zip(tensors, _NAMES, strict=False)):
        check_device(tensor, name, query)
        heads, length = tensors[0].shape[1], tensors[place - place % 2].shape[2]
        size = (tensors[1] if place % 2 else query).shape[3]
        batches = tensor.shape[0]
        if (batches != 1 and batches != query.shape[0]) or tensor.shape[1:] != (
            heads,
            length,
            size,
        ):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} but must have shape "
                f"[1 or {query.shape[0]}, {heads}, {length}, {size}]"
            )


def _checked_offsets(offsets: Tensor, query: Tensor) -> Tensor:
    check_tensor(offsets, "q_offset")
    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"q_offset is {offsets.dtype} but must be torch.int32 or torch.int64")
    check_device(offsets, "q_offset", query)
    batches, queries = query.shape[0], query.shape[2]
    if offsets.shape != (batches, queries)[: offsets.dim()]:
        raise ValueError(
            f"q_offset has shape {list(offsets.shape)} but must have shape [{batches}] or "
            f"[{batches}, {queries}]"
        )
    return offsets
