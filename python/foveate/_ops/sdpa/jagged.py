"""`scaled_dot_product_attention` on jagged nested tensors, through their values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveate._binding.arguments import check_device
from foveate._machinery.requirements import unless_faulty
from foveate._ops.varlen.attention import attend_packed, check_rows
from foveate._ops.varlen.packing import Packing, Tokens, tokens_of
from foveate.masks import causal

_FAULT = (
    "the sequences of a jagged query, key or value must lie in order and not overlap, "
    "and tensors that share their tokens must be jagged alike"
)


def is_jagged(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.jagged


def attend_jagged(
    attend_dense: Callable[..., Tensor],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None,
    is_causal: bool,
    enable_gqa: bool,
    options: dict[str, Any],
) -> Tensor:
    _check(query, key, value, attn_mask, enable_gqa)
    axis, values = query._ragged_idx, [tensor.values() for tensor in (query, key, value)]
    is_shared = query.shape[axis] == key.shape[axis]
    faults = _misplaced(query) if is_shared else _misplaced(query) | _misplaced(key)
    if value.shape[axis] != key.shape[axis]:
        faults = faults | _differences(key, value)
    if axis < query.dim() - 2 and not is_shared:
        faults = faults | _differences(query, key)

    def attend(offsets: Tensor) -> Tensor:
        if axis < query.dim() - 2:  # Only the number of sequences varies.
            return attend_dense(*values, is_causal=is_causal, enable_gqa=enable_gqa, **options)
        q, k, v = (t.unsqueeze(1) if axis == 1 else t.transpose(0, 1) for t in values)
        check_rows(q, k, v)
        queries = _tokens(offsets, query, q)
        keys = queries if is_shared and k.shape[0] == q.shape[0] else _tokens(key.offsets(), key, k)
        packing = Packing(queries, keys, aligns_ends=False)
        out: Tensor = attend_packed(q, k, v, packing, causal if is_causal else None, **options)
        return out.squeeze(1) if axis == 1 else out.transpose(0, 1)

    out = unless_faulty(attend, query.offsets(), faults, _FAULT)
    bounds = query._maybe_min_seqlen, query._maybe_max_seqlen
    return torch.nested.nested_tensor_from_jagged(
        out, query.offsets(), query.lengths(), axis, *bounds
    )


def _lengths(nested: Any) -> Tensor:
    lengths: Tensor | None = nested.lengths()
    return nested.offsets().diff() if lengths is None else lengths


def _misplaced(nested: Any) -> Tensor:
    lengths, room = nested.lengths(), nested.offsets().diff()
    faults: Tensor = room < 0 if lengths is None else (lengths < 0) | (room < lengths)
    return faults


def _differences(one: Any, other: Any) -> Tensor:
    starts_differ: Tensor = one.offsets()[:-1] != other.offsets()[:-1]
    return starts_differ | (_lengths(one) != _lengths(other))


def _tokens(offsets: Tensor, nested: Any, rows: Tensor) -> Tokens:
    positions = torch.arange(rows.shape[0], dtype=offsets.dtype, device=rows.device)
    return tokens_of(offsets, positions, _lengths(nested))


def _check(query: Any, key: Any, value: Any, attn_mask: Tensor | None, enable_gqa: bool) -> None:
    if attn_mask is not None:
        raise ValueError("attn_mask is given, but must be None for jagged tensors")
    axis = query._ragged_idx
    if not (query.dim() > 2 and axis == 1) and not (query.dim() == 4 and axis == 2):
        raise ValueError(
            f"query has shape {list(query.shape)} but must be [batch, heads, jagged, head size], "
            "or [batch, jagged, ..., head size]"
        )
    for name, tensor in (("key", key), ("value", value)):
        if not is_jagged(tensor):
            raise TypeError(f"{name} is not a jagged torch.Tensor but must be one, like query")
        check_device(tensor, name, query)
        is_alike = tensor.dim() == query.dim() and tensor._ragged_idx == axis
        if not is_alike or tensor.shape[0] != query.shape[0]:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} but must have the batch size, the rank and "
                f"the jagged axis of query's, {list(query.shape)}"
            )
    if axis == 2 and not enable_gqa and key.shape[1] != query.shape[1] and key.shape[1] != 1:
        raise ValueError(
            f"key has shape {list(key.shape)} but must have query's {query.shape[1]} heads. "
            "For grouped heads, pass enable_gqa=True"
        )
