"""From a gate's scores to a block mask."""

import math

import torch
from torch import Tensor

from foveate._binding.arguments import check_axes, integer, real
from foveate._ops.deepseek import indexer


def causal_blocks(rows: int, columns: int, device: torch.device) -> Tensor:
    """The last block of queries is aligned with the last block of keys."""
    return torch.ones(rows, columns, dtype=torch.bool, device=device).tril(columns - rows)


@torch.no_grad()
def select_blocks(
    scores: Tensor, *, threshold: float | None = None, topk: int | None = None, dense_last: int = 0
) -> Tensor:
    """The bool mask for `block_sparse_attention(..., causal=True)`. It always has the diagonal.

    Args:
        scores: `[B, H, query blocks, key blocks]`, from an `AttentionGate`.
        threshold: Keep the causal blocks that score above this.
        topk: Or keep each row's best causal blocks. Ties go to the earlier block.
        dense_last: Keep every causal block of this many last rows.
    """
    check_axes(scores, "scores", "batch", "heads", "query blocks", "key blocks")
    if not scores.is_floating_point():
        raise TypeError(f"scores is {scores.dtype} but must be a floating dtype")
    rows, columns = scores.shape[2:]
    if rows > columns:
        raise ValueError(
            f"scores has shape {list(scores.shape)} but must have no more rows than columns"
        )
    dense_last = integer(dense_last, "dense_last", 0)
    causal = causal_blocks(rows, columns, scores.device)
    if threshold is not None and topk is None:
        threshold = real(threshold, "threshold")
        if threshold != threshold:
            raise ValueError("threshold is nan but must be a number")
        chosen = scores > threshold
    elif topk is not None and threshold is None:
        candidates = scores.float().where(causal, -math.inf)
        best = indexer.topk(candidates, min(integer(topk, "topk", 0), columns))
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best.long(), True)
    else:
        raise ValueError("select_blocks must be given one of threshold and topk")
    always = causal.triu(columns - rows)
    if dense_last > 0:
        always[max(rows - dense_last, 0) :] = True
    return chosen.logical_or_(always).logical_and_(causal)
