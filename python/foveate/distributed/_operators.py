"""The operators of context parallelism. Their calls extend those of `flex_attention`'s."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from foveate._machinery.groups import group_named
from foveate._machinery.operator import BackwardOperator, Operator
from foveate._ops.flex import operators as flex
from foveate._ops.flex.call import BackwardCall, Call, Gradients, Results
from foveate.distributed import _passes
from foveate.distributed._shards import Shards

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, str functions, Tensor[] captured, SymInt[] integers, "
    "Tensor? sinks, float? scale, bool enable_gqa, str config, float dropout_p, Tensor? seed, "
    "Tensor? positions, str group"
)


class ShardCall(NamedTuple):
    call: Call
    positions: Tensor | None  # On any device.
    group: str


class _BackwardShardCall(NamedTuple):
    call: BackwardCall
    positions: Tensor | None
    group: str


class _Attend(Operator[ShardCall, Results]):
    """It never folds vmap's samples, since all ranks would have to decide alike."""

    schema = (
        f"context_parallel_attention({_ARGUMENTS}, bool max_scores) -> (Tensor, Tensor, Tensor)"
    )
    differentiable = saved_results = 2

    def run(self, call: ShardCall) -> Results:
        return _passes.attend(Shards(call.call._replace(with_lse=True), call.positions, call.group))

    def empty(self, call: ShardCall) -> Results:
        return flex.attend.empty(call.call)

    def check_devices(self, call: ShardCall) -> None:
        flex.attend.check_devices(call.call)

    def flops(self, call: ShardCall) -> int:
        """As if every rank held as many keys."""
        return flex.attend.flops(call.call) * dist.get_world_size(group_named(call.group))

    def gradients(
        self, call: ShardCall, results: Sequence[Tensor], d_results: Any, trainable: Sequence[int]
    ) -> dict[str, Any]:
        (out, lse), (d_out, d_lse) = results, d_results
        return flex.gradients_by(
            lambda own: _differentiate(_BackwardShardCall(own, call.positions, call.group)),
            BackwardCall(call.call, out, lse, d_out, d_lse, trainable),
        )


class _Differentiate(BackwardOperator[_BackwardShardCall, Gradients]):
    schema = (
        "context_parallel_attention_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, "
        f"int[] trainable, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )

    def run(self, call: _BackwardShardCall) -> Gradients:
        backward = call.call
        return _passes.differentiate(Shards(backward.call, call.positions, call.group), backward)

    def empty(self, call: _BackwardShardCall) -> Gradients:
        return flex.differentiate.empty(call.call)

    def check_devices(self, call: _BackwardShardCall) -> None:
        flex.differentiate.check_devices(call.call)

    def flops(self, call: _BackwardShardCall) -> int:
        return flex.differentiate.flops(call.call) * dist.get_world_size(group_named(call.group))


attend_across, _differentiate = _Attend(ShardCall), _Differentiate(_BackwardShardCall)
