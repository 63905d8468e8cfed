"""The loss that trains a gate, and the softmax that keeps it from losing what underflows."""

import math

import torch
from torch import Tensor

from foveate._binding.tensors import check_tensor

# A logarithm's slope here leaves fp32 room for any loss scale.
_LEAST_SCORE = 2.0**-80


def scores_of(logits: Tensor, hidden: Tensor) -> Tensor:
    """The softmax over the blocks that are not hidden. It overwrites those logits.

    No gradient passes through a score of 0. So in training a score is at least _LEAST_SCORE, and
    its logarithm has the slope of the true one, however the scores are sliced or joined later.
    """
    logits.masked_fill_(hidden, -math.inf)
    if logits.requires_grad:
        logs = logits.log_softmax(-1, dtype=torch.float32).masked_fill(hidden, 0)
        values = logits.detach().softmax(-1, dtype=torch.float32).clamp(min=_LEAST_SCORE)
        scores = values.masked_fill_(hidden, 0) * (logs - logs.detach()).exp()
    else:
        scores = logits.softmax(-1, dtype=torch.float32)
    scores.foveate_logits = logits.detach()  # type: ignore[attr-defined]
    return scores


def distillation_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """The KL divergence from `targets` to a gate's `scores`, as a mean over the rows of blocks."""
    check_tensor(scores, "scores")
    check_tensor(targets, "targets")
    if scores.shape != targets.shape:
        raise ValueError(
            f"targets has shape {list(targets.shape)} but must have that of scores, "
            f"{list(scores.shape)}: give the gate and the targets the same block_size"
        )
    targets = targets.detach().float()
    # The floor keeps hidden blocks, where both are 0, out of the gradient.
    logs = scores.float().clamp(min=torch.finfo(torch.float32).tiny).log()
    if (logits := getattr(scores, "foveate_logits", None)) is not None:
        true = logits.log_softmax(-1, dtype=torch.float32)
        lost = (scores <= _LEAST_SCORE) & (true > -math.inf)
        logs = logs + (true - logs.detach()).where(lost, 0)
    return (torch.xlogy(targets, targets) - targets * logs).sum(-1).mean()
