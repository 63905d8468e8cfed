"""Multi-head latent attention on the latents themselves, so that all heads share each gathered key.

The projection that would expand them is applied to the queries and the output instead.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, Linear, Module
from torch.nn.functional import pad

from foveate._machinery.recompute import recomputed
from foveate._ops.deepseek.calls import KEY_SIZE, LATENT_SIZE
from foveate._ops.deepseek.mla import sparse_mla
from foveate.hf._refusal import refusal
from foveate.hf._selection import Selection

# Projected queries and outputs are up to four times the size of the model's own. So more rows than
# this go in pieces, which the backward pass computes again.
ROWS_AT_ONCE = 2**19


def fit_the_kernels(layer: Any) -> bool:
    sizes = layer.kv_lora_rank, layer.kv_lora_rank + layer.qk_rope_head_dim
    return bool(sizes[1] <= LATENT_SIZE or sizes == (LATENT_SIZE, KEY_SIZE))


def unexpanded(latents: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    """A key and a value for the layer to hand on and to cache. The key holds both."""
    key = torch.cat([latents, rotary], 3)
    return key, key.detach()[..., :0]


def are_unexpanded(layer: Module, value: Tensor) -> bool:
    return value.shape[3] == 0 and hasattr(layer, "expand_kv")


def expanded(layer: Any, key: Tensor) -> Any:
    return type(layer).expand_kv(layer, *key.split([layer.kv_lora_rank, layer.qk_rope_head_dim], 3))


def attend(
    layer: Any, query: Tensor, key: Tensor, selection: Selection, scale: Any, sinks: Tensor | None
) -> Tensor:
    """`[B, L, H, Ev]`."""
    batch, heads, length, size = query.shape
    up = _expansion(layer, key).unflatten(0, (heads, -1))
    up_keys, up_values = up.split([layer.qk_nope_head_dim, layer.v_head_dim], 1)
    if rotary := layer.qk_rope_head_dim:  # Multiplying that part by 1 is quicker than joining it.
        up_keys = pad(up_keys, (0, rotary, 0, rotary))
        up_keys[:, -rotary:, -rotary:] = torch.eye(rotary, dtype=up.dtype, device=up.device)
    shared, selection = (key, up_keys, up_values), selection.in_place()
    scale = size**-0.5 if scale is None else scale
    step = max(1, ROWS_AT_ONCE // max(1, batch * heads))
    if length <= step:
        return _piece(query.transpose(1, 2), selection, scale, sinks, *shared)
    widened = [each.float() for each in shared]  # The pieces' gradients are summed in this dtype.
    pieces = []
    for number, part in enumerate(query.transpose(1, 2).split(step, 1)):
        rows = slice(number * step, (number + 1) * step)
        end = None if selection.end is None else selection.end[:, rows]
        selected = Selection(selection.indices[:, :, rows], selection.block_size, end)
        pieces.append(recomputed(_piece, part, selected, scale, sinks, *widened).contiguous())
    return torch.cat(pieces, 1)


def _expansion(layer: Any, key: Tensor) -> Tensor:
    """The projection's matrix. One with adapters, hooks or quantised weights is asked for it."""
    projection = layer.kv_b_proj
    has_hooks = projection._forward_hooks or projection._forward_pre_hooks
    if type(projection) is Linear and not has_hooks and "forward" not in vars(projection):
        return projection.weight
    if any(isinstance(m, Dropout) and m.training and m.p > 0 for m in projection.modules()):
        cause = "its `kv_b_proj` has dropout, and so is not one matrix"
        raise refusal(type(layer), cause, "set that dropout to 0")
    matrix: Tensor = projection(torch.eye(layer.kv_lora_rank, dtype=key.dtype, device=key.device))
    return matrix.T


def _piece(
    query: Tensor, selection: Selection, scale: float, sinks: Tensor | None, *shared: Tensor
) -> Tensor:
    key, up_keys, up_values = (each.to(query.dtype) for each in shared)
    projected, rank = torch.einsum("blhd,hdr->blhr", query, up_keys), up_values.shape[2]
    if rank == LATENT_SIZE:
        keys = selection.of_single_keys()
        out, _ = sparse_mla(
            projected, key.transpose(1, 2), keys.indices[:, 0].int(), scale, sinks=sinks,
            **keys.causality(),
        )  # fmt: skip
    else:
        value = key if rank == key.shape[3] else key[..., :rank]
        out = selection.attend(projected.transpose(1, 2), key, value, scale, sinks)
    return torch.einsum("blhr,hvr->blhv", out, up_values)
