"""The operators of context parallelism. Their arguments extend those of `flex_attention`'s."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foveate._functions.serialize import pack
from foveate._machinery import autograd as _autograd
from foveate._machinery.dispatch import count_flops
from foveate._ops.flex import call as _launch
from foveate._ops.flex.attention import record, seeded
from foveate._ops.flex.call import Gradients, Results
from foveate._ops.flex.operators import backward_flops, fake_results, forward_flops, unpacked
from foveate.distributed import _passes
from foveate.distributed._shards import Shards, group_named

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, str functions, Tensor[] captured, SymInt[] integers, "
    "Tensor? sinks, float? scale, bool enable_gqa, str config, float dropout_p, Tensor? seed, "
    "Tensor? positions, str group"
)


def _call_of(*arguments: Any, max_scores: bool = False) -> _launch.Call:
    no_blocks: tuple[list[Any], ...] = ([], [])
    return unpacked(*arguments[:7], *no_blocks, *arguments[7:12], max_scores=max_scores)


@torch.library.custom_op(
    "foveate::context_parallel_attention",
    mutates_args=(),
    schema=f"({_ARGUMENTS}, bool max_scores) -> (Tensor, Tensor, Tensor)",
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    positions, group, max_scores = arguments[-3:]
    return _passes.attend(Shards(_call_of(*arguments, max_scores=max_scores), positions, group))


@torch.library.custom_op(
    "foveate::context_parallel_attention_backward",
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, int[] trainable, {_ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _backward(*arguments: Any) -> Gradients:
    d_out, d_lse, out, lse, trainable = arguments[:5]
    shards = Shards(_call_of(*arguments[5:]), *arguments[-2:])
    return _passes.differentiate(shards, trainable, out, lse, d_out, d_lse)


@_backward.register_fake
def _(*arguments: Any) -> Gradients:
    return _launch.empty_gradients(_call_of(*arguments[5:]), arguments[4])


_forward.register_fake(fake_results)
_autograd.register(_forward, _backward)
# As if every rank held as many keys.
count_flops(_forward, lambda *a: forward_flops(*a) * dist.get_world_size(group_named(a[-2])))
count_flops(_backward, lambda *a: backward_flops(*a) * dist.get_world_size(group_named(a[-1])))


def record_and_attend_across(*arguments: Any) -> Results:
    """Takes the arguments of `record`, the positions, and the group's name."""
    query, key, value, score, mask, options, seed = seeded(record(*arguments[:-2]))
    results: Results = _forward(
        query, key, value, *pack([score, mask]), options.sinks, *options[3:7], seed,
        *arguments[-2:], options.max_scores,
    )  # fmt: skip
    return results
