"""`context_parallel_attention`."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest

from foveate._binding.arguments import check_axes
from foveate._functions import MaskMod, ScoreMod
from foveate._ops.flex.attention import as_requested, checked_call, seeded
from foveate.distributed._operators import ShardCall, attend_across


def context_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    group: "dist.ProcessGroup | None" = None,
    positions: Tensor | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    sinks: Tensor | None = None,
    dropout_p: float = 0,
    return_lse: bool = False,
    return_aux: AuxRequest | None = None,
    kernel_options: Mapping[str, Any] | None = None,
) -> Any:
    """`flex_attention` of this rank's queries on the keys of all ranks, which all call it.

    Args:
        query: `[B, Hq, L, E]`, this rank's tokens. `L` may differ among the ranks.
        key: `[B or 1, Hkv, L, E]`, of the same tokens.
        value: `[B or 1, Hkv, L, Ev]`.
        mask_mod: It sees positions in the whole sequence, as does `score_mod`.
        group: The ranks that share the sequence. All, by default.
        positions: `[L]`, where each token is in the sequence. By default each rank's tokens follow
            those of the rank before.

    Returns:
        What `flex_attention` does, for this rank's queries. The gradients of `sinks` and of
        captured tensors are this rank's share, like those of any other parameter.
    """
    call = checked_call(
        query, key, value, score_mod, None, scale, enable_gqa, return_lse, kernel_options,
        return_aux=return_aux, mask_mod=mask_mod, sinks=sinks, dropout_p=dropout_p,
    )  # fmt: skip
    if key.shape[2] != query.shape[2]:
        raise ValueError(
            f"key has {key.shape[2]} tokens but must have those of query, {query.shape[2]}"
        )
    if positions is not None:
        _check_positions(positions, query)
    if not dist.is_initialized():
        raise ValueError("torch.distributed.init_process_group must be called first")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r} but must be a ProcessGroup that this rank is in")
    name = "" if group is None else group.group_name
    results = attend_across(ShardCall(seeded(call), positions, name))
    return as_requested(results, return_lse, return_aux)


def _check_positions(positions: Tensor, query: Tensor) -> None:
    check_axes(positions, "positions", "length")
    if positions.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"positions is {positions.dtype} but must be torch.int32 or torch.int64")
    if positions.is_meta and not query.is_meta:
        raise ValueError(f"positions is on meta but must be on the CPU or on {query.device}")
    if positions.shape[0] != query.shape[2]:
        raise ValueError(
            f"positions has {positions.shape[0]} tokens but must have query's, {query.shape[2]}"
        )
