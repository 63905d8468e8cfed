"""The operators of the indexer's loss. Each gives a sum over the heads for every slot."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import readable
from foveate._machinery.groups import group_named
from foveate._machinery.operator import BackwardOperator, Operator
from foveate._ops.deepseek import calls
from foveate._ops.deepseek.calls import GatherCall
from foveate._tune import launch

Three = tuple[Tensor, Tensor, Tensor]

_INDEX = (
    "Tensor index_q, Tensor index_k, Tensor weights, Tensor indices, Tensor? offsets, "
    "bool causal, SymInt offset"
)
_BATCHED = "index_q", "index_k", "weights", "indices", "offsets"


class SlotCall(NamedTuple):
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
    rectifies: bool = True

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


class _ScoreAndWeigh(Operator[SlotCall, tuple[Tensor, Tensor]]):
    """A slot that does not count has score -inf and target 0."""

    schema = (
        f"index_scores_and_targets({_INDEX}, Tensor q, Tensor kv, float? scale) -> (Tensor, Tensor)"
    )
    batched = *_BATCHED, "q", "kv"

    def run(self, call: SlotCall) -> tuple[Tensor, Tensor]:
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

    def empty(self, call: SlotCall) -> tuple[Tensor, Tensor]:
        return calls.floats(call.index_q, *call.slots()), calls.floats(call.index_q, *call.slots())

    def flops(self, call: SlotCall) -> int:
        flops: int = 2 * (call.index_q.numel() + call.q.numel()) * call.indices.shape[-1]
        return flops

    def saved(self, call: SlotCall) -> SlotCall:
        return call._replace(q=None, kv=None)

    def gradients(
        self, call: SlotCall, results: Sequence[Tensor], d_results: Any, trainable: Sequence[int]
    ) -> dict[str, Any]:
        return _gradients(call, d_results[0])


class _Score(Operator[SlotCall, Tensor]):
    """The scores alone."""

    schema = f"index_scores({_INDEX}, bool rectifies) -> Tensor"
    batched = _BATCHED

    def run(self, call: SlotCall) -> Tensor:
        index, weights = call.index_and_weights()
        scores = self.empty(call).fill_(-torch.inf)
        rest = weights.data_ptr(), scores.data_ptr(), call.rectifies
        run = lambda context: _core.index_scores(context, index, *rest)
        launch(run, call.index_q, [scores], prefilled=True)
        return scores

    def empty(self, call: SlotCall) -> Tensor:
        return calls.floats(call.index_q, *call.slots())

    def flops(self, call: SlotCall) -> int:
        return 2 * call.index_q.numel() * call.indices.shape[-1]

    def gradients(
        self, call: SlotCall, results: Sequence[Tensor], d_results: Any, trainable: Sequence[int]
    ) -> dict[str, Any]:
        return _gradients(call, d_results[0])


class WeightsCall(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    causal: bool
    offset: int
    offsets: Tensor | None
    scale: float | None
    lse: Tensor | None


class _Weigh(Operator[WeightsCall, Tensor]):
    """The targets alone."""

    schema = (
        "mean_attention_weights(Tensor q, Tensor kv, Tensor indices, bool causal, SymInt offset, "
        "Tensor? offsets, float? scale, Tensor? lse) -> Tensor"
    )
    differentiable = 0
    batched = "q", "kv", "indices", "offsets", "lse"

    def run(self, call: WeightsCall) -> Tensor:
        attention, q, lse = GatherCall(*call[:6], scale=call.scale), call.q, call.lse
        if lse is not None:
            lse = calls.check_saved(lse, "lse", q.shape[:3], q, torch.float32)
        targets = self.empty(call).zero_()
        rest = calls.address_of(lse), targets.data_ptr()
        run = lambda context: _core.mean_attention_weights(context, attention, *rest)
        launch(run, q, [targets], prefilled=True)
        return targets

    def empty(self, call: WeightsCall) -> Tensor:
        return calls.floats(call.q, *call.q.shape[:2], call.indices.shape[-1])

    def flops(self, call: WeightsCall) -> int:
        return 2 * call.q.numel() * call.indices.shape[-1]


class _BackwardCall(NamedTuple):
    call: SlotCall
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
        rectifies = call.call.rectifies
        run = lambda context: _core.index_scores_backward(context, index, *rest, rectifies)
        launch(run, like, gradients)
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


class _DifferentiateLinear(_Differentiate):
    schema = (
        f"linear_index_scores_backward({_INDEX}, Tensor d_scores, bool rectifies) "
        "-> (Tensor, Tensor, Tensor)"
    )


def _gradients(call: SlotCall, d_scores: Tensor) -> dict[str, Any]:
    differentiate = _differentiate if call.rectifies else _differentiate_linear
    d_index_q, d_index_k, d_weights = differentiate(_BackwardCall(call, d_scores))
    return {"index_q": d_index_q, "index_k": d_index_k, "weights": d_weights}


class AverageCall(NamedTuple):
    targets: Tensor
    group: str


class _Average(Operator[AverageCall, Tensor]):
    """Under vmap, PyTorch's own all-reduce is read before it has ended."""

    schema = "average_over_ranks(Tensor targets, str group) -> Tensor"
    differentiable = 0
    any_leading_axes = True

    def run(self, call: AverageCall) -> Tensor:
        group, total = group_named(call.group), self.empty(call).copy_(call.targets)
        torch.distributed.all_reduce(total, group=group)
        return total.div_(group.size())

    def empty(self, call: AverageCall) -> Tensor:
        return call.targets.new_empty(call.targets.shape)


scores_and_targets, scores_of = _ScoreAndWeigh(SlotCall), _Score(SlotCall)
targets_of, average_over_ranks = _Weigh(WeightsCall), _Average(AverageCall)
_differentiate = _Differentiate(_BackwardCall)
_differentiate_linear = _DifferentiateLinear(_BackwardCall)
