"""The loss that trains the indexer."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from foveate import _core
from foveate._binding.arguments import check_axes, real
from foveate._binding.tensors import Fields, check_tensor, readable
from foveate._machinery.autocast import autocast, copyable
from foveate._machinery.dispatch import (
    check_devices,
    count_flops,
    refuse_second_derivative,
    refuse_tangents,
)
from foveate._ops.deepseek import calls
from foveate._ops.deepseek.calls import Causality
from foveate._tune import launch

Three = tuple[Tensor, Tensor, Tensor]

# Against every key, queries go through in chunks: of this many pairs, but enough to fill a GPU.
_PAIRS_IN_CHUNK, _LEAST_IN_CHUNK = 1 << 23, 256


def _describe_index(
    index_q: Tensor, index_k: Tensor, weights: Tensor, indices: Tensor, causality: Causality
) -> tuple[Fields, Tensor]:
    weights = calls.check_saved(weights, "weights", index_q.shape[:3], index_q, torch.float32)
    rows = readable(index_k, "index_k").unsqueeze(2)
    return calls.describe_gather(index_q, rows, indices, causality), weights


@torch.library.custom_op("foveate::index_scores_and_targets", mutates_args=())
def _scores_and_targets(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    causal: bool,
    offset: int,
    q: Tensor,
    kv: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """A slot that does not count has score -inf and target 0."""
    causality = Causality(causal, offset, offsets)
    index, weights = _describe_index(index_q, index_k, weights, indices, causality)
    attention = calls.describe_gather(q, kv, indices, causality, scale=scale)
    scores = weights.new_full((*q.shape[:2], indices.shape[-1]), -torch.inf)
    targets = torch.zeros_like(scores)
    addresses = [t.data_ptr() for t in (weights, scores, targets)]
    launch(
        lambda context: _core.index_scores_and_targets(context, index, attention, *addresses),
        q,
        (scores, targets),
        prefilled=True,
    )
    return scores, targets


@_scores_and_targets.register_fake
def _(
    index_q: Tensor, index_k: Tensor, weights: Tensor, indices: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    check_devices(index_q, index_k, weights, indices, *rest)
    shape = *index_q.shape[:2], indices.shape[-1]
    return calls.floats(index_q, *shape), calls.floats(index_q, *shape)


def _empty_gradients(index_q: Tensor, index_k: Tensor, weights: Tensor, *_: Any) -> Three:
    return (
        index_q.new_empty(index_q.shape),
        index_q.new_empty(index_k.shape),
        weights.new_empty(weights.shape),
    )


@torch.library.custom_op("foveate::index_scores_backward", mutates_args=())
def _differentiate(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    causal: bool,
    offset: int,
    d_scores: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    causality, shape = Causality(causal, offset, offsets), (*index_q.shape[:2], indices.shape[-1])
    index, weights = _describe_index(index_q, index_k, weights, indices, causality)
    d_scores = calls.check_saved(d_scores, "the scores' gradient", shape, index_q, torch.float32)
    gradients = _empty_gradients(index_q, index_k, weights)
    addresses = tuple(t.data_ptr() for t in (d_scores, *gradients))
    rest = index, weights.data_ptr(), addresses
    launch(lambda context: _core.index_scores_backward(context, *rest), index_q, gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, causal, offset, _q, _kv, _scale = inputs
    ctx.save_for_backward(*tensors)
    ctx.numbers = causal, offset
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_scores: Tensor, _: Tensor) -> tuple[Any, ...]:
    return *_differentiate(*ctx.saved_tensors, *ctx.numbers, d_scores), *[None] * 7


def _index_flops(index_q: torch.Size, _k: Any, _weights: Any, indices: torch.Size, *_: Any) -> int:
    return 2 * math.prod(index_q) * indices[-1]


count_flops(_scores_and_targets, lambda *a: _index_flops(*a) + _index_flops(a[7], *a[1:]))
count_flops(_differentiate, lambda *a: 3 * _index_flops(*a))
refuse_tangents(_scores_and_targets, _differentiate)
_differentiate.register_fake(_empty_gradients)
_differentiate.register_autograd(refuse_second_derivative)
_scores_and_targets.register_autograd(_backward, setup_context=_save)


def _divergences(group: Any, *arguments: Any) -> Tensor:
    scores, targets = _scores_and_targets(*arguments)
    if group is not None:
        from torch.distributed import _functional_collectives as collectives

        targets = collectives.all_reduce(targets, "sum", group) / group.size()
    unused = scores == -torch.inf
    log_chances = scores.masked_fill(unused, torch.finfo(scores.dtype).min).log_softmax(-1)
    divergences: Tensor = (
        targets.xlogy(targets) - targets * log_chances.masked_fill(unused, 0)
    ).sum(-1)
    return divergences


def indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    indices: Tensor | None,
    q: Tensor,
    kv: Tensor,
    sm_scale: float | None = None,
    *,
    causal: bool = True,
    q_offset: int | Tensor = 0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    group: Any = None,
) -> Tensor:
    """`KL(p || softmax(index scores))` on the slots that count, where `p` is the attention weights
    averaged over the heads. Only the first three arguments get gradients.

    Args:
        index_q: `[B, S, Hi, Di]`.
        index_k: `[B, Skv, Di]`.
        weights: fp32 `[B, S, Hi]`.
        indices: int32 `[B, S, topk]`, or None for every key, as in the dense warm-up.
        q: `[B, S, H, D]`. This and the next four are as for `sparse_mla`.
        kv: `[B, Skv, 1, D]`.
        sm_scale: Defaults to `D ** -0.5`.
        causal: Skip an index greater than `q_offset + s`.
        q_offset: A number, or an integer tensor `[B]` or `[B, S]`.
        reduction: Over the queries. With "none" the result is `[B, S]`.
        group: A process group whose ranks hold equal shares of the heads of `q`.
    """
    check_axes(index_q, "index_q", "batch", "queries", "heads", "size")
    check_axes(index_k, "index_k", "batch", "keys", "size")
    check_axes(weights, "weights", "batch", "queries", "heads")
    check_axes(q, "q", "batch", "queries", "heads", "size")
    check_axes(kv, "kv", "batch", "keys", "1", "size")
    causal, offset, offsets = calls.causality_of(causal, q_offset)
    batches, queries = q.shape[:2]
    for name, tensor in (("index_q", index_q), ("weights", weights), ("q_offset", offsets)):
        if tensor is not None and tensor.shape[:2] != q.shape[: min(tensor.dim(), 2)]:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} but must start with {[batches, queries]}"
            )
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is {reduction!r} but must be "mean", "sum" or "none"')
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"group is {type(group).__name__} but must be a ProcessGroup")
    if torch._C._is_any_autocast_enabled():
        index_q, index_k = autocast(index_q, "index_q"), autocast(index_k, "index_k")
        q, kv, weights = autocast(q, "q"), autocast(kv, "kv"), copyable(weights, "weights").float()
    index_q, index_k = calls.pad_rows(index_q, index_k, "index_q", "index_k")
    q, kv, scale = q.detach(), kv.detach(), None if sm_scale is None else real(sm_scale, "sm_scale")

    if indices is not None:
        check_tensor(indices, "indices")
        losses = _divergences(
            group, index_q, index_k, weights, indices, offsets, causal, offset, q, kv, scale
        )
    else:
        keys = torch.arange(kv.shape[1], dtype=torch.int32, device=q.device)
        chunk = max(_PAIRS_IN_CHUNK // max(len(keys), 1), _LEAST_IN_CHUNK) // max(batches, 1) + 1
        # Any offset past the keys means the same, and a chunk's start can be added to this one.
        offset = min(offset, kv.shape[1])
        offsets = None if offsets is None else copyable(offsets, "q_offset").clamp(max=kv.shape[1])
        parts, start = [], 0
        for own_index_q, own_weights, own_q in zip(
            *[t.split(chunk, 1) for t in (index_q, weights, q)], strict=True
        ):
            own_offsets = offsets
            if offsets is not None:
                own_offsets = (
                    offsets[:, start : start + chunk] if offsets.dim() == 2 else offsets
                ) + start
            every_key = keys.expand(*own_q.shape[:2], -1)
            arguments = (
                own_index_q,
                index_k,
                own_weights,
                every_key,
                own_offsets,
                causal,
                offset + start,
                own_q,
                kv,
                scale,
            )
            parts.append(checkpoint(_divergences, group, *arguments, use_reentrant=False))
            start += chunk
        losses = torch.cat(parts, 1)
    if reduction == "none":
        return losses
    return losses.sum() / (max(batches * queries, 1) if reduction == "mean" else 1)
