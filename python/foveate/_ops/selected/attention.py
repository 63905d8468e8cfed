"""`selected_attention` and `explain_selected`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate import _core
from foveate._machinery.autocast import copyable
from foveate._ops.flex.attention import flex_attention
from foveate._ops.flex.explain import Explanation, check_arch, explain
from foveate._ops.selected.dense import flex_arguments
from foveate._ops.selected.inputs import Inputs, checked_inputs
from foveate._ops.selected.operators import Call, attend
from foveate._tune import steered_context

_GRAIN, _LARGEST_SIZE = 8, 512  # Of the kernels' head sizes.


def selected_attention(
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
) -> Any:
    """Attention in which each query lists its own blocks of keys. Differentiable.

    Args:
        query: `[B, Hq, L, E]`.
        key: `[B or 1, Hkv, S, E]`, where `Hkv` divides `Hq`.
        value: `[B or 1, Hkv, S, Ev]`. If it is `key` itself, each row is read once.
        indices: int32 or int64 `[B or 1, 1 or Hkv or Hq, L, count]`. Order is free, a repeat counts
            once, and an entry that is negative or past the last block is skipped. None selects all.
        block_size: Entry `n` stands for the keys from `n * block_size` on.
        causal: A selected key `j` counts only if `(j + 1) * tokens_per_key - 1 <= position`.
        q_offset: Query `i` sits at position `q_offset + i`. A number, or an integer tensor `[B]` or
            `[B, L]`. It defaults to `S - L`, with the local keys' length for `S` if there are any.
        window: The keys at this many last positions count too, the query's own included.
        local: `(key, value)` for the window to read instead, under the same softmax.
        tokens_per_key: How many tokens each of `key`'s rows stands for.
        sinks: `[Hq]`. Adds `exp(sinks[h])` to each row's denominator.
        scale: Defaults to `E ** -0.5`.
        return_lse: Also return each row's log-sum-exp, in fp32 and without the sinks.

    Returns:
        `[B, Hq, L, Ev]`, or that and `lse`. A row without a key gives zeros, and `lse` -inf.
    """
    inputs = checked_inputs(
        query, key, value, indices, block_size=block_size, causal=causal, q_offset=q_offset,
        window=window, local=local, tokens_per_key=tokens_per_key, sinks=sinks, scale=scale,
    )  # fmt: skip
    if indices is None:
        return flex_attention(**flex_arguments(inputs), return_lse=return_lse)
    out, lse = attend(_call_of(inputs, indices))
    if out.shape[3] != value.shape[3]:
        out = out[..., : value.shape[3]].clone()
    return (out, lse) if return_lse else out


def explain_selected(
    *args: Any, arch: str | None = None, backward: bool = False, **kwargs: Any
) -> Explanation:
    """As `explain`, for `selected_attention`'s arguments. `route` says which kernels take them."""
    check_arch(arch)
    inputs = checked_inputs(*args, **kwargs)
    if inputs.indices is None:
        found = explain(**flex_arguments(inputs), arch=arch, backward=backward)
        return dataclasses.replace(found, route="dense")
    context, call = steered_context(inputs.query), _call_of(inputs, inputs.indices)
    return Explanation(**_core.explain_selected(context, call, arch or "", backward))


def _call_of(inputs: Inputs, indices: Tensor) -> Call:
    query, scale = _padded(inputs.query, "query"), inputs.scale
    if scale is None and query is not inputs.query:
        scale = inputs.query.shape[3] ** -0.5
    keys = [_padded(tensor, "key") for tensor in inputs.keys]
    values = [_padded(tensor, "value") for tensor in inputs.values]
    (local_key, *_), (value, local_value, *_) = [*keys[1:], None], [*values, None, None]
    return Call(
        query, keys[0], value, local_key, local_value, indices, inputs.offsets, inputs.sinks,
        inputs.block_size, inputs.causal, inputs.offset, inputs.window, inputs.tokens_per_key,
        scale,
    )  # fmt: skip


def _padded(tensor: Tensor, name: str) -> Tensor:
    """With zeros, which change no product."""
    size = tensor.shape[3]
    if size % _GRAIN == 0 or size > _LARGEST_SIZE:
        return tensor
    return torch.nn.functional.pad(copyable(tensor, name), (0, -size % _GRAIN))
