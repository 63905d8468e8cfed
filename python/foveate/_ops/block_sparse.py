"""`block_sparse_attention`: a mask function that reads the table, planned like any other."""

from typing import Any

from torch import Tensor

from foveate._binding.arguments import block_size_of, check_axes, check_device, check_heads
from foveate._functions import MaskMod, ScoreMod
from foveate._ops.flex.attention import flex_attention


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_mask: Tensor,
    *,
    block_size: int | tuple[int, int] = 64,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    precision: str | None = None,
) -> Any:
    """Attention over the blocks that a tensor keeps. The host never reads that tensor.

    Args:
        query: `[B, Hq, L, E]`.
        key: `[B or 1, Hkv, S, E]`, where `Hkv` divides `Hq`.
        value: `[B or 1, Hkv, S, Ev]`.
        block_mask: Bool or integer `[B or 1, Hq or Hkv or 1, ceil(L / size), ceil(S / size)]`,
            nonzero to keep.
        block_size: One size, or those of the queries and the keys.
        causal: Also hide later keys. The last query is aligned with the last key.
        scale: Defaults to `E ** -0.5`.
        return_lse: Also return each row's log-sum-exp.
        score_mod: As in `flex_attention`.
        mask_mod: Narrows the kept blocks further.
        precision: As in `flex_attention`.

    Returns:
        `[B, Hq, L, Ev]`, or that and `lse`. A row that keeps no key gives zeros, and `lse` -inf.
    """
    check_heads(query=query, key=key, value=value)
    rows, columns = block_size_of(block_size, "block_size")
    _check_table(block_mask, query, key, rows, columns)
    if mask_mod is not None and not callable(mask_mod):
        raise TypeError(f"mask_mod is {type(mask_mod).__name__} but must be a function")
    batches, heads = block_mask.shape[:2]
    group = query.shape[1] // heads if heads > 1 else 1
    lead = key.shape[2] - query.shape[2]

    def kept(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        # The clamps let an axis of size 1 serve every index, with the same kernel.
        shared = b.clamp(max=batches - 1), (h // group).clamp(max=heads - 1)
        keep = block_mask[shared[0], shared[1], q // rows, kv // columns] != 0
        if causal:
            keep = keep & (kv <= q + lead)
        return keep if mask_mod is None else keep & mask_mod(b, h, q, kv)

    return flex_attention(
        query,
        key,
        value,
        score_mod,
        None,
        scale,
        True,
        return_lse,
        mask_mod=kept,
        precision=precision,
    )


def _check_table(table: Tensor, query: Tensor, key: Tensor, rows: int, columns: int) -> None:
    check_axes(table, "block_mask", "batch", "heads", "query blocks", "key blocks")
    if table.is_floating_point() or table.is_complex():
        raise TypeError(f"block_mask is {table.dtype} but must be torch.bool or an integer dtype")
    check_device(table, "block_mask", query)
    batches, heads, queries = query.shape[:3]
    key_heads, keys = key.shape[1:3]
    blocks = (queries + rows - 1) // rows, (keys + columns - 1) // columns
    own_batches, own_heads = table.shape[:2]
    if not (
        (own_batches == 1 or own_batches == batches)
        and (own_heads == 1 or own_heads == heads or 0 < own_heads == key_heads <= heads)
        and table.shape[2] == blocks[0]
        and table.shape[3] == blocks[1]
    ):
        raise ValueError(
            f"block_mask has shape {list(table.shape)} but must have shape "
            f"[{batches} or 1, {heads} or {key_heads} or 1, {blocks[0]}, {blocks[1]}] "
            f"for blocks of {rows} x {columns}"
        )
