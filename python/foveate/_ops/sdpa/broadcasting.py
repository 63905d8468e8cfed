"""From any leading axes to a batch and heads. The heads are the last of those axes."""

import math
from typing import Any

import torch
from torch import Tensor

from foveate._binding.tensors import check_tensor
from foveate._functions import MaskMod
from foveate._machinery.dispatch import is_observed


def leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> list[int]:
    """Those of the output."""
    leading: list[int] = []
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(tensor, name)
        if tensor.dim() < 2:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} but must have at least 2 axes: "
                "[..., length, head size]"
            )
        own = list(tensor.shape[:-2])
        if enable_gqa and own and name != "query" and query.dim() > 2 and own[-1] != leading[-1]:
            if own[-1] == 0 or leading[-1] % own[-1] != 0:
                raise ValueError(
                    f"query has shape {list(query.shape)} "
                    f"but its heads must be divisible by {name}'s {own[-1]}"
                )
            own[-1] = 1
        before, rank = leading, max(len(leading), len(own))
        sizes = list(zip(_with_rank(before, rank), _with_rank(own, rank), strict=True))
        if any(old != new and old != 1 and new != 1 for old, new in sizes):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} but its leading axes must broadcast with "
                f"{before}. For grouped heads, pass enable_gqa=True"
            )
        leading = [new if old == 1 else old for old, new in sizes]
    return leading


def _with_rank(sizes: Any, rank: int) -> list[int]:
    return [*[1] * (rank - len(sizes)), *sizes]


def as_heads(
    query: Tensor, key: Tensor, value: Tensor, leading: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """As `flex_attention` takes them. They are views where their strides allow."""
    *batch, heads = _with_rank(leading, max(len(leading), 2))
    key, value = _with_equal_heads(_lifted(key, batch), _lifted(value, batch), heads)

    def folded(tensor: Tensor, heads: int) -> Tensor:
        sizes = *batch, heads, *tensor.shape[-2:]
        tensor = tensor if tensor.shape == sizes else tensor.expand(sizes)
        return tensor.flatten(0, -4)

    def shared(tensor: Tensor) -> Tensor:
        is_shared = math.prod(tensor.shape[:-3]) == 1
        return tensor.flatten(0, -4) if is_shared else folded(tensor, tensor.shape[-3])

    return folded(_lifted(query, batch), heads), shared(key), shared(value)


def _lifted(tensor: Tensor, batch: Any) -> Tensor:
    missing = len(batch) + 3 - tensor.dim()
    return tensor[(None,) * missing] if missing > 0 else tensor


def _with_equal_heads(key: Tensor, value: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    counts = key.shape[-3], value.shape[-3]
    if counts[0] == counts[1]:
        return key, value
    common = counts[0] * counts[1] if counts[0] == 1 or counts[1] == 1 else heads

    def repeated(tensor: Tensor) -> Tensor:
        *batch, own, length, size = tensor.shape
        groups = tensor.unsqueeze(-3).expand(*batch, own, common // max(own, 1), length, size)
        return groups.flatten(-4, -3)

    return repeated(key), repeated(value)


def reader_of(mask: Tensor, pairs: tuple[int, ...]) -> MaskMod:
    """`(b, h, q, kv)` to the entry of a mask that broadcasts to `pairs`, and is not expanded."""
    sizes = list(mask.shape)
    if len(sizes) > len(pairs) or any(
        size != 1 and size != wanted for size, wanted in zip(sizes[::-1], pairs[::-1], strict=False)
    ):
        raise ValueError(f"attn_mask has shape {sizes} but must broadcast to {list(pairs)}")
    rows = None
    if len(pairs) > 4 and len(sizes) > 3:
        mask, rows = _with_one_batch_axis(mask, pairs[:-3])
    elif not sizes:
        mask = mask.unsqueeze(0)
    entry_at, last_row = entries_of(mask), mask.shape[0] - 1
    if rows is None:
        return entry_at
    # The clamp spares the search for a bad index.
    return lambda b, h, q, kv: entry_at(rows[b].clamp(0, last_row), h, q, kv)


def entries_of(tensor: Tensor) -> MaskMod:
    """For one to four axes, the last of `(b, h, q, kv)`. One of size 1 serves every index."""
    varies = [bool(size != 1) for size in tensor.shape]

    def entry_at(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        positions = (b, h, q, kv)[-len(varies) :]
        return tensor[tuple(at if own else 0 for at, own in zip(positions, varies, strict=True))]

    return entry_at


def _with_one_batch_axis(mask: Tensor, batch: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
    """And its row for each `b`, unless it has one row or all."""
    mask = _lifted(mask, batch)
    # Flattening would copy what the caller has expanded. A traced program may get other strides.
    if not is_observed(mask):
        strides = mask.stride()[: len(batch)]
        mask = mask[tuple(slice(1) if stride == 0 else slice(None) for stride in strides)]
    own, mask = mask.shape[:-3], mask.flatten(0, -4)
    if mask.shape[0] == 1 or mask.shape[0] == math.prod(batch):
        return mask, None
    rows = torch.arange(mask.shape[0], dtype=torch.int32, device=mask.device)
    return mask, rows.view(own).expand(batch).flatten()
