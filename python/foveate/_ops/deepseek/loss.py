"""The loss that trains the indexer."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.arguments import check_axes, real
from foveate._binding.tensors import check_tensor, readable
from foveate._machinery.autocast import autocast, copyable
from foveate._machinery.groups import group_named
from foveate._machinery.operator import BackwardOperator, Operator
from foveate._machinery.recompute import recomputed
from foveate._ops.deepseek import calls
from foveate._ops.deepseek.calls import GatherCall
from foveate._tune import launch

Three = tuple[Tensor, Tensor, Tensor]

# Against every key, queries go through in chunks: of this many pairs, but enough to fill a GPU.
_PAIRS_IN_CHUNK, _LEAST_IN_CHUNK = 1 << 23, 256


_INDEX = (
    "Tensor index_q, Tensor index_k, Tensor weights, Tensor indices, Tensor? offsets, "
    "bool causal, SymInt offset"
)
_BATCHED = "index_q", "index_k", "weights", "indices", "offsets"


class _LossCall(NamedTuple):
    index_q: Tensor
    index_k: Tensor
    weights: Tensor
    indices: Tensor
    causal: bool
    offset: int
    offsets: Tensor | None
    q: Any = None  # The backward pass needs none of these three.
    kv: Any = None
    scale: float | None = None

    def gather(self, q: Tensor, kv: Tensor, scale: float | None) -> GatherCall:
        return GatherCall(q, kv, self.indices, self.causal, self.offset, self.offsets, scale=scale)

    def index_and_weights(self) -> tuple[GatherCall, Tensor]:
        index_q = self.index_q
        weights = calls.check_saved(
            self.weights, "weights", index_q.shape[:3], index_q, torch.float32
        )
        return self.gather(index_q, readable(self.index_k, "index_k").unsqueeze(2), None), weights

    def slots(self) -> tuple[int, ...]:
        return *self.index_q.shape[:2], self.indices.shape[-1]


class _Score(Operator[_LossCall, tuple[Tensor, Tensor]]):
    """A slot that does not count has score -inf and target 0."""

    schema = (
        f"index_scores_and_targets({_INDEX}, Tensor q, Tensor kv, float? scale) -> (Tensor, Tensor)"
    )
    batched = *_BATCHED, "q", "kv"

    def run(self, call: _LossCall) -> tuple[Tensor, Tensor]:
        index, weights = call.index_and_weights()
        attention = call.gather(call.q, call.kv, call.scale)
        scores = weights.new_full((*call.q.shape[:2], call.indices.shape[-1]), -torch.inf)
        targets = torch.zeros_like(scores)
        addresses = [t.data_ptr() for t in (weights, scores, targets)]
        launch(
            lambda context: _core.index_scores_and_targets(context, index, attention, *addresses),
            call.q,
            (scores, targets),
            prefilled=True,
        )
        return scores, targets

    def empty(self, call: _LossCall) -> tuple[Tensor, Tensor]:
        return calls.floats(call.index_q, *call.slots()), calls.floats(call.index_q, *call.slots())

    def flops(self, call: _LossCall) -> int:
        flops: int = 2 * (call.index_q.numel() + call.q.numel()) * call.indices.shape[-1]
        return flops

    def saved(self, call: _LossCall) -> _LossCall:
        return call._replace(q=None, kv=None)

    def gradients(
        self, call: _LossCall, results: Sequence[Tensor], d_results: Any, trainable: Sequence[int]
    ) -> dict[str, Any]:
        d_index_q, d_index_k, d_weights = _differentiate(_BackwardCall(call, d_results[0]))
        return {"index_q": d_index_q, "index_k": d_index_k, "weights": d_weights}


class _BackwardCall(NamedTuple):
    call: _LossCall
    d_scores: Tensor


class _Differentiate(BackwardOperator[_BackwardCall, Three]):
    schema = f"index_scores_backward({_INDEX}, Tensor d_scores) -> (Tensor, Tensor, Tensor)"
    batched = *_BATCHED, "d_scores"

    def run(self, call: _BackwardCall) -> Three:
        (index, weights), like = call.call.index_and_weights(), call.call.index_q
        d_scores = calls.check_saved(
            call.d_scores, "the scores' gradient", call.call.slots(), like, torch.float32
        )
        gradients = self.empty(call)
        rest = [tensor.data_ptr() for tensor in (weights, d_scores, *gradients)]
        launch(lambda context: _core.index_scores_backward(context, index, *rest), like, gradients)
        return gradients

    def empty(self, call: _BackwardCall) -> Three:
        index_q, index_k, weights = call.call[:3]
        return (
            index_q.new_empty(index_q.shape),
            index_q.new_empty(index_k.shape),
            weights.new_empty(weights.shape),
        )

    def flops(self, call: _BackwardCall) -> int:
        return 6 * call.call.index_q.numel() * call.call.indices.shape[-1]


class _AverageCall(NamedTuple):
    targets: Tensor
    group: str


class _Average(Operator[_AverageCall, Tensor]):
    """Under vmap, PyTorch's own all-reduce is read before it has ended."""

    schema = "average_over_ranks(Tensor targets, str group) -> Tensor"
    differentiable = 0
    any_leading_axes = True

    def run(self, call: _AverageCall) -> Tensor:
        group, total = group_named(call.group), self.empty(call).copy_(call.targets)
        torch.distributed.all_reduce(total, group=group)
        return total.div_(group.size())

    def empty(self, call: _AverageCall) -> Tensor:
        return call.targets.new_empty(call.targets.shape)


_scores_and_targets, _differentiate = _Score(_LossCall), _Differentiate(_BackwardCall)
_average = _Average(_AverageCall)


def _divergences(group: Any, *fields: Any) -> Tensor:
    """Of a `_LossCall`. Checkpointing finds only the tensors among its own arguments."""
    scores, targets = _scores_and_targets(_LossCall(*fields))
    if group is not None:
        targets = _average(_AverageCall(targets, group.group_name))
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
            group, index_q, index_k, weights, indices, causal, offset, offsets, q, kv, scale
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
            fields = (
                own_index_q, index_k, own_weights, every_key, causal, offset + start, own_offsets,
                own_q, kv, scale,
            )  # fmt: skip
            parts.append(recomputed(_divergences, group, *fields))
            start += chunk
        losses = torch.cat(parts, 1)
    if reduction == "none":
        return losses
    return losses.sum() / (max(batches * queries, 1) if reduction == "mean" else 1)
